# cython: language_level=3
"""Iterates over the frames of one pcap or pcapng file (draft-ietf-opsawg-pcap and draft-ietf-opsawg-pcapng)."""

from tcpforensics.capture.capture_statistics import InterfaceDescription
from tcpforensics.capture.format_errors import build_format_error
from tcpforensics.capture.pcapng import ENHANCED_PACKET_BLOCK, IF_DESCRIPTION, IF_NAME, IF_TSRESOL, OPT_COMMENT
from tcpforensics.capture.record import FrameRecord
from tcpforensics.capture.sources import InputStream
from tcpforensics.common.native import ByteView, Native, checks_its_bounds
from tcpforensics.errors import InputError

BigInt = int  # stays a Python integer when compiled

MAX_RECORD_BYTES = 16 << 20  # libpcap's block size limit; BIG TCP packets reach 512 KiB
MAX_SNAPLEN = 1 << 18  # tcpdump's default
MAX_ORIGINAL_LEN = 1 << 30  # the maximum TCP window, larger than any packet
MAX_INTERFACES = 1 << 16  # the file's interface index is 16 bits of `Segment.interface_id`
MAX_NAME_BYTES = 256  # per interface name; bounds memory with MAX_INTERFACES
MAX_SHOWN_NAME_BYTES = 64
MAX_TIME_NS = 1 << 62
NS_PER_SECOND = 1_000_000_000

PCAP_MAGIC_US = 0xA1B2C3D4
PCAP_MAGIC_NS = 0xA1B23C4D
PCAP_MAGIC_MODIFIED = 0xA1B2CD34

BYTE_ORDER_MAGIC = 0x1A2B3C4D
SECTION_HEADER_BLOCK = 0x0A0D0D0A
INTERFACE_BLOCK = 1
OBSOLETE_PACKET_BLOCK = 2
SIMPLE_PACKET_BLOCK = 3
STATISTICS_BLOCK = 5
NAME_RESOLUTION_BLOCK = 4
JOURNAL_BLOCK = 9
SECRETS_BLOCK = 10
JOURNAL_TIME_FIELD = b"\n__REALTIME_TIMESTAMP="  # microseconds since the epoch
NON_PACKET_FRAME_BLOCKS = (9, 0x204, 0x216, 0x221, 0xBAD, 0x40000BAD)  # journal, sysdig, custom; numbered by Wireshark
EPB_DROPCOUNT = 4
ISB_IFDROP = 5
ISB_OSDROP = 7
IF_TSOFFSET = 14

ERROR_TRUNCATED = "the file is truncated"
ERROR_CORRUPT = "the file is corrupt"
ERROR_ZERO_FILLED = "the rest of the file is zero-filled"
ERROR_RECORD_TOO_LARGE = f"the file is corrupt, or has a record above the limit of {MAX_RECORD_BYTES >> 20} MiB"


class PcapngInterface(Native):
    link_type: int
    snaplen: int
    ticks_per_second: BigInt
    offset_s: BigInt
    tick_ns: int
    fast_path_limit: int  # if a timestamp's high word is below this, time_ns = ticks × tick_ns
    drop_count: int


