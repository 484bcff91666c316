"""Formats one loss episode as plain text."""

from collections import Counter

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.cwnd_cycles import MAX_KEPT_REDUCTION
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.units import format_count
from tcpforensics.common.units import format_milliseconds as format_ms
from tcpforensics.report.text.formatting import format_byte_range, format_frame_filter, format_list, format_paragraphs
from tcpforensics.tools.explain.loss_explanation import DuplicateAck, LossExplanation
from tcpforensics.tools.explain.timer_explanation import format_timer
from tcpforensics.tracking.event_kinds import EVENT_NAMES, SYN_RETRANSMIT, UNKNOWN_RETRANSMIT
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD

MAX_LISTED_DUPACKS = 8  # shows the SACK block growing; a large window produces hundreds
MAX_LISTED_RETRANSMISSIONS = 6  # about one line
MIN_SENDER_SIDE_RTT_MS = 0.5  # smaller values are host processing time

REASON_TEMPLATES = {
    "three_duplicates": "a fast retransmit: three duplicate ACKs mean that a segment is lost, not just late (RFC 5681 "
    "§3.2).",
    "three_sacked": "a fast retransmit. The sender had only {had}, but SACK showed three segments beyond the gap, "
    "which counts the same (RFC 6675 §4).",
    "rack": "a fast retransmit, before a third duplicate ACK: the sender had only {had}. That is RACK: a later segment "
    "had arrived and this one was overdue (RFC 8985 §6.2).",
    "early_retransmit": "a fast retransmit, before a third duplicate ACK: the sender had only {had}. Senders lower the "
    "threshold when too little is in flight to bring three (RFC 5827).",
    "sack_in_recovery": "a fast retransmit. The lost segment was sent after the previous recovery began, so it is a "
    "new congestion event (RFC 5681 §4.3).",
    "retransmit_fast": "a fast retransmit: earlier ACKs had shown the gap.",
    "retransmit_timeout": "a timeout: no ACK acknowledged new data, so the retransmission timer fired (RFC 6298 §5).",
    "retransmit_after_timeout": "part of the recovery after a timeout, which takes all outstanding data for lost.",
    "retransmit_tail_probe": "a tail loss probe: nothing followed that could bring duplicate ACKs, so after about two "
    "round trips the sender repeated its last segment to trigger an ACK (RFC 8985 §7).",
}
TIMER_REASONS = ("retransmit_timeout", "retransmit_tail_probe")
WIRESHARK_LABELS = {"advance": "plain ACK", "window_update": "Window Update", "data": "data", "unknown": "?"}
WIRESHARK_EXCLUSIONS = {
    "advance": "an ACK that also moves the ACK number",
    "window_update": "an ACK whose window changed (later versions count it)",
    "data": "an ACK that carries data",
}


def format_loss_explanation(loss: LossExplanation, list_all: bool = False) -> str:
    """Format `loss`. `list_all` disables the limits on listed duplicate ACKs and retransmissions."""
    sections = {
        "What went missing": format_paragraphs(_format_missing_segment(loss)),
        "How the receiver reported it": "\n".join(_format_dupacks(loss, list_all)),
        "The retransmission": format_paragraphs(_format_retransmission(loss), _format_delay(loss), _format_rtt(loss)),
        "The timer": format_timer(loss.timer, loss.undone) if loss.timer else "",
        "What cwnd did": format_paragraphs(_format_cwnd(loss)),
        "The end of recovery": format_paragraphs(_format_later_retransmissions(loss, list_all), _format_end(loss)),
        "Wireshark filter:": f"  {format_loss_filter(loss)}",
    }
    title = f"Loss {loss.number} of {loss.episode_count:,} · {loss.src} → {loss.dst} · stream {loss.stream}"
    return "\n\n".join([title, *(f"{heading}\n{body}" for heading, body in sections.items() if body)])


def format_no_loss(capture: Capture, flow: FlowResult) -> str:
    """Report that `flow` has no loss episode, and suggest other options."""
    lines = [f"{flow.src} → {flow.dst} (stream {flow.stream}) has no loss episode."]
    for kind, subject in ((SYN_RETRANSMIT, "a SYN"), (UNKNOWN_RETRANSMIT, "unknown trigger")):
        if frames := flow.find_evidence_frames(EVENT_NAMES[kind]):
            lines.append(f"There is a retransmission of {subject}: see --frame {frames[0]}.")
    if any(episode.number for episode in flow.get_reverse_flow().episodes):
        lines.append("Its other direction has one: see --reverse.")
    if capture.connections > 1:
        lines.append("--stream N selects another; `tcpforensics events --event retransmit` lists retransmissions.")
    return "\n".join([*lines, "", f"Wireshark filter:\n  tcp.stream == {flow.stream}"])


