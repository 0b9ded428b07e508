"""Segments of a model against the whole model."""

import numpy as np
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_model, run_onnx, sample_normal
from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.partition import partition_model

MODEL = make_model(
    """g (float[2,3] x, bool flag) => (float[2,3] b, float[2,3] y, float[1] k) {
        k = Constant<value=float[1] {2}>()
        a = Mul(x, k)
        b = Add(a, w)
        size = Shape(b)
        pair = SequenceConstruct(a, b)
        c = Neg(b)
        d = SequenceAt(pair, index)
        e = If(flag) <
            then_branch = first () => (float[2,3] p) { p = Add(a, c) },
            else_branch = second () => (float[2,3] q) { q = Sub(x, c) }>
        f = Sum(d, e, k, w)
        y = Reshape(f, size)
    }""",
    w=sample_normal(3),
    index=0,
)
TENSORS = [node.output[0] for node in MODEL.graph.node]


def partition(first_tensors):
    graph = GraphAnalysis(ir.from_proto(MODEL))
    return partition_model(graph.model, first_tensors, graph.types)


@given(st.sets(st.sampled_from(TENSORS)), st.booleans())
def test_segments_compute_the_outputs_of_the_model(first_tensors, flag):
    values = {"x": sample_normal(2, 3), "flag": np.array(flag)}
    expected = run_onnx(MODEL, dict(values))
    for segment in partition(first_tensors):
        feed = {value.name: values[value.name] for value in segment.graph.inputs}
        values |= run_onnx(ir.to_proto(segment), feed)
    for name, value in expected.items():
        np.testing.assert_array_equal(values[name], value)


def test_no_sequence_crosses_a_boundary():
    assert len(partition(["c", "d"])) == 1
    assert len(partition(["b", "e"])) == 3
