import io
from functools import cache

import pytest

from benchmarks import impairments, pcap
from tcpforensics.analysis.query import Query
from tcpforensics.tools.locate.comparison import locate_losses
from tcpforensics.tools.locate.field_changes import FieldChange
from tcpforensics.tools.locate.indexed_capture import index_capture
from tests import middleboxes as boxes
from tests import packets as p
from tests.commands import (
    CONNECTION_FAILED_PCAP,
    PACKET_LOSS_PCAP,
    SAMPLES,
    SLOW_START_PCAP,
    build_upload,
    build_uploads,
    get_error_line,
    run_cli,
    run_json,
)

RECEIVER_CAPTURE = SAMPLES / "packet_loss_receiver.pcap.gz"
DROP_COUNT, SEGMENT_COUNT, RTT_MS = 32, 1209, 65  # ground truth from the testbed


@cache
def load_records(path):
    return list(pcap.read_records(pcap.load_capture(path)))


def compare_captures(*captures):
    files = [capture if isinstance(capture, bytes) else pcap.encode_capture(capture) for capture in captures]
    return locate_losses(*(index_capture([io.BytesIO(file)], Query()) for file in files))


def keep_records(records):
    return records


def strip_handshake(records):
    return list(impairments.remove_handshakes(records))


def rewrite_seq_and_timestamps(records):
    return boxes.shift_counters(boxes.shift_counters(records, "seq"), "clock")


@pytest.mark.parametrize(("order", "upstream"), [(1, "A"), (-1, "B")])
def test_result_is_independent_of_capture_order(order, upstream):
    (flow,) = run_json("locate", *[PACKET_LOSS_PCAP, RECEIVER_CAPTURE][::order])["flows"]
    assert (flow["lost_before"], flow["lost_between"], flow["lost_after"]) == (0, DROP_COUNT, 0)
    assert (flow["upstream"], flow["segments"], flow["changes"]) == (upstream, SEGMENT_COUNT, [])
    assert flow["rtt_between_ms"] == pytest.approx(RTT_MS, abs=1)


@pytest.mark.parametrize(
    ("at_sender", "at_receiver", "evidence"),
    [
        (keep_records, boxes.apply_nat, "sequence_numbers"),
        (keep_records, boxes.apply_firewall, "timestamps"),
        (keep_records, boxes.apply_scrubber, "shape"),
        (keep_records, impairments.coalesce_segments, "sequence_numbers"),
        (impairments.coalesce_segments, keep_records, "sequence_numbers"),
        (impairments.duplicate_frames, keep_records, "sequence_numbers"),
        (impairments.force_wraparound, impairments.force_wraparound, "sequence_numbers"),
        (impairments.keep_one_direction, impairments.keep_one_direction, "sequence_numbers"),
        (keep_records, lambda records: list(impairments.drop_frames(records, 0.05)), "sequence_numbers"),
        (strip_handshake, lambda records: boxes.apply_firewall(strip_handshake(records)), "timestamps"),
        (strip_handshake, lambda records: rewrite_seq_and_timestamps(strip_handshake(records)), "ip_ids"),
    ],
)
def test_loss_count_is_unchanged_by_impairments(at_sender, at_receiver, evidence):
    (flow,) = compare_captures(
        boxes.skew_clock(at_receiver(load_records(RECEIVER_CAPTURE))), at_sender(load_records(PACKET_LOSS_PCAP))
    ).flows
    assert (flow.upstream, flow.lost_between, flow.matched_by) == ("B", DROP_COUNT, evidence)


