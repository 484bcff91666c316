"""Writes tables as Parquet, with the CSV's columns and the DataFrames' types."""

from collections.abc import Iterable, Sequence
from itertools import batched
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tcpforensics.export.columns import BATCH_ROWS, Batch
from tcpforensics.export.dataframes import STRING_DTYPES, build_dataframe, build_row_dataframe, unpack_columns
from tcpforensics.export.tables import Table

ROW_GROUP_ROWS = 16 * BATCH_ROWS  # smaller groups compress and scan poorly


class ParquetWriter:
    """Has the interface of `columns.TableWriter`."""

    def __init__(self, file: IO[bytes], table: Table) -> None:
        self._table = table
        self._string_dtypes = {column.name: "str" for column in table.columns if column.type in STRING_DTYPES}
        self._schema = pa.Schema.from_pandas(self._select_columns(build_row_dataframe(table, ())), preserve_index=False)
        self._file = file
        self._writer: pq.ParquetWriter | None = None
        self._pending: list[pa.Table] = []

    def write(self, batch: Batch) -> None:
        self._add_frame(build_dataframe(self._table, batch).copy())  # the caller may reuse the batch's buffer

    def write_rows(self, rows: Iterable[Sequence[object]]) -> None:
        for batch in batched(map(tuple, rows), BATCH_ROWS, strict=False):
            self._add_frame(build_row_dataframe(self._table, batch))

    def write_packed_rows(self, rows: Iterable[bytes]) -> None:
        """Converts each column directly, in a fraction of the time that a DataFrame takes."""
        for batch in batched(rows, BATCH_ROWS, strict=False):
            columns = unpack_columns(self._table, batch, len(batch))
            arrays = [_convert_column(columns[field.name], field.type) for field in self._schema]
            self._add_table(pa.Table.from_arrays(arrays, schema=self._schema))

    def write_footer(self) -> None:
        self._write_row_group().close()

    def _select_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Categories differ between batches, and Parquet has its own dictionary encoding."""
        return frame[self._table.names].astype(self._string_dtypes)

    def _add_frame(self, frame: pd.DataFrame) -> None:
        self._add_table(pa.Table.from_pandas(self._select_columns(frame), self._schema, nthreads=1))

    def _add_table(self, table: pa.Table) -> None:
        self._pending.append(table)
        if sum(map(len, self._pending)) >= ROW_GROUP_ROWS:
            self._write_row_group()

    def _write_row_group(self) -> pq.ParquetWriter:
        """Opens the writer on first use: its finalizer would write to the closed file after an input error."""
        self._writer = self._writer or pq.ParquetWriter(self._file, self._schema, compression="zstd")
        if self._pending:
            self._writer.write_table(pa.concat_tables(self._pending))
        self._pending = []
        return self._writer


def _convert_column(values: Any, arrow_type: pa.DataType) -> pa.Array:
    if values.dtype == object:
        return pa.array(values, arrow_type)
    nulls = np.isnan(values)
    if not nulls.any():
        return pa.array(values.astype(arrow_type.to_pandas_dtype()))
    return pa.array(np.where(nulls, 0, values).astype(arrow_type.to_pandas_dtype()), mask=nulls)
