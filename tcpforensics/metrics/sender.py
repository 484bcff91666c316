"""Sender metrics: congestion control, timers and window limits."""

from operator import attrgetter

from tcpforensics.analysis.flow import cwnd_cycles, phases
from tcpforensics.analysis.flow.algorithm import identify_algorithm
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.quantiles import compute_median
from tcpforensics.metrics.groups import SENDER
from tcpforensics.metrics.path_values import (
    classify_capture_point,
    get_full_rounds,
    get_initial_window,
    get_mss,
    get_rto_ms,
    get_rtt_estimator,
    get_rttvar_ms,
    get_srtt_ms,
)
from tcpforensics.metrics.registry import cache_per_flow
from tcpforensics.metrics.transfer_values import is_unidirectional
from tcpforensics.tracking.event_kinds import FAST_RETRANSMIT, RTO_RETRANSMIT
from tcpforensics.tracking.sender.intervals import SenderInterval
from tcpforensics.tracking.sender_states import AWAITING_APPLICATION, SENDING

MIN_PACING_SEGMENTS = 20  # with fewer, pacing is indistinguishable from ACK clocking
PACING_ROUND_COUNT = 3  # later, the bottleneck spaces the ACKs and hence any sender's segments
MAX_CYCLE_PERIOD_RATIO = 10  # longest period / period; short cycles last RTTs, real ones seconds
MIN_MEASURABLE_CWND = 8  # segments; halving a smaller cwnd is indistinguishable from a restart
MAX_RESTART_CWND = 2  # 1 segment, doubled by the time of measurement
MAX_RESTART_RATIO = 0.6  # of the bytes in flight before the idle period


@cache_per_flow
def _get_steady_cycles(flow: FlowResult) -> list[cwnd_cycles.CwndCycle]:
    """Return the cwnd cycles, excluding short ones caused by a second reduction for the same queue overflow."""
    cycles = cwnd_cycles.find_cwnd_cycles(flow)
    max_period = max((cycle.period_s for cycle in cycles), default=0.0)
    return [cycle for cycle in cycles if cycle.period_s > max_period / MAX_CYCLE_PERIOD_RATIO]


@cache_per_flow
def _find_slow_start(flow: FlowResult) -> phases.CongestionPhase | None:
    return next((phase for phase in phases.find_phases(flow)[:1] if phase.name == "slow_start"), None)


def _add_cycle_metric(name: str, field: str, description: str) -> None:
    def compute_metric(flow: FlowResult) -> float | None:
        return compute_median(map(attrgetter(field), cycles)) if (cycles := _get_steady_cycles(flow)) else None

    SENDER.add_metric(name, float | None, compute_metric, description)


@SENDER.register_metric("congestion_control")
@cache_per_flow
def classify_congestion_control(flow: FlowResult) -> str:
    """The sender's algorithm: `reno`, `cubic`, `bbr` or `unknown`."""
    return identify_algorithm(flow)


@SENDER.register_metric("recovery_style")
def classify_recovery_style(flow: FlowResult) -> str | None:
    """Loss recovery: `sack`, `newreno` (retransmits on partial ACKs), `tahoe` (cwnd restarts from one) or `reno`."""
    fast = [e for e in cwnd_cycles.get_reductions(flow) if e.kind == FAST_RETRANSMIT and not e.timeouts]
    if not fast or flow.track.sender is None:
        return None
    if flow.peer.counters.sacks:
        return "sack"
    measured = [e.cwnd_after for e in fast if e.cwnd_after and e.cwnd_before >= MIN_MEASURABLE_CWND]
    if measured and compute_median(measured) <= MAX_RESTART_CWND:
        return "tahoe"
    return "newreno" if any(episode.partial_acks and episode.retransmitted_segments > 1 for episode in fast) else "reno"


SENDER.add_function("mss", int | None, get_mss)
SENDER.add_function("initial_window", int | None, get_initial_window)


@SENDER.register_metric("slow_start_s")
def get_slow_start_s(flow: FlowResult) -> float | None:
    """How long the first slow start lasted."""
    return phase.end - phase.start if (phase := _find_slow_start(flow)) else None


@SENDER.register_metric("slow_start_rounds")
def count_slow_start_rounds(flow: FlowResult) -> int | None:
    """The round trips of the first slow start."""
    phase = _find_slow_start(flow)
    return sum(interval.start < phase.end for interval in get_full_rounds(flow)) if phase else None


@SENDER.register_metric("first_loss_cwnd")
def get_first_loss_cwnd(flow: FlowResult) -> float | None:
    """cwnd, in segments, when the first loss was noticed."""
    return next((episode.cwnd_before or None for episode in cwnd_cycles.get_reductions(flow)), None)


@SENDER.register_metric("overshoot_segments")
def count_overshoot_segments(flow: FlowResult) -> int | None:
    """Segments lost to the queue overflow that ended slow start."""
    if (phase := _find_slow_start(flow)) is None:
        return None
    pairs = zip(flow.episodes, cwnd_cycles.detect_overflows(flow), strict=True)
    episode = next((episode for episode, overflow in pairs if overflow and episode.start == phase.end), None)
    return episode.retransmitted_segments - episode.spurious_segments if episode else 0


SENDER.add_metric("sawtooth_teeth", int, lambda f: len(_get_steady_cycles(f)), "Whole cycles between cwnd reductions.")
_add_cycle_metric("sawtooth_top", "max_cwnd", "The median maximum of a cwnd cycle, in segments.")
_add_cycle_metric("sawtooth_bottom", "min_cwnd", "The median minimum of a cwnd cycle, in segments.")
_add_cycle_metric("sawtooth_period_s", "period_s", "The median duration of a cwnd cycle.")


