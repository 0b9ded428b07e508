"""Extremes, sums and counts for each channel.

The extremes are taken on the bits: the signed maximum is the largest positive value, and the
unsigned maximum is the most negative one, if there is any.
"""

import math
from typing import Any

import numpy as np
from numba import float32, int32, uint32, uint64

from trtcalib.jit import jit_compile
from trtcalib.stats.reductions import (
    MAXIMUM,
    MINIMUM,
    NONFINITE_COUNT,
    NONZERO_COUNT,
    SQUARE_SUM,
    SUM,
    VALUE_COUNT,
)
from trtcalib.tensors import Array

_FAST_MATH_FLAGS = ("reassoc", "nsz", "contract")
_TILE_SIZE, _ROWS_PER_GROUP = 32, 4
_LANE_FIELD_COUNT = NONZERO_COUNT + 1


@jit_compile()
def reduce_channels(values: Array, fields: Array) -> None:
    """Reduce float32 `values` into the zeroed `fields`, for each sample that `fields` has.

    Args:
        values: [sample, outer, channel block, position, channel in the block]
        fields: [sample, field, channel]
    """
    _, outer_count, block_count, position_count, block_size = values.shape
    for sample in range(min(len(values), len(fields))):
        _reduce_sample(values[sample], fields[sample])
        if not math.isfinite(fields[sample, SQUARE_SUM].sum()):
            fields[sample] = 0
            finite_values = values[sample].copy()
            flat = finite_values.reshape(-1)
            for i in range(flat.size):
                if not math.isfinite(flat[i]):
                    block = i // (position_count * block_size) % block_count
                    fields[sample, NONFINITE_COUNT, block * block_size + i % block_size] += 1
                    flat[i] = 0
            _reduce_sample(finite_values, fields[sample])
        fields[sample, VALUE_COUNT] = outer_count * position_count


@jit_compile()
def _reduce_sample(values: Array, fields: Array) -> None:
    outer_count, block_count, position_count, block_size = values.shape
    runs = values.reshape(outer_count, block_count, position_count * block_size)
    if block_size == 1:
        _reduce_planar(runs, fields)
    else:
        _reduce_interleaved(runs, block_size, fields)
    minima = fields[MINIMUM]
    for channel in range(minima.size):
        minima[channel] = min(minima[channel], float32(0))


@jit_compile(*_FAST_MATH_FLAGS)
def _reduce_planar(runs: Array, fields: Array) -> None:
    signed, unsigned = runs.view(np.int32), runs.view(np.uint32)
    maxima, minima = fields[MAXIMUM].view(np.int32), fields[MINIMUM].view(np.uint32)
    for outer in range(runs.shape[0]):
        for channel in range(runs.shape[1]):
            maximum, minimum = maxima[channel], minima[channel]
            total, square_sum, nonzero_count = float32(0), float32(0), float32(0)
            for i in range(runs.shape[2]):
                value = runs[outer, channel, i]
                maximum = max(maximum, int32(signed[outer, channel, i]))
                minimum = max(minimum, uint32(unsigned[outer, channel, i]))
                total += value
                square_sum += value * value
                nonzero_count += float32(value != 0)
            maxima[channel], minima[channel] = maximum, minimum
            fields[SUM, channel] += total
            fields[SQUARE_SUM, channel] += square_sum
            fields[NONZERO_COUNT, channel] += nonzero_count


@jit_compile(*_FAST_MATH_FLAGS)
def _reduce_interleaved(runs: Array, block_size: int, fields: Array) -> None:
    """Reduce each run as a matrix whose rows hold whole blocks, one tile of columns at a time."""
    row_size = _TILE_SIZE if _TILE_SIZE % block_size == 0 else block_size
    lanes = np.empty(_LANE_FIELD_COUNT * _TILE_SIZE, np.float32)
    lane_fields = lanes.reshape(_LANE_FIELD_COUNT, _TILE_SIZE)
    for block in range(runs.shape[1]):
        for column in range(0, row_size, _TILE_SIZE):
            width = min(row_size - column, _TILE_SIZE)
            lanes[:] = 0
            for outer in range(runs.shape[0]):
                _accumulate_lanes(runs[outer, block], column, row_size, width, lanes)
            while width > block_size:
                width //= 2
                _merge_lanes(lane_fields, 0, lane_fields, width, width)
            _merge_lanes(fields, block * block_size + column, lane_fields, 0, width)


@jit_compile(*_FAST_MATH_FLAGS)
def _accumulate_lanes(run: Array, column: int, row_size: int, width: int, lanes: Array) -> None:
    # The fields lie at constant offsets in one array, so that LLVM can rule out their aliasing.
    group_size = _ROWS_PER_GROUP * row_size
    grouped_size = run.size - run.size % group_size
    for start in range(column, grouped_size, group_size):
        for lane in range(width):
            _accumulate_rows(run, start + lane, row_size, _ROWS_PER_GROUP, lanes, lane)
    for start in range(grouped_size + column, run.size, row_size):
        for lane in range(min(width, run.size - start)):
            _accumulate_rows(run, start + lane, row_size, 1, lanes, lane)


@jit_compile(*_FAST_MATH_FLAGS, inline=True)
def _accumulate_rows(
    run: Array, start: int, row_size: int, row_count: int, lanes: Array, lane: int
) -> None:
    """Combine one lane of `row_count` rows in registers, and update its fields once."""
    maximum, minimum = lanes[MAXIMUM * _TILE_SIZE + lane], lanes[MINIMUM * _TILE_SIZE + lane]
    total, square_sum, nonzero_count = float32(0), float32(0), float32(0)
    for row in range(row_count):
        value = run[uint64(start + row * row_size)]
        maximum, minimum = _select_maximum(maximum, value), _select_minimum(minimum, value)
        total += value
        square_sum += value * value
        nonzero_count += float32(value != 0)
    lanes[MAXIMUM * _TILE_SIZE + lane], lanes[MINIMUM * _TILE_SIZE + lane] = maximum, minimum
    lanes[SUM * _TILE_SIZE + lane] += total
    lanes[SQUARE_SUM * _TILE_SIZE + lane] += square_sum
    lanes[NONZERO_COUNT * _TILE_SIZE + lane] += nonzero_count


@jit_compile()
def _merge_lanes(target: Array, start: int, source: Array, source_start: int, count: int) -> None:
    for offset in range(count):
        i, j = uint64(start + offset), uint64(source_start + offset)
        target[MAXIMUM, i] = _select_maximum(target[MAXIMUM, i], source[MAXIMUM, j])
        target[MINIMUM, i] = _select_minimum(target[MINIMUM, i], source[MINIMUM, j])
        for field in range(SUM, _LANE_FIELD_COUNT):
            target[field, i] += source[field, j]


@jit_compile()
def _select_maximum(first: Any, second: Any) -> Any:
    bits = max(np.float32(first).view(np.int32), np.float32(second).view(np.int32))
    return np.int32(bits).view(np.float32)


@jit_compile()
def _select_minimum(first: Any, second: Any) -> Any:
    bits = max(np.float32(first).view(np.uint32), np.float32(second).view(np.uint32))
    return np.uint32(bits).view(np.float32)
