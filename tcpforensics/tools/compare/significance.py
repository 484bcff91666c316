"""Two-sided tests of whether two samples differ by more than chance."""

from collections.abc import Mapping
from math import erfc, exp, lgamma, sqrt

NEGLIGIBLE_SHARE = 1e-12  # of a tail's sum; smaller terms are not added


def compute_rank_p_value(first: Mapping[int, int], second: Mapping[int, int]) -> float:
    """The Mann-Whitney U test of two histograms: the normal approximation, corrected for ties and continuity."""
    first_count, second_count = sum(first.values()), sum(second.values())
    total = first_count + second_count
    if not first_count or not second_count:
        return 1.0
    statistic, lower_count, tie_sum = 0.0, 0, 0
    for bucket in sorted(first.keys() | second.keys()):
        left, right = first.get(bucket, 0), second.get(bucket, 0)
        statistic += left * (lower_count + right / 2)
        lower_count += right
        tie_sum += (left + right) ** 3 - (left + right)
    variance = first_count * second_count / 12 * (total + 1 - tie_sum / (total * (total - 1)))
    distance = max(0.0, abs(statistic - first_count * second_count / 2) - 0.5)
    return erfc(distance / sqrt(2 * variance)) if variance > 0 else 1.0


def compute_share_p_value(first_count: int, first_total: int, second_count: int, second_total: int) -> float:
    """Fisher's exact test of `first_count` in `first_total` against `second_count` in `second_total`, tail doubled."""
    if first_count * second_total < second_count * first_total:
        return compute_share_p_value(second_count, second_total, first_count, first_total)
    event_count, tail = first_count + second_count, 0.0
    log_outcomes = _compute_log_binomial(first_total + second_total, event_count)
    for count in range(first_count, min(first_total, event_count) + 1):
        log_term = _compute_log_binomial(first_total, count) + _compute_log_binomial(second_total, event_count - count)
        tail += (term := exp(log_term - log_outcomes))
        if term <= NEGLIGIBLE_SHARE * tail:
            break
    return min(1.0, 2 * tail)


def _compute_log_binomial(total: int, count: int) -> float:
    return lgamma(total + 1) - lgamma(count + 1) - lgamma(total - count + 1)
