# cython: language_level=3
"""The connections that a capture holds more than once. Rewrites their packets to one tuple and sequence space."""

from array import array

from tcpforensics.capture.flags import ABSENT, ACK, FIN, RST, SYN
from tcpforensics.capture.four_tuple import FourTuple, reverse_tuple
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.native import Int64View, Native
from tcpforensics.ingest.copy_matcher import CopyMatcher
from tcpforensics.ingest.duplicate_detector import MAX_MIRROR_DELAY_S, pack_location

KEY_FILTER_SIZE = 1 << 14
MAX_COPIED_CONNECTIONS = 100_000  # beyond this, the least recently active half is evicted
SWEEP_INTERVAL_NS = 5_000_000_000  # of capture time
CLOSED_RETENTION_NS = 30_000_000_000  # no shorter than the tracker's retention


class SequenceSpace(Native):
    """One direction's sequence numbers, which an ISN-randomising firewall shifts by `offset` on its other side."""

    offset: int
    latest_seq: int  # without the offset

    def get_offset(self, seq: int) -> int:
        """Return the offset that `seq` carries: `offset` or 0."""
        distance = subtract_serial(seq, self.latest_seq)
        return self.offset if abs(subtract_serial(distance, self.offset)) < abs(distance) else 0


class CopiedConnection(Native):
    four_tuples: list[FourTuple]  # the first is the one that the tracker sees
    forward: CopyMatcher
    reverse: CopyMatcher
    forward_space: SequenceSpace
    reverse_space: SequenceSpace
    isn: int  # ABSENT if no SYN was captured
    syn_time_ns: int
    last_time_ns: int
    is_closing: bool

    def __init__(self, four_tuple: FourTuple) -> None:
        self.four_tuples, self.isn = [four_tuple], ABSENT
        self.forward, self.reverse = CopyMatcher(), CopyMatcher()
        self.forward_space, self.reverse_space = SequenceSpace(), SequenceSpace()

    def is_translated(self) -> bool:
        return len(self.four_tuples) > 1 or self.forward_space.offset != 0 or self.reverse_space.offset != 0


class TupleAlias(Native):
    """One direction of a copied connection, under one of its tuples."""

    connection: CopiedConnection
    four_tuple: FourTuple  # what it is rewritten to
    variant: int  # index in `connection.four_tuples`
    matcher: CopyMatcher
    seq_space: SequenceSpace
    ack_space: SequenceSpace

    def __init__(self, connection: CopiedConnection, variant: int, is_forward: bool) -> None:
        self.connection, self.variant = connection, variant
        self.four_tuple = connection.four_tuples[0] if is_forward else reverse_tuple(connection.four_tuples[0])
        self.matcher = connection.forward if is_forward else connection.reverse
        self.seq_space = connection.forward_space if is_forward else connection.reverse_space
        self.ack_space = connection.reverse_space if is_forward else connection.forward_space

    def is_new_connection(self, segment: Segment) -> bool:
        if segment.flags & (SYN | ACK) != SYN:
            return False
        if (segment.seq - self.seq_space.get_offset(segment.seq)) & MASK32 == self.connection.isn:
            return False
        return (segment.time_ns - self.connection.syn_time_ns) * 1e-9 > MAX_MIRROR_DELAY_S

    def rewrite_segment(self, segment: Segment) -> None:
        """Undo the translation of `segment`, and select its observation point."""
        if self.variant:
            segment.set_four_tuple(self.four_tuple)
        if not segment.is_tcp:
            return
        seq_offset: int = self.seq_space.get_offset(segment.seq)
        ack_offset: int = self.ack_space.get_offset(segment.ack) if segment.flags & ACK else 0
        segment.seq, segment.ack = (segment.seq - seq_offset) & MASK32, (segment.ack - ack_offset) & MASK32
        for index in range(segment.sack_count if ack_offset else 0):
            left, right = segment.get_sack_left(index), segment.get_sack_right(index)
            segment.set_sack(index, (left - ack_offset) & MASK32, (right - ack_offset) & MASK32)
        if not segment.flags & RST:
            self.seq_space.latest_seq = segment.seq
        self.connection.last_time_ns = segment.time_ns
        self.connection.is_closing = self.connection.is_closing or segment.flags & (FIN | RST) != 0
        variant: int = self.variant << 2 | (seq_offset != 0) << 1 | (ack_offset != 0)
        self.matcher.select_point(segment, pack_location(segment), variant)


