# cython: language_level=3
"""Hash table of connections, keyed by 4-tuple."""

from _socket import AF_INET6, inet_ntop  # `socket` would delay start-up, and `ipaddress` is ten times slower

from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.tracking.connection import Connection
from tcpforensics.tracking.copy_evidence import CopyEvidence
from tcpforensics.tracking.reorder_buffer import ReorderBuffer

INITIAL_BUCKET_COUNT = 1024
MAX_CHAIN_LENGTH = 64  # probe limit; a 4-tuple in more VLANs than this matches only the newest entries


class ConnectionEntry(Native):
    """A hash table entry. It outlives its connection, so that a late segment does not open a new one."""

    next: ConnectionEntry | None
    key: int
    is_ipv6: bool
    first_high: int
    first_low: int
    first_port: int
    second_high: int
    second_low: int
    second_port: int
    encapsulation_id: int
    first_seq: int  # raw snd_max at finalization
    second_seq: int
    last_time: float
    is_closed: bool
    is_linked: bool
    expiry_time: float  # of a closed connection
    is_evicted: bool  # finalized while open
    is_continuation: bool  # of an evicted connection
    is_superseded: bool  # its tuple proved to be a translation of another connection
    has_replaced_isn: bool
    replaced_isn: int  # of a SYN-ACK that one with another ISN followed
    copies: CopyEvidence | None
    connection: Connection | None
    reorder_buffer: ReorderBuffer | None

    def is_forward(self, segment: Segment) -> bool:
        return (
            segment.src_port == self.first_port
            and segment.dst_port == self.second_port
            and segment.src_low == self.first_low
            and segment.dst_low == self.second_low
            and segment.src_high == self.first_high
            and segment.dst_high == self.second_high
        )

    def matches_tuple(self, segment: Segment) -> bool:
        return self.is_forward(segment) or (
            segment.dst_port == self.first_port
            and segment.src_port == self.second_port
            and segment.dst_low == self.first_low
            and segment.src_low == self.second_low
            and segment.dst_high == self.first_high
            and segment.src_high == self.second_high
        )

    def format_address(self, first: bool) -> str:
        high, low = (self.first_high, self.first_low) if first else (self.second_high, self.second_low)
        if not self.is_ipv6:
            return f"{low >> 24}.{low >> 16 & 255}.{low >> 8 & 255}.{low & 255}"
        return inet_ntop(AF_INET6, high.to_bytes(8, "big", signed=True) + low.to_bytes(8, "big", signed=True))


class ConnectionTable(Native):
    size: int
    _last_hit: ConnectionEntry | None
    _buckets: list[ConnectionEntry | None]
    _mask: int

    def __init__(self) -> None:
        self._buckets = [None] * INITIAL_BUCKET_COUNT
        self._mask = INITIAL_BUCKET_COUNT - 1

    def find_entry(self, segment: Segment) -> ConnectionEntry | None:
        """Return the newest entry for the segment's 4-tuple, preferring one with the same `encapsulation_id`."""
        last_hit, encapsulation_id = self._last_hit, segment.encapsulation_id
        if last_hit is not None and last_hit.encapsulation_id == encapsulation_id and last_hit.matches_tuple(segment):
            return last_hit  # consecutive packets often share a connection
        key = segment.hash_four_tuple()
        entry: ConnectionEntry | None = self._buckets[key & self._mask]
        fallback: ConnectionEntry | None = None
        probe_count = 0
        while entry is not None and probe_count < MAX_CHAIN_LENGTH:
            if entry.key == key and entry.matches_tuple(segment):
                if entry.encapsulation_id == encapsulation_id:
                    self._last_hit = entry
                    return entry
                if fallback is None:
                    fallback = entry
            entry = entry.next
            probe_count += 1
        self._last_hit = None
        return fallback

    def add(self, segment: Segment, connection: Connection) -> ConnectionEntry:
        entry: ConnectionEntry = ConnectionEntry()
        entry.connection, entry.reorder_buffer = connection, ReorderBuffer(connection)
        entry.key, entry.is_ipv6 = segment.hash_four_tuple(), segment.is_ipv6
        entry.encapsulation_id = segment.encapsulation_id
        entry.first_high, entry.first_low, entry.first_port = segment.src_high, segment.src_low, segment.src_port
        entry.second_high, entry.second_low, entry.second_port = segment.dst_high, segment.dst_low, segment.dst_port
        self.size += 1
        if self.size > self._mask:
            self._grow_buckets()
        self._link_entry(entry)
        return entry

    def remove(self, entry: ConnectionEntry) -> None:
        if not entry.is_linked:
            return
        previous: ConnectionEntry | None = self._buckets[entry.key & self._mask]
        if previous is entry:
            self._buckets[entry.key & self._mask] = entry.next
        while previous is not None and previous is not entry:
            if previous.next is entry:
                previous.next = entry.next
                break
            previous = previous.next
        entry.next, entry.is_linked, self._last_hit = None, False, None
        self.size -= 1

    def _link_entry(self, entry: ConnectionEntry) -> None:
        entry.next, entry.is_linked = self._buckets[entry.key & self._mask], True
        self._buckets[entry.key & self._mask] = entry

    def _grow_buckets(self) -> None:
        entries = []
        for head in self._buckets:
            entry: ConnectionEntry | None = head
            while entry is not None:
                entries.append(entry)
                entry = entry.next
        self._mask = 4 * self._mask + 3
        self._buckets = [None] * (self._mask + 1)
        for oldest in reversed(entries):
            self._link_entry(oldest)
