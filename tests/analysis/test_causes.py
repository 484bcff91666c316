"""Checks the cause to which each kind of wait and round trip is attributed."""

from random import Random

import pytest
from pytest import approx

from tests.timeline import RULES, TimelineReplay

RTT_S = 0.04


def build_rounds(flight_segments):
    """Return a timeline in which each flight is sent on the single ACK of the previous one."""
    lines, seq = [], 1
    for index, segments in enumerate(flight_segments):
        time, end = index * (RTT_S + 0.0005), seq + 1000 * segments
        lines += [f"{time:.5f} > {seq}:{end} split", f"{time + RTT_S + 0.0004:.5f} < ack {end}"]
        seq = end
    return "\n".join(lines)


def test_timeout_after_the_message_was_acknowledged_costs_no_time():
    text = "0 > 1:501 psh\n0.040 < ack 501 lost\n0.300 > 1:501 psh\n0.340 < ack 501"
    assert TimelineReplay(text, at="receiver")["timeouts_share"] == 0


def test_timeout_that_holds_back_further_data_costs_time():
    text = "0 > 1:1001\n0.040 < ack 1001 lost\n0.300 > 1:1001\n0.340 < ack 1001\n0.340 > 1001:2001\n0.380 < ack 2001"
    assert TimelineReplay(text, at="receiver")["limit"] == "timeouts"


def test_full_segments_that_wait_for_a_delayed_ack():
    lines = []
    for index in range(5):
        time, seq = index * 0.2401, 1 + index * 2500
        lines += [f"{time:.4f} > {seq}:{seq + 2500} split", f"{time + 0.04:.4f} < ack {seq + 2000}"]
        lines.append(f"{time + 0.24:.4f} < ack {seq + 2500}")
    assert TimelineReplay("\n".join(lines)).get_metrics("limit", "nagle_stalls") == ("nagle_delayed_ack", 4)


def test_burst_that_waits_in_its_own_queue_measures_the_link():
    lines = []
    for index in range(12):
        time, seq = index * 0.4001, 1 + index * 8000
        lines.append(f"{time:.4f} > {seq}:{seq + 8000} split")
        lines += [f"{time + 0.1 * n:.4f} < ack {seq + 2000 * n} late {0.1 * n - 0.04:.2f}" for n in range(1, 5)]
    replay = TimelineReplay("\n".join(lines))
    assert replay.get_metrics("limit", "available_bps") == ("bottleneck_bandwidth", approx(160_000, rel=0.01))


@pytest.mark.parametrize(
    ("flight_segments", "expected"),
    [
        ([10, 20, 42, 45], "slow_start"),
        ([15, 30, *[60] * 5], "receive_window"),
        ([2] * 20, "send_buffer"),
        ([2, 4, 8, *[16] * 30], "send_buffer"),
        ([2, 4, *range(8, 20), *[20] * 30], "undetermined"),
    ],
    ids=["window-never-full", "window-full", "two-segment-buffer", "buffer", "delay-based"],
)
def test_limit_of_a_lossless_transfer(flight_segments, expected):
    replay = TimelineReplay(build_rounds(flight_segments))
    assert replay["limit"] == expected
    assert expected != "send_buffer" or replay["confidence"] == "medium"


def test_first_flight_with_a_short_header_segment_is_slow_start():
    text = "0 > 1:501 psh\n0 > 501:9501 split\n0.040 < ack 501\n0.0402 < ack 9501\n0.0402 > 9501:29501 split"
    assert TimelineReplay(text + "\n0.081 < ack 29501")["sender_application_share"] == 0


def test_retracted_window_is_the_receivers_time():
    replay = TimelineReplay("""
        0.000 > 1:2001 split
        0.040 < ack 1 win 0
        0.300 > 1:1001
        0.340 < ack 1 win 0
        1.000 < ack 1 win 60000
        1.000 > 1:2001 split
        1.040 < ack 2001
    """)
    assert replay.get_metrics("limit", "timeouts_share", "loss_rate") == ("receiver_application", 0, 0)


def test_constant_window_under_one_segment_is_a_window_limit():
    lines = ["0 > 1:1001", "0.04 < ack 1001 win 400"]
    for index in range(1, 6):
        seq = 601 + 400 * index
        lines += [f"{0.3 * index:.2f} > {seq}:{seq + 400} psh", f"{0.3 * index + 0.04:.2f} < ack {seq + 400}"]
    assert TimelineReplay("\n".join(lines)).get_metrics("limit", "zero_window_s") == ("receive_window", 0)


@pytest.mark.parametrize(("delivers_first_frame", "expected"), [(False, "mtu_black_hole"), (True, "timeouts")])
def test_coalesced_frames_that_never_arrive(delivers_first_frame, expected):
    lines = ["0 > 1:2001", "0.04 < ack 2001"] * delivers_first_frame
    for index in range(8):
        time, seq = 0.05 + 0.4 * index, 1 + 2000 * (index + delivers_first_frame)
        lines += [f"{time:.2f} > {seq}:{seq + 2000} lost", f"{time + 0.31:.2f} > {seq}:{seq + 1000}"]
        lines += [f"{time + 0.35:.2f} < ack {seq + 1000}", f"{time + 0.35:.2f} > {seq + 1000}:{seq + 2000}"]
        lines.append(f"{time + 0.39:.2f} < ack {seq + 2000}")
    assert TimelineReplay("\n".join(lines))["limit"] == expected


