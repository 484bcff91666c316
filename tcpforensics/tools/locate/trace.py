# cython: language_level=3
"""Stores each flow's packet headers as packed rows of 64-bit words."""

from array import array

from tcpforensics.capture.flags import ABSENT, ACK, FIN, RST, SYN
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.native import Int64View, Native
from tcpforensics.pipeline.packet_iterator import PacketIterator
from tcpforensics.tracking.flow import Flow

# Word indices within a row. Sequence and ACK numbers are relative. A pure ACK has only the first two words.
TIME_WORD = 0  # nanoseconds since the first frame
SEQ_WORD = 1  # first sequence number; for a pure ACK, the ACK number
LENGTH_FRAME_WORD = 2  # length << 32 | frame
ACK_NUMBER_WORD = 3  # 0 without the ACK flag
TIMESTAMPS_WORD = 4  # (TSval + 1) << 30 | low 30 bits of TSecr, which is used only for matching
BIT_FIELDS_WORD = 5  # MSS << 27 | (IP ID + 1) << 10 | TTL << 2 | ECN
WORDS_PER_SEGMENT = 6
WORDS_PER_ACK = 2
LOW_30_BITS = (1 << 30) - 1
LOW_31_BITS = (1 << 31) - 1


class TraceRows(Native):
    """A view of one `FlowTrace` array in the first capture's sequence space and clock rate.

    `seq_offset` is added to each sequence number. `clock_rate_ratio` is this capture's clock rate / the first's.
    """

    size: int
    _words: Int64View
    _words_per_row: int
    _seq_offset: int
    _clock_rate_ratio: float

    def __init__(self, words: array[int], words_per_row: int, seq_offset: int, clock_rate_ratio: float) -> None:
        self._words_per_row, self._seq_offset, self._clock_rate_ratio = words_per_row, seq_offset, clock_rate_ratio
        self.size = len(words) // words_per_row
        if self.size:  # creating a view is slow, and most arrays of a short connection are empty
            self._words = words

    def _get_word(self, row: int, word_index: int) -> int:
        return self._words[row * self._words_per_row + word_index]

    def get_time(self, row: int) -> float:
        return self._get_word(row, TIME_WORD) * 1e-9 / self._clock_rate_ratio

    def get_seq(self, row: int) -> int:
        return self._get_word(row, SEQ_WORD) + self._seq_offset

    def get_length(self, row: int) -> int:
        return self._get_word(row, LENGTH_FRAME_WORD) >> 32

    def get_frame(self, row: int) -> int:
        return self._get_word(row, LENGTH_FRAME_WORD) & MASK32

    def get_ack(self, row: int) -> int:
        return self._get_word(row, ACK_NUMBER_WORD)

    def get_tsval(self, row: int) -> int:
        return (self._get_word(row, TIMESTAMPS_WORD) >> 30) + ABSENT

    def get_tsecr(self, row: int) -> int:
        return self._get_word(row, TIMESTAMPS_WORD) & LOW_30_BITS

    def get_mss(self, row: int) -> int:
        return self._get_word(row, BIT_FIELDS_WORD) >> 27

    def get_ip_id(self, row: int) -> int:
        return (self._get_word(row, BIT_FIELDS_WORD) >> 10 & 0x1FFFF) + ABSENT

    def get_ttl(self, row: int) -> int:
        return self._get_word(row, BIT_FIELDS_WORD) >> 2 & 0xFF

    def get_ecn(self, row: int) -> int:
        return self._get_word(row, BIT_FIELDS_WORD) & 3


class FlowTrace(Native):
    """One flow's packets, in capture order."""

    segments: array[int]  # with data, SYN, FIN or RST
    pure_acks: array[int]
    dsacks: array[int]  # D-SACK ranges reported for the reverse direction, in segment row format
    dsack_count: int  # last value of the tracker's D-SACK counter

    def __init__(self) -> None:
        self.segments, self.pure_acks, self.dsacks = array("q"), array("q"), array("q")

    def view_segments(self, seq_offset: int, clock_rate_ratio: float) -> TraceRows:
        return TraceRows(self.segments, WORDS_PER_SEGMENT, seq_offset, clock_rate_ratio)

    def view_acks(self, seq_offset: int, clock_rate_ratio: float) -> TraceRows:
        return TraceRows(self.pure_acks, WORDS_PER_ACK, seq_offset, clock_rate_ratio)

    def view_dsacks(self, seq_offset: int) -> TraceRows:
        return TraceRows(self.dsacks, WORDS_PER_SEGMENT, seq_offset, 1.0)


class TraceRecorder(Native):
    """Records a `FlowTrace` for each flow of one capture."""

    _traces: list[FlowTrace]  # by flow id
    _segment_row: array[int]  # scratch row: filled through its view, then appended
    _segment_words: Int64View
    _ack_row: array[int]
    _ack_words: Int64View

    def __init__(self) -> None:
        self._traces = []
        self._segment_words = self._segment_row = array("q", [0]) * WORDS_PER_SEGMENT
        self._ack_words = self._ack_row = array("q", [0]) * WORDS_PER_ACK

    def get_trace(self, flow_id: int) -> FlowTrace:
        while len(self._traces) <= flow_id:
            self._traces.append(FlowTrace())
        return self._traces[flow_id]

    def read(self, packets: PacketIterator) -> None:
        while packets.next_packet():
            peer = packets.get_peer()
            if peer is not None:
                self._add_packet(packets.segment, packets.flow, peer, int(packets.time * 1e9 + 0.5))

    def _add_packet(self, segment: Segment, flow: Flow, peer: Flow, time_ns: int) -> None:
        trace = self.get_trace(flow.recorder.flow_id)
        if segment.payload_len or segment.flags & (SYN | FIN | RST):
            if flow.is_seq_in_range(flow.unwrap_seq(segment.seq)):
                self._pack_segment(segment, flow, peer, time_ns)
                trace.segments += self._segment_row
        elif segment.flags & ACK:
            self._ack_words[TIME_WORD], self._ack_words[SEQ_WORD] = time_ns, peer.unwrap_seq(segment.ack)
            trace.pure_acks += self._ack_row
        if segment.sack_count and flow.counters.dsacks != trace.dsack_count:
            left, right = peer.unwrap_seq(segment.sack_left_0), peer.unwrap_seq(segment.sack_right_0)
            self._segment_words[SEQ_WORD] = left
            self._segment_words[LENGTH_FRAME_WORD] = (max(0, right - left) & LOW_31_BITS) << 32
            trace.dsacks += self._segment_row
            trace.dsack_count = flow.counters.dsacks

    def _pack_segment(self, segment: Segment, flow: Flow, peer: Flow, time_ns: int) -> None:
        length: int = 0 if segment.flags & RST else segment.payload_len
        self._segment_words[TIME_WORD] = time_ns
        has_syn_data: bool = segment.flags & SYN != 0 and segment.payload_len > 0
        self._segment_words[SEQ_WORD] = flow.unwrap_seq(segment.seq) + has_syn_data
        self._segment_words[LENGTH_FRAME_WORD] = length << 32 | segment.frame & MASK32
        self._segment_words[ACK_NUMBER_WORD] = peer.unwrap_seq(segment.ack) if segment.flags & ACK else 0
        self._segment_words[TIMESTAMPS_WORD] = (segment.tsval - ABSENT) << 30 | segment.tsecr & LOW_30_BITS
        ip_fields: int = (segment.ip_id - ABSENT) << 10 | segment.ttl << 2 | segment.ecn
        self._segment_words[BIT_FIELDS_WORD] = flow.mss_estimator.mss << 27 | ip_fields
