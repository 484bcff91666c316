# cython: language_level=3
"""Batches packets by connection, so that the tracker processes many of one connection consecutively.

With interleaved connections, each packet would otherwise cause CPU cache misses on its connection's state. Packets
are bucketed by a hash of the 4-tuple. A collision only shortens the batches.
"""

from array import array

from tcpforensics.capture.flags import FIN, RST, SYN
from tcpforensics.capture.four_tuple import FourTuple
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_arithmetic import is_seq_near
from tcpforensics.common.native import Native
from tcpforensics.ingest.duplicate_detector import CACHED_KEY_MASK, pack_location
from tcpforensics.ingest.queue_layout import MAX_BUCKET_WORDS
from tcpforensics.ingest.segment_queue import PackedSegmentQueue

BATCH_BUCKET_COUNT = 1 << 15  # with 2,000 concurrent connections, 1 in 16 collides
PAGE_WORDS = 512  # a bucket's allocation unit
MAX_PAGES = 8192  # 32 MiB in total; reaching it flushes every bucket
FLUSH_INTERVAL_FRAMES = 1_000_000  # otherwise an idle bucket would keep its connection open
UNBATCHED_PACKETS_AFTER_JUMP = 2  # the tracker detects a new connection at the second


class DirectionState(Native):
    """State of one direction of a bucket, as of its latest packet."""

    ip_id_varies: bool
    is_closed: bool  # by FIN or RST
    has_full_record: bool  # the batch has a full record of this direction, which identifies the connection
    _unbatched_remaining: int
    _awaits_data: bool  # since a sequence jump; after a finalized connection, only data opens a new one
    ip_id: int
    seq: int
    ack: int
    flags: int
    time_ns: int
    _ports: int
    _encapsulation_id: int
    _src_low: int
    _dst_low: int
    _src_high: int
    _dst_high: int
    # As of the tuple's first packet.
    _is_ipv6: bool
    key: int  # the 4-tuple hash
    location: int
    first_tsval: int
    search_count: int  # for a copy in another sequence space

    def check_continuity(self, segment: Segment, key: int, is_same_tuple: bool) -> bool:
        """Record `segment`, and return whether it certainly belongs to the previous packet's connection."""
        is_continuous: bool = is_same_tuple and segment.encapsulation_id == self._encapsulation_id
        if is_continuous and is_seq_near(segment.seq, self.seq) and not segment.flags & SYN:
            self.ip_id_varies = segment.ip_id != self.ip_id
            self._unbatched_remaining = max(0, self._unbatched_remaining - 1)
        else:
            self._ports, self._encapsulation_id = segment.src_port << 16 | segment.dst_port, segment.encapsulation_id
            self._src_low, self._dst_low = segment.src_low, segment.dst_low
            self._src_high, self._dst_high = segment.src_high, segment.dst_high
            self._is_ipv6, self.key, self.location = segment.is_ipv6, key, pack_location(segment)
            self.first_tsval = segment.tsval
            if not is_same_tuple or segment.flags & SYN:
                self.search_count = 0
            self.ip_id_varies = self.is_closed = False
            self._unbatched_remaining = 1 if segment.flags & SYN else UNBATCHED_PACKETS_AFTER_JUMP
            self._awaits_data = not segment.flags & SYN
        self.seq, self.ack, self.ip_id = segment.seq, segment.ack, segment.ip_id
        self.flags, self.time_ns = segment.flags, segment.time_ns
        if self._awaits_data and segment.payload_len > 1:
            self._awaits_data = False
            return False
        return not self._unbatched_remaining

    def is_same_tuple(self, segment: Segment) -> bool:
        diff = (segment.src_port << 16 | segment.dst_port) ^ self._ports
        diff |= segment.src_low ^ self._src_low | segment.dst_low ^ self._dst_low
        return not (diff | segment.src_high ^ self._src_high | segment.dst_high ^ self._dst_high)

    def has_key(self, cached_key: int) -> bool:
        return self.key & CACHED_KEY_MASK == cached_key

    def has_source(self, segment: Segment, is_reverse: bool) -> bool:
        """Return whether the source is that of `segment` or, if `is_reverse`, its destination."""
        return _is_endpoint(segment, not is_reverse, self._src_high, self._src_low, self._ports >> 16)

    def has_destination(self, segment: Segment, is_reverse: bool) -> bool:
        return _is_endpoint(segment, is_reverse, self._dst_high, self._dst_low, self._ports & 0xFFFF)

    def get_four_tuple(self) -> FourTuple:
        source = self._src_high, self._src_low, self._ports >> 16
        return self._is_ipv6, source, (self._dst_high, self._dst_low, self._ports & 0xFFFF)


