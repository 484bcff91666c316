"""Keeps the latest packets in memory, and writes those around each conclusion to a directory of bounded size."""

import io
import os
import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from tempfile import mkstemp
from time import gmtime, strftime
from typing import IO, Any

from tcpforensics.capture.frame_copier import FrameCopier
from tcpforensics.capture.reader import CaptureReader
from tcpforensics.common.outputs import check_destination
from tcpforensics.errors import InputError
from tcpforensics.pipeline.alerts import Alert

HISTORY_S = 60.0  # saved from before an alert
TRAILING_S = 10.0  # and after it
FILES_PER_LIMIT = 4  # so that one file cannot displace all others; its history gets half of a file's share
SECTIONS_PER_LIMIT = 64
MAX_SECTION_BYTES = 1 << 20
MAX_HISTORY_BYTES = 64 << 20  # bounds memory under any limit
FILE_PATTERN = re.compile(r"watch-\d{8}T\d{6}Z-(?P<cause>\w+)-\w{8}\.pcapng")


class _ChunkQueue(io.RawIOBase):
    """The input that the analysis has read, and the copier has not."""

    def __init__(self) -> None:
        self.data = bytearray()

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), len(self.data))
        buffer[:count] = self.data[:count]
        del self.data[:count]
        return count


@dataclass
class _OpenFile:
    path: str
    file: IO[bytes]
    end_epoch: float


class PacketSaver:
    """Each piece of the history is a whole pcapng section, so any run of pieces is a valid file."""

    def __init__(self, directory: str, limit_bytes: int, inputs: Sequence[str], warn: Callable[[str], None]) -> None:
        os.makedirs(directory, 0o700, exist_ok=True)
        if not os.access(directory, os.W_OK | os.X_OK):
            raise InputError(f"--save {directory}: the directory is not writable")
        self.section_bytes = min(MAX_SECTION_BYTES, limit_bytes // SECTIONS_PER_LIMIT)
        self._directory, self._limit_bytes, self._inputs, self._warn = directory, limit_bytes, inputs, warn
        self._max_history_bytes = min(MAX_HISTORY_BYTES, limit_bytes // FILES_PER_LIMIT // 2)
        self._queue = _ChunkQueue()
        self._reader: CaptureReader | None = None
        self._frame_count = self._history_bytes = self._uncopied_bytes = self._unrated_bytes = 0
        self._history: deque[tuple[float | None, bytes]] = deque()  # (epoch by which it was read, section)
        self._open_files: list[_OpenFile] = []

    @property
    def is_section_due(self) -> bool:
        return self._uncopied_bytes >= self.section_bytes

    @property
    def is_update_due(self) -> bool:
        """Whether `save_alerts` must come soon, before the history drops packets that no update has rated."""
        return 2 * self._unrated_bytes >= self._max_history_bytes

    def add_data(self, data: memoryview) -> None:
        self._queue.data += data
        self._uncopied_bytes += len(data)

    def copy_frames(self, frame_count: int) -> None:
        """Add the frames up to number `frame_count`, all of whose bytes must have passed `add_data`."""
        if frame_count == self._frame_count:
            return
        self._reader = self._reader or CaptureReader([self._queue])
        buffer = io.BytesIO()
        FrameCopier(self._reader, buffer, frame_count - self._frame_count, array("q")).finish_copy()
        self._frame_count, self._uncopied_bytes, section = frame_count, 0, buffer.getvalue()
        self._history.append((None, section))
        self._history_bytes += len(section)
        self._unrated_bytes += len(section)
        while self._history_bytes > self._max_history_bytes:
            self._history_bytes -= len(self._history.popleft()[1])
        for open_file in list(self._open_files):
            self._append_section(open_file, section)

    def save_alerts(self, alerts: Sequence[Alert], epoch: float) -> str | None:
        """Advance to the time `epoch`. If a fault starts in `alerts`, return the path of its new file."""
        for open_file in [open_file for open_file in self._open_files if epoch > open_file.end_epoch]:
            self._close_file(open_file)
        self._history = deque((epoch if time is None else time, section) for time, section in self._history)
        self._unrated_bytes = 0
        started = [alert.conclusion for alert in alerts if alert.event == "started"]
        path = self._create_file(started[0].cause, epoch) if started else None
        while self._history and (self._history[0][0] or epoch) < epoch - HISTORY_S:
            self._history_bytes -= len(self._history.popleft()[1])
        return path

    def close(self) -> None:
        for open_file in list(self._open_files):
            self._close_file(open_file)

    def _create_file(self, cause: str, epoch: float) -> str | None:
        prefix = f"watch-{strftime('%Y%m%dT%H%M%SZ', gmtime(epoch))}-{cause}-"
        try:
            descriptor, path = mkstemp(".pcapng", prefix, self._directory)  # mode 0600, and never an existing file
        except OSError as error:
            self._warn(f"--save {self._directory}: {error.strerror}; the packets of this fault are not saved")
            return None
        open_file = _OpenFile(path, open(descriptor, "wb"), epoch + TRAILING_S)  # noqa: SIM115
        self._open_files.append(open_file)
        self._append_section(open_file, b"".join(section for _, section in self._history))
        return path

    def _append_section(self, open_file: _OpenFile, section: bytes) -> None:
        """A full disk ends this file, and not the watch."""
        if open_file not in self._open_files:  # deleted to make room for another
            return
        try:
            fits = open_file.file.tell() + len(section) <= self._limit_bytes // FILES_PER_LIMIT
            if fits and self._free_space(len(section), open_file.path):
                open_file.file.write(section)
                open_file.file.flush()
                return
        except OSError as error:
            self._warn(f"{open_file.path}: {error.strerror}; the file is incomplete")
        self._close_file(open_file)

    def _free_space(self, byte_count: int, kept_path: str) -> bool:
        """Delete saved files until `byte_count` more bytes fit: the oldest of the cause that occupies the most."""
        files = sorted(
            (entry.path, match["cause"], entry.stat().st_size)
            for entry in os.scandir(self._directory)
            if (match := FILE_PATTERN.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False)
        )
        sizes: Counter[str] = Counter()
        for _, cause, size in files:
            sizes[cause] += size
        while sizes.total() + byte_count > self._limit_bytes:
            if not files:
                return False
            path, cause, size = oldest = max(files, key=lambda file: sizes[file[1]])
            files.remove(oldest)
            if os.path.basename(path) != os.path.basename(kept_path) and self._delete_file(path):
                sizes[cause] -= size
        return True

    def _delete_file(self, path: str) -> bool:
        try:
            check_destination(path, self._inputs)
        except InputError:
            return False
        for open_file in [open_file for open_file in self._open_files if open_file.path == os.path.abspath(path)]:
            self._close_file(open_file)
        os.unlink(path)
        return True

    def _close_file(self, open_file: _OpenFile) -> None:
        self._open_files.remove(open_file)
        with suppress(OSError):  # `_append_section` has reported it
            open_file.file.close()
