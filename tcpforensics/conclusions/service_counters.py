# cython: language_level=3
"""Accumulates the connections to one endpoint, and their evidence, for `CaptureEvidence`."""

from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.analysis.connection.identification import get_protocol, get_server_name, identify_system
from tcpforensics.analysis.connection.thresholds import MIN_TRANSFER_BYTES
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.conclusions.capture_evidence import (
    MAX_CONNECT_TIMES,
    MAX_WAITS,
    EvidenceGroup,
    ServiceSummary,
    Wait,
    select_waits,
)
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.transaction import TransactionStatistics
from tcpforensics.tracking.transaction_tracker import TransactionTracker

TIME_STEPS = 1_048_576.0  # a second; sums of whole steps are exact, so they do not depend on their order
MAX_SINGLE_REQUEST_BYTES = 5 * MIN_TRANSFER_BYTES
MAX_NAMING_ATTEMPTS = 16  # connections of one service whose payload is searched for its name


class GroupCounters(Native):
    is_failure: bool
    affected_count: int
    lost_s: float
    last_stream: int
    waits: list[Wait]
    min_lost_s: float  # that a wait needs to enter `waits`

    def __init__(self) -> None:
        self.waits, self.min_lost_s, self.last_stream = [], -1.0, -1

    def add_wait(self, wait: Wait) -> None:
        self.waits.append(wait)
        if len(self.waits) >= 2 * MAX_WAITS:
            self.waits = select_waits(self.waits)
            self.min_lost_s = self.waits[MAX_WAITS - 1].lost_s


