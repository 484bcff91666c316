"""The text report of one or several captures: conclusions, where the time went, services, and flows."""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TextIO

from tcpforensics.analysis.capture import Capture
from tcpforensics.common.units import format_count, format_duration, format_size, format_utc_range
from tcpforensics.conclusions.capture_summary import CaptureSummary
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.flow_counter import SMALL_FLOW_BYTES
from tcpforensics.conclusions.hints import REQUEST_CAUSES
from tcpforensics.pipeline.capture_analyzer import CaptureResult
from tcpforensics.pipeline.file_row import FileRow
from tcpforensics.report.text.conclusion_report import write_conclusions
from tcpforensics.report.text.flow_list import is_about_flow, needs_overview, write_flows, write_shared_links
from tcpforensics.report.text.flow_report import SEVERITY_STYLES
from tcpforensics.report.text.formatting import INDENT
from tcpforensics.report.text.service_table import DEFAULT_SERVICE_ROWS, write_services, write_time_shares
from tcpforensics.report.text.terminal_writer import StyledText, TerminalWriter

MAX_SKIP_REASONS = 4
MAX_TRANSFER_REQUESTS = 10  # as on iperf3's control connection; more make a capture one of requests
CAPTURE_FINDINGS = ("one_direction", "capture_loss")  # they qualify every conclusion


def print_report(
    name: str,
    result: CaptureResult,
    verbose: bool = False,
    file: TextIO | None = None,
    lists_flows: bool = False,
    filters: str = "",
) -> None:
    """Print the report, with the capture's warnings. Without `lists_flows`, only a bulk transfer's flows are shown.

    `verbose` requires a `result` collected with `verbose`. `filters` are the options that narrowed it.
    """
    terminal, capture, summary = TerminalWriter(file), result.capture, result.summary
    title = ("standard input" if name == "-" else name, "bold")
    terminal.add_items([[title], *list_header_items(result)])
    terminal.add_paragraph(filters, 0, ("Only: ", "dim"))
    for warning in capture.warnings:
        terminal.add_paragraph(f"{warning.removeprefix(f'{name}: ')}.", 0, ("Capture: ", SEVERITY_STYLES["warning"]))
    if not summary.evidence.services:
        terminal.add_blank_line()
        terminal.add_paragraph(explain_empty_report(capture))
    elif _is_bulk_transfer(result):
        _write_bulk_transfer(terminal, result, verbose)
    else:
        _write_body(terminal, summary, result.conclusions, verbose, lists_flows, False)
    terminal.flush()


def print_multi_file_report(
    rows: Sequence[FileRow],
    summary: CaptureSummary,
    conclusions: Sequence[Conclusion],
    verbose: bool = False,
    file: TextIO | None = None,
    lists_flows: bool = False,
) -> None:
    """Print one row per file, then the merged `summary` and `conclusions` of all files."""
    terminal = TerminalWriter(file)
    prefix_length = _get_common_directory_length([row.name for row in rows])
    table: list[list[StyledText]] = [["file", "packets", "conns", "conclusion"]]
    for row in rows:
        name, max_length = row.name[prefix_length:], terminal.width // 3
        name = name if len(name) <= max_length else "..." + name[3 - max_length :]
        if row.error:
            table.append([name, "", "", (f"not read: {row.error.removeprefix(f'{row.name}: ')}", "red")])
        else:
            warning_text = f" ({format_count(len(row.warnings), 'capture warning')})" if row.warnings else ""
            style = SEVERITY_STYLES[row.severity].removeprefix("bold ")
            table.append([name, f"{row.frames:,}", f"{row.connections:,}", (row.title + warning_text, style)])
    terminal.add_table(table, "<>><")
    terminal.add_blank_line()
    failed_count = sum(bool(row.error) for row in rows)
    files = format_count(len(rows), "file") + (f" ({failed_count:,} not read)" if failed_count else "")
    connections = format_count(sum(row.connections for row in rows), "connection")
    terminal.add_items([[(files, "bold")], connections, format_size(summary.bytes)])
    if summary.evidence.services:
        _write_body(terminal, summary, conclusions, verbose, lists_flows, True)
    terminal.flush()


def list_header_items(result: CaptureResult) -> list[str]:
    capture, facts, services = result.capture, result.capture.facts, result.summary.evidence.services
    items = [format_utc_range(facts.first_time_ns / 1e9, facts.last_time_ns / 1e9)] if facts.frames else []
    *statistics, connections = format_capture_statistics(capture, count_non_tcp=True)
    selected_count = sum(service.connection_count for service in services)
    items += [*statistics, f"{selected_count:,} of " * (selected_count < capture.connections) + connections]
    tcp_services = [service for service in services if service.connection_count]
    if tcp_services and not _is_bulk_transfer(result):
        items.append(format_count(sum(service.request_count for service in tcp_services), "request"))
        if all(service.is_captured_at_server for service in tcp_services):
            items.append("captured at the server")
    return items


