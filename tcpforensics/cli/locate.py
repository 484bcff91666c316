"""`tcpforensics locate`."""

import click

from tcpforensics.analysis.query import Query
from tcpforensics.cli import common
from tcpforensics.cli.common import CaptureInput, print_warnings, show_progress
from tcpforensics.common.outputs import check_destination, write_text
from tcpforensics.errors import InputError
lazy from tcpforensics.export.serialization import encode_json_document
lazy from tcpforensics.tools.locate import comparison
lazy from tcpforensics.tools.locate.indexed_capture import IndexedCapture, index_capture
lazy from tcpforensics.tools.locate.text import format_locate_result


@click.command()
@click.argument("a", type=common.INPUT_PATH)
@click.argument("b", type=common.INPUT_PATH)
@common.add_query_options
@click.option("--all", "every_flow", is_flag=True, help="Show every flow, not just the five that lost most.")
@common.add_output_options("text", "json")
def locate(a: str, b: str, query: Query, every_flow: bool, output_format: str, output: str) -> None:
    """Say where loss and delay arise, from captures at two points.

    A and B hold the same traffic, in either order. Their clocks need not agree, and a NAT may lie between them.
    --stream and the other filters choose from A.

    \b
    tcpforensics locate client.pcap server.pcap
    """
    if a == b == "-":
        raise click.UsageError("only one of the captures can be standard input")
    check_destination(output, (a, b))
    first = CaptureInput.from_arguments((a,), query, join=False)
    unfiltered = Query(window_scale=query.window_scale, tunnel_ports=query.tunnel_ports, anonymizer=query.anonymizer)
    second = CaptureInput.from_arguments((b,), unfiltered, join=False)
    result = comparison.locate_losses(_index_input(first), _index_input(second))
    names = first.name, second.name
    if not result.flows and not result.faults:
        raise InputError(
            f"{names[0]} and {names[1]} have no connection in common: they hold other traffic, a proxy between "
            "them opens its own, or one holds each connection several times"
        )
    if output_format == "json":
        write_text(output, encode_json_document(result.to_record()))
    else:
        write_text(output, format_locate_result(names, result, every_flow))


def _index_input(capture_input: CaptureInput) -> IndexedCapture:
    with show_progress(capture_input.name) as progress:
        indexed = index_capture(capture_input.sources, capture_input.query, progress)
    prefix = f"{capture_input.name}: "
    print_warnings(prefix + warning.removeprefix(prefix) for warning in indexed.capture.warnings)
    if not indexed.endpoints:
        raise InputError(capture_input.describe_empty_selection(indexed.capture))
    return indexed
