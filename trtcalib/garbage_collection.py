"""Fewer runs of the cycle collector, which take a tenth of the time for a small model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD_ALLOCATIONS = 200_000


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Raise the collector's threshold within a block, unless it is as high already or disabled."""
    previous = gc.get_threshold()
    if not 0 < previous[0] < _THRESHOLD_ALLOCATIONS:
        yield
        return
    gc.set_threshold(_THRESHOLD_ALLOCATIONS)
    try:
        yield
    finally:
        gc.set_threshold(*previous)
