"""Event descriptions and evidence strings shared by `explain --frame`, `annotate` and `crosscheck`."""

from tcpforensics.common.units import format_count, format_duration
from tcpforensics.report.text.formatting import format_byte_range
from tcpforensics.tools.explain.loss_explanation import EventRow
from tcpforensics.tracking import event_kinds as kinds

EVENT_DESCRIPTIONS = {
    kinds.FAST_RETRANSMIT: "ACKs showed that the segment was missing, so the sender repeated it without waiting for "
    "its timer (RFC 5681 §3.2, RFC 8985). It costs a smaller cwnd, but no silence.",
    kinds.RTO_RETRANSMIT: "No ACK acknowledged new data, so the retransmission timer fired (RFC 6298 §5). It costs the "
    "silence, and cwnd starts again from one segment.",
    kinds.POST_RTO_RETRANSMIT: "After a timeout the sender takes all outstanding data for lost, and repeats it in slow "
    "start (RFC 5681 §3.1). No further timer fired.",
    kinds.TAIL_LOSS_PROBE: "Nothing followed that could bring duplicate ACKs, so after about two round trips the "
    "sender repeated its last segment to trigger an ACK (RFC 8985 §7).",
    kinds.SYN_RETRANSMIT: "The SYN or SYN-ACK got no answer in time. It, or its answer, was lost or filtered.",
    kinds.UNKNOWN_RETRANSMIT: "These bytes were sent before, but the capture does not hold the ACKs or the silence "
    "that would show why. Capture both directions, at the sender.",
    kinds.OUT_OF_ORDER: "The path delayed this segment, and later ones passed it. Its IP ID, timestamp or timing shows "
    "that it is not a retransmission.",
    kinds.SPURIOUS_RETRANSMIT: "The sender mistook a delay, reordering or a lost ACK for loss. A DSACK, an older "
    "timestamp echo or an ACK that came too soon gives that away (RFC 2883, RFC 3522).",
    kinds.DUPLICATE_ACK: "A later segment arrived while this byte was missing. An ACK counts if it repeats the last "
    "one (RFC 5681 §2) or SACKs new data (RFC 6675 §2); three of them set off a fast retransmit.",
    kinds.ZERO_WINDOW: "The receive buffer is full because the application has not read it. The other side must stop.",
    kinds.ZERO_WINDOW_PROBE: "The window is zero, and the sender checks that it has not missed a window update (RFC "
    "9293 §3.8.6.1).",
    kinds.WINDOW_FULL: "The sender must now wait for an ACK, whatever the path could carry.",
    kinds.KEEP_ALIVE: "An idle side checks that its peer is still there (RFC 9293 §3.8.4). It is harmless.",
    kinds.WINDOW_UPDATE: "The application read some data, or the buffer was resized. It reports no loss.",
    kinds.PATH_MTU_RETRANSMIT: "A router reported that the packet was too big, so the sender repeated the data in "
    "smaller segments (RFC 1191). It is no loss, and cwnd stays.",
    kinds.ECN_MARK: "A router's queue was filling, and it marked the packet instead of dropping it (RFC 3168 §5).",
    kinds.ECN_ECHO: "The receiver repeats this until the sender has reduced its cwnd (RFC 3168 §6.1.3).",
    kinds.ECN_CWR: "It reacted to a mark as it would to a loss, but has nothing to retransmit (RFC 3168 §6.1.2).",
    kinds.RESET: "The port is closed, an application gave up, or a middlebox cut the connection.",
    kinds.CAPTURE_GAP: "The data arrived, so this is no network loss: the capture dropped it, or it went another way.",
    kinds.CAPTURE_DUPLICATE: "A mirror port, a bridge or `-i any` recorded one packet twice. The copy is ignored.",
    kinds.ICMP_TOO_BIG: "A link on the path carries only smaller packets, and the sender should shrink its own (RFC "
    "1191).",
    kinds.ACKED_OUT_OF_ORDER: "The gap closed too soon for a retransmission, so the path reordered the segments.",
}
STATIC_EVIDENCE = {
    kinds.ZERO_WINDOW: "It advertises a window of 0.",
    kinds.ZERO_WINDOW_PROBE: "It asks whether the window has opened.",
    kinds.WINDOW_FULL: "It fills the receiver's window.",
    kinds.KEEP_ALIVE: "It repeats the last sequence number on an idle connection.",
    kinds.WINDOW_UPDATE: "It changes only the window.",
    kinds.ECN_MARK: "A router marked it Congestion Experienced.",
    kinds.ECN_ECHO: "It tells the sender of a congestion mark.",
    kinds.ECN_CWR: "The sender says that it has reduced its cwnd.",
    kinds.RESET: "It aborts the connection.",
    kinds.CAPTURE_DUPLICATE: "It is a second recording of the same packet.",
    kinds.ACKED_OUT_OF_ORDER: "It covers a segment that arrived after later ones, and was not retransmitted.",
}


def format_evidence(event: EventRow) -> str:
    kind = event.kind
    if kind == kinds.DUPLICATE_ACK:
        return f"It is duplicate {event.duplicate_acks} of the ACK that asks for byte {event.seq}."
    if kind in STATIC_EVIDENCE:
        return STATIC_EVIDENCE[kind]
    if kind == kinds.SPURIOUS_RETRANSMIT:
        proof = f", as frame {event.trigger_frame} shows" if event.trigger_frame else ""
        return f"An earlier copy had arrived{proof}."
    byte_range = format_byte_range(event.seq, event.seq + event.length)
    if kind == kinds.OUT_OF_ORDER:
        return f"It is the first copy of {byte_range}, overtaken by later bytes."
    if kind == kinds.CAPTURE_GAP:
        return f"It acknowledges {format_count(event.length, 'byte')} that the capture does not hold."
    if kind == kinds.ICMP_TOO_BIG:
        return "A router refuses a large packet" + (f"; its MTU is {event.length}." if event.length else ".")
    if kind == kinds.SYN_RETRANSMIT:
        earlier = f"that of frame {event.earlier_frame}" if event.earlier_frame else "an earlier one"
        return f"This SYN repeats {earlier}" + (f", {format_duration(event.delay)} later." if event.delay >= 0 else ".")
    earlier = f"last seen in frame {event.earlier_frame}" if event.earlier_frame else "whose earlier copy is not here"
    episode = f" Loss episode {event.episode}." if event.episode else ""
    return f"It repeats {byte_range}, {earlier}.{_format_trigger(event)}{episode}"


def _format_trigger(event: EventRow) -> str:
    if not event.trigger_frame or event.delay < 0:
        return ""
    if event.kind in (kinds.RTO_RETRANSMIT, kinds.TAIL_LOSS_PROBE):
        return f" It came {format_duration(event.delay)} after frame {event.trigger_frame} started the timer."
    dupacks = f", with {format_count(event.duplicate_acks, 'duplicate ACK')} by then" * (event.duplicate_acks > 0)
    return f" It came {format_duration(event.delay)} after the ACK in frame {event.trigger_frame}{dupacks}."
