# cython: language_level=3
"""Per-packet work without connection state: clock correction, duplicate detection and batching.

It can run in a separate process. Order is preserved within a connection, and among packets that may open one.
"""

from tcpforensics.capture.flags import ACK, SYN
from tcpforensics.capture.reader import CaptureReader
from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.ingest.batcher import BatchBucket, ConnectionBatcher, DirectionState
from tcpforensics.ingest.capture_clock import CaptureClock
from tcpforensics.ingest.copied_connections import CopiedConnectionTable, TupleAlias
from tcpforensics.ingest.copy_matcher import CopyMatcher
from tcpforensics.ingest.copy_notices import encode_drop, encode_translation
from tcpforensics.ingest.duplicate_detector import DuplicateDetector, get_direction_key
from tcpforensics.ingest.queue_layout import (
    AFTER_END_TIME,
    CLOCK_STEPPED,
    COPY_NOTICE,
    DUPLICATE_FRAME,
    FROM_HIGHER_ENDPOINT,
    FULL_RECORD,
    FULL_RECORD_WORDS,
    MAX_BUCKET_WORDS,
    MAX_RECORD_WORDS,
)
from tcpforensics.ingest.segment_queue import PackedSegmentQueue
from tcpforensics.ingest.time_probe import TimeProbe
from tcpforensics.ingest.translation_detector import TranslationDetector, is_sequence_jump
from tcpforensics.protocols.message_types import UNRECOGNIZED


