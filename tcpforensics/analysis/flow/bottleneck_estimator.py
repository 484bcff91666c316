# cython: language_level=3
"""Estimates the bottleneck from ACKs: with a standing queue, the delivery rate equals the link rate."""

from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.event_kinds import FAST_RETRANSMIT
from tcpforensics.tracking.records import RecoveryEpisode
from tcpforensics.tracking.sender.intervals import SenderInterval
from tcpforensics.tracking.sender_states import SENDING

MIN_QUEUED_SEGMENTS = 1.5  # one segment's serialization delay is not queueing
MIN_QUEUE_DELAY_S = 0.0007  # host jitter is smaller
MIN_QUEUE_RTT_SHARE = 0.04  # of the base RTT: the jitter bound for long paths
MIN_RTT_SAMPLES = 2  # a single sample may be a delayed ACK
MAX_ACK_GAP_SHARE = 0.85  # of a round; a queue disperses ACKs, whereas a longer route leaves them in one burst
MAX_ACK_GAP_RATIO = 3.0  # times the mean gap; a longer gap indicates cross traffic
GAP_JITTER_S = 0.002  # host jitter in an inter-ACK gap
LATE_RETRANSMIT_RTTS = 0.35  # RACK's reordering window is 0.25 RTT (RFC 8985 §6.2)
PLATEAU_TOLERANCE = 0.03  # relative rate difference within one plateau
PLATEAU_SHARE = 0.35  # of the sending time; a sawtooth spends 0.1 within PLATEAU_TOLERANCE of any rate
MIN_ROUNDS = 3  # at one rate; two may match by chance
QUEUED_PLATEAU_SHARE = 0.2  # of the queued time; with cross traffic, only the fastest rounds show the link rate
SUSTAINED_QUEUE_SHARE = 0.25  # of the sending time; above it, faster rounds are a shaper's bursts
RATE_EXCEEDED_RATIO = 1.4  # times the link rate: more than the timing error of one round
RATE_EXCEEDED_SHARE = 0.025  # of the sending time; ACK compression inflates the rate of a few rounds
MAX_BURST_SHARE = 0.25  # of a round, for sending its burst and for the base RTT; the link is busy for the rest
MIN_DISPERSED_ROUND_S = 0.02  # a receiver's scheduling disperses ACKs over less
MIN_SHARED_FAST_SHARE = 0.4  # of the bytes; beside one equal flow, half of all segments follow one of their own
MAX_STORED_ROUNDS = 2048  # above this, every second round is dropped to bound memory and sort time


