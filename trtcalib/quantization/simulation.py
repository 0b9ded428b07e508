"""Loading a Q/DQ model to simulate it in floating-point arithmetic."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtcalib.graph.building import NodeBuilder
from trtcalib.graph.nodes import get_attribute
from trtcalib.quantization.qdq_matching import QdqMatch, match_qdq
from trtcalib.runtime.ort_runner import OrtRunner


def create_simulator(model: ir.Model, label: str) -> OrtRunner:
    """Return a session of `model`, which is not modified.

    ONNX Runtime rounds a weight whose scales lie along its last axis one value at a time, which is
    most of a transformer's load time. NumPy rounds those weights here, to the same values.
    """
    if any(_find_last_axis_weights(model)):
        builder = NodeBuilder(model.clone())
        for match in list(_find_last_axis_weights(builder.model)):
            builder.replace_with_constant(match.node.outputs[0], _create_rounded_tensor(match))
        model = builder.finalize().model
    return OrtRunner(model, label)


def _find_last_axis_weights(model: ir.Model) -> Iterator[QdqMatch]:
    for match in filter(None, map(match_qdq, model.graph)):
        weight, quantize_node = match.source.const_value, match.quantize_node
        if (
            weight is not None
            and quantize_node is not None
            and weight.dtype == ir.DataType.FLOAT
            and match.scale.dtype == weight.dtype.numpy()
            and match.scale.size > 1
            and match.is_symmetric_int8
            and get_attribute(match.node, "axis", 1) in (-1, len(weight.shape) - 1)
            and _have_same_parameters(quantize_node, match.node)
        ):
            yield match


def _have_same_parameters(first: ir.Node, second: ir.Node) -> bool:
    return first.inputs[1:] == second.inputs[1:] and get_attribute(
        first, "axis", 1
    ) == get_attribute(second, "axis", 1)


def _create_rounded_tensor(match: QdqMatch) -> ir.LazyTensor:
    weight = match.source.const_value
    assert weight is not None
    return ir.LazyTensor(
        lambda: ir.Tensor(np.asarray(match.dequantize_constant())),
        weight.dtype,
        ir.Shape(weight.shape.numpy()),
    )
