# cython: language_level=3
"""Replays one direction's data and its ACKs in the order in which the sender processed them."""

from tcpforensics.capture.flags import ABSENT, CWR, PSH
from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ, UNSET_TIME
from tcpforensics.tracking.event_kinds import (
    ACKED_OUT_OF_ORDER,
    CAPTURE_GAP,
    NEW_DATA,
    OUT_OF_ORDER,
    PATH_MTU_RETRANSMIT,
    RTO_RETRANSMIT,
    UNKNOWN_RETRANSMIT,
    WINDOW_FULL,
    ZERO_WINDOW_PROBE,
)
from tcpforensics.tracking.ip_ids import IpIdTracker
from tcpforensics.tracking.mss_estimator import MssEstimator
from tcpforensics.tracking.recorder import EventRecorder
from tcpforensics.tracking.records import Retransmission, SegmentRecord
from tcpforensics.tracking.sender.ack_queue import AckQueue, AckRecord
from tcpforensics.tracking.sender.classifier import RetransmissionClassifier
from tcpforensics.tracking.sender.intervals import IntervalRecorder
from tcpforensics.tracking.sender.losses import LossLog
from tcpforensics.tracking.sender.path_mtu import PathMtuReduction
from tcpforensics.tracking.sender.recovery_episodes import RecoveryEpisodeTracker
from tcpforensics.tracking.sender.scoreboard import Scoreboard
from tcpforensics.tracking.sender.spurious import SpuriousRetransmissionDetector
from tcpforensics.tracking.sender.uncaptured import UncapturedSegmentEstimator
from tcpforensics.tracking.sender.window import ReceiveWindow
from tcpforensics.tracking.sender_states import CA_LOSS, CA_OPEN
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD
from tcpforensics.tracking.timing import MAX_DIRECTION_SKEW_S, HalfRtt, RttEstimator, RunningStatistics, TsvalClock

MAX_RANGES_WITHOUT_ACKS = 1 << 14  # more than the distance from SND.MAX to any retransmission
MAX_RANGES = 1 << 21  # the maximum window, 1 GiB, in 512-byte segments
MAX_REORDERING_RTTS = 1.75  # an uncaptured retransmission would be ACKed after 2 RTTs


