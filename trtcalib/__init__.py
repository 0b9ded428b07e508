"""From an ONNX model and images to a TensorRT INT8 engine, with a report of its accuracy.

Names are imported on first use, so that importing the package loads no NumPy, ONNX or TensorRT.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from trtcalib.garbage_collection import defer_garbage_collection

# ONNX Runtime reads this variable when it starts, and without it sends telemetry to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_MODULE_BY_NAME = {
    "build": "api.build",
    "check_cache": "api.cache",
    "convert_cache": "api.cache",
    "calibrate": "api.calibrate",
    "compare": "api.compare",
    "doctor": "api.doctor",
    "load_engine": "api.inference",
    "inspect": "api.inspect",
    "quantize": "api.quantize",
    "run": "api.run",
    "split_data": "api.split",
    "load_transform": "api.transform",
    "diff_caches": "cache.diff",
    "Cache": "cache.format",
    "read_cache": "cache.format",
    "ImageFolder": "data.image_source",
    "Preprocess": "data.preprocess",
    "CheckError": "errors",
    "EngineError": "errors",
    "InputError": "errors",
    "TrtcalibError": "errors",
    "UnavailableError": "errors",
    "Prediction": "evaluation.metrics.custom",
    "format_comparison": "report.tables",
}
_ALGORITHM_BY_CALIBRATOR = {"EntropyCalibrator": "entropy", "MinMaxCalibrator": "minmax"}
"""These classes derive from TensorRT's, so they are created when they are first used."""

if TYPE_CHECKING:
    from trtcalib.api.build import build as build
    from trtcalib.api.cache import check_cache as check_cache
    from trtcalib.api.cache import convert_cache as convert_cache
    from trtcalib.api.calibrate import calibrate as calibrate
    from trtcalib.api.compare import compare as compare
    from trtcalib.api.doctor import doctor as doctor
    from trtcalib.api.inference import load_engine as load_engine
    from trtcalib.api.inspect import inspect as inspect
    from trtcalib.api.quantize import quantize as quantize
    from trtcalib.api.run import run as run
    from trtcalib.api.split import split_data as split_data
    from trtcalib.api.transform import load_transform as load_transform
    from trtcalib.cache.diff import diff_caches as diff_caches
    from trtcalib.cache.format import Cache as Cache
    from trtcalib.cache.format import read_cache as read_cache
    from trtcalib.data.image_source import ImageFolder as ImageFolder
    from trtcalib.data.preprocess import Preprocess as Preprocess
    from trtcalib.errors import CheckError as CheckError
    from trtcalib.errors import EngineError as EngineError
    from trtcalib.errors import InputError as InputError
    from trtcalib.errors import TrtcalibError as TrtcalibError
    from trtcalib.errors import UnavailableError as UnavailableError
    from trtcalib.evaluation.metrics.custom import Prediction as Prediction
    from trtcalib.report.tables import format_comparison as format_comparison
    from trtcalib.trt.calibrators import CalibratorBase

    EntropyCalibrator = MinMaxCalibrator = CalibratorBase
else:
    __all__ = sorted([*_MODULE_BY_NAME, *_ALGORITHM_BY_CALIBRATOR])

    def __getattr__(name: str) -> Any:
        if name in _ALGORITHM_BY_CALIBRATOR:
            from trtcalib.trt.calibrators import get_calibrator_class

            return get_calibrator_class(_ALGORITHM_BY_CALIBRATOR[name])
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'trtcalib' has no attribute {name!r}")
        with defer_garbage_collection():
            return getattr(importlib.import_module(f"trtcalib.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
