# cython: language_level=3
"""Detects that a packet belongs to a known connection under other addresses, ports or sequence numbers."""

from tcpforensics.capture.flags import ABSENT, ACK, RST, SYN
from tcpforensics.capture.four_tuple import FourTuple, reverse_tuple
from tcpforensics.capture.segment import Segment, hash_endpoint
from tcpforensics.capture.serial_arithmetic import is_seq_near, subtract_serial
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.native import Native
from tcpforensics.ingest.batcher import BatchBucket, ConnectionBatcher, DirectionState
from tcpforensics.ingest.copied_connections import CopiedConnectionTable, TupleAlias
from tcpforensics.ingest.duplicate_detector import (
    MAX_FORWARDING_DELAY_S,
    MAX_MIRROR_DELAY_S,
    CachedPacket,
    DuplicateDetector,
    pack_location,
)

ENDPOINT_SLOT_COUNT = 1024
# Simulators and small stacks count from a fixed ISN near 0, so that equal low numbers prove nothing (cf. RFC 6528).
MIN_RANDOM_SEQ = 1 << 20
MAX_TRANSLATION_DELAY_S = 0.0002  # for copies that differ in nothing but one endpoint
MAX_REPLY_DISTANCE = 1 << 18  # bytes in flight; two unrelated directions agree this well with probability 2**-26
MAX_SEARCHES = 8  # of the packet cache, for one direction


class TranslationDetector(Native):
    """A successful `detect_*` call registers the translation and returns the alias of the segment's tuple."""

    is_copy: bool  # the latest detection matched a copy of the segment, not a packet that it answers
    _table: CopiedConnectionTable
    _batcher: ConnectionBatcher
    _duplicates: DuplicateDetector
    _by_endpoint: list[BatchBucket | None]  # the latest new tuple of each endpoint

    def __init__(self, table: CopiedConnectionTable, batcher: ConnectionBatcher, duplicates: DuplicateDetector) -> None:
        self._table, self._batcher, self._duplicates = table, batcher, duplicates
        self._by_endpoint = [None] * ENDPOINT_SLOT_COUNT

    def detect_translated_copy(self, segment: Segment, key: int) -> TupleAlias | None:
        """Test the cached packet that equals `segment` but for its tuple."""
        cached: CachedPacket = self._duplicates.similar_packet
        bucket: BatchBucket = self._batcher.get_bucket(cached.key)
        original: DirectionState = bucket.higher if cached.is_higher else bucket.lower
        delay_s: float = abs(segment.time_ns - cached.time_ns) * 1e-9
        if not original.has_key(cached.key) or not _has_random_seq(segment):
            return None
        is_relocated: bool = cached.location != pack_location(segment)
        shares_endpoint: bool = original.has_source(segment, False) or original.has_destination(segment, False)
        if is_relocated:
            is_match = delay_s < MAX_FORWARDING_DELAY_S
        else:
            is_match = shares_endpoint and 0 < delay_s < MAX_TRANSLATION_DELAY_S and _is_identifiable(segment)
        return self._link_copy(segment, key, original, cached.seq, cached.ack) if is_match else None

    def detect_shifted_copy(self, segment: Segment, key: int, direction: DirectionState) -> TupleAlias | None:
        """Test whether `segment`, whose seq or ack jumps within `direction`, copies a packet of another space."""
        if abs(segment.time_ns - direction.time_ns) * 1e-9 >= MAX_MIRROR_DELAY_S:
            return None
        direction.search_count += 1
        if direction.search_count > MAX_SEARCHES or not self._duplicates.find_shifted(segment, key):
            return None
        cached: CachedPacket = self._duplicates.similar_packet
        if cached.seq != segment.seq and cached.ack != segment.ack and not _is_identifiable(segment):
            return None
        return self._link_copy(segment, key, direction, cached.seq, cached.ack)

    def detect_by_endpoint(self, segment: Segment, key: int, bucket: BatchBucket) -> TupleAlias | None:
        """Compare the first packet of a tuple with the latest new tuples of its two endpoints."""
        for is_source in range(2):
            slot: int = ENDPOINT_SLOT_COUNT - 1 & (
                hash_endpoint(segment.src_high, segment.src_low, segment.src_port)
                if is_source
                else hash_endpoint(segment.dst_high, segment.dst_low, segment.dst_port)
            )
            other: BatchBucket | None = self._by_endpoint[slot]
            if other is not None and other is not bucket and _has_random_seq(segment):
                alias: TupleAlias | None = self._match_direction(segment, key, other.lower, other.higher)
                if alias is None:
                    alias = self._match_direction(segment, key, other.higher, other.lower)
                if alias is not None:
                    return alias
            self._by_endpoint[slot] = bucket
        return None

    def _match_direction(
        self, segment: Segment, key: int, other: DirectionState, other_peer: DirectionState
    ) -> TupleAlias | None:
        if abs(segment.time_ns - other.time_ns) * 1e-9 >= MAX_FORWARDING_DELAY_S or segment.flags & RST:
            return None
        if not segment.flags & ACK:
            is_copy: bool = _is_rewritten_syn(segment, other)
            return self._link_copy(segment, key, other, other.seq, segment.ack) if is_copy else None
        if other_peer.key == other.key or not _is_reply(segment, other):
            return None
        # As with REDIRECT on loopback, each direction is captured on another side of the translation.
        self.is_copy = False
        four_tuple: FourTuple = reverse_tuple(other.get_four_tuple())
        original: TupleAlias = self._table.add_connection(four_tuple, other.key, segment, segment.seq)
        return self._table.add_translation(original, segment.get_four_tuple(), key)

    def _link_copy(self, segment: Segment, key: int, direction: DirectionState, seq: int, ack: int) -> TupleAlias:
        """Link `segment` to its original in `direction`, which had the numbers `seq` and `ack`."""
        self.is_copy = True
        original: TupleAlias = self._table.add_connection(direction.get_four_tuple(), direction.key, segment, seq)
        if seq != segment.seq:
            original.seq_space.offset, original.seq_space.latest_seq = (segment.seq - seq) & MASK32, seq
        if ack != segment.ack:
            original.ack_space.offset, original.ack_space.latest_seq = (segment.ack - ack) & MASK32, ack
        return self._table.add_translation(original, segment.get_four_tuple(), key)


