"""Parses the lab's `ss -ti` CSV log, original or re-saved by a spreadsheet, and aligns it with a flow."""

import csv
import os
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tcpforensics.errors import InputError
from tcpforensics.graphs.downsampling import Float64Array
from tcpforensics.graphs.model import PlotData
from tcpforensics.metrics.transfer_values import get_start_s
from tcpforensics.timeseries.packets import Columns

REQUIRED_COLUMNS = ("t", "lport", "cwnd")
LOG_COLUMNS = (*REQUIRED_COLUMNS, "ssthresh", "rtt_ms", "bytes_acked", "retrans_total", "rto_ms")
DELIMITERS = ",;\t|"
LPORT_CELL = re.compile(rf"lport[^a-z0-9]*?[{DELIMITERS}]|[{DELIMITERS}][^a-z0-9{DELIMITERS}]*lport\W*$")
WIDE_ENCODINGS = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")  # the header is legible in at most one
NULL_VALUES = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null")
MAX_LOG_BYTES = 32 << 20  # two hours of one socket at 50 Hz
MAX_PREAMBLE_LINES = 100  # before the header
MAX_LISTED_PORTS = 8
MAX_ALIGNMENT_ROWS = 200  # compared with the capture; enough for a stable median


def read_ss_log(path: str | os.PathLike[str]) -> Columns:
    """Return `LOG_COLUMNS`, sorted by time. Empty cells and missing columns are NaN."""
    name, rows = os.fspath(path), _read_rows(path)
    separator = _detect_decimal_separator(rows)
    numbers = [[_parse_number(name, line, column, row, separator) for column in LOG_COLUMNS] for line, row in rows]
    table = np.array(numbers).reshape(-1, len(LOG_COLUMNS))
    if not len(table := table[~np.isnan(table[:, : len(REQUIRED_COLUMNS)]).any(axis=1)]):
        raise InputError(f"{name}: there is no row with {', '.join(REQUIRED_COLUMNS)} under the header")
    return dict(zip(LOG_COLUMNS, table[np.argsort(table[:, 0], kind="stable")].T, strict=True))


def read_ss_algorithms(path: str | os.PathLike[str]) -> dict[int, str]:
    """Return the last lower-case value of the `cc` column for each local port that has one."""
    name, rows = os.fspath(path), _read_rows(path)
    separator = _detect_decimal_separator(rows)
    named_rows = ((line, row) for line, row in rows if row.get("cc", "") not in NULL_VALUES)
    return {int(_parse_number(name, line, "lport", row, separator)): row["cc"] for line, row in named_rows}


def read_flow_logs(datasets: Sequence[PlotData], path: str | os.PathLike[str]) -> list[Columns]:
    """Return each flow's rows, matched by source port, with `time` on the capture's clock. Raise if no row matches."""
    log, flow_logs = read_ss_log(path), []
    for plot_data in datasets:
        flow_log = {name: column[log["lport"] == plot_data.flow.src_port] for name, column in log.items()}
        time = flow_log["t"] + _estimate_clock_offset(plot_data, flow_log) if len(flow_log["t"]) else flow_log["t"]
        flow_logs.append(flow_log | {"time": time, "frame": np.zeros(len(time))})
    if not any(len(flow_log["t"]) for flow_log in flow_logs):
        ports = format_ports(log)
        expected = f"lport {datasets[0].flow.src_port}, the sender's port in stream {datasets[0].flow.stream}"
        raise InputError(f"{os.fspath(path)}: no row has {expected}; it logs {ports}. Is it from the same run?")
    return flow_logs


def format_ports(log: Columns) -> str:
    return ", ".join(f"{port:.0f}" for port in np.unique(log["lport"])[:MAX_LISTED_PORTS])


def _estimate_clock_offset(plot_data: PlotData, log: Columns) -> float:
    """Estimate capture time minus log time by matching `bytes_acked` with the capture's ACKs."""
    acks = plot_data.packets.acks
    acked: Float64Array = log["bytes_acked"]
    advancing = np.flatnonzero(np.diff(acked) > 0) + 1
    rows = advancing[:: len(advancing) // MAX_ALIGNMENT_ROWS + 1]
    pairs = ((bisect_left(acks["ack"], acked[row]), row) for row in rows)
    offsets = [acks["arrived"][ack] - log["t"][row] for ack, row in pairs if 0 < ack < len(acks["ack"])]
    return float(np.median(offsets) if offsets else get_start_s(plot_data.flow) - log["t"][0])


def _read_rows(path: str | os.PathLike[str]) -> list[tuple[int, dict[str, str]]]:
    name = os.fspath(path)
    with Path(path).open("rb") as file:
        content = file.read(MAX_LOG_BYTES + 1)
    if len(content) > MAX_LOG_BYTES:
        raise InputError(f"{name}: an ss log may hold at most {MAX_LOG_BYTES >> 20} MiB")
    encodings = (codec for codec in WIDE_ENCODINGS if "lport" in content[: 1 << 20].decode(codec, "replace").lower())
    try:
        return _parse_rows(
            name, content.decode(next(encodings, "utf-8"), "replace").lstrip("\ufeff").lower().splitlines()
        )
    except csv.Error as error:
        raise InputError(f"{name}: not readable as CSV ({error})") from None


def _parse_rows(name: str, lines: list[str]) -> list[tuple[int, dict[str, str]]]:
    """Return (line number, row) for each sample, skipping a preamble and headers repeated by a restarted log."""
    for index, line in enumerate(lines[:MAX_PREAMBLE_LINES]):
        # Sniff only the `lport` cell, without padding: other columns' names may contain commas.
        if match := LPORT_CELL.search(re.sub(r"\s*([,;|])\s*", r"\1", line)):
            delimiter = csv.Sniffer().sniff(match[0], DELIMITERS).delimiter
            read_rows = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
            header = [re.sub(r"\W+", "_", cell).strip("_") for cell in next(read_rows([line]))]
            if set(REQUIRED_COLUMNS) <= set(header):
                rows = (dict(zip(header, map(str.strip, row), strict=False)) for row in read_rows(lines[index + 1 :]))
                return [(number, row) for number, row in enumerate(rows, index + 2) if _is_sample(row)]
    raise InputError(f"{name}: not an ss log; save it as CSV, with a header that names {', '.join(REQUIRED_COLUMNS)}")


def _is_sample(row: dict[str, str]) -> bool:
    """Return False for blank, comment, summary and truncated rows."""
    return all(re.search(r"\d", row.get(column, "")) for column in ("t", "lport"))


def _detect_decimal_separator(rows: list[tuple[int, dict[str, str]]]) -> str:
    """Return the first separator in the `t` column. A log starts well below 1,000 s, so it is not digit grouping."""
    return next((match[1] for _, row in rows if (match := re.search(r"([.,])\d*$", row["t"]))), ".")


def _parse_number(name: str, line: int, column: str, row: dict[str, str], separator: str) -> float:
    cell = row.get(column, "")
    if cell in NULL_VALUES:
        return np.nan
    grouping = rf"[\s'’{',' if separator == '.' else '.'}](?=\d{{3}}(?!\d))"
    normalized = re.sub(grouping, "", cell).replace(separator, ".")
    if not re.fullmatch(r"[-+]?(\d{1,18}\.?\d*|\.\d+)(e[-+]?\d{1,2})?", normalized):
        raise InputError(f"{name}, line {line}: {column} is {cell[:20]!r}, which is not a number")
    return float(normalized)
