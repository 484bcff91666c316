"""Names each phase of a flow as its algorithm does, where the packets support the name. Requires `Query.packets`."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from math import inf, nan

import numpy as np

from tcpforensics.analysis.flow import bbr, cwnd_cycles, phases, upstream_queue
from tcpforensics.analysis.flow.cwnd_growth import get_flight
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow.phases import CongestionPhase, SlowStartExit
from tcpforensics.metrics.registry import cache_per_flow
from tcpforensics.metrics.sender import classify_congestion_control
from tcpforensics.timeseries.packets import Columns, PacketColumns, get_cwnd_observability
from tcpforensics.tracking.event_kinds import FAST_RETRANSMIT
from tcpforensics.tracking.records import RecoveryEpisode

PHASE_NAMES = (
    "unknown", "slow_start", "avoidance", "recovery", "prr", "ecn_reduction", "timeout",
    "startup", "drain", "probe_bw", "probe_rtt",
)  # fmt: skip
GROWTH_PHASES = ("slow_start", "avoidance")  # inferred from the flight; the others have packets of their own
MIN_JUDGED_REDUCTION = 5  # segments; PRR sends too little during a smaller reduction to be recognized
MIN_PRR_SENDS = 2  # above ssthresh; RFC 6675 sends only the first retransmission there
MAX_JUDGED_EPISODES = 100
MIN_VOTE_SHARE = 2 / 3  # of episodes; a burst of losses can take the flight below ssthresh at once
MAX_STARTUP_ROUNDS = 30  # enough for any BDP
DRAINED_RATIO = 0.65  # of Startup's flight of 2 to 2.9 BDPs; Drain ends at one
PLATEAU_RATIO = 0.9  # of that flight


@cache_per_flow
def find_named_phases(flow: FlowResult) -> list[CongestionPhase]:
    """Return the phases in time order, with gaps where the capture does not show them."""
    if not flow.peer.counters.packets or not flow.timeline:
        return []
    if classify_congestion_control(flow) == "bbr":
        return find_bbr_phases(flow)
    result, slow_start_exit = phases.find_phases(flow), find_slow_start_exit(flow)
    if slow_start_exit and len(result) > 1:
        result[:2] = result[0]._replace(end=slow_start_exit.time), result[1]._replace(start=slow_start_exit.time)
    if detect_prr(flow):
        result = [phase._replace(name="prr") if phase.name == "recovery" else phase for phase in result]
    if upstream_queue.is_flight_hidden(flow):  # the flight stops growing at one BDP, whatever cwnd does
        first_loss = flow.episodes[0].start if flow.episodes else inf
        result = [phase for phase in result if phase.start >= first_loss]
    return list(_clip_growth_phases(flow, result))


@cache_per_flow
def find_slow_start_exit(flow: FlowResult) -> SlowStartExit | None:
    """Return `phases.find_slow_start_exit`, timed by the packet that reached its cwnd."""
    if upstream_queue.is_flight_hidden(flow) or (found := phases.find_slow_start_exit(flow)) is None:
        return None
    data = PacketColumns(flow).data
    rows = np.flatnonzero(data["cwnd"][: bisect_right(data["sent"], found.time)] >= found.cwnd - 1)
    return found._replace(time=float(data["sent"][rows[0]])) if len(rows) else found


@cache_per_flow
def detect_prr(flow: FlowResult) -> bool | None:
    """Return whether the sender spreads a reduction over the recovery (RFC 6937), or None if that is not visible."""
    episodes = [
        episode
        for episode in cwnd_cycles.get_reductions(flow)
        if episode.kind == FAST_RETRANSMIT and not episode.timeouts
        if flow.peer.counters.sacks or not episode.partial_acks  # else the flight is only a rough estimate
        if 0 < episode.cwnd_after <= episode.cwnd_before - MIN_JUDGED_REDUCTION
    ][:MAX_JUDGED_EPISODES]
    if not episodes or upstream_queue.is_flight_hidden(flow):
        return None
    data = PacketColumns(flow).data
    counts = [_count_sends_above_ssthresh(data, episode) for episode in episodes]
    if sum(count >= MIN_PRR_SENDS for count in counts) >= MIN_VOTE_SHARE * len(counts):
        return True
    return False if counts.count(0) >= MIN_VOTE_SHARE * len(counts) else None


def get_recovery_cwnd(flow: FlowResult) -> list[tuple[float, float]]:
    """Return (time, cwnd) steps for a sender that sets cwnd to ssthresh at once; NaN where the flight shows cwnd."""
    if detect_prr(flow) is not False:
        return []
    return [
        step
        for episode in cwnd_cycles.get_reductions(flow)
        if episode.kind == FAST_RETRANSMIT and episode.cwnd_after and not episode.timeouts
        for step in ((episode.start, episode.cwnd_after), (episode.end, nan))
    ]


def estimate_ssthresh(flow: FlowResult) -> list[tuple[float, float | None]]:
    """Return the (time, ssthresh) steps from the end of the first slow start on."""
    slow_start_exit = find_slow_start_exit(flow)
    return [*([slow_start_exit] if slow_start_exit else []), *cwnd_cycles.estimate_ssthresh(flow)]


def find_cubic_epochs(flow: FlowResult) -> list[phases.CubicEpoch]:
    is_visible = classify_congestion_control(flow) == "cubic" and not upstream_queue.is_flight_hidden(flow)
    return phases.find_cubic_epochs(flow) if is_visible else []


def _count_sends_above_ssthresh(data: Columns, episode: RecoveryEpisode) -> int:
    """Count the sends after the first retransmission of `episode` that leave the flight clearly above ssthresh."""
    first, stop = bisect_right(data["frame"], episode.first_frame), bisect_left(data["sent"], episode.end)
    return int(np.count_nonzero(data["cwnd"][first:stop] > episode.cwnd_after + 1.5))


def _clip_growth_phases(flow: FlowResult, unclipped: list[CongestionPhase]) -> Iterator[CongestionPhase]:
    """Keep slow start and congestion avoidance only where the flight shows cwnd."""
    visible: list[list[float]] = []
    steps = get_cwnd_observability(flow)
    for (start, is_visible), (end, _) in zip(steps, [*steps[1:], (inf, False)], strict=True):
        if is_visible and visible and visible[-1][1] == start:
            visible[-1][1] = end
        elif is_visible:
            visible.append([start, end])
    ends = [end for _, end in visible]
    for phase in unclipped:
        if phase.name not in GROWTH_PHASES:
            yield phase
            continue
        for start, end in visible[bisect_right(ends, phase.start) : bisect_left(ends, phase.end) + 1]:
            if start < phase.end:
                yield phase._replace(start=max(start, phase.start), end=min(end, phase.end))


def find_bbr_phases(flow: FlowResult) -> list[CongestionPhase]:
    data, mss = PacketColumns(flow).data, flow.track.mss_estimator.mss
    result = [] if upstream_queue.is_flight_hidden(flow) else _find_startup_and_drain(flow, data)
    end = flow.timeline[-1].end
    for low_start, low_end in bbr.find_probe_rtt_periods(flow):
        # ProbeRTT lasts from the last send with a larger flight to the next such send.
        rtt = flow.attribution.link.base_rtt + flow.attribution.link.max_queue_delay
        first, stop = bisect_left(data["sent"], low_start - 2 * rtt), bisect_right(data["sent"], low_end + rtt)
        times = data["sent"][first:stop][data["in_flight"][first:stop] > (bbr.PROBE_RTT_CWND + 1) * mss]
        start = float(times[times <= low_start].max(initial=low_start - rtt))
        if result:
            result.append(CongestionPhase("probe_bw", result[-1].end, start))
        result.append(CongestionPhase("probe_rtt", start, float(times[times > low_start].min(initial=low_end + rtt))))
    if result and flow.attribution.sample is None:  # else a ProbeRTT may lie in rounds that were not kept
        result.append(CongestionPhase("probe_bw", result[-1].end, end))
    elif result:
        return [phase for phase in result if phase.name != "probe_bw" or phase.end - phase.start <= bbr.MAX_PROBE_BW_S]
    return [phase for phase in result if phase.end > phase.start]


def _find_startup_and_drain(flow: FlowResult, data: Columns) -> list[CongestionPhase]:
    """Find the first lasting fall of the flight from its plateau."""
    rounds = [interval for interval in flow.rounds[:MAX_STARTUP_ROUNDS] if interval.cwnd]
    if not flow.track.counters.syns or not rounds:
        return []
    peak = 0.0
    for interval in rounds:
        flight = min(interval.cwnd, get_flight(flow, interval) or inf)  # `cwnd` excludes SACKed data
        if flight < DRAINED_RATIO * peak:
            break
        peak = max(peak, flight)
    else:
        return []
    stop = bisect_right(data["sent"], interval.end)
    times, flights = data["sent"][:stop], data["in_flight"][:stop] / flow.track.mss_estimator.mss
    if not len(high_rows := np.flatnonzero(flights >= PLATEAU_RATIO * peak)):
        return []
    last_high = high_rows[-1]
    drained = last_high + np.argmax(flights[last_high:] <= flights[last_high:].min() + 0.1 * peak)
    start, startup_end, drain_end = float(times[0]), float(times[last_high]), float(times[drained])
    return [CongestionPhase("startup", start, startup_end), CongestionPhase("drain", startup_end, drain_end)]
