# cython: language_level=3
"""Dispatches one connection's packets: data to its sender, ACKs to the peer's sender, the rest to events."""

from tcpforensics.capture.flags import ABSENT, ACK, AE, CWR, ECE, ECN_CE, FIN, PSH, RST, SYN
from tcpforensics.capture.segment import Segment
from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.common.native import Native
from tcpforensics.common.sentinels import UNSET_SEQ, UNSET_TIME
from tcpforensics.tracking.application import ApplicationTracker
from tcpforensics.tracking.event_kinds import (
    ECN_CWR,
    ECN_ECHO,
    ECN_MARK,
    ICMP_TOO_BIG,
    KEEP_ALIVE,
    RESET,
    WINDOW_UPDATE,
    ZERO_WINDOW,
    ZERO_WINDOW_PROBE,
)
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.flow_progress import IcmpError
from tcpforensics.tracking.handshake import HandshakeTracker
from tcpforensics.tracking.resets import OutOfWindowReset, is_reset_in_window
from tcpforensics.tracking.sender.ack_queue import AckRecord
from tcpforensics.tracking.sender.sender import Sender
from tcpforensics.tracking.timing import MIN_RTO_S, TIMING_ERROR_S, CaptureTimeBase

TSVAL_WRAP_MARGIN = 1 << 16  # ticks from the wraparound of the peer's TSval
LINUX_INITIAL_TTL = 64  # Windows, whose IP ID counter is host-wide, starts at 128
MIN_KEEP_ALIVE_IDLE_S = 0.9  # keep-alive idle times are whole seconds; a retransmission comes earlier


class TrackerSettings(Native):
    """Shared by all connections of one analysis."""

    clock: CaptureTimeBase
    default_window_scale: int  # assumed if the handshake is missing; ABSENT for none
    start_s: float  # before this, only handshakes and sequence numbers are tracked

    def __init__(self) -> None:
        self.clock, self.default_window_scale, self.start_s = CaptureTimeBase(), ABSENT, -UNSET_TIME


