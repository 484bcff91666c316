# cython: language_level=3
"""Writes frames, with their comments, as pcapng (draft-ietf-opsawg-pcapng)."""

from collections.abc import Sequence
from typing import IO

from tcpforensics.capture.capture_statistics import InterfaceDescription
from tcpforensics.capture.pcapng import ENHANCED_PACKET_BLOCK, IF_DESCRIPTION, IF_NAME, IF_TSRESOL, OPT_COMMENT
from tcpforensics.capture.record import FrameRecord
from tcpforensics.common.native import Native

MAX_OPTION_BYTES = 0xFFFF
EPB_FIELD_WORDS = 5  # between an Enhanced Packet Block's length and its data
ZERO_BYTES = [bytes(size) for size in range(32)]
TSRESOL_NS = b"\x09"


class PcapngWriter(Native):
    """Preserves frame numbers, times, lengths, interfaces and link types. The caller opens and closes `file`.

    It keeps the input's byte order, since some link-layer headers, such as NFLOG's, are in that of their file.
    Blocks are buffered up to `batch_bytes`, so the caller must call `flush` at the end.
    """

    _file: IO[bytes]
    _batch_bytes: int
    _buffer: bytearray
    _has_section: bool
    _is_big_endian: bool  # of the current section
    _link_types: list[int]  # by interface ID, for the current section
    _descriptions: Sequence[InterfaceDescription]

    def __init__(self, file: IO[bytes], batch_bytes: int = 0) -> None:
        self._file, self._batch_bytes, self._buffer = file, batch_bytes, bytearray()
        self._descriptions = ()

    def write(self, record: FrameRecord, comments: Sequence[str] = ()) -> None:
        """Write `record`, appending `comments` to its existing comments."""
        self._select_byte_order(record.is_big_endian)
        if record.link_type < 0:
            start = self._begin_block(-record.link_type, 0)
            self._buffer += record.data
            self._end_block(start)
        else:
            self._append_packet(record, comments)
        if len(self._buffer) >= self._batch_bytes:
            self.flush()

    def write_block(self, is_big_endian: bool, block: bytes) -> None:
        """Write a whole `block` that refers to no interface."""
        self._select_byte_order(is_big_endian)
        self._buffer += block

    def flush(self) -> None:
        self._select_byte_order(self._is_big_endian)  # a file without frames still needs its section header
        self._file.write(self._buffer)
        self._buffer = bytearray()

    def _select_byte_order(self, is_big_endian: bool) -> None:
        if not self._has_section or is_big_endian != self._is_big_endian:
            self._has_section, self._is_big_endian = True, is_big_endian
            self._begin_section()

    def _append_packet(self, record: FrameRecord, comments: Sequence[str]) -> None:
        if record.descriptions is not self._descriptions or not self._is_described(record.interface, record.link_type):
            self._describe_interfaces(record)
        start = self._begin_block(ENHANCED_PACKET_BLOCK, EPB_FIELD_WORDS)
        self._set_word(start + 8, record.interface)
        self._set_word(start + 12, record.time >> 32)
        self._set_word(start + 16, record.time)
        self._set_word(start + 20, len(record.data))
        self._set_word(start + 24, record.original_length)
        self._buffer += record.data
        if len(comments) or len(record.comments):
            for comment in [*record.comments, *comments]:
                self._append_comment(comment)
            self._append_words(1)  # opt_endofopt
        self._end_block(start)

    def _append_comment(self, comment: str) -> None:
        encoded: bytes = comment.encode("utf-8", "replace")
        if len(encoded) > MAX_OPTION_BYTES:
            encoded = encoded[:MAX_OPTION_BYTES].decode("utf-8", "ignore").encode()  # at a character boundary
        header: int = OPT_COMMENT << 16 | len(encoded) if self._is_big_endian else len(encoded) << 16 | OPT_COMMENT
        self._set_word(self._append_words(1), header)
        self._buffer += encoded

    def _begin_block(self, block_type: int, field_words: int) -> int:
        start = self._append_words(2 + field_words)
        self._set_word(start, block_type)
        return start

    def _end_block(self, start: int) -> None:
        """Write the block's length to its second and last words."""
        trailer = self._append_words(1)
        self._set_word(start + 4, trailer + 4 - start)
        self._set_word(trailer, trailer + 4 - start)

    def _append_words(self, count: int) -> int:
        """Pad to a word boundary, append `count` zero words, and return their offset."""
        padding: int = -len(self._buffer) & 3
        self._buffer += ZERO_BYTES[padding + 4 * count]
        return len(self._buffer) - 4 * count

    def _set_word(self, offset: int, value: int) -> None:
        """Store the low 32 bits of `value` at `offset`, in the section's byte order."""
        index_mask: int = 3 if self._is_big_endian else 0
        for byte in range(4):
            self._buffer[offset + (byte ^ index_mask)] = value >> 8 * byte & 0xFF

    def _is_described(self, interface: int, link_type: int) -> bool:
        described_type: int = self._link_types[interface] if interface < len(self._link_types) else -1
        return described_type == link_type

    def _begin_section(self) -> None:
        self._link_types = []
        from dpkt import pcapng  # slow to import, and every command loads this module

        self._buffer += bytes(pcapng.SectionHeaderBlock() if self._is_big_endian else pcapng.SectionHeaderBlockLE())

    def _describe_interfaces(self, record: FrameRecord) -> None:
        """Write the missing interface blocks. IDs are sequential, so redefining one requires a new section."""
        interface, link_type, descriptions = record.interface, record.link_type, record.descriptions
        if self._link_types and (interface < len(self._link_types) or descriptions is not self._descriptions):
            self._begin_section()
        self._descriptions = descriptions
        for index in range(len(self._link_types), interface + 1):
            description = descriptions[index] if index < len(descriptions) else InterfaceDescription(link_type)
            self._link_types.append(link_type if index == interface else description.link_type)
            self._buffer += _build_interface_block(self._link_types[index], description, self._is_big_endian)


def _build_interface_block(link_type: int, description: InterfaceDescription, is_big_endian: bool) -> bytes:
    from dpkt import pcapng

    values = {IF_NAME: description.name, IF_DESCRIPTION: description.description, IF_TSRESOL: TSRESOL_NS}
    option_type = pcapng.PcapngOption if is_big_endian else pcapng.PcapngOptionLE
    block_type = pcapng.InterfaceDescriptionBlock if is_big_endian else pcapng.InterfaceDescriptionBlockLE
    options = [option_type(code=code, data=value) for code, value in values.items() if value]
    options.append(option_type())
    return bytes(block_type(linktype=link_type, snaplen=description.snaplen, opts=options))
