"""Runs independent jobs in worker processes, and yields the results in job order."""

import multiprocessing.util
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NoReturn
lazy import fcntl

from tcpforensics.errors import InputError, SignalExit, exit_on_signals

MAX_WORKERS = 61  # the limit of `concurrent.futures` on Windows
MAX_SHORT_JOB_WORKERS = 16  # starting more workers takes longer than grading a class
PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

_worker_function: Callable[[Any], Any]  # set in each worker


def map_parallel[J, R](function: Callable[[J], R], jobs: Sequence[J], worker_count: int | None = None) -> Iterator[R]:
    """Map short jobs that must all complete. If one process suffices, use the calling process."""
    worker_count = min(worker_count or min(os.process_cpu_count() or 1, MAX_SHORT_JOB_WORKERS), len(jobs))
    if worker_count <= 1:
        return map(function, jobs)
    return map_in_processes(function, jobs, worker_count, _raise_worker_killed)


def map_in_processes[J, R](
    function: Callable[[J], R], jobs: Sequence[J], worker_count: int | None, on_worker_death: Callable[[J], R]
) -> Generator[R]:
    """If a worker dies, retry the first unfinished job alone. If it dies again, yield `on_worker_death(job)`."""
    worker_count = min(worker_count or os.process_cpu_count() or 1, len(jobs), MAX_WORKERS)
    pending = deque(jobs)
    while pending:
        yield from _run_pool(function, pending, worker_count)
        if pending:
            job = pending.popleft()
            yield from list(_run_pool(function, deque([job]), 1)) or [on_worker_death(job)]


def _run_pool[J, R](function: Callable[[J], R], jobs: deque[J], worker_count: int) -> Iterator[R]:
    """Pop each completed job from `jobs`, until the pool breaks. Each worker receives `function` once."""
    with _exclude_working_directory():  # the constructor starts the resource tracker
        pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_worker, (function,))
    try:
        with _exclude_working_directory():
            results = pool.map(_run_job, list(jobs))
        for result in results:
            jobs.popleft()
            yield result
    except BrokenExecutor:
        pass
    except BaseException:
        # Without EOF on this pipe, the pool waits forever for the rest of a terminated worker's partial result.
        pool._result_queue._writer.close()  # type: ignore[attr-defined]
        pool.terminate_workers()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _exclude_working_directory() -> Iterator[None]:
    """Keep the working directory off the `sys.path` of new processes, unless this package was imported from it.

    They start as `python -c`, which needs -P, and then copy our `sys.path`. `multiprocessing` has no public way to pass
    an option, and PYTHONSAFEPATH has no effect under -E, which pipx's scripts use.
    """
    util: Any = multiprocessing.util
    get_flags, path = util._args_from_interpreter_flags, sys.path
    excluded = {os.path.realpath(os.curdir)} - {PACKAGE_PARENT}
    util._args_from_interpreter_flags = lambda: [*get_flags(), "-P"]
    sys.path = [entry for entry in path if os.path.realpath(entry) not in excluded]
    try:
        yield
    finally:
        util._args_from_interpreter_flags, sys.path = get_flags, path


def _raise_worker_killed(_: object) -> NoReturn:
    raise InputError("a worker process was killed, even when it ran alone; it may have run out of memory")


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent terminates its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _terminate_with_parent()


def _terminate_with_parent() -> None:
    """Arrange for SIGTERM when the parent exits, even by SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent

    def wait_and_terminate() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    if sys.platform == "linux":  # signal-driven I/O, because a second thread would disable the forked reader
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGTERM)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        if parent.is_alive():
            return
    threading.Thread(target=wait_and_terminate, daemon=True).start()


def _run_job(job: Any) -> Any:
    try:
        with exit_on_signals():
            return _worker_function(job)
    except SignalExit:  # the pool would catch it and run the next job
        os._exit(1)
