"""Chooses the writer of a table for an output format."""

from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import IO

from msgspec import msgpack
from msgspec.json import encode

from tcpforensics.export import SCHEMA_VERSION
from tcpforensics.export.packed_rows import pack_rows
from tcpforensics.export.records import encode_open_object
from tcpforensics.export.serialization import define_record, encode_csv_row, encode_csv_rows
from tcpforensics.export.tables import Table
lazy from tcpforensics.export.columns import TableWriter
lazy from tcpforensics.export.parquet import ParquetWriter


def create_batch_writer(file: IO[bytes], output_format: str, table: Table) -> TableWriter | ParquetWriter:
    return ParquetWriter(file, table) if output_format == "parquet" else TableWriter(file, output_format, table)


def encode_rows(output_format: str, table: Table, rows: Sequence[Sequence[object]]) -> list[bytes]:
    """Encode `rows` for `write_encoded_rows`: as "csv", "json" or "parquet"; any other format gives MessagePack."""
    if output_format in ("csv", "parquet") and rows:
        return (encode_csv_rows if output_format == "csv" else pack_rows)(table, list(zip(*rows, strict=True)))
    if output_format == "json":
        return list(map(encode, starmap(define_record(tuple(table.names)), rows)))
    return list(map(msgpack.encode, rows))


def write_encoded_rows(file: IO[bytes], output_format: str, table: Table, rows: Iterable[bytes]) -> None:
    if output_format == "parquet":
        writer = ParquetWriter(file, table)
        writer.write_packed_rows(rows)
        writer.write_footer()
    elif output_format == "csv":
        file.write(encode_csv_row(table.names) + b"\n")
        file.writelines(row + b"\n" for row in rows)
    else:
        file.writelines(encode_open_object({"schema": SCHEMA_VERSION}, table.name, rows))
        file.write(b"}\n")


def write_parquet_rows(file: IO[bytes], table: Table, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows`, whose cells are in column order."""
    writer = ParquetWriter(file, table)
    writer.write_rows(rows)
    writer.write_footer()
