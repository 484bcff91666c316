"""Analytical models of TCP throughput. Rates are in bit/s, times in seconds, sizes in bytes."""

from collections.abc import Sequence
from math import cbrt, sqrt

MATHIS_C = sqrt(3 / 2)  # Mathis, Semke, Mahdavi and Ott (1997), for a cwnd growth of one segment per RTT
CUBIC_C = 0.4  # RFC 9438 §5.1
CUBIC_BETA = 0.7  # RFC 9438 §4.6
CUBIC_ALPHA = 3 * (1 - CUBIC_BETA) / (1 + CUBIC_BETA)  # RFC 9438 §4.3
RENO_BETA = 0.5  # RFC 5681 §3.1
Z_95 = 1.96  # z-score of a two-sided 95% confidence interval


def compute_window_limited_bps(window: float, rtt: float) -> float:
    return 8 * window / rtt


def compute_mathis_bps(mss: float, rtt: float, loss: float) -> float:
    return 8 * mss / rtt * MATHIS_C / sqrt(loss)


def compute_padhye_bps(mss: float, rtt: float, loss: float, rto: float) -> float:
    """Extend Mathis with timeouts (RFC 5348 §3.1), with timeout probability capped at 1 as in Padhye et al. (1998)."""
    return 8 * mss / (rtt * sqrt(2 * loss / 3) + rto * min(1, 3 * sqrt(3 * loss / 8)) * loss * (1 + 32 * loss**2))


def compute_cubic_cwnd(w_max: float, cwnd_epoch: float, elapsed_s: float) -> float:
    """Return cwnd in segments, `elapsed_s` after it began to grow from `cwnd_epoch` to `w_max` (RFC 9438 §4.2)."""
    return CUBIC_C * (elapsed_s - compute_cubic_k(w_max, cwnd_epoch)) ** 3 + w_max


def compute_cubic_k(w_max: float, cwnd_epoch: float) -> float:
    """Return the seconds in which the cubic function grows from `cwnd_epoch` to `w_max` (RFC 9438 §4.2)."""
    return cbrt((w_max - cwnd_epoch) / CUBIC_C)


def lower_w_max(cwnd: float) -> float:
    """Return W_max after a loss at `cwnd` under fast convergence (RFC 9438 §4.7)."""
    return cwnd * (1 + CUBIC_BETA) / 2


def reduce_cwnd(cwnd: float, beta: float, offset: float, count: int) -> float:
    """Return `cwnd` after `count` reductions to `beta` × cwnd + `offset`."""
    return cwnd * beta**count + offset * (1 - beta**count) / (1 - beta)


def compute_wilson_interval(count: float, total: float, z: float = Z_95) -> tuple[float, float]:
    """Return the confidence interval of the proportion `count / total`, valid for small counts too."""
    share = count / total
    centre = share + z * z / (2 * total)
    half_width = z * sqrt(share * (1 - share) / total + z * z / (4 * total * total))
    scale = 1 + z * z / total
    return (centre - half_width) / scale if count else 0.0, min(1.0, (centre + half_width) / scale)


def compute_jain_index(rates: Sequence[float]) -> float:
    return sum(rates) ** 2 / (len(rates) * sum(rate * rate for rate in rates))
