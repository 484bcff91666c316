# cython: language_level=3
"""Detects a token bucket policer: drops without queueing delay that depend on the bytes sent, not on chance."""

from math import log, sqrt

from tcpforensics.analysis.flow.bottleneck_estimator import BottleneckEstimator
from tcpforensics.analysis.flow.causes import HEAVY_LOSS_RATE
from tcpforensics.common.native import Native
from tcpforensics.common.quantiles import compute_quantile
from tcpforensics.tracking.sender.losses import LossLog
from tcpforensics.tracking.sender.sender import Sender

MIN_LOSSES = 8  # fewer may match any of the patterns by chance
MIN_RECOVERIES = 3  # a policer drops again each time that cwnd recovers; an outage or two do not
MIN_REAL_GAP_SHARE = 0.9  # the rest allows for gaps that the end of the capture left open
QUEUE_RTT_SHARE = 0.03  # of the base RTT; the shallowest real buffers add more delay
MIN_QUEUE_DELAY_S = 0.001  # host jitter is smaller
FAST_LINK_RATIO = 4.0  # a queue on a link this many times faster than the flow is not its limit,
FAST_LINK_QUEUE_SHARE = 0.1  # if its delay is below this share of the base RTT
MIN_PEAK_RATIO = 1.5  # a token bucket lets a flow exceed its rate temporarily; a link does not
RATE_TOLERANCE = 0.06  # relative to the token rate
RANDOM_MATCH_SHARE = 0.27  # under random loss, a smaller share of spans is within RATE_TOLERANCE of any rate
RATE_QUANTILE = 0.65  # pauses make some spans slower, but none faster
MAX_OUTLIER_SHARE = 0.01  # of spans may be faster, since not every loss is a policer drop
LONG_SPAN_RTTS = 2.0  # enough segments for a steady rate at small windows
SHORT_SPAN_RTTS = 0.8  # the same at large windows, where losses are clustered
STARTUP_RTTS = 20.0  # slow start empties any bucket within this time
MIN_EXPECTED_LOSSES = 7.0  # under random loss, such a lossless run has probability e**-7
MIN_BURST_RATIO = 8.0  # times the later rate; a bucket with tokens forwards at the link rate
MIN_BURST_SEGMENTS = 5.0  # mean lost per episode; random loss, even if bursty, drops 2 or 3
MIN_BURST_GAPS = 1.4  # mean per episode; an outage leaves one gap
MIN_LOSS_BURSTS = 4  # the minimum for quartiles
EPISODE_GAP_RTTS = 3.0  # losses closer than this belong to one episode
MIN_TAIL_DROP_SIGMAS = 3.0  # of a sign test; chance exceeds it in one flow of 700
MIN_TAIL_DROP_RATIO = 3  # to drops at the head of a burst; in a long flow, a slight bias is significant too
MAX_FLIGHT_IQR = 0.6  # interquartile range of bytes in flight at loss bursts, divided by the median


