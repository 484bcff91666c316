"""Tests of the impairments and capture generators. Output is parsed with dpkt, independently of `benchmarks.pcap`."""

import io
import struct
from itertools import pairwise
from pathlib import Path

import dpkt
import pytest

from benchmarks import convert, impairments, pcap, stress

SAMPLES = Path(__file__).parents[2] / "sample_pcaps"
SYN = dpkt.tcp.TH_SYN


@pytest.fixture(scope="module", params=["packet_loss.pcap", "policer.pcap.gz"], ids=["ipv4", "ipv6"])
def records(request):
    return list(pcap.read_records(pcap.load_capture(SAMPLES / request.param)))[:600]


def parse_ip(record):
    return dpkt.ethernet.Ethernet(record.frame).data


def parse_tcp(record):
    return parse_ip(record).data


def get_payload_size(record):
    packet = parse_ip(record)
    return (packet.len - 20 if packet.v == 4 else packet.plen) - 4 * packet.data.off


def parse_option(record, kind):
    value = dict(dpkt.tcp.parse_opts(parse_tcp(record).opts)).get(kind, b"")
    return struct.unpack(f"!{len(value) // 4}I", value)


@pytest.mark.parametrize("kind", impairments.KINDS)
def test_every_impairment_changes_the_file_and_keeps_it_readable(kind):
    capture = pcap.encode_capture(list(pcap.read_records(pcap.load_capture(SAMPLES / "packet_loss.pcap")))[:200])
    result = impairments.impair_capture(capture, kind)
    assert result != capture
    assert len(list(dpkt.pcap.UniversalReader(io.BytesIO(result)))) > 50


def test_forwarded_duplicate_differs_only_in_mac_and_ttl(records):
    both = impairments.duplicate_frames(records, impairments.forward_one_hop)
    copies = [record for record in both if record.frame[11] == 0xFE]
    assert [record for record in both if record.frame[11] != 0xFE] == records
    assert [bytes(parse_tcp(copy)) for copy in copies] == [bytes(parse_tcp(record)) for record in records]
    assert {getattr(parse_ip(copy), "ttl", None) or parse_ip(copy).hlim for copy in copies} == {63}


def test_edited_ipv4_headers_keep_a_valid_checksum():
    edited = impairments.change_addresses(impairments.clear_ip_ids(list(stress.generate_short_connections(3))))
    assert {(dpkt.in_cksum(record.frame[14:34]), parse_ip(record).id) for record in edited} == {(0, 0)}
    assert (parse_ip(edited[0]).src, parse_ip(edited[0]).dst) == (bytes([10, 0, 0, 254]), bytes([192, 0, 2, 254]))


@pytest.mark.parametrize("run", [1, 10])
def test_drop_frames_removes_two_percent_in_complete_bursts(run):
    kept = [
        record.micros
        for record in impairments.drop_frames((pcap.PcapRecord(n, 0, b"") for n in range(100_000)), burst_length=run)
    ]
    assert len(kept) == pytest.approx(98_000, abs=400)
    assert all((after - before - 1) % run == 0 for before, after in pairwise(kept))


def test_wraparound_shifts_each_counter_by_a_constant_offset(records):
    sender, offsets = parse_tcp(max(records, key=get_payload_size)).sport, {"seq": set(), "clock": set()}
    result, sacks = impairments.force_wraparound(records), 0
    for before, after in zip(records, result, strict=True):
        old, new = parse_option(before, dpkt.tcp.TCP_OPT_TIMESTAMP), parse_option(after, dpkt.tcp.TCP_OPT_TIMESTAMP)
        if parse_tcp(before).sport == sender:
            pairs = {
                "seq": [(parse_tcp(before).seq, parse_tcp(after).seq)],
                "clock": zip(old[:1], new[:1], strict=True),
            }
        elif parse_tcp(before).flags != SYN:
            edges = list(
                zip(
                    parse_option(before, dpkt.tcp.TCP_OPT_SACK), parse_option(after, dpkt.tcp.TCP_OPT_SACK), strict=True
                )
            )
            pairs = {
                "seq": [(parse_tcp(before).ack, parse_tcp(after).ack), *edges],
                "clock": zip(old[1:], new[1:], strict=True),
            }
            sacks += len(edges)
        else:
            continue
        for counter, value_pairs in pairs.items():
            offsets[counter] |= {(b - a) % 2**32 for a, b in value_pairs}
    assert sacks > 0
    assert [len(distinct_offsets) for distinct_offsets in offsets.values()] == [1, 1]
    sent = [parse_tcp(record).seq for record in result if parse_tcp(record).sport == sender]
    assert sent[0] > 2**31 > sent[-1]


