# cython: language_level=3
"""Classifies segments missing downstream: network loss, capture drop, or outside the capture interval."""

from tcpforensics.common.native import Native
from tcpforensics.tools.locate.one_way_transit import OneWayTransit
from tcpforensics.tools.locate.segment_matcher import MissingSegment, OverlappingSegments
from tcpforensics.tools.locate.trace import TraceRows

DELAY_MARGIN_S = 0.02  # by which a delay may exceed the measured maximum


class CaptureCoverage(Native):
    """Determines whether the downstream capture was running at a segment's expected arrival time."""

    _transit: OneWayTransit
    _start_time: float
    _end_time: float
    _has_outage: bool

    def __init__(self, transit: OneWayTransit, start_time: float, end_time: float) -> None:
        self._transit, self._start_time, self._end_time = transit, start_time, end_time

    def detect_outage(self, segments: list[MissingSegment], last_ack_time: float, max_reverse_delay: float) -> None:
        """Detect a path outage: the receiver stops at the downstream capture's end and the sender still retransmits.

        A file ends at its last packet, so the capture is then assumed to have kept running. `last_ack_time` is when
        the receiver's last packet passed the upstream point.
        """
        missing: MissingSegment
        if last_ack_time - max_reverse_delay < self._end_time + DELAY_MARGIN_S:
            for missing in segments:
                if missing.has_other_copies and missing.time > last_ack_time and not self._is_before_end(missing):
                    self._has_outage = True

    def is_covered(self, missing: MissingSegment) -> bool:
        if missing.time + self._transit.min_delay < self._start_time:
            return False
        return self._has_outage or self._is_before_end(missing)

    def _is_before_end(self, missing: MissingSegment) -> bool:
        latest_arrival = missing.time + self._transit.max_delay + DELAY_MARGIN_S
        return missing.time <= self._transit.last_delivered_time or latest_arrival < self._end_time


class DeliveryEvidence(Native):
    """The receiver's ACKs and D-SACKs from both captures. Query with non-decreasing `seq`."""

    _acked: int
    _first_dsacks: OverlappingSegments
    _second_dsacks: OverlappingSegments

    def __init__(self, acked: int, first_dsacks: TraceRows, second_dsacks: TraceRows) -> None:
        self._acked, self._first_dsacks, self._second_dsacks = acked, OverlappingSegments(), OverlappingSegments()
        self._first_dsacks.reset(first_dsacks)
        self._second_dsacks.reset(second_dsacks)

    def is_delivered(self, seq: int) -> bool:
        return seq < self._acked

    def count_arrivals(self, seq: int) -> int:
        self._first_dsacks.move_to(seq)
        self._second_dsacks.move_to(seq)
        duplicate_count: int = max(self._first_dsacks.size, self._second_dsacks.size)
        return duplicate_count + self.is_delivered(seq)


class LossClassifier(Native):
    """Classifies one direction's missing wire segments."""

    lost_frames: list[int]  # upstream frame of each lost segment
    uncaptured_count: int  # ACKed, but missing from the downstream capture
    undecided_count: int  # expected downstream outside the capture interval

    def __init__(self) -> None:
        self.lost_frames = []

    def classify_segments(
        self, segments: list[MissingSegment], coverage: CaptureCoverage, delivery: DeliveryEvidence, at_receiver: bool
    ) -> None:
        # A missing last copy after a captured one is either a lost spurious retransmission, or a retransmission for a
        # loss further downstream that the capture dropped.
        may_miss_copies: bool = not at_receiver and _has_capture_drops(segments, coverage, delivery)
        missing: MissingSegment
        for missing in segments:
            if not missing.is_segment_start:
                continue
            if not coverage.is_covered(missing):
                self.undecided_count += 1
            elif _is_delivered_uncaptured(missing, delivery) or (may_miss_copies and _is_final_copy(missing, delivery)):
                self.uncaptured_count += 1
            else:
                self.lost_frames.append(missing.frame)


def _is_delivered_uncaptured(missing: MissingSegment, delivery: DeliveryEvidence) -> bool:
    """Attribute arrivals in excess of `downstream_count` to the latest missing copies."""
    return missing.later_missing_count < delivery.count_arrivals(missing.seq) - missing.downstream_count


def _is_final_copy(missing: MissingSegment, delivery: DeliveryEvidence) -> bool:
    """Return whether `missing` is the last copy of a delivered segment."""
    return missing.is_last_copy and delivery.is_delivered(missing.seq)


def _has_capture_drops(segments: list[MissingSegment], coverage: CaptureCoverage, delivery: DeliveryEvidence) -> bool:
    """Return whether the downstream capture lacks every copy of a delivered segment."""
    missing: MissingSegment
    for missing in segments:
        if not missing.downstream_count and _is_final_copy(missing, delivery) and coverage.is_covered(missing):
            return True
    return False
