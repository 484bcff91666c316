"""`tcpforensics annotate`."""

import os
import stat
import sys
from collections.abc import Sequence

import click

from tcpforensics.cli.common import CaptureInput, add_capture_options, print_warnings, show_progress
from tcpforensics.common.outputs import escape_unprintable, open_atomic
from tcpforensics.common.units import format_count
from tcpforensics.errors import InputError
lazy from tcpforensics.capture.spool import spool_sources
lazy from tcpforensics.rule_engine.rules import RuleSet
lazy from tcpforensics.tools.annotate.annotator import VerdictCollector, write_annotated_capture
lazy from tcpforensics.tools.annotate.evidence_selection import select_evidence
lazy from tcpforensics.tools.frame_selection import select_frames

PRIVATE_MODE = 0o600


@click.command()
@add_capture_options
@click.option("-o", "--output", type=click.Path(allow_dash=True), required=True, metavar="FILE", help="A .pcapng file.")
@click.option("--evidence", is_flag=True, help="Copy only the connections, lookups and ICMP errors of the conclusions.")
@click.option("--rules", "rule_directories", type=click.Path(), multiple=True, metavar="DIR", help="As for analyze.")
def annotate(capture_input: CaptureInput, output: str, evidence: bool, rule_directories: tuple[str, ...]) -> None:
    """Copy a capture, with conclusions, verdicts and labels as comments for Wireshark.

    Packets, lengths and times stay as they are. With --stream or another filter, only those packets are copied.

    \b
    tcpforensics annotate capture.pcap -o annotated.pcapng
    tcpforensics annotate capture.pcap --evidence -o evidence.pcapng
    tcpforensics annotate capture.pcap --stream 3 -o - | wireshark -k -i -
    """
    if output == "-" and sys.stdout.isatty():
        raise click.UsageError("a capture cannot be shown on a terminal; give -o a file, or pipe it")
    rules, mode = RuleSet(rule_directories), _get_input_mode(capture_input.sources)
    verdicts = VerdictCollector(rules)
    inputs = [*capture_input.sources, *rule_directories]
    with open_atomic(output, inputs, mode) as file, spool_sources(capture_input.sources) as sources:
        with show_progress(capture_input.name) as progress:
            if evidence:
                selection = select_evidence(sources, capture_input.query, rules, verdicts.add, progress)
            else:
                selection = select_frames(sources, capture_input.query, verdicts.add, progress, rules)
        print_warnings(selection.capture.warnings + selection.warnings)
        if capture_input.query.has_filters and not verdicts.comments and not evidence:
            raise InputError(capture_input.describe_empty_selection(selection.capture))
        with show_progress("writing") as progress:
            annotated = write_annotated_capture(file, selection, verdicts, progress)
    if output != "-":
        name, frames = escape_unprintable(output), format_count(selection.frame_count, "frame")
        click.echo(f"{name}: {frames}, {annotated:,} with comments. Wireshark filter: frame.comment")


def _get_input_mode(sources: Sequence[str]) -> int:
    """Return the permissions that all `sources` share. A pipe has none to go by, so its copy is private."""
    mode = 0o666
    for source in sources:
        mode &= stat.S_IMODE(os.stat(source).st_mode) if source != "-" and os.path.isfile(source) else PRIVATE_MODE
    return mode
