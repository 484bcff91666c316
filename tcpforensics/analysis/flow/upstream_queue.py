"""Models cwnd for a capture downstream of the bottleneck, without TCP timestamps to measure the queueing delay.

Only cwnd peaks are measurable, because a retransmission queues behind all earlier segments. The growth function that
predicts each peak from the previous one gives cwnd between the peaks.
"""

from itertools import pairwise
from math import sqrt
from typing import NamedTuple

from tcpforensics.analysis.flow import congestion_events, cwnd_growth, formulas
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.quantiles import compute_median
from tcpforensics.tracking.event_kinds import ECN_ECHO, FAST_RETRANSMIT
from tcpforensics.tracking.records import RecoveryEpisode

MAX_FIT_ERROR = 0.08  # relative error of a predicted peak that counts as a match
MIN_ERROR_GAP = 0.04  # if both algorithms fit, a median error this much larger excludes one
MIN_FIT_SHARE = 0.6  # of cycles; the rest may contain a timeout or a second loss
MIN_QUEUED_SHARE = 0.1  # of the active time; less queueing may be jitter
MAX_RECOVERY_RTTS = 5  # a longer recovery lost retransmissions
POINTS_PER_CYCLE = 32


class CwndModel(NamedTuple):
    name: str
    beta: float
    step: float  # additive increase, in segments per round
    offset: float = 0.0  # segments added to each reduced cwnd


class LossCycle(NamedTuple):
    """From one congestion event to the next. Peaks are in segments; `next_peak` is 0 in the last cycle."""

    start: float
    growth_start: float
    end: float
    previous_peak: float
    peak: float
    next_peak: float
    reduction_counts: range
    is_irregular: bool  # it has a timeout, or a recovery so long that cwnd is unknown


CUBIC_MODEL = CwndModel("cubic", formulas.CUBIC_BETA, formulas.CUBIC_ALPHA)
BYTE_COUNTING_RENO_MODELS = tuple(CwndModel("reno", formulas.RENO_BETA, 1.0, offset) for offset in (0.0, 1.5))
ACK_COUNTING_RENO_MODEL = CwndModel("reno", formulas.RENO_BETA, 0.5)


def has_visible_queue(flow: FlowResult) -> bool:
    return flow.attribution.link.queued_seconds >= MIN_QUEUED_SHARE * flow.active_seconds


def is_flight_hidden(flow: FlowResult) -> bool:
    """Return whether a queue upstream of the capture point holds data that the RTT samples do not include."""
    link = flow.attribution.link
    may_have_queue = link.rate > 0 or link.has_upstream_queue
    return link.upstream_queue_unobservable and may_have_queue and not has_visible_queue(flow)


def fit_algorithm(flow: FlowResult) -> str | None:
    return model.name if (model := _fit_model(flow, _find_cycles(flow))) else None


def model_cwnd(flow: FlowResult) -> list[tuple[float, float]]:
    """Return (sender time, cwnd in segments) pairs from the first loss on; empty unless an algorithm fits."""
    cycles = _find_cycles(flow)
    if (model := _fit_model(flow, cycles)) is None:
        return []
    points, reduction_count = [], 1
    for cycle in cycles:
        if cycle.next_peak or reduction_count not in cycle.reduction_counts:
            reduction_count = _fit_cycle(flow, model, cycle)[1]
        queue_delay = _estimate_rtt(flow, cycle.peak) - flow.attribution.link.base_rtt  # of the retransmission
        for step in range(POINTS_PER_CYCLE):
            time = cycle.start + (cycle.end - cycle.start) * step / POINTS_PER_CYCLE
            cwnd = 0.0 if cycle.is_irregular else _predict_cwnd(flow, model, cycle, reduction_count, time)
            points.append((time - queue_delay, cwnd))
    return sorted(points)


def compute_model_errors(flow: FlowResult, cycles: list[LossCycle]) -> dict[CwndModel, list[float]]:
    """Return the relative error of each predicted peak, for the models that agree with the first slow start."""
    complete = [c for c in cycles if c.next_peak and not c.is_irregular and c.end > c.growth_start]
    link = flow.attribution.link
    # Beyond one BDP the visible flight grows too slowly, so there only a doubling is evidence.
    bdp_segments = link.rate * link.base_rtt / link.mss
    counts_bytes = cwnd_growth.detect_byte_counting(flow) or cwnd_growth.detect_byte_counting(flow, bdp_segments)
    models = [] if counts_bytes is False else [*BYTE_COUNTING_RENO_MODELS, CUBIC_MODEL]
    models += [] if counts_bytes else [ACK_COUNTING_RENO_MODEL]
    return {model: [_fit_cycle(flow, model, cycle)[0] for cycle in complete] for model in models if complete}