class CaptureFileReader(Native):
    """Frame cursor: the current frame is `captured_len` bytes of `view`, starting at `frame_start`."""

    view: ByteView
    buffer: memoryview  # the same bytes as `view`, for slicing
    refill_count: int  # incremented whenever `buffer` is replaced
    frame_start: int
    captured_len: int
    original_len: int
    time_ns: int
    has_timestamp: bool  # False until the first timestamped frame
    link_type: int
    interface_id: int

    stream: InputStream
    is_pcapng: bool
    error: str
    drop_count: int
    no_timestamp_count: int
    metadata_blocks: list[tuple[bool, bytes]] | None  # collects (is big-endian, block) of names and secrets

    _stream_offset: int  # of `buffer`
    _cursor: int
    _end: int
    _big_endian: bool
    _header_bytes: int
    _tick_ns: int
    _lengths_swapped: bool
    _interfaces: list[PcapngInterface]
    _descriptions: list[InterfaceDescription]  # parallel to `_interfaces`
    _options_start: int

    def __init__(self, stream: InputStream) -> None:
        self.stream = stream
        self.error = ""
        self._interfaces, self._descriptions = [], []
        if not (self._ensure_bytes(4) and (self._open_pcapng() or self._open_pcap())):
            raise build_format_error(stream)
        if self.error:
            raise InputError(f"{stream.name}: {self.error} in its header")

    def read_frame(self) -> bool:
        """Advance to the next frame. Return False at EOF, or on failure with `error` set."""
        return self._read_pcapng_frame() if self.is_pcapng else self._read_pcap_record()

    def fill_record(self, record: FrameRecord) -> None:
        record.data = self._read_bytes(self.frame_start, self.captured_len)
        record.time, record.original_length = self.time_ns, self.original_len
        record.link_type, record.interface, record.descriptions = self.link_type, self.interface_id, self._descriptions
        record.is_big_endian = self._big_endian
        record.comments = self._read_comments() if self.is_pcapng and self._options_start < self._cursor - 4 else ()

    def get_interface_name(self, index: int) -> str:
        name: bytes = self._descriptions[index].name if index < len(self._descriptions) else b""
        return str(name[:MAX_SHOWN_NAME_BYTES], "utf-8", "replace").rstrip("\0") or f"interface {index}"

    def _read_comments(self) -> tuple[str, ...]:
        comments = []
        offset: int = self._find_option(self._options_start, OPT_COMMENT, 0)
        while offset:
            length: int = self._read_u16(offset - 2)
            comments.append(str(self._read_bytes(offset, length), "utf-8", "replace"))
            offset = self._find_option(offset + _align_to_word(length), OPT_COMMENT, 0)
        return tuple(comments)

    def _read_bytes(self, offset: int, length: int) -> bytes:
        return self.buffer[offset : offset + length].tobytes()

    def _read_u16(self, offset: int) -> int:
        first: int = self.view[offset]
        second: int = self.view[offset + 1]
        return first << 8 | second if self._big_endian else second << 8 | first

    @checks_its_bounds
    def _read_u32(self, offset: int) -> int:
        if offset < 0 or offset > len(self.view) - 4:
            raise IndexError
        first: int = self.view[offset]
        last: int = self.view[offset + 3]
        if self._big_endian:
            return ((first << 8 | self.view[offset + 1]) << 8 | self.view[offset + 2]) << 8 | last
        return ((last << 8 | self.view[offset + 2]) << 8 | self.view[offset + 1]) << 8 | first

    def _ensure_bytes(self, min_bytes: int) -> bool:
        return self._end - self._cursor >= min_bytes or self._refill_buffer(min_bytes)

    def _refill_buffer(self, min_bytes: int) -> bool:
        if self.error:
            return False
        # Invalidate the old buffer first, so that an interrupted read can be retried.
        self._stream_offset += self._cursor
        self._cursor = self._end = 0
        self.refill_count += 1
        self.view = self.buffer = self.stream.fill_buffer(self._stream_offset, min_bytes)
        self._end = len(self.view)
        if self._end < min_bytes and (self._end or self.stream.error):
            return self._set_error(self.stream.error or ERROR_TRUNCATED)
        return self._end >= min_bytes

    def _set_error(self, error: str) -> bool:
        self.error = error
        self._end = self._cursor
        return False

    def _match_pcap_magic(self) -> bool:
        """Return whether a pcap magic number is at `_cursor`; if so, adopt its byte order."""
        was_big_endian: bool = self._big_endian
        self._big_endian = self.view[self._cursor] == PCAP_MAGIC_US >> 24
        magic: int = self._read_u32(self._cursor)
        if magic in (PCAP_MAGIC_US, PCAP_MAGIC_NS, PCAP_MAGIC_MODIFIED):
            return True
        self._big_endian = was_big_endian
        return False

    def _open_pcap(self) -> bool:
        if not self._match_pcap_magic():
            return False
        if self._ensure_bytes(24):
            offset: int = self._cursor
            self._tick_ns = 1 if self._read_u32(offset) == PCAP_MAGIC_NS else 1000
            self._header_bytes = 24 if self._read_u32(offset) == PCAP_MAGIC_MODIFIED else 16
            # Before version 2.4, the two lengths of a record may be in either order.
            self._lengths_swapped = self._read_u16(offset + 4) != 2 or self._read_u16(offset + 6) < 4
            self.link_type = self._read_u32(offset + 20) & 0xFFFF  # the upper bits describe the FCS
            self._cursor += 24
        return True

    def _read_pcap_record(self) -> bool:
        """Read a record. Its header is four words: seconds, fraction, captured length, original length."""
        while True:
            if not self._ensure_bytes(self._header_bytes):
                return False
            original_len: int = self._read_u32(self._cursor + 12)
            if original_len or not self._open_pcap():  # concatenated files have file headers between records
                break
        seconds: int = self._read_u32(self._cursor)
        fraction_ns: int = self._read_u32(self._cursor + 4) * self._tick_ns
        captured_len: int = self._read_u32(self._cursor + 8)
        if captured_len > original_len and self._lengths_swapped:
            captured_len, original_len = original_len, captured_len
        if captured_len > MAX_RECORD_BYTES:
            return self._set_error(ERROR_RECORD_TOO_LARGE)
        if captured_len == 0 and original_len == 0 and seconds == 0:
            return self._set_error(ERROR_ZERO_FILLED)
        if original_len > MAX_ORIGINAL_LEN or captured_len > original_len + MAX_SNAPLEN:
            return self._set_error(ERROR_CORRUPT)
        # Buggy writers emit an invalid fraction or invalid lengths; both together indicate corruption.
        if fraction_ns > NS_PER_SECOND and not 0 < captured_len <= original_len:
            return self._set_error(ERROR_CORRUPT)
        if not self._ensure_bytes(self._header_bytes + captured_len):
            return False
        self.frame_start = self._cursor + self._header_bytes
        self.captured_len, self.original_len = captured_len, original_len
        self.time_ns = seconds * NS_PER_SECOND + fraction_ns
        self.has_timestamp = True
        self._cursor = self.frame_start + captured_len
        return True

    def _open_pcapng(self) -> bool:
        self.is_pcapng = self._read_u32(0) == SECTION_HEADER_BLOCK
        if self.is_pcapng and self._consume_block():
            self._read_section(0)
        return self.is_pcapng

    def _consume_block(self) -> int:
        """Advance past the next block and return its length, or 0 at EOF or on an invalid block."""
        if not self._ensure_bytes(12):
            return 0
        if self._read_u32(self._cursor) == SECTION_HEADER_BLOCK:
            self._big_endian = self.view[self._cursor + 8] == BYTE_ORDER_MAGIC >> 24
        length: int = self._read_u32(self._cursor + 4)
        if length > MAX_RECORD_BYTES:
            return self._set_error(ERROR_RECORD_TOO_LARGE)
        if length < 12:
            return self._set_error(ERROR_CORRUPT if length else ERROR_ZERO_FILLED)
        length = _align_to_word(length)  # some writers exclude the padding
        if not self._ensure_bytes(length):
            return 0
        trailer: int = self._read_u32(self._cursor + length - 4)
        if _align_to_word(trailer) != length:
            return self._set_error(ERROR_CORRUPT if trailer else ERROR_ZERO_FILLED)
        self._cursor += length
        return length

    def _read_pcapng_frame(self) -> bool:
        while True:
            length: int = self._consume_block()
            if length == 0:
                return False
            offset: int = self._cursor - length
            block_type: int = self._read_u32(offset)
            if block_type in (ENHANCED_PACKET_BLOCK, OBSOLETE_PACKET_BLOCK):
                return self._read_packet(offset, block_type)
            if block_type == SIMPLE_PACKET_BLOCK:
                return self._read_simple_packet(offset)
            if block_type in NON_PACKET_FRAME_BLOCKS:
                self.frame_start = offset + 8
                self.captured_len = self.original_len = length - 12
                self.link_type = -block_type
                self._options_start = self._cursor
                if block_type == JOURNAL_BLOCK:
                    self._read_journal_time()
                return True
            if block_type == SECTION_HEADER_BLOCK:
                self._read_section(offset)
            elif block_type == INTERFACE_BLOCK:
                self._read_interface(offset)
            elif block_type == STATISTICS_BLOCK:
                self._read_statistics(offset)
            elif block_type in (NAME_RESOLUTION_BLOCK, SECRETS_BLOCK) and self.metadata_blocks is not None:
                self.metadata_blocks.append((self._big_endian, self._read_bytes(offset, length)))

    def _read_journal_time(self) -> None:
        entry: bytes = b"\n" + self._read_bytes(self.frame_start, self.captured_len)
        digits: bytes = entry.partition(JOURNAL_TIME_FIELD)[2].partition(b"\n")[0][:20]
        if digits.isdigit():
            microseconds: BigInt = int(digits)
            self.time_ns, self.has_timestamp = microseconds * 1000 % MAX_TIME_NS, True

    def _find_option(self, offset: int, code: int, min_bytes: int) -> int:
        """Return the offset of option `code`'s value in the current block, or 0 if it is absent."""
        end: int = self._cursor - 4
        while offset + 4 <= end and self._read_u16(offset):
            length: int = self._read_u16(offset + 2)
            if self._read_u16(offset) == code and min_bytes <= length <= end - offset - 4:
                return offset + 4
            offset += 4 + _align_to_word(length)
        return 0

    def _read_i64_option(self, offset: int, code: int) -> int:
        offset = self._find_option(offset, code, 8)
        if offset == 0:
            return 0
        return int.from_bytes(self._read_bytes(offset, 8), "big" if self._big_endian else "little", signed=True)

    def _read_string_option(self, offset: int, code: int) -> bytes:
        offset = self._find_option(offset, code, 0)
        return self._read_bytes(offset, min(self._read_u16(offset - 2), MAX_NAME_BYTES)) if offset else b""

    def _read_counter(self, offset: int, code: int) -> int:
        count: int = self._read_i64_option(offset, code)
        return count if 0 <= count < MAX_ORIGINAL_LEN else 0  # all ones means "unknown"

    def _read_section(self, offset: int) -> bool:
        is_complete: bool = self._cursor - offset >= 28
        if not is_complete or self._read_u32(offset + 8) != BYTE_ORDER_MAGIC or self._read_u16(offset + 12) != 1:
            return self._set_error(ERROR_CORRUPT)
        self._interfaces, self._descriptions = [], []
        return True

    def _read_interface(self, offset: int) -> bool:
        """Read an Interface Description Block: type, length, link type, snaplen, options."""
        if self._cursor - offset < 20:
            return self._set_error(ERROR_CORRUPT)
        if len(self._interfaces) == MAX_INTERFACES:
            return self._set_error(f"the file has more interfaces than the limit of {MAX_INTERFACES:,}")
        interface: PcapngInterface = PcapngInterface()
        interface.link_type = self._read_u16(offset + 8)
        interface.snaplen = self._read_u32(offset + 12)
        value_offset: int = self._find_option(offset + 16, IF_TSRESOL, 1)
        resolution: int = self.view[value_offset] if value_offset else 6
        # A power of 2 or 10. `**` would overflow 64 bits when compiled.
        interface.ticks_per_second = int("1" + "0" * (resolution & 0x7F), 2 if resolution & 0x80 else 10)
        interface.offset_s = self._read_i64_option(offset + 16, IF_TSOFFSET)
        if resolution <= 9 and not interface.offset_s:
            interface.tick_ns = 10 ** (9 - resolution)
            interface.fast_path_limit = MAX_TIME_NS // interface.tick_ns >> 32
        self._interfaces.append(interface)
        name = self._read_string_option(offset + 16, IF_NAME)
        description = self._read_string_option(offset + 16, IF_DESCRIPTION)
        self._descriptions.append(InterfaceDescription(interface.link_type, interface.snaplen, name, description))
        return True

    def _read_statistics(self, offset: int) -> None:
        if self._cursor - offset >= 24 and self._read_u32(offset + 8) < len(self._interfaces):
            interface: PcapngInterface = self._interfaces[self._read_u32(offset + 8)]
            total: int = self._read_counter(offset + 20, ISB_IFDROP) + self._read_counter(offset + 20, ISB_OSDROP)
            self._add_drops(interface, max(0, total - interface.drop_count))  # cumulative counters

    def _add_drops(self, interface: PcapngInterface, count: int) -> None:
        interface.drop_count += count
        self.drop_count += count

    def _read_packet(self, offset: int, block_type: int) -> bool:
        """Read a packet block: type, length, interface ID, 64-bit timestamp, captured and original length, data."""
        if self._cursor - offset < 32:
            return self._set_error(ERROR_CORRUPT)
        index: int = self._read_u32(offset + 8) if block_type == ENHANCED_PACKET_BLOCK else self._read_u16(offset + 8)
        captured_len: int = self._read_u32(offset + 20)
        if index >= len(self._interfaces) or captured_len > self._cursor - offset - 32:
            return self._set_error(ERROR_CORRUPT)
        interface: PcapngInterface = self._interfaces[index]
        time_high: int = self._read_u32(offset + 12)
        time_low: int = self._read_u32(offset + 16)
        if time_high < interface.fast_path_limit:
            self.time_ns = (time_high << 32 | time_low) * interface.tick_ns
        else:
            self.time_ns = _compute_exact_time_ns(time_high, time_low, interface.ticks_per_second, interface.offset_s)
        self.has_timestamp = True
        self.frame_start = offset + 28
        self.captured_len, self.original_len = captured_len, self._read_u32(offset + 24)
        self.link_type, self.interface_id = interface.link_type, index
        self._options_start = self.frame_start + _align_to_word(captured_len)
        if block_type == OBSOLETE_PACKET_BLOCK and self._read_u16(offset + 10) != 0xFFFF:
            self._add_drops(interface, self._read_u16(offset + 10))
        elif self._options_start < self._cursor - 4:
            self._add_drops(interface, self._read_counter(self._options_start, EPB_DROPCOUNT))
        return True

    def _read_simple_packet(self, offset: int) -> bool:
        """Read a Simple Packet Block, which inherits the previous frame's timestamp."""
        if self._cursor - offset < 16 or not self._interfaces:
            return self._set_error(ERROR_CORRUPT)
        interface: PcapngInterface = self._interfaces[0]
        self.frame_start = offset + 12
        self.original_len = self._read_u32(offset + 8)
        self.captured_len = min(self.original_len, self._cursor - offset - 16, interface.snaplen or MAX_RECORD_BYTES)
        self.link_type, self.interface_id = interface.link_type, 0
        self._options_start = self._cursor
        self.no_timestamp_count += 1
        return True


def _align_to_word(length: int) -> int:
    return (length + 3) & ~3


def _compute_exact_time_ns(time_high: BigInt, time_low: BigInt, ticks_per_second: BigInt, offset_s: BigInt) -> int:
    """Times before 1970 or after 2116 wrap instead of saturating, which preserves inter-frame intervals."""
    return ((time_high << 32 | time_low) * NS_PER_SECOND // ticks_per_second + offset_s * NS_PER_SECOND) % MAX_TIME_NS
