"""The results that the open connections of a live scan would have if the capture ended now."""

from collections.abc import Mapping
from time import process_time

from tcpforensics.analysis.connection.detectors import detect_evidence
from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.pipeline.scan import Scan
from tcpforensics.tracking.connection import Connection
from tcpforensics.tracking.transaction_kinds import MIN_WAIT_S

# Above the 1 s for which libpcap may buffer a response, and the 0.75 s from which any answer is an alarm anyway.
HANG_TIMEOUT_S = 1.5
MAX_DETECTOR_TIMEOUT_S = 5.0  # of silence; beyond it and the hang timeout, no detector finds new evidence
MAX_HEALTHY_COPIES = 2000  # connections without evidence only add to the totals; each copy doubles one's memory
FAILING, DELAYED, HEALTHY = range(3)  # priorities for copying
COPY_BUDGETS_S = (0.25, 0.1, 0.03)  # by priority: the CPU time of an update after which copying is deferred


class OpenConnections:
    """Copies a connection only if it has changed, the failing ones first, and within a budget of CPU time."""

    def __init__(self) -> None:
        self.results: dict[int, ConnectionResult] = {}  # by stream, least recently copied first
        self.hang_timeouts: Mapping[str | None, float] = {}  # by endpoint, for services known to answer late
        self._packet_counts: dict[int, int] = {}  # by stream, of the connections that need no new copy

    def update_results(self, scan: Scan, now: float) -> None:
        entries = scan.tracker.open_entries
        self.results = {stream: result for stream, result in self.results.items() if stream in entries}
        changed = self._find_changed(scan, now)
        start = process_time()
        for priority, _, stream, packet_count in sorted(changed):
            if process_time() - start > COPY_BUDGETS_S[priority]:
                break
            if self.results.pop(stream, None) or priority != HEALTHY or len(self.results) < MAX_HEALTHY_COPIES:
                if result := scan.copy_connection(entries[stream], now):
                    self.results[stream] = self._detect_again(result, now)
                self._packet_counts[stream] = packet_count
        for stream, result in list(self.results.items()):
            # An outdated copy may show a request as open that has been answered since.
            if stream in self._packet_counts and self._depends_on_time(result):
                self.results[stream] = self._detect_again(result, now)
            elif len(self.results) > MAX_HEALTHY_COPIES and not result.evidence:
                del self.results[stream]

    def _find_changed(self, scan: Scan, now: float) -> list[tuple[int, float, int, int]]:
        """Return (priority, time of the previous copy, stream, packet count) of each connection that needs a copy."""
        previous_counts, self._packet_counts, changed = self._packet_counts, {}, []
        is_full = len(self.results) >= MAX_HEALTHY_COPIES
        for stream, entry in scan.tracker.open_entries.items():
            if (connection := entry.connection) is None:
                continue
            packet_count = connection.first_flow.counters.packets + connection.second_flow.counters.packets
            packet_count += connection.application.icmp_error is not None
            if previous_counts.get(stream) != packet_count:
                priority, previous = _get_priority(connection, now), self.results.get(stream)
                if previous and previous.has_failed:
                    priority = FAILING
                if previous or not is_full or priority != HEALTHY or _is_waiting(connection):
                    changed.append((priority, previous.now if previous else 0.0, stream, packet_count))
                    continue
            self._packet_counts[stream] = packet_count
        return changed

    def _depends_on_time(self, result: ConnectionResult) -> bool:
        is_recent = result.now - result.end < max(MAX_DETECTOR_TIMEOUT_S, result.hang_timeout_s)
        return (is_recent or result.has_failed) and _is_waiting(result.connection)

    def _detect_again(self, previous: ConnectionResult, now: float) -> ConnectionResult:
        result = ConnectionResult(previous.entry, previous.connection, previous.flows, now)
        result.hang_timeout_s = self.hang_timeouts.get(result.get_endpoint(result.server), HANG_TIMEOUT_S)
        detect_evidence(result)
        return result


def _is_waiting(connection: Connection) -> bool:
    """Return whether a connect, a request or a gap is outstanding, so that silence alone can become evidence."""
    transactions = connection.application.transactions
    if connection.is_closed():
        return False
    if transactions is None:
        return not connection.first_flow.has_sent_ack
    flows = connection.first_flow, connection.second_flow
    has_gap = any(flow.progress.gap_seq + flow.progress.gap_bytes > flow.snd_una for flow in flows)
    return has_gap or (transactions.current is not None and not transactions.current.response_frame)


def _get_priority(connection: Connection, now: float) -> int:
    application, first, second = connection.application, connection.first_flow, connection.second_flow
    reset, transactions = application.reset, application.transactions
    if (reset is not None and not reset.follows_fin) or application.icmp_error is not None or first.counters.syns > 1:
        return FAILING
    current = transactions.current if transactions else None
    is_unanswered = current is not None and not current.response_frame
    if current and is_unanswered and (connection.is_closed() or now - current.request_end >= HANG_TIMEOUT_S / 2):
        return FAILING
    is_slow = transactions and (transactions.statistics.delayed or (current and current.server_s >= MIN_WAIT_S))
    return DELAYED if is_slow or first.progress.stall_frame or second.progress.stall_frame else HEALTHY