class ServiceCounters(Native):
    endpoint: str | None
    name: str | None
    protocol: str | None
    groups: dict[tuple[str, str], GroupCounters]
    connection_count: int
    request_count: int
    failed_count: int
    dns_s: float
    response_times: dict[int, int]
    max_response_s: float
    _byte_count: int
    _segment_count: int
    _retransmitted_count: int
    _connect_s: float
    _tls_s: float
    _server_s: float
    _client_s: float
    _round_trips_s: float
    _transfer_s: float
    _min_rtt_s: float
    _is_captured_at_server: bool
    _connect_times: list[float]
    _max_connect_time: float  # that may still enter `_connect_times`
    _start: float
    _end: float
    _single_request_count: int
    _single_request_setup_s: float
    _single_request_frame: int
    _client_host: str | None
    _client_address: int
    _server_system: str | None

    def __init__(self, endpoint: str | None) -> None:
        self.endpoint, self.groups, self.response_times, self._connect_times = endpoint, {}, {}, []
        self._min_rtt_s = self._start = self._max_connect_time = UNSET_TIME

    def get_group(self, cause: str, kind: str) -> GroupCounters:
        group: GroupCounters | None = self.groups.get((cause, kind))
        if group is None:
            group = self.groups[cause, kind] = GroupCounters()
        return group

    def extend_period(self, start: float, end: float) -> None:
        self._start, self._end = min(self._start, start), max(self._end, end)

    def add_connection(self, result: ConnectionResult, origin: float) -> None:
        """`origin` is the epoch time of the capture's first frame."""
        self._identify_hosts(result)
        self.connection_count += 1
        self.failed_count += result.has_failed
        self.extend_period(origin + result.start, origin + result.end)
        self._count_flow(result.client)
        self._count_flow(result.server)
        if result.client.half_rtt.is_measured and result.server.half_rtt.is_measured:
            self._min_rtt_s = min(self._min_rtt_s, result.base_rtt)
            self._is_captured_at_server |= result.is_captured_at(result.server)
        connect_s = result.get_connect_time()
        if connect_s >= 0 and origin + result.start < self._max_connect_time:
            self._connect_times = sorted([*self._connect_times, origin + result.start])[:MAX_CONNECT_TIMES]
            if len(self._connect_times) == MAX_CONNECT_TIMES:
                self._max_connect_time = self._connect_times[MAX_CONNECT_TIMES - 1]
        self._connect_s += round_time(max(0.0, connect_s))
        if result.transactions is not None:
            self._add_transactions(result, result.transactions, connect_s)

    def add_evidence(self, result: ConnectionResult, origin: float, file: str) -> None:
        connection_lost_s: dict[str, float] = {}
        for item in result.evidence:
            part: Evidence = item
            connection_lost_s[part.cause] = connection_lost_s.get(part.cause, 0.0) + part.lost_s
        for item in result.evidence:
            evidence: Evidence = item
            group = self.get_group(evidence.cause, evidence.kind)
            lost_s = round_time(evidence.lost_s)
            group.is_failure |= evidence.is_failure
            if evidence.flow is None or group.last_stream != result.connection.stream:  # one count for both directions
                group.affected_count += evidence.count
            group.last_stream = result.connection.stream
            group.lost_s += lost_s
            if lost_s > group.min_lost_s:
                total_s: float = connection_lost_s[evidence.cause]
                group.add_wait(_build_wait(result, evidence, origin, total_s, file))

    def build_summary(self) -> ServiceSummary:
        seconds = [self.dns_s, self._connect_s, self._tls_s, self._server_s, self._client_s, self._round_trips_s]
        min_rtt_s = self._min_rtt_s if self._min_rtt_s < UNSET_TIME else None
        return ServiceSummary(
            self.endpoint, self.name, self.protocol, self.connection_count, self.request_count, self.failed_count,
            self._byte_count, self._segment_count, self._retransmitted_count, frozendict(self.response_times),
            self.max_response_s, (*seconds, self._transfer_s), min_rtt_s,
            self._is_captured_at_server, tuple(self._connect_times), self._start, self._end,
            self._single_request_count, self._single_request_setup_s, self._single_request_frame,
            self._client_host, self._server_system,
        )  # fmt: skip

    def build_groups(self) -> list[EvidenceGroup]:
        return [
            EvidenceGroup(
                cause,
                kind,
                self.endpoint,
                group.is_failure,
                group.affected_count,
                group.lost_s,
                tuple(select_waits(group.waits)),
            )
            for (cause, kind), group in self.groups.items()
        ]

    def _identify_hosts(self, result: ConnectionResult) -> None:
        entry = result.entry
        address: int = (
            entry.first_low ^ entry.first_high if result.is_client_first else entry.second_low ^ entry.second_high
        )
        if not self.connection_count:
            self._client_host, self._client_address = result.get_host(result.client), address
        elif address != self._client_address:
            self._client_host = None
        if self.connection_count < MAX_NAMING_ATTEMPTS and self.endpoint is not None:
            self.name = self.name or get_server_name(result)
            self.protocol = self.protocol or get_protocol(result)
            self._server_system = self._server_system or identify_system(result.server)

    def _count_flow(self, flow: Flow) -> None:
        self._byte_count += flow.count_payload_bytes()
        if flow.sender is not None:
            self._segment_count += flow.sender.original_segments + flow.sender.retransmitted_segments
            self._retransmitted_count += flow.sender.retransmitted_segments

    def _add_transactions(self, result: ConnectionResult, transactions: TransactionTracker, connect_s: float) -> None:
        statistics: TransactionStatistics = transactions.statistics
        tls_s = 0.0 if transactions.tls is None else transactions.tls.end - transactions.tls.start
        self.request_count += statistics.request_count
        self.failed_count += statistics.server_error_count
        self.max_response_s = max(self.max_response_s, statistics.max_duration_s)
        for bucket, count in statistics.histogram.items():
            self.response_times[bucket] = self.response_times.get(bucket, 0) + count
        self._tls_s += round_time(tls_s)
        self._server_s += round_time(statistics.server_s + result.unanswered_s)
        self._client_s += round_time(statistics.client_s)
        self._transfer_s += round_time(statistics.transfer_s)
        path_s = statistics.busy_s - statistics.server_s - statistics.client_s - statistics.transfer_s
        self._round_trips_s += round_time(
            max(0.0, path_s) + statistics.answered_count * result.client.half_rtt.get_min_rtt()
        )
        is_small: bool = (
            result.client.count_payload_bytes() + result.server.count_payload_bytes() <= MAX_SINGLE_REQUEST_BYTES
        )
        if statistics.answered_count == 1 and is_small and connect_s >= 0:
            self._single_request_count += 1
            self._single_request_setup_s += round_time(min(connect_s, 2 * result.base_rtt) + tls_s)
            self._single_request_frame = min(
                self._single_request_frame or result.client.syn_frame, result.client.syn_frame
            )


def round_time(seconds: float) -> float:
    steps: int = int(seconds * TIME_STEPS + 0.5)
    return steps / TIME_STEPS


def _build_wait(result: ConnectionResult, evidence: Evidence, origin: float, total_s: float, file: str) -> Wait:
    frames = tuple(sorted({frame for frame in evidence.frames if frame}))
    facts = frozendict(detail=evidence.detail, longest_stall_s=evidence.longest_s, idle_before_s=evidence.idle_s)
    share = total_s / max(result.busy_s, total_s) if total_s > 0 else 0.0
    return Wait(
        round_time(evidence.lost_s), origin + evidence.start, origin + evidence.end, result.connection.stream, frames,
        result.get_endpoint(result.client), evidence.side, evidence.alternatives, evidence.count,
        total_s, share, facts, file,
    )  # fmt: skip
