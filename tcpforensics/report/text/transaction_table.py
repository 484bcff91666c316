"""The transactions table for the terminal."""

from collections.abc import Iterable, Sequence
from typing import TextIO

from tcpforensics.common.units import format_milliseconds, format_size, format_utc_time
from tcpforensics.export.transactions import TransactionRow
from tcpforensics.report.text.formatting import LINE_WIDTH
from tcpforensics.report.text.terminal_writer import StyledText, TerminalWriter
from tcpforensics.tracking.transaction import MIN_SERVER_ERROR_STATUS

HEADER = ("time (UTC)", "stream", "frame", "server", "wait", "total", "response", "outcome")


def print_transactions(rows: Iterable[TransactionRow], file: TextIO) -> None:
    terminal = TerminalWriter(file)
    table, align = [HEADER, *map(_format_cells, rows)], "<>><>>><"
    if terminal.width < LINE_WIDTH:  # omit the response's size
        table, align = [(*row[:-2], row[-1]) for row in table], align[:-2] + align[-1]
    terminal.add_table(table, align, wraps=False)
    terminal.flush()


def _format_cells(row: TransactionRow) -> Sequence[StyledText]:
    server = f"{row.name}:{row.server.rpartition(':')[2]}" if row.name else row.server
    wait = "-" if row.wait_ms is None else format_milliseconds(row.wait_ms)
    outcome = " ".join(filter(None, (str(row.status or row.outcome), row.method, row.path)))
    has_failed = row.outcome != "answered" or (row.status or 0) >= MIN_SERVER_ERROR_STATUS
    return (
        format_utc_time(row.epoch), str(row.stream), str(row.request_frame), server, wait,
        format_milliseconds(row.total_ms), format_size(row.response_bytes), (outcome, "yellow" * has_failed),
    )  # fmt: skip