def _is_endpoint(segment: Segment, is_source: bool, high: int, low: int, port: int) -> bool:
    if is_source:
        return segment.src_port == port and segment.src_low == low and segment.src_high == high
    return segment.dst_port == port and segment.dst_low == low and segment.dst_high == high


class BatchBucket(Native):
    lower: DirectionState
    higher: DirectionState
    pages: list[PackedSegmentQueue]  # the buffered batch
    last_page: PackedSegmentQueue | None
    is_active: bool

    def __init__(self) -> None:
        self.lower, self.higher, self.pages = DirectionState(), DirectionState(), []

    def can_buffer(self, direction: DirectionState, segment: Segment, is_continuous: bool) -> bool:
        """Return False if `segment` may close a connection, or open one (streams are numbered in capture order)."""
        is_closing: bool = self.lower.is_closed and self.higher.is_closed
        if segment.flags & (FIN | RST):
            direction.is_closed = True
            if segment.flags & RST:
                is_closing = self.lower.is_closed = self.higher.is_closed = True
        return is_continuous and not is_closing and segment.fits_compact_record()


class ConnectionBatcher(Native):
    _buckets: list[BatchBucket | None]
    _active_buckets: list[BatchBucket]  # those used since the last full flush
    _free_pages: list[PackedSegmentQueue]
    _page_count: int  # in use
    _flush_frame: int  # frame number of the next full flush

    def __init__(self) -> None:
        self._buckets, self._active_buckets, self._free_pages = [None] * BATCH_BUCKET_COUNT, [], []
        self._flush_frame = FLUSH_INTERVAL_FRAMES

    def get_bucket(self, key: int) -> BatchBucket:
        bucket: BatchBucket | None = self._buckets[key & BATCH_BUCKET_COUNT - 1]
        if bucket is None:
            bucket = self._buckets[key & BATCH_BUCKET_COUNT - 1] = BatchBucket()
        return bucket

    def add_page(self, bucket: BatchBucket, batch: PackedSegmentQueue) -> PackedSegmentQueue:
        """Add a page to `bucket`, first flushing it to `batch` if it has reached MAX_BUCKET_WORDS."""
        if len(bucket.pages) * PAGE_WORDS >= MAX_BUCKET_WORDS:
            self.flush_bucket(bucket, batch)
        if not self._free_pages:
            self._free_pages.append(PackedSegmentQueue(array("q", bytes(8 * PAGE_WORDS))))
        page: PackedSegmentQueue = self._free_pages.pop()
        page.prefetch_words()
        bucket.pages.append(page)
        bucket.last_page = page
        if not bucket.is_active:
            bucket.is_active = True
            self._active_buckets.append(bucket)
        self._page_count += 1
        if self._page_count >= MAX_PAGES:
            self._flush_frame = 0
        return page

    def flush_bucket(self, bucket: BatchBucket, batch: PackedSegmentQueue) -> None:
        if bucket.last_page is None:
            return
        for item in bucket.pages:
            page: PackedSegmentQueue = item
            page.move_to(batch)
        self._free_pages += bucket.pages
        self._page_count -= len(bucket.pages)
        bucket.pages, bucket.last_page = [], None
        bucket.lower.has_full_record = bucket.higher.has_full_record = False

    def is_flush_due(self, frame: int) -> bool:
        return frame >= self._flush_frame

    def flush_next_bucket(self, frame: int, batch: PackedSegmentQueue) -> bool:
        """Flush one active bucket to `batch`. Return False if none remains."""
        if not self._active_buckets:
            self._flush_frame = frame + FLUSH_INTERVAL_FRAMES
            return False
        bucket: BatchBucket = self._active_buckets.pop()
        bucket.is_active = False
        self.flush_bucket(bucket, batch)
        return True
