# cython: language_level=3
"""Matches the copies of one direction's packets across observation points, by sequence range.

An observation point is one place at which the capture saw the direction: an interface, a TTL, an encapsulation and a
side of a translation. Unlike `DuplicateDetector`, this matches a packet that offload split or merged on the way.
"""

from bisect import bisect_right

from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_arithmetic import subtract_serial
from tcpforensics.common.native import Native
from tcpforensics.ingest.duplicate_detector import MAX_FORWARDING_DELAY_S, MAX_SAME_IP_ID_DELAY_S

MAX_OBSERVATION_POINTS = 31  # bits of `point_mask`; a further point counts as the previous one
MAX_OVERLAPPING_RANGES = 64  # retransmitted parts of one offloaded frame that a search steps over
MAX_OFFLOAD_SEGMENTS = 512  # segmentation increments the IP ID for each segment of a frame
MIN_PRUNE_COUNT = 256
MAX_RECORDED_PACKETS = 1 << 16  # of one direction; beyond this, the older half is evicted
MAX_POINT_SILENCE_S = 1.0  # a point that saw nothing for longer before a packet may have left the route


class ObservationPoint(Native):
    index: int
    hop: int  # how many points saw its latest copy before it did
    interface_id: int
    variant: int  # identifies the side of a translation; 0 for the connection's own tuple and sequence spaces
    copy_count: int
    first_copy_ns: int
    last_copy_ns: int
    last_original_ns: int  # time of the original of the latest copy
    next_seq: int  # end of the latest data


class OriginalPacket(Native):
    """The first captured instance of a packet."""

    start: int
    end: int
    time_ns: int
    tsval: int
    ip_id: int
    origin: ObservationPoint
    point_mask: int  # the points that saw it
    copy_count: int
    is_retransmitted: bool


