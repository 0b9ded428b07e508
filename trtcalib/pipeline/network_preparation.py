"""Rewriting a model into the form that one TensorRT library can parse and run safely."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

import onnx_ir as ir

from trtcalib.cache.format import Cache, parse_version
from trtcalib.data.dataset import Dataset
from trtcalib.errors import InputError
from trtcalib.formatting import format_name_list
from trtcalib.graph.layers import find_layers
from trtcalib.graph.model_files import stage_model
from trtcalib.graph.model_io import LoadedModel
from trtcalib.graph.passes.lower_for_tensorrt import lower_for_tensorrt
from trtcalib.provenance import Provenance
from trtcalib.quant_types import INT8_QMAX
from trtcalib.quantization.fp16_selection import find_fp16_overflows
from trtcalib.quantization.implicit import cache_to_qdq
from trtcalib.quantization.passes.convert_to_fp16 import convert_to_fp16
from trtcalib.quantization.passes.decompose_qdq import decompose_unsupported_qdq
from trtcalib.quantization.plan import QuantizationPlan
from trtcalib.quantization.tensor_ranges import (
    FP16_MAX_MAGNITUDE,
    measure_tensor_ranges,
    record_tensor_ranges,
)
from trtcalib.trt.builder import NetworkSource
from trtcalib.trt.library import TrtLibrary
from trtcalib.trt.optimization_profile import OptimizationProfile

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PreparedModel:
    """A model whose quantization one library accepts."""

    model: LoadedModel
    library: TrtLibrary
    provenance: Provenance
    cache: Cache | None = None
    """The cache that a calibrator has to serve."""
    uses_calibrator: bool = False
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def open_source(
        self, profile: OptimizationProfile, fp16: bool
    ) -> Iterator[tuple[NetworkSource, list[str]]]:
        """Yield the file to parse, which exists within the block, and warnings on its precision."""
        model, warnings = self.model, []
        is_strongly_typed = self.library.requires_strong_typing
        # With the FP16 flag, a weakly typed builder may choose FP16 for any layer.
        if fp16 and not is_strongly_typed and (overflows := self._find_fp16_overflows()):
            is_strongly_typed = self.library.supports_strong_typing and not self.uses_calibrator
            if not (fp16 := is_strongly_typed):
                warnings.append(
                    "What is not INT8 runs in FP32, because FP16 cannot hold "
                    f"{format_name_list(overflows)}."
                )
        rewritten = self._rewrite_graph(profile, to_fp16=fp16 and is_strongly_typed)
        stored_path = model.source_path if rewritten is model.original else None
        with nullcontext(stored_path) if stored_path else stage_model(rewritten) as path:
            source = NetworkSource(
                path=path,
                label=model.label,
                inputs=model.inputs,
                profile=profile,
                value_ranges=self.provenance.value_ranges,
                layer_names=[layer.name for layer in find_layers(model.graph)],
                is_quantized=model.quantized,
                is_strongly_typed=is_strongly_typed,
                allows_fp16=fp16,
            )
            yield source, warnings

    def _find_fp16_overflows(self) -> list[str]:
        scales = self.cache.valid_scales if self.cache else {}
        names = [name for name, scale in scales.items() if scale * INT8_QMAX > FP16_MAX_MAGNITUDE]
        return list(dict.fromkeys([*find_fp16_overflows(self.model), *names]))

    def _rewrite_graph(self, profile: OptimizationProfile, to_fp16: bool) -> ir.Model:
        """Return `model.original` itself if it needs no change. Tensor names are preserved."""
        model, rewritten = self.model, self.model.original
        if to_fp16:
            dynamic_names = [spec.name for spec in model.inputs if None in (spec.shape or [None])]
            min_shapes = {name: profile[name][0] for name in dynamic_names if name in profile}
            rewritten = convert_to_fp16(model, min_shapes)
        elif not model.is_parsable_as_stored:
            rewritten = model.restore_tail(model.graph.model)
        if not self.library.is_rtx:
            with suppress(InputError):  # The installed parser has the last word.
                return lower_for_tensorrt(
                    rewritten, parse_version(self.library.version), model.label
                )
        return rewritten


def prepare_model_for_build(
    model: LoadedModel, cache: Cache | None, library: TrtLibrary, provenance: Provenance
) -> PreparedModel:
    """Convert a cache that `library` cannot read, and Q/DQ nodes that it rejects."""
    warnings = []
    if cache and not library.has_calibrators:
        log.info("%s reads no cache, so the cache is converted to Q/DQ.", library)
        plan = QuantizationPlan.from_graph(model.graph)
        converted = cache_to_qdq(plan, model.map_to_internal_names(cache.valid_scales))
        model, cache = LoadedModel(model.restore_tail(converted), model.path), None
    elif model.quantized and (decomposed := decompose_unsupported_qdq(model.graph)):
        warnings.append(
            f"{model.path} has Q/DQ nodes that TensorRT rejects (uint8, zero points or integer "
            "biases). They keep their results, but run in floating point. For INT8 speed, "
            "quantize the float model with trtcalib."
        )
        model = LoadedModel(model.restore_tail(decomposed), model.path)
    return PreparedModel(
        model=model,
        library=library,
        provenance=provenance,
        cache=cache,
        uses_calibrator=cache is not None,
        warnings=warnings,
    )


def attach_tensor_ranges(model: LoadedModel, dataset: Dataset) -> LoadedModel:
    """Return a float `model` whose `metadata` has its ranges on `dataset`, for selecting FP16.

    The model is returned unchanged if ONNX Runtime cannot run it, as with a plugin in its middle.
    """
    measured = model.graph.model.clone()
    try:
        record_tensor_ranges(measured, measure_tensor_ranges(measured, dataset, model.label))
    except InputError as error:
        log.debug("No tensor ranges are recorded: %s", error)
        return model
    result = copy.copy(model)
    result.metadata = {**model.metadata, **measured.metadata_props}
    return result
