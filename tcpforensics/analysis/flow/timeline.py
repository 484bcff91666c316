# cython: language_level=3
"""A flow's time by cause and its delivery progress, in bounded memory."""

from tcpforensics.analysis.flow.causes import IDLE, UNDETERMINED
from tcpforensics.common.native import Native
from tcpforensics.tracking.sender.intervals import SenderInterval

MAX_INTERVALS = 2048  # above this, adjacent pairs merge under the longer one's cause; totals stay exact
MAX_PROGRESS_SAMPLES = 512  # above this, every second sample is dropped


class TimelineInterval(Native):
    cause: int
    start: float
    end: float
    first_frame: int
    last_frame: int


class Timeline(Native):
    intervals: list[TimelineInterval]
    is_downsampled: bool
    _samples: list[SenderInterval]  # evenly spaced
    _seconds: list[float]
    _last: TimelineInterval | None
    _delivered: int
    _count: int
    _stride: int

    def __init__(self) -> None:
        self.intervals, self._samples, self._seconds, self._stride = [], [], [0.0] * (IDLE + 1), 1

    def get_seconds(self, cause: int) -> float:
        return self._seconds[cause]

    def get_active_seconds(self) -> float:
        total = 0.0
        for cause in range(IDLE):
            total += self.get_seconds(cause)
        return total

    def get_delivered(self) -> int:
        return self._delivered

    def get_progress(self) -> list[tuple[float, int]]:
        """Return (time, cumulative bytes delivered) pairs."""
        return [(sample.start, sample.prior_delivered_bytes) for sample in self._samples]

    def find_dominant_cause(self) -> int:
        dominant = UNDETERMINED
        for cause in range(IDLE):
            if self.get_seconds(cause) > self.get_seconds(dominant):
                dominant = cause
        return dominant

    def add(self, cause: int, interval: SenderInterval) -> None:
        self._seconds[cause] = self.get_seconds(cause) + interval.end - interval.start
        self._sample_progress(interval)
        if interval.end == interval.start and self._last is not None:
            return
        if self._last is None or self._last.cause != cause:
            if len(self.intervals) >= MAX_INTERVALS:
                self._downsample_intervals()
            self._last = TimelineInterval()
            self._last.cause, self._last.start, self._last.first_frame = cause, interval.start, interval.first_frame
            self.intervals.append(self._last)
        self._last.end, self._last.last_frame = interval.end, max(interval.last_frame, self._last.last_frame)

    def reassign_cause(self, old_cause: int, cause: int) -> None:
        """Reassign all time attributed to `old_cause` to `cause`."""
        self._seconds[cause] = self.get_seconds(cause) + self.get_seconds(old_cause)
        self._seconds[old_cause] = 0.0
        for item in self.intervals:
            interval: TimelineInterval = item
            if interval.cause == old_cause:
                interval.cause = cause
        self._merge_adjacent()

    def _sample_progress(self, interval: SenderInterval) -> None:
        if not self._count & (self._stride - 1):
            if len(self._samples) >= MAX_PROGRESS_SAMPLES:
                self._samples, self._stride = self._samples[::2], 2 * self._stride
            interval.prior_delivered_bytes = self._delivered
            self._samples.append(interval)
        self._count += 1
        self._delivered += interval.delivered_bytes

    def _downsample_intervals(self) -> None:
        self.is_downsampled = True
        for index in range(0, len(self.intervals) - 1, 2):
            left: TimelineInterval = self.intervals[index]
            right: TimelineInterval = self.intervals[index + 1]
            left.cause = right.cause = left.cause if left.end - left.start > right.end - right.start else right.cause
        self._merge_adjacent()

    def _merge_adjacent(self) -> None:
        merged = []
        self._last = None
        for item in self.intervals:
            interval: TimelineInterval = item
            if self._last is not None and self._last.cause == interval.cause:
                self._last.end, self._last.last_frame = interval.end, interval.last_frame
            else:
                self._last = interval
                merged.append(interval)
        self.intervals = merged
