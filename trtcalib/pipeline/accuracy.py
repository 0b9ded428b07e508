"""The accuracy stage: the sample splits, the self-check, and the search for excluded layers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from trtcalib.accuracy_control.exclusion_search import Layers
from trtcalib.accuracy_control.minimum_quality import select_configuration
from trtcalib.accuracy_control.mixed_precision import MixedPrecisionModel
from trtcalib.accuracy_control.search import AccuracySearchReport, Evaluate, search_within_max_drop
from trtcalib.accuracy_control.subset_evaluator import (
    DistortionProbe,
    ReferenceRunner,
    SubsetEvaluator,
)
from trtcalib.data.dataset import Dataset
from trtcalib.evaluation.acceptance import AcceptanceCriteria, require_budget_metric
from trtcalib.evaluation.evaluator import EvaluationResult, Evaluator
from trtcalib.evaluation.results import AGREEMENT, MetricValue, Status, find_worst_output
from trtcalib.evaluation.task_detection import detect_task
from trtcalib.evaluation.tasks.base import Task
from trtcalib.graph.model_io import LoadedModel
from trtcalib.pipeline.config import CalibrationConfig
from trtcalib.pipeline.datasets import split_verification_set
from trtcalib.quantization.simulation import create_simulator
from trtcalib.tensors import FeedDict

_MAX_SEARCH_SAMPLES = 1000
_MAX_EXTENDED_VERIFICATION_SAMPLES = 20_000
_REQUIRED_SAMPLE_MARGIN = 2
"""The required sample count is an estimate, so this multiple of it is used if available."""
_MAX_HOLDOUT_SAMPLES, _MIN_SAMPLES_FOR_HOLDOUT = 32, 16
_NAMED_METHOD_SAMPLE_COUNT = 16
"""A named method's check selects nothing, so it needs fewer samples."""


@dataclass(frozen=True, kw_only=True)
class ValidationSummary:
    """The self-check against FP32, simulated on a few samples."""

    samples: int
    held_out: bool
    """Whether the weights were fitted without these samples. A very small set spares none."""
    snr_db: float
    """The SQNR of a classifier's centered logits, or else of the worst output."""
    agreement: float | None
    """The task's metric against FP32's predictions; None if the task has none."""
    task: str = Task.name
    primary_metric: str | None = None
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    status: Status = Status.GOOD
    reasons: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class AccuracyResult:
    """The selected form, its layers that have to stay in floating point, and the evidence."""

    model: MixedPrecisionModel
    excluded_layers: Layers = frozenset()
    reason: str = ""
    check: ValidationSummary | None = None
    budget: AccuracySearchReport | None = None