class BottleneckEstimator(Native):
    rate: float  # this flow's payload bytes/s at saturation; 0 if it never saturated the link
    is_exact: bool  # `rate` was steady, so it is the link rate and not a share of it
    max_queue_delay: float  # seconds
    queued_seconds: float
    base_rtt: float
    mss: int
    clock_resolution: float  # of the capture clock, if it is coarse
    upstream_queue_unobservable: bool  # RTT samples exclude any queue before the capture point
    has_upstream_queue: bool  # inferred from late retransmissions

    _queued: list[SenderInterval]
    _uncontended: list[SenderInterval]  # queued rounds without evidence of cross traffic
    _steady: list[SenderInterval]
    _rounds: list[SenderInterval]
    _sending_seconds: float  # total duration of `_rounds`
    _total_seconds: float

    def __init__(self) -> None:
        self._queued, self._uncontended, self._steady, self._rounds = [], [], [], []

    def update_estimate(self, intervals: list[SenderInterval]) -> None:
        if len(self._rounds) > MAX_STORED_ROUNDS:
            self._queued, self._uncontended, self._steady = self._queued[::2], self._uncontended[::2], self._steady[::2]
            self._rounds, self._sending_seconds = self._rounds[::2], self._sending_seconds / 2
        for item in intervals:
            interval: SenderInterval = item
            if interval.kind == SENDING:
                self._add_round(interval)
        self.rate, self.is_exact = 0.0, False
        if len(self._queued) >= MIN_ROUNDS:
            queued_s = _sum_seconds_above(self._queued, 0.0)
            self.rate = self._fit_plateau(self._uncontended, QUEUED_PLATEAU_SHARE * queued_s)
            self.rate = self.rate or _get_rate(_sort_fastest_first(self._queued)[len(self._queued) // 2])
        may_have_queue: bool = self.upstream_queue_unobservable or len(self._queued) > 0
        if not self.is_exact and len(self._steady) >= 2 * MIN_ROUNDS and may_have_queue:
            self.rate = self._fit_plateau(self._steady, PLATEAU_SHARE * self._sending_seconds) or self.rate
        if self._is_rate_exceeded():
            self.rate, self.is_exact = 0.0, False

    def detect_upstream_queue(self, episodes: list[RecoveryEpisode]) -> None:
        """Set `has_upstream_queue` if over 2/3 of the fast retransmissions in `episodes` were late, as if queued."""
        late_count: int = 0
        timed_count: int = 0
        max_delay = LATE_RETRANSMIT_RTTS * self.base_rtt + GAP_JITTER_S + 2 * self.clock_resolution
        for item in episodes:
            episode: RecoveryEpisode = item
            if episode.retransmit_delay < UNSET_TIME and episode.kind == FAST_RETRANSMIT:
                timed_count += 1
                late_count += episode.retransmit_delay > max_delay
        self.has_upstream_queue = 3 * late_count > 2 * timed_count

    def is_rate_a_share(self) -> bool:
        """Return whether, at `rate`, many ACKs came faster still: other traffic has the rest of a faster link."""
        fast_bytes, total_bytes = 0, 0
        for item in self._rounds:
            interval: SenderInterval = item
            if abs(_get_rate(interval) - self.rate) < PLATEAU_TOLERANCE * self.rate and not interval.drained:
                fast_bytes += interval.fast_acked_bytes
                total_bytes += interval.delivered_bytes
        return fast_bytes > MIN_SHARED_FAST_SHARE * total_bytes

    def has_queue(self, interval: SenderInterval) -> bool:
        if interval.trailing_rtt_samples >= MIN_RTT_SAMPLES and self._is_dispersed_burst(interval):
            return True
        if not self._is_continuous(interval) or interval.rtt_samples < MIN_RTT_SAMPLES:
            return False
        delay = interval.min_rtt - self.base_rtt
        if delay < max(MIN_QUEUE_DELAY_S, MIN_QUEUE_RTT_SHARE * self.base_rtt) + 2 * self.clock_resolution:
            return False
        return delay * interval.delivered_bytes >= MIN_QUEUED_SEGMENTS * self.mss * (interval.end - interval.start)

    def _is_dispersed_burst(self, interval: SenderInterval) -> bool:
        """Return whether one burst was sent and its ACKs then filled the round: it waited in its own queue."""
        seconds = interval.end - interval.start
        if seconds < MIN_DISPERSED_ROUND_S or interval.in_recovery or interval.min_usable_window < self.mss:
            return False
        is_burst: bool = max(interval.last_send_time - interval.start, self.base_rtt) < MAX_BURST_SHARE * seconds
        is_single_flight: bool = self.mss * MIN_ROUNDS <= interval.delivered_bytes <= interval.sent_bytes
        return is_burst and is_single_flight and 2 * interval.max_ack_gap < seconds

    def _is_continuous(self, interval: SenderInterval) -> bool:
        seconds = interval.end - interval.start
        return interval.delivered_bytes > 0 and interval.max_ack_gap < MAX_ACK_GAP_SHARE * seconds

    def _add_round(self, interval: SenderInterval) -> None:
        seconds = interval.end - interval.start
        if not seconds:
            return
        self._sending_seconds += seconds
        self._total_seconds += seconds
        self._rounds.append(interval)
        mean_gap = seconds / max(1, interval.rtt_samples)
        max_gap = min(MAX_ACK_GAP_RATIO * mean_gap + GAP_JITTER_S + self.clock_resolution, seconds / 2)
        is_uniform: bool = self._is_continuous(interval) and interval.max_ack_gap < max_gap
        if self.has_queue(interval):
            self.queued_seconds += seconds
            self.max_queue_delay = max(self.max_queue_delay, interval.min_rtt - self.base_rtt)
            self._queued.append(interval)
            if is_uniform:
                self._uncontended.append(interval)
        if is_uniform and not interval.short_segments and interval.min_usable_window >= self.mss:
            self._steady.append(interval)

    def _fit_plateau(self, rounds: list[SenderInterval], min_duration_s: float) -> float:
        """Return the plateau rate of `rounds`, or 0, and set `is_exact` accordingly."""
        rate = _find_plateau_rate(_sort_fastest_first(rounds), min_duration_s)
        self.is_exact = rate > 0
        return rate

    def _is_rate_exceeded(self) -> bool:
        """Return whether the flow exceeded `rate`, which shows that the plateau came from a constant cwnd or jitter."""
        if not self.rate or self.queued_seconds > SUSTAINED_QUEUE_SHARE * self._total_seconds:
            return False
        exceeded_s = _sum_seconds_above(self._rounds, RATE_EXCEEDED_RATIO * self.rate)
        return exceeded_s > RATE_EXCEEDED_SHARE * self._sending_seconds


def _sum_seconds_above(rounds: list[SenderInterval], rate: float) -> float:
    total = 0.0
    for item in rounds:
        interval: SenderInterval = item
        if interval.delivered_bytes > rate * (interval.end - interval.start):
            total += interval.end - interval.start
    return total


def _get_rate(interval: SenderInterval) -> float:
    return interval.delivered_bytes / (interval.end - interval.start)


def _sort_fastest_first(rounds: list[SenderInterval]) -> list[SenderInterval]:
    return sorted(rounds, key=_get_rate, reverse=True)


def _find_plateau_rate(rounds: list[SenderInterval], min_duration_s: float) -> float:
    """Return the mean rate of the highest plateau of `min_duration_s` or more in `rounds` (fastest first), or 0."""
    first = 0
    duration, delivered, best_rate, best_duration = 0.0, 0.0, 0.0, 0.0
    for last in range(len(rounds)):
        slowest: SenderInterval = rounds[last]
        duration, delivered = duration + (slowest.end - slowest.start), delivered + slowest.delivered_bytes
        fastest: SenderInterval = rounds[first]
        while _get_rate(fastest) > _get_rate(slowest) * (1 + 2 * PLATEAU_TOLERANCE):
            duration, delivered = duration - (fastest.end - fastest.start), delivered - fastest.delivered_bytes
            first += 1
            fastest = rounds[first]
        if best_rate and _get_rate(fastest) < best_rate * (1 - PLATEAU_TOLERANCE):
            break
        if duration >= min_duration_s and duration > best_duration and last - first + 1 >= MIN_ROUNDS:
            best_rate, best_duration = delivered / duration, duration
    return best_rate
