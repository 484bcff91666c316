"""Identifies the sender's congestion control algorithm.

Many algorithms share Reno's or CUBIC's decrease or growth, so a name requires that both match.
"""

from typing import NamedTuple

from tcpforensics.analysis.flow import bbr, congestion_events, cwnd_growth, formulas, upstream_queue
from tcpforensics.analysis.flow.congestion_events import CongestionEvent
from tcpforensics.analysis.flow.cwnd_growth import GrowthRun
from tcpforensics.analysis.flow.flow_result import FlowResult

CWND_LIMITED_CAUSES = ("bottleneck_bandwidth", "packet_loss", "policer", "slow_start", "timeouts")
MAX_EARLY_PACKET_SHARE = 0.05  # of data packets captured before the ACK that released them
MIN_CWND_SEGMENTS = 8  # below this, beta 0.5 and 0.7 round to nearly the same cwnd
MIN_LARGEST_CWND = 10.5  # segments; from here on, the two betas differ by more than twice the rounding
ROUNDING_SEGMENTS = 1.0  # ssthresh is an integer, and cwnd may have grown by one
BETA_TOLERANCE = 0.02  # of cwnd, estimated from bytes in flight; a tenth of the gap between the two betas
# Stacks halve cwnd or the flight, which differ by the duplicate ACKs, and may count the ACK that ends recovery.
RENO_OFFSETS = (0.0, -1.0, 1.0, 1.5, 2.0, 2.5)
CUBIC_OFFSETS = (0.0, -0.5, 0.5)
MIN_MATCH_SHARE = 0.6  # of events; the rest may contain unobserved timeouts or further losses
MAX_EXCESS_SHARE = 0.1  # of events that keep too much of cwnd, which no unobserved loss explains
EXCESS_TOLERANCES = 2
MIN_EVENTS = 3  # with fewer, the growth must be measured over `MIN_CONFIRMING_ROUNDS`
MIN_CONFIRMING_ROUNDS = 5
MIN_SILENT_EVENTS = 3  # fewer may be pauses of the application
BYTE_COUNTING_GROWTH = (0.8, 1.15)  # segments per round: 1, less the rounding of RFC 5681 §3.1 equation 3
ACK_COUNTING_GROWTH = (0.25, 0.6)  # half of that, if every second segment is ACKed
LINEAR_CURVATURE = (0.75, 1.15)  # H-TCP and HighSpeed accelerate; Illinois, Veno and BIC slow down
MIN_ACK_COUNTING_CURVATURE = 0.5  # equation 3 loses more to rounding as cwnd grows
CUBIC_GROWTH_RATIOS = (0.6, 1.45)  # measured over predicted; Reno grows 1.9 times as fast as CUBIC's Reno-friendly mode


class Evidence(NamedTuple):
    events: list[CongestionEvent]
    runs: list[GrowthRun]
    counts_bytes: bool | None  # in slow start
    max_flight: float  # segments


def identify_algorithm(flow: FlowResult) -> str:
    if flow.limit not in CWND_LIMITED_CAUSES or not flow.peer.counters.packets:
        return "unknown"
    if flow.track.early_packet_count > MAX_EARLY_PACKET_SHARE * flow.track.counters.data_packets:
        return "unknown"
    if bbr.find_probe_rtt_periods(flow):
        return "bbr"
    if upstream_queue.is_flight_hidden(flow):
        return upstream_queue.fit_algorithm(flow) or "unknown"
    if bbr.has_loss_at_each_probe(flow):
        return "bbr"
    return match_loss_based(collect_evidence(flow)) or ("bbr" if bbr.has_gain_cycles(flow) else "unknown")


def collect_evidence(flow: FlowResult) -> Evidence:
    runs = cwnd_growth.find_growth_runs(flow)
    events = congestion_events.find_recovery_events(flow)
    if len(silent_events := congestion_events.find_silent_events(flow)) >= max(MIN_SILENT_EVENTS, len(events)):
        events += silent_events
    if len(events) < MIN_EVENTS:
        events += congestion_events.find_timeout_events(flow, runs)
    max_flight = max((cwnd_growth.get_flight(flow, interval) for interval in flow.rounds), default=0.0)
    return Evidence(events, runs, cwnd_growth.detect_byte_counting(flow), max_flight)


