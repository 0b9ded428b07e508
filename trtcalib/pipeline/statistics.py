"""The calibration pass: one run over the samples that serves a merged `StatisticsRequest`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trtcalib.calibration.propagation import get_histogram_source
from trtcalib.data.dataset import Dataset
from trtcalib.errors import InputError
from trtcalib.formatting import format_name_list
from trtcalib.graph.model_io import LoadedModel
from trtcalib.graph.tensor_roles import ExclusionReason
from trtcalib.quantization.plan import QuantizationPlan
from trtcalib.stats.reductions import Collector
from trtcalib.stats.request import CollectedStatistics, StatisticsRequest
from trtcalib.stats.storage import StatisticsKey, encode_histograms, load_histograms
from trtcalib.tensors import Shape

log = logging.getLogger(__name__)

_MAX_LISTED_TENSORS = 9


def collect_requested_statistics(
    model: LoadedModel,
    plan: QuantizationPlan,
    dataset: Dataset,
    request: StatisticsRequest,
    *,
    shapes: Mapping[str, Shape],
    holdout_indices: Collection[int] = (),
    batch_size: int | None = None,
    path: Path | None = None,
    collectors: Sequence[Collector] = (),
) -> tuple[CollectedStatistics, dict[Path, bytes]]:
    """Return the statistics, and the content of the statistics file if it has to be written.

    Histograms that `path` holds for this model and data are not collected again. Patches and
    attention errors are not sampled from `holdout_indices`.

    Raises:
        InputError: `path` holds other data, or a requested tensor is never finite.
    """
    key = _create_statistics_key(model, dataset) if path else None
    stored = load_histograms(path, key) if path and key else {}
    sources = {
        get_histogram_source(plan.graph, name, method): None
        for name in request.histograms
        for method in ("minmax", "entropy")
    }
    pending = replace(request, histograms=tuple(name for name in sources if name not in stored))
    if pending != StatisticsRequest() or collectors:
        # The import of numba takes half a second, which saved statistics do not need.
        from trtcalib.stats.aggregator import collect_statistics

        statistics = collect_statistics(
            model, dataset, pending, shapes, holdout_indices, collectors, batch_size
        )
        statistics = replace(statistics, histograms={**stored, **statistics.histograms})
    else:
        log.info("Reusing the statistics in %s: no pass over the samples.", path)
        statistics = CollectedStatistics(histograms=stored)
    checked = [
        name
        for name in {**sources, **statistics.channels}
        if plan.sensitive_tensors.get(name) != ExclusionReason.SOFTMAX
    ]
    _check_tensors(model, statistics, checked)
    if dataset.has_identical_samples():
        log.warning("The input never varies: all samples are identical. Use real, varied samples.")
    if not (path and key and pending.histograms):
        return statistics, {}
    input_shapes = {t: shapes[t] for layer in plan.layers for t in layer.inputs if t in shapes}
    return statistics, {path: encode_histograms(key, statistics.histograms, input_shapes)}


def _create_statistics_key(model: LoadedModel, dataset: Dataset) -> StatisticsKey | None:
    """Return None if the samples have no fingerprint, so that nothing may be reused."""
    if dataset.fingerprint is None:
        return None
    preprocess = dataset.preprocess.to_dict() if dataset.preprocess else None
    key = {"model": model.sha256, "data": dataset.fingerprint, "preprocess": preprocess}
    # Histograms from larger batches are wrong for a model that is not batch-independent.
    return {**key, "batch_size": 1} if dataset.is_batch_size_one else key


def _check_tensors(model: LoadedModel, statistics: CollectedStatistics, names: list[str]) -> None:
    summaries = {t: statistics.histograms.get(t) or statistics.channels[t] for t in names}
    nonfinite = [name for name, summary in summaries.items() if summary.nonfinite_count]
    if never_finite := [name for name in nonfinite if not summaries[name].finite_count]:
        raise InputError(
            f"{model.path}: on this data, {format_name_list(never_finite)} never holds a finite "
            "value. Check the preprocessing and the model."
        )
    if nonfinite:
        log.warning(
            "NaN or infinite values are excluded from the range of %s.",
            format_name_list(nonfinite, _MAX_LISTED_TENSORS),
        )
    if always_zero := [name for name, summary in summaries.items() if not summary.absmax]:
        log.warning(
            "Tensors that are always zero get a nominal range: %s.",
            format_name_list(always_zero, _MAX_LISTED_TENSORS),
        )