class CopiedConnectionTable(Native):
    is_used: bool
    evicted_count: int  # open translated connections
    _key_filter: Int64View  # spares the other connections a dictionary lookup
    _aliases: dict[FourTuple, TupleAlias]
    _connections: dict[CopiedConnection, None]
    _sweep_time_ns: int

    def __init__(self) -> None:
        self._aliases, self._connections = {}, {}

    def find_alias(self, segment: Segment, key: int) -> TupleAlias | None:
        """Requires `is_used`. `key` is the 4-tuple hash."""
        if not self._key_filter[key & KEY_FILTER_SIZE - 1]:
            return None
        if segment.time_ns >= self._sweep_time_ns:
            self._remove_expired(segment.time_ns)
        alias: TupleAlias | None = self._aliases.get(segment.get_four_tuple())
        if alias is not None and segment.is_tcp and alias.is_new_connection(segment):
            self._remove_connection(alias.connection)
            return None
        return alias

    def add_connection(self, four_tuple: FourTuple, key: int, segment: Segment, seq: int) -> TupleAlias:
        """Return the alias of `four_tuple`, adding it if needed. `seq` is that of the original of `segment`."""
        alias: TupleAlias | None = self._aliases.get(four_tuple)
        if alias is not None:
            return alias
        if not self.is_used:
            self.is_used, self._key_filter = True, array("q", bytes(8 * KEY_FILTER_SIZE))
        if len(self._connections) >= MAX_COPIED_CONNECTIONS:
            self._evict_idle()
        connection: CopiedConnection = CopiedConnection(four_tuple)
        connection.last_time_ns = segment.time_ns
        if segment.flags & (SYN | ACK) == SYN:
            connection.isn, connection.syn_time_ns = seq, segment.time_ns
        elif segment.flags & SYN:
            connection.isn = (segment.ack - 1) & MASK32
        self._connections[connection] = None
        return self._register_tuple(connection, four_tuple, key, 0)

    def add_translation(self, original: TupleAlias, four_tuple: FourTuple, key: int) -> TupleAlias:
        """Make `four_tuple` another name of the direction `original`."""
        previous: TupleAlias | None = self._aliases.get(four_tuple)
        connection: CopiedConnection = original.connection
        if previous is not None and previous.connection is connection:
            return previous
        if previous is not None:
            self._remove_connection(previous.connection)
        forward_tuple = four_tuple if original.matcher is connection.forward else reverse_tuple(four_tuple)
        connection.four_tuples.append(forward_tuple)
        self._register_tuple(connection, forward_tuple, key, len(connection.four_tuples) - 1)
        return self._aliases[four_tuple]

    def _register_tuple(
        self, connection: CopiedConnection, four_tuple: FourTuple, key: int, variant: int
    ) -> TupleAlias:
        self._key_filter[key & KEY_FILTER_SIZE - 1] = 1
        self._aliases[reverse_tuple(four_tuple)] = TupleAlias(connection, variant, False)
        self._aliases[four_tuple] = TupleAlias(connection, variant, True)
        return self._aliases[four_tuple]

    def _remove_connection(self, connection: CopiedConnection) -> None:
        self._connections.pop(connection, None)
        for four_tuple in connection.four_tuples:
            self._aliases.pop(four_tuple, None)
            self._aliases.pop(reverse_tuple(four_tuple), None)

    def _remove_expired(self, time_ns: int) -> None:
        """Remove the idle connections that are closed or would be found again, and empty the other idle ones."""
        self._sweep_time_ns = time_ns + SWEEP_INTERVAL_NS * (1 + len(self._connections) // KEY_FILTER_SIZE)
        for item in list(self._connections):
            connection: CopiedConnection = item
            idle_ns = time_ns - connection.last_time_ns
            if idle_ns > CLOSED_RETENTION_NS and (connection.is_closing or not connection.is_translated()):
                self._remove_connection(connection)
            elif SWEEP_INTERVAL_NS < idle_ns <= CLOSED_RETENTION_NS:
                connection.forward.prune_packets(time_ns)
                connection.reverse.prune_packets(time_ns)

    def _evict_idle(self) -> None:
        for item in sorted(self._connections, key=get_last_time)[: MAX_COPIED_CONNECTIONS // 2]:
            connection: CopiedConnection = item
            self.evicted_count += connection.is_translated() and not connection.is_closing
            self._remove_connection(connection)


def get_last_time(connection: CopiedConnection) -> int:
    return connection.last_time_ns
