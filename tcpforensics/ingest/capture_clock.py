# cython: language_level=3
"""Corrects backward steps of the capture clock, and estimates its resolution."""

from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ

TIME_MASK = UNSET_SEQ - 1  # times wrap, so that an outlier cannot overflow
MIN_CLOCK_STEP_NS = 100_000_000  # a smaller backward jump is reordering between capture queues
COARSE_TIE_RATIO = 8  # the clock is coarse if more than 1 in this many packets repeats the previous timestamp


class CaptureClock(Native):
    steps: list[tuple[int, float]]  # (frame, seconds added to it and to all later frames)
    last_step_frame: int
    _offset_ns: int
    _previous_offset_ns: int
    _step_sample: int  # `_sample_count` at the latest step
    _max_time_ns: int
    _previous_ns: int
    _min_gap_ns: int  # stored minus one
    _tie_count: int
    _sample_count: int

    def __init__(self) -> None:
        self.steps = []
        self._min_gap_ns = UNSET_SEQ

    def correct_time(self, time_ns: int, frame: int) -> int:
        """Return `time_ns` corrected for backward steps. Call once per packet, in capture order."""
        self._sample_count += 1
        self._tie_count += time_ns == self._previous_ns  # branchless: a branch would mispredict half the time
        self._min_gap_ns = min(self._min_gap_ns, (time_ns - self._previous_ns - 1) & TIME_MASK)
        self._previous_ns = time_ns
        if self._sample_count == self._step_sample + 1 and self.steps:
            self._undo_stray_step(time_ns, frame)
        time_ns = (time_ns + self._offset_ns) & TIME_MASK
        if time_ns < self._max_time_ns - MIN_CLOCK_STEP_NS:
            self._previous_offset_ns, self._step_sample = self._offset_ns, self._sample_count
            self._offset_ns = (self._offset_ns + self._max_time_ns - time_ns) & TIME_MASK
            self.steps.append((frame, self._offset_ns * 1e-9))
            self.last_step_frame = frame
            return self._max_time_ns
        self._max_time_ns = max(self._max_time_ns, time_ns)
        return time_ns

    def _undo_stray_step(self, time_ns: int, frame: int) -> None:
        """If the packet after a step is on the earlier clock again, one packet was misfiled and nothing stepped."""
        if (time_ns + self._previous_offset_ns) & TIME_MASK >= self._max_time_ns:
            self._offset_ns = self._previous_offset_ns
            self.steps.append((frame, self._offset_ns * 1e-9))

    def get_tick_ns(self) -> int:
        """Return the clock's resolution if many packets share a timestamp, else 0."""
        is_coarse: bool = COARSE_TIE_RATIO * self._tie_count > self._sample_count
        return self._min_gap_ns + 1 if is_coarse and self._min_gap_ns < MIN_CLOCK_STEP_NS else 0
