"""Counting magnitudes into a histogram whose range doubles as required."""

import math

import numpy as np
from numba import float32, int32, uint32, uint64

from trtcalib.jit import jit_compile
from trtcalib.stats.histogram import BIN_COUNT
from trtcalib.stats.kernels.float_bits import INFINITY_BITS, MAGNITUDE_MASK
from trtcalib.stats.kernels.prefetch import prefetch_element
from trtcalib.tensors import Array

DENSITY, ABSMAX, NONFINITE_COUNT = range(3)
"""The fields of a histogram's state. The density is in bins per unit."""
STATE_FIELD_COUNT = 3
_BLOCK_SIZE = 256
_PREFETCH_DISTANCE = 2 * _BLOCK_SIZE
_UNROLL_FACTOR = 8
_COPY_COUNT = 4
_ZERO_COUNTER_COUNT = 32
_ZERO_COUNTERS = (BIN_COUNT + np.arange(_BLOCK_SIZE) % _ZERO_COUNTER_COUNT).astype(np.uint32)
_COPY_STRIDE = BIN_COUNT + _ZERO_COUNTER_COUNT + 16  # The offset avoids cache set conflicts.
SCRATCH_SIZE = _COPY_COUNT * _COPY_STRIDE
_MIN_INITIAL_RANGE = 2.0**-100
"""The range of a tensor that is zero in the first sample."""


@jit_compile()
def update_histogram(values: Array, state: Array, counts: Array, scratch: Array) -> None:
    """Add flat float32 `values` to `counts`.

    `state` is float64; a density of 0 sets the range from `values`. `scratch` holds `SCRATCH_SIZE`
    uint32 zeros.

    Each block's bin indices are computed by vector code, then counted. An increment waits for the
    previous one of the same counter, so adjacent values go to different copies of the histogram,
    and bin 0, which holds half of a ReLU's output, is spread over several counters. The memory bus
    is idle during the counting, so it loads the next blocks then.
    """
    if state[DENSITY] == 0:
        state[DENSITY] = compute_initial_density(values)
    bits = values.view(np.int32)
    indices = np.empty(_BLOCK_SIZE, np.uint32)
    absmax_bits = np.zeros(1, np.int32)
    uses_copies = values.size >= 2 * BIN_COUNT  # Otherwise, summing the copies costs more.
    for start in range(0, values.size, _BLOCK_SIZE):
        block, block_bits = values[start : start + _BLOCK_SIZE], bits[start : start + _BLOCK_SIZE]
        density, max_bits = float32(state[DENSITY]), int32(0)
        for i in range(block.size):
            max_bits = max(max_bits, int32(block_bits[i] & int32(MAGNITUDE_MASK)))
            index = int32(min(abs(block[i]) * density, float32(BIN_COUNT - 1)))
            zero_counter = _ZERO_COUNTERS[i]  # A conditional load would not be vectorized.
            indices[i] = uint32(index) if uint32(index) else zero_counter
        absmax_bits[0] = max_bits
        absmax = absmax_bits.view(np.float32)[0]
        if max_bits >= INFINITY_BITS or absmax * density >= BIN_COUNT:
            _flush_copies(scratch, counts)
            _count_with_range_checks(block, state, counts)
            continue
        state[ABSMAX] = max(state[ABSMAX], absmax)
        unrolled_size = block.size - block.size % _UNROLL_FACTOR if uses_copies else 0
        for i in range(0, unrolled_size, _UNROLL_FACTOR):
            prefetch_element(values, start + i + _PREFETCH_DISTANCE)
            for k in range(_UNROLL_FACTOR):
                offset = uint64(k % _COPY_COUNT * _COPY_STRIDE)
                scratch[offset + uint64(indices[uint64(i + k)])] += uint32(1)
        for i in range(unrolled_size, block.size):
            counts[indices[i] if indices[i] < BIN_COUNT else 0] += 1
    if uses_copies:
        _flush_copies(scratch, counts)


@jit_compile()
def compute_initial_density(values: Array) -> float:
    """Return the largest density at which every finite value has a bin."""
    absmax = float32(_MIN_INITIAL_RANGE)
    for value in values:
        if math.isfinite(value):
            absmax = max(absmax, abs(value))
    density = float32(BIN_COUNT / absmax)
    while absmax * density >= BIN_COUNT:
        density = float32(density * (1 - 2.0**-23))
    return float(density)


@jit_compile()
def _count_with_range_checks(block: Array, state: Array, counts: Array) -> None:
    for value in block:
        if not math.isfinite(value):
            state[NONFINITE_COUNT] += 1
            continue
        while abs(value) * float32(state[DENSITY]) >= BIN_COUNT:
            state[DENSITY] /= 2
            for j in range(BIN_COUNT):
                counts[j] = counts[2 * j] + counts[2 * j + 1] if j < BIN_COUNT // 2 else 0
        state[ABSMAX] = max(state[ABSMAX], abs(value))
        counts[int(abs(value) * float32(state[DENSITY]))] += 1


@jit_compile()
def _flush_copies(scratch: Array, counts: Array) -> None:
    for copy_index in range(_COPY_COUNT):
        counters = scratch[copy_index * _COPY_STRIDE : (copy_index + 1) * _COPY_STRIDE]
        for j in range(BIN_COUNT):
            counts[j] += counters[j]
        for j in range(BIN_COUNT, BIN_COUNT + _ZERO_COUNTER_COUNT):
            counts[0] += counters[j]
    scratch[:] = 0
