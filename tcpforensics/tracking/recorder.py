# cython: language_level=3
"""Counts a flow's events, and optionally writes its events and packets to tables."""

from tcpforensics.common.containers import FloatArray
from tcpforensics.common.native import Native
from tcpforensics.tracking.event_kinds import DUPLICATE_ACK, EVENT_NAMES
from tcpforensics.tracking.records import Retransmission, SegmentRecord
from tcpforensics.tracking.sender.ack_queue import AckRecord

MAX_EXAMPLE_FRAMES = 5  # enough to locate the event in Wireshark
NO_DELAY = -1.0  # for a row without a delay
NO_COUNT = -1

# Times are seconds from the first frame: `time` is the capture timestamp; `sent` and `arrived` are the times at the
# sender, plus its base delay to the capture point.
EVENT_COLUMNS = (
    "frame", "time", "flow", "kind", "seq", "length", "segments",
    "earlier_frame", "trigger_frame", "delay", "duplicate_acks", "episode",
)  # fmt: skip
DATA_COLUMNS = ("frame", "time", "sent", "seq", "length", "in_flight", "cwnd")
ACK_COLUMNS = ("frame", "time", "arrived", "ack", "rwnd", "in_flight", "delivered", "rtt", "srtt")
SACK_COLUMNS = ("frame", "time", "left", "right")
CONTROL_COLUMNS = ("frame", "time", "seq", "ack", "flags")


class EventCounter(Native):
    packet_count: int
    segment_count: int
    example_frames: list[int]


class PacketTables(Native):
    """Per-packet tables of one flow."""

    data: FloatArray
    acks: FloatArray
    sacks: FloatArray
    control: FloatArray  # this side's remaining packets: SYN, FIN, RST, probes, ACKs before any data

    def __init__(self) -> None:
        self.data, self.acks, self.sacks, self.control = FloatArray(), FloatArray(), FloatArray(), FloatArray()

    def add_data(self, packet: SegmentRecord, length: int, in_flight: int, cwnd: float) -> None:
        self.data.append(packet.frame)
        self.data.append(packet.time)
        self.data.append(packet.send_time)
        self.data.append(packet.start)
        self.data.append(length)
        self.data.append(in_flight)
        self.data.append(cwnd)

    def add_ack(
        self, ack: AckRecord, arrival_time: float, rwnd: int, in_flight: int, delivered: int, rtt: float, srtt: float
    ) -> None:
        self.acks.append(ack.frame)
        self.acks.append(ack.time)
        self.acks.append(arrival_time)
        self.acks.append(ack.ack)
        self.acks.append(rwnd)
        self.acks.append(in_flight)
        self.acks.append(delivered)
        self.acks.append(rtt)
        self.acks.append(srtt)

    def add_sack(self, frame: int, time: float, left: int, right: int) -> None:
        self.sacks.append(frame)
        self.sacks.append(time)
        self.sacks.append(left)
        self.sacks.append(right)

    def add_control(self, frame: int, time: float, seq: int, ack: int, flags: int) -> None:
        self.control.append(frame)
        self.control.append(time)
        self.control.append(seq)
        self.control.append(ack)
        self.control.append(flags)


class EventRecorder(Native):
    """Records each event on the flow that sent the packet: a duplicate ACK on the side that sent the ACK."""

    flow_id: int  # 2 * stream, plus 1 for the direction captured second
    events: FloatArray | None
    packet_tables: PacketTables | None
    _counters: list[EventCounter | None]

    def __init__(self, flow_id: int) -> None:
        self.flow_id, self._counters = flow_id, []

    def clear(self) -> None:
        self._counters = []

    def get_counter(self, kind: int) -> EventCounter | None:
        return self._counters[kind] if kind < len(self._counters) else None

    def count_segments(self, kind: int) -> int:
        counter = self.get_counter(kind)
        return 0 if counter is None else counter.segment_count

    def record_event(self, kind: int, frame: int, time: float, seq: int, length: int, segments: int) -> None:
        self._count_event(kind, frame, segments)
        if self.events is not None:
            self._add_row(self.events, kind, frame, time, seq, length, segments)
            _fill_row(self.events, 0, 0, NO_DELAY, NO_COUNT, 0)

    def record_duplicate_ack(self, ack: AckRecord, ordinal: int) -> None:
        self._count_event(DUPLICATE_ACK, ack.frame, 1)
        if self.events is not None:
            self._add_row(self.events, DUPLICATE_ACK, ack.frame, ack.time, ack.ack, 0, 1)
            _fill_row(self.events, 0, 0, NO_DELAY, ordinal, 0)

    def record_retransmission(self, kind: int, record: Retransmission, trigger_frame: int) -> None:
        self._count_event(kind, record.frame, record.segments)
        if self.events is not None:
            length, episode = record.end - record.start, 0 if record.episode is None else record.episode.number
            delay = record.delay if kind == record.kind and trigger_frame else NO_DELAY
            self._add_row(self.events, kind, record.frame, record.time, record.start, length, record.segments)
            _fill_row(self.events, record.earlier_frame, trigger_frame, delay, record.duplicate_acks, episode)

    def _count_event(self, kind: int, frame: int, segments: int) -> None:
        if not self._counters:
            self._counters = [None] * len(EVENT_NAMES)
        counter: EventCounter | None = self._counters[kind]
        if counter is None:
            counter = EventCounter()
            counter.example_frames = []
            self._counters[kind] = counter
        if counter.packet_count < MAX_EXAMPLE_FRAMES:
            counter.example_frames.append(frame)
        counter.packet_count += 1
        counter.segment_count += segments

    def _add_row(self, table: FloatArray, kind: int, frame: int, time: float, seq: int, size: int, count: int) -> None:
        table.append(frame)
        table.append(time)
        table.append(self.flow_id)
        table.append(kind)
        table.append(seq)
        table.append(size)
        table.append(count)


def _fill_row(table: FloatArray, earlier_frame: int, trigger: int, delay: float, dupacks: int, episode: int) -> None:
    table.append(earlier_frame)
    table.append(trigger)
    table.append(delay)
    table.append(dupacks)
    table.append(episode)