class PolicerDetector(Native):
    """Tests a flow's losses for four policer signatures, of which any one suffices."""

    rate: float  # payload bytes/s; 0 if it cannot be estimated
    burst_bytes: float

    _losses: LossLog
    _link: BottleneckEstimator
    _median_rate: float

    def __init__(self, losses: LossLog, link: BottleneckEstimator) -> None:
        self._losses, self._link = losses, link

    def detect_policing(self, sender: Sender, peak_rate: float, app_limited: bool) -> bool:
        """Return whether the flow was policed. An `app_limited` flow has a constant rate without a policer too."""
        if sender.episodes.loss_episode_count < MIN_RECOVERIES:
            return False
        loss_count = self._losses.count
        # Without SACK, the sender's own spurious retransmissions draw duplicate ACKs that resemble gaps.
        min_lost_segments = loss_count / 2 if sender.classifier.sack_enabled else MIN_REAL_GAP_SHARE * loss_count
        if loss_count < MIN_LOSSES or sender.count_lost_segments() < min_lost_segments or not self._link.base_rtt:
            return False
        span_rates = self._compute_span_rates(LONG_SPAN_RTTS)
        self._median_rate = compute_quantile(span_rates, 0.5) if span_rates else 0.0
        if not self._median_rate or self._has_queue_at_loss(peak_rate):
            return False
        is_lossy: bool = sender.compute_loss_rate() > HEAVY_LOSS_RATE and not app_limited
        is_bursty: bool = is_lossy and peak_rate > MIN_PEAK_RATIO * self._median_rate
        if is_bursty and (
            self._fit_token_rate(span_rates, sender.first_send_time)
            or self._fit_token_rate(self._compute_span_rates(SHORT_SPAN_RTTS), sender.first_send_time)
        ):
            return True
        if self._link.upstream_queue_unobservable:
            return False
        if is_lossy and (self._has_initial_burst(peak_rate) or self._drops_burst_tails(sender)):
            return True
        return self._has_recurring_loss_bursts()

    def _compute_span_rates(self, round_trips: float) -> list[float]:
        """Return the delivery rates between losses that are more than `round_trips` RTTs apart."""
        rates = []
        start = self._losses.get_loss(0)
        for index in range(1, self._losses.count):
            loss = self._losses.get_loss(index)
            seconds = loss.send_time - start.send_time
            if seconds > round_trips * self._link.base_rtt:
                rates.append((loss.delivered_bytes - start.delivered_bytes) / seconds)
                start = loss
        return rates

    def _has_queue_at_loss(self, peak_rate: float) -> bool:
        link = self._link
        if link.has_upstream_queue:
            return True
        rtts = [self._losses.get_loss(index).rtt for index in range(self._losses.count)]
        delay = compute_quantile(rtts, 0.5) - link.base_rtt - 2 * link.clock_resolution
        if peak_rate > FAST_LINK_RATIO * self._median_rate:
            return delay > max(MIN_QUEUE_DELAY_S, FAST_LINK_QUEUE_SHARE * link.base_rtt) + 2 * link.mss / peak_rate
        return delay > max(MIN_QUEUE_DELAY_S, QUEUE_RTT_SHARE * link.base_rtt)

    def _fit_token_rate(self, rates: list[float], first_send_time: float) -> bool:
        """Return whether `rates` cluster at a token rate. A bucket drops only when empty, so between losses it
        forwards that rate, or less if it overflowed."""
        if not rates:
            return False
        rate = compute_quantile(rates, RATE_QUANTILE)
        inliers = [other for other in rates if abs(other - rate) < RATE_TOLERANCE * rate]
        if len(inliers) / len(rates) < RANDOM_MATCH_SHARE + 1 / sqrt(len(rates)):
            return False
        if len([other for other in rates if other > MIN_PEAK_RATIO * rate]) <= 2 + MAX_OUTLIER_SHARE * len(rates):
            self._measure_bucket(compute_quantile(inliers, 0.5), first_send_time)
        return True

    def _measure_bucket(self, rate: float, first_send_time: float) -> None:
        """Set `rate` and `burst_bytes`, unless the bucket holds under one RTT of tokens: overflow lowers `rate`."""
        depth, baseline = 0.0, 0.0
        for index in range(self._losses.count):
            loss = self._losses.get_loss(index)
            elapsed_s = loss.send_time - first_send_time
            excess = loss.delivered_bytes - rate * elapsed_s
            depth = max(depth, excess - baseline)
            baseline = min(baseline, excess) if elapsed_s < STARTUP_RTTS * self._link.base_rtt else excess
        if depth > rate * self._link.base_rtt:
            self.rate, self.burst_bytes = rate, depth

    def _has_initial_burst(self, peak_rate: float) -> bool:
        """Detect a fast lossless run, then steady loss. A shared bucket has no constant rate, but starts full."""
        losses = self._losses
        longest_run, end = losses.get_loss(0).delivered_bytes, 0
        for index in range(1, losses.count // 4):
            run_bytes = losses.get_loss(index).delivered_bytes - losses.get_loss(index - 1).delivered_bytes
            if run_bytes > longest_run:
                longest_run, end = run_bytes, index
        later_bytes = losses.get_loss(losses.count - 1).delivered_bytes - losses.get_loss(end).delivered_bytes
        if later_bytes <= 0 or peak_rate < MIN_BURST_RATIO * self._median_rate:
            return False
        expected_losses = longest_run * (losses.count - 1 - end) / later_bytes
        return expected_losses > MIN_EXPECTED_LOSSES + log(end + 1)

    def _drops_burst_tails(self, sender: Sender) -> bool:
        """A bucket refills between bursts and runs out within one, whoever shares it, so it drops their tails. Loss
        that ignores the sender's bursts hits their heads equally often."""
        burst_starts = sender.intervals.burst_starts
        boundaries = set() if burst_starts is None else set(burst_starts.values())
        tail_count: int = 0
        head_count: int = 0
        for index in range(self._losses.count):
            loss = self._losses.get_loss(index)
            at_head: bool = loss.gap_start in boundaries
            at_tail: bool = loss.gap_end in boundaries
            tail_count += at_tail and not at_head
            head_count += at_head and not at_tail
        is_significant: bool = tail_count - head_count > MIN_TAIL_DROP_SIGMAS * sqrt(tail_count + head_count)
        return is_significant and tail_count > MIN_TAIL_DROP_RATIO * head_count

    def _has_recurring_loss_bursts(self) -> bool:
        """Detect scattered multi-segment losses that recur at about the same bytes in flight."""
        flights = []
        missing, previous_time = 0.0, 0.0
        for index in range(self._losses.count):
            loss = self._losses.get_loss(index)
            missing += loss.missing_bytes
            if not index or loss.send_time - previous_time > EPISODE_GAP_RTTS * self._link.base_rtt:
                flights.append(loss.bytes_in_flight)
            previous_time = loss.send_time
        if len(flights) < MIN_LOSS_BURSTS or self._losses.count < MIN_BURST_GAPS * len(flights):
            return False
        iqr, median = compute_quantile(flights, 0.75) - compute_quantile(flights, 0.25), compute_quantile(flights, 0.5)
        return missing > MIN_BURST_SEGMENTS * self._link.mss * len(flights) and iqr < MAX_FLIGHT_IQR * median