def _fit_model(flow: FlowResult, cycles: list[LossCycle]) -> CwndModel | None:
    errors = compute_model_errors(flow, cycles)
    fitting = [
        model
        for model, values in errors.items()
        if sum(error < MAX_FIT_ERROR for error in values) >= MIN_FIT_SHARE * len(values)
    ]
    if flow.track.syn_frame and not flow.track.sack_permitted:  # every stack that has CUBIC also offers SACK
        fitting = [model for model in fitting if model.name == "reno"]
    if len({model.name for model in fitting}) > 1:  # on some paths both predict the same peaks, except after overshoot
        max_error = min(max(errors[model]) for model in fitting) + MAX_FIT_ERROR
        fitting = [model for model in fitting if max(errors[model]) < max_error]
    medians = {model: compute_median(errors[model]) for model in fitting}
    best = min(fitting, key=medians.__getitem__, default=None)
    if best is None or any(m.name != best.name and medians[m] < medians[best] + MIN_ERROR_GAP for m in fitting):
        return None
    return best


def _find_cycles(flow: FlowResult) -> list[LossCycle]:
    if not flow.attribution.link.is_exact:
        return []
    groups: list[list[RecoveryEpisode]] = []
    for group in congestion_events.group_episodes(flow):
        if groups and group[0].start < _get_growth_start(flow, groups[-1][-1]):  # cwnd had no new peak
            groups[-1] += group
        elif group[0].flight_segments:
            groups.append(group)
    peaks = [0.0, *(_get_peak(flow, group[0]) for group in groups), 0.0]
    starts = pairwise([*(group[0].start for group in groups), flow.timeline[-1].end])
    cycles = []
    for index, (group, (start, end)) in enumerate(zip(groups, starts, strict=True)):
        is_irregular = any(
            episode.timeouts
            or episode.kind not in (FAST_RETRANSMIT, ECN_ECHO)
            or episode.end - episode.start > MAX_RECOVERY_RTTS * _estimate_rtt(flow, episode.flight_segments)
            for episode in group
        )
        growth_start, counts = _get_growth_start(flow, group[-1]), congestion_events.get_reduction_counts(flow, group)
        previous_peak, peak, next_peak = peaks[index : index + 3]
        cycles.append(LossCycle(start, growth_start, end, previous_peak, peak, next_peak, counts, is_irregular))
    return cycles


def _fit_cycle(flow: FlowResult, model: CwndModel, cycle: LossCycle) -> tuple[float, int]:
    """Return the least relative error of the next peak, and the reduction count that gives it."""
    if not cycle.next_peak:
        return 0.0, 1
    return min(
        (abs(_predict_cwnd(flow, model, cycle, count, cycle.end) / cycle.next_peak - 1), count)
        for count in cycle.reduction_counts
    )


def _get_growth_start(flow: FlowResult, episode: RecoveryEpisode) -> float:
    """Growth resumes one RTT after the retransmission. Without SACK, each partial ACK triggers another."""
    is_serial = episode.partial_acks and not flow.peer.counters.sacks
    return episode.end if is_serial else episode.start + _estimate_rtt(flow, episode.flight_segments)


def _get_peak(flow: FlowResult, loss: RecoveryEpisode) -> float:
    """Return cwnd at `loss`, less the two segments of limited transmit (RFC 3042), which minimal stacks omit."""
    has_limited_transmit = flow.track.sack_permitted or not flow.track.syn_frame
    return max(1.0, loss.flight_segments - 2 * (loss.kind == FAST_RETRANSMIT and has_limited_transmit))


def _estimate_rtt(flow: FlowResult, flight_segments: float) -> float:
    link = flow.attribution.link
    return max(link.base_rtt, flight_segments * link.mss / link.rate)


def _grow_additively(flow: FlowResult, start: float, step: float, seconds: float) -> float:
    """Return cwnd after `seconds` of growth from `start` by `step` per RTT. At saturation, the RTT grows with cwnd."""
    link = flow.attribution.link
    segments_per_s = link.rate / link.mss
    fill_time_s = min(seconds, max(0.0, segments_per_s * link.base_rtt - start) / step * link.base_rtt)
    cwnd_at_full = start + step * fill_time_s / link.base_rtt if fill_time_s else start
    return sqrt(cwnd_at_full**2 + 2 * step * segments_per_s * (seconds - fill_time_s))


def _predict_cwnd(flow: FlowResult, model: CwndModel, cycle: LossCycle, reduction_count: int, time: float) -> float:
    """Return cwnd at `time`, if the event that began `cycle` reduced it `reduction_count` times."""
    seconds = max(0.0, time - cycle.growth_start)
    cwnd_epoch = formulas.reduce_cwnd(cycle.peak, model.beta, model.offset, reduction_count)
    additive = _grow_additively(flow, cwnd_epoch, model.step, seconds)  # RFC 5681 §3.1, RFC 9438 §4.3
    if model.name == "reno":
        return additive
    w_max = cwnd_epoch / model.beta
    if reduction_count > 1 or cycle.peak < cycle.previous_peak - 1:
        w_max = formulas.lower_w_max(w_max)
    # CUBIC's target is one RTT ahead.
    return max(additive, formulas.compute_cubic_cwnd(w_max, cwnd_epoch, seconds + flow.attribution.link.base_rtt))
