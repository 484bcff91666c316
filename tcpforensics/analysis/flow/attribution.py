# cython: language_level=3
"""Attributes every instant of a flow to one cause."""

from tcpforensics.analysis.flow.bottleneck_estimator import BottleneckEstimator
from tcpforensics.analysis.flow.causes import (
    BLACK_HOLE,
    BOTTLENECK,
    CONNECTION_FAILED,
    IDLE,
    NAGLE,
    NEAR_HOST_RTT_SHARE,
    PACKET_LOSS,
    POLICER,
    RECEIVE_WINDOW,
    RECEIVER_APPLICATION,
    ROUND_TRIPS,
    SEND_BUFFER,
    SENDER_APPLICATION,
    TIMEOUTS,
    UNDETERMINED,
)
from tcpforensics.analysis.flow.interval_sample import IntervalSample
from tcpforensics.analysis.flow.policer_detector import PolicerDetector
from tcpforensics.analysis.flow.round_limit_classifier import RoundLimitClassifier
from tcpforensics.analysis.flow.timeline import Timeline
from tcpforensics.capture.flags import ABSENT
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.event_kinds import RTO_RETRANSMIT, UNKNOWN_RETRANSMIT
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.sender.intervals import SenderInterval
from tcpforensics.tracking.sender.sender import Sender
from tcpforensics.tracking.sender_states import (
    AWAITING_APPLICATION,
    AWAITING_DELAYED_ACK,
    AWAITING_LOST_ACK,
    AWAITING_PEER,
    AWAITING_TIMER,
    AWAITING_WINDOW,
    CONNECTING,
    RECEIVING,
    SENDING,
)

MAX_PAUSE_S = 5.0  # a longer pause without a pending request is idle time, not a slow application
MIN_KEEP_ALIVE_PAUSE_S = 1.0  # the shortest idle timeouts and heartbeat periods in use
MAX_KEEP_ALIVE_BYTES = 128  # a heartbeat, or HTTP/2's GOAWAY and TLS's close_notify
MIN_TRANSFER_TO_KEEP_ALIVE_RATIO = 100  # of bytes; in a flow of only small messages, each is part of the work
MAX_SEGMENTS_PER_ACK = 10  # with no pure ACK at all; RFC 5681 §4.2 asks for one ACK in two segments
MIN_SEGMENTS_WITHOUT_ACKS = 50  # more than one flight that a single response may acknowledge
MAX_LOCAL_ACK_DELAY_S = 0.002  # an ACK this soon comes from the capturing host or its neighbour
MAX_RTT_S = 0.8  # a satellite path
LARGE_SEGMENT_BYTES = 1000  # no working path drops smaller packets because of their size
BLACK_HOLE_TIMEOUTS = 2  # a single timeout may be an ordinary tail loss
MAX_FIRST_FLIGHT_SEGMENTS = 12  # an initial window (RFC 6928) and a tail loss probe