def test_remove_handshakes_starts_at_first_data_segment(records):
    assert list(impairments.remove_handshakes(records)) == records[3:]


def test_directions_split_the_capture(records):
    data, acks = impairments.keep_one_direction(records), impairments.keep_one_direction(records, data=False)
    assert len(data) + len(acks) == len(records)
    assert sum(map(get_payload_size, acks)) == 0


def test_coalescing_preserves_bytes_in_fewer_frames(records):
    def get_end_seqs(frames):
        return {parse_tcp(record).seq + get_payload_size(record) for record in frames}

    result = impairments.coalesce_segments(records)
    assert len(result) < len(records)
    assert sum(map(get_payload_size, result)) == sum(map(get_payload_size, records))
    assert get_end_seqs(result) < get_end_seqs(records)


def test_skew_puts_an_ack_before_its_data():
    records = list(stress.generate_short_connections(1))  # the server sends the most bytes; its SYN-ACK is frame 2
    assert [parse_tcp(record).flags for record in impairments.skew_directions(records, 300)[:4]] == [
        0x02,
        0x10,
        0x18,
        0x12,
    ]


def test_clock_step_and_quantization_change_timestamps():
    records = [pcap.PcapRecord(micros, 0, b"") for micros in (1100, 2200, 3300, 4400)]
    assert [record.micros for record in impairments.step_clock_back(records, 2000)] == [1100, 2200, 1300, 2400]
    assert [record.micros for record in impairments.quantize_clock(records, 2000)] == [0, 2000, 2000, 4000]


@pytest.mark.parametrize(
    ("form", "growth", "unwrap"),
    [
        ("pcapng", 0, lambda frame: dpkt.ethernet.Ethernet(frame).data),
        ("vlan", 4, lambda frame: dpkt.ethernet.Ethernet(frame).data),
        ("ipv6", 20, lambda frame: dpkt.ethernet.Ethernet(frame).ip6),
        ("sll2", 6, lambda frame: dpkt.sll2.SLL2(frame).data),
        ("vxlan", 50, lambda frame: dpkt.ethernet.Ethernet(dpkt.ethernet.Ethernet(frame).ip.udp.data[8:]).data),
    ],
)
def test_conversion_preserves_timestamps_and_tcp_headers(form, growth, unwrap):
    records = list(stress.generate_alternating_loss(6))
    result = dpkt.pcap.UniversalReader(io.BytesIO(b"".join(convert.FORMATS[form](records))))
    assert [(round(time * 1e6), len(frame), bytes(unwrap(frame).tcp)) for time, frame in result] == [
        (record.micros, len(record.frame) + growth, bytes(parse_tcp(record))) for record in records
    ]


def test_alternating_loss_sacks_odd_and_retransmits_even_segments():
    def get_segment_index(seq):
        return (seq - stress.CLIENT_ISN - 1) // stress.MSS

    records = list(stress.generate_alternating_loss(6))
    assert [get_segment_index(parse_tcp(record).seq) for record in records if get_payload_size(record)] == [
        0,
        1,
        2,
        3,
        4,
        5,
        0,
        2,
        4,
    ]
    acks = [record for record in records[3:] if not get_payload_size(record)]
    assert [get_segment_index(parse_tcp(record).ack) for record in acks] == [0, 0, 0, 2, 4, 6]
    assert [get_segment_index(edge) for edge in parse_option(acks[2], dpkt.tcp.TCP_OPT_SACK)] == [5, 6, 3, 4, 1, 2]


@pytest.mark.parametrize(
    ("make", "frames", "clients"),
    [
        (stress.generate_unanswered_syns, 300, 300),
        (stress.generate_unacked_flow, 301, 1),
        (stress.generate_short_connections, 2400, 300),
    ],
)
def test_stress_captures_have_expected_size_and_increasing_times(make, frames, clients):
    records = list(make(300))
    assert len(records) == frames
    assert len({parse_ip(record).src for record in records if parse_tcp(record).flags == SYN}) == clients
    assert all(before.micros < after.micros for before, after in pairwise(records))
