"""Link types, and header parsers for the less common ones.

Each parser takes a frame and returns the next layer and its offset. A truncated frame raises `struct.error`.
"""

import struct
from collections.abc import Callable

lazy from dpkt import pcap

from tcpforensics.capture import layers

# https://www.tcpdump.org/linktypes.html
LINK_NULL = 0
LINK_ETHERNET = 1
LINK_RAW = 101
LINK_WIFI = 105
LINK_LOOP = 108
LINK_SLL = 113
LINK_IPV4 = 228
LINK_IPV6 = 229
LINK_SLL2 = 276

SLL_PACKET_OUTGOING = 4
SLL_OUTGOING = 1 << 48  # in `Segment.interface_id`: SLL names no interface, but tells egress from ingress

type LayerOffset = tuple[int, int]
type LinkParser = Callable[[memoryview], LayerOffset]

NFLOG_PAYLOAD = 9
RADIOTAP_PADDED = 0x20
SNAP_HEADER = b"\xaa\xaa\x03\0\0\0"  # RFC 1042


def make_fixed_parser(layer: int, offset: int) -> LinkParser:
    return lambda frame: (layer, offset)


def parse_cisco_hdlc(frame: memoryview) -> LayerOffset:
    address, ethertype = struct.unpack_from(">BxH", frame)
    layer = ethertype if ethertype >= layers.MIN_ETHERTYPE else layers.NOT_IP
    return (layers.PPP, 0) if address == 0xFF else (layer, 4)


def parse_nflog(frame: memoryview) -> LayerOffset:
    """Attributes use the capturing host's byte order, inferred here from their small type values."""
    cursor = 4
    while True:
        length, attribute_type = struct.unpack_from("<HH", frame, cursor)
        if attribute_type & 0xFF in (0, 0x80):
            length, attribute_type = struct.unpack_from(">HH", frame, cursor)
        if attribute_type == NFLOG_PAYLOAD:
            return layers.ANY_IP, cursor + 4
        if length < 4:
            return layers.MALFORMED, cursor
        cursor += (length + 3) & ~3


def parse_pflog(frame: memoryview) -> LayerOffset:
    return layers.ANY_IP, (struct.unpack_from("B", frame)[0] + 3) & ~3


def parse_wifi(frame: memoryview, is_padded: bool = False) -> LayerOffset:
    """IEEE 802.11-2020 §9.3.2.1."""
    frame_control, flags = struct.unpack_from("BB", frame)
    if frame_control & 0x4F != 0x08:  # version 0, a data frame, and not a "null" one
        return layers.WIFI_NO_DATA, 0
    cursor = 30 if flags & 3 == 3 else 24  # four addresses if both To DS and From DS are set
    is_amsdu = False
    if frame_control & 0x80:
        is_amsdu = struct.unpack_from("B", frame, cursor)[0] & 0x80
        cursor += 6 if flags & 0x80 else 2  # QoS control, and HT control
    if is_padded:
        cursor = (cursor + 3) & ~3
    layer, llc_offset = (layers.WIFI_SUBFRAME, 14) if is_amsdu else (layers.LLC, 0)
    if not flags & 0x40:
        return layer, cursor
    # Some drivers decrypt a frame but leave its Protected bit set, with or without the WEP or CCMP header.
    offsets = [start for start in (cursor, cursor + 4, cursor + 8) if frame[start + llc_offset :][:6] == SNAP_HEADER]
    return (layer, offsets[0]) if offsets else (layers.WIFI_ENCRYPTED, 0)


def parse_radiotap(frame: memoryview) -> LayerOffset:
    length, present = struct.unpack_from("<2xHI", frame)
    cursor = 8
    while struct.unpack_from("<I", frame, cursor - 4)[0] >> 31:  # another presence bitmap follows
        cursor += 4
    if present & 1:
        cursor = (cursor + 15) & ~7  # the aligned 64-bit TSFT field precedes the flags
    is_padded = present & 2 and struct.unpack_from("B", frame, cursor)[0] & RADIOTAP_PADDED
    layer, offset = parse_wifi(frame[length:], bool(is_padded))
    return layer, length + offset


def make_pseudo_header_parser(struct_format: str) -> LinkParser:
    """Return a parser for a header that holds its own length and the inner link type, as in `struct_format`."""

    def parse_header(frame: memoryview) -> LayerOffset:
        length, link_type = struct.unpack_from(struct_format, frame)
        if link_type not in INNER_LINK_PARSERS:
            return layers.NOT_IP, 0
        layer, offset = INNER_LINK_PARSERS[link_type](frame[length:])
        return layer, length + offset

    return parse_header


INNER_LINK_PARSERS: dict[int, LinkParser] = {
    LINK_NULL: make_fixed_parser(layers.ANY_IP, 4),
    LINK_ETHERNET: make_fixed_parser(layers.ETHERNET, 0),
    9: make_fixed_parser(layers.PPP, 0),
    10: make_fixed_parser(layers.LLC, 13),  # FDDI
    12: make_fixed_parser(layers.ANY_IP, 0),  # DLT_RAW on most systems
    14: make_fixed_parser(layers.ANY_IP, 0),  # DLT_RAW on OpenBSD
    50: parse_cisco_hdlc,  # or PPP in HDLC framing
    51: make_fixed_parser(layers.PPPOE, 0),
    LINK_RAW: make_fixed_parser(layers.ANY_IP, 0),
    104: parse_cisco_hdlc,
    LINK_WIFI: parse_wifi,
    109: make_fixed_parser(layers.ANY_IP, 12),  # BSD's IPsec interface
    117: parse_pflog,
    127: parse_radiotap,
    204: make_fixed_parser(layers.PPP, 1),  # after a direction byte
    239: parse_nflog,
}
LINK_PARSERS = {
    **INNER_LINK_PARSERS,
    149: make_pseudo_header_parser("<I4xI"),  # pktap on macOS
    192: make_pseudo_header_parser("<2xHI"),  # PPI
    258: make_pseudo_header_parser("<I4xI"),  # pktap
}
SUPPORTED_LINKS = frozenset((*LINK_PARSERS, LINK_LOOP, LINK_SLL, LINK_IPV4, LINK_IPV6, LINK_SLL2))


def parse_link_header(link_type: int, frame: memoryview) -> LayerOffset:
    if link_type not in LINK_PARSERS:
        return layers.NOT_A_PACKET if link_type < 0 else layers.UNKNOWN_LINK, 0
    try:
        return LINK_PARSERS[link_type](frame)
    except struct.error:
        return layers.TRUNCATED, 0


def format_link_type(link_type: int) -> str:
    names = [name[4:] for name, number in vars(pcap).items() if name.startswith("DLT_") and number == link_type]
    return f"link type {link_type} ({names[0]})" if names else f"link type {link_type}"
