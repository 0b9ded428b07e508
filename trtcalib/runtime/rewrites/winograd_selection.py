"""The convolutions for which Winograd's algorithm saves CPU time, by a static cost model.

Costs are in MACs of a direct convolution, as measured with AVX2. A timed choice would make the
rounding, and so the output files, differ from run to run.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import ceil, prod

import onnx_ir as ir

from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.layers import find_layers
from trtcalib.graph.nodes import get_attribute
from trtcalib.graph.operators import QuantizableLayer
from trtcalib.runtime.rewrites.winograd import KERNEL_SHAPE, TILE_SIZES, WinogradConvolution
from trtcalib.tensors import Shape

MAX_WEIGHT_COUNT = 48 * 2**20
"""The limit on the transformed weights of a model, of four bytes each."""
_MAX_COST_RATIO = 0.75
"""AVX-512 doubles the speed of MACs and not of copies, which then uses up this margin."""
_TRANSFORM_COST = 0.8
"""For each transformed value, times the number of values in its tile."""
_LAYOUT_COST, _TRANSPOSE_COST = 45, 8
"""For each input or output value. The first doubles for a tensor that exceeds the cache."""
_MAX_CACHED_VALUE_COUNT = 1_000_000
_PACKING_COST, _STREAMING_COST = 30, 8
"""For each transformed weight in each run."""
_PANEL_WIDTH = 16
"""A matrix product computes this many columns at once."""
_CHUNK_VALUE_COUNT, _MIN_CHUNK_TILE_COUNT = 400_000, 96
"""The transformed values of a chunk, unless its product would be too small to be efficient."""
_WEIGHT_SETUP_COST, _LAYER_SETUP_COST = 100, 400e6


def select_winograd_convolutions(
    graph: GraphAnalysis,
    shapes: Mapping[str, Shape],
    run_count: int,
) -> list[WinogradConvolution]:
    """Return the convolutions whose saving outweighs the time to rewrite them.

    Args:
        graph: The model.
        shapes: The shapes that are the same in each run, but for the batch size.
        run_count: The number of runs.
    """
    savings: dict[WinogradConvolution, float] = {}
    for layer in find_layers(graph):
        direct_cost = layer.count_macs(shapes) if _is_supported(graph, layer) else 0
        if not (direct_cost and layer.inputs[0] in shapes):
            continue
        image_count = shapes[layer.output][0]
        candidates = {
            x: (direct_cost - cost) * run_count - _WEIGHT_SETUP_COST * x.weight_count
            for x in _list_variants(layer, shapes)
            if (cost := _estimate_run_cost(x, image_count)) < _MAX_COST_RATIO * direct_cost
        }
        best = max(candidates, key=candidates.__getitem__, default=None)
        if best is not None and candidates[best] > _LAYER_SETUP_COST:
            savings[best] = candidates[best]
    selected, weight_count = [], 0
    for convolution in sorted(savings, key=lambda x: -savings[x] / x.weight_count):
        if weight_count + convolution.weight_count <= MAX_WEIGHT_COUNT:
            selected.append(convolution)
            weight_count += convolution.weight_count
    return selected


def _is_supported(graph: GraphAnalysis, layer: QuantizableLayer) -> bool:
    return (
        layer.node.op_type == "Conv"
        and graph.get_producer(layer.output) is layer.node
        and not layer.unsupported_reason
        and layer.weight_shape[2:] == KERNEL_SHAPE
        and layer.groups == 1
        and set(get_attribute(layer.node, "strides", [1])) == {1}
        and graph.types.get(layer.output) == ir.DataType.FLOAT
    )


def _list_variants(
    layer: QuantizableLayer, shapes: Mapping[str, Shape]
) -> Iterator[WinogradConvolution]:
    image_count, _, *output_size = shapes[layer.output]
    for tile_size, packs_weights in product(TILE_SIZES, (True, False)):
        whole = WinogradConvolution(
            layer=layer,
            input_size=shapes[layer.inputs[0]][2:],
            output_size=tuple(output_size),
            tile_size=tile_size,
            packs_weights=packs_weights,
            chunk_count=1,
        )
        tile_count = image_count * whole.chunk_size
        value_count = tile_count * whole.point_count**2 * max(layer.weight_shape[:2])
        chunk_count = min(
            value_count // _CHUNK_VALUE_COUNT, tile_count // _MIN_CHUNK_TILE_COUNT, whole.chunk_size
        )
        yield replace(whole, chunk_count=max(chunk_count, 1))


def _estimate_run_cost(convolution: WinogradConvolution, image_count: int) -> float:
    channel_counts, weight_count = convolution.layer.weight_shape[:2], convolution.weight_count
    position_count = image_count * prod(convolution.output_size)
    tile_count = image_count * convolution.chunk_size
    is_cached = position_count * max(channel_counts) <= _MAX_CACHED_VALUE_COUNT
    layout_cost = _LAYOUT_COST * (1 if is_cached else 2)
    chunk_cost = _TRANSFORM_COST * tile_count * convolution.point_count**4 * sum(channel_counts)
    if convolution.packs_weights:
        chunk_cost += weight_count * (tile_count + _PACKING_COST)
    else:
        column_count = ceil(tile_count / _PANEL_WIDTH) * _PANEL_WIDTH
        chunk_cost += weight_count * (column_count + _STREAMING_COST)
        layout_cost += _TRANSPOSE_COST
    return convolution.chunk_count * chunk_cost + layout_cost * position_count * sum(channel_counts)
