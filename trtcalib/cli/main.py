"""The `trtcalib` command."""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from trtcalib.cli import cache_commands, commands
from trtcalib.cli.json_output import STDOUT, write_json_error
from trtcalib.garbage_collection import defer_garbage_collection


class _RootGroup(click.Group):
    """Records the command line, and reports usage errors as JSON if it contains `--json`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[commands.ARGUMENTS_KEY] = list(args)
        with _report_usage_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _report_usage_errors(ctx):
            return super().invoke(ctx)


@contextmanager
def _report_usage_errors(context: click.Context) -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        arguments = context.meta[commands.ARGUMENTS_KEY]
        # The command line did not parse, so a FILE after --json cannot be trusted.
        if any(argument.partition("=")[0] == "--json" for argument in arguments):
            write_json_error(STDOUT, error.format_message())
        raise


@click.group(
    cls=_RootGroup,
    commands=[*commands.COMMANDS, cache_commands.cache],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="trtcalib")
@click.option("-q", "--quiet", is_flag=True, help="Print no progress or notes.")
def main(quiet: bool) -> None:
    """Turn an ONNX model and a directory of images into a verified TensorRT INT8 engine.

    \b
    Examples:
      trtcalib demo
      trtcalib run resnet50.onnx images/ --preprocess imagenet
      trtcalib run yolov8n.onnx data.yaml

    \b
    Exit codes: 0 success, 1 a check or an accuracy budget failed, 2 invalid input.
    Shell completion: eval "$(_TRTCALIB_COMPLETE=bash_source trtcalib)", or zsh_source, fish_source.
    """
    click.get_current_context().with_resource(defer_garbage_collection())
    atexit.register(gc.freeze)  # A last collection would take a quarter second.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
