# cython: language_level=3
"""Interpolation and statistics for time series, without NumPy, whose import time would delay the text report."""

from bisect import bisect_right


def interpolate_linear(times: list[float], values: list[float], time: float) -> float:
    index: int = bisect_right(times, time)
    index = min(max(index, 1), len(times) - 1)
    start: float = times[max(index - 1, 0)]
    end: float = times[index]
    low: float = values[max(index - 1, 0)]
    high: float = values[index]
    fraction: float = min(1.0, max(0.0, (time - start) / (end - start))) if end > start else 1.0
    return low + fraction * (high - low)


def resample_series(times: list[float], values: list[float], start: float, end: float, count: int) -> list[float]:
    """Return interpolated `values` at the midpoints of `count` equal bins from `start` to `end`."""
    return [interpolate_linear(times, values, start + (end - start) * (index + 0.5) / count) for index in range(count)]


def compute_mean_deviation(values: list[float]) -> float:
    mean: float = sum(values) / len(values)
    total = 0.0
    for item in values:
        value: float = item
        total += abs(value - mean)
    return total / len(values)
