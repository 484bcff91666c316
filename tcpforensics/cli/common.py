"""Shared by the commands: capture selection options, the progress bar and warnings."""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import click
lazy from rich import progress
lazy from rich.console import Console

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import Query, parse_query
from tcpforensics.capture.directories import expand_paths
from tcpforensics.common.installation import is_compiled
from tcpforensics.common.outputs import check_destination, escape_unprintable
from tcpforensics.common.source import Progress, Source, get_source_size
from tcpforensics.errors import InputError
from tcpforensics.pipeline.scan import Scan, find_largest_flows, resolve_wall_times
lazy from tcpforensics.report.text.capture_report import format_non_tcp_packets

type Command = Callable[..., None]

PROGRESS_DELAY_S = 1.0  # a shorter run shows no progress bar or speed warning
INPUT_PATH = click.Path(allow_dash=True, readable=False)  # the reader reports open errors

PAYLOAD_COMMANDS = ("annotate", "follow", "grade")  # their output is packets or students' names, so no --anonymize
WSCALE_HELP = "The window scale (0 to 14) to assume where the handshake was not captured."
TUNNEL_HELP = "Also decode this UDP port as vxlan, geneve, gtp, l2tp or tzsp."
FROM_HELP = "Start here: 2.5 or 10min after the first frame, 14:02:37, or ISO 8601."
TIMEZONE_HELP = "For a time that states no zone: UTC, local, +01:00 or Europe/Berlin. [default: UTC]"
FILTER_OPTIONS = (
    ("--stream", "N", "Only this connection. Each filter may be repeated."),
    ("--host", "HOST", "Only this address, CIDR block, or name in the capture (* matches anything)."),
    ("--port", "N", "Only connections to or from this port."),
    ("--exclude-host", "HOST", "Leave out this address, CIDR block or name."),
    ("--exclude-port", "N", "Leave out this port, such as 22 for your own SSH session."),
    ("--cause", "CAUSE", "Only the conclusions and connections with this cause, such as slow_answer."),
)
QUERY_OPTIONS = (
    *(click.option(name, multiple=True, metavar=metavar, help=text) for name, metavar, text in FILTER_OPTIONS),
    click.option("--from", "start", metavar="TIME", help=FROM_HELP),
    click.option("--to", "end", metavar="TIME", help="Stop here."),
    click.option("--timezone", default="UTC", metavar="ZONE", help=TIMEZONE_HELP),
    click.option("--wscale", "window_scale", metavar="SHIFT", help=WSCALE_HELP),
    click.option("--tunnel-port", "tunnel_ports", multiple=True, metavar="PROTOCOL:PORT", help=TUNNEL_HELP),
)
anonymize_option = click.option(
    "--anonymize", is_flag=True, help="Replace addresses, host names, paths and file names with stable pseudonyms."
)
captures_argument = click.argument("captures", metavar="CAPTURE...", type=INPUT_PATH, nargs=-1, required=True)
join_option = click.option("--join", is_flag=True, help="Read several files (tcpdump -C or -G) as one capture.")
output_option = click.option(
    "-o", "--output", type=click.Path(allow_dash=True), default="-", metavar="FILE", help="Write to this file."
)


def add_query_options(command: Command) -> Command:
    """Add the filters, --wscale and --anonymize, passed to `command` as `query`."""

    @functools.wraps(command)
    def invoke_with_query(**values: Any) -> None:
        query = parse_query(**{name: values.pop(name) for name in parse_query.__kwdefaults__ or () if name in values})
        command(query=query, **values)

    decorated: Command = invoke_with_query
    if command.__name__ not in PAYLOAD_COMMANDS:
        decorated = anonymize_option(decorated)
    for option in reversed(QUERY_OPTIONS):
        decorated = option(decorated)
    return decorated


def add_capture_options(command: Command) -> Command:
    """Add CAPTURE, --join and the query options, passed to `command` as one `CaptureInput`."""

    @functools.wraps(command)
    def invoke_with_input(captures: tuple[str, ...], join: bool, query: Query, **values: Any) -> None:
        command(capture_input=CaptureInput.from_arguments(captures, query, join), **values)

    return captures_argument(add_query_options(join_option(invoke_with_input)))


