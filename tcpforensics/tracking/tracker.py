# cython: language_level=3
"""Dispatches a capture's segments to their connections, and reports each connection when it is finalized."""

from array import array
from collections import deque
from collections.abc import Callable

from tcpforensics.capture.flags import ABSENT, ACK, FIN, RST, SYN
from tcpforensics.capture.reader import CaptureReader
from tcpforensics.capture.segment import Segment, pack_address
from tcpforensics.capture.serial_arithmetic import is_seq_near, subtract_serial
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.ingest.copy_notices import decode_notice
from tcpforensics.ingest.ingestor import PacketIngestor
from tcpforensics.ingest.queue_layout import (
    AFTER_END_TIME,
    CLOCK_STEPPED,
    COPY_NOTICE,
    DUPLICATE_FRAME,
    FROM_HIGHER_ENDPOINT,
    FULL_RECORD,
    MAX_BUCKET_WORDS,
)
from tcpforensics.ingest.segment_queue import PackedSegmentQueue
from tcpforensics.protocols.message_types import DNS_MESSAGE
from tcpforensics.tracking.connection import Connection, TrackerSettings
from tcpforensics.tracking.connection_table import ConnectionEntry, ConnectionTable
from tcpforensics.tracking.copy_evidence import CopyEvidence
from tcpforensics.tracking.event_kinds import CAPTURE_DUPLICATE
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.lookups import LookupTracker
from tcpforensics.tracking.reorder_buffer import ReorderBuffer

BATCH_WORDS = MAX_BUCKET_WORDS + 4096  # full after one maximum-size bucket or a few hundred other packets
# A closed connection takes late segments until it has been silent for this long, in capture time.
CLOSED_RETENTION_S = 1.0  # after an orderly close without loss: a retransmitted FIN comes within the initial RTO
TROUBLED_RETENTION_S = 20.0  # after a reset or a loss: covers the backoff of a SYN or of data
MAX_CLOSED_CONNECTIONS = 64  # about 1 MB; with more, a busy server's state leaves the CPU cache and takes twice as long
MAX_TROUBLED_CONNECTIONS = 8192  # bounds memory
MAX_OPEN_CONNECTIONS = 200_000  # beyond this, the least recently active are evicted
MAX_FINALIZED_ENTRIES = 50_000  # kept to recognise late segments
MAX_EVICTED_ENTRIES = 1_000_000  # kept to count the connections that continue
MAX_SUPERSEDED_PACKETS = 1000  # that a translated tuple can have had before a copy revealed it


class CachedLookup(Native):
    """The connection lookup result for one direction, valid for one bucket's batch."""

    entry: ConnectionEntry
    connection: Connection | None  # None once finalized
    reorder_buffer: ReorderBuffer
    flow: Flow
    peer: Flow


