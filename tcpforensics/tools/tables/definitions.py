"""The name and definition of each value. Rubrics use these names, so none may equal a metric's."""

MAX_ROWS = 1000  # of a table in an answer key

TABLE_COLUMNS = frozendict(
    first_segments=(
        "frame", "seq", "seq_raw", "payload_bytes", "header_bytes",
        "sent_s", "ack_frame", "acked_s", "rtt_ms", "estimated_rtt_ms",
    ),
    first_exchanges=(
        "frame", "seq", "seq_raw", "ack", "ack_raw", "window_raw", "window_bytes",
        "ack_frame", "reply_seq_raw", "reply_ack_raw", "reply_window_raw", "reply_window_bytes",
    ),
    ack_steps=("frame", "time_s", "ack", "acked_bytes"),
    round_table=("round", "frame", "sent_s", "frames", "segments", "payload_bytes", "ack_frame"),
    retransmission_table=(
        "frame", "time_s", "seq", "payload_bytes", "duplicate_acks", "textbook", "wireshark", "tcpforensics",
    ),
    duplicate_ack_table=("frame", "time_s", "ack", "number", "sack", "wireshark"),
)  # fmt: skip
TABLE_COLUMNS |= frozendict(
    triple_duplicate_table=TABLE_COLUMNS["retransmission_table"],
    wireshark_fast_table=TABLE_COLUMNS["retransmission_table"],
    first_triple_acks=TABLE_COLUMNS["duplicate_ack_table"],
    wireshark_duplicate_acks=TABLE_COLUMNS["duplicate_ack_table"],
)

DEFINITIONS = frozendict(
    syn_seq_raw="The sequence number in the SYN's header. Its relative number is 0.",
    synack_seq_raw="The sequence number in the SYN-ACK's header. Its relative number is 0.",
    synack_ack_raw="The ACK number in the SYN-ACK's header: the SYN's sequence number plus 1.",
    synack_window_bytes="The window in the SYN-ACK, which is never scaled.",
    min_ack_window_bytes="The smallest scaled window in the receiver's ACKs after the handshake.",
    window_full_frames="Data frames that end exactly at the edge of the receive window.",
    acked_bytes="Payload that the receiver acknowledged.",
    median_ack_step_bytes="The median advance of the ACK number.",
    throughput_bps="Acknowledged payload, over the time from the first data frame to the last advance of the ACK.",
    tcp_throughput_bps="TCP headers and payload of all the sender's frames, from its first frame to the last ACK.",
    first_flight_segments="Wire segments sent before the first ACK of any kind. A short one counts as one.",
    retransmitted_frames="Data frames that start below the highest byte sent, keep-alives aside.",
    triple_duplicate_frames="Retransmitted frames whose sequence number three duplicate ACKs had asked for.",
    timeout_frames="All other retransmitted frames. The textbook calls them timeouts; most are not under SACK or RACK.",
    wireshark_retransmitted_frames="Data frames that Wireshark 4.0's `tcp.analysis.retransmission` matches.",
    wireshark_fast_frames="Data frames that Wireshark 4.0's `tcp.analysis.fast_retransmission` matches.",
    first_segments=(
        "Data frames as captured, without retransmissions. The ACK is the first that covers the last byte, and the RTT "
        "is the difference of the two capture times. EstimatedRTT starts at the first RTT, then takes 7/8 of itself "
        "and 1/8 of each RTT."
    ),
    first_exchanges="The header fields of each data frame, and of the first ACK that covers its last byte.",
    ack_steps="Each ACK that advances the ACK number, and by how many payload bytes.",
    round_table=(
        "A round ends at the ACK that covers its first segment. Segments are wire-sized, so an offloaded frame counts "
        "as several; a short one counts as one."
    ),
    retransmission_table=(
        "Data frames that start below the highest byte sent. The textbook's test asks for three earlier duplicate ACKs "
        "of that sequence number; beside it are Wireshark 4.0's label and the sender's own reason."
    ),
    duplicate_ack_table=(
        "Pure ACKs that repeat the ACK number. If the window changed, Wireshark 4.0 says Window Update."
    ),
    triple_duplicate_table="The retransmissions that pass the textbook's test.",
    wireshark_fast_table="The retransmissions that Wireshark 4.0 labels Fast Retransmission.",
    first_triple_acks="The first three duplicate ACKs of the first retransmission that passes the textbook's test.",
    wireshark_duplicate_acks="The ACKs that Wireshark 4.0's `tcp.analysis.duplicate_ack` matches.",
)
