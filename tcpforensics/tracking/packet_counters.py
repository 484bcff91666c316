# cython: language_level=3
"""Per-direction packet counters, as in tcptrace."""

from tcpforensics.capture.flags import ACK, FIN, PSH, RST, SYN, URG
from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ


class PacketCounters(Native):
    packets: int
    first_frame: int
    first_time: float
    last_time: float
    max_idle_s: float
    acks: int
    pure_acks: int
    sacks: int
    dsacks: int
    max_sack_blocks: int
    syns: int
    fins: int
    resets: int
    urg_packets: int
    psh_packets: int
    truncated_options: int
    data_packets: int
    data_bytes: int
    truncated_packets: int
    truncated_bytes: int
    min_payload: int
    max_payload: int
    first_data_time: float
    last_data_time: float
    header_bytes: int  # of the latest data packet, link layer included
    ip_header_bytes: int
    window_samples: int
    min_window: int  # excludes zero windows
    max_window: int
    window_sum: float

    def __init__(self) -> None:
        self.min_payload = self.min_window = UNSET_SEQ

    def count_segment(self, segment: Segment, time: float) -> None:
        flags = segment.flags
        if self.packets:
            self.max_idle_s = max(self.max_idle_s, time - self.last_time)
            self.last_time = max(self.last_time, time)
        else:
            self.first_frame, self.first_time, self.last_time = segment.frame, time, time
        self.packets += 1
        self.acks += flags & ACK != 0
        self.truncated_options += segment.options_truncated
        if flags & (SYN | FIN | RST | URG):
            self.syns += flags & SYN != 0
            self.fins += flags & FIN != 0
            self.resets += flags & RST != 0
            self.urg_packets += flags & URG != 0
        elif not segment.payload_len:
            self.pure_acks += flags & ACK != 0
        if segment.sack_count:
            self.sacks += 1
            self.max_sack_blocks = max(self.max_sack_blocks, segment.sack_count)
        if segment.payload_len:
            self._count_data(segment, time)

    def count_window(self, window: int) -> None:
        self.window_samples += 1
        self.window_sum += window
        self.max_window = max(self.max_window, window)
        if window:
            self.min_window = min(self.min_window, window)

    def _count_data(self, segment: Segment, time: float) -> None:
        if not self.data_packets:
            self.first_data_time = time
        self.last_data_time = time
        self.data_packets += 1
        self.data_bytes += segment.payload_len
        self.psh_packets += segment.flags & PSH != 0
        self.truncated_packets += segment.captured_len < segment.payload_len
        self.truncated_bytes += segment.payload_len - segment.captured_len
        self.min_payload = min(self.min_payload, segment.payload_len)
        self.max_payload = max(self.max_payload, segment.payload_len)
        self.header_bytes, self.ip_header_bytes = segment.header_bytes, segment.ip_header_bytes
