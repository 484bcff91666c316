"""Faults between the two capture points other than plain loss: lost SYNs, loss by size, and one-sided resets."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from math import isnan
from typing import Literal, NamedTuple

from msgspec import Struct, field

from tcpforensics.analysis.flow.flow_result import MAX_EVIDENCE_FRAMES, format_endpoint
from tcpforensics.analysis.flow_ids import get_reverse_id
from tcpforensics.tools.locate.indexed_capture import EndpointRecord, IndexedCapture
from tcpforensics.tools.locate.trace import TraceRows

MAX_TRANSIT_S = 0.5  # covers the one-way delay and the error of the clock offset
MIN_LARGE_LOSSES = 3  # in a row; any congestion loses two
MIN_LARGE_BYTES = 500  # about the least MSS (RFC 9293 §3.7.1); no MTU stops smaller segments

type FaultKind = Literal["lost_syn", "lost_syn_ack", "size_dependent_loss", "injected_reset", "lost_reset"]


class PathFault(Struct, frozen=True, gc=False):
    kind: FaultKind = field(name="kind")
    src: str = field(name="src")
    dst: str = field(name="dst")
    seen_in: str = field(name="seen_in")  # the capture that holds the packets; the next fields refer to it
    stream: int = field(name="stream")
    count: int = field(name="count")
    frames: list[int] = field(name="frames")
    is_certain: bool = field(name="certain", default=True)
    min_lost_bytes: int | None = field(name="min_lost_bytes", default=None)  # of payload
    max_passed_bytes: int | None = field(name="max_passed_bytes", default=None)


class PointView(NamedTuple):
    """One direction of a connection, as one capture shows it."""

    point: str  # "A" or "B"
    sender: EndpointRecord
    receiver: EndpointRecord
    end_time: float  # of the capture
    clock_offset: float  # to subtract from its times, for those of A
    is_upstream: bool | None  # None if nothing tells

    def build_fault(self, kind: FaultKind, frames: Sequence[int], is_certain: bool = True, *sizes: int) -> PathFault:
        src, dst = (format_endpoint(end.host, end.port) for end in (self.sender, self.receiver))
        sample = list(frames[:MAX_EVIDENCE_FRAMES])
        return PathFault(kind, src, dst, self.point, self.sender.stream, len(frames), sample, is_certain, *sizes)

    def convert_time(self, time: float, other: PointView) -> float:
        return time - self.clock_offset + other.clock_offset


def find_control_faults(view: PointView, other: PointView) -> Iterator[PathFault]:
    """Yield the SYNs and the reset that `view` holds and `other` lacks."""
    if view.sender.syn_count > other.sender.syn_count and (frames := _find_lost_syns(view, other)):
        yield view.build_fault("lost_syn_ack" if view.sender.is_passive else "lost_syn", frames)
    if not view.sender.reset_frame or other.sender.has_reset:
        return
    is_running = view.convert_time(view.sender.reset_time, other) < other.end_time + MAX_TRANSIT_S
    # A capture that lacks data as well had stopped. Otherwise it may just have had nothing to record.
    has_stopped = view.sender.bytes + view.receiver.bytes > other.sender.bytes + other.receiver.bytes
    if is_running or not has_stopped:
        kind: FaultKind = "lost_reset" if view.is_upstream else "injected_reset"
        yield view.build_fault(kind, [view.sender.reset_frame], is_running and view.is_upstream is not None)


def find_blocked_connects(
    point: str, capture: IndexedCapture, streams: Iterable[int], other: IndexedCapture, offset: float, hosts: set[str]
) -> Iterator[PathFault]:
    """Yield the unanswered SYNs of `streams`, which `other` lacks although it ran and saw their destination.

    `offset` converts a time of `capture` to one of `other`. `hosts` are the destinations known to lie beyond `other`.
    """
    unmatched = set(streams)
    for sender in capture.endpoints.values():
        if not sender.syn_count or sender.is_passive or sender.stream not in unmatched:
            continue
        receiver = capture.endpoints[get_reverse_id(sender.id)]
        if receiver.host not in hosts or receiver.syn_count:
            continue
        view = PointView(point, sender, receiver, capture.end_time, 0.0, True)
        frames = [frame for time, frame in _list_syns(sender) if other.start_time <= time + offset <= other.end_time]
        if frames and receiver.reset_frame:
            yield view._replace(sender=receiver, receiver=sender).build_fault("injected_reset", [receiver.reset_frame])
        elif frames and not receiver.packets:
            yield view.build_fault("lost_syn", frames)


def find_size_dependent_loss(
    view: PointView, other: PointView, rows: TraceRows, lost_frames: set[int], decided_time: float
) -> PathFault | None:
    """Return a fault if, from some time on, every large segment was lost. `rows` are those of the upstream `view`.

    A segment that is not in `lost_frames` arrived, if it was sent by `decided_time`.
    """
    segments = [
        (rows.get_frame(row), rows.get_time(row), min(rows.get_length(row), rows.get_mss(row) or rows.get_length(row)))
        for row in range(rows.size)
        if rows.get_length(row) and (rows.get_frame(row) in lost_frames or rows.get_time(row) <= decided_time)
    ]
    largest = max(size for frame, _, size in segments if frame in lost_frames)
    passed = [(frame, size) for frame, _, size in segments if frame not in lost_frames]
    last_large_frame = max((frame for frame, size in passed if size >= largest), default=0)
    max_passed = max((size for frame, size in passed if frame > last_large_frame), default=0)
    min_size = max(max_passed + 1, MIN_LARGE_BYTES)
    lost = [item for item in segments if item[0] > last_large_frame and item[0] in lost_frames and item[2] >= min_size]
    if len(lost) < MIN_LARGE_LOSSES:
        return None
    # Only a small packet that passes later tells this from an outage.
    has_later_packet = other.convert_time(other.sender.last_time, view) > lost[0][1] + MAX_TRANSIT_S
    if last_large_frame and not has_later_packet:
        return None
    frames, min_lost = [frame for frame, _, _ in lost], min(size for _, _, size in lost)
    return view.build_fault("size_dependent_loss", frames, has_later_packet, min_lost, max_passed)


def estimate_offset(first: EndpointRecord, second: EndpointRecord, measured: float) -> float:
    """Without a measured clock offset, align the first packets."""
    return second.first_time - first.first_time if isnan(measured) else measured


def _list_syns(sender: EndpointRecord) -> list[tuple[float, int]]:
    """Return the time and the frame of each SYN."""
    rows = sender.trace.view_segments(0, 1.0)
    syns = ((rows.get_time(row), rows.get_frame(row)) for row in range(rows.size) if rows.get_seq(row) == 0)
    return list(islice(syns, sender.syn_count))


def _find_lost_syns(view: PointView, other: PointView) -> list[int]:
    is_acknowledged = view.sender.acked > 0 or other.sender.acked > 0
    if view.is_upstream is False or (is_acknowledged and not other.sender.syn_count):
        return []  # the other capture missed them
    syns = [
        item for item in _list_syns(view.sender) if view.convert_time(item[0], other) < other.end_time + MAX_TRANSIT_S
    ]
    for arrival, _ in _list_syns(other.sender):
        if syns:
            syns.remove(min(syns, key=lambda item: abs(view.convert_time(item[0], other) - arrival)))
    return [frame for _, frame in syns]
