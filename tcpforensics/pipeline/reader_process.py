"""Runs the `PacketIngestor` in a child process that passes its batches through shared memory.

The batches contain the same packets in the same order as in a single process, so the results are identical.
"""

import mmap
import os
import pickle
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, NamedTuple, cast

from tcpforensics.capture.capture_statistics import CaptureStatistics
from tcpforensics.common.native import Int64View
from tcpforensics.common.source import Progress, Source, get_source_size
from tcpforensics.errors import InputError
from tcpforensics.ingest.ingestor import PacketIngestor
from tcpforensics.ingest.segment_queue import PackedSegmentQueue

MIN_CAPTURE_BYTES = 8 << 20  # a smaller capture is read in about the start-up time of a process
BATCH_BYTES = 1 << 21  # about 40,000 packets, which amortizes waking the other process
BUFFER_COUNT = 8  # batches that the child may read ahead, to absorb bursts on both sides
PROGRESS_BYTES = 1 << 24  # between progress messages; each also detects a terminated parent


class IngestTotals(NamedTuple):
    """Capture-wide statistics from the `PacketIngestor`."""

    facts: CaptureStatistics
    duplicates: int
    clock_steps: list[tuple[int, float]]
    clock_tick: int

    @classmethod
    def from_ingestor(cls, ingestor: PacketIngestor) -> IngestTotals:
        clock = ingestor.clock
        statistics = ingestor.reader.get_statistics()
        if count := ingestor.copies.evicted_count:
            statistics.warnings.append(f"{count:,} idle translated connections may count twice: too many were open")
        return cls(statistics, ingestor.duplicates.count, clock.steps, clock.get_tick_ns())


class _ProgressMessage(NamedTuple):
    bytes_read: int
    total: int | None


class _BatchMessage(NamedTuple):
    buffer_index: int
    word_count: int


def count_forkable_cpus() -> int:
    """Return the usable CPUs, or 1 unless fork is safe: on Linux, with one thread."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") and threading.active_count() == 1 else 1


def should_fork_reader(sources: Sequence[Source]) -> bool:
    """Require a second CPU and large files: a pipe cannot be shared."""
    sizes = [get_source_size(source) for source in sources]
    return None not in sizes and sum(filter(None, sizes)) >= MIN_CAPTURE_BYTES and count_forkable_cpus() > 1


def read_in_subprocess(
    ingestor: PacketIngestor, on_batch: Callable[[PackedSegmentQueue], None], progress: Progress | None
) -> IngestTotals | None:
    """Pass every batch to `on_batch`. Return None, with nothing read, if fork fails."""
    batches = [
        PackedSegmentQueue(cast(Int64View, memoryview(mmap.mmap(-1, BATCH_BYTES)).cast("q")))
        for _ in range(BUFFER_COUNT)
    ]
    (message_read_fd, message_write_fd), (release_read_fd, release_write_fd) = os.pipe(), os.pipe()
    with (
        open(message_read_fd, "rb") as message_reader,
        open(release_read_fd, "rb") as release_reader,
        open(release_write_fd, "wb", buffering=0) as release_writer,
    ):
        with open(message_write_fd, "wb") as message_writer:
            try:
                child_pid = os.fork()
            except OSError:
                return None
            if child_pid == 0:
                _run_child(ingestor, batches, message_writer, release_reader, [message_reader, release_writer])
        try:
            return _consume_batches(batches, message_reader, release_writer, on_batch, progress)
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # the host program may reap children automatically
                os.kill(child_pid, signal.SIGKILL)
                os.waitpid(child_pid, 0)


def _run_child(
    ingestor: PacketIngestor,
    batches: list[PackedSegmentQueue],
    message_writer: IO[bytes],
    release_reader: IO[bytes],
    unused_pipes: list[IO[bytes]],
) -> None:
    """Run the child process. It exits if the parent dies, and runs none of the parent's cleanup handlers."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for pipe in unused_pipes:
            pipe.close()
        _produce_batches(ingestor, batches, message_writer, release_reader)
    except Exception as error:
        _send_message(error, message_writer)
    finally:
        os._exit(0)


def _produce_batches(
    ingestor: PacketIngestor, batches: list[PackedSegmentQueue], message_writer: IO[bytes], release_reader: IO[bytes]
) -> None:
    reported = sent_count = 0

    def report_progress(bytes_read: int, total: int | None) -> None:
        nonlocal reported
        if bytes_read - reported >= PROGRESS_BYTES or bytes_read == total:
            reported = bytes_read
            _send_message(_ProgressMessage(bytes_read, total), message_writer)

    ingestor.reader.on_progress = report_progress
    while (sent_count < BUFFER_COUNT or release_reader.read(1)) and ingestor.fill_batch(
        batch := batches[sent_count % BUFFER_COUNT]
    ):
        _send_message(_BatchMessage(sent_count % BUFFER_COUNT, batch.tail), message_writer)
        sent_count += 1
    _send_message(IngestTotals.from_ingestor(ingestor), message_writer)


def _send_message(message: object, message_writer: IO[bytes]) -> None:
    pickle.dump(message, message_writer)
    message_writer.flush()


def _consume_batches(
    batches: list[PackedSegmentQueue],
    message_reader: IO[bytes],
    release_writer: IO[bytes],
    on_batch: Callable[[PackedSegmentQueue], None],
    progress: Progress | None,
) -> IngestTotals:
    while True:
        try:
            message = pickle.load(message_reader)
        except EOFError:
            raise InputError("the process that read the capture was killed; is the machine out of memory?") from None
        match message:
            case _BatchMessage(index, word_count):
                batches[index].reset(word_count)
                on_batch(batches[index])
                release_writer.write(b".")
            case _ProgressMessage(bytes_read, total) if progress:
                progress(bytes_read, total)
            case IngestTotals():
                return message
            case Exception():
                raise message
