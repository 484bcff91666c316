# cython: language_level=3
"""Measures delays between two capture points with unsynchronised clocks, and infers which one is upstream.

A clock offset adds to one direction's delay and subtracts from the other's, so their sum is unaffected. So is a
packet's delay above its direction's minimum, after drift correction (Paxson, "On calibrating measurements of packet
transit times", SIGMETRICS 1998).
"""

from math import nan

from tcpforensics.common.native import Native
from tcpforensics.common.quantiles import QuantileBuffer
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tools.locate.matched_packets import MatchedPackets, TimeOrderedMatches
from tcpforensics.tools.locate.trace import FlowTrace, TraceRows

MIN_DELAY_DIFFERENCE_US = 1000  # between the directions; exceeds software timestamp error
MIN_DIRECTION_CHANGES = 5  # a smaller difference counts if this many samples agree on its sign
MIN_SAME_SIGN_SHARE = 0.8  # queueing or a clock step can invert a few samples
NEGATIVE_RTT_TOLERANCE_S = 0.002  # a lower RTT indicates a stepped or coarse clock, or a false match
MAX_OUTLIER_COUNT = 2  # lowest delays skipped: with offload, a capture drop can match the wrong copies
MAX_OUTLIER_SHARE = 0.02  # of all delay samples


class OneWayTransit(Native):
    """One direction of a connection across both capture points. Times use the first clock, plus an unknown offset."""

    segments: MatchedPackets
    acks: MatchedPackets  # pure ACKs sent in this direction

    # `measure_transit` sets the remaining fields. Delays are in seconds, NaN if unknown.
    capture_order: int  # 1 if the first capture is upstream, -1 if the second is, 0 if unknown
    is_forward: bool  # the first capture is treated as upstream
    min_delay: float  # min_delay and max_delay include the clock offset
    max_delay: float
    last_delivered_time: float  # upstream time of the last segment known to have arrived
    rtt: float
    queue_median: float  # delay of data segments above min_delay
    queue_p95: float
    queue_max: float

    def __init__(self, a: FlowTrace, b: FlowTrace, seq_offset: int, ack_offset: int, rate_ratio: float) -> None:
        self.segments = MatchedPackets(a.view_segments(0, 1.0), b.view_segments(seq_offset, rate_ratio))
        self.acks = MatchedPackets(a.view_acks(0, 1.0), b.view_acks(ack_offset, rate_ratio))

    def get_upstream_rows(self) -> TraceRows:
        return self.segments.first if self.is_forward else self.segments.second

    def get_downstream_rows(self) -> TraceRows:
        return self.segments.second if self.is_forward else self.segments.first

    def estimate_clock_offset(self) -> float:
        """Return the second clock minus the first, assuming symmetric one-way delays."""
        return self._orient_delay(self.min_delay - self.rtt / 2)

    def _orient_delay(self, delay: float) -> float:
        return delay if self.is_forward else -delay

    def _measure_delays(self, capture_order: int, delays: QuantileBuffer) -> None:
        segments = self.segments
        self.capture_order, self.is_forward, self.last_delivered_time = capture_order, capture_order >= 0, -UNSET_TIME
        syn_delay: float = UNSET_TIME
        delays.clear()
        segments.reset()
        while segments.next_match():
            delays.add(self._orient_delay(segments.get_delay()))
            upstream_time: float = segments.time if self.is_forward else segments.second.get_time(segments.second_row)
            self.last_delivered_time = max(self.last_delivered_time, upstream_time)
            if segments.first.get_seq(segments.first_row) == 0:  # SYN: never offloaded, often the only unqueued packet
                syn_delay = self._orient_delay(segments.get_delay())
        self.acks.reset()
        while self.acks.next_match():
            delays.add(self._orient_delay(self.acks.get_delay()))
        min_delay = delays.get_quantile(min(MAX_OUTLIER_SHARE, (MAX_OUTLIER_COUNT + 0.5) / max(delays.size, 1)))
        self.min_delay = syn_delay if syn_delay < min_delay else min_delay  # `min` would not preserve NaN
        self.max_delay = delays.get_top_quantile(0.0)

    def _measure_queue_delays(self, rtt: float, delays: QuantileBuffer) -> None:
        segments = self.segments
        is_invalid: bool = rtt < -NEGATIVE_RTT_TOLERANCE_S
        self.rtt = nan if is_invalid else rtt
        delays.clear()
        segments.reset()
        while not is_invalid and segments.next_match():
            if segments.first.get_length(segments.first_row):
                delays.add(max(self._orient_delay(segments.get_delay()) - self.min_delay, 0.0))
        self.queue_median, self.queue_p95 = delays.get_quantile(0.5), delays.get_quantile(0.95)
        self.queue_max = delays.get_top_quantile(0.0)

    def _sum_ttl_signs(self) -> int:
        """Count the segments whose TTL is lower in the second capture, minus those where it is higher."""
        segments, first, second = self.segments, self.segments.first, self.segments.second
        sign_sum: int = 0
        segments.reset()
        while segments.next_match():
            sign_sum += _get_sign(first.get_ttl(segments.first_row) - second.get_ttl(segments.second_row))
        return sign_sum


