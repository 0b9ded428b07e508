"""Running a model with any range of its layers quantized, without repeating the part before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtcalib.graph.nodes import get_output_names
from trtcalib.graph.partition import partition_model
from trtcalib.parallel import MAX_IN_FLIGHT_BYTES
from trtcalib.quantization.parameters import ModelQuantParams
from trtcalib.quantization.passes.insert_layer_switches import InsertLayerSwitchesPass, Site
from trtcalib.runtime.runner import Runner, RunnerFactory
from trtcalib.tensors import FeedDict

_MAX_SEGMENT_COUNT, _MIN_SITES_PER_SEGMENT = 8, 4


@dataclass(frozen=True, kw_only=True)
class _Segment:
    runner: Runner
    inputs: Sequence[str]
    switch_input: str
    site_indices: range


class SwitchedRunner:
    """A model in several sessions, with a switch for the quantization of each site.

    Args:
        model: The float model. It is not modified.
        types: The element type of each tensor.
        sites: In topological order.
        parameters: See `InsertLayerSwitchesPass`, also for `quantizes_outputs`.
        create_runner: Loads a segment.
        sample_bytes: The size of the layers' outputs for one sample. Each session retains the peak
            memory of its runs, so large samples get fewer segments.
    """

    def __init__(
        self,
        model: ir.Model,
        types: Mapping[str, ir.DataType],
        sites: Sequence[Site],
        parameters: ModelQuantParams,
        quantizes_outputs: bool,
        create_runner: RunnerFactory,
        sample_bytes: int,
    ) -> None:
        self._outputs = [str(value.name) for value in model.graph.outputs]
        tensors = [site if isinstance(site, str) else site.output for site in sites]
        count = min(
            len(sites) // _MIN_SITES_PER_SEGMENT,
            _MAX_SEGMENT_COUNT,
            MAX_IN_FLIGHT_BYTES // max(sample_bytes, 1),
        )
        first_tensors = [tensors[len(sites) * index // count] for index in range(1, count)]
        self._segments: list[_Segment] = []
        stop = 0
        for segment in partition_model(model, first_tensors, types):
            produced = {name for node in segment.graph for name in get_output_names(node)}
            start, stop = stop, stop + sum(name in produced for name in tensors[stop:])
            inputs = [str(value.name) for value in segment.graph.inputs]
            insertion = InsertLayerSwitchesPass(sites[start:stop], parameters, quantizes_outputs)
            self._segments.append(
                _Segment(
                    runner=create_runner(insertion(segment).model),
                    inputs=inputs,
                    switch_input=insertion.switch_input,
                    site_indices=range(start, stop),
                )
            )

    def run_reference(self, feed: FeedDict) -> FeedDict:
        """Return `feed` with the unquantized outputs of every segment."""
        return self._run_segments(self._segments, feed, range(0))

    def run_quantized(self, reference: FeedDict, site_indices: range) -> FeedDict:
        """Return the model's outputs, given `run_reference`'s result for the same sample."""
        segments = [x for x in self._segments if x.site_indices.stop > site_indices.start]
        return self.get_outputs(self._run_segments(segments, reference, site_indices))

    def get_outputs(self, values: FeedDict) -> FeedDict:
        """Return the model's outputs among `values`."""
        return {name: values[name] for name in self._outputs}

    @staticmethod
    def _run_segments(segments: Sequence[_Segment], known: FeedDict, quantized: range) -> FeedDict:
        values = dict(known)
        for segment in segments:
            feed = {name: values[name] for name in segment.inputs}
            feed[segment.switch_input] = np.array(
                [index in quantized for index in segment.site_indices], bool
            )
            values |= segment.runner.run(feed)
        return values
