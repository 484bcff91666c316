# cython: language_level=3
"""One direction of a connection, in capture order: its sequence space and SYN options."""

from tcpforensics.capture.flags import ABSENT, ACK, PSH, SYN
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ
from tcpforensics.tracking.event_kinds import SYN_RETRANSMIT
from tcpforensics.tracking.flow_progress import FlowProgress
from tcpforensics.tracking.ip_ids import IpIdTracker
from tcpforensics.tracking.mss_estimator import MssEstimator
from tcpforensics.tracking.packet_counters import PacketCounters
from tcpforensics.tracking.recorder import EventRecorder
from tcpforensics.tracking.records import Retransmission
from tcpforensics.tracking.sender.sender import Sender
from tcpforensics.tracking.timing import CaptureTimeBase, HalfRtt

MAX_SEQ_JUMP_BYTES = 1 << 25  # a random sequence number is within this range with probability 1/64


class Flow(Native):
    counters: PacketCounters
    progress: FlowProgress
    recorder: EventRecorder
    ip_ids: IpIdTracker
    mss_estimator: MssEstimator
    half_rtt: HalfRtt  # between the capture point and this flow's sender
    sender: Sender | None  # None until the first data
    analysis_state: object  # owned by the analysis, which consumes the intervals in batches
    encapsulation_id: int
    ttl: int

    # Sequence numbers are relative: the SYN is 0.
    has_isn: bool
    isn: int
    snd_max: int
    data_start: int
    data_end: int
    fin_end: int  # the sequence number after the FIN; 0 until one is captured
    fin_frame: int  # of a FIN that preceded any data
    fin_time: float
    probe_end: int  # the sequence number after the latest window probe
    accepted_probe_end: int  # likewise, if the peer accepted its byte; the sender may still repeat that byte
    snd_una: int  # the peer's highest cumulative ACK
    has_sent_ack: bool
    window: int  # the latest advertised by this side, unscaled
    window_in_syn: bool
    window_scale: int  # shift count for this side's windows; ABSENT if unknown
    uses_timestamps: bool
    tsval: int  # the latest
    multipath: bool
    early_packet_count: int  # captured before the packet that they respond to
    min_icmp_mtu: int  # ABSENT if ICMP reported none

    syn_frame: int  # 0 if no SYN was captured; the fields below are then invalid
    syn_time: float
    last_syn_frame: int
    last_syn_time: float
    last_syn_tsval: int
    syn_flags: int
    syn_length: int
    syn_options_truncated: bool
    advertised_mss: int
    advertised_window_scale: int
    sack_permitted: bool
    fast_open: bool

    _outlier_seq: int  # the latest out-of-range sequence number

    def __init__(self, flow_id: int, clock: CaptureTimeBase) -> None:
        self.recorder, self.counters, self.ip_ids = EventRecorder(flow_id), PacketCounters(), IpIdTracker()
        self.mss_estimator, self.half_rtt, self.progress = MssEstimator(), HalfRtt(clock), FlowProgress()
        self.window_scale = self.min_icmp_mtu = ABSENT
        self.data_start, self._outlier_seq = UNSET_SEQ, -UNSET_SEQ

    def set_isn(self, isn: int) -> None:
        self.has_isn, self.isn = True, isn & MASK32
        self.snd_max = self.snd_una = 1

    def unwrap_seq(self, raw_seq: int) -> int:
        """Convert the 32-bit `raw_seq` to the relative number nearest to `snd_max` (RFC 9293 §3.4)."""
        return self.snd_max + subtract_serial(raw_seq, self.isn + self.snd_max)

    def get_raw_snd_max(self) -> int:
        return (self.isn + self.snd_max) & MASK32

    def is_seq_in_range(self, seq: int) -> bool:
        return min(self.snd_una, self.snd_max) - MAX_SEQ_JUMP_BYTES < seq < self.snd_max + MAX_SEQ_JUMP_BYTES

    def validate_seq(self, seq: int) -> bool:
        """Reject a single outlier as corrupt or forged. A second `seq` near it indicates a long capture gap."""
        if self.is_seq_in_range(seq):
            return True
        confirmed: bool = self.is_near_outlier(seq)
        self._outlier_seq = seq
        return confirmed and seq > self.snd_max

    def is_near_outlier(self, seq: int) -> bool:
        return abs(seq - self._outlier_seq) < MAX_SEQ_JUMP_BYTES

    def count_segments(self, segment: Segment, seq: int) -> int:
        """Return the number of wire segments in `segment`, and update the MSS and IP ID state."""
        segments, length = 1, segment.payload_len
        if length:
            segments = self.mss_estimator.update(length, segment.ip_header_bytes, segment.flags & PSH != 0)
        if segment.flags & (SYN | ACK) != SYN | ACK:  # Linux gives a SYN-ACK the ID 0
            self.ip_ids.update(segment.ip_id, segments)
            if self.ip_ids.skipped_count and length <= 1 and seq + length <= self.snd_max == self.snd_una:
                self.ip_ids.discard_skipped()  # no data can be missing
        return segments

    def record_window(self, segment: Segment) -> None:
        self.window, self.window_in_syn, self.has_sent_ack = segment.window, segment.flags & SYN != 0, True

    def get_scaled_window(self) -> int:
        """Return the window in bytes. A SYN's window is never scaled (RFC 7323 §2.2)."""
        return self.window << self.window_scale if self.window_scale > 0 and not self.window_in_syn else self.window

    def count_payload_bytes(self) -> int:
        """Count distinct payload bytes, including those known only from ACKs."""
        end = self.fin_end - 1 if self.fin_end else self.data_end
        if self.sender is not None and not self.fin_end and self.snd_una > self.data_end + 1:
            end = self.snd_una
        return max(0, end - self.data_start)

    def on_syn(self, segment: Segment, time: float) -> None:
        if not self.syn_frame:
            self.syn_frame, self.syn_time, self.syn_length = segment.frame, time, segment.payload_len
        elif (segment.flags ^ self.syn_flags) & ACK == 0:  # else a simultaneous open, RFC 9293 §3.5
            self._record_syn_retransmission(segment, time)
        self.last_syn_frame, self.last_syn_time, self.last_syn_tsval = segment.frame, time, segment.tsval
        self.syn_flags, self.syn_options_truncated = segment.flags, segment.options_truncated
        self.advertised_mss, self.advertised_window_scale = segment.mss, segment.window_scale
        self.sack_permitted, self.fast_open = segment.sack_permitted, segment.fast_open
        self.uses_timestamps = segment.tsval != ABSENT

    def _record_syn_retransmission(self, segment: Segment, time: float) -> None:
        retransmission: Retransmission = Retransmission()
        retransmission.kind, retransmission.frame, retransmission.time = SYN_RETRANSMIT, segment.frame, time
        retransmission.end, retransmission.segments = segment.payload_len, 1
        retransmission.earlier_frame, retransmission.delay = self.last_syn_frame, max(0.0, time - self.last_syn_time)
        self.recorder.record_retransmission(SYN_RETRANSMIT, retransmission, self.last_syn_frame)
