"""`tcpforensics tables`."""

from typing import Any

import click

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.cli.common import CaptureInput, add_capture_options, add_output_options, print_warnings
from tcpforensics.common.outputs import check_destination, open_atomic_text, write_atomic
from tcpforensics.errors import InputError
from tcpforensics.tools.tables.definitions import DEFINITIONS, TABLE_COLUMNS
lazy from tcpforensics.capture.spool import rewind_sources, spool_sources
lazy from tcpforensics.export import SCHEMA_VERSION
lazy from tcpforensics.export.serialization import format_csv, format_json
lazy from tcpforensics.pipeline.scan import find_largest_flows
lazy from tcpforensics.report.text.terminal_writer import TerminalWriter
lazy from tcpforensics.tools.tables.frames import read_frames
lazy from tcpforensics.tools.tables.text import write_values
lazy from tcpforensics.tools.tables.values import CourseTables

DEFAULT_TABLES = ("first_segments", "ack_steps", "round_table", "retransmission_table")
TABLE_CHOICE = click.Choice(list(TABLE_COLUMNS), case_sensitive=False)
MAX_FLOWS = 32  # each takes one more pass over the capture


@click.command()
@add_capture_options
@click.option("-t", "--table", "names", type=TABLE_CHOICE, multiple=True, help="Only this table. May be repeated.")
@click.option("-n", "--rows", type=click.IntRange(min=0), metavar="N", help="Rows of each; 0 is all. [default: 10]")
@click.option("--flows", type=click.IntRange(1, MAX_FLOWS), default=1, metavar="N", help="The N largest flows.")
@click.option("--reverse", is_flag=True, help="Take the connection's other direction, the one that sent less.")
@add_output_options("text", "csv", "json")
def tables(
    capture_input: CaptureInput,
    names: tuple[str, ...],
    rows: int | None,
    flows: int,
    reverse: bool,
    output_format: str,
    output: str,
) -> None:
    """Print the tables that networking courses ask for, with Wireshark's own times and numbers.

    CSV takes one --table, and has all its rows unless --rows is given.

    \b
    tcpforensics tables upload.pcap --rows 6
    tcpforensics tables assignment2.pcap --flows 3 -t first_exchanges -t round_table
    tcpforensics tables upload.pcap -t first_segments -f csv
    """
    check_destination(output, capture_input.sources)
    if output_format == "csv" and len(names) != 1:
        raise click.UsageError("--format csv takes exactly one --table")
    row_limit = (10 if rows is None and output_format != "csv" else rows) or None
    selected = names or [name for name in DEFINITIONS if name not in TABLE_COLUMNS or name in DEFAULT_TABLES]
    entries = []
    for flow, values in _compute_values(capture_input, flows, reverse):
        row_counts = {name: len(values[name] or ()) for name in selected if name in TABLE_COLUMNS}
        shown = {name: (values[name] or [])[:row_limit] if name in row_counts else values[name] for name in selected}
        entries.append((flow, shown, row_counts))
    if output_format == "json":
        records = [{"stream": flow.stream, "src": flow.src, "dst": flow.dst, **shown} for flow, shown, _ in entries]
        definitions = {name: DEFINITIONS[name] for name in selected}
        write_atomic(output, format_json({"schema": SCHEMA_VERSION, "flows": records, "definitions": definitions}))
    elif output_format == "csv":
        cells = [[flow.stream, *row.values()] for flow, shown, _ in entries for row in shown[names[0]]]
        write_atomic(output, format_csv([["stream", *TABLE_COLUMNS[names[0]]], *cells], output != "-"))
    else:
        with open_atomic_text(output) as text:
            writer = TerminalWriter(text)
            for flow, shown, row_counts in entries:
                writer.add_blank_line()
                writer.add_line((f"stream {flow.stream}  {flow.src} → {flow.dst}", "bold"))
                write_values(writer, shown, row_counts)
            writer.flush()


def _compute_values(capture_input: CaptureInput, count: int, reverse: bool) -> list[tuple[FlowResult, dict[str, Any]]]:
    results = []
    with spool_sources(capture_input.sources) as sources:
        capture, flows = find_largest_flows(sources, capture_input.query, count)
        print_warnings(capture.warnings)
        if not flows:
            raise InputError(capture_input.describe_empty_selection(capture))
        for largest in sorted(flows, key=lambda flow: flow.id):
            flow = largest.get_reverse_flow() if reverse else largest
            frames = read_frames(rewind_sources(sources), capture_input.query, flow)
            results.append((flow, CourseTables(capture, flow, frames).values))
    return results