def format_loss_filter(loss: LossExplanation) -> str:
    dupack_frames = [ack.frame for ack in loss.duplicate_acks[:DUPACK_THRESHOLD]]
    recovery_frames = [loss.trigger_frame, loss.retransmission.frame, loss.retransmission.spurious_evidence_frame]
    return format_frame_filter([loss.original_frame, loss.gap_frame, *dupack_frames, *recovery_frames, loss.end_frame])


def _format_missing_segment(loss: LossExplanation) -> str:
    start, end = loss.missing_start, loss.missing_end
    subject = f"The segment with {format_byte_range(start, end)} ({format_count(end - start, 'byte')})"
    if evidence_frame := loss.retransmission.spurious_evidence_frame:
        original = f" It was first sent in frame {loss.original_frame}." if loss.original_frame else ""
        evidence = f"frame {evidence_frame} shows that it had arrived: it was late, or its ACK was"
        return f"Nothing, as it turned out. {subject} was presumed lost, but {evidence}.{original}"
    if loss.original_frame:
        outcome = "was lost after it" if loss.duplicate_acks else "got no ACK: it was lost after it, or its ACK was"
        text = f"{subject} passed the capture point in frame {loss.original_frame} and {outcome}."
    else:
        gap = f" Frame {loss.gap_frame} is the first to skip over it." if loss.gap_frame else ""
        text = f"{subject} is not captured until its retransmission: it was lost before the capture point.{gap}"
    return text + (" The bottleneck's queue was full at the time." if loss.queue_full else "")


def _format_dupacks(loss: LossExplanation, list_all: bool) -> list[str]:
    acks = loss.duplicate_acks
    if loss.reason == "sack_in_recovery":
        return [format_paragraphs("SACK blocks showed this gap while the previous loss was still being repaired.")]
    if not acks:
        return [format_paragraphs("No duplicate ACK reached the sender before the retransmission.")]
    listed = acks if list_all or len(acks) <= MAX_LISTED_DUPACKS + 1 else acks[:MAX_LISTED_DUPACKS]
    is_different = any(ack.wireshark_number != ack.number and ack.wireshark != "unknown" for ack in listed)
    lines = [
        format_paragraphs(f"Each later segment triggered a duplicate ACK, which asks again for byte {acks[0].ack}."),
        f"  {'dupACK':>6} {'frame':>8} {'time (s)':>11}  {'in Wireshark   ' if is_different else ''}SACK edges",
        *(_format_dupack_row(ack, is_different) for ack in listed),
    ]
    if omitted := len(acks) - len(listed):
        lines.append(f"  and {omitted:,} more, up to frame {acks[-1].frame} (`explain --all` lists them)")
    exclusions = [text for label, text in WIRESHARK_EXCLUSIONS.items() if any(ack.wireshark == label for ack in listed)]
    if is_different and exclusions:
        note = "The sender counts every ACK that SACKs new data (RFC 6675 §2). Wireshark 4.0 does not count"
        lines.append(format_paragraphs(f"{note} {' or '.join(exclusions)}, so its numbers differ."))
    return lines


def _format_dupack_row(ack: DuplicateAck, with_wireshark: bool) -> str:
    edges = " ".join(f"{left}–{right}" for left, right in ack.sacks) or "none"
    ack_label = f"Dup ACK #{ack.wireshark_number}" if ack.wireshark_number else WIRESHARK_LABELS[ack.wireshark]
    return f"  {ack.number:>6} {ack.frame:>8} {ack.time:>11.6f}  {ack_label.ljust(15) if with_wireshark else ''}{edges}"


def _format_retransmission(loss: LossExplanation) -> str:
    reason = REASON_TEMPLATES[loss.reason].format(had=format_count(loss.dupack_count, "duplicate ACK"))
    return f"Frame {loss.retransmission.frame}, at {loss.retransmission.time:.6f} s, is {reason}"