@pytest.mark.parametrize(("length", "expected"), [(24, "slow_start"), (900, "sender_application")])
def test_pause_before_a_closing_message_is_idle(length, expected):
    text = f"{build_rounds([4, 8, 16])}\n4.00 > 28001:{28001 + length} psh\n4.04 < ack {28001 + length}"
    assert TimelineReplay(text)["limit"] == expected


def test_mostly_missed_flow_is_undetermined():
    text = "0 > 1:1001\n0.001 > 1001:40001 split missed\n0.04 < ack 40001\n0.04 > 40001:41001\n0.08 < ack 41001"
    assert TimelineReplay(text).get_metrics("limit", "peak_bps") == ("undetermined", None)


def test_capture_without_pure_acks_has_no_median_rtt():
    lines = [f"{index * 0.02:.2f} > {1 + index * 1000}:{1001 + index * 1000}" for index in range(55)]
    replay = TimelineReplay("\n".join([*lines, "3 < 1:21 ack 55001"]))
    assert replay.get_metrics("limit", "median_rtt_ms") == ("undetermined", None)
    assert "acks_missing" in replay.findings


def test_late_acks_of_small_messages_are_not_bufferbloat():
    lines = [f"{10 * n} > {1 + 20 * n}:{21 + 20 * n} psh\n{10 * n + 0.4} < ack {21 + 20 * n}" for n in range(6)]
    assert "bufferbloat" not in TimelineReplay("\n".join(lines)).findings


def test_flight_size_is_sampled_over_the_whole_flow():
    assert TimelineReplay(build_rounds([1] * 1100 + [2] * 1300))["typical_flight_bytes"] == 2000


@pytest.mark.parametrize("drops_tails", [True, False])
def test_shared_policer_is_told_from_random_loss_by_its_position_in_a_burst(drops_tails):
    """The flights and the times between losses vary, as under a bucket that other flows drain too."""
    random, lines, time, seq = Random(1), [], 0.0, 1
    for _ in range(30):
        segments = random.randint(5, 12)
        lost = seq + 1000 * (segments - 1 if drops_tails else random.randrange(segments))
        end = seq + 1000 * segments
        lines += [f"{time:.4f} > {n}:{n + 1000}" + " lost" * (n == lost) for n in range(seq, end, 1000)]
        lines += [f"{time + 0.01:.4f} > {end}:{end + 3000} split"]
        lines += [f"{time + 0.0501:.4f} < ack {lost} sack {lost + 1000}:{end + 3000}"]
        lines += [f"{time + 0.0502:.4f} > {lost}:{lost + 1000}", f"{time + 0.0902:.4f} < ack {end + 3000}"]
        time, seq = time + 0.0903, end + 3000
        for _ in range(random.randint(0, 4)):
            lines += [f"{time:.4f} > {seq}:{seq + 2000} split", f"{time + 0.0401:.4f} < ack {seq + 2000}"]
            time, seq = time + 0.0402, seq + 2000
    assert TimelineReplay("\n".join(lines))["policed"] is drops_tails


def test_syn_ack_repeated_to_an_idle_client_costs_no_time():
    replay = TimelineReplay("1.0 < syn ack 1\n1.0 > ack 1\n2.0 > 1:101 psh\n2.04 < ack 101")
    assert replay.get_metrics("handshake_resends", "handshake_wait_s") == (1, 0)
    assert "syn_resends" not in replay.findings


@pytest.mark.parametrize(("ttl", "expected", "unexpected"), [(64, "tcp_rmem", "netsh"), (120, "netsh", "tcp_rmem")])
def test_advice_fits_the_receivers_system(ttl, expected, unexpected):
    flow = TimelineReplay(build_rounds([15, 30, *[60] * 6])).flow
    flow.peer.ttl, flow.peer.advertised_window_scale = ttl, 7
    fix = RULES.diagnose_flow(flow).verdict.fix
    assert expected in fix and unexpected not in fix


def test_advised_buffer_is_one_that_the_kernel_accepts():
    replay = TimelineReplay(build_rounds([2, 4]))
    link = replay.flow.attribution.link
    link.rate, link.is_exact = 1e12, True
    assert replay.get_metrics("needed_buffer_bytes", "target_bps") == (2**31 - 1, approx(8 * 2**30 / RTT_S, rel=0.02))


@pytest.mark.parametrize(("is_shared", "expected"), [(False, approx(2.13e6, rel=0.02)), (True, None)])
def test_steady_share_of_a_link_is_not_its_rate(is_shared, expected):
    """Both flows get 250 segments/s through a standing queue. On the shared link, they leave it in adjacent pairs."""
    ack_times = [0.08 + 0.004 * index - 0.002 * (is_shared and index % 2) for index in range(300)]
    lines = []
    for index, ack_time in enumerate(ack_times):
        send_time, seq = ack_times[index - 20] if index >= 20 else index * 1e-4, 1 + 1000 * index
        lines.append(f"{send_time + 1e-5:.5f} > {seq}:{seq + 1000} late {ack_time - send_time - RTT_S - 1e-5:.5f}")
        lines.append(f"{ack_time:.5f} < ack {seq + 1000}")
    replay = TimelineReplay("\n".join(lines))
    assert replay.flow.attribution.link.is_exact
    assert replay["bottleneck_bps"] == expected
