"""`tcpforensics series`."""

from dataclasses import replace

import click

from tcpforensics.cli.common import CaptureInput, add_capture_options, add_output_options, print_warnings, show_progress
from tcpforensics.common.outputs import open_atomic
from tcpforensics.pipeline.scan import Scan
from tcpforensics.tracking.timing import CaptureTimeBase
lazy from tcpforensics.export.series import SERIES, SeriesBatcher
lazy from tcpforensics.export.writers import create_batch_writer


@click.command()
@add_capture_options
@add_output_options("csv", "json", "parquet")
def series(capture_input: CaptureInput, output_format: str, output: str) -> None:
    """Export cwnd, bytes in flight, receive window and RTT over time.

    There is a row for each data packet and each ACK: flow after flow, and in time order within each.

    \b
    tcpforensics series capture.pcap --stream 1 -o cwnd.csv
    """
    with open_atomic(output, capture_input.sources) as file:
        writer = create_batch_writer(file, output_format, SERIES)
        tables = SeriesBatcher(writer.write)
        with show_progress(capture_input.name) as progress:
            query = replace(capture_input.query, packets=True)
            scan = Scan(capture_input.sources, query, lambda flow: tables.add(flow, clock.origin_ns), progress)
            clock: CaptureTimeBase = scan.tracker.settings.clock
            capture = scan.run()
        print_warnings(capture.warnings)
        if not capture.endpoints:
            print_warnings([capture_input.describe_empty_selection(capture)])
        tables.flush()
        writer.write_footer()