@SENDER.register_metric("decrease_factor")
def get_decrease_factor(flow: FlowResult) -> float | None:
    """cwnd after a recovery over cwnd before it: 0.5 for Reno, 0.7 for CUBIC."""
    return cwnd_cycles.estimate_beta(flow)


@SENDER.register_metric("ecn_reductions")
def count_ecn_reductions(flow: FlowResult) -> int:
    """cwnd reductions for an ECN mark."""
    return 0 if cwnd_cycles.is_ecn_ignored(flow) else sum(not episode.number for episode in flow.episodes)


@SENDER.register_metric("ecn_ignored")
def is_ecn_ignored(flow: FlowResult) -> bool:
    """Whether the data in flight stays level after congestion marks, even if the sender signals CWR."""
    return cwnd_cycles.is_ecn_ignored(flow)


@SENDER.register_metric("loss_event_rate")
def get_loss_event_rate(flow: FlowResult) -> float | None:
    """Loss episodes over data transmissions: the `p` of Padhye's model (RFC 5348 §3.1)."""
    sender = flow.track.sender
    if sender is None or not sender.count_transmissions():
        return None
    return sum(episode.number > 0 for episode in cwnd_cycles.get_reductions(flow)) / sender.count_transmissions()


@SENDER.register_metric("textbook_recoveries")
def count_triple_dupack_recoveries(flow: FlowResult) -> int:
    """Recoveries whose fast retransmit followed three duplicate ACKs."""
    return sum(episode.kind == FAST_RETRANSMIT and episode.third_duplicate_frame > 0 for episode in flow.episodes)


@SENDER.register_metric("spurious_timeouts")
def count_spurious_timeouts(flow: FlowResult) -> int:
    """Timeout recoveries that the ACKs then showed to be spurious."""
    return sum(e.kind == RTO_RETRANSMIT and e.undone and e.spurious_segments > 0 for e in flow.episodes)


@SENDER.register_metric("idle_restarts")
def count_idle_restarts(flow: FlowResult) -> int:
    """Pauses after which the sender began slow start again (RFC 5681 §4.1)."""
    return sum(map(_count_block_restarts, flow.interval_blocks))


def _count_block_restarts(intervals: list[SenderInterval]) -> int:
    count, flight, paused = 0, 0, False
    for interval in intervals:
        if interval.kind == AWAITING_APPLICATION:
            paused = True
        elif interval.kind == SENDING and interval.sent_bytes:
            peak = interval.max_bytes_in_flight
            restarted = paused and not interval.ended_short and peak < MAX_RESTART_RATIO * flight
            count += restarted and not interval.reduction_count
            flight, paused = peak if restarted else max(flight, peak), False
    return count


@SENDER.register_metric("paced")
def is_paced(flow: FlowResult) -> bool | None:
    """Whether the sender spreads its segments out by a timer. Judged only at the sender, from its first flights."""
    rounds = get_full_rounds(flow)[:PACING_ROUND_COUNT]
    if classify_capture_point(flow) != "sender" or sum(interval.segments for interval in rounds) < MIN_PACING_SEGMENTS:
        return None
    ack_clocked_bursts = sum(interval.ack_clocked_bursts for interval in rounds[1:])
    return 2 * ack_clocked_bursts < sum(interval.burst_count for interval in rounds[1:])


@SENDER.register_metric("largest_burst")
def get_max_burst(flow: FlowResult) -> int | None:
    """The most segments that passed the capture point back to back."""
    return max((interval.max_burst_segments for interval in flow.rounds), default=0) or None


SENDER.add_function("srtt_ms", float | None, get_srtt_ms)
SENDER.add_function("rttvar_ms", float | None, get_rttvar_ms)
SENDER.add_function("rto_ms", float | None, get_rto_ms)


@SENDER.register_metric("rfc_rto_ms")
def get_rfc_rto_ms(flow: FlowResult) -> float | None:
    """The retransmission timeout at the end by RFC 6298, before its floor of one second."""
    return 1000 * rtt.get_rfc_rto() if (rtt := get_rtt_estimator(flow)) else None


@SENDER.register_metric("typical_flight_bytes")
@cache_per_flow
def get_median_flight_bytes(flow: FlowResult) -> float | None:
    """The median, over round trips, of the maximum bytes in flight."""
    peaks = [interval.max_bytes_in_flight for interval in flow.rounds if interval.max_bytes_in_flight]
    return compute_median(peaks) if peaks and not is_unidirectional(flow) else None


@SENDER.register_metric("rwnd_bytes")
@cache_per_flow
def get_rwnd_bytes(flow: FlowResult) -> float | None:
    """The median receive window. Without the handshake, known only where the flight keeps meeting its edge."""
    sender = flow.track.sender
    if sender is None or not (sender.window.scale_known or flow.limit == "receive_window"):
        return None
    windows = [interval.rwnd for interval in flow.rounds if interval.rwnd]
    return compute_median(windows) if windows else None


@SENDER.register_metric("small_segment_share")
def get_small_segment_share(flow: FlowResult) -> float | None:
    """The share of segments that were well under the MSS."""
    segments = sum(interval.segments for interval in flow.rounds)
    return sum(interval.short_segments for interval in flow.rounds) / segments if segments else None


@SENDER.register_metric("silly_windows")
def count_silly_windows(flow: FlowResult) -> int | None:
    """Round trips in which a window of under one segment was advertised and filled (RFC 9293 §3.8.6.2)."""
    sender = flow.track.sender
    if sender is None or not sender.window.scale_known:
        return None
    mss = flow.track.mss_estimator.mss
    return sum(0 < interval.rwnd < mss and interval.min_usable_window <= 0 for interval in flow.rounds)
