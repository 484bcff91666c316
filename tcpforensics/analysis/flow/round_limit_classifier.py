# cython: language_level=3
"""Classifies the sender's limit in each round trip."""

from tcpforensics.analysis.flow.bottleneck_estimator import BottleneckEstimator
from tcpforensics.analysis.flow.causes import (
    BOTTLENECK,
    HEAVY_LOSS_RATE,
    PACKET_LOSS,
    RECEIVE_WINDOW,
    RECEIVER_APPLICATION,
    ROUND_TRIPS,
    SEND_BUFFER,
    SENDER_APPLICATION,
    SLOW_START,
    SLOW_START_GROWTH,
    UNDETERMINED,
)
from tcpforensics.common.native import Native
from tcpforensics.tracking.sender.intervals import SenderInterval
from tcpforensics.tracking.sender.window import ReceiveWindow
from tcpforensics.tracking.sender_states import (
    AWAITING_APPLICATION,
    AWAITING_PEER,
    AWAITING_TIMER,
    AWAITING_WINDOW,
    SENDING,
)

MIN_UTILISATION = 0.8  # of the link rate; a sawtooth with a moderate buffer falls this low
DEEP_QUEUE_RTTS = 1.5  # a lower RTT at an unsteady rate may be cross traffic or receiver delay
NEAR_RWND_SHARE = 2 / 3  # TSO defers up to a third of the window (Linux's tcp_tso_win_divisor)
DOUBLING_RATIO = 1.9  # to the previous round: full slow start, with a margin for round boundaries
LOW_RWND_SHARE = 0.5  # of the maximum rwnd: the rest of the buffer holds unread data
FLAT_ROUNDS = 5  # on each side; in 10 rounds even CUBIC's slowest growth adds 5 segments
FLAT_SEGMENTS = 1.25  # between the two sides' peaks: a constant flight may differ by one segment
FLAT_SHARE = 0.02  # the same tolerance for a large flight, where one segment is too strict
FULL_RWND_SHARE = 0.98  # of the maximum rwnd: the receive buffer is practically empty
MIN_ACK_CLOCKED_SHARE = 0.6  # of bursts; application writes coincide with an ACK far less often
MIN_SNDBUF_BYTES = 4096  # only embedded stacks have less: lwIP's default is two segments
MAX_SNDBUF_ROUND_RTTS = 3.0  # a full send buffer turns over once per RTT; a longer round includes a pause
MIN_NEAR_RWND_ROUNDS = 8  # a growing cwnd passes through the top third of rwnd in fewer
MIN_LINEAR_GROWTH_ROUNDS = 8  # without loss; slow start reaches a send buffer's cap in a few large steps
IDLE_RESTART_S = 0.2  # the minimum RTO, after which cwnd restarts (RFC 5681 §4.1)


