"""Thread pools that respect the CPU quota, yield in order and use bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import loky
from threadpoolctl import threadpool_limits

T = TypeVar("T")
R = TypeVar("R")

MAX_IN_FLIGHT_BYTES = 2 << 30
"""The default limit on the memory that the workers of one pool hold together."""
_MIN_WORKER_COUNT = 2
_thread_limits: list[int | None] = [None]
"""A stack and not a context variable, because worker threads start pools too."""


@cache
def _count_available_cpus() -> int:
    return int(loky.cpu_count())


def get_cpu_count() -> int:
    """Return the limit of `use_threads`, or else the CPU count within affinity and cgroup quota."""
    return _thread_limits[-1] or _count_available_cpus()


def get_worker_count(bytes_per_worker: int, min_count: int = _MIN_WORKER_COUNT) -> int:
    """Return `get_cpu_count()`, reduced to `MAX_IN_FLIGHT_BYTES` unless `use_threads` set it.

    The memory limit does not reduce the result below `min_count`.
    """
    memory_limit = max(MAX_IN_FLIGHT_BYTES // max(bytes_per_worker, 1), min_count)
    return _thread_limits[-1] or min(_count_available_cpus(), memory_limit)


def get_session_thread_count(worker_count: int) -> int:
    """Return the threads of a session: its caller, and one for each CPU that has no worker."""
    return get_cpu_count() - worker_count + 1


@contextmanager
def use_threads(thread_count: int | None) -> Iterator[None]:
    """Limit thread pools to `thread_count`; None keeps the current limit.

    BLAS gets one thread, because the pools already occupy the cores and its idle threads spin.
    """
    _thread_limits.append(thread_count or _thread_limits[-1])
    try:
        with threadpool_limits(1):
            yield
    finally:
        _thread_limits.pop()


def run_in_background(function: Callable[[], R]) -> Future[R]:
    """Call `function` in a new thread; with one CPU, call it before returning."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="trtcalib-background")
    future = pool.submit(function)
    pool.shutdown(wait=get_cpu_count() == 1)
    return future


def map_in_order(
    function: Callable[[T], R],
    items: Iterable[T],
    workers: int | None = None,
    ahead: int | None = None,
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item in order, computed by a thread pool.

    Args:
        function: Called concurrently. It should release the GIL.
        items: Consumed lazily.
        workers: The thread count; by default `get_cpu_count()`.
        ahead: The maximum number of results that are not yet yielded; by default 2 * `workers`.
    """
    workers = workers or get_cpu_count()
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="trtcalib")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (ahead or 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
