"""`tcpforensics crosscheck`."""

import click

from tcpforensics.cli.common import CaptureInput, add_capture_options, add_output_options, print_warnings, show_progress
from tcpforensics.common.outputs import check_destination, write_text
from tcpforensics.errors import InputError, attribute_errors_to_tmpdir
lazy from tcpforensics.capture.spool import spool_sources
lazy from tcpforensics.export.serialization import encode_json_document
lazy from tcpforensics.tools.crosscheck import comparison
lazy from tcpforensics.tools.crosscheck.text import format_crosscheck_result
lazy from tcpforensics.tools.crosscheck.tshark import Tshark
lazy from tcpforensics.tools.frame_selection import select_frames


@click.command()
@add_capture_options
@add_output_options("text", "json")
def crosscheck(capture_input: CaptureInput, output_format: str, output: str) -> None:
    """Compare our labels with Wireshark's, and explain the differences.

    It needs tshark, and pip install '.[wireshark]'. On a large capture, choose a --stream.
    """
    check_destination(output, capture_input.sources)
    tshark = Tshark()
    with spool_sources(capture_input.sources) as sources:
        with show_progress(capture_input.name) as progress:
            selection = select_frames(sources, capture_input.query, lambda flow: None, progress)
        print_warnings(selection.capture.warnings + selection.warnings)
        if not selection.capture.endpoints or not selection.frame_count:
            raise InputError(capture_input.describe_empty_selection(selection.capture))
        with show_progress("tshark") as progress, attribute_errors_to_tmpdir():
            result = comparison.crosscheck_capture(selection, tshark, progress)
    if output_format == "json":
        write_text(output, encode_json_document(result.to_record()))
    else:
        write_text(output, format_crosscheck_result(capture_input.name, result))
