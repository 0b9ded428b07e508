"""The keyword arguments of the public functions, and the validated configurations made of them.

Each `...Options` dictionary types a function's `**options`. `create_config` turns it into the
`...Config` of the same name, whose fields document the keywords and hold their defaults.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from pathlib import Path
from typing import Any, ParamSpec, TypedDict, TypeVar

from trtcalib.calibration.methods import DEFAULT_PERCENTILE
from trtcalib.choices import METHODS, TASKS
from trtcalib.data.dataset import Data
from trtcalib.data.image_source import ImageFolder
from trtcalib.data.preprocess import Preprocess
from trtcalib.data.source import DEFAULT_COUNT
from trtcalib.errors import InputError, require_choice, require_positive
from trtcalib.file_io import PathLike
from trtcalib.formatting import find_closest_name
from trtcalib.garbage_collection import defer_garbage_collection
from trtcalib.parallel import use_threads
from trtcalib.runtime.execution import use_device
from trtcalib.trt.build_config import BuildConfig
from trtcalib.user_functions import is_function_reference, load_function

UserFunction = Callable[..., Any]
ConfigT = TypeVar("ConfigT", bound="DataConfig | BuildConfig")
Params = ParamSpec("Params")
ResultT = TypeVar("ResultT")


class DataOptions(TypedDict, total=False):
    """The keywords of `DataConfig`."""

    preprocess: Preprocess | UserFunction | PathLike | None
    preprocess_overrides: Mapping[str, Any]
    labels: PathLike | None
    classes: PathLike | None
    inputs: Mapping[str, object]
    ignore_index: int | None


class EvaluationOptions(DataOptions, total=False):
    """The keywords of `EvaluationConfig`."""

    task: str
    decoder: UserFunction | str | None
    metric: UserFunction | str | None
    seed: int
    batch_size: int | None
    threads: int | None
    device: int


class CalibrationOptions(EvaluationOptions, total=False):
    """The keywords of `CalibrationConfig`."""

    method: str
    percentile: float
    count: int
    exclude: Sequence[str]
    max_drop: float | None
    stats: PathLike | None


class BuildOptions(CalibrationOptions, total=False):
    """The keywords of `CalibrationConfig` and `BuildConfig`."""

    target: str | None
    shapes: Sequence[str]
    workspace: str | int | None
    plugins: Sequence[PathLike]
    dla_core: int | None
    fp16: bool
    timing_cache: PathLike | None


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """How samples and labels are read."""

    preprocess: Preprocess | UserFunction | PathLike | None = None
    """A preset name, a JSON file, a `Preprocess`, or a function from a PIL image to tensors."""
    preprocess_overrides: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Preprocess` that replace those of `preprocess`, such as `{"size": "640x640"}`."""
    labels: PathLike | None = None
    classes: PathLike | None = None
    """A file of class names, in the model's order."""
    inputs: Mapping[str, object] = field(default_factory=dict)
    """By model input: a constant, or `image-size-hw` or `image-size-wh`."""
    ignore_index: int | None = None
    """The value of unlabeled pixels in segmentation masks. None selects the default."""

    def get_input_paths(self, *data: Data | None) -> list[Path]:
        """Return the files that these options and `data` name, so that no output replaces one."""
        sources: list[object] = [self.preprocess, self.labels, self.classes, *data]
        for each in data:
            if isinstance(each, ImageFolder):
                sources += [each.path, each.label_file, each.class_file, each.preprocess_file]
            elif isinstance(each, Mapping):
                sources += each.values()
        return [Path(source) for source in sources if isinstance(source, str | Path)]


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(DataConfig):
    """How a model is run and scored."""

    task: str = "auto"
    """One of `choices.TASKS`; `auto` detects it from the model's metadata and outputs."""
    decoder: UserFunction | str | None = None
    """One of `choices.DECODERS`, or a function from a detector's outputs to boxes."""
    metric: UserFunction | None = None
    """A function from an iterable of `Prediction` to a score; higher is better."""
    seed: int = 0
    batch_size: int | None = None
    """Affects speed and memory only. None selects one for the model."""
    threads: int | None = None
    """Maximum number of CPU threads. None uses every core that the process may use."""
    device: int = 0
    """The index of the CUDA device, where one is used."""

    def __post_init__(self) -> None:
        require_choice("task", self.task, TASKS)
        require_positive(batch_size=self.batch_size, threads=self.threads)
        if not (isinstance(self.device, Integral) and self.device >= 0):
            raise InputError(
                f"Invalid value for `device`: expected an index from 0, got {self.device!r}."
            )
        if not (self.metric is None or callable(self.metric)):
            raise InputError(
                "Invalid value for `metric`: expected a function or FILE.py:FUNCTION, got "
                f"{self.metric!r}."
            )


