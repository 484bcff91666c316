# cython: language_level=3
"""Splits a connection's data into requests and responses: by HTTP/1 messages, by TLS records, or else by turns."""

from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.protocols.message_types import (
    HTTP2_PREFACE,
    HTTP_REQUEST,
    HTTP_RESPONSE,
    RECOGNIZED_BYTES,
    SSH_BANNER,
    TLS_CLIENT_HELLO,
)
from tcpforensics.protocols.recognizer import parse_status
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.tls_session import TlsSession
from tcpforensics.tracking.transaction import Pauses, Transaction, TransactionStatistics
from tcpforensics.tracking.transaction_kinds import (
    GREETING,
    HTTP1,
    HTTP2,
    HTTPS_PORT,
    REQUEST,
    SSH,
    TLS_HELLO,
    UNKNOWN_PROTOCOL,
    UPGRADED,
)

SSH_PORT = 22
MIN_HELLO_BYTES = 100
MAX_ACK_DELAY_S = 0.2  # the longest usual delayed-ACK timeout; RFC 9293 §3.8.6.3 allows 0.5 s
MIN_PAUSE_S = 0.03  # above the scheduling delay of a busy host
MAX_THINK_TIME_S = 0.03  # a program that asks again sooner was waiting for the response
MIN_PUSH_PAUSE_S = 1.0  # after a short response, so that what follows is no part of it
MAX_PUSH_BYTES = 1400
MAX_PIPELINED_REQUESTS = 256
SWITCHING_PROTOCOLS = 101
MIN_FINAL_STATUS = 200
# OpenSSL sends two session tickets of about one size, back to back.
MIN_TICKET_BYTES = 70
MAX_TICKET_BYTES = 700
MAX_TICKET_DIFFERENCE = 32
MAX_TICKETS = 2
# HTTP/2 frames in TLS records: a SETTINGS ACK is 31 bytes in TLS 1.3 and 38 in TLS 1.2, and a PING 8 more.
SETTINGS_ACK_BYTES = 31
TLS_1_2_EXTRA_BYTES = 7
MAX_CONTROL_FRAME_BYTES = 46
MIN_SETTINGS_BYTES = 40
MAX_SETTINGS_BYTES = 110  # the server's SETTINGS, WINDOW_UPDATE and SETTINGS ACK together
CLEAR_CONTROL_FRAME_BYTES = 17


