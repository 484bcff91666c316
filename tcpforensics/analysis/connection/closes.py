# cython: language_level=3
"""Detects work that was outstanding when a connection, or the capture, ended."""

from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.analysis.connection.resets import detect_forged_reset
from tcpforensics.analysis.connection.thresholds import MIN_EXPIRY_IDLE_S
from tcpforensics.protocols.http import parse_message_size
from tcpforensics.protocols.tls import parse_alert
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.tls_session import TlsSession
from tcpforensics.tracking.transaction import Transaction
from tcpforensics.tracking.transaction_kinds import HTTP1, HTTP2, HTTPS_PORT, REQUEST, SSH, UPGRADED
from tcpforensics.tracking.transaction_tracker import TransactionTracker

IPERF_PORT = 5201  # iperf3 ends every test by closing with data in flight
MIN_GIVE_UP_S = 0.9  # a client that closes sooner has cancelled, not timed out; timeouts are whole seconds
MIN_REQUEST_BYTES = 32  # a shorter last message of an unknown protocol is usually a goodbye or a heartbeat
MAX_RECORD_OVERHEAD = 32  # of TLS
MIN_ABORTED_BYTES = 1000  # outstanding at a reset; less is a closing message
MAX_QUERY_BYTES = 20_000  # a larger message without a response is a one-way transfer


def detect_outstanding_work(result: ConnectionResult) -> None:
    transactions = result.transactions
    if transactions is None or transactions.current is None:
        reset = result.application.reset
        if reset is not None and reset.is_from_first != result.is_client_first and not reset.follows_fin:
            detect_forged_reset(result, result.start)
        return
    if not result.server.counters.packets or not result.client.counters.packets:
        return
    last: Transaction = transactions.current
    if transactions.tls is not None and _detect_tls_failure(result, transactions, transactions.tls):
        return
    if last.response_frame:
        _detect_cut_response(result, transactions, last)
    else:
        _detect_missing_response(result, transactions, last)


def get_outcome(result: ConnectionResult, transaction: Transaction) -> str:
    """Return the `outcome` column of the transactions table."""
    if transaction.response_frame:
        return "answered"
    client, server = result.client.progress, result.server.progress
    if server.close_frame and (not client.close_frame or server.close_time <= client.close_time):
        reset = result.application.reset
        return "reset" if reset is not None and reset.frame == server.close_frame else "closed"
    if client.close_frame:
        return "unanswered" if client.close_time - transaction.get_delivery_time() >= MIN_GIVE_UP_S else "closed"
    return "unanswered" if result.now - transaction.get_delivery_time() >= result.hang_timeout_s else "incomplete"


def _detect_tls_failure(result: ConnectionResult, transactions: TransactionTracker, tls: TlsSession) -> bool:
    """Return whether the handshake did not complete."""
    client, server = result.client.progress, result.server.progress
    # In TLS 1.3 a server rejects the client's certificate only after the client's Finished (RFC 8446 §4.4.2.4).
    is_rejected: bool = tls.alert_frame > 0 and not tls.is_client_alert and tls.is_early_alert
    if tls.is_established and not (is_rejected and not transactions.statistics.answered_count):
        return False
    end = result.get_give_up_time(tls.start, result.now)
    reset = result.application.reset
    if not tls.alert_frame and reset is not None and not reset.follows_fin and detect_forged_reset(result, tls.start):
        return True
    evidence: Evidence
    if tls.alert_frame:
        side = "client" if tls.is_client_alert else "server"
        evidence = result.add_failure("tls_failure", "alert", side, tls.start, end, (tls.hello_frame, tls.alert_frame))
        evidence.detail = None if tls.alert is None else parse_alert(tls.alert)
    elif tls.is_plain_reply:
        result.add_failure("tls_failure", "not_tls", "server", tls.start, end, (tls.hello_frame, server.flight_frame))
    elif server.close_frame and (not client.close_frame or server.close_time < client.close_time):
        result.add_failure("tls_failure", "closed", "server", tls.start, end, (tls.hello_frame, server.close_frame))
    elif not tls.has_server_reply:
        if (
            end - tls.start >= (MIN_GIVE_UP_S if client.close_frame else result.hang_timeout_s)
            and result.client.snd_una > 1
        ):
            evidence = result.add_failure("no_answer", "tls_hello", "server", tls.start, end, (tls.hello_frame,))
            evidence.allow_alternative("a path that drops the server's large segments")
    elif client.close_frame and not tls.awaits_server_finished:
        frames = (tls.hello_frame, client.close_frame)
        evidence = result.add_wait("tls_failure", "abandoned", "client", tls.start, end, frames)
        evidence.allow_alternative("a health check, or a connection opened in advance")
    return True


