#!/usr/bin/env python3
"""Measure trtcalib and its peers on the same inputs, and print the tables of docs/benchmarks.md."""

import json
import shlex
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from benchmark_results import Measurement, ResultStore, measure_command
from benchmark_tables import TABLES

TRTCALIB = (sys.executable, "-m", "trtcalib")
TASKS = (sys.executable, Path(__file__).with_name("benchmark_tasks.py"))
PEERS_SCRIPT = Path(__file__).with_name("benchmark_peers.py")
EXISTING_PATH = click.Path(exists=True, path_type=Path)
CLASSIFIER_VARIANTS = ("fp32", "entropy", "percentile", "auto", "cache", "modelopt", "onnxruntime")
COMMAND_VARIANTS = (
    "fp32",
    "quantize_api",
    *(
        x + suffix
        for x in ("calibrate", "inspect", "build", "compare", "run")
        for suffix in ("", "_api")
    ),
)
MODELOPT_ARGUMENTS = {
    "modelopt": (),
    "modelopt_entropy_tail": ("--exclude-tail",),
    "modelopt_max_tail": ("--exclude-tail", "--method", "max"),
}


@dataclass(frozen=True)
class Context:
    """What all suites share."""

    store: ResultStore
    peers_python: str | None
    resume: bool
    directory: Path


@dataclass(frozen=True)
class RowRecorder:
    """Measures the variants of one table row. Each writes into a new directory."""

    context: Context
    suite: str
    name: str

    def select_variants(self, variants: Iterable[str]) -> list[str]:
        """Return `variants`, without the peers that cannot run and, to resume, those recorded."""
        row = self.context.store.get_row(self.suite, self.name) if self.context.resume else {}
        peers = () if self.context.peers_python else (*MODELOPT_ARGUMENTS, "onnxruntime")
        return [x for x in variants if f"{x}_s" not in row and x not in peers]

    def create_path(self, file_name: str) -> Path:
        """Return a path in a new directory, which has no saved statistics."""
        return Path(tempfile.mkdtemp(dir=self.context.directory), file_name)

    def record(self, variant: str, figures: dict[str, float | None]) -> None:
        """Save the figures of `variant` that are not None."""
        named = {f"{variant}_{key}": x for key, x in figures.items() if x is not None}
        self.context.store.update_row(self.suite, self.name, named)

    def quantize(
        self, model: Path, *arguments: object, launcher: tuple[object, ...] = TRTCALIB
    ) -> tuple[Path, dict[str, float | None]]:
        """Run `trtcalib quantize`; return its output and its figures."""
        output = self.create_path("int8.onnx")
        result = measure_command(*launcher, "quantize", model, *arguments, "-o", output, "--json")
        report = json.loads(result.stdout)
        if "summary" not in report:
            sys.exit(f"trtcalib quantize {model} failed: {result.stdout}")
        summary = report["summary"]
        figures = {"int8": summary["int8_share"], "speedup": summary["estimated_speedup"]}
        return output, {**get_cost(result), **figures, "excluded": len(summary["floating"])}

    def quantize_with_peer(
        self, peer: str, model: Path, tensors: Path, *arguments: str
    ) -> tuple[Path, dict[str, float | None]]:
        """Run a peer; return its output and its figures."""
        output, python = self.create_path("int8.onnx"), self.context.peers_python
        result = measure_command(python, PEERS_SCRIPT, peer, model, tensors, output, *arguments)
        return output, get_cost(result, is_self_timed=True)

    def write_tensors(self, model: Path, images: Path, preprocess: str) -> Path:
        """Return a .npy file of the preprocessed `images`."""
        path = self.create_path("tensors.npy")
        measure_command(*TASKS, "tensors", model, images, preprocess, path)
        return path


def get_cost(result: Measurement, is_self_timed: bool = False) -> dict[str, float | None]:
    """Return seconds and peak memory. A self-timed command prints its seconds last."""
    seconds = float(result.stdout.split()[-1]) if is_self_timed else result.seconds
    return {"s": seconds, "mib": result.peak_mib}


def time_inference(model: Path, tensors: Path) -> dict[str, float | None]:
    """Return the cost of a plain ONNX Runtime pass."""
    return get_cost(measure_command(*TASKS, "infer", model, tensors), is_self_timed=True)


def compare_models(model: Path, candidate: Path, *arguments: object) -> tuple[Any, Any]:
    """Return FP32's and the candidate's rows of `trtcalib compare`."""
    result = measure_command(
        *TRTCALIB, "compare", model, candidate, *arguments, "--simulate", "--json"
    )
    report = json.loads(result.stdout)
    return report["reference"], report["candidates"][0]


