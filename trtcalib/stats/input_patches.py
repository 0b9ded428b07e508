"""A sample of the vectors that each layer multiplies by its weights."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from trtcalib.graph.operators import QuantizableLayer
from trtcalib.stats.kernels.patches import decode_rows, encode_rows
from trtcalib.stats.reductions import Batch, PatchIndices, ReducedBatch, Reductions, split_shape
from trtcalib.tensors import Array, Shape

MAX_TOTAL_VALUES, MAX_LAYER_VALUES = 100_000_000, 24_000_000
"""The limits on the stored values, of two bytes each, unless `MIN_ROW_COUNT` exceeds them."""
MIN_ROW_COUNT = 64
_ROWS_PER_COLUMN, _ROW_COUNT_RANGE = 8, (2048, 5120)
_FULL_SAMPLE_COUNT, _MIN_SIZE_FRACTION = 256, 0.5
"""Fewer samples get a lower limit on their rows, so that fitting does not outlast their pass."""
_DEPTHWISE_ROW_COUNT, _MIN_DEPTHWISE_GROUPS, _MAX_DEPTHWISE_COLUMNS = 512, 9, 63
"""Many narrow groups need few rows, because each group is fitted separately."""
_POSITION_STRIDE = 2654435761
"""A prime: its multiples visit every output position once, in a scattered order."""
_VALIDATION_PERIOD = 5
_BLOCK_VALUES = 250_000


@dataclass(frozen=True, eq=False, kw_only=True)
class InputPatches:
    """Rows of shape [channel, kernel position], stored with the precision of float16."""

    encoded: Array
    """uint16 [row, channel, kernel position]; see `encode_rows`."""
    exponent_biases: Array
    sample_ranks: Array
    """For each row, the rank of its sample among those that have rows; -1 for an unused row."""

    @classmethod
    def create_empty(cls, encoded: Array) -> "InputPatches":
        """Return unused rows, which will be stored in `encoded`."""
        return cls(
            encoded=encoded,
            exponent_biases=np.zeros(len(encoded), np.int32),
            sample_ranks=np.full(len(encoded), -1),
        )

    def store_rows(self, start: int, rows: Array, sample_ranks: Array) -> None:
        """Overwrite the rows from index `start` on with contiguous float32 `rows`."""
        stop, column_count = start + len(rows), prod(rows.shape[1:])
        encoded = self.encoded[start:stop].reshape(len(rows), column_count)
        encode_rows(rows.reshape(encoded.shape), encoded, self.exponent_biases[start:stop])
        self.sample_ranks[start:stop] = sample_ranks

    def get_rows(self, validation: bool) -> Array:
        """Return, as float32, the rows for fitting, or the rows of other samples for validation."""
        return self._decode_rows(self._select_rows(validation))

    def iterate_blocks(self, validation: bool) -> Iterator[Array]:
        """Yield the rows of `get_rows` in blocks of bounded size."""
        indices = self._select_rows(validation)
        block_size = math.ceil(_BLOCK_VALUES / prod(self.encoded.shape[1:]))
        for block in np.split(indices, range(block_size, len(indices), block_size)):
            yield self._decode_rows(block)

    def _select_rows(self, validation: bool) -> Array:
        is_used = self.sample_ranks >= 0
        is_validation = self.sample_ranks % _VALIDATION_PERIOD == _VALIDATION_PERIOD - 1
        if not is_validation[is_used].any():  # With so few samples, hold out positions instead.
            is_validation = np.arange(len(is_used)) % _VALIDATION_PERIOD == 0
        is_selected = is_used & (is_validation == validation)
        return np.flatnonzero(is_selected if is_selected.any() else is_used)

    def _decode_rows(self, indices: Array) -> Array:
        rows = decode_rows(
            self.encoded.reshape(len(self.encoded), -1), self.exponent_biases, indices
        )
        return rows.reshape(len(indices), *self.encoded.shape[1:])


class _LayerPatchSampler:
    """A `PatchSampler` that distributes a layer's rows evenly over `sample_indices`.

    `storage` is uint16 [row, channel, kernel position], with the largest number of rows.
    """

    def __init__(
        self, layer: QuantizableLayer, shape: Shape, storage: Array, sample_indices: Sequence[int]
    ) -> None:
        self.layer, self.tensor, self.channel_axis = layer, layer.inputs[0], layer.channel_axis
        self._spatial_shape = self._get_spatial_shape(shape)
        tables = layer.compute_im2col_indices(self._spatial_shape)
        position_count = split_shape(shape, self.channel_axis)[0] * prod(map(len, tables))
        row_count = min(len(storage), len(sample_indices) * max(position_count, 1))
        self._sample_indices = sample_indices
        self._row_samples = np.take(
            sample_indices, np.arange(row_count) * len(sample_indices) // row_count
        )
        self._sample_ranks = np.cumsum(np.diff(self._row_samples, prepend=-1) > 0) - 1
        self._precomputed = self._compute_positions(self._spatial_shape, slice(0, row_count))
        self.patches = InputPatches.create_empty(storage[:row_count])

    def select_patches(self, batch: Batch, shape: Shape) -> PatchIndices:
        rows, spatial_shape = self._get_rows(batch), self._get_spatial_shape(shape)
        if 0 in shape:
            rows = slice(0, 0)
        if spatial_shape == self._spatial_shape:
            quotients, positions = (array[rows] for array in self._precomputed)
        else:
            quotients, positions = self._compute_positions(spatial_shape, rows)
        part_count = batch.count_parts(shape, self.channel_axis)
        part_size = split_shape(shape, self.channel_axis)[0] // part_count
        outer = quotients % max(part_size, 1)
        if part_count > 1:
            outer += (self._row_samples[rows] - batch.sample_indices.start) * part_size
        return PatchIndices(outer, positions)

    def store_patches(self, batch: Batch, patches: Array) -> None:
        if len(patches):
            rows = self._get_rows(batch)
            self.patches.store_rows(rows.start, patches, self._sample_ranks[rows])

    def _get_rows(self, batch: Batch) -> slice:
        indices = batch.sample_indices
        row_count, samples = len(self._row_samples), self._sample_indices
        start, stop = (
            math.ceil(bisect_left(samples, index) * row_count / len(samples))
            for index in (indices.start, indices.stop)
        )
        return slice(start, stop)

    def _get_spatial_shape(self, shape: Shape) -> Shape:
        return shape[2:] if self.layer.is_conv else ()

    def _compute_positions(self, spatial_shape: Shape, rows: slice) -> tuple[Array, Array]:
        """Return a pseudorandom outer index, and the flat input positions, for each row."""
        quotients = np.arange(rows.start, rows.stop, dtype=np.int64) * _POSITION_STRIDE
        positions = np.zeros((1, len(quotients)), np.int32)  # NumPy is faster with rows last.
        tables = self.layer.compute_im2col_indices(spatial_shape)
        for size, table in zip(spatial_shape, tables, strict=True):
            if not len(table):
                table = np.full((1, table.shape[1]), -1)
            quotients, output_indices = np.divmod(quotients, len(table))
            table = np.where(table < size, table, -1).astype(np.int32)
            leading, indices = positions[:, None], table.T[:, output_indices]
            positions = np.where((leading | indices) >= 0, leading * size + indices, -1)
            positions = positions.reshape(prod(positions.shape[:2]), len(quotients))
        return quotients, np.ascontiguousarray(positions.T)


class InputPatchCollector:
    """A `Collector` of `InputPatches`, whose memory does not depend on the sample count.

    Args:
        layers: Layers with constant weights.
        shapes: The shape of each layer's input for the first sample.
        sample_indices: The samples to take patches from, in ascending order.
    """

    def __init__(
        self,
        layers: Sequence[QuantizableLayer],
        shapes: Mapping[str, Shape],
        sample_indices: Sequence[int],
    ) -> None:
        row_counts = [_compute_row_count(layer, len(sample_indices)) for layer in layers]
        widths = [prod(_get_patch_shape(layer)) for layer in layers]
        fraction = min(MAX_TOTAL_VALUES / max(int(np.dot(row_counts, widths)), 1), 1)
        row_counts = [max(int(count * fraction), MIN_ROW_COUNT) for count in row_counts]
        # One allocation gets huge pages. The page faults of many small ones outlast the copying.
        bounds = np.cumsum([0, *np.multiply(row_counts, widths)], dtype=np.int64)
        buffers = np.split(np.zeros(bounds[-1], np.uint16), bounds[1:-1])
        self._samplers = tuple(
            _LayerPatchSampler(
                layer,
                shapes[layer.inputs[0]],
                buffer.reshape(count, *_get_patch_shape(layer)),
                sample_indices,
            )
            for layer, count, buffer in zip(layers, row_counts, buffers, strict=False)
        )
        self.reductions = Reductions(patches=self._samplers)

    def add_batch(self, reduced: ReducedBatch) -> None:
        """See `Collector`."""
        for sampler in self._samplers:
            sampler.store_patches(reduced.batch, reduced.patches[sampler])

    def get_patches(self) -> dict[str, InputPatches]:
        """Return the patches by layer name."""
        return {sampler.layer.name: sampler.patches for sampler in self._samplers}


def _get_patch_shape(layer: QuantizableLayer) -> Shape:
    group_count, _, channel_count, kernel_size = layer.matrix_shape
    return group_count * channel_count, kernel_size


def _compute_row_count(layer: QuantizableLayer, sample_count: int) -> int:
    column_count = prod(layer.matrix_shape[2:])
    if layer.groups >= _MIN_DEPTHWISE_GROUPS and column_count <= _MAX_DEPTHWISE_COLUMNS:
        return _DEPTHWISE_ROW_COUNT
    minimum, maximum = _ROW_COUNT_RANGE
    maximum = int(maximum * np.clip(sample_count / _FULL_SAMPLE_COUNT, _MIN_SIZE_FRACTION, 1))
    row_count = int(np.clip(_ROWS_PER_COLUMN * column_count, minimum, maximum))
    return min(row_count, MAX_LAYER_VALUES // (column_count * layer.groups))