@dataclass(frozen=True, kw_only=True)
class CalibrationConfig(EvaluationConfig):
    """How a model is calibrated."""

    method: str = "auto"
    percentile: float = DEFAULT_PERCENTILE
    count: int = DEFAULT_COUNT
    """Maximum number of calibration samples; a larger set is sampled evenly over its classes."""
    exclude: Sequence[str] = ()
    """Names or glob patterns of the layers to keep in floating point."""
    max_drop: float | None = None
    """Maximum accuracy drop, in points of the task's primary metric or in units of `metric`."""
    stats: PathLike | None = None
    """The statistics file. By default it is beside the output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.exclude, str):
            object.__setattr__(self, "exclude", [self.exclude])
        require_choice("method", self.method, METHODS)
        require_positive(count=self.count)
        validate_max_drop(self.max_drop)
        if not 50 <= self.percentile <= 100:
            raise InputError(
                f"Invalid value for `percentile`: expected 50 to 100, got {self.percentile}."
            )


def validate_max_drop(max_drop: float | None) -> None:
    """Raise `InputError` unless `max_drop` is None, or finite and not negative."""
    if not 0 <= (max_drop or 0) < math.inf:
        raise InputError(f"Invalid value for `max_drop`: expected 0 or more, got {max_drop}.")


def create_config(config_type: type[ConfigT], options: Mapping[str, Any]) -> ConfigT:
    """Validate a public function's keywords, and load each `FILE.py:FUNCTION` among them.

    Raises:
        InputError: A keyword is not a field of `config_type`, or its value is invalid.
    """
    _reject_unknown_keywords(options, _get_field_names(config_type))
    functions = {
        name: load_function(value, name)
        for name in ("preprocess", "decoder", "metric")
        if is_function_reference(value := options.get(name))
        or (name == "metric" and isinstance(value, str))
    }
    return config_type(**{**options, **functions})


def create_build_configs(options: Mapping[str, Any]) -> tuple[BuildConfig, CalibrationConfig]:
    """Split `BuildOptions` into its two configurations; both receive `device`.

    Raises:
        InputError: A keyword is unknown, or its value is invalid.
    """
    build_names, calibration_names = map(_get_field_names, (BuildConfig, CalibrationConfig))
    _reject_unknown_keywords(options, build_names + calibration_names)
    return (
        create_config(BuildConfig, {k: v for k, v in options.items() if k in build_names}),
        create_config(
            CalibrationConfig, {k: v for k, v in options.items() if k in calibration_names}
        ),
    )


def apply_resource_options(function: Callable[Params, ResultT]) -> Callable[Params, ResultT]:
    """Decorate a public function so that its `threads` and `device` hold for the whole call."""

    @functools.wraps(function)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> ResultT:
        options = {name: kwargs[name] for name in ("threads", "device") if name in kwargs}
        config = create_config(EvaluationConfig, options)
        with use_device(config.device), use_threads(config.threads), defer_garbage_collection():
            return function(*args, **kwargs)

    return wrapper


def _get_field_names(config_type: type[Any]) -> list[str]:
    return [config_field.name for config_field in fields(config_type)]


def _reject_unknown_keywords(options: Mapping[str, Any], known_names: Sequence[str]) -> None:
    for name in options:
        if name not in known_names:
            suggestion = find_closest_name(name, known_names)
            if name in _get_field_names(Preprocess):
                remedy = "Pass this preprocessing setting to `ImageFolder`."
            elif suggestion:
                remedy = f"Did you mean `{suggestion}`?"
            else:
                remedy = f"The options are {', '.join(sorted(set(known_names)))}."
            raise InputError(f"Unknown keyword argument {name!r}. {remedy}")
