"""Opens a path, a file object or stdin, and exposes its decompressed bytes through a sliding buffer."""

import io
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from tcpforensics.common.source import Source, get_source_name, get_source_path
from tcpforensics.errors import InputError, describe_input_error

CHUNK_BYTES = 256 * 1024  # fits in the CPU cache between reading and decoding
MAGIC_BYTES = 4
DECOMPRESSORS = {  # magic number to module name
    b"\x1f\x8b": "gzip",
    b"\xfd7zX": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
    b"\x50\x2a\x4d\x18": "compression.zstd",  # pzstd starts with a skippable frame
    b"BZh": "bz2",
}


class CountingReader(io.RawIOBase):
    """File wrapper that counts bytes, supports peeking, and returns partial reads from a pipe."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._readinto = file.readinto if isinstance(file, io.FileIO) else getattr(file, "readinto1", None)
        self._peeked = b""
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def _read_available(self, size: int) -> bytes:
        data: bytes = getattr(self._file, "read1", self._file.read)(size)
        return data

    def peek_bytes(self, size: int) -> bytes:
        while len(self._peeked) < size and (chunk := self._read_available(size - len(self._peeked))):
            self._peeked += chunk
        return self._peeked

    def readinto(self, buffer: Any) -> int:
        if self._readinto and not self._peeked:
            count: int = self._readinto(buffer)
        else:
            data = self._peeked or self._read_available(len(buffer))
            count = min(len(data), len(buffer))
            buffer[:count], self._peeked = data[:count], data[count:]
        self.bytes_read += count
        return count


class InputStream:
    def __init__(self, source: Source) -> None:
        self.name = get_source_name(source)
        self.path = get_source_path(source)
        self.error = ""  # message of the read failure, if any
        self._buffer = memoryview(bytearray(CHUNK_BYTES))
        self._buffer_offset = 0  # in the decompressed stream
        self.buffered_bytes = 0
        self._owned_file: io.FileIO | None = None
        try:
            self.raw = CountingReader(self._open_source(source))
            self._readinto = self._select_decompressor(self.raw.peek_bytes(MAGIC_BYTES))
        except (OSError, ValueError) as error:
            self.close()
            raise InputError(f"{self.name}: {describe_input_error(error)}") from None

    def _open_source(self, source: Source) -> object:
        if self.path is not None:
            self._owned_file = io.FileIO(self.path)
            return self._owned_file
        if source == "-":
            if sys.stdin is None or sys.stdin.isatty():
                raise InputError("standard input: nothing is piped in; try `tcpdump -U -w - | tcpforensics analyze -`")
            return sys.stdin.buffer
        if isinstance(source, io.TextIOBase):
            raise InputError(f"{self.name}: opened as text; open it with mode 'rb'")
        return source

    def _select_decompressor(self, header: bytes) -> Callable[[memoryview], int]:
        for magic, module in DECOMPRESSORS.items():
            if header.startswith(magic):
                readinto: Callable[[memoryview], int] = import_module(module).open(self.raw).readinto1
                return readinto
        return self.raw.readinto

    def fill_buffer(self, position: int, min_bytes: int) -> memoryview:
        """Return the bytes from `position`, fewer than `min_bytes` only at EOF. Invalidates earlier views."""
        unread = self._buffer[position - self._buffer_offset : self.buffered_bytes]
        if min_bytes > len(self._buffer):
            self._buffer = memoryview(bytearray(min_bytes + CHUNK_BYTES))
        self._buffer[: len(unread)] = unread
        self._buffer_offset, self.buffered_bytes = position, len(unread)
        while self.buffered_bytes < min_bytes and not self.error and (count := self._read_chunk()):
            self.buffered_bytes += count
        return self._buffer[: self.buffered_bytes]

    def _read_chunk(self) -> int:
        try:
            return self._readinto(self._buffer[self.buffered_bytes :])
        except EOFError:
            self.error = "the compressed data is truncated"
        except Exception as error:  # each decompressor has its own exception type
            self.error = f"the data cannot be read ({describe_input_error(error)})"
        return 0

    def close(self) -> None:
        if self._owned_file:
            self._owned_file.close()
