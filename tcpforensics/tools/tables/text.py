"""Prints values exactly as Wireshark does: every digit, and no separators."""

from collections.abc import Mapping, Sequence
from typing import Any

from tcpforensics.report.text.terminal_writer import TerminalWriter
from tcpforensics.tools.tables.definitions import DEFINITIONS
from tcpforensics.tools.tables.loss_labels import Row


def format_cell(column: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6f}" if column.endswith("_s") else f"{value:.3f}"
    return "-" if value is None else str(value)


def format_rows(rows: Sequence[Row]) -> list[list[str]]:
    """Return the header and the cells of `rows`, which must not be empty."""
    return [list(rows[0]), *([format_cell(*item) for item in row.items()] for row in rows)]


def write_rows(writer: TerminalWriter, rows: Sequence[Row], indent: int) -> None:
    if rows:
        writer.add_table(format_rows(rows), ">" * len(rows[0]), indent)
    else:
        writer.add_paragraph("none", indent)


def write_values(writer: TerminalWriter, values: Mapping[str, Any], row_counts: Mapping[str, int]) -> None:
    """Write the scalars of `values` as one table, then each table. `row_counts` holds the tables' full lengths."""
    if scalars := [(n, format_cell(n, v), DEFINITIONS[n]) for n, v in values.items() if n not in row_counts]:
        writer.add_blank_line()
        writer.add_table([("name", "value", "definition"), *scalars], "<><", 2)
    for name, row_count in row_counts.items():
        shown = f"  (first {len(values[name])} of {row_count}; see --rows)" if len(values[name]) < row_count else ""
        writer.add_blank_line()
        writer.add_line("  ", (name, "bold"), (shown, "dim"))
        writer.add_paragraph(DEFINITIONS[name], 2, style="dim")
        write_rows(writer, values[name], 2)
