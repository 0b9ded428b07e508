"""The simulator's rounding of weights against ONNX Runtime's."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.support import make_model, run_onnx, sample_normal
from trtcalib.quantization.simulation import create_simulator


@pytest.mark.parametrize(
    ("quantize", "dequantize"),
    [
        ("<axis=1>(w, s, z)", "<axis=1>(q, s, z)"),
        ("<axis=-1>(w, s, z)", "<axis=-1>(q, s, z)"),
        ("<axis=0>(w, s, z)", "<axis=0>(q, s, z)"),
        ("<axis=0>(w, s, z)", "<axis=1>(q, s, z)"),
        ("(w, other, z)", "(q, s, z)"),
        ("(w, s, offset)", "(q, s, offset)"),
        ("(w, s)", "(q, s)"),
    ],
)
def test_weights_round_as_in_onnx_runtime(quantize, dequantize):
    text = f"""g (float[16,16] x) => (float[16,16] y) {{
        q = QuantizeLinear{quantize}  d = DequantizeLinear{dequantize}  y = MatMul(x, d) }}"""
    scales = np.linspace(0.004, 0.03, 16, dtype=np.float32)
    weight = sample_normal(16, 16)
    weight[:4] = np.array([[0.5], [1.5], [-2.5], [-300]], np.float32) * scales
    zeros = np.zeros(16, np.int8)
    proto = make_model(text, w=weight, s=scales, other=2 * scales, z=zeros, offset=zeros + 3)
    model, feed = ir.from_proto(proto), {"x": np.eye(16, dtype=np.float32)}
    actual = create_simulator(model, "m.onnx").run(feed)["y"]
    np.testing.assert_array_equal(actual, run_onnx(proto, feed)["y"])
    assert len(model.graph) == 3
