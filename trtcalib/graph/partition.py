"""Splitting a model into segments that run one after another."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import onnx_ir as ir

from trtcalib.graph.nodes import get_output_names, get_used_names


def partition_model(
    model: ir.Model, first_tensors: Iterable[str], types: Mapping[str, ir.DataType]
) -> list[ir.Model]:
    """Return copies of consecutive parts of `model`, which exchange tensors by name.

    A segment's inputs are inputs of `model` or outputs of earlier segments. Constants are computed
    in each segment that reads them.

    Args:
        model: A topologically sorted model without unused nodes.
        first_tensors: The producer of each starts a segment, unless a value that is not in `types`
            would have to cross that boundary.
        types: The element type of each tensor.
    """
    graph = model.graph
    # For each value that is not constant, the indices of the nodes that output and read it.
    producers = {str(value.name): -1 for value in graph.inputs}
    readers: dict[str, list[int]] = {}
    for index, node in enumerate(graph):
        names = [name for name in get_used_names(node) if name in producers]
        producers |= dict.fromkeys(get_output_names(node) if names else (), index)
        for name in names:
            readers.setdefault(name, []).append(index)
    untyped = [(producers[t], indices[-1]) for t, indices in readers.items() if t not in types]
    starts = {
        index
        for index in (producers.get(name, 0) for name in first_tensors)
        if not any(0 <= first < index <= last for first, last in untyped)
    }
    results = [str(value.name) for value in graph.outputs]
    segments = []
    for start, stop in pairwise(sorted({0, *starts, len(graph)})):
        inputs = [
            name
            for name, indices in readers.items()
            if producers[name] < start and any(start <= index < stop for index in indices)
        ]
        outputs = [t for t, x in readers.items() if start <= producers[t] < stop <= x[-1]]
        outputs += [t for t in results if start <= producers.get(t, len(graph) - 1) < stop]
        if not outputs:
            continue
        segment = ir.convenience.extract(graph, inputs, list(dict.fromkeys(outputs)))
        for value in segment.inputs:
            value.type = value.type or ir.TensorType(types[str(value.name)])
        segments.append(ir.Model(segment, ir_version=model.ir_version))
    return segments
