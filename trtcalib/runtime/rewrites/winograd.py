"""3x3 convolutions as Winograd's minimal filtering, written in standard operators.

ONNX Runtime convolves directly on the CPU. Tiles of 4x4 outputs need a quarter of those
multiplications, at a rounding error of about 1e-5 of the largest output in a tile.
See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, prod

import numpy as np
import onnx_ir as ir

from trtcalib.graph.building import NodeBuilder
from trtcalib.graph.decompositions import NodeExpander
from trtcalib.graph.nodes import get_attribute
from trtcalib.graph.operators import QuantizableLayer
from trtcalib.tensors import Array, Shape

KERNEL_SHAPE = (3, 3)
TILE_SIZES = (2, 3, 4, 5)
_INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5, -2)
"""With infinity as the last point. Small integers and their inverses round least."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WinogradConvolution:
    """How one convolution with a stride of 1 and one group is computed."""

    layer: QuantizableLayer
    input_size: Shape
    output_size: Shape
    tile_size: int
    """The height and width of a tile of outputs."""
    packs_weights: bool
    """Whether the weights are the right operand of the product, which is repacked in each run."""
    chunk_count: int
    """The tiles are processed in this many parts, so that a part stays in the CPU's cache."""

    @property
    def point_count(self) -> int:
        """The height and width of a tile of inputs, and of a transformed tile."""
        return self.tile_size + KERNEL_SHAPE[0] - 1

    @property
    def dilations(self) -> Sequence[int]:
        """Outputs that are this far apart share inputs, and therefore a tile."""
        return tuple(get_attribute(self.layer.node, "dilations", (1, 1)))

    @property
    def tile_counts(self) -> Shape:
        """The number of tiles along each spatial axis."""
        axes = zip(self.output_size, self.dilations, strict=True)
        return tuple(ceil(size / (self.tile_size * step)) * step for size, step in axes)

    @property
    def chunk_size(self) -> int:
        """The number of tiles of each image in one chunk."""
        return ceil(prod(self.tile_counts) / self.chunk_count)

    @property
    def weight_count(self) -> int:
        """The number of transformed weights."""
        return self.point_count**2 * prod(self.layer.weight_shape[:2])


@cache
def _compute_transforms(tile_size: int) -> tuple[Array, Array, Array]:
    """Return the matrices that transform one axis of the inputs, the weights and the products."""
    point_count = tile_size + KERNEL_SHAPE[0] - 1

    def evaluate_polynomial(coefficient_count: int) -> Array:
        points = _INTERPOLATION_POINTS[: point_count - 1]
        powers = np.vander(points, coefficient_count, increasing=True)
        return np.vstack([powers, np.eye(coefficient_count)[-1]])

    return (
        np.linalg.inv(evaluate_polynomial(point_count)).T.astype(np.float32),
        evaluate_polynomial(KERNEL_SHAPE[0]).astype(np.float32),
        evaluate_polynomial(tile_size).T.astype(np.float32),
    )


def transform_weights(convolution: WinogradConvolution) -> Array:
    """Return [point, input channel, output channel]; transposed unless `packs_weights` is set."""
    weight, matrix = (
        np.asarray(convolution.layer.weight),
        _compute_transforms(convolution.tile_size)[1],
    )
    kernels = weight.swapaxes(0, 1) if convolution.packs_weights else weight
    transformed = np.kron(matrix, matrix) @ kernels.reshape(-1, prod(KERNEL_SHAPE)).T
    return np.asarray(transformed).reshape(-1, *kernels.shape[:2])


