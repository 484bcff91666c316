"""Explains the labels of one frame, and the conclusions that cite it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow_ids import get_stream
from tcpforensics.analysis.query import Query
from tcpforensics.common.source import Progress, Source
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.errors import InputError
from tcpforensics.export.conclusions import build_conclusion_record
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer, CaptureResult
from tcpforensics.pipeline.packet_iterator import PacketIterator
from tcpforensics.pipeline.scan import Scan
from tcpforensics.report.text.formatting import format_byte_range, format_frame_filter, format_paragraphs
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.timeseries.packets import view_columns
from tcpforensics.tools.cited_frames import find_citing_conclusions
from tcpforensics.tools.explain.labels import EVENT_DESCRIPTIONS, format_evidence
from tcpforensics.tools.explain.loss_explanation import EventRow, iter_event_rows, select_rows
from tcpforensics.tracking.event_kinds import EVENT_NAMES
from tcpforensics.tracking.recorder import EVENT_COLUMNS


@dataclass(frozen=True)
class FrameExplanation:
    frame: int
    stream: int | None  # None, like `src` and `dst`, for a cited DNS message or ICMP error
    src: str | None
    dst: str | None
    payload: tuple[int, int] | None  # relative sequence numbers
    events: list[EventRow]
    retransmission_frames: list[int]
    conclusions: list[Conclusion]

    def to_record(self) -> dict[str, object]:
        events = [{"event": EVENT_NAMES[event.kind], "evidence": format_evidence(event)} for event in self.events]
        identity = {"frame": self.frame, "stream": self.stream, "src": self.src, "dst": self.dst}
        labels = {"payload": self.payload, "events": events, "resent_in": self.retransmission_frames}
        return {**identity, **labels, "conclusions": list(map(build_conclusion_record, self.conclusions))}


def explain_frame(
    sources: Sequence[Source], query: Query, frame: int, progress: Progress | None = None
) -> tuple[Capture, FrameExplanation]:
    result, flow, payload = _scan_for_frame(sources, replace(query, events=True), frame, progress)
    capture, conclusions = result.capture, find_citing_conclusions(result.conclusions, frame)
    if frame > capture.facts.frames:
        raise InputError(f"there is no frame {frame}; the capture has {capture.facts.frames:,}")
    table = view_columns(capture.events, EVENT_COLUMNS)
    frame_events = list(iter_event_rows(select_rows(table, table["frame"] == frame)))
    if flow is None and frame_events:  # a capture duplicate or an ICMP message
        flow = frame_events[0].flow
    if flow is None or get_stream(flow) not in capture.endpoints:
        if conclusions:
            return capture, FrameExplanation(frame, None, None, None, None, [], [], conclusions)
        filter_hint = ", or the options leave it out" if query.has_filters else ""
        raise InputError(f"frame {frame} is not a readable TCP packet of a connection{filter_hint}")
    src, dst = capture.get_endpoints(flow)
    retransmission_frames = sorted(set(map(int, table["frame"][table["earlier_frame"] == frame])))
    return capture, FrameExplanation(
        frame, get_stream(flow), src, dst, payload, frame_events, retransmission_frames, conclusions
    )


def _scan_for_frame(
    sources: Sequence[Source], query: Query, frame: int, progress: Progress | None
) -> tuple[CaptureResult, int | None, tuple[int, int] | None]:
    """Return the analysis, the flow id of `frame`, and the sequence range of its payload."""
    flow = payload = None

    def read_packets(scan: Scan) -> None:
        nonlocal flow, payload
        packets = PacketIterator(scan.reader, scan.tracker)
        if packets.seek_frame(frame):
            flow = packets.flow.recorder.flow_id
            seq, length = packets.flow.unwrap_seq(packets.segment.seq), packets.segment.payload_len
            payload = (seq, seq + length) if length else None
        scan.tracker.process_input()  # later packets can still add labels to `frame`

    return CaptureAnalyzer("-", AnalysisRequest(query), RuleSet()).run(sources, progress, read_packets), flow, payload


def format_frame_explanation(frame: FrameExplanation) -> str:
    payload = format_byte_range(*frame.payload) if frame.payload else "no data"
    details = f" · {frame.src} → {frame.dst} · stream {frame.stream} · {payload}" if frame.src else ""
    parts = [f"Frame {frame.frame}{details}"]
    referenced_frames = [frame.frame, *frame.retransmission_frames]
    for event in frame.events:
        body = format_paragraphs(format_evidence(event), EVENT_DESCRIPTIONS[event.kind])
        parts.append(f"{EVENT_NAMES[event.kind]}\n{body}")
        referenced_frames += [event.earlier_frame, event.trigger_frame]
    for conclusion in frame.conclusions:
        body = format_paragraphs(conclusion.title, conclusion.message, conclusion.fix and f"Next: {conclusion.fix}")
        parts.append(f"Evidence for {conclusion.cause} ({conclusion.severity})\n{body}")
        referenced_frames += next(wait.frames for wait in conclusion.waits if frame.frame in wait.frames)
    if not frame.events and not frame.conclusions:
        parts.append("It has no label: nothing is unusual about it.")
    if frame.retransmission_frames:
        parts.append(f"It was retransmitted in frame {', '.join(map(str, frame.retransmission_frames))}.")
    if episode := max((event.episode for event in frame.events), default=0):
        parts.append(f"For the whole episode: --stream {frame.stream} --loss {episode}")
    return "\n\n".join([*parts, f"Wireshark filter:\n  {format_frame_filter(referenced_frames)}"])
