"""The evolution of cwnd: congestion control phases, ssthresh and sawtooth cycles."""

from itertools import pairwise
from typing import NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.quantiles import compute_median, compute_quantile
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.event_kinds import ECN_ECHO, FAST_RETRANSMIT, TAIL_LOSS_PROBE
from tcpforensics.tracking.records import RecoveryEpisode

MIN_QUEUED_SEGMENTS = 2  # at the time of a loss; one is only the segment being transmitted
MIN_REDUCIBLE_CWND = 4  # segments; ssthresh is at least 2 (RFC 5681 §3.1), so a smaller cwnd cannot halve
FULL_QUEUE_SHARE = 0.7  # of the maximum queueing delay: tail drop requires a full queue
MIN_JUDGED_MARKS = 5  # ECN episodes; with fewer, a level flight may be a measurement error
MIN_ANSWERED_SHARE = 0.6  # of ECN episodes; a paced flight falls after under half of them by chance
MAX_KEPT_REDUCTION = 0.75  # cwnd after over before; a sender that undoes a reduction stays above it


class CwndCycle(NamedTuple):
    """The period between two cwnd reductions. `min_cwnd` and `max_cwnd` are in segments."""

    min_cwnd: float
    max_cwnd: float
    period_s: float


def find_congestion_episodes(flow: FlowResult) -> list[RecoveryEpisode]:
    """Return the episodes other than tail loss probes, and losses that the previous recovery also repaired."""
    return [
        episode
        for previous, episode in pairwise([None, *flow.episodes])
        if episode is not None and episode.kind != TAIL_LOSS_PROBE
        if previous is None or episode.cwnd_before or episode.last_frame != previous.last_frame
    ]


def get_reductions(flow: FlowResult) -> list[RecoveryEpisode]:
    """Return the episodes that reduced cwnd. A sender without undo keeps the reduction of a spurious one."""
    ignores_ecn = is_ecn_ignored(flow)
    return [
        episode
        for episode in find_congestion_episodes(flow)
        if not (ignores_ecn and episode.kind == ECN_ECHO)
        if not episode.undone or 0 < episode.cwnd_after < MAX_KEPT_REDUCTION * episode.cwnd_before
    ]


def is_ecn_ignored(flow: FlowResult) -> bool:
    """Judge by bytes in flight, since Linux sends CWR even if the algorithm keeps its cwnd."""
    marks = [e for e in flow.episodes if e.kind == ECN_ECHO and e.cwnd_after and e.cwnd_before >= MIN_REDUCIBLE_CWND]
    answered_count = sum(episode.cwnd_after < episode.cwnd_before - 0.5 for episode in marks)
    return len(marks) >= MIN_JUDGED_MARKS and answered_count < MIN_ANSWERED_SHARE * len(marks)


def find_cwnd_cycles(flow: FlowResult) -> list[CwndCycle]:
    """Return the cycles after slow start overshoot that contain no timeout."""
    return [
        CwndCycle(earlier.cwnd_after, later.cwnd_before, later.start - earlier.start)
        for earlier, later in pairwise(get_reductions(flow))
        if not earlier.timeouts and 0 < earlier.cwnd_after < later.cwnd_before
    ]


def estimate_beta(flow: FlowResult) -> float | None:
    """Return the multiplicative decrease factor. The first reduction (slow start overshoot) counts only if alone."""
    later = get_reductions(flow)[1:] or get_reductions(flow)
    usable = [e for e in later if e.cwnd_after and e.cwnd_before >= MIN_REDUCIBLE_CWND and not e.timeouts]
    return compute_median(e.cwnd_after / e.cwnd_before for e in usable) if usable else None


def estimate_ssthresh(flow: FlowResult) -> list[tuple[float, float | None]]:
    """Return (time, ssthresh) steps. Recovery ends with cwnd = ssthresh, except after a timeout (RFC 5681 §3)."""
    beta = estimate_beta(flow)
    return [
        (e.start, e.cwnd_after if e.cwnd_after and not e.timeouts else beta and max(2.0, beta * e.cwnd_before))
        for e in get_reductions(flow)
    ]


def estimate_queue_delay(flow: FlowResult, episode: RecoveryEpisode) -> float:
    """Return the queueing delay in seconds at `episode`. An unobservable upstream queue delays the retransmission."""
    link = flow.attribution.link
    is_timed = episode.kind == FAST_RETRANSMIT and episode.retransmit_delay < UNSET_TIME
    upstream_delay = episode.retransmit_delay if is_timed and link.upstream_queue_unobservable and link.rate else 0.0
    return max(0.0, episode.rtt - link.base_rtt, upstream_delay)


def estimate_max_queue_delay(flow: FlowResult) -> float:
    link = flow.attribution.link
    delays = [estimate_queue_delay(flow, e) for e in flow.episodes if e.kind == FAST_RETRANSMIT and link.rate]
    return max(link.max_queue_delay, compute_quantile(delays, 0.75, rounding=0.75) if delays else 0.0)


def detect_overflows(flow: FlowResult) -> list[bool]:
    """Return whether the queue was full at each of `flow.episodes`. A loss near the base RTT is not an overflow."""
    link, max_delay = flow.attribution.link, estimate_max_queue_delay(flow)
    if not link.rate:
        return [False] * len(flow.episodes)
    min_delay = max(FULL_QUEUE_SHARE * max_delay, MIN_QUEUED_SEGMENTS * link.mss / link.rate)
    return [e.number > 0 and not e.undone and estimate_queue_delay(flow, e) >= min_delay for e in flow.episodes]
