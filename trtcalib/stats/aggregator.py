"""The pass over the samples: batches are reduced concurrently and collected in order."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from trtcalib import progress
from trtcalib.data.dataset import Dataset
from trtcalib.graph.model_io import LoadedModel
from trtcalib.parallel import get_session_thread_count, get_worker_count, map_in_order
from trtcalib.runtime.ort_runner import has_cuda
from trtcalib.runtime.rewrites.rewrite_pass import RewriteForCpuPass
from trtcalib.stats.attention_error import AttentionErrorCollector
from trtcalib.stats.channel_statistics import ChannelStatisticsCollector
from trtcalib.stats.cpu_backend import CpuBackend
from trtcalib.stats.device_backend import DeviceBackend
from trtcalib.stats.input_patches import InputPatchCollector
from trtcalib.stats.model_outputs import OutputCollector
from trtcalib.stats.reductions import Batch, Collector, ReducedBatch, ReductionBackend, Reductions
from trtcalib.stats.request import CollectedStatistics, StatisticsRequest
from trtcalib.tensors import Shape

_BYTES_PER_VALUE = 4
_CPU_BATCH_BYTES = 40_000_000
"""The size of a batch's activations. A smaller batch reads the weights more often, and a larger one
no longer fits in the CPU's cache."""
_GPU_BATCH_BYTES, _MAX_GPU_WORKERS = 256_000_000, 4
_MAX_BATCH_SIZE = 32
_ARENA_OVERHEAD_FACTOR = 2
"""The memory of a run, relative to that of its outputs."""


def collect_statistics(
    model: LoadedModel,
    dataset: Dataset,
    request: StatisticsRequest,
    shapes: Mapping[str, Shape],
    holdout_indices: Collection[int] = (),
    collectors: Sequence[Collector] = (),
    batch_size: int | None = None,
) -> CollectedStatistics:
    """Run `model` once on every sample, on the GPU if ONNX Runtime has one.

    Args:
        model: The float model.
        dataset: The samples.
        request: The statistics to return.
        shapes: The shape of each activation for the first sample.
        holdout_indices: The samples that no patches or attention errors are taken from.
        collectors: Further receivers of every batch.
        batch_size: The batch size, unless the model fixes it. None selects one from `shapes`.
    """
    all_indices = range(len(dataset))
    fitting_indices = sorted(set(all_indices).difference(holdout_indices)) or all_indices
    channels = ChannelStatisticsCollector(request.channel_axes, shapes, len(dataset))
    patches = InputPatchCollector(request.input_patches, shapes, fitting_indices)
    attention = AttentionErrorCollector(request.attention, fitting_indices)
    outputs = OutputCollector(model.graph.outputs, request.output_samples)
    collectors = [channels, patches, attention, outputs, *collectors]
    reductions = Reductions(histograms=request.histograms)
    for collector in collectors:
        reductions |= collector.reductions
    backend, schedule = _create_backend(model, dataset, reductions, shapes, batch_size)
    if schedule.batch_size > 1 and not _can_batch_samples(backend, dataset, reductions, shapes):
        schedule = replace(schedule, batch_size=1)
    with progress.start_task("Calibrating", len(dataset)) as advance:
        for reduced in _reduce_batches(backend, dataset, schedule, bool(reductions.histograms)):
            for collector in collectors:
                collector.add_batch(reduced)
            advance(len(reduced.batch.sample_indices))
    return CollectedStatistics(
        histograms=backend.get_histograms(),
        channels=channels.get_statistics(),
        input_patches=patches.get_patches(),
        attention_errors=attention.get_statistics(),
        outputs=outputs.outputs,
    )


@dataclass(frozen=True, kw_only=True)
class _Schedule:
    batch_size: int
    worker_count: int


