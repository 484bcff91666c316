"""Assignment of packets to connections."""

import pytest
from pytest import approx

from tests.timeline import TimelineReplay, check_timeline, parametrize_setups
from tests.tracking.test_retransmissions import FAST_RETRANSMIT
from tests.tracking.test_spurious import REORDERED


def build_transfer(start, isn, extra=""):
    return f"""
        {start + 0.00:.3f} > syn isn {isn} {extra}
        {start + 0.04:.3f} < syn ack 1 isn {isn + 777} {extra}
        {start + 0.04:.3f} > 1:1001 ack 1 psh
        {start + 0.08:.3f} < ack 1001
    """


def get_stream_sizes(replay):
    return sorted((flow.stream, flow.bytes) for flow in replay.flows)


@pytest.mark.parametrize("timeline", [FAST_RETRANSMIT, REORDERED], ids=["fast", "needless"])
@pytest.mark.parametrize("before_wrap", [1, 43, 90, 1001, 2500, 10500, 12000])
def test_sequence_numbers_sack_edges_and_timestamps_wrap(timeline, before_wrap):
    metric_names = ("bytes", "lost_segments", "min_rtt_ms", "max_rtt_ms")
    assert check_timeline(timeline, origin=2**32 - before_wrap).get_metrics(*metric_names) == check_timeline(
        timeline
    ).get_metrics(*metric_names)


@pytest.mark.parametrize(
    "ending", ["0.1 > fin\n0.14 < ack 1002 fin\n0.14 > ack 2", "0.1 > rst => reset", ""], ids=["fin", "rst", "unseen"]
)
@pytest.mark.parametrize("isn", [5500, 3_000_000_000], ids=["near", "far"])
def test_a_reused_port_with_another_isn_is_another_connection(ending, isn):
    replay = check_timeline(build_transfer(0, 5000) + ending + build_transfer(2, isn), handshake=False)
    assert get_stream_sizes(replay) == [(0, 1000), (1, 1000)]


@parametrize_setups(("sender", "middle"))
def test_retransmitted_syn_is_same_connection_and_gives_no_rtt_sample(setup):
    timeline = """
        0.000 > syn lost
        1.000 > syn             => retransmit_handshake
        1.040 < syn ack 1
        1.040 > 1:1001 psh
        1.080 < ack 1001
    """
    replay = check_timeline(timeline, handshake=False, **setup)
    [retransmission] = replay.find_events("retransmit_handshake")
    assert (retransmission.earlier_frame, retransmission.delay) == (1, approx(1))
    assert get_stream_sizes(replay) == [(0, 1000)]
    assert replay.get_metrics("limit", "handshake_wait_s", "lost_segments") == ("timeouts", approx(1), 0)
    assert replay["max_rtt_ms"] == approx(40, abs=0.1)


def test_retransmitted_syn_ack_does_not_inflate_rtt():
    timeline = """
        0.000 > syn
        0.040 < syn ack 1 lost
        1.040 < syn ack 1       => retransmit_handshake
        1.040 > 1:1001 psh
        1.080 < ack 1001
    """
    assert check_timeline(timeline, handshake=False, at="receiver")["min_rtt_ms"] == approx(40, abs=0.1)


def test_late_duplicate_syn_does_not_restart_connection():
    timeline = """
        0.000 > 1:1001
        0.040 < ack 1001
        0.500 > syn             => retransmit_handshake
        0.600 > 1001:2001 psh
        0.640 < ack 2001
    """
    assert get_stream_sizes(check_timeline(timeline)) == [(0, 2000)]


def test_syn_captured_after_syn_ack_is_same_connection():
    timeline = """
        0.0000 > syn
        0.0398 < syn ack 1
        0.0400 > 1:1001 psh
        0.0800 < ack 1001
    """
    replay = check_timeline(timeline, handshake=False, at="receiver")
    assert replay.find_frame("0.0000 >") == 2
    assert get_stream_sizes(replay) == [(0, 1000)]
    assert replay.get_metrics("from_server", "handshake_seen") == (False, True)


def test_a_second_syn_ack_with_another_isn_replaces_the_first():
    """As with SYN cookies, RFC 4987 §3.6."""
    timeline = """
        0.000 > syn
        0.040 < syn ack 1 isn 5000 lost
        1.000 > syn                             => retransmit_handshake
        1.040 < syn ack 1 isn 2000000000        => retransmit_handshake
        1.040 > 1:101 psh
        1.080 < 1:501 ack 101 psh
        1.080 > ack 501
    """
    assert get_stream_sizes(check_timeline(timeline, handshake=False, at="receiver")) == [(0, 100), (0, 500)]


def test_simultaneous_open_is_one_connection_without_retransmission():
    """RFC 9293 §3.5, figure 7."""
    timeline = """
        0.000 > syn
        0.020 < syn
        0.020 > syn ack 1
        0.040 < syn ack 1
        0.040 > 1:1001 psh
        0.080 < ack 1001
    """
    assert get_stream_sizes(check_timeline(timeline, handshake=False)) == [(0, 1000)]


def test_accepted_fast_open_data():
    timeline = """
        0.000 > syn 0:500
        0.040 < syn ack 501
        0.040 > 501:1001 psh
        0.080 < ack 1001
    """
    assert check_timeline(timeline, handshake=False).get_metrics("bytes", "fast_open_bytes", "missed_bytes") == (
        1000,
        500,
        0,
    )


def test_rejected_fast_open_data_is_not_loss():
    """RFC 7413 §4.2.2: no packet was dropped, and no timer expired."""
    timeline = """
        0.000 > syn 0:500
        0.040 < syn ack 1
        0.040 > 1:501 psh
        0.080 < ack 501
    """
    replay = TimelineReplay(timeline, handshake=False)
    assert replay.get_metrics("bytes", "timeout_resends", "tail_probe_resends", "lost_segments") == (500, 0, 0, 0)


@pytest.mark.parametrize("isn", [5000, 90_000], ids=["same_isn", "other_isn"])
def test_one_tuple_in_two_vlans_is_two_connections(isn):
    replay = check_timeline(build_transfer(0, 5000, "vlan 10") + build_transfer(0.5, isn, "vlan 20"), handshake=False)
    assert get_stream_sizes(replay) == [(0, 1000), (1, 1000)]


def test_each_direction_may_have_its_own_vlan():
    timeline = "0.00 > syn vlan 10\n0.04 < syn ack 1 vlan 20\n0.04 > 1:1001 psh\n0.08 < ack 1001"
    assert get_stream_sizes(check_timeline(timeline, handshake=False)) == [(0, 1000)]


@pytest.mark.parametrize(
    ("answer", "how"),
    [("0.04 < seq 0 ack 1 rst => reset", "refused"), ("1 > syn => retransmit_handshake", "unanswered")],
)
def test_failed_connection_is_listed_by_initiator(answer, how):
    replay = check_timeline("0 > syn\n" + answer, handshake=False)
    assert [(flow.src, flow.limit) for flow in replay.flows] == [("10.0.0.1:40000", "connection_failed")]
    assert replay[how]


def test_single_outlier_sequence_number_is_ignored():
    timeline = "0.00 > 1:1001\n0.01 > 900000001:900001001\n0.02 > 1001:2001\n0.06 < ack 2001"
    assert get_stream_sizes(check_timeline(timeline)) == [(0, 2000)]