@pytest.mark.parametrize("burst", [4, 16, 48])
@pytest.mark.parametrize("shift", [1 << 20, 77_777_777, 3_000_000_000])
def test_timestamps_shared_by_burst_give_correct_seq_offset(burst, shift):
    def build_capture(first_seq, first_id):
        packets = (
            p.build_ip(
                p.build_tcp(1000, seq=first_seq + 1000 * n, options=p.build_timestamps(1 + n // burst, 1)),
                ip_id=first_id + n,
            )
            for n in range(1500)
        )
        return p.build_pcap(
            p.build_frame(p.build_ethernet(packet), time=p.START_TIME_NS + n * 10**5, snaplen=96)
            for n, packet in enumerate(packets)
        )

    (flow,) = compare_captures(build_capture(1, 1), build_capture(shift, shift)).flows
    assert (flow.matched_by, flow.missed_by_capture, flow.undecided, flow.lost_between) == ("timestamps", 0, 0, 0)


def test_clock_offset_and_drift_are_measured_and_compensated():
    baseline = compare_captures(load_records(PACKET_LOSS_PCAP), load_records(RECEIVER_CAPTURE)).flows[0]
    result = compare_captures(
        load_records(PACKET_LOSS_PCAP), boxes.skew_clock(load_records(RECEIVER_CAPTURE), seconds=3600, ppm=-400)
    )
    assert result.clock_offset_s == pytest.approx(3600, abs=0.002)
    assert result.clock_drift_ppm == pytest.approx(-400, abs=20)
    assert result.flows[0].rtt_between_ms == pytest.approx(baseline.rtt_between_ms, abs=0.1)
    assert result.flows[0].queue_p95_ms == pytest.approx(baseline.queue_p95_ms, abs=0.1)


def test_forward_clock_step_invalidates_delays_but_not_loss_count():
    (flow,) = compare_captures(
        impairments.step_clock_back(load_records(RECEIVER_CAPTURE), -3_000_000), load_records(PACKET_LOSS_PCAP)
    ).flows
    assert (flow.upstream, flow.lost_between, flow.rtt_between_ms, flow.queue_max_ms) == ("B", DROP_COUNT, None, None)


def test_capture_order_is_inferred_from_microsecond_delays():
    data, acks = (impairments.keep_one_direction(load_records(SLOW_START_PCAP), data) for data in (True, False))
    downstream = sorted([*impairments.shift_time(data, 30), *impairments.shift_time(acks, -30)])
    (flow,) = compare_captures(boxes.skew_clock(downstream, ppm=0), load_records(SLOW_START_PCAP)).flows
    assert (flow.upstream, flow.rtt_between_ms) == ("B", pytest.approx(0.06, abs=0.005))


def test_handshake_gives_base_delay_when_all_data_is_queued():
    data, acks = (impairments.keep_one_direction(load_records(SLOW_START_PCAP), data) for data in (True, False))
    downstream = sorted([*impairments.shift_time(data[:1], 1000), *impairments.shift_time(data[1:], 6000), *acks])
    (flow,) = compare_captures(load_records(SLOW_START_PCAP), downstream).flows
    assert (flow.rtt_between_ms, flow.queue_median_ms) == pytest.approx((1, 5), abs=0.1)


def test_capture_drops_are_not_counted_as_loss():
    (flow,) = compare_captures(
        load_records(SLOW_START_PCAP), impairments.drop_frames(load_records(SLOW_START_PCAP), 0.1)
    ).flows
    assert flow.lost_between == 0


def test_segments_outside_capture_interval_are_not_counted_as_loss():
    records = load_records(RECEIVER_CAPTURE)
    head, middle, tail = (
        compare_captures(load_records(PACKET_LOSS_PCAP), part).flows[0]
        for part in (records[:600], records[600:1200], records[1200:])
    )
    assert DROP_COUNT - 3 <= head.lost_between + middle.lost_between + tail.lost_between <= DROP_COUNT
    assert middle.undecided > SEGMENT_COUNT / 2
    assert middle.missed_by_capture == 0


def test_black_hole_is_located_when_downstream_capture_ends_early():
    upstream = load_records(SAMPLES / "mtu_black_hole.pcap.gz")
    large_records = [record for record in upstream if record.size > 1490]
    (flow,) = compare_captures(
        upstream, [record for record in upstream[: upstream.index(large_records[0])] if record not in large_records]
    ).flows
    assert flow.lost_between == len(large_records)


def test_middlebox_header_changes_are_reported():
    downstream = boxes.set_syn_option(load_records(RECEIVER_CAPTURE), boxes.SACK_PERMITTED, None)
    downstream = boxes.set_syn_option(
        boxes.set_syn_option(downstream, boxes.WINDOW_SCALE, None), boxes.MSS, (1460).to_bytes(2)
    )
    upstream = boxes.set_syn_option(load_records(PACKET_LOSS_PCAP), boxes.MSS, (8960).to_bytes(2))
    (flow,) = compare_captures(upstream, map(impairments.forward_one_hop, boxes.apply_firewall(downstream))).flows
    sender_changes = {change.name: change for change in flow.changes if change.role == "sender"}
    assert sender_changes.keys() >= {"address", "sequence_numbers", "ip_id", "window_scale"}
    assert (sender_changes["mss"], sender_changes["sack"]) == (
        FieldChange("mss", "sender", 8960, 1460),
        FieldChange("sack", "sender", True, False),
    )
    assert flow.hops == 1


def create_ecn_editor(ecn, flags):
    def edit_frame(frame, headers):
        frame[15] |= ecn if headers.length else 0
        frame[headers.tcp_offset + 13] |= flags if headers.flags & pcap.SYN else 0

    return edit_frame


def test_ecn_bleaching_and_ce_marks_are_reported():
    upstream = boxes.rewrite_frames(load_records(PACKET_LOSS_PCAP), create_ecn_editor(2, 0x40))
    cleared, congested = (
        compare_captures(upstream, downstream).flows[0]
        for downstream in (
            load_records(RECEIVER_CAPTURE),
            boxes.rewrite_frames(load_records(RECEIVER_CAPTURE), create_ecn_editor(3, 0x40)),
        )
    )
    assert {change.name for change in cleared.changes if change.role == "sender"} == {"ecn", "ecn_bits"}
    assert (congested.changes, congested.ecn_marks > 1000) == ([], True)


def test_connections_are_matched_and_unmatched_streams_listed():
    downstream = p.build_pcap(
        [
            *build_upload(200, port=40001, start=p.START_TIME_NS + p.NS_PER_SECOND),
            *build_upload(300, port=40002, start=p.START_TIME_NS + 2 * p.NS_PER_SECOND),
        ]
    )
    result = compare_captures(build_uploads(100, 200, 300), downstream)
    assert [(flow.bytes, flow.stream_a, flow.stream_b) for flow in result.flows] == [(300, 2, 1), (200, 1, 0)]
    assert (result.only_in_a, result.only_in_b) == ([0], [])


def test_a_connection_without_data_is_listed():
    (flow,) = run_json("locate", CONNECTION_FAILED_PCAP, CONNECTION_FAILED_PCAP)["flows"]
    assert (flow["segments"], flow["lost_between"], flow["upstream"]) == (0, 0, None)


def test_text_output_has_path_diagram():
    output = run_cli("locate", "-", PACKET_LOSS_PCAP, stdin=RECEIVER_CAPTURE.read_bytes()).stdout
    assert "sender ──0 lost──▶ B ──32 lost──▶ A ──0 lost──▶ receiver" in output


@pytest.mark.parametrize(
    ("captures", "cause"),
    [
        ((PACKET_LOSS_PCAP, SLOW_START_PCAP), "no connection in common"),
        ((SAMPLES / "lab" / "part3.pcap.gz", SAMPLES / "lab" / "part2.pcap.gz"), "no connection in common"),
        (("-", "-"), "only one"),
    ],
)
def test_invalid_capture_pairs_are_rejected(captures, cause):
    assert cause in get_error_line("locate", *captures)