def _reduce_batches(
    backend: ReductionBackend, dataset: Dataset, schedule: _Schedule, has_histograms: bool
) -> Iterator[ReducedBatch]:
    def reduce_samples(indices: range) -> ReducedBatch:
        batch = Batch(indices, dataset.fixed_batch_size or len(indices))
        return backend.reduce_batch(batch, dataset.read(indices))

    indices, size = range(len(dataset)), schedule.batch_size
    if has_histograms:
        # The first sample alone sets the bin edges, so that they do not depend on the batch size.
        yield reduce_samples(indices[:1])
        indices = indices[1:]
    batches = (indices[start : start + size] for start in range(0, len(indices), size))
    yield from map_in_order(reduce_samples, batches, schedule.worker_count)


def _create_backend(
    model: LoadedModel,
    dataset: Dataset,
    reductions: Reductions,
    shapes: Mapping[str, Shape],
    batch_size: int | None,
) -> tuple[ReductionBackend, _Schedule]:
    graph = model.graph
    first_batch_bytes = _BYTES_PER_VALUE * sum(math.prod(shapes[x]) for x in reductions.tensors)
    if has_cuda():
        backend = DeviceBackend(graph, model.label, reductions, shapes)
        if backend.on_gpu:  # A CUDA build of ONNX Runtime falls back to the CPU without a driver.
            schedule = _create_schedule(dataset, first_batch_bytes, _GPU_BATCH_BYTES, batch_size)
            worker_count = min(schedule.worker_count, _MAX_GPU_WORKERS)
            return backend, replace(schedule, worker_count=worker_count)
    schedule = _create_schedule(dataset, first_batch_bytes, _CPU_BATCH_BYTES, batch_size)
    rewrite = None
    if dataset.has_uniform_shapes:
        input_shapes = dataset.get_shapes(schedule.batch_size)
        run_count = math.ceil(len(dataset) / schedule.batch_size)
        rewrite = RewriteForCpuPass(graph, input_shapes, run_count)
    thread_count = get_session_thread_count(schedule.worker_count)
    total_bytes = first_batch_bytes * len(dataset) // (dataset.fixed_batch_size or 1)
    return CpuBackend(graph, model.label, reductions, total_bytes, thread_count, rewrite), schedule


def _create_schedule(
    dataset: Dataset, first_batch_bytes: int, target_bytes: int, batch_size: int | None
) -> _Schedule:
    """`first_batch_bytes` is the size of the reduced tensors when the first sample runs alone."""
    if dataset.fixed_batch_size:
        batch_size = dataset.fixed_batch_size
        batch_bytes = first_batch_bytes * _get_size_ratio(dataset)
    else:
        # A power of two fills the vector registers of a matrix product.
        exponent = round(math.log2(max(target_bytes / max(first_batch_bytes, 1), 1)))
        batch_size = batch_size or min(2**exponent, _MAX_BATCH_SIZE)
        batch_bytes = first_batch_bytes * batch_size
    # One worker is enough for large samples, whose session then uses the other CPUs.
    worker_count = get_worker_count(_ARENA_OVERHEAD_FACTOR * batch_bytes, min_count=1)
    return _Schedule(batch_size=batch_size, worker_count=worker_count)


def _can_batch_samples(
    backend: ReductionBackend, dataset: Dataset, reductions: Reductions, shapes: Mapping[str, Shape]
) -> bool:
    """Return whether axis 0 is the batch axis of each tensor that is reduced for each sample."""
    if dataset.fixed_batch_size or not reductions.per_sample_tensors:
        return True
    pair_shapes = backend.measure_shapes(dataset.read([0, 0]))
    return all(
        shapes[name] and pair_shapes[name] == (2 * shapes[name][0], *shapes[name][1:])
        for name in reductions.per_sample_tensors
    )


def _get_size_ratio(dataset: Dataset) -> int:
    """Return how many times larger the largest sample is than the first one, rounded up."""
    first_size = sum(value.size for value in dataset.read([0]).values())
    largest_shapes = dataset.get_shapes(dataset.fixed_batch_size or 1)
    return math.ceil(sum(map(math.prod, largest_shapes.values())) / max(first_size, 1))
