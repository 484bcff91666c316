"""`tcpforensics events`."""

from dataclasses import replace

import click

from tcpforensics.cli.common import CaptureInput, add_capture_options, add_output_options, print_warnings
from tcpforensics.common.outputs import check_destination, open_atomic, open_atomic_text
from tcpforensics.tracking.event_kinds import EVENT_NAMES
lazy from tcpforensics.export.events import EVENTS, build_event_batch, format_events, select_events
lazy from tcpforensics.export.writers import create_batch_writer

ANY_RETRANSMISSION = "retransmit"


@click.command()
@add_capture_options
@click.option(
    "-e",
    "--event",
    "selected",
    type=click.Choice([ANY_RETRANSMISSION, *EVENT_NAMES], case_sensitive=False),
    multiple=True,
    metavar="NAME",
    help=f"Only this event. Repeatable. One of: {ANY_RETRANSMISSION} (any kind), {', '.join(EVENT_NAMES)}.",
)
@add_output_options("table", "csv", "json", "parquet")
def events(capture_input: CaptureInput, selected: tuple[str, ...], output_format: str, output: str) -> None:
    """List every retransmission, with its evidence, and the other events.

    \b
    tcpforensics events capture.pcap --event retransmit
    tcpforensics events capture.pcap --stream 3 --format csv -o events.csv
    """
    names = [name for name in EVENT_NAMES if not selected or name in selected or name.partition("_")[0] in selected]
    check_destination(output, capture_input.sources)
    capture = replace(capture_input, query=replace(capture_input.query, events=True)).scan_flows(lambda flow: None)
    if not capture.endpoints:
        print_warnings([capture_input.describe_empty_selection(capture)])
    if output_format == "table":
        with open_atomic_text(output) as text:
            text.writelines(format_events(capture, names))
        return
    with open_atomic(output) as file:
        writer = create_batch_writer(file, output_format, EVENTS)
        for batch in select_events(capture, names):
            writer.write(build_event_batch(capture, batch))
        writer.write_footer()
