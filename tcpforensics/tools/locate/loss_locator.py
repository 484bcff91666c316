"""Measures loss and delay for one connection matched between two captures."""

from math import inf, isnan

from msgspec import Struct, field

from tcpforensics.analysis.flow.flow_result import MAX_EVIDENCE_FRAMES, format_endpoint
from tcpforensics.common.quantiles import QuantileBuffer
from tcpforensics.common.sentinels import UNSET_SEQ
from tcpforensics.tools.locate.connection_match import ConnectionMatch
from tcpforensics.tools.locate.field_changes import FieldChange, MatchedDirection
from tcpforensics.tools.locate.header_changes import HeaderChanges
from tcpforensics.tools.locate.indexed_capture import IndexedCapture
from tcpforensics.tools.locate.losses import CaptureCoverage, DeliveryEvidence, LossClassifier
from tcpforensics.tools.locate.one_way_transit import OneWayTransit, measure_transit
from tcpforensics.tools.locate.path_faults import (
    MIN_LARGE_LOSSES,
    PathFault,
    PointView,
    estimate_offset,
    find_control_faults,
    find_size_dependent_loss,
)
from tcpforensics.tools.locate.segment_matcher import SegmentMatcher


class LocatedFlow(Struct, frozen=True, gc=False):
    """One direction. Counts are wire segments with payload; addresses and frames are from the upstream capture."""

    src: str = field(name="src")
    dst: str = field(name="dst")
    bytes: int = field(name="bytes")
    upstream: str | None = field(name="upstream")  # the capture nearer the sender: "A" or "B"
    stream_a: int = field(name="stream_a")
    stream_b: int = field(name="stream_b")
    matched_by: str = field(name="matched_by")
    segments: int = field(name="segments")
    lost_before: int | None = field(name="lost_before")
    lost_between: int = field(name="lost_between")
    lost_after: int | None = field(name="lost_after")
    lost_frames: list[int] = field(name="lost_frames")  # the first few only
    missed_by_capture: int = field(name="missed_by_capture")  # ACKed, but missing from the downstream capture
    upstream_drops: bool = field(name="upstream_drops")  # if so, lost_between may be counted as lost_before
    undecided: int = field(name="undecided")  # expected downstream outside the capture interval
    rtt_between_ms: float | None = field(name="rtt_between_ms")
    queue_median_ms: float | None = field(name="queue_median_ms")  # one-way delay above its minimum
    queue_p95_ms: float | None = field(name="queue_p95_ms")
    queue_max_ms: float | None = field(name="queue_max_ms")
    hops: int | None = field(name="hops")
    ecn_marks: int = field(name="ecn_marks")
    changes: list[FieldChange] = field(name="changes")


