"""Reasons why a Wireshark flag differs from our label. See "TCP Analysis" in the Wireshark User's Guide."""

ANY_FLAG = "*"
RETRANSMISSION = "retransmit"  # common prefix of our retransmission labels

type LabelPair = tuple[str | None, str | None]  # (our label, Wireshark's flag); None means unlabelled

# The most specific entry applies.
DISAGREEMENT_REASONS: dict[LabelPair, str] = {
    ("capture_duplicate", ANY_FLAG): "The capture recorded this packet twice. Wireshark takes the copy for a packet of "
    "its own; `editcap -d` removes exact copies.",
    (RETRANSMISSION, "out_of_order"): "Wireshark goes by time: an old sequence number within one initial RTT of recent "
    "traffic (3 ms without a handshake) is out of order, and in a busy flow many retransmissions are that quick. We "
    "look at IP IDs, timestamps and what the ACKs asked for.",
    ("retransmit_fast", "retransmission"): "Wireshark says fast only within 20 ms of two or more duplicate ACKs, by "
    "its own count. That leaves out retransmissions after a partial ACK, RACK, and a capture far from the sender.",
    (RETRANSMISSION, "fast_retransmission"): "Wireshark says fast for any retransmission that comes within 20 ms of a "
    "second duplicate ACK. We follow the sender's state, and its timers.",
    (RETRANSMISSION, "keep_alive"): "Wireshark calls any segment of one byte, one byte back, a keep-alive. This byte "
    "had not been acknowledged, or the connection was not idle.",
    (RETRANSMISSION, None): "Wireshark sees a retransmission only if the capture holds higher bytes before it. The "
    "capture has no earlier copy of these; we infer one, lost before the capture point, from the silence and the IP "
    "IDs.",
    ("out_of_order", ANY_FLAG): "Wireshark goes by time alone, and takes an old sequence number that comes late for a "
    "retransmission. We found no earlier copy, and the IP ID, timestamp or timing puts it before those that overtook "
    "it.",
    ("zero_window_probe", "keep_alive"): "Linux probes a zero window with an empty segment one byte back, just like a "
    "keep-alive. Wireshark knows only probes that carry one new byte. The window tells them apart.",
    (None, "keep_alive"): "Wireshark calls any segment of one byte or none, one byte back, a keep-alive. We take it "
    "for part of another connection with the same ports, or for a FIN or an ACK sent again.",
    (None, "retransmission"): "Wireshark flags any segment that starts below the highest byte so far. We saw no data "
    "sent twice: it may be a repeated FIN or SYN without data, or belong to another connection with the same ports.",
    ("needless", None): "Wireshark says spurious only if the ACK for these bytes passed the capture point before the "
    "retransmission did. We also use what came later: DSACKs, timestamp echoes and ACKs that come too soon.",
    (None, "spurious_retransmission"): "The bytes had been acknowledged at the capture point. We found no spurious "
    "retransmission of data: it is a SYN, a FIN or a probe, or the frame has another label.",
    ("duplicate_ack", "window_update"): "It SACKs new data, so the sender counts it (RFC 6675 §2) although its window "
    "changed. Wireshark 4.0 calls any ACK with a new window an update.",
    ("duplicate_ack", None): "It SACKs new data, so the sender counts it (RFC 6675 §2). Wireshark counts an ACK only "
    "if it carries no data and repeats the ACK number before it.",
    (None, "duplicate_ack"): "It repeats the ACK before it, but reports no loss: no data was outstanding, or it "
    "answers a probe (RFC 5681 §2). Wireshark does not check that.",
    (None, "window_update"): "Wireshark flags any pure ACK that repeats a number with another window. We leave out one "
    "that carries SACK blocks, since it reports a gap.",
    ("window_full", None): "Wireshark compares the segment with the latest window at the capture point. We use the one "
    "that the sender had when it sent the segment.",
    (None, "window_full"): "Wireshark also flags a retransmission or a probe that ends at the window's edge, and uses "
    "the latest window at the capture point. We flag new data, by the window that the sender had.",
    ("capture_gap", None): "Wireshark flags an ACK only if it passes the highest byte captured. We also count SACKs, "
    "ACKs of holes below it, and ACKs of a direction that was not captured.",
    (None, "ack_lost_segment"): "The ACK passes the highest byte captured so far. We count no gap if only a SYN or FIN "
    "is missing, or if the data is there by its IP length, which Wireshark cuts to the frame's length.",
}
DEFAULT_REASON = "The two tools' rules differ here. `tcpforensics explain --frame N` gives our evidence."


def get_disagreement_reason(our_label: str | None, their_flag: str | None) -> str:
    family = RETRANSMISSION if our_label and our_label.startswith(RETRANSMISSION) else our_label
    keys = ((our_label, their_flag), (family, their_flag), (our_label, ANY_FLAG))
    return next((DISAGREEMENT_REASONS[key] for key in keys if key in DISAGREEMENT_REASONS), DEFAULT_REASON)
