"""Decoding of IP and TCP headers and options, including snaplen truncation."""

import random
import struct

import dpkt
import pytest

from tcpforensics.capture.flags import ABSENT, SYN
from tcpforensics.capture.reassembly import MAX_PENDING_DATAGRAMS, REASSEMBLY_TIMEOUT_NS
from tests import packets as p

SACK_BLOCKS = [(1, 2), (3, 4), (2**32 - 5, 6), (7, 8)]


def build_capture(*packets, snap=None):
    return p.build_pcap([p.build_frame(p.build_ethernet(packet), snaplen=snap) for packet in packets])


def decode_packet(packet, snap=None):
    [segment] = p.read_segments(build_capture(packet, snap=snap))
    return segment


def patch_bytes(packet, offset, value):
    return bytes(packet)[:offset] + value + bytes(packet)[offset + len(value) :]


def build_random_packet(rng):
    bits = rng.getrandbits
    options = [
        p.build_mss(bits(16)),
        p.build_window_scale(rng.randrange(15)),
        p.build_timestamps(bits(32), bits(32)),
        p.NOP,
    ]
    options += [p.build_sack((bits(32), bits(32))), p.build_option(99, b"?")]
    segment = p.build_tcp(
        rng.randbytes(bits(6)), options=b"".join(rng.sample(options, rng.randrange(7))), flags=bits(9)
    )
    segment.sport, segment.dport, segment.win, segment.seq, segment.ack = map(bits, (16, 16, 16, 32, 32))
    packet = rng.choice([p.build_ip, p.build_ip6])(segment, ip_id=bits(16), ttl=bits(8), ecn=bits(2))
    packet.src, packet.dst = rng.randbytes(len(packet.src)), rng.randbytes(len(packet.dst))
    return bytes(packet)


def decode_with_dpkt(packet):
    ip = dpkt.ethernet.Ethernet(p.build_ethernet(packet)).data
    tcp, options = ip.data, dict(dpkt.tcp.parse_opts(ip.data.opts))
    fields = {"src_port": tcp.sport, "dst_port": tcp.dport, "seq": tcp.seq, "ack": tcp.ack, "flags": tcp.flags}
    fields |= {"window": tcp.win, "payload": tcp.data, "payload_len": len(tcp.data), "is_ipv6": ip.v == 6}
    fields["ttl"], fields["ecn"], fields["ip_id"] = (ip.ttl, ip.tos, ip.id) if ip.v == 4 else (ip.hlim, ip.fc, ABSENT)
    fields["src_high"], fields["src_low"] = struct.unpack(">qq", ip.src.rjust(16, b"\0"))
    fields["dst_high"], fields["dst_low"] = struct.unpack(">qq", ip.dst.rjust(16, b"\0"))
    fields["tsval"], fields["tsecr"] = struct.unpack(">II", options[8]) if 8 in options else (ABSENT, ABSENT)
    fields["sacks"] = list(struct.iter_unpack(">II", options.get(5, b"")))
    for name, kind in ("mss", 2), ("window_scale", 3):
        fields[name] = int.from_bytes(options[kind]) if kind in options and tcp.flags & SYN else ABSENT
    return fields


def test_random_packets_decode_as_in_dpkt():
    rng = random.Random(1)
    packets = [build_random_packet(rng) for _ in range(500)]
    for packet, segment in zip(packets, p.read_segments(build_capture(*packets)), strict=True):
        assert decode_with_dpkt(packet).items() <= vars(segment).items()


def test_syn_options():
    options = (
        p.build_mss(1400)
        + p.SACK_PERMITTED
        + p.build_window_scale(200)
        + p.build_option(34)
        + p.build_option(30, b"\0\0")
    )
    syn, plain = p.read_segments(
        build_capture(p.build_ip(p.build_tcp(flags=SYN, options=options)), p.build_ip(p.build_tcp(flags=SYN)))
    )
    assert (syn.mss, syn.window_scale, syn.sack_permitted, syn.fast_open, syn.has_mptcp) == (1400, 14, True, True, True)
    assert (plain.mss, plain.sack_permitted, plain.fast_open, plain.has_mptcp) == (ABSENT, False, False, False)


def test_experimental_fast_open():
    assert decode_packet(p.build_ip(p.build_tcp(flags=SYN, options=p.build_option(254, b"\xf9\x89")))).fast_open


def test_four_sack_blocks():
    assert decode_packet(p.build_ip(p.build_tcp(options=p.build_sack(*SACK_BLOCKS)))).sacks == SACK_BLOCKS


@pytest.mark.parametrize("bad", [b"\0\2", b"\x63\0", b"\x63\1", b"\x63\xff"])
def test_option_parsing_stops_at_eol_or_malformed_option(bad):
    segment = decode_packet(
        p.build_ip(p.build_tcp(flags=SYN, options=p.build_mss(1000) + bad + p.build_window_scale(7)))
    )
    assert (segment.mss, segment.window_scale) == (1000, ABSENT)


@pytest.mark.parametrize(("snap", "tsval", "sacks"), [(54, ABSENT, 0), (68, 5, 0), (80, 5, 1), (93, 5, 2)])
def test_truncated_options_yield_complete_options_and_required_snaplen(snap, tsval, sacks):
    packet = p.build_ip(p.build_tcp(1000, options=p.build_timestamps(5, 6) + p.build_sack(*SACK_BLOCKS[:3])))
    segment = decode_packet(packet, snap)
    assert (segment.options_truncated, segment.tsval, segment.sacks) == (True, tsval, SACK_BLOCKS[:sacks])
    assert (segment.payload_len, segment.captured_len, segment.payload) == (1000, 0, b"")
    assert "`tcpdump -s 128`" in p.read_statistics(build_capture(packet, snap=snap)).warnings[0]
    assert p.read_statistics(build_capture(packet, snap=94)).warnings == []


