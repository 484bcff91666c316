"""Packets reach the tracker in batches, out of capture order. Results must not depend on the batching."""

import io
from array import array
from random import Random

import pytest

from tcpforensics.capture.flags import ABSENT, RST
from tcpforensics.capture.segment import Segment
from tcpforensics.ingest.queue_layout import (
    CLOCK_STEPPED,
    DUPLICATE_FRAME,
    FROM_HIGHER_ENDPOINT,
    FULL_RECORD,
    FULL_RECORD_WORDS,
)
from tcpforensics.ingest.segment_queue import PackedSegmentQueue
from tests import packets as p
from tests.many_connections import build_interleaved_capture, collect_results
from tests.timeline import read_flows

FIELD_BITS = {
    **dict.fromkeys(("seq", "ack"), 32), **dict.fromkeys(("src_port", "dst_port", "window"), 16),
    "time_ns": 62, "frame": 38, "encapsulation_id": 40, "ttl": 8, "ecn": 2, "flags": 9, "payload_len": 32,
    "captured_len": 25, "header_bytes": 25, "ip_header_bytes": 25,
}  # fmt: skip
OPTIONAL_FIELD_BITS = {"ip_id": 16, "mss": 16, "window_scale": 4, "tsval": 32, "tsecr": 32, "next_hop_mtu": 32}
ADDRESS_FIELDS = ("src_high", "src_low", "dst_high", "dst_low")
BOOLEAN_FIELDS = ("is_ipv6", "sack_permitted", "fast_open", "has_mptcp", "options_truncated")


@pytest.mark.parametrize("seed", range(50))
def test_full_record_round_trips_any_field_values(seed):
    rng = Random(seed)
    fields = {name: rng.choice([0, 2**bits - 1, rng.getrandbits(bits)]) for name, bits in FIELD_BITS.items()}
    fields |= {name: rng.choice([ABSENT, 0, 2**bits - 1]) for name, bits in OPTIONAL_FIELD_BITS.items()}
    fields |= {name: rng.getrandbits(64) - 2**63 for name in ADDRESS_FIELDS} | {
        name: rng.random() < 0.5 for name in BOOLEAN_FIELDS
    }
    fields["sack_count"] = blocks = rng.randrange(5)
    fields |= {f"sack_{edge}_{index}": rng.getrandbits(32) for edge in ("left", "right") for index in range(blocks)}
    original, unpacked, queue = Segment(), Segment(), PackedSegmentQueue(array("q", [0] * FULL_RECORD_WORDS))
    for name, value in fields.items():
        setattr(original, name, value)
    queue.append_full(original, FROM_HIGHER_ENDPOINT | DUPLICATE_FRAME | CLOCK_STEPPED, 2**62 - 1, 1000)
    assert queue.pop_into(unpacked) == FROM_HIGHER_ENDPOINT | DUPLICATE_FRAME | CLOCK_STEPPED | FULL_RECORD
    assert {name: getattr(unpacked, name) for name in fields} == fields
    assert (queue.origin_ns, queue.tick_ns, queue.head) == (2**62 - 1, 1000, queue.tail)


@pytest.mark.parametrize(("seed", "connections", "packets"), [(1, 4, 4000), (2, 30, 200), (3, 700, 12)])
def test_batched_tracking_equals_per_packet_tracking(seed, connections, packets):
    capture = build_interleaved_capture(seed, connections, packets)
    batched = collect_results(io.BytesIO(capture))
    assert len(batched["flows"]) >= 0.9 * connections
    assert batched == collect_results(io.BytesIO(capture), packet_by_packet=True)


def generate_packets(first_seq, segments, vlan=()):
    for seq in range(first_seq, first_seq + 100 * segments, 100):
        yield p.build_ethernet(p.build_ip(p.build_tcp(100, seq=seq, ack=1)), vlans=vlan)
        ack = p.build_tcp(sport=80, dport=40000, seq=1, ack=seq + 100)
        yield p.build_ethernet(p.build_ip(ack, src=p.SERVER, dst=p.CLIENT), vlans=vlan)


def get_stream_sizes(packets):
    _, flows = read_flows(
        p.build_pcap([p.build_frame(packet, time=p.START_TIME_NS + n * 10**7) for n, packet in enumerate(packets)])
    )
    return sorted((flow.stream, flow.bytes) for flow in flows)


def test_port_reuse_with_far_lower_seq_is_new_connection_without_syn_or_close():
    assert get_stream_sizes([*generate_packets(10**9, 10), *generate_packets(1000, 10)]) == [(0, 1000), (1, 900)]


def test_one_tuple_in_two_vlans_stays_two_connections_when_each_shows_mostly_one_direction():
    one, other = list(generate_packets(1000, 10, [5])), list(generate_packets(10**9, 10, [6]))
    mixed = [packet for pair in zip(one[2::2], other[3::2], strict=True) for packet in pair]
    assert get_stream_sizes([*one[:2], *other[:2], *mixed]) == [(0, 1000), (1, 1000)]


def test_data_after_pure_acks_opens_new_connection_on_finalized_port():
    resets = [
        p.build_ethernet(p.build_ip(p.build_tcp(sport=port, seq=1100, flags=RST))) for port in range(40000, 43000)
    ]
    acks = [p.build_ethernet(p.build_ip(p.build_tcp(seq=10**9, ack=n))) for n in range(4)]
    data = list(generate_packets(10**9, 5))[::2]
    assert get_stream_sizes([*generate_packets(1000, 1), *resets, *acks, *data])[-1] == (3000, 500)