class Attribution(Native):
    timeline: Timeline
    link: BottleneckEstimator
    policer: PolicerDetector | None
    limit: int
    first_intervals: list[SenderInterval]  # the first batch, for detailed analysis of reported flows
    sample: IntervalSample | None  # of the whole flow; None if `first_intervals` is all of it
    are_acks_missing: bool  # the capture holds the peer's data, but not its pure ACKs
    is_mostly_missed: bool  # the capture holds under half of the delivered bytes
    are_coalesced_frames_dropped: bool
    round_trips: int
    transaction_count: int
    peak_rate: float  # highest delivery rate of one round
    server_seconds: float
    client_seconds: float
    idle_seconds: float
    zero_window_seconds: float
    recovery_seconds: float
    nagle_stalls: int

    _is_server: bool
    _classifier: RoundLimitClassifier | None

    def __init__(self, is_server: bool) -> None:
        self._is_server = is_server
        self.timeline, self.link, self.first_intervals = Timeline(), BottleneckEstimator(), []

    def consume_intervals(self, flow: Flow, peer: Flow) -> None:
        """Classify the sender intervals completed since the last call."""
        sender = flow.sender
        if sender is None:
            return
        intervals = sender.intervals.pop_batch()
        self._store_intervals(intervals)
        classifier = self._prepare_classifier(flow, peer, sender)
        self.link.update_estimate(intervals)
        classifier.count_window_use(intervals)
        bidirectional: bool = flow.counters.data_packets > 0 and peer.counters.packets > 0
        rtt_unknown: bool = flow.half_rtt.min_rtt == UNSET_TIME and peer.half_rtt.min_rtt < MAX_LOCAL_ACK_DELAY_S
        for index in range(len(intervals)):
            interval: SenderInterval = intervals[index]
            if interval.kind == SENDING:
                self._count_round(interval)
                cause = classifier.classify_round(intervals, index) if bidirectional else UNDETERMINED
            else:
                classifier.record_wait(intervals, index)
                is_reader: bool = classifier.is_waiting_for_reader(intervals, index)
                cause = RECEIVER_APPLICATION if is_reader else self._classify_wait(intervals, index)
            if rtt_unknown and _may_be_ack_wait(cause, interval):
                cause = UNDETERMINED
            self.timeline.add(cause, interval)

    def finalize_causes(self, flow: Flow, peer: Flow) -> None:
        self.consume_intervals(flow, peer)
        sender, failed = flow.sender, _has_failed(flow, peer)
        if failed:
            self._attribute_whole_flow(flow, peer, CONNECTION_FAILED)
        elif sender is not None:
            self._apply_flow_causes(flow, peer, sender)
        self.limit = CONNECTION_FAILED if failed else self.timeline.find_dominant_cause()

    def has_delay_based_growth(self) -> bool:
        return self._classifier is not None and self._classifier.has_delay_based_growth()

    def _store_intervals(self, intervals: list[SenderInterval]) -> None:
        if not self.first_intervals:
            self.first_intervals = intervals
            return
        if self.sample is None:
            self.sample = IntervalSample()
            self.sample.add_batch(self.first_intervals)
        self.sample.add_batch(intervals)

    def _apply_flow_causes(self, flow: Flow, peer: Flow, sender: Sender) -> None:
        """Reassign time by the evidence that only the whole flow gives."""
        coalesced_frames = sender.intervals.coalesced_frames
        self.are_acks_missing = _are_acks_missing(flow, peer, sender)
        self.is_mostly_missed = flow.counters.data_packets > 0 and 2 * sender.missed_bytes > flow.count_payload_bytes()
        if self.are_acks_missing or self.is_mostly_missed:
            self._discard_inferences()
        elif _is_black_hole(flow, sender):
            self.timeline.reassign_cause(TIMEOUTS, BLACK_HOLE)
        elif coalesced_frames is not None and coalesced_frames.is_always_dropped():
            self.are_coalesced_frames_dropped = True
            self.timeline.reassign_cause(TIMEOUTS, BLACK_HOLE)
            self.timeline.reassign_cause(PACKET_LOSS, BLACK_HOLE)
        elif sender.losses.count and not self._is_mostly_queued():
            self._detect_policer(sender)

    def _discard_inferences(self) -> None:
        """Keep only zero windows: every other cause is inferred from packets that the capture mostly lacks."""
        self.peak_rate, self.link.rate, self.link.is_exact, self.link.queued_seconds = 0.0, 0.0, False, 0.0
        for cause in range(UNDETERMINED):
            if cause != RECEIVER_APPLICATION or not self.zero_window_seconds:
                self.timeline.reassign_cause(cause, UNDETERMINED)

    def _prepare_classifier(self, flow: Flow, peer: Flow, sender: Sender) -> RoundLimitClassifier:
        link = self.link
        link.base_rtt, link.mss = flow.half_rtt.get_min_rtt() + peer.half_rtt.get_min_rtt(), flow.mss_estimator.mss
        link.clock_resolution = flow.half_rtt.get_resolution()
        is_near_sender: bool = flow.half_rtt.min_rtt < NEAR_HOST_RTT_SHARE * link.base_rtt
        link.upstream_queue_unobservable = not (sender.clock.is_confirmed or is_near_sender)
        if link.upstream_queue_unobservable:
            link.detect_upstream_queue(sender.episodes.stored)
        if self._classifier is None:
            self._classifier = RoundLimitClassifier(link, sender.window)
            self._classifier.has_initial_cwnd = flow.counters.syns > 0
        self._classifier.ecn_only = sender.episodes.loss_episode_count == 0
        self._classifier.loss_rate = sender.compute_loss_rate()
        return self._classifier

    def _count_round(self, interval: SenderInterval) -> None:
        seconds = interval.end - interval.start
        self.round_trips += 1
        self.transaction_count += interval.in_transaction and interval.drained
        if interval.in_recovery:
            self.recovery_seconds += seconds
        elif seconds > self.link.base_rtt / 2 and seconds > 0:
            self.peak_rate = max(self.peak_rate, interval.delivered_bytes / seconds)

    def _classify_wait(self, intervals: list[SenderInterval], index: int) -> int:
        interval: SenderInterval = intervals[index]
        kind, seconds = interval.kind, interval.end - interval.start
        if kind == AWAITING_TIMER:
            return TIMEOUTS
        if kind == CONNECTING:
            return ROUND_TRIPS
        if kind == AWAITING_WINDOW:
            self.zero_window_seconds += 0.0 if interval.rwnd else seconds
            return RECEIVE_WINDOW if _is_window_restored(intervals, index) else RECEIVER_APPLICATION
        if kind == AWAITING_DELAYED_ACK:
            self.nagle_stalls += 1
            return NAGLE
        if kind == RECEIVING or kind == AWAITING_LOST_ACK:
            return IDLE
        if seconds > MIN_KEEP_ALIVE_PAUSE_S and self._precedes_keep_alive(intervals, index):
            self.idle_seconds += seconds
            return IDLE
        return self._classify_pause(interval, seconds)

    def _precedes_keep_alive(self, intervals: list[SenderInterval], index: int) -> bool:
        """Return whether an unrequested heartbeat or closing message ends the pause, after a real transfer."""
        pause: SenderInterval = intervals[index]
        if pause.kind != AWAITING_APPLICATION or pause.in_transaction or index + 1 == len(intervals):
            return False
        following: SenderInterval = intervals[index + 1]
        min_delivered_bytes = MIN_TRANSFER_TO_KEEP_ALIVE_RATIO * MAX_KEEP_ALIVE_BYTES
        return following.sent_bytes <= MAX_KEEP_ALIVE_BYTES and self.timeline.get_delivered() >= min_delivered_bytes

    def _classify_pause(self, interval: SenderInterval, seconds: float) -> int:
        """Classify an application pause. Any server response delay is a limit; client think time may be idle."""
        is_local: bool = interval.kind == AWAITING_APPLICATION
        by_server: bool = self._is_server == is_local
        is_requested: bool = interval.in_transaction or interval.kind == AWAITING_PEER
        if seconds > MAX_PAUSE_S and not (by_server and is_requested):
            self.idle_seconds += seconds
            return IDLE
        if is_requested and by_server:
            self.server_seconds += seconds
        elif is_requested:
            self.client_seconds += seconds
        return SENDER_APPLICATION if is_local or by_server else IDLE

    def _is_mostly_queued(self) -> bool:
        sending_s = self.timeline.get_active_seconds() - self.timeline.get_seconds(TIMEOUTS)
        return 2 * self.link.queued_seconds > sending_s

    def _attribute_whole_flow(self, flow: Flow, peer: Flow, cause: int) -> None:
        interval: SenderInterval = SenderInterval()
        interval.start, interval.end = flow.counters.first_time, max(flow.counters.last_time, peer.counters.last_time)
        interval.first_frame, interval.last_frame = flow.syn_frame, flow.last_syn_frame
        self.timeline = Timeline()
        self.timeline.add(cause, interval)

    def _detect_policer(self, sender: Sender) -> None:
        timeline: Timeline = self.timeline
        policer: PolicerDetector = PolicerDetector(sender.losses, self.link)
        application_s = timeline.get_seconds(SENDER_APPLICATION) + timeline.get_seconds(RECEIVER_APPLICATION)
        app_limited: bool = 2 * (application_s + timeline.get_seconds(ROUND_TRIPS)) > timeline.get_active_seconds()
        if policer.detect_policing(sender, self.peak_rate, app_limited):
            self.policer = policer
            timeline.reassign_cause(PACKET_LOSS, POLICER)
            timeline.reassign_cause(TIMEOUTS, POLICER)
            timeline.reassign_cause(BOTTLENECK, POLICER)


