# cython: language_level=3
"""Detects data that was never delivered, and middleboxes that corrupt TCP's options."""

from tcpforensics.analysis.connection.connects import describe_icmp_error
from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.analysis.connection.thresholds import MIN_EXPIRY_IDLE_S
from tcpforensics.analysis.flow.causes import BLACK_HOLE, PACKET_LOSS, TIMEOUTS
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.tracking.event_kinds import FAST_RETRANSMIT, RTO_RETRANSMIT
from tcpforensics.tracking.flow import Flow

MAX_CLOSING_MESSAGE_BYTES = 64  # such as a TLS close_notify
MIN_STALL_S = 1.0  # a shorter one at the end of a capture may yet be repaired
MIN_STALL_RETRANSMISSIONS = 2  # a tail probe and a timeout; one alone is any loss
MIN_UNANSWERED_KEEP_ALIVES = 3
MIN_BLACK_HOLE_BYTES = 1000  # every working path carries smaller packets
MIN_CORRUPTED_SEGMENTS = 4
MAX_UNSCALED_WINDOW_SHARE = 0.125  # of the SYN's window; no receiver shrinks its buffer so far with nothing queued
MIN_IGNORED_SACK_TIMEOUTS = 3


def detect_stall(result: ConnectionResult, flow: Flow, peer: Flow) -> None:
    """Add a failure if the connection ends with data of `flow` long outstanding."""
    sender, progress = flow.sender, flow.progress
    if (
        progress.keep_alive_count >= MIN_UNANSWERED_KEEP_ALIVES
        and 0 < peer.counters.last_time < progress.keep_alive_time
    ):
        start = progress.keep_alive_time
        result.add_failure("timeouts", "dead_peer", "path", start, result.end, (progress.keep_alive_frame,))
        return
    if sender is None or flow.data_end <= flow.snd_una or (peer.has_sent_ack and not peer.window):
        return
    start = max(progress.flight_time, sender.last_delivery_time if peer.counters.packets else progress.stall_time)
    if 0 < peer.progress.close_time <= start and flow.data_end - flow.snd_una <= MAX_CLOSING_MESSAGE_BYTES:
        return  # nobody waits for the reply to a close
    end = result.get_give_up_time(start, result.end)
    is_retransmitted: bool = progress.stalled_seq == flow.snd_una and progress.stall_count >= MIN_STALL_RETRANSMISSIONS
    frames = (progress.flight_frame, progress.stall_frame)
    flow_result: FlowResult | None = result.get_flow_result(flow)
    evidence: Evidence
    if flow_result is not None and flow_result.attribution.timeline.get_seconds(BLACK_HOLE) > 0:
        evidence = result.add_failure("mtu_black_hole", "sender", "path", start, end, frames)
        evidence.flow = flow_result
        if not peer.counters.packets:
            evidence.allow_alternative("an outage")
    elif progress.gap_seq <= flow.snd_una < progress.gap_seq + progress.gap_bytes and not is_retransmitted:
        _detect_missing_segments(result, flow, peer)
    elif is_retransmitted and end - start >= MIN_STALL_S:
        _classify_silence(result, flow, peer, start, end)


def detect_broken_options(result: ConnectionResult, flow_result: FlowResult) -> bool:
    """Return whether a middlebox explains the limit of `flow_result`."""
    flow: Flow = flow_result.track
    peer: Flow = flow_result.peer
    progress, timeline = flow.progress, flow_result.attribution.timeline
    start, end = flow.counters.first_data_time, flow.counters.last_data_time
    evidence: Evidence
    if progress.unscaled_window_count >= MIN_CORRUPTED_SEGMENTS and _is_scale_misread(flow_result):
        frames: tuple[int, ...] = (peer.syn_frame, progress.unscaled_window_frame)
        evidence = result.add_wait("broken_middlebox", "window_scale", "path", start, end, frames)
    elif progress.invalid_sack_count >= MIN_CORRUPTED_SEGMENTS or _ignores_sack(flow, peer):
        frames = (progress.invalid_sack_frame or progress.stall_frame,)
        evidence = result.add_wait("broken_middlebox", "sack", "path", start, end, frames)
        evidence.lost_s = min(evidence.lost_s, timeline.get_seconds(TIMEOUTS) + timeline.get_seconds(PACKET_LOSS))
        if not progress.invalid_sack_count:
            evidence.allow_alternative("a sender without fast retransmit")
    else:
        return False
    evidence.flow = flow_result
    return True


