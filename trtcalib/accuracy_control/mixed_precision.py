"""One quantized model with any set of its layers in floating point."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import onnx_ir as ir

from trtcalib.accuracy_control.sensitivity import QUICK_SAMPLE_COUNT, RANKING_SAMPLE_COUNT
from trtcalib.graph.layers import compute_int8_mac_percent
from trtcalib.graph.operators import QuantizableLayer
from trtcalib.latency import LatencyModel, PrecisionAssignment
from trtcalib.quantization.exporters import Exporter
from trtcalib.quantization.plan import QuantizationPlan
from trtcalib.tensors import Shape

_MIN_EXCLUSION_COST_FRACTION = 1e-3
"""Of the total latency. Some layers are no faster in INT8, but none is excluded for free."""
_MIN_MAC_COST_FRACTION = 0.25
"""The part of the latency that is charged by MACs in any case, as on a compute-bound device."""


@dataclass(frozen=True, eq=False)
class CostModel:
    """The MACs and the estimated latency of a model's configurations."""

    plan: QuantizationPlan
    """Of the original graph, which `shapes`, `latency` and `assignment` describe."""
    shapes: Mapping[str, Shape]
    latency: LatencyModel
    assignment: PrecisionAssignment
    """With no layer excluded."""

    def create_assignment(self, int8_layers: frozenset[str]) -> PrecisionAssignment:
        """Return the assignment in which only `int8_layers` are INT8."""
        return self._exclude_layers([x for x in self.plan.int8_layers if x.name not in int8_layers])

    def _exclude_layers(self, layers: Sequence[QuantizableLayer]) -> PrecisionAssignment:
        """Return `assignment` without `layers`, and without the tensors that only they need."""
        plan, assignment, names = self.plan, self.assignment, {layer.name for layer in layers}
        unused = {
            name
            for layer in layers
            for name in layer.inputs
            if name not in plan.skip_inputs
            and all(x.name in names for x in plan.quantized_tensors[name])
        }
        unused |= {t for t, layer in plan.extra_tensor_layers.items() if layer.name in names}
        return replace(
            assignment,
            int8_layers=assignment.int8_layers - names,
            quantized_tensors=assignment.quantized_tensors - unused,
        )

    def estimate_exclusion_ms(self) -> dict[str, float]:
        """Return the latency that running each layer alone in FP16 adds."""
        assignment, plan, costs = self.assignment, self.plan, {}
        mac_count = sum(layer.count_macs(self.shapes) for layer in plan.layers) or 1
        for layer in plan.int8_layers:
            changed = self._exclude_layers([layer])
            mac_fraction = layer.count_macs(self.shapes) / mac_count
            min_fraction = _MIN_EXCLUSION_COST_FRACTION + _MIN_MAC_COST_FRACTION * mac_fraction
            change_ms = self.latency.estimate_change_ms(assignment, changed)
            costs[layer.name] = max(change_ms, min_fraction * self.latency.fp16_ms or 1.0)
        return costs


class MixedPrecisionModel:
    """The configurations that the accuracy search chooses from, with their sensitivity and cost."""

    def __init__(
        self,
        plan: QuantizationPlan,
        exporter: Exporter,
        costs: CostModel,
        measure_sensitivity: Callable[[int], dict[str, float]],
    ) -> None:
        """`measure_sensitivity` takes the number of samples to measure on."""
        self.plan, self.exporter, self._costs = plan, exporter, costs
        self._measure_sensitivity = measure_sensitivity
        self._export_model = lru_cache(maxsize=1)(
            lambda layers: exporter.export_qdq_model(plan.exclude_layers(layers))
        )

    def create_model(self, excluded_layers: Collection[str] = ()) -> ir.Model:
        """Return the Q/DQ model that simulates a configuration; the last one is reused."""
        return self._export_model(frozenset(excluded_layers))

    def get_int8_layers(self, excluded_layers: Collection[str] = ()) -> list[str]:
        """Return the layers that a configuration runs in INT8."""
        plan = self.exporter.resolve_plan(self.plan.exclude_layers(excluded_layers))
        return [layer.name for layer in plan.int8_layers]

    def compute_int8_mac_percent(self, excluded_layers: Collection[str] = ()) -> float:
        """Return the percentage of the MACs that a configuration runs in INT8."""
        costs = self._costs
        return compute_int8_mac_percent(
            costs.plan.layers, self.get_int8_layers(excluded_layers), costs.shapes
        )

    def estimate_speedup(self, excluded_layers: Collection[str] = ()) -> float:
        """Return the estimated latency of the FP16 engine over that of a configuration."""
        assignment = self._costs.create_assignment(frozenset(self.get_int8_layers(excluded_layers)))
        return self._costs.latency.estimate_speedup(assignment)

    @cached_property
    def sensitivity(self) -> dict[str, float]:
        """For each INT8 layer, the output distortion that its quantization alone causes."""
        return self._measure_sensitivity(RANKING_SAMPLE_COUNT)

    def estimate_sensitivity(self) -> dict[str, float]:
        """Return `sensitivity` if a search has measured it, else a measurement on fewer samples."""
        is_measured = "sensitivity" in vars(self)
        return self.sensitivity if is_measured else self._measure_sensitivity(QUICK_SAMPLE_COUNT)

    @cached_property
    def exclusion_costs(self) -> dict[str, float]:
        """For each layer, the estimated milliseconds that running it in FP16 adds."""
        return self._costs.estimate_exclusion_ms()

    @cached_property
    def ranked_layers(self) -> list[str]:
        """The INT8 layers in descending order of sensitivity per unit of latency."""
        costs = self.exclusion_costs
        return sorted(self.sensitivity, key=lambda name: -self.sensitivity[name] / costs[name])
