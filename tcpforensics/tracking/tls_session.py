# cython: language_level=3
"""Separates a TLS connection's handshake, session tickets and alerts from its requests and responses."""

from tcpforensics.capture.segment import Segment
from tcpforensics.common.native import Native
from tcpforensics.protocols.message_types import (
    HTTP_RESPONSE,
    TLS_ALERT,
    TLS_APPLICATION_DATA,
    TLS_CHANGE_CIPHER_SPEC,
    TLS_CLIENT_HELLO,
    TLS_HANDSHAKE,
    TLS_SERVER_HELLO,
    UNRECOGNIZED,
)

# Sizes on the wire. A TLS 1.3 record adds 22 bytes to its content (RFC 8446 §5.2).
CHANGE_CIPHER_SPEC_BYTES = 6
ENCRYPTED_ALERT_BYTES = 24
MIN_FINISHED_BYTES = 43  # with ChangeCipherSpec, in an abbreviated TLS 1.2 handshake
MAX_FINISHED_BYTES = 80  # likewise in TLS 1.3, with SHA-384
MIN_RECORD_BYTES = 23
MAX_GREETING_BYTES = 256  # a larger reply without a record header is a later segment of the certificate
# Without payload: ClientKeyExchange, ChangeCipherSpec and Finished with X25519, P-256, P-384 or RSA-2048.
key_exchange_sizes = (85, 93, 126, 158, 318)


class TlsSession(Native):
    client_hello: bytes | None
    server_hello: bytes | None
    hello_frame: int
    start: float
    end: float  # of the handshake, so far
    has_server_reply: bool
    is_plain_reply: bool  # the server answered the ClientHello with something other than TLS
    is_established: bool  # the client has sent its Finished
    awaits_server_finished: bool  # TLS 1.2 (RFC 5246 §7.3)
    may_send_tickets: bool  # TLS 1.3 (RFC 8446 §4.6.1)
    alert: bytes | None  # the first alert's record, if it was captured
    alert_frame: int
    is_client_alert: bool
    is_early_alert: bool  # it is the first thing that the server sent after the handshake
    _has_server_data: bool

    def __init__(self, segment: Segment, time: float) -> None:
        self.client_hello, self.hello_frame = segment.payload_prefix, segment.frame
        self.start = self.end = time

    def count_client_data(self, segment: Segment, time: float) -> int:
        """Return how many of the segment's bytes are application data."""
        message_type, length = segment.message_type, segment.payload_len
        if self._is_alert(segment, True):
            return 0
        if self.is_established:
            return 0 if message_type == TLS_HANDSHAKE or message_type == TLS_CHANGE_CIPHER_SPEC else length
        if not self.has_server_reply or message_type == TLS_CLIENT_HELLO or length <= CHANGE_CIPHER_SPEC_BYTES:
            return 0
        self.end = time
        if message_type == TLS_HANDSHAKE or (not segment.captured_len and length in key_exchange_sizes):
            self.awaits_server_finished = True
        if self.awaits_server_finished:
            self.is_established = message_type == TLS_APPLICATION_DATA  # False Start (RFC 7918)
            return length if self.is_established else 0
        self.is_established = length >= MIN_FINISHED_BYTES
        self.may_send_tickets = True
        return length - MAX_FINISHED_BYTES if length >= MAX_FINISHED_BYTES + MIN_RECORD_BYTES else 0

    def count_server_data(self, segment: Segment, time: float) -> int:
        """Return how many of the segment's bytes are application data."""
        message_type = segment.message_type
        if self._is_alert(segment, False):
            return 0
        if not self.has_server_reply:
            self.has_server_reply = True
            self.is_plain_reply = message_type == HTTP_RESPONSE or (
                message_type == UNRECOGNIZED
                and segment.captured_len >= CHANGE_CIPHER_SPEC_BYTES
                and segment.payload_len < MAX_GREETING_BYTES
            )
        if message_type == TLS_SERVER_HELLO and self.server_hello is None:
            self.server_hello = segment.payload_prefix
        if self.awaits_server_finished:
            self.awaits_server_finished, self.is_established, self.end = False, True, time
        elif self.is_established:
            self._has_server_data = True
            return 0 if message_type == TLS_HANDSHAKE or message_type == TLS_CHANGE_CIPHER_SPEC else segment.payload_len
        return 0

    def _is_alert(self, segment: Segment, from_client: bool) -> bool:
        length = segment.payload_len
        if segment.message_type == TLS_CHANGE_CIPHER_SPEC:
            length -= CHANGE_CIPHER_SPEC_BYTES
        if segment.message_type != TLS_ALERT and (
            length != ENCRYPTED_ALERT_BYTES or (segment.captured_len and not segment.message_type)
        ):
            return False
        if not self.alert_frame:
            self.alert, self.alert_frame, self.is_client_alert = segment.payload_prefix, segment.frame, from_client
            self.is_early_alert = not self._has_server_data
        return True
