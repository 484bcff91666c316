# cython: language_level=3
"""Infers uncaptured packets: lost before the capture point, reordered, or dropped by the capture.

Skipped IP IDs count the missing packets. A sender retransmits known losses before new data, so skipped IDs are
attributed first to the holes that it knew of. The rest are new data beyond the highest captured byte: the lost tail.
"""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.event_kinds import NEW_DATA, OUT_OF_ORDER, UNKNOWN_RETRANSMIT
from tcpforensics.tracking.ip_ids import IpIdTracker
from tcpforensics.tracking.mss_estimator import MssEstimator
from tcpforensics.tracking.records import SegmentRecord
from tcpforensics.tracking.sender.classifier import RetransmissionClassifier
from tcpforensics.tracking.sender.scoreboard import Scoreboard
from tcpforensics.tracking.sender_states import CA_OPEN
from tcpforensics.tracking.timing import MIN_TIMER_RTTS, RTO_TOLERANCE, RttEstimator

MIN_RETRANSMIT_RTTS = 0.75  # of the minimum RTT: the gap report must reach the sender, and the retransmission return
MAX_REORDERING_DELAY_S = 0.003  # the same threshold if the RTT is unknown
INITIAL_SEGMENT_MARGIN = 20  # an initial window, plus the timeouts that may follow it
TLP_MARGIN_S = 0.025  # Linux adds a few ticks to its 2 RTTs
TIME_EPSILON_S = 1e-7  # orders an inferred retransmission before the packet that revealed it
MAX_BACKOFFS = 16  # about the retry limit of stacks
MAX_SCANNED_RANGES = 1024  # per run of skipped IDs; keeps the cost linear


