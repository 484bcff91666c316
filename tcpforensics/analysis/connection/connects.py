# cython: language_level=3
"""Detects connects that failed or were slow."""

from ipaddress import ip_address

from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.analysis.connection.resets import detect_forged_reset
from tcpforensics.protocols.icmp import get_error_name
from tcpforensics.tracking.flow import Flow

MIN_UNANSWERED_S = 3.0  # a lone SYN nearer to the capture's end may yet be answered or retransmitted
MIN_SYN_TIMEOUT_S = 0.2  # copies of a SYN that are closer are no timeouts


def detect_failed_connect(result: ConnectionResult) -> bool:
    """Return whether the capture shows the connect and it did not succeed."""
    client: Flow = result.client
    server: Flow = result.server
    if not client.syn_frame or client.has_sent_ack or server.counters.data_packets:
        return False
    start, frames = client.syn_time, (client.syn_frame, client.last_syn_frame)
    reset, error = result.application.reset, result.application.icmp_error
    evidence: Evidence
    if result.application.challenge_ack_frame and not server.syn_frame:
        frames = (client.syn_frame, result.application.challenge_ack_frame)
        result.add_failure("stale_connection", "failed", "server", start, result.end, frames)
    elif server.syn_frame:
        _detect_half_open(result)
    elif error is not None:
        evidence = result.add_failure(
            "rejected_by_icmp", "connect", "path", start, error.time, (frames[0], error.frame)
        )
        describe_icmp_error(result, evidence)
    elif reset is not None and server.counters.resets:
        if not detect_forged_reset(result, start):
            result.add_failure("connection_failed", "refused", "server", start, result.end, (frames[0], reset.frame))
    elif client.counters.syns > 1 or (result.now - start >= MIN_UNANSWERED_S and not client.counters.resets):
        evidence = result.add_failure("connection_failed", "unanswered", None, start, client.last_syn_time, frames)
        if client.counters.syns == 1:
            evidence.allow_alternative("a capture that holds one direction only")
    return True


def detect_slow_connect(result: ConnectionResult) -> None:
    client: Flow = result.client
    server: Flow = result.server
    if not client.syn_frame or not server.syn_frame:
        return
    retransmit_time = client.progress.first_data_retransmit_time
    # The server ignored the first request, as it does when a full listen queue dropped the handshake's ACK.
    is_before_reply: bool = not server.counters.data_packets or retransmit_time < server.counters.first_data_time
    if retransmit_time and is_before_reply and client.snd_una > 1:
        first_frames = (client.syn_frame, client.progress.stall_frame)
        result.add_wait(
            "timeouts", "first_data", "path", client.counters.first_data_time, retransmit_time, first_frames
        )
        result.connect_end = retransmit_time
    completion_time = min(result.connection.handshake.completion_time, result.end)
    # A SYN or SYN-ACK after the handshake's last ACK delayed nothing, as with TCP_DEFER_ACCEPT.
    end = max(client.last_syn_time, server.last_syn_time if server.last_syn_time < completion_time else 0.0)
    end = min(end, completion_time)
    if end - client.syn_time < MIN_SYN_TIMEOUT_S or (client.counters.syns == 1 and end <= server.syn_time):
        return
    frames = (client.syn_frame, client.last_syn_frame, server.last_syn_frame)
    if result.application.challenge_ack_frame:
        frames = (client.syn_frame, result.application.challenge_ack_frame, client.last_syn_frame)
        result.add_wait("stale_connection", "recovered", "server", client.syn_time, end, frames)
    elif server.syn_time < client.last_syn_time or client.counters.syns == 1:
        result.add_wait("slow_connect", "syn_ack_lost", "path", client.syn_time, end, frames)
    else:
        side = "server" if result.is_captured_at(server) else None
        evidence: Evidence = result.add_wait("slow_connect", "syn_lost", side, client.syn_time, end, frames)
        evidence.allow_alternative("a full listen queue")


def describe_icmp_error(result: ConnectionResult, evidence: Evidence) -> None:
    error = result.application.icmp_error
    if error is None or error.source is None:
        return
    source = str(ip_address(error.source))
    evidence.detail = f"{source} answered with ICMP {get_error_name(error.type_and_code, len(error.source) > 4)!r}"
    if source == result.get_host(result.server):
        evidence.side = "server"


def _detect_half_open(result: ConnectionResult) -> None:
    """A client that neither acknowledges nor resets the SYN-ACK did not get it, or discarded it."""
    client: Flow = result.client
    server: Flow = result.server
    if client.last_syn_time > server.syn_time + MIN_SYN_TIMEOUT_S or (
        server.counters.syns > 2 and not client.counters.resets
    ):
        frames = (client.syn_frame, server.syn_frame, server.last_syn_frame)
        evidence: Evidence = result.add_failure(
            "connection_failed", "half_open", None, client.syn_time, result.end, frames
        )
        evidence.allow_alternative("SYNs from forged addresses")
