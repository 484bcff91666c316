# cython: language_level=3
"""Turns the time that a flow spent under each limit into evidence."""

from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.analysis.connection.thresholds import MIN_TRANSFER_BYTES
from tcpforensics.analysis.flow.causes import (
    BLACK_HOLE,
    BOTTLENECK,
    LIMITS,
    NAGLE,
    PACKET_LOSS,
    POLICER,
    RECEIVE_WINDOW,
    RECEIVER_APPLICATION,
    ROUND_TRIPS,
    SEND_BUFFER,
    SENDER_APPLICATION,
    SLOW_START,
    TIMEOUTS,
    UNDETERMINED,
)
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow.timeline import Timeline, TimelineInterval
from tcpforensics.tracking.event_kinds import ECN_ECHO, FAST_RETRANSMIT, WINDOW_FULL, ZERO_WINDOW
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.transaction import TransactionStatistics
from tcpforensics.tracking.transaction_kinds import HTTP1, MIN_WAIT_S

MAX_EVENT_FRAMES = 2
MIN_OUTAGE_S = 1.5  # one silence this long takes several expiries of the timer, or the initial RTO and more
MIN_ECN_REDUCTIONS = 3
MAX_ECN_QUEUE_SHARE = 0.25  # of the time; marks that come with a queue only signal a full link
MAX_REORDERING_LOSS_SHARE = 0.25  # of the retransmissions; with more real loss, reordering is not the cause
MAX_REORDERING_LOSS_RATE = 0.003  # a higher rate of real loss keeps cwnd under about 20 segments by itself
MIN_REORDERING_RETRANSMISSIONS = 5
MAX_SLOW_START_ROUNDS = 30  # growing by half each round, cwnd would pass a million segments
MIN_MESSAGE_COUNT = 8  # with fewer requests, the flows' own timeouts describe the loss better
MIN_WINDOW_ROUNDS = 8
MIN_WINDOW_BYTES = 8000  # each round; less is an exchange of messages
MIN_CREDIT_SHARE = 0.6  # of the rounds; an application's window needs a message from the peer in nearly each


def detect_limits(result: ConnectionResult, flow: FlowResult, is_largest: bool, application_s: float) -> None:
    """`application_s` is the time that already counts as a wait for either application."""
    timeline: Timeline = flow.attribution.timeline
    if flow.active_seconds < MIN_WAIT_S and flow.bytes < MIN_TRANSFER_BYTES:
        return
    if is_largest and (_detect_application_window(result, flow) or _detect_ecn_limit(result, flow)):
        return
    if _detect_reordering(result, flow):
        return
    _detect_loss(result, flow)
    sender_side, receiver_side = result.get_side(flow.track), result.get_side(flow.peer)
    _add_limit(result, flow, POLICER, "path")
    _add_limit(result, flow, BLACK_HOLE, "path")
    _add_limit(result, flow, NAGLE, sender_side)
    _add_limit(result, flow, RECEIVER_APPLICATION, receiver_side)
    is_transfer: bool = flow.bytes >= MIN_TRANSFER_BYTES  # between small messages, as of a person typing, nobody waits
    if is_transfer:
        _add_limit(result, flow, RECEIVE_WINDOW, receiver_side)
        _add_limit(result, flow, SEND_BUFFER, sender_side)
    limit = flow.attribution.limit
    if not is_largest:
        return
    if limit == BOTTLENECK or limit == SLOW_START or limit == ROUND_TRIPS:
        _add_limit(result, flow, limit, "path")
    elif limit == UNDETERMINED:
        _add_limit(result, flow, limit, None)
    elif limit == SENDER_APPLICATION and is_transfer and 2 * application_s < timeline.get_seconds(limit):
        _add_limit(result, flow, limit, sender_side)


def _add_limit(result: ConnectionResult, flow: FlowResult, cause: int, side: str | None) -> None:
    seconds = flow.attribution.timeline.get_seconds(cause)
    if seconds >= MIN_WAIT_S or (cause == flow.attribution.limit and flow.bytes >= MIN_TRANSFER_BYTES):
        _add_intervals(result, flow, cause, cause, side, 0.0)


def _add_intervals(
    result: ConnectionResult, flow: FlowResult, cause: int, other_cause: int, side: str | None, after: float
) -> Evidence:
    """Add one piece of evidence for all intervals of either cause that end after the time `after`."""
    evidence: Evidence = result.add_wait(LIMITS[cause], "transfer", side, after, after, ())
    timeline: Timeline = flow.attribution.timeline
    evidence.flow, evidence.lost_s = flow, timeline.get_seconds(cause)
    if other_cause != cause:
        evidence.lost_s += timeline.get_seconds(other_cause)
    for item in timeline.intervals:
        interval: TimelineInterval = item
        if interval.cause != cause and interval.cause != other_cause:
            continue
        seconds = interval.end - interval.start
        if interval.end <= after:
            evidence.lost_s -= seconds
            continue
        if not evidence.frames:
            evidence.start = interval.start
        evidence.end = interval.end
        is_stall: bool = interval.cause == TIMEOUTS or other_cause == cause
        if not evidence.frames or (is_stall and seconds > evidence.longest_s):
            evidence.frames = (interval.first_frame, interval.last_frame)
            evidence.longest_s = seconds if is_stall else 0.0
    evidence.lost_s = max(0.0, min(evidence.lost_s, evidence.end - evidence.start))
    if cause == PACKET_LOSS or cause == POLICER:
        _cite_events(evidence, flow.track, FAST_RETRANSMIT)
    elif cause == RECEIVE_WINDOW:
        _cite_events(evidence, flow.track, WINDOW_FULL)
    elif cause == RECEIVER_APPLICATION:
        _cite_events(evidence, flow.peer, ZERO_WINDOW)
    return evidence


