"""Observed tensor magnitudes, kept in a model's metadata so that `build` can choose FP16."""

import json
import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtcalib.data.dataset import Dataset
from trtcalib.errors import InputError
from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.building import NodeBuilder, select_outputs
from trtcalib.graph.model_io import LoadedModel
from trtcalib.graph.nodes import get_input_name, get_output_name, get_output_names, get_used_names
from trtcalib.graph.op_traits import OpTrait, has_trait
from trtcalib.graph.operators import get_layer_type
from trtcalib.graph.plugin_tail import split_plugin_tail
from trtcalib.parallel import map_in_order
from trtcalib.quantization.magnitude_bounds import compute_absmax, compute_magnitude_bounds
from trtcalib.quantization.qdq_matching import match_qdq
from trtcalib.runtime.execution import CPU_EXECUTION
from trtcalib.runtime.ort_runner import OrtRunner
from trtcalib.tensors import Array, FeedDict, Shape, TensorSpec

log = logging.getLogger(__name__)

METADATA_KEY = "trtcalib_tensor_ranges"
FP16_MAX_MAGNITUDE = 2.0**15
"""Half of the largest FP16 value, which leaves room for rounding and interpolation."""
_FORMAT_VERSION = 1
_FP32_MAX_MAGNITUDE = float(np.finfo(np.float32).max)
_SYNTHETIC_DIMENSION_SIZE = 224
"""A valid image side for strides up to 32, and a valid length for most text models."""


def measure_tensor_ranges(model: ir.Model, dataset: Dataset, label: str) -> dict[str, float]:
    """Return the largest magnitudes of tensors on a few samples.

    Only the tensors whose range the scales and weights do not limit to FP16 are measured.

    Args:
        model: A Q/DQ or float32 model.
        dataset: The calibration samples.
        label: The model's name in messages.
    """
    graph = GraphAnalysis(split_plugin_tail(model)[0])
    if not (tensors := _select_tensors(graph)):
        return {}
    feeds = [dataset.read([index]) for index in _select_samples(graph, dataset)]
    return _measure_ranges(graph, tensors, feeds, label)


def record_tensor_ranges(model: ir.Model, ranges: Mapping[str, float]) -> None:
    """Store `ranges` in the metadata of `model`, in place of any that it has."""
    model.metadata_props.pop(METADATA_KEY, None)
    if not ranges:
        return
    record = {
        "version": _FORMAT_VERSION,
        "absmax": {t: float(f"{x:.3g}") for t, x in ranges.items()},
    }
    model.metadata_props[METADATA_KEY] = json.dumps(record, separators=(",", ":"))


def read_tensor_ranges(metadata: Mapping[str, str]) -> dict[str, float]:
    """Return the magnitudes that `record_tensor_ranges` stored; none if the record is invalid."""
    try:
        record = json.loads(metadata[METADATA_KEY])
        ranges = {name: float(absmax) for name, absmax in record["absmax"].items()}
        is_valid = record["version"] == _FORMAT_VERSION and all(x >= 0 for x in ranges.values())
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
    return ranges if is_valid else {}


def resolve_tensor_ranges(model: LoadedModel, shapes: Mapping[str, Shape]) -> dict[str, float]:
    """Return the recorded magnitudes, or for a float model without any, those on random input.

    Args:
        model: The model to build.
        shapes: The shape of each dynamic input, where it is known.
    """
    if (recorded := read_tensor_ranges(model.metadata)) or model.quantized:
        return recorded
    try:
        feed = _create_synthetic_feed(model.inputs, shapes)
        return _measure_ranges(model.graph, _select_tensors(model.graph), [feed], model.label)
    except InputError as error:
        log.warning("Without known ranges, the engine stays in FP32. Give `data`. %s", error)
        return {}


