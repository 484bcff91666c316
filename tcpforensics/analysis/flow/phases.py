"""Divides a flow into congestion control phases. Times are the sender's, as in the `sent` column."""

from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

from tcpforensics.analysis.flow import cwnd_cycles, cwnd_growth, formulas
from tcpforensics.analysis.flow.causes import SLOW_START_GROWTH
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.event_kinds import ECN_ECHO
from tcpforensics.tracking.records import RecoveryEpisode
from tcpforensics.tracking.sender.intervals import SenderInterval

EXIT_CONFIRMING_ROUNDS = 4  # of slow growth after slow start; a limit other than cwnd would keep the flight level


class CongestionPhase(NamedTuple):
    name: str
    start: float
    end: float


class SlowStartExit(NamedTuple):
    """An exit from the first slow start without a loss, as by HyStart (RFC 9406). It sets ssthresh to `cwnd`."""

    time: float
    cwnd: float


class CubicEpoch(NamedTuple):
    """The parameters of CUBIC's curve in one period of congestion avoidance (RFC 9438 §4.2)."""

    start: float
    end: float
    cwnd_epoch: float
    w_max: float
    k_s: float


def find_phases(flow: FlowResult) -> list[CongestionPhase]:
    """Return the phases of a loss-based sender: slow_start, avoidance, recovery, ecn_reduction and timeout."""
    intervals, sender = flow.timeline, flow.track.sender
    if not intervals or sender is None or sender.first_send_time == UNSET_TIME:
        return []
    rounds, now, end = flow.rounds, sender.first_send_time, intervals[-1].end
    phases: list[CongestionPhase] = []
    is_slow_start, timeout_times = flow.track.counters.syns > 0, sender.episodes.first_timeout_times or {}
    for episode in [*_find_phase_episodes(flow), None]:
        open_end = max(now, episode.start if episode else end)
        slow_start_end = now
        if is_slow_start:
            last_round = _find_last_slow_start_round(rounds, now, open_end)
            slow_start_end = min(last_round.end, open_end) if last_round else open_end
        phases.append(CongestionPhase("slow_start", now, slow_start_end))
        phases.append(CongestionPhase("avoidance", slow_start_end, open_end))
        if episode:
            name = "timeout" if episode.timeouts else "ecn_reduction" if episode.kind == ECN_ECHO else "recovery"
            now = max(open_end, episode.end if episode.finished else end)
            name_start = max(open_end, timeout_times.get(episode.number, open_end))
            phases += [CongestionPhase("recovery", open_end, name_start), CongestionPhase(name, name_start, now)]
            is_slow_start = episode.timeouts > 0 and not episode.undone and _is_growing_fast(rounds, now)
    return [phase for phase in phases if phase.end > phase.start]


def find_slow_start_exit(flow: FlowResult) -> SlowStartExit | None:
    """Return the exit from the first slow start, if cwnd went on to grow slowly with no loss and no other limit."""
    if not flow.track.counters.syns:
        return None
    rounds, end = flow.rounds, next((episode.start for episode in _find_phase_episodes(flow)), UNSET_TIME)
    if (last_round := _find_last_slow_start_round(rounds, -UNSET_TIME, end)) is None:
        return None
    index = rounds.index(last_round)
    following = [interval for interval in rounds[index : index + EXIT_CONFIRMING_ROUNDS + 1] if interval.start < end]
    if not all(map(cwnd_growth.is_cwnd_limited, following)) or following[-1].cwnd <= last_round.cwnd:
        return None
    return SlowStartExit(last_round.end, last_round.cwnd)


def find_cubic_epochs(flow: FlowResult) -> list[CubicEpoch]:
    """Return the curve that follows each measured reduction, for a `flow` that runs CUBIC."""
    reductions, epochs, w_max = cwnd_cycles.get_reductions(flow), [], 0.0
    ends = [*(episode.start for episode in reductions[1:]), flow.timeline[-1].end]
    for episode, end in zip(reductions, ends, strict=False):
        cwnd = round(episode.cwnd_before)
        w_max = 0.0 if episode.timeouts else formulas.lower_w_max(cwnd) if cwnd < int(w_max) else cwnd  # §4.7, §4.8
        if episode.finished and 0 < episode.cwnd_after < w_max and end > episode.end:
            k_s = formulas.compute_cubic_k(w_max, episode.cwnd_after)
            epochs.append(CubicEpoch(episode.end, end, episode.cwnd_after, w_max, k_s))
    return epochs


def _find_phase_episodes(flow: FlowResult) -> list[RecoveryEpisode]:
    """Return the reductions, and the timeouts that were undone."""
    undone_timeouts = [episode for episode in flow.episodes if episode.timeouts and episode.undone]
    return sorted(dict.fromkeys([*cwnd_cycles.get_reductions(flow), *undone_timeouts]), key=attrgetter("start"))


def _find_last_slow_start_round(rounds: list[SenderInterval], start: float, end: float) -> SenderInterval | None:
    """Return the round after which exponential growth stopped, or None if it lasted from `start` to `end`."""
    first, stop = (bisect_left(rounds, time, key=attrgetter("start")) for time in (start, end))
    full = [interval for interval in rounds[first:stop] if not interval.short_segments]
    for earlier, later, last in zip(full, full[1:], full[2:], strict=False):
        if max(later.cwnd, last.cwnd / SLOW_START_GROWTH) < SLOW_START_GROWTH * earlier.cwnd:
            return earlier
    return None


def _is_growing_fast(rounds: list[SenderInterval], time: float) -> bool:
    """Return whether cwnd grows exponentially over the two rounds from `time`."""
    index = bisect_left(rounds, time, key=attrgetter("start"))
    cwnds = [interval.cwnd for interval in rounds[index : index + 2] if not interval.in_recovery]
    return len(cwnds) > 1 and cwnds[1] >= max(SLOW_START_GROWTH * cwnds[0], cwnds[0] + 1)