class Sender(Native):
    scoreboard: Scoreboard
    acks: AckQueue
    window: ReceiveWindow
    rtt: RttEstimator
    classifier: RetransmissionClassifier
    episodes: RecoveryEpisodeTracker
    intervals: IntervalRecorder
    spurious: SpuriousRetransmissionDetector
    uncaptured: UncapturedSegmentEstimator
    clock: TsvalClock
    mss_estimator: MssEstimator
    losses: LossLog
    bytes_in_flight: RunningStatistics  # sampled after each send of new data
    retransmit_delays: RunningStatistics

    snd_una_known: bool  # from an ACK or the SYN
    first_send_time: float
    last_delivery_time: float
    original_segments: int  # captured or not
    retransmitted_segments: int  # excludes those that a lower path MTU caused
    retransmitted_bytes: int
    retransmitted_uncaptured: int  # segments whose earlier transmission was not captured
    abandoned_segments: int  # outstanding and considered lost at the end of the capture
    missed_bytes: int  # delivered, but not captured
    max_attempt_count: int
    triple_dupack_count: int
    max_delivered_payload: int  # payload of one wire segment
    max_timed_out_payload: int

    _recorder: EventRecorder
    _peer_recorder: EventRecorder
    _sender_side: HalfRtt  # between the capture point and the sender
    _receiver_side: HalfRtt  # between the capture point and the receiver
    _packet: SegmentRecord
    _timed_out_end: int  # of the largest segment that timed out; 0 if smaller ones replaced it
    _path_mtu: PathMtuReduction | None

    def __init__(
        self,
        start: int,
        time: float,
        recorder: EventRecorder,
        peer_recorder: EventRecorder,
        mss_estimator: MssEstimator,
        ip_ids: IpIdTracker,
        sender_side: HalfRtt,
        receiver_side: HalfRtt,
    ) -> None:
        self._recorder, self._peer_recorder, self.mss_estimator = recorder, peer_recorder, mss_estimator
        self._sender_side, self._receiver_side = sender_side, receiver_side
        self.window, self.rtt, self.clock = ReceiveWindow(), RttEstimator(), TsvalClock()
        self.bytes_in_flight, self.retransmit_delays = RunningStatistics(), RunningStatistics()
        self._packet, self.losses, self.first_send_time = SegmentRecord(), LossLog(), UNSET_TIME
        self.acks = AckQueue(sender_side, self.clock)
        self.spurious = SpuriousRetransmissionDetector(recorder, receiver_side)
        self.scoreboard = Scoreboard(start, self.spurious)
        self.classifier = RetransmissionClassifier(self.scoreboard, self.rtt, self.clock, time)
        self.uncaptured = UncapturedSegmentEstimator(ip_ids, self.classifier, self.mss_estimator)
        self.episodes = RecoveryEpisodeTracker(self.classifier, sender_side)
        self.intervals = IntervalRecorder(self.scoreboard, self.window, self.episodes)

    def on_data(self, segment: Segment, time: float, seq: int, end: int, segments: int) -> None:
        """Process the range from `seq` to `end`; `end` includes a FIN."""
        packet, scoreboard, length = self._packet, self.scoreboard, segment.payload_len
        packet.frame, packet.time, packet.start, packet.end = segment.frame, time, seq, end
        packet.tsval, packet.ip_id = segment.tsval, segment.ip_id
        if scoreboard.first_captured_seq == UNSET_SEQ:
            scoreboard.first_captured_seq = seq
        self._process_arrived_acks(packet, segment.tsecr)
        if seq >= scoreboard.snd_max:
            kind = self._on_new_range(packet, segment, segments)
        else:
            kind = self._on_old_range(packet, segment, segments)
        if segment.flags & CWR:
            self.episodes.on_cwr(seq, self.mss_estimator.mss)
        if length and kind != OUT_OF_ORDER:
            self.episodes.on_send(packet.send_time, self.mss_estimator.mss)
            self.intervals.on_send(packet, length, segments, kind, self.mss_estimator.mss)
        if self._recorder.packet_tables is not None and length:
            self._recorder.packet_tables.add_data(packet, length, scoreboard.compute_pipe(False), self.episodes.cwnd)

    def add_untimed_byte(self, end: int, frame: int, time: float) -> None:
        """Add one captured byte that was not replayed as data: an accepted window probe, or an early FIN."""
        record: SegmentRecord = SegmentRecord()
        record.frame, record.time, record.send_time, record.tsval, record.ip_id = frame, time, time, ABSENT, ABSENT
        self._extend_uncaptured(end - 1, record)
        if time < self.classifier.last_send_time and self.first_send_time == UNSET_TIME:  # the FIN started the timer
            self.classifier.on_new_data(record, True)
        if end > self.scoreboard.snd_max:
            self.scoreboard.extend(end, record, True)

    def on_packet_too_big(self, mtu: int, header_bytes: int) -> None:
        """Handle an ICMP "too big". `header_bytes` is the size of a data packet's IP and TCP headers."""
        if self._path_mtu is None or mtu < self._path_mtu.mtu:
            self._path_mtu = PathMtuReduction(mtu, self.mss_estimator.mss)
        self.mss_estimator.lower_mss(mtu - header_bytes)

    def count_transmissions(self) -> int:
        captured = self.original_segments + self.retransmitted_segments
        return captured + self._recorder.count_segments(PATH_MTU_RETRANSMIT) + self.uncaptured.count_retransmissions()

    def count_lost_segments(self) -> int:
        """Count one lost segment for each retransmitted segment that was neither spurious nor refused by the window."""
        retransmitted = self.retransmitted_segments + self.uncaptured.count_retransmissions()
        necessary = max(0, retransmitted - self.spurious.spurious_segments - self.intervals.discarded_segments)
        return min(self.count_transmissions(), necessary + self.spurious.spurious_lost + self.abandoned_segments)

    def compute_loss_rate(self) -> float:
        return self.count_lost_segments() / max(1, self.count_transmissions())

    def on_ack_queued(self, ack: AckRecord) -> None:
        self.classifier.acks_captured = True
        self.acks.commit_push(ack)
        while self.acks.is_over_limit(ack.time):
            self._process_next_ack(UNSET_TIME)

    def finalize_replay(self, last_packet_time: float) -> None:
        while self.acks.size:
            self._process_next_ack(UNSET_TIME)
        self.uncaptured.resolve_tail()
        self.intervals.finalize_intervals(last_packet_time)
        if self.classifier.state == CA_LOSS and self.classifier.last_ack_time < self.classifier.last_send_time:
            self.abandoned_segments = self.mss_estimator.count_segments(self.scoreboard.compute_pipe(False))
        self.spurious.clear()
        self.scoreboard.clear()
        self.acks.clear()

    def _process_arrived_acks(self, packet: SegmentRecord, tsecr: int) -> None:
        """Process the ACKs that reached the sender before it sent `packet`, and set `packet.send_time`."""
        while self.acks.may_be_echoed(tsecr):
            if not (self._may_precede(self.acks.peek(), packet) and self.acks.is_next_echoed(tsecr, packet.time)):
                break
            self._process_next_ack(packet.time)
        min_send_time, delay = self.acks.get_arrival_time(tsecr, packet.time), self._sender_side.get_min_rtt()
        packet.send_time = self.clock.estimate_send_time(packet.time, packet.tsval, min_send_time, delay)
        while self.acks.may_have_arrived(packet.send_time) and self._has_next_ack_arrived(packet, tsecr, 0.0):
            self._process_next_ack(packet.send_time)

    def _has_next_ack_arrived(self, packet: SegmentRecord, tsecr: int, tolerance_s: float) -> bool:
        if not self.acks.size:
            return False
        ack = self.acks.peek()
        is_new_data: bool = packet.start >= self.scoreboard.snd_max
        return self._may_precede(ack, packet) and self.acks.has_arrived(ack, packet, tsecr, is_new_data, tolerance_s)

    def _may_precede(self, ack: AckRecord, packet: SegmentRecord) -> bool:
        """Return False if `ack` covers `packet`: that ACK was lost, still in transit, or captured too early."""
        if packet.start < self.scoreboard.snd_max:
            return ack.ack < packet.end or packet.end <= self.scoreboard.snd_una
        if ack.highest_acked_seq <= packet.start:
            return True
        skew_s = min(2 * (packet.time - ack.time), MAX_DIRECTION_SKEW_S)
        self._receiver_side.timing_error = max(self._receiver_side.timing_error, skew_s)
        return False

    def _on_new_range(self, packet: SegmentRecord, segment: Segment, segments: int) -> int:
        scoreboard, window, length = self.scoreboard, self.window, segment.payload_len
        was_idle: bool = scoreboard.snd_una == scoreboard.snd_max
        gap = self._extend_uncaptured(packet.start, packet)
        self.uncaptured.process_skipped_ids(packet, gap)
        self.original_segments += segments if length else 0
        self.first_send_time = min(self.first_send_time, packet.send_time)
        is_full_sized: bool = length == segments * self.mss_estimator.mss
        more_follows: bool = is_full_sized and not segment.flags & PSH
        is_open: bool = not window.is_closed(self.mss_estimator.mss)
        kind = NEW_DATA if self.uncaptured.ack_ahead is None else self.uncaptured.match_ack_ahead(packet, segments)
        lost_tail: bool = kind == UNKNOWN_RETRANSMIT
        if kind == OUT_OF_ORDER:
            self._recorder.record_event(OUT_OF_ORDER, packet.frame, packet.time, packet.start, length, segments)
        elif kind == NEW_DATA and is_open:
            lost_tail = self.uncaptured.is_lost_tail(packet, segments, gap, was_idle, more_follows)
        self.uncaptured.last_was_full = is_full_sized
        if lost_tail:
            record = self._add_lost_tail(packet, was_idle)
            return self._on_retransmission(packet, record, length, segments, more_follows and not gap)
        self.uncaptured.on_new_data(more_follows)
        self.classifier.on_new_data(packet, was_idle)
        scoreboard.extend(packet.end, packet, True)
        self.bytes_in_flight.add(scoreboard.snd_max - scoreboard.snd_una)
        if window.scale_known and window.is_known and length and window.compute_usable(packet.end) <= 0:
            self._recorder.record_event(WINDOW_FULL, packet.frame, packet.time, packet.start, length, segments)
        if scoreboard.count_ranges() > (MAX_RANGES if self.classifier.acks_captured else MAX_RANGES_WITHOUT_ACKS):
            scoreboard.evict_oldest()
        return NEW_DATA

    def _add_lost_tail(self, packet: SegmentRecord, was_idle: bool) -> SegmentRecord:
        idle_s = self.uncaptured.estimate_idle_before_tail(packet) if was_idle else 0.0
        if idle_s:
            self.uncaptured.tail_send_time = packet.send_time - self.classifier.get_idle_time(packet) + idle_s
            self.classifier.on_uncaptured_flight(self.uncaptured.tail_send_time)
            self.intervals.on_uncaptured_flight(self.uncaptured.tail_send_time)
        self.scoreboard.extend(packet.end, packet, False)
        record = self.scoreboard.get_range(self.scoreboard.count_ranges() - 1)
        record.send_time = self.uncaptured.tail_send_time
        return record

    def _extend_uncaptured(self, end: int, reference: SegmentRecord) -> int:
        """Add uncaptured bytes up to `end` to the scoreboard, and return their segment count."""
        scoreboard = self.scoreboard
        if end <= scoreboard.snd_max:
            return 0
        size = end - scoreboard.snd_max
        segments = self.mss_estimator.count_segments(size) if end > scoreboard.first_captured_seq else 0
        self.original_segments += segments
        scoreboard.extend(end, reference, False)
        return segments

    def _on_old_range(self, packet: SegmentRecord, segment: Segment, segments: int) -> int:
        scoreboard, length = self.scoreboard, segment.payload_len
        self.uncaptured.process_skipped_ids(packet, 0)
        predates_capture: bool = packet.start < scoreboard.snd_una and not self.snd_una_known
        if predates_capture and scoreboard.count_ranges() < MAX_RANGES_WITHOUT_ACKS:
            scoreboard.prepend_range(packet.start)
        record = scoreboard.find_record(packet)
        if self._is_reordered_original(packet, record):
            self._recorder.record_event(OUT_OF_ORDER, packet.frame, packet.time, packet.start, length, segments)
            scoreboard.mark_captured(packet)
            return OUT_OF_ORDER
        if record is not None and self._path_mtu is not None:
            is_timer_idle: bool = self.classifier.get_idle_time(packet) > self.rtt.get_rto_lower_bound()
            if self._path_mtu.match_retransmission(packet, record, is_timer_idle or self.classifier.state == CA_LOSS):
                return self._on_path_mtu_retransmission(packet, record, length, segments)
        # The ACK delay may be overestimated, so look further ahead for the ACK that triggered this retransmission.
        while not self.classifier.has_loss_evidence(record) and self._has_next_ack_arrived(
            packet, segment.tsecr, self._sender_side.get_min_rtt() / 2
        ):
            self._process_next_ack(packet.send_time)
            record = scoreboard.find_record(packet)
        if packet.end > scoreboard.snd_max:
            self.original_segments += (packet.end - scoreboard.snd_max) // self.mss_estimator.mss
            scoreboard.extend(packet.end, packet, True)
            record = scoreboard.find_record(packet)
        return self._on_retransmission(packet, record, length, segments, False)

    def _on_path_mtu_retransmission(
        self, packet: SegmentRecord, record: SegmentRecord, length: int, segments: int
    ) -> int:
        """Record a retransmission that is no loss, and to which the sender has no congestion response."""
        retransmission: Retransmission = Retransmission()
        retransmission.start, retransmission.end, retransmission.segments = packet.start, packet.end, segments
        retransmission.frame, retransmission.time = packet.frame, packet.time
        retransmission.earlier_frame = record.frame if record.captured else 0
        self._recorder.record_retransmission(PATH_MTU_RETRANSMIT, retransmission, 0)
        self._timed_out_end = 0
        self.retransmitted_bytes += length
        self.classifier.on_new_data(packet, packet.start <= self.scoreboard.snd_una)
        self.scoreboard.replace_transmission(packet)
        if packet.end > self.scoreboard.snd_max:
            self.scoreboard.extend(packet.end, packet, True)
        return PATH_MTU_RETRANSMIT

    def _is_reordered_original(self, packet: SegmentRecord, record: SegmentRecord | None) -> bool:
        if record is not None and record.retransmission is None:
            return not record.captured and self.uncaptured.is_reordered_original(packet, record)
        retransmission = self.spurious.find_latest(packet.start)
        if retransmission is None or retransmission.gap_record is None:
            return False
        if not self.uncaptured.is_reordered_original(packet, retransmission.gap_record):
            return False
        retransmission.gap_record = None
        self.spurious.mark_spurious(retransmission, retransmission.segments, packet.frame)
        return True

    def _on_retransmission(
        self, packet: SegmentRecord, record: SegmentRecord | None, length: int, segments: int, mid_flight: bool
    ) -> int:
        scoreboard, classifier = self.scoreboard, self.classifier
        self.uncaptured.on_retransmission(segments)
        follows_uncaptured: bool = mid_flight or self.uncaptured.missed_timeouts + self.uncaptured.tail_segments > 0
        retransmission: Retransmission = classifier.create_retransmission(packet, record, segments, follows_uncaptured)
        if retransmission.kind != UNKNOWN_RETRANSMIT:
            self.episodes.on_retransmission(retransmission, packet.send_time, record, self.mss_estimator.mss)
        classifier.on_retransmission(retransmission, packet, record)
        self.spurious.add(retransmission, self.mss_estimator.mss)
        self._recorder.record_retransmission(retransmission.kind, retransmission, retransmission.trigger_frame)
        if retransmission.kind == RTO_RETRANSMIT and self.window.is_known and not self.window.advertised and length:
            # The receiver retracted its window (RFC 9293 §3.8.6).
            self._recorder.record_event(ZERO_WINDOW_PROBE, packet.frame, packet.time, packet.start, length, 1)
        self._count_retransmission(retransmission, record, length)
        if classifier.acks_captured and (packet.start < scoreboard.snd_una or (record is not None and record.sacked)):
            self.spurious.mark_spurious(retransmission, segments, classifier.ack_frame)
        scoreboard.mark_retransmitted(packet, retransmission)
        return retransmission.kind

    def _count_retransmission(self, retransmission: Retransmission, record: SegmentRecord | None, length: int) -> None:
        if record is not None and record.captured:
            self.retransmit_delays.add(max(0.0, retransmission.time - record.time))
        self.max_attempt_count = max(self.max_attempt_count, retransmission.attempt_count)
        self.retransmitted_bytes += length
        if not length:  # a FIN without payload
            retransmission.segments = 0
            return
        self.retransmitted_segments += retransmission.segments
        if record is not None and not record.captured:
            self.retransmitted_uncaptured += retransmission.segments
        payload = min(length, self.mss_estimator.mss)
        if retransmission.kind == RTO_RETRANSMIT and payload > self.max_timed_out_payload:
            self.max_timed_out_payload, self._timed_out_end = payload, retransmission.start + payload
        elif payload < self.max_timed_out_payload and retransmission.start < self._timed_out_end:
            self._timed_out_end = 0

    def _process_next_ack(self, max_arrival_time: float) -> None:
        scoreboard, classifier = self.scoreboard, self.classifier
        ack = self.acks.pop()
        arrival_time = min(ack.time + self._sender_side.get_min_rtt(), max_arrival_time)
        if ack.highest_acked_seq > scoreboard.snd_max or not self.snd_una_known:
            self._extend_to_cover_ack(ack, arrival_time)
        outstanding: bool = scoreboard.snd_max > scoreboard.snd_una and self.snd_una_known
        highest_sacked = scoreboard.highest_sacked
        scoreboard.apply_ack(ack)
        if ack.block_count:
            self._process_sack_blocks(ack)
        is_current: bool = ack.ack >= scoreboard.snd_una
        repeated: bool = outstanding and is_current and ack.is_pure and ack.same_window and not scoreboard.newly_acked
        # RFC 5681 §2, RFC 6675 §2
        is_duplicate: bool = repeated or (scoreboard.newly_sacked > 0 and self.snd_una_known)
        if is_current:
            if not self.window.advertised and self.window.is_known and ack.window and outstanding:
                classifier.window_open_time = arrival_time
            self.window.update(ack.ack, ack.window)
        rtt = self._sample_rtt(ack)
        was_in_recovery: bool = classifier.state != CA_OPEN
        classifier.on_ack(ack, arrival_time, is_duplicate, was_in_recovery and self.episodes.is_all_spurious())
        self.episodes.on_ack(ack, arrival_time, is_duplicate, was_in_recovery)
        self.intervals.on_ack(ack, arrival_time, rtt, self.mss_estimator.mss)
        self.snd_una_known = True
        if is_duplicate:
            new_gap = scoreboard.highest_sacked - max(highest_sacked, scoreboard.snd_una) - scoreboard.newly_sacked
            self._on_duplicate_ack(ack, new_gap)
        if scoreboard.newly_delivered:
            self._on_delivery(ack, arrival_time)
        if self._recorder.packet_tables is not None:
            rwnd = ack.window if self.window.scale_known or not ack.window else ABSENT
            pipe, delivered = scoreboard.compute_pipe(False), scoreboard.delivered_bytes
            self._recorder.packet_tables.add_ack(ack, arrival_time, rwnd, pipe, delivered, rtt, self.rtt.srtt)

    def _extend_to_cover_ack(self, ack: AckRecord, arrival_time: float) -> None:
        if not self.snd_una_known and ack.ack < self.scoreboard.snd_una:
            self.scoreboard.prepend_range(ack.ack)
        if ack.highest_acked_seq > self.scoreboard.snd_max:
            reference: SegmentRecord = SegmentRecord()
            reference.frame, reference.time = ack.frame, ack.time
            reference.send_time = min(arrival_time, self.classifier.last_send_time)
            reference.tsval = reference.ip_id = ABSENT
            self.first_send_time = min(self.first_send_time, reference.send_time)
            self.uncaptured.on_capture_loss(self._extend_uncaptured(ack.highest_acked_seq, reference))

    def _process_sack_blocks(self, ack: AckRecord) -> None:
        self.classifier.sack_enabled = True
        for _ in range(ack.block_count):
            block = self.acks.pop_block()
            if block.is_dsack:
                acks_were_lost: bool = self.scoreboard.min_original_seq < ack.ack
                self.spurious.on_dsack(block.left, block.right, self.mss_estimator.mss, ack.frame, acks_were_lost)
            else:
                self.scoreboard.apply_sack(block.left, block.right, ack)
            if self._recorder.packet_tables is not None:
                self._recorder.packet_tables.add_sack(ack.frame, ack.time, block.left, block.right)

    def _sample_rtt(self, ack: AckRecord) -> float:
        """Return the RTT sample from `ack`, or 0 if it gives none."""
        rtt_segment = self.scoreboard.rtt_segment
        if ack.is_reset or not rtt_segment.captured or not self._receiver_side.add_sample(rtt_segment.time, ack.time):
            return 0.0
        rtt = max(ack.time, rtt_segment.time) + self._sender_side.get_min_rtt() - rtt_segment.send_time
        if rtt > 0:
            self.rtt.add_sample(rtt, self._sender_side.min_rtt < UNSET_TIME)
        return rtt

    def _on_duplicate_ack(self, ack: AckRecord, new_gap: int) -> None:
        ordinal = self.classifier.duplicate_acks
        self._peer_recorder.record_duplicate_ack(ack, ordinal)
        self.triple_dupack_count += ordinal == DUPACK_THRESHOLD
        if new_gap > 0:
            self.losses.add_loss(self.scoreboard, self.rtt.latest, new_gap)
        elif ordinal <= 1 and not self.classifier.sack_enabled:
            self.losses.add_loss(self.scoreboard, self.rtt.latest, self.mss_estimator.mss)

    def _on_delivery(self, ack: AckRecord, arrival_time: float) -> None:
        scoreboard, missed_bytes = self.scoreboard, self.scoreboard.newly_uncaptured
        if scoreboard.newly_delivered > 1:  # not just a FIN
            self.last_delivery_time = arrival_time
        if scoreboard.rtt_segment.captured:
            payload = min(scoreboard.rtt_segment.end - scoreboard.rtt_segment.start, self.mss_estimator.mss)
            self.max_delivered_payload = max(self.max_delivered_payload, payload)
        if 0 < self._timed_out_end <= scoreboard.snd_una:  # whichever copy arrived, it had that size
            self.max_delivered_payload = max(self.max_delivered_payload, self.max_timed_out_payload)
        if missed_bytes > 1:
            self.missed_bytes += missed_bytes
            self.uncaptured.has_capture_loss = True
            segments = self.mss_estimator.count_segments(missed_bytes)
            self._peer_recorder.record_event(CAPTURE_GAP, ack.frame, ack.time, ack.ack, missed_bytes, segments)
        if scoreboard.covers_retransmission or (self.uncaptured.has_capture_loss and self.classifier.state != CA_OPEN):
            return  # a retransmission may have filled the gap
        if 0 <= arrival_time - scoreboard.reordered_send_time < MAX_REORDERING_RTTS * self.rtt.srtt:
            self._peer_recorder.record_event(ACKED_OUT_OF_ORDER, ack.frame, ack.time, ack.ack, 0, 1)
