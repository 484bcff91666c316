"""Detects flows that share a bottleneck queue, from the correlation of their queueing delays.

Overlap in time or a common host is not evidence. Under fair queueing, flows have separate queues and are not
grouped.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import sub
from typing import NamedTuple
lazy from statistics import StatisticsError, correlation, fmean

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow.formulas import compute_jain_index
from tcpforensics.common.interpolation import compute_mean_deviation, interpolate_linear, resample_series

MAX_FLOWS = 32  # only the largest are compared
MIN_ROUNDS = 20  # overlapping; fewer may correlate by chance
MAX_SAMPLES = 200  # per pair of flows, which bounds the work for long flows
MIN_CORRELATION = 0.8  # of the differences; raw delays correlate whenever two queues grow
DIFFERENCE_LAG = 3  # samples, each about one RTT or more
MAX_DELAY_MISMATCH = 0.35  # of the delay's variation: a shared queue adds the same delay to both flows
MIN_VARIATION_S = 0.001  # host jitter is smaller
MIN_LOSS_EVENTS = 2  # one loss event shows no pattern

type TimeSeries = tuple[tuple[float, ...], tuple[float, ...]]  # times, values


class CompetingFlow(NamedTuple):
    stream: int
    src: str
    dst: str
    goodput_bps: float  # during the overlap of all flows
    share: float


class SharedLink(NamedTuple):
    start: float  # of the overlap, in seconds from the capture's first frame
    end: float
    flows: tuple[CompetingFlow, ...]  # fastest first
    jain_index: float  # 1 for equal shares, 1/n if one flow gets the whole rate
    loss_events: int
    joint_loss_events: int  # events that affect more than one flow within two RTTs

    @property
    def has_synchronized_losses(self) -> bool | None:
        return 2 * self.joint_loss_events >= self.loss_events if self.loss_events >= MIN_LOSS_EVENTS else None


class FlowSeries(NamedTuple):
    """The detector's input for one flow. Sorts largest flow first."""

    negated_bytes: int
    stream: int
    src: str
    dst: str
    rtt: TimeSeries
    delivered: TimeSeries
    loss_times: tuple[float, ...]

    def compute_goodput(self, start: float, end: float) -> float:
        times, counts = map(list, self.delivered)  # the compiled interpolation accepts only lists
        return 8 * (interpolate_linear(times, counts, end) - interpolate_linear(times, counts, start)) / (end - start)


def may_share_queue(flow: FlowResult) -> bool:
    return flow.attribution.round_trips >= MIN_ROUNDS and flow.attribution.link.queued_seconds != 0


def build_flow_series(flow: FlowResult) -> FlowSeries:
    rounds, progress = [interval for interval in flow.rounds if interval.rtt_samples], flow.progress
    rtt = tuple(interval.start for interval in rounds), tuple(interval.min_rtt for interval in rounds)
    delivered = tuple(time for time, _ in progress), tuple(count for _, count in progress)
    loss_times = tuple(episode.start for episode in flow.episodes if episode.number and not episode.undone)
    return FlowSeries(-flow.bytes, flow.stream, flow.src, flow.dst, rtt, delivered, loss_times)


def find_shared_links(flows: Iterable[FlowSeries]) -> tuple[SharedLink, ...]:
    """Group `flows`, which must be from one capture, by their bottleneck queue."""
    groups: list[list[FlowSeries]] = []
    for flow in flows:
        if len(flow.rtt[0]) < MIN_ROUNDS:
            continue
        if group := next((group for group in groups if _is_group_member(flow, group)), None):
            group.append(flow)
        else:
            groups.append([flow])
    return tuple(link for group in groups if len(group) > 1 and (link := _build_shared_link(group)))


def _find_overlap(series: list[TimeSeries]) -> tuple[float, float]:
    return max(times[0] for times, _ in series), min(times[-1] for times, _ in series)


def _is_group_member(flow: FlowSeries, group: list[FlowSeries]) -> bool:
    start, end = _find_overlap([member.rtt for member in (flow, *group)])
    return start < end and any(is_same_queue(flow.rtt, member.rtt) for member in group)


def is_same_queue(one: TimeSeries, other: TimeSeries) -> bool:
    """Return whether the RTT series `one` and `other` both vary, and differ by nearly a constant."""
    start, end = _find_overlap([one, other])
    common_count = min(bisect_right(times, end) - bisect_left(times, start) for times, _ in (one, other))
    if common_count < MIN_ROUNDS:
        return False
    count = min(common_count, MAX_SAMPLES)
    first, second = (resample_series(list(times), list(rtts), start, end, count) for times, rtts in (one, other))
    variation = max(compute_mean_deviation(first), compute_mean_deviation(second))
    mismatch = compute_mean_deviation(list(map(sub, first, second, strict=True)))
    return variation >= MIN_VARIATION_S and mismatch <= MAX_DELAY_MISMATCH * variation and _is_correlated(first, second)


def _is_correlated(first: list[float], second: list[float]) -> bool:
    try:
        return correlation(_compute_differences(first), _compute_differences(second)) >= MIN_CORRELATION
    except StatisticsError:  # one series is constant
        return False


def _compute_differences(values: list[float]) -> list[float]:
    return [later - earlier for earlier, later in zip(values, values[DIFFERENCE_LAG:], strict=False)]


def _build_shared_link(group: list[FlowSeries]) -> SharedLink | None:
    start, end = _find_overlap([flow.delivered for flow in group])
    if end <= start:
        return None
    rates = [flow.compute_goodput(start, end) for flow in group]
    if not (total := sum(rates)):
        return None
    flows = [CompetingFlow(f.stream, f.src, f.dst, rate, rate / total) for f, rate in zip(group, rates, strict=True)]
    flows.sort(key=lambda flow: -flow.goodput_bps)
    events = _group_loss_events(group, start, end)
    joint_count = sum(len(indices) > 1 for indices in events)
    return SharedLink(start, end, tuple(flows), compute_jain_index(rates), len(events), joint_count)


def _group_loss_events(group: list[FlowSeries], start: float, end: float) -> list[set[int]]:
    """Return the indices in `group` of the affected flows for each loss burst from `start` to `end`."""
    window = 2 * max(fmean(flow.rtt[1]) for flow in group)
    losses = [(time, index) for index, flow in enumerate(group) for time in flow.loss_times]
    events: list[set[int]] = []
    event_start = float("-inf")
    for time, index in sorted(loss for loss in losses if start <= loss[0] <= end):
        if time - event_start > window:
            events.append(set())
            event_start = time
        events[-1].add(index)
    return events