class ConnectionTracker(Native):
    settings: TrackerSettings
    ingestor: PacketIngestor
    lookups: LookupTracker
    connection_count: int
    next_stream: int
    evicted_count: int  # connections that continued after their eviction
    late_segment_count: int  # with data or FIN, after their connection was finalized
    on_opened: Callable[[ConnectionEntry], None] | None
    on_intervals: Callable[[ConnectionEntry, Flow], None] | None  # consumes the flow's sender intervals
    on_finalized: Callable[[ConnectionEntry], None] | None
    flow: Flow | None  # of the latest segment; None for a duplicate, a late segment or an ICMP error
    entry: ConnectionEntry | None
    open_entries: dict[int, ConnectionEntry]  # by stream

    _has_lookups: bool
    _table: ConnectionTable
    _closed_entries: deque[tuple[float, ConnectionEntry]]  # (expiry time, entry), oldest first
    _troubled_entries: deque[tuple[float, ConnectionEntry]]
    _next_expiry_time: float
    _evicted_entries: deque[ConnectionEntry]
    _finalized_entries: deque[ConnectionEntry]
    _batch: PackedSegmentQueue
    _segment: Segment
    _lower_lookup: CachedLookup
    _higher_lookup: CachedLookup

    def __init__(self, reader: CaptureReader) -> None:
        self.settings, self.ingestor, self._table = TrackerSettings(), PacketIngestor(reader), ConnectionTable()
        self.open_entries, self._closed_entries, self._finalized_entries = {}, deque(), deque()
        self._batch, self._segment = PackedSegmentQueue(array("q", bytes(8 * BATCH_WORDS))), Segment()
        self._troubled_entries, self._evicted_entries, self._next_expiry_time = deque(), deque(), UNSET_TIME
        self.lookups = LookupTracker()
        self._lower_lookup, self._higher_lookup = CachedLookup(), CachedLookup()

    def run(self) -> None:
        self.process_input()
        self.finalize_all()

    def process_input(self) -> None:
        """Process all remaining packets. Can be called again to resume after an interrupt."""
        self.process_batch(self._batch)
        while self.ingestor.fill_batch(self._batch):
            self.process_batch(self._batch)

    def process_buffered(self) -> None:
        """Process every packet read so far. A source may call this from its `readinto`, during `process_input`."""
        self.process_batch(self._batch)
        while self.ingestor.flush_batch(self._batch):
            self.process_batch(self._batch)

    def finalize_all(self) -> None:
        for entry in list(self.open_entries.values()):
            self._finalize_entry(entry)
        self.lookups.finish_lookups()

    def finalize_expired(self, time: float) -> None:
        """Finalize the closed connections whose retention ends before `time`."""
        self._next_expiry_time = UNSET_TIME
        self._expire_entries(self._closed_entries, time)
        self._expire_entries(self._troubled_entries, time)

    def format_warnings(self) -> list[str]:
        counts = [
            (self.evicted_count, "idle connections were split, because too many were open at once"),
            (self.late_segment_count, "segments came after their connection had closed, and are not analysed"),
        ]
        return [f"{count:,} {message}" for count, message in counts if count]

    def process_batch(self, batch: PackedSegmentQueue) -> None:
        """Process a batch produced by the ingestor."""
        segment, clock = self._segment, self.settings.clock
        while batch.head < batch.tail:
            flags = batch.pop_into(segment)
            if flags & FULL_RECORD:
                clock.origin_ns, clock.tick_ns = batch.origin_ns, batch.tick_ns
                self._process_full_record(segment, flags)
            else:
                lookup: CachedLookup = self._higher_lookup if flags & FROM_HIGHER_ENDPOINT else self._lower_lookup
                self._dispatch_segment(lookup, segment)

    def process_segment(self, segment: Segment) -> None:
        """Process the reader's current segment without batching, and set `flow` and `entry`."""
        flags, clock = self.ingestor.classify_segment(segment), self.settings.clock
        clock.origin_ns, clock.tick_ns = self.ingestor.reader.first_time_ns, self.ingestor.clock.get_tick_ns()
        self.flow = None
        if not flags & AFTER_END_TIME:
            self._process_full_record(segment, flags)

    def _process_full_record(self, segment: Segment, flags: int) -> None:
        time = self.settings.clock.to_seconds(segment.time_ns)
        if flags & CLOCK_STEPPED:
            self.settings.clock.record_step(time)
        if time > self._next_expiry_time:
            self.finalize_expired(time)
        entry = self._table.find_entry(segment)
        if flags & COPY_NOTICE:
            self._process_notice(entry, segment)
        flow: Flow | None = None if entry is None else _get_entry_flow(entry, segment)
        if segment.message_type == DNS_MESSAGE and time >= self.settings.start_s:
            self._process_dns(segment, time)
        if not segment.is_tcp:
            if (
                segment.icmp_type_and_code != ABSENT
                and entry is not None
                and entry.connection is not None
                and flow is not None
            ):
                entry.connection.on_icmp_error(flow, segment, time)
        elif flags & DUPLICATE_FRAME:
            if flow is not None:
                seq = flow.unwrap_seq(segment.seq)
                flow.recorder.record_event(CAPTURE_DUPLICATE, segment.frame, time, seq, segment.payload_len, 1)
        else:
            if entry is None or _is_new_connection(entry, flow, segment):
                entry = self._open_connection(segment, entry)
                flow = _get_entry_flow(entry, segment)
            elif entry.connection is not None and flow is not None:
                if _is_misfiled_syn(entry, flow, segment):
                    return
                if entry.has_replaced_isn and segment.flags & (SYN | ACK) == ACK:
                    _select_acknowledged_isn(entry, entry.connection.get_peer(flow), segment)
            self._cache_and_dispatch(entry, flow, segment, flags)

    def _process_notice(self, entry: ConnectionEntry | None, segment: Segment) -> None:
        data, segment.payload_prefix = segment.payload_prefix, None
        if entry is None or data is None:
            return
        notice = decode_notice(data)
        if entry.copies is None:
            entry.copies = CopyEvidence()
        entry.copies.translated_fields.update(notice.translated_fields)
        if notice.drop_interfaces is not None:
            interface_name, next_interface_name = notice.drop_interfaces
            entry.copies.drop_counts[entry.is_forward(segment), interface_name, next_interface_name] += 1
        if notice.captured_tuple is not None:
            captured: Segment = Segment()
            captured.set_four_tuple(notice.captured_tuple)
            superseded: ConnectionEntry | None = self._table.find_entry(captured)
            if superseded is not None and superseded is not entry:
                self._discard_superseded(superseded)

    def _discard_superseded(self, entry: ConnectionEntry) -> None:
        """Discard the connection that the packets of a translated tuple opened in mid-stream."""
        connection = entry.connection
        if connection is None or entry.is_closed or connection.first_flow.syn_frame or entry.reorder_buffer is None:
            return
        if connection.first_flow.counters.packets + connection.second_flow.counters.packets <= MAX_SUPERSEDED_PACKETS:
            entry.reorder_buffer.flush(-UNSET_TIME)
            connection.is_active, entry.is_superseded = False, True
            self.connection_count -= 1
            self._finalize_and_keep(entry)

    def _process_dns(self, segment: Segment, time: float) -> None:
        if segment.payload_prefix is not None:
            src = pack_address(segment.is_ipv6, segment.src_high, segment.src_low)
            dst = pack_address(segment.is_ipv6, segment.dst_high, segment.dst_low)
            self.lookups.on_message(segment.payload_prefix, src, dst, segment.frame, time)
            self._has_lookups = True

    def _cache_and_dispatch(self, entry: ConnectionEntry, flow: Flow | None, segment: Segment, flags: int) -> None:
        lookup: CachedLookup = self._higher_lookup if flags & FROM_HIGHER_ENDPOINT else self._lower_lookup
        lookup.entry, lookup.connection = entry, entry.connection
        if entry.connection is None or entry.reorder_buffer is None or flow is None:
            self._dispatch_segment(lookup, segment)
            return
        lookup.reorder_buffer, lookup.flow, lookup.peer = entry.reorder_buffer, flow, entry.connection.get_peer(flow)
        self.flow, self.entry = flow, entry
        if not flow.counters.packets:
            flow.encapsulation_id, flow.ttl = segment.encapsulation_id, segment.ttl
        entry.last_time = self.settings.clock.to_seconds(segment.time_ns)
        self._dispatch_segment(lookup, segment)
        if not entry.connection.is_closed():
            entry.is_closed = False
        else:
            self._retain_closed(entry, entry.connection, entry.last_time)

    def _dispatch_segment(self, lookup: CachedLookup, segment: Segment) -> None:
        if lookup.connection is None:
            if not lookup.entry.is_superseded and (segment.payload_len > 1 or segment.flags & FIN):
                self.late_segment_count += 1
            return
        time = self.settings.clock.to_seconds(segment.time_ns)
        lookup.reorder_buffer.on_segment(lookup.flow, lookup.peer, segment, time)
        if lookup.flow.sender is not None and lookup.flow.sender.intervals.is_full:
            if self.on_intervals is not None:
                self.on_intervals(lookup.entry, lookup.flow)
            lookup.flow.sender.intervals.pop_batch()

    def _open_connection(self, segment: Segment, previous: ConnectionEntry | None) -> ConnectionEntry:
        if previous is not None and previous.encapsulation_id == segment.encapsulation_id:
            self._table.remove(previous)
            if previous.connection is not None and not previous.is_closed:
                self._retain_closed(previous, previous.connection, self.settings.clock.to_seconds(segment.time_ns))
        if len(self.open_entries) >= MAX_OPEN_CONNECTIONS:
            self._evict_idle()
        connection: Connection = Connection(self.next_stream, self.settings)
        application = connection.application
        application.first_port, application.second_port = segment.src_port, segment.dst_port
        if self._has_lookups and segment.flags & (SYN | ACK) == SYN:
            address, time = (
                pack_address(segment.is_ipv6, segment.dst_high, segment.dst_low),
                self.settings.clock.to_seconds(segment.time_ns),
            )
            ports = segment.src_port, segment.dst_port
            application.name, application.lookup_s = self.lookups.on_connect(self.next_stream, address, ports, time)
        entry = self._table.add(segment, connection)
        self.open_entries[self.next_stream] = entry
        self.next_stream += 1
        if previous is not None and previous.is_evicted and segment.flags & (SYN | ACK) != SYN:
            entry.is_continuation = True
            self.evicted_count += not previous.is_continuation
        else:
            self.connection_count += 1
        if self.on_opened is not None:
            self.on_opened(entry)
        return entry

    def _retain_closed(self, entry: ConnectionEntry, connection: Connection, time: float) -> None:
        is_troubled: bool = connection.is_reset or _has_loss(connection.first_flow) or _has_loss(connection.second_flow)
        entries = self._troubled_entries if is_troubled else self._closed_entries
        entry.is_closed, entry.expiry_time = True, time + (TROUBLED_RETENTION_S if is_troubled else CLOSED_RETENTION_S)
        entries.append((entry.expiry_time, entry))
        self._next_expiry_time = min(self._next_expiry_time, entry.expiry_time)
        if len(entries) > (MAX_TROUBLED_CONNECTIONS if is_troubled else MAX_CLOSED_CONNECTIONS):
            self._expire_oldest(entries)

    def _expire_entries(self, entries: deque[tuple[float, ConnectionEntry]], time: float) -> None:
        while entries:
            expiry_time: float = entries[0][0]
            if expiry_time >= time:
                self._next_expiry_time = min(self._next_expiry_time, expiry_time)
                return
            self._expire_oldest(entries)

    def _expire_oldest(self, entries: deque[tuple[float, ConnectionEntry]]) -> None:
        item = entries.popleft()
        entry: ConnectionEntry = item[1]
        if not entry.is_closed or entry.expiry_time != item[0] or entry.connection is None:
            return  # a later segment reopened it or extended its retention
        self._finalize_and_keep(entry)

    def _finalize_and_keep(self, entry: ConnectionEntry) -> None:
        """Keep `entry` in the table for a while, so that a late segment opens no connection."""
        self._finalize_entry(entry)
        self._finalized_entries.append(entry)
        if len(self._finalized_entries) > MAX_FINALIZED_ENTRIES:
            self._table.remove(self._finalized_entries.popleft())

    def _evict_idle(self) -> None:
        oldest_first = sorted([(entry.last_time, stream) for stream, entry in self.open_entries.items()])
        for _, stream in oldest_first[: MAX_OPEN_CONNECTIONS // 4]:
            evicted: ConnectionEntry = self.open_entries[stream]
            evicted.is_evicted = not evicted.is_closed
            self._finalize_entry(evicted)
            self._evicted_entries.append(evicted)
            if len(self._evicted_entries) > MAX_EVICTED_ENTRIES:
                self._table.remove(self._evicted_entries.popleft())

    def _finalize_entry(self, entry: ConnectionEntry) -> None:
        connection = entry.connection
        if connection is None or entry.reorder_buffer is None:
            return
        entry.reorder_buffer.flush(-UNSET_TIME)
        connection.finalize_senders()
        del self.open_entries[connection.stream]
        if self.on_finalized is not None and connection.is_active:
            self.on_finalized(entry)
        entry.connection = entry.reorder_buffer = None
        entry.first_seq = connection.first_flow.get_raw_snd_max()
        entry.second_seq = connection.second_flow.get_raw_snd_max()
        if self._lower_lookup.entry is entry:
            self._lower_lookup.connection = None
        if self._higher_lookup.entry is entry:
            self._higher_lookup.connection = None


def _has_loss(flow: Flow) -> bool:
    return flow.sender is not None and flow.sender.retransmitted_segments > 0


def _get_entry_flow(entry: ConnectionEntry, segment: Segment) -> Flow | None:
    if entry.connection is None:
        return None
    return entry.connection.first_flow if entry.is_forward(segment) else entry.connection.second_flow


def _is_new_connection(entry: ConnectionEntry, flow: Flow | None, segment: Segment) -> bool:
    """Return whether `segment`, whose 4-tuple matches `entry`, belongs to a new connection."""
    connection = entry.connection
    if connection is None or flow is None:
        if entry.is_evicted:
            return True
        last_seq = entry.first_seq if entry.is_forward(segment) else entry.second_seq
        return segment.flags & SYN != 0 or (segment.payload_len > 1 and not is_seq_near(segment.seq, last_seq))
    if segment.flags & RST:
        return False
    if segment.flags & SYN:
        return _is_new_syn(entry, connection, flow, segment)
    if not flow.counters.packets:
        return False
    seq = flow.unwrap_seq(segment.seq)
    if flow.is_seq_in_range(seq):
        return False
    is_confirmed_rewind: bool = seq < flow.snd_max and flow.is_near_outlier(seq)
    return entry.is_closed or segment.encapsulation_id != flow.encapsulation_id or is_confirmed_rewind


def _is_new_syn(entry: ConnectionEntry, connection: Connection, flow: Flow, segment: Segment) -> bool:
    if not flow.has_isn:
        return entry.is_closed and not segment.flags & ACK
    if flow.counters.packets and segment.encapsulation_id != flow.encapsulation_id:
        return True
    if segment.seq == flow.isn:
        return entry.is_closed and not connection.is_reset and not segment.flags & ACK and flow.syn_frame > 0
    peer = connection.get_peer(flow)
    if segment.flags & ACK and 1 <= peer.unwrap_seq(segment.ack) <= 1 + peer.syn_length:
        if flow.sender is None and not peer.has_sent_ack:
            entry.has_replaced_isn, entry.replaced_isn = flow.syn_frame > 0, flow.isn
            flow.set_isn(segment.seq)  # a second SYN-ACK for one SYN, as with SYN cookies (RFC 4987 §3.6)
        return False
    return True


def _is_misfiled_syn(entry: ConnectionEntry, flow: Flow, segment: Segment) -> bool:
    """Return whether `segment` is the only copy of a closed connection's SYN, whose time is then invalid."""
    is_syn: bool = segment.flags & SYN != 0 and flow.has_isn and segment.seq == flow.isn
    return is_syn and entry.is_closed and not flow.syn_frame and flow.has_sent_ack


def _select_acknowledged_isn(entry: ConnectionEntry, server: Flow, segment: Segment) -> None:
    """Of two SYN-ACKs, the one that the client acknowledges defines the server's sequence space."""
    if subtract_serial(segment.ack, entry.replaced_isn) == 1:
        server.set_isn(entry.replaced_isn)
    entry.has_replaced_isn = False
