"""Downsamples a packet table for plotting without copying whole columns."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tcpforensics.timeseries.packets import Columns

Float64Array = NDArray[np.float64]
RowIndexes = NDArray[np.intp]
ValueGetter = Callable[[Columns], Float64Array]  # NaN where a row has no value

CHUNK_ROWS = 1 << 15  # a chunk's columns fit in the CPU cache


@dataclass(frozen=True)
class PlotView:
    """A time range and its downsampling resolution."""

    start: float
    end: float
    bucket_count: int = 1200  # about one per pixel; each keeps its first, last, min and max row
    sample_count: int = 4000  # additional, evenly spaced rows
    focus_times: Sequence[float] = ()  # another `sample_count` contiguous rows are kept around these

    def contains_times(self, times: Float64Array) -> NDArray[np.bool_]:
        return (times >= self.start) & (times <= self.end)


def downsample_rows(
    table: Columns, get_values: ValueGetter, view: PlotView, time_column: str = "time"
) -> tuple[RowIndexes, int]:
    """Return a sample of the rows in `view` (plus one per side, so lines reach the edges) and the non-NaN row count."""
    times = table[time_column]
    first, last = max(0, bisect_left(times, view.start) - 1), min(len(times), bisect_right(times, view.end) + 1)
    stride = -((first - last) // view.sample_count)
    centers = np.array([bisect_left(times, time) for time in view.focus_times] if stride > 1 else [], dtype=np.intp)
    radius = view.sample_count // (2 * len(centers) or 1)
    edges = np.linspace(view.start, view.end, view.bucket_count + 1)
    selected, source_count = [np.empty(0, np.intp)], 0
    for chunk_start in range(first, last, CHUNK_ROWS):
        chunk = {name: column[chunk_start : min(chunk_start + CHUNK_ROWS, last)] for name, column in table.items()}
        values, chunk_times = np.ascontiguousarray(get_values(chunk)), chunk[time_column]
        rows = np.arange(chunk_start, chunk_start + len(values))
        if (is_nan := np.isnan(values)).any():
            rows, values, chunk_times = rows[~is_nan], values[~is_nan], chunk_times[~is_nan]
        source_count += len(rows)
        if stride > 1 and len(rows):
            keep = _select_extrema(chunk_times, values, edges)
            keep[::stride] = True
            for low, high in np.searchsorted(rows, np.column_stack([centers - radius, centers + radius])).tolist():
                keep[low:high] = True
            rows = rows[keep]
        selected.append(rows)
    return np.concatenate(selected), source_count


def _select_extrema(times: Float64Array, values: Float64Array, edges: Float64Array) -> NDArray[np.bool_]:
    """Mask each bucket's first, last, min and max row, which draw the same pixels (M4: Jugel et al., VLDB 2014)."""
    keep = np.zeros(len(values), dtype=np.bool_)
    inner_edges = edges[bisect_left(edges, times[0]) : bisect_right(edges, times[-1])]
    for low, high in pairwise(sorted({0, len(values), *np.searchsorted(times, inner_edges).tolist()})):
        bucket = values[low:high]
        keep[low] = keep[high - 1] = keep[low + bucket.argmin()] = keep[low + bucket.argmax()] = True
    return keep
