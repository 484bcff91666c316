"""`tcpforensics follow`."""

import sys

import click

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.capture.spool import spool_sources
from tcpforensics.cli.common import CaptureInput, add_capture_options, output_option, print_warnings, show_progress
from tcpforensics.common.outputs import open_atomic
from tcpforensics.common.ranking import LargestFlows
from tcpforensics.common.units import format_count
from tcpforensics.errors import InputError
from tcpforensics.tools.follow import payload_writer


@click.command()
@add_capture_options
@click.option("--reverse", is_flag=True, help="Take the connection's other direction, the one that sent less.")
@click.option("--fill", is_flag=True, help="Write zeros for missing bytes, so that later ones keep their offsets.")
@click.option("--skip-gaps", is_flag=True, help="Leave missing bytes out, so that later ones lose their offsets.")
@click.option("--text", is_flag=True, help="Escape what is not text, and mark gaps. A terminal always gets this.")
@click.option("--gaps", is_flag=True, help="List the gaps as CSV, instead of the bytes.")
@output_option
def follow(
    capture_input: CaptureInput, reverse: bool, fill: bool, skip_gaps: bool, text: bool, gaps: bool, output: str
) -> None:
    """Write a flow's bytes, in order and once each.

    It takes the largest flow that matches. If the capture lacks some of its bytes, it fails with status 2, unless an
    option says what to do with the gaps.

    \b
    tcpforensics follow capture.pcap --stream 3 -o response.bin
    tcpforensics follow capture.pcap --stream 3 --reverse
    """
    if fill + skip_gaps + text + gaps > 1:
        raise click.UsageError("give only one of --fill, --skip-gaps, --text and --gaps")
    with open_atomic(output, capture_input.sources) as file, spool_sources(capture_input.sources) as sources:
        largest = LargestFlows[FlowResult](1)
        capture = capture_input.scan_flows(largest.add, sources)
        if not (flows := largest.get_flows()):
            raise InputError(capture_input.describe_empty_selection(capture))
        flow = flows[0].get_reverse_flow() if reverse else flows[0]
        click.echo(f"{flow.src} → {flow.dst} · stream {flow.stream} · {format_count(flow.bytes, 'byte')}", err=True)
        if gaps:
            sink = payload_writer.create_gap_csv_sink(file)
        elif text or file.isatty():
            sink = payload_writer.create_terminal_sink(file, sys.stdout.encoding if output == "-" else "utf-8")
        elif fill:
            sink = payload_writer.create_zero_fill_sink(file)
        else:
            sink = payload_writer.create_raw_sink(file) if skip_gaps else payload_writer.create_strict_sink(file)
        with show_progress("writing") as progress:
            on_progress = None if file.isatty() else progress
            reassembly = payload_writer.reassemble_flow(sources, capture_input.query, flow, sink, on_progress)
        file.flush()
    if flow.bytes and not gaps:
        print_warnings(payload_writer.format_gap_warnings(flow, reassembly, sink))
