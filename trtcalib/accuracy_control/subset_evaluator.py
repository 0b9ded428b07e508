"""The few samples on which any configuration of a model is checked, without labels."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from threading import Lock

import numpy as np
import onnx_ir as ir

from trtcalib.data.dataset import Dataset
from trtcalib.evaluation.distortion import Distortion
from trtcalib.evaluation.evaluator import MAX_CACHE_BYTES, EvaluationResult, Evaluator
from trtcalib.evaluation.metrics.custom import CustomMetricError
from trtcalib.evaluation.probe import run_batch
from trtcalib.evaluation.task_detection import detect_task
from trtcalib.evaluation.tasks.base import Task
from trtcalib.graph.model_io import LoadedModel
from trtcalib.graph.passes.strip_postprocessing import strip_postprocessing
from trtcalib.parallel import map_in_order
from trtcalib.quantization.simulation import create_simulator
from trtcalib.runtime.ort_runner import OrtRunner
from trtcalib.tensors import FeedDict

log = logging.getLogger(__name__)


class ReferenceRunner:
    """Runs the FP32 model. Its session is loaded on demand, and can be released between uses."""

    is_thread_safe = True

    def __init__(self, model: LoadedModel) -> None:
        self.label, self._model = model.label, model
        self._lock = Lock()
        self._runner: OrtRunner | None = None

    def run(self, feed: FeedDict) -> FeedDict:
        """Return every output for one batch."""
        with self._lock:
            runner = self._runner = self._runner or OrtRunner(self._model.graph.model, self.label)
        return runner.run(feed)

    def release(self) -> None:
        """Free the session's copy of the weights."""
        self._runner = None


@dataclass(frozen=True, eq=False)
class DistortionProbe:
    """The samples and the error measure with which layers and ranges are ranked."""

    task: Task
    feeds: list[FeedDict]
    """One for each sample, the informative samples first."""

    def prepare_model(self, model: ir.Model) -> ir.Model:
        """Return `model` without post-processing, before which its error is continuous."""
        return strip_postprocessing(model) or model

    def create_distortion(self, reference_outputs: Sequence[FeedDict]) -> Distortion:
        """Return the task's distortion, given the prepared FP32 model's outputs for `feeds`."""
        return self.task.create_distortion(reference_outputs)


class SubsetEvaluator:
    """Evaluates quantized forms of `model` on `dataset`, and caches FP32's outputs."""

    def __init__(
        self, model: LoadedModel, dataset: Dataset, task: Task, reference: ReferenceRunner
    ) -> None:
        self.model, self.dataset, self.task, self._reference = model, dataset, task, reference

    @cached_property
    def accepts_outputs(self) -> bool:
        """Whether FP32's outputs can come from batches of the calibration pass."""
        specs, graph = self.task.outputs, self.model.graph
        element_count = len(self.dataset) * sum(prod(spec.shape) for spec in specs)
        return (
            self.task.custom_metric is None
            and self._stripped_model is None
            and self.dataset.has_uniform_shapes
            and set(graph.outputs) <= set(graph.activations) - set(graph.inputs)
            and all(spec.shape[:1] == (1,) and spec.row_axis is None for spec in specs)
            and element_count * np.float32().itemsize <= MAX_CACHE_BYTES
        )

    def provide_outputs(self, outputs: Mapping[int, FeedDict]) -> None:
        """Use FP32's `outputs`, by sample index, in place of running it; see `accepts_outputs`."""
        self._evaluator.known_outputs.update(outputs)

    def run_reference(self) -> list[int]:
        """Run FP32 if it has not run yet, and return the informative samples' indices."""
        try:
            return self._evaluator.reference.informative_indices
        except CustomMetricError as error:
            self._discard_custom_metric(error)
            return self.run_reference()
        finally:
            self._reference.release()

    def evaluate(self, quantized: ir.Model, title: str | None = None) -> EvaluationResult:
        """Return the results of one simulated model."""
        self.run_reference()
        if self._stripped_model is not None:
            quantized = strip_postprocessing(quantized) or quantized
        runner = create_simulator(quantized, self.model.label)
        try:
            return self._evaluator.evaluate([runner], title)[0]
        except CustomMetricError as error:
            self._discard_custom_metric(error)
            return self._evaluator.evaluate([runner], title)[0]
        finally:
            self._reference.release()

    def create_distortion_probe(self, sample_count: int) -> DistortionProbe:
        """Return a probe of at most `sample_count` samples, spread over the informative ones."""
        informative = self.run_reference()
        step = max(len(informative) // sample_count, 1)
        indices = dict.fromkeys([*informative[::step], *informative, *range(len(self.dataset))])
        feeds = [self.dataset.read([index]) for index in list(indices)[:sample_count]]
        return DistortionProbe(self.task, feeds)

    def create_distortion_meter(self, sample_count: int) -> Callable[[ir.Model], float]:
        """Return a function from a simulated model to its distortion on `sample_count` samples."""
        probe = self.create_distortion_probe(sample_count)

        def run_model(model: ir.Model) -> list[FeedDict]:
            runner = create_simulator(probe.prepare_model(model), self.model.label)
            return list(map_in_order(lambda x: run_batch(runner, self.dataset, x, 1), probe.feeds))

        distortion = probe.create_distortion(run_model(self.model.graph.model))
        return lambda model: distortion(run_model(model))

    @cached_property
    def _stripped_model(self) -> LoadedModel | None:
        """The model before its decisions, if no metric can judge what comes after them."""
        has_metric = self.task.custom_metric or self.task.create_agreement_metric()
        stripped = None if has_metric else strip_postprocessing(self.model.graph.model)
        return None if stripped is None else LoadedModel(stripped, self.model.path)

    @cached_property
    def _evaluator(self) -> Evaluator:
        task = self.task
        if (model := self._stripped_model) is not None:
            self._reference.release()
            self._reference = ReferenceRunner(model)
            task = detect_task(model, self.dataset, task=Task.name, runner=self._reference)
        return Evaluator(
            task, self.dataset, self._reference, use_labels=False, cache_reference=True
        )

    def _discard_custom_metric(self, error: CustomMetricError) -> None:
        """The metric may depend on labels that only the evaluation data has."""
        log.warning("The self-check omits the custom metric on the calibration samples. %s", error)
        self.task = replace(self.task, custom_metric=None)
        del self._evaluator, self._stripped_model