def _detect_missing_response(result: ConnectionResult, transactions: TransactionTracker, last: Transaction) -> None:
    client: Flow = result.client
    server: Flow = result.server
    is_http: bool = transactions.protocol == HTTP1
    if last.kind != REQUEST or result.get_port(server) == IPERF_PORT:
        return
    if _detect_idle_reset(result, transactions, last) or _is_reset_forged(result, last.request_start):
        return
    if is_http and not transactions.statistics.answered_count and server.counters.last_data_time > last.request_start:
        return  # the capture holds the response before the request
    content_bytes = last.request_bytes - (0 if transactions.tls is None else MAX_RECORD_OVERHEAD)
    if transactions.protocol == UPGRADED or not (is_http or content_bytes >= MIN_REQUEST_BYTES):
        return
    outcome, end = get_outcome(result, last), result.get_give_up_time(last.request_start, result.now)
    evidence: Evidence
    if outcome == "unanswered":
        if client.snd_una < client.data_end or not (is_http or _expects_response(transactions, last)):
            return
        frames = (last.request_end_frame, client.progress.close_frame)
        is_paired: bool = is_http or transactions.tls is not None or transactions.statistics.answered_count > 0
        evidence = result.add_failure(
            "no_answer", "request" if is_paired else "message", "server", last.request_end, end, frames
        )
        result.unanswered_s = evidence.lost_s
        if not is_http:
            evidence.allow_alternative("a message that needs no response")
        if not client.progress.close_frame:
            evidence.allow_alternative("long polling")
    elif outcome != "incomplete" and server.progress.close_frame and _has_closed_first(server, client):
        _classify_server_close(result, transactions, last)


def _detect_idle_reset(result: ConnectionResult, transactions: TransactionTracker, last: Transaction) -> bool:
    """Whoever resets the first request after a long idle time no longer knows the connection."""
    reset = result.application.reset
    if reset is None or reset.frame != result.server.progress.close_frame or reset.follows_fin:
        return False
    if last.ack_time or transactions.idle_s < MIN_EXPIRY_IDLE_S:
        return False
    frames = (last.request_frame, reset.frame)
    evidence: Evidence = result.add_failure(
        "idle_connection_dropped", "reset", "path", last.request_start, reset.time, frames
    )
    evidence.idle_s = transactions.idle_s
    evidence.allow_alternative("a server that restarted")
    return True


