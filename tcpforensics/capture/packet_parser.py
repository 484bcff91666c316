# cython: language_level=3
"""Parses one frame's IP and TCP headers into a `Segment`.

Each `parse_*` method reads a header at `cursor`, advances past it, and returns the next layer (see `layers.py`).
"""

from tcpforensics.capture.file_reader import CaptureFileReader
from tcpforensics.capture.flags import ABSENT, MAX_WINDOW_SCALE, PSH, SYN
from tcpforensics.capture.layers import (
    AUTHENTICATION,
    FRAGMENT,
    IPV4,
    IPV6,
    LLC,
    MALFORMED,
    MALFORMED_TCP,
    MIN_ETHERTYPE,
    NOT_IP,
    PENDING_FRAGMENT,
    ROUTING,
    TCP,
    TRUNCATED,
    TRUNCATED_TCP,
    WIFI_SUBFRAME,
)
from tcpforensics.capture.reassembly import FragmentReassembler
from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import ByteView, Native, checks_its_bounds
from tcpforensics.protocols.message_types import DNS_MESSAGE, DNS_PORT, MAX_PREFIX_BYTES, RECOGNIZED_BYTES, UNRECOGNIZED
from tcpforensics.protocols.recognizer import is_prefix_needed, recognize_message

SIGN_BIT = 1 << 31
HIGH_WORD = 1 << 32
MASK40 = (1 << 40) - 1
FRAGMENT_BITS = 0x3FFF  # "more fragments" and the offset
SUBFRAME_HEADER_BYTES = 14
MIN_ETHERNET_PAYLOAD = 46

OPTION_EOL = 0
OPTION_NOP = 1
OPTION_MSS = 2
OPTION_WINDOW_SCALE = 3
OPTION_SACK_PERMITTED = 4
OPTION_SACK = 5
OPTION_TIMESTAMPS = 8
OPTION_MPTCP = 30
OPTION_FAST_OPEN = 34
OPTION_EXPERIMENT = 254
EXPERIMENTAL_FAST_OPEN = 0xF989  # RFC 7413 §9
PADDED_TIMESTAMPS = 0x0101080A  # RFC 7323 appendix A


