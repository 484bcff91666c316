"""Explains one cwnd reduction for an ECN mark. Requires `Query.packets` and `Query.events`."""

import numpy as np
from msgspec import Struct

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow import cwnd_cycles, upstream_queue
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.units import format_count, format_milliseconds
from tcpforensics.report.text.formatting import format_frame_filter, format_paragraphs
from tcpforensics.timeseries.packets import get_events, is_cwnd_observable
from tcpforensics.tracking.event_kinds import ECN_CWR, ECN_ECHO, ECN_MARK


class EcnExplanation(Struct, frozen=True):
    """Windows are in segments."""

    number: int
    episodes: int
    stream: int
    src: str
    dst: str
    accurate_ecn: bool
    mark_frame: int | None  # None if the mark was set after the capture point
    echo_frame: int
    cwr_frame: int | None
    cwnd_before: float | None
    cwnd_after: float | None
    ignored: bool  # the flight stays level after this flow's marks
    end_frame: int | None  # None if the capture ends first, or a loss interrupts it
    duration_ms: float | None


def count_ecn_episodes(flow: FlowResult) -> int:
    return sum(episode.kind == ECN_ECHO for episode in flow.episodes)


def explain_ecn(capture: Capture, flow: FlowResult, number: int) -> EcnExplanation:
    """Explain ECN episode `number`, from 1 to `count_ecn_episodes(flow)`."""
    episodes = [episode for episode in flow.episodes if episode.kind == ECN_ECHO]
    episode, events = episodes[number - 1], get_events(capture, flow)
    previous_frame = episodes[number - 2].first_frame if number > 1 else 0
    next_frame = episodes[number].first_frame if number < len(episodes) else np.inf

    def find_frames(kind: int, after: float, before: float) -> list[int]:
        frames = events["frame"][(events["flow"] == flow.id) & (events["kind"] == kind)]
        return [int(frame) for frame in frames[(frames > after) & (frames < before)]]

    acked_marks = events["frame"][(events["kind"] == ECN_MARK) & (events["seq"] < episode.missing_start)]
    marks = [frame for frame in find_frames(ECN_MARK, previous_frame, episode.first_frame) if frame in acked_marks]
    is_visible = is_cwnd_observable(flow, np.array([episode.start]))[0] and not upstream_queue.is_flight_hidden(flow)
    return EcnExplanation(
        number=number,
        episodes=len(episodes),
        stream=flow.stream,
        src=flow.src,
        dst=flow.dst,
        accurate_ecn=flow.connection.handshake.accurate_ecn,
        mark_frame=marks[-1] if marks else None,
        echo_frame=episode.first_frame,
        cwr_frame=next(iter(find_frames(ECN_CWR, episode.first_frame, next_frame)), None),
        cwnd_before=episode.cwnd_before or None if is_visible else None,
        cwnd_after=episode.cwnd_after or None if is_visible else None,
        ignored=cwnd_cycles.is_ecn_ignored(flow),
        end_frame=episode.last_frame if episode.finished else None,
        duration_ms=1000 * (episode.end - episode.start) if episode.finished else None,
    )


def format_ecn_explanation(ecn: EcnExplanation) -> str:
    where = (
        f"Frame {ecn.mark_frame} carries it." if ecn.mark_frame else "The marked packet passed the capture point first."
    )
    mark = "A router's queue was filling, so it set Congestion Experienced on a packet instead of dropping it"
    if ecn.accurate_ecn:
        echo = "raises the count of marks in its ACE field (Accurate ECN, RFC 9768 §3.2.2)."
    else:
        echo = "has the ECE flag, which the receiver repeats until it sees CWR (RFC 3168 §6.1.3)."
    cwr = f"Frame {ecn.cwr_frame} has the CWR flag: the sender has seen the report." if ecn.cwr_frame else ""
    sections = {
        "The mark": format_paragraphs(f"{mark} (RFC 3168 §5). {where}"),
        "How the receiver reported it": format_paragraphs(f"Frame {ecn.echo_frame} {echo}", cwr),
        "What cwnd did": format_paragraphs(_format_cwnd(ecn), _format_end(ecn)),
        "Wireshark filter:": f"  {format_ecn_filter(ecn)}",
    }
    title = f"ECN episode {ecn.number} of {ecn.episodes:,} · {ecn.src} → {ecn.dst} · stream {ecn.stream}"
    return "\n\n".join([title, *(f"{heading}\n{body}" for heading, body in sections.items())])


def format_ecn_filter(ecn: EcnExplanation) -> str:
    return format_frame_filter([ecn.mark_frame, ecn.echo_frame, ecn.cwr_frame, ecn.end_frame])


def _format_cwnd(ecn: EcnExplanation) -> str:
    if ecn.ignored:
        return "Nothing: the data in flight stays level after this flow's marks, so its algorithm ignores them."
    rule = "A sender reduces cwnd once per window, as for a loss, but retransmits nothing (RFC 3168 §6.1.2)."
    if ecn.cwnd_before is None or ecn.cwnd_after is None:
        return f"{rule} The capture does not show by how much."
    before, factor = format_count(round(ecn.cwnd_before), "segment"), ecn.cwnd_after / ecn.cwnd_before
    return f"{rule} It went from about {before} to {round(ecn.cwnd_after):,}, a factor of {factor:.2f}."


def _format_end(ecn: EcnExplanation) -> str:
    if ecn.duration_ms is None:
        return "A loss, or the end of the capture, comes before that window is ACKed."
    return f"Frame {ecn.end_frame} ACKs that window, {format_milliseconds(ecn.duration_ms)} later."
