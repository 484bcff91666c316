"""Processes batches of finalized flows or connections in child processes, while the scan continues.

Each batch gets a new child, which inherits the batch through `fork`; pickling it would cost more than processing it.
Results arrive in the order of the items, whatever the number of workers.
"""

import os
import pickle
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NamedTuple

from tcpforensics.errors import InputError
from tcpforensics.pipeline.reader_process import count_forkable_cpus
from tcpforensics.tracking.connection import Connection

MAX_BATCH_ITEMS = 8192  # amortizes a fork, and holds about 70 MB of short connections
MAX_BATCH_PACKETS = 500_000  # bounds the memory of a batch of long connections
SMALL_BATCH_ITEMS = 64  # stays in the CPU cache; for the parent's batches, of which the first warms the caches
MIN_FORKED_ITEMS = 512  # fewer take less time than a fork
MAX_WORKERS = 8  # the scan cannot keep more busy


class _Worker(NamedTuple):
    pid: int
    result_reader: IO[bytes]


class BatchWorkers[Item, Result]:
    """Passes `process_batch(items)` to `on_result`, in order. `process_batch` must have no side effect."""

    def __init__(
        self, process_batch: Callable[[list[Item]], Result], on_result: Callable[[Result], None], may_fork: bool
    ) -> None:
        """`may_fork` must be False if the scan continues after Ctrl-C, which could discard part of a result."""
        self._process_batch, self._on_result = process_batch, on_result
        self._max_workers = MAX_WORKERS if may_fork else 1
        self._items: list[Item] = []
        self._packet_count, self._max_items = 0, SMALL_BATCH_ITEMS
        self._workers: deque[_Worker] = deque()

    def add(self, item: Item, connection: Connection) -> None:
        self._items.append(item)
        self._packet_count += connection.first_flow.counters.packets + connection.second_flow.counters.packets
        if len(self._items) >= self._max_items or self._packet_count >= MAX_BATCH_PACKETS:
            self._submit_batch()

    def flush(self) -> None:
        """Process the pending items in this process, and wait for every result."""
        result = self._process_batch(self._items)
        self._items, self._packet_count = [], 0
        while self._workers:
            self._receive_result()
        self._on_result(result)

    def close(self) -> None:
        """Kill the workers that an error or an interrupt left running."""
        while self._workers:
            _stop_worker(self._workers.pop())

    def _submit_batch(self) -> None:
        worker_count = min(self._max_workers, count_forkable_cpus())
        self._max_items = MAX_BATCH_ITEMS if worker_count > 1 else SMALL_BATCH_ITEMS
        while len(self._workers) >= worker_count:
            self._receive_result()
        if worker_count > 1 and len(self._items) >= MIN_FORKED_ITEMS and self._start_worker(self._items):
            self._items, self._packet_count = [], 0
        else:
            self.flush()

    def _start_worker(self, items: list[Item]) -> bool:
        """Return False if fork fails."""
        read_fd, write_fd = os.pipe()
        with open(write_fd, "wb") as result_writer:
            try:
                pid = os.fork()
            except OSError:
                os.close(read_fd)
                return False
            if pid == 0:
                self._run_worker(items, read_fd, result_writer)
            self._workers.append(_Worker(pid, open(read_fd, "rb")))  # noqa: SIM115
        return True

    def _run_worker(self, items: list[Item], read_fd: int, result_writer: IO[bytes]) -> None:
        """Run the child process. Its write fails if the parent has died. It runs no cleanup handler."""
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.close(read_fd)
            try:
                result: Result | Exception = self._process_batch(items)
            except Exception as error:
                result = error
            pickle.dump(result, result_writer)
            result_writer.flush()
        finally:
            os._exit(0)

    def _receive_result(self) -> None:
        try:
            result = pickle.load(self._workers[0].result_reader)
        except EOFError, pickle.UnpicklingError:
            raise InputError("a process that encoded the rows was killed; is the machine out of memory?") from None
        _stop_worker(self._workers.popleft())
        if isinstance(result, Exception):
            raise result
        self._on_result(result)


def _stop_worker(worker: _Worker) -> None:
    worker.result_reader.close()
    with suppress(ProcessLookupError, ChildProcessError):  # the host program may reap children automatically
        os.kill(worker.pid, signal.SIGKILL)
        os.waitpid(worker.pid, 0)
