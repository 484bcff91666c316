"""Column-wise CSV and JSON encoding of tables with millions of rows."""

from collections.abc import Sequence
from math import isnan
from typing import IO, NamedTuple, cast

import numpy as np
from msgspec.json import encode
from numpy.typing import NDArray

from tcpforensics.common.native import Int64View
from tcpforensics.export import SCHEMA_VERSION
from tcpforensics.export.cell_encoder import NULL_VALUE, CellColumn, CellEncoder
from tcpforensics.export.serialization import encode_csv_row
from tcpforensics.export.tables import Column, Table

NS_PER_SECOND = 10**9
DECIMALS = 6
EPOCH_DECIMALS = 9
MIN_FIXED_POINT, MAX_FIXED_POINT = 10, 10**15  # in units of the last decimal; other numbers need an exponent
BATCH_ROWS = 8192  # the encoded batch fits in the CPU cache


class EpochArray(NamedTuple):
    """Seconds since `origin_ns`, encoded as Unix time with nine decimals, which exceeds float64 precision."""

    values: NDArray[np.float64]
    origin_ns: int  # Unix time

    def to_nanoseconds(self) -> NDArray[np.int64]:
        return np.asarray(np.rint(self.values * NS_PER_SECOND), np.int64) + self.origin_ns


class LabelArray(NamedTuple):
    """Dictionary-encoded strings: indexes into `names`."""

    values: NDArray[np.intp]
    names: Sequence[str]


type Array = NDArray[np.float64] | EpochArray | LabelArray  # NaN is null, also in an integer column
type Batch = dict[str, Array]  # by column name


class TableWriter:
    """Writes CSV, or a JSON object that lists one row per line under the table's name. The header is written lazily."""

    def __init__(self, file: IO[bytes], output_format: str, table: Table) -> None:
        self._file, self._as_json = file, output_format == "json"
        if self._as_json:
            self._header, self._footer = f'{{"schema":{SCHEMA_VERSION},"{table.name}":['.encode(), b"\n]}\n"
            prefixes = [(b"," if index else b",\n{") + encode(name) + b":" for index, name in enumerate(table.names)]
        else:
            self._header, self._footer = encode_csv_row(table.names) + b"\n", b""
            prefixes = [b"," if index else b"" for index in range(len(table.names))]
        self._columns = list(zip(table.columns, prefixes, strict=True))
        self._null = b"null" if self._as_json else b""
        self._encoder = CellEncoder(self._null, b"}" if self._as_json else b"\n")

    def write(self, batch: Batch) -> None:
        """Write the rows of `batch`, which must not be empty. Fastest with about `BATCH_ROWS` rows per call."""
        columns = [self._convert_array(column, batch[column.name], prefix) for column, prefix in self._columns]
        text = self._encoder.encode_rows(columns, len(columns[0].values))
        self._file.write(self._header + bytes(text).removeprefix(b",") if self._header else text)
        self._header = b""

    def write_footer(self) -> None:
        self._file.write(self._header + self._footer)

    def _convert_array(self, column: Column, array: Array, prefix: bytes) -> CellColumn:
        if isinstance(array, EpochArray):
            return CellColumn(prefix, _to_view(array.to_nanoseconds()), [], EPOCH_DECIMALS, EPOCH_DECIMALS)
        if isinstance(array, LabelArray):
            labels = [encode(name) if self._as_json else encode_csv_row([name]) for name in array.names]
            return CellColumn(prefix, _to_view(array.values), labels, 0, 0)
        decimals = 0 if column.type in (int, int | None) else DECIMALS
        scaled = np.rint(array * 10**decimals)
        if decimals and not _is_fixed_point(scaled):
            bits, indexes = np.unique(array.round(decimals).view(np.int64), return_inverse=True)
            labels = [self._null if isnan(value) else encode(value) for value in bits.view(np.float64).tolist()]
            return CellColumn(prefix, _to_view(indexes), labels, 0, 0)
        scaled[np.isnan(scaled)] = NULL_VALUE
        return CellColumn(prefix, _to_view(scaled), [], decimals, min(1, decimals))


def _is_fixed_point(scaled: NDArray[np.float64]) -> bool:
    """Return whether no value needs an exponent or is a negative zero."""
    magnitudes = np.abs(scaled)
    is_tiny = (magnitudes < MIN_FIXED_POINT) & (scaled.view(np.int64) != 0)
    return not (is_tiny.any() or (magnitudes >= MAX_FIXED_POINT).any())


def _to_view(values: NDArray[np.number]) -> Int64View:
    return cast(Int64View, memoryview(values.astype(np.int64)).cast("B").cast("q"))
