# cython: language_level=3
"""Decodes a frame's link-layer and tunnel headers down to TCP.

Each `_parse_*` function reads a header at `packet.cursor`, advances past it, and returns the next layer.
"""

from tcpforensics.capture.file_reader import CaptureFileReader
from tcpforensics.capture.layers import (
    ANY_IP,
    AUTHENTICATION,
    DESTINATION_OPTIONS,
    ERSPAN,
    ERSPAN_3,
    ETHERNET,
    ETHERNET_IN_IP,
    FABRICPATH,
    FRAGMENT,
    GRE,
    HOP_BY_HOP,
    ICMP,
    ICMPV6,
    IPV4,
    IPV4_IN_IP,
    IPV6,
    IPV6_IN_IP,
    L2TP,
    L2TP_IN_IP,
    LEGACY_QINQ,
    LLC,
    MIN_ETHERTYPE,
    MPLS,
    MPLS_IN_IP,
    MPLS_MULTICAST,
    NESTING_TOO_DEEP,
    NOT_IP,
    PPP,
    PPPOE,
    ROUTING,
    SERVICE_VLAN,
    TCP,
    TRUNCATED,
    UDP,
    VLAN,
    WIFI_SUBFRAME,
)
from tcpforensics.capture.link_types import (
    LINK_ETHERNET,
    LINK_IPV4,
    LINK_IPV6,
    LINK_LOOP,
    LINK_NULL,
    LINK_RAW,
    LINK_SLL,
    LINK_SLL2,
    SLL_OUTGOING,
    SLL_PACKET_OUTGOING,
    parse_link_header,
)
from tcpforensics.capture.packet_parser import PacketParser
from tcpforensics.capture.segment import Segment, pack_address
from tcpforensics.capture.udp_tunnels import parse_l2tp_session, parse_udp_tunnel
from tcpforensics.common.native import Native
from tcpforensics.protocols.message_types import DNS_MESSAGE, DNS_PORT

MAX_HEADER_DEPTH = 64  # allows 12 nested tunnels

PPP_ADDRESS = 0xFF03  # address and control bytes
PPP_IPV4 = 0x21
PPP_IPV6 = 0x57
PPP_MPLS = 0x281
FRAGMENTATION_NEEDED = 0x0304  # ICMP's type and code
UNREACHABLE = 3
TIME_EXCEEDED = 11
UNREACHABLE_6 = 1
TIME_EXCEEDED_6 = 3
PACKET_TOO_BIG = 2  # ICMPv6's type

GRE_CHECKSUM = 0x8000
GRE_ROUTING = 0x4000
GRE_KEY = 0x2000
GRE_SEQUENCE = 0x1000
GRE_ACK = 0x80  # in version 1
GRE_VERSION = 7


class FrameDecoder(Native):
    packet: PacketParser

    def __init__(self, segment: Segment, tunnel_ports: dict[int, int]) -> None:
        self.packet = PacketParser(segment, tunnel_ports)

    def decode(self, file_reader: CaptureFileReader) -> int:
        """Return TCP if the segment was filled, else the layer at which decoding stopped."""
        packet: PacketParser = self.packet
        packet.begin_frame(file_reader)
        layer: int = (
            packet.seek_subframe() if packet.next_subframe else _parse_link_layer(packet, file_reader.link_type)
        )
        for _ in range(MAX_HEADER_DEPTH):
            if layer == IPV4:
                layer = packet.parse_ipv4()
            elif layer == TCP:
                return packet.parse_tcp()
            elif layer == IPV6:
                layer = packet.parse_ipv6()
            else:
                offset: int = packet.cursor
                next_layer: int = _parse_other_layer(packet, layer)
                if next_layer == layer and packet.cursor == offset:
                    return layer
                layer = next_layer
        return NESTING_TOO_DEEP


