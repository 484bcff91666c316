"""Converts records to another file format or encapsulation. Each encoder yields the file in chunks."""

import struct
from collections.abc import Callable, Iterable, Iterator

from benchmarks import pcap
from benchmarks.pcap import IPV4, IPV6, PcapRecord

FormatEncoder = Callable[[Iterable[PcapRecord]], Iterator[bytes]]
LINUX_SLL2 = 276
SECTION_HEADER_BLOCK, INTERFACE_BLOCK, ENHANCED_PACKET_BLOCK = 0x0A0D0D0A, 1, 6
BYTE_ORDER_MAGIC = 0x1A2B3C4D
UDP, VXLAN_PORT = 17, 4789
IPV6_PREFIX = bytes.fromhex("fd00") + bytes(10)


def replace_frame(record: PcapRecord, frame: bytes) -> PcapRecord:
    return PcapRecord(record.micros, record.size + len(frame) - len(record.frame), frame, record.interface)


def add_vlan_tag(record: PcapRecord, vlan: int = 100) -> PcapRecord:
    return replace_frame(record, record.frame[:12] + b"\x81\x00" + vlan.to_bytes(2) + record.frame[12:])


def translate_to_ipv6(record: PcapRecord) -> PcapRecord:
    """Translate per RFC 7915 §4.1, mapping 10.13.1.1 to fd00::a0d:101. The IP ID is discarded."""
    frame = record.frame
    if frame[12:14] != IPV4:
        return record
    header = struct.pack("!IHBB", 6 << 28 | frame[15] << 20, int.from_bytes(frame[16:18]) - 20, frame[23], frame[22])
    addresses = IPV6_PREFIX + frame[26:30] + IPV6_PREFIX + frame[30:34]
    return replace_frame(record, frame[:12] + IPV6 + header + addresses + frame[34:])


def encapsulate_vxlan(record: PcapRecord, vni: int = 42) -> PcapRecord:
    """Encapsulate per RFC 7348 §5. The tunnel endpoint addresses derive from the inner MAC addresses."""
    frame = record.frame
    udp_length = min(record.size + 16, 0xFFFF - 20)  # a maximum-size TSO frame would overflow the outer length
    ip = struct.pack("!BxHxxHBBxx", 0x45, 20 + udp_length, 0x4000, 64, UDP)
    addresses = bytes((192, 0, 2, frame[11], 192, 0, 2, frame[5]))
    outer = pcap.update_ip_checksum(bytearray(frame[:12] + IPV4 + ip + addresses))
    return replace_frame(
        record, outer + struct.pack("!HHHxxII", 49152, VXLAN_PORT, udp_length, 8 << 24, vni << 8) + frame
    )


def encode_sll2(records: Iterable[PcapRecord]) -> Iterator[bytes]:
    """Encode as `tcpdump -i any` does, with packet type PACKET_OTHERHOST."""

    def add_sll2_header(record: PcapRecord) -> PcapRecord:
        frame, ethernet, other_host = record.frame, 1, 3
        header = struct.pack("!2sxxIHBB8s", frame[12:14], record.interface + 1, ethernet, other_host, 6, frame[6:12])
        return replace_frame(record, header + frame[14:])

    return pcap.encode_chunks(map(add_sll2_header, records), link_type=LINUX_SLL2)


def encode_pcapng(records: Iterable[PcapRecord]) -> Iterator[bytes]:
    yield _encode_block(SECTION_HEADER_BLOCK, struct.pack("<IHHq", BYTE_ORDER_MAGIC, 1, 0, -1))
    interface_count = 0
    for micros, size, frame, interface in records:
        while interface_count <= interface:
            interface_count += 1
            yield _encode_block(INTERFACE_BLOCK, struct.pack("<HxxI", pcap.ETHERNET, pcap.MAX_SNAPLEN))
        yield _encode_block(
            ENHANCED_PACKET_BLOCK, struct.pack("<5I", interface, *divmod(micros, 2**32), len(frame), size) + frame
        )


def _encode_block(block_type: int, body: bytes) -> bytes:
    padding = bytes(-len(body) % 4)
    length = struct.pack("<I", 12 + len(body) + len(padding))
    return struct.pack("<I", block_type) + length + body + padding + length


FORMATS: dict[str, FormatEncoder] = {
    "pcapng": encode_pcapng,
    "ipv6": lambda records: pcap.encode_chunks(map(translate_to_ipv6, records)),
    "vlan": lambda records: pcap.encode_chunks(map(add_vlan_tag, records)),
    "sll2": encode_sll2,
    "vxlan": lambda records: pcap.encode_chunks(map(encapsulate_vxlan, records)),
}