class UncapturedSegmentEstimator(Native):
    tail_segments: int  # estimated segments sent beyond the highest captured
    tail_send_time: float  # upper bound
    missed_timeouts: int  # uncaptured timer retransmissions directly before the latest packet
    last_was_full: bool  # the highest captured segment was full-sized
    has_capture_loss: bool  # a skipped ID is then weak evidence

    ack_ahead: SegmentRecord | None  # a pure ACK whose sequence number, `end`, is beyond the captured data

    _ip_ids: IpIdTracker
    _scoreboard: Scoreboard
    _classifier: RetransmissionClassifier
    _rtt: RttEstimator
    _mss_estimator: MssEstimator
    _more_data_expected: bool  # that segment also had no PSH
    _in_loss: bool
    _retransmission_count: int
    _skip_time: float  # of the packet before the latest IDs that no gap explained
    _max_bytes_in_flight: int
    _prior_rack_xmit_time: float  # the sender's state at its previous packet
    _prior_highest_sacked: int

    def __init__(self, ip_ids: IpIdTracker, classifier: RetransmissionClassifier, estimator: MssEstimator) -> None:
        self._ip_ids, self._scoreboard, self._classifier = ip_ids, classifier.scoreboard, classifier
        self._rtt, self._mss_estimator = classifier.rtt, estimator
        ip_ids.skipped_count = 0

    def count_retransmissions(self) -> int:
        """Count retransmitted segments that were lost before the capture point."""
        return self._retransmission_count if self._ip_ids.is_per_flow() else 0

    def process_skipped_ids(self, packet: SegmentRecord, gap_segments: int) -> None:
        """Attribute the IP IDs skipped before `packet`, and the `gap_segments` that it reveals."""
        ip_ids, scoreboard = self._ip_ids, self._scoreboard
        self.missed_timeouts = 0
        self._max_bytes_in_flight = max(self._max_bytes_in_flight, scoreboard.snd_max - scoreboard.snd_una)
        if ip_ids.skipped_count or gap_segments:
            ip_ids.matched_gaps += ip_ids.skipped_count == gap_segments
            max_skipped = INITIAL_SEGMENT_MARGIN + 2 * self._mss_estimator.count_segments(self._max_bytes_in_flight)
            if ip_ids.skipped_count - gap_segments > max_skipped:
                ip_ids.discard_skipped()  # more than even slow start can have sent
            self._attribute_skipped_ids(packet, ip_ids.skipped_count if ip_ids.is_per_flow() else 0, gap_segments)
            ip_ids.skipped_count = 0
        self._prior_rack_xmit_time, self._prior_highest_sacked = scoreboard.rack_xmit_time, scoreboard.highest_sacked

    def on_capture_loss(self, segments: int) -> None:
        """Account for `segments` dropped by the capture itself; the resulting idle time does not indicate loss."""
        skipped = self._ip_ids.skipped_count
        self._ip_ids.matched_gaps += skipped == segments > 0
        self.has_capture_loss, self._ip_ids.skipped_count = True, max(0, skipped - segments)
        self._set_tail(max(0, self.tail_segments - max(0, segments - skipped)))
        self.last_was_full = self._more_data_expected = False

    def on_ack_ahead(self, segment: Segment, time: float, seq: int) -> None:
        """Handle a pure ACK at `seq`, beyond the captured data: the bytes below `seq` were sent before it."""
        if self.ack_ahead is None or seq > self.ack_ahead.end:
            record: SegmentRecord = SegmentRecord()
            record.end, record.time, record.tsval, record.ip_id = seq, time, segment.tsval, segment.ip_id
            self.ack_ahead = record

    def match_ack_ahead(self, packet: SegmentRecord, segments: int) -> int:
        """Classify `packet`, beyond SND.MAX, by `ack_ahead`: NEW_DATA, OUT_OF_ORDER or UNKNOWN_RETRANSMIT."""
        ack = self.ack_ahead
        if ack is None or packet.start >= ack.end:
            self.ack_ahead = None
            return NEW_DATA
        self._set_tail(max(0, self.tail_segments - segments))
        # A host may queue data and ACKs separately, which reorders them within its own delays.
        if packet.time - ack.time < MAX_REORDERING_DELAY_S or self.is_reordered_original(packet, ack):
            return OUT_OF_ORDER
        self._in_loss, self.tail_send_time = True, min(ack.time, self._classifier.last_send_time)
        self._classifier.uncaptured_tail_bytes = max(self._classifier.uncaptured_tail_bytes, ack.end - packet.end)
        return UNKNOWN_RETRANSMIT

    def on_retransmission(self, segments: int) -> None:
        self._in_loss = True
        if self._ip_ids.is_reordered:  # its ID was skipped earlier
            if self.tail_segments:
                self._set_tail(max(0, self.tail_segments - segments))
            else:
                self._retransmission_count = max(0, self._retransmission_count - segments)

    def on_new_data(self, more_follows: bool) -> None:
        """Resolve the estimated tail as retransmissions or pure ACKs: no original can lie beyond new data."""
        if self.tail_segments or self._classifier.uncaptured_tail_bytes:
            self.resolve_tail()
            self._classifier.correct_recovery_point()
        self._in_loss, self._more_data_expected = self._classifier.state != CA_OPEN, more_follows

    def resolve_tail(self) -> None:
        if self._in_loss:
            self._retransmission_count += self.tail_segments
        elif self.tail_segments:
            self._ip_ids.discard_skipped()
            self._retransmission_count -= self.missed_timeouts
        self._set_tail(0)

    def is_reordered_original(self, packet: SegmentRecord, reference: SegmentRecord) -> bool:
        """Return whether `packet` was sent before `reference`, the packet that revealed the gap."""
        if self._ip_ids.is_monotonic() and reference.ip_id != ABSENT:
            return self._ip_ids.is_before(packet.ip_id, reference.ip_id)
        if packet.tsval != ABSENT and reference.tsval != ABSENT and packet.tsval != reference.tsval:
            return subtract_serial(packet.tsval, reference.tsval) < 0
        min_rtt = self._rtt.stats.minimum
        return packet.time - reference.time < (MIN_RETRANSMIT_RTTS * min_rtt if min_rtt else MAX_REORDERING_DELAY_S)

    def is_lost_tail(self, packet: SegmentRecord, segments: int, gap: int, was_idle: bool, more_follows: bool) -> bool:
        """Return whether `packet`, though beyond SND.MAX, retransmits a tail lost before the capture point."""
        if not (self.tail_segments or was_idle or gap or (self._more_data_expected and self._is_short(packet))):
            return False
        if not self._classifier.acks_captured or not self._rtt.stats.count:
            return False
        idle_s = self._classifier.get_idle_time(packet)
        all_acked: bool = was_idle and not gap
        if self._ip_ids.is_per_flow():
            lost: bool = self.tail_segments > 0 and (
                self._is_known_lost() or self._matches_timer(packet, was_idle, gap)
            )
            if lost:
                self._set_tail(max(0, self.tail_segments - segments))
        else:
            lost = packet.ip_id == ABSENT and self._is_retransmission_by_timing(packet, idle_s, all_acked)
            if lost:
                self.tail_send_time = self._classifier.last_send_time
                self._classifier.uncaptured_tail_bytes = 1 if more_follows else 0  # lower bound
        if lost:
            self._in_loss, self._more_data_expected = True, more_follows
        return lost

    def estimate_idle_before_tail(self, packet: SegmentRecord) -> float:
        """Return the idle time before `packet`, a lost flight's retransmission, that timeouts do not explain."""
        rto = self._classifier.timer.estimate_rto(packet.send_time)
        backoff_s = ((2 << min(self.missed_timeouts, MAX_BACKOFFS)) - 1) * rto
        idle_s = self._classifier.get_idle_time(packet)
        return idle_s - backoff_s if idle_s > (1 + RTO_TOLERANCE) * backoff_s and self._ip_ids.is_per_flow() else 0.0

    def _is_retransmission_by_timing(self, packet: SegmentRecord, idle_s: float, all_acked: bool) -> bool:
        """Use timing, as IPv6 has no IDs: an application seldom pauses mid-message, or for exactly one timeout."""
        rtt = self._rtt
        if not all_acked:  # the end of a message, at the tail probe's time
            if not self._is_short(packet) or self._classifier.state != CA_OPEN or self.has_capture_loss:
                return False
            return MIN_TIMER_RTTS * rtt.stats.minimum < idle_s < 2 * rtt.srtt + TLP_MARGIN_S
        if self._more_data_expected:
            return idle_s > rtt.get_rto_lower_bound()
        return self.last_was_full and abs(idle_s / rtt.get_linux_rto() - 1) < RTO_TOLERANCE / 2

    def _is_short(self, packet: SegmentRecord) -> bool:
        return packet.end - packet.start < self._mss_estimator.mss

    def _attribute_skipped_ids(self, packet: SegmentRecord, skipped: int, gap_segments: int) -> None:
        classifier = self._classifier
        if gap_segments > skipped:  # the gap is the previously estimated tail
            if self.tail_segments or classifier.uncaptured_tail_bytes:
                self._scoreboard.get_range(self._scoreboard.count_ranges() - 1).send_time = self.tail_send_time
                self.tail_segments = max(0, self.tail_segments + skipped - gap_segments)
            elif not skipped and self._ip_ids.is_per_flow() and self._ip_ids.is_confirmed():
                # Its IDs were skipped earlier, and taken for retransmissions.
                self._retransmission_count = max(0, self._retransmission_count - gap_segments)
                classifier.on_tail_revealed(self._skip_time)
            return
        skipped -= gap_segments
        if skipped and classifier.acks_captured:
            self._skip_time = classifier.last_send_time
            skipped -= self._infer_hole_retransmissions(packet, skipped)
            starts_tail: bool = packet.start >= self._scoreboard.snd_max and not self.tail_segments
            self.missed_timeouts = min(max(0, skipped - starts_tail), classifier.count_missed_timeouts(packet))
            self._retransmission_count += self.missed_timeouts
            skipped -= self.missed_timeouts
        if skipped:
            if not self.tail_segments:
                self.tail_send_time = classifier.last_send_time
            self._set_tail(self.tail_segments + skipped)

    def _infer_hole_retransmissions(self, packet: SegmentRecord, skipped: int) -> int:
        """Mark the holes that the sender must have retransmitted before `packet`; return their segment count."""
        scoreboard, inferred_count = self._scoreboard, 0
        for index in range(min(scoreboard.count_ranges(), MAX_SCANNED_RANGES)):
            record = scoreboard.get_range(index)
            if inferred_count >= skipped or record.start >= scoreboard.snd_max:
                break
            if not record.sacked and self._was_retransmission_due(record, packet):
                size = min(record.end - record.start, (skipped - inferred_count) * self._mss_estimator.mss)
                if record.start < packet.start < record.start + size:
                    size = packet.start - record.start
                scoreboard.split_at(record.start + size)
                record = scoreboard.get_range(index)
                record.inferred_retransmit_time = packet.send_time - TIME_EPSILON_S
                inferred_count += self._mss_estimator.count_segments(size)
                self._classifier.on_uncaptured_retransmission(record, packet)
        self._retransmission_count += inferred_count
        return inferred_count

    def _was_retransmission_due(self, record: SegmentRecord, packet: SegmentRecord) -> bool:
        classifier, scoreboard = self._classifier, self._scoreboard
        by_timer: bool = classifier.get_idle_time(packet) > self._rtt.get_linux_rto() / 2  # long after the ACKs
        if record.start < packet.start or by_timer:
            return classifier.is_retransmission_due(record, scoreboard.rack_xmit_time, scoreboard.highest_sacked)
        if record.start <= classifier.last_seq or record.start < packet.end or classifier.state == CA_OPEN:
            return False
        return classifier.is_retransmission_due(record, self._prior_rack_xmit_time, self._prior_highest_sacked)

    def _set_tail(self, segments: int) -> None:
        self.tail_segments = segments
        self._classifier.uncaptured_tail_bytes = segments * self._mss_estimator.mss

    def _is_known_lost(self) -> bool:
        """Return whether a segment sent after the tail was delivered (RACK), or a timeout marked the tail lost."""
        if not self._in_loss or not self.last_was_full:
            return False
        by_rack: bool = self._classifier.sack_enabled and self._scoreboard.rack_xmit_time > self.tail_send_time
        return by_rack or self.tail_send_time < self._classifier.timeout_time < UNSET_TIME

    def _matches_timer(self, packet: SegmentRecord, was_idle: bool, gap: int) -> bool:
        """Match the idle time to a timer: between messages, a skipped ID may be a pure ACK or another connection's."""
        idle_s = self._classifier.get_idle_time(packet)
        if idle_s < MIN_TIMER_RTTS * self._rtt.stats.minimum + self._classifier.clock.tick:
            return False
        # After the end of a message, a host-wide counter advances in any pause.
        may_be_shared: bool = not (self._ip_ids.is_likely_linux or self.last_was_full or gap)
        if may_be_shared and not self._ip_ids.has_only_explained_skips():
            return False
        if self._more_data_expected or gap or not (was_idle or may_be_shared):
            return True
        if self.has_capture_loss:
            return False
        idle_rtos, ip_ids = idle_s / self._classifier.timer.estimate_rto(packet.send_time), self._ip_ids
        cannot_be_ack: bool = ip_ids.is_likely_linux and not ip_ids.ack_was_pending
        is_data: bool = (self.tail_segments + self.missed_timeouts > 1 or cannot_be_ack) and ip_ids.is_confirmed()
        return idle_rtos > 1 - RTO_TOLERANCE and (idle_rtos < 1 + RTO_TOLERANCE or (is_data and not may_be_shared))
