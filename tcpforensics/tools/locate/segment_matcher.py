# cython: language_level=3
"""Finds transmissions that are in the upstream capture and missing from the downstream capture.

Offload segments the bytes differently in the two captures, so they are compared at the first sequence number of each
upstream wire segment. A frame that contains that sequence number is an upstream or downstream copy of it.
"""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.common.containers import FloatArray
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ
from tcpforensics.tools.locate.header_changes import HeaderChanges
from tcpforensics.tools.locate.one_way_transit import OneWayTransit
from tcpforensics.tools.locate.sequence_order_cursor import SequenceOrderCursor
from tcpforensics.tools.locate.trace import TraceRows

DELAY_TOLERANCE_S = 0.002  # by which a delay may be below the measured minimum
MAX_SEARCH_DISTANCE = 16  # copies searched in each direction for a matching id; bounds the cost
MIN_OFFLOAD_MSS = 256  # bytes; offload is not used with a smaller MSS


class MissingSegment(Native):
    """An upstream copy of `seq` without a matching downstream copy."""

    seq: int
    time: float
    frame: int
    is_segment_start: bool  # False for a retransmission with different segment boundaries
    has_other_copies: bool  # of `seq`, upstream
    is_last_copy: bool
    later_missing_count: int  # later missing copies of `seq`
    downstream_count: int  # downstream copies of `seq`


class OverlappingSegments(Native):
    """The rows that contain a sequence number, in time order. The number must not decrease between calls."""

    rows: TraceRows
    size: int
    _cursor: SequenceOrderCursor
    _active_rows: FloatArray

    def __init__(self) -> None:
        self._active_rows = FloatArray()

    def reset(self, rows: TraceRows) -> None:
        self.rows, self._cursor, self.size = rows, SequenceOrderCursor(rows), 0

    def get_row(self, index: int) -> int:
        return int(self._active_rows.get(index))

    def find_next_seq(self) -> int:
        """Return the start of the next row with payload above the current sequence number."""
        while self._cursor.seq < UNSET_SEQ and not self.rows.get_length(self._cursor.row):
            self._cursor.advance_row()
        return self._cursor.seq

    def move_to(self, seq: int) -> None:
        kept_count: int = 0
        for index in range(self.size):
            if self._contains_seq(self.get_row(index), seq):
                self._active_rows.set_value(kept_count, self.get_row(index))
                kept_count += 1
        self.size = self._active_rows.size = kept_count
        while self._cursor.seq <= seq:
            if self._contains_seq(self._cursor.row, seq):
                self._insert_row(self._cursor.row)
            self._cursor.advance_row()

    def _contains_seq(self, row: int, seq: int) -> bool:
        return seq < self.rows.get_seq(row) + self.rows.get_length(row)

    def _insert_row(self, row: int) -> None:
        index: int = self.size
        self._active_rows.append(row)
        self.size += 1
        while index and self.get_row(index - 1) > row:
            self._active_rows.set_value(index, self.get_row(index - 1))
            self._active_rows.set_value(index - 1, row)
            index -= 1


