"""`tcpforensics transactions`."""

from contextlib import closing
from dataclasses import replace

import click

from tcpforensics.cli.common import CaptureInput, add_capture_options, add_output_options, print_warnings, show_progress
from tcpforensics.common.outputs import check_destination, open_atomic, open_atomic_text
from tcpforensics.pipeline.scan import Scan
lazy from tcpforensics.export.transaction_collector import TransactionCollector
lazy from tcpforensics.export.transactions import TRANSACTIONS
lazy from tcpforensics.export.writers import write_encoded_rows
lazy from tcpforensics.report.text.transaction_table import print_transactions

DURATIONS = ("total", "wait", "server", "transfer", "request", "dns", "connect", "tls")
SORT_COLUMNS = frozendict(
    {"time": None, "bytes": "response_bytes", "response_bytes": "response_bytes", "request_bytes": "request_bytes"}
    | {name + suffix: f"{name}_ms" for name in DURATIONS for suffix in ("", "_ms")}
)
SORT_HELP = f"Largest first, by {', '.join(DURATIONS)} or bytes. [default: time; total with --top]"


@click.command()
@add_capture_options
@click.option("--sort", type=click.Choice(SORT_COLUMNS, case_sensitive=False), metavar="KEY", help=SORT_HELP)
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Only the N slowest, or the first N of --sort.")
@click.option("--show-paths", is_flag=True, help="Add URL paths, without their query strings.")
@add_output_options("table", "csv", "json", "parquet")
def transactions(
    capture_input: CaptureInput, sort: str | None, top: int | None, show_paths: bool, output_format: str, output: str
) -> None:
    """List every request with its response time.

    \b
    tcpforensics transactions capture.pcap --top 10
    tcpforensics transactions capture.pcap --host shop.example --format csv -o requests.csv
    """
    check_destination(output, capture_input.sources)
    query = replace(capture_input.query, transactions=True, show_paths=show_paths)
    collector = TransactionCollector(query, SORT_COLUMNS[sort or ("total" if top else "time")], top, output_format)
    with show_progress(capture_input.name) as progress, closing(collector):
        capture = Scan(capture_input.sources, query, lambda flow: None, progress, collector.add_connection).run()
        rows = collector.sort_rows()
    print_warnings(capture.warnings)
    if not rows:
        selection = f" matches {query.format_filters()}" if query.has_filters else " in it"
        print_warnings([f"{capture_input.name}: no request{selection}; `tcpforensics analyze` shows failed connects"])
    if output_format == "table":
        with open_atomic_text(output) as text:
            print_transactions(collector.iter_rows(), text)
        return
    with open_atomic(output) as file:
        write_encoded_rows(file, output_format, TRANSACTIONS, rows)
