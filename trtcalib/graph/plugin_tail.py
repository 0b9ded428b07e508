"""TensorRT plugins at the end of a graph, which ONNX Runtime cannot run."""

from dataclasses import dataclass

import onnx_ir as ir

from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.building import NodeBuilder, select_outputs
from trtcalib.graph.nodes import (
    get_input_names,
    get_opset,
    get_output_names,
    get_used_names,
    iterate_nested_nodes,
)
from trtcalib.graph.op_traits import is_plugin_operator
from trtcalib.graph.operators import get_layer_type
from trtcalib.graph.passes.convert_opset import ConvertOpsetPass
from trtcalib.graph.type_inference import infer_partial_shapes


@dataclass(frozen=True, eq=False)
class PluginTail:
    """The plugin nodes of a model and all that depends on them."""

    model: ir.Model
    """Its inputs are inputs or outputs of the rest of the model."""
    output_names: tuple[str, ...]
    """The outputs of the whole model, in order."""

    def append_to(self, head: ir.Model, label: str) -> ir.Model:
        """Return a copy of `head` that ends with this tail. `label` names it in errors."""
        opset = get_opset(head)
        tail = ConvertOpsetPass(label, opset, opset)(self.model).model
        builder = NodeBuilder(head.clone())
        graph, values = builder.graph, dict(builder.values)
        graph.opset_imports.update({**tail.opset_imports, **head.opset_imports})
        for value in tail.graph.inputs:
            value.replace_all_uses_with(values[str(value.name)])
        nodes, constants = list(tail.graph), list(tail.graph.initializers.values())
        values |= {str(value.name): value for value in tail.graph.outputs}
        tail.graph.outputs.clear()
        tail.graph.initializers.clear()
        tail.graph.remove(nodes)
        for value in (*constants, *(value for node in nodes for value in node.outputs)):
            value.name = value.name and builder.generate_name(value.name)
        for node in nodes:
            is_duplicate = any(node.name == other.name for other in graph)
            node.name = (
                builder.generate_name(node.name) if node.name and is_duplicate else node.name
            )
        for value in constants:
            graph.register_initializer(value)
        graph.extend(nodes)
        graph.outputs.clear()
        graph.outputs.extend(values[name] for name in self.output_names)
        return builder.model


def find_tail_tensors(model: ir.Model) -> set[str]:
    """Return the tensors that depend on a plugin; none if a layer with weights reads one."""
    opset, tensors = get_opset(model), set[str]()

    def is_plugin(node: ir.Node) -> bool:
        return is_plugin_operator(node, opset) and node.op_identifier() not in model.functions

    for node in model.graph:
        nodes = (node, *iterate_nested_nodes(node))
        if any(map(is_plugin, nodes)) or (tensors and tensors.intersection(get_used_names(node))):
            has_weights = any(name in model.graph.initializers for name in get_input_names(node))
            if get_layer_type(node) and has_weights:
                return set()
            tensors.update(get_output_names(node))
    return tensors


def split_plugin_tail(model: ir.Model) -> tuple[ir.Model, PluginTail | None]:
    """Return the part of `model` before its trailing plugins, and those; or `model` and None.

    The tensors that the tail reads become outputs of the first part.
    """
    if not (tail_tensors := find_tail_tensors(model)):
        return model, None
    graph = GraphAnalysis(model)
    variable = set(graph.inputs)
    boundary: dict[str, None] = {}
    for node in graph.nodes:
        sources = [name for name in get_used_names(node) if name in variable]
        if tail_tensors.intersection(get_output_names(node)):
            boundary |= dict.fromkeys(sources)
        elif sources:
            variable.update(get_output_names(node))
    head_outputs = [name for name in graph.outputs if name not in tail_tensors]
    head_outputs += [name for name in boundary if name not in (*graph.inputs, *head_outputs)]
    if not head_outputs:
        return model, None
    head = select_outputs(model.clone(), head_outputs)
    shapes = infer_partial_shapes(model)
    for value in head.graph.outputs:
        if value.type is None and value.name in graph.types:
            value.dtype = graph.types[value.name]
            value.shape = ir.Shape(shapes[value.name]) if value.name in shapes else None
    tail = select_outputs(model.clone(), [name for name in graph.outputs if name in tail_tensors])
    typed_values = {value.name: value for value in (*head.graph.inputs, *head.graph.outputs)}
    _replace_inputs(tail, [typed_values[name] for name in boundary])
    return head, PluginTail(tail, tuple(graph.outputs))


def _replace_inputs(model: ir.Model, templates: list[ir.Value]) -> None:
    """Make the tensors named as `templates` the only inputs, and remove what computed them."""
    builder = NodeBuilder(model)
    model.graph.inputs.clear()
    for template in templates:
        value = ir.Value(name=template.name, type=template.type, shape=template.shape)
        builder.values[str(template.name)].replace_all_uses_with(value)
        model.graph.inputs.append(value)
    builder.finalize()
