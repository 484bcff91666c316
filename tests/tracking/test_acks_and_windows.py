"""Duplicate ACKs, windows, probes, keep-alives, ECN and resets."""

import pytest

from tests.timeline import TimelineReplay, check_timeline, parametrize_setups

ZERO_WINDOW = """
    0.000 > 1:1001
    0.040 < ack 1001 win 1000
    0.040 > 1001:2001           => window_full
    0.080 < ack 2001 win 0      => zero_window
"""


def test_duplicate_ack_without_sack_requires_all_five_conditions():
    """RFC 5681 §2."""
    timeline = """
        0.000 > 1:1001
        0.040 < ack 1001
        0.041 < ack 1001
        0.050 > 1001:2001 lost
        0.051 > 2001:6001 split
        0.091 < ack 1001            => duplicate_ack
        0.092 < ack 1001 win 61000  => window_update
        0.093 < 1:11 ack 1001 psh
        0.094 < ack 1001            => duplicate_ack
        0.095 < ack 1001 fin
    """
    check_timeline(timeline, sack=False)


def test_ack_that_sacks_new_data_is_always_duplicate():
    """RFC 6675 §2."""
    check_timeline("""
        0.000 > 1:1001
        0.001 > 1001:2001 lost
        0.002 > 2001:5001 split
        0.042 < ack 1001 sack 2001:3001             => duplicate_ack
        0.043 < ack 1001 win 62000 sack 2001:4001   => duplicate_ack
        0.044 < 1:11 ack 1001 psh sack 2001:5001    => duplicate_ack
    """)


def test_mptcp_signalling_acks_are_not_duplicates():
    """RFC 8684 §3."""
    check_timeline("""
        0.000 > 1:3001 split mptcp
        0.040 < ack 1001 mptcp
        0.041 < ack 1001 mptcp
        0.042 < ack 1001 mptcp
        0.043 < ack 1001 mptcp
        0.044 < ack 3001 mptcp
    """)


def test_bytes_in_flight_excludes_sacked_bytes():
    timeline = """
        0.000 > 1:1001
        0.001 > 1001:2001 lost
        0.002 > 2001:3001
        0.040 < ack 1001
        0.042 < ack 1001 sack 2001:3001
    """
    for at in ("sender", "middle"):
        assert TimelineReplay(timeline, at=at).series["in_flight_bytes"].tolist() == [1000, 2000, 3000, 2000, 1000]


def test_window_is_scaled_by_negotiated_scale():
    replay = check_timeline("0.000 > 1:1001\n0.040 < ack 1001 win 1096", scale=7)
    assert replay.series["rwnd_bytes"][-1] == 140_288
    assert replay.get_metrics("window_scale", "window_scaling") == (7, True)


def test_window_is_unscaled_without_scale_option():
    replay = check_timeline("0.000 > 1:1001\n0.040 < ack 1001 win 1096", scale=None)
    assert replay.series["rwnd_bytes"][-1] == 1096
    assert "no_window_scaling" in replay.findings


def test_syn_window_is_never_scaled():
    """RFC 7323 §2.2."""
    timeline = """
        0.000 > syn
        0.040 < syn ack 1 win 2000
        0.040 > 1:1001
        0.041 > 1001:2001       => window_full
    """
    assert check_timeline(timeline, handshake=False, scale=7)["max_rwnd_bytes"] == 2000


def test_after_fast_open_the_window_is_known_and_scaled():
    timeline = """
        0.000 > syn 0:100
        0.040 < syn ack 101 win 2000
        0.040 > 101:1101
        0.041 > 1101:2101       => window_full
        0.081 < ack 2101 win 100
    """
    assert check_timeline(timeline, handshake=False, scale=7).series["rwnd_bytes"][-1] == 12_800


