"""Ambiguous traffic that is easily misclassified."""

import io

import pytest
from pytest import approx

from tcpforensics.analysis.query import Query
from tcpforensics.pipeline.scan import Scan
from tests import packets as p
from tests.timeline import TimelineReplay, check_timeline, parametrize_setups

LOST_MESSAGE_TAIL = """
    0.000 > 1:1001
    0.000 > 1001:2001 psh
    0.000 > 2001:2101 psh lost
    0.040 < ack 2001
    0.280 > 2001:2101 psh    => retransmit_tail_probe
    0.320 < ack 2101
"""


@pytest.mark.parametrize("at", ["sender", "receiver"])
def test_timing_detects_tail_loss_without_ip_ids(at):
    assert check_timeline(LOST_MESSAGE_TAIL, at=at, ip_ids="none")["lost_segments"] == 1


def test_idle_time_unlike_rto_is_not_loss_without_ip_ids():
    timeline = """
        0.000 > 1:1001 psh
        0.040 < ack 1001
        0.700 > 1001:1101 psh
        0.740 < ack 1101
    """
    assert check_timeline(timeline, at="receiver", ip_ids="none")["lost_segments"] == 0


def test_uncaptured_retransmission_is_not_reordering():
    timeline = """
        0.000 > 1:9001 split
        0.040 < ack 9001
        0.040 > 9001:10001 lost
        0.041 > 10001:13001 split
        0.081 < ack 9001 sack 10001:13001
        0.081 > 9001:10001 missed
        0.082 > 13001:14001
        0.121 < ack 13001
        0.122 < ack 14001
    """
    assert TimelineReplay(timeline).get_metrics("reordered_segments", "lost_segments") == (0, 1)


def test_syn_retransmitted_after_reset_of_old_connection_is_same_connection():
    timeline = """
        0.000 > syn
        0.040 < seq 90000000 ack 500
        0.040 > seq 500 rst
        1.000 > syn seq 0
        1.040 < syn seq 0 ack 1 isn 1500000000
        1.040 > 1:1001 ack 1 psh
        1.080 < ack 1001
    """
    replay = TimelineReplay(timeline, handshake=False)
    assert (replay.capture.connections, replay["bytes"], replay["handshake_completed"]) == (1, 1000, True)


def test_zero_window_before_first_captured_data_is_receiver_limited():
    timeline = """
        0.000 < ack 1 win 2000
        0.001 < ack 2001 win 0
        0.900 < ack 2001 win 8000
        0.900 > 2001:3001
        0.940 < ack 3001
    """
    replay = TimelineReplay(timeline, handshake=False, window_scale=0)
    assert (replay.flow.limit, replay["zero_window_s"]) == ("receiver_application", approx(0.9, abs=0.01))


def build_full_receiver_timeline(cycles):
    """Build a timeline with a 2,500-byte window, in which the receiver delays each ACK until a tail loss probe."""
    lines, seq = ["0.000 > 1:1001", "0.040 < ack 1001 win 2500"], 1001
    for cycle in range(cycles):
        start, end = 0.04 + 0.14 * cycle, seq + 2500
        lines += [f"{start:.3f} > {seq}:{end} psh", f"{start + 0.1:.3f} > {end - 500}:{end}"]
        lines.append(f"{start + 0.14:.3f} < ack {end} sack {end - 500}:{end} win 2500")
        seq = end
    return "\n".join(lines)


def test_tail_probes_to_full_receiver_are_not_timeouts_and_keep_mss():
    replay = TimelineReplay(build_full_receiver_timeline(8))
    assert (replay.flow.limit, replay["mss"], replay["lost_segments"]) == ("receiver_application", 1000, 0)


def test_an_ecn_echo_that_lasts_until_cwr_is_one_reduction():
    sent = [f"{0.04 * n:.2f} > {1000 * n + 1}:{1000 * n + 1001}" for n in range(4)]
    echoed = [f"{0.04 * n + 0.04:.2f} < ack {1000 * n + 1001} ece" for n in range(4)]
    lines = [line for pair in zip(sent, echoed, strict=True) for line in pair]
    timeline = "\n".join([*lines, "0.16 > 4001:5001 cwr", "0.20 < ack 5001"])
    assert TimelineReplay(timeline, ecn=True)["ecn_reductions"] == 1


def test_retransmission_after_finalization_opens_no_connection():
    def build_packets(port):
        ends = {"sport": port}, {"sport": 80, "dport": port}
        return [
            p.build_ip(p.build_tcp(100, seq=1, ack=1, flags=0x11, dport=80, **ends[0])),
            p.build_ip(p.build_tcp(0, seq=1, ack=102, flags=0x11, **ends[1]), src=p.SERVER, dst=p.CLIENT),
            p.build_ip(p.build_tcp(0, seq=102, ack=2, flags=0x10, dport=80, **ends[0])),
        ]

    packets = [packet for port in range(10_000, 12_300) for packet in build_packets(port)] + build_packets(10_000)[:1]
    frames = [p.build_frame(p.build_ethernet(packet), time=n * 10**6) for n, packet in enumerate(packets)]
    assert Scan([io.BytesIO(p.build_pcap(frames))], Query(), lambda flow: None).run().connections == 2300


def test_skipped_ip_ids_are_not_loss_before_timer_expiry():
    timeline = """
        0.000 > 1:12001 split
        0.001 > 12001:12101 psh
        0.041 < ack 12101
        0.130 > 12101:12401 psh id 118
        0.170 < ack 12401
    """
    assert check_timeline(timeline)["lost_segments"] == 0