def _measure_ranges(
    graph: GraphAnalysis, tensors: Sequence[str], feeds: Sequence[FeedDict], label: str
) -> dict[str, float]:
    """Return the largest magnitude of each of `tensors` on `feeds`."""
    builder = NodeBuilder(graph.model.clone())
    for match in filter(None, map(match_qdq, builder.graph)):
        if match.quantize_node and match.source.is_initializer():  # Quantizing them is slow.
            match.node.outputs[0].replace_all_uses_with(match.source, replace_graph_outputs=True)
    # ONNX Runtime starts with the last reduction. If that is the first tensor's, each tensor is
    # reduced and freed as soon as it is computed.
    extremes = {
        str(builder.add_node(op_type, [builder.values[name]], f"{name}/{op_type}").name): name
        for name in reversed(tensors)
        for op_type in ("ReduceMin", "ReduceMax")
    }
    ranges = dict.fromkeys(tensors, 0.0)
    if not extremes:
        return ranges
    probe = select_outputs(builder.model, list(extremes))
    runner = OrtRunner(probe, label, execution=CPU_EXECUTION, optimize=False)
    for outputs in map_in_order(runner.run, feeds):
        for output, name in extremes.items():
            peak = compute_absmax(outputs[output])
            ranges[name] = max(ranges[name], peak if math.isfinite(peak) else _FP32_MAX_MAGNITUDE)
    return ranges


def _find_variable_tensors(graph: GraphAnalysis) -> list[str]:
    """Return the float32 tensors that depend on the values or the shapes of the inputs."""
    variable = dict.fromkeys(graph.inputs)
    for node in graph.nodes:
        if any(name in variable for name in get_used_names(node)):
            variable |= dict.fromkeys(get_output_names(node))
    return [name for name in variable if graph.types.get(name) == ir.DataType.FLOAT]


def _select_tensors(graph: GraphAnalysis) -> list[str]:
    """Return the tensors without a sufficient bound, with the DQ outputs that they come from.

    The inputs and outputs of float layers are included, to find those that amplify rounding.
    """
    bounds, variable = compute_magnitude_bounds(graph), _find_variable_tensors(graph)
    selected = {name for name in variable if bounds[name] > FP16_MAX_MAGNITUDE}
    selected -= {name for name in graph.inputs if _is_read_only_by(graph, name, OpTrait.QDQ)}
    for node in filter(get_layer_type, graph.nodes):
        if not match_qdq(graph.get_producer(get_input_name(node))):
            selected.update((get_input_name(node), get_output_name(node)))
    ancestors = graph.find_ancestors(selected, lambda node: not has_trait(node, OpTrait.QDQ))
    selected.update(t for t in ancestors if has_trait(graph.get_producer(t), OpTrait.QDQ))
    return [name for name in variable if name in selected]


def _select_samples(graph: GraphAnalysis, dataset: Dataset) -> list[int]:
    """Return the first and last samples, and the largest one of each unquantized input."""
    indices = [0, len(dataset) - 1]
    float_inputs = [name for name in graph.inputs if name in graph.activations]
    unquantized_inputs = [name for name in float_inputs if not _is_quantized(graph, name)]
    if unquantized_inputs and dataset.preprocess_description is None:
        feeds = (dataset.read([index]) for index in range(len(dataset)))
        peaks = [[compute_absmax(feed[name]) for name in unquantized_inputs] for feed in feeds]
        indices += np.argmax(peaks, axis=0).tolist()
    return sorted(set(indices))


def _is_quantized(graph: GraphAnalysis, tensor: str) -> bool:
    """Return whether `tensor` is read only by Q nodes, directly or after a change of scale."""
    while (node := graph.get_single_consumer(tensor)) and len(graph.get_data_inputs(node)) == 1:
        if not has_trait(node, OpTrait.AFFINE | OpTrait.LAYOUT):
            break
        tensor = get_output_name(node)
    return _is_read_only_by(graph, tensor, OpTrait.QDQ)


def _is_read_only_by(graph: GraphAnalysis, tensor: str, trait: OpTrait) -> bool:
    return all(has_trait(node, trait) for node in graph.get_consumers(tensor))


def _create_synthetic_feed(inputs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> FeedDict:
    generator, feed = np.random.default_rng(0), {}
    for spec in inputs:
        default_shape = tuple(
            size or (_SYNTHETIC_DIMENSION_SIZE if axis else 1)
            for axis, size in enumerate(spec.shape or ())
        )
        shape = shapes.get(spec.name, default_shape)
        values: Array
        if spec.dtype.kind == "f":
            values = generator.standard_normal(shape)
        else:  # Bytes are pixels; 1 is valid as a token, a mask or a segment index.
            values = (
                generator.integers(256, size=shape) if spec.dtype == np.uint8 else np.ones(shape)
            )
        feed[spec.name] = np.asarray(values, spec.dtype)
    return feed