def _parse_link_layer(packet: PacketParser, link_type: int) -> int:
    if link_type == LINK_ETHERNET:
        return _parse_ethernet(packet)
    if link_type == LINK_SLL2:
        if not packet.lacks_bytes(20):
            packet.segment.interface_id += packet.read_u32(packet.cursor + 4) << 16
        return packet.parse_ethertype(20, 0)
    if link_type == LINK_SLL:
        if not packet.lacks_bytes(16) and packet.read_u16(packet.cursor) == SLL_PACKET_OUTGOING:
            packet.segment.interface_id += SLL_OUTGOING
        return packet.parse_ethertype(16, 14)
    if link_type in (LINK_RAW, LINK_IPV4, LINK_IPV6):
        return packet.detect_ip_version()
    if link_type in (LINK_NULL, LINK_LOOP):
        return packet.skip_header(4, ANY_IP)  # the address family's value and byte order vary by OS
    layer, offset = parse_link_header(link_type, packet.get_remaining())
    return packet.skip_header(offset, layer)


def _parse_other_layer(packet: PacketParser, layer: int) -> int:
    if layer in (VLAN, SERVICE_VLAN, LEGACY_QINQ):
        return _parse_vlan(packet)
    if layer == UDP:
        return _parse_udp(packet)
    if layer in (ETHERNET, ETHERNET_IN_IP):
        return _parse_ethernet(packet)
    if layer in (ANY_IP, IPV4_IN_IP, IPV6_IN_IP):
        return packet.detect_ip_version()
    if layer in (HOP_BY_HOP, ROUTING, DESTINATION_OPTIONS, AUTHENTICATION, FRAGMENT):
        return packet.parse_extension_header(layer)
    if layer in (MPLS, MPLS_MULTICAST, MPLS_IN_IP):
        return _parse_mpls(packet)
    if layer in (ICMP, ICMPV6):
        return _parse_icmp(packet, layer)
    if layer in (ERSPAN, ERSPAN_3):
        return _parse_erspan(packet, layer)
    if layer == GRE:
        return _parse_gre(packet)
    if layer == LLC:
        return _parse_llc(packet)
    if layer == WIFI_SUBFRAME:
        return packet.parse_subframe()
    if layer == L2TP_IN_IP:
        return parse_l2tp_session(packet)
    if layer == FABRICPATH:
        return packet.skip_header(2, ETHERNET)  # the forwarding tag and the TTL
    if layer == PPPOE:
        return packet.skip_header(6, PPP)
    return _parse_ppp(packet) if layer == PPP else layer


def _parse_ethernet(packet: PacketParser) -> int:
    return packet.parse_ethertype(14, 12)


def _parse_vlan(packet: PacketParser) -> int:
    if packet.lacks_bytes(4):
        return TRUNCATED
    packet.add_encapsulation_id(packet.read_u16(packet.cursor) & 0xFFF)
    return packet.parse_ethertype(4, 2)


def _parse_llc(packet: PacketParser) -> int:
    """RFC 1042, and the bridge tunnel of IEEE 802.1H."""
    is_snap: bool = not packet.lacks_bytes(8) and packet.read_u32(packet.cursor) >> 8 == 0xAAAA03
    if not is_snap or packet.read_u32(packet.cursor + 2) & 0xFFFFFF not in (0, 0xF8):
        return NOT_IP
    return packet.parse_ethertype(8, 6)


def _parse_mpls(packet: PacketParser) -> int:
    """RFC 3032. MPLS has no payload type field, so infer the type from the first nibble (RFC 4928)."""
    if packet.lacks_bytes(5):
        return TRUNCATED
    if not packet.read_u8(packet.cursor + 2) & 1:
        return packet.skip_header(4, MPLS)
    version: int = packet.read_u8(packet.cursor + 4) >> 4
    if version in (4, 6):
        return packet.skip_header(4, ANY_IP)
    return packet.skip_header(8 if version == 0 else 4, ETHERNET)  # a pseudowire, with or without its control word


def _parse_ppp(packet: PacketParser) -> int:
    """RFC 1661 §6.5 and §6.6: the address field and the protocol's first byte may be compressed away."""
    if packet.lacks_bytes(2):
        return TRUNCATED
    protocol: int = packet.read_u16(packet.cursor)
    if protocol == PPP_ADDRESS:
        return packet.skip_header(2, PPP)
    length: int = 1 if protocol & 0x100 else 2
    if length == 1:
        protocol >>= 8
    if protocol in (PPP_IPV4, PPP_IPV6):
        return packet.skip_header(length, ANY_IP)
    return packet.skip_header(length, MPLS if protocol == PPP_MPLS else NOT_IP)


