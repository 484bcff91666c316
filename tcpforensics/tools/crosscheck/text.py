"""Formats a `CrosscheckResult` as plain text."""

from tcpforensics.common.units import format_count
from tcpforensics.report.text.formatting import format_frame_filter, format_paragraphs
from tcpforensics.tools.crosscheck.comparison import CrosscheckResult, LabelDisagreement


def format_crosscheck_result(name: str, result: CrosscheckResult) -> str:
    title = f"{name} · {format_count(result.frames, 'frame')} · against tshark {result.tshark}"
    rows = [
        f"{row.label:26}{row.both:>10,}{row.only_ours:>12,}{row.only_wireshark:>16,}"
        for row in result.agreement
        if row.both or row.only_ours or row.only_wireshark
    ]
    if not rows:
        return f"{title}\n\nNeither tool labels any frame."
    table = "\n".join([f"{'frames labelled':26}{'both':>10}{'only ours':>12}{'only Wireshark':>16}", *rows])
    sections = list(map(_format_disagreement, result.disagreements)) or ["The two agree on every frame."]
    return "\n\n".join([title, table, *sections])


def _format_disagreement(entry: LabelDisagreement) -> str:
    heading = f"We say {entry.ours or 'nothing'}, Wireshark says {entry.wireshark or 'nothing'}"
    evidence = f"Frame {entry.frames[0]}: {entry.evidence}" if entry.evidence else ""
    body = format_paragraphs(entry.reason, evidence)
    return f"{heading}: {format_count(entry.count, 'frame')}\n{body}\n  {format_frame_filter(entry.frames)}"
