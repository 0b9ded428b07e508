"""Segmented runs against runs of the whole model."""

from collections import Counter
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

from tests.support import create_random_weights, make_model, sample_normal
from trtcalib.accuracy_control.switched_runner import SwitchedRunner
from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.layers import find_layers
from trtcalib.parallel import MAX_IN_FLIGHT_BYTES
from trtcalib.quantization.parameters import ModelQuantParams
from trtcalib.runtime.ort_runner import OrtRunner

BLOCK_COUNT = 8


class CountingRunner(OrtRunner):
    def __init__(self, run_counts, model):
        super().__init__(model, "m.onnx")
        self._run_counts = run_counts

    def run(self, feed):
        self._run_counts[self] += 1
        return super().run(feed)


def create_switched_runner(sample_bytes, quantizes_outputs=False):
    """Each residual block has two sites: its layer, and a sum that the last node reads too."""
    blocks = " ".join(
        f"m{i} = MatMul(s{i}, w)  s{i + 1} = Add(m{i}, s{i})" for i in range(BLOCK_COUNT)
    )
    text = f"g (float[1,4] s0) => (float[1,4] y) {{ {blocks}  y = Add(s{BLOCK_COUNT}, s1) }}"
    graph = GraphAnalysis(ir.from_proto(make_model(text, w=create_random_weights(4, 4))))
    sites = [x for i, layer in enumerate(find_layers(graph)) for x in (layer, f"s{i + 1}")]
    parameters, run_counts = ModelQuantParams(dict.fromkeys(graph.activations, 0.13)), Counter()
    create_runner = partial(CountingRunner, run_counts)
    runner = SwitchedRunner(
        graph.model, graph.types, sites, parameters, quantizes_outputs, create_runner, sample_bytes
    )
    return runner, runner.run_reference({"s0": sample_normal(1, 4)}), run_counts


@pytest.mark.parametrize("quantizes_outputs", [False, True])
def test_segments_give_the_outputs_of_one_session(quantizes_outputs):
    segmented, segmented_reference, segments = create_switched_runner(1, quantizes_outputs)
    whole, reference, sessions = create_switched_runner(MAX_IN_FLIGHT_BYTES, quantizes_outputs)
    assert (len(segments), len(sessions)) == (4, 1)
    for start in range(2 * BLOCK_COUNT):
        for stop in (start + 1, 2 * BLOCK_COUNT):
            expected = whole.run_quantized(reference, range(start, stop))["y"]
            actual = segmented.run_quantized(segmented_reference, range(start, stop))["y"]
            np.testing.assert_array_equal(actual, expected)
            assert not np.array_equal(actual, reference["y"])


def test_segments_before_the_first_quantized_site_do_not_run_again():
    runner, reference, run_counts = create_switched_runner(1)
    runner.run_quantized(reference, range(9, 10))
    assert list(run_counts.values()) == [1, 1, 2, 2]
