"""A retransmission is spurious if an earlier transmission was delivered; the sender may then undo its recovery."""

import pytest

from tests.timeline import TimelineReplay, check_timeline, parametrize_setups
from tests.tracking.test_retransmissions import WARM_UP

REORDERED = f"""{WARM_UP}
    0.041 > 10001:11001 late 0.030
    0.042 > 11001:14001 split
    0.083 < ack 10001 sack 11001:14001  => duplicate_ack
    0.083 > 10001:11001                 => retransmit_fast needless
    0.111 < ack 14001
    0.123 < ack 14001 sack 10001:11001
"""


@parametrize_setups(("sender", "middle"))
def test_dsack_marks_retransmission_spurious(setup):
    """RFC 2883 §5.2."""
    replay = check_timeline(REORDERED, **setup)
    assert replay.get_metrics("needless_resends", "lost_segments", "loss_rate") == (1, 0, 0)
    assert [episode.spurious_segments for episode in replay.flow.episodes] == [1]


@parametrize_setups(("receiver", "lab"), ip_ids=["counted"])
def test_receiver_capture_contains_original_and_spurious_retransmission(setup):
    replay = check_timeline(REORDERED.replace("late 0.030", "late 0.030 => out_of_order"), **setup)
    assert replay.get_metrics("needless_resends", "lost_segments") == (1, 0)


def test_older_tsecr_marks_retransmission_spurious_without_dsack():
    """RFC 3522 §3.2."""
    replay = check_timeline(REORDERED.replace("0.123 < ack 14001 sack 10001:11001", ""))
    assert replay.find_events("needless")[0].trigger_frame == replay.find_frame("0.111 <")
    assert replay.flow.episodes[0].undone


def test_early_ack_marks_retransmission_spurious():
    timeline = """
        0.000 > 1:1001 late 0.005
        0.001 > 1001:4001 split
        0.042 < ack 1       => duplicate_ack
        0.042 < ack 1       => duplicate_ack
        0.042 < ack 1       => duplicate_ack
        0.042 > 1:1001      => retransmit_fast needless
        0.045 < ack 4001
    """
    assert check_timeline(timeline, sack=False, timestamps=False).flow.episodes[0].undone


def test_delayed_ack_with_earlier_segment_tsecr_is_not_spurious_evidence():
    """RFC 7323 §4.3: one ACK for two retransmissions echoes the first TSval."""
    check_timeline(f"""{WARM_UP}
        0.041 > 10001:13001 split lost
        0.300 > 10001:11001     => retransmit_timeout
        0.340 < ack 11001
        0.340 > 11001:12001     => retransmit_after_timeout
        0.345 > 12001:13001     => retransmit_after_timeout
        0.385 < ack 13001
    """)


@pytest.mark.parametrize("timestamps", [True, False])
def test_one_dsack_marks_one_retransmission_spurious(timestamps):
    """Two of three transmissions were delivered, so one was lost."""
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 lost
        0.042 > 11001:12001
        0.082 < ack 10001 sack 11001:12001  => duplicate_ack
        0.092 > 10001:11001 late 0.060      => retransmit_fast
        0.095 > 12001:13001
        0.135 < ack 10001 sack 11001:13001  => duplicate_ack
        0.160 > 10001:11001                 => retransmit_fast needless
        0.192 < ack 13001
        0.200 < ack 13001 sack 10001:11001
    """
    assert check_timeline(timeline, timestamps=timestamps).get_metrics("needless_resends", "lost_segments") == (1, 1)


@parametrize_setups()
def test_lost_ack_causes_spurious_retransmission_and_no_loss(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:12001 split
        0.082 < ack 12001 lost
        0.125 > 11001:12001                 => retransmit_tail_probe needless
        0.165 < ack 12001 sack 11001:12001
    """
    assert check_timeline(timeline, **setup)["lost_segments"] == 0


@pytest.mark.parametrize("seq_range", ["1:1001", "1001:2001"])
def test_retransmission_of_acked_bytes_with_nothing_in_flight_is_spurious(seq_range):
    timeline = f"""
        0.000 > 1:1001 psh
        0.040 < ack 1001
        0.040 > 1001:2001 psh
        0.080 < ack 2001
        1.000 > {seq_range} psh    => retransmit_timeout needless
        1.040 < ack 2001
    """
    assert check_timeline(timeline, sack=False).get_metrics("bytes", "lost_segments") == (2000, 0)


def test_midstream_capture_may_begin_with_retransmission_of_acked_bytes():
    timeline = """
        0.000 < ack 5001 lost
        0.300 > 4001:5001 psh
        0.340 < ack 5001
    """
    replay = TimelineReplay(timeline, handshake=False, at="receiver")
    assert replay.get_metrics("bytes", "lost_segments", "missed_bytes") == (1000, 0, 0)


def test_retransmission_spanning_acked_and_new_bytes_is_not_loss():
    timeline = """
        0.000 > 1:501 psh
        0.040 < ack 501 lost
        1.000 > 1:901 psh
        1.040 < ack 901
    """
    replay = TimelineReplay(timeline, sack=False, at="receiver")
    assert replay.get_metrics("bytes", "timeout_resends", "lost_segments", "missed_bytes") == (900, 1, 0, 0)


@parametrize_setups(("sender", "middle"))
def test_retransmission_after_undone_timeout_is_fast(setup):
    """RFC 5682: a delay spike, and then an ACK for data that was sent only once."""
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 late 0.300
        0.042 > 11001:12001 late 0.300
        0.043 > 12001:13001 lost
        0.044 > 13001:14001 late 0.300
        0.300 > 10001:11001 late 0.090                  => retransmit_timeout needless
        0.381 < ack 11001
        0.382 < ack 12001
        0.384 < ack 12001 sack 13001:14001              => duplicate_ack
        0.394 > 12001:13001                             => retransmit_fast
        0.430 < ack 12001 sack 10001:11001 13001:14001  => duplicate_ack
        0.434 < ack 14001
    """
    replay = check_timeline(timeline, **setup)
    assert [episode.undone for episode in replay.flow.episodes] == [True, False]
    assert replay.get_metrics("spurious_timeouts", "lost_segments") == (1, 1)
