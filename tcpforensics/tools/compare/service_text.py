"""Formats the changes between two captures, by service, as text and as JSON records."""

from collections.abc import Callable

from tcpforensics.common.units import format_duration, format_share
from tcpforensics.conclusions.capture_evidence import ServiceSummary
from tcpforensics.export.conclusions import build_conclusion_record
from tcpforensics.report.text.terminal_writer import StyledText, TerminalWriter
from tcpforensics.tools.compare.service_changes import (
    ConclusionChange,
    Difference,
    OutcomeChanges,
    ServiceChange,
    count_attempts,
)

MAX_LISTED_SERVICES = 8
MIN_PRINTED_P_VALUE = 0.001
PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
STATUS_STYLES = {"gone": "bold green", "remains": "bold yellow", "new": "bold red", "untested": "bold"}
CHANGE_STYLES = {"better": "green", "worse": "red"}


def build_change_records(changes: OutcomeChanges) -> dict[str, object]:
    services = [
        {
            "endpoint": item.service.endpoint,
            "name": item.service.name,
            "before": item.before and _build_service_record(item.before),
            "after": item.after and _build_service_record(item.after),
            "median_s": item.median_s and item.median_s._asdict(),
            "slow_share": item.slow_share and item.slow_share._asdict(),
            "slow_threshold_s": item.slow_threshold_s,
            "failed_share": item.failed_share and item.failed_share._asdict(),
        }
        for item in changes.services
    ]
    conclusions = [
        {
            "status": item.status,
            "before": item.before and build_conclusion_record(item.before),
            "after": item.after and build_conclusion_record(item.after),
            "affected_share": item.affected_share and item.affected_share._asdict(),
        }
        for item in changes.conclusions
    ]
    return {"services": services, "conclusions": conclusions}


def write_conclusion_changes(writer: TerminalWriter, changes: list[ConclusionChange]) -> None:
    if not changes:
        writer.add_paragraph("Neither capture shows a fault.")
    for item in changes:
        conclusion = item.after or item.before
        assert conclusion
        label = f"{item.status.upper():10}", STATUS_STYLES[item.status]
        writer.add_paragraph(f"{conclusion.title.rstrip('.')}. {_describe_conclusion_change(item)}", label=label)
    writer.add_blank_line()


def write_service_changes(writer: TerminalWriter, changes: list[ServiceChange]) -> None:
    for item in changes[:MAX_LISTED_SERVICES]:
        service = item.service
        label = f"{service.name} ({service.endpoint})" if service.name else service.endpoint or "other services"
        moved = item.before and item.before.endpoint != service.endpoint and f", before at {item.before.endpoint}"
        writer.add_line((label, "bold"), moved or "")
        rows: list[list[StyledText]] = [["", "connections", "requests", "failed", *PERCENTILES]]
        for name, side in (("before", item.before), ("after", item.after)):
            rows.append([name, *(_format_cells(side) if side else ["-"] * (len(rows[0]) - 1))])
        writer.add_table(rows, "<" + ">" * (len(rows[0]) - 1), 2)
        slow = f"Requests over {format_duration(item.slow_threshold_s or 0)}"
        _write_difference(writer, "The median", item.median_s, format_duration)
        _write_difference(writer, slow, item.slow_share, format_share)
        _write_difference(writer, "Failures", item.failed_share, format_share)
        writer.add_blank_line()
    if omitted_count := len(changes[MAX_LISTED_SERVICES:]):
        writer.add_paragraph(f"And {omitted_count:,} more; `--format json` lists every service.", style="dim")
        writer.add_blank_line()


def _build_service_record(service: ServiceSummary) -> dict[str, object]:
    counts = {"connections": service.connection_count, "requests": service.request_count}
    times = {f"{name}_s": service.get_percentile(share) for name, share in PERCENTILES.items()}
    return {
        "endpoint": service.endpoint,
        **counts,
        "attempts": count_attempts(service),
        "failed": service.failed_count,
        **times,
    }


def _format_cells(service: ServiceSummary) -> list[str]:
    counts = service.connection_count, service.request_count, service.failed_count
    times = map(service.get_percentile, PERCENTILES.values())
    return [*(f"{count:,}" for count in counts), *("-" if time is None else format_duration(time) for time in times)]


def _write_difference(
    writer: TerminalWriter, subject: str, difference: Difference | None, format_value: Callable[[float], str]
) -> None:
    if difference and (difference.before or difference.after):
        values = f"{format_value(difference.before)} to {format_value(difference.after)}"
        text = f"{subject} went from {values}: {_describe_significance(difference)}."
        writer.add_paragraph(text, 2, style=CHANGE_STYLES.get(difference.change, ""))


def _describe_conclusion_change(item: ConclusionChange) -> str:
    if item.status == "untested":
        return "The second capture has no such work for that service, so it cannot show a fix."
    if (share := item.affected_share) is None:
        return "The first capture has no such work for that service."
    values = f"{format_share(share.before)} to {format_share(share.after)}"
    return f"The affected share went from {values}: {_describe_significance(share)}."


def _describe_significance(difference: Difference) -> str:
    if difference.change == "too_few":
        return "too few samples to rule out chance"
    is_tiny = difference.p_value < MIN_PRINTED_P_VALUE
    p_value = f"p < {MIN_PRINTED_P_VALUE}" if is_tiny else f"p = {difference.p_value:.2g}"
    if difference.change != "noise":
        return f"{difference.change}, and more than noise ({p_value})"
    return f"not a significant change ({p_value})"
