"""Event kinds. Plain integers, so that compiled modules compare them in C."""

# Retransmissions come first, so `kind <= UNKNOWN_RETRANSMIT` identifies them.
FAST_RETRANSMIT = 0
RTO_RETRANSMIT = 1
POST_RTO_RETRANSMIT = 2
TAIL_LOSS_PROBE = 3
SYN_RETRANSMIT = 4
PATH_MTU_RETRANSMIT = 5
UNKNOWN_RETRANSMIT = 6
OUT_OF_ORDER = 7
SPURIOUS_RETRANSMIT = 8
DUPLICATE_ACK = 9
ZERO_WINDOW = 10
ZERO_WINDOW_PROBE = 11
WINDOW_FULL = 12
KEEP_ALIVE = 13
WINDOW_UPDATE = 14
ECN_MARK = 15
ECN_ECHO = 16
ECN_CWR = 17
RESET = 18
CAPTURE_GAP = 19
CAPTURE_DUPLICATE = 20
ICMP_TOO_BIG = 21
ACKED_OUT_OF_ORDER = 22

EVENT_NAMES = (
    "retransmit_fast",
    "retransmit_timeout",
    "retransmit_after_timeout",
    "retransmit_tail_probe",
    "retransmit_handshake",
    "retransmit_path_mtu",
    "retransmit_unknown",
    "out_of_order",
    "needless",
    "duplicate_ack",
    "zero_window",
    "zero_window_probe",
    "window_full",
    "keep_alive",
    "window_update",
    "ecn_mark",
    "ecn_echo",
    "ecn_window_reduced",
    "reset",
    "capture_gap",
    "capture_duplicate",
    "icmp_too_big",
    "acked_out_of_order",
)

NEW_DATA = -1  # sentinel retransmission kind for a first transmission
