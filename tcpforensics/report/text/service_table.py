"""Where the time went, and the table of services, for the text report."""

from collections import Counter
from collections.abc import Sequence

from tcpforensics.common.outputs import SPARKLINE_BLOCKS
from tcpforensics.common.units import format_count, format_duration, format_share
from tcpforensics.conclusions.capture_evidence import CaptureEvidence, EvidenceGroup, ServiceSummary
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.service_ranking import rank_services
from tcpforensics.conclusions.time_parts import sum_time_parts
from tcpforensics.report.text.formatting import INDENT
from tcpforensics.report.text.terminal_writer import StyledText, TerminalWriter

DEFAULT_SERVICE_ROWS = 4
TIME_BAR_CELLS = 16
MIN_SHOWN_SHARE = 0.025
MIN_LABEL_WIDTH = 20
COLUMN_GAP = 2
PART_LABELS = frozendict(dns="DNS", tls="TLS", round_trips="round trips")
HEADER = ("service", "requests", "failed", "p50", "p95", "max", "retrans")


def list_time_shares(
    services: Sequence[ServiceSummary], groups: Sequence[EvidenceGroup] = ()
) -> list[tuple[str, float]]:
    """Return (label, share) of each visible part of the time with work outstanding, largest first."""
    seconds = sum_time_parts(services, groups)
    total = sum(seconds.values()) or 1.0
    shares = [(PART_LABELS.get(part, part), value / total) for part, value in seconds.items()]
    return sorted((item for item in shares if item[1] >= MIN_SHOWN_SHARE), key=lambda item: -item[1])


def write_time_shares(terminal: TerminalWriter, evidence: CaptureEvidence) -> None:
    items: list[list[StyledText]] = [
        [f"{label} ", (SPARKLINE_BLOCKS[-1] * max(1, round(TIME_BAR_CELLS * share)), "cyan"), f" {share:.0%}"]
        for label, share in list_time_shares(evidence.services, evidence.groups)
    ]
    terminal.add_items(items, INDENT, ("where the time went  ", "dim"), sep="  ")


def write_services(
    terminal: TerminalWriter,
    services: Sequence[ServiceSummary],
    conclusions: Sequence[Conclusion],
    max_rows: int | None = DEFAULT_SERVICE_ROWS,
) -> None:
    """Write the services that `conclusions` name, then the busiest. `max_rows` None writes all."""
    if not (shown := rank_services(services, conclusions)[:max_rows]):
        return
    cells = [HEADER[1:], *map(format_service_cells, shown)]
    cell_width = sum(max(map(len, column)) + COLUMN_GAP for column in zip(*cells, strict=True))
    label_width = max(MIN_LABEL_WIDTH, terminal.width - INDENT - cell_width)
    alarming = {conclusion.endpoint for conclusion in conclusions if conclusion.is_alarm}
    rows: list[Sequence[StyledText]] = [HEADER]
    labels = [format_service_label(service, label_width) for service in shown]
    counts = Counter(labels)
    for service, label, row in zip(shown, labels, cells[1:], strict=True):
        unique_label = label if counts[label] == 1 else str(service.endpoint)  # one name can have several addresses
        rows.append([(unique_label, "bold" * (service.endpoint in alarming)), *row])
    terminal.add_table(rows, "<>>>>>>", INDENT)
    if omitted := len(services) - len(shown):
        terminal.add_paragraph(f"and {format_count(omitted, 'more service')} (--all)", INDENT, style="dim")


def format_service_label(service: ServiceSummary, max_width: int) -> str:
    """Return the name and the endpoint. To fit `max_width`, omit the address and then the start of the name."""
    if service.endpoint is None:
        return "all other services"
    name = service.name or ("DNS" if service.protocol == "DNS" else None)
    label = f"{name} ({service.endpoint})" if name else service.endpoint
    if len(label) > max_width and service.name:
        label = f"{service.name}:{service.endpoint.rpartition(':')[2]}"
        return label if len(label) <= max_width else "…" + label[1 - max_width :]
    return label if len(label) <= max_width else service.endpoint


def format_service_cells(service: ServiceSummary) -> Sequence[str]:
    """Return the cells under `HEADER[1:]`."""
    longest = service.max_response_s if service.response_times else None
    times = service.get_percentile(0.5), service.get_percentile(0.95), longest
    return (
        f"{service.request_count:,}",
        f"{service.failed_count:,}",
        *("-" if seconds is None else format_duration(seconds) for seconds in times),
        format_share(round(service.retransmitted_count / service.segment_count, 4)) if service.segment_count else "-",
    )
