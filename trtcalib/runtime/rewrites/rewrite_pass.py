"""Selecting and applying the rewrites for one pass over the samples."""

from collections.abc import Mapping

import onnx_ir as ir

from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.building import NodeBuilder
from trtcalib.graph.type_inference import infer_static_shapes
from trtcalib.parallel import map_in_order
from trtcalib.runtime.rewrites.softmax import is_slow_softmax, replace_softmax
from trtcalib.runtime.rewrites.winograd import replace_convolution, transform_weights
from trtcalib.runtime.rewrites.winograd_selection import select_winograd_convolutions
from trtcalib.tensors import FeedDict, Shape


class RewriteForCpuPass(ir.passes.InPlacePass):
    """Replace the operators that have a faster form. Their outputs keep their names.

    Winograd's weights are several times larger than the original ones. They become graph inputs, so
    that a session makes no copy of them; `constants` holds their values.

    Args:
        graph: The model, of which the pass is given a copy or a part.
        input_shapes: The shape of each input. Only the batch size may differ between runs.
        run_count: The number of runs that the time to rewrite is weighed against.
    """

    def __init__(
        self, graph: GraphAnalysis, input_shapes: Mapping[str, Shape], run_count: int
    ) -> None:
        super().__init__()
        # A shape that was measured on one sample might depend on its values.
        self._shapes = infer_static_shapes(graph.model, input_shapes)
        self._convolutions = select_winograd_convolutions(graph, self._shapes, run_count)
        self.constants: FeedDict = {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        softmax_nodes = [node for node in model.graph if is_slow_softmax(node, self._shapes)]
        if not (softmax_nodes or self._convolutions):
            return ir.passes.PassResult(model, modified=False)
        builder = NodeBuilder(model)
        replacements = {node.outputs[0]: replace_softmax(builder, node) for node in softmax_nodes}
        convolutions = [x for x in self._convolutions if x.layer.output in builder.values]
        transformed = map_in_order(transform_weights, convolutions)
        for convolution, array in zip(convolutions, transformed, strict=True):
            output = builder.values[convolution.layer.output]
            name = builder.generate_name(f"{output.name}/weights")
            weights = ir.val(name, ir.DataType.FLOAT, ir.Shape(array.shape))
            builder.graph.inputs.append(weights)
            self.constants[name] = array
            replacements[output] = replace_convolution(builder, convolution, weights)
        for old, new in replacements.items():
            new.name, old.name, new.type = old.name, new.name, old.type
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        return builder.finalize()
