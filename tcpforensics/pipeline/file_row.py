"""The one-line result of a file in a multi-file run."""

from typing import NamedTuple

from tcpforensics.pipeline.capture_analyzer import CaptureResult


class FileRow(NamedTuple):
    """Use `build_file_row`, or `FileRow(name, error=...)` for an unreadable file."""

    name: str
    frames: int = 0
    connections: int = 0
    title: str = ""  # of the first conclusion
    severity: str = "info"
    warnings: tuple[str, ...] = ()
    is_incomplete: bool = False
    error: str = ""


def build_file_row(name: str, result: CaptureResult) -> FileRow:
    capture, lead = result.capture, result.conclusions[0]
    title, severity = lead.title, lead.severity
    if not result.summary.evidence.services:
        title, severity = "no matching flow" if capture.connections else "no TCP", "info"
    facts = capture.facts
    return FileRow(name, facts.frames, capture.connections, title, severity, (*capture.warnings,), facts.is_incomplete)
