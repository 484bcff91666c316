# cython: language_level=3
"""Matches packets whose sequence or ACK number occurs exactly once in each capture."""

from array import array

from tcpforensics.common.native import Int64View, Native
from tcpforensics.common.sentinels import UNSET_SEQ, UNSET_TIME
from tcpforensics.tools.locate.sequence_order_cursor import SequenceOrderCursor
from tcpforensics.tools.locate.trace import TraceRows

NO_MATCH = -1


class MatchedPackets(Native):
    """Packet pairs in the first capture's order. Iterate with `reset`, then `next_match`."""

    first: TraceRows
    second: TraceRows
    count: int
    extra_copies: int  # first minus second, over shared seqs; the upstream capture has more copies
    start_time: float  # time range of the matches in the first capture
    end_time: float
    first_row: int
    second_row: int
    time: float  # in the first capture; UNSET_TIME after the last match
    _second_rows: Int64View  # indexed by the first capture's row

    def __init__(self, first: TraceRows, second: TraceRows) -> None:
        self.first, self.second = first, second
        self.start_time, self.end_time = UNSET_TIME, -UNSET_TIME
        if first.size and second.size:
            self._second_rows = array("q", [NO_MATCH]) * first.size
            self._merge_join(SequenceOrderCursor(first), SequenceOrderCursor(second))

    def _merge_join(self, cursor_a: SequenceOrderCursor, cursor_b: SequenceOrderCursor) -> None:
        while cursor_a.seq < UNSET_SEQ and cursor_b.seq < UNSET_SEQ:
            if cursor_a.seq < cursor_b.seq:
                cursor_a.advance_row()
            elif cursor_b.seq < cursor_a.seq:
                cursor_b.advance_row()
            else:
                row_a, row_b = cursor_a.row, cursor_b.row
                copies_a, copies_b = cursor_a.skip_current_seq(), cursor_b.skip_current_seq()
                self.extra_copies += copies_a - copies_b
                if copies_a == 1 and copies_b == 1:
                    self._add_match(row_a, row_b)

    def _add_match(self, first_row: int, second_row: int) -> None:
        time = self.first.get_time(first_row)
        self._second_rows[first_row] = second_row
        self.count += 1
        self.start_time, self.end_time = min(self.start_time, time), max(self.end_time, time)

    def reset(self) -> None:
        self.first_row = -1 if self.count else self.first.size

    def next_match(self) -> bool:
        self.first_row += 1
        while self.first_row < self.first.size and self._second_rows[self.first_row] == NO_MATCH:
            self.first_row += 1
        if self.first_row >= self.first.size:
            self.time = UNSET_TIME
            return False
        self.second_row, self.time = self._second_rows[self.first_row], self.first.get_time(self.first_row)
        return True

    def get_delay(self) -> float:
        """Return the current match's time in the second capture minus its time in the first."""
        return self.second.get_time(self.second_row) - self.time


class TimeOrderedMatches(Native):
    """Merges several `MatchedPackets` by time. Ties go to the earlier entry of `sources`."""

    source: MatchedPackets
    time: float
    delay: float
    _sources: list[MatchedPackets]

    def __init__(self, sources: list[MatchedPackets]) -> None:
        self._sources = []
        matches: MatchedPackets
        for matches in sources:
            matches.reset()
            if matches.next_match():
                self._sources.append(matches)

    def next_match(self) -> bool:
        self.time = UNSET_TIME
        matches: MatchedPackets
        for matches in self._sources:
            if matches.time < self.time:
                self.source, self.time = matches, matches.time
        if self.time == UNSET_TIME:
            return False
        self.delay = self.source.get_delay()
        self.source.next_match()
        return True