class LossLocator:
    def __init__(self, first: IndexedCapture, second: IndexedCapture, clock_rate_ratio: float) -> None:
        """`clock_rate_ratio` is the second capture's clock rate divided by the first's."""
        self._first, self._second, self._rate_ratio = first, second, clock_rate_ratio
        self._scratch, self._matcher = QuantileBuffer(), SegmentMatcher()
        self.faults: list[PathFault] = []  # of the connections measured so far

    def measure_connection(self, match: ConnectionMatch) -> tuple[list[LocatedFlow], tuple[float, float]]:
        """Return the flows that `analyze` would list upstream, and each direction's clock offset estimate."""
        forward, reverse = match.create_transits(self._rate_ratio)
        measure_transit(forward, reverse, self._scratch)
        direction = MatchedDirection(match, forward, HeaderChanges(forward, self._scratch))
        opposite = MatchedDirection(match.swap_endpoints(), reverse, HeaderChanges(reverse, self._scratch))
        flows = filter(None, (self._locate_flow(direction, opposite), self._locate_flow(opposite, direction)))
        return list(flows), (forward.estimate_clock_offset(), reverse.estimate_clock_offset())

    def _locate_flow(self, direction: MatchedDirection, reverse: MatchedDirection) -> LocatedFlow | None:
        match, transit, headers = direction.match, direction.transit, direction.headers
        if match.first.syn_count != match.second.syn_count or match.first.has_reset != match.second.has_reset:
            up, down = self._build_views(direction)
            self.faults += [*find_control_faults(up, down), *find_control_faults(down, up)]
        metrics = self._first.metrics.get(match.first.id), self._second.metrics.get(match.second.id)
        before, after = metrics if transit.is_forward else metrics[::-1]
        if before is None:
            return None
        sender, receiver = (match.first, match.first_peer) if transit.is_forward else (match.second, match.second_peer)
        self._matcher.match_segments(transit, headers)
        losses = self._classify_losses(direction, reverse.transit, after is not None and after.is_at_receiver)
        if len(lost_frames := set(losses.lost_frames)) >= MIN_LARGE_LOSSES:
            decided_time = transit.last_delivered_time if losses.undecided_count else inf
            views, rows = self._build_views(direction), transit.get_upstream_rows()
            self.faults += filter(None, [find_size_dependent_loss(*views, rows, lost_frames, decided_time)])
        return LocatedFlow(
            src=format_endpoint(sender.host, sender.port),
            dst=format_endpoint(receiver.host, receiver.port),
            bytes=sender.bytes,
            upstream=("A" if transit.is_forward else "B") if transit.capture_order else None,
            stream_a=match.first.stream,
            stream_b=match.second.stream,
            matched_by=match.evidence,
            segments=self._matcher.segment_count,
            lost_before=before.lost_before,
            lost_between=len(losses.lost_frames),
            lost_after=after.lost_after if after else None,
            lost_frames=sorted(lost_frames)[:MAX_EVIDENCE_FRAMES],
            missed_by_capture=losses.uncaptured_count,
            upstream_drops=before.has_capture_drops,
            undecided=losses.undecided_count,
            rtt_between_ms=_to_milliseconds(transit.rtt),
            queue_median_ms=_to_milliseconds(transit.queue_median),
            queue_p95_ms=_to_milliseconds(transit.queue_p95),
            queue_max_ms=_to_milliseconds(transit.queue_max),
            hops=int(headers.hops) if headers.hops >= 0 else None,
            ecn_marks=headers.ecn_marks,
            changes=[*direction.iter_changes("sender"), *reverse.iter_changes("receiver")],
        )

    def _build_views(self, direction: MatchedDirection) -> tuple[PointView, PointView]:
        """Return the direction as the upstream and the downstream capture show it."""
        match, order = direction.match, direction.transit.capture_order
        is_shared = match.first.packets and match.second.packets
        ends = (match.first, match.second) if is_shared else (match.first_peer, match.second_peer)
        offset = estimate_offset(*ends, direction.transit.estimate_clock_offset())
        first = PointView("A", match.first, match.first_peer, self._first.end_time, 0.0, order > 0 if order else None)
        second = PointView(
            "B", match.second, match.second_peer, self._second.end_time, offset, order < 0 if order else None
        )
        return (first, second) if direction.transit.is_forward else (second, first)

    def _classify_losses(self, forward: MatchedDirection, reverse: OneWayTransit, at_receiver: bool) -> LossClassifier:
        match, transit = forward.match, forward.transit
        losses, missing_segments = LossClassifier(), self._matcher.missing_segments
        if not missing_segments:
            return losses
        if transit.is_forward:
            start, end = self._second.start_time / self._rate_ratio, self._second.end_time / self._rate_ratio
            receiver, last_ack_time = match.first_peer, match.first_peer.last_time
        else:
            start, end = self._first.start_time, self._first.end_time
            receiver, last_ack_time = match.second_peer, match.second_peer.last_time / self._rate_ratio
        coverage = CaptureCoverage(transit, start, end)
        if receiver.packets:
            coverage.detect_outage(missing_segments, last_ack_time, reverse.max_delay)
        losses.classify_segments(missing_segments, coverage, _build_delivery_evidence(match), at_receiver)
        return losses


def _build_delivery_evidence(match: ConnectionMatch) -> DeliveryEvidence:
    """Collect the ACKs and D-SACKs of `match`. Without ACKs, assume that each segment's last copy arrived."""
    has_acks = match.first_peer.packets or match.second_peer.packets
    acked = max(match.first.acked, match.second.acked + match.seq_offset) if has_acks else UNSET_SEQ
    dsacks = match.first_peer.trace.view_dsacks(0), match.second_peer.trace.view_dsacks(match.seq_offset)
    return DeliveryEvidence(acked, *dsacks)


def _to_milliseconds(seconds: float) -> float | None:
    return None if isnan(seconds) else round(max(0.0, 1000 * seconds), 3)
