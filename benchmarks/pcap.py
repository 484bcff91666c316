"""Reads and writes the testbed's captures: little-endian, microsecond pcap of untagged Ethernet.

Shares no code with the product's reader, so that a bug there cannot cancel out in the measurements.
"""

import gzip
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

US_PER_S = 10**6
MAGIC = 0xA1B2C3D4
ETHERNET = 1
SNAPLEN = 128  # snap length of the recordings
MAX_SNAPLEN = 262144  # tcpdump's default; truncates nothing
FILE_HEADER = struct.Struct("<IHHiIII")
RECORD_HEADER = struct.Struct("<IIII")
IPV4, IPV6 = b"\x08\x00", b"\x86\xdd"
FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16


class PcapRecord(NamedTuple):
    micros: int
    size: int  # wire length
    frame: bytes
    interface: int = 0  # only pcapng and SLL2 can store it


class FrameHeaders(NamedTuple):
    """Offsets of a frame's TCP header and payload, and the header fields that the benchmarks use."""

    tcp_offset: int
    payload_offset: int
    length: int
    ports: tuple[int, int]
    seq: int
    flags: int
    source: bytes
    destination: bytes
    ip_id: bytes  # empty in IPv6


def parse_headers(frame: bytes) -> FrameHeaders | None:
    """Return None unless `frame` is TCP directly over IP, without IP options."""
    if frame[12:14] == IPV4 and frame[23] == 6:
        tcp, end = 34, 14 + int.from_bytes(frame[16:18])
        network = frame[26:30], frame[30:34], frame[18:20]
    elif frame[12:14] == IPV6 and frame[20] == 6:
        tcp, end = 54, 54 + int.from_bytes(frame[18:20])
        network = frame[22:38], frame[38:54], b""
    else:
        return None
    source_port, destination_port, seq, _, offset, flags = struct.unpack_from("!HHIIBB", frame, tcp)
    payload = tcp + (offset >> 4) * 4
    return FrameHeaders(tcp, payload, end - payload, (source_port, destination_port), seq, flags, *network)


def update_ip_checksum(frame: bytearray) -> bytes:
    """Recompute the IPv4 header checksum of `frame` (RFC 1071) and return the frame as bytes."""
    if frame[12:14] == IPV4:
        frame[24:26] = b"\0\0"
        frame[24:26] = (-sum(struct.unpack("!10H", frame[14:34])) % 0xFFFF).to_bytes(2)
    return bytes(frame)


def load_capture(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def read_records(capture: bytes) -> Iterator[PcapRecord]:
    magic, *_, link_type = FILE_HEADER.unpack_from(capture)
    if (magic, link_type) != (MAGIC, ETHERNET):
        raise ValueError(f"expected a little-endian microsecond Ethernet pcap, got {magic=:#x}, {link_type=}")
    offset = FILE_HEADER.size
    while offset < len(capture):
        seconds, micros, caplen, size = RECORD_HEADER.unpack_from(capture, offset)
        offset += RECORD_HEADER.size + caplen
        yield PcapRecord(seconds * US_PER_S + micros, size, capture[offset - caplen : offset])


def encode_chunks(
    records: Iterable[PcapRecord], snaplen: int = MAX_SNAPLEN, link_type: int = ETHERNET
) -> Iterator[bytes]:
    """Yield a pcap file in chunks, so that a large file need not fit in memory."""
    yield FILE_HEADER.pack(MAGIC, 2, 4, 0, 0, snaplen, link_type)
    for micros, size, frame, _ in records:
        captured = frame[:snaplen]
        yield RECORD_HEADER.pack(*divmod(micros, US_PER_S), len(captured), size) + captured


def encode_capture(records: Iterable[PcapRecord], snaplen: int = MAX_SNAPLEN) -> bytes:
    return b"".join(encode_chunks(records, snaplen))
