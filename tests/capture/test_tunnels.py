"""UDP tunnels, Wi-Fi aggregates, and frames whose lengths or times need care."""

import struct

import pytest

from tcpforensics.capture.flags import ACK, PSH
from tcpforensics.capture.segment import Segment
from tcpforensics.errors import InputError
from tests import packets as p
from tests.capture.test_layers import ETHERNET, IP, IP6, WIFI, build_outer_frame
from tests.timeline import read_flows

PPP = b"\xff\x03\0\x21" + IP
VXLAN = struct.pack(">II", 1 << 27, 1 << 8) + ETHERNET


def build_udp_frame(payload, port):
    return build_outer_frame(p.build_udp(payload, dport=port))


TUNNELS = {
    "tzsp": build_udp_frame(b"\1\0\0\1\1" + ETHERNET, 37008),
    "tzsp with tags": build_udp_frame(b"\1\0\0\1\0\x0a\1\x55\1" + ETHERNET, 37008),
    "tzsp with wifi": build_udp_frame(b"\1\0\0\x12\1" + WIFI, 37008),
    "vxlan-gpe with ipv4": build_udp_frame(b"\x0c\0\0\1\0\0\1\0" + IP, 4790),
    "vxlan-gpe with ipv6": build_udp_frame(b"\x0c\0\0\2\0\0\1\0" + IP6, 4790),
    "vxlan-gpe with ethernet": build_udp_frame(b"\x0c\0\0\3\0\0\1\0" + ETHERNET, 4790),
    "l2tp": build_udp_frame(struct.pack(">3H", 2, 5, 6) + PPP, 1701),
    "l2tp with every field": build_udp_frame(struct.pack(">7H2x", 0x4A02, 16 + len(PPP), 5, 6, 0, 0, 2) + PPP, 1701),
    "l2tpv3 over udp": build_udp_frame(struct.pack(">HHI4x", 3, 0, 9) + ETHERNET, 1701),
    "l2tpv3 over ip": build_outer_frame(struct.pack(">I", 9) + ETHERNET, 115),
    "fabricpath": p.build_ethernet(b"\0\x60" + ETHERNET, ethertype=0x8903),
}


@pytest.mark.parametrize("data", TUNNELS.values(), ids=list(TUNNELS))
def test_tunnel_is_decoded_and_any_truncation_is_counted(data):
    [segment] = p.read_segments(p.build_pcap([p.build_frame(data)]))
    assert (segment.seq, segment.payload) == (77, b"hello")
    statistics = p.read_statistics(p.build_pcap(p.build_frame(data, snaplen=length) for length in range(1, len(data))))
    assert statistics.frames == len(data) - 1
    assert statistics.tcp_packets + sum(statistics.skipped.values()) >= statistics.frames


def test_l2tp_control_message_is_skipped():
    frame = p.build_frame(build_udp_frame(struct.pack(">6H", 0xC802, 12, 5, 0, 0, 0) + PPP, 1701))
    assert p.read_statistics(p.build_pcap([frame])).skipped == {"UDP": 1}


def test_tunnel_port_option_adds_a_port():
    capture = p.build_pcap([p.build_frame(build_udp_frame(VXLAN, 4800))])
    assert read_flows(capture)[0].connections == 0
    assert read_flows(capture, tunnel_ports=("VXLAN:4800",))[0].connections == 1


@pytest.mark.parametrize("value", ["4800", "vxlan", "vxlan:0", "vxlan:70000", "gre:4800", "vxlan:x"])
def test_invalid_tunnel_port_is_refused(value):
    with pytest.raises(InputError, match="PROTOCOL:PORT"):
        read_flows(p.build_pcap([]), tunnel_ports=(value,))


def test_every_subframe_of_a_wifi_aggregate_is_read():
    bodies = [b"\xaa\xaa\x03\0\0\0\x08\0" + bytes(p.build_ip(p.build_tcp(b"x" * size))) for size in (1, 20, 7)]
    subframes = [bytes(12) + struct.pack(">H", len(body)) + body for body in bodies]
    data = b"\x88\x01" + bytes(22) + b"\x80\0" + b"".join(map(p.pad_to_word, subframes[:-1])) + subframes[-1] + b"FCS!"
    segments = p.read_segments(p.build_pcap([p.build_frame(data, link_type=105)] * 2))
    assert [(segment.frame, segment.payload_len) for segment in segments] == [
        (frame, size) for frame in (1, 2) for size in (1, 20, 7)
    ]


@pytest.mark.parametrize(
    ("payload", "flags", "expected"),
    [(bytes(6), ACK, 0), (bytes(6), ACK | PSH, 6), (b"\0\0\0\0\0\1", ACK, 6), (bytes(5), ACK, 5)],
)
def test_padding_inside_the_ip_length_is_not_data(payload, flags, expected):
    frame = p.build_frame(p.build_ethernet(p.build_ip(p.build_tcp(payload, flags=flags))))
    assert p.read_segments(p.build_pcap([frame]))[0].payload_len == expected


def test_journal_entry_has_its_own_timestamp():
    journal = p.build_block(9, b"MESSAGE=x\n__REALTIME_TIMESTAMP=1699999990000000\n")
    capture = p.build_pcapng([]) + journal + p.build_packet_block(p.build_frame(ETHERNET))
    assert p.read_statistics(capture).first_time_ns == p.START_TIME_NS - 10 * p.NS_PER_SECOND


def test_only_a_truncated_file_is_incomplete():
    capture = p.build_pcap([p.build_frame(ETHERNET)] * 2)
    assert [p.read_statistics(data).is_incomplete for data in (capture, capture[:-1])] == [False, True]


def test_copy_from_copies_every_field():
    original, copy = Segment(), Segment()
    names = Segment._field_names.split()
    for name in names:
        setattr(original, name, b"x" if name == "payload_prefix" else True)
    copy.copy_from(original)
    assert [name for name in names if not getattr(copy, name)] == []
