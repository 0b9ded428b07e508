"""Softmax over an inner axis, as elementwise operators and reductions.

ONNX Runtime moves that axis last and then has a fixed cost for each row. For the short rows of a
detector's box distributions or a segmenter's classes, that takes five times as long.
"""

from collections.abc import Mapping
from math import prod

import onnx_ir as ir

from trtcalib.graph.building import NodeBuilder
from trtcalib.graph.decompositions import NodeExpander
from trtcalib.graph.nodes import get_attribute, get_output_name
from trtcalib.tensors import Shape

_MIN_CONTIGUOUS_VALUE_COUNT = 256


def is_slow_softmax(node: ir.Node, shapes: Mapping[str, Shape]) -> bool:
    """Return whether `node` is a Softmax with many values after its axis."""
    if node.domain or node.op_type != "Softmax" or not (shape := shapes.get(get_output_name(node))):
        return False
    return prod(shape[get_attribute(node, "axis", -1) :][1:]) >= _MIN_CONTIGUOUS_VALUE_COUNT


def replace_softmax(builder: NodeBuilder, node: ir.Node) -> ir.Value:
    """Append the nodes that compute the output of `node`, and return their result."""
    expander = NodeExpander(builder, node, {}, {}, {})
    source, axes = expander.get_input(0), [expander.get_attribute("axis")]
    maximum = expander.add_reduction("ReduceMax", source, axes)
    exponentials = expander.add("Exp", expander.add("Sub", source, maximum))
    result = expander.add("Div", exponentials, expander.add("ReduceSum", exponentials, axes))
    builder.graph.extend(expander.new_nodes)
    return result
