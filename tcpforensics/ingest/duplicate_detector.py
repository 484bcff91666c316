# cython: language_level=3
"""Detects duplicate frames caused by a mirror port, a bond, a bridge or `-i any`."""

from array import array

from tcpforensics.capture.flags import FIN, SYN
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_arithmetic import is_seq_near
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.native import Int64View, Native, checks_its_bounds

INITIAL_SET_COUNT = 256  # 2-way sets; fits in the CPU cache, and is used until the first duplicate
MAX_SET_COUNT = 8192
ENTRY_WORDS = 5  # digest, time, location << 8 | copy count, direction key << 32 | seq, ack
CACHED_KEY_MASK = (1 << 30) - 1
MASK26 = (1 << 26) - 1

MAX_MIRROR_DELAY_S = 0.01  # above a switch's mirroring delay, below the shortest retransmission timers
MAX_SAME_IP_ID_DELAY_S = 0.15  # below the usual minimum RTO: a few stacks reuse the IP ID when retransmitting
MAX_FORWARDING_DELAY_S = 2.0  # queuing delay between a router's two interfaces


class CachedPacket(Native):
    """An unpacked cache entry."""

    key: int  # the 4-tuple hash & CACHED_KEY_MASK
    is_higher: bool
    seq: int
    ack: int
    time_ns: int
    location: int


class DuplicateDetector(Native):
    """The digest excludes the 4-tuple, so that the lookup of a duplicate also finds a translated copy."""

    count: int
    has_similar_packet: bool  # set by `find_or_insert`: it has the same digest, but another tuple
    similar_packet: CachedPacket
    crosses_interfaces: bool  # the latest duplicate and its original
    _cache: Int64View
    _set_count: int
    _slot: int  # of the latest packet
    _max_copies: int

    def __init__(self) -> None:
        self._cache, self._set_count = _allocate_cache(INITIAL_SET_COUNT), INITIAL_SET_COUNT
        self.similar_packet = CachedPacket()

    @checks_its_bounds
    def find_or_insert(self, segment: Segment, direction_key: int) -> bool:
        """Return whether a matching packet is cached; if not, insert `segment`. See `get_direction_key`."""
        digest = _hash_segment(segment, segment.seq, segment.ack)
        identity: int = direction_key << 32 | segment.seq
        slot: int = _get_set_offset(digest, self._set_count)
        self.has_similar_packet = False
        has_digest: bool = self._cache[slot] == digest or self._cache[slot + ENTRY_WORDS] == digest
        if has_digest and self._select_entry(slot, digest, identity):
            return True
        slot += ENTRY_WORDS * (self._cache[slot + ENTRY_WORDS + 1] < self._cache[slot + 1])
        self._cache[slot], self._cache[slot + 3], self._cache[slot + 4] = digest, identity, segment.ack
        self._cache[slot + 1], self._cache[slot + 2] = segment.time_ns, pack_location(segment) << 8
        return False

    def check_duplicate(self, segment: Segment, ip_id_varies: bool) -> bool:
        """Call after a `find_or_insert` hit. `ip_id_varies`: the sender gives each packet a new IP ID."""
        slot: int = self._slot
        first_location: int = self._cache[slot + 2] >> 8
        copies: int = (self._cache[slot + 2] & 0xFF) + 1
        age_s: float = (segment.time_ns - self._cache[slot + 1]) * 1e-9
        if not self._is_copy(segment, age_s, first_location, copies, ip_id_varies):
            self._cache[slot + 1], self._cache[slot + 2] = segment.time_ns, pack_location(segment) << 8
            return False
        self._cache[slot + 2] = first_location << 8 | min(copies, 0xFF)
        self.crosses_interfaces = (first_location ^ pack_location(segment)) >> 8 & 0xFFF != 0
        self.count_duplicate()
        return True

    def count_duplicate(self) -> None:
        self.count += 1
        if self._set_count == INITIAL_SET_COUNT:
            self._grow_cache()

    def find_shifted(self, segment: Segment, key: int) -> bool:
        """Set `similar_packet` to the oldest recent packet that is `segment` in other sequence spaces, if any."""
        direction_key = get_direction_key(key, segment.is_from_higher_endpoint())
        is_found = False
        for index in range(2 * self._set_count):
            slot: int = index * ENTRY_WORDS
            time_ns: int = self._cache[slot + 1]
            if self._cache[slot + 3] >> 32 != direction_key or (segment.time_ns - time_ns) * 1e-9 >= MAX_MIRROR_DELAY_S:
                continue
            seq: int = self._cache[slot + 3] & MASK32
            ack: int = self._cache[slot + 4]
            if self._cache[slot] != _hash_segment(segment, seq, ack) or (seq == segment.seq and ack == segment.ack):
                continue
            if not (_is_equal_or_shifted(seq, segment.seq) and _is_equal_or_shifted(ack, segment.ack)):
                continue
            if not is_found or time_ns < self.similar_packet.time_ns:
                is_found = True
                self._unpack_entry(slot)
        return is_found

    def _select_entry(self, set_offset: int, digest: int, identity: int) -> bool:
        for way in range(2):
            slot: int = set_offset + way * ENTRY_WORDS
            if self._cache[slot] != digest:
                continue
            if self._cache[slot + 3] == identity:
                self._slot, self.has_similar_packet = slot, False
                return True
            if not self.has_similar_packet or self._cache[slot + 1] > self.similar_packet.time_ns:
                self.has_similar_packet = True
                self._unpack_entry(slot)
        return False

    def _unpack_entry(self, slot: int) -> None:
        packet: CachedPacket = self.similar_packet
        identity: int = self._cache[slot + 3]
        packet.key, packet.is_higher, packet.seq = identity >> 33, identity >> 32 & 1 != 0, identity & MASK32
        packet.time_ns, packet.location = self._cache[slot + 1], self._cache[slot + 2] >> 8
        packet.ack = self._cache[slot + 4]

    def _grow_cache(self) -> None:
        cache: Int64View = _allocate_cache(MAX_SET_COUNT)
        for index in range(len(self._cache)):
            digest: int = self._cache[index - index % ENTRY_WORDS]
            if digest:
                cache[_get_set_offset(digest, MAX_SET_COUNT) + index % (2 * ENTRY_WORDS)] = self._cache[index]
        self._cache, self._set_count = cache, MAX_SET_COUNT

    def _is_copy(self, segment: Segment, age_s: float, first_location: int, copies: int, ip_id_varies: bool) -> bool:
        location = pack_location(segment)
        if first_location & 0xFF != segment.ttl:
            return age_s < MAX_FORWARDING_DELAY_S
        if first_location >> 20 != location >> 20:  # another VLAN may hold another connection
            return age_s < MAX_MIRROR_DELAY_S
        if first_location != location or (segment.ip_id > 0 and ip_id_varies):
            return age_s < MAX_SAME_IP_ID_DELAY_S
        if age_s >= MAX_MIRROR_DELAY_S:
            return False
        if segment.payload_len or segment.sack_count or segment.flags & (SYN | FIN):
            self._max_copies = max(self._max_copies, copies + 1)
            return True
        return copies < self._max_copies  # real duplicate ACKs are also bit-identical