class PacketParser(Native):
    segment: Segment
    reassembler: FragmentReassembler
    truncated_options_count: int
    required_snaplen: int
    padded_count: int  # segments whose IP length includes link padding
    cursor: int
    next_subframe: int  # offset of the current Wi-Fi frame's next subframe; 0 if there is none
    tunnel_ports: dict[int, int]  # the layer of each UDP port

    _view: ByteView
    _buffer: memoryview
    _refill_count: int
    _frame_start: int
    _end: int  # of the captured bytes of the innermost packet
    _wire_end: int  # end of that packet before snaplen truncation
    _ip_start: int

    def __init__(self, segment: Segment, tunnel_ports: dict[int, int]) -> None:
        self.segment, self.tunnel_ports = segment, tunnel_ports
        self.reassembler = FragmentReassembler()

    def invalidate_buffer(self) -> None:
        self._refill_count = 0

    def begin_frame(self, file_reader: CaptureFileReader) -> None:
        """Move `cursor` to the start of the current frame."""
        if self._refill_count != file_reader.refill_count:
            self._set_buffer(file_reader.buffer, file_reader.refill_count)
        self._frame_start = self.cursor = file_reader.frame_start
        self._end = file_reader.frame_start + file_reader.captured_len
        self._wire_end = file_reader.frame_start + max(file_reader.captured_len, file_reader.original_len)
        self.segment.time_ns = file_reader.time_ns
        self.segment.interface_id = file_reader.interface_id
        self.segment.encapsulation_id = 0
        self.segment.next_hop_mtu = self.segment.icmp_type_and_code = ABSENT
        self.segment.is_tcp, self.segment.message_type = True, UNRECOGNIZED
        if self.segment.payload_prefix is not None:
            self.segment.payload_prefix = None

    def _set_buffer(self, buffer: memoryview, refill_count: int) -> None:
        self._view = self._buffer = buffer
        self._refill_count = refill_count

    def get_payload(self) -> bytes:
        return self._buffer[self.cursor : self.cursor + self.segment.captured_len].tobytes()

    def get_remaining(self) -> memoryview:
        return self._buffer[self.cursor : self._end]

    def read_u8(self, offset: int) -> int:
        return self._view[offset]

    def read_u16(self, offset: int) -> int:
        return self._view[offset] << 8 | self._view[offset + 1]

    def read_u32(self, offset: int) -> int:
        self._check_bounds(offset, 4)
        return self._read_u32_unchecked(offset)

    def _check_bounds(self, offset: int, length: int) -> None:
        if offset < 0 or offset + length > len(self._view):
            raise IndexError

    @checks_its_bounds
    def _read_u32_unchecked(self, offset: int) -> int:
        """The caller must call `_check_bounds` first; the hot paths do so once per header."""
        value: int = self._view[offset]
        return ((value << 8 | self._view[offset + 1]) << 8 | self._view[offset + 2]) << 8 | self._view[offset + 3]

    def _read_i64(self, offset: int) -> int:
        return ((self.read_u32(offset) ^ SIGN_BIT) - SIGN_BIT) * HIGH_WORD + self.read_u32(offset + 4)

    def lacks_bytes(self, length: int) -> bool:
        return self.cursor + length > self._end

    def skip_header(self, length: int, next_layer: int) -> int:
        self.cursor += length
        return next_layer

    def add_encapsulation_id(self, identifier: int) -> None:
        if identifier:
            self.segment.encapsulation_id = (self.segment.encapsulation_id * 1_000_003 + identifier) & MASK40

    def parse_ethertype(self, length: int, type_offset: int) -> int:
        if self.lacks_bytes(length):
            return TRUNCATED
        ethertype: int = self.read_u16(self.cursor + type_offset)
        return self.skip_header(length, ethertype if ethertype >= MIN_ETHERTYPE else LLC)

    def parse_subframe(self) -> int:
        """IEEE 802.11-2020 §9.3.2.2: an A-MSDU subframe has two addresses and a length, and is padded to 4 bytes."""
        if self.lacks_bytes(SUBFRAME_HEADER_BYTES):
            return TRUNCATED
        next_offset: int = self.cursor + (SUBFRAME_HEADER_BYTES + self.read_u16(self.cursor + 12) + 3 & ~3)
        is_in_frame: bool = self._refill_count != 0  # and not in a reassembled datagram
        if is_in_frame and next_offset + SUBFRAME_HEADER_BYTES <= self._wire_end:
            self.next_subframe = next_offset
        return self.skip_header(SUBFRAME_HEADER_BYTES, LLC)

    def seek_subframe(self) -> int:
        self._frame_start = self.cursor = self.next_subframe
        self.next_subframe = 0
        return WIFI_SUBFRAME

    def detect_ip_version(self) -> int:
        if self.lacks_bytes(1):
            return TRUNCATED
        version: int = self.read_u8(self.cursor) >> 4
        return IPV4 if version == 4 else IPV6 if version == 6 else NOT_IP

    def _set_ip_bounds(self, length: int) -> None:
        """Exclude link padding. With segmentation offload `length` may be 0; the frame's length then applies."""
        self._ip_start = self.cursor
        if length:
            self._wire_end = self.cursor + length
            self._end = min(self._end, self._wire_end)

    def parse_ipv4(self) -> int:
        if self.lacks_bytes(20):
            return TRUNCATED
        offset: int = self.cursor
        self._check_bounds(offset, 20)
        word0: int = self._read_u32_unchecked(offset)  # version, IHL, DSCP and ECN, total length (RFC 791 §3.1)
        header_len: int = (word0 >> 24 & 15) * 4
        if word0 >> 28 != 4 or header_len < 20 or 0 < word0 & 0xFFFF < header_len:
            return MALFORMED
        self._set_ip_bounds(word0 & 0xFFFF)
        word1: int = self._read_u32_unchecked(offset + 4)  # ID, flags, fragment offset
        ttl_protocol: int = self._read_u32_unchecked(offset + 8) >> 16  # TTL, protocol
        self.cursor += header_len
        self.segment.is_ipv6 = False
        self.segment.ecn = word0 >> 16 & 3
        self.segment.ip_id = word1 >> 16
        self.segment.ttl = ttl_protocol >> 8
        self.segment.src_high = self.segment.dst_high = 0
        self.segment.src_low = self._read_u32_unchecked(offset + 12)
        self.segment.dst_low = self._read_u32_unchecked(offset + 16)
        if word1 & FRAGMENT_BITS:
            return self._add_fragment(ttl_protocol & 0xFF, word1 >> 16, (word1 & 0x1FFF) * 8, word1 & 0x2000 == 0)
        return ttl_protocol & 0xFF

    def parse_ipv6(self) -> int:
        if self.lacks_bytes(40):
            return TRUNCATED
        offset: int = self.cursor
        word0: int = self.read_u16(offset)  # version, traffic class (RFC 8200 §3)
        if word0 >> 12 != 6:
            return MALFORMED
        word1: int = self.read_u32(offset + 4)  # payload length, next header, hop limit
        self._set_ip_bounds(40 + (word1 >> 16) if word1 >> 16 else 0)
        self.segment.is_ipv6 = True
        self.segment.ecn = word0 >> 4 & 3
        self.segment.ip_id = ABSENT
        self.segment.ttl = word1 & 0xFF
        self.segment.src_high, self.segment.src_low = self._read_i64(offset + 8), self._read_i64(offset + 16)
        self.segment.dst_high, self.segment.dst_low = self._read_i64(offset + 24), self._read_i64(offset + 32)
        return self.skip_header(40, word1 >> 8 & 0xFF)

    def parse_extension_header(self, layer: int) -> int:
        """RFC 8200 §4, RFC 4302 §2.2."""
        if self.lacks_bytes(8):
            return TRUNCATED
        offset: int = self.cursor
        next_layer: int = self.read_u8(offset)
        if layer == FRAGMENT:
            self.cursor += 8
            field: int = self.read_u16(offset + 2) & 0xFFF9  # fragment offset and "more fragments"
            if not field:
                return next_layer
            return self._add_fragment(next_layer, self.read_u32(offset + 4), field & ~1, field & 1 == 0)
        units: int = self.read_u8(offset + 1)
        length: int = (units + 2) * 4 if layer == AUTHENTICATION else (units + 1) * 8
        # While Segments Left > 0, the final destination is the first list entry (RFC 8754 §2, RFC 6275 §6.4).
        has_address: bool = layer == ROUTING and length >= 24 and not self.lacks_bytes(24)
        if has_address and self.read_u8(offset + 2) in (2, 4) and self.read_u8(offset + 3):
            self.segment.dst_high, self.segment.dst_low = self._read_i64(offset + 8), self._read_i64(offset + 16)
        return self.skip_header(length, next_layer)

    def _add_fragment(self, protocol: int, identifier: int, start: int, is_last: bool) -> int:
        """Buffer the fragment at offset `start`. If it completes the datagram, continue in the reassembled payload."""
        segment: Segment = self.segment
        if not segment.is_tcp:
            return PENDING_FRAGMENT if start else protocol
        if self.lacks_bytes(0) or self._wire_end - self.cursor > 0xFFFF:
            return TRUNCATED
        addresses = (segment.src_high, segment.src_low, segment.dst_high, segment.dst_low)
        key = (addresses, protocol, identifier, segment.encapsulation_id, segment.interface_id)
        data, length = self.get_remaining(), self._wire_end - self.cursor
        datagram = self.reassembler.add_fragment(key, segment.time_ns, start, length, data, is_last, protocol == TCP)
        if datagram is None:
            return PENDING_FRAGMENT
        self._set_buffer(memoryview(datagram[0]), 0)
        self._frame_start -= self.cursor
        self._ip_start -= self.cursor
        self.cursor = 0
        self._end = len(self._view)
        self._wire_end = datagram[1]
        return protocol

    def parse_tcp(self) -> int:
        segment: Segment = self.segment
        offset: int = self.cursor
        if not segment.is_tcp and not self.lacks_bytes(4):
            segment.src_port, segment.dst_port = self.read_u16(offset), self.read_u16(offset + 2)
            segment.payload_len = segment.captured_len = 0
            return TCP
        if self.lacks_bytes(1):
            return TRUNCATED if offset < self._wire_end else MALFORMED
        if offset + 20 > self._wire_end:
            return MALFORMED_TCP
        if self.lacks_bytes(16):  # the checksum and the urgent pointer are not needed
            return TRUNCATED_TCP
        self._check_bounds(offset, 16)
        word3: int = self._read_u32_unchecked(offset + 12)
        options_end: int = offset + (word3 >> 28) * 4
        if options_end < offset + 20 or options_end > self._wire_end:
            return MALFORMED_TCP
        ports: int = self._read_u32_unchecked(offset)
        segment.src_port, segment.dst_port = ports >> 16, ports & 0xFFFF
        segment.seq = self._read_u32_unchecked(offset + 4)
        segment.ack = self._read_u32_unchecked(offset + 8)
        segment.flags = word3 >> 16 & 0x1FF
        segment.window = word3 & 0xFFFF
        segment.payload_len = self._wire_end - options_end
        segment.captured_len = max(0, self._end - options_end)
        segment.header_bytes = options_end - self._frame_start
        segment.ip_header_bytes = options_end - self._ip_start
        segment.options_truncated = options_end > self._end and options_end > offset + 20
        if segment.options_truncated:
            self.truncated_options_count += 1
            self.required_snaplen = max(self.required_snaplen, segment.header_bytes)
        self._parse_options(offset + 20, min(options_end, self._end))
        self.cursor = options_end
        if self._wire_end - self._ip_start == MIN_ETHERNET_PAYLOAD and segment.payload_len:
            self._discard_padding()
        if segment.captured_len >= RECOGNIZED_BYTES:
            self._recognize_payload()
        return TCP

    def _discard_padding(self) -> None:
        """Some devices count Ethernet's zero padding in the IP length. Real data this short would carry PSH."""
        segment: Segment = self.segment
        if segment.flags & PSH or segment.captured_len < segment.payload_len:
            return
        for index in range(segment.payload_len):
            if self.read_u8(self.cursor + index):
                return
        segment.payload_len = segment.captured_len = 0
        self.padded_count += 1

    def _recognize_payload(self) -> None:
        segment: Segment = self.segment
        if segment.src_port == DNS_PORT or segment.dst_port == DNS_PORT:
            segment.message_type = DNS_MESSAGE
            self.keep_prefix(self.cursor + 2)  # after the length (RFC 1035 §4.2.2)
            return
        segment.message_type = recognize_message(self.read_u32(self.cursor) << 16 | self.read_u16(self.cursor + 4))
        if is_prefix_needed(segment.message_type):
            self.keep_prefix(self.cursor)

    def keep_prefix(self, offset: int) -> None:
        self.segment.payload_prefix = self._buffer[offset : min(self._end, offset + MAX_PREFIX_BYTES)].tobytes()

    def _parse_options(self, offset: int, end: int) -> None:
        segment: Segment = self.segment
        segment.mss = segment.window_scale = segment.tsval = segment.tsecr = ABSENT
        segment.sack_permitted = segment.fast_open = segment.has_mptcp = False
        segment.sack_count = 0
        if offset + 12 <= end:
            self._check_bounds(offset, 12)
            if self._read_u32_unchecked(offset) == PADDED_TIMESTAMPS:
                segment.tsval = self._read_u32_unchecked(offset + 4)
                segment.tsecr = self._read_u32_unchecked(offset + 8)
                offset += 12
        while offset + 2 <= end:
            kind: int = self.read_u8(offset)
            length: int = 1 if kind == OPTION_NOP else self.read_u8(offset + 1)
            if kind == OPTION_EOL or (kind != OPTION_NOP and length < 2):
                break
            if kind == OPTION_SACK:
                self._parse_sack(offset + 2, min(offset + length, end))
            elif kind == OPTION_MPTCP:
                segment.has_mptcp = True
            elif kind == OPTION_TIMESTAMPS and length == 10 and offset + length <= end:
                segment.tsval, segment.tsecr = self.read_u32(offset + 2), self.read_u32(offset + 6)
            elif segment.flags & SYN and offset + length <= end:
                self._parse_syn_option(kind, offset + 2, length - 2)
            offset += length

    def _parse_syn_option(self, kind: int, offset: int, length: int) -> None:
        if kind == OPTION_MSS and length == 2:
            self.segment.mss = self.read_u16(offset)
        elif kind == OPTION_WINDOW_SCALE and length == 1:
            self.segment.window_scale = min(self.read_u8(offset), MAX_WINDOW_SCALE)
        elif kind == OPTION_SACK_PERMITTED:
            self.segment.sack_permitted = True
        elif kind == OPTION_FAST_OPEN:
            self.segment.fast_open = True
        elif kind == OPTION_EXPERIMENT and length >= 2:
            self.segment.fast_open |= self.read_u16(offset) == EXPERIMENTAL_FAST_OPEN

    def _parse_sack(self, offset: int, end: int) -> None:
        """Read every complete SACK block, even from a truncated option."""
        segment: Segment = self.segment
        segment.sack_count = (end - offset) >> 3
        for index in range(segment.sack_count):
            segment.set_sack(index, self.read_u32(offset + 8 * index), self.read_u32(offset + 8 * index + 4))
