"""`tcpforensics watch`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import click

from tcpforensics.analysis.query import Query
from tcpforensics.cli import common
from tcpforensics.errors import InputError
lazy from tcpforensics.capture.live_input import FileRingInput, LiveInput, open_live_input
lazy from tcpforensics.export import documents
lazy from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureResult
lazy from tcpforensics.pipeline.watch import CaptureWatcher, WatchUpdate
lazy from tcpforensics.report.text.capture_report import print_report
lazy from tcpforensics.rule_engine.rules import RuleSet
lazy from tcpforensics.tools.watch import display
lazy from tcpforensics.tools.watch.packet_saver import PacketSaver

DEFAULT_SAVE_LIMIT_MB = 500
BYTES_PER_MB = 1_000_000  # as in `tcpdump -C`


@click.command()
@common.captures_argument
@common.make_format_option("text", "json")
@click.option("--save", type=click.Path(file_okay=False), metavar="DIR", help="Keep the packets around each fault.")
@click.option(
    "--save-limit",
    type=click.IntRange(min=1),
    metavar="MB",
    help=f"Delete old saved files beyond this total size.  [default: {DEFAULT_SAVE_LIMIT_MB}]",
)
@click.option("--rules", type=click.Path(), multiple=True, metavar="DIR", help="Add or override rules from DIR.")
@common.add_query_options
def watch(
    captures: tuple[str, ...],
    output_format: str,
    save: str | None,
    save_limit: int | None,
    rules: tuple[str, ...],
    query: Query,
) -> None:
    """Follow a running capture, and report each fault as it starts and ends.

    CAPTURE is - for standard input, a growing file, or the name of a `tcpdump -C` ring. Ctrl-C prints the whole report.

    \b
    tcpdump -U --immediate-mode -s 512 -w - | tcpforensics watch -
    tcpforensics watch /var/tmp/ring.pcap --save faults/ --format json
    """
    if save_limit and save is None:
        raise click.UsageError("--save-limit needs --save")
    if save is not None and query.anonymizer:
        raise click.UsageError("--save copies packets, which cannot be anonymized; leave out --save or --anonymize")
    is_json = output_format == "json"
    is_live = not is_json and sys.stdout.isatty()
    # Only the top flows are exported, since a row for each would grow without bound.
    encoder = documents.create_encoder("json", False) if is_json else None
    request, rule_set = AnalysisRequest(query, rules, only_top=is_json, encoder=encoder), RuleSet(rules)
    with ExitStack() as stack:
        source = stack.enter_context(open_live_input(captures, _print_warning))
        source.name = query.format_source_name(captures[0])
        limit_bytes = (save_limit or DEFAULT_SAVE_LIMIT_MB) * BYTES_PER_MB
        saver = None if save is None else PacketSaver(save, limit_bytes, captures, _print_warning)
        show: display.Display = display.print_json_alerts if is_json else display.print_text_alerts
        if is_live:
            show = stack.enter_context(display.open_live_table(source.name))

        def on_update(update: WatchUpdate) -> None:
            if saver:
                saver.copy_frames(update.frame_count)
            show(update, saver.save_alerts(update.alerts, update.epoch) if saver else None)

        watcher = CaptureWatcher(source, rule_set, on_update, _print_warning)
        if saver:
            stack.enter_context(closing(saver))
            _attach_saver(saver, source, watcher)
        with _defer_interrupt(source):
            result = watcher.run(captures[0] if os.path.isfile(captures[0]) else "-", request)
    _print_result(source, result, is_json, is_live)


def _attach_saver(saver: PacketSaver, source: LiveInput, watcher: CaptureWatcher) -> None:
    def on_read() -> None:
        if saver.is_section_due:
            saver.copy_frames(watcher.get_frame_count())
        if saver.is_update_due:
            watcher.request_update()

    source.on_data, source.max_read_bytes, watcher.on_read = saver.add_data, saver.section_bytes, on_read


@contextmanager
def _defer_interrupt(source: LiveInput) -> Iterator[None]:
    """Make Ctrl-C end the input at its next read, where no packet is half processed. A second one aborts."""

    def on_interrupt(*_: object) -> None:
        source.is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _print_result(source: LiveInput, result: CaptureResult, is_json: bool, is_live: bool) -> None:
    if not is_live:
        common.print_warnings(result.capture.warnings)
    if is_json and source.is_interrupted:
        sys.stdout.buffer.write(b"".join(documents.encode_capture_json(result)).replace(b"\n", b"") + b"\n")
    elif is_live or source.is_interrupted:
        print_report(source.name, result)
    if isinstance(source, FileRingInput) and not source.is_interrupted and result.capture.warnings:
        raise InputError(f"{source.name}: cannot be followed any further")


def _print_warning(message: str) -> None:
    common.print_warnings([message])
