"""The calibration pass's faster operators against ONNX Runtime's own."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtcalib
from tests.support import create_random_weights, make_model, run_onnx, sample_normal, save_model
from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.layers import find_layers
from trtcalib.graph.type_inference import infer_static_shapes
from trtcalib.runtime.activation_runner import ActivationRunner
from trtcalib.runtime.rewrites import rewrite_pass, winograd_selection
from trtcalib.runtime.rewrites.rewrite_pass import RewriteForCpuPass
from trtcalib.runtime.rewrites.winograd import TILE_SIZES, WinogradConvolution

MANY_RUNS = 10**6


def create_convolution(attributes="pads=[1,1,1,1]", weight_shape=(128, 128, 3, 3), head=""):
    text = f"""g (float[N,?,H,W] x) => (float[N,?,?,?] y) {{
        {head or "t = Relu(x)"}  a = Conv<{attributes}>(t, w, b)  y = Relu(a) }}"""
    weights = {"w": create_random_weights(*weight_shape), "b": sample_normal(weight_shape[0])}
    return make_model(text, zero=[0], width_axis=[3], **weights)


def select_convolutions(proto, shape=(1, 128, 28, 28), run_count=MANY_RUNS):
    graph = GraphAnalysis(ir.from_proto(proto))
    shapes = infer_static_shapes(graph.model, {"x": shape})
    return winograd_selection.select_winograd_convolutions(graph, shapes, run_count)


def assert_close_to_peak(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-5 * np.abs(expected).max())


@given(
    size=st.tuples(st.integers(7, 19), st.integers(7, 19)),
    padding=st.sampled_from(["SAME_UPPER", "VALID"]) | st.tuples(*[st.integers(0, 3)] * 4),
    dilations=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    batch_size=st.integers(1, 3),
    tile_size=st.sampled_from(TILE_SIZES),
    packs_weights=st.booleans(),
    chunk_count=st.integers(1, 5),
)
def test_every_winograd_variant_equals_the_convolution(
    monkeypatch, size, padding, dilations, batch_size, tile_size, packs_weights, chunk_count
):
    attributes = f'auto_pad="{padding}"'
    if not isinstance(padding, str):
        attributes = f"pads={list(padding)}, dilations={list(dilations)}"
    proto, x = create_convolution(attributes, (6, 5, 3, 3)), sample_normal(batch_size, 5, *size)
    expected, graph = run_onnx(proto, x, everything=True), GraphAnalysis(ir.from_proto(proto))
    convolution = WinogradConvolution(
        layer=find_layers(graph)[0],
        input_size=size,
        output_size=expected["a"].shape[2:],
        tile_size=tile_size,
        packs_weights=packs_weights,
        chunk_count=chunk_count,
    )
    monkeypatch.setattr(rewrite_pass, "select_winograd_convolutions", lambda *_: [convolution])
    rewrite = RewriteForCpuPass(graph, {"x": (2, 5, *size)}, 1)
    actual = ActivationRunner(graph, "m", ["a", "y"], rewrite=rewrite).run({"x": x})
    assert len(rewrite.constants) == 1
    for name in "ay":
        assert_close_to_peak(actual[name], expected[name])


def test_wide_convolution_is_selected_only_for_enough_runs():
    assert len(select_convolutions(create_convolution())) == 1
    assert select_convolutions(create_convolution(), run_count=4) == []


@pytest.mark.parametrize(
    ("attributes", "weight_shape"),
    [
        ("strides=[2,2]", (128, 128, 3, 3)),
        ("strides=[1,2]", (128, 128, 3, 3)),
        ("group=2", (256, 64, 3, 3)),
        ("group=1", (128, 128, 3, 1)),
        ("group=1", (8, 128, 3, 3)),
    ],
    ids=["strided", "strided along one axis", "grouped", "3x1", "narrow"],
)
def test_other_convolutions_stay_direct(attributes, weight_shape):
    assert select_convolutions(create_convolution(attributes, weight_shape)) == []


def test_convolution_whose_size_depends_on_the_values_stays_direct():
    head = """m = ReduceMax<keepdims=0>(x)  u = Unsqueeze(m, zero)  end = Cast<to=7>(u)
        t = Slice(x, zero, end, width_axis)"""
    assert select_convolutions(create_convolution(head=head)) == []


def test_transformed_weights_stay_within_their_limit(monkeypatch):
    (convolution,) = select_convolutions(create_convolution())
    monkeypatch.setattr(winograd_selection, "MAX_WEIGHT_COUNT", convolution.weight_count - 1)
    assert select_convolutions(create_convolution()) == []


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(("axis", "is_replaced"), [(1, True), (-3, True), (3, False), (-1, False)])
def test_softmax_over_an_inner_axis_is_replaced(opset, axis, is_replaced):
    text = f"g (float[N,5,4,300] x) => (float[N,5,4,300] y) {{ y = Softmax<axis={axis}>(x) }}"
    proto, x = make_model(text, opset), sample_normal(2, 5, 4, 300, scale=200)
    graph = GraphAnalysis(ir.from_proto(proto))
    model = RewriteForCpuPass(graph, {"x": x.shape}, 1)(graph.model.clone()).model
    assert any(node.op_type == "Softmax" for node in model.graph) != is_replaced
    assert_close_to_peak(run_onnx(ir.to_proto(model), x)["y"], run_onnx(proto, x)["y"])


@pytest.mark.parametrize("batch", ["N", 4])
def test_cache_has_the_ranges_of_direct_convolutions(monkeypatch, batch):
    text = f"""g (float[{batch},128,14,14] x) => (float[{batch},128,14,14] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  y = Conv<pads=[1,1,1,1]>(r, w) }}"""
    path = save_model("m.onnx", text, w=create_random_weights(128, 128, 3, 3))
    samples, transformed = sample_normal(130, 128, 14, 14), []
    transform_weights = rewrite_pass.transform_weights

    def record_transform(convolution):
        transformed.append(convolution.layer.output)
        return transform_weights(convolution)

    monkeypatch.setattr(rewrite_pass, "transform_weights", record_transform)
    scales = trtcalib.calibrate(path, samples, "m.cache", method="minmax").cache.scales
    assert sorted(transformed) == ["a", "y"]
    chunks = np.split(np.concatenate([samples, samples[:2]]), 33)
    expected = [run_onnx(path, chunk, everything=True) for chunk in chunks]
    for name in "ry":
        absmax = max(np.abs(values[name]).max() for values in expected)
        assert 127 * scales[name] == pytest.approx(absmax, rel=5e-5)