def _classify_server_close(result: ConnectionResult, transactions: TransactionTracker, last: Transaction) -> None:
    client: Flow = result.client
    close_time, close_frame = result.server.progress.close_time, result.server.progress.close_frame
    frames = (last.request_frame, close_frame)
    reset = result.application.reset
    is_reset: bool = reset is not None and reset.frame == close_frame
    is_unacknowledged: bool = client.data_end > client.snd_una
    is_http: bool = transactions.protocol == HTTP1 or result.get_port(result.server) == HTTPS_PORT
    evidence: Evidence
    if (
        transactions.statistics.answered_count
        and close_time <= last.request_start + result.base_rtt
        and not last.ack_time
        and not is_reset
    ):
        if is_http or transactions.tls is not None or reset is not None:  # a reset shows that it was discarded
            result.add_failure("closed_early", "keep_alive_race", "server", last.request_start, close_time, frames)
    elif is_reset and is_unacknowledged and last.request_bytes >= MIN_ABORTED_BYTES:
        result.add_failure("closed_early", "upload", "server", last.request_start, close_time, frames)
    elif transactions.protocol != HTTP1 and last.client_pauses is not None and not is_reset:
        return  # the client sent several messages without waiting for a response, and the server took them all
    elif is_http or is_reset or _expects_response(transactions, last):
        evidence = result.add_failure("closed_early", "request", "server", last.request_start, close_time, frames)
        if transactions.protocol != HTTP1:
            evidence.allow_alternative("a last message that needs no response")


def _detect_cut_response(result: ConnectionResult, transactions: TransactionTracker, last: Transaction) -> None:
    client: Flow = result.client
    server: Flow = result.server
    reset = result.application.reset
    if not server.progress.close_frame and not client.progress.close_frame:
        return
    size = None
    if last.response_head is not None and last.request_head is not None and not last.request_head.startswith(b"HEAD"):
        size = parse_message_size(last.response_head, last.status)
    # The last segments may be missing from the capture, but the FIN or an ACK still counts their bytes.
    uncaptured_bytes = max(0, server.data_start + server.count_payload_bytes() - server.data_end)
    is_short: bool = size is not None and last.response_bytes + uncaptured_bytes < size
    is_reset: bool = reset is not None and not reset.follows_fin
    # Without a stated length, only a reset in the middle of a flight shows that more was to come.
    is_sending: bool = size is None and is_reset and reset is not None and reset.outstanding_bytes >= MIN_ABORTED_BYTES
    is_recent: bool = size is None and is_reset and reset is not None and reset.time - last.response_end < MIN_GIVE_UP_S
    if result.get_port(server) == IPERF_PORT or not (is_short or is_sending or is_recent):
        return
    if _is_reset_forged(result, last.request_start) or not (is_short or is_sending):
        return
    closer: Flow = server if _has_closed_first(server, client) else client
    frames, end = (last.response_frame, closer.progress.close_frame), closer.progress.close_time
    if closer is client and end - last.response_end >= MIN_GIVE_UP_S and not is_sending:
        if server.counters.last_time < end and result.now - end > 2 * result.base_rtt:  # not even the FIN drew an ACK
            result.add_failure("timeouts", "dead_peer", "path", last.response_end, end, frames)
        else:
            result.add_failure("no_answer", "partial", "server", last.response_end, end, frames)
    elif closer is client and last.kind == REQUEST:
        result.add_wait("closed_early", "cancelled", "client", end, end, frames)
    else:
        evidence: Evidence = result.add_failure(
            "closed_early",
            "response" if closer is server else "transfer",
            result.get_side(closer),
            last.request_start,
            end,
            frames,
        )
        if not is_short:
            evidence.allow_alternative("a server that resets instead of closing")


def _is_reset_forged(result: ConnectionResult, start: float) -> bool:
    reset = result.application.reset
    return reset is not None and not reset.follows_fin and detect_forged_reset(result, start)


def _has_closed_first(flow: Flow, peer: Flow) -> bool:
    return flow.progress.close_frame > 0 and not 0 < peer.progress.close_frame < flow.progress.close_frame


def _expects_response(transactions: TransactionTracker, last: Transaction) -> bool:
    """A stream of messages, or a reply to the server's last message, is no request."""
    if transactions.protocol == SSH or last.client_pauses is not None or transactions.has_server_push:
        return False
    if last.request_bytes > MAX_QUERY_BYTES and transactions.tls is None:
        return False
    return transactions.protocol == HTTP2 or transactions.has_handshake or transactions.statistics.answered_count > 0
