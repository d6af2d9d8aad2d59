"""Python work on all cores."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_WORKERS = 32
_PR_SET_PDEATHSIG = 1
_inherited: list[Callable[[Any], Any]] = []  # by the fork, so the work need not be picklable


def _start_worker() -> None:
    # An orphan would hold the cache's lock for ever.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _work(job: Any) -> Any:
    return _inherited[-1](job)


@contextlib.contextmanager
def _processes(work: Callable[[Any], Any], count: int) -> Iterator[Executor]:
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork
    _inherited.append(work)
    try:
        with (
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
            ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker) as pool,
        ):
            yield pool
    finally:
        _inherited.pop()
        del os.environ["TOKENIZERS_PARALLELISM"]
        os.environ.update({} if before is None else {"TOKENIZERS_PARALLELISM": before})


def in_order(work: Callable[[Any], T], jobs: Sequence[Any], threadsafe: bool) -> Iterator[T]:
    """`map`, with only a few results held at a time. The workers are processes on Linux, else threads."""
    forks = sys.platform == "linux" and not multiprocessing.current_process().daemon
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = min(_MOST_WORKERS, cores if forks or threadsafe else 1, len(jobs) - 1)
    # The first job is done here, so that what it finds out or says is not repeated by every worker.
    yield from map(work, jobs[:1] if count > 1 else jobs)
    if count > 1:
        with _processes(work, count) if forks else ThreadPoolExecutor(count) as pool:
            ahead: deque[Future[T]] = deque()
            for job in jobs[1:]:
                ahead.append(pool.submit(_work if forks else work, job))
                if len(ahead) > 2 * count:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)
