"""Both backends against node-by-node inference. The CPU provider runs the device's graphs."""

import numpy as np
import pytest

from tests.support import create_random_weights, run_onnx, sample_normal, save_model
from trtcalib.graph.layers import find_layers
from trtcalib.graph.model_io import load_model
from trtcalib.graph.patterns import find_attention
from trtcalib.pipeline.config import DataConfig
from trtcalib.pipeline.datasets import load_dataset
from trtcalib.runtime import activation_runner
from trtcalib.runtime.ort_runner import OrtRunner
from trtcalib.runtime.shapes import resolve_shapes
from trtcalib.stats import aggregator, input_patches
from trtcalib.stats.attention_error import PROBABILITY_SCALES
from trtcalib.stats.device_backend import DeviceBackend
from trtcalib.stats.histogram import BIN_COUNT
from trtcalib.stats.request import StatisticsRequest


@pytest.fixture(params=["cpu", "blocked", "device"], autouse=True)
def selected_backend(request, monkeypatch):
    if request.param == "blocked":
        monkeypatch.setattr(activation_runner, "_estimate_load_cost", lambda model: 0)
    if request.param == "device":
        monkeypatch.setattr(aggregator, "has_cuda", lambda: True)
        monkeypatch.setattr(DeviceBackend, "on_gpu", True)


def collect(path, samples, histograms=(), channel_axes=None, **options):
    """Return the statistics, with the patches of every layer and the errors of every attention."""
    model = load_model(path)
    dataset, layers = load_dataset(model, samples, DataConfig()), find_layers(model.graph)
    request = StatisticsRequest(
        histograms=tuple(histograms),
        channel_axes=channel_axes or {},
        input_patches=tuple(layer for layer in layers if layer.weight is not None),
        attention=tuple(find_attention(model.graph, layers)),
    )
    shapes = resolve_shapes(model.graph, dataset.read([0]), model.label)
    return aggregator.collect_statistics(model, dataset, request, shapes, **options)


def save_convolutions(batch="N", opset=17):
    """32 channels fill ONNX Runtime's channel blocks, and 20 leave padding in the last one."""
    text = f"""g (float[{batch},3,6,5] x) => (float[{batch},10,6,5] y) {{
        a = Conv(x, w)  r = Relu(a)  b = Conv<pads=[1,1,1,1]>(r, v)  s = Sigmoid(b)
        y = Conv(s, u) }}"""
    shapes = {"w": (32, 3, 1, 1), "v": (20, 32, 3, 3), "u": (10, 20, 1, 1)}
    weights = {name: create_random_weights(*shape) for name, shape in shapes.items()}
    return save_model("m.onnx", text, opset, **weights)


