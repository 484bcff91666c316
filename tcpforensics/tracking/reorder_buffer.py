# cython: language_level=3
"""Restores causal order when a capture records a segment slightly before the peer's segment that it acknowledges."""

from array import array

from tcpforensics.capture.flags import ABSENT, ACK, RST, SYN
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.ingest.queue_layout import COMPACT_RECORD_WORDS
from tcpforensics.ingest.segment_queue import PackedSegmentQueue
from tcpforensics.tracking.connection import Connection
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.timing import MAX_DIRECTION_SKEW_S

MAX_BUFFERED_SEGMENTS = 64  # a NIC delivers no more per poll
MAX_FAILED_WAITS = 4  # consecutive; implies a missing direction or rewritten timestamps


class ReorderBuffer(Native):
    """Receives every segment of a connection. Pure ACKs are not buffered: the sender's ACK queue delays them."""

    _connection: Connection
    _early_flow: Flow | None  # the direction being buffered
    _queue: PackedSegmentQueue | None
    _queued_count: int
    _seq: int  # of the first buffered segment
    _ack: int
    _tsecr: int
    _deadline: float
    _failed_waits: int

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def on_segment(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> None:
        if self._early_flow is None and (self._failed_waits >= MAX_FAILED_WAITS or not _is_early(flow, peer, segment)):
            self._connection.process_segment(flow, peer, segment, time)
        else:
            self._reorder_segment(flow, peer, segment, time)

    def _reorder_segment(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> None:
        if self._early_flow is not None and self._has_wait_failed(flow, segment, time):
            self._failed_waits += 1
            self.flush(-UNSET_TIME)
        if self._early_flow is None and self._failed_waits < MAX_FAILED_WAITS and _is_early(flow, peer, segment):
            self._early_flow, self._deadline = flow, time + MAX_DIRECTION_SKEW_S
            self._seq, self._ack, self._tsecr = segment.seq, segment.ack, segment.tsecr
        if self._early_flow is flow:
            if self._queue is None:
                self._queue = PackedSegmentQueue(array("q", bytes(8 * COMPACT_RECORD_WORDS * MAX_BUFFERED_SEGMENTS)))
            self._queue.append_compact(segment, 0)
            self._queued_count += 1
            return
        self._connection.process_segment(flow, peer, segment, time)
        if self._early_flow is peer and not _acks_uncaptured(flow, self._ack, self._tsecr):
            self._failed_waits = 0
            peer.early_packet_count += 1
            self.flush(time)

    def flush(self, min_time: float) -> None:
        flow, self._early_flow = self._early_flow, None
        if flow is None or self._queue is None:
            return
        segment: Segment = Segment()
        while self._queue.head < self._queue.tail:
            self._queue.pop_into(segment)
            time = max(self._connection.settings.clock.to_seconds(segment.time_ns), min_time)
            self._connection.process_segment(flow, self._connection.get_peer(flow), segment, time)
        self._queue.reset(0)
        self._queued_count = 0

    def _has_wait_failed(self, flow: Flow, segment: Segment, time: float) -> bool:
        """Return whether the awaited segment is missing from the capture."""
        if time > self._deadline or self._queued_count >= MAX_BUFFERED_SEGMENTS:
            return True
        if flow is self._early_flow:
            return not _is_bufferable(segment)
        if segment.tsval != ABSENT and self._tsecr > 0 and subtract_serial(segment.tsval, self._tsecr) > 0:
            return True
        return segment.flags & ACK != 0 and subtract_serial(segment.ack, self._seq) > 0


def _is_bufferable(segment: Segment) -> bool:
    return segment.flags & (ACK | SYN | RST) == ACK and segment.fits_compact_record()


def _is_early(flow: Flow, peer: Flow, segment: Segment) -> bool:
    if not peer.counters.packets:  # `segment` may acknowledge a SYN-ACK that appears later
        return flow.counters.packets > 0 and not flow.has_sent_ack and _is_bufferable(segment)
    if not segment.payload_len or not _acks_uncaptured(peer, segment.ack, segment.tsecr):
        return False
    return flow.counters.packets > 0 and _is_bufferable(segment)


def _acks_uncaptured(peer: Flow, ack: int, tsecr: int) -> bool:
    """Return whether `ack` or `tsecr` refers to a segment of `peer` not yet seen in the capture."""
    if tsecr > 0 and peer.tsval != ABSENT and subtract_serial(tsecr, peer.tsval) > 0:
        return True
    return peer.unwrap_seq(ack) > max(peer.snd_max, peer.snd_una)
