# cython: language_level=3
"""Samples a flow's segments for matching against another capture."""

from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.containers import FloatArray
from tcpforensics.tools.locate.trace import FlowTrace, TraceRows

SAMPLE_COLUMNS = ("flow", "seq", "ack", "length", "tsval", "tsecr", "ip_id")
HEAD_TAIL_SEGMENTS = 64  # always sampled at each end, for captures that barely overlap
SAMPLE_BITS = 5  # otherwise sample 1 in 32 by header hash, so both captures select the same segments
HASH_MULTIPLIER_32 = 0x61C88647  # 2**32 / golden ratio squared


def append_samples(table: FloatArray, flow: int, trace: FlowTrace, isn: int, syns_only: bool) -> None:
    rows = trace.view_segments(0, 1.0)
    for row in range(rows.size):
        if rows.get_seq(row) == 0 if syns_only else _is_row_sampled(rows, row, isn):
            _append_row(table, flow, rows, row)


def _is_row_sampled(rows: TraceRows, row: int, isn: int) -> bool:
    if not HEAD_TAIL_SEGMENTS <= row < rows.size - HEAD_TAIL_SEGMENTS:
        return True
    raw_seq: int = (rows.get_seq(row) + isn) & MASK32
    return _is_sampled(raw_seq) or _is_sampled(_get_new_tsval(rows, row)) or _is_sampled(rows.get_ip_id(row))


def _get_new_tsval(rows: TraceRows, row: int) -> int:
    """Return the TSval only for the first segment of a burst, which shares timestamps; otherwise ABSENT.

    This prevents the captures from matching different segments of one burst.
    """
    if row > 0 and rows.get_tsval(row) == rows.get_tsval(row - 1) and rows.get_tsecr(row) == rows.get_tsecr(row - 1):
        return ABSENT
    return rows.get_tsval(row)


def _is_sampled(value: int) -> bool:
    return value > 0 and (value * HASH_MULTIPLIER_32 & MASK32) >> (32 - SAMPLE_BITS) == 0


def _append_row(table: FloatArray, flow: int, rows: TraceRows, row: int) -> None:
    table.append(flow)
    table.append(rows.get_seq(row))
    table.append(rows.get_ack(row))
    table.append(rows.get_length(row))
    table.append(_get_new_tsval(rows, row))
    table.append(rows.get_tsecr(row))
    table.append(rows.get_ip_id(row))
