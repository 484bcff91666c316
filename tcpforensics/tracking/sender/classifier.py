# cython: language_level=3
"""Models the sender's loss recovery state to classify the trigger of each retransmission."""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.event_kinds import (
    FAST_RETRANSMIT,
    POST_RTO_RETRANSMIT,
    RTO_RETRANSMIT,
    TAIL_LOSS_PROBE,
    UNKNOWN_RETRANSMIT,
)
from tcpforensics.tracking.records import Retransmission, SegmentRecord
from tcpforensics.tracking.sender.ack_queue import AckRecord
from tcpforensics.tracking.sender.scoreboard import Scoreboard
from tcpforensics.tracking.sender.timer import RFC_MIN_RTO_S, RetransmissionTimer
from tcpforensics.tracking.sender.traits import SenderTraits
from tcpforensics.tracking.sender_states import CA_LOSS, CA_OPEN, CA_RECOVERY
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD
from tcpforensics.tracking.timing import MIN_RTO_S, MIN_TIMER_RTTS, RTO_TOLERANCE, RttEstimator, TsvalClock

TIMER_THRESHOLD_S = 0.15  # above any response time to an ACK, below the usual minimum RTO of 200 ms
MAX_STALL_BURST_GAP_S = 0.002  # between packets released together after a path stall
MAX_RACK_DELAY_RTTS = 1.0  # the largest reordering window (RFC 8985 §6.2)
MAX_TLP_DELAY_RTOS = 1.5  # a probe is sent within 1 RTO; the timeout after an uncaptured probe at 2