class SegmentMatcher(Native):
    """Reusable matcher: each `match_segments` call overwrites the public fields for one direction."""

    segment_count: int  # upstream wire segments
    missing_segments: list[MissingSegment]  # sorted by seq, then time
    _upstream: OverlappingSegments
    _downstream: OverlappingSegments
    _seq: int
    _min_delay: float
    _use_tsval: bool  # whether the field can distinguish copies of a segment
    _use_ip_id: bool

    def __init__(self) -> None:
        self._upstream, self._downstream = OverlappingSegments(), OverlappingSegments()

    def match_segments(self, transit: OneWayTransit, headers: HeaderChanges) -> None:
        self.segment_count, self.missing_segments = 0, []
        self._min_delay = transit.min_delay if transit.segments.count + transit.acks.count else 0.0
        self._use_tsval, self._use_ip_id = headers.tsval.is_preserved(), headers.ip_id.is_preserved()
        self._upstream.reset(transit.get_upstream_rows())
        self._downstream.reset(transit.get_downstream_rows())
        self._seq = self._upstream.find_next_seq()
        while self._seq < UNSET_SEQ:
            self._upstream.move_to(self._seq)
            self._downstream.move_to(self._seq)
            if not self._is_single_matched_copy():
                self._add_missing_segments(self._find_unmatched_copies())
            self._advance_seq()

    def _advance_seq(self) -> None:
        """Count the wire segments that start at `_seq`, then advance to the next segment start."""
        rows = self._upstream.rows
        next_seq = self._upstream.find_next_seq()
        for index in range(self._upstream.size):
            row = self._upstream.get_row(index)
            segment_offset = self._get_segment_offset(row)
            self.segment_count += segment_offset == 0
            next_segment_seq = self._seq - segment_offset + _get_wire_mss(rows, row)
            if next_segment_seq < rows.get_seq(row) + rows.get_length(row):
                next_seq = min(next_seq, next_segment_seq)
        self._seq = next_seq

    def _get_segment_offset(self, row: int) -> int:
        """Return the offset of `_seq` within its wire segment of the upstream `row`."""
        offset = self._seq - self._upstream.rows.get_seq(row)
        return offset % _get_wire_mss(self._upstream.rows, row) if offset else 0

    def _is_single_matched_copy(self) -> bool:
        """Check for the common case, one upstream copy with a downstream match, which needs no search."""
        up, down = self._upstream, self._downstream
        return up.size == 1 and down.size > 0 and self._is_possible_match(up.get_row(0), down.get_row(0))

    def _is_possible_match(self, up_row: int, down_row: int) -> bool:
        up_id = self._get_copy_id(self._upstream.rows, up_row)
        down_id = self._get_copy_id(self._downstream.rows, down_row)
        return up_id == down_id or up_id == ABSENT or down_id == ABSENT

    def _get_copy_id(self, rows: TraceRows, row: int) -> int:
        if rows.get_seq(row) != self._seq or rows.get_length(row) > _get_wire_mss(rows, row):
            return ABSENT  # an offloaded frame has the TSval and IP ID of only one of its segments
        return rows.get_tsval(row) if self._use_tsval else rows.get_ip_id(row) if self._use_ip_id else ABSENT

    def _find_unmatched_copies(self) -> list[int]:
        """Return the upstream rows that remain after each downstream copy is matched to one."""
        copies: list[int] = []
        for index in range(self._upstream.size):
            copies.append(self._upstream.get_row(index))
        eligible_count: int = 0  # copies that could have arrived before `down_row`
        for index in range(self._downstream.size):
            down_row = self._downstream.get_row(index)
            down_time = self._downstream.rows.get_time(down_row)
            while eligible_count < len(copies) and self._get_earliest_arrival(copies[eligible_count]) < down_time:
                eligible_count += 1
            match_index = self._find_matching_copy(copies, eligible_count, down_row)
            if match_index >= 0:
                del copies[match_index]
                eligible_count -= match_index < eligible_count
        return copies

    def _get_earliest_arrival(self, up_row: int) -> float:
        return self._upstream.rows.get_time(up_row) + self._min_delay - DELAY_TOLERANCE_S

    def _find_matching_copy(self, copies: list[int], eligible_count: int, down_row: int) -> int:
        """Return the index of the latest eligible copy that matches `down_row`, else the next match, else -1."""
        for index in range(eligible_count - 1, max(-1, eligible_count - 1 - MAX_SEARCH_DISTANCE), -1):
            if self._is_possible_match(copies[index], down_row):
                return index
        for index in range(eligible_count, min(len(copies), eligible_count + MAX_SEARCH_DISTANCE)):
            if self._is_possible_match(copies[index], down_row):
                return index
        return -1

    def _add_missing_segments(self, unmatched: list[int]) -> None:
        copies = self._upstream
        for index in range(len(unmatched)):
            row: int = unmatched[index]
            missing: MissingSegment = MissingSegment()
            missing.seq, missing.time, missing.frame = self._seq, copies.rows.get_time(row), copies.rows.get_frame(row)
            missing.is_segment_start = self._get_segment_offset(row) == 0
            missing.has_other_copies, missing.is_last_copy = copies.size > 1, row == copies.get_row(copies.size - 1)
            missing.later_missing_count, missing.downstream_count = len(unmatched) - 1 - index, self._downstream.size
            self.missing_segments.append(missing)


def _get_wire_mss(rows: TraceRows, row: int) -> int:
    return max(rows.get_mss(row), MIN_OFFLOAD_MSS)