def _cite_events(evidence: Evidence, flow: Flow, kind: int) -> None:
    """The first packets of `kind` show a limit better than the packets at the ends of its interval."""
    counter = flow.recorder.get_counter(kind)
    if counter is not None:
        evidence.frames = tuple(counter.example_frames[:MAX_EVENT_FRAMES])


def _detect_loss(result: ConnectionResult, flow: FlowResult) -> None:
    """Loss and the timeouts that it causes are one cause, named after the larger. The handshake's are another."""
    timeline: Timeline = flow.attribution.timeline
    sender = flow.track.sender
    loss_s, timeout_s = timeline.get_seconds(PACKET_LOSS), timeline.get_seconds(TIMEOUTS)
    if sender is None or loss_s + timeout_s < MIN_WAIT_S:
        return
    established = max(flow.track.counters.first_data_time if flow.track.syn_frame else 0.0, result.connect_end)
    cause = PACKET_LOSS if loss_s > timeout_s else TIMEOUTS
    evidence: Evidence = _add_intervals(result, flow, cause, PACKET_LOSS + TIMEOUTS - cause, "path", established)
    close_time = flow.peer.progress.close_time
    is_closing_reply: bool = (
        flow.track.counters.first_data_time < close_time <= evidence.start and flow.bytes < MIN_TRANSFER_BYTES
    )
    if evidence.lost_s < MIN_WAIT_S or is_closing_reply:
        result.evidence.pop()
    elif cause == TIMEOUTS and evidence.longest_s >= max(MIN_OUTAGE_S, timeout_s / 4) and sender.max_attempt_count > 1:
        evidence.kind = "outage"


def _detect_reordering(result: ConnectionResult, flow: FlowResult) -> bool:
    """cwnd stays small for far longer than slow start lasts, and nearly every retransmission was spurious."""
    sender, limit = flow.track.sender, flow.attribution.limit
    if sender is None or sender.retransmitted_segments < MIN_REORDERING_RETRANSMISSIONS:
        return False
    lost_count = sender.count_lost_segments()
    if lost_count >= MAX_REORDERING_LOSS_SHARE * sender.retransmitted_segments:
        return False
    if lost_count > MAX_REORDERING_LOSS_RATE * sender.original_segments:
        return False
    if limit != PACKET_LOSS and (limit != SLOW_START or flow.attribution.round_trips <= MAX_SLOW_START_ROUNDS):
        return False
    evidence: Evidence = _add_intervals(result, flow, PACKET_LOSS, SLOW_START, "path", 0.0)
    evidence.cause = "reordering"
    evidence.allow_alternative("sudden delays on the path")
    return True


def detect_lost_messages(result: ConnectionResult, statistics: TransactionStatistics) -> None:
    """Each direction shows only part of the wait for a lost request or response. The transactions show all of it."""
    others, flow_s = [], 0.0
    for item in result.evidence:
        evidence: Evidence = item
        if evidence.cause == "timeouts" or evidence.cause == "packet_loss":
            flow_s += evidence.lost_s
        else:
            others.append(evidence)
    worst = statistics.recovered
    if worst is None or statistics.recovery_s <= flow_s + MIN_WAIT_S or statistics.request_count < MIN_MESSAGE_COUNT:
        return
    result.evidence = others
    frames = (worst.request_frame, worst.response_frame)
    evidence = result.add_wait("timeouts", "messages", "path", result.start, result.end, frames)
    evidence.lost_s, evidence.longest_s = statistics.recovery_s, worst.recovery_s


def _detect_ecn_limit(result: ConnectionResult, flow: FlowResult) -> bool:
    sender, limit = flow.track.sender, flow.attribution.limit
    if sender is None or flow.count_peer_events(ECN_ECHO) < MIN_ECN_REDUCTIONS:
        return False
    episodes = sender.episodes
    if episodes.reduction_count - episodes.loss_episode_count < max(MIN_ECN_REDUCTIONS, episodes.loss_episode_count):
        return False
    link = flow.attribution.link
    is_link_full: bool = link.rate > 0 and link.queued_seconds > MAX_ECN_QUEUE_SHARE * flow.active_seconds
    if limit == RECEIVE_WINDOW or limit == RECEIVER_APPLICATION or is_link_full:
        return False
    evidence: Evidence = _add_intervals(result, flow, limit, limit, "path", 0.0)
    evidence.cause = "ecn_marks"
    _cite_events(evidence, flow.peer, ECN_ECHO)
    evidence.allow_alternative("a full link with a short queue")
    return True


def _detect_application_window(result: ConnectionResult, flow: FlowResult) -> bool:
    """Each flight of a transfer waits for a message from the peer, with TCP's windows open."""
    track: Flow = flow.track
    limit, transactions = flow.attribution.limit, result.transactions
    if limit not in (ROUND_TRIPS, SENDER_APPLICATION, SEND_BUFFER, SLOW_START, UNDETERMINED):
        return False
    if transactions is None or transactions.protocol == HTTP1 or result.base_rtt <= 0:
        return False
    round_count = flow.active_seconds / result.base_rtt
    credit_count = track.progress.credit_count
    if 2 * track.progress.even_credit_count < credit_count:
        return False
    if (
        credit_count < max(MIN_WINDOW_ROUNDS, MIN_CREDIT_SHARE * round_count / 2)
        or flow.bytes < MIN_WINDOW_BYTES * credit_count
    ):
        return False
    start, end = track.counters.first_data_time, track.counters.last_data_time
    evidence: Evidence = result.add_wait(
        "application_window", "transfer", None, start, end, (track.progress.flight_frame,)
    )
    evidence.flow = flow
    evidence.allow_alternative("requests of one size, made one after another")
    return True
