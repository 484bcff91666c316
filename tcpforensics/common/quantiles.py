# cython: language_level=3
"""Exact quantiles, without `statistics`, whose import would delay start-up."""

from collections.abc import Iterable
from math import nan

from tcpforensics.common.containers import FloatArray
from tcpforensics.common.native import Native

MAX_PYTHON_SORT_SIZE = 32  # up to this size, `sorted` is faster than a NumPy call


def compute_quantile(values: Iterable[float], fraction: float, rounding: float = 0.5) -> float:
    """Return the value of rank floor(`fraction` * (count - 1) + `rounding`): by default, the nearest rank."""
    ordered = sorted(values)
    return ordered[int(fraction * (len(ordered) - 1) + rounding)]


def compute_median(values: Iterable[float]) -> int | float:
    """Equivalent of `statistics.median`. The union type keeps the compiled form from converting an int."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2


class QuantileBuffer(Native):
    """Quantiles of a long series, rounding the rank down; NaN if it is empty. Reused to avoid reallocation."""

    size: int
    _values: FloatArray
    _is_sorted: bool

    def __init__(self) -> None:
        self._values = FloatArray()

    def clear(self) -> None:
        self.size = self._values.size = 0

    def add(self, value: float) -> None:
        self._values.append(value)
        self.size, self._is_sorted = self.size + 1, False

    def get_quantile(self, fraction: float) -> float:
        return self._get_by_rank(int(fraction * (self.size - 1)))

    def get_top_quantile(self, fraction: float) -> float:
        """Return the `fraction` quantile counted from the maximum."""
        return self._get_by_rank(self.size - 1 - int(fraction * (self.size - 1)))

    def _get_by_rank(self, rank: int) -> float:
        if self.size <= MAX_PYTHON_SORT_SIZE:
            value: float = sorted(self._values.values())[rank] if self.size else nan
            return value
        if not self._is_sorted:
            import numpy as np  # slow to import, and every command loads this module

            np.frombuffer(self._values.values()).sort()
            self._is_sorted = True
        return self._values.get(rank)
