"""Each retransmission is classified by its trigger at the sender, at every capture point."""

import pytest
from pytest import approx

from tests.timeline import TimelineReplay, check_timeline, parametrize_setups

POINTS_BEFORE_LOSS = ("sender", "middle")

FAST_RETRANSMIT = """
    0.000 > 1:1001
    0.001 > 1001:2001 lost
    0.002 > 2001:3001
    0.003 > 3001:4001
    0.004 > 4001:5001 psh
    0.040 < ack 1001
    0.042 < ack 1001 sack 2001:3001     => duplicate_ack
    0.043 < ack 1001 sack 2001:4001     => duplicate_ack
    0.044 < ack 1001 sack 2001:5001     => duplicate_ack
    0.044 > 1001:2001                   => retransmit_fast
    0.084 < ack 5001
"""

# Ten segments, from which the IP ID step and the TSval tick are estimated.
WARM_UP = """
    0.000 > 1:10001 split
    0.041 < ack 10001
"""

OUTAGE = f"""{WARM_UP}
    0.041 > 10001:11001 lost
    0.042 > 11001:12001 lost
    0.043 > 12001:13001 lost
    0.300 > 10001:11001                 => retransmit_timeout
    0.340 < ack 11001
    0.340 > 11001:12001                 => retransmit_after_timeout
    0.340 > 12001:13001                 => retransmit_after_timeout
    0.380 < ack 13001
"""


@parametrize_setups(ip_ids=("counted", "zero", "random", "none"))
@pytest.mark.parametrize("sack", [True, False], ids=["sack", "no_sack"])
def test_retransmission_after_three_duplicate_acks_is_fast(setup, sack):
    replay = check_timeline(FAST_RETRANSMIT, sack=sack, **setup)
    assert replay.get_metrics("bytes", "transmissions", "lost_segments", "missed_bytes") == (5000, 6, 1, 0)
    assert replay.get_metrics("loss_episodes", "textbook_recoveries", "duplicate_acks") == (1, 1, 3)
    assert replay["loss_rate"] == approx(1 / 6)
    assert replay["lost_after_capture" if setup["at"] in POINTS_BEFORE_LOSS else "lost_before_capture"] == 1
    assert ("no_sack" in replay.findings) is not sack


@pytest.mark.parametrize(("at", "delay"), [("sender", 0), ("middle", 0.02), ("receiver", 0.04), ("lab", 0.02)])
def test_fast_retransmission_records_evidence(at, delay):
    replay = TimelineReplay(FAST_RETRANSMIT, at=at)
    [retransmission], [episode] = replay.find_events("retransmit_fast"), replay.flow.episodes
    assert (retransmission.seq, retransmission.length, retransmission.duplicate_acks, retransmission.episode) == (
        1001,
        1000,
        3,
        1,
    )
    assert retransmission.earlier_frame == (replay.find_frame("0.001 >") if at in POINTS_BEFORE_LOSS else 0)
    assert (retransmission.trigger_frame, retransmission.delay) == (
        replay.find_frame("0.044 <"),
        approx(delay, abs=1e-6),
    )
    assert [ack.duplicate_acks for ack in replay.find_events("duplicate_ack")] == [1, 2, 3]
    assert (episode.missing_start, episode.missing_end, episode.finished, episode.undone) == (1001, 2001, True, False)
    assert episode.first_duplicate_frame == replay.find_frame("0.042 <")
    assert episode.third_duplicate_frame == replay.find_frame("0.044 <")


@parametrize_setups()
def test_rack_retransmission_after_one_sack_is_fast_but_not_textbook(setup):
    timeline = """
        0.000 > 1:1001
        0.001 > 1001:2001 lost
        0.002 > 2001:3001 psh
        0.040 < ack 1001
        0.042 < ack 1001 sack 2001:3001     => duplicate_ack
        0.052 > 1001:2001                   => retransmit_fast
        0.092 < ack 3001
    """
    replay = check_timeline(timeline, **setup)
    assert replay.find_events("retransmit_fast")[0].duplicate_acks == 1
    assert replay["textbook_recoveries"] == 0


TWO_HOLES = """
    0.000 > 1:1001
    0.001 > 1001:2001 lost
    0.002 > 2001:3001
    0.003 > 3001:4001 lost
    0.004 > 4001:5001
    0.005 > 5001:6001 psh
    0.040 < ack 1001
    0.042 < ack 1001        => duplicate_ack
    0.044 < ack 1001        => duplicate_ack
    0.045 < ack 1001        => duplicate_ack
    0.045 > 1001:2001       => retransmit_fast
    0.085 < ack 3001
    0.085 > 3001:4001       => retransmit_fast
    0.125 < ack 6001
"""


@parametrize_setups()
def test_partial_ack_triggers_next_retransmission_in_same_episode(setup):
    replay = check_timeline(TWO_HOLES, sack=False, **setup)
    assert [episode.retransmitted_segments for episode in replay.flow.episodes] == [2]
    assert replay["recovery_style"] == "newreno"


