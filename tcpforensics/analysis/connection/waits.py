# cython: language_level=3
"""Detects waits for an application: a slow server, a slow client, or exchanges in lock step."""

from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.analysis.connection.thresholds import MIN_TRANSFER_BYTES
from tcpforensics.protocols.http import expects_continue
from tcpforensics.tracking.transaction import Pauses, Transaction, TransactionStatistics
from tcpforensics.tracking.transaction_kinds import GREETING, HTTP1, HTTP2, MIN_WAIT_S, SSH, TLS_HELLO, UPGRADED
from tcpforensics.tracking.transaction_tracker import TransactionTracker

MAX_HEARTBEAT_BYTES = 64  # with TLS's overhead
MAX_GREETING_BYTES = 1000
MIN_PROMPT_RATIO = 4  # of all requests to delayed ones; so many prompt replies show that the messages are paired
MIN_EPHEMERAL_PORT = 32768
MAX_STALL_PAUSES = 3  # a message with more pauses is paced, not stalled
MIN_BODY_BYTES = 200  # after a pause; less may be a new message of a protocol that we cannot read
MIN_SEQUENTIAL_REQUESTS = 5
MAX_EXCHANGE_BYTES = 8000  # more takes longer to transfer than to ask for, or is a fixed window


def detect_application_waits(result: ConnectionResult, transactions: TransactionTracker) -> float:
    """Return the seconds that the added evidence accounts for."""
    statistics: TransactionStatistics = transactions.statistics
    first_index = len(result.evidence)
    if statistics.server_error is not None:
        _add_server_error(result, statistics, statistics.server_error)
    # Without a handshake, a readable protocol or a telling port, either end may be the one that asks.
    has_roles: bool = (
        transactions.has_handshake
        or transactions.protocol == HTTP1
        or result.get_port(result.server) < MIN_EPHEMERAL_PORT
    )
    if not has_roles or not result.server.counters.packets:
        return 0.0
    for item in statistics.delayed:
        transaction: Transaction = item
        if transaction.server_s >= MIN_WAIT_S:
            _detect_slow_answer(result, transactions, transaction)
        if transaction.client_pauses is not None and transaction.response_frame:
            _detect_slow_client(result, transactions, transaction, transaction.client_pauses)
        if transaction.server_pauses is not None and transactions.protocol != SSH and transactions.protocol != UPGRADED:
            _detect_stalled_response(result, transaction, transaction.server_pauses)
    if statistics.omitted_count and len(result.evidence) > first_index:
        evidence: Evidence = result.add_wait("slow_answer", "request", "server", result.start, result.end, ())
        evidence.lost_s, evidence.count = statistics.omitted_server_s, statistics.omitted_count
    total_s = 0.0
    for index in range(first_index, len(result.evidence)):
        added: Evidence = result.evidence[index]
        total_s += added.lost_s
    return total_s


def detect_lock_step(result: ConnectionResult, transactions: TransactionTracker) -> bool:
    """Return whether many small requests each waited for the previous response."""
    statistics: TransactionStatistics = transactions.statistics
    count = statistics.sequential_count
    byte_count = result.client.count_payload_bytes() + result.server.count_payload_bytes()
    if count < MIN_SEQUENTIAL_REQUESTS or byte_count > MAX_EXCHANGE_BYTES * statistics.request_count:
        return False
    frames = (transactions.first_request_frame,)
    evidence: Evidence = result.add_wait("round_trips", "lock_step", "client", result.start, result.end, frames)
    evidence.lost_s, evidence.count = min(evidence.lost_s, count * result.base_rtt), count
    return True


def _detect_slow_answer(result: ConnectionResult, transactions: TransactionTracker, transaction: Transaction) -> None:
    kind = "tls_handshake" if transaction.kind == TLS_HELLO else "request"
    is_readable: bool = transaction.request_head is not None or transaction.kind == TLS_HELLO
    if transaction.kind == GREETING:
        is_dialogue: bool = transactions.statistics.request_count > 0 and transactions.has_handshake
        if not is_dialogue or transaction.response_bytes > MAX_GREETING_BYTES:
            return
        kind = "greeting"
    elif not is_readable:
        is_heartbeat: bool = max(transaction.request_bytes, transaction.response_bytes) <= MAX_HEARTBEAT_BYTES
        statistics: TransactionStatistics = transactions.statistics
        is_heartbeat = is_heartbeat or transaction.request_bytes == transaction.response_bytes
        is_heartbeat = is_heartbeat and statistics.answered_count < MIN_PROMPT_RATIO * len(statistics.delayed)
        is_reply: bool = transactions.has_server_push and transaction.request_bytes <= MAX_HEARTBEAT_BYTES
        if transactions.protocol == UPGRADED or transactions.protocol == SSH or is_heartbeat or is_reply:
            kind = "unpaired"
    end, frames = transaction.response_start, (transaction.request_end_frame, transaction.response_frame)
    evidence: Evidence = result.add_wait("slow_answer", kind, "server", end - transaction.server_s, end, frames)
    if not transaction.is_confirmed and not result.is_captured_at(result.server):
        evidence.allow_alternative("a delay on the path")


def _detect_slow_client(
    result: ConnectionResult, transactions: TransactionTracker, transaction: Transaction, pauses: Pauses
) -> None:
    if pauses.longest_s < MIN_WAIT_S or pauses.count > MAX_STALL_PAUSES:
        return
    head = transaction.request_head
    kind = "request"
    if transaction.kind == TLS_HELLO:
        kind = "tls_handshake"
    elif head is not None and pauses.bytes_before <= len(head) and expects_continue(head):
        kind = "expect_continue"
    elif head is None:
        is_opaque: bool = (
            transactions.protocol == SSH or transactions.protocol == UPGRADED or transactions.protocol == HTTP2
        )
        if (
            is_opaque
            or pauses.bytes_before < MAX_HEARTBEAT_BYTES
            or transaction.request_bytes - pauses.bytes_before < MIN_BODY_BYTES
        ):
            return
        kind = "message"
    frames = (transaction.request_frame, pauses.longest_frame)
    evidence: Evidence = result.add_wait(
        "slow_client", kind, "client", pauses.longest_end - pauses.longest_s, pauses.longest_end, frames
    )
    if kind == "message":
        evidence.allow_alternative("two separate messages")


def _detect_stalled_response(result: ConnectionResult, transaction: Transaction, pauses: Pauses) -> None:
    """A long pause that a whole transfer follows is a stall. Pauses between small messages are a stream's idle time."""
    if pauses.count <= MAX_STALL_PAUSES and transaction.response_bytes - pauses.bytes_before >= MIN_TRANSFER_BYTES:
        frames = (transaction.response_frame, pauses.longest_frame)
        start = pauses.longest_end - pauses.longest_s
        evidence: Evidence = result.add_wait("slow_answer", "body", "server", start, pauses.longest_end, frames)
        evidence.allow_alternative("a stream that had nothing to send")


def _add_server_error(result: ConnectionResult, statistics: TransactionStatistics, first: Transaction) -> None:
    frames = (first.request_frame, first.response_frame)
    evidence: Evidence = result.add_wait(
        "none", "http_error", "server", first.request_start, first.request_start, frames
    )
    evidence.count, evidence.detail = statistics.server_error_count, str(first.status)
