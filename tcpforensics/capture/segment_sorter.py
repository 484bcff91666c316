# cython: language_level=3
"""Restores the time order of a capture's segments within a bounded window, on one clock."""

from heapq import heappop, heappush

from tcpforensics.capture.clock_offsets import ClockOffsets
from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native

MAX_SORTED_BYTES = 128 << 20
SEGMENT_BYTES = 600  # memory of one queued segment, without its payload


class SegmentSorter(Native):
    payload: bytes  # of the latest popped segment
    max_time_ns: int
    origin_ns: int  # the earliest timestamp, if it is known in advance; else 0
    late_count: int  # segments that followed one with a later time
    offsets: ClockOffsets | None
    _window_ns: int
    _last_frame: int
    _heap: list[tuple[int, int, Segment, bytes]]  # time, arrival index, segment, payload
    _arrival_count: int
    _queued_bytes: int
    _previous_ns: int
    _is_draining: bool

    def __init__(self, window_ns: int, last_frame: int, offsets: ClockOffsets | None) -> None:
        """Segments are late by at most `window_ns`, and none is late after `last_frame`."""
        self._window_ns, self._last_frame, self.offsets, self._heap = window_ns, last_frame, offsets, []

    def is_finished(self) -> bool:
        return self._is_draining and not self._heap

    def needs_segment(self) -> bool:
        if self._is_draining or self._queued_bytes >= MAX_SORTED_BYTES:
            return False
        return not self._heap or self._heap[0][0] > self.max_time_ns - self._window_ns

    def finish_input(self) -> None:
        self._is_draining = True

    def push_segment(self, segment: Segment, payload: bytes) -> None:
        queued: Segment = Segment()
        queued.copy_from(segment)
        if self.offsets is not None:
            src, dst = (segment.src_high, segment.src_low), (segment.dst_high, segment.dst_low)
            offset_ns: int = self.offsets.get_offset(
                segment.interface_id, src, dst, segment.time_ns - self._previous_ns
            )
            queued.time_ns = self._previous_ns = max(0, segment.time_ns + offset_ns)
        self.late_count += queued.time_ns < self.max_time_ns
        self.max_time_ns = max(self.max_time_ns, queued.time_ns)
        heappush(self._heap, (queued.time_ns, self._arrival_count, queued, payload))
        self._arrival_count += 1
        self._queued_bytes += SEGMENT_BYTES + len(payload)
        self._is_draining = segment.frame > self._last_frame

    def pop_into(self, segment: Segment) -> bool:
        if not self._heap:
            return False
        item = heappop(self._heap)
        segment.copy_from(item[2])
        self.payload = item[3]
        self._queued_bytes -= SEGMENT_BYTES + len(self.payload)
        return True
