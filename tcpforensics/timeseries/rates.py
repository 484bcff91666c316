"""A flow's rate over time, as a moving average. Requires `Query.packets`."""

from bisect import bisect_left
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.metrics.path_values import get_median_rtt_ms
from tcpforensics.timeseries.packets import PacketColumns

POINTS_PER_WINDOW = 6
UNKNOWN_RTT_FACTOR = 4  # widens the window if the RTT is unknown, to reduce aliasing with bursts
MIN_WINDOW_PACKETS = 6  # in a typical window; fewer would show single packets, not a rate
MIN_WINDOWS = 8  # per period, even if it contains fewer RTTs


class RateSeries(NamedTuple):
    """Payload rates in bit/s, averaged over `window_s` around each `time`. None for an uncaptured direction."""

    time: NDArray[np.float64]
    sent: NDArray[np.float64] | None
    delivered: NDArray[np.float64] | None
    window_s: float


def compute_rate_series(flow: FlowResult, start: float, end: float, max_windows: int) -> RateSeries:
    """Use at most `max_windows` windows from `start` to `end`, each a multiple of the RTT to avoid burst aliasing."""
    packets, rtt = PacketColumns(flow), (get_median_rtt_ms(flow) or 0.0) / 1000
    capture_times = max(packets.data["time"], packets.acks["time"], key=len)
    count = bisect_left(capture_times, end) - bisect_left(capture_times, start)
    window_s = (end - start) / max(1, min(max_windows, count // MIN_WINDOW_PACKETS))
    window_s = min(rtt * ceil(window_s / rtt) if rtt else UNKNOWN_RTT_FACTOR * window_s, (end - start) / MIN_WINDOWS)
    step = window_s / POINTS_PER_WINDOW
    times = start + step * np.arange(ceil((end - start) / step) + 1)
    edges = start + step * (np.arange(len(times) + 2 * POINTS_PER_WINDOW - 1) - POINTS_PER_WINDOW + 0.5)

    def smooth_rate(totals: NDArray[np.float64]) -> NDArray[np.float64]:
        """Differentiate `totals` with a triangular window, which avoids steps as bursts enter and leave it."""
        rates = 8 * (totals[POINTS_PER_WINDOW:] - totals[:-POINTS_PER_WINDOW]) / window_s
        return np.convolve(rates, np.full(POINTS_PER_WINDOW, 1 / POINTS_PER_WINDOW), "valid")

    sent = delivered = None
    if len(lengths := packets.data["length"]):
        rows = _count_rows_before(packets.data["time"], edges)
        starts = np.unique(rows)
        sums = np.add.reduceat(lengths[: starts[-1]], starts[:-1]) if len(starts) > 1 else np.empty(0)
        sent = smooth_rate(np.concatenate([[0.0], np.cumsum(sums)])[np.searchsorted(starts, rows)])
    if len(totals := packets.acks["delivered"]):
        rows = _count_rows_before(packets.acks["time"], edges)
        delivered = smooth_rate(np.where(rows > 0, totals[rows - 1], 0.0))
    return RateSeries(times, sent, delivered, window_s)


def _count_rows_before(times: NDArray[np.float64], edges: NDArray[np.float64]) -> NDArray[np.intp]:
    """Equivalent of `np.searchsorted(times, edges)`, which would copy the whole column."""
    column = times.data
    return np.maximum.accumulate([bisect_left(column, edge) for edge in edges.tolist()])