def make_format_option(*formats: str) -> Callable[[Command], Command]:
    """Add --format, with `formats[0]` as the default."""
    choice = click.Choice(formats, case_sensitive=False)
    return click.option(
        "-f", "--format", "output_format", type=choice, default=formats[0], show_default=True, help="The output format."
    )


def add_output_options(*formats: str) -> Callable[[Command], Command]:
    """Add --format and --output."""

    def add_options(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_with_output(**values: Any) -> None:
            if values["output_format"] == "parquet" and values["output"] == "-" and sys.stdout.isatty():
                raise click.UsageError("Parquet cannot be shown on a terminal; give -o FILE")
            command(**values)

        return make_format_option(*formats)(output_option(invoke_with_output))

    return add_options


@dataclass(frozen=True)
class CaptureInput:
    """The sources of one capture and its query. The methods show progress and print the capture's warnings."""

    sources: Sequence[str]
    query: Query

    @classmethod
    def from_arguments(cls, captures: Sequence[str], query: Query, join: bool) -> CaptureInput:
        """Expand `captures`. If a source is a pipe, Ctrl-C stops the read and the command continues."""
        if len(captures) > 1 and not join:
            raise click.UsageError("give one capture, or --join to read several files as one")
        sources = expand_paths(captures) if join else captures
        query = resolve_wall_times(sources, query)
        return cls(sources, replace(query, stop_on_interrupt=None in map(get_source_size, sources)))

    @property
    def name(self) -> str:
        """The display name, with control characters escaped, or its pseudonym."""
        extra_count = len(self.sources) - 1
        return self.query.format_source_name(self.sources[0]) + (f" and {extra_count} more" if extra_count else "")

    def scan_flows(self, on_flow: Callable[[FlowResult], None], sources: Sequence[Source] = ()) -> Capture:
        """Analyze the capture, or its spooled `sources`."""
        with show_progress(self.name) as progress:
            capture = Scan(sources or self.sources, self.query, on_flow, progress).run()
        print_warnings(capture.warnings)
        return capture

    def find_largest_flows(self, count: int) -> tuple[Capture, list[FlowResult]]:
        """Return 1 to `count` of the largest flows, with packets and events, or raise `InputError`."""
        with show_progress(self.name) as progress:
            capture, flows = find_largest_flows(self.sources, self.query, count, progress)
        print_warnings(capture.warnings)
        if not flows:
            raise InputError(self.describe_empty_selection(capture))
        return capture, flows

    def describe_empty_selection(self, capture: Capture) -> str:
        filters = self.query.format_filters()
        if not filters or not capture.facts.tcp_packets:
            contents = format_non_tcp_packets(capture) if capture.facts.frames else "no packets"
            return f"{self.name}: there is no TCP connection in it" + (f"; it holds: {contents}" if contents else "")
        return f"{self.name}: no connection matches {filters}; `tcpforensics analyze --all` lists them"


def check_outputs(paths: Sequence[str], inputs: Sequence[str]) -> None:
    for path in paths:
        check_destination(path, inputs)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise click.UsageError("two outputs cannot have the same path")


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {escape_unprintable(warning)}", err=True)


@contextmanager
def show_progress(label: str) -> Iterator[Progress]:
    """Yield a `(done, total)` callback that draws a bar on a terminal after `PROGRESS_DELAY_S`."""
    start_deadline = time.monotonic() + PROGRESS_DELAY_S
    update_bar: Progress | None = None

    def report_progress(done: int, total: int | None) -> None:
        nonlocal update_bar
        if update_bar is None and time.monotonic() >= start_deadline:
            _warn_if_uncompiled()
            update_bar = _start_bar(label, stack) if sys.stderr.isatty() else lambda *_: None
        if update_bar:
            update_bar(done, total)

    with ExitStack() as stack:
        yield report_progress


def _start_bar(label: str, stack: ExitStack) -> Progress:
    description = progress.TextColumn("{task.description}", markup=False)
    columns = (description, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=None)
    stack.enter_context(bar)
    return lambda done, total: bar.update(task, completed=done, total=total)


@functools.cache  # warn once per process
def _warn_if_uncompiled() -> None:
    if not is_compiled():
        print_warnings(["this installation is plain Python; reinstall it with a C compiler to read far faster"])