def _may_be_ack_wait(cause: int, interval: SenderInterval) -> bool:
    """Return whether `interval` may be a wait for ACKs, which resembles a pause at the receiver without an RTT."""
    return (cause == SENDER_APPLICATION or cause == SEND_BUFFER) and interval.end - interval.start < MAX_RTT_S


def _is_window_restored(intervals: list[SenderInterval], index: int) -> bool:
    """Return whether the ACK of a full window offered as much again: the reader keeps up, but the window is under
    one MSS, so the sender waits for its override timer (RFC 9293 §3.8.6.2.1)."""
    before: SenderInterval = intervals[max(0, index - 1)]
    wait: SenderInterval = intervals[index]
    return before.kind == SENDING and 0 < before.rwnd <= min(wait.rwnd, 2 * before.delivered_bytes)


def _are_acks_missing(flow: Flow, peer: Flow, sender: Sender) -> bool:
    if peer.counters.pure_acks > 1 or not peer.counters.data_packets:  # one completes the handshake
        return False
    min_segments = max(MIN_SEGMENTS_WITHOUT_ACKS, MAX_SEGMENTS_PER_ACK * peer.counters.packets)
    return flow.counters.data_packets - sender.retransmitted_segments > min_segments


def _has_failed(flow: Flow, peer: Flow) -> bool:
    """Return whether the SYN of `flow` was refused or unanswered: it sent no ACK, and no SYN-ACK was captured."""
    return flow.counters.syns > 0 and not flow.has_sent_ack and not peer.counters.syns and flow.counters.acks == 0


def _is_black_hole(flow: Flow, sender: Sender) -> bool:
    """Return whether large segments time out repeatedly, and none of their size was delivered (RFC 2923 §2.1)."""
    timeouts, payload = flow.recorder.count_segments(RTO_RETRANSMIT), sender.max_timed_out_payload
    if timeouts < BLACK_HOLE_TIMEOUTS and flow.min_icmp_mtu == ABSENT:
        return False
    if payload < LARGE_SEGMENT_BYTES or sender.max_delivered_payload >= payload:
        return False
    if sender.max_delivered_payload or (flow.counters.syns and sender.classifier.acks_captured):
        return True
    # Without packets from the peer, the path may be down; but a capture rarely starts exactly at an outage.
    is_first_flight: bool = 1 < sender.original_segments <= MAX_FIRST_FLIGHT_SEGMENTS and not flow.fin_end
    return is_first_flight and flow.recorder.count_segments(UNKNOWN_RETRANSMIT) <= 1 and timeouts > BLACK_HOLE_TIMEOUTS
