"""Every link layer and tunnel decodes to the same segment."""

import struct

import dpkt
import pytest

from tests import packets as p

TCP = p.build_tcp(b"hello", seq=77, options=p.build_timestamps(1, 2))
IP, IP6 = bytes(p.build_ip(TCP)), bytes(p.build_ip6(TCP))
ETHERNET = p.build_ethernet(IP)
SNAP = b"\xaa\xaa\x03\0\0\0\x08\x00" + IP
WIFI = b"\x08\x01" + bytes(22) + SNAP
WIFI_QOS = b"\x88\x01" + bytes(24)
LABEL, BOTTOM_LABEL = b"\0\1\0\x40", b"\0\1\1\x40"
RADIOTAP = struct.pack("<HHI", 0, 8, 0)


def build_outer_frame(payload, protocol=None):
    return p.build_ethernet(p.build_ip(payload, src="192.0.2.1", dst="192.0.2.2", protocol=protocol))


def build_gre(flags, protocol, payload):
    return build_outer_frame(struct.pack(">HH", flags, protocol) + payload, 47)


def build_geneve(protocol, payload, vni=1):
    return build_outer_frame(
        p.build_udp(struct.pack(">BBHI", 2, 0, protocol, vni << 8) + bytes(8) + payload, dport=6081)
    )


def build_gtp(flags, payload):
    return build_outer_frame(p.build_udp(struct.pack(">BBHI", flags, 0xFF, len(payload), 9) + payload, dport=2152))


def build_nflog(order):
    return b"\2\0\0\0" + struct.pack(order + "HH4xHH", 5, 10, 4 + len(IP), 9) + IP


ENCAPSULATIONS = {
    "ethernet": (1, ETHERNET),
    "ethernet with a trailer": (1, ETHERNET + b"trailer"),
    "vlan": (1, p.build_ethernet(IP, vlans=[5])),
    "qinq": (1, p.build_ethernet(b"\0\5\x81\0\0\6\x08\0" + IP, ethertype=0x88A8)),
    "llc": (1, p.build_ethernet(SNAP, ethertype=len(SNAP))),
    "mpls": (1, p.build_ethernet(LABEL + BOTTOM_LABEL + IP, ethertype=0x8847)),
    "pseudowire": (1, p.build_ethernet(BOTTOM_LABEL + bytes(4) + ETHERNET, ethertype=0x8847)),
    "pppoe": (1, p.build_ethernet(bytes(dpkt.pppoe.PPPoE(len=len(IP) + 2)) + b"\0\x21" + IP, ethertype=0x8864)),
    "ppp": (9, b"\xff\x03\0\x21" + IP),
    "compressed ppp": (9, b"\x21" + IP),
    "cisco hdlc": (104, b"\x0f\0\x08\0" + IP),
    "fddi": (10, bytes(13) + SNAP),
    "sll": (113, bytes(dpkt.sll.SLL(data=IP))),
    "sll2": (276, p.build_sll2(IP)),
    "null": (0, b"\2\0\0\0" + IP),
    "loop": (108, b"\0\0\0\2" + IP),
    "raw": (101, IP),
    "raw ipv6": (229, IP6),
    "enc": (109, bytes(12) + IP),
    "pflog": (117, b"\x3d" + bytes(63) + IP),
    "little-endian nflog": (239, build_nflog("<")),
    "big-endian nflog": (239, build_nflog(">")),
    "pktap": (258, struct.pack("<III96x", 108, 1, 1) + ETHERNET),
    "wifi": (105, WIFI),
    "wifi between access points": (105, b"\x08\x03" + bytes(28) + SNAP),
    "wifi decrypted by the driver": (105, b"\x08\x41" + bytes(30) + SNAP),
    "radiotap": (127, RADIOTAP + WIFI_QOS + SNAP),
    "padded radiotap": (127, struct.pack("<HHI8xB", 0, 17, 3, 0x20) + WIFI_QOS + bytes(2) + SNAP),
    "ppi": (192, struct.pack("<HHI", 0, 8, 105) + WIFI),
    "ip in ip": (1, build_outer_frame(IP, 4)),
    "6in4": (1, build_outer_frame(IP6, 41)),
    "4in6": (1, p.build_ethernet(p.build_ip6(IP, protocol=4))),
    "gre": (1, build_gre(0, 0x800, IP)),
    "gre with all fields": (1, build_gre(0xB000, 0x86DD, bytes(12) + IP6)),
    "nvgre": (1, build_gre(0x2000, 0x6558, b"\0\0\1\7" + ETHERNET)),
    "pptp": (1, build_gre(0x3081, 0x880B, bytes(12) + b"\x21" + IP)),
    "erspan 1": (1, build_gre(0, 0x88BE, ETHERNET)),
    "erspan 2": (1, build_gre(0x1000, 0x88BE, bytes(12) + ETHERNET)),
    "erspan 3": (1, build_gre(0x1000, 0x22EB, bytes(15) + b"\1" + bytes(8) + ETHERNET)),
    "vxlan": (1, p.build_ethernet(p.build_vxlan(ETHERNET))),
    "geneve": (1, build_geneve(0x6558, ETHERNET)),
    "geneve without ethernet": (1, build_geneve(0x800, IP)),
    "gtp": (1, build_gtp(0x30, IP)),
    "gtp with an extension": (1, build_gtp(0x34, b"\0\0\0\x85\1\0\0\0" + IP)),
    "hop-by-hop and destination": (
        101,
        bytes(p.build_ip6(b"\x3c" + bytes(7) + b"\6\1" + bytes(14) + bytes(TCP), protocol=0)),
    ),
    "authentication": (101, bytes(p.build_ip(b"\6\4" + bytes(22) + bytes(TCP), protocol=51))),
    "atomic fragment": (101, bytes(p.build_ip6(b"\6" + bytes(7) + bytes(TCP), protocol=44))),
}


