# cython: language_level=3
"""Outstanding byte ranges with their send times and captured, retransmitted and SACKed state (RFC 6675 §3)."""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.common.containers import RingBuffer
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ, UNSET_TIME
from tcpforensics.tracking.event_kinds import RTO_RETRANSMIT
from tcpforensics.tracking.records import Retransmission, SegmentRecord
from tcpforensics.tracking.sender.ack_queue import AckRecord
from tcpforensics.tracking.sender.spurious import SpuriousRetransmissionDetector
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD


class Scoreboard(Native):
    snd_una: int  # RFC 9293 §3.3.1
    snd_max: int
    sacked_bytes: int
    highest_sacked: int
    retrans_out: int
    delivered_bytes: int
    rack_xmit_time: float  # RFC 8985 §6.2: the latest send time of any delivered segment
    acks_each_segment: bool  # the receiver has out-of-order data, and no SACK identifies it
    first_captured_seq: int  # bytes below this were sent before the capture began

    # Results of the latest ACK.
    newly_acked: int
    newly_sacked: int
    newly_delivered: int  # ACKed or SACKed for the first time
    newly_uncaptured: int  # delivered, but not captured
    rtt_segment: SegmentRecord  # the segment that triggered it; `captured` is False if Karn's rule forbids a sample
    covers_retransmission: bool
    min_original_seq: int  # the first newly covered byte that was never retransmitted
    reordered_send_time: float  # of an original delivered after later segments; else UNSET_TIME

    _ranges: RingBuffer
    _spurious: SpuriousRetransmissionDetector
    _top_sack_start: int  # the highest contiguous SACKed range
    _top_sack_end: int

    def __init__(self, start: int, spurious: SpuriousRetransmissionDetector) -> None:
        self.snd_una = self.snd_max = self.highest_sacked = self.first_captured_seq = start
        self._ranges, self._spurious = RingBuffer(SegmentRecord), spurious
        self.rtt_segment, self.rack_xmit_time = SegmentRecord(), -UNSET_TIME
        self._top_sack_start = self._top_sack_end = -UNSET_SEQ

    def count_ranges(self) -> int:
        return self._ranges.size

    def get_range(self, index: int) -> SegmentRecord:
        record: SegmentRecord = self._ranges.get(index)
        return record

    def find_record(self, packet: SegmentRecord) -> SegmentRecord | None:
        """Return the range in which `packet` starts, or None if all of `packet` is ACKed."""
        if packet.end <= self.snd_una or not self._ranges.size:
            return None
        return self.get_range(self.find_index(packet.start))

    def extend(self, end: int, packet: SegmentRecord, captured: bool) -> None:
        self._init_record(self._ranges.push(), self.snd_max, end, packet, captured)
        self.snd_max = end

    def prepend_range(self, start: int) -> None:
        """Add bytes that were already in flight when the capture began."""
        if self._ranges.size:
            first = self.get_range(0)
            self._init_record(self._ranges.insert(0), start, self.snd_una, first, False)
            self.snd_una = self.highest_sacked = start

    def split_at(self, seq: int) -> int:
        """Split so that a range starts at `seq`; return its index, or the range count if `seq` >= `snd_max`."""
        if seq >= self.snd_max or not self._ranges.size:
            return self._ranges.size
        index = self.find_index(seq)
        record = self.get_range(index)
        if record.start >= seq:
            return index
        front: SegmentRecord = self._ranges.insert(index)
        self._init_record(front, record.start, seq, record, record.captured)
        front.sacked, front.sacked_until = record.sacked, record.sacked_until
        front.retransmission, front.inferred_retransmit_time = record.retransmission, record.inferred_retransmit_time
        record.start = seq
        return index + 1

    def find_index(self, seq: int) -> int:
        low, high = 0, self._ranges.size - 1
        if high > 0:  # most ranges have equal size, so try interpolation first
            guess: int = min(max(0, (seq - self.snd_una) * (high + 1) // (self.snd_max - self.snd_una)), high)
            record = self.get_range(guess)
            if record.start <= seq < record.end:
                return guess
        while low < high:
            middle = (low + high) >> 1
            if self.get_range(middle).end <= seq:
                low = middle + 1
            else:
                high = middle
        return low

    def mark_retransmitted(self, packet: SegmentRecord, retransmission: Retransmission) -> None:
        first = self.split_at(packet.start)
        for index in range(first, self.split_at(packet.end)):
            record = self.get_range(index)
            if record.retransmission is None and not record.sacked:
                self.retrans_out += record.end - record.start
            record.copy_metadata(packet)
            record.captured, record.retransmission = True, retransmission

    def replace_transmission(self, packet: SegmentRecord) -> None:
        """Make `packet` the original of its range: the earlier transmission cannot be delivered."""
        first = self.split_at(packet.start)
        for index in range(first, self.split_at(packet.end)):
            record = self.get_range(index)
            record.copy_metadata(packet)
            record.captured = True

    def mark_captured(self, packet: SegmentRecord) -> None:
        first = self.split_at(packet.start)
        for index in range(first, self.split_at(packet.end)):
            record = self.get_range(index)
            if not record.captured:
                record.captured, record.frame, record.time = True, packet.frame, packet.time

    def clear(self) -> None:
        """Release the ranges; a finalized flow needs only the totals."""
        self._ranges.clear()

    def evict_oldest(self) -> None:
        oldest = self.get_range(0)
        if oldest.sacked:
            self.sacked_bytes -= oldest.end - oldest.start
        elif oldest.retransmission is not None:
            self.retrans_out -= oldest.end - oldest.start
        self.snd_una = oldest.end
        self._ranges.pop()

    def compute_pipe(self, in_recovery: bool) -> int:
        """Return RFC 6675 §4's pipe in bytes. In recovery, only retransmissions count below the highest SACK."""
        if in_recovery and self.sacked_bytes:
            return self.snd_max - self.highest_sacked + self.retrans_out
        return self.snd_max - self.snd_una - self.sacked_bytes

    def apply_ack(self, ack: AckRecord) -> None:
        self.newly_acked = self.newly_sacked = self.newly_delivered = self.newly_uncaptured = 0
        self.covers_retransmission = self.rtt_segment.captured = False
        self.min_original_seq = UNSET_SEQ
        self.rtt_segment.send_time, self.reordered_send_time = -UNSET_TIME, UNSET_TIME
        target, prior_una = min(ack.ack, self.snd_max), self.snd_una
        while self.snd_una < target:
            record = self.get_range(0)
            end = min(record.end, target)
            if record.sacked:
                self.sacked_bytes -= end - self.snd_una
            else:
                if end < self.highest_sacked and record.is_original():
                    self.reordered_send_time = record.send_time
                self._mark_delivered(record, end - self.snd_una, ack, self.snd_una == prior_una)
            self.snd_una = record.start = end
            if end == record.end:
                self._ranges.pop()
        self.newly_acked = self.snd_una - prior_una
        self.highest_sacked = max(self.highest_sacked, self.snd_una)

    def apply_sack(self, left: int, right: int, ack: AckRecord) -> None:
        left, right = max(left, self.snd_una), min(right, self.snd_max)
        if self._top_sack_start <= left <= self._top_sack_end:  # most blocks only extend the latest one
            left, self._top_sack_end = self._top_sack_end, max(self._top_sack_end, right)
        elif right > self._top_sack_end:
            self._top_sack_start, self._top_sack_end = left, right
        if left >= right:
            return
        index = self.split_at(left)
        first, seq = self.get_range(index), left
        while seq < right:
            record = self.get_range(index)
            if record.sacked and record.sacked_until > record.end:
                seq = record.sacked_until
                index = self.find_index(seq) if seq < right else index
                continue
            if not record.sacked:
                if record.end > right:
                    self.split_at(right)
                    record = self.get_range(index)
                    first = record if seq == left else first
                self._mark_sacked(record, ack)
            seq, index = record.end, index + 1
        first.sacked_until = max(first.sacked_until, right)
        self.highest_sacked = max(self.highest_sacked, right)

    def _mark_sacked(self, record: SegmentRecord, ack: AckRecord) -> None:
        size = record.end - record.start
        record.sacked = True
        self.sacked_bytes += size
        self.newly_sacked += size
        self._mark_delivered(record, size, ack, False)

    def _mark_delivered(self, record: SegmentRecord, size: int, ack: AckRecord, at_snd_una: bool) -> None:
        self.delivered_bytes += size
        self.newly_delivered += size
        # The ACK of a window probe or FIN may be delayed.
        can_sample_rtt: bool = record.captured and record.end - record.start > 1
        if record.retransmission is not None:
            if not self._deliver_retransmitted(record, record.retransmission, size, ack, at_snd_una):
                self.rtt_segment.captured, self.rtt_segment.send_time = False, UNSET_TIME
                return
            can_sample_rtt = at_snd_una and ack.tsecr == record.tsval and ack.tsecr != ABSENT  # RFC 6298 §3
        else:
            self.min_original_seq = min(self.min_original_seq, record.start)
            if not record.captured and record.start >= self.first_captured_seq:
                self.newly_uncaptured += size
        if record.send_time >= self.rtt_segment.send_time:
            self.rtt_segment.send_time, self.rtt_segment.time = record.send_time, record.time
            self.rtt_segment.captured = can_sample_rtt
            self.rtt_segment.start, self.rtt_segment.end = record.start, record.end
            self.rack_xmit_time = max(self.rack_xmit_time, record.send_time)

    def _deliver_retransmitted(
        self, record: SegmentRecord, retransmission: Retransmission, size: int, ack: AckRecord, at_snd_una: bool
    ) -> bool:
        """Return False if the delivered transmission is not the one whose metadata `record` holds."""
        self.covers_retransmission = True
        self.retrans_out -= size
        self._spurious.on_delivery(retransmission, ack, at_snd_una)
        if self.acks_each_segment and not at_snd_una:  # RFC 5681 §4.2: an immediate ACK of the first retransmission
            self._spurious.mark_spurious(retransmission, retransmission.segments, ack.frame)
        if at_snd_una and retransmission.kind == RTO_RETRANSMIT and self._is_gap_unreported(retransmission, ack):
            self._spurious.on_acks_lost(retransmission, ack.frame)
        if retransmission.spurious_segments and not self._spurious.is_ack_too_early(retransmission, ack):
            self.rack_xmit_time = max(self.rack_xmit_time, record.send_time)  # RFC 8985 §6.2 step 2
        return not retransmission.spurious_segments

    def _is_gap_unreported(self, timeout: Retransmission, ack: AckRecord) -> bool:
        """Return whether `ack` covers later segments, which a gap at `timeout` would have made duplicate ACKs."""
        if ack.tsecr != ABSENT or self.acks_each_segment or self.highest_sacked > timeout.start:
            return False
        return ack.ack - timeout.end >= DUPACK_THRESHOLD * (timeout.end - timeout.start)

    def _init_record(self, record: SegmentRecord, start: int, end: int, source: SegmentRecord, captured: bool) -> None:
        record.start, record.end, record.sacked_until = start, end, start
        record.copy_metadata(source)
        record.captured, record.sacked = captured, False
        record.retransmission, record.inferred_retransmit_time = None, -UNSET_TIME
