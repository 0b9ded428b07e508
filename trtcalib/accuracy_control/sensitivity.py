"""The output distortion that each layer's quantization causes, in a bounded number of runs.

Each layer has a switch. Layers are measured in groups, and the groups that cause the most
distortion are split, so the time does not grow with the square of the model's depth.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import onnx_ir as ir

from trtcalib import progress
from trtcalib.accuracy_control.switched_runner import SwitchedRunner
from trtcalib.parallel import get_worker_count, map_in_order
from trtcalib.quantization.parameters import ModelQuantParams
from trtcalib.quantization.passes.insert_layer_switches import Site
from trtcalib.quantization.plan import QuantizationPlan
from trtcalib.quantization.sensitivity import Sensitivity
from trtcalib.runtime.runner import RunnerFactory
from trtcalib.tensors import Array, FeedDict

QUICK_SAMPLE_COUNT = 3
"""For selecting upgrades and for the report, which are part of most runs."""
RANKING_SAMPLE_COUNT = 8
"""For ranking the layers to exclude."""
MAX_MEASUREMENT_COUNT = 32
_MAX_SAMPLE_COUNT_FACTOR = 4
_SMALL_SAMPLE_ELEMENT_COUNT, _SMALL_SAMPLE_MAC_COUNT = 4 * 2**20, 256 * 2**20
"""Samples below both counts are used in greater number, at about the same total cost."""
_SPLITS_PER_ROUND = 2
_MAX_CHEAP_SAMPLE_ELEMENT_COUNT = 8 * 2**20
_FULL_DATASET_SIZE = 96


class DistortionProbe(Protocol):
    """A few samples, and the task's measure of how far outputs are from FP32's."""

    @property
    def feeds(self) -> Sequence[FeedDict]:
        """One for each sample."""

    def prepare_model(self, model: ir.Model) -> ir.Model:
        """Return `model` with the outputs that the distortion is computed from."""

    def create_distortion(
        self, reference_outputs: Sequence[FeedDict]
    ) -> Callable[[Sequence[FeedDict]], float]:
        """Return the distortion of other outputs for the same samples."""


def select_sample_count(
    base_count: int, dataset_size: int, element_count: int, mac_count: int
) -> int:
    """Return the number of samples to measure on.

    It is higher for small samples, and lower for large samples of a small calibration set.

    Args:
        base_count: The count for large samples and a full calibration set.
        dataset_size: The number of calibration samples.
        element_count: The total size of the layers' outputs for one sample.
        mac_count: The MACs of one sample.
    """
    element_count = max(element_count, 1)
    fraction = max(
        dataset_size / _FULL_DATASET_SIZE, _MAX_CHEAP_SAMPLE_ELEMENT_COUNT / element_count
    )
    factor = min(
        _SMALL_SAMPLE_ELEMENT_COUNT / element_count,
        _SMALL_SAMPLE_MAC_COUNT / max(mac_count, 1),
        _MAX_SAMPLE_COUNT_FACTOR,
    )
    return max(int(base_count * max(min(fraction, 1), factor)), 1)


class SensitivityMeter:
    """Measures the distortion from quantizing any run of consecutive layers of `plan`.

    Args:
        plan: The layers to measure.
        parameters: Their scales and weights. The weights' errors, where they are known, divide the
            distortion of a group among its layers.
        probe: The samples and the distortion measure.
        create_runner: Loads a model.
        quantizes_outputs: Whether a layer's output is quantized too, as with a cache.
        sample_bytes: The size of the layers' outputs for one sample, which limits concurrent runs.
    """

    def __init__(
        self,
        plan: QuantizationPlan,
        parameters: ModelQuantParams,
        probe: DistortionProbe,
        create_runner: RunnerFactory,
        quantizes_outputs: bool = False,
        sample_bytes: int = 0,
    ) -> None:
        self._plan, self._parameters, self._probe = plan, parameters, probe
        self._create_runner, self._sample_bytes = create_runner, sample_bytes
        self._worker_count = get_worker_count(sample_bytes)
        self._model = probe.prepare_model(plan.graph.model)
        self._quantizes_outputs = quantizes_outputs
        layers: dict[str | None, Site] = {layer.output: layer for layer in plan.int8_layers}
        tensors = plan.extra_tensor_layers.keys() & parameters.activation_scales.keys()
        self._sites: list[Site] = []
        for name in (value.name for node in self._model.graph for value in node.outputs):
            self._sites += [layers[name]] if name in layers else []
            self._sites += [str(name)] if name in tensors else []

    def measure_sensitivity(self) -> Sensitivity:
        """Return the sensitivity of each INT8 layer and each extra tensor."""
        sites = self._sites
        sensitivity = Sensitivity(dict.fromkeys((x.name for x in self._plan.int8_layers), 0.0), {})
        if not sites:
            return sensitivity
        measurement_count = min(len(sites), MAX_MEASUREMENT_COUNT)
        with progress.start_task("Measuring sensitivity", measurement_count) as advance:
            distortions = estimate_by_group_testing(
                _compute_priors(sites, self._parameters), partial(self._measure_groups, advance)
            )
        for site, distortion in zip(sites, distortions.tolist(), strict=True):
            if isinstance(site, str):
                sensitivity.tensors[site] = distortion
            else:
                sensitivity.layers[site.name] = distortion
        return sensitivity

    def measure_suffixes(self, layer_counts: Sequence[int]) -> list[float]:
        """Return, for each count, the distortion if that many leading layers are not INT8."""
        end = len(self._sites)
        starts = [index for index, site in enumerate(self._sites) if not isinstance(site, str)]
        groups = [range((*starts[count:], end)[0], end) for count in layer_counts]
        with progress.start_task("Measuring the first layers", len(groups)) as advance:
            return self._measure_groups(advance, groups)

    @cached_property
    def _runner(self) -> SwitchedRunner:
        return SwitchedRunner(
            self._model,
            self._plan.graph.types,
            self._sites,
            self._parameters,
            self._quantizes_outputs,
            self._create_runner,
            self._sample_bytes,
        )

    @cached_property
    def _references(self) -> list[FeedDict]:
        return list(map_in_order(self._runner.run_reference, self._probe.feeds, self._worker_count))

    @cached_property
    def _compute_distortion(self) -> Callable[[Sequence[FeedDict]], float]:
        return self._probe.create_distortion(list(map(self._runner.get_outputs, self._references)))

    def _measure_groups(
        self, advance: Callable[[int], None], groups: Sequence[range]
    ) -> list[float]:
        runner, references = self._runner, self._references
        compute_distortion = self._compute_distortion

        def measure_group(group: range) -> float:
            return compute_distortion([runner.run_quantized(x, group) for x in references])

        distortions = []
        for distortion in map_in_order(measure_group, groups, self._worker_count):
            distortions.append(distortion)
            advance(1)
        return distortions


def _compute_priors(sites: Sequence[Site], parameters: ModelQuantParams) -> Array:
    """Return each site's relative error where it is known, else the median of those."""
    layer_errors = {name: x.relative_error for name, x in parameters.weights.items()}
    errors = np.array(
        [
            parameters.tensor_errors.get(x, 0.0)
            if isinstance(x, str)
            else layer_errors.get(x.name, 0.0)
            for x in sites
        ]
    )
    is_known = (errors > 0) & np.isfinite(errors)
    return np.where(is_known, errors, np.median(errors[is_known]) if is_known.any() else 1.0)


def estimate_by_group_testing(
    priors: Array, measure_groups: Callable[[Sequence[range]], list[float]]
) -> Array:
    """Return each item's part of an additive quantity, from `MAX_MEASUREMENT_COUNT` group sums.

    Items that are not measured alone share their group's sum in proportion to `priors`.
    """
    count = len(priors)
    group_count = count if count <= MAX_MEASUREMENT_COUNT else MAX_MEASUREMENT_COUNT // 2
    groups = [
        range(count * i // group_count, count * (i + 1) // group_count) for i in range(group_count)
    ]
    sums = dict(zip(groups, measure_groups(groups), strict=True))
    remaining = MAX_MEASUREMENT_COUNT - group_count
    while remaining >= 2 and (divisible := [group for group in sums if len(group) > 1]):
        divisible.sort(key=lambda group: -sums[group])
        halves = []
        for group in divisible[: min(_SPLITS_PER_ROUND, remaining // 2)]:
            del sums[group]
            halves += [group[: len(group) // 2], group[len(group) // 2 :]]
        sums |= zip(halves, measure_groups(halves), strict=True)
        remaining -= len(halves)
    estimates = np.empty(count)
    for group, total in sums.items():
        estimates[group] = total * priors[group] / priors[group].sum()
    return estimates