class AccuracyControl:
    """Splits `dataset` into calibration and verification samples, and checks quantized models.

    Args:
        model: The FP32 model.
        dataset: All samples that calibration may use.
        config: The calibration options.
        task: The model's task. None detects it on first use.
        labeled_dataset: Other samples, such as those that `run` scores. If they have labels and
            `dataset` has none, `max_drop` is searched and verified on them.

    Raises:
        InputError: `max_drop` is set, and there is only one sample.
    """

    def __init__(
        self,
        model: LoadedModel,
        dataset: Dataset,
        config: CalibrationConfig,
        task: Task | None = None,
        labeled_dataset: Dataset | None = None,
    ) -> None:
        self._model, self._config, self._task = model, config, task
        self._full_dataset, self._reference = dataset, ReferenceRunner(model)
        self._verification_dataset: Dataset | None
        self._uses_labeled_dataset = (
            config.max_drop is not None
            and _has_labels(labeled_dataset)
            and not _has_labels(dataset)
        )
        if self._uses_labeled_dataset:
            dataset = dataset.split(config.count, config.seed)[0]
            self._verification_dataset = labeled_dataset
        else:
            dataset, self._verification_dataset = split_verification_set(dataset, config)
        self.calibration_dataset = dataset
        count = min(_MAX_HOLDOUT_SAMPLES, len(dataset) // 4)
        self.holdout_indices = (
            _spread_indices(len(dataset), count) if len(dataset) >= _MIN_SAMPLES_FOR_HOLDOUT else []
        )
        """The calibration samples that no weights are fitted on."""

    @property
    def task(self) -> Task:
        """The model's task."""
        config = self._config
        self._task = self._task or detect_task(
            self._model,
            self._full_dataset,
            task=config.task,
            decoder=config.decoder,
            metric=config.metric,
            runner=self._reference,
        )
        return self._task

    def prepare_check(self) -> list[int]:
        """Return the samples whose outputs the calibration pass should keep for the self-check.

        If it cannot supply them, FP32 runs now, so that errors precede the pass.

        Raises:
            InputError: The data, the task or the labels do not fit the model, or `max_drop` has
                no metric to limit.
        """
        if self._verification_dataset is not None:
            require_budget_metric(self.task)
            self.task.load_ground_truth(self._verification_dataset)
        if self.subset_evaluator.accepts_outputs:
            self._reference.release()
            return self._check_indices
        self.subset_evaluator.run_reference()
        return []

    def provide_outputs(self, outputs: Mapping[int, FeedDict]) -> None:
        """Receive the outputs that `prepare_check` asked for, by calibration sample index."""
        indices = enumerate(self._check_indices)
        self.subset_evaluator.provide_outputs({i: outputs[x] for i, x in indices if x in outputs})

    @cached_property
    def _check_indices(self) -> list[int]:
        config, sample_count = self._config, len(self.calibration_dataset)
        if config.method != "auto" and config.max_drop is None:
            return _spread_indices(sample_count, _NAMED_METHOD_SAMPLE_COUNT)
        return self.holdout_indices or list(range(sample_count))

    @cached_property
    def subset_evaluator(self) -> SubsetEvaluator:
        """Evaluates on the holdout samples."""
        dataset, task = self.calibration_dataset.take(self._check_indices), self.task
        if self._config.max_drop is not None:  # The budget checks the custom metric.
            task = replace(task, custom_metric=None)
        return SubsetEvaluator(self._model, dataset, task, self._reference)

    def create_distortion_probe(self, sample_count: int) -> DistortionProbe:
        """Return at most `sample_count` holdout samples, with the task's error measure."""
        return self.subset_evaluator.create_distortion_probe(sample_count)

    def restore_accuracy(
        self, models: Iterator[MixedPrecisionModel], method: str
    ) -> AccuracyResult:
        """Select among `models`, and find the layers to exclude for minimum quality and `max_drop`.

        The fastest form comes first. Without `max_drop`, a named `method` is only checked.

        Raises:
            CheckError: No configuration has the minimum quality, or none is within `max_drop`.
        """
        max_drop, criteria, budget = self._config.max_drop, AcceptanceCriteria(), None

        @cache
        def check(model: MixedPrecisionModel, layers: Layers) -> EvaluationResult:
            return self.subset_evaluator.evaluate(model.create_model(layers), _get_title(layers))

        if method == "auto" or max_drop is not None:
            # A budget that is looser than the default limit accepts a doubtful result.
            is_strict = (max_drop or 0) <= criteria.metric_drop_points.doubtful
            model, layers = select_configuration(
                models, lambda model, layers: criteria.assess(check(model, layers)), is_strict
            )
        else:
            model, layers = next(models), Layers()
        if max_drop is not None:
            layers, budget = self._meet_budget(model, replace(criteria, max_drop=max_drop), layers)
        return AccuracyResult(
            model=model,
            excluded_layers=layers,
            reason="to meet the accuracy budget" if budget else "for the minimum quality",
            check=self._summarize_check(check(model, layers), criteria),
            budget=budget,
        )

    def _meet_budget(
        self, model: MixedPrecisionModel, criteria: AcceptanceCriteria, baseline: Layers
    ) -> tuple[Layers, AccuracySearchReport]:
        """Search, and verify on more samples if that is necessary and the data has enough."""

        def bind_evaluator(evaluator: Evaluator) -> Evaluate:
            def evaluate(layers: Layers) -> EvaluationResult:
                runner = create_simulator(model.create_model(layers), self._model.label)
                return evaluator.evaluate([runner], _get_title(layers))[0]

            return cache(evaluate)

        evaluate_functions = list(map(bind_evaluator, self._budget_evaluators))
        search, verify = evaluate_functions[0], evaluate_functions[-1]
        layers, budget = search_within_max_drop(model, criteria, baseline, search, verify)
        if larger_dataset := self._select_unused_samples(budget.required_samples):
            verify = bind_evaluator(
                self._create_budget_evaluator(larger_dataset, needs_interval=True)
            )
            layers, budget = search_within_max_drop(model, criteria, layers, search, verify)
        self._reference.release()
        return layers, budget

    def _select_unused_samples(self, required_count: int | None) -> Dataset | None:
        """Return enough samples that did not calibrate; None if there are too few."""
        dataset = self._full_dataset
        unused = np.flatnonzero(~np.isin(dataset.indices, self.calibration_dataset.indices))
        available_count = min(len(unused), _MAX_EXTENDED_VERIFICATION_SAMPLES)
        if self._uses_labeled_dataset or not required_count or required_count > available_count:
            return None
        count = min(_REQUIRED_SAMPLE_MARGIN * required_count, available_count)
        return dataset.take(unused).split(count, self._config.seed)[0]

    def _summarize_check(
        self, result: EvaluationResult, criteria: AcceptanceCriteria
    ) -> ValidationSummary:
        assessment, agreement = criteria.assess(result), result.metrics.get(AGREEMENT)
        logit_error = result.logit_error
        return ValidationSummary(
            samples=result.sample_count,
            held_out=bool(self.holdout_indices) and self._config.method == "auto",
            snr_db=logit_error.sqnr_db if logit_error else find_worst_output(result.outputs).snr_db,
            agreement=agreement.value if agreement else None,
            task=self.task.description,
            primary_metric=result.primary_metric,
            metrics=result.metrics,
            status=assessment.status,
            reasons=assessment.reasons,
        )

    @cached_property
    def _budget_evaluators(self) -> list[Evaluator]:
        """The evaluators of the search and the verification samples; one if they are the same."""
        assert self._verification_dataset is not None
        verifier = self._create_budget_evaluator(self._verification_dataset, needs_interval=True)
        if self._uses_labeled_dataset:
            return [verifier]
        search_dataset = self.calibration_dataset.split(_MAX_SEARCH_SAMPLES, self._config.seed)[0]
        return [self._create_budget_evaluator(search_dataset, needs_interval=False), verifier]

    def _create_budget_evaluator(self, dataset: Dataset, needs_interval: bool) -> Evaluator:
        return Evaluator(
            self.task,
            dataset,
            self._reference,
            batch_size=self._config.batch_size,
            cache_reference=True,
            custom_interval=needs_interval,
        )


def _has_labels(dataset: Dataset | None) -> bool:
    return dataset is not None and not (dataset.labels is None and dataset.annotations is None)


def _spread_indices(size: int, count: int) -> list[int]:
    """Return `count` evenly spaced indices below `size`, or all of them."""
    if count >= size:
        return list(range(size))
    return [int(index) for index in np.linspace(0, size - 1, count + 2)[1:-1]]


def _get_title(layers: Layers) -> str:
    return f"Checking with {len(layers)} layers excluded" if layers else "Checking"
