# cython: language_level=3
"""A finished connection by the roles of its ends, and the evidence that detectors find in it."""

from tcpforensics.analysis.connection.thresholds import MIN_HANG_S
from tcpforensics.analysis.flow.causes import NEAR_HOST_RTT_SHARE
from tcpforensics.analysis.flow.flow_result import FlowResult, format_endpoint
from tcpforensics.common.native import Native
from tcpforensics.tracking.application import ApplicationTracker
from tcpforensics.tracking.connection import Connection
from tcpforensics.tracking.connection_table import ConnectionEntry
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.transaction_tracker import TransactionTracker

MAX_LOCAL_RTT_S = 0.0005  # a host answers its own capture within this; a switch and a neighbour may too


class Evidence(Native):
    """One wait and its cause. `lost_s` is at most `end - start`."""

    cause: str
    kind: str
    side: str | None
    start: float
    end: float
    lost_s: float
    frames: tuple[int, ...]
    alternatives: tuple[str, ...]  # other causes that would leave the same packets
    is_failure: bool  # the work never finished
    count: int  # of affected requests or connections
    detail: str | None
    longest_s: float  # of one stall, where the evidence spans several
    idle_s: float  # of the connection before the wait
    flow: FlowResult | None  # whose metrics describe it

    def allow_alternative(self, alternative: str) -> None:
        self.alternatives = (*self.alternatives, alternative)


class ConnectionResult(Native):
    entry: ConnectionEntry
    connection: Connection
    application: ApplicationTracker
    transactions: TransactionTracker | None
    client: Flow
    server: Flow
    is_client_first: bool
    flows: list[FlowResult]
    start: float
    end: float  # of its last packet
    now: float  # up to which the capture would have shown another packet
    base_rtt: float
    busy_s: float  # time with work outstanding
    evidence: list[Evidence]
    has_failed: bool
    hang_timeout_s: float
    connect_end: float  # of the timeouts that already count as a slow connect
    unanswered_s: float  # that the last request waited in vain

    def __init__(self, entry: ConnectionEntry, connection: Connection, flows: list[FlowResult], now: float) -> None:
        self.entry, self.connection, self.flows, self.evidence = entry, connection, flows, []
        self._derive_fields(self.connection, now)

    def _derive_fields(self, connection: Connection, now: float) -> None:
        """Separate from `__init__`, whose local variables have no C types."""
        first: Flow = connection.first_flow
        second: Flow = connection.second_flow
        self.application, self.transactions = connection.application, connection.application.transactions
        self.is_client_first = self.application.is_client(first, second)
        self.client = first if self.is_client_first else second
        self.server = second if self.is_client_first else first
        self.start = first.counters.first_time if first.counters.packets else second.counters.first_time
        self.end = max(first.counters.last_time, second.counters.last_time)
        self.now, self.hang_timeout_s = max(now, self.end), MIN_HANG_S
        self.base_rtt = first.half_rtt.get_min_rtt() + second.half_rtt.get_min_rtt()
        for item in self.flows:
            flow: FlowResult = item
            self.busy_s = max(self.busy_s, flow.active_seconds)

    def add_wait(
        self, cause: str, kind: str, side: str | None, start: float, end: float, frames: tuple[int, ...]
    ) -> Evidence:
        evidence: Evidence = Evidence()
        evidence.cause, evidence.kind, evidence.side, evidence.frames = cause, kind, side, frames
        evidence.start, evidence.end, evidence.lost_s = start, max(start, end), max(0.0, end - start)
        evidence.alternatives, evidence.count = (), 1
        self.evidence.append(evidence)
        return evidence

    def add_failure(
        self, cause: str, kind: str, side: str | None, start: float, end: float, frames: tuple[int, ...]
    ) -> Evidence:
        evidence: Evidence = self.add_wait(cause, kind, side, start, end, frames)
        evidence.is_failure = self.has_failed = True
        return evidence

    def get_side(self, flow: Flow) -> str:
        return "client" if flow is self.client else "server"

    def get_flow_result(self, flow: Flow) -> FlowResult | None:
        for item in self.flows:
            result: FlowResult = item
            if result.track is flow:
                return result
        return None

    def get_host(self, flow: Flow) -> str:
        return self.entry.format_address(flow is self.connection.first_flow)

    def get_port(self, flow: Flow) -> int:
        return self.entry.first_port if flow is self.connection.first_flow else self.entry.second_port

    def get_endpoint(self, flow: Flow) -> str:
        return format_endpoint(self.get_host(flow), self.get_port(flow))

    def is_captured_at(self, flow: Flow) -> bool:
        """Return whether the capture point is the sender of `flow`, as far as delays can show."""
        half_rtt = flow.half_rtt.min_rtt
        return flow.half_rtt.is_measured and half_rtt <= min(MAX_LOCAL_RTT_S, NEAR_HOST_RTT_SHARE * self.base_rtt)

    def get_connect_time(self) -> float:
        """Return the time from the first SYN to the handshake's ACK, or -1 without a whole handshake."""
        if not self.client.syn_frame or self.connection.handshake.completion_time > self.end:
            return -1.0
        return max(0.0, self.connection.handshake.completion_time - self.client.syn_time)

    def get_give_up_time(self, start: float, default: float) -> float:
        """Return when either end closed after `start`, or else `default`."""
        client_time, server_time = self.client.progress.close_time, self.server.progress.close_time
        if client_time > start and (client_time < server_time or server_time <= start):
            return client_time
        return server_time if server_time > start else default
