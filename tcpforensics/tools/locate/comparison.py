"""The result of comparing two captures."""

from dataclasses import dataclass
from math import isnan
from statistics import median
from typing import NamedTuple

from tcpforensics.analysis.flow_ids import get_reverse_id, get_stream
from tcpforensics.tools.locate.clock_drift import estimate_clock_drift
from tcpforensics.tools.locate.connection_match import ConnectionMatch
from tcpforensics.tools.locate.connection_matcher import WEAK_EVIDENCE, match_connections
from tcpforensics.tools.locate.indexed_capture import EndpointRecord, IndexedCapture
from tcpforensics.tools.locate.loss_locator import LocatedFlow, LossLocator
from tcpforensics.tools.locate.path_faults import PathFault, find_blocked_connects

# Two runs of one test have the same signature. Reject such false matches by negative delays or differing RTTs.
OFFSET_TOLERANCE_S = 1.0  # all connections share one clock offset, except for queueing and asymmetry
RTT_TOLERANCE_MS, RTT_TOLERANCE_SHARE = 2.0, 0.2  # one capture may miss the minimum RTT


@dataclass(frozen=True)
class LocateResult:
    clock_offset_s: float | None  # B's clock minus A's, at A's first frame
    clock_drift_ppm: float | None
    flows: list[LocatedFlow]  # largest first
    only_in_a: list[int]  # stream numbers
    only_in_b: list[int]
    faults: list[PathFault]

    def to_record(self) -> dict[str, object]:
        clock = {"clock_offset_s": self.clock_offset_s, "clock_drift_ppm": self.clock_drift_ppm}
        return {
            **clock,
            "faults": self.faults,
            "flows": self.flows,
            "only_in_a": self.only_in_a,
            "only_in_b": self.only_in_b,
        }


class Measurements(NamedTuple):
    drift: float | None
    offset: float | None  # between the captures' times, each relative to its own first frame
    offsets: list[tuple[float, float]]  # per connection and direction; NaN if unknown
    flows: list[LocatedFlow]
    faults: list[PathFault]


def locate_losses(first: IndexedCapture, second: IndexedCapture) -> LocateResult:
    candidates = sorted(match_connections(first, second), key=lambda match: match.first.id)  # for memory locality
    measured = _measure_connections(first, second, candidates)
    matches = [
        match
        for match, offsets in zip(candidates, measured.offsets, strict=True)
        if match.evidence not in WEAK_EVIDENCE
        or (_is_offset_consistent(offsets, measured.offset) and _is_rtt_consistent(first, second, match))
    ]
    if len(matches) < len(candidates):
        measured = _measure_connections(first, second, matches)
    start_delta_s = (second.capture.facts.first_time_ns - first.capture.facts.first_time_ns) * 1e-9
    only_in_a = _find_unmatched_streams(first, [match.first for match in matches])
    only_in_b = _find_unmatched_streams(second, [match.second for match in matches])
    offset = -start_delta_s if measured.offset is None else measured.offset  # without a measurement, trust the clocks
    hosts = {end.host for match in matches for end in (match.first, match.first_peer, match.second, match.second_peer)}
    faults = [
        *measured.faults,
        *find_blocked_connects("A", first, only_in_a, second, offset, hosts | _list_hosts(second)),
        *find_blocked_connects("B", second, only_in_b, first, -offset, hosts | _list_hosts(first)),
    ]
    return LocateResult(
        clock_offset_s=None if measured.offset is None else round(measured.offset + start_delta_s, 6),
        clock_drift_ppm=None if measured.drift is None else round(measured.drift * 1e6, 1),
        flows=sorted(measured.flows, key=lambda flow: (-flow.bytes, flow.stream_a)),
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        faults=faults,
    )


def _measure_connections(first: IndexedCapture, second: IndexedCapture, matches: list[ConnectionMatch]) -> Measurements:
    clock_drift = estimate_clock_drift(matches)
    locator = LossLocator(first, second, 1 + (clock_drift or 0.0))
    flows: list[LocatedFlow] = []
    offsets = []
    for match_flows, match_offsets in map(locator.measure_connection, matches):
        flows += match_flows
        offsets.append(match_offsets)
    known_offsets = [offset for offset_pair in offsets for offset in offset_pair if not isnan(offset)]
    return Measurements(clock_drift, median(known_offsets) if known_offsets else None, offsets, flows, locator.faults)


def _is_offset_consistent(offsets: tuple[float, float], median_offset: float | None) -> bool:
    """Return whether both `offsets` are near `median_offset`; False for unknown or invalid delays (NaN)."""
    return median_offset is not None and all(abs(offset - median_offset) < OFFSET_TOLERANCE_S for offset in offsets)


def _is_rtt_consistent(first: IndexedCapture, second: IndexedCapture, match: ConnectionMatch) -> bool:
    rtt_a, rtt_b = _get_rtt_ms(first, match.first), _get_rtt_ms(second, match.second)
    return rtt_a is None or rtt_b is None or abs(rtt_a - rtt_b) <= RTT_TOLERANCE_MS + RTT_TOLERANCE_SHARE * rtt_a


def _get_rtt_ms(capture: IndexedCapture, endpoint: EndpointRecord) -> float | None:
    return (capture.metrics.get(endpoint.id) or capture.metrics[get_reverse_id(endpoint.id)]).rtt_ms


def _list_hosts(capture: IndexedCapture) -> set[str]:
    return {endpoint.host for endpoint in capture.endpoints.values()}


def _find_unmatched_streams(capture: IndexedCapture, matched: list[EndpointRecord]) -> list[int]:
    return sorted(set(map(get_stream, capture.endpoints)) - {endpoint.stream for endpoint in matched})