def test_advised_snaplen_covers_truncated_headers():
    packet = p.build_vxlan(p.build_ethernet(p.build_ip6(p.build_tcp(1000, options=p.build_sack(*SACK_BLOCKS)))))
    stats = p.read_statistics(build_capture(packet, snap=96))
    assert stats.warnings[0].startswith("1 packet had truncated headers")
    assert decode_packet(packet, stats.required_snaplen).sacks == SACK_BLOCKS


@pytest.mark.parametrize(("build", "length_at"), [(p.build_ip, 2), (p.build_ip6, 4)])
def test_zero_ip_length_uses_frame_length(build, length_at):
    assert (
        decode_packet(patch_bytes(build(p.build_tcp()), length_at, bytes(2)) + bytes(100_000), snap=128).payload_len
        == 100_000
    )


def test_link_padding_is_not_payload():
    assert decode_packet(bytes(p.build_ip(p.build_tcp())) + bytes(6)).payload_len == 0


def test_bad_checksums_are_ignored():
    assert decode_packet(patch_bytes(patch_bytes(p.build_ip(p.build_tcp(3)), 10, b"no"), 36, b"no")).payload_len == 3


def test_ipv4_options():
    packet = p.build_ip(p.build_tcp(3))
    packet.hl, packet.opts = 7, bytes(8)
    assert (decode_packet(packet).payload_len, decode_packet(packet).ip_header_bytes) == (3, 48)


@pytest.mark.parametrize(
    ("at", "value", "reason", "tcp_packets"),
    [
        (0, b"\x44", "malformed header", 0),
        (2, b"\0\x10", "malformed header", 0),
        (32, b"\x40", "malformed TCP header", 1),
        (32, b"\x60", "malformed TCP header", 1),
    ],
)
def test_invalid_header_lengths(at, value, reason, tcp_packets):
    data = build_capture(patch_bytes(p.build_ip(p.build_tcp()), at, value))
    assert (p.read_segments(data), p.read_statistics(data).skipped, p.read_statistics(data).tcp_packets) == (
        [],
        {reason: 1},
        tcp_packets,
    )


def test_routing_header_gives_final_destination():
    route = struct.pack(">BBBB4xqq", 6, 2, 4, 1, 11, 22)
    segment = decode_packet(p.build_ip6(route + bytes(p.build_tcp()), protocol=43))
    assert (segment.dst_high, segment.dst_low) == (11, 22)


@pytest.mark.parametrize(("build", "protocol", "header"), [(p.build_ip, 1, b"\3\4"), (p.build_ip6, 58, b"\2\0")])
def test_icmp_too_big_yields_quoted_tuple(build, protocol, header):
    quoted = bytes(build(p.build_tcp(1400, sport=1234)))[:-1412]
    data = build_capture(build(header + struct.pack(">HI", 0, 1280) + quoted, protocol=protocol), build(p.build_tcp()))
    assert [(segment.next_hop_mtu, segment.src_port) for segment in p.read_segments(data)] == [
        (1280, 1234),
        (ABSENT, 40000),
    ]
    assert p.read_statistics(data).tcp_packets == 1


def test_other_icmp_errors_are_skipped():
    assert p.read_statistics(
        build_capture(p.build_ip(b"\3\3" + bytes(6) + bytes(p.build_ip(p.build_tcp())), protocol=1))
    ).skipped == {"ICMP": 1}


PAYLOAD = bytes(range(250))


def build_fragments(ipv6=False, identifier=1):
    datagram, fragment_list = bytes(p.build_tcp(PAYLOAD)), []
    for offset in range(0, len(datagram), 96):
        fragment, more = datagram[offset : offset + 96], offset + 96 < len(datagram)
        if ipv6:
            fragment_list.append(
                p.build_ip6(struct.pack(">BxHI", 6, offset | more, identifier) + fragment, protocol=44)
            )
        else:
            fragment_list.append(
                patch_bytes(p.build_ip(fragment, ip_id=identifier), 6, struct.pack(">H", more << 13 | offset // 8))
            )
    return fragment_list


@pytest.mark.parametrize("ipv6", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 0, 2, 1)])
def test_fragments_are_reassembled_at_the_last_frame(ipv6, order):
    data = build_capture(*(build_fragments(ipv6)[index] for index in order), p.build_ip(p.build_tcp(b"next")))
    assert [(segment.frame, segment.payload) for segment in p.read_segments(data)] == [
        (len(order), PAYLOAD),
        (len(order) + 1, b"next"),
    ]
    assert p.read_statistics(data).warnings == []


def test_truncated_fragments_keep_wire_length():
    [segment] = p.read_segments(build_capture(*build_fragments(), snap=64))
    assert (segment.payload_len, segment.payload) == (250, PAYLOAD[:10])


def test_missing_fragments_are_reported():
    data = build_capture(*build_fragments()[:2])
    assert p.read_segments(data) == []
    assert p.read_statistics(data).warnings[0].startswith("1 packet of TCP lacked some IP fragments")


def test_expired_fragments_are_not_reassembled():
    first, *rest = (p.build_frame(p.build_ethernet(fragment)) for fragment in build_fragments())
    assert (
        p.read_segments(p.build_pcap([first._replace(time=p.START_TIME_NS - REASSEMBLY_TIMEOUT_NS - 1), *rest])) == []
    )


def test_oldest_incomplete_datagram_is_evicted():
    first_fragments = [build_fragments(identifier=number)[0] for number in range(MAX_PENDING_DATAGRAMS + 1)]
    data = build_capture(*first_fragments, *build_fragments(identifier=1)[1:], *build_fragments(identifier=0)[1:])
    assert [segment.ip_id for segment in p.read_segments(data)] == [1]