class RoundLimitClassifier(Native):
    ecn_only: bool  # every cwnd reduction so far was a response to ECN
    loss_rate: float
    has_initial_cwnd: bool  # the capture covers cwnd from its initial value
    _link: BottleneckEstimator
    _window: ReceiveWindow
    _last_cause: int  # of the previous round, unless sending has paused since
    _reductions_at_restart: int
    _saturated_link: bool
    _near_rwnd_rounds: int
    _has_filled_rwnd: bool
    _peak_flight_bytes: int
    _linear_growth_rounds: int  # that raised `_peak_flight_bytes` by one segment, before any cwnd reduction

    def __init__(self, link: BottleneckEstimator, window: ReceiveWindow) -> None:
        self._link, self._window, self._last_cause = link, window, UNDETERMINED

    def count_window_use(self, intervals: list[SenderInterval]) -> None:
        """Call this before classifying `intervals`."""
        for item in intervals:
            interval: SenderInterval = item
            if interval.kind == SENDING and _is_near_rwnd(interval):
                self._near_rwnd_rounds += 1
                self._has_filled_rwnd = self._has_filled_rwnd or self._is_rwnd_full(interval)

    def record_wait(self, intervals: list[SenderInterval], index: int) -> None:
        interval: SenderInterval = intervals[index]
        self._last_cause, seconds = UNDETERMINED, interval.end - interval.start
        is_pause: bool = interval.kind == AWAITING_APPLICATION or interval.kind == AWAITING_PEER
        if interval.kind == AWAITING_WINDOW or self._is_full_buffer_timeout(intervals, index):
            self._last_cause = RECEIVER_APPLICATION
        elif is_pause and seconds > IDLE_RESTART_S + self._link.base_rtt:
            self._reductions_at_restart = interval.reduction_count
            self._saturated_link, self.has_initial_cwnd = False, True

    def is_waiting_for_reader(self, intervals: list[SenderInterval], index: int) -> bool:
        """Return whether a timer expired, too early for an RTO, because a full receiver delayed its ACK."""
        interval: SenderInterval = intervals[index]
        return interval.end - interval.start < IDLE_RESTART_S and self._is_full_buffer_timeout(intervals, index)

    def classify_round(self, intervals: list[SenderInterval], index: int) -> int:
        ends_message = _is_message_end(intervals, index)
        self._track_growth(intervals[index])
        cause = self._find_cause(intervals, index, ends_message)
        self._last_cause = UNDETERMINED if ends_message else cause
        return cause

    def has_delay_based_growth(self) -> bool:
        """Return whether cwnd left slow start without loss and then grew linearly, as under Vegas."""
        return self._linear_growth_rounds >= MIN_LINEAR_GROWTH_ROUNDS

    def _track_growth(self, interval: SenderInterval) -> None:
        growth_bytes = interval.max_bytes_in_flight - self._peak_flight_bytes
        if growth_bytes > 0:
            self._peak_flight_bytes = interval.max_bytes_in_flight
            self._linear_growth_rounds += growth_bytes == self._link.mss and not interval.reduction_count

    def _is_full_buffer_timeout(self, intervals: list[SenderInterval], index: int) -> bool:
        before: SenderInterval = intervals[max(0, index - 1)]
        interval: SenderInterval = intervals[index]
        is_full: bool = before.min_usable_window <= 0 and before.rwnd_peak_ratio < LOW_RWND_SHARE
        return interval.kind == AWAITING_TIMER and before.kind == SENDING and is_full and self._window.scale_known

    def _find_cause(self, intervals: list[SenderInterval], index: int, ends_message: bool) -> int:
        interval: SenderInterval = intervals[index]
        rwnd_limited = self._is_rwnd_limited(intervals, index, ends_message)
        if self._is_link_saturated(interval, rwnd_limited):
            self._saturated_link = True
            return BOTTLENECK
        if rwnd_limited:
            max_ratio = FULL_RWND_SHARE if self._last_cause == RECEIVER_APPLICATION else LOW_RWND_SHARE
            return RECEIVER_APPLICATION if interval.rwnd_peak_ratio < max_ratio else RECEIVE_WINDOW
        if ends_message:
            if self._last_cause != UNDETERMINED:
                return self._last_cause  # the last round of a multi-round message
            return ROUND_TRIPS if interval.in_transaction or len(intervals) <= 2 else SENDER_APPLICATION
        no_new_data: bool = interval.sent_bytes == interval.retransmitted_bytes
        if no_new_data and self._last_cause == RECEIVER_APPLICATION:
            return RECEIVER_APPLICATION  # it only probed the receiver
        if not interval.sent_bytes and self._last_cause != UNDETERMINED:
            return self._last_cause
        return self._find_sender_cause(interval, intervals, index)

    def _is_link_saturated(self, interval: SenderInterval, rwnd_limited: bool) -> bool:
        link = self._link
        if rwnd_limited and not link.is_exact and interval.min_rtt < DEEP_QUEUE_RTTS * link.base_rtt:
            return False
        min_bytes = MIN_UTILISATION * link.rate * (interval.end - interval.start)
        return (link.rate > 0 and interval.delivered_bytes >= min_bytes) or link.has_queue(interval)

    def _find_sender_cause(self, interval: SenderInterval, intervals: list[SenderInterval], index: int) -> int:
        """Choose between application, send buffer and cwnd causes when neither the link nor rwnd was the limit."""
        link = self._link
        has_few_drops: bool = self.loss_rate < HEAVY_LOSS_RATE and not link.has_upstream_queue
        flat: bool = has_few_drops and self._is_flat(intervals, index)
        if flat and _is_ack_clocked(interval, link.mss):
            return UNDETERMINED if self.has_delay_based_growth() and not interval.reduction_count else SEND_BUFFER
        has_short_write: bool = interval.short_segments > 0 and not _was_held_by_cwnd(intervals, index)
        if has_short_write or (flat and not self._saturated_link):
            return SENDER_APPLICATION
        # A restart resets cwnd but not ssthresh, so growth ends again where the earlier loss set it.
        is_at_ssthresh: bool = interval.reduction_count > 0 and _is_congestion_avoidance(intervals, index)
        if interval.reduction_count > self._reductions_at_restart or interval.in_recovery or is_at_ssthresh:
            return BOTTLENECK if self.ecn_only or link.has_upstream_queue else PACKET_LOSS
        if self._saturated_link:
            return BOTTLENECK
        return SLOW_START if self.has_initial_cwnd or _has_exponential_growth(intervals, index) else UNDETERMINED

    def _is_rwnd_full(self, interval: SenderInterval) -> bool:
        return interval.min_usable_window < min(self._link.mss, interval.rwnd // 2)

    def _is_rwnd_limited(self, intervals: list[SenderInterval], index: int, ends_message: bool) -> bool:
        interval: SenderInterval = intervals[index]
        if not interval.rwnd:
            return False
        if self._window.scale_known:
            if self._is_rwnd_full(interval):
                return True
            is_confirmed: bool = self._has_filled_rwnd or self._near_rwnd_rounds >= MIN_NEAR_RWND_ROUNDS
            return is_confirmed and _is_near_rwnd(interval) and not (ends_message or _has_doubled(intervals, index))
        # With an inferred window scale, half of all flights are near rwnd, so require that they reach it.
        unit = 1 << interval.window_scale
        if interval.window_scale != self._window.window_scale or (interval.in_transaction and interval.drained):
            return False
        return -unit < interval.min_usable_window < unit + (0 if interval.ended_short else self._link.mss)

    def _is_flat(self, intervals: list[SenderInterval], index: int) -> bool:
        """Return whether bytes in flight stay constant around `intervals[index]`, which rules out a cwnd limit."""
        centre: SenderInterval = intervals[index]
        first = max(0, min(index - FLAT_ROUNDS, len(intervals) - 2 * FLAT_ROUNDS - 1))
        if first + 2 * FLAT_ROUNDS >= len(intervals) or centre.in_recovery:
            return False
        earlier, later = 0, 0
        for offset in range(2 * FLAT_ROUNDS + 1):
            other: SenderInterval = intervals[first + offset]
            if other.reduction_count != centre.reduction_count or other.in_recovery:
                return False
            if other.kind == SENDING and offset < FLAT_ROUNDS:
                earlier = max(earlier, other.max_bytes_in_flight)
            elif other.kind == SENDING and offset > FLAT_ROUNDS:
                later = max(later, other.max_bytes_in_flight)
        tolerance = max(FLAT_SEGMENTS * self._link.mss, FLAT_SHARE * later)
        return abs(later - earlier) <= tolerance and 2 * centre.max_bytes_in_flight >= later


def _is_near_rwnd(interval: SenderInterval) -> bool:
    return interval.min_usable_window < (1 - NEAR_RWND_SHARE) * interval.rwnd


def _was_held_by_cwnd(intervals: list[SenderInterval], index: int) -> bool:
    """Return whether the ACKs of round `index` released a far larger flight, so that data had been waiting."""
    if index + 1 == len(intervals):
        return False
    interval: SenderInterval = intervals[index]
    following: SenderInterval = intervals[index + 1]
    is_mostly_full: bool = interval.short_segments <= max(1, interval.segments // 3) and interval.segments > 1
    has_grown: bool = following.max_bytes_in_flight >= SLOW_START_GROWTH * interval.max_bytes_in_flight
    return is_mostly_full and has_grown and (not interval.ended_short or _are_bursts_ack_clocked(following))


def _has_doubled(intervals: list[SenderInterval], index: int) -> bool:
    """Return whether round `index` sent about twice as much as the previous one, as in unrestricted slow start."""
    before: SenderInterval = intervals[max(0, index - 1)]
    interval: SenderInterval = intervals[index]
    return before.kind == SENDING and 0 < DOUBLING_RATIO * before.sent_bytes <= interval.sent_bytes


def _has_exponential_growth(intervals: list[SenderInterval], index: int) -> bool:
    """Return whether bytes in flight grow by `SLOW_START_GROWTH` into or out of round `index`."""
    for later in range(max(1, index), min(index + 2, len(intervals))):
        before: SenderInterval = intervals[later - 1]
        after: SenderInterval = intervals[later]
        if before.max_bytes_in_flight and after.max_bytes_in_flight >= SLOW_START_GROWTH * before.max_bytes_in_flight:
            return True
    return False


def _is_congestion_avoidance(intervals: list[SenderInterval], index: int) -> bool:
    before: SenderInterval = intervals[max(0, index - 1)]
    return before.kind == SENDING and not _has_exponential_growth(intervals, index)


def _is_message_end(intervals: list[SenderInterval], index: int) -> bool:
    """Return whether round `index` ends with all data ACKed and no further data to send."""
    interval: SenderInterval = intervals[index]
    if not interval.drained or index + 1 == len(intervals):
        return interval.drained
    following: SenderInterval = intervals[index + 1]
    if following.kind == SENDING:
        return following.in_transaction
    return following.kind != AWAITING_WINDOW and following.kind != AWAITING_TIMER


def _are_bursts_ack_clocked(interval: SenderInterval) -> bool:
    return interval.ack_clocked_bursts >= MIN_ACK_CLOCKED_SHARE * interval.burst_count


def _is_ack_clocked(interval: SenderInterval, mss: int) -> bool:
    """Return whether writes resume on ACKs, as they do for an application blocked on a full send buffer."""
    if (interval.end - interval.start) / MAX_SNDBUF_ROUND_RTTS > interval.min_rtt:
        return False
    if interval.max_bytes_in_flight < MIN_SNDBUF_BYTES:
        has_full_segments: bool = interval.max_bytes_in_flight >= 2 * mss and not interval.short_segments
        return has_full_segments and _are_bursts_ack_clocked(interval)
    if 2 * interval.short_segments > interval.segments + 1:
        return False
    return interval.drained or _are_bursts_ack_clocked(interval)
