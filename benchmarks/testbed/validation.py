"""Validates that a run exhibits its scenario's intended cause. Each function returns an error message, or None."""

import statistics

from benchmarks.scoring import Json
from benchmarks.testbed.scenario import Scenario

MIN_BUFFERBLOAT_MS = 200
MIN_LOSS_COUNT = 8  # below this, slow start dominates the flow
MAX_P99_LAG_MS, MAX_P99_LAG_RTTS = 2, 0.05  # the larger limit applies
MAX_LAG_MS = 25  # a longer stall would appear as a delay spike


def validate_lag(scenario: Scenario, lag_ms: Json) -> str | None:
    """Reject a run in which CPU load delayed the emulator, so that the path differs from the ground truth."""
    if lag_ms["p99"] > max(MAX_P99_LAG_MS, MAX_P99_LAG_RTTS * scenario.path.rtt * 1000) or lag_ms["max"] > MAX_LAG_MS:
        return f"emulator lag is too high: maximum {lag_ms['max']:.0f} ms, p99 {lag_ms['p99']:.1f} ms"
    return None


def validate_verdict(scenario: Scenario, flows: list[Json]) -> str | None:
    flow = flows[0]
    capacity = scenario.path.rate * (1 - scenario.path.cross_load) * flow["mss"] / (scenario.mtu + 14)
    utilization = sum(each["goodput_bps"] for each in flows) / capacity
    in_flight, rwnd_limited = flow["samples"]["unacked"], flow["rwnd_limited_share"]
    is_confirmed = {
        None: True,
        "bottleneck_bandwidth": utilization > 0.8,
        "receive_window": utilization < 0.6 and rwnd_limited > 0.3,  # pacing lowers rwnd_limited
        "send_buffer": utilization < 0.6 and statistics.median(in_flight) >= 0.7 * max(in_flight),
        "receiver_application": utilization < 0.6 and rwnd_limited > 0.5,
        "timeouts": utilization < 0.6 and flow["timeout_state_share"] > 0.45,
        "policer": flow["goodput_bps"] > 0.7 * scenario.path.police_rate and flow["drops"].get("policer", 0) > 20,
        "packet_loss": utilization < 0.5 and rwnd_limited < 0.2 and flow["timeout_state_share"] < 0.3,
        "mtu_black_hole": utilization < 0.01 and "black_hole" in flow["drops"],
    }.get(scenario.limit, utilization < 0.6 and rwnd_limited < 0.3)
    if not is_confirmed:
        return f"{scenario.limit} not confirmed: {utilization:.0%} utilization, {rwnd_limited:.0%} rwnd-limited"
    return (_validate_delay(scenario, flows) or _validate_dominant_cause(scenario, flow)) if scenario.wide else None


def _validate_delay(scenario: Scenario, flows: list[Json]) -> str | None:
    """Check the configured RTT, which scoring takes as true; serialization and emulator delay can raise the real
    one."""
    base_ms, flow = scenario.path.rtt * 1000, flows[0]
    if len(flows) == 1 and flow["min_rtt_ms"] - base_ms > max(0.04 * base_ms, 1):
        return f"tcp_info min_rtt is {flow['min_rtt_ms']} ms, expected {base_ms:g} ms"
    queueing_ms = statistics.median(flow["samples"]["srtt_us"]) / 1000 - base_ms
    if "bufferbloat" in scenario.findings and queueing_ms < MIN_BUFFERBLOAT_MS:
        return f"queueing delay is {queueing_ms:.0f} ms, expected at least {MIN_BUFFERBLOAT_MS} ms"
    return None


def _validate_dominant_cause(scenario: Scenario, flow: Json) -> str | None:
    """Check that the intended cause dominates, which may not hold on extreme paths or with a second fault."""
    traffic, drops, samples = scenario.traffic[0], flow["drops"], flow["samples"]
    bytes_per_second, lost = flow["goodput_bps"] / 8, sum(drops.values())
    match scenario.limit:
        case "packet_loss":
            before_loss = sum(ssthresh == samples["ssthresh"][0] for ssthresh in samples["ssthresh"])
            is_dominant = drops.get("random", 0) >= max(MIN_LOSS_COUNT, 0.8 * lost)
            is_dominant = is_dominant and before_loss < 0.25 * len(samples["ssthresh"])
        case "receive_window":
            is_dominant = flow["rwnd_limited_share"] > 0.6
        case "send_buffer":
            below_cwnd = [unacked < cwnd - 1 for unacked, cwnd in zip(samples["unacked"], samples["cwnd"], strict=True)]
            is_dominant = statistics.mean(below_cwnd) > 0.6
        case "policer":
            is_dominant = drops["policer"] > 0.8 * lost
        case "slow_start":
            is_dominant = not lost
        case "sender_application" if traffic.write_gap:
            is_dominant = bytes_per_second > 0.85 * traffic.write / traffic.write_gap
        case "round_trips":
            is_dominant = bytes_per_second > 0.7 * sum(traffic.message) / scenario.path.rtt
        case _:
            is_dominant = True
    return None if is_dominant else f"{scenario.limit} is not the dominant cause"
