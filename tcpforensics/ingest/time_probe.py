# cython: language_level=3
"""Reads the start of a capture in advance, to find whether it is out of time order or has several clocks."""

from tcpforensics.capture.clock_offsets import ClockOffsets
from tcpforensics.capture.flags import ACK, FIN, RST, SYN
from tcpforensics.capture.reader import CaptureReader
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.segment_sorter import SegmentSorter
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ
from tcpforensics.errors import InputError
from tcpforensics.ingest.clock_analysis import MIN_OFFSET_NS, ClockAnalysis

MAX_PROBED_FRAMES = 1 << 15
MAX_PROBED_BYTES = 8 << 20
ORDERED_SAMPLE_FRAMES = 4096  # of a capture in time order, whose interfaces may still have different clocks
MIN_LATENESS_NS = 2_000_000  # less is jitter between capture queues, which the tracker's reorder buffer absorbs
MIN_LATE_SHARE = 0.01
MIN_WINDOW_NS = 1_000_000_000


class TimeProbe(Native):
    _frame_count: int
    _max_lateness_ns: int  # of a frame, behind the latest time before it
    _last_late_frame: int
    _late_count: int
    _min_time_ns: int
    _has_interfaces: bool
    _is_at_end: bool

    def create_sorter(self, reader: CaptureReader) -> SegmentSorter | None:
        """Return None if the frames of `reader` need no correction, or cannot be read twice."""
        self._read_ahead(reader, None)
        if not self._last_late_frame and not self._has_interfaces:
            return None
        analysis = ClockAnalysis()
        self._read_ahead(reader, analysis)
        if analysis.has_step(max(MIN_LATENESS_NS, self._max_lateness_ns // 10)):
            return None
        offsets: ClockOffsets | None = analysis.find_offsets()
        if offsets is not None:
            span_ns: int = offsets.get_span_ns()
            return SegmentSorter(MIN_WINDOW_NS + abs(self._max_lateness_ns - span_ns), UNSET_SEQ, offsets)
        if not self._last_late_frame or analysis.has_early_ack(max(MIN_LATENESS_NS, self._max_lateness_ns // 2)):
            return None
        # Sorting costs several times the analysis, so beyond the probed part it needs a persistent cause.
        is_severe: bool = (
            self._max_lateness_ns >= MIN_OFFSET_NS or self._late_count >= MIN_LATE_SHARE * self._frame_count
        )
        may_recur: bool = is_severe and not self._is_at_end and 2 * self._last_late_frame > self._frame_count
        window_ns: int = MIN_WINDOW_NS + self._max_lateness_ns + self._max_lateness_ns // 2
        sorter: SegmentSorter = SegmentSorter(window_ns, UNSET_SEQ if may_recur else self._last_late_frame, None)
        sorter.origin_ns = self._min_time_ns
        return sorter

    def _read_ahead(self, original: CaptureReader, analysis: ClockAnalysis | None) -> None:
        reader: CaptureReader | None = original.open_copy()
        if reader is None:
            return
        try:
            if analysis is None:
                self._measure_lateness(reader)
            else:
                self._sample_segments(reader, analysis)
        except InputError:
            return  # the original reader raises it in its turn
        finally:
            reader.close()

    def _measure_lateness(self, reader: CaptureReader) -> None:
        max_time_ns: int = 0
        byte_count: int = 0
        while self._frame_count < MAX_PROBED_FRAMES and byte_count < MAX_PROBED_BYTES:
            if not reader.read_frame():
                self._is_at_end = True
                return
            self._frame_count += 1
            byte_count += reader.file.captured_len
            self._has_interfaces = self._has_interfaces or reader.file.interface_id != 0
            self._min_time_ns = min(self._min_time_ns or UNSET_SEQ, reader.file.time_ns)
            max_time_ns = max(max_time_ns, reader.file.time_ns)
            if max_time_ns - reader.file.time_ns >= MIN_LATENESS_NS:
                self._max_lateness_ns = max(self._max_lateness_ns, max_time_ns - reader.file.time_ns)
                self._last_late_frame = self._frame_count
                self._late_count += 1

    def _sample_segments(self, reader: CaptureReader, analysis: ClockAnalysis) -> None:
        segment: Segment = reader.segment
        last_frame: int = self._frame_count if self._last_late_frame else ORDERED_SAMPLE_FRAMES
        while reader.read_segment() and segment.frame <= last_frame:
            if not segment.is_tcp or segment.flags & RST:
                continue
            direction = analysis.get_direction(segment.get_four_tuple())
            length: int = segment.payload_len + (segment.flags & (SYN | FIN) != 0)
            if length:
                packet_id = segment.seq, segment.tsval, segment.ip_id
                direction.add_data(segment.seq + length, packet_id, segment.time_ns, segment.interface_id)
            if segment.flags & ACK:
                direction.add_ack(segment.ack, segment.time_ns, segment.interface_id)
