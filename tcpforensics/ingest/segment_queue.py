# cython: language_level=3
"""A queue of segments packed into 64-bit words, for bulk copying and sharing between processes."""

from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.native import Int64View, Native, checks_its_bounds
from tcpforensics.ingest.queue_layout import COMPACT_RECORD_WORDS, FULL_RECORD, FULL_RECORD_WORDS

BASE_WORDS = 6  # plus two per SACK block
CACHE_LINE_WORDS = 8
MASK10 = 0x3FF
MASK26 = 0x3FFFFFF
MASK33 = 0x1FFFFFFFF


class PackedSegmentQueue(Native):
    """Each word holds several bit fields. A field that may be ABSENT is stored as its value plus one."""

    head: int  # words from `head` to `tail` are unread
    tail: int
    origin_ns: int  # capture clock state, from the last full record popped
    tick_ns: int
    _words: Int64View
    _bytes: memoryview | None  # the same memory

    def __init__(self, words: Int64View) -> None:
        self._words = words

    def get_free_words(self) -> int:
        return len(self._words) - self.tail

    def reset(self, word_count: int) -> None:
        """Rewind the queue, treating its first `word_count` words as unread records."""
        if not 0 <= word_count <= len(self._words):
            raise IndexError
        self.head, self.tail = 0, word_count

    @checks_its_bounds
    def prefetch_words(self) -> None:
        """Write to every cache line in one pass, which is much faster than a cache miss per packet."""
        for line in range(len(self._words) // CACHE_LINE_WORDS):
            self._words[line * CACHE_LINE_WORDS] = 0

    @checks_its_bounds
    def append_compact(self, segment: Segment, flags: int) -> None:
        """Append the fields needed once the connection is known. Requires `segment.fits_compact_record()`."""
        if self.get_free_words() < COMPACT_RECORD_WORDS:
            raise IndexError
        index, sack_count = self.tail, min(segment.sack_count, 4)
        bits: int = segment.ecn | segment.has_mptcp << 2 | segment.options_truncated << 3 | sack_count << 4
        self._words[index] = segment.time_ns
        self._words[index + 1] = segment.frame << 25 | segment.ttl << 17 | (segment.header_bytes & MASK10) << 7 | bits
        self._words[index + 2] = segment.seq | segment.window << 32 | segment.flags << 48 | flags << 57
        self._words[index + 3] = segment.ack | (segment.ip_header_bytes & MASK10) << 32 | (segment.ip_id + 1) << 42
        self._words[index + 4] = segment.tsval + 1 | (segment.payload_len & MASK26) << 33 | segment.message_type << 59
        self._words[index + 5] = segment.tsecr + 1 | segment.captured_len << 33
        index += BASE_WORDS
        for block in range(sack_count):
            self._words[index], self._words[index + 1] = segment.get_sack_left(block), segment.get_sack_right(block)
            index += 2
        self.tail = index

    def append_full(self, segment: Segment, flags: int, origin_ns: int, tick_ns: int) -> None:
        """Append a compact record plus the 4-tuple, the SYN and ICMP fields, the clock state and any payload prefix."""
        self.append_compact(segment, flags | FULL_RECORD)
        index = self.tail
        bits: int = segment.is_ipv6 | segment.sack_permitted << 1 | segment.fast_open << 2 | segment.is_tcp << 3
        self._words[index], self._words[index + 1] = segment.src_high, segment.src_low
        self._words[index + 2], self._words[index + 3] = segment.dst_high, segment.dst_low
        self._words[index + 4] = segment.src_port | segment.dst_port << 16 | (segment.mss + 1) << 32 | bits << 49
        self._words[index + 5] = (
            segment.encapsulation_id | (segment.window_scale + 1) << 40 | (segment.icmp_type_and_code + 1) << 45
        )
        self._words[index + 6] = segment.payload_len | segment.header_bytes << 33
        self._words[index + 7] = segment.next_hop_mtu + 1 | segment.ip_header_bytes << 33
        self._words[index + 8], self._words[index + 9] = origin_ns, tick_ns
        self.tail = index + FULL_RECORD_WORDS - COMPACT_RECORD_WORDS
        prefix = segment.payload_prefix
        self._words[self.tail - 1] = 0 if prefix is None else len(prefix)
        if prefix is not None:
            self._get_bytes()[8 * self.tail : 8 * self.tail + len(prefix)] = prefix
            self.tail += (len(prefix) + 7) // 8

    def _get_bytes(self) -> memoryview:
        if self._bytes is None:
            self._bytes = memoryview(self._words).cast("B")
        return self._bytes

    @checks_its_bounds
    def pop_into(self, segment: Segment) -> int:
        """Unpack the oldest record into `segment` and return its queue flags."""
        index = self.head
        if index + BASE_WORDS > self.tail or index + BASE_WORDS + 2 * (self._words[index + 1] >> 4 & 7) > self.tail:
            raise IndexError
        segment.time_ns = self._words[index]
        word: int = self._words[index + 1]
        segment.frame, segment.header_bytes, segment.sack_count = word >> 25, word >> 7 & MASK10, word >> 4 & 7
        segment.ttl = word >> 17 & 0xFF
        segment.ecn, segment.has_mptcp, segment.options_truncated = word & 3, word & 4 != 0, word & 8 != 0
        word = self._words[index + 2]
        segment.seq, segment.window, segment.flags = word & MASK32, word >> 32 & 0xFFFF, word >> 48 & 0x1FF
        flags: int = word >> 57
        word = self._words[index + 3]
        segment.ack, segment.ip_header_bytes, segment.ip_id = word & MASK32, word >> 32 & MASK10, (word >> 42) - 1
        word = self._words[index + 4]
        segment.tsval, segment.payload_len, segment.message_type = (word & MASK33) - 1, word >> 33 & MASK26, word >> 59
        word = self._words[index + 5]
        segment.tsecr, segment.captured_len = (word & MASK33) - 1, word >> 33
        index += BASE_WORDS
        for block in range(segment.sack_count):
            segment.set_sack(block, self._words[index], self._words[index + 1])
            index += 2
        self.head = index
        if segment.payload_prefix is not None:
            segment.payload_prefix = None
        if flags & FULL_RECORD:
            self._pop_full_fields(segment)
        return flags

    def _pop_full_fields(self, segment: Segment) -> None:
        index = self.head
        segment.src_high, segment.src_low = self._words[index], self._words[index + 1]
        segment.dst_high, segment.dst_low = self._words[index + 2], self._words[index + 3]
        word: int = self._words[index + 4]
        segment.src_port, segment.dst_port, segment.mss = word & 0xFFFF, word >> 16 & 0xFFFF, (word >> 32 & 0x1FFFF) - 1
        word >>= 49
        segment.is_ipv6, segment.sack_permitted, segment.fast_open = word & 1 != 0, word & 2 != 0, word & 4 != 0
        segment.is_tcp = word & 8 != 0
        word = self._words[index + 5]
        segment.encapsulation_id, segment.window_scale = word ^ word >> 40 << 40, (word >> 40 & 31) - 1
        segment.icmp_type_and_code = (word >> 45) - 1
        word = self._words[index + 6]
        segment.payload_len, segment.header_bytes = word & MASK33, word >> 33
        word = self._words[index + 7]
        segment.next_hop_mtu, segment.ip_header_bytes = (word & MASK33) - 1, word >> 33
        self.origin_ns, self.tick_ns = self._words[index + 8], self._words[index + 9]
        self.head = index + FULL_RECORD_WORDS - COMPACT_RECORD_WORDS
        length: int = self._words[self.head - 1]
        if length:
            segment.payload_prefix = self._get_bytes()[8 * self.head : 8 * self.head + length].tobytes()
            self.head += (length + 7) // 8

    def move_to(self, other: PackedSegmentQueue) -> None:
        tail = other.tail + self.tail - self.head
        other._words[other.tail : tail] = self._words[self.head : self.tail]
        other.tail = tail
        self.reset(0)
