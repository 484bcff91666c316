"""Algorithm identification, phases and cwnd, on simulated senders and on timelines."""

from itertools import groupby

import numpy as np
import pytest
from pytest import approx

from tcpforensics.analysis.flow import algorithm
from tcpforensics.timeseries import named_phases
from tests.analysis.simulated_sender import SimulatedSender
from tests.commands import SAMPLES
from tests.timeline import TimelineReplay, read_flows

CUBIC = {"beta": 0.7, "growth": 0.53}  # in its Reno-friendly region


def list_phases(series):
    return [named_phases.PHASE_NAMES[int(index)] for index, _ in groupby(series["phase"])]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        pytest.param({}, "reno", id="reno"),
        pytest.param({"offset": 2.5, "peak": 15}, "reno", id="half_plus_a_constant"),
        pytest.param({"growth": 0.5, "slow_start_growth": 0.5}, "reno", id="counts_delayed_acks"),
        pytest.param(CUBIC, "cubic", id="cubic"),
        pytest.param({"beta": 0.7}, "unknown", id="cubic_decrease_with_reno_growth"),
        pytest.param({"growth": 0.5}, "unknown", id="veno_at_a_full_queue"),
        pytest.param({"growth": 2.5}, "unknown", id="hybla"),
        pytest.param({"beta": 0.875, "round_count": 30}, "unknown", id="illinois"),
        pytest.param({"beta": 0.95, "signal": "ecn", "round_count": 30}, "unknown", id="dctcp"),
        pytest.param({"beta": 0.7, "growth": 0.5, "slow_start_growth": 0.5}, "unknown", id="veno_at_random_loss"),
    ],
)
def test_algorithm_is_named_only_if_decrease_and_growth_match(parameters, expected):
    replay = SimulatedSender(**parameters).replay_timeline()
    assert replay["limit"] in algorithm.CWND_LIMITED_CAUSES
    assert replay["congestion_control"] == expected


def test_reductions_without_a_signal_are_followed_and_name_reno():
    replay = SimulatedSender(signal="silent", peak=20, ssthresh=10, round_count=60).replay_timeline()
    cwnd = replay.series["cwnd_segments"]
    assert algorithm.match_loss_based(algorithm.collect_evidence(replay.flow)) == "reno"
    assert replay.flow.episodes == []
    assert np.nanmin(cwnd[len(cwnd) // 2 :]) <= 12


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [({}, "recovery"), ({"has_prr": True}, "prr"), ({"signal": "ecn"}, "ecn_reduction")],
)
def test_each_kind_of_reduction_is_a_phase(parameters, expected):
    phases = list_phases(SimulatedSender(**parameters, round_count=40).replay_timeline().series)
    assert phases[:5] == ["slow_start", expected, "avoidance", expected, "avoidance"]


def test_cwnd_equals_ssthresh_during_a_recovery_without_prr():
    series = SimulatedSender(round_count=40).replay_timeline().series
    rows = series["phase"] == named_phases.PHASE_NAMES.index("recovery")
    assert np.median(series["cwnd_segments"][rows] - series["ssthresh_segments"][rows]) == 0
    assert series["cwnd_segments"][rows][-1] == 15


def test_exit_from_slow_start_without_loss_sets_ssthresh():
    replay = SimulatedSender(ssthresh=33, peak=100, round_count=10).replay_timeline()
    assert named_phases.find_slow_start_exit(replay.flow).cwnd == approx(33, abs=1)
    assert list_phases(replay.series)[:2] == ["slow_start", "avoidance"]


def test_series_has_the_parameters_of_the_cubic_curve():
    series = SimulatedSender(**CUBIC, round_count=60).replay_timeline().series
    last_row = np.flatnonzero(series["cubic_k_s"] > 0)[-1]
    assert series["cubic_w_max_segments"][last_row] == 30
    assert series["cubic_k_s"][last_row] == approx((9 / 0.4) ** (1 / 3), rel=0.05)


def test_marks_without_a_reduction_are_ignored_marks():
    replay = SimulatedSender(beta=1.0, signal="ecn", peak=20, round_count=25).replay_timeline()
    assert replay.get_metrics("ecn_ignored", "ecn_reductions") == (True, 0)


def test_bbr_states_follow_the_flight():
    flights = [10, 20, 40, 60, 60, 60, 22] + [26, 22, 22, 22, 22, 22, 22, 22] * 30 + [4] * 5 + [22] * 4
    lines, seq = [], 1
    for number, flight in enumerate(flights):
        lines.append(f"{0.0405 * number:.4f} > {seq}:{seq + 1000 * flight}")
        lines.append(f"{0.0405 * (number + 1) - 0.0001:.4f} < ack {(seq := seq + 1000 * flight)}")
    flow = TimelineReplay("\n".join(lines), scale=7).flow
    phases = named_phases.find_bbr_phases(flow)
    assert [phase.name for phase in phases] == ["startup", "drain", "probe_bw", "probe_rtt", "probe_bw"]
    assert (phases[3].start, phases[3].end) == approx((10.0, 10.25), abs=0.02)  # from the SYN, 41 ms before time 0


def test_loss_of_data_sent_during_recovery_reduces_cwnd_again():
    """The kernel's ssthresh was 106, 53 and 28."""
    flow = read_flows(SAMPLES / "lab" / "part3.pcap.gz")[1][0]
    assert [episode.cwnd_after for episode in flow.episodes[:3]] == approx([106, 53, 28], abs=2)


def test_initial_window_counts_a_short_segment():
    timeline = """
        0.000 > 1:301
        0.000 > 301:2301 split
        0.041 < ack 2301
        0.041 > 2301:8301 split
        0.082 < ack 8301
    """
    assert TimelineReplay(timeline)["initial_window"] == 3


def test_series_has_the_rto_of_rfc_6298():
    """Samples of 40, 40 and 120 ms."""
    series = TimelineReplay("0.000 > 1:1001\n0.040 < ack 1001\n0.040 > 1001:2001\n0.160 < ack 2001 late 0.08").series
    assert [series[name][-1] for name in ("srtt_ms", "rttvar_ms", "rto_ms")] == approx([50, 31.25, 250], abs=0.1)


ACCURATE_ECN_HANDSHAKE = "-0.041 > syn ae cwr ece\n-0.001 < syn ack 1 ae\n-0.001 > ack 1 cwr\n"
ACCURATE_ECN_DATA = """
    0.000 > 1:1001 ae ece
    0.001 > 1001:2001 ae ece
    0.002 > 2001:3001 ae ece
    0.040 < ack 1001 ae ece
    0.041 < ack 2001 ae cwr
    0.042 < ack 3001 ae cwr
"""


@pytest.mark.parametrize("handshake", [ACCURATE_ECN_HANDSHAKE, ""], ids=["handshake", "mid_stream"])
def test_accurate_ecn_reports_a_mark_by_incrementing_its_counter(handshake):
    replay = TimelineReplay(handshake + ACCURATE_ECN_DATA, handshake=False)
    assert [event.frame for event in replay.find_events("ecn_echo")] == [replay.find_frame("0.041 <")]
    assert replay.get_metrics("ecn", "ecn_reductions", "ecn_responses") == (True, 1, 0)