def _compute_gather_indices(convolution: WinogradConvolution) -> tuple[Array, Array]:
    """Return the flat input position of each [chunk, point, tile], and each output's row.

    Padding has the position after the last one. The rows are ordered as [chunk, position, tile].
    """
    tables = convolution.layer.compute_im2col_indices(convolution.input_size)
    tile_size, inputs, positions, tiles = convolution.tile_size, [], [], []
    for table, step, count in zip(
        tables, convolution.dilations, convolution.tile_counts, strict=True
    ):
        spans, phases = np.divmod(np.arange(count), step)
        origins = table[0, 0] + spans * tile_size * step + phases
        inputs.append(origins + step * np.arange(convolution.point_count)[:, None])
        steps, phases = np.divmod(np.arange(len(table)), step)
        positions.append(steps % tile_size)
        tiles.append(steps // tile_size * step + phases)
    height, width = convolution.input_size
    rows, columns = inputs[0][:, None, :, None], inputs[1][None, :, None, :]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    input_indices = np.where(is_inside, rows * width + columns, height * width)
    chunk_count, chunk_size = convolution.chunk_count, convolution.chunk_size
    # The last chunk is filled up with repeated tiles, whose outputs are not read.
    chunk_tiles = np.arange(chunk_count * chunk_size).reshape(chunk_count, -1)
    input_indices = input_indices.reshape(convolution.point_count**2, -1)
    input_indices = input_indices.take(chunk_tiles, axis=1, mode="clip").swapaxes(0, 1)
    chunks, offsets = np.divmod(
        np.ravel_multi_index(np.ix_(*tiles), convolution.tile_counts), chunk_size
    )
    output_indices = np.ravel_multi_index(
        (chunks, *np.ix_(*positions), offsets), (chunk_count, tile_size, tile_size, chunk_size)
    )
    return np.ascontiguousarray(input_indices, np.int64), output_indices.ravel().astype(np.int64)


def replace_convolution(
    builder: NodeBuilder, convolution: WinogradConvolution, weights: ir.Value
) -> ir.Value:
    """Append the nodes that compute the layer's output from `weights`, and return their result.

    The batch and channel axes are moved last, so that each Gather copies long rows.
    """
    node = builder.values[convolution.layer.output].producer()
    assert node is not None
    expander = NodeExpander(builder, node, {}, {}, {})
    add, (input_indices, output_indices) = expander.add, _compute_gather_indices(convolution)
    x = add("Reshape", expander.get_input(0), (-1, prod(convolution.input_size)))
    x = add("Pad", add("Transpose", x, perm=(1, 0)), (0, 0, 1, 0))
    if convolution.chunk_count == 1:
        x = _convolve_tiles(expander, convolution, add("Gather", x, input_indices[0]), weights)
    else:
        body = NodeExpander(builder, node, {}, {}, {})
        indices = ir.val(builder.generate_name(f"{x.name}/indices"), ir.DataType.INT64)
        result = _convolve_tiles(body, convolution, body.add("Gather", x, indices), weights)
        result.dtype = ir.DataType.FLOAT
        graph = ir.Graph([indices], [result], nodes=body.new_nodes, name=result.name)
        x = add("Scan", input_indices, body=graph, num_scan_inputs=1)
    row_count = convolution.chunk_count * convolution.tile_size**2 * convolution.chunk_size
    x = add("Gather", add("Reshape", x, (row_count, -1)), output_indices)
    output_shape = (-1, convolution.layer.weight_shape[0], *convolution.output_size)
    x = add("Reshape", add("Transpose", x, perm=(1, 0)), output_shape)
    if bias := expander.get_optional_input(2):
        x = add("Add", x, add("Reshape", bias, (-1, 1, 1)))
    builder.graph.extend(expander.new_nodes)
    return x


def _convolve_tiles(
    expander: NodeExpander, convolution: WinogradConvolution, tiles: ir.Value, weights: ir.Value
) -> ir.Value:
    """Map [point, tile, image, input channel] to [position, tile, image, output channel]."""
    add, point_count = expander.add, convolution.point_count
    input_matrix, _, output_matrix = _compute_transforms(convolution.tile_size)
    output_channel_count, channel_count = convolution.layer.weight_shape[:2]

    def transform_tiles(matrix: Array, x: ir.Value) -> ir.Value:
        x = add("MatMul", matrix, add("Reshape", x, (point_count, -1)))
        return add("MatMul", matrix, add("Reshape", x, (*matrix.shape, -1)))

    x = add("Reshape", transform_tiles(input_matrix, tiles), (point_count**2, -1, channel_count))
    if convolution.packs_weights:
        return transform_tiles(output_matrix, add("MatMul", x, weights))
    x = transform_tiles(output_matrix, add("MatMul", weights, add("Transpose", x, perm=(0, 2, 1))))
    x = add("Reshape", x, (convolution.tile_size**2, output_channel_count, -1))
    return add("Transpose", x, perm=(0, 2, 1))
