"""The collector's threshold is the caller's again after a call."""

import gc

import pytest

import trtcalib
from trtcalib.garbage_collection import defer_garbage_collection


@pytest.fixture(autouse=True)
def restore_threshold():
    threshold = gc.get_threshold()
    yield
    gc.set_threshold(*threshold)


@pytest.mark.parametrize(("threshold", "expected"), [(700, 200_000), (0, 0), (10**6, 10**6)])
def test_threshold_is_only_raised(threshold, expected):
    gc.set_threshold(threshold)
    with defer_garbage_collection():
        assert gc.get_threshold()[0] == expected
    assert gc.get_threshold()[0] == threshold


def test_failed_call_restores_the_threshold():
    gc.set_threshold(701)
    with pytest.raises(trtcalib.InputError):
        trtcalib.quantize("missing.onnx", "missing", "q.onnx")
    assert gc.get_threshold()[0] == 701