def test_an_ack_that_is_lost_after_the_capture_does_not_start_the_timer():
    timeline = """
        0.000 > 1:10001 split
        0.040 < ack 10001
        0.040 > 10001:11001
        0.041 > 11001:12001 lost
        0.080 < ack 11001 lost
        0.125 > 11001:12001 lost
        0.370 > 10001:11001
        0.410 < ack 11001 sack 10001:11001
        0.410 > 11001:12001
        0.450 < ack 12001
    """
    labels = [
        event.name for event in TimelineReplay(timeline, at="receiver").events if event.name.startswith("retransmit")
    ]
    assert labels[1:] == ["retransmit_after_timeout"]


def test_uncaptured_transactions_are_not_tail_loss():
    lines = []
    for index in range(16):
        missed = "missed" if 10 <= index < 14 else ""
        lines.append(f"{0.04 * index:.2f} > {100 * index + 1}:{100 * index + 101} ack {20 * index + 1} psh {missed}")
        lines.append(
            f"{0.04 * index + 0.04:.2f} < {20 * index + 1}:{20 * index + 21} ack {100 * index + 101} psh {missed}"
        )
    lines.insert(21, "0.41 > ack 201 missed")
    assert TimelineReplay("\n".join(lines)).get_metrics("resends", "lost_segments") == (0, 0)


def test_idle_after_uncaptured_message_tail_is_not_timeout():
    timeline = """
        0.000 > 1:1001
        0.001 > 1001:1101 psh missed
        0.041 < ack 1101
        0.400 > 1101:2101 psh
        0.440 < ack 2101
    """
    assert TimelineReplay(timeline, ip_ids="none").get_metrics("resends", "lost_segments") == (0, 0)


@parametrize_setups(("middle", "receiver"), timestamps=(True,), ip_ids=("counted",))
def test_tail_probe_is_detected_with_few_ip_id_samples(setup):
    timeline = """
        0.000 > 1:3001 split
        0.001 > 3001:3501 psh missed lost
        0.040 < ack 3001
        0.290 > 3001:3501 psh       => retransmit_tail_probe
        0.330 < ack 3501
    """
    assert check_timeline(timeline, **setup)["lost_segments"] == 1


LOSS_AFTER_IDLE = """
    0.000 > 1:{end}001 split
    0.001 > {end}001:{end}101 psh
    0.041 < ack {end}101
    20.00 > {end}101:{end}201 psh missed lost
    20.29 > {end}101:{end}201 psh {label}
    20.33 < ack {end}201
"""


def test_loss_after_long_idle_attributes_only_one_rto_to_timeouts():
    replay = check_timeline(LOSS_AFTER_IDLE.format(end=10, label="=> retransmit_tail_probe"), at="middle")
    durations = [span.end - span.start for span in replay.flow.timeline if span.cause == "timeouts"]
    assert durations == [approx(0.25, abs=0.06)]


@pytest.mark.parametrize(("end", "timestamps"), [(3, True), (10, False)], ids=["few IDs", "no timestamps"])
def test_ip_id_skipped_during_long_idle_may_belong_to_another_connection(end, timestamps):
    timeline = LOSS_AFTER_IDLE.format(end=end, label="")
    assert check_timeline(timeline, at="middle", timestamps=timestamps)["lost_segments"] == 0


def test_burst_after_path_stall_is_fast_retransmission_then_timeout():
    timeline = """
        0.000 > 1:1001 lost
        0.001 > 1001:5001 split
        0.042 < ack 1 sack 1001:2001    => duplicate_ack
        0.043 < ack 1 sack 1001:3001    => duplicate_ack
        0.044 < ack 1 sack 1001:5001    => duplicate_ack
        0.044 > 5001:6001 late 0.6
        0.045 > 1:1001 late 0.5992      => retransmit_fast
        0.300 > 1:1001 late 0.3444      => retransmit_timeout needless
        0.685 < ack 6001
        0.686 < ack 6001 sack 1:1001
    """
    check_timeline(timeline, at="receiver", timestamps=False)


def test_unsacked_gap_retransmitted_after_partial_ack_is_fast():
    timeline = """
        0.000 > 1:1001 missed lost
        0.001 > 1001:4001 split
        0.002 > 4001:5001 missed lost
        0.042 < ack 1 sack 1001:4001      => duplicate_ack
        0.052 > 1:1001                    => retransmit_fast
        0.060 > 5001:6001
        0.092 < ack 4001
        0.092 > 4001:5001                 => retransmit_fast
        0.100 < ack 4001 sack 5001:6001   => duplicate_ack
        0.132 < ack 6001
    """
    check_timeline(timeline, at="middle", ip_ids="none")


def test_retransmission_with_tail_probe_outstanding_is_timeout():
    timeline = """
        0.000 > 1:1001
        0.000 > 1001:1501 psh lost
        0.090 > 1001:1501 psh lost      => retransmit_tail_probe
        0.100 < ack 1001
        0.350 > 1001:1501 psh           => retransmit_timeout
        0.390 < ack 1501
    """
    check_timeline(timeline)


@pytest.mark.parametrize("timestamps", [True, False])
def test_message_tail_after_two_rtts_is_tail_probe_without_ip_ids(timestamps):
    timeline = """
        0.000 > 1:2001 split
        0.040 < ack 2001
        0.040 > 2001:3001
        0.040 > 3001:3501 psh lost
        0.125 > 3001:3501 psh       => retransmit_tail_probe
        0.165 < ack 3501
    """
    assert check_timeline(timeline, at="receiver", ip_ids="none", timestamps=timestamps)["lost_segments"] == 1
