# cython: language_level=3
"""Groups retransmissions into recovery episodes, and estimates cwnd from the bytes in flight."""

from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.event_kinds import ECN_ECHO, FAST_RETRANSMIT, RTO_RETRANSMIT, TAIL_LOSS_PROBE
from tcpforensics.tracking.records import RecoveryEpisode, Retransmission, SegmentRecord
from tcpforensics.tracking.sender.ack_queue import AckRecord
from tcpforensics.tracking.sender.classifier import RetransmissionClassifier
from tcpforensics.tracking.sender.scoreboard import Scoreboard
from tcpforensics.tracking.sender_states import CA_LOSS, CA_OPEN
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD
from tcpforensics.tracking.timing import TIMING_ERROR_S, HalfRtt, RttEstimator

SILENT_REDUCTION_RATIO = 0.85  # of cwnd; segmentation offload keeps a round's peak above this
MAX_REDUCED_RATIO = 0.74  # of cwnd: just above what CUBIC keeps
MAX_LOW_ROUNDS = 4  # consecutive rounds under the estimate; a growing cwnd passes it sooner
MAX_OVERLAP_RTTS = 3  # in a longer recovery, later losses are repaired before it ends and cost no reduction


class RecoveryEpisodeTracker(Native):
    stored: list[RecoveryEpisode]
    first_timeout_times: dict[int, float] | None  # by number, of episodes that began with another trigger
    loss_episode_count: int  # episodes with a retransmission
    reduction_count: int  # loss episodes plus ECN reductions, minus undone ones
    current: RecoveryEpisode | None
    cwnd: float  # segments
    rtt: RttEstimator

    _scoreboard: Scoreboard
    _classifier: RetransmissionClassifier
    _sender_side: HalfRtt
    _recovery_point: int  # its ACK ends the episode; an ECE up to it starts none
    _last_ended: RecoveryEpisode | None  # the sends that follow it measure `cwnd_after`
    _successor: RecoveryEpisode | None  # repairs data sent during `current`; reduces cwnd again when that ends
    _round_end: int  # its ACK ends the current round
    _round_peak: float
    _last_pipe: float
    _low_round_count: int
    _pending_ecn: RecoveryEpisode | None  # started by ECE; no CWR yet
    _first_dupack_frame: int  # since the cumulative ACK last advanced
    _third_dupack_frame: int
    _dupack_time: float
    _dupack_rtt: float

    def __init__(self, classifier: RetransmissionClassifier, sender_side: HalfRtt) -> None:
        self._scoreboard, self._classifier, self.rtt = classifier.scoreboard, classifier, classifier.rtt
        self._sender_side, self.stored = sender_side, []

    def on_send(self, send_time: float, mss: int) -> None:
        if self.current is not None and self.current.kind != TAIL_LOSS_PROBE:
            self.cwnd = self._estimate_pipe(mss)
            return
        self._last_pipe = self._estimate_pipe(mss)
        if self._last_ended is not None and self._may_predate_end(self._last_ended, send_time):
            return
        self.cwnd, self._round_peak = max(self.cwnd, self._last_pipe), max(self._round_peak, self._last_pipe)
        if self._last_ended is not None:
            if send_time - self._last_ended.end > self.rtt.srtt / 2 and self._last_ended.cwnd_after:
                self._last_ended = None
            else:
                self._last_ended.cwnd_after = self.cwnd

    def restart_after_idle(self) -> None:
        """Discard the cwnd estimate, which may be invalid after an idle period (RFC 5681 §4.1)."""
        self.cwnd, self._last_ended = 0.0, None

    def on_retransmission(
        self, retransmission: Retransmission, send_time: float, record: SegmentRecord | None, mss: int
    ) -> None:
        episode = self.current
        if episode is None or episode.kind == ECN_ECHO:
            episode = self._begin_episode(retransmission.kind, retransmission.frame, send_time)
            self._number_episode(episode)
            self._record_loss(episode, retransmission, record, mss)
        elif self._is_in_next_window(episode, retransmission, send_time):
            if self._successor is None:
                self._successor = self._create_episode(retransmission.kind, retransmission.frame, send_time)
                self._number_episode(self._successor)
                self._record_loss(self._successor, retransmission, record, mss)
                self._successor.first_duplicate_frame = self._successor.third_duplicate_frame = 0
                self._successor.retransmit_delay = UNSET_TIME
            episode = self._successor
        elif episode.kind == TAIL_LOSS_PROBE and retransmission.kind != TAIL_LOSS_PROBE:
            episode.kind = retransmission.kind
            self._record_loss(episode, retransmission, record, mss)
        episode.retransmitted_segments += retransmission.segments
        if retransmission.kind == RTO_RETRANSMIT and episode.kind != RTO_RETRANSMIT and not episode.timeouts:
            if self.first_timeout_times is None:
                self.first_timeout_times = {}
            self.first_timeout_times[episode.number] = send_time
        episode.timeouts += retransmission.kind == RTO_RETRANSMIT
        episode.end, episode.last_frame = send_time, retransmission.frame
        self._recovery_point = self._scoreboard.snd_max
        retransmission.episode = episode

    def on_cwr(self, seq: int, mss: int) -> None:
        """Set the pending ECN episode's flight size: CWR marks `seq` as the first new data after the ECE arrived."""
        if self._pending_ecn is not None:
            self._pending_ecn.flight_segments, self._pending_ecn = (seq - self._pending_ecn.missing_start) / mss, None
            self._recovery_point = max(self._recovery_point, seq)

    def is_all_spurious(self) -> bool:
        return self.current is not None and 0 < self.current.retransmitted_segments <= self.current.spurious_segments

    def on_ack(self, ack: AckRecord, arrival_time: float, is_duplicate: bool, was_in_recovery: bool) -> None:
        if self._scoreboard.newly_acked:
            self._first_dupack_frame = self._third_dupack_frame = 0
        if is_duplicate:
            self._record_dupack(ack)
        if not ack.ece:
            self._pending_ecn = None
        episode = self.current
        if episode is None:
            if self._scoreboard.snd_una > self._round_end:
                self._end_round()
            if ack.ece and ack.ack > self._recovery_point and self._pending_ecn is None:  # RFC 3168 §6.1.2
                self._pending_ecn = self._begin_episode(ECN_ECHO, ack.frame, arrival_time)
                self._pending_ecn.rtt, self._pending_ecn.missing_start = self.rtt.latest, ack.ack
                self._recovery_point = self._scoreboard.snd_max
        elif self._classifier.state != CA_OPEN and self._scoreboard.snd_una < self._classifier.recovery_point:
            episode.partial_acks += self._scoreboard.newly_acked > 0
        elif was_in_recovery or self._scoreboard.snd_una >= self._recovery_point:
            self._end_episode(episode, ack.frame, arrival_time)

    def _may_predate_end(self, episode: RecoveryEpisode, send_time: float) -> bool:
        """Return whether a duplicate ACK may have released this send, which would inflate the flight without SACK."""
        if self._classifier.sack_enabled or not episode.number or send_time - episode.end > TIMING_ERROR_S:
            return False
        return self._last_pipe > MAX_REDUCED_RATIO * episode.cwnd_before > 0

    def _end_round(self) -> None:
        """Follow a reduction that no packet signals, as by a delay-based algorithm or after a drop in the host."""
        is_drained: bool = self._scoreboard.snd_una == self._scoreboard.snd_max  # the data may have run out
        peak = self.cwnd if is_drained else self._round_peak
        self._low_round_count = self._low_round_count + 1 if peak <= self.cwnd - 1 else 0
        if peak and (peak < SILENT_REDUCTION_RATIO * self.cwnd - 0.5 or self._low_round_count >= MAX_LOW_ROUNDS):
            self.cwnd, self._low_round_count = self._last_pipe, 0
        self._round_end, self._round_peak = self._scoreboard.snd_max, 0.0

    def _is_in_next_window(self, episode: RecoveryEpisode, retransmission: Retransmission, send_time: float) -> bool:
        """Return whether data sent during `episode` was lost, which is a new congestion event (RFC 5681 §4.3)."""
        classifier = self._classifier
        if retransmission.kind != FAST_RETRANSMIT or episode.kind != FAST_RETRANSMIT or episode.timeouts:
            return False
        if (
            classifier.state == CA_OPEN
            or not classifier.sack_enabled
            or retransmission.start < classifier.recovery_point
        ):
            return False
        return self._successor is not None or send_time - episode.start < MAX_OVERLAP_RTTS * self.rtt.srtt

    def _number_episode(self, episode: RecoveryEpisode) -> None:
        self.loss_episode_count += 1
        episode.number = self.loss_episode_count

    def _estimate_pipe(self, mss: int) -> float:
        if self._classifier.state == CA_LOSS and self.current is not None:
            # All data outstanding at the timeout is considered lost (RFC 5681 §3.1).
            new_bytes = max(0, self._scoreboard.snd_max - self._classifier.recovery_point)
            return max(1.0, (self._scoreboard.retrans_out + new_bytes) / mss)
        pipe: float = self._scoreboard.compute_pipe(self._classifier.state != CA_OPEN) / mss
        if not self._classifier.sack_enabled:  # each duplicate ACK means that one segment left the network
            return max(1.0, pipe - self._classifier.duplicate_acks)
        return pipe

    def _record_dupack(self, ack: AckRecord) -> None:
        if not self._first_dupack_frame:
            self._first_dupack_frame, self._dupack_time, self._dupack_rtt = ack.frame, ack.time, self.rtt.latest
        if self._classifier.duplicate_acks == DUPACK_THRESHOLD:
            self._third_dupack_frame = ack.frame
            if not self._classifier.sack_enabled:
                self._dupack_time = ack.time

    def _create_episode(self, kind: int, frame: int, time: float) -> RecoveryEpisode:
        episode: RecoveryEpisode = RecoveryEpisode()
        episode.kind, episode.start, episode.end = kind, time, time
        episode.first_frame = episode.last_frame = frame
        self.stored.append(episode)
        self.reduction_count += 1
        return episode

    def _begin_episode(self, kind: int, frame: int, time: float) -> RecoveryEpisode:
        episode = self._create_episode(kind, frame, time)
        episode.cwnd_before = self.cwnd
        self.current, self._last_ended = episode, None
        return episode

    def _record_loss(
        self, episode: RecoveryEpisode, retransmission: Retransmission, record: SegmentRecord | None, mss: int
    ) -> None:
        episode.missing_start, episode.missing_end = retransmission.start, retransmission.end
        episode.original_frame = retransmission.earlier_frame
        episode.original_send_time = episode.start if record is None else record.send_time
        episode.flight_segments = (self._scoreboard.snd_max - retransmission.start) / mss
        episode.first_duplicate_frame = self._first_dupack_frame
        episode.third_duplicate_frame = self._third_dupack_frame
        episode.rtt = self._dupack_rtt if self._first_dupack_frame else self.rtt.latest
        episode.retransmit_delay = UNSET_TIME
        by_timer: bool = retransmission.kind == RTO_RETRANSMIT or retransmission.kind == TAIL_LOSS_PROBE
        if self._first_dupack_frame and not by_timer:
            if not self._sender_side.is_measured:
                self._sender_side.add_upper_bound(self._dupack_time, retransmission.time)
            delay = retransmission.time - self._dupack_time - self._sender_side.get_min_rtt()
            episode.retransmit_delay = max(0.0, delay)

    def _end_episode(self, episode: RecoveryEpisode, frame: int, time: float) -> None:
        episode.end, episode.last_frame, episode.finished = max(time, episode.end), frame, True
        episode.undone = self._classifier.undone or self.is_all_spurious()
        self.reduction_count -= episode.undone
        successor = self._successor
        self.current, self._successor = successor, None
        if successor is None:
            self._last_ended, self.cwnd, self._round_peak, self._low_round_count = episode, 0.0, 0.0, 0
            self._recovery_point, self._round_end = self._scoreboard.snd_una, self._scoreboard.snd_max
        elif self._scoreboard.retrans_out and not episode.timeouts:
            episode.cwnd_after = successor.cwnd_before = self.cwnd
            self._recovery_point = self._scoreboard.snd_max
        else:  # already repaired, so cwnd is not reduced again
            self._end_episode(successor, frame, time)
            self._last_ended = episode
