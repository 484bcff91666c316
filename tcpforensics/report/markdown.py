"""The report as Markdown, short enough for a ticket. Times are UTC."""

import re
from collections.abc import Iterator, Sequence

from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.common.units import format_count
from tcpforensics.conclusions.capture_evidence import CaptureEvidence
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.hints import format_conclusion_filter
from tcpforensics.conclusions.service_ranking import rank_services
from tcpforensics.pipeline.capture_analyzer import CaptureResult
from tcpforensics.pipeline.file_row import FileRow
from tcpforensics.report.text.capture_report import explain_empty_report, list_header_items
from tcpforensics.report.text.conclusion_report import (
    MAX_DETAILED_ALARMS,
    SEVERITY_LABELS,
    format_alternatives,
    list_evidence,
)
from tcpforensics.report.text.formatting import LINE_WIDTH
from tcpforensics.report.text.service_table import HEADER, format_service_cells, format_service_label, list_time_shares

MAX_SERVICE_ROWS = 3
# A code span is kept. Elsewhere these characters could start a link, HTML, emphasis or a table cell (CommonMark §2.4).
MARKUP_PATTERN = re.compile(r"(`[^`]+`)|[\\`*\[\]<>|~&@]|(?<!\w)_|_(?!\w)")


def format_markdown(name: str, result: CaptureResult, filters: str = "") -> str:
    selection = [f"only {_format_code(filters)}"] if filters else []
    header = " · ".join([_format_code(name), *list_header_items(result), *selection])
    warnings = [f"- Capture warning: {_format_code(warning)}" for warning in result.capture.warnings]
    if not (evidence := result.summary.evidence).services:
        return "\n".join([header, "", _escape_text(explain_empty_report(result.capture)), *warnings])
    return "\n".join(_iter_lines(result.conclusions, evidence, [f"- Capture: {header}", *warnings], False))


def format_multi_file_markdown(
    rows: Sequence[FileRow], evidence: CaptureEvidence, conclusions: Sequence[Conclusion]
) -> str:
    connections = format_count(sum(row.connections for row in rows), "connection")
    lines = [f"- Captures: {format_count(len(rows), 'file')} · {connections}"]
    for row in rows:
        if problem := row.error or "; ".join(row.warnings):
            lines.append(f"- {_format_code(row.name)}: {_format_code(problem)}")
    return "\n".join(_iter_lines(conclusions, evidence, lines, True))


def _iter_lines(
    conclusions: Sequence[Conclusion], evidence: CaptureEvidence, capture_lines: Sequence[str], with_file: bool
) -> Iterator[str]:
    lead, *others = conclusions
    yield f"**{_format_title(lead)}**" + f" ({lead.confidence} confidence)" * (lead.cause != "none")
    yield ""
    yield _escape_text(f"{lead.message} {format_alternatives(lead)}".strip())
    yield ""
    if lead.fix:
        yield f"- Next: {_escape_text(lead.fix)}"
    if lead.waits:
        yield f"- Seen: {_format_evidence(lead, with_file)}"
    alarms = [conclusion for conclusion in others if conclusion.is_alarm]
    for conclusion in alarms[:MAX_DETAILED_ALARMS]:
        yield f"- Also {_format_title(conclusion)}: {_format_evidence(conclusion, with_file)}"
    if omitted := len(alarms[MAX_DETAILED_ALARMS:]):
        yield f"- Also {format_count(omitted, 'more warning')}"
    if shares := list_time_shares(evidence.services, evidence.groups):
        yield f"- Where the time went: {', '.join(f'{label} {share:.0%}' for label, share in shares)}"
    yield from capture_lines
    yield from ("", f"| {' | '.join(HEADER)} |", "|---" + "|--:" * (len(HEADER) - 1) + "|")
    for service in rank_services(evidence.services, conclusions)[:MAX_SERVICE_ROWS]:
        label = _format_code(format_service_label(service, LINE_WIDTH))
        yield f"| {' | '.join([label, *format_service_cells(service)])} |"


def _format_title(conclusion: Conclusion) -> str:
    return f"{SEVERITY_LABELS[conclusion.severity]}: {_escape_text(conclusion.title)}"


def _format_evidence(conclusion: Conclusion, with_file: bool) -> str:
    items = list_evidence(conclusion)
    if with_file and conclusion.waits:
        items.append(f"in {_format_code(conclusion.waits[0].file)}")
    if display_filter := format_conclusion_filter(conclusion):
        items.append(f"Wireshark: `{display_filter}`")
    return " · ".join(items)


def _escape_text(text: str) -> str:
    return MARKUP_PATTERN.sub(lambda match: match[1] or f"\\{match[0]}", escape_unprintable(text))


def _format_code(text: str) -> str:
    """Return a code span whose delimiter is longer than any run of backticks in `text` (CommonMark §6.1)."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    delimiter, padding = "`" * (longest + 1), " " * bool(longest)
    return f"{delimiter}{padding}{escape_unprintable(text)}{padding}{delimiter}"