@click.group()
@click.argument("results", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--peers", help="The python of an environment with nvidia-modelopt[onnx].")
@click.option("--resume", is_flag=True, help="Skip what RESULTS already has.")
@click.pass_context
def main(click_context: click.Context, results: Path, peers: str | None, resume: bool) -> None:
    """Run one suite, add its figures to the JSON file RESULTS, and print its tables.

    trtcalib's time is its whole command's, start-up included, with no saved statistics. A peer's is
    that of its call alone. Compare times only within one run. Needs Linux or macOS.
    """
    directory = click_context.with_resource(tempfile.TemporaryDirectory(prefix="benchmark-"))
    store, suite = ResultStore(results), click_context.invoked_subcommand
    click_context.obj = Context(store, peers, resume, Path(directory))
    tables = [table for table in TABLES if suite in (table.suite, "tables")]
    click_context.call_on_close(
        lambda: click.echo("\n".join(filter(None, (x.format_markdown(store) for x in tables))))
    )


@main.command("tables")
def print_tables() -> None:
    """Measure nothing, and print every table."""


@main.command("warm-up")
@click.pass_obj
def compile_kernels(context: Context) -> None:
    """Run the demo, so that numba's one-time compilation is not timed."""
    measure_command(*TRTCALIB, "demo", "--out", context.directory / "demo")


@main.command("classifiers")
@click.argument("models", nargs=-1, required=True, type=EXISTING_PATH)
@click.option("--calib", required=True, type=EXISTING_PATH, help="A .npy file of 512 samples.")
@click.option("--val", nargs=2, type=EXISTING_PATH, help="The .npy samples and labels to score on.")
@click.option("--only", "variants", multiple=True, type=click.Choice(CLASSIFIER_VARIANTS))
@click.pass_obj
def benchmark_classifiers(
    context: Context,
    models: tuple[Path, ...],
    calib: Path,
    val: tuple[Path, Path] | None,
    variants: tuple[str, ...],
) -> None:
    """Time each method and peer on classifiers with a dynamic batch size, and score them."""
    for model in models:
        row = RowRecorder(context, "classifiers", model.stem)
        for variant in row.select_variants(variants or CLASSIFIER_VARIANTS):
            output, figures = _run_classifier_variant(row, variant, model, calib)
            if val and output and variant in ("auto", "modelopt", "onnxruntime"):
                reference, scores = compare_models(
                    model, output, "--data", val[0], "--labels", val[1]
                )
                row.record("fp32", {"top1": reference["top1"]})
                figures |= {name: scores[name] for name in ("drop", "flips", "kl")}
            row.record(variant, figures)


def _run_classifier_variant(
    row: RowRecorder, variant: str, model: Path, tensors: Path
) -> tuple[Path | None, dict[str, float | None]]:
    if variant == "fp32":
        return None, time_inference(model, tensors)
    if variant == "cache":
        options = ("--method", "entropy", "-o", row.create_path("model.cache"))
        return None, get_cost(measure_command(*TRTCALIB, "calibrate", model, tensors, *options))
    if variant in ("modelopt", "onnxruntime"):
        return row.quantize_with_peer(variant, model, tensors)
    return row.quantize(model, tensors, "--method", variant)


def add_detector_parameters(command: Any) -> Any:
    """Add the parameters that describe a detector and its data."""
    for decorator in (
        click.pass_obj,
        click.option("--preprocess", required=True, help="A preset or a JSON file."),
        click.option("--labels", required=True, type=EXISTING_PATH, help="COCO JSON for --val."),
        click.option("--val", required=True, type=EXISTING_PATH, help="Images to score on."),
        click.option("--calib", required=True, type=EXISTING_PATH, help="Images to calibrate on."),
        click.argument("model", type=EXISTING_PATH),
    ):
        command = decorator(command)
    return command


@main.command("detector")
@add_detector_parameters
def benchmark_detector(
    context: Context, model: Path, calib: Path, val: Path, labels: Path, preprocess: str
) -> None:
    """Time the default and ModelOpt on the same tensors, and score their mAP."""
    row = RowRecorder(context, "detector", model.stem)
    tensors = row.write_tensors(model, calib, preprocess)
    for variant in row.select_variants(("auto", *MODELOPT_ARGUMENTS)):
        output, figures = (
            row.quantize(model, tensors)
            if variant == "auto"
            else row.quantize_with_peer("modelopt", model, tensors, *MODELOPT_ARGUMENTS[variant])
        )
        data = ("--data", val, "--labels", labels, "--preprocess", preprocess)
        fp32_map, int8_map = (
            scores["metrics"]["map50_95"]["value"]
            for scores in compare_models(model, output, *data)
        )
        row.record("fp32", {"map": fp32_map})
        row.record(variant, {**figures, "map": int8_map})


@main.command("run")
@add_detector_parameters
def benchmark_run(
    context: Context, model: Path, calib: Path, val: Path, labels: Path, preprocess: str
) -> None:
    """Time `run` with mAP against its parts: quantization and plain inference."""
    row = RowRecorder(context, "run", model.stem)
    if not row.select_variants(["run"]):
        return
    output, figures = row.quantize(model, calib, "--preprocess", preprocess)
    row.record("quantize", figures)
    tensors = row.write_tensors(model, val, preprocess)
    row.record("fp32", time_inference(model, tensors))
    row.record("qdq", time_inference(output, tensors))
    options = ("--eval-data", val, "--labels", labels, "--preprocess", preprocess)
    row.record("run", _time_run(row, model, calib, *options))


def _time_run(row: RowRecorder, *arguments: object) -> dict[str, float | None]:
    options = ("--simulate", "--out", row.create_path("run"))
    return get_cost(measure_command(*TRTCALIB, "run", *arguments, *options))


@main.command("commands")
@click.argument("model", type=EXISTING_PATH)
@click.argument("data", type=EXISTING_PATH)
@click.argument("count", type=click.IntRange(2))
@click.option("--preprocess", help="A preset or a JSON file.")
@click.option("--name", help="The title of the row.")
@click.option("--only", "variants", multiple=True, type=click.Choice(COMMAND_VARIANTS))
@click.pass_obj
def benchmark_commands(
    context: Context,
    model: Path,
    data: Path,
    count: int,
    preprocess: str | None,
    name: str | None,
    variants: tuple[str, ...],
) -> None:
    """Time each command and its Python function on COUNT samples, beside a plain FP32 pass."""
    row = RowRecorder(context, "commands", f"{name or model.stem}; {count}")
    options = {"count": count, **({"preprocess": preprocess} if preprocess else {})}
    flags = [x for key, value in options.items() for x in (f"--{key}", value)]
    qdq_path, figures = row.quantize(model, data, *flags)
    row.record("quantize", figures)
    for variant in row.select_variants(variants or COMMAND_VARIANTS):
        command, output = variant.removesuffix("_api"), row.create_path("output")
        # The arguments of each Python function, and those of its command.
        calls: dict[str, tuple[dict[str, object], tuple[object, ...]]] = {
            "fp32": ({"data": data}, ()),
            "quantize": ({"data": data, "output": output}, ()),
            "calibrate": ({"data": data, "output": output}, (data, "-o", output)),
            "inspect": ({"data": data}, (data,)),
            "build": ({"data": data, "output": output}, ("--data", data, "-o", output)),
            "compare": ({"data": data, "candidates": qdq_path}, (qdq_path, "--data", data)),
            "run": (
                {"data": data, "out": output, "eval_count": count},
                (data, "--out", output, "--eval-count", count),
            ),
        }
        keywords, arguments = calls[command]
        if variant == "fp32" or variant != command:
            encoded = json.dumps({"model": model, **keywords, **options}, default=str)
            result = measure_command(*TASKS, "call", command, encoded)
        else:
            result = measure_command(*TRTCALIB, command, model, *arguments, *flags)
        row.record(variant, get_cost(result))


@main.command("depth")
@click.option(
    "--convolutions", nargs=2, type=click.IntRange(4), default=(50, 500), show_default=True
)
@click.pass_obj
def benchmark_depth(context: Context, convolutions: tuple[int, int]) -> None:
    """Time `run` on two residual networks with random weights."""
    row = RowRecorder(context, "depth", "{} and {} convolutions".format(*convolutions))
    counts = dict(zip(("shallow", "deep"), convolutions, strict=True))
    for variant in row.select_variants(counts):
        model, tensors = row.create_path("network.onnx"), row.create_path("samples.npy")
        measure_command(*TASKS, "network", counts[variant], model, tensors)
        row.record(variant, _time_run(row, model, tensors))


@main.command("max-drop")
@click.argument("model", type=EXISTING_PATH)
@click.argument("data", type=EXISTING_PATH)
@click.argument("points", type=float)
@click.option("--options", default="", help="Further options of both `quantize` commands.")
@click.pass_obj
def benchmark_max_drop(
    context: Context, model: Path, data: Path, points: float, options: str
) -> None:
    """Time `quantize` with and without `--max-drop POINTS`."""
    row = RowRecorder(context, "max-drop", f"{model.stem}, {points:g} points")
    for variant in row.select_variants(("default", "budget")):
        budget = ("--max-drop", points) if variant == "budget" else ()
        row.record(variant, row.quantize(model, data, *shlex.split(options), *budget)[1])


@main.command("memory")
@click.argument("model", type=EXISTING_PATH)
@click.argument("data", type=EXISTING_PATH)
@click.pass_obj
def benchmark_memory(context: Context, model: Path, data: Path) -> None:
    """Measure the peak memory of `quantize` with 2 threads, under a CPU quota, and with 32."""
    row = RowRecorder(context, "memory", model.stem)
    options = {"default": ("--threads", 2), "quota": (), "threads": ("--threads", 32)}
    for variant in row.select_variants(options):
        launcher = (*TASKS, "quota") if variant == "quota" else TRTCALIB
        row.record(variant, row.quantize(model, data, *options[variant], launcher=launcher)[1])


if __name__ == "__main__":
    main()
