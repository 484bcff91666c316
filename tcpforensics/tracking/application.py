# cython: language_level=3
"""Follows a connection as its applications see it: transactions, stalls and how it ended."""

from tcpforensics.capture.flags import ACK, FIN, RST, SYN
from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.protocols.message_types import HTTP_REQUEST, HTTP_RESPONSE, TLS_CLIENT_HELLO
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.flow_progress import IcmpError, Reset
from tcpforensics.tracking.transaction_tracker import TransactionTracker

MAX_REORDERING_S = 0.05  # data this soon after a reset may have been sent before it
MAX_CONTRADICTION_S = 2.0  # later data may come from a scanner, or belong to another connection
MIN_CREDIT_GAP_S = 0.001  # segments that are closer belong to one burst
MAX_CREDIT_DELAY_S = 0.02  # for an application to read a message and write again


class ApplicationTracker(Native):
    transactions: TransactionTracker | None  # from the first data on
    keeps_transactions: bool
    reset: Reset | None
    icmp_error: IcmpError | None
    challenge_ack_frame: int  # an ACK of another sequence space that answered the SYN (RFC 9293 §3.5.1)
    name: str | None  # of the server, from DNS
    lookup_s: float  # of the DNS lookup that the connect waited for
    first_port: int
    second_port: int
    _first_flow: Flow

    def __init__(self, first_flow: Flow) -> None:
        self._first_flow = first_flow

    def is_client(self, flow: Flow, peer: Flow) -> bool:
        """Decide by the first data's protocol or the handshake, or else take the lower port for the server's."""
        if self.transactions is not None:
            return self.transactions.client is flow
        return not is_server_side(flow, peer, flow is self._first_flow, self.first_port < self.second_port)

    def on_data(self, flow: Flow, peer: Flow, segment: Segment, time: float, seq: int, is_retransmission: bool) -> None:
        """Call before `flow.snd_max` advances."""
        end = seq + segment.payload_len
        if segment.flags & FIN:
            flow.progress.record_close(segment.frame, time)
        if seq > flow.snd_max:
            flow.progress.record_gap(segment.frame, time, flow.snd_max, seq, flow.snd_una)
        if not segment.payload_len:
            return
        if self.transactions is None:
            self.transactions = self._create_tracker(flow, peer, segment)
        if end <= flow.snd_max:
            if is_retransmission:
                flow.progress.record_retransmission(segment.frame, time, flow.snd_una)
            self.transactions.on_retransmission(flow, time, end > flow.snd_una and flow.progress.gap_frame > 0)
            return
        follows_loss: bool = is_retransmission or seq > flow.snd_max or seq == flow.progress.gap_seq
        self.transactions.on_data(flow, segment, time, end - flow.snd_max, follows_loss)
        if flow.progress.drain_time or not flow.progress.flight_frame:
            flow.progress.begin_flight(segment.frame, time, _get_idle_time(flow, peer, time))
        if time - flow.progress.new_data_time > MIN_CREDIT_GAP_S:
            self._count_credit(flow, peer, time)
        flow.progress.new_data_time = time
        if end - flow.snd_una == peer.window:
            flow.progress.unscaled_window_count += 1
            flow.progress.unscaled_window_frame = flow.progress.unscaled_window_frame or segment.frame

    def on_all_acked(self, flow: Flow, is_window_open: bool, time: float) -> None:
        """Take an ACK of all that `flow` has sent."""
        if not is_window_open:
            flow.progress.drain_time = 0.0
        elif not flow.progress.drain_time:
            flow.progress.drain_time = time
        if self.transactions is not None and self.transactions.client is flow:
            self.transactions.on_request_acked(time)

    def on_reset(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> None:
        if self.reset is None:
            reset: Reset = Reset(segment, time)
            reset.is_from_first, reset.host_ttl = flow is self._first_flow, flow.progress.ttl
            reset.host_packets = flow.counters.packets - flow.counters.resets
            reset.follows_fin = flow.progress.close_frame > 0 or peer.progress.close_frame > 0
            reset.silence_s = time - peer.counters.last_data_time
            is_current: bool = segment.flags & ACK != 0 and peer.unwrap_seq(segment.ack) == peer.data_end
            reset.answers_data = is_current and peer.data_end > peer.snd_una
            reset.outstanding_bytes = max(0, flow.data_end - flow.snd_una) + max(0, peer.data_end - peer.snd_una)
            self.reset = reset
        flow.progress.record_close(segment.frame, time)

    def on_control(self, flow: Flow, peer: Flow, segment: Segment, time: float) -> None:
        """Take any segment that header prediction did not."""
        if segment.flags & RST:
            return
        flow.progress.ttl = segment.ttl
        if segment.flags & SYN:
            flow.progress.syn_window = segment.window
            if self.reset is not None and not segment.flags & ACK:  # the client tries again
                self.reset = None
                flow.progress.close_frame = peer.progress.close_frame = 0
                flow.progress.close_time = peer.progress.close_time = 0.0
        elif segment.payload_len <= 1 and flow.sender is not None:
            seq = flow.unwrap_seq(segment.seq)
            if seq == flow.snd_max - 1 and flow.snd_una == flow.snd_max and not flow.fin_end:
                flow.progress.record_keep_alive(segment.frame, time, peer.counters.last_time)
            elif (
                not segment.payload_len and seq > flow.snd_max + 1 and flow.is_seq_in_range(seq)
            ):  # a pure ACK reveals data lost upstream
                flow.progress.record_gap(segment.frame, time, flow.snd_max, seq, flow.snd_una)
        if self.reset is not None and self.reset.is_from_first == (flow is self._first_flow):
            is_new: bool = flow.unwrap_seq(segment.seq) + segment.payload_len > flow.snd_max and segment.payload_len > 0
            self.reset.is_contradicted |= is_new and MAX_REORDERING_S < time - self.reset.time < MAX_CONTRADICTION_S
        is_syn_pending: bool = peer.syn_frame > 0 and not flow.syn_frame and peer.counters.packets == peer.counters.syns
        if is_syn_pending and segment.flags == ACK and peer.unwrap_seq(segment.ack) != 1 + peer.syn_length:
            self.challenge_ack_frame = self.challenge_ack_frame or segment.frame

    def _count_credit(self, flow: Flow, peer: Flow, time: float) -> None:
        """Count a resumption that comes as soon as a message from the peer can have reached the sender."""
        delay = time - peer.progress.new_data_time - flow.half_rtt.get_min_rtt()
        gap = time - flow.progress.new_data_time
        if (
            peer.progress.new_data_time
            and delay < MAX_CREDIT_DELAY_S
            and 4 * gap > flow.half_rtt.get_min_rtt() + peer.half_rtt.get_min_rtt()
        ):
            flow.progress.record_credit(flow.snd_max)

    def _create_tracker(self, flow: Flow, peer: Flow, segment: Segment) -> TransactionTracker:
        is_client = self.is_client(flow, peer)
        if not flow.syn_frame and not peer.syn_frame and segment.message_type:
            is_request: bool = segment.message_type == HTTP_REQUEST or segment.message_type == TLS_CLIENT_HELLO
            is_client = is_request or (is_client and segment.message_type != HTTP_RESPONSE)
        client: Flow = flow if is_client else peer
        server: Flow = peer if is_client else flow
        port = self.second_port if client is self._first_flow else self.first_port
        connect_time = server.last_syn_time + client.half_rtt.get_min_rtt() if server.syn_frame else -1.0
        tracker: TransactionTracker = TransactionTracker(client, server, port, connect_time)
        tracker.all_transactions = [] if self.keeps_transactions else None
        return tracker


def is_server_side(flow: Flow, peer: Flow, is_first: bool, is_first_port_lower: bool) -> bool:
    """Return whether `flow` is the server side, by the handshake or, without one, by the lower port."""
    if flow.syn_frame and (not peer.syn_frame or (flow.syn_flags ^ peer.syn_flags) & ACK):
        return flow.syn_flags & ACK != 0
    if peer.syn_frame and not flow.syn_frame:
        return not peer.syn_flags & ACK
    return is_first_port_lower == is_first


def _get_idle_time(flow: Flow, peer: Flow, time: float) -> float:
    latest = max(flow.progress.new_data_time, peer.progress.new_data_time, flow.last_syn_time, peer.last_syn_time)
    return time - latest if latest else 0.0
