"""Post-training quantization: plan, collect statistics, compute parameters, check, export."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from itertools import chain
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from trtcalib.accuracy_control.float_prefix import select_float_prefix
from trtcalib.accuracy_control.method_selection import select_cache_method
from trtcalib.accuracy_control.mixed_precision import CostModel, MixedPrecisionModel
from trtcalib.accuracy_control.sensitivity import (
    QUICK_SAMPLE_COUNT,
    RANKING_SAMPLE_COUNT,
    SensitivityMeter,
    select_sample_count,
)
from trtcalib.calibration.propagation import compute_tensor_ranges, get_histogram_source
from trtcalib.data.dataset import Dataset
from trtcalib.errors import InputError
from trtcalib.evaluation.tasks.base import Task
from trtcalib.formatting import format_name_list
from trtcalib.graph.layers import expand_layer_patterns
from trtcalib.graph.model_files import count_weight_bytes
from trtcalib.graph.model_io import LoadedModel
from trtcalib.latency import LatencyModel
from trtcalib.parallel import (
    get_cpu_count,
    get_session_thread_count,
    get_worker_count,
    run_in_background,
)
from trtcalib.pipeline.accuracy import AccuracyControl, AccuracyResult
from trtcalib.pipeline.config import CalibrationConfig
from trtcalib.pipeline.statistics import collect_requested_statistics
from trtcalib.pipeline.summary import (
    QuantizationSummary,
    find_clipped_tensors,
    find_lowest_sqnr_layers,
)
from trtcalib.provenance import Provenance
from trtcalib.quant_types import compute_scale
from trtcalib.quantization.exporters import ExplicitExporter, Exporter, ImplicitExporter
from trtcalib.quantization.implicit import get_cache_exclusions, get_cache_tensors
from trtcalib.quantization.parameters import ModelQuantParams, validate_weights
from trtcalib.quantization.passes.remove_qdq import remove_partial_qdq
from trtcalib.quantization.placement import create_assignment
from trtcalib.quantization.plan import QuantizationPlan
from trtcalib.quantization.tensor_ranges import measure_tensor_ranges
from trtcalib.runtime.ort_runner import OrtRunner
from trtcalib.runtime.shapes import resolve_shapes
from trtcalib.stats.histogram import Histogram
from trtcalib.stats.preload import start_kernel_preload
from trtcalib.stats.reductions import Collector
from trtcalib.stats.request import CollectedStatistics, StatisticsRequest
from trtcalib.tensors import Shape

if TYPE_CHECKING:  # The algorithms import numba, which a named method may not need.
    from trtcalib.algorithms.explicit import AutoQuantizer, AutoResult

_MAX_PREFETCH_WEIGHT_BYTES = 256 << 20
"""A concurrent session holds another copy of the weights."""
_PREFIX_REASON = "a first layer, whose rounding error outweighs its gain in speed"


class Form(Enum):
    """How the quantization reaches TensorRT."""

    QDQ = auto()
    CACHE = auto()
    """A cache for the unchanged model."""
    EQUALIZED_CACHE = auto()
    """A cache for an equalized float model. It requires the method `auto`."""


@dataclass(frozen=True)
class Target:
    """One result to compute."""

    form: Form
    method: str = "auto"


@dataclass(frozen=True, eq=False, kw_only=True)
class PipelineResult:
    """The result for one `Target`."""

    model: ir.Model | None
    """The Q/DQ model or the equalized float model; None for the cache of the unchanged model."""
    scales: dict[str, float]
    """A cache's scales, under the tensor names of its model's file."""
    omitted: dict[str, str]
    """The tensors that a cache gives no scale, with the reason."""
    summary: QuantizationSummary
    mixed_precision: MixedPrecisionModel
    """Its `sensitivity` is measured on first use, and only once."""


class PostTrainingPipeline:
    """Call `collect_statistics` once with every target, then `quantize` for each of them."""

    def __init__(
        self,
        model: LoadedModel,
        dataset: Dataset,
        config: CalibrationConfig,
        statistics_path: Path | None = None,
        task: Task | None = None,
        labeled_dataset: Dataset | None = None,
    ) -> None:
        self.model, self.config = remove_partial_qdq(model), config
        self.accuracy = AccuracyControl(self.model, dataset, config, task, labeled_dataset)
        self.dataset = self.accuracy.calibration_dataset
        self.statistics = CollectedStatistics(histograms={})
        self.statistics_files: dict[Path, bytes] = {}
        """The statistics file, if the caller has to write one."""
        self._statistics_path = statistics_path
        self._pending_targets: set[Target] = set()
        self._prefetched_ranges: dict[ir.Model, Future[dict[str, float]]] = {}

    def create_provenance(self, method: str, **options: object) -> Provenance:
        """Return what a result of `method` is computed from."""
        config = self.config
        options |= {"exclude": sorted(config.exclude) or None, "max_drop": config.max_drop}
        options["percentile"] = config.percentile if method == "percentile" else None
        return Provenance.from_dataset(
            self.model.sha256, self.dataset, config.seed, method, **options
        )

    @cached_property
    def plan(self) -> QuantizationPlan:
        """The layers of the model, with those of `exclude` in floating point."""
        plan = QuantizationPlan.from_graph(self.model.graph)
        excluded = expand_layer_patterns(plan.graph, plan.layers, self.config.exclude)
        return plan.exclude_layers(sorted(excluded), "excluded")

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each tensor for the first sample."""
        return resolve_shapes(self.model.graph, self.dataset.read([0]), self.model.label)

    def collect_statistics(
        self,
        targets: Sequence[Target],
        histograms: Iterable[str] = (),
        collectors: Sequence[Collector] = (),
    ) -> None:
        """Run the one pass that serves `targets`, further `histograms` and further `collectors`."""
        self._pending_targets.update(targets)
        path = self._statistics_path
        # Hashing and FP32's first runs release the GIL, which the import of numba needs.
        fingerprint = run_in_background(lambda: self.dataset.fingerprint)
        if not (path and path.exists()):
            start_kernel_preload()
        for target in targets:
            self._validate_target(target)
        validate_weights(self.plan.int8_layers, self.model.label)
        request = StatisticsRequest(
            histograms=tuple(histograms), output_samples=tuple(self.accuracy.prepare_check())
        )
        for target in targets:
            request |= self._request_statistics(target)
        fingerprint.result()
        self.statistics, self.statistics_files = collect_requested_statistics(
            self.model,
            self.plan,
            self.dataset,
            request,
            shapes=self.shapes,
            holdout_indices=self.accuracy.holdout_indices,
            batch_size=self.config.batch_size,
            path=path,
            collectors=collectors,
        )
        self.accuracy.provide_outputs(self.statistics.outputs)

    def get_histogram(self, tensor: str) -> Histogram:
        """Return the histogram of a tensor that was requested."""
        return self.statistics.histograms[get_histogram_source(self.plan.graph, tensor)]

    def compute_ranges(
        self, tensors: Iterable[str], method: str, percentile: float | None = None
    ) -> dict[str, float]:
        """Return a named method's amax for tensors whose histograms were requested."""
        percentile = percentile or self.config.percentile
        histograms = self.statistics.histograms
        return compute_tensor_ranges(self.plan.graph, histograms, tensors, method, percentile)

    def quantize(self, target: Target) -> PipelineResult:
        """Return the result for a target that `collect_statistics` was given. Call it once."""
        models = self._iterate_models(target)
        fastest = next(models)
        if target.form is Form.QDQ:
            self._prefetch_tensor_ranges(fastest.create_model())
        accuracy = self.accuracy.restore_accuracy(chain([fastest], models), target.method)
        self._pending_targets.discard(target)
        if not self._pending_targets:
            self.statistics = replace(self.statistics, input_patches={})
        configurations = accuracy.model
        plan = configurations.plan.exclude_layers(sorted(accuracy.excluded_layers), accuracy.reason)
        exporter, model, scales, omitted = configurations.exporter, None, dict[str, float](), {}
        if isinstance(exporter, ExplicitExporter):
            model = configurations.create_model(accuracy.excluded_layers)
        else:
            names, scales = self.model.stored_names, exporter.get_scales(plan)
            if target.form is Form.EQUALIZED_CACHE:
                model, scales = exporter.export_float_model(plan)
                names = {name: name for name in LoadedModel(model, self.model.path).tensors}
            scales = {stored: scales[name] for name, stored in names.items() if name in scales}
            reasons = {name: reason.value for name, reason in get_cache_exclusions(plan).items()}
            unscaled = (name for name in names.values() if name not in scales)
            omitted = {name: reasons.get(name, "left in floating point") for name in unscaled}
        summary = self._summarize(target, plan, accuracy)
        return PipelineResult(
            model=model and self.model.restore_tail(model),
            scales=scales,
            omitted=omitted,
            summary=summary,
            mixed_precision=configurations,
        )

    def measure_tensor_ranges(self, model: ir.Model) -> dict[str, float]:
        """Return the magnitudes that `build` needs for a Q/DQ model of this pipeline."""
        prefetched = self._prefetched_ranges.pop(model, None)
        self._prefetched_ranges.clear()
        if prefetched is not None:
            return prefetched.result()
        return measure_tensor_ranges(model, self.dataset, self.model.label)

    def _prefetch_tensor_ranges(self, model: ir.Model) -> None:
        """Measure during the self-check, which usually accepts `model`."""
        if get_cpu_count() > 1 and count_weight_bytes(model) <= _MAX_PREFETCH_WEIGHT_BYTES:
            measure = partial(measure_tensor_ranges, model, self.dataset, self.model.label)
            self._prefetched_ranges[model] = run_in_background(measure)

    @cached_property
    def _latency(self) -> LatencyModel:
        return LatencyModel(self.plan.graph, self.plan.layers, self.shapes)

    @cached_property
    def _fixed_parameters(self) -> ModelQuantParams:
        return ModelQuantParams(self.model.fixed_scales, {}, self.model.fixed_weight_scales)

    @cached_property
    def _auto_quantizer(self) -> "AutoQuantizer":
        from trtcalib.algorithms.explicit import AutoQuantizer

        return AutoQuantizer(self.plan, self.shapes, self._latency, self._fixed_parameters)

    @cached_property
    def _auto_result(self) -> "AutoResult":
        """`auto`'s gains and weights, which the Q/DQ model and the equalized cache share."""
        return self._auto_quantizer.quantize(
            self.statistics,
            lambda plan, parameters: self._create_sensitivity_meter(
                plan, parameters
            ).measure_sensitivity(),
        )

    @cached_property
    def _refined_result(self) -> "AutoResult | None":
        return self._auto_quantizer.refine_result(self._auto_result, self.statistics)

    def _validate_target(self, target: Target) -> None:
        plan = self.plan
        if not plan.int8_layers and (target.form is Form.QDQ or target.method == "auto"):
            reasons = format_name_list([f"{x} ({why})" for x, why in plan.excluded_layers.items()])
            raise InputError(
                f"{self.model.path}: no convolution or matrix product can be INT8"
                f"{': ' if reasons else ''}{reasons}. Build an FP16 engine with `int8=False`."
            )
        if target.form is Form.CACHE:
            self.model.require_parsable()

    def _request_statistics(self, target: Target) -> StatisticsRequest:
        if target.form is Form.CACHE:
            return StatisticsRequest(histograms=tuple(self.model.stored_names))
        histograms = StatisticsRequest(histograms=tuple(self.plan.quantized_tensors))
        if target.method != "auto":
            return histograms
        from trtcalib.algorithms.implicit import request_cache_statistics

        if target.form is Form.QDQ:
            request = self._auto_quantizer.request_statistics()
        else:
            request = request_cache_statistics(self._auto_quantizer)
        return request | histograms if self.config.stats else request

    def _compute_scales(
        self, tensors: Iterable[str], method: str, percentile: float | None = None
    ) -> dict[str, float]:
        ranges = self.compute_ranges(tensors, method, percentile)
        scales = {name: float(compute_scale(amax)) for name, amax in ranges.items()}
        return scales | dict(self._fixed_parameters.activation_scales)

    def _iterate_models(self, target: Target) -> Iterator[MixedPrecisionModel]:
        """Yield the fastest model and, on demand, a more accurate one."""
        if target.method != "auto" or target.form is Form.CACHE:
            yield self._create_unequalized_model(target)
            return
        yield self._create_equalized_model(target.form, self._auto_result)
        if self._refined_result is not None:
            yield self._create_equalized_model(target.form, self._refined_result)

    def _create_unequalized_model(self, target: Target) -> MixedPrecisionModel:
        plan, stored_names = self.plan, self.model.stored_names
        exporter: Exporter
        if target.method == "auto":
            tensors = [
                name for name in get_cache_tensors(plan, self.shapes) if name in stored_names
            ]
            compute_scales = partial(self._compute_scales, tensors)
            exporter = select_cache_method(plan, compute_scales, self.accuracy.subset_evaluator)
        elif target.form is Form.QDQ:
            scales = self._compute_scales(plan.quantized_tensors, target.method)
            exporter = ExplicitExporter(replace(self._fixed_parameters, activation_scales=scales))
        else:
            exporter = ImplicitExporter(
                ModelQuantParams(self._compute_scales(stored_names, target.method))
            )
        costs = CostModel(plan, self.shapes, self._latency, create_assignment(plan))
        return self._create_mixed_precision_model(plan, exporter, costs)

    def _create_equalized_model(self, form: Form, result: "AutoResult") -> MixedPrecisionModel:
        from trtcalib.algorithms.implicit import create_equalized_cache

        costs = CostModel(self._auto_quantizer.plan, self.shapes, self._latency, result.assignment)
        if form is Form.QDQ:
            return self._create_mixed_precision_model(
                result.model.plan, ExplicitExporter(result.model.parameters), costs
            )
        model = create_equalized_cache(self._auto_quantizer, result, self.statistics)
        plan, exporter = model.plan, ImplicitExporter(model.parameters)
        meter = self._create_sensitivity_meter(
            exporter.resolve_plan(plan), model.parameters, True, RANKING_SAMPLE_COUNT
        )
        prefix = select_float_prefix(
            self._create_mixed_precision_model(plan, exporter, costs), meter.measure_suffixes
        )
        return self._create_mixed_precision_model(
            plan.exclude_layers(prefix, _PREFIX_REASON), exporter, costs
        )

    def _create_mixed_precision_model(
        self, plan: QuantizationPlan, exporter: Exporter, costs: CostModel
    ) -> MixedPrecisionModel:
        def rank_layers(sample_count: int) -> dict[str, float]:
            resolved, is_cache = exporter.resolve_plan(plan), isinstance(exporter, ImplicitExporter)
            meter = self._create_sensitivity_meter(
                resolved, exporter.parameters, is_cache, sample_count
            )
            return meter.measure_sensitivity().sum_by_layer(resolved)

        return MixedPrecisionModel(plan, exporter, costs, rank_layers)

    def _create_sensitivity_meter(
        self,
        plan: QuantizationPlan,
        parameters: ModelQuantParams,
        quantizes_outputs: bool = False,
        sample_count: int = QUICK_SAMPLE_COUNT,
    ) -> SensitivityMeter:
        element_count = sum(prod(self.shapes.get(x.output, ())) for x in self.plan.layers)
        mac_count = sum(layer.count_macs(self.shapes) for layer in self.plan.layers)
        sample_count = select_sample_count(
            sample_count, len(self.dataset), element_count, mac_count
        )
        probe = self.accuracy.create_distortion_probe(sample_count)
        sample_bytes = element_count * np.float32().itemsize
        thread_count = get_session_thread_count(get_worker_count(sample_bytes))
        create_runner = partial(OrtRunner, label=self.model.label, thread_count=thread_count)
        return SensitivityMeter(
            plan, parameters, probe, create_runner, quantizes_outputs, sample_bytes
        )

    def _summarize(
        self, target: Target, plan: QuantizationPlan, accuracy: AccuracyResult
    ) -> QuantizationSummary:
        model = accuracy.model
        parameters, plan = model.exporter.parameters, model.exporter.resolve_plan(plan)
        weights = {
            name: x for name, x in parameters.weights.items() if name not in plan.excluded_layers
        }
        named_scales = {} if target.method == "auto" else parameters.activation_scales
        return QuantizationSummary(
            method=target.method,
            samples=len(self.dataset),
            seed=self.config.seed,
            preprocess=self.dataset.preprocess_description,
            int8_share=model.compute_int8_mac_percent(accuracy.excluded_layers),
            int8_layers=len(plan.int8_layers),
            floating=dict(plan.excluded_layers),
            estimated_speedup=model.estimate_speedup(accuracy.excluded_layers),
            check=accuracy.check,
            budget=accuracy.budget,
            noisiest=find_lowest_sqnr_layers(weights),
            clipping=find_clipped_tensors(named_scales, self.get_histogram),
        )
