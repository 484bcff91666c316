"""Recognizes BBR version 1 by what no loss-based or delay-based algorithm does (draft-cardwell-iccrg-bbr-00)."""

from itertools import groupby, pairwise

from tcpforensics.analysis.flow import cwnd_cycles, upstream_queue
from tcpforensics.analysis.flow.cwnd_growth import MAX_ROUND_GAP_S, find_lossless_runs, get_flight, is_cwnd_limited
from tcpforensics.analysis.flow.flow_result import FlowResult

PROBE_RTT_CWND = 4  # segments, held for 200 ms once the minimum RTT is 10 s old
PROBE_RTT_DURATION_RANGE_S = (0.1, 0.5)  # in addition, the rounds at its edges may be counted
MIN_PROBE_RTT_START_S = 9.5  # since the flow began
MAX_PROBE_BW_S = 11.0  # between two ProbeRTTs
MIN_RESTORED_SEGMENTS = 12  # before and after ProbeRTT; from 4 segments, slow start needs two rounds for this
DRAIN_RATIO = 0.93  # BBR drains a quarter of a BDP; loss-based senders reduce only after a loss
REFILL_RATIO = 0.97  # of the flight before a drain, regained within one gain cycle
PROBE_GAIN = 1.15  # BBR probes with 25% more in flight, once per gain cycle
GAIN_CYCLE_ROUNDS = 8
MIN_PROBE_SEGMENTS = 4  # a smaller step may be rounding or segmentation offload
MIN_PROBES = 5  # fewer may match by chance
MIN_PROBE_SHARE = 0.6  # of lossless runs
MIN_DRAINS = 3  # fewer may match by chance
MIN_DRAIN_SHARE = 0.06  # of rounds: half of BBR's one drain round in eight


def find_probe_rtt_periods(flow: FlowResult) -> list[tuple[float, float]]:
    """Return the (start, end) times at which a full flight fell to 4 segments and came back at once."""
    rounds, sender, periods = flow.rounds, flow.track.sender, []
    if sender is None:
        return []
    earliest = sender.first_send_time + MIN_PROBE_RTT_START_S if flow.track.counters.syns else 0.0
    # A send may add a segment before the ACK that released it is processed.
    for is_low, group in groupby(range(len(rounds)), lambda i: get_flight(flow, rounds[i]) <= PROBE_RTT_CWND + 1):
        indices = list(group)
        first, last = indices[0], indices[-1]
        if not is_low or not first or last + 2 >= len(rounds) or rounds[first].start < earliest:
            continue
        around = rounds[first - 1 : last + 3]
        low, restored = rounds[first : last + 1], max(interval.cwnd for interval in around[-2:])
        duration_s, rtt = low[-1].end - low[0].start, flow.attribution.link.base_rtt
        if (
            all(later.start - earlier.end < MAX_ROUND_GAP_S for earlier, later in pairwise(around))
            and all(is_cwnd_limited(r) and not r.retransmitted_bytes for r in low)
            and get_flight(flow, low[-1]) >= PROBE_RTT_CWND - 1
            and min(around[0].cwnd, restored) >= MIN_RESTORED_SEGMENTS
            and PROBE_RTT_DURATION_RANGE_S[0] - rtt < duration_s < PROBE_RTT_DURATION_RANGE_S[1] + 2 * rtt
        ):
            periods.append((low[0].start, low[-1].end))
    return periods


def has_gain_cycles(flow: FlowResult) -> bool:
    """Return whether `flow` saturates the link, but repeatedly drains its queue without loss and refills it."""
    if flow.limit != "bottleneck_bandwidth" or not upstream_queue.has_visible_queue(flow):
        return False
    drain_count = step_count = 0
    for run in find_lossless_runs(flow, allows_recovery=cwnd_cycles.is_ecn_ignored(flow)):
        flights = [get_flight(flow, interval) for interval in run]
        step_count += len(flights) - 1
        for index, (earlier, later) in enumerate(pairwise(flights)):
            following = flights[index + 2 : index + 2 + GAIN_CYCLE_ROUNDS]
            is_refilled = len(following) < GAIN_CYCLE_ROUNDS or max(following) >= REFILL_RATIO * earlier
            drain_count += later < min(DRAIN_RATIO * earlier, earlier - 1) and is_refilled
    return drain_count >= max(MIN_DRAINS, MIN_DRAIN_SHARE * step_count)


def has_loss_at_each_probe(flow: FlowResult) -> bool:
    """Detect BBR at a shallow buffer: each probe causes a loss and a fallback, which resembles CUBIC's decrease."""
    if flow.limit != "bottleneck_bandwidth":
        return False
    runs = [[get_flight(flow, interval) for interval in run] for run in find_lossless_runs(flow) if len(run) > 3]
    probe_count = sum(
        len(run) <= GAIN_CYCLE_ROUNDS
        and run[1] <= run[0] + 1
        and run[-1] > max(PROBE_GAIN * run[2], run[2] + MIN_PROBE_SEGMENTS)
        for run in runs
    )
    return probe_count >= max(MIN_PROBES, MIN_PROBE_SHARE * len(runs))
