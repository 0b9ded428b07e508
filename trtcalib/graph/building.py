"""Adding nodes and constants, with readable unique names, to a model that a pass is modifying."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes.common import RemoveUnusedNodesPass


class NodeBuilder:
    """Appends to the main graph of `model`. Call `finalize` after the last modification."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.values = ir.convenience.create_value_mapping(model.graph)
        """The tensors by the names that they had when the builder was created."""
        self._names = {*self.values, *(node.name for node in model.graph.all_nodes())}

    def generate_name(self, prefix: str) -> str:
        """Return `prefix`, with a numeric suffix if the model already uses that name."""
        name, suffix = prefix, 1
        while name in self._names:
            suffix += 1
            name = f"{prefix}_{suffix}"
        self._names.add(name)
        return name

    def add_constant(self, prefix: str, array: ArrayLike | ir.TensorProtocol) -> ir.Value:
        """Register an initializer."""
        name = self.generate_name(prefix)
        value = ir.Value(name=name, const_value=_convert_to_tensor(array))
        self.graph.register_initializer(value)
        return value

    def add_node(
        self, op_type: str, inputs: Sequence[ir.Value | None], prefix: str, **attributes: Any
    ) -> ir.Value:
        """Append a node with one output, and return that output."""
        output = ir.Value(name=self.generate_name(prefix))
        name = self.generate_name(f"{output.name}/{op_type}")
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=name))
        return output

    def replace_with_constant(self, value: ir.Value, array: ArrayLike | ir.TensorProtocol) -> None:
        """Replace a node's output with an initializer of the same name."""
        name = str(value.name)
        value.name = self.generate_name(f"{name}/folded")
        constant = ir.Value(name=name, const_value=_convert_to_tensor(array))
        self.graph.register_initializer(constant)
        value.replace_all_uses_with(constant, replace_graph_outputs=True)

    def replace_graph_output(self, output: ir.Value, replacement: ir.Value, suffix: str) -> None:
        """Return `replacement` under the name and type of `output`, which gets a `suffix`."""
        name = output.name
        output.name = self.generate_name(f"{name}/{suffix}")
        replacement.name, replacement.type, replacement.shape = name, output.type, output.shape
        output.type = output.shape = None
        for index, value in enumerate(self.graph.outputs):
            if value is output:
                self.graph.outputs[index] = replacement

    def cast_interface_to_fp32(self, value: ir.Value) -> str:
        """Insert a Cast after a graph input or before a graph output, so that nodes see float32.

        Returns:
            The name of the float32 tensor.
        """
        if value.is_graph_input():
            uses = value.uses()
            cast = self.add_node("Cast", [value], f"{value.name}/float32", to=ir.DataType.FLOAT)
            for node, index in uses:
                node.replace_input_with(index, cast)
            return str(cast.name)
        cast = self.add_node("Cast", [value], f"{value.name}/cast", to=value.dtype)
        self.replace_graph_output(value, cast, "float32")
        return str(value.name)

    def finalize(self) -> ir.passes.PassResult:
        """Restore topological order and remove the nodes and initializers that are unused."""
        self.graph.sort()
        RemoveUnusedNodesPass()(self.model)
        return ir.passes.PassResult(self.model, modified=True)


def _convert_to_tensor(array: ArrayLike | ir.TensorProtocol) -> ir.TensorProtocol:
    return array if isinstance(array, ir.LazyTensor) else ir.Tensor(np.asarray(array))


def cast_tensor(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.LazyTensor:
    """Return `tensor` as `dtype`. It is converted on each use, so that no copy stays in memory."""
    return ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy().astype(dtype.numpy())),
        dtype,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
    )


def select_outputs(model: ir.Model, tensors: Sequence[str]) -> ir.Model:
    """Make `tensors` the outputs of `model`, in place, and remove what they do not need."""
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in tensors)
    return RemoveUnusedNodesPass()(model).model