def _get_common_directory_length(names: list[str]) -> int:
    directories = zip(*(name.split(os.sep)[:-1] for name in names), strict=False)
    return sum(len(parts[0]) + 1 for parts in takewhile(lambda parts: len(set(parts)) == 1, directories))


def format_capture_statistics(capture: Capture, count_non_tcp: bool = False) -> Iterator[str]:
    stats = capture.facts
    non_tcp = stats.frames - stats.tcp_packets if count_non_tcp and stats.tcp_packets else 0
    yield format_count(stats.frames, "packet") + (f" ({non_tcp:,} not TCP)" if non_tcp else "")
    if stats.frames > 1:
        yield format_duration((stats.last_time_ns - stats.first_time_ns) / 1e9)
    yield format_count(capture.connections, "connection")


def format_non_tcp_packets(capture: Capture) -> str:
    """List the counts of non-TCP packets by skip reason."""
    reasons = [f"{reason} ({count:,})" for reason, count in capture.facts.skipped.items()]
    return ", ".join(reasons[:MAX_SKIP_REASONS]) + (" and more" if len(reasons) > MAX_SKIP_REASONS else "")


def explain_empty_report(capture: Capture) -> str:
    if not capture.facts.frames:
        return "The capture holds no packets. Check the interface (`tcpdump -D`) and the filter, and capture again."
    if capture.connections:
        return "No connection matches the selection. Leave out the filters, such as --host or --from, to see all."
    if not (non_tcp := format_non_tcp_packets(capture)):
        return "No TCP connection lies in the chosen time."
    return (
        f"No TCP connection to analyse. The packets are: {non_tcp}. If you expected TCP, check the interface and the"
        " filter. HTTP/3 and most VPNs run over UDP; capture a VPN's traffic on its own interface."
    )


def _is_bulk_transfer(result: CaptureResult) -> bool:
    """Return whether the capture is a few transfers, and the first conclusion is about one of them or about nothing."""
    summary, lead = result.summary, result.conclusions[0]
    transfers = [flow for flow in summary.top_flows if int(flow.metrics["bytes"] or 0) >= SMALL_FLOW_BYTES]
    request_count = sum(service.request_count for service in summary.evidence.services)
    has_few_requests = request_count <= MAX_TRANSFER_REQUESTS
    if not transfers or needs_overview(summary):
        return False
    if not lead.waits:
        return has_few_requests
    if not has_few_requests and summary.bytes < SMALL_FLOW_BYTES * request_count:
        return False
    is_limit = "src" in lead.waits[0].facts
    return any(
        is_about_flow(lead, flow) and lead.cause not in REQUEST_CAUSES and (is_limit or lead.cause == flow.rank.limit)
        for flow in transfers
    )


def _write_bulk_transfer(terminal: TerminalWriter, result: CaptureResult, verbose: bool) -> None:
    conclusions, flows = result.conclusions, result.summary.top_flows
    explained = [
        item
        for item in conclusions
        if not item.waits or any(item.cause == flow.rank.limit and is_about_flow(item, flow) for flow in flows)
    ]
    write_conclusions(terminal, conclusions, verbose, explained)
    stated = [item for item in conclusions if item.is_alarm or item is conclusions[0]]
    write_flows(terminal, result.summary, verbose, conclusions=stated)


def _write_body(
    terminal: TerminalWriter,
    summary: CaptureSummary,
    conclusions: Sequence[Conclusion],
    verbose: bool,
    lists_flows: bool,
    with_file: bool,
) -> None:
    write_conclusions(terminal, conclusions, verbose, with_file=with_file)
    services, lists_all = summary.evidence.services, verbose or summary.top is None
    terminal.add_blank_line()
    write_time_shares(terminal, summary.evidence)
    terminal.add_blank_line()
    write_services(terminal, services, conclusions, None if lists_all else max(DEFAULT_SERVICE_ROWS, summary.top or 0))
    if summary.flows and (lists_flows or lists_all):
        write_flows(terminal, summary, verbose, with_file)
        return
    write_shared_links(terminal, summary, ())
    findings = (finding for flow in summary.top_flows for finding in flow.diagnosis.unsuppressed_findings)
    titles = {finding.rule: finding.title for finding in findings if finding.rule in CAPTURE_FINDINGS}
    terminal.add_items(titles.values(), INDENT, ("Note: ", "cyan"))