def test_the_ack_of_the_recovery_point_is_not_partial_and_ends_the_episode():
    """RFC 6582 §3.2 step 3."""
    [episode] = TimelineReplay(TWO_HOLES, sack=False).flow.episodes
    assert (episode.partial_acks, episode.finished) == (1, True)


@parametrize_setups()
def test_a_loss_after_the_recovery_point_is_another_episode(setup):
    timeline = f"""{FAST_RETRANSMIT}
        0.084 > 5001:6001 lost
        0.085 > 6001:7001 psh
        0.125 < ack 5001 sack 6001:7001     => duplicate_ack
        0.135 > 5001:6001                   => retransmit_fast
        0.175 < ack 7001
    """
    assert [
        retransmission.episode for retransmission in check_timeline(timeline, **setup).find_events("retransmit_fast")
    ] == [1, 2]


@parametrize_setups(POINTS_BEFORE_LOSS)
@pytest.mark.parametrize("sack", [True, False], ids=["sack", "no_sack"])
def test_timeout_retransmits_first_segment_then_remaining_segments(setup, sack):
    replay = check_timeline(OUTAGE, sack=sack, **setup)
    [timeout] = replay.find_events("retransmit_timeout")
    assert (timeout.earlier_frame, timeout.delay) == (replay.find_frame("0.041 >"), approx(0.259))
    assert [(episode.timeouts, episode.retransmitted_segments) for episode in replay.flow.episodes] == [(1, 3)]
    assert replay.get_metrics("limit", "lost_segments", "spurious_timeouts") == ("timeouts", 3, 0)


