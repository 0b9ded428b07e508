"""ONNX's type and shape inference, run on a copy of the model that has no weights."""

import copy
from collections.abc import Iterator, Mapping
from typing import cast

import onnx
import onnx_ir as ir

from trtcalib.tensors import Shape

PartialShape = tuple[int | None, ...]
"""A dynamic dimension is None."""

_MAX_INLINE_ELEMENTS = 64
"""Inference needs the values of small constants such as axes and target shapes."""


def create_weightless_proto(model: ir.Model) -> onnx.ModelProto:
    """Return `model` with each large initializer replaced by a graph input of the same name."""
    graph, initializers = model.graph, []
    inputs = {value.name: value for value in graph.inputs}
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and tensor.size > _MAX_INLINE_ELEMENTS:
            inputs[name] = ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy()))
        else:
            initializers.append(value)
    # A view is several times as fast to create as a clone.
    view = ir.GraphView(
        list(inputs.values()),
        graph.outputs,
        nodes=graph,
        initializers=initializers,
        name=graph.name,
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        metadata_props=graph.metadata_props,
    )
    weightless = copy.copy(model)
    weightless.graph = cast(ir.Graph, view)
    return ir.to_proto(weightless)


def infer_element_types(model: ir.Model) -> dict[str, ir.DataType]:
    """Return the element type of each tensor for which ONNX can infer one, in subgraphs too."""
    types: dict[str, int] = {}
    inferred = onnx.shape_inference.infer_shapes(create_weightless_proto(model))
    for graph in reversed(list(iterate_graph_protos(inferred.graph))):
        types |= {name: tensor.elem_type for name, tensor in _iterate_tensor_types(graph)}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name: ir.DataType(element_type) for name, element_type in types.items() if element_type}


def infer_static_shapes(model: ir.Model, input_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shape of each tensor that ONNX can infer completely from `input_shapes`."""
    proto = create_weightless_proto(model)
    for value in (*proto.graph.input, *proto.graph.output):
        if value.name in input_shapes:
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(element_type, input_shapes[value.name])
            )
        elif value.name not in model.graph.initializers and value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    graph = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    shapes = {
        name: tuple(dimension.dim_value for dimension in tensor.shape.dim)
        for name, tensor in _iterate_tensor_types(graph)
        if tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
    }
    return shapes | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}


def infer_partial_shapes(model: ir.Model) -> dict[str, PartialShape]:
    """Return the shape of each tensor whose rank ONNX can infer, in subgraphs too."""
    proto = create_weightless_proto(model)
    for value in proto.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    return get_declared_shapes(ir.serde.deserialize_graph(inferred.graph))


def get_declared_shapes(graph: ir.Graph) -> dict[str, PartialShape]:
    """Return the shapes that `graph` and its subgraphs store."""
    return {
        name: tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)
        for name, value in ir.convenience.create_value_mapping(graph).items()
        if value.shape is not None
    }


def iterate_graph_protos(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and then its subgraphs, at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iterate_graph_protos(attribute.g)


def _iterate_tensor_types(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TypeProto.Tensor]]:
    for value in (*graph.input, *graph.value_info, *graph.output):
        yield value.name, value.type.tensor_type
