"""Labels for senders that lack RACK, tail probes or undo, or that have another minimum RTO or a host-wide IP ID."""

import pytest

from tests.timeline import TimelineReplay, check_timeline, parametrize_setups
from tests.tracking.test_retransmissions import FAST_RETRANSMIT, POINTS_BEFORE_LOSS, WARM_UP

PARTIAL_ACKS = 26  # one per RTT, so that the recovery outlasts an RTO of 1 s


def build_stalled_recovery(round_count):
    """Return a recovery whose fast retransmission is lost, with one new segment SACKed in each round."""
    lines = [FAST_RETRANSMIT.replace("0.044 > 1001:2001 ", "0.044 > 1001:2001 lost").replace("0.084 < ack 5001", "")]
    for index in range(round_count):
        time, start = 0.046 + 0.04 * index, 5001 + 1000 * index
        lines.append(f"{time:.3f} > {start}:{start + 1000}")
        lines.append(f"{time + 0.04:.3f} < ack 1001 sack 2001:{start + 1000} => duplicate_ack")
    return "\n".join(lines)


@parametrize_setups()
def test_timeout_while_sacks_still_arrive_is_not_fast(setup):
    timeline = f"""{build_stalled_recovery(25)}
        1.040 > 1001:2001   => retransmit_timeout
        1.080 < ack 30001
    """
    traits = check_timeline(timeline, **setup).flow.track.sender.classifier.traits
    assert traits.is_basic()


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_prompt_repair_of_lost_retransmission_confirms_rack(setup):
    timeline = f"""{build_stalled_recovery(1)}
        0.096 > 1001:2001   => retransmit_fast
        0.136 < ack 6001
    """
    assert check_timeline(timeline, **setup).flow.track.sender.classifier.traits.has_rack


@parametrize_setups(POINTS_BEFORE_LOSS, ip_ids=["counted"])
def test_timer_ends_long_newreno_recovery_despite_partial_acks(setup):
    """RFC 6582 §4, the Impatient variant."""
    end = 1001 + 1000 * (PARTIAL_ACKS + 2)
    lines = [f"0.000 > 1:{end - 3000} split lost", f"0.001 > {end - 3000}:{end} split"]
    lines += ["0.042 < ack 1 => duplicate_ack"] * 3
    for index in range(PARTIAL_ACKS):
        time, start = 0.042 + 0.04 * index, 1 + 1000 * index
        lines += [f"{time:.3f} < ack {start}"] * (index > 0) + [
            f"{time:.3f} > {start}:{start + 1000} => retransmit_fast"
        ]
    lines.append(f"1.060 > {start}:{start + 1000} => retransmit_timeout")
    check_timeline("\n".join(lines), sack=False, **setup)


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_timer_that_fast_retransmission_did_not_restart(setup):
    timeline = """
        0.000 > 1:1001 lost
        0.050 > 1001:2001
        0.090 < ack 1 sack 1001:2001    => duplicate_ack
        0.090 > 2001:3001
        0.130 < ack 1 sack 1001:3001    => duplicate_ack
        0.140 > 3001:4001
        0.180 < ack 1 sack 1001:4001    => duplicate_ack
        0.180 > 1:1001 lost             => retransmit_fast
        0.200 > 1:1001                  => retransmit_timeout
        0.240 < ack 4001
        0.240 > 4001:5001 lost
        0.440 > 4001:5001               => retransmit_timeout
        0.480 < ack 5001
    """
    check_timeline(timeline, **setup)


@parametrize_setups(POINTS_BEFORE_LOSS, timestamps=[True])
def test_timeout_below_default_minimum_rto_lowers_estimate(setup):
    timeline = FAST_RETRANSMIT.replace("0.044 > 1001:2001 ", "0.044 > 1001:2001 lost").replace("0.084 < ack 5001", "")
    replay = check_timeline(timeline + "0.104 > 1001:2001 => retransmit_timeout\n0.144 < ack 5001", **setup)
    assert replay["rto_ms"] < 100


DELAY_SPIKE = f"""{WARM_UP}
    0.041 > 10001:14001 split late 1.100
    1.041 > 10001:11001 late 0.110      => retransmit_timeout needless
    1.181 < ack 12001
"""


@pytest.mark.parametrize("sack", [True, False], ids=["sack", "no_sack"])
def test_spurious_timeout_is_not_undone_if_sender_goes_back_n(sack):
    timeline = f"""{DELAY_SPIKE}
        1.181 > 12001:13001     => retransmit_after_timeout needless
        1.181 > 13001:14001     => retransmit_after_timeout needless
        1.183 < ack 14001
    """
    replay = check_timeline(timeline, sack=sack)
    assert [episode.retransmitted_segments for episode in replay.flow.episodes] == [3]
    assert replay.flow.track.sender.classifier.traits.lacks_undo