@parametrize_setups()
def test_empty_segment_before_snd_una_is_zero_window_probe(setup):
    timeline = f"""{ZERO_WINDOW}
        0.320 > seq 2000            => zero_window_probe
        0.360 < ack 2001            => zero_window
        0.800 > seq 2000            => zero_window_probe
        0.840 < ack 2001            => zero_window
        1.080 < ack 2001 win 60000  => window_update
        1.080 > 2001:3001 psh
        1.120 < ack 3001
    """
    replay = check_timeline(timeline, **setup)
    assert replay.get_metrics("limit", "zero_window_s") == ("receiver_application", pytest.approx(1.0, abs=0.005))
    assert "zero_window" in replay.findings


@parametrize_setups()
def test_rejected_probe_byte_is_not_retransmission(setup):
    """RFC 9293 §3.8.6.1."""
    timeline = f"""{ZERO_WINDOW}
        0.380 > 2001:2002           => zero_window_probe
        0.420 < ack 2001            => zero_window
        0.980 > 2001:2002           => zero_window_probe
        1.020 < ack 2001            => zero_window
        1.080 < ack 2001 win 60000  => window_update
        1.080 > 2001:3001 psh
        1.120 < ack 3001
    """
    assert check_timeline(timeline, **setup).get_metrics("bytes", "lost_segments") == (3000, 0)


@parametrize_setups()
def test_an_accepted_probe_byte_is_data(setup):
    timeline = f"""{ZERO_WINDOW}
        0.380 > 2001:2002           => zero_window_probe
        0.420 < ack 2002            => zero_window
        0.980 > 2002:2003           => zero_window_probe
        1.020 < ack 2003 win 60000
        1.020 > 2003:3001 psh
        1.060 < ack 3001
    """
    assert check_timeline(timeline, **setup).get_metrics("bytes", "missed_bytes", "lost_segments") == (3000, 0, 0)


@parametrize_setups()
@pytest.mark.parametrize("probe", ["seq 1000", "1000:1001"], ids=["empty", "one_byte"])
def test_keep_alives_and_their_acks_are_not_retransmissions_or_duplicates(setup, probe):
    """RFC 9293 §3.8.4."""
    timeline = f"""
        0.000 > 1:1001 psh
        0.040 < ack 1001
        45.00 > {probe}     => keep_alive
        45.04 < ack 1001
        90.00 > {probe}     => keep_alive
        90.04 < ack 1001
    """
    assert check_timeline(timeline, **setup).get_metrics("bytes", "resends") == (1000, 0)


@parametrize_setups(("sender", "middle"))
def test_repeated_final_byte_is_retransmission(setup):
    timeline = """
        0.000 > 1:1001
        0.001 > 1001:1002 psh lost
        0.040 < ack 1001
        1.040 > 1001:1002 psh       => retransmit_timeout
        1.080 < ack 1002
    """
    assert check_timeline(timeline, sack=False, **setup)["lost_segments"] == 1


def test_retransmitted_fin_is_not_data_loss():
    timeline = """
        0.000 > 1:1001 psh
        0.040 < ack 1001
        0.050 > seq 1001 fin lost
        0.300 > seq 1001 fin        => retransmit_timeout
        0.340 < ack 1002 fin
        0.340 > ack 2
    """
    assert check_timeline(timeline, sack=False).get_metrics("bytes", "lost_segments", "closed") == (1000, 0, True)


def test_ecn_mark_causes_one_reduction_per_window():
    """RFC 3168 §6.1."""
    timeline = """
        0.000 > 1:1001 ce       => ecn_mark
        0.001 > 1001:2001
        0.040 < ack 1001 ece    => ecn_echo
        0.041 < ack 2001 ece    => ecn_echo
        0.041 > 2001:3001 cwr   => ecn_window_reduced
        0.081 < ack 3001
    """
    assert check_timeline(timeline, ecn=True).get_metrics("ecn", "ecn_reductions", "loss_episodes") == (True, 1, 0)


def test_reset_is_not_zero_window_and_aborts_outstanding_data():
    replay = check_timeline("0.000 > 1:1001\n0.040 < rst win 0 => reset")
    assert replay.get_metrics("aborted", "closed") == (True, True)
