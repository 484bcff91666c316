"""Builds packets with dpkt, and capture files from them.

Example: `data = build_pcap([build_frame(build_ethernet(build_ip(build_tcp(flags=SYN))))])`

`read_segments(data)` and `read_statistics(data)` pass `io.BytesIO(data)` to a `CaptureReader`.
"""

import io
import ipaddress
import struct
from collections import namedtuple
from types import SimpleNamespace

import dpkt

from tcpforensics.capture.flags import ACK
from tcpforensics.capture.reader import CaptureReader

NS_PER_SECOND = 10**9
START_TIME_NS = 1_700_000_000 * NS_PER_SECOND
CLIENT, SERVER = "10.0.0.1", "10.0.0.2"
CLIENT6, SERVER6 = "fd00::1", "fd00::2"

Frame = namedtuple("Frame", "time original_length data link_type interface comments")  # `FrameRecord`'s arguments

NOP = b"\x01"
SACK_PERMITTED = b"\x04\x02"


def build_option(kind, value=b""):
    return bytes([kind, len(value) + 2]) + value


def build_mss(size):
    return build_option(dpkt.tcp.TCP_OPT_MSS, struct.pack(">H", size))


def build_window_scale(shift):
    return build_option(dpkt.tcp.TCP_OPT_WSCALE, bytes([shift]))


def build_timestamps(tsval, tsecr):
    return NOP * 2 + build_option(dpkt.tcp.TCP_OPT_TIMESTAMP, struct.pack(">II", tsval % 2**32, tsecr % 2**32))


def build_sack(*blocks):
    edges = [struct.pack(">II", left % 2**32, right % 2**32) for left, right in blocks]
    return NOP * 2 + build_option(dpkt.tcp.TCP_OPT_SACK, b"".join(edges))


def pad_to_word(data):
    return data + bytes(-len(data) % 4)


def build_tcp(payload=b"", *, sport=40000, dport=80, seq=1000, ack=2000, flags=ACK, window=65535, options=b""):
    """`payload` is a bytes object or a byte count."""
    header = dpkt.tcp.TCP(sport=sport, dport=dport, seq=seq % 2**32, ack=ack % 2**32, flags=flags, win=window)
    header.opts, header.data = pad_to_word(options), bytes(payload)
    header.off = 5 + len(header.opts) // 4
    return header


def build_udp(payload, *, dport):
    return dpkt.udp.UDP(sport=50000, dport=dport, ulen=8 + len(payload), data=bytes(payload))


def build_ip(payload, *, src=CLIENT, dst=SERVER, protocol=None, ip_id=1, ttl=64, ecn=0):
    """Build IPv4 or IPv6, according to `src`. `protocol` is required unless `payload` is TCP or UDP."""
    if protocol is None:
        protocol = dpkt.ip.IP_PROTO_UDP if isinstance(payload, dpkt.udp.UDP) else dpkt.ip.IP_PROTO_TCP
    addresses = {"src": ipaddress.ip_address(src).packed, "dst": ipaddress.ip_address(dst).packed}
    if ":" not in src:
        return dpkt.ip.IP(**addresses, p=protocol, id=ip_id % 2**16, ttl=ttl, tos=ecn, data=payload)
    packet = dpkt.ip6.IP6(**addresses, nxt=protocol, hlim=ttl, plen=len(payload), data=bytes(payload))
    packet.fc = ecn
    return packet


def build_ip6(payload, *, src=CLIENT6, dst=SERVER6, **fields):
    return build_ip(payload, src=src, dst=dst, **fields)


def get_ethertype(packet):
    return dpkt.ethernet.ETH_TYPE_IP6 if bytes(packet)[0] >> 4 == 6 else dpkt.ethernet.ETH_TYPE_IP


def build_ethernet(payload, *, ethertype=None, vlans=(), source=b"\x02\0\0\0\0\x01"):
    tags = b"".join(struct.pack(">HH", dpkt.ethernet.ETH_TYPE_8021Q, vlan) for vlan in vlans)
    type_field = struct.pack(">H", get_ethertype(payload) if ethertype is None else ethertype)
    return b"\x02\0\0\0\0\x02" + source + tags + type_field + bytes(payload)