def measure_transit(transit: OneWayTransit, reverse: OneWayTransit, scratch: QuantileBuffer) -> None:
    """Set the delay fields of a connection's two directions, `transit` and `reverse`."""
    capture_order = _infer_capture_order(transit, reverse, scratch)
    transit._measure_delays(capture_order, scratch)
    reverse._measure_delays(-capture_order, scratch)
    transit._measure_queue_delays(transit.min_delay + reverse.min_delay, scratch)
    reverse._measure_queue_delays(transit.min_delay + reverse.min_delay, scratch)


def _infer_capture_order(transit: OneWayTransit, reverse: OneWayTransit, deltas: QuantileBuffer) -> int:
    """Use the first conclusive signal: significant delay difference, TTL, copy count, any delay difference."""
    _sample_delay_differences(transit, reverse, deltas)
    median_delta: float = 0.0
    if deltas.size:
        median_delta = (_to_microseconds(deltas.get_quantile(0.5)) + _to_microseconds(deltas.get_top_quantile(0.5))) / 2
    if abs(median_delta) > MIN_DELAY_DIFFERENCE_US or _has_consistent_sign(deltas):
        return _get_sign(median_delta)
    ttl_sign = _get_sign(transit._sum_ttl_signs() - reverse._sum_ttl_signs())
    copy_sign = _get_sign(transit.segments.extra_copies - reverse.segments.extra_copies)
    return ttl_sign or copy_sign or _get_sign(median_delta)


def _sample_delay_differences(transit: OneWayTransit, reverse: OneWayTransit, deltas: QuantileBuffer) -> None:
    """Sample the directions' delay difference between adjacent packets, so a clock step corrupts only one sample."""
    matches: TimeOrderedMatches = TimeOrderedMatches([transit.segments, reverse.segments, reverse.acks, transit.acks])
    last_direction: int = 0
    last_delay: float = 0.0
    deltas.clear()
    while matches.next_match():
        direction: int = 1 if matches.source is transit.segments or matches.source is transit.acks else -1
        if direction == -last_direction:
            deltas.add((matches.delay - last_delay) * direction)
        last_direction, last_delay = direction, matches.delay


def _has_consistent_sign(deltas: QuantileBuffer) -> bool:
    if deltas.size < MIN_DIRECTION_CHANGES:
        return False
    low, high = deltas.get_top_quantile(MIN_SAME_SIGN_SHARE), deltas.get_quantile(MIN_SAME_SIGN_SHARE)
    return _to_microseconds(low) > 0 or _to_microseconds(high) < 0


def _to_microseconds(seconds: float) -> float:
    """Round `seconds` to whole microseconds, so that floating-point error does not produce a sign."""
    return round(seconds * 1e6)


def _get_sign(value: float) -> int:
    return 1 if value > 0 else -1 if value < 0 else 0


def compute_delay_envelopes(transit: OneWayTransit, bin_count: int) -> list[list[tuple[float, float]]]:
    """Split the matches into `bin_count` equal bins in time order; return each bin's min and max (time, delay)."""
    matches: TimeOrderedMatches = TimeOrderedMatches([transit.segments, transit.acks])
    match_count: int = transit.segments.count + transit.acks.count
    lower, upper = [], []
    for bin_index in range(bin_count):
        min_delay: float = UNSET_TIME
        max_delay: float = -UNSET_TIME
        min_delay_time = max_delay_time = 0.0
        for _ in range(match_count // bin_count + (bin_index < match_count % bin_count)):
            matches.next_match()
            if matches.delay < min_delay:
                min_delay, min_delay_time = matches.delay, matches.time
            if matches.delay > max_delay:
                max_delay, max_delay_time = matches.delay, matches.time
        lower.append((min_delay_time, min_delay))
        upper.append((max_delay_time, max_delay))
    return [lower, upper]
