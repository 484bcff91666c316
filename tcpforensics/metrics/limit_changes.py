"""Metrics for verdict messages: endpoint roles and mid-transfer changes of the limiting cause."""

from collections import defaultdict
from typing import NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.metrics.groups import HOSTS
from tcpforensics.metrics.registry import cache_per_flow
from tcpforensics.metrics.transfer_values import get_limit_share

MIN_ROUND_TRIPS = 20  # shorter flows report no limit change
MIN_PHASE_SHARE = 0.2  # of the active time, before and after the change
MIN_DOMINANT_SHARE = 0.75  # of each phase's duration
STARTUP_CAUSES = ("idle", "slow_start", "round_trips", "undetermined")  # present at the start of every transfer


class LimitChange(NamedTuple):
    earlier: str
    later: str
    time: float
    frame: int


@cache_per_flow
def _find_limit_change(flow: FlowResult) -> LimitChange | None:
    """Return the best split of the timeline into two phases with different dominant causes, or None."""
    max_limit_share = 1 - MIN_PHASE_SHARE * MIN_DOMINANT_SHARE
    if flow.attribution.round_trips < MIN_ROUND_TRIPS or get_limit_share(flow) > max_limit_share:
        return None
    intervals = [interval for interval in flow.timeline if interval.cause not in STARTUP_CAUSES]
    before: dict[str, float] = defaultdict(float)
    after: dict[str, float] = defaultdict(float)
    for interval in intervals:
        after[interval.cause] += interval.get_duration()
    total, elapsed = sum(after.values()), 0.0
    best, best_score = None, 0.0
    for interval in intervals:
        if elapsed > 0 and MIN_PHASE_SHARE * flow.active_seconds <= min(elapsed, total - elapsed):
            earlier, later = max(before, key=before.__getitem__), max(after, key=after.__getitem__)
            is_dominant = before[earlier] >= MIN_DOMINANT_SHARE * elapsed
            is_dominant &= after[later] >= MIN_DOMINANT_SHARE * (total - elapsed)
            if earlier != later and is_dominant and (score := before[earlier] + after[later]) > best_score:
                best, best_score = LimitChange(earlier, later, interval.start, interval.first_frame), score
        seconds = interval.get_duration()
        before[interval.cause] += seconds
        after[interval.cause] -= seconds
        elapsed += seconds
    return best


def _add_change_metric(name: str, field: str, return_type: type, description: str) -> None:
    HOSTS.add_metric(name, return_type | None, lambda flow: getattr(_find_limit_change(flow), field, None), description)


_add_change_metric("earlier_limit", "earlier", str, "The cause before a mid-transfer change of cause.")
_add_change_metric("later_limit", "later", str, "The cause after a mid-transfer change of cause.")
_add_change_metric("change_s", "time", float, "The time of a change of cause, from the capture's first frame.")
_add_change_metric("change_frame", "frame", int, "The frame at which the cause changes.")


@HOSTS.register_metric("second_limit")
def get_second_limit(flow: FlowResult) -> str | None:
    """The cause that cost the most time after the verdict's."""
    return next((cause for cause in flow.shares if cause != flow.limit), None)


@HOSTS.register_metric("second_limit_share")
def get_second_limit_share(flow: FlowResult) -> float | None:
    """The share of the active time that `second_limit` cost."""
    return flow.shares[cause] if (cause := get_second_limit(flow)) else None


HOSTS.add_metric("limit_s", float, lambda f: f.active_seconds * get_limit_share(f), "Time lost to the verdict's cause.")


@HOSTS.register_metric("longest_limit_s")
def get_longest_limit_s(flow: FlowResult) -> float | None:
    """The longest continuous interval of the verdict's cause."""
    if flow.attribution.timeline.is_downsampled:
        return None
    return max((interval.get_duration() for interval in flow.timeline if interval.cause == flow.limit), default=None)


HOSTS.add_metric("peer_bytes", int, lambda flow: flow.peer.count_payload_bytes(), "The other direction's `bytes`.")
HOSTS.add_metric("peer_resets", int, "peer.counters.resets", "Resets from the receiver's address.")
HOSTS.add_metric("peer_packets", int, "peer.counters.packets", "Packets in the other direction.")


@HOSTS.register_metric("server_host")
def get_server_host(flow: FlowResult) -> str:
    """The address of the side that accepted the connection; without a handshake, of the side with the lower port."""
    return flow.src_host if flow.from_server else flow.dst_host


@HOSTS.register_metric("client_host")
def get_client_host(flow: FlowResult) -> str:
    """The address of the side that opened the connection; without a handshake, of the side with the higher port."""
    return flow.dst_host if flow.from_server else flow.src_host
