"""RTT samples, the RFC 6298 estimator, and capture clock errors."""

import math

import pytest
from pytest import approx

from tcpforensics.tracking.timing import CaptureTimeBase, HalfRtt
from tests.timeline import TimelineReplay, check_timeline, parametrize_setups
from tests.tracking.test_retransmissions import FAST_RETRANSMIT


def build_lock_step_timeline(rounds, start=0.0, queue=0.0, first=0):
    """Build `rounds` rounds of two segments and one ACK, which triggers the next two."""
    rtt = 0.04 + queue
    return "".join(
        f"{start + index * rtt:.4f} > {seq}:{seq + 2000} split late {queue}\n"
        f"{start + (index + 1) * rtt:.4f} < ack {seq + 2000}\n"
        for index, seq in enumerate(range(first + 1, first + 2000 * rounds, 2000))
    )


@parametrize_setups()
def test_rtt_covers_full_path_at_every_capture_point(setup):
    replay = check_timeline(build_lock_step_timeline(8), **setup)
    assert replay.get_metrics("min_rtt_ms", "median_rtt_ms", "handshake_rtt_ms") == approx((40, 40, 40), abs=0.1)
    assert replay["capture_point"] == setup["at"].replace("lab", "middle")


@pytest.mark.parametrize(("at", "behind"), [("sender", 0), ("middle", 20), ("receiver", 40)])
def test_tsecr_locates_capture_point_without_handshake(at, behind):
    replay = check_timeline(build_lock_step_timeline(8), at=at, handshake=False)
    assert replay.get_metrics("min_rtt_ms", "rtt_to_sender_ms") == approx((40, behind), abs=0.1)
    assert replay["capture_point"] == at


@pytest.mark.parametrize(("samples", "rto"), [(1, 300), (2, 272.5), (3, 452.2), (4, 386.0)])
def test_rto_matches_course_example(samples, rto):
    """Samples of 100 (the handshake), 120, 300 and 110 ms."""
    lines = """
        0.000 > syn
        0.100 < syn ack 1
        0.100 > 1:1001
        0.220 < ack 1001
        0.220 > 1001:2001
        0.520 < ack 2001
        0.520 > 2001:3001
        0.630 < ack 3001
    """.splitlines()
    replay = TimelineReplay("\n".join(lines[: 2 * samples + 1 + (samples == 1)]), handshake=False)
    assert replay["rfc_rto_ms"] == approx(rto, abs=0.06)
    assert replay["rto_ms"] == approx(replay["srtt_ms"] + max(4 * replay["rttvar_ms"], 200))


@pytest.mark.parametrize(("timestamps", "samples", "longest"), [(False, 1, 40), (True, 2, 55)])
def test_retransmitted_segment_gives_rtt_sample_only_with_timestamps(timestamps, samples, longest):
    """Karn's rule, RFC 6298 §3."""
    timeline = """
        0.000 > 1:1001 psh lost
        1.000 > 1:1001 psh late 0.015   => retransmit_timeout
        1.055 < ack 1001
    """
    replay = check_timeline(timeline, timestamps=timestamps)
    assert replay.get_metrics("rtt_samples", "max_rtt_ms") == approx((samples, longest), abs=0.1)


@parametrize_setups()
def test_ack_that_ends_recovery_gives_no_rtt_sample_for_data_after_hole(setup):
    assert TimelineReplay(FAST_RETRANSMIT, sack=False, **setup)["max_rtt_ms"] == approx(40, abs=1.5)


@pytest.mark.parametrize("at", ["sender", "middle", "receiver"])
@pytest.mark.parametrize("tick", [0.001, 0.01, 0.5])
def test_a_stack_that_never_echoes_pure_acks_has_ordinary_rtts(at, tick):
    replay = check_timeline(build_lock_step_timeline(40), at=at, echoes_acks=False, tick=tick)
    assert replay["typical_flight_bytes"] == 2000
    assert replay.get_metrics("median_rtt_ms", "max_rtt_ms") == approx((40, 40), abs=1.5)


@pytest.mark.parametrize("overtaken", [False, True])
def test_timestamps_reveal_upstream_queue_despite_reordering(overtaken):
    reordering = f"""
        0.200 > 10001:11001 late {0.05 * overtaken}
        0.200 > 11001:12001
        0.240 < ack {"10001 sack 11001:12001" if overtaken else "12001"}
        0.242 > 12001:13001
        0.282 < ack {"10001 sack 11001:13001" if overtaken else "13001"}
    """
    timeline = (
        build_lock_step_timeline(5)
        + reordering
        + "0.290 < ack 13001\n" * overtaken
        + build_lock_step_timeline(20, 0.29, 0.03, 13000)
    )
    assert TimelineReplay(timeline, at="receiver").get_metrics("min_rtt_ms", "median_rtt_ms") == approx(
        (40, 70), abs=1.5
    )


@pytest.mark.parametrize("step", [0.03, 0.5, 3600])
def test_backward_clock_step_does_not_shorten_rtt(step):
    timeline = "".join(
        f"{index / 100:.3f} > {seq}:{seq + 1000}\n{index / 100 + 0.04:.3f} < ack {seq + 1000}\n"
        for index, seq in enumerate(range(1, 30_000, 1000))
    )
    replay = check_timeline(timeline, clock=lambda time: time - step * (time > 0.155))
    assert replay["min_rtt_ms"] == approx(40, abs=0.1)
    assert min(replay.flow.shares.values()) > 0
    assert step < 0.1 or "steps back" in replay.capture.warnings[0]


@pytest.mark.parametrize("tick", [0.001, 0.01])
def test_coarse_clock_keeps_classification_and_is_reported(tick):
    replay = check_timeline(
        FAST_RETRANSMIT + build_lock_step_timeline(8, 0.084, first=5000),
        clock=lambda time: math.floor(time / tick + 1e-6) * tick,
    )
    assert replay["min_rtt_ms"] == approx(40, abs=1000 * tick)
    assert "clock ticks" in replay.capture.warnings[0]


@pytest.mark.parametrize("timestamps", [True, False])
def test_ack_captured_before_its_data_is_not_gap_or_retransmission(timestamps):
    timeline = """
        0.0000 > 1:1001
        0.0398 < ack 1001
        0.0400 > 1001:2001
        0.0798 < ack 2001
        0.0800 > 2001:3001 psh
        0.1198 < ack 3001
    """
    replay = check_timeline(timeline, at="receiver", timestamps=timestamps)
    assert replay.find_frame("0.0798 <") < replay.find_frame("0.0400 >")
    assert replay.get_metrics("missed_bytes", "min_rtt_ms") == approx((0, 40), abs=0.5)


def test_backward_timestamp_invalidates_only_its_own_connections_samples():
    clock = CaptureTimeBase()
    stepped, other = HalfRtt(clock), HalfRtt(clock)
    stepped.record_backward_step(1.02, 1.01)
    assert (stepped.add_sample(1.0, 1.04), other.add_sample(1.0, 1.04)) == (False, True)
