# cython: language_level=3
"""Parses the tunnels that run over UDP. Each parser starts at the UDP payload, and returns UDP if it is no packet."""

from tcpforensics.capture.layers import (
    ANY_IP,
    ETHERNET,
    GENEVE,
    GTP,
    IPV4,
    IPV6,
    L2TP,
    L2TP_IN_IP,
    MPLS,
    NOT_IP,
    PPP,
    TRUNCATED,
    UDP,
    VLAN,
    VXLAN,
)
from tcpforensics.capture.link_types import LINK_WIFI, parse_link_header
from tcpforensics.capture.packet_parser import PacketParser

MAX_EXTENSION_COUNT = 64  # GTP extension headers or TZSP tags

VXLAN_HAS_VNI = 0x08
VXLAN_HAS_PROTOCOL = 0x04
GPE_IPV4 = 1
GPE_IPV6 = 2
GPE_ETHERNET = 3
GPE_MPLS = 5

L2TP_CONTROL = 0x8000
L2TP_HAS_LENGTH = 0x4000
L2TP_HAS_SEQUENCE = 0x0800
L2TP_HAS_OFFSET = 0x0200

TZSP_ETHERNET = 1
TZSP_WIFI = 18
TZSP_TAG_PADDING = 0
TZSP_TAG_END = 1


def parse_udp_tunnel(packet: PacketParser, layer: int) -> int:
    """Requires 8 bytes at `packet.cursor`."""
    if layer == VXLAN:
        return _parse_vxlan(packet)
    if layer == GENEVE:
        return _parse_geneve(packet)
    if layer == GTP:
        return _parse_gtp(packet)
    return _parse_l2tp(packet) if layer == L2TP else _parse_tzsp(packet)


def parse_l2tp_session(packet: PacketParser) -> int:
    """RFC 3931 §4.1.1.1, with an Ethernet pseudowire (RFC 4719).

    Only the control connection gives the lengths of the cookie and the sublayer, so search for the inner EtherType.
    """
    if packet.lacks_bytes(4) or not packet.read_u32(packet.cursor):
        return L2TP_IN_IP
    for word_count in range(1, 5):
        length: int = 4 * word_count
        if not packet.lacks_bytes(length + 15):
            ethertype: int = packet.read_u16(packet.cursor + length + 12)
            version: int = packet.read_u8(packet.cursor + length + 14) >> 4
            if ethertype == VLAN or (ethertype == IPV4 and version == 4) or (ethertype == IPV6 and version == 6):
                return packet.skip_header(length, ETHERNET)
    return L2TP_IN_IP


def _parse_vxlan(packet: PacketParser) -> int:
    """RFC 7348 §5, and draft-ietf-nvo3-vxlan-gpe §3.2."""
    flags: int = packet.read_u8(packet.cursor)
    if not flags & (VXLAN_HAS_VNI | VXLAN_HAS_PROTOCOL):
        return UDP
    packet.add_encapsulation_id(packet.read_u32(packet.cursor + 4) >> 8)
    protocol: int = packet.read_u8(packet.cursor + 3) if flags & VXLAN_HAS_PROTOCOL else GPE_ETHERNET
    if protocol in (GPE_IPV4, GPE_IPV6):
        return packet.skip_header(8, ANY_IP)
    return packet.skip_header(8, ETHERNET if protocol == GPE_ETHERNET else MPLS if protocol == GPE_MPLS else NOT_IP)


def _parse_geneve(packet: PacketParser) -> int:
    """RFC 8926 §3.4."""
    first_byte: int = packet.read_u8(packet.cursor)
    if first_byte >> 6:
        return UDP
    packet.add_encapsulation_id(packet.read_u32(packet.cursor + 4) >> 8)
    return packet.parse_ethertype(8 + first_byte * 4, 2)


def _parse_gtp(packet: PacketParser) -> int:
    """3GPP TS 29.281 §5. The TEID differs by direction, so it is excluded from `encapsulation_id`."""
    flags: int = packet.read_u8(packet.cursor)
    if flags >> 4 != 3 or packet.read_u8(packet.cursor + 1) != 0xFF:
        return UDP
    packet.cursor += 12 if flags & 7 else 8
    for _ in range(MAX_EXTENSION_COUNT):
        if packet.lacks_bytes(1):
            return TRUNCATED
        if not flags & 4 or packet.read_u8(packet.cursor - 1) == 0:
            return ANY_IP
        packet.cursor += packet.read_u8(packet.cursor) * 4
    return UDP


def _parse_l2tp(packet: PacketParser) -> int:
    """RFC 2661 §3.1, and RFC 3931 §4.1.2.1. The session ID differs by direction."""
    flags: int = packet.read_u16(packet.cursor)
    if flags & L2TP_CONTROL or flags & 15 not in (2, 3):
        return UDP
    if flags & 15 == 3:
        return packet.skip_header(4, L2TP_IN_IP)
    length: int = 6 + (2 if flags & L2TP_HAS_LENGTH else 0) + (4 if flags & L2TP_HAS_SEQUENCE else 0)
    if flags & L2TP_HAS_OFFSET:
        if packet.lacks_bytes(length + 2):
            return TRUNCATED
        length += 2 + packet.read_u16(packet.cursor + length)
    return packet.skip_header(length, PPP)


def _parse_tzsp(packet: PacketParser) -> int:
    """TaZmen Sniffer Protocol: version 1, type 0 or 1 (a received or a sent packet), link type, tags."""
    link_type: int = packet.read_u16(packet.cursor + 2)
    if packet.read_u16(packet.cursor) >> 1 != 0x80 or link_type not in (TZSP_ETHERNET, TZSP_WIFI):
        return UDP
    packet.cursor += 4
    for _ in range(MAX_EXTENSION_COUNT):
        if packet.lacks_bytes(2):
            return TRUNCATED
        tag: int = packet.read_u8(packet.cursor)
        packet.cursor += 1 if tag in (TZSP_TAG_PADDING, TZSP_TAG_END) else 2 + packet.read_u8(packet.cursor + 1)
        if tag == TZSP_TAG_END:
            if link_type == TZSP_ETHERNET:
                return ETHERNET
            layer, offset = parse_link_header(LINK_WIFI, packet.get_remaining())
            return packet.skip_header(offset, layer)
    return UDP
