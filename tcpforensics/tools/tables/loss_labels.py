"""Labels duplicate ACKs and retransmissions twice: by the textbook's test, and as Wireshark 4.0 does."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tcpforensics.capture.flags import ACK, FIN, RST, SYN
from tcpforensics.tools.tables.frames import Frame
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD

type Row = dict[str, Any]

TRIPLE_DUPLICATE, TIMEOUT = "triple duplicate ACK", "timeout"
DUP_ACK, FAST_RETRANSMISSION, OUT_OF_ORDER = "Dup ACK", "Fast Retransmission", "Out-Of-Order"
# From `tcp_analyze_sequence_number` in Wireshark's packet-tcp.c.
WIRESHARK_DUPACK_THRESHOLD = 2
WIRESHARK_FAST_INTERVAL_NS = 20_000_000
WIRESHARK_DEFAULT_RTT_NS = 3_000_000


class LossLabels:
    """The rows of the sender's retransmissions and the receiver's duplicate ACKs, and the frames that fill rwnd."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        self.retransmissions: list[Row] = []
        self.duplicate_acks: list[Row] = []
        self.window_full_frames: list[int] = []
        self._duplicate_counts = Counter[int]()  # by ACK number
        self._wireshark_count = 0
        self._last_ack: Frame | None = None
        self._highest_seq = self._highest_time_ns = 0
        self._handshake_ns = _measure_handshake_ns(frames)
        for frame in frames:
            if frame.from_sender and frame.payload_bytes:
                self._on_data(frame)
            elif not frame.from_sender and frame.flags & (ACK | RST) == ACK:
                self._on_ack(frame)

    def _on_ack(self, frame: Frame) -> None:
        previous, self._last_ack = self._last_ack, frame
        if previous is None or frame.ack != previous.ack:
            self._wireshark_count = 0
        elif frame.is_pure_ack:
            label = "Window Update" if frame.window != previous.window else DUP_ACK if frame.window else "ZeroWindow"
            self._wireshark_count += label == DUP_ACK
            if frame.ack < self._highest_seq:  # RFC 5681 §2: data is outstanding
                self._duplicate_counts[frame.ack] += 1
            elif label != DUP_ACK:
                return
            number = self._duplicate_counts[frame.ack]
            row = {"frame": frame.number, "time_s": frame.time_ns / 1e9, "ack": frame.ack, "number": number}
            sacks = " ".join(f"{left}-{right}" for left, right in frame.sacks)
            self.duplicate_acks.append(row | {"sack": sacks, "wireshark": label})

    def _on_data(self, frame: Frame) -> None:
        ack = self._last_ack
        is_keep_alive = frame.payload_bytes == 1 and frame.end == self._highest_seq
        if frame.seq < self._highest_seq and not is_keep_alive:
            count = self._duplicate_counts[frame.seq]
            self.retransmissions.append({
                "frame": frame.number,
                "time_s": frame.time_ns / 1e9,
                "seq": frame.seq,
                "payload_bytes": frame.payload_bytes,
                "duplicate_acks": count,
                "textbook": TRIPLE_DUPLICATE if count >= DUPACK_THRESHOLD else TIMEOUT,
                "wireshark": self._label_as_wireshark(frame),
            })  # fmt: skip
            self._duplicate_counts[frame.seq] = 0 if count >= DUPACK_THRESHOLD else count  # one per three duplicates
        if ack and frame.end == ack.ack + ack.window and not frame.flags & (SYN | FIN | RST):
            self.window_full_frames.append(frame.number)
        if frame.end > self._highest_seq:
            self._highest_seq, self._highest_time_ns = frame.end, frame.time_ns

    def _label_as_wireshark(self, frame: Frame) -> str:
        if (ack := self._last_ack) is None:
            return "Retransmission"
        if frame.end <= ack.ack:
            return "Spurious Retransmission"
        since_ack_ns = frame.time_ns - ack.time_ns
        follows_duplicates = self._wireshark_count >= WIRESHARK_DUPACK_THRESHOLD
        if follows_duplicates and since_ack_ns < WIRESHARK_FAST_INTERVAL_NS and frame.seq == ack.ack:
            return FAST_RETRANSMISSION
        is_recent = frame.time_ns - self._highest_time_ns < self._handshake_ns
        return OUT_OF_ORDER if is_recent and frame.end != self._highest_seq else "Retransmission"


def _measure_handshake_ns(frames: Sequence[Frame]) -> int:
    """Return Wireshark's `initial_rtt`: from the last SYN to the first frame with only ACK set."""
    syn = None
    for frame in frames:
        if frame.flags & (SYN | ACK) == SYN:
            syn = frame
        elif frame.flags & (SYN | ACK) == ACK:
            return frame.time_ns - syn.time_ns if syn else WIRESHARK_DEFAULT_RTT_NS
    return WIRESHARK_DEFAULT_RTT_NS
