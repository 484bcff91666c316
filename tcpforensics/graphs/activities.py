"""Splits connections and DNS lookups into the rows of a waterfall, and retains a bounded number of them."""

from bisect import bisect_right
from collections import defaultdict
from heapq import heappush, heappushpop
from math import inf
from operator import attrgetter
from typing import NamedTuple

from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.analysis.connection.identification import get_server_name
from tcpforensics.conclusions.capture_evidence import MAX_WAITS
from tcpforensics.protocols.dns import NO_ERROR, get_response_code_name
from tcpforensics.protocols.http import parse_method
from tcpforensics.tracking.lookups import Lookup
from tcpforensics.tracking.transaction import MIN_SERVER_ERROR_STATUS, Transaction

MAX_SAMPLE_SIZE = 20_000  # more points only cover each other
MAX_SETUP_GAP_S = 1.0  # a connection that is idle for longer before its first request was opened in advance
FAILURE_LABELS = frozendict(
    connection_failed="no connection",
    rejected_by_icmp="rejected by ICMP",
    stale_connection="stale connection",
    tls_failure="TLS failed",
    no_answer="no answer",
    closed_early="closed early",
    middlebox_reset="forged reset",
    idle_connection_dropped="dropped while idle",
    mtu_black_hole="MTU black hole",
    ignored_by_host="ignored by the host",
)


class Phase(NamedTuple):
    name: str  # a key of `theme.WATERFALL_FILLS`
    start: float
    end: float


class Activity(NamedTuple):
    """A request, or a connect or lookup that led to none. Times are seconds from the first frame."""

    start: float
    end: float
    frame: int
    stream: int | None  # None for a lookup
    endpoint: str | None
    label: str
    phases: tuple[Phase, ...]
    failure: str = ""

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def kind(self) -> str:
        if self.stream is None:
            return "DNS lookup"
        return "request" if any(phase.name == "request" for phase in self.phases) else "connection"


class ActivityCollector:
    """Retains an even sample, and the slowest activities of each cause and failure, between `start` and `end`."""

    def __init__(self, start: float | None = None, end: float | None = None) -> None:
        self.count = 0
        self._start, self._end = -inf if start is None else start, inf if end is None else end
        self._sample: list[Activity] = []
        self._stride = 1
        self._slowest: dict[str, list[tuple[float, int, Activity]]] = defaultdict(list)  # heaps

    def add_connection(self, result: ConnectionResult) -> None:
        """Requires `Query.transactions`."""
        cause = max(result.evidence, key=attrgetter("lost_s")).cause if result.evidence else ""
        for activity in _split_connection(result):
            self._add_activity(activity, activity.failure or cause)

    def add_lookup(self, lookup: Lookup) -> None:
        if lookup.is_used or lookup.is_superseded:  # part of a connection's row, or of the next lookup's
            return
        if lookup.response_code is None:
            failure = "no answer" if lookup.retry_count else ""
        else:
            failure = "" if lookup.response_code == NO_ERROR else get_response_code_name(lookup.response_code)
        phases, label = (Phase("dns", lookup.start, lookup.end),), f"DNS {lookup.name or 'lookup'}"
        self._add_activity(Activity(lookup.start, lookup.end, lookup.frame, None, None, label, phases, failure), "dns")

    def list_activities(self) -> list[Activity]:
        """Return the retained activities in time order."""
        slowest = (activity for heap in self._slowest.values() for _, _, activity in heap)
        return sorted({*self._sample, *slowest}, key=attrgetter("start", "frame", "end"))

    def _add_activity(self, activity: Activity, group: str) -> None:
        if activity.end < self._start or activity.start > self._end:
            return
        if self.count % self._stride == 0:
            self._sample.append(activity)
            if len(self._sample) > MAX_SAMPLE_SIZE:
                self._sample, self._stride = self._sample[::2], 2 * self._stride
        self.count += 1
        heap = self._slowest[group]
        (heappush if len(heap) < MAX_WAITS else heappushpop)(heap, (activity.duration, self.count, activity))


def _split_connection(result: ConnectionResult) -> list[Activity]:
    stream, endpoint = result.connection.stream, result.get_endpoint(result.server)
    name = get_server_name(result) or endpoint
    requests = (result.transactions and result.transactions.all_transactions) or []

    def build_activity(frame: int, label: str, phases: list[Phase], failure: str = "") -> Activity:
        end = max(phase.end for phase in phases)
        return Activity(phases[0].start, end, frame, stream, endpoint, label, tuple(phases), failure)

    setup, activities = _get_setup_phases(result, requests), []
    if setup and (not requests or requests[0].request_start - setup[-1].end > MAX_SETUP_GAP_S):
        activities.append(build_activity(result.client.syn_frame or result.server.syn_frame, name, setup))
        setup = []
    for request in requests:
        label = f"{parse_method(request.request_head)} {name}" if request.request_head else name
        failure = f"HTTP {request.status}" if request.status >= MIN_SERVER_ERROR_STATUS else ""
        activities.append(build_activity(request.request_frame, label, setup + _get_request_phases(request), failure))
        setup = []
    activities.sort(key=attrgetter("start"))
    for evidence in result.evidence:
        if evidence.is_failure:
            activities = activities or [build_activity(0, name, [Phase("wait", evidence.start, evidence.start)])]
            index = max(0, bisect_right(activities, evidence.start, key=attrgetter("start")) - 1)
            activities[index] = _apply_failure(activities[index], evidence)
    return activities


def _get_setup_phases(result: ConnectionResult, requests: list[Transaction]) -> list[Phase]:
    """Return the phases before the first request, including what the server sends unasked."""
    phases, client, server = [], result.client, result.server.counters
    if lookup_s := result.application.lookup_s:
        phases.append(Phase("dns", result.start - lookup_s, result.start))
    if client.syn_frame:
        connect_s = result.get_connect_time()
        end = client.last_syn_time if connect_s < 0 else client.syn_time + connect_s
        phases.append(Phase("connect", client.syn_time, end))
    if tls := result.transactions and result.transactions.tls:
        phases.append(Phase("tls", tls.start, tls.end))
    first_request_time = requests[0].request_start if requests else inf
    setup_end = phases[-1].end if phases else result.start
    if server.data_packets and not (tls and (requests or not tls.is_established)):
        start, end = max(setup_end, server.first_data_time), min(server.last_data_time, first_request_time)
        if start <= end and start < first_request_time:
            phases += [Phase("wait", setup_end, start), Phase("transfer", start, end)]
    return phases


def _get_request_phases(request: Transaction) -> list[Phase]:
    phases = [Phase("request", request.request_start, request.request_end)]
    if request.response_frame:
        phases.append(Phase("wait", request.request_end, request.response_start))
        phases.append(Phase("transfer", request.response_start, request.response_end))
    return phases


def _apply_failure(activity: Activity, evidence: Evidence) -> Activity:
    """Extend `activity` to when the work was given up: a handshake continues, and anything else becomes a wait."""
    end, last = max(activity.end, evidence.end), activity.phases[-1].name
    extension = Phase(last if last in ("connect", "tls") else "wait", activity.end, end)
    failure = "refused" if evidence.kind == "refused" else FAILURE_LABELS.get(evidence.cause, "stalled")
    return activity._replace(end=end, phases=(*activity.phases, extension), failure=failure)