def match_loss_based(evidence: Evidence) -> str | None:
    events = [event for event in evidence.events if event.before >= MIN_CWND_SEGMENTS]
    round_count = sum(run.step_count for run in evidence.runs)
    max_cwnd = max((event.before for event in events), default=0.0)
    if max_cwnd < MIN_LARGEST_CWND:
        return None
    if len(events) < MIN_EVENTS and round_count < MIN_CONFIRMING_ROUNDS:
        return None
    growth = cwnd_growth.estimate_growth(evidence.runs)
    # With a positive offset, half of a small cwnd resembles CUBIC's 0.7, so it needs Reno's growth and a large cwnd.
    has_unit_growth = growth is not None and growth >= BYTE_COUNTING_GROWTH[0]
    max_offset = (formulas.CUBIC_BETA - formulas.RENO_BETA) * (max_cwnd - MIN_LARGEST_CWND) if has_unit_growth else 0.0
    reno_offsets = [offset for offset in RENO_OFFSETS if offset <= max_offset]
    is_reno = _has_reno_growth(evidence, growth) and any(
        _has_decrease(events, formulas.RENO_BETA, offset, evidence.max_flight) for offset in reno_offsets
    )
    is_cubic = _has_cubic_growth(evidence) and any(
        _has_decrease(events, formulas.CUBIC_BETA, offset, evidence.max_flight) for offset in CUBIC_OFFSETS
    )
    return None if is_reno == is_cubic else "reno" if is_reno else "cubic"


def _has_decrease(events: list[CongestionEvent], beta: float, offset: float, max_flight: float) -> bool:
    """Return whether each reduction in `events` sets cwnd to `beta` × cwnd + `offset`."""
    match_count = excess_count = judged_count = 0
    for event in events:
        errors = [event.after - formulas.reduce_cwnd(event.before, beta, offset, n) for n in event.reduction_counts]
        tolerance = ROUNDING_SEGMENTS + BETA_TOLERANCE * event.before
        is_match = min(map(abs, errors)) <= tolerance
        is_capped = event.before > max_flight - ROUNDING_SEGMENTS  # by a buffer, so cwnd may have been larger
        match_count += is_match
        judged_count += is_match or not is_capped
        excess_count += errors[0] > EXCESS_TOLERANCES * tolerance and not is_capped and len(errors) == 1
    return match_count >= max(1, MIN_MATCH_SHARE * judged_count) and excess_count <= MAX_EXCESS_SHARE * len(events)


def _has_reno_growth(evidence: Evidence, growth: float | None) -> bool:
    """Reno adds one segment per round, or half of one if it counts delayed ACKs, as its slow start then shows."""
    if growth is None:
        return True
    curvature = cwnd_growth.estimate_curvature(evidence.runs) or 1.0
    if BYTE_COUNTING_GROWTH[0] <= growth <= BYTE_COUNTING_GROWTH[1]:
        return evidence.counts_bytes is not False and LINEAR_CURVATURE[0] <= curvature <= LINEAR_CURVATURE[1]
    is_halved = ACK_COUNTING_GROWTH[0] <= growth <= ACK_COUNTING_GROWTH[1] and not evidence.counts_bytes
    return is_halved and MIN_ACK_COUNTING_CURVATURE <= curvature <= LINEAR_CURVATURE[1]


def _has_cubic_growth(evidence: Evidence) -> bool:
    """Compare the growth with RFC 9438 §4.2 and §4.3, with and without fast convergence (§4.7)."""
    if evidence.counts_bytes is False:  # Reno's rule would then give what looks like the Reno-friendly growth
        return False
    first_start = min(event.start for event in evidence.events)
    measured = slowest = fastest = 0.0
    for run in evidence.runs:
        if run.rounds[0].start < first_start:
            continue
        cwnd, seconds = run.flights[0], run.rounds[-1].start - run.rounds[0].start
        friendly = formulas.CUBIC_ALPHA * run.step_count
        w_max = cwnd / formulas.CUBIC_BETA
        curves = [formulas.compute_cubic_cwnd(w, cwnd, seconds) - cwnd for w in (w_max, formulas.lower_w_max(w_max))]
        measured += run.flights[-1] - cwnd
        slowest += max(friendly, min(curves))
        fastest += max(friendly, *curves)
    low, high = CUBIC_GROWTH_RATIOS
    return low * slowest - ROUNDING_SEGMENTS <= measured <= high * fastest + ROUNDING_SEGMENTS