def test_new_data_after_spurious_timeout_confirms_undo():
    replay = check_timeline(f"{DELAY_SPIKE} 1.181 > 14001:15001\n 1.183 < ack 14001\n 1.221 < ack 15001")
    assert replay.flow.episodes[0].undone
    assert replay.flow.track.sender.classifier.traits.has_undo


@parametrize_setups(POINTS_BEFORE_LOSS)
def test_sacked_gap_after_rfc_timeout_stays_in_timeout_recovery(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:12001 split lost
        0.042 > 12001:13001
        0.082 < ack 10001 sack 12001:13001 lost
        1.041 > 10001:11001                         => retransmit_timeout
        1.081 < ack 11001 sack 12001:13001          => duplicate_ack
        1.081 > 11001:12001                         => retransmit_after_timeout
        1.121 < ack 13001
    """
    check_timeline(timeline, **setup)


def test_partial_acks_after_spurious_fast_retransmission_are_fast():
    timeline = """
        0.000 > 1:6001 split
        0.030 < ack 1       => duplicate_ack
        0.031 < ack 1       => duplicate_ack
        0.032 < ack 1       => duplicate_ack
        0.032 > 1:1001      => retransmit_fast needless
        0.040 < ack 2001
        0.040 > 2001:3001   => retransmit_fast needless
        0.042 < ack 4001
        0.042 > 4001:5001   => retransmit_fast needless
        0.044 < ack 6001
    """
    assert check_timeline(timeline, sack=False)["lost_segments"] == 0


@parametrize_setups()
def test_fast_retransmission_at_recovery_point_of_timeout(setup):
    """lwIP has no `recover` check (RFC 6582 §3.2)."""
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 lost
        0.042 > 11001:12001
        0.082 < ack 10001       => duplicate_ack
        1.400 > 10001:11001     => retransmit_timeout
        1.440 < ack 12001
        1.440 > 12001:13001 lost
        1.441 > 13001:16001 split
        1.482 < ack 12001       => duplicate_ack
        1.483 < ack 12001       => duplicate_ack
        1.484 < ack 12001       => duplicate_ack
        1.484 > 12001:13001     => retransmit_fast
        1.524 < ack 16001
    """
    check_timeline(timeline, sack=False, **setup)


@pytest.mark.parametrize("timestamps", [True, False])
def test_rfc_backoff_gives_length_of_tail_lost_before_capture_point(timestamps):
    timeline = f"""{WARM_UP}
        0.041 > 10001:14001 split lost
        1.041 > 10001:11001 lost
        3.041 > 10001:11001         => retransmit_timeout
        3.081 < ack 11001
        3.081 > 11001:13001 split   => retransmit_after_timeout
        3.122 < ack 13001
        3.122 > 13001:14001         => retransmit_after_timeout
        3.123 > 14001:15001
        3.163 < ack 15001
    """
    assert check_timeline(timeline, at="receiver", timestamps=timestamps)["lost_segments"] == 5


def test_ack_of_whole_flight_without_duplicate_acks_marks_timeouts_spurious():
    timeline = f"""{WARM_UP}
        0.041 > 10001:16001 split
        0.082 < ack 16001 lost
        1.400 > 10001:11001 lost    => retransmit_timeout needless
        4.400 > 10001:11001         => retransmit_timeout needless
        4.440 < ack 16001
    """
    check_timeline(timeline, sack=False, timestamps=False)


@pytest.mark.parametrize("pause_s", [0.1, 0.24, 0.5, 1.0, 10.7])
@pytest.mark.parametrize("is_acked", [True, False])
def test_host_wide_ip_id_gap_between_messages_is_not_retransmission(pause_s, is_acked):
    timeline = f"""{WARM_UP}
        0.041 > 10001:10501 psh
        0.081 < ack 10501 {"missed" * (not is_acked)}
        {0.081 + pause_s} > 10501:10701 psh id 117
        {0.121 + pause_s} < ack 10701
    """
    assert TimelineReplay(timeline, timestamps=False).get_metrics("resends", "lost_segments") == (0, 0)


@parametrize_setups(("receiver", "lab"))
def test_segment_overtaken_only_by_pure_ack_is_out_of_order(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:10501 psh late 0.010  => out_of_order
        0.043 > ack 1
        0.091 < ack 10501
    """
    assert check_timeline(timeline, **setup).get_metrics("resends", "bytes") == (0, 10500)


@parametrize_setups(("receiver", "lab"))
def test_pure_ack_reveals_original_lost_before_capture_point(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:10501 psh lost
        0.043 > ack 1
        0.341 > 10001:10501 psh     => retransmit_timeout
        0.381 < ack 10501
    """
    assert check_timeline(timeline, sack=False, **setup)["lost_before_capture"] == 1
