"""Incomplete captures give correct results, or report them as unknown."""

import pytest
from pytest import approx

from tests.timeline import TimelineReplay, check_timeline, parametrize_setups
from tests.tracking.test_retransmissions import FAST_RETRANSMIT, OUTAGE, TAIL_LOSS, WARM_UP

MIRRORS = {"same": {}, "mac": {"mac": 9}, "vlan": {"vlan": 7}, "ttl": {"ttl": 63}, "interface": {"interface": 1}}


def build_window_rounds(window, segments, rounds=14):
    return "".join(
        f"{0.04 * index:.2f} > {seq}:{seq + 1000 * segments} split\n"
        f"{0.04 * index + 0.04:.2f} < ack {seq + 1000 * segments} win {window}\n"
        for index, seq in enumerate(range(1, 1000 * segments * rounds, 1000 * segments))
    )


@pytest.mark.parametrize("mirror", MIRRORS.values(), ids=list(MIRRORS))
@pytest.mark.parametrize("ip_ids", ["counted", "zero", "none"])
@pytest.mark.parametrize("timeline", [FAST_RETRANSMIT, TAIL_LOSS], ids=["fast", "last_segment"])
def test_capture_duplicates_are_removed_but_retransmissions_remain(timeline, ip_ids, mirror):
    replay = check_timeline(timeline, mirror=mirror, ip_ids=ip_ids, timestamps=False)
    assert (replay.capture.connections, replay.capture.duplicates) == (1, len(replay.lines) // 2)
    assert "more than once" in replay.capture.warnings[0]


@pytest.mark.parametrize("mirror", [None, {}], ids=["clean", "mirrored"])
def test_identical_duplicate_acks_are_not_capture_duplicates(mirror):
    assert (
        check_timeline(FAST_RETRANSMIT, sack=False, timestamps=False, ip_ids="zero", mirror=mirror)["duplicate_acks"]
        == 3
    )


@parametrize_setups()
@pytest.mark.parametrize("missed", [1, 3])
def test_acked_but_uncaptured_data_is_capture_loss(setup, missed):
    timeline = f"""{WARM_UP}
        0.041 > 10001:{10001 + 1000 * missed} split missed
        0.042 > {10001 + 1000 * missed}:15001 split
        0.083 < ack 15001       => capture_gap
    """
    replay = check_timeline(timeline, **setup)
    assert replay.get_metrics("bytes", "missed_bytes", "loss_rate") == (15000, 1000 * missed, 0)
    assert "capture_loss" in replay.findings


@parametrize_setups()
def test_retransmission_is_fast_despite_uncaptured_duplicate_ack(setup):
    check_timeline(FAST_RETRANSMIT.replace("0.043 < ack 1001", "0.043 < missed ack 1001"), sack=False, **setup)


def test_first_ack_of_midstream_capture_is_not_duplicate_or_capture_loss():
    timeline = """
        0.000 > 9001:10001
        0.001 < ack 5001 sack 6001:8001
        0.002 < ack 5001 sack 6001:9001     => duplicate_ack
        0.002 > 5001:6001                   => retransmit_fast
        0.042 < ack 10001
    """
    assert check_timeline(timeline, handshake=False)["missed_bytes"] == 0


@parametrize_setups()
def test_classification_is_unchanged_without_handshake(setup):
    timeline = f"""{WARM_UP}
        0.041 > 10001:11001 lost
        0.042 > 11001:14001 split
        0.083 < ack 10001 sack 11001:14001  => duplicate_ack
        0.083 > 10001:11001                 => retransmit_fast
        0.123 < ack 14001
    """
    replay = check_timeline(timeline, handshake=False, **setup)
    assert replay.get_metrics("handshake_seen", "from_server", "mss", "lost_segments") == (False, False, 1000, 1)


def test_window_with_unknown_scale_is_not_limit():
    replay = check_timeline(build_window_rounds(1096, 10), handshake=False)
    assert "window_scale_unknown" in replay.findings
    assert replay.get_metrics("window_scale", "rwnd_bytes", "receive_window_share") == (None, None, 0)
    assert replay["least_window_scale"] == 4  # 10,000 bytes need more than 1096 << 3


def test_user_window_scale_is_applied():
    replay = check_timeline(build_window_rounds(1096, 10), handshake=False, window_scale=7)
    assert replay.get_metrics("window_scale", "rwnd_bytes") == (7, 140_288)
    assert "window_scale_unknown" not in replay.findings


def test_negotiated_window_scale_overrides_user_scale():
    assert TimelineReplay(build_window_rounds(1096, 10), scale=5, window_scale=7)["window_scale"] == 5


def test_window_limit_is_detected_with_inferred_scale():
    replay = TimelineReplay(build_window_rounds(125, 16), handshake=False)
    assert replay.get_metrics("limit", "least_window_scale", "rwnd_bytes") == ("receive_window", 7, 16_000)


def test_data_only_capture_has_unknown_retransmission_trigger():
    replay = check_timeline(FAST_RETRANSMIT.replace("retransmit_fast", "retransmit_unknown"), only=">")
    assert replay.get_metrics("bytes", "limit", "congestion_control") == (5000, "undetermined", "unknown")
    assert replay["median_rtt_ms"] is None
    assert "one_direction" in replay.findings


def test_data_only_capture_detects_timeout_from_idle_time():
    timeline = "0 > 1:1001 psh\n0.3 > 1:1001 psh => retransmit_timeout\n0.9 > 1:1001 psh => retransmit_timeout"
    check_timeline(timeline, only=">")


def test_ack_only_capture_counts_bytes_without_capture_loss():
    replay = check_timeline(FAST_RETRANSMIT, only="<")
    assert replay.get_metrics("bytes", "duplicate_acks", "missed_bytes", "median_rtt_ms") == (5000, 3, 0, None)
    assert "one_direction" in replay.findings


@parametrize_setups(("sender", "middle"))
def test_an_offloaded_frame_counts_as_its_wire_segments(setup):
    timeline = """
        0.000 > 1:60001                                 => window_full
        0.040 < ack 10001 win 65000 sack 13001:60001    => duplicate_ack
        0.040 > 10001:13001                             => retransmit_fast
        0.080 < ack 60001
    """
    replay = check_timeline(timeline, **setup)
    assert replay.get_metrics("fast_resends", "transmissions", "offloaded_frames") == (3, 63, 2)
    assert replay["loss_rate"] == approx(3 / 63)


def test_coalesced_retransmission_matches_by_range():
    timeline = """
        0.000 > 1:101 psh lost
        0.001 > 101:301 psh lost
        0.300 > 1:401 psh           => retransmit_timeout
        0.340 < ack 401
    """
    replay = check_timeline(timeline, sack=False)
    assert replay.find_events("retransmit_timeout")[0].earlier_frame == replay.find_frame("0.000 >")
    assert replay.get_metrics("bytes", "missed_bytes") == (400, 0)


def test_a_stack_that_does_not_deduct_its_options_is_not_offloading():
    replay = check_timeline("0.000 > 1:1013\n0.001 > 1013:2025\n0.041 < ack 2025")
    assert replay.get_metrics("offloaded_frames", "transmissions", "mss") == (0, 2, 1012)


def test_offloaded_frames_use_ethernet_mtu_without_handshake():
    replay = check_timeline("0.000 > 1:14481\n0.040 < ack 14481", handshake=False)
    assert replay.get_metrics("mss", "transmissions") == (1448, 10)


@pytest.mark.parametrize("snap", [54, 68, 96])
@pytest.mark.parametrize("timeline", [FAST_RETRANSMIT, OUTAGE], ids=["fast", "timeout"])
def test_short_snap_length_keeps_classification_and_is_reported(timeline, snap):
    replay = check_timeline(timeline, snap=snap, scale=7)
    assert ("short_snap_length" in replay.findings) is (snap < 96)
    assert not replay.findings & {"no_sack", "no_window_scaling"}
    assert replay["min_rtt_ms"] == approx(40, abs=0.1)