class TransactionTracker(Native):
    client: Flow
    protocol: int
    tls: TlsSession | None
    current: Transaction | None
    statistics: TransactionStatistics
    all_transactions: list[Transaction] | None  # kept only on request
    first_request_head: bytes | None
    first_request_frame: int
    has_handshake: bool
    has_server_push: bool  # the server has sent a message that nothing asked for
    idle_s: float  # from the previous response to the latest request
    _server: Flow
    _server_port: int
    _previous: Transaction | None  # its response may still be crossing the current request
    _pipelined: list[Transaction] | None
    _connect_time: float  # negative if the handshake was not captured
    _has_data: bool
    _server_segments: int  # of application data, counted until the session tickets are identified
    _ticket_bytes: int  # of the latest session ticket

    def __init__(self, client: Flow, server: Flow, server_port: int, connect_time: float) -> None:
        self.client, self._server, self._server_port, self._connect_time = client, server, server_port, connect_time
        self.statistics, self.has_handshake = TransactionStatistics(), connect_time >= 0
        self.protocol = SSH if server_port == SSH_PORT else UNKNOWN_PROTOCOL

    def on_data(self, flow: Flow, segment: Segment, time: float, length: int, follows_loss: bool) -> None:
        """Take `length` new bytes. With `follows_loss`, their first transmission or an earlier segment was lost."""
        if segment.message_type or not self._has_data:
            self._detect_protocol(flow, segment, time)
        if flow is self.client:
            self._on_client_data(segment, time, length, follows_loss)
        else:
            self._on_server_data(segment, time, length, follows_loss)

    def on_retransmission(self, flow: Flow, time: float, fills_gap: bool) -> None:
        transaction = self.current
        if transaction is None:
            return
        if flow is not self.client:
            if fills_gap and transaction.response_frame:
                transaction.response_end = max(transaction.response_end, time)
        elif not transaction.response_frame and not transaction.ack_time:
            transaction.retransmit_time = time

    def on_request_acked(self, time: float) -> None:
        if self.current is not None and not self.current.ack_time and not self.current.response_frame:
            self.current.ack_time = time

    def finish_transactions(self) -> None:
        """Add the open transactions to the statistics. `current` remains the last one."""
        self._complete_previous()
        if self.current is not None:
            self._complete_transaction(self.current)
        for transaction in self._pipelined or ():
            self._complete_transaction(transaction)

    def _detect_protocol(self, flow: Flow, segment: Segment, time: float) -> None:
        is_first: bool = not self._has_data and self.has_handshake
        message_type, self._has_data = segment.message_type, True
        if flow is not self.client or self.tls is not None:
            return
        looks_like_hello: bool = not segment.captured_len and segment.payload_len >= MIN_HELLO_BYTES
        if message_type == TLS_CLIENT_HELLO or (is_first and looks_like_hello and self._server_port == HTTPS_PORT):
            self.tls, self.protocol = TlsSession(segment, time), UNKNOWN_PROTOCOL
            self._begin_transaction(TLS_HELLO, segment, time)
        elif self.protocol == UNKNOWN_PROTOCOL and message_type == HTTP_REQUEST:
            self.protocol, self.first_request_head = HTTP1, segment.payload_prefix
        elif self.protocol == UNKNOWN_PROTOCOL and (message_type == HTTP2_PREFACE or message_type == SSH_BANNER):
            self.protocol = HTTP2 if message_type == HTTP2_PREFACE else SSH

    def _on_client_data(self, segment: Segment, time: float, length: int, follows_loss: bool) -> None:
        kind = REQUEST
        if self.tls is not None:
            was_established: bool = self.tls.is_established
            data_length: int = self.tls.count_client_data(segment, time)
            if not data_length:
                if was_established or self.tls.alert_frame:
                    return
                if self.tls.is_established:
                    self._add_handshake_pause(segment, time, follows_loss)
                    return
                kind = TLS_HELLO
            else:
                length = min(length, data_length)
            if self._is_settings_ack(length):
                self.protocol = HTTP2
                if self.current is not None and 0 < self.current.response_bytes <= MAX_CONTROL_FRAME_BYTES:
                    self.current.retract_response()  # it was the server's own SETTINGS ACK
        if self._is_control_frame(length):
            return
        transaction = self._select_request(kind, segment, time)
        if transaction.request_bytes and not follows_loss:
            pause = _measure_pause(self.client, self._server, transaction.request_end, time)
            if pause and not transaction.response_frame:
                if transaction.client_pauses is None:
                    transaction.client_pauses = Pauses()
                transaction.client_pauses.add_pause(pause, time, segment.frame, transaction.request_bytes)
        transaction.request_bytes += length
        if not transaction.response_frame:
            transaction.request_end, transaction.request_end_frame, transaction.ack_time = time, segment.frame, 0.0

    def _select_request(self, kind: int, segment: Segment, time: float) -> Transaction:
        """Return the transaction that the client's `segment` continues or begins."""
        transaction = self.current
        if transaction is None or transaction.kind != kind:
            return self._begin_transaction(kind, segment, time)
        if self.protocol == HTTP1 and segment.captured_len >= RECOGNIZED_BYTES:
            if segment.message_type != HTTP_REQUEST:
                return self._pipelined[len(self._pipelined) - 1] if self._pipelined else transaction
            if not transaction.response_frame or self._pipelined:
                self._pipelined = self._pipelined or []
                if len(self._pipelined) < MAX_PIPELINED_REQUESTS:
                    self._pipelined.append(self._create_transaction(kind, segment, time))
                return self._pipelined[len(self._pipelined) - 1]
        return self._begin_transaction(kind, segment, time) if transaction.response_frame else transaction

    def _on_server_data(self, segment: Segment, time: float, length: int, follows_loss: bool) -> None:
        transaction = self.current
        if self.tls is not None:
            was_established: bool = self.tls.is_established
            if not self.tls.count_server_data(segment, time):
                if was_established or transaction is None or transaction.kind != TLS_HELLO:
                    return
            elif self.tls.may_send_tickets and transaction and self._is_ticket(self.tls, transaction, segment, time):
                return
        if self._is_control_frame(length):
            return
        if transaction is None or (
            transaction.kind == TLS_HELLO and self.tls is not None and self.tls.end < time and self.tls.is_established
        ):
            transaction = self._begin_greeting(segment, time)
        status = 0
        if self.protocol == HTTP1 and segment.message_type == HTTP_RESPONSE and segment.payload_prefix is not None:
            status = parse_status(segment.payload_prefix)
            if status == SWITCHING_PROTOCOLS:
                self.protocol = UPGRADED
            elif 0 < status < MIN_FINAL_STATUS:
                return
            if transaction.response_frame and self._pipelined:
                transaction = self._make_current(self._pipelined.pop(0))
        if transaction.response_frame:
            self._continue_response(transaction, segment, time, length, follows_loss)
        elif transaction.request_bytes and self.client.unwrap_seq(segment.ack) <= transaction.request_seq:
            if self._previous is not None and self._previous.response_frame:  # sent before the request arrived
                self._continue_response(self._previous, segment, time, length, True)
        else:
            transaction.status, transaction.response_head = status, segment.payload_prefix if status else None
            transaction.response_frame, transaction.response_bytes = segment.frame, length
            transaction.response_start = transaction.response_end = time
            transaction.server_s = 0.0 if follows_loss else self._compute_server_time(transaction, time)
            if follows_loss or transaction.retransmit_time:
                wait = time - transaction.request_end - self._server.half_rtt.get_min_rtt()
                transaction.recovery_s = max(0.0, wait - transaction.server_s)

    def _continue_response(
        self, transaction: Transaction, segment: Segment, time: float, length: int, follows_loss: bool
    ) -> None:
        pause = 0.0 if follows_loss else _measure_pause(self._server, self.client, transaction.response_end, time)
        if pause:
            if transaction.server_pauses is None:
                transaction.server_pauses = Pauses()
            self.has_server_push |= pause >= MIN_PUSH_PAUSE_S and transaction.response_bytes < MAX_PUSH_BYTES
            transaction.server_pauses.add_pause(pause, time, segment.frame, transaction.response_bytes)
        transaction.response_bytes += length
        transaction.response_end = time

    def _compute_server_time(self, transaction: Transaction, time: float) -> float:
        """The server had the request no earlier than a delayed ACK's timeout before it acknowledged it."""
        arrival = transaction.get_delivery_time() + self._server.half_rtt.get_min_rtt()
        transaction.is_confirmed = 0 < transaction.ack_time < time
        if transaction.is_confirmed:
            arrival = max(arrival, transaction.ack_time - MAX_ACK_DELAY_S)
        elif transaction.retransmit_time:
            return 0.0
        return max(0.0, time - arrival)

    def _add_handshake_pause(self, segment: Segment, time: float, follows_loss: bool) -> None:
        """Record how long the client took to verify the server's certificate."""
        hello = self.current
        if hello is None or not hello.response_frame or follows_loss or not self._server.progress.drain_time:
            return
        pause = time - max(self._server.progress.drain_time, hello.response_end + self.client.half_rtt.get_min_rtt())
        if pause >= MIN_PAUSE_S:
            hello.client_pauses = Pauses()
            hello.client_pauses.add_pause(pause, time, segment.frame, hello.request_bytes)

    def _is_ticket(self, tls: TlsSession, transaction: Transaction, segment: Segment, time: float) -> bool:
        """Return whether `segment` belongs to what a TLS 1.3 server sends unasked after the handshake."""
        length, earlier_length = segment.payload_len, self._ticket_bytes or transaction.response_bytes
        self._server_segments += 1
        tls.may_send_tickets = self._server_segments <= MAX_TICKETS
        if self._ticket_bytes and not transaction.response_frame and MIN_SETTINGS_BYTES <= length <= MAX_SETTINGS_BYTES:
            return time - tls.end <= self._server.half_rtt.get_min_rtt() + MAX_ACK_DELAY_S
        if not tls.may_send_tickets or not MIN_TICKET_BYTES <= length <= MAX_TICKETS * MAX_TICKET_BYTES:
            return False
        if transaction.kind == REQUEST and self.client.unwrap_seq(segment.ack) > transaction.request_seq:
            is_pair: bool = (
                self._server_segments == MAX_TICKETS and abs(length - earlier_length) <= MAX_TICKET_DIFFERENCE
            )
            if not is_pair or length > MAX_TICKET_BYTES:
                return False
            transaction.retract_response()
        self._ticket_bytes = length
        return True

    def _is_settings_ack(self, length: int) -> bool:
        """ALPN is encrypted in TLS 1.3, but every HTTP/2 client acknowledges the SETTINGS (RFC 9113 §6.5.3)."""
        is_early: bool = (
            self.current is not None and self.current.kind == REQUEST and self.statistics.request_count == 0
        )
        return is_early and (length == SETTINGS_ACK_BYTES or length == SETTINGS_ACK_BYTES + TLS_1_2_EXTRA_BYTES)

    def _is_control_frame(self, length: int) -> bool:
        return self.protocol == HTTP2 and length <= (
            CLEAR_CONTROL_FRAME_BYTES if self.tls is None else MAX_CONTROL_FRAME_BYTES
        )

    def _begin_greeting(self, segment: Segment, time: float) -> Transaction:
        start = time if self._connect_time < 0 else self._connect_time if self.tls is None else self.tls.end
        transaction = self._begin_transaction(GREETING, segment, min(start, time))
        transaction.request_frame = transaction.request_end_frame = self.client.syn_frame or segment.frame
        return transaction

    def _begin_transaction(self, kind: int, segment: Segment, time: float) -> Transaction:
        return self._make_current(self._create_transaction(kind, segment, time))

    def _create_transaction(self, kind: int, segment: Segment, time: float) -> Transaction:
        transaction: Transaction = Transaction()
        transaction.kind, transaction.request_seq = kind, self.client.snd_max
        transaction.request_frame = transaction.request_end_frame = segment.frame
        transaction.request_start = transaction.request_end = time
        self.first_request_frame = self.first_request_frame or segment.frame
        if segment.message_type == HTTP_REQUEST:
            transaction.request_head = segment.payload_prefix
        if self.current is not None and self.current.response_frame:
            self.idle_s = time - self.current.response_end
            transaction.follows_previous = self.idle_s <= self.client.half_rtt.get_min_rtt() + MAX_THINK_TIME_S
        return transaction

    def _make_current(self, transaction: Transaction) -> Transaction:
        self._complete_previous()
        self._previous, self.current = self.current, transaction
        return transaction

    def _complete_previous(self) -> None:
        if self._previous is not None:
            self._complete_transaction(self._previous)
            self._previous = None

    def _complete_transaction(self, transaction: Transaction) -> None:
        self.statistics.add_transaction(transaction)
        if self.all_transactions is not None and transaction.kind == REQUEST:
            self.all_transactions.append(transaction)


def _measure_pause(flow: Flow, peer: Flow, last_data_time: float, time: float) -> float:
    """Return how long the sender of `flow` was idle before `time` while TCP would have let it send, or 0."""
    if not flow.progress.drain_time or time - flow.progress.drain_time < MIN_PAUSE_S:
        return 0.0
    idle_s = time - flow.progress.drain_time - flow.half_rtt.get_min_rtt()
    if idle_s < MIN_PAUSE_S:
        return 0.0
    return min(time - last_data_time, idle_s + flow.half_rtt.get_min_rtt() + peer.half_rtt.get_min_rtt())
