"""Sources that are still being written: a pipe, a growing file, or the ring of files of `tcpdump -C`."""

import io
import os
import re
import select
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from string import digits
from typing import Any

from tcpforensics.common.source import get_source_name
from tcpforensics.errors import InputError

POLL_INTERVAL_S = 0.05
HEAD_BYTES = 64  # of a file; they include its first timestamp, so a change shows that it was overwritten

type FileVersion = tuple[int, int]  # (modification time in nanoseconds, size)


class LiveInput(io.RawIOBase):
    """A blocking stream that calls `on_poll` before each read, and repeatedly while no data arrives."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.on_poll: Callable[[], None] = lambda: None
        self.on_data: Callable[[memoryview], None] = lambda data: None
        self.max_read_bytes = sys.maxsize
        self.idle_s = 0.0  # for how long the source is known to have had no data
        self.is_interrupted = False  # once set, the next read raises KeyboardInterrupt, between two packets
        self.error: Exception | None = None  # ended the stream; the capture reader would report it as corrupt data
        self._data_time: float | None = None

    def get_time(self) -> float:
        return time.monotonic()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self.max_read_bytes]
        try:
            while not self.is_interrupted:
                self.on_poll()
                if (count := self.poll_data(view)) is None:
                    self.idle_s = 0.0 if self._data_time is None else self.get_time() - self._data_time
                    continue
                if count:
                    self.idle_s, self._data_time = 0.0, self.get_time()
                    self.on_data(view[:count])
                return count
        except Exception as error:
            self.error = error
            return 0
        raise KeyboardInterrupt

    readinto1 = readinto

    def poll_data(self, buffer: memoryview) -> int | None:
        """Return the number of bytes read into `buffer`, 0 at EOF, or None if none came within POLL_INTERVAL_S."""
        raise NotImplementedError


class PipeInput(LiveInput):
    def __init__(self, name: str, file: io.FileIO) -> None:
        super().__init__(name)
        self._file = file

    def poll_data(self, buffer: memoryview) -> int | None:
        is_ready = select.select([self._file], [], [], POLL_INTERVAL_S)[0]
        return self._file.readinto(buffer) if is_ready else None

    def close(self) -> None:
        self._file.close()
        super().close()


class FileRingInput(LiveInput):
    """Concatenates the files PREFIX, PREFIX0, PREFIX1, ... in the order in which they are written. It has no EOF."""

    def __init__(self, paths: Sequence[str], warn: Callable[[str], None]) -> None:
        super().__init__(get_source_name(paths[0]))
        self._warn, self._head = warn, b""
        self._file: io.FileIO | None = None
        self._read_versions: dict[str, FileVersion] = {}
        prefixes = {os.path.abspath(path).rstrip(digits) for path in paths}
        if len(prefixes) > 1:
            raise InputError("several files must be one ring of `tcpdump -C`, whose names differ only in a last number")
        self._directory, prefix = os.path.split(prefixes.pop())
        self._name_pattern = re.compile(re.escape(prefix) + "[0-9]*")
        versions = self._list_versions()
        if paths[0][-1:].isdigit():  # numbered files: older ones that were not named are not read
            first = min(os.stat(path).st_mtime_ns for path in paths)
            self._read_versions = {path: version for path, version in versions.items() if version[0] < first}
        if not (path := self._find_next_path()):
            raise InputError(f"{self.name}: No such file or directory; start tcpdump first")
        self._open_file(path)

    def poll_data(self, buffer: memoryview) -> int | None:
        if count := self._read_file(buffer):
            return count
        if (path := self._find_next_path()) is None:
            time.sleep(POLL_INTERVAL_S)
            return None
        if count := self._read_file(buffer):  # written between the read above and the rotation
            return count
        self._open_file(path)
        return self._read_file(buffer) or None

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def _open_file(self, path: str) -> None:
        if self._file:
            self._read_versions[str(self._file.name)] = _get_version(os.fstat(self._file.fileno()))
            self._file.close()
        self._file, self._head = io.FileIO(path), b""

    def _read_file(self, buffer: memoryview) -> int:
        assert self._file
        head = os.pread(self._file.fileno(), HEAD_BYTES, 0)
        if not head.startswith(self._head) or os.fstat(self._file.fileno()).st_size < self._file.tell():
            self._warn(f"{self.name} was overwritten, so packets may be missing; reading it from its start")
            self._file.seek(0)
        self._head = head
        return self._file.readinto(buffer) or 0

    def _find_next_path(self) -> str | None:
        """Return the least recently written file that has unread content, other than the open one."""
        candidates = [
            (version[0], len(path), path)
            for path, version in self._list_versions().items()
            if version != self._read_versions.get(path) and not self._is_open(path)
        ]
        return min(candidates)[2] if candidates else None

    def _is_open(self, path: str) -> bool:
        """A path that was deleted and created again names another file."""
        with suppress(FileNotFoundError):
            return self._file is not None and os.path.samestat(os.stat(path), os.fstat(self._file.fileno()))
        return False

    def _list_versions(self) -> dict[str, FileVersion]:
        versions = {}
        for entry in os.scandir(self._directory):
            with suppress(FileNotFoundError):
                if self._name_pattern.fullmatch(entry.name) and entry.is_file():
                    versions[entry.path] = _get_version(entry.stat())
        return versions


def open_live_input(paths: Sequence[str], warn: Callable[[str], None]) -> LiveInput:
    path, name = paths[0], get_source_name(paths[0])
    if os.path.isdir(path):
        raise InputError(f"{name}: is a directory; give the name that tcpdump has after -w")
    if "-" in paths:
        if len(paths) > 1:
            raise InputError("standard input cannot be watched together with files")
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("standard input: nothing is piped in; try `tcpdump -U -w - | tcpforensics watch -`")
        return PipeInput(name, io.FileIO(sys.stdin.fileno(), closefd=False))
    if len(paths) == 1 and os.path.exists(path) and not os.path.isfile(path):
        return PipeInput(name, io.FileIO(path))
    return FileRingInput(paths, warn)


def _get_version(status: os.stat_result) -> FileVersion:
    return status.st_mtime_ns, status.st_size
