"""Groups cwnd reductions into congestion events, each with a measured cwnd before and after it."""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from tcpforensics.analysis.flow import cwnd_cycles, cwnd_growth
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.tracking.records import RecoveryEpisode

MAX_REDUCTIONS = 3  # in one event; more would leave a cwnd that matches any factor


class CongestionEvent(NamedTuple):
    """`before` and `after` are in segments. The event reduced cwnd some number of times in `reduction_counts`."""

    start: float
    before: float
    after: float
    reduction_counts: range


def group_episodes(flow: FlowResult) -> list[list[RecoveryEpisode]]:
    """Group the episodes between which no send measured cwnd, or which only repair one overflow."""
    groups: list[list[RecoveryEpisode]] = []
    for episode in cwnd_cycles.find_congestion_episodes(flow):
        if not (groups and _is_continuation(groups[-1][-1], episode)):
            groups.append([])
        groups[-1].append(episode)
    return [group for group in groups if not all(episode.undone for episode in group)]


def get_reduction_counts(flow: FlowResult, group: list[RecoveryEpisode]) -> range:
    """Return how often `group` may have reduced cwnd.

    Without SACK, a sender that predates RFC 6582 reduces it for each lost segment. A timeout reduces ssthresh again.
    """
    possible = len(group) + sum(episode.timeouts for episode in group)
    if not flow.peer.counters.sacks:
        possible += sum(episode.partial_acks for episode in group if episode.number)
    return range(1, min(possible, MAX_REDUCTIONS) + 1)


def find_recovery_events(flow: FlowResult) -> list[CongestionEvent]:
    """Return the events that fast recovery or ECN ended, so that cwnd then equals ssthresh."""
    return [
        CongestionEvent(group[0].start, group[0].cwnd_before, group[-1].cwnd_after, get_reduction_counts(flow, group))
        for group in group_episodes(flow)
        if group[-1].cwnd_after and not any(episode.timeouts for episode in group)
    ]


def find_timeout_events(flow: FlowResult, runs: list[cwnd_growth.GrowthRun]) -> list[CongestionEvent]:
    """Return the events with a timeout, whose ssthresh shows where the next of `runs` leaves slow start."""
    groups, run_starts, events = group_episodes(flow), [run.rounds[0].start for run in runs], []
    for group, following in zip(groups, [*groups[1:], None], strict=False):
        index = bisect_left(run_starts, group[-1].start)
        has_run = index < len(runs) and (following is None or run_starts[index] < following[0].start)
        if has_run and any(episode.timeouts for episode in group):
            counts = get_reduction_counts(flow, group)
            events.append(CongestionEvent(group[0].start, group[0].cwnd_before, runs[index].flights[0], counts))
    return events


def find_silent_events(flow: FlowResult) -> list[CongestionEvent]:
    """Return the reductions without a retransmission or a mark, as when a queue in the sending host drops a packet."""
    return [
        # The first round after the fall has already grown by one step.
        CongestionEvent(earlier.rounds[-1].end, max(earlier.flights), later.flights[0] - step, range(1, 2))
        for run in cwnd_growth.find_lossless_runs(flow)
        for earlier, later in pairwise(cwnd_growth.split_at_falls(flow, run))
        if len(later.flights) >= cwnd_growth.MIN_GROWTH_ROUNDS and (step := later.compute_slope()) > 0
    ]


def _is_continuation(earlier: RecoveryEpisode, later: RecoveryEpisode) -> bool:
    is_adjacent = later.start - earlier.end < max(earlier.rtt, later.rtt)
    return is_adjacent and (not earlier.cwnd_after or not later.cwnd_before or earlier.undone)