class PacketIngestor(Native):
    reader: CaptureReader
    clock: CaptureClock
    duplicates: DuplicateDetector
    copies: CopiedConnectionTable
    end_s: float  # relative to the first frame; later packets are dropped
    _batcher: ConnectionBatcher
    _translations: TranslationDetector
    _bucket: BatchBucket  # of the latest packet

    def __init__(self, reader: CaptureReader) -> None:
        self.reader, self.end_s = reader, UNSET_TIME
        self.clock, self.duplicates, self._batcher = CaptureClock(), DuplicateDetector(), ConnectionBatcher()
        reader.sorter = TimeProbe().create_sorter(reader)
        self.copies = CopiedConnectionTable()
        self._translations = TranslationDetector(self.copies, self._batcher, self.duplicates)

    def fill_batch(self, batch: PackedSegmentQueue) -> bool:
        """Read until `batch` is full. Return False if no packets remain."""
        reader, batcher = self.reader, self._batcher
        segment = reader.segment
        batch.reset(0)
        while batch.get_free_words() >= MAX_BUCKET_WORDS + MAX_RECORD_WORDS:
            if batcher.is_flush_due(segment.frame):
                batcher.flush_next_bucket(segment.frame, batch)
            elif reader.read_segment():
                self._route_segment(segment, batch)
            elif not batcher.flush_next_bucket(segment.frame, batch):
                break
        return batch.tail > 0

    def flush_batch(self, batch: PackedSegmentQueue) -> bool:
        """Refill `batch` with buffered packets, without reading. Return False if there are none."""
        batch.reset(0)
        while batch.get_free_words() >= MAX_BUCKET_WORDS + MAX_RECORD_WORDS:
            if not self._batcher.flush_next_bucket(self.reader.segment.frame, batch):
                break
        return batch.tail > 0

    def classify_segment(self, segment: Segment) -> int:
        """Correct `segment.time_ns` and return the segment's queue flags, such as FULL_RECORD."""
        segment.time_ns = self.clock.correct_time(segment.time_ns, segment.frame)
        if self.end_s < UNSET_TIME and (segment.time_ns - self.reader.first_time_ns) * 1e-9 > self.end_s:
            return AFTER_END_TIME
        flags: int = CLOCK_STEPPED | FULL_RECORD if self.clock.last_step_frame == segment.frame else 0
        key = segment.hash_four_tuple()
        if self.copies.is_used:
            return flags | self._classify_by_alias(segment, key)
        return flags | self._classify_original(segment, key)

    def _select_bucket(self, segment: Segment, key: int) -> int:
        self._bucket = self._batcher.get_bucket(key)
        return FROM_HIGHER_ENDPOINT if segment.is_from_higher_endpoint() else 0

    def _classify_original(self, segment: Segment, key: int) -> int:
        """Classify `segment` by the packet cache. Its tuple and sequence numbers need no rewriting, as far as known."""
        flags = self._select_bucket(segment, key)
        if not segment.is_tcp:
            return flags | FULL_RECORD
        direction: DirectionState = self._bucket.higher if flags else self._bucket.lower
        is_cached: bool = self.duplicates.find_or_insert(segment, get_direction_key(key, flags != 0))
        if is_cached and self.duplicates.check_duplicate(segment, direction.ip_id_varies):
            if self.duplicates.crosses_interfaces:
                self.copies.add_connection(segment.get_four_tuple(), key, segment, segment.seq)
            return flags | DUPLICATE_FRAME | FULL_RECORD
        is_same_tuple: bool = direction.is_same_tuple(segment)
        if self.duplicates.has_similar_packet or not is_same_tuple or is_sequence_jump(segment, direction):
            alias: TupleAlias | None = self._detect_translation(segment, key, direction, is_same_tuple)
            if alias is not None:
                return self._classify_first_translated(segment, alias)
        is_continuous: bool = direction.check_continuity(segment, key, is_same_tuple)
        can_buffer: bool = self._bucket.can_buffer(direction, segment, is_continuous) and segment.payload_prefix is None
        return flags if can_buffer else flags | FULL_RECORD

    def _detect_translation(
        self, segment: Segment, key: int, direction: DirectionState, is_same_tuple: bool
    ) -> TupleAlias | None:
        alias: TupleAlias | None = None
        if self.duplicates.has_similar_packet:
            alias = self._translations.detect_translated_copy(segment, key)
        if alias is not None:
            return alias
        if is_same_tuple and is_sequence_jump(segment, direction):
            alias = self._translations.detect_shifted_copy(segment, key, direction)
        peer: DirectionState = self._bucket.lower if direction is self._bucket.higher else self._bucket.higher
        is_new_syn: bool = segment.flags & (SYN | ACK) == SYN
        if alias is None and (is_new_syn or (not is_same_tuple and peer.key != key)):
            alias = self._translations.detect_by_endpoint(segment, key, self._bucket)
        return alias

    def _classify_first_translated(self, segment: Segment, alias: TupleAlias) -> int:
        """Rewrite the packet that revealed a translation, and attach the notice of that translation."""
        captured_tuple = segment.get_four_tuple()
        seq, ack = segment.seq, segment.ack
        alias.rewrite_segment(segment)
        key = segment.hash_four_tuple()
        flags: int = self._select_bucket(segment, key) | FULL_RECORD
        if self._translations.is_copy:
            self.duplicates.count_duplicate()
            flags |= DUPLICATE_FRAME
        else:
            direction: DirectionState = self._bucket.higher if flags & FROM_HIGHER_ENDPOINT else self._bucket.lower
            direction.check_continuity(segment, key, False)
        is_shifted: bool = seq != segment.seq or ack != segment.ack
        return flags | _attach_notice(segment, encode_translation(captured_tuple, alias.four_tuple, is_shifted))

    def _classify_by_alias(self, segment: Segment, key: int) -> int:
        """Classify a packet that may belong to a connection which the capture holds more than once."""
        alias: TupleAlias | None = self.copies.find_alias(segment, key)
        if alias is None:
            return self._classify_original(segment, key)
        alias.rewrite_segment(segment)
        key = segment.hash_four_tuple()
        matcher: CopyMatcher = alias.matcher
        if segment.is_tcp and matcher.match_copy(segment):
            self.duplicates.count_duplicate()
            return self._select_bucket(segment, key) | DUPLICATE_FRAME | FULL_RECORD
        flags = self._classify_original(segment, key)
        if flags & DUPLICATE_FRAME or not segment.is_tcp:
            return flags
        interface_ids = matcher.find_drop(segment)
        matcher.add_original(segment)
        if interface_ids is None:
            return flags
        names = [self.reader.get_interface_name(interface_id) for interface_id in interface_ids]
        return flags | _attach_notice(segment, encode_drop(names[0], names[1]))

    def _route_segment(self, segment: Segment, batch: PackedSegmentQueue) -> None:
        flags = self.classify_segment(segment)
        if flags & FULL_RECORD:
            self._batcher.flush_bucket(self._bucket, batch)
            self._append_full_record(batch, segment, flags)
        elif not flags & AFTER_END_TIME:
            self._buffer_segment(self._bucket, segment, flags, batch)

    def _buffer_segment(self, bucket: BatchBucket, segment: Segment, flags: int, batch: PackedSegmentQueue) -> None:
        page = bucket.last_page
        if page is None or page.get_free_words() < FULL_RECORD_WORDS:
            page = self._batcher.add_page(bucket, batch)
        direction: DirectionState = bucket.higher if flags & FROM_HIGHER_ENDPOINT else bucket.lower
        if direction.has_full_record:
            page.append_compact(segment, flags)
        else:
            self._append_full_record(page, segment, flags)
            direction.has_full_record = True

    def _append_full_record(self, queue: PackedSegmentQueue, segment: Segment, flags: int) -> None:
        queue.append_full(segment, flags, self.reader.first_time_ns, self.clock.get_tick_ns())


def _attach_notice(segment: Segment, notice: bytes) -> int:
    segment.payload_prefix, segment.message_type = notice, UNRECOGNIZED
    return COPY_NOTICE | FULL_RECORD