class RetransmissionClassifier(Native):
    state: int
    recovery_point: int  # RFC 6582 §3.2 "recover": recovery ends when this is ACKed
    sack_enabled: bool
    acks_captured: bool
    duplicate_acks: int
    undone: bool  # the latest ACK proved the recovery spurious
    last_send_time: float
    last_ack_time: float
    ack_frame: int  # the latest ACK that reached the sender
    timeout_time: float  # UNSET_TIME unless the current recovery began with a timeout that is not undone
    window_open_time: float  # when a window that had closed over data in flight last opened
    last_seq: int  # start of the latest packet
    uncaptured_tail_bytes: int  # estimated bytes sent beyond the highest captured
    rtt: RttEstimator
    clock: TsvalClock
    scoreboard: Scoreboard
    traits: SenderTraits
    timer: RetransmissionTimer

    _ack_capture_time: float
    _head_lost_time: float  # when SACK showed the latest transmission of the first segment as lost
    _stall_end_time: float  # of the latest pause in new data that a timer could have ended
    _tlp_sent: bool
    _tlp_end_seq: int  # RFC 8985 §7.3: no other probe is sent until this is ACKed
    _retransmit_due_time: float  # without SACK: when ACKs triggered retransmission of the first segment
    _reported_gap_end: int  # the receiver has reported gaps below this
    _in_frto: bool  # RFC 5682
    _missed_acks: bool  # the sender retransmitted ACKed data, so its next ACK covers original segments
    _sack_truncated: bool
    _undo_pending: bool  # the timeout proved spurious, but the sender may not notice
    _undone_recovery_point: int
    _undone_kind: int  # of a retransmission that would continue the undone recovery
    _recovery_point_estimated: bool
    _recovery_start_time: float
    _retransmit_tsval: int

    def __init__(self, scoreboard: Scoreboard, rtt: RttEstimator, clock: TsvalClock, time: float) -> None:
        self.scoreboard, self.rtt, self.clock, self.traits = scoreboard, rtt, clock, SenderTraits()
        self.timer = RetransmissionTimer(rtt, self.traits, time)
        self.last_send_time = self.last_ack_time = time
        self._retransmit_due_time = self._head_lost_time = self.timeout_time = UNSET_TIME
        self._tlp_end_seq = scoreboard.snd_una
        self.window_open_time = self._stall_end_time = -UNSET_TIME

    def on_new_data(self, packet: SegmentRecord, was_idle: bool) -> None:
        if packet.send_time - self.last_send_time > RFC_MIN_RTO_S / 2:
            self._stall_end_time = packet.send_time
        if was_idle:
            self.timer.restart(packet.send_time, packet.frame, packet.time)
            self.timer.progress_time = packet.send_time
        elif self._undo_pending:
            self.traits.has_undo = self.traits.has_undo or self.scoreboard.highest_sacked < self.recovery_point
        elif self.state == CA_OPEN and self.get_idle_time(packet) > MIN_TIMER_RTTS * self.rtt.srtt + MIN_RTO_S:
            # New data after an idle period is the tail loss probe, if its timer has expired (RFC 8985 §7.3).
            self._tlp_sent = packet.send_time - self.timer.start_time > 2 * self.rtt.srtt
        self.last_send_time, self.last_seq = packet.send_time, packet.start

    def on_ack(self, ack: AckRecord, arrival_time: float, is_duplicate: bool, all_spurious: bool) -> None:
        scoreboard = self.scoreboard
        ack_was_lost: bool = (
            self.state == CA_LOSS and arrival_time + self.rtt.stats.minimum < self.timeout_time < UNSET_TIME
        )
        if ack_was_lost:  # else the timer would not have expired; the next ACK supersedes it
            arrival_time = self.last_send_time + self.rtt.stats.minimum
        self.last_ack_time, self.ack_frame, self._ack_capture_time = arrival_time, ack.frame, ack.time
        self.undone = False
        if scoreboard.newly_acked:
            self.timer.restart(arrival_time, ack.frame, ack.time)
            self.duplicate_acks, self.timer.in_backoff, self._tlp_sent = 0, False, False
            self.timer.progress_time, self._head_lost_time = arrival_time, UNSET_TIME
            # A partial ACK triggers a retransmission (RFC 6582 §3.2).
            self._retransmit_due_time = arrival_time if self.state == CA_RECOVERY else UNSET_TIME
        if self.state == CA_OPEN and scoreboard.newly_acked:
            scoreboard.acks_each_segment = False
        if is_duplicate:
            scoreboard.acks_each_segment = not (self.sack_enabled or self._sack_truncated)
            self.duplicate_acks += 1
            self._reported_gap_end = max(self._reported_gap_end, scoreboard.highest_sacked, scoreboard.snd_una + 1)
            is_recovered: bool = self.state == CA_RECOVERY and scoreboard.snd_una >= self.recovery_point
            if self.duplicate_acks == DUPACK_THRESHOLD and (self.state == CA_OPEN or is_recovered):
                self._retransmit_due_time = arrival_time
            if scoreboard.sacked_bytes and scoreboard.rack_xmit_time > scoreboard.get_range(0).get_last_send_time():
                self._head_lost_time = min(self._head_lost_time, arrival_time)
        if self.state == CA_LOSS and not self.traits.lacks_undo:
            self._undo_pending = self._undo_pending or self._is_timeout_spurious(ack)
        if self.state != CA_OPEN and not ack_was_lost:
            self._advance_recovery(is_duplicate, all_spurious)

    def on_retransmission(
        self, retransmission: Retransmission, packet: SegmentRecord, record: SegmentRecord | None
    ) -> None:
        self._learn_traits(retransmission.kind, packet, record)
        self._undo_pending = False
        if retransmission.kind == TAIL_LOSS_PROBE:
            self._tlp_sent, self._tlp_end_seq = True, packet.end
        elif retransmission.kind != UNKNOWN_RETRANSMIT:
            self._enter_recovery(retransmission.kind, packet)
        if retransmission.kind == TAIL_LOSS_PROBE or packet.start <= self.scoreboard.snd_una:
            self.timer.restart(packet.send_time, packet.frame, packet.time)
            self._retransmit_due_time = self._head_lost_time = UNSET_TIME
        self.last_send_time, self.last_seq = packet.send_time, packet.start

    def on_uncaptured_retransmission(self, record: SegmentRecord, packet: SegmentRecord) -> None:
        """Handle an ACK-triggered retransmission that was lost before the capture point."""
        if self.state == CA_OPEN:
            self._enter_recovery(FAST_RETRANSMIT, packet)
            self._retransmit_tsval = ABSENT
        if record.start <= self.scoreboard.snd_una:
            send_time = min(self._retransmit_due_time, self.last_send_time)
            self.timer.start_time, self._retransmit_due_time = max(self.timer.start_time, send_time), UNSET_TIME
            self._head_lost_time = UNSET_TIME

    def on_uncaptured_flight(self, send_time: float) -> None:
        """Handle a flight, sent after an idle period, that was entirely lost before the capture point."""
        self.timer.start_time = self.timer.progress_time = max(self.timer.start_time, send_time)

    def on_sack_truncated(self) -> None:
        """Fall back to duplicate ACKs, because the snap length truncated an ACK's SACK blocks."""
        self._sack_truncated = True
        self.sack_enabled = self.sack_enabled and self.scoreboard.sacked_bytes > 0

    def correct_recovery_point(self) -> None:
        """Replace an estimated `recovery_point` with SND.MAX, which new data has revealed."""
        if self._recovery_point_estimated:
            self.recovery_point, self._recovery_point_estimated = self.scoreboard.snd_max, False

    def on_tail_revealed(self, send_time: float) -> None:
        """Handle new data after a gap that was sent by `send_time`: a later timeout marked that gap lost."""
        self._recovery_point_estimated = self._recovery_point_estimated or send_time < self.timeout_time < UNSET_TIME
        self.correct_recovery_point()

    def count_missed_timeouts(self, packet: SegmentRecord) -> int:
        """Count the timer expirations, with exponential backoff, in the idle time before `packet`."""
        now, probe_timeout_s = packet.send_time, 0.0
        may_probe: bool = self.state == CA_OPEN and self.sack_enabled and not self.traits.is_basic()
        if may_probe and not (self.scoreboard.sacked_bytes or self._tlp_sent or self.timer.has_rfc_minimum(now)):
            # A single segment's probe allows for a delayed ACK (RFC 8985 §7.2).
            single_segment: bool = self.uncaptured_tail_bytes <= self.scoreboard.snd_una - packet.start
            probe_timeout_s = max(self.rtt.get_linux_rto() / 2 if single_segment else 0.0, 2 * self.rtt.srtt)
        return self.timer.count_expirations(now, self.get_idle_time(packet), probe_timeout_s)

    def is_retransmission_due(self, record: SegmentRecord, rack_xmit_time: float, highest_sacked: int) -> bool:
        """Return whether a sender in this state considers `record` lost and has not retransmitted it since."""
        if self.state == CA_LOSS and record.get_last_send_time() < self.timeout_time and not self._in_frto:
            return record.start < self.recovery_point
        if self.sack_enabled and self.traits.is_basic() and not record.is_original():
            return False  # without RACK, only the timer repeats a retransmission
        return self._is_lost(record, record.is_original(), rack_xmit_time > record.get_last_send_time(), highest_sacked)

    def get_idle_time(self, packet: SegmentRecord) -> float:
        return packet.send_time - max(self.last_send_time, self.last_ack_time)

    def has_loss_evidence(self, record: SegmentRecord | None) -> bool:
        """Return whether ACKs show the latest captured transmission as lost. Inferred ones may be wrong."""
        if record is None:
            return False
        later_delivered: bool = self.scoreboard.rack_xmit_time > record.send_time
        return self._is_lost(record, record.retransmission is None, later_delivered, self.scoreboard.highest_sacked)

    def create_retransmission(
        self, packet: SegmentRecord, record: SegmentRecord | None, segments: int, follows_uncaptured: bool
    ) -> Retransmission:
        """Classify `packet`. `record` is None if already ACKed; `follows_uncaptured`: prior packets are missing."""
        result: Retransmission = Retransmission()
        result.kind = self._classify_trigger(packet, record, follows_uncaptured)
        result.start, result.end, result.segments = packet.start, packet.end, segments
        result.frame, result.time, result.tsval = packet.frame, packet.time, packet.tsval
        result.duplicate_acks = self.duplicate_acks
        if result.kind == RTO_RETRANSMIT or result.kind == TAIL_LOSS_PROBE:
            result.trigger_frame, result.delay = self.timer.frame, max(0.0, packet.time - self.timer.capture_time)
        elif result.kind != UNKNOWN_RETRANSMIT:
            result.trigger_frame, result.delay = self.ack_frame, max(0.0, packet.time - self._ack_capture_time)
        if record is not None and record.captured:
            result.earlier_frame = record.frame
        elif record is not None:
            result.gap_record = SegmentRecord()
            result.gap_record.copy_metadata(record)
        return result

    def _classify_trigger(self, packet: SegmentRecord, record: SegmentRecord | None, follows_uncaptured: bool) -> int:
        if not self.acks_captured:
            return self._classify_by_idle_time(packet)
        if packet.send_time - self.window_open_time < MIN_RTO_S:
            return POST_RTO_RETRANSMIT if self.state == CA_LOSS else FAST_RETRANSMIT
        has_evidence = self.has_loss_evidence(record)
        if not has_evidence and self._is_tail_probe(packet, follows_uncaptured):
            return TAIL_LOSS_PROBE
        # After this idle time the segment is at the sender's SND.UNA, even if the preceding ACK is uncaptured.
        is_timer_idle: bool = self.get_idle_time(packet) > self.rtt.get_rto_lower_bound()
        is_head: bool = packet.start <= self.scoreboard.snd_una or is_timer_idle
        if is_head and self._has_rto_expired(packet, record, has_evidence):
            return RTO_RETRANSMIT
        if self.state == CA_LOSS:
            return FAST_RETRANSMIT if self._ends_timeout_recovery(record, has_evidence) else POST_RTO_RETRANSMIT
        if self.state == CA_RECOVERY or has_evidence or self.duplicate_acks or packet.start < self._reported_gap_end:
            return FAST_RETRANSMIT
        if packet.start < self._undone_recovery_point:
            return self._undone_kind
        if not self.sack_enabled:  # a partial ACK, if the sender's recovery point is beyond the one inferred
            is_partial_ack: bool = self.recovery_point > 0 and packet.start <= self.scoreboard.snd_una
            return FAST_RETRANSMIT if is_partial_ack else UNKNOWN_RETRANSMIT
        # A gap has the next packet's send time, but may predate the retransmission that was just ACKed.
        may_predate: bool = self.scoreboard.covers_retransmission and not (record is None or record.captured)
        return FAST_RETRANSMIT if may_predate else UNKNOWN_RETRANSMIT

    def _is_lost(self, record: SegmentRecord, is_original: bool, later_delivered: bool, highest_sacked: int) -> bool:
        """Apply loss detection. `later_delivered`: a segment sent after `record` was delivered (RFC 8985 §6.2)."""
        if not self.sack_enabled:
            return self._retransmit_due_time < UNSET_TIME and record.start <= self.scoreboard.snd_una
        return later_delivered or (is_original and highest_sacked > record.start)

    def _ends_timeout_recovery(self, record: SegmentRecord | None, has_evidence: bool) -> bool:
        """Return whether ACKs show a transmission since the timeout as lost, which starts a fast recovery."""
        if record is None or record.get_last_send_time() < self.timeout_time:
            return False
        if not self.sack_enabled:  # not every stack has the `recover` check of RFC 6582 §3.2
            min_duplicate_acks = 1 if record.start >= self.recovery_point else DUPACK_THRESHOLD
            return self.duplicate_acks >= min_duplicate_acks and record.start <= self.scoreboard.snd_una
        is_lost: bool = has_evidence and record.get_last_send_time() < self.scoreboard.rack_xmit_time
        return is_lost and not record.is_original() and not self.traits.is_basic()

    def _classify_by_idle_time(self, packet: SegmentRecord) -> int:
        """Classify without ACKs. Duplicate ACKs require later segments; if none was sent, the trigger is a timer."""
        threshold_s = TIMER_THRESHOLD_S if packet.start == self.last_seq else RFC_MIN_RTO_S
        return RTO_RETRANSMIT if self.get_idle_time(packet) > threshold_s else UNKNOWN_RETRANSMIT

    def _is_tail_probe(self, packet: SegmentRecord, follows_uncaptured: bool) -> bool:
        """RFC 8985 §7.2 and §7.3: the last segment, once, outside recovery, with nothing SACKed."""
        scoreboard = self.scoreboard
        if self.state != CA_OPEN or not self.sack_enabled or scoreboard.sacked_bytes or packet.end < scoreboard.snd_max:
            return False
        if packet.start > scoreboard.snd_una:
            return True
        if self._tlp_sent or follows_uncaptured or scoreboard.snd_una < self._tlp_end_seq or self.traits.is_basic():
            return False
        return packet.send_time - self.timer.start_time < MAX_TLP_DELAY_RTOS * self.rtt.get_linux_rto()

    def _has_rto_expired(self, packet: SegmentRecord, record: SegmentRecord | None, has_evidence: bool) -> bool:
        now, min_rtt = packet.send_time, self.rtt.stats.minimum
        elapsed_s, since_ack_s = now - self.timer.start_time, now - self.last_ack_time
        was_spurious: bool = self._undo_pending or (
            self.scoreboard.snd_una < self._undone_recovery_point and self._undone_kind == POST_RTO_RETRANSMIT
        )
        if was_spurious and elapsed_s < self.timer.last_rto / 2:
            return False  # the RTO stays backed off after a spurious timeout
        if record is not None and self._is_left_to_timer(packet, record, has_evidence):
            return True
        if not self.clock.is_confirmed and self.sack_enabled and now - self.last_send_time < MAX_STALL_BURST_GAP_S:
            # A stalled path releases its queue in one burst, so only packet order is informative.
            if has_evidence:
                return False
            if record is not None and record.retransmission is not None and now - record.send_time < min_rtt / 2:
                # Too early for an ACK to trigger a second retransmission.
                return now - self.timer.progress_time > min_rtt
        if has_evidence and self.sack_enabled:
            # RACK's reordering timer expires within one RTT of the ACK (RFC 8985 §6.2).
            max_response_s = min(TIMER_THRESHOLD_S, self.rtt.srtt + MIN_RTO_S)
            return elapsed_s > min_rtt + TIMER_THRESHOLD_S and since_ack_s > max_response_s
        if has_evidence:  # without SACK, fast retransmit is immediate unless an unobserved queue delays it
            is_overdue: bool = now - self._retransmit_due_time > TIMER_THRESHOLD_S
            return is_overdue and (self.clock.is_confirmed or since_ack_s > TIMER_THRESHOLD_S)
        if record is not None and record.retransmission is not None and record.retransmission.kind == RTO_RETRANSMIT:
            return True  # only the timer repeats a timeout
        if self.state == CA_OPEN and not self.duplicate_acks and record is not None:
            # No ACK can have triggered it. A stalled path may have delayed the original until just now.
            return elapsed_s > min_rtt or (not self.clock.is_confirmed and now - self._stall_end_time < min_rtt)
        if record is not None and record.captured and since_ack_s > max(TIMER_THRESHOLD_S, self.rtt.srtt):
            return True
        return elapsed_s > min(min_rtt + TIMER_THRESHOLD_S, 3 * self.rtt.srtt + MIN_RTO_S)

    def _is_left_to_timer(self, packet: SegmentRecord, record: SegmentRecord, has_evidence: bool) -> bool:
        """Return whether no ACK can have triggered `packet`, although ACKs may still be arriving."""
        now, rtt = packet.send_time, max(self.rtt.srtt, self.rtt.latest)
        min_rto = (1 - RTO_TOLERANCE) * self.timer.estimate_rto(now)
        if has_evidence or (self.sack_enabled and self._head_lost_time < UNSET_TIME):
            # RACK would have retransmitted it before any other data.
            if record.is_original() and not (self.traits.is_basic() or self.timer.has_rfc_minimum(now)):
                return False  # its retransmissions may all have been lost before the capture point
            is_ignored: bool = self.last_send_time - self._head_lost_time > MAX_RACK_DELAY_RTTS * rtt
            return is_ignored and not self.traits.has_rack and now - self.timer.progress_time > min_rto
        if record.is_original() or self.state != CA_RECOVERY:
            return False
        is_silent: bool = now - max(self.last_ack_time, record.send_time) > rtt
        if record.retransmission is not None and self.sack_enabled and is_silent:
            return True
        if record.retransmission is not None and not self.traits.has_rack:
            # Most stacks do not restart the timer at a fast retransmission, and the minimum RTO may be unknown.
            min_age_s = min_rto if self.traits.has_rfc_rto else max(TIMER_THRESHOLD_S, self.rtt.stats.minimum)
            if now - self.timer.progress_time > min_age_s:
                return True
        # NewReno retransmits a segment once, and may restart the timer only at the first partial ACK (RFC 6582 §4).
        is_newreno: bool = not self.sack_enabled and self.scoreboard.snd_una < self.recovery_point
        return is_newreno and now - self._recovery_start_time > min_rto

    def _learn_traits(self, kind: int, packet: SegmentRecord, record: SegmentRecord | None) -> None:
        traits, now, srtt = self.traits, packet.send_time, self.rtt.srtt
        if self._undo_pending or (self.state == CA_OPEN and self._continues_undone_recovery(kind, packet)):
            traits.lacks_undo = traits.lacks_undo or (kind != RTO_RETRANSMIT and not traits.has_undo)
        if record is None or not record.captured:
            return
        if kind == TAIL_LOSS_PROBE:
            traits.has_tail_probes |= packet.start > self.scoreboard.snd_una and now - self.last_send_time > srtt
        elif kind == RTO_RETRANSMIT:
            is_early: bool = self.state == CA_RECOVERY and now - record.send_time < self.rtt.stats.minimum
            traits.lacks_rack |= is_early or self.last_send_time - self._head_lost_time > srtt
            self.timer.learn_minimum(now, record, self.clock.is_confirmed and self.sack_enabled)
        elif kind == FAST_RETRANSMIT and self.state == CA_OPEN and self.duplicate_acks == DUPACK_THRESHOLD:
            traits.lacks_rack |= now - self._head_lost_time > MIN_TIMER_RTTS * srtt + MIN_RTO_S
        elif kind == FAST_RETRANSMIT and self.state != CA_OPEN and self.sack_enabled and not traits.is_basic():
            is_repair: bool = record.retransmission is not None and self.scoreboard.rack_xmit_time > record.send_time
            traits.has_rack |= is_repair and self.last_send_time - self._head_lost_time < srtt

    def _continues_undone_recovery(self, kind: int, packet: SegmentRecord) -> bool:
        if packet.start >= self._undone_recovery_point or kind != self._undone_kind:
            return False
        return kind == POST_RTO_RETRANSMIT or not (self.duplicate_acks or self.scoreboard.sacked_bytes)

    def _enter_recovery(self, kind: int, packet: SegmentRecord) -> None:
        if self.state == CA_OPEN:
            self._retransmit_tsval = packet.tsval if kind != POST_RTO_RETRANSMIT else ABSENT
        is_recovered: bool = self.state == CA_LOSS or self.scoreboard.snd_una >= self.recovery_point
        if self.state == CA_OPEN and self._continues_undone_recovery(kind, packet):
            self.recovery_point = self._undone_recovery_point
        elif self.state == CA_OPEN or kind == RTO_RETRANSMIT or (kind == FAST_RETRANSMIT and is_recovered):
            self._recovery_start_time = packet.send_time
            self.recovery_point = self.scoreboard.snd_max + self.uncaptured_tail_bytes
            self._recovery_point_estimated = self.uncaptured_tail_bytes > 0
        if kind == FAST_RETRANSMIT:
            self.timeout_time = UNSET_TIME
        elif kind == RTO_RETRANSMIT:
            self._in_frto = self.state == CA_OPEN or self.timer.in_backoff  # RFC 5682 §3.1
            self.timeout_time = packet.send_time
            self.timer.on_expiry(packet.send_time)
            self._missed_acks, self.duplicate_acks = packet.end < self.scoreboard.snd_una, 0
        else:
            self._in_frto = False
        self.state = CA_RECOVERY if kind == FAST_RETRANSMIT else CA_LOSS

    def _advance_recovery(self, is_duplicate: bool, all_spurious: bool) -> None:
        scoreboard, snd_una = self.scoreboard, self.scoreboard.snd_una
        if self._is_undone(all_spurious):
            self._undone_kind = POST_RTO_RETRANSMIT if self.state == CA_LOSS else FAST_RETRANSMIT
            self._undone_recovery_point, self.undone = self.recovery_point, True
            self._exit_recovery()
        elif snd_una > self.recovery_point or (snd_una == self.recovery_point and self.sack_enabled):
            self._exit_recovery()  # RFC 6582 §3.2 step 2
        elif is_duplicate and scoreboard.snd_max > self.recovery_point:
            self._in_frto = False

    def _exit_recovery(self) -> None:
        self.state, self._retransmit_due_time, self.timeout_time = CA_OPEN, UNSET_TIME, UNSET_TIME
        self._undo_pending = False

    def _is_undone(self, all_spurious: bool) -> bool:
        """Return whether the sender has left a spurious recovery. If its next packet will show that, wait for it."""
        scoreboard, traits = self.scoreboard, self.traits
        if self.state != CA_LOSS:
            can_detect: bool = self.sack_enabled or self._retransmit_tsval != ABSENT  # RFC 3708, RFC 3522
            return all_spurious and can_detect and not scoreboard.retrans_out and not traits.lacks_undo
        if not self._undo_pending:
            return False
        if traits.has_undo or traits.has_rack or traits.has_tail_probes or scoreboard.snd_una >= self.recovery_point:
            return True
        return scoreboard.sacked_bytes > 0 and not traits.is_basic()  # it retransmits the gaps in either case

    def _is_timeout_spurious(self, ack: AckRecord) -> bool:
        scoreboard = self.scoreboard
        is_unambiguous: bool = self.sack_enabled or not scoreboard.covers_retransmission
        original_acked: bool = scoreboard.min_original_seq < self.recovery_point and is_unambiguous
        if self._in_frto and (original_acked or (self._missed_acks and ack.block_count > 0)):
            return True
        has_timestamps: bool = scoreboard.newly_acked > 0 and ack.tsecr != ABSENT and self._retransmit_tsval != ABSENT
        return has_timestamps and subtract_serial(ack.tsecr, self._retransmit_tsval) < 0  # RFC 3522 §3.2
