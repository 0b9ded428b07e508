"""A model in which an extra input selects, for each layer, its float or its quantized form."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtcalib.graph.building import NodeBuilder
from trtcalib.graph.operators import QuantizableLayer
from trtcalib.quantization.layer_editing import reshape_channel_vector, set_layer_weight
from trtcalib.quantization.parameters import ModelQuantParams
from trtcalib.quantization.passes.insert_qdq import add_qdq_pair

Site = QuantizableLayer | str
"""A layer, or a quantized tensor that no layer reads."""


class InsertLayerSwitchesPass(ir.passes.InPlacePass):
    """Make the quantization of each site conditional, so that one session serves every subset.

    Element i of the boolean input `switch_input` is true to quantize `sites[i]`. For a layer, that
    covers its inputs, its weights and, with `quantizes_outputs`, its output.
    """

    def __init__(
        self, sites: Sequence[Site], parameters: ModelQuantParams, quantizes_outputs: bool
    ) -> None:
        self._sites, self._parameters = sites, parameters
        self._quantizes_outputs = quantizes_outputs
        self.switch_input = ""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        builder = NodeBuilder(model)
        self.switch_input = builder.generate_name("switches")
        switches = ir.val(self.switch_input, ir.DataType.BOOL, [len(self._sites)])
        model.graph.inputs.append(switches)
        for index, site in enumerate(self._sites):
            operand = builder.add_constant("switch_index", np.int64(index))
            condition = builder.add_node("Gather", [switches, operand], "switch")
            if isinstance(site, str):
                self._switch_tensor(builder, site, condition)
            else:
                self._switch_layer(builder, site, condition)
        return builder.finalize()

    def _switch_tensor(self, builder: NodeBuilder, tensor: str, condition: ir.Value) -> None:
        value = builder.values[tensor]
        uses = list(value.uses())
        dequantized = add_qdq_pair(builder, value, self._parameters.activation_scales[tensor])
        selected = builder.add_node("Where", [condition, dequantized, value], f"{tensor}/switched")
        for consumer, index in uses:
            consumer.replace_input_with(index, selected)
        if value.is_graph_output():  # The model may be a segment, whose outputs the next one reads.
            builder.replace_graph_output(value, selected, "unswitched")

    def _switch_layer(
        self, builder: NodeBuilder, layer: QuantizableLayer, condition: ir.Value
    ) -> None:
        node = builder.values[layer.output].producer()
        assert node is not None
        branches = [self._create_branch(builder, layer, node, x) for x in (True, False)]
        node.op_type = "If"
        node.attributes.clear()
        for name, branch in zip(("then_branch", "else_branch"), branches, strict=True):
            node.attributes[name] = ir.AttrGraph(name, branch)
        node.resize_inputs(1)
        node.replace_input_with(0, condition)

    def _create_branch(
        self, builder: NodeBuilder, layer: QuantizableLayer, node: ir.Node, is_quantized: bool
    ) -> ir.Graph:
        """Append a copy of `node` to the main graph, and move what was appended to a subgraph."""
        last_node, scales = builder.graph[-1], self._parameters.activation_scales
        inputs = list(node.inputs)
        for index, name in enumerate(layer.inputs if is_quantized else ()):
            inputs[index] = add_qdq_pair(builder, builder.values[name], scales[name])
        output = builder.add_node(node.op_type, inputs, f"{layer.output}/branch", **node.attributes)
        if is_quantized and layer.weight is not None:
            copy, parameters = builder.graph[-1], self._parameters
            set_layer_weight(
                builder, layer, copy, lambda: parameters.get_weights(layer).dequantize()
            )
            weights = parameters.weights.get(layer.name)
            if weights is not None and weights.bias_correction is not None:
                correction = reshape_channel_vector(layer, weights.bias_correction)
                operand = builder.add_constant(f"{layer.name}/bias_correction", correction)
                output = builder.add_node("Add", [output, operand], f"{layer.output}/corrected")
        if is_quantized and self._quantizes_outputs and layer.output in scales:
            output = add_qdq_pair(builder, output, scales[layer.output])
        nodes: list[ir.Node] = []
        while builder.graph[-1] is not last_node:
            nodes.insert(0, builder.graph[-1])
            builder.graph.remove(nodes[0])
        output.dtype = ir.DataType.FLOAT
        return ir.Graph(
            [], [output], nodes=nodes, name=builder.generate_name(f"{layer.name}/branch")
        )