def _format_delay(loss: LossExplanation) -> str:
    delay_ms, rtt_ms = loss.trigger_delay_ms, loss.rtt_to_sender_ms
    if loss.reason in TIMER_REASONS:
        timer = f"frame {loss.trigger_frame}, which started the timer"
        return f"It came {format_ms(delay_ms)} after {timer}." if delay_ms else ""
    if loss.third_dupack_delay_ms is not None:
        frame = loss.duplicate_acks[DUPACK_THRESHOLD - 1].frame
        text = f"It came {format_ms(loss.third_dupack_delay_ms)} after the third duplicate ACK (frame {frame})"
        if loss.dupack_count < DUPACK_THRESHOLD:
            rtt_note = f": the way there and back takes {format_ms(rtt_ms)}" if rtt_ms else ""
            return f"{text}, which had not yet reached the sender{rtt_note}."
        return f"{text}. {_format_sender_side_rtt(rtt_ms, loss.third_dupack_delay_ms)}"
    if delay_ms is None:
        return ""
    text = f"It came {format_ms(delay_ms)} after the latest ACK (frame {loss.trigger_frame})"
    return f"{text}. {_format_sender_side_rtt(rtt_ms, delay_ms)}"


def _format_sender_side_rtt(rtt_ms: float | None, delay_ms: float) -> str:
    if rtt_ms is None:
        return "The capture does not show how far away the sender is, so part of that may be propagation delay."
    if rtt_ms < MIN_SENDER_SIDE_RTT_MS:
        return "The capture was taken at the sender, so none of that is propagation delay."
    if rtt_ms >= delay_ms:
        return "All of that is only the capture's position: the way from the capture point to the sender and back."
    return (
        f"Of that, {format_ms(rtt_ms)} ({rtt_ms / delay_ms:.0%}) is only the capture's position: the way from the "
        f"capture point to the sender and back. The other {format_ms(delay_ms - rtt_ms)} is sender or queueing delay."
    )


def _format_rtt(loss: LossExplanation) -> str:
    if loss.base_rtt_ms is None or loss.wireshark_rtt_ms is None:
        return ""
    text = f"The path's base RTT is {format_ms(loss.base_rtt_ms)}"
    text += f", and the RTT at this loss was {format_ms(loss.rtt_at_loss_ms)}." if loss.rtt_at_loss_ms else "."
    if loss.base_rtt_ms - loss.wireshark_rtt_ms < MIN_SENDER_SIDE_RTT_MS:
        return text
    scope = "it times only the way from the capture point to the receiver and back"
    return f"{text} Wireshark shows a base of {format_ms(loss.wireshark_rtt_ms)}: {scope}."


def _format_cwnd(loss: LossExplanation) -> str:
    before, after = loss.cwnd_before, loss.cwnd_after
    if loss.undone and before and after and after < MAX_KEPT_REDUCTION * before:
        return f"The retransmission was spurious, yet cwnd fell from {before:.0f} segments to {after:.0f}."
    if loss.undone:
        return "The retransmission was spurious, so a sender that detects it (RFC 3522, RFC 3708) restores its cwnd."
    from_clause = f" from about {format_count(round(before), 'segment')}" if before else ""
    if loss.timeouts:
        return f"A timeout cuts cwnd{from_clause} to one segment, and slow start begins again (RFC 5681 §3.1)."
    if before is None:
        return "The capture cannot show it: something other than cwnd limited the data in flight just then."
    if after is None:
        return f"It was about {format_count(round(before), 'segment')}. Too little data followed to show its new size."
    verb = "fell" if round(after) < round(before) else "went"
    return f"It {verb}{from_clause} to {round(after):,}, a factor of {after / before:.2f}, as the data in flight shows."


def _format_later_retransmissions(loss: LossExplanation, list_all: bool) -> str:
    others = [other for other in loss.retransmissions if other != loss.retransmission]
    if not others:
        return ""
    type_counts = Counter(other.event.removeprefix("retransmit_").replace("_", " ") for other in others)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in type_counts.items())
    frames = format_list([other.frame for other in others], None if list_all else MAX_LISTED_RETRANSMISSIONS)
    spurious = sum(other.spurious_evidence_frame is not None for other in others)
    text = f"The episode has {format_count(len(others), 'other retransmission')} ({kinds}): frame"
    return f"{text}{'s' * (len(others) > 1)} {frames}." + (f" {spurious:,} proved spurious." if spurious else "")


def _format_end(loss: LossExplanation) -> str:
    if loss.recovery_ms is None:
        return "The capture ends before this recovery does."
    outcome = "shows that the recovery was spurious" if loss.undone else "ACKs all that was outstanding"
    partial = f", after {format_count(loss.partial_acks, 'partial ACK')}" if loss.partial_acks else ""
    return f"Frame {loss.end_frame} {outcome}{partial}. Recovery took {format_ms(loss.recovery_ms)} at the sender."
