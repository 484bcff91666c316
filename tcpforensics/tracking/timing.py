# cython: language_level=3
"""Estimates send times and RTTs at the sender from a capture taken anywhere on the path."""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.common.containers import FloatArray
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME

TIMING_ERROR_S = 0.001  # software timestamps differ slightly from the time of processing
MAX_DIRECTION_SKEW_S = 0.05  # timestamp skew between the two directions of one capture
MIN_RTO_S = 0.02  # Windows in a data centre
MIN_TIMER_RTTS = 1.5  # the TLP timeout is 2 × the sender's SRTT (RFC 8985 §7.2)
RTO_TOLERANCE = 0.25  # allowed error of the estimated RTO, as a fraction
MAX_RTT_SAMPLES = 512  # downsampled evenly beyond this: percentiles stay within about 2% of rank
MAX_LIST_SAMPLES = 16  # covers most flows; at this size a list is faster than a FloatArray
LINUX_MIN_RTO_S = 0.2  # Linux applies this minimum to the variance term, not to the sum
# RFC 7323 §5.4 allows 1 ms to 1 s per tick; Linux can also count microseconds. Most common first.
TSVAL_TICKS_S = (0.001, 0.004, 0.01, 0.000001, 0.1, 0.5, 0.2, 0.002, 1 / 300, 1.0)
MIN_CONFIRMING_TICKS = 5  # fewer match several tick lengths, as a reading may be off by 2
MAX_DRIFT_RATIO = 0.02  # far above any oscillator's error, far below the ratio of two tick lengths


class CaptureTimeBase(Native):
    """Capture time after the ingestor's clock correction."""

    origin_ns: int
    tick_ns: int  # 0 unless the clock is coarse
    step_time: float  # of the latest step that the ingestor corrected

    def __init__(self) -> None:
        self.step_time = -UNSET_TIME

    def to_seconds(self, nanoseconds: int) -> float:
        return (nanoseconds - self.origin_ns) * 1e-9

    def record_step(self, time: float) -> None:
        self.step_time = time


class HalfRtt(Native):
    """The minimum round-trip time between the capture point and one host."""

    min_rtt: float
    is_measured: bool  # from a packet and its direct response; otherwise `min_rtt` is an upper bound
    sample_count: int
    timing_error: float  # of the capture's timestamps
    _clock: CaptureTimeBase
    _step_from: float  # the latest backward step in this connection's timestamps
    _step_to: float

    def __init__(self, clock: CaptureTimeBase) -> None:
        self._clock, self.min_rtt, self.timing_error = clock, UNSET_TIME, TIMING_ERROR_S
        self._step_from = -UNSET_TIME

    def record_backward_step(self, earlier: float, time: float) -> None:
        self._step_from, self._step_to = earlier, time

    def _is_continuous(self, start: float, end: float) -> bool:
        """Return whether `start` to `end` excludes the latest clock steps; a delay that spans one is invalid."""
        return (start > self._step_from or end < self._step_to) and not start <= self._clock.step_time <= end

    def add_upper_bound(self, start: float, end: float) -> None:
        if start <= end and self._is_continuous(start, end):
            self.min_rtt = min(self.min_rtt, end - start)

    def add_sample(self, start: float, end: float) -> bool:
        """Add the times of a packet and its response; return False if they span a clock step."""
        if not self._is_continuous(start, end):
            return False
        self.is_measured = True
        self.sample_count += 1
        self.min_rtt = min(self.min_rtt, max(0.0, end - start))
        return True

    def get_resolution(self) -> float:
        return self._clock.tick_ns * 1e-9

    def get_min_rtt(self) -> float:
        return self.min_rtt if self.min_rtt < UNSET_TIME else 0.0


class RunningStatistics(Native):
    """Count, extremes and sums of a series, for its mean and standard deviation."""

    count: int
    minimum: float
    maximum: float
    total: float
    sum_of_squares: float

    def get_mean(self) -> float:
        return self.total / max(1, self.count)

    def clear(self) -> None:
        self.count, self.maximum, self.total, self.sum_of_squares = 0, 0.0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.minimum = min(self.minimum, value) if self.count else value
        self.maximum = max(self.maximum, value)
        self.count += 1
        self.total += value
        self.sum_of_squares += value * value


