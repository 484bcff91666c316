# cython: language_level=3
"""Detects a forwarding host that drops every frame that receive offload (GRO, LRO) coalesced."""

from tcpforensics.common.native import Native

MIN_DROPPED_FRAMES = 5  # at a random loss rate of 20%, five in a row have probability 0.0003


class CoalescedFrameSampler(Native):
    """Follows one multi-segment frame at a time, until one is delivered without being retransmitted in full."""

    _end: int
    _retransmitted_end: int
    _dropped_count: int
    _has_delivered_frame: bool

    def on_frame(self, start: int, end: int, snd_una: int) -> None:
        if self._has_delivered_frame or snd_una < self._end:
            return
        if self._retransmitted_end < self._end:
            self._has_delivered_frame = True
        elif self._end:
            self._dropped_count += 1
        self._end, self._retransmitted_end = end, start

    def on_retransmission(self, start: int, end: int) -> None:
        if start <= self._retransmitted_end:
            self._retransmitted_end = max(self._retransmitted_end, end)

    def is_always_dropped(self) -> bool:
        return self._dropped_count >= MIN_DROPPED_FRAMES and not self._has_delivered_frame
