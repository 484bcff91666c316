# cython: language_level=3
"""Uses incrementing IP IDs to recover the send order of packets and to count uncaptured ones."""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.common.native import Native

MAX_ID_STEP = 2048  # bounds a host-wide counter's step within one flow; 1 in 16 random steps is smaller
MIN_STEPS = 2  # random IDs make two consecutive small steps with probability 1/256
MIN_SMALL_STEP_RATIO = 0.75  # of all steps; a busy host-wide counter makes a few large ones
MIN_CONFIRMING_STEPS = 8  # a host-wide counter can also be contiguous during a short exchange


def _subtract_ids(later: int, earlier: int) -> int:
    return ((later - earlier + 0x8000) & 0xFFFF) - 0x8000


def _swap_bytes(ip_id: int) -> int:
    return (ip_id >> 8) | (ip_id & 0xFF) << 8


class IpIdTracker(Native):
    skipped_count: int  # IDs skipped since the caller last reset this
    is_reordered: bool  # the latest packet was sent before one captured earlier
    is_likely_linux: bool  # Linux has one ID counter per connection
    ack_was_pending: bool  # there was data to ACK before the latest packet
    matched_gaps: int  # sequence gaps that equal the number of skipped IDs
    _unexplained_skips: int
    _expected_id: int
    _last_id: int
    _started: bool
    _step_count: int
    _small_steps: int
    _exact_steps: int
    _swapped_steps: int  # old Windows versions count in little-endian

    def update(self, ip_id: int, segments: int) -> None:
        """Process `ip_id`. An offloaded frame consumes one ID for each of its `segments`."""
        self.is_reordered = False
        if ip_id == ABSENT:
            return
        self._step_count += self._started
        if ip_id == self._expected_id & 0xFFFF and self._started:
            self._exact_steps += 1
            self._small_steps += 1
        elif self._started:
            gap = _subtract_ids(ip_id, self._expected_id)
            self._small_steps += abs(gap) < MAX_ID_STEP and ip_id != self._last_id
            self._swapped_steps += _subtract_ids(_swap_bytes(ip_id), _swap_bytes(self._last_id)) == 1
            self._last_id = ip_id
            if -MAX_ID_STEP < gap < 0 and self.is_monotonic():
                self.is_reordered = True
                return
            if 0 < gap < MAX_ID_STEP:
                self.skipped_count += gap
        self._started, self._last_id, self._expected_id = True, ip_id, ip_id + segments

    def is_monotonic(self) -> bool:
        return self._step_count >= MIN_STEPS and self._small_steps >= MIN_SMALL_STEP_RATIO * self._step_count

    def is_per_flow(self) -> bool:
        """Return whether skipped IDs belong to this flow, rather than to another that shares the counter."""
        likely: bool = self.is_confirmed() or (self.is_likely_linux and self._exact_steps >= MIN_STEPS)
        return likely and 2 * self._exact_steps >= self._step_count and self._unexplained_skips <= self.matched_gaps

    def is_confirmed(self) -> bool:
        return self.matched_gaps > 0 or self._exact_steps >= MIN_CONFIRMING_STEPS

    def has_only_explained_skips(self) -> bool:
        """Return whether the counter has skipped IDs, and always exactly those of this flow's missing segments."""
        return self.matched_gaps > 0 and not self._unexplained_skips

    def discard_skipped(self) -> None:
        self._unexplained_skips += 1
        self.skipped_count = 0

    def is_before(self, ip_id: int, other_id: int) -> bool:
        if 2 * self._swapped_steps > self._step_count:
            return _subtract_ids(_swap_bytes(ip_id), _swap_bytes(other_id)) < 0
        return _subtract_ids(ip_id, other_id) < 0
