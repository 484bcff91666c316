# cython: language_level=3
"""What one direction has outstanding, and how it ended. Times are as captured."""

from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native

MAX_CREDIT_DIFFERENCE_SHARE = 0.1  # record boundaries and framing vary a fixed window by less


class FlowProgress(Native):
    drain_time: float  # since when all data is acknowledged and the window open; 0 otherwise
    new_data_time: float
    flight_time: float  # of the first segment after the latest drain
    flight_frame: int
    flight_count: int
    credit_count: int  # times that sending resumed at once on a message from the peer
    even_credit_count: int  # those after about as many bytes as one of the two before
    syn_window: int
    keep_alive_count: int  # since the peer's latest packet
    keep_alive_frame: int  # the first of those
    keep_alive_time: float
    idle_s: float  # of the whole connection, directly before that segment
    stalled_seq: int  # SND.UNA at the latest retransmission
    stall_frame: int  # of the first retransmission at `stalled_seq`
    stall_time: float
    first_data_retransmit_time: float  # the latest, while nothing was acknowledged
    stall_count: int  # retransmissions since then
    gap_seq: int  # start of the oldest range that later data skipped, as long as it is unacknowledged
    gap_bytes: int
    gap_time: float
    gap_frame: int
    close_time: float  # of the first FIN or reset
    close_frame: int
    ttl: int  # of a recent packet that was no reset
    invalid_sack_count: int  # ACKs of this flow's data whose SACK blocks lie outside its sequence space
    invalid_sack_frame: int
    unscaled_window_count: int  # segments that exactly filled the peer's window, read without its scale
    unscaled_window_frame: int
    _credit_seq: int
    _credit_bytes: int
    _earlier_credit_bytes: int

    def record_credit(self, snd_max: int) -> None:
        sent_bytes = snd_max - self._credit_seq
        difference = min(abs(sent_bytes - self._credit_bytes), abs(sent_bytes - self._earlier_credit_bytes))
        self.credit_count += 1
        self.even_credit_count += difference <= MAX_CREDIT_DIFFERENCE_SHARE * sent_bytes
        self._credit_seq, self._credit_bytes, self._earlier_credit_bytes = snd_max, sent_bytes, self._credit_bytes

    def begin_flight(self, frame: int, time: float, idle_s: float) -> None:
        self.drain_time, self.flight_time, self.flight_frame, self.idle_s = 0.0, time, frame, idle_s
        self.flight_count += 1

    def record_retransmission(self, frame: int, time: float, snd_una: int) -> None:
        if snd_una != self.stalled_seq:
            self.stalled_seq, self.stall_frame, self.stall_time, self.stall_count = snd_una, frame, time, 0
        self.stall_count += 1
        if snd_una <= 1:
            self.first_data_retransmit_time = time

    def record_gap(self, frame: int, time: float, start: int, end: int, snd_una: int) -> None:
        if self.gap_seq + self.gap_bytes <= snd_una:
            self.gap_seq, self.gap_bytes, self.gap_time, self.gap_frame = start, end - start, time, frame

    def record_keep_alive(self, frame: int, time: float, peer_time: float) -> None:
        if peer_time >= self.keep_alive_time:
            self.keep_alive_count, self.keep_alive_frame, self.keep_alive_time = 0, frame, time
        self.keep_alive_count += 1

    def record_close(self, frame: int, time: float) -> None:
        if not self.close_frame:
            self.close_frame, self.close_time = frame, time


class Reset(Native):
    """A connection's first reset, and the state of the side in whose name it came."""

    frame: int
    time: float
    is_from_first: bool
    ttl: int
    host_ttl: int  # of that side's other packets; 0 if there were none
    host_packets: int  # those up to the reset
    follows_fin: bool  # of either side
    silence_s: float  # since the peer's latest data
    answers_data: bool  # it acknowledges that data
    outstanding_bytes: int  # unacknowledged, in both directions
    is_contradicted: bool  # that side later acknowledged or sent something new

    def __init__(self, segment: Segment, time: float) -> None:
        self.frame, self.time, self.ttl = segment.frame, time, segment.ttl


class IcmpError(Native):
    """The first ICMP error, other than "too big", that quoted a connection's packet."""

    frame: int
    time: float
    type_and_code: int
    source: bytes | None  # the address of the router or host that sent it

    def __init__(self, segment: Segment, time: float) -> None:
        self.frame, self.time, self.type_and_code = segment.frame, time, segment.icmp_type_and_code
        self.source = segment.payload_prefix
