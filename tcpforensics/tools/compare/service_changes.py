"""Compares two captures service by service: response times, failures and conclusions."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tcpforensics.conclusions.capture_evidence import ServiceSummary, get_port, group_by, merge_services
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.tools.compare.significance import compute_rank_p_value, compute_share_p_value
from tcpforensics.tracking.transaction import get_bucket
from tcpforensics.tracking.transaction_kinds import MIN_WAIT_S

SIGNIFICANCE_LEVEL = 0.05  # for one service; divided by their number (Bonferroni)
MIN_SAMPLE_COUNT = 4  # in each capture; with fewer, even disjoint response times are not significant
# With enough requests any drift is significant, so the median must also move by this ratio and this time.
MIN_MEDIAN_RATIO, MIN_MEDIAN_CHANGE_S = 1.1, 0.001
SLOW_RATIO = 3  # a slow request takes this multiple of the higher median, and MIN_WAIT_S more

type Change = Literal["better", "worse", "noise", "too_few"]
type ServicePair = tuple[ServiceSummary | None, ServiceSummary | None]


class CaptureOutcome(NamedTuple):
    services: tuple[ServiceSummary, ...]
    conclusions: tuple[Conclusion, ...]


class Difference(NamedTuple):
    before: float
    after: float
    p_value: float
    change: Change


class ServiceChange(NamedTuple):
    """The differences are None unless both captures have a sample."""

    before: ServiceSummary | None
    after: ServiceSummary | None
    median_s: Difference | None = None
    slow_share: Difference | None = None
    failed_share: Difference | None = None
    slow_threshold_s: float | None = None

    @property
    def service(self) -> ServiceSummary:
        return self.after or self.before or ServiceSummary(None)

    @property
    def is_significant(self) -> bool:
        differences = filter(None, (self.median_s, self.slow_share, self.failed_share))
        return any(difference.change in ("better", "worse") for difference in differences)


class ConclusionChange(NamedTuple):
    status: Literal["gone", "remains", "new", "untested"]  # untested: the second capture has no such work
    before: Conclusion | None
    after: Conclusion | None
    affected_share: Difference | None


class OutcomeChanges(NamedTuple):
    services: list[ServiceChange]  # significant changes first, then the busiest
    conclusions: list[ConclusionChange]


def compare_outcomes(before: CaptureOutcome, after: CaptureOutcome) -> OutcomeChanges:
    pairs = list(_pair_services(before.services, after.services))
    level = SIGNIFICANCE_LEVEL / max(1, sum(all(item and _has_sample(item) for item in pair) for pair in pairs))
    services = [_compare_service(*pair, level) for pair in pairs]
    services.sort(key=lambda item: (not item.is_significant, -count_attempts(item.service)))
    return OutcomeChanges(services, list(_compare_conclusions(before, after, pairs)))


def count_attempts(service: ServiceSummary) -> int:
    """A connect can fail before any request, so failures are counted against the larger number."""
    return max(service.request_count, service.connection_count, service.failed_count)


def _has_sample(service: ServiceSummary) -> bool:
    return count_attempts(service) >= MIN_SAMPLE_COUNT


def _pair_services(before: Sequence[ServiceSummary], after: Sequence[ServiceSummary]) -> Iterator[ServicePair]:
    """Pair by endpoint, and the rest by name and port, since a fix may move a service to another address."""
    if len(before) == len(after) == 1 and get_port(before[0].endpoint) == get_port(after[0].endpoint):
        yield before[0], after[0]
        return
    unpaired = [{service.endpoint: service for service in services} for services in (before, after)]
    for endpoint in [endpoint for endpoint in unpaired[0] if endpoint in unpaired[1]]:
        yield unpaired[0].pop(endpoint), unpaired[1].pop(endpoint)
    rest = [(index, service) for index, services in enumerate(unpaired) for service in services.values()]
    for same in group_by(rest, lambda item: (item[1].name or item[1].endpoint or "", get_port(item[1].endpoint) or 0)):
        if [index for index, _ in same] == [0, 1]:
            yield same[0][1], same[1][1]
        else:
            yield from ((None, service) if index else (service, None) for index, service in same)


def _compare_service(before: ServiceSummary | None, after: ServiceSummary | None, level: float) -> ServiceChange:
    if before is None or after is None:
        return ServiceChange(before, after)
    failures = before.failed_count, count_attempts(before), after.failed_count, count_attempts(after)
    change = ServiceChange(before, after, failed_share=_compare_shares(*failures, level))
    first, second = before.get_percentile(0.5), after.get_percentile(0.5)
    if first is None or second is None:
        return change
    low, high = sorted((first, second))
    threshold_s = SLOW_RATIO * high + MIN_WAIT_S
    counts = _count_slow(before, threshold_s) + _count_slow(after, threshold_s)
    p_value = compute_rank_p_value(before.response_times, after.response_times)
    is_significant = p_value < level and high >= max(MIN_MEDIAN_RATIO * low, low + MIN_MEDIAN_CHANGE_S)
    median = Difference(first, second, p_value, _rate_change(first, second, is_significant, min(counts[1::2])))
    return change._replace(median_s=median, slow_share=_compare_shares(*counts, level), slow_threshold_s=threshold_s)


def _count_slow(service: ServiceSummary, threshold_s: float) -> tuple[int, int]:
    """Return the number of answered requests that took longer than `threshold_s`, and of all."""
    limit, times = get_bucket(threshold_s), service.response_times
    return sum(count for bucket, count in times.items() if bucket > limit), sum(times.values())


def _compare_shares(before: int, before_total: int, after: int, after_total: int, level: float) -> Difference | None:
    if not before_total or not after_total:
        return None
    p_value = compute_share_p_value(before, before_total, after, after_total)
    shares = before / before_total, after / after_total
    return Difference(*shares, p_value, _rate_change(*shares, p_value < level, min(before_total, after_total)))


def _rate_change(before: float, after: float, is_significant: bool, sample_count: int) -> Change:
    if is_significant:
        return "better" if after < before else "worse"
    return "noise" if sample_count >= MIN_SAMPLE_COUNT else "too_few"


def _compare_conclusions(
    before: CaptureOutcome, after: CaptureOutcome, pairs: Sequence[ServicePair]
) -> Iterator[ConclusionChange]:
    totals = [merge_services(outcome.services or [ServiceSummary(None)]) for outcome in (before, after)]
    by_before = {pair[0].endpoint: pair for pair in pairs if pair[0]} | {None: (totals[0], totals[1])}
    by_after = {pair[1].endpoint: pair for pair in pairs if pair[1]} | {None: (totals[0], totals[1])}
    new = {(item.cause, item.endpoint): item for item in after.conclusions if item.is_alarm}
    for old in (item for item in before.conclusions if item.is_alarm):
        first, second = by_before.get(old.endpoint, (None, None))
        endpoint = second.endpoint if second and old.endpoint else None
        # A conclusion about several services has no endpoint, and may include this one.
        keys = [key for key in ((old.cause, endpoint), (old.cause, None)) if key in new]
        keys += [key for key in new if key[0] == old.cause and old.endpoint is None]
        if second and keys:
            current = new.pop(keys[0]) if keys[0][1] == endpoint else new[keys[0]]
            counts = old.affected_count, old.total_count, current.affected_count, current.total_count
            yield ConclusionChange("remains", old, current, _compare_shares(*counts, SIGNIFICANCE_LEVEL))
        elif total := _count_comparable(old, first, second):
            share = _compare_shares(old.affected_count, old.total_count, 0, total, SIGNIFICANCE_LEVEL)
            yield ConclusionChange("gone", old, None, share)
        else:
            yield ConclusionChange("untested", old, None, None)
    for current in new.values():
        first, second = by_after.get(current.endpoint, (None, None))
        counts = 0, _count_comparable(current, second, first), current.affected_count, current.total_count
        yield ConclusionChange("new", None, current, _compare_shares(*counts, SIGNIFICANCE_LEVEL))


def _count_comparable(conclusion: Conclusion, own: ServiceSummary | None, other: ServiceSummary | None) -> int:
    """Return the work in `other` in the unit of `conclusion.total_count`: requests or connections."""
    if own is None or other is None:
        return 0
    counts_connections = own.connection_count and conclusion.total_count == own.connection_count
    if counts_connections and conclusion.total_count == own.request_count:
        return min(other.connection_count, other.request_count)
    return other.connection_count if counts_connections else other.request_count
