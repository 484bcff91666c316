"""Writes the result of `analyze`, for one or several captures, as JSON, CSV or Parquet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import IO

from msgspec.json import encode

from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.conclusions.capture_summary import CaptureSummary
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.service_ranking import rank_services
from tcpforensics.export import SCHEMA_VERSION
from tcpforensics.export.conclusions import build_conclusion_record
from tcpforensics.export.flows import encode_flows_csv, encode_flows_json, get_flow_table, pack_flows
from tcpforensics.export.packed_rows import unpack_row
from tcpforensics.export.records import Record, build_capture_record, build_summary_record, encode_open_object
from tcpforensics.export.serialization import encode_csv_row
from tcpforensics.export.services import build_service_record
from tcpforensics.export.tables import Column, Table
from tcpforensics.export.writers import write_encoded_rows, write_parquet_rows
from tcpforensics.pipeline.capture_analyzer import CaptureResult
from tcpforensics.pipeline.flow_exporter import Encoder
lazy from tcpforensics.pipeline.multi_file import FileResult

type TotalsGetter = Callable[[], tuple[CaptureSummary, Sequence[Conclusion]]]

FLOW_ENCODERS = frozendict(csv=encode_flows_csv, json=encode_flows_json, parquet=pack_flows)
FILE_COLUMNS = ("file", "error")
WARNINGS_COLUMN = "warnings"  # last, so that the other columns keep their positions


def create_encoder(output_format: str, verbose: bool) -> Encoder:
    return partial(FLOW_ENCODERS[output_format], verbose=verbose)


def write_capture(file: IO[bytes], output_format: str, result: CaptureResult, verbose: bool) -> None:
    """`result` must have been collected with the encoder of `output_format`."""
    if output_format == "json":
        file.writelines(encode_capture_json(result))
    else:
        write_encoded_rows(file, output_format, get_flow_table(verbose), result.rows)


def write_multi_file(
    file: IO[bytes], output_format: str, results: Iterable[FileResult], verbose: bool, get_totals: TotalsGetter
) -> None:
    """`get_totals` is called only after `results` is exhausted. In a table, a file without flows has one row."""
    flows = get_flow_table(verbose)
    if output_format == "json":
        file.writelines(_encode_multi_file_json(results, get_totals))
    elif output_format == "csv":
        file.writelines(_encode_multi_file_csv(results, flows))
    else:
        *first, last = (Column(name, str | None, "", "") for name in (*FILE_COLUMNS, WARNINGS_COLUMN))
        nullable = (column._replace(type=column.type | None) for column in flows.columns)  # type: ignore[operator]
        write_parquet_rows(file, Table("flows", *first, *nullable, last), _iter_file_rows(results, flows))


def encode_capture_json(result: CaptureResult) -> Iterator[bytes]:
    header = {"schema": SCHEMA_VERSION, "capture": build_capture_record(result.capture)}
    yield from encode_open_object(header | _build_results(result.summary, result.conclusions), "flows", result.rows)
    yield b"}\n"


def _encode_multi_file_json(results: Iterable[FileResult], get_totals: TotalsGetter) -> Iterator[bytes]:
    yield from encode_open_object({"schema": SCHEMA_VERSION}, "captures", map(_encode_file_json, results))
    summary, conclusions = get_totals()
    totals = _build_results(summary, conclusions)
    for record, conclusion in zip(totals["conclusions"], conclusions, strict=True):
        record["file"] = escape_unprintable(conclusion.waits[0].file) if conclusion.waits else None
    yield b"," + encode(totals).removeprefix(b"{") + b"\n"


def _encode_multi_file_csv(results: Iterable[FileResult], flows: Table) -> Iterator[bytes]:
    header = encode_csv_row([*FILE_COLUMNS, *flows.names, WARNINGS_COLUMN]) + b"\n"
    for result in results:
        name, error, warnings = _get_file_cells(result)
        prefix, suffix = encode_csv_row([name, error]) + b",", b"," + encode_csv_row([warnings]) + b"\n"
        yield header
        yield from (prefix + row + suffix for row in result.flows or [b"," * (len(flows.names) - 1)])
        header = b""


def _iter_file_rows(results: Iterable[FileResult], flows: Table) -> Iterator[Sequence[object]]:
    for result in results:
        name, error, warnings = _get_file_cells(result)
        for row in map(partial(unpack_row, flows), result.flows) if result.flows else [[None] * len(flows.names)]:
            yield name, error, *row, warnings


def _get_file_cells(result: FileResult) -> tuple[str, str | None, str | None]:
    row = result.row
    return escape_unprintable(row.name), row.error or None, escape_unprintable("; ".join(row.warnings)) or None


def _encode_file_json(result: FileResult) -> bytes:
    header: Record = dict(zip(FILE_COLUMNS, _get_file_cells(result), strict=False))
    if result.capture is None or result.summary is None:
        return encode(header)
    header |= {"capture": build_capture_record(result.capture), **_build_results(result.summary, result.conclusions)}
    return b"".join(encode_open_object(header, "flows", result.flows)) + b"}"


def _build_results(summary: CaptureSummary, conclusions: Sequence[Conclusion]) -> Record:
    return {
        "conclusions": list(map(build_conclusion_record, conclusions)),
        "services": list(map(build_service_record, rank_services(summary.evidence.services, conclusions))),
        "summary": build_summary_record(summary),
    }
