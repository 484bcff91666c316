# cython: language_level=3
"""Runs the detectors on a finished connection, root causes before their symptoms."""

from tcpforensics.analysis.connection.closes import detect_outstanding_work
from tcpforensics.analysis.connection.connects import detect_failed_connect, detect_slow_connect
from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.connection.limits import detect_limits, detect_lost_messages
from tcpforensics.analysis.connection.stalls import detect_broken_options, detect_stall
from tcpforensics.analysis.connection.waits import detect_application_waits, detect_lock_step
from tcpforensics.analysis.flow.flow_result import FlowResult


def detect_evidence(result: ConnectionResult) -> None:
    """Fill `result.evidence`."""
    if detect_failed_connect(result):
        return
    detect_slow_connect(result)
    detect_stall(result, result.client, result.server)
    if not result.has_failed:
        detect_stall(result, result.server, result.client)
    is_stalled: bool = result.has_failed
    if not is_stalled:
        detect_outstanding_work(result)
    transactions = result.transactions
    if transactions is None:
        return
    is_broken = False
    for item in result.flows:
        is_broken = detect_broken_options(result, item) or is_broken
    if is_broken:
        return
    application_s = detect_application_waits(result, transactions)
    if is_stalled:
        return
    is_lock_step = detect_lock_step(result, transactions)
    for item in result.flows:
        flow: FlowResult = item
        peer_bytes = flow.peer.count_payload_bytes()
        is_largest: bool = flow.bytes > peer_bytes or (flow.bytes == peer_bytes and flow.is_first)
        detect_limits(result, flow, is_largest and not is_lock_step, application_s)
    detect_lost_messages(result, transactions.statistics)
