"""Converting a model to another version of the standard operator set."""

import logging

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcalib.errors import InputError
from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.building import select_outputs
from trtcalib.graph.nodes import get_attribute, get_opset
from trtcalib.graph.op_traits import is_standard_operator
from trtcalib.graph.type_inference import create_weightless_proto

log = logging.getLogger(__name__)

MIN_OPSET, MAX_OPSET = 13, 17
"""Per-channel Q/DQ needs opset 13, and TensorRT 8.5 parses up to 17."""
_OPAQUE_DOMAIN = "trtcalib.opaque"
"""The converter rejects unknown operators in the default domain, and skips those in others."""
_PAD_AXES_INDEX = 3
_CONVERSION_ERRORS = (
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.checker.ValidationError,
)


class ConvertOpsetPass(ir.passes.PassBase):
    """Convert to the nearest opset in a range. A model that cannot be lowered is left unchanged."""

    in_place = changes_input = False

    def __init__(self, label: str, min_opset: int = MIN_OPSET, max_opset: int = MAX_OPSET) -> None:
        self._label, self._min_opset, self._max_opset = label, min_opset, max_opset

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        source = get_opset(model)
        target = min(max(source, self._min_opset), self._max_opset)
        try:
            if target != source:
                return ir.passes.PassResult(_convert_model(model, source, target), modified=True)
        except _CONVERSION_ERRORS as error:
            if source < target:
                raise InputError(
                    f"{self._label}: cannot convert the model from opset {source} to {target} "
                    f"({error}). Export it again at opset {MAX_OPSET}."
                ) from error
            log.info("%s stays at opset %d, which TensorRT 8 may not parse.", self._label, source)
        return ir.passes.PassResult(model.clone(), modified=False)


def _convert_model(model: ir.Model, source: int, target: int) -> ir.Model:
    graph = GraphAnalysis(model)
    # The converter renames the outputs of the nodes that it replaces, except graph outputs.
    exposed = select_outputs(model.clone(), list(dict.fromkeys(graph.outputs + graph.activations)))
    for node in exposed.graph.all_nodes():
        is_lowered_pad = source > target and _is_plain_pad(node)
        if not node.domain and (is_lowered_pad or not is_standard_operator(node, source)):
            node.domain, exposed.opset_imports[_OPAQUE_DOMAIN] = _OPAQUE_DOMAIN, 1
    proto = onnx.version_converter.convert_version(create_weightless_proto(exposed), target)
    del proto.graph.output[:]
    proto.graph.output.extend(ir.to_proto(value) for value in model.graph.outputs)
    del proto.graph.value_info[:]
    proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import, True)
    converted = ir.from_proto(proto)
    if source > target:
        _remove_default_attributes(converted, source, target)
        _validate_nodes(converted)
    if converted.opset_imports.pop(_OPAQUE_DOMAIN, None):
        for node in converted.graph.all_nodes():
            node.domain = "" if node.domain == _OPAQUE_DOMAIN else node.domain
    for value in list(converted.graph.inputs):
        if value.name in model.graph.initializers:
            converted.graph.inputs.remove(value)
            value.const_value = model.graph.initializers[str(value.name)].const_value
            converted.graph.register_initializer(value)
    return RemoveUnusedNodesPass()(converted).model


def _is_plain_pad(node: ir.Node) -> bool:
    """Return whether `node` is a Pad that opset 13 has too; onnx 1.23 cannot lower any Pad."""
    is_wrapping = get_attribute(node, "mode") == "wrap"
    return node.op_type == "Pad" and len(node.inputs) <= _PAD_AXES_INDEX and not is_wrapping


def _remove_default_attributes(model: ir.Model, source: int, target: int) -> None:
    """Remove attributes that `target` lacks and that have their default value."""
    for node in model.graph.all_nodes():
        if not onnx.defs.has(node.op_type, target, node.domain):
            continue
        new, old = (onnx.defs.get_schema(node.op_type, v, node.domain) for v in (source, target))
        for name in (node.attributes.keys() & new.attributes.keys()) - old.attributes.keys():
            default = new.attributes[name].default_value
            value = node.attributes[name].value
            is_undilated = name == "dilations" and set(value) == {1}
            if is_undilated or value in (default.i, default.s.decode()):
                del node.attributes[name]


def _validate_nodes(model: ir.Model) -> None:
    """Check the nodes against their schemas. Inputs and outputs may lack a declared shape."""
    proto = ir.to_proto(model)
    del proto.graph.output[:]
    for value in proto.graph.input:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(proto)
