# cython: language_level=3
"""Reassembles one flow's payload in sequence order. On overlap, bytes already written take precedence."""

from collections.abc import Callable
from heapq import heappop, heappush

from tcpforensics.capture.flags import RST, SYN
from tcpforensics.capture.reader import CaptureReader
from tcpforensics.common.native import Native
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.tracker import ConnectionTracker

MAX_LISTED_GAPS = 5  # shows a pattern in a one-line warning
BATCH_BYTES = 1 << 16  # one write call per segment would dominate the run time
SEGMENT_OVERHEAD_BYTES = 200  # memory per queued segment, excluding its payload
MAX_BUFFERED_BYTES = 1 << 25  # queued after an ACKed hole, which only a spurious retransmission can fill
MAX_WINDOW_BYTES = 1 << 30  # queue limit after an unacknowledged hole (RFC 7323 §2.3)
MAX_BYTES_WITHOUT_ACKS = 1 << 27  # queue limit if no ACKs are captured; exceeds typical windows


class GapStatistics(Native):
    """Gaps with one `cause`. Offsets are relative to the flow's first byte and include earlier gaps."""

    cause: str
    count: int
    total_bytes: int
    first_gaps: list[tuple[int, int, int]]  # (offset, length, truncated or next frame; 0 if none)

    def __init__(self, cause: str) -> None:
        self.cause, self.first_gaps = cause, []


class StreamReassembler(Native):
    uncaptured: GapStatistics
    truncated: GapStatistics
    _write: Callable[[bytes], object]
    _on_gap: Callable[[int, int, int, str], None] | None
    _start_seq: int
    _end_seq: int
    _next_seq: int
    _ooo_queue: list[tuple[int, int, int, bytes]]  # out-of-order heap of (seq, frame, length, captured payload)
    _ooo_bytes: int
    _write_buffer: bytearray  # in-order bytes not yet written

    def __init__(
        self,
        start_seq: int,
        end_seq: int,
        write: Callable[[bytes], object],
        on_gap: Callable[[int, int, int, str], None] | None,
    ) -> None:
        self._start_seq, self._next_seq, self._end_seq = start_seq, start_seq, end_seq
        self._write, self._on_gap = write, on_gap
        self._ooo_queue, self._write_buffer = [], bytearray()
        self.uncaptured, self.truncated = GapStatistics("not_captured"), GapStatistics("snap_length")

    def read(self, reader: CaptureReader, tracker: ConnectionTracker, flow_id: int) -> None:
        segment = reader.segment
        while self._next_seq < self._end_seq and reader.read_segment():
            tracker.process_segment(segment)
            flow: Flow | None = tracker.flow
            if flow is None or flow.recorder.flow_id != flow_id or not segment.payload_len or segment.flags & RST:
                continue
            seq = flow.unwrap_seq(segment.seq) + (segment.flags & SYN != 0)
            if seq < self._end_seq and seq + segment.payload_len > self._next_seq:
                self._add_segment(seq, segment.frame, segment.payload_len, reader.get_payload())
                while self._ooo_queue and (self._peek_queued_seq() <= self._next_seq or self._is_queue_full(flow)):
                    self._dequeue_segment()
        while self._ooo_queue:
            self._dequeue_segment()
        self._skip_to(self._end_seq, 0, self.uncaptured)
        self._flush()

    def _add_segment(self, seq: int, frame: int, length: int, payload: bytes) -> None:
        if seq <= self._next_seq and not self._ooo_queue:
            self._deliver_segment(seq, frame, length, payload)
        else:
            heappush(self._ooo_queue, (seq, frame, length, payload))
            self._ooo_bytes += SEGMENT_OVERHEAD_BYTES + len(payload)

    def _peek_queued_seq(self) -> int:
        seq: int = self._ooo_queue[0][0]
        return seq

    def _is_queue_full(self, flow: Flow) -> bool:
        if flow.snd_una > self._next_seq:
            return self._ooo_bytes > MAX_BUFFERED_BYTES
        return self._ooo_bytes > (MAX_WINDOW_BYTES if flow.snd_una > self._start_seq else MAX_BYTES_WITHOUT_ACKS)

    def _dequeue_segment(self) -> None:
        seq, frame, length, payload = heappop(self._ooo_queue)
        self._ooo_bytes -= SEGMENT_OVERHEAD_BYTES + len(payload)
        self._skip_to(seq, frame, self.uncaptured)
        self._deliver_segment(seq, frame, length, payload)

    def _deliver_segment(self, seq: int, frame: int, length: int, payload: bytes) -> None:
        captured_end: int = min(seq + len(payload), self._end_seq)
        if captured_end > self._next_seq:
            is_untrimmed: bool = captured_end - self._next_seq == len(payload)
            self._write_buffer += payload if is_untrimmed else payload[self._next_seq - seq : captured_end - seq]
            self._next_seq = captured_end
            if len(self._write_buffer) >= BATCH_BYTES:
                self._flush()
        self._skip_to(min(seq + length, self._end_seq), frame, self.truncated)

    def _skip_to(self, seq: int, frame: int, gaps: GapStatistics) -> None:
        offset, length = self._next_seq - self._start_seq, seq - self._next_seq
        if length <= 0:
            return
        self._next_seq = seq
        gaps.count += 1
        gaps.total_bytes += length
        if gaps.count <= MAX_LISTED_GAPS:
            gaps.first_gaps.append((offset, length, frame))
        if self._on_gap is not None:
            self._flush()
            self._on_gap(offset, length, frame, gaps.cause)

    def _flush(self) -> None:
        if len(self._write_buffer):
            self._write(bytes(self._write_buffer))
            self._write_buffer = bytearray()