def is_sequence_jump(segment: Segment, direction: DirectionState) -> bool:
    """Return whether `segment` is in other sequence spaces than the previous packet of its `direction`."""
    if segment.flags & direction.flags & SYN and segment.seq != direction.seq:
        return True
    if segment.flags & direction.flags & ACK and not is_seq_near(segment.ack, direction.ack):
        return True
    return not is_seq_near(segment.seq, direction.seq)


def _is_rewritten_syn(segment: Segment, other: DirectionState) -> bool:
    """Return whether `segment` copies the SYN of `other`, with another tuple and another IP ID or ISN."""
    if other.flags & (SYN | ACK) != SYN or not segment.flags & SYN or other.location == pack_location(segment):
        return False
    if not (other.has_source(segment, False) or other.has_destination(segment, False)):
        return False
    if other.seq == segment.seq:
        return True
    is_prompt: bool = abs(segment.time_ns - other.time_ns) * 1e-9 < MAX_MIRROR_DELAY_S
    # Two clients of one server can also have equal IP IDs, so require the TTL of one more hop, and equal options.
    is_next_hop: bool = other.location & 0xFF == segment.ttl + 1
    return is_prompt and is_next_hop and 0 < segment.ip_id == other.ip_id and segment.tsval == other.first_tsval


def _is_reply(segment: Segment, other: DirectionState) -> bool:
    """Return whether `segment` acknowledges the direction `other`, with which it shares one endpoint."""
    if segment.flags & SYN:
        is_acknowledged: bool = other.flags & (SYN | ACK) == SYN and subtract_serial(segment.ack, other.seq) == 1
        return is_acknowledged and other.has_source(segment, True)
    if not other.flags & ACK or not (other.has_source(segment, True) or other.has_destination(segment, True)):
        return False
    distance = max(abs(subtract_serial(segment.ack, other.seq)), abs(subtract_serial(segment.seq, other.ack)))
    return distance < MAX_REPLY_DISTANCE and min(segment.seq, segment.ack) >= MIN_RANDOM_SEQ


def _has_random_seq(segment: Segment) -> bool:
    """A transfer from a fixed ISN exceeds MIN_RANDOM_SEQ in one direction only."""
    if segment.flags & (SYN | ACK) == ACK:
        return min(segment.seq, segment.ack) >= MIN_RANDOM_SEQ
    return max(segment.seq, segment.ack) >= MIN_RANDOM_SEQ


def _is_identifiable(segment: Segment) -> bool:
    return segment.ip_id > 0 or segment.tsval != ABSENT