@parametrize_setups(("receiver", "lab"), ip_ids=["counted"])
def test_skipped_ip_ids_reveal_a_flight_that_was_lost_before_the_capture(setup):
    assert check_timeline(OUTAGE, sack=False, **setup).get_metrics("limit", "lost_before_capture") == ("timeouts", 3)


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_cwnd_is_one_segment_after_a_timeout(setup):
    """RFC 5681 §3.1."""
    replay = TimelineReplay(OUTAGE, **setup)
    series = replay.series
    assert series["cwnd_segments"][series["frame"] == replay.find_frame("0.300 >")].tolist() == [1]


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_each_backed_off_retransmission_is_timeout(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 lost
        0.042 > 11001:12001 lost
        0.300 > 10001:11001 lost    => retransmit_timeout
        0.800 > 10001:11001 lost    => retransmit_timeout
        1.800 > 10001:11001         => retransmit_timeout
        1.840 < ack 11001
        1.840 > 11001:12001         => retransmit_after_timeout
        1.880 < ack 12001
    """
    replay = check_timeline(timeline, **setup)
    assert [retransmission.delay for retransmission in replay.find_events("retransmit_timeout")] == approx(
        [0.259, 0.5, 1.0]
    )
    assert replay.get_metrics("max_resends", "loss_episodes", "lost_segments") == (3, 1, 4)


@parametrize_setups()
def test_too_few_duplicate_acks_without_sack_lead_to_timeout(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 lost
        0.042 > 11001:12001
        0.043 > 12001:13001 psh
        0.082 < ack 10001           => duplicate_ack
        0.083 < ack 10001           => duplicate_ack
        0.300 > 10001:11001         => retransmit_timeout
        0.340 < ack 13001
    """
    check_timeline(timeline, sack=False, **setup)


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_lost_fast_retransmission_leads_to_timeout(setup):
    timeline = FAST_RETRANSMIT.replace("0.044 > 1001:2001 ", "0.044 > 1001:2001 lost").replace("0.084 < ack 5001", "")
    replay = check_timeline(timeline + "0.290 > 1001:2001 => retransmit_timeout\n0.330 < ack 5001", **setup)
    assert replay.find_events("retransmit_timeout")[0].earlier_frame == replay.find_frame("0.044 >")
    assert replay.get_metrics("loss_episodes", "lost_segments") == (1, 2)


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_retransmission_lost_in_timeout_recovery_is_retransmitted_fast(setup):
    """RFC 8985 §6.2: a later retransmission was SACKed."""
    timeline = f"""{WARM_UP}
        0.041 > 10001:13001 split lost
        0.300 > 10001:11001                 => retransmit_timeout
        0.340 < ack 11001
        0.340 > 11001:12001 lost            => retransmit_after_timeout
        0.343 > 12001:13001                 => retransmit_after_timeout
        0.383 < ack 11001 sack 12001:13001  => duplicate_ack
        0.393 > 11001:12001                 => retransmit_fast
        0.433 < ack 13001
    """
    check_timeline(timeline, **setup)


TAIL_LOSS = f"""{WARM_UP}
    0.041 > 10001:11001
    0.042 > 11001:12001 lost
    0.043 > 12001:13001 lost
    0.081 < ack 11001
    0.165 > 12001:13001                 => retransmit_tail_probe
    0.205 < ack 11001 sack 12001:13001  => duplicate_ack
    0.205 > 11001:12001                 => retransmit_fast
    0.245 < ack 13001
"""


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_tail_probe_retransmits_last_segment_and_its_sack_starts_recovery(setup):
    """RFC 8985 §7."""
    assert check_timeline(TAIL_LOSS, **setup).get_metrics("loss_episodes", "lost_segments") == (1, 2)


@parametrize_setups(("receiver", "lab"), ip_ids=["counted"])
def test_tail_probe_is_retransmission_when_original_is_uncaptured(setup):
    assert check_timeline(TAIL_LOSS, **setup)["lost_before_capture"] == 2


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_single_tail_probe_precedes_timeout(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 psh lost
        0.285 > 10001:11001 psh lost    => retransmit_tail_probe
        0.530 > 10001:11001 psh         => retransmit_timeout
        0.570 < ack 11001
    """
    check_timeline(timeline, **setup)


@parametrize_setups()
def test_tail_probe_with_new_data_is_not_retransmission(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 lost
        0.042 > 11001:12001 lost
        0.125 > 12001:13001
        0.165 < ack 10001 sack 12001:13001  => duplicate_ack
        0.165 > 10001:11001                 => retransmit_fast
        0.166 > 11001:12001                 => retransmit_fast
        0.206 < ack 13001
    """
    check_timeline(timeline, **setup)


def test_retransmission_without_evidence_is_unknown():
    check_timeline("""
        0.000 > 1:3001 split
        0.010 > 1001:2001       => retransmit_unknown
    """)


@parametrize_setups(("receiver", "lab"))
def test_reordered_segment_is_not_retransmission(setup):
    timeline = """
        0.000 > 1:1001
        0.001 > 1001:2001 late 0.0025       => out_of_order
        0.002 > 2001:3001
        0.003 > 3001:4001 psh
        0.040 < ack 1001
        0.042 < ack 1001 sack 2001:3001     => duplicate_ack
        0.043 < ack 1001 sack 2001:4001     => duplicate_ack
        0.044 < ack 4001
    """
    assert check_timeline(timeline, **setup).get_metrics("resends", "lost_segments", "reordered_segments") == (0, 0, 1)


@pytest.mark.parametrize("proof", [{"timestamps": False}, {"ip_ids": "none"}], ids=["ip_id", "tsval"])
def test_ip_id_or_tsval_identifies_original_delayed_beyond_rtt(proof):
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 late 0.060      => out_of_order
        0.043 > 11001:12001 psh
        0.083 < ack 10001 sack 11001:12001  => duplicate_ack
        0.141 < ack 12001
    """
    check_timeline(timeline, at="receiver", **proof)


@parametrize_setups(("sender", "middle"))
def test_acks_reveal_reordering_after_capture_point(setup):
    timeline = """
        0.000 > 1:1001 late 0.003
        0.001 > 1001:2001 psh
        0.041 < ack 1 sack 1001:2001        => duplicate_ack
        0.043 < ack 2001
    """
    assert check_timeline(timeline, **setup).get_metrics("reordered_segments", "lost_segments") == (1, 0)


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_partial_retransmission_of_offloaded_frame_matches_by_range(setup):
    timeline = """
        0.000 > 1:5001 psh
        0.040 < ack 2001 sack 3001:5001     => duplicate_ack
        0.050 > 2001:3001                   => retransmit_fast
        0.090 < ack 5001
    """
    replay = check_timeline(timeline, **setup)
    assert replay.find_events("retransmit_fast")[0].earlier_frame == replay.find_frame("0.000 >")
    assert replay.get_metrics("transmissions", "lost_segments") == (6, 1)


@parametrize_setups(("receiver", "lab"))
def test_retransmission_inside_gap_marks_only_its_own_bytes(setup):
    timeline = """
        0.000 > 1:1001
        0.001 > 1001:4001 split lost
        0.002 > 4001:5001 psh
        0.040 < ack 1001
        0.042 < ack 1001 sack 4001:5001             => duplicate_ack
        0.052 > 1001:2001 lost
        0.053 > 2001:3001                           => retransmit_fast
        0.054 > 3001:4001                           => retransmit_fast
        0.093 < ack 1001 sack 2001:3001 4001:5001   => duplicate_ack
        0.094 < ack 1001 sack 2001:5001             => duplicate_ack
        0.104 > 1001:2001                           => retransmit_fast
        0.144 < ack 5001
    """
    assert check_timeline(timeline, **setup)["missed_bytes"] == 0


def test_host_wide_ip_id_jump_during_idle_is_not_loss():
    timeline = f"""{WARM_UP}
        0.041 > 10001:10501 psh
        0.081 < ack 10501
        3.000 > 10501:11501 id 700
        3.001 > 11501:12001 psh
        3.041 < ack 12001
        3.300 > 12001:12501 psh id 760
        3.340 < ack 12501
    """
    assert check_timeline(timeline).get_metrics("resends", "lost_segments", "transmissions") == (0, 0, 14)
