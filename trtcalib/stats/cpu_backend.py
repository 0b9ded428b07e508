"""Reductions by numba kernels, on activations that ONNX Runtime returns in host memory."""

import threading
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.runtime.activation_runner import ActivationRunner
from trtcalib.runtime.rewrites.rewrite_pass import RewriteForCpuPass
from trtcalib.stats.histogram import BIN_COUNT, Histogram, merge_histograms
from trtcalib.stats.kernels.channels import reduce_channels
from trtcalib.stats.kernels.histogram import (
    DENSITY,
    SCRATCH_SIZE,
    STATE_FIELD_COUNT,
    update_histogram,
)
from trtcalib.stats.kernels.patches import gather_patches
from trtcalib.stats.reductions import (
    CHANNEL_FIELD_COUNT,
    Batch,
    PatchSampler,
    ReducedBatch,
    Reductions,
    split_shape,
)
from trtcalib.tensors import Array, FeedDict, Shape, remove_padding

_MAX_CACHED_VIEWS = 4096


class _ThreadHistograms:
    """The histograms of the batches that one thread has reduced."""

    def __init__(self, densities: Array) -> None:
        self.states = np.zeros((len(densities), STATE_FIELD_COUNT))
        self.states[:, DENSITY] = densities
        counts = np.zeros((len(densities), BIN_COUNT), np.int64)
        self.rows = list(zip(self.states, counts, strict=True))
        self.scratch = np.zeros(SCRATCH_SIZE, np.uint32)

    def get_histogram(self, index: int) -> Histogram:
        (density, absmax, nonfinite_count), counts = self.rows[index]
        return Histogram(counts, float(BIN_COUNT / density), float(absmax), int(nonfinite_count))


class CpuBackend:
    """A `ReductionBackend`. See `ActivationRunner` for the arguments after `reductions`."""

    def __init__(
        self,
        graph: GraphAnalysis,
        label: str,
        reductions: Reductions,
        total_bytes: int,
        thread_count: int = 1,
        rewrite: RewriteForCpuPass | None = None,
    ) -> None:
        self._reductions = reductions
        unblockable = {
            *reductions.values,
            *(name for name, axis in reductions.channels if axis not in (None, 1)),
            *(sampler.tensor for sampler in reductions.patches if sampler.channel_axis != 1),
        }
        blockable = frozenset(reductions.tensors) - unblockable
        self._runner = ActivationRunner(
            graph, label, reductions.tensors, blockable, total_bytes, thread_count, rewrite
        )
        self._densities = np.zeros(len(reductions.histograms))
        self._thread_histograms: dict[int, _ThreadHistograms] = {}

    def measure_shapes(self, feed: FeedDict) -> Mapping[str, Shape]:
        """See `ReductionBackend`."""
        return {name: value.shape for name, value in self._runner.run(feed).items()}

    def reduce_batch(self, batch: Batch, feed: FeedDict) -> ReducedBatch:
        """See `ReductionBackend`."""
        values, reductions = self._runner.run(feed), self._reductions
        unpadded = remove_padding(values, len(batch.sample_indices), batch.padded_size)
        self._update_histograms(unpadded)
        return ReducedBatch(
            batch=batch,
            shapes={name: value.shape for name, value in values.items()},
            # The tensors that were computed last are the most likely to be in the CPU's cache.
            channels={
                (name, axis): self._reduce_channels(batch, name, axis, values[name])
                for name, axis in reversed(reductions.channels)
            },
            patches={
                x: self._gather_patches(batch, x, values[x.tensor]) for x in reductions.patches
            },
            values={name: unpadded[name] for name in reductions.values},
        )

    def get_histograms(self) -> dict[str, Histogram]:
        """See `ReductionBackend`."""
        threads = self._thread_histograms.values()
        return {
            name: merge_histograms([thread.get_histogram(index) for thread in threads])
            for index, name in enumerate(self._reductions.histograms)
        }

    def _update_histograms(self, values: FeedDict) -> None:
        thread_id = threading.get_ident()
        if thread_id not in self._thread_histograms:
            self._thread_histograms[thread_id] = _ThreadHistograms(self._densities)
        thread = self._thread_histograms[thread_id]
        for name, row in zip(self._reductions.histograms[::-1], thread.rows[::-1], strict=True):
            update_histogram(_to_float32(values[name]).ravel(), *row, thread.scratch)
        if not self._densities.any():
            self._densities = thread.states[:, DENSITY].copy()

    def _reduce_channels(self, batch: Batch, name: str, axis: int | None, value: Array) -> Array:
        part_count = batch.count_parts(value.shape, axis)
        block_size = 1 if axis is None else self._runner.block_sizes.get(name, 1)
        view = _get_reduction_view(value.shape, axis, part_count, block_size)
        shape = (len(batch.sample_indices), CHANNEL_FIELD_COUNT, view[2] * view[4])
        fields = np.zeros(shape, np.float32)
        reduce_channels(_to_float32(value).reshape(view), fields)
        return fields

    def _gather_patches(self, batch: Batch, sampler: PatchSampler, value: Array) -> Array:
        indices = sampler.select_patches(batch, value.shape)
        outer_count, channel_count, position_count = split_shape(value.shape, sampler.channel_axis)
        block_size = self._runner.block_sizes.get(sampler.tensor, 1)
        if position_count == 1 and channel_count:
            block_size = channel_count
        view = (outer_count, channel_count // block_size, position_count, block_size)
        return gather_patches(_to_float32(value).reshape(view), indices.outer, indices.positions)


@lru_cache(maxsize=_MAX_CACHED_VIEWS)
def _get_reduction_view(shape: Shape, axis: int | None, part_count: int, block_size: int) -> Shape:
    """Return the shape in which `reduce_channels` takes a tensor."""
    part_shape = (shape[0] // part_count, *shape[1:]) if shape else ()
    outer_count, channel_count, position_count = split_shape(part_shape, axis)
    if position_count == 1 and channel_count:
        return part_count, 1, 1, outer_count, channel_count
    return part_count, outer_count, channel_count // block_size, position_count, block_size


def _to_float32(value: Array) -> Array:
    return np.ascontiguousarray(value, np.float32)
