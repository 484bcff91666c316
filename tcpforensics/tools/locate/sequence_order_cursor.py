# cython: language_level=3
"""Iterates over a trace's rows in order of sequence or ACK number."""

from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ
from tcpforensics.tools.locate.trace import TraceRows


class SequenceOrderCursor(Native):
    """Orders rows by `seq`, then time. Most rows are already in order, so only the late ones are sorted."""

    row: int
    seq: int  # UNSET_SEQ after the last row
    _rows: TraceRows
    _next_row: int  # next candidate in-order row
    _max_seq: int
    _late_rows: list[int]  # in descending order

    def __init__(self, rows: TraceRows) -> None:
        self._rows, self._max_seq, self._late_rows = rows, -UNSET_SEQ, []
        self._sort_late_rows()
        self.advance_row()

    def _sort_late_rows(self) -> None:
        rows = self._rows
        max_seq: int = -UNSET_SEQ
        for row in range(rows.size):
            if rows.get_seq(row) < max_seq:
                self._late_rows.append(row)
            max_seq = max(max_seq, rows.get_seq(row))
        if self._late_rows:
            self._late_rows.sort(key=rows.get_seq)
            self._late_rows.reverse()

    def advance_row(self) -> None:
        rows = self._rows
        while self._next_row < rows.size and rows.get_seq(self._next_row) < self._max_seq:
            self._next_row += 1
        self.row, self.seq = self._next_row, rows.get_seq(self._next_row) if self._next_row < rows.size else UNSET_SEQ
        if self._late_rows and rows.get_seq(self._late_rows[len(self._late_rows) - 1]) < self.seq:
            self.row = self._late_rows.pop()
            self.seq = rows.get_seq(self.row)
        else:
            self._next_row, self._max_seq = self._next_row + 1, self.seq

    def skip_current_seq(self) -> int:
        """Advance to the next higher `seq`, and return the number of rows with the current one."""
        seq: int = self.seq
        row_count: int = 0
        while self.seq == seq:
            self.advance_row()
            row_count += 1
        return row_count
