# cython: language_level=3
"""Reads one or several files as one capture, and collects its statistics."""

import io
from array import array
from collections import Counter
from collections.abc import Sequence

from tcpforensics.capture.capture_statistics import CaptureStatistics
from tcpforensics.capture.decoder import FrameDecoder
from tcpforensics.capture.file_reader import CaptureFileReader
from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.layers import (
    ICMP,
    ICMPV6,
    MALFORMED_TCP,
    MIN_ETHERTYPE,
    TCP,
    TRUNCATED,
    TRUNCATED_TCP,
    UNKNOWN_LINK,
    get_layer_name,
)
from tcpforensics.capture.link_types import LINK_SLL, SLL_OUTGOING, SUPPORTED_LINKS, format_link_type
from tcpforensics.capture.packet_parser import PacketParser
from tcpforensics.capture.record import FrameRecord
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.segment_sorter import SegmentSorter
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.capture.sources import InputStream
from tcpforensics.capture.tunnel_ports import parse_tunnel_ports
from tcpforensics.common.native import Int64View, Native
from tcpforensics.common.source import Progress, Source, get_source_name, get_source_size
from tcpforensics.errors import InputError
from tcpforensics.protocols.message_types import DNS_MESSAGE

MIN_ADVISED_SNAPLEN = 128  # Ethernet, a VLAN tag, IPv6 and a maximum TCP header need 118
MAX_FILE_OVERLAP_NS = 1_000_000_000  # rotated files may overlap by a few packets, but not by a second


