"""Reads and writes tables as CSV or XLSX."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

lazy import openpyxl

from tcpforensics.errors import InputError, describe_input_error
from tcpforensics.grading.archives import ZIP_MAGIC

DELIMITERS = ",;\t|"
MAX_PREAMBLE_ROWS = 20  # above the header
MAX_XLSX_BYTES = 64 << 20  # unpacked
MAX_XLSX_ROWS, MAX_XLSX_COLUMNS = 50_000, 2000
MAX_COLUMN_WIDTH = 60  # characters
XML_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


class Sheet(NamedTuple):
    header: list[str]
    rows: list[list[str]]  # not blank, and at least as long as `header`
    delimiter: str


def normalize_cell(cell: str) -> str:
    return " ".join(re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", cell)).casefold().split())


def read_sheet(content: bytes, is_header: Callable[[list[str]], bool], errors: str = "strict") -> Sheet | None:
    """Return the table under the first row whose normalized cells satisfy `is_header`, or None."""
    for delimiter, rows in _iter_readings(content, errors):
        for index, header in enumerate(rows[:MAX_PREAMBLE_ROWS]):
            if is_header(list(map(normalize_cell, header))):
                body = (row for row in rows[index + 1 :] if any(map(str.strip, row)))
                return Sheet(header, [row + [""] * (len(header) - len(row)) for row in body], delimiter)
    return None


def format_xlsx(rows: Sequence[Sequence[object]]) -> bytes:
    """Return a workbook in which strings stay text, even those that start with "="."""
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for row_number, row in enumerate(rows, 1):
        for column_number, value in enumerate(row, 1):
            cell = sheet.cell(row_number, column_number)
            cell.value = XML_CONTROL_CHARACTERS.sub("\ufffd", value) if isinstance(value, str) else value
            if isinstance(value, str):
                cell.data_type = "s"
            column = sheet.column_dimensions[cell.column_letter]
            column.width = min(MAX_COLUMN_WIDTH, max(column.width, len(str(value or "")) + 2))
    sheet.freeze_panes = "B2"
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def _iter_readings(content: bytes, errors: str) -> Iterable[tuple[str, list[list[str]]]]:
    """Yield (delimiter, rows) for each worksheet of a workbook, or for each possible delimiter of a text."""
    if content.startswith(ZIP_MAGIC):
        yield from ((",", rows) for rows in _read_worksheets(content))
        return
    try:
        text = content.decode(json.detect_encoding(content), errors)
        for delimiter in DELIMITERS:
            yield delimiter, list(csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True))
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8; save it as CSV UTF-8 or as XLSX") from None
    except csv.Error as error:
        raise InputError(f"not readable as CSV ({error})") from None


def _read_worksheets(content: bytes) -> list[list[list[str]]]:
    try:
        if sum(info.file_size for info in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_XLSX_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_XLSX_BYTES >> 20} MiB")
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        return [
            [list(map(_format_xlsx_cell, row[:MAX_XLSX_COLUMNS])) for row in islice(sheet.rows, MAX_XLSX_ROWS)]
            for sheet in workbook.worksheets
        ]
    except Exception as error:  # zipfile, the XML parser and openpyxl share no exception class
        raise InputError(f"not readable as XLSX ({describe_input_error(error)})") from None


def _format_xlsx_cell(cell: openpyxl.cell.ReadOnlyCell) -> str:
    if isinstance(cell.value, int | float) and "%" in cell.number_format:
        return f"{100 * cell.value:.12g}%"  # a spreadsheet stores a typed "1%" as 0.01
    return "" if cell.value is None else str(cell.value)
