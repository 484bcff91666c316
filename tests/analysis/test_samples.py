"""Checks verdicts and metrics against the ground truth in `sample_pcaps/README.md` and the course's testbed."""

from functools import cache
from pathlib import Path

import pytest
from pytest import approx

from tcpforensics.analysis.query import Query
from tcpforensics.metrics import Metrics
from tcpforensics.pipeline.scan import Scan
from tests.timeline import TimelineReplay, get_findings

SAMPLES = Path(__file__).parents[2] / "sample_pcaps"
GROUND_TRUTH = {  # verdict, Mbit/s, RTT in ms, algorithm, capture point
    "packet_loss": ("packet_loss", 86.2, 65, "cubic", "sender"),
    "packet_loss_receiver": ("packet_loss", 86.2, 65, "cubic", "receiver"),
    "bottleneck_bandwidth": ("bottleneck_bandwidth", 12, 26, "cubic", "middle"),
    "bufferbloat": ("bottleneck_bandwidth", 3.1, 25, "reno", "sender"),
    "shallow_buffer": ("bottleneck_bandwidth", 12, 32, "bbr", "sender"),
    "timeouts": ("timeouts", 6.6, 36, "reno", "sender"),
    "policer": ("policer", 68, 29, "cubic", "sender"),
    "receive_window": ("receive_window", 84.9, 94, "bbr", "sender"),
    "receiver_application": ("receiver_application", 9, 21, "cubic", "sender"),
    "send_buffer": ("send_buffer", 86.4, 78, "cubic", "sender"),
    "sender_application": ("sender_application", 49.4, 27, "reno", "sender"),
    "slow_start": ("slow_start", 96.5, 96, "cubic", "sender"),
    "round_trips": ("round_trips", 92.4, 53, "cubic", "sender"),
    "nagle_delayed_ack": ("nagle_delayed_ack", 92, 12, "reno", "sender"),
    "mtu_black_hole": ("mtu_black_hole", 30.8, 46, "bbr", "sender"),
    "lab/part2": ("bottleneck_bandwidth", 10, 40, "reno", "middle"),
    "lab/part3": ("packet_loss", 100, 40, "reno", "middle"),
    "lab/part3-wrong-delay": ("packet_loss", 100, 80, "reno", "middle"),
}
CWND_LIMITED_VERDICTS = {"packet_loss", "bottleneck_bandwidth", "timeouts", "policer"}  # with a cwnd reduction
SATURATING_SAMPLES = {
    "bottleneck_bandwidth",
    "bufferbloat",
    "shallow_buffer",
    "timeouts",
    "receiver_application",
    "lab/part2",
}


@cache
def load_flows(name):
    flows = []
    Scan(list(SAMPLES.glob(f"{name}.pcap*")), Query(), flows.append).run()
    return sorted(flows, key=lambda flow: -flow.bytes)


def load_metrics(name):
    return Metrics(load_flows(name)[0])


def test_flight_size_is_a_float_whether_compiled_or_not():
    metrics = load_metrics("packet_loss")
    assert type(metrics["min_flight_bytes"]) is type(metrics["max_flight_bytes"]) is float


@pytest.mark.parametrize("name", GROUND_TRUTH)
def test_verdict_and_path_metrics_match_ground_truth(name):
    limit, megabits, rtt, algorithm, point = GROUND_TRUTH[name]
    metrics = load_metrics(name)
    assert (metrics["limit"], metrics["capture_point"]) == (limit, point)
    assert metrics["min_rtt_ms"] == approx(rtt, abs=1.5)
    assert metrics["congestion_control"] == (algorithm if limit in CWND_LIMITED_VERDICTS else "unknown")
    assert metrics["bottleneck_bps"] == (approx(megabits * 1e6, rel=0.03) if name in SATURATING_SAMPLES else None)
    assert (metrics["policed"], metrics["missed_bytes"]) == (limit == "policer", 0)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("bufferbloat", "bufferbloat"),
        ("policer", "policer"),
        ("receiver_application", "zero_window"),
        ("reordering", "reordering"),
    ],
)
def test_a_finding_fires_on_its_sample_and_not_on_a_clean_one(name, rule):
    assert rule in get_findings(load_flows(name)[0])
    assert rule not in get_findings(load_flows("slow_start")[0])


@pytest.mark.parametrize("name", ["packet_loss", "packet_loss_receiver"])
def test_random_loss_is_equal_at_both_capture_points_and_not_overflow(name):
    metrics = load_metrics(name)
    assert (metrics["lost_segments"], metrics["transmissions"]) == (32, 1209)
    assert (metrics["overflow_episodes"], metrics["bottleneck_bps"]) == (0, None)


def test_reordering_is_not_counted_as_loss():
    metrics = load_metrics("reordering")
    assert metrics["lost_segments"] == 0
    assert metrics["reordered_segments"] / metrics["transmissions"] == approx(0.018, abs=0.005)


def test_policer_rate_and_burst_size():
    metrics = load_metrics("policer")
    assert metrics["policer_bps"] == approx(4.9e6, rel=0.05)
    assert metrics["policer_burst_bytes"] == approx(164e3, rel=0.2)


def test_unanswered_syn_is_a_failed_connection():
    metrics = load_metrics("connection_failed")
    assert (metrics["limit"], metrics["unanswered"], metrics["syn_resends"]) == ("connection_failed", True, 1)
    assert metrics["min_rtt_ms"] is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mss", 1448),
        ("initial_window", 10),
        ("bdp_bytes", approx(50_000, rel=0.05)),
        ("buffer_bytes", approx(102_400, rel=0.1)),
        ("sawtooth_top", approx(101, abs=4)),
        ("sawtooth_bottom", approx(50, abs=3)),
        ("sawtooth_period_s", approx(5, abs=0.7)),
        ("decrease_factor", approx(0.5, abs=0.03)),
        ("goodput_bps", approx(9.55e6, rel=0.01)),
        ("p95_rtt_ms", approx(120, abs=5)),
        ("overflow_share", 1),
    ],
)
def test_lab_sawtooth_metrics(name, expected):
    assert load_metrics("lab/part2")[name] == expected


def test_lab_random_loss_matches_mathis_model():
    metrics = load_metrics("lab/part3")
    assert metrics["loss_rate_low"] < 0.01 < metrics["loss_rate_high"]
    assert metrics["mathis_low_bps"] < 3.55e6 < metrics["mathis_high_bps"]
    assert metrics["lost_after_capture"] == 0


def test_bandwidth_share_is_not_reported_as_link_rate():
    first, second = (Metrics(flow) for flow in sorted(load_flows("lab/part6")[:2], key=lambda flow: flow.stream))
    assert first["limit"] == second["limit"] == "bottleneck_bandwidth"
    assert first["bottleneck_bps"] == approx(10e6, rel=0.03)  # it was the only flow for 10 s
    assert second["bottleneck_bps"] in (approx(10e6, rel=0.03), None)


def test_constant_cwnd_is_not_a_bottleneck():
    """The RTT cannot reveal a queue here, so a constant rate resembles a bottleneck, but the rate later doubles."""
    lines, time, seq = [], 0.0, 1
    for cwnd in [20] * 12 + list(range(22, 42, 2)):
        for _ in range(cwnd):
            lines += [f"{time:.5f} > {seq}:{seq + 1000}", f"{time + 0.04:.5f} < ack {seq + 1000}"]
            time, seq = time + 0.04 / cwnd, seq + 1000
    replay = TimelineReplay("\n".join(lines), at="receiver", timestamps=False)
    assert replay.get_metrics("bottleneck_bps", "bottleneck_bandwidth_share") == (None, 0)
