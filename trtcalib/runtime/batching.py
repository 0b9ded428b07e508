"""Detecting models whose symbolic batch axis is valid for one sample only."""

import logging
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtcalib.data.dataset import Dataset
from trtcalib.errors import InputError
from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.model_io import LoadedModel
from trtcalib.graph.nodes import get_attribute, get_input
from trtcalib.graph.op_traits import OpTrait, has_trait
from trtcalib.graph.type_inference import infer_static_shapes
from trtcalib.parallel import map_in_order
from trtcalib.runtime.execution import CPU_EXECUTION
from trtcalib.runtime.ort_runner import OrtRunner
from trtcalib.tensors import Array

log = logging.getLogger(__name__)

_MAX_RELATIVE_DIFFERENCE = 1e-3
"""Of an output's standard deviation. Batching changes only the order of additions."""
_MIN_RELATIVE_TOLERANCE = 1e-5
_PROBE_BATCH_SIZE = 1009
"""A prime that no other axis is likely to have."""
_SEPARABLE_TRAITS = (
    OpTrait.LAYOUT | OpTrait.ARITHMETIC | OpTrait.ACTIVATION | OpTrait.POOLING | OpTrait.SELECTION
)
_SEPARABLE_OP_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul", "ReduceMean", "Resize", "Split")


def restrict_batch_size(model: LoadedModel, dataset: Dataset) -> Dataset:
    """Return `dataset`, read one sample at a time unless `model` is batch-independent.

    A model is batch-independent if each output for two samples is the concatenation, along axis 0,
    of its outputs for each sample alone. If two samples fail, or give other values than they do
    alone, the result also has `model_mixes_samples` set.
    """
    if dataset.fixed_batch_size or len(dataset) < 2:
        return dataset
    indices = [0, len(dataset) - 1]
    feeds = [dataset.read([index]) for index in indices]
    try:
        if _is_structurally_independent(model.graph, dataset):
            return dataset
        runner = OrtRunner(model.graph.model, model.label, execution=CPU_EXECUTION)
        first, last = map_in_order(runner.run, feeds)
    except InputError:  # TensorRT may still run the model; other commands report the error.
        return dataset
    try:
        batched = runner.run(dataset.read(indices))
    except InputError as error:
        log.debug("A batch of two samples fails: %s", error)
        mixes_samples = True
    else:
        outputs = {name: (batched[name], first[name], last[name]) for name in batched}
        if all(_is_concatenation(*values, axis=0) for values in outputs.values()):
            return dataset
        mixes_samples = any(
            not (_has_separate_samples(*values) or _follows_decision(model.graph, name))
            for name, values in outputs.items()
        )
    if mixes_samples:
        log.warning(
            "%s has a dynamic batch axis, but its results are valid for one sample only. It is "
            "run, and built by default, with a batch size of 1.",
            model.label,
        )
    return replace(dataset.with_batch_size_one(), model_mixes_samples=mixes_samples)


def _is_structurally_independent(graph: GraphAnalysis, dataset: Dataset) -> bool:
    """Return True if shapes and operators alone prove independence, which saves a session.

    They do if the batch is axis 0, and no other axis, of every activation, and each operator would
    have to change the size of that axis in order to combine samples.
    """
    nodes = [node for node in graph.nodes if graph.get_data_inputs(node)]
    if not all(map(_is_separable_operator, nodes)):
        return False
    shapes = infer_static_shapes(graph.model, dataset.get_shapes(_PROBE_BATCH_SIZE))
    return all(
        len(shape) > 1 and shape[0] == _PROBE_BATCH_SIZE and _PROBE_BATCH_SIZE not in shape[1:]
        for shape in (shapes.get(name, ()) for name in graph.data_dependent)
    )


def _is_separable_operator(node: ir.Node) -> bool:
    if node.op_type == "Squeeze":  # Without axes, it removes the batch axis of a single sample.
        return get_input(node, 1) is not None
    if node.op_type == "BatchNormalization":
        return len(node.outputs) == 1 and not get_attribute(node, "training_mode")
    if has_trait(node, OpTrait.SOFTMAX | OpTrait.NORMALIZATION):
        return get_attribute(node, "axis", -1) in (-1, 1, 2, 3)
    return has_trait(node, _SEPARABLE_TRAITS) or node.op_type in _SEPARABLE_OP_TYPES


def _follows_decision(graph: GraphAnalysis, output: str) -> bool:
    """After NMS or TopK, rows may be reordered, or carry their sample's index in the batch."""
    producers = map(graph.get_producer, graph.find_ancestors([output]))
    return any(has_trait(node, OpTrait.DECISION) for node in producers)


def _has_separate_samples(batched: Array, first: Array, last: Array) -> bool:
    """Return whether `batched` holds both samples along some axis, or is the same for any input."""
    if not isinstance(batched, np.ndarray):  # A sequence or a map cannot be checked.
        return True
    is_constant = _is_close(batched, first) and _is_close(batched, last)
    if first.ndim == batched.ndim - 1:  # A Squeeze has removed the batch axis of one sample.
        first, last = first[None], last[None]
    axes = range(batched.ndim)
    return is_constant or any(_is_concatenation(batched, first, last, axis) for axis in axes)


def _is_concatenation(batched: Array, first: Array, last: Array, axis: int) -> bool:
    if not isinstance(batched, np.ndarray) or batched.ndim <= axis or batched.shape[axis] % 2:
        return False
    return all(map(_is_close, np.split(batched, 2, axis), (first, last)))


def _is_close(actual: Array, expected: Array) -> bool:
    if expected.dtype.kind != "f" or actual.shape != expected.shape:
        return np.array_equal(actual, expected)
    finite = expected[np.isfinite(expected)].astype(np.float64)
    tolerance = _MAX_RELATIVE_DIFFERENCE * finite.std() if finite.size else 0
    rounding = max(_MIN_RELATIVE_TOLERANCE, float(np.finfo(expected.dtype).eps))
    return np.allclose(actual, expected, rtol=rounding, atol=tolerance, equal_nan=True)