def _is_scale_misread(flow_result: FlowResult) -> bool:
    """The sender fills the peer's window field as if it were unscaled, and the peer means it scaled."""
    flow: Flow = flow_result.track
    peer: Flow = flow_result.peer
    if not flow.syn_frame or not peer.syn_frame or flow.sender is None:
        return False
    # Any flight can equal the field by chance. This limit holds in most rounds, and no flight goes far beyond it.
    fill_count = flow.progress.unscaled_window_count
    if 2 * fill_count < flow.progress.flight_count or 2 * fill_count < flow_result.attribution.round_trips:
        return False
    if flow.sender.bytes_in_flight.maximum > 2 * peer.window:
        return False
    is_tiny: bool = 0 < peer.window < MAX_UNSCALED_WINDOW_SHARE * peer.progress.syn_window
    was_offered: bool = flow.advertised_window_scale >= 0 or peer.advertised_window_scale >= 0
    return peer.window_scale > 0 or (was_offered and is_tiny and peer.counters.min_window * 2 > peer.window)


def _ignores_sack(flow: Flow, peer: Flow) -> bool:
    """Seen from the receiver's side of the middlebox the blocks are valid, yet only the timer repairs a loss."""
    sender = flow.sender
    if sender is None or not peer.counters.sacks or sender.triple_dupack_count < MIN_IGNORED_SACK_TIMEOUTS:
        return False
    timeouts = flow.recorder.count_segments(RTO_RETRANSMIT)
    return timeouts >= MIN_IGNORED_SACK_TIMEOUTS and not flow.recorder.count_segments(FAST_RETRANSMIT)


def _detect_missing_segments(result: ConnectionResult, flow: Flow, peer: Flow) -> None:
    """Downstream of the loss, only a gap shows. The receiver must go on acknowledging its start."""
    progress = flow.progress
    end = result.get_give_up_time(progress.gap_time, result.now if progress.close_frame != progress.gap_frame else 0.0)
    if end - progress.gap_time < MIN_STALL_S or peer.counters.last_time < progress.gap_time:
        return
    frames = (progress.gap_frame,)
    largest_segment = flow.counters.max_payload
    if progress.gap_bytes >= MIN_BLACK_HOLE_BYTES and largest_segment < min(
        progress.gap_bytes, flow.mss_estimator.negotiated_mss
    ):
        evidence: Evidence = result.add_failure("mtu_black_hole", "receiver", "path", progress.gap_time, end, frames)
        evidence.flow = result.get_flow_result(flow)
    else:
        evidence = result.add_failure("timeouts", "dead_peer", "path", progress.gap_time, end, frames)
    evidence.allow_alternative("an outage")


def _classify_silence(result: ConnectionResult, flow: Flow, peer: Flow, start: float, end: float) -> None:
    """Name why retransmissions drew no ACK."""
    progress = flow.progress
    frames = (progress.flight_frame, progress.stall_frame)
    error = result.application.icmp_error
    evidence: Evidence
    if error is not None and error.time >= start:
        evidence = result.add_failure("rejected_by_icmp", "established", "path", start, end, (frames[0], error.frame))
        describe_icmp_error(result, evidence)
    elif result.is_captured_at(peer):
        evidence = result.add_failure("ignored_by_host", "data", result.get_side(peer), start, end, frames)
        evidence.allow_alternative("a fault between a mirror port and the host")
    elif progress.idle_s >= MIN_EXPIRY_IDLE_S and start == progress.flight_time:
        evidence = result.add_failure("idle_connection_dropped", "silent", "path", start, end, frames)
        evidence.idle_s = progress.idle_s
        evidence.allow_alternative("a peer that went down meanwhile")
    else:
        evidence = result.add_failure("timeouts", "dead_peer", "path", start, end, frames)
        evidence.allow_alternative("a host that discards the segments")
