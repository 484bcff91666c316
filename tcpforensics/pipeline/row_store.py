"""Holds encoded rows until they can be sorted: in memory if they are few, otherwise in a temporary file."""

import os
import weakref
from collections.abc import Iterator
from itertools import accumulate
from typing import IO, Any, NamedTuple
lazy from tempfile import TemporaryFile

MAX_MEMORY_BYTES = 32 << 20

type RowEntry = tuple[Any, ...]  # the sort key's fields, then the row's size and its offset


class RowBatch(NamedTuple):
    """Rows in a form that is quick to pickle."""

    entries: list[RowEntry]  # offsets are relative to `data`
    data: bytes

    @classmethod
    def from_rows(cls, keys: list[tuple[Any, ...]], rows: list[bytes]) -> RowBatch:
        sizes = list(map(len, rows))
        locations = zip(sizes, accumulate(sizes, initial=0), strict=False)
        return cls(list(map(tuple.__add__, keys, locations, strict=True)), b"".join(rows))


class RowStore:
    """Iterates over the rows of `entries`, which the caller fills and sorts."""

    def __init__(self) -> None:
        self.entries: list[RowEntry] = []
        self._buffer, self._size = bytearray(), 0
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[bytes]:
        if self._file is None:
            return (self._buffer[entry[-1] : entry[-1] + entry[-2]].take_bytes() for entry in self.entries)
        self._file.flush()
        fd = self._file.fileno()
        return (os.pread(fd, entry[-2], entry[-1]) for entry in self.entries if self)  # `self` keeps the file open

    def write_batch(self, batch: RowBatch) -> list[RowEntry]:
        """Store the rows of `batch`, and return their entries."""
        offset, self._size = self._size, self._size + len(batch.data)
        if self._file is None and self._size > MAX_MEMORY_BYTES and hasattr(os, "pread"):
            self._file = TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.write(self._buffer.take_bytes())
        (self._file.write if self._file else self._buffer.extend)(batch.data)
        return [(*entry[:-1], entry[-1] + offset) for entry in batch.entries]
