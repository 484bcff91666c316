"""The CSV row encoder, and the serialisation of small JSON and CSV documents."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from math import isfinite
from typing import Any

import msgspec

from tcpforensics.common.outputs import escape_csv_cell
from tcpforensics.export import SCHEMA_VERSION
from tcpforensics.export.tables import Table

BYTE_ORDER_MARK = "\ufeff"
DECIMAL_PLACES = 9  # nanosecond precision; further digits are floating-point error
PLAIN_TEXT = re.compile(r"[\w .:/\[\]-]*", re.ASCII)  # needs no quotes in CSV and no escapes in JSON


def encode_csv_row(cells: Iterable[object]) -> bytes:
    """Encode one CSV row without a line terminator. msgspec formats numbers several times faster than `csv` does."""
    row = [x if type(x) is int or (type(x) is float and isfinite(x)) else _encode_cell(x) for x in cells]
    return msgspec.json.encode(row)[1:-1]


def encode_csv_rows(table: Table, columns: Sequence[Sequence[Any]]) -> list[bytes]:
    """Like `encode_csv_row` on each row. With plain strings, a row is its JSON array less the quotes and nulls."""
    strings = set[Any]().union(*(columns[index] for index in table.string_indexes))
    text, rows = " " + " ".join(filter(None, strings)), zip(*columns, strict=True)
    if not PLAIN_TEXT.fullmatch(text) or "null" in text or " -" in text:
        return list(map(encode_csv_row, rows))
    lines = msgspec.json.Encoder().encode_lines(rows).replace(b"null", b"").replace(b'"', b"")
    return lines[1:-2].split(b"]\n[") if lines else []


@lru_cache(maxsize=1024, typed=True)
def _encode_cell(cell: object) -> object:
    """Quote a string by RFC 4180, and encode None, NaN and infinity as an empty cell. `Raw` is written verbatim."""
    if not isinstance(cell, str):
        return msgspec.Raw(b"") if cell is None or (isinstance(cell, float) and not isfinite(cell)) else cell
    text = escape_csv_cell(cell)
    if "," in text or '"' in text or "\r" in text or "\n" in text:
        text = '"' + text.replace('"', '""') + '"'
    return msgspec.Raw(text.encode(errors="surrogatepass"))


@cache
def define_record(field_names: tuple[str, ...]) -> type:
    """Return a class that is encoded as a JSON object, and is quicker to build than a `dict`."""
    return msgspec.defstruct("Record", field_names, gc=False)


def encode_json_document(content: dict[str, object]) -> bytes:
    """Encode `content` as indented JSON with the schema version."""
    return msgspec.json.format(msgspec.json.encode({"schema": SCHEMA_VERSION, **content}))


def format_json(document: dict[str, Any]) -> str:
    """Serialise `document` as ASCII JSON, whose escapes can also represent undecodable bytes in file names."""
    return json.dumps(_round_floats(document), indent=1) + "\n"


def format_csv(rows: Iterable[Iterable[object]], to_file: bool) -> str:
    """Serialise `rows` as CSV. Add a BOM only if `to_file` and the text is not ASCII; Excel misdecodes it otherwise."""
    text = b"".join(encode_csv_row(map(_round_floats, row)) + b"\r\n" for row in rows).decode(errors="surrogatepass")
    return BYTE_ORDER_MARK + text if to_file and not text.isascii() else text


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_round_floats, value))
    return round(float(value), DECIMAL_PLACES) if isinstance(value, float) else value
