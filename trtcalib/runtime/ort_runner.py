"""Running a model with ONNX Runtime, in floating-point arithmetic."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from trtcalib.errors import InputError, UnavailableError
from trtcalib.graph.model_files import stage_model
from trtcalib.graph.op_traits import is_standard_operator
from trtcalib.runtime.execution import (
    CPU_EXECUTION,
    ExecutionConfig,
    Provider,
    get_default_execution,
    get_session_providers,
)
from trtcalib.tensors import FeedDict

log = logging.getLogger(__name__)

_MAX_IR_VERSION = 10
"""ONNX Runtime rejects a file that declares a newer IR version than its own, whatever it holds."""
_FATAL_LOG_SEVERITY = 4
_MAX_ERROR_CHARACTERS = 400


def has_cuda() -> bool:
    """Return whether sessions run on a GPU by default."""
    return get_default_execution().provider is Provider.CUDA


class OrtRunner:
    """One inference session. By default a run uses one core, and each core gets its own samples.

    Args:
        model: The model, of any size. It is not modified or retained.
        label: The model's name in messages.
        execution: Where to run; by default `get_default_execution()`.
        optimize: Whether ONNX Runtime folds constants and fuses operators.
        thread_count: The threads that share the work of a run, including the calling one.
        constants: Inputs that have the same value in every run.

    Raises:
        InputError: ONNX Runtime cannot load the model.
        UnavailableError: A GPU other than the first one was selected and cannot be used.
    """

    is_thread_safe = True

    def __init__(
        self,
        model: ir.Model,
        label: str,
        *,
        execution: ExecutionConfig | None = None,
        optimize: bool = True,
        thread_count: int = 1,
        constants: FeedDict | None = None,
    ) -> None:
        self.label, self._constants = label, constants or {}
        requested = execution or get_default_execution()
        options = _create_session_options(thread_count)
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with _stage_for_runtime(model) as path:
            session = _create_gpu_session(path, options, requested)
            with _translate_load_errors(model, label):
                self.session = session or _create_session(path, options, CPU_EXECUTION)
        is_on_gpu = Provider.CUDA.value in self.session.get_providers()
        if requested.provider is Provider.CUDA and requested.device and not is_on_gpu:
            raise UnavailableError(
                f"ONNX Runtime cannot use the GPU with index {requested.device}. Give a `device` "
                "that `nvidia-smi -L` lists."
            )
        self.execution = requested if is_on_gpu else CPU_EXECUTION
        """Where the session runs."""
        self.outputs: list[str] = [output.name for output in self.session.get_outputs()]

    def run(self, feed: FeedDict) -> FeedDict:
        """Return every output for one batch."""
        with self._translate_run_errors(feed):
            values = self.session.run(self.outputs, {**feed, **self._constants})
        return dict(zip(self.outputs, values, strict=True))

    @contextmanager
    def _translate_run_errors(self, feed: Mapping[str, object]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors share no base class.
            shapes = ", ".join(
                f"{name} {list(value.shape)}"
                for name, value in feed.items()
                if isinstance(value, np.ndarray)
            )
            raise InputError(
                f"{self.label}: the model fails on {shapes or 'this data'} "
                f"({_clean_error_message(error)}). "
                "Check the data's shape and values; try `batch_size=1` if the graph assumes it."
            ) from error


def optimize_model(model: ir.Model, label: str) -> ir.Model:
    """Return the graph that ONNX Runtime runs on this CPU; load it with `optimize=False`.

    Raises:
        InputError: ONNX Runtime cannot load the model.
    """
    options = _create_session_options()
    with _stage_for_runtime(model) as path:
        optimized_path = path.with_name("optimized.onnx")
        options.optimized_model_filepath = str(optimized_path)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "optimized.data"
        )
        options.add_session_config_entry("session.disable_prepacking", "1")
        with _translate_load_errors(model, label):
            _create_session(path, options, CPU_EXECUTION)
        return ir.external_data.load_to_model(ir.load(optimized_path))


def _create_session_options(thread_count: int = 1) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_LOG_SEVERITY
    options.intra_op_num_threads = thread_count
    # Between runs, the reductions need the CPUs on which idle threads would spin.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Fused integer kernels saturate on some processors, and TensorRT has none of them.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return options


@contextmanager
def _stage_for_runtime(model: ir.Model) -> Iterator[Path]:
    """ONNX Runtime maps weights from a file several times as fast as it parses them from bytes."""
    readable = ir.Model(
        model.graph,
        ir_version=min(model.ir_version, _MAX_IR_VERSION),
        functions=list(model.functions.values()),
    )
    with stage_model(readable) as path:
        yield path


def _create_session(
    path: Path, options: ort.SessionOptions, execution: ExecutionConfig
) -> ort.InferenceSession:
    providers = get_session_providers(execution)
    # A fallback would print to stdout, and reload the model after its file has been deleted.
    session = ort.InferenceSession(path, options, providers=providers, enable_fallback=0)
    session.disable_fallback()
    return session


def _create_gpu_session(
    path: Path, options: ort.SessionOptions, execution: ExecutionConfig
) -> ort.InferenceSession | None:
    if execution.provider is not Provider.CUDA:
        return None
    try:
        return _create_session(path, options, execution)
    except Exception as error:
        log.warning("ONNX Runtime cannot use the GPU: %s", _clean_error_message(error))
        return None


@contextmanager
def _translate_load_errors(model: ir.Model, label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = _clean_error_message(error)
        words = set(re.findall(r"\w+", str(error)))
        is_unimplemented = type(error).__name__ == "NotImplemented"
        named = (node for node in model.graph.all_nodes() if node.op_type in words)
        missing = {x.op_type for x in named if is_unimplemented or not is_standard_operator(x)}
        if not missing:
            raise InputError(
                f"{label}: ONNX Runtime cannot load the model ({message}). Export it again."
            ) from error
        raise InputError(
            f"{label}: ONNX Runtime has no operator {', '.join(sorted(missing))} ({message}). If "
            "it is a TensorRT plugin, export the model without that part, or let TensorRT 10 "
            "calibrate it on a GPU: "
            "trtcalib build MODEL --data DATA --calibrator entropy --plugin LIB -o FILE"
        ) from error


def _clean_error_message(error: Exception) -> str:
    """Remove the status codes, source locations and temporary path from a message."""
    patterns = (
        r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
        r"/\S+\.(cc|h):\d+ .*?\) ",
        r"Load model from .*? failed:",
    )
    return " ".join(re.sub("|".join(patterns), "", str(error)).split())[:_MAX_ERROR_CHARACTERS]
