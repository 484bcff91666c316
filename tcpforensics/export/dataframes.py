"""Converts tables to pandas DataFrames, whose dtypes depend only on the schema, not on missing values."""

from collections.abc import Iterable
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from msgspec import msgpack
from numpy.typing import NDArray

from tcpforensics.export.columns import NS_PER_SECOND, Array, Batch, EpochArray, LabelArray
from tcpforensics.export.tables import Category, Column, Table

TRANSPOSED_ROWS = 256  # fit in the CPU cache
STRING_DTYPES = frozendict[object, Any](
    {str: "str", str | None: "str", Category: "category", Category | None: "category"}
)
LIST_DTYPES = frozendict[object, Any]({list[int]: object, list[str]: object})
NUMERIC_DTYPES = frozendict[object, Any]({int: "int64", bool: "bool", bool | None: "boolean"})


def build_dataframe(table: Table, batch: Batch) -> pd.DataFrame:
    """Convert `batch`. An epoch column is repeated as `time`, at nanosecond precision."""
    columns = {column.name: _convert_array(column, batch[column.name]) for column in table.columns}
    if isinstance(epochs := batch.get("epoch"), EpochArray):
        columns["time"] = pd.to_datetime(epochs.to_nanoseconds(), unit="ns", utc=True)
    return pd.DataFrame(columns, copy=False)


def build_row_dataframe(table: Table, rows: Iterable[tuple[object, ...]]) -> pd.DataFrame:
    dtype = [(column.name, object if column.type in STRING_DTYPES | LIST_DTYPES else float) for column in table.columns]
    records = np.fromiter(rows, np.dtype(dtype))  # None becomes NaN
    # The copy consolidates blocks; otherwise adding a column warns of fragmentation.
    return build_dataframe(table, {name: records[name] for name in table.names}).copy()


def build_packed_dataframe(table: Table, rows: Iterable[bytes], row_count: int) -> pd.DataFrame:
    return build_dataframe(table, unpack_columns(table, rows, row_count)).copy()


def unpack_columns(table: Table, rows: Iterable[bytes], row_count: int) -> Batch:
    """Read `row_count` rows of `packed_rows.pack_rows`."""
    numbers = np.empty((len(table.numeric_indexes), row_count))
    strings: NDArray[Any] = np.empty((len(table.string_indexes), row_count), object)
    for index, batch in enumerate(batched(map(msgpack.Decoder().decode, rows), TRANSPOSED_ROWS, strict=False)):
        blocks, *texts = zip(*batch, strict=True)
        section = slice(index * TRANSPOSED_ROWS, (index + 1) * TRANSPOSED_ROWS)
        numbers[:, section] = np.frombuffer(b"".join(blocks)).reshape(len(batch), -1).T
        strings[:, section] = texts
    indexes = (*table.numeric_indexes, *table.string_indexes)
    return {table.names[index]: column for index, column in zip(indexes, (*numbers, *strings), strict=True)}


def _convert_array(column: Column, array: Array) -> Any:
    if isinstance(array, LabelArray):
        return pd.Categorical(list(array.names))[array.values]
    if isinstance(array, EpochArray):
        return array.to_nanoseconds() / NS_PER_SECOND
    if column.type == int | None:
        return pd.arrays.IntegerArray(np.nan_to_num(array).round().astype(np.int64), np.isnan(array))
    dtype = (STRING_DTYPES | LIST_DTYPES | NUMERIC_DTYPES).get(column.type, "float64")
    return pd.Series(array.round() if column.type is int else array, dtype=dtype, copy=False)