def build_capture(*frames, link_type=1):
    return p.build_pcap([p.build_frame(data, link_type=link_type) for data in frames])


@pytest.mark.parametrize(("link_type", "data"), ENCAPSULATIONS.values(), ids=ENCAPSULATIONS)
def test_encapsulation(link_type, data):
    [segment] = p.read_segments(build_capture(data, link_type=link_type))
    assert (segment.src_low & 0xFF, segment.seq, segment.tsecr, segment.payload_len) == (1, 77, 2, 5)
    assert segment.payload == b"hello"
    assert segment.header_bytes == data.index(b"hello")


@pytest.mark.parametrize(("link_type", "data"), ENCAPSULATIONS.values(), ids=ENCAPSULATIONS)
def test_truncated_frame_is_decoded_or_counted_as_skipped(link_type, data):
    file = p.build_pcap([p.build_frame(data, link_type=link_type, snaplen=snap) for snap in range(len(data))])
    segments = p.read_segments(file)
    assert {(segment.seq, segment.payload_len) for segment in segments} == {(77, 5)}
    assert sum(p.read_statistics(file).skipped.values()) == len(data) - len(segments) == data.index(bytes(TCP)[:8]) + 16


@pytest.mark.parametrize(
    "wrap",
    [
        lambda network_id: p.build_ethernet(IP, vlans=[network_id]),
        lambda network_id: p.build_ethernet(IP, vlans=[network_id, 9]),
        lambda network_id: p.build_ethernet(p.build_vxlan(ETHERNET, vni=network_id)),
        lambda network_id: build_geneve(0x800, IP, vni=network_id),
        lambda network_id: build_gre(0x2000, 0x800, struct.pack(">I", network_id) + IP),
    ],
)
def test_encapsulation_id_distinguishes_networks(wrap):
    plain, first, again, second = (
        segment.encapsulation_id for segment in p.read_segments(build_capture(ETHERNET, wrap(1), wrap(1), wrap(2)))
    )
    assert plain == 0 != first == again != second


def test_encapsulation_id_ignores_vlan_priority():
    assert [
        segment.encapsulation_id for segment in p.read_segments(build_capture(p.build_ethernet(IP, vlans=[0xA000])))
    ] == [0]


def test_sll2_interface_ids_differ():
    first, second = p.read_segments(
        build_capture(p.build_sll2(IP, interface=2), p.build_sll2(IP, interface=3), link_type=276)
    )
    assert first.interface_id != second.interface_id


def test_other_traffic_is_counted_by_reason():
    udp = build_outer_frame(p.build_udp(bytes(30), dport=53))
    nested = p.build_ethernet(IP, vlans=[1] * 70)
    stats = p.read_statistics(
        build_capture(udp, udp, p.build_ethernet(bytes(28), ethertype=0x806), build_outer_frame(bytes(30), 50), nested)
    )
    assert stats.skipped == {"UDP": 2, "ARP": 1, "IPsec ESP (encrypted)": 1, "too many nested headers": 1}
    assert (stats.frames, stats.tcp_packets) == (5, 0)


def test_management_and_encrypted_wifi_frames_are_skipped():
    stats = p.read_statistics(build_capture(b"\x80\0" + bytes(40), b"\x08\x41" + bytes(60), link_type=105))
    assert stats.skipped == {"Wi-Fi management or control": 1, "Wi-Fi (encrypted)": 1}


def test_twelve_nested_tunnels():
    data = ETHERNET
    for _ in range(12):
        data = p.build_ethernet(p.build_vxlan(data))
    assert p.read_segments(build_capture(data))[0].seq == 77
