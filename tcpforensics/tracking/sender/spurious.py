# cython: language_level=3
"""Detects spurious retransmissions: those for which an earlier transmission was delivered."""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.common.native import Native
from tcpforensics.tracking.event_kinds import FAST_RETRANSMIT, RTO_RETRANSMIT, SPURIOUS_RETRANSMIT
from tcpforensics.tracking.recorder import EventRecorder
from tcpforensics.tracking.records import Retransmission
from tcpforensics.tracking.sender.ack_queue import AckRecord
from tcpforensics.tracking.timing import HalfRtt

MIN_ACK_DELAY_RATIO = 0.5  # of the minimum RTT, which may include queueing: no retransmission is ACKed faster
SETTLED_ACK_DELAY_RATIO = 0.98  # the same, if the minimum has `MIN_SETTLED_SAMPLES` samples and no queue has drained
MIN_SETTLED_SAMPLES = 64
MAX_TRACKED_SEGMENTS = 1 << 15  # awaiting a DSACK; more than the largest windows retransmit per RTT
MAX_CHAIN_LENGTH = 16  # linked retransmissions of one range; about the retry limit of stacks


class SpuriousRetransmissionDetector(Native):
    spurious_segments: int
    spurious_uncaptured: int  # subset whose earlier transmission was not captured
    spurious_lost: int  # subset that was itself lost
    _recorder: EventRecorder
    _receiver_side: HalfRtt
    _recent: dict[int, Retransmission]  # by the start of each wire segment
    _older: dict[int, Retransmission]

    def __init__(self, recorder: EventRecorder, receiver_side: HalfRtt) -> None:
        self._recorder, self._receiver_side, self._recent, self._older = recorder, receiver_side, {}, {}

    def add(self, retransmission: Retransmission, mss: int) -> None:
        if len(self._recent) > MAX_TRACKED_SEGMENTS:
            self._recent, self._older = {}, self._recent
        previous = self.find_latest(retransmission.start)
        retransmission.attempt_count = 1 if previous is None else previous.attempt_count + 1
        retransmission.previous = previous if retransmission.attempt_count % MAX_CHAIN_LENGTH else None
        for index in range(min(retransmission.segments, MAX_TRACKED_SEGMENTS)):
            self._recent[retransmission.start + index * mss] = retransmission

    def on_dsack(self, left: int, right: int, mss: int, frame: int, acks_were_lost: bool) -> None:
        """Apply a DSACK block (RFC 2883). Each accounts for one retransmission, the latest first (RFC 3708 §3)."""
        while left < right:
            retransmission = self.find_latest(left)
            if retransmission is None:
                return
            end = min(right, retransmission.end)
            while retransmission is not None and retransmission.dsacked_segments >= retransmission.segments:
                retransmission = retransmission.previous
            if retransmission is not None:
                self._apply_dsack(retransmission, (end - left + mss - 1) // mss, frame)
                if acks_were_lost:
                    self._mark_earlier_timeouts(retransmission, frame)
            left = end

    def _apply_dsack(self, retransmission: Retransmission, segments: int, frame: int) -> None:
        retransmission.dsacked_segments += segments
        self.mark_spurious(retransmission, retransmission.dsacked_segments - retransmission.spurious_segments, frame)
        if retransmission.presumed_lost:
            retransmission.presumed_lost = False
            self.spurious_lost -= retransmission.segments

    def _mark_earlier_timeouts(self, latest: Retransmission, frame: int) -> None:
        """Mark the timeouts before `latest` as spurious: the transmission that preceded them was delivered."""
        retransmission: Retransmission | None = latest.previous
        while retransmission is not None and retransmission.kind == RTO_RETRANSMIT:
            self.mark_spurious(retransmission, retransmission.segments, frame)
            self._mark_presumed_lost(retransmission)
            retransmission = retransmission.previous

    def _mark_presumed_lost(self, retransmission: Retransmission) -> None:
        """Count `retransmission` as lost after one RTO without an ACK. A later DSACK clears `presumed_lost`."""
        if not retransmission.presumed_lost and not retransmission.dsacked_segments:
            retransmission.presumed_lost = True
            self.spurious_lost += retransmission.segments

    def on_delivery(self, latest: Retransmission, ack: AckRecord, at_snd_una: bool) -> None:
        """Mark as spurious each retransmission that cannot have triggered `ack`, the first ACK to cover its bytes."""
        retransmission: Retransmission | None = latest
        while retransmission is not None and (
            self.is_ack_too_early(retransmission, ack) or (at_snd_una and _has_older_tsecr(retransmission, ack))
        ):
            self.mark_spurious(retransmission, retransmission.segments, ack.frame)
            is_superseded: bool = retransmission is not latest and latest.kind == RTO_RETRANSMIT
            if is_superseded and not self.is_ack_too_early(latest, ack):
                self._mark_presumed_lost(retransmission)
            retransmission = retransmission.previous

    def on_acks_lost(self, timeout: Retransmission, frame: int) -> None:
        """Mark `timeout` and its earlier attempts as spurious: the original was delivered, and its ACK lost."""
        self.mark_spurious(timeout, timeout.segments, frame)
        self._mark_earlier_timeouts(timeout, frame)

    def mark_spurious(self, retransmission: Retransmission, segments: int, evidence_frame: int) -> None:
        segments = min(segments, retransmission.segments - retransmission.spurious_segments)
        if segments <= 0:
            return
        if not retransmission.spurious_segments:
            self._recorder.record_retransmission(SPURIOUS_RETRANSMIT, retransmission, evidence_frame)
        retransmission.spurious_segments += segments
        self.spurious_segments += segments
        if not retransmission.earlier_frame:
            self.spurious_uncaptured += segments
        if retransmission.episode is not None:
            retransmission.episode.spurious_segments += segments

    def clear(self) -> None:
        self._recent.clear()
        self._older.clear()

    def find_latest(self, start: int) -> Retransmission | None:
        return self._recent.get(start) or self._older.get(start)

    def is_ack_too_early(self, retransmission: Retransmission, ack: AckRecord) -> bool:
        is_settled: bool = self._receiver_side.sample_count >= MIN_SETTLED_SAMPLES
        # Without timestamps, partial ACKs prolong one spurious fast retransmission to a series (RFC 6582 §4).
        may_be_series: bool = self.spurious_segments > 0 and retransmission.kind == FAST_RETRANSMIT
        is_tight: bool = is_settled and may_be_series and ack.tsecr == ABSENT
        ratio = SETTLED_ACK_DELAY_RATIO if is_tight else MIN_ACK_DELAY_RATIO
        min_delay = ratio * self._receiver_side.get_min_rtt() - self._receiver_side.timing_error
        return ack.time - retransmission.time < min_delay


def _has_older_tsecr(retransmission: Retransmission, ack: AckRecord) -> bool:
    """RFC 3522 §3.2. Valid only at SND.UNA: elsewhere a delayed ACK echoes an earlier segment (RFC 7323 §4.3)."""
    tsval = retransmission.tsval
    return ack.tsecr != ABSENT and tsval != ABSENT and subtract_serial(ack.tsecr, tsval) < 0