class Connection(Native):
    stream: int
    first_flow: Flow  # the direction captured first
    second_flow: Flow
    handshake: HandshakeTracker
    application: ApplicationTracker
    is_reset: bool
    is_active: bool  # has a packet in the selected time range
    settings: TrackerSettings
    _last_was_probe: bool
    _pending_reset: OutOfWindowReset | None

    def __init__(self, stream: int, settings: TrackerSettings) -> None:
        self.stream, self.settings = stream, settings
        self.first_flow, self.second_flow = Flow(2 * stream, settings.clock), Flow(2 * stream + 1, settings.clock)
        self.first_flow.window_scale = self.second_flow.window_scale = settings.default_window_scale
        self.handshake, self.application = HandshakeTracker(), ApplicationTracker(self.first_flow)

    def get_peer(self, flow: Flow) -> Flow:
        return self.second_flow if flow is self.first_flow else self.first_flow

    def is_closed(self) -> bool:
        first, second = self.first_flow, self.second_flow
        return self.is_reset or (0 < first.fin_end <= first.snd_una and 0 < second.fin_end <= second.snd_una)

    def process_segment(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> None:
        if self._try_fast_path(flow, peer, segment, time):
            return
        flags = segment.flags
        if not flow.has_isn:
            flow.set_isn(segment.seq if flags & SYN else segment.seq - 1)
        if not flow.counters.packets:
            flow.uses_timestamps = segment.tsval != ABSENT
            flow.ip_ids.is_likely_linux = flow.uses_timestamps and segment.ttl <= LINUX_INITIAL_TTL
        if flags & ACK and not peer.has_isn and not flags & RST:
            peer.set_isn(segment.ack - 1)
        seq = flow.unwrap_seq(segment.seq)
        if time < self.settings.start_s:
            self._process_before_start(flow, peer, segment, time, seq)
            return
        self.is_active = True
        idle_s = time - max(flow.counters.last_time, peer.counters.last_time) if flow.counters.packets else 0.0
        is_fin_ack: bool = flags & FIN != 0 and _is_ack_with_repeated_fin(flow, peer, segment, seq, idle_s)
        self._count_packet(flow, peer, segment, time)
        self.application.on_control(flow, peer, segment, time)
        if flags & (SYN | RST | ECE | CWR | AE) or segment.ecn == ECN_CE or self.handshake.accurate_ecn:
            self._process_flags(flow, peer, segment, time, seq)
        if flags & RST or not flow.validate_seq(seq):
            return
        segments = flow.count_segments(segment, seq)
        is_probe: bool = segment.payload_len <= 1 and self._detect_probe(flow, peer, segment, time, seq, idle_s)
        if flags & ACK:
            self._process_ack(flow, peer, segment, time, seq, is_probe)
        if (segment.payload_len or flags & FIN) and not (is_probe or is_fin_ack):
            self._process_data(flow, peer, segment, time, seq + (flags & SYN != 0), segments)
        elif seq > flow.snd_max + 1 and flow.sender is not None:  # 1 more may follow a window probe or a FIN
            flow.sender.uncaptured.on_ack_ahead(segment, time, seq)
        if flags & (SYN | FIN) or is_probe or not (segment.payload_len or peer.sender is not None):
            self._record_control(flow, peer, segment, time, seq)
        self._last_was_probe = is_probe

    def on_icmp_error(self, flow: Flow, segment: Segment, time: float) -> None:
        if segment.next_hop_mtu == ABSENT:
            self.application.icmp_error = self.application.icmp_error or IcmpError(segment, time)
            return
        flow.recorder.record_event(ICMP_TOO_BIG, segment.frame, time, 0, segment.next_hop_mtu, 1)
        if flow.min_icmp_mtu <= 0 or 0 < segment.next_hop_mtu < flow.min_icmp_mtu:
            flow.min_icmp_mtu = segment.next_hop_mtu
        if flow.sender is not None:
            flow.sender.on_packet_too_big(segment.next_hop_mtu, flow.counters.ip_header_bytes)

    def finalize_senders(self) -> None:
        reset = self._pending_reset
        if reset is not None and reset.is_obeyed(self.get_peer(reset.flow)):
            self._accept_reset(reset.flow, reset.segment, reset.time)
        if self.application.transactions is not None:
            self.application.transactions.finish_transactions()
        last_packet_time = max(self.first_flow.counters.last_time, self.second_flow.counters.last_time)
        if self.first_flow.sender is not None:
            self.first_flow.sender.finalize_replay(last_packet_time)
        if self.second_flow.sender is not None:
            self.second_flow.sender.finalize_replay(last_packet_time)

    def _try_fast_path(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> bool:
        """Process `segment` if it is the next in-order data (header prediction, RFC 7323 §5.6); else return False."""
        if segment.flags & ~PSH != ACK or segment.payload_len <= 1 or flow.sender is None or segment.ecn == ECN_CE:
            return False
        if segment.seq != flow.get_raw_snd_max() or segment.ack != (peer.isn + peer.snd_una) & MASK32:
            return False
        if segment.window != flow.window or not flow.window or flow.window_in_syn or segment.sack_count:
            return False
        if peer.sender is not None and not peer.sender.acks.try_coalesce(peer.snd_una, time, segment.tsval):
            return False
        self._count_packet(flow, peer, segment, time)
        flow.counters.count_window(flow.get_scaled_window())
        self._last_was_probe = False
        self._process_data(flow, peer, segment, time, flow.snd_max, flow.count_segments(segment, flow.snd_max))
        return True

    def _count_packet(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> None:
        if not segment.tsecr and (peer.tsval + TSVAL_WRAP_MARGIN) & MASK32 > 2 * TSVAL_WRAP_MARGIN:
            segment.tsecr = ABSENT  # some stacks send TSecr 0 when there is no TSval to echo
        reset = self._pending_reset
        if reset is not None and reset.flow is peer and not segment.flags & RST and reset.is_ignored(flow, time):
            self._pending_reset = None
        if time < flow.counters.last_time - 2 * TIMING_ERROR_S:  # across directions, a step looks like reordering
            flow.half_rtt.record_backward_step(flow.counters.last_time, time)
            peer.half_rtt.record_backward_step(flow.counters.last_time, time)
        flow.counters.count_segment(segment, time)
        flow.tsval, flow.ip_ids.ack_was_pending = segment.tsval, peer.snd_max > peer.snd_una

    def _process_before_start(self, flow: Flow, peer: Flow, segment: Segment, time: float, seq: int) -> None:
        if segment.flags & SYN:
            self.handshake.on_syn(flow, peer, segment, time)
            flow.recorder.clear()
        elif segment.flags & ACK and not segment.flags & RST and flow.validate_seq(seq):
            if self.handshake.completion_time == UNSET_TIME:
                self.handshake.on_ack(flow, peer, segment, time)
            flow.snd_max = max(flow.snd_max, seq + segment.payload_len)
            flow.record_window(segment)
            peer.snd_una = max(peer.snd_una, peer.unwrap_seq(segment.ack))

    def _process_flags(self, flow: Flow, peer: Flow, segment: Segment, time: float, seq: int) -> None:
        flags, recorder = segment.flags, flow.recorder
        if flags & RST:
            self._process_reset(flow, peer, segment, time, seq)
            recorder.record_event(RESET, segment.frame, time, seq, 0, 1)
            self._record_control(flow, peer, segment, time, seq)
        elif flags & SYN:
            self.is_reset = False  # a client retries after a refusal, or after resetting an old connection
            self.handshake.on_syn(flow, peer, segment, time)
            if peer.sender is not None and peer.syn_length and flags & ACK and flow.counters.syns == 1:
                _on_fast_open_syn_ack(peer, flow, peer.unwrap_seq(segment.ack))
        else:
            if self.handshake.detect_ecn_echo(flow, peer, segment):
                recorder.record_event(ECN_ECHO, segment.frame, time, seq, segment.payload_len, 1)
            if flags & CWR and self.handshake.classic_ecn:
                recorder.record_event(ECN_CWR, segment.frame, time, seq, segment.payload_len, 1)
        if segment.ecn == ECN_CE:
            recorder.record_event(ECN_MARK, segment.frame, time, seq, segment.payload_len, 1)

    def _process_reset(self, flow: Flow, peer: Flow, segment: Segment, time: float, seq: int) -> None:
        pending = self._pending_reset
        if not is_reset_in_window(flow, peer, segment, seq):
            if pending is None and not self.is_reset:
                self._pending_reset = OutOfWindowReset(flow, segment, time)
            return
        if pending is not None and pending.flow is peer:  # its receiver no longer has the connection
            self._accept_reset(peer, pending.segment, pending.time)
        self._accept_reset(flow, segment, time)
        ack = peer.unwrap_seq(segment.ack)
        is_from_host: bool = segment.ttl == flow.progress.ttl
        if segment.flags & ACK and is_from_host and peer.snd_una < ack <= peer.snd_max:  # it replaces a delayed ACK
            if peer.sender is not None:
                record = self._queue_ack(peer.sender, flow, peer, segment, ack)
                record.time, record.window = time, flow.get_scaled_window()
                record.is_pure = record.same_window = record.updates_ts_recent = record.has_data = False
                peer.sender.on_ack_queued(record)
            peer.snd_una = ack

    def _accept_reset(self, flow: Flow, segment: Segment, time: float) -> None:
        self.is_reset, self._pending_reset = True, None
        self.application.on_reset(flow, self.get_peer(flow), segment, time)

    def _detect_probe(self, flow: Flow, peer: Flow, segment: Segment, time: float, seq: int, idle_s: float) -> bool:
        """Detect a window probe (RFC 9293 §3.8.6.1) or a keep-alive (§3.8.4); the peer's window distinguishes them."""
        if segment.flags & (SYN | FIN):
            return False
        zero_window: bool = peer.has_sent_ack and not peer.window
        if zero_window and seq == flow.snd_una - 1 + segment.payload_len:  # 1 new byte, or empty at SND.UNA - 1
            flow.recorder.record_event(ZERO_WINDOW_PROBE, segment.frame, time, seq, segment.payload_len, 1)
            flow.probe_end = seq + segment.payload_len
            return True
        if seq != flow.snd_max - 1:
            return False
        # A retransmitted last byte is either unacknowledged, or its ACK was lost just before.
        may_be_lost: bool = flow.snd_una < flow.snd_max or (idle_s < MIN_KEEP_ALIVE_IDLE_S and flow.sender is not None)
        if segment.payload_len and may_be_lost and (peer.has_sent_ack or segment.flags & PSH):
            return False
        flow.recorder.record_event(KEEP_ALIVE, segment.frame, time, seq, segment.payload_len, 1)
        return True

    def _process_data(self, flow: Flow, peer: Flow, segment: Segment, time: float, seq: int, segments: int) -> None:
        end = seq + segment.payload_len
        if segment.payload_len:
            flow.data_start, flow.data_end = min(flow.data_start, seq), max(flow.data_end, end)
        if segment.flags & FIN:
            end += 1
            if flow.sender is None and not segment.payload_len and not flow.fin_end and seq <= flow.snd_max:
                flow.fin_end = flow.snd_max = end  # avoids a Sender for most flows without data
                flow.fin_frame, flow.fin_time = segment.frame, time
                flow.progress.record_close(segment.frame, time)
                return
            flow.fin_end = end
        if flow.sender is None:
            flow.sender = self._create_sender(flow, peer, segment.frame, time, seq)
        retransmitted_segments = flow.sender.retransmitted_segments
        repeats_probe: bool = seq + 1 == flow.probe_end == flow.accepted_probe_end and end > flow.probe_end
        flow.sender.on_data(segment, time, seq + repeats_probe, end, segments)
        self.application.on_data(
            flow, peer, segment, time, seq, flow.sender.retransmitted_segments > retransmitted_segments
        )
        flow.snd_max = max(flow.snd_max, end)

    def _process_ack(self, flow: Flow, peer: Flow, segment: Segment, time: float, seq: int, is_probe: bool) -> None:
        ack = peer.unwrap_seq(segment.ack)
        if not peer.validate_seq(ack):
            return
        flags = segment.flags
        if self.handshake.completion_time == UNSET_TIME and not flags & SYN:
            self.handshake.on_ack(flow, peer, segment, time)
        if peer.sender is None and (ack > peer.snd_max + 1 or (segment.sack_count and not peer.counters.packets)):
            peer.sender = self._create_sender(peer, flow, segment.frame, time, ack)
        is_pure: bool = not (segment.payload_len or flags & (SYN | FIN) or is_probe)
        same_window: bool = flow.has_sent_ack and segment.window == flow.window
        is_window_only: bool = is_pure and ack == peer.snd_una and not segment.sack_count
        window = self._process_window(flow, segment, time, ack, is_window_only)
        if segment.payload_len and flow.sender is not None and peer.counters.packets and ack > peer.snd_max:
            flow.sender.uncaptured.on_capture_loss(flow.ip_ids.skipped_count)  # ACKs uncaptured data
        if ack == peer.probe_end and ack > peer.snd_max:
            self._accept_probe(peer, segment.frame, time)
        if peer.sender is not None:
            record = self._queue_ack(peer.sender, flow, peer, segment, ack)
            record.time, record.window, record.same_window = time, window, same_window
            record.is_pure = is_pure and not self._last_was_probe and not (segment.has_mptcp and not segment.sack_count)
            record.updates_ts_recent = seq <= flow.snd_una
            peer.sender.on_ack_queued(record)
        flow.multipath = flow.multipath or segment.has_mptcp
        peer.snd_una = max(peer.snd_una, ack)
        if ack >= peer.snd_max and peer.sender is not None:
            self.application.on_all_acked(
                peer, window >= peer.mss_estimator.mss or (window > 0 and flow.window_scale == ABSENT), time
            )
        if not peer.counters.packets:
            peer.snd_max = max(peer.snd_max, ack)

    def _process_window(self, flow: Flow, segment: Segment, time: float, ack: int, is_window_only: bool) -> int:
        changed: bool = flow.has_sent_ack and segment.window != flow.window
        flow.record_window(segment)
        window = flow.get_scaled_window()
        flow.counters.count_window(window)
        if not window and not segment.flags & (SYN | FIN):
            flow.recorder.record_event(ZERO_WINDOW, segment.frame, time, ack, 0, 1)
        elif changed and is_window_only:
            flow.recorder.record_event(WINDOW_UPDATE, segment.frame, time, ack, 0, 1)
        return window

    def _accept_probe(self, flow: Flow, frame: int, time: float) -> None:
        flow.snd_max = flow.data_end = flow.accepted_probe_end = flow.probe_end
        if flow.sender is not None:
            flow.sender.add_untimed_byte(flow.probe_end, frame, time)

    def _queue_ack(self, sender: Sender, flow: Flow, peer: Flow, segment: Segment, ack: int) -> AckRecord:
        record = sender.acks.push()
        record.frame, record.ack, record.highest_acked_seq, record.block_count = segment.frame, ack, ack, 0
        record.tsval, record.tsecr, record.is_reset = segment.tsval, segment.tsecr, segment.flags & RST != 0
        record.has_data = segment.payload_len > 1 or (segment.payload_len == 1 and segment.flags & PSH != 0)
        record.ece = segment.frame == self.handshake.ecn_echo_frame
        if segment.options_truncated and not segment.sack_count and not segment.flags & SYN:
            sender.classifier.on_sack_truncated()
        for index in range(segment.sack_count):
            left, right = peer.unwrap_seq(segment.get_sack_left(index)), peer.unwrap_seq(segment.get_sack_right(index))
            if left < right and peer.is_seq_in_range(left) and peer.is_seq_in_range(right):
                is_dsack: bool = index == 0 and (right <= ack or _is_within_second_block(peer, segment, left, right))
                flow.counters.dsacks += is_dsack
                sender.acks.push_block(left, right, is_dsack)
                record.block_count += 1
                record.highest_acked_seq = max(record.highest_acked_seq, right)
            else:
                peer.progress.invalid_sack_count += 1
                peer.progress.invalid_sack_frame = peer.progress.invalid_sack_frame or segment.frame
        return record

    def _create_sender(self, flow: Flow, peer: Flow, frame: int, time: float, seq: int) -> Sender:
        saw_syn: bool = flow.counters.syns > 0
        snd_una_known: bool = saw_syn or peer.has_sent_ack
        start = min(flow.snd_una, seq) if snd_una_known and not flow.fin_frame else seq
        if saw_syn or not flow.counters.packets:
            flow.data_start = min(flow.data_start, start)
        sender: Sender = Sender(
            start, time, flow.recorder, peer.recorder, flow.mss_estimator, flow.ip_ids, flow.half_rtt, peer.half_rtt
        )
        sender.snd_una_known = snd_una_known
        sender.scoreboard.first_captured_seq = start if saw_syn else UNSET_SEQ
        sender.classifier.acks_captured = peer.counters.packets > 0
        sender.classifier.sack_enabled = _is_sack_enabled(flow, peer)
        sender.classifier.traits.lacks_options = saw_syn and not (flow.sack_permitted or flow.uses_timestamps)
        sender.window.scale_known = peer.window_scale != ABSENT
        if peer.has_sent_ack and (sender.window.scale_known or not peer.window_in_syn):
            sender.window.update(flow.snd_una, peer.get_scaled_window())
        if self.handshake.rtt:
            sender.rtt.add_sample(self.handshake.rtt, True)
        self.handshake.start_intervals(sender, flow, peer, frame, time)
        if peer.counters.data_packets:
            sender.intervals.on_peer_data(min(peer.counters.first_data_time + flow.half_rtt.get_min_rtt(), time))
            sender.intervals.on_peer_data(min(peer.counters.last_data_time + flow.half_rtt.get_min_rtt(), time))
        if flow.fin_frame:
            sender.add_untimed_byte(flow.fin_end, flow.fin_frame, flow.fin_time)
        return sender

    def _record_control(self, flow: Flow, peer: Flow, segment: Segment, time: float, seq: int) -> None:
        if flow.recorder.packet_tables is not None:
            ack = peer.unwrap_seq(segment.ack) if segment.flags & ACK else 0
            flow.recorder.packet_tables.add_control(segment.frame, time, seq, ack, segment.flags)


def _on_fast_open_syn_ack(flow: Flow, peer: Flow, ack: int) -> None:
    """Handle the SYN-ACK for data sent before option negotiation. Rejected data is not a loss (RFC 7413 §4.2.2)."""
    if ack <= 1:
        flow.sender, flow.snd_max = None, 1
    elif flow.sender is not None:
        flow.sender.window.scale_known = peer.window_scale != ABSENT
        flow.sender.classifier.sack_enabled = _is_sack_enabled(flow, peer)


def _is_ack_with_repeated_fin(flow: Flow, peer: Flow, segment: Segment, seq: int, idle_s: float) -> bool:
    """Return whether `segment` answers the peer: BSD stacks set FIN on every ACK until that FIN is acknowledged."""
    if segment.payload_len or not flow.fin_end or seq + 1 != flow.fin_end or not segment.flags & ACK:
        return False
    if peer.unwrap_seq(segment.ack) > peer.snd_una:
        return True
    follows_data: bool = peer.counters.data_packets > 0 and peer.counters.last_data_time >= flow.counters.last_time
    is_prompt: bool = idle_s < flow.half_rtt.get_min_rtt() + MIN_RTO_S
    return is_prompt and (follows_data or segment.window != flow.window or segment.sack_count > 0)


def _is_within_second_block(flow: Flow, segment: Segment, left: int, right: int) -> bool:
    """RFC 2883 §4: a DSACK above the cumulative ACK lies inside the block that follows it."""
    if segment.sack_count < 2:
        return False
    return flow.unwrap_seq(segment.get_sack_left(1)) <= left and right <= flow.unwrap_seq(segment.get_sack_right(1))


def _is_sack_enabled(flow: Flow, peer: Flow) -> bool:
    """Without both SYNs, infer SACK from timestamps until a block is seen: stacks default to both or neither."""
    if flow.syn_frame and peer.syn_frame:
        return flow.sack_permitted and peer.sack_permitted
    return flow.uses_timestamps or peer.uses_timestamps