def _parse_icmp(packet: PacketParser, layer: int) -> int:
    """Decode the packet that an error quotes (RFC 792, RFC 1191 §4, RFC 4443 §3)."""
    segment: Segment = packet.segment
    if packet.lacks_bytes(8) or not segment.is_tcp:
        return layer
    type_and_code: int = packet.read_u16(packet.cursor)
    icmp_type: int = type_and_code >> 8
    if layer == ICMP and type_and_code == FRAGMENTATION_NEEDED:
        segment.next_hop_mtu = packet.read_u16(packet.cursor + 6)
    elif layer == ICMPV6 and icmp_type == PACKET_TOO_BIG:
        segment.next_hop_mtu = packet.read_u32(packet.cursor + 4)
    elif not (
        icmp_type in (UNREACHABLE, TIME_EXCEEDED) if layer == ICMP else icmp_type in (UNREACHABLE_6, TIME_EXCEEDED_6)
    ):
        return layer
    segment.is_tcp, segment.icmp_type_and_code = False, type_and_code
    segment.payload_prefix = pack_address(segment.is_ipv6, segment.src_high, segment.src_low)
    return packet.skip_header(8, ANY_IP)


def _parse_udp(packet: PacketParser) -> int:
    if packet.lacks_bytes(16):
        return UDP
    offset: int = packet.cursor
    source_port: int = packet.read_u16(offset)
    port: int = packet.read_u16(offset + 2)
    if DNS_PORT in (port, source_port) and packet.segment.is_tcp:
        packet.segment.is_tcp, packet.segment.message_type = False, DNS_MESSAGE
        packet.segment.src_port, packet.segment.dst_port = source_port, port
        packet.segment.payload_len = packet.segment.captured_len = 0
        packet.keep_prefix(offset + 8)
        return UDP
    tunnel: int = packet.tunnel_ports.get(port, UDP)
    if tunnel == UDP and packet.tunnel_ports.get(source_port) == L2TP:  # its replies go to the initiator's port
        tunnel = L2TP
    if tunnel == UDP:
        return UDP
    packet.cursor += 8
    layer: int = parse_udp_tunnel(packet, tunnel)
    if layer == UDP:
        packet.cursor = offset
    return layer


def _parse_gre(packet: PacketParser) -> int:
    """RFC 2890 §2, and PPTP's version 1 (RFC 2637 §4.1), whose key differs by direction."""
    if packet.lacks_bytes(12):
        return GRE
    flags: int = packet.read_u16(packet.cursor)
    protocol: int = packet.read_u16(packet.cursor + 2)
    if protocol < MIN_ETHERTYPE or flags & GRE_ROUTING:
        return GRE
    length: int = 8 if flags & GRE_CHECKSUM else 4
    if flags & (GRE_KEY | GRE_VERSION) == GRE_KEY:
        key: int = packet.read_u32(packet.cursor + length)
        # RFC 7637 §3.2: drop the FlowID.
        packet.add_encapsulation_id(key >> 8 if protocol == ETHERNET and key >> 8 else key)
    length += (4 if flags & GRE_KEY else 0) + (4 if flags & GRE_SEQUENCE else 0)
    length += 4 if flags & GRE_ACK and flags & 1 else 0
    is_erspan_type_1: bool = protocol == ERSPAN and not flags & GRE_SEQUENCE
    return packet.skip_header(length, ETHERNET if is_erspan_type_1 else protocol)


def _parse_erspan(packet: PacketParser, layer: int) -> int:
    """Types II and III of draft-foschiano-erspan."""
    if layer == ERSPAN:
        return packet.skip_header(8, ETHERNET)
    if packet.lacks_bytes(12):
        return TRUNCATED
    flags: int = packet.read_u16(packet.cursor + 10)
    return packet.skip_header(20 if flags & 1 else 12, ANY_IP if flags >> 10 & 31 == 2 else ETHERNET)