def _allocate_cache(set_count: int) -> Int64View:
    return array("q", bytes(8 * 2 * ENTRY_WORDS * set_count))


def _get_set_offset(digest: int, set_count: int) -> int:
    return (digest >> 26 & (set_count - 1)) * 2 * ENTRY_WORDS


def get_direction_key(key: int, is_higher: bool) -> int:
    return (key & CACHED_KEY_MASK) << 1 | is_higher


def pack_location(segment: Segment) -> int:
    """Pack what distinguishes the copies of a packet into 46 bits: TTL, interface and encapsulation."""
    interface: int = (segment.interface_id ^ segment.interface_id >> 16 ^ segment.interface_id >> 37) & 0xFFF
    return segment.ttl | interface << 8 | (segment.encapsulation_id & MASK26) << 20


def _is_equal_or_shifted(seq: int, other_seq: int) -> bool:
    return seq == other_seq or not is_seq_near(seq, other_seq)


def _hash_segment(segment: Segment, seq: int, ack: int) -> int:
    """Hash the header fields with 32-bit by 30-bit products, which cannot overflow."""
    sack_edges: int = 0
    if segment.sack_count:
        sack_edges = (segment.sack_left_0 + 3 * segment.sack_right_0 - 4 * segment.ack + 1) & MASK32
    digest = seq * 0x3D4D51CB ^ ack * 0x2C1B3C6D ^ (segment.tsval & MASK32) * 0x297A2D39
    digest ^= ((segment.ip_id & 0xFFFF) << 16 | segment.window) * 0x1B873593 ^ sack_edges * 0x35A4E1F7
    digest ^= (segment.flags << 16 | segment.payload_len & 0xFFFF) * 0x27D4EB2F
    return digest | 1  # 0 marks an empty entry
