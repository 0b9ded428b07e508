"""Reductions inside the model's graph: one session run for each batch, and small outputs."""

import threading
from collections.abc import Mapping

import numpy as np

from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.passes.convert_opset import ConvertOpsetPass
from trtcalib.runtime.execution import Provider
from trtcalib.runtime.ort_runner import OrtRunner
from trtcalib.stats.histogram import BIN_COUNT, Histogram, merge_histograms
from trtcalib.stats.kernels.histogram import compute_initial_density
from trtcalib.stats.reduction_graph import MIN_OPSET, ReductionGraphBuilder
from trtcalib.stats.reductions import (
    CHANNEL_FIELD_COUNT,
    VALUE_COUNT,
    Batch,
    PatchSampler,
    ReducedBatch,
    Reductions,
    normalize_axis,
    split_shape,
)
from trtcalib.tensors import Array, FeedDict, Shape, remove_padding

_DENSITY_FACTORS = 2.0 ** -np.arange(256)
"""Enough doublings of a histogram's range to cover float32."""
_PADDING_INDEX = np.iinfo(np.int64).max


class DeviceBackend:
    """A `ReductionBackend` for any execution provider; `get_default_execution` selects it.

    Patch indices and histogram densities are inputs of the run. A batch runs twice if they were
    not known in advance: the first batch, and one whose shapes differ from those of the last batch
    of its size.

    Args:
        graph: The model.
        label: The model's name in messages.
        reductions: What to compute.
        shapes: The shapes for one batch. Only the ranks have to hold for every batch.
    """

    def __init__(
        self, graph: GraphAnalysis, label: str, reductions: Reductions, shapes: Mapping[str, Shape]
    ) -> None:
        opset = max(graph.model.opset_imports.get("", 0), MIN_OPSET)
        builder = ReductionGraphBuilder(ConvertOpsetPass(label, opset, opset)(graph.model).model)
        self._batch_inputs = builder.batch_inputs
        self._shape_outputs = {t: builder.add_shape(t) for t in reductions.per_sample_tensors}
        self._value_outputs = {t: builder.add_values(t) for t in reductions.values}
        self._histogram_names = {t: builder.add_histogram(t) for t in reductions.histograms}
        self._gather_names = {x: builder.add_gather(x.tensor) for x in reductions.patches}
        self._channel_outputs = {
            (name, axis): builder.add_channel_fields(name, normalize_axis(shapes[name], axis))
            for name, axis in reductions.channels
        }
        self._runner = OrtRunner(builder.finalize(), label)
        self._density_feed = {
            name: np.zeros(1, np.float32) for name, _ in self._histogram_names.values()
        }
        self._shapes_by_batch_size: dict[int, Mapping[str, Shape]] = {}
        self._histograms: dict[str, Histogram] = {}
        self._histogram_lock = threading.Lock()

    @property
    def on_gpu(self) -> bool:
        """Whether the session runs on a GPU."""
        return self._runner.execution.provider is Provider.CUDA

    def measure_shapes(self, feed: FeedDict) -> Mapping[str, Shape]:
        """See `ReductionBackend`."""
        return self._get_shapes(self._run_batch(Batch(range(1), 1), feed, {}))

    def reduce_batch(self, batch: Batch, feed: FeedDict) -> ReducedBatch:
        """See `ReductionBackend`."""
        expected_shapes = self._shapes_by_batch_size.get(batch.padded_size)
        indices = self._compute_indices(batch, expected_shapes) if expected_shapes else {}
        outputs = self._run_batch(batch, feed, indices)
        shapes = self._shapes_by_batch_size[batch.padded_size] = self._get_shapes(outputs)
        lacks_densities = bool(self._histogram_names) and not self._histograms
        if lacks_densities:
            self._set_initial_densities(outputs)
        if lacks_densities or (self._gather_names and shapes != expected_shapes):
            indices = self._compute_indices(batch, shapes)
            outputs = self._run_batch(batch, feed, indices)
        self._add_histograms(outputs)
        values = {name: outputs[output] for name, output in self._value_outputs.items()}
        return ReducedBatch(
            batch=batch,
            shapes=shapes,
            channels={
                (name, axis): _complete_fields(outputs[output], batch, shapes[name], axis)
                for (name, axis), output in self._channel_outputs.items()
            },
            patches={
                sampler: outputs[output].reshape(indices[sampler].shape)
                for sampler, (_, output) in self._gather_names.items()
            },
            values=remove_padding(values, len(batch.sample_indices), batch.padded_size),
        )

    def get_histograms(self) -> dict[str, Histogram]:
        """See `ReductionBackend`."""
        return self._histograms

    def _run_batch(
        self, batch: Batch, feed: FeedDict, indices: Mapping[PatchSampler, Array]
    ) -> FeedDict:
        sizes = np.array([[batch.padded_size], [len(batch.sample_indices)]], np.int64)
        index_feed = {
            name: indices[sampler].ravel() if sampler in indices else np.zeros(1, np.int64)
            for sampler, (name, _) in self._gather_names.items()
        }
        size_feed = dict(zip(self._batch_inputs, sizes, strict=True))
        return self._runner.run(feed | size_feed | index_feed | self._density_feed)

    def _get_shapes(self, outputs: FeedDict) -> dict[str, Shape]:
        return {name: tuple(outputs[x].tolist()) for name, x in self._shape_outputs.items()}

    def _compute_indices(
        self, batch: Batch, shapes: Mapping[str, Shape]
    ) -> dict[PatchSampler, Array]:
        """Return the flat index of each [row, channel, kernel position]."""
        indices = {}
        for sampler in self._gather_names:
            shape = shapes[sampler.tensor]
            patches = sampler.select_patches(batch, shape)
            _, channel_count, position_count = split_shape(shape, sampler.channel_axis)
            planes = patches.outer[:, None] * channel_count + np.arange(channel_count)
            positions = patches.positions[:, None, :]
            flat = planes[:, :, None] * position_count + positions
            indices[sampler] = np.where(positions >= 0, flat, _PADDING_INDEX)
        return indices

    def _set_initial_densities(self, outputs: FeedDict) -> None:
        for name, (_, absmax, _, _) in self._histogram_names.values():
            density = compute_initial_density(outputs[absmax].ravel())
            self._density_feed[name] = (density * _DENSITY_FACTORS).astype(np.float32)

    def _add_histograms(self, outputs: FeedDict) -> None:
        for tensor, (_, names) in self._histogram_names.items():
            density, absmax, totals, zero_count = (outputs[name] for name in names)
            counts, upper = totals[:BIN_COUNT].astype(np.int64), BIN_COUNT / density.item()
            counts[0] -= zero_count.item()
            histogram = Histogram(counts, upper, absmax.item(), int(totals[BIN_COUNT]))
            with self._histogram_lock:
                earlier = [self._histograms[tensor]] if tensor in self._histograms else []
                self._histograms[tensor] = merge_histograms([*earlier, histogram])


def _complete_fields(reduced: Array, batch: Batch, shape: Shape, axis: int | None) -> Array:
    """Return a channel reduction with `VALUE_COUNT`, and with a row for every sample."""
    outer_count, channel_count, position_count = split_shape(shape, axis)
    fields = np.zeros((len(batch.sample_indices), CHANNEL_FIELD_COUNT, channel_count), np.float32)
    fields[: len(reduced), :VALUE_COUNT] = reduced
    value_count = outer_count * position_count // batch.count_parts(shape, axis)
    fields[: len(reduced), VALUE_COUNT] = value_count
    return fields
