"""Models whose symbolic batch axis is valid for one sample only."""

import numpy as np
import pytest

import trtcalib
from tests.support import create_random_weights, get_first_output, sample_normal, save_model
from trtcalib.graph.model_io import load_model
from trtcalib.pipeline.config import EvaluationConfig
from trtcalib.pipeline.datasets import prepare_dataset
from trtcalib.provenance import Provenance

BATCH_DEPENDENT_TAILS = {
    "flattened": "f = Reshape(a, one_row)  y = Softmax(f)",
    "static_reshape": "y = Reshape(a, static_shape)",
    "softmax_over_batch": "y = Softmax<axis=0>(a)",
    "batch_mean": "m = ReduceMean<axes=[0]>(a)  y = Sub(a, m)",
    "global_maximum": "m = ReduceMax(a)  y = Div(a, m)",
    "batch_size_as_value": "s = Shape<end=1>(a)  n = Cast<to=1>(s)  y = Div(a, n)",
    "first_sample": "y = Gather(a, zero)",
}
UNSPLITTABLE_TAILS = {
    "batch_axis_second": "y = Transpose(a)",
    "squeezed": "y = Squeeze(a)",
    "selected_rows": "z = Sub(a, a)  p = Greater(a, z)  i = NonZero(p)  y = Cast<to=1>(i)",
}


def save_model_with_tail(tail):
    text = f"g (float[batch,6] x) => (float[?,?] y) {{ a = MatMul(x, w)  {tail} }}"
    constants = {"one_row": [1, -1], "static_shape": [1, 2], "zero": [0], "v": [1.0, 2.0]}
    return save_model("m.onnx", text, w=create_random_weights(6, 2), **constants)


def get_batch_limits(tail):
    """Return the batch size of calibration, and the largest one of an engine."""
    model = load_model(save_model_with_tail(tail))
    dataset = prepare_dataset(model, sample_normal(20, 6), EvaluationConfig())
    return dataset.fixed_batch_size, Provenance.from_dataset("", dataset, 0, None).max_batch_size


@pytest.mark.parametrize("tail", BATCH_DEPENDENT_TAILS.values(), ids=BATCH_DEPENDENT_TAILS)
def test_batch_dependent_model_runs_one_sample_at_a_time(tail):
    assert get_batch_limits(tail) == (1, 1)


@pytest.mark.parametrize("tail", UNSPLITTABLE_TAILS.values(), ids=UNSPLITTABLE_TAILS)
def test_output_without_a_leading_batch_axis_does_not_limit_the_engine(tail):
    assert get_batch_limits(tail) == (1, None)


def test_batch_independent_model_keeps_a_dynamic_batch():
    assert get_batch_limits("y = Gather<axis=1>(a, zero)") == (None, None)


@pytest.mark.parametrize("tail", ["y = Softmax(a)", "y = BatchNormalization(a, v, v, v, v)"])
def test_plain_network_is_checked_without_a_session(monkeypatch, tail):
    monkeypatch.setattr("trtcalib.runtime.batching.OrtRunner", None)
    assert get_batch_limits(tail) == (None, None)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_range_is_that_of_single_sample_runs(batch_size):
    model, samples = save_model_with_tail(BATCH_DEPENDENT_TAILS["flattened"]), sample_normal(40, 6)
    expected = max(get_first_output(model, sample[None]).max() for sample in samples)
    result = trtcalib.calibrate(model, samples, "m.cache", method="minmax", batch_size=batch_size)
    assert 127 * result.cache.scales["y"] == pytest.approx(expected, rel=1e-5)


def test_compare_scores_a_model_that_fails_on_a_batch():
    model = save_model_with_tail(BATCH_DEPENDENT_TAILS["static_reshape"])
    samples = np.abs(sample_normal(40, 6))
    assert trtcalib.compare(model, model, samples).samples == 40
