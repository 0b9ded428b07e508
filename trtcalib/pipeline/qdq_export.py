"""The export stage for a Q/DQ model."""

from dataclasses import dataclass
from pathlib import Path

from trtcalib.cache.format import Version
from trtcalib.graph.model_io import LoadedModel
from trtcalib.graph.passes.lower_for_tensorrt import lower_for_tensorrt
from trtcalib.pipeline.post_training import PipelineResult, PostTrainingPipeline
from trtcalib.pipeline.summary import QuantizationSummary
from trtcalib.provenance import encode_model_provenance
from trtcalib.quantization.tensor_ranges import record_tensor_ranges


@dataclass(frozen=True, kw_only=True)
class QuantizationResult:
    """A Q/DQ model that was written."""

    path: Path
    summary: QuantizationSummary


def export_qdq_model(
    pipeline: PostTrainingPipeline,
    result: PipelineResult,
    path: Path,
    trt_version: Version | None = None,
) -> LoadedModel:
    """Return the Q/DQ model of `result` with its provenance and ranges, to be stored at `path`.

    With `trt_version`, the model uses only what that TensorRT's ONNX parser accepts.
    """
    assert result.model is not None
    model = lower_for_tensorrt(result.model, trt_version, pipeline.model.label)
    record_tensor_ranges(model, pipeline.measure_tensor_ranges(model))
    provenance = pipeline.create_provenance(result.summary.method)
    model.metadata_props.update(encode_model_provenance(provenance))
    return LoadedModel(model, path)