class CopyMatcher(Native):
    point: ObservationPoint  # of the current packet
    _points: dict[int, ObservationPoint]
    _starts: list[int]  # sorted; parallel to `_data_packets`
    _data_packets: list[OriginalPacket]
    _control_packets: dict[int, OriginalPacket]  # by `_hash_control`
    _max_end: int  # unwrapped
    _prune_count: int

    def __init__(self) -> None:
        self._points, self._starts, self._data_packets, self._control_packets = {}, [], [], {}
        self._prune_count = MIN_PRUNE_COUNT

    def select_point(self, segment: Segment, location: int, variant: int) -> None:
        key: int = location << 8 | variant & 0xFF
        point: ObservationPoint | None = self._points.get(key)
        if point is None:
            if len(self._points) >= MAX_OBSERVATION_POINTS:
                return
            point = ObservationPoint()
            point.index, point.interface_id, point.variant = len(self._points), segment.interface_id, variant
            self._points[key] = point
        self.point = point

    def match_copy(self, segment: Segment) -> bool:
        """Return whether another point has seen `segment`; if so, record that the current point has too."""
        if not segment.payload_len:
            control: OriginalPacket | None = self._control_packets.get(_hash_control(segment))
            if control is None or control.point_mask >> self.point.index & 1 or not self._is_copy(segment, control):
                return False
            self._mark_seen(control, segment.time_ns)
            return True
        seq = self._unwrap_seq(segment.seq)
        index = self._find_covering(seq)
        if index < 0:
            return False
        original: OriginalPacket = self._data_packets[index]
        is_repeat: bool = original.point_mask >> self.point.index & 1 != 0 and seq < self.point.next_seq
        if is_repeat or not self._is_copy(segment, original):
            return False
        self.point.next_seq = seq + segment.payload_len
        while index < len(self._data_packets):  # receive offload merges several originals
            original = self._data_packets[index]
            if original.start >= self.point.next_seq:
                break
            self._mark_seen(original, segment.time_ns)
            index += 1
        return True

    def find_drop(self, segment: Segment) -> tuple[int, int] | None:
        """If `segment` retransmits data that one interface saw and the next did not, return their IDs."""
        index = self._find_covering(self._unwrap_seq(segment.seq)) if segment.payload_len > 1 else -1
        if index < 0:
            return None
        original: OriginalPacket = self._data_packets[index]
        if original.is_retransmitted or original.origin is not self.point:
            return None
        original.is_retransmitted = True
        previous: ObservationPoint = original.origin
        previous_hop: int = 0
        missing: ObservationPoint | None = None
        for item in self._points.values():
            point: ObservationPoint = item
            if point is original.origin:
                continue
            if original.point_mask >> point.index & 1:
                if point.hop > previous_hop:
                    previous, previous_hop = point, point.hop
            elif _was_expected(point, original, segment.time_ns) and (missing is None or point.hop < missing.hop):
                missing = point
        if missing is None or missing.hop <= previous_hop or missing.interface_id == previous.interface_id:
            return None
        return previous.interface_id, missing.interface_id

    def add_original(self, segment: Segment) -> None:
        if len(self._data_packets) + len(self._control_packets) >= self._prune_count:
            self.prune_packets(segment.time_ns)
        original: OriginalPacket = OriginalPacket()
        original.time_ns, original.tsval, original.ip_id = segment.time_ns, segment.tsval, segment.ip_id
        original.origin, original.point_mask = self.point, 1 << self.point.index
        if not segment.payload_len:
            self._control_packets[_hash_control(segment)] = original
            return
        original.start = self._unwrap_seq(segment.seq) if self._starts else segment.seq
        original.end = self.point.next_seq = original.start + segment.payload_len
        is_new: bool = not self._starts or original.start >= self._max_end
        index: int = len(self._starts) if is_new else bisect_right(self._starts, original.start)
        self._max_end = original.end if is_new else max(self._max_end, original.end)
        self._starts.insert(index, original.start)
        self._data_packets.insert(index, original)

    def prune_packets(self, time_ns: int) -> None:
        """Evict the packets whose copies can no longer come."""
        min_time_ns: int = time_ns - int(MAX_FORWARDING_DELAY_S * 1e9)
        data = [packet for packet in self._data_packets if packet.time_ns >= min_time_ns]
        controls = [item for item in self._control_packets.items() if item[1].time_ns >= min_time_ns]
        self._data_packets = data[max(0, len(data) - MAX_RECORDED_PACKETS // 2) :]
        self._control_packets = dict(controls[max(0, len(controls) - MAX_RECORDED_PACKETS // 2) :])
        self._starts = [packet.start for packet in self._data_packets]
        self._prune_count = max(MIN_PRUNE_COUNT, 2 * (len(self._starts) + len(self._control_packets)))

    def _unwrap_seq(self, raw_seq: int) -> int:
        return self._max_end + subtract_serial(raw_seq, self._max_end)

    def _find_covering(self, seq: int) -> int:
        """Return the index of the latest original that holds `seq`, or -1."""
        if seq >= self._max_end:
            return -1
        end: int = bisect_right(self._starts, seq)
        for step in range(min(end, MAX_OVERLAPPING_RANGES)):
            original: OriginalPacket = self._data_packets[end - 1 - step]
            if seq < original.end:
                return end - 1 - step
        return -1

    def _is_copy(self, segment: Segment, original: OriginalPacket) -> bool:
        point: ObservationPoint = self.point
        if original.origin is point or (
            segment.tsval != original.tsval and ABSENT not in (segment.tsval, original.tsval)
        ):
            return False
        max_delay_s: float = MAX_FORWARDING_DELAY_S if point.copy_count else MAX_SAME_IP_ID_DELAY_S
        if (segment.time_ns - original.time_ns) * 1e-9 >= max_delay_s:
            return False
        if point.variant != original.origin.variant:
            return True  # a translator may rewrite the IP ID
        is_first_part: bool = not segment.payload_len or not subtract_serial(segment.seq, original.start)
        return (segment.ip_id - original.ip_id) & 0xFFFF <= (0 if is_first_part else MAX_OFFLOAD_SEGMENTS)

    def _mark_seen(self, original: OriginalPacket, time_ns: int) -> None:
        point: ObservationPoint = self.point
        if not original.point_mask >> point.index & 1:
            original.point_mask |= 1 << point.index
            original.copy_count += 1
            point.hop = original.copy_count
        if not point.copy_count:
            point.first_copy_ns = time_ns
        point.copy_count += 1
        point.last_copy_ns, point.last_original_ns = time_ns, original.time_ns


def _was_expected(point: ObservationPoint, original: OriginalPacket, time_ns: int) -> bool:
    """Return whether `point` was on the route of `original`, which by `time_ns` is no longer queued before it."""
    if not point.copy_count or point.first_copy_ns > original.time_ns:
        return False
    if point.last_original_ns > original.time_ns:
        return True
    is_overdue: bool = (time_ns - max(original.time_ns, point.last_copy_ns)) * 1e-9 > MAX_SAME_IP_ID_DELAY_S
    return is_overdue and (original.time_ns - point.last_copy_ns) * 1e-9 < MAX_POINT_SILENCE_S


def _hash_control(segment: Segment) -> int:
    """Hash the fields of a segment without data that no translator changes. The products cannot overflow."""
    sack_edge: int = segment.sack_right_0 if segment.sack_count else 0
    return segment.seq * 0x3D4D51CB ^ segment.ack * 0x2C1B3C6D ^ sack_edge * 0x35A4E1F7 ^ segment.flags