class CaptureReader(Native):
    segment: Segment
    first_time_ns: int
    on_progress: Progress | None
    file: CaptureFileReader
    sorter: SegmentSorter | None  # if set before reading, `read_segment` returns the segments in time order

    _sources: list[Source]
    _tunnel_ports: Sequence[str]
    _start_position: int  # of a single in-memory source
    _metadata_blocks: list[tuple[bool, bytes]] | None
    _is_sorted_segment: bool
    _decoder: FrameDecoder
    _pending_files: list[Source | CaptureFileReader]  # a stack; pipes stay open at frame 1
    _has_peeked_frame: bool  # the current file is positioned at a frame not yet returned
    _is_file_start: bool  # the next frame is the first of its file
    _is_closed: bool
    _is_incomplete: bool
    _total_bytes: int | None
    _completed_bytes: int
    _refill_count: int

    _frame_count: int
    _has_timestamp: bool
    _last_time_ns: int
    _layer_counts: Int64View  # indexed by the layer at which decoding stopped
    _ethertype_counts: dict[int, int]  # the same, for layers >= MIN_ETHERTYPE
    _truncated_header_count: int  # by the snaplen
    _max_truncated_len: int
    _drop_count: int
    _no_timestamp_count: int
    _unknown_links: set[int]
    _warnings: list[str]

    def __init__(
        self,
        sources: Sequence[Source],
        progress: Progress | None = None,
        metadata_blocks: list[tuple[bool, bytes]] | None = None,
        tunnel_ports: Sequence[str] = (),
    ) -> None:
        """`metadata_blocks` receives each name resolution and decryption secrets block, with its byte order."""
        if not sources:
            raise InputError("no capture to read")
        self.segment = Segment()
        self._decoder = FrameDecoder(self.segment, parse_tunnel_ports(tunnel_ports))
        self._sources, self._tunnel_ports, self._metadata_blocks = list(sources), tunnel_ports, metadata_blocks
        self._start_position = sources[0].tell() if isinstance(sources[0], io.BytesIO) and not sources[0].closed else 0
        self.on_progress = progress
        sizes = [get_source_size(source) for source in sources]
        self._total_bytes = None if None in sizes else sum(filter(None, sizes))
        self._layer_counts = array("q", [0]) * MIN_ETHERTYPE
        self._ethertype_counts, self._unknown_links, self._warnings = {}, set(), []
        self._pending_files = list(sources)
        try:
            if len(sources) > 1:
                self._sort_pending_files(sizes)
            self._open_next_file()
        except BaseException:
            self.close()
            raise

    def read_segment(self) -> bool:
        """Fill `segment` from the next TCP packet, DNS message or ICMP error. Return False at EOF."""
        if self.sorter is not None:
            self._is_sorted_segment = not self.sorter.is_finished()
            if self._is_sorted_segment:
                return self._read_sorted_segment(self.sorter)
        return self._read_next_segment()

    def open_copy(self) -> CaptureReader | None:
        """Return another reader at the start of the capture, or None if its sources cannot be read twice."""
        source = self._sources[0]
        if self._total_bytes is not None:
            return CaptureReader(self._sources, None, None, self._tunnel_ports)
        if len(self._sources) > 1 or not isinstance(source, io.BytesIO):
            return None
        copy = io.BytesIO(source.getvalue())
        copy.seek(self._start_position)
        return CaptureReader([copy], None, None, self._tunnel_ports)

    def has_partial_frame(self) -> bool:
        """Return whether the read in progress began inside a record."""
        return self.file.stream.buffered_bytes > 0

    def _read_next_segment(self) -> bool:
        while self._decoder.packet.next_subframe or self.read_frame():
            if self.decode_frame():
                return True
        return False

    def _read_sorted_segment(self, sorter: SegmentSorter) -> bool:
        while sorter.needs_segment():
            if self._read_next_segment():
                sorter.push_segment(self.segment, self._decoder.packet.get_payload())
            else:
                sorter.finish_input()
        if not sorter.pop_into(self.segment):
            return False
        self.first_time_ns = min(self.first_time_ns, self.segment.time_ns)
        return True

    def read_frame(self) -> bool:
        """Advance to the next frame of any protocol, without decoding it."""
        if self._is_file_start or not self.file.read_frame():
            return self._read_first_frame()
        self._count_frame()
        return True

    def decode_frame(self) -> bool:
        """Fill `segment` from the current frame, if it holds one. Each call updates the statistics."""
        layer: int = self._decoder.decode(self.file)
        self.segment.frame = self._frame_count
        if layer == TCP and self.segment.is_tcp:
            self._layer_counts[TCP] += 1
            return True
        self._count_skipped(layer)
        return layer == TCP or self.segment.message_type == DNS_MESSAGE

    def get_record(self) -> FrameRecord:
        record: FrameRecord = FrameRecord(0, 0, b"", 0)
        self.fill_record(record)
        return record

    def fill_record(self, record: FrameRecord) -> None:
        """Like `get_record`, but without an allocation."""
        self.file.fill_record(record)

    def get_payload(self) -> bytes:
        """Return the captured part of the current segment's payload."""
        if self._is_sorted_segment and self.sorter is not None:
            return self.sorter.payload
        return self._decoder.packet.get_payload()

    def get_interface_name(self, interface_id: int) -> str:
        if self.file.link_type == LINK_SLL:
            return "the outgoing interface" if interface_id & SLL_OUTGOING else "the incoming interface"
        if interface_id >> 16:
            return f"ifindex {interface_id >> 16 & MASK32}"
        return self.file.get_interface_name(interface_id)

    def close(self) -> None:
        """Close the files that the reader opened. `get_statistics` remains valid."""
        self._is_closed = self._is_file_start = True
        for file in [self.file, *self._pending_files]:
            if isinstance(file, CaptureFileReader):
                file.stream.close()
        self._pending_files = []

    def get_statistics(self) -> CaptureStatistics:
        skipped: Counter[str] = Counter()
        for layer, count in [*enumerate(self._layer_counts), *self._ethertype_counts.items()]:
            if count and layer != TCP:
                skipped[get_layer_name(layer)] += count
        last_time_ns: int = self._last_time_ns
        if self.sorter is not None and self.sorter.offsets is not None:
            last_time_ns = self.sorter.max_time_ns
        return CaptureStatistics(
            frames=self._frame_count,
            tcp_packets=self._layer_counts[TCP] + self._layer_counts[TRUNCATED_TCP] + self._layer_counts[MALFORMED_TCP],
            first_time_ns=self.first_time_ns,
            last_time_ns=last_time_ns,
            skipped=dict(skipped.most_common()),
            interface_drops=self._drop_count + self.file.drop_count,
            truncated_options_count=self._decoder.packet.truncated_options_count,
            required_snaplen=self._get_required_snaplen(),
            warnings=self._warnings + self._format_clock_warnings() + self._format_count_warnings(),
            is_incomplete=self._is_incomplete,
        )

    def _sort_pending_files(self, sizes: list[int | None]) -> None:
        """Sort the files by first timestamp. Only those that cannot be reopened stay open."""
        sort_keys = []
        for index, source in enumerate(list(self._pending_files)):
            assert not isinstance(source, CaptureFileReader)
            if sizes[index] == 0 and any(sizes):  # just created by tcpdump's rotation
                self._warnings.append(f"{get_source_name(source)}: the file is empty")
                continue
            file_reader: CaptureFileReader = _open_capture_file(source)
            file_reader.metadata_blocks = self._metadata_blocks if sizes[index] is None else None
            self._pending_files[index] = file_reader
            has_frame: bool = file_reader.read_frame()
            sort_keys.append((not has_frame, file_reader.time_ns, index))
            if sizes[index] is not None:
                file_reader.stream.close()
                self._pending_files[index] = source
        self._pending_files = [self._pending_files[entry[2]] for entry in sorted(sort_keys, reverse=True)]

    def _open_next_file(self) -> None:
        file = self._pending_files.pop()
        file_reader: CaptureFileReader = file if isinstance(file, CaptureFileReader) else _open_capture_file(file)
        if self.file is not None:
            self._drop_count += self.file.drop_count
            self._no_timestamp_count += self.file.no_timestamp_count
            self._completed_bytes += self.file.stream.raw.bytes_read
        self.file, file_reader.metadata_blocks = file_reader, self._metadata_blocks
        self._has_peeked_frame = file_reader.frame_start > 0
        self._is_file_start = True
        self._refill_count = 0
        self._decoder.packet.invalidate_buffer()

    def _read_first_frame(self) -> bool:
        """Read the first frame of the current file or, at EOF, of a later file."""
        while not self._is_closed:
            if self._is_file_start and (self._has_peeked_frame or self.file.read_frame()):
                self._is_file_start = False
                if self.file.has_timestamp and self.file.time_ns < self._last_time_ns - MAX_FILE_OVERLAP_NS:
                    name = self.file.stream.name
                    self._warnings.append(f"{name} overlaps the file before it in time; is it the same capture?")
                self._count_frame()
                return True
            self._finish_file()
        return False

    def _finish_file(self) -> None:
        stream = self.file.stream
        stream.close()
        if self.file.error:
            self._is_incomplete = True
            location = f"after frame {self._frame_count}" if self._frame_count else "before the first frame"
            self._warnings.append(f"{stream.name}: {self.file.error}; reading stopped {location}")
        self._report_progress()
        if self._pending_files:
            self._open_next_file()
            return
        self.close()
        if self._frame_count and self._layer_counts[UNKNOWN_LINK] == self._frame_count:
            raise _build_link_type_error(stream.name, min(self._unknown_links))

    def _count_frame(self) -> None:
        self._frame_count += 1
        self._last_time_ns = max(self._last_time_ns, self.file.time_ns)
        if not self._has_timestamp:
            origin_ns: int = 0 if self.sorter is None else self.sorter.origin_ns
            self.first_time_ns = origin_ns or self.file.time_ns
            self._has_timestamp = self.file.has_timestamp
        if self._refill_count != self.file.refill_count:
            self._report_progress()

    def _report_progress(self) -> None:
        self._refill_count = self.file.refill_count
        if self.on_progress is not None:
            self.on_progress(self._completed_bytes + self.file.stream.raw.bytes_read, self._total_bytes)

    def _count_skipped(self, layer: int) -> None:
        if self.segment.icmp_type_and_code != ABSENT:
            layer = ICMPV6 if self.segment.is_ipv6 else ICMP
        if layer >= MIN_ETHERTYPE:
            self._ethertype_counts[layer] = self._ethertype_counts.get(layer, 0) + 1
            return
        self._layer_counts[layer] += 1
        if layer == UNKNOWN_LINK:
            self._unknown_links.add(self.file.link_type)
        elif layer in (TRUNCATED, TRUNCATED_TCP) and self.file.captured_len < self.file.original_len:
            self._truncated_header_count += 1
            self._max_truncated_len = max(self._max_truncated_len, self.file.captured_len)

    def _get_required_snaplen(self) -> int:
        """The length of an uncaptured header is unknown, so assume the maximum."""
        estimate: int = self._max_truncated_len + MIN_ADVISED_SNAPLEN if self._max_truncated_len else 0
        required: int = max(self._decoder.packet.required_snaplen, estimate)
        return max(required, MIN_ADVISED_SNAPLEN) if required else 0  # allow for longer options

    def _format_clock_warnings(self) -> list[str]:
        if self.sorter is None:
            return []
        if self.sorter.offsets is not None:
            return [
                f"the capture's timestamps come from clocks {self.sorter.offsets.get_span_ns() * 1e-9:,.3f} s apart; "
                "they are aligned, which preserves each RTT but leaves the capture point uncertain"
            ]
        late_count: int = self.sorter.late_count
        message = f"the file is out of time order; {late_count:,} of its packets were sorted by timestamp"
        return [message] if late_count else []

    def _format_count_warnings(self) -> list[str]:
        packet: PacketParser = self._decoder.packet
        advice = f"`tcpdump -s {self._get_required_snaplen()}` would have kept them"
        links = ", ".join([format_link_type(link_type) for link_type in sorted(self._unknown_links)[:3]])
        drop_count = self._drop_count + self.file.drop_count
        warning_counts = [
            (packet.truncated_options_count, f"had TCP options (such as SACK) truncated by the snap length; {advice}"),
            (self._truncated_header_count, f"had truncated headers and could not be analysed; {advice}"),
            (packet.padded_count, "had Ethernet padding inside the IP length; it is not counted as data"),
            (drop_count, "got dropped by the capturing machine; try a larger `tcpdump -B`"),
            (self._no_timestamp_count + self.file.no_timestamp_count, "had no timestamp, so timings are unreliable"),
            (self._layer_counts[UNKNOWN_LINK], f"could not be analysed, on an interface with unsupported {links}"),
            (
                packet.reassembler.incomplete_tcp_count,
                "of TCP lacked some IP fragments and could not be analysed; a capture filter on ports drops fragments",
            ),
        ]
        return [f"{count:,} packet{'' if count == 1 else 's'} {message}" for count, message in warning_counts if count]


def _open_capture_file(source: Source) -> CaptureFileReader:
    stream = InputStream(source)
    try:
        file_reader: CaptureFileReader = CaptureFileReader(stream)
        if not file_reader.is_pcapng and file_reader.link_type not in SUPPORTED_LINKS:
            raise _build_link_type_error(stream.name, file_reader.link_type)
    except BaseException:
        stream.close()
        raise
    return file_reader


def _build_link_type_error(name: str, link_type: int) -> InputError:
    return InputError(f"{name}: {format_link_type(link_type)} is not supported; capture on an Ethernet or IP interface")