def assert_channels_match(statistics, values, axis):
    rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).astype(np.float64)
    actual = [statistics.maxima.max(0), statistics.minima.min(0), statistics.mean]
    actual += [statistics.mean_square, statistics.nonzero_fraction]
    expected = [rows.max(1, initial=0), rows.min(1, initial=0), rows.mean(1)]
    expected += [(rows**2).mean(1), (rows != 0).mean(1)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert statistics.value_count == rows.shape[1]


def assert_patches_reproduce_outputs(patches, matrix, outputs):
    """Each patch times `matrix` [group, output, input] is one row of `outputs`."""
    rows = np.concatenate([patches.get_rows(False)[:60], patches.get_rows(True)[-60:]])
    grouped = rows.reshape(len(rows), len(matrix), -1)
    products = np.einsum("rgi,goi->rgo", grouped, matrix).reshape(len(rows), 1, -1)
    assert np.abs(products - outputs).max(2).min(1).max() < 2e-3 * np.abs(outputs).max()
    assert len(np.unique(rows, axis=0)) > len(rows) / 2


def flatten_positions(tensor):
    return np.moveaxis(tensor, 1, -1).reshape(-1, tensor.shape[1])


@pytest.mark.parametrize(
    ("batch", "sample_count", "opset"), [("N", 13, 13), ("N", 120, 17), (8, 109, 17), ("N", 9, 18)]
)
def test_all_reductions_match_inference(batch, sample_count, opset):
    samples = sample_normal(sample_count, 3, 6, 5)
    samples[-1] *= 5
    expected = run_onnx(save_convolutions(), samples, everything=True)
    axes = {"x": -1, "r": 1, "s": 1}
    statistics = collect(save_convolutions(batch, opset), samples, "xrs", axes)
    for name, axis in axes.items():
        assert_channels_match(statistics.channels[name], expected[name], axis)
        histogram = statistics.histograms[name]
        counts = np.histogram(np.abs(expected[name]), BIN_COUNT, (0, histogram.upper))[0]
        assert np.abs(np.cumsum(counts - histogram.counts)).max() <= 3
        assert histogram.finite_count == expected[name].size
    matrix = create_random_weights(20, 32, 3, 3).reshape(1, 20, -1)
    outputs = flatten_positions(expected["b"])
    assert_patches_reproduce_outputs(statistics.input_patches["b_node"], matrix, outputs)


def test_batch_size_changes_neither_histograms_nor_patches():
    samples = sample_normal(33, 3, 6, 5) * np.arange(33, dtype=np.float32).reshape(-1, 1, 1, 1)
    single, batched = (collect(save_convolutions(), samples, "x", batch_size=n) for n in (1, 7))
    np.testing.assert_array_equal(single.histograms["x"].counts, batched.histograms["x"].counts)
    np.testing.assert_array_equal(
        single.input_patches["a_node"].get_rows(False),
        batched.input_patches["a_node"].get_rows(False),
    )


def test_nonfinite_values_are_counted_separately():
    path = save_model("m.onnx", "g (float[N,3,4] x) => (float[N,3,4] y) { y = Log(x) }")
    samples = np.exp(sample_normal(5, 3, 4))
    samples[3, 1, :3] = 0, -1, 0
    statistics = collect(path, samples, "y", {"y": 1})
    for summary in (statistics.histograms["y"], statistics.channels["y"]):
        assert (summary.nonfinite_count, summary.finite_count) == (3, samples.size - 3)
        assert summary.absmax == pytest.approx(np.abs(np.log(samples[samples > 0])).max())


def test_patches_exclude_holdout_samples():
    samples = np.ones((20, 3, 6, 5), np.float32) * np.arange(20, dtype="f4").reshape(-1, 1, 1, 1)
    patches = collect(save_convolutions(), samples, holdout_indices={0, 7}).input_patches["a_node"]
    values = {*patches.get_rows(False).ravel(), *patches.get_rows(True).ravel()}
    assert values == set(range(20)) - {0, 7}


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_patches_of_grouped_layers_with_samples_of_differing_shapes(op_type):
    text = f"""g (float[1,4,H,W] x) => (float[1,?,?,?] y) {{
        y = {op_type}<group=2, strides=[2,2], pads=[1,0,1,0]>(x, w) }}"""
    weight = create_random_weights(4, 2, 3, 2)
    path = save_model("m.onnx", text, w=weight)
    samples = [sample_normal(1, 4, 4 + i % 3, 8 - i % 4, seed=i) for i in range(10)]
    statistics = collect(path, samples, channel_axes={"x": 1})
    grouped = weight.reshape(2, 2, 2, 6)
    matrix = (grouped if op_type == "Conv" else grouped.swapaxes(1, 2)).reshape(2, 2, -1)
    outputs = np.concatenate([flatten_positions(run_onnx(path, x)["y"]) for x in samples])
    assert_patches_reproduce_outputs(statistics.input_patches["y_node"], matrix, outputs)
    inputs = np.concatenate([flatten_positions(x) for x in samples])
    assert_channels_match(statistics.channels["x"], inputs, 1)


def test_patches_of_a_wide_layer_stay_within_the_memory_limit(monkeypatch):
    monkeypatch.setattr(input_patches, "MAX_LAYER_VALUES", 100_000)
    text = "g (float[N,50,1000] x) => (float[N,50,2] y) { y = MatMul(x, w) }"
    path = save_model("m.onnx", text, w=create_random_weights(1000, 2))
    patches = collect(path, sample_normal(8, 50, 1000)).input_patches["y_node"]
    assert patches.encoded.shape == (100, 1000, 1)


def test_extremes_belong_to_their_sample_when_the_batch_axis_is_second():
    text = """g (float[N,4,3] x) => (float[4,N,3] y) {
        t = Transpose<perm=[1,0,2]>(x)  y = MatMul(t, w) }"""
    path, samples = save_model("m.onnx", text, w=np.eye(3)), sample_normal(9, 4, 3)
    statistics = collect(path, samples, channel_axes={"t": -1}, batch_size=4).channels["t"]
    np.testing.assert_array_equal(statistics.maxima, samples.max(1, initial=0))


def test_tensors_of_data_dependent_size_may_be_empty():
    text = """g (float[1,6,3] x) => (float[?,3] y, float[?] flat) {
        rows = Squeeze(x, zero)  sums = ReduceSum<keepdims=0>(rows, one)
        keep = Greater(sums, limit)
        t = Compress<axis=0>(rows, keep)  y = MatMul(t, w)  flat = Compress(sums, keep) }"""
    path = save_model("m.onnx", text, zero=[0], one=[1], limit=0.0, w=np.eye(3))
    samples = sample_normal(12, 6, 3)
    samples[[0, 5]] = -1
    statistics = collect(path, samples, "t", {"t": -1, "flat": -1})
    expected = samples[samples.sum(2) > 0]
    assert_channels_match(statistics.channels["t"], expected, 1)
    assert statistics.histograms["t"].finite_count == expected.size
    assert_patches_reproduce_outputs(statistics.input_patches["y_node"], np.eye(3)[None], expected)
    assert "flat" not in statistics.channels


def test_attention_errors_equal_those_of_the_quantized_product():
    text = """g (float[N,2,8,4] x) => (float[N,2,8,4] y) {
        q = Tanh(x)  k = Transpose<perm=[0,1,3,2]>(x)  v = Relu(x)
        scores = MatMul(q, k)  p = Softmax(scores)  y = MatMul(p, v) }"""
    path, samples = save_model("m.onnx", text), sample_normal(7, 2, 8, 4)
    statistics, tensors = (
        collect(path, samples).attention_errors["p"],
        run_onnx(path, samples, True),
    )
    for index, scale in enumerate(PROBABILITY_SCALES):
        quantized = np.minimum(np.rint(tensors["p"] / scale), 127) * scale
        error = (quantized - tensors["p"]) @ tensors["v"]
        assert statistics.mean_square_error[index] == pytest.approx(np.square(error).mean(), 1e-3)
        np.testing.assert_allclose(
            statistics.mean_error[index], error.mean((0, 2)).ravel(), atol=1e-5
        )


def test_each_further_batch_takes_one_session_run(monkeypatch):
    runs, run = [], OrtRunner.run
    monkeypatch.setattr(OrtRunner, "run", lambda *args: runs.append(None) or run(*args))
    run_counts = []
    for sample_count in (17, 57):
        collect(save_convolutions(8), sample_normal(sample_count, 3, 6, 5), "xrs", {"r": 1})
        run_counts.append(len(runs))
        runs.clear()
    assert run_counts[1] - run_counts[0] == 5