class RttEstimator(Native):
    """RTT samples, and the estimator of RFC 6298 §2."""

    stats: RunningStatistics
    latest: float
    srtt: float
    rttvar: float
    _min_rto: float  # of the variance term
    _sample_list: list[float]
    _sample_array: FloatArray | None
    _stride: int
    _has_full_path: bool

    def __init__(self) -> None:
        self.stats, self._sample_list, self._stride = RunningStatistics(), [], 1
        self._min_rto = LINUX_MIN_RTO_S

    def add_sample(self, rtt: float, is_full_path: bool) -> None:
        """Add `rtt`. Receiver-side samples are used only until the first one with `is_full_path`."""
        if is_full_path and not self._has_full_path:
            self._has_full_path, self._stride, self._sample_list, self._sample_array = True, 1, [], None
            self.stats.clear()
        if self.stats.count:
            self.rttvar += (abs(self.srtt - rtt) - self.rttvar) / 4
            self.srtt += (rtt - self.srtt) / 8
        else:
            self.srtt, self.rttvar = rtt, rtt / 2
        self.latest = rtt
        if not self.stats.count & (self._stride - 1):
            self._store_sample(rtt)
        self.stats.add(rtt)

    def get_samples(self) -> list[float]:
        return self._sample_list if self._sample_array is None else list(self._sample_array.values())

    def _store_sample(self, rtt: float) -> None:
        if self._sample_array is None:
            self._sample_list.append(rtt)
            if len(self._sample_list) == MAX_LIST_SAMPLES:
                self._sample_array = FloatArray()
                for sample in self._sample_list:
                    self._sample_array.append(sample)
                self._sample_list.clear()
            return
        self._sample_array.append(rtt)
        if self._sample_array.size == MAX_RTT_SAMPLES:
            for index in range(MAX_RTT_SAMPLES // 2):
                self._sample_array.set_value(index, self._sample_array.get(2 * index))
            self._sample_array.size, self._stride = MAX_RTT_SAMPLES // 2, 2 * self._stride

    def get_rfc_rto(self) -> float:
        """Return the RTO of RFC 6298 §2.3, without the 1 s minimum, which few stacks apply."""
        return self.srtt + 4 * self.rttvar

    def get_linux_rto(self) -> float:
        return self.srtt + max(4 * self.rttvar, self._min_rto)

    def limit_rto(self, max_rto: float) -> None:
        """Lower the minimum RTO if `max_rto`, a measured upper bound, refutes it (Linux's `tcp_rto_min_us`)."""
        if self.srtt + TIMING_ERROR_S < max_rto < self.get_linux_rto() / 2:
            self._min_rto = max_rto - self.srtt

    def get_rto_lower_bound(self) -> float:
        """Return the Linux RTO minus its estimation error."""
        return (1 - RTO_TOLERANCE) * self.get_linux_rto()


class TsvalClock(Native):
    """Derives send times from TSval, which excludes queueing delay before the capture point.

    A packet was sent no later than its capture time, and no earlier than the arrival of the ACK that it echoes. The
    offset between the two clocks is clamped to those bounds, which also compensates for drift.
    """

    tick: float
    is_started: bool
    is_confirmed: bool  # TSecr values have validated `tick`; may stay False if the stack echoes only data
    _first_time: float
    _ticks: int  # since the first packet
    _tsval: int
    _tick_end: float  # the latest possible send time for `_tsval`
    _offset: float

    def estimate_send_time(self, time: float, tsval: int, min_send_time: float, delay: float) -> float:
        """Return the send time. `min_send_time` includes `delay`, the sender-side half RTT, which may be too high."""
        if tsval == ABSENT:
            return time
        if tsval == self._tsval and self.is_started:
            return min(time, self._tick_end)
        if not self.is_started:
            self.is_started, self.tick = True, TSVAL_TICKS_S[0]
            self._tsval, self._first_time, self._offset = tsval, time, time
        self._ticks += subtract_serial(tsval, self._tsval)
        self._tsval = tsval
        min_send_time = min(min_send_time, time)
        if not self._is_tick_consistent(self.tick, time, min_send_time - delay):
            self._recalibrate_tick(time, min_send_time - delay)
        elapsed = self._ticks * self.tick
        self._offset = min(max(self._offset, min_send_time - elapsed - self.tick), time - elapsed)
        self.is_confirmed = self.is_confirmed or min_send_time - self._first_time > MIN_CONFIRMING_TICKS * self.tick
        self._tick_end = self._offset + elapsed + self.tick if self.is_confirmed else UNSET_TIME
        return min(time, self._tick_end)

    def _is_tick_consistent(self, tick: float, time: float, min_send_time: float) -> bool:
        elapsed = self._ticks * tick
        tolerance_s = 2 * tick + MAX_DRIFT_RATIO * elapsed
        # The first packet may itself have been queued, so only a large excess rejects `tick`.
        return min_send_time - self._first_time - tolerance_s <= elapsed <= 2 * (time - self._first_time) + tolerance_s

    def _recalibrate_tick(self, time: float, min_send_time: float) -> None:
        self.is_confirmed = False
        for candidate in TSVAL_TICKS_S:
            if self._is_tick_consistent(candidate, time, min_send_time):
                self.tick, self._offset = candidate, self._first_time
                return
        self._first_time, self._offset, self._ticks = time, time, 0  # no tick matches: use capture time
