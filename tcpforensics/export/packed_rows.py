"""Rows on their way to a DataFrame or to Parquet, packed so that NumPy reads all their numbers at once.

A row is a MessagePack array: the numeric cells as one block of float64, with NaN for null, then the string cells.
"""

from collections.abc import Sequence
from math import nan
from struct import Struct
from typing import Any

from msgspec import msgpack

from tcpforensics.export.tables import Table


def pack_rows(table: Table, columns: Sequence[Sequence[Any]]) -> list[bytes]:
    numbers = [
        columns[index]
        if table.columns[index].type in (int, float, bool)
        else [nan if cell is None else cell for cell in columns[index]]
        for index in table.numeric_indexes
    ]
    blocks = map(Struct(f"{len(numbers)}d").pack, *numbers, strict=True)
    strings = (columns[index] for index in table.string_indexes)
    return list(map(msgpack.Encoder().encode, zip(blocks, *strings, strict=True)))


def unpack_row(table: Table, row: bytes) -> list[object]:
    """Return the cells in column order. Every number is a float."""
    block, *strings = msgpack.decode(row)
    cells: list[object] = memoryview(block).cast("d").tolist()  # type: ignore[assignment]
    for index, text in zip(table.string_indexes, strings, strict=True):
        cells.insert(index, text)
    return cells