def build_sll2(packet, *, interface=1):
    return bytes(dpkt.sll2.SLL2(ethtype=get_ethertype(packet), intindex=interface, data=bytes(packet)))


def build_vxlan(inner_frame, *, vni=1):
    return build_ip(
        build_udp(struct.pack(">II", 1 << 27, vni << 8) + inner_frame, dport=4789), src="192.0.2.1", dst="192.0.2.2"
    )


def build_frame(data, *, time=START_TIME_NS, snaplen=None, link_type=1, interface=0, comments=()):
    data = bytes(data)
    return Frame(time, len(data), data[:snaplen], link_type, interface, tuple(comments))


def build_pcap(frames, *, order="<", nanoseconds=True, modified=False, link_type=None):
    """Build a pcap file from `frames`. `link_type` defaults to that of the first frame."""
    frames = list(frames)
    if link_type is None:
        link_type = frames[0].link_type if frames else 1
    magic, tick = (0xA1B2CD34, 1000) if modified else (0xA1B23C4D, 1) if nanoseconds else (0xA1B2C3D4, 1000)
    parts = [struct.pack(order + "IHHiIII", magic, 2, 4, 0, 0, 262144, link_type)]
    for frame in frames:
        seconds, fraction = divmod(frame.time, NS_PER_SECOND)
        parts.append(struct.pack(order + "4I", seconds, fraction // tick, len(frame.data), frame.original_length))
        parts.append(bytes(8 * modified) + frame.data)
    return b"".join(parts)


def build_block(block_type, body, options=(), order="<"):
    """Build a pcapng block. `options` holds (code, value) pairs."""
    body = pad_to_word(body)
    for code, value in [*options, (0, b"")] if options else []:
        body += struct.pack(order + "HH", code, len(value)) + pad_to_word(value)
    length = struct.pack(order + "I", len(body) + 12)
    return struct.pack(order + "I", block_type) + length + body + length


def build_section_block(order="<"):
    return build_block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order=order)


def build_interface_block(link_type=1, *, resolution=9, snaplen=0, options=(), order="<"):
    options = [*options] if resolution is None else [(9, bytes([resolution])), *options]
    return build_block(1, struct.pack(order + "HxxI", link_type, snaplen), options, order)


def build_packet_block(frame, *, options=(), order="<"):
    """`frame.time` is written unconverted, in units of the interface's resolution."""
    header = struct.pack(
        order + "5I", frame.interface, *divmod(frame.time, 2**32), len(frame.data), frame.original_length
    )
    return build_block(
        6, header + frame.data, [*((1, comment.encode()) for comment in frame.comments), *options], order
    )


def build_pcapng(frames, *, order="<"):
    """Build a pcapng file from `frames`, with an interface block for each interface ID."""
    frames = list(frames)
    links = {frame.interface: frame.link_type for frame in frames}
    interfaces = [
        build_interface_block(links.get(number, 1), order=order) for number in range(max(links, default=0) + 1)
    ]
    return b"".join(
        [build_section_block(order), *interfaces, *(build_packet_block(frame, order=order) for frame in frames)]
    )


def open_reader(*captures):
    """Each of `captures` is a file's contents or its path."""
    return CaptureReader([io.BytesIO(capture) if isinstance(capture, bytes) else capture for capture in captures])


def read_segments(*captures):
    """Return a copy of every segment's fields, plus `payload` and `sacks`."""
    reader, results = open_reader(*captures), []
    segment = reader.segment
    names = [name for name in dir(segment) if not name.startswith(("_", "sack_left", "sack_right"))]
    while reader.read_segment():
        sacks = [(segment.get_sack_left(index), segment.get_sack_right(index)) for index in range(segment.sack_count)]
        fields = {name: getattr(segment, name) for name in names}
        results.append(SimpleNamespace(**fields, payload=reader.get_payload(), sacks=sacks))
    return results


def read_records(*captures):
    reader, results = open_reader(*captures), []
    while reader.read_frame():
        record = reader.get_record()
        results.append(Frame(*(getattr(record, name) for name in Frame._fields)))
    return results


def read_statistics(*captures):
    reader = open_reader(*captures)
    while reader.read_segment():
        pass
    return reader.get_statistics()
