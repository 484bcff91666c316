"""Resets, repeated FINs, window probes and ICMP "too big" errors, none of which shows a loss."""

import struct

import pytest

from tcpforensics.metrics import Metrics
from tests import packets as p
from tests.timeline import TimelineReplay, TimelineSetup, check_timeline, get_events, read_flows, simulate_capture

OUT_OF_WINDOW_RESET = """
    0.000 > 1:2001 split
    0.020 < rst seq 900000  => reset
"""


def test_reset_acknowledges_data():
    replay = check_timeline("0.000 > 1:901 psh\n 0.040 < rst ack 901 => reset")
    assert replay.get_metrics("delivered_bytes", "aborted", "closed") == (900, False, True)


def test_reset_gives_no_rtt_sample():
    assert check_timeline("0.000 > 1:901 psh\n 0.007 < rst ack 901 => reset")["min_rtt_ms"] == pytest.approx(40, abs=1)


def test_ignored_out_of_window_reset_does_not_close_connection():
    replay = check_timeline(OUT_OF_WINDOW_RESET + "0.041 < ack 2001 seq 1\n 0.041 > 2001:3001")
    assert replay.get_metrics("closed", "aborted") == (False, False)
    assert replay.flow.connection.application.reset is None


def test_out_of_window_reset_of_idle_connection_does_not_close_it():
    assert not check_timeline("0.000 > 1:901 psh\n 0.040 < ack 901\n 1.000 < rst seq 900000 => reset")["closed"]


@pytest.mark.parametrize(
    "response", ["", "0.041 < ack 1001 seq 1\n 0.041 > rst seq 1001 => reset"], ids=["silence", "reset"]
)
def test_obeyed_out_of_window_reset_closes_connection(response):
    replay = check_timeline(OUT_OF_WINDOW_RESET + response)
    assert replay["closed"]
    assert replay.flow.connection.application.reset.frame == replay.find_frame("0.020 <")


@pytest.mark.parametrize(("ack", "is_closed"), [(1, True), (0, False)])
def test_reset_in_syn_sent_must_acknowledge_syn(ack, is_closed):
    assert TimelineReplay(f"0.000 > syn\n 0.040 < rst ack {ack}", handshake=False)["closed"] is is_closed


@pytest.mark.parametrize("at", ["sender", "middle", "receiver"])
def test_acks_that_repeat_fin_are_not_retransmissions(at):
    timeline = """
        0.000 > 1:2001 split
        0.030 < fin seq 1
        0.040 < fin seq 1 ack 1001
        0.041 < fin seq 1 ack 2001 win 50000
        0.042 < fin seq 1 ack 2001 win 60000
    """
    check_timeline(timeline, at=at)


def test_fin_repeated_by_timer_is_retransmission():
    check_timeline("0.000 > fin lost\n 0.300 > fin seq 1 => retransmit_timeout\n 0.340 < ack 2", sack=False)


def test_segment_that_repeats_accepted_probe_byte_is_new_data():
    timeline = """
        0.000 > 1:1001
        0.040 < ack 1001 win 0      => zero_window
        6.000 > 1001:1002           => zero_window_probe
        6.040 < ack 1002 win 60000
        6.040 > 1001:2001
        6.080 < ack 2001
    """
    assert check_timeline(timeline).get_metrics("bytes", "limit") == (2000, "receiver_application")


def test_retransmissions_into_retracted_window_are_probes_and_no_loss():
    timeline = """
        0.000 > 1:3001 split
        0.041 < ack 1001 win 0      => zero_window
        0.281 > 1001:2001           => retransmit_timeout zero_window_probe
        0.321 < ack 1001            => zero_window duplicate_ack
        0.600 < ack 1001 win 60000  => window_update
        0.600 > 1001:3001 split     => retransmit_after_timeout
        0.641 < ack 3001
    """
    assert check_timeline(timeline)["lost_segments"] == 0


def analyze_with_too_big(timeline):
    """Return the metrics and events of `timeline`, with an ICMP error of MTU 852 at 0.010 s."""
    frames = [frame for _, frame in simulate_capture(timeline, TimelineSetup())]
    quoted = p.build_ip(p.build_tcp(0, sport=40000, dport=80), src=p.CLIENT, dst=p.SERVER)
    message = p.build_ip(struct.pack(">BBHI", 3, 4, 0, 852) + bytes(quoted), protocol=1)
    error = p.build_frame(p.build_ethernet(message), time=p.START_TIME_NS + 10**7)
    capture, flows = read_flows(p.build_pcapng([*frames[:6], error, *frames[6:]]))
    return Metrics(flows[0]), [event.name for event in get_events(capture)]


def test_smaller_segments_after_too_big_are_no_loss():
    metrics, events = analyze_with_too_big("""
        0.000 > 1:3001 split lost
        0.011 > 1:801
        0.011 > 801:1601
        0.011 > 1601:2401
        0.011 > 2401:3001 psh
        0.051 < ack 3001
    """)
    assert events == ["icmp_too_big", *["retransmit_path_mtu"] * 4]
    assert [metrics[name] for name in ("path_mtu_resends", "lost_segments", "loss_episodes")] == [4, 0, 0]


def test_same_size_after_too_big_is_timeout():
    _, events = analyze_with_too_big("0.000 > 1:3001 split lost\n 0.300 > 1:1001 lost")
    assert events == ["icmp_too_big", "retransmit_timeout"]
