# cython: language_level=3
"""Recognizes the start of a message from the first bytes of a payload."""

from tcpforensics.protocols.message_types import (
    CLIENT_HELLO,
    HTTP2_PREFACE,
    HTTP_REQUEST,
    HTTP_RESPONSE,
    SERVER_HELLO,
    SSH_BANNER,
    TLS_ALERT,
    TLS_CHANGE_CIPHER_SPEC,
    TLS_CLIENT_HELLO,
    TLS_HANDSHAKE,
    TLS_SERVER_HELLO,
    UNRECOGNIZED,
)

FIRST_CONTENT_TYPE = 20
LAST_CONTENT_TYPE = 23
MAX_RECORD_LENGTH_BYTE = 0x48  # the high byte of 2**14 + 2048 (RFC 5246 §6.2.3)
STATUS_OFFSET = 9  # after "HTTP/1.1 " (RFC 9112 §4)
STATUS_DIGITS = 3
DIGIT_ZERO = 0x30
text_prefixes = dict.fromkeys(
    (b"GET /", b"GET h", b"HEAD /", b"HEAD h", b"POST /", b"POST h", b"PUT /", b"PUT h", b"DELETE", b"CONNEC"),
    HTTP_REQUEST,
) | {b"OPTION": HTTP_REQUEST, b"PATCH ": HTTP_REQUEST, b"HTTP/1": HTTP_RESPONSE, b"PRI * ": HTTP2_PREFACE}
text_prefixes |= {b"SSH-2.": SSH_BANNER, b"SSH-1.": SSH_BANNER}
text_types = {int.from_bytes(prefix): message_type for prefix, message_type in text_prefixes.items()}


def recognize_message(first_bytes: int) -> int:
    """Return the message type for six bytes, given as a big-endian integer."""
    first: int = first_bytes >> 40
    if FIRST_CONTENT_TYPE <= first <= LAST_CONTENT_TYPE:
        if first_bytes >> 26 & 0x3FFF != 0xC0 or first_bytes >> 16 & 0xFF > MAX_RECORD_LENGTH_BYTE:  # version 3.0-3.3
            return UNRECOGNIZED
        message_type: int = first - FIRST_CONTENT_TYPE + TLS_CHANGE_CIPHER_SPEC
        if message_type == TLS_HANDSHAKE and first_bytes & 0xFF == CLIENT_HELLO:
            return TLS_CLIENT_HELLO
        return (
            TLS_SERVER_HELLO if message_type == TLS_HANDSHAKE and first_bytes & 0xFF == SERVER_HELLO else message_type
        )
    if first_bytes >> 24 & 0xE0E0E0 != 0x404040:  # not three upper-case letters
        return UNRECOGNIZED
    text_type: int = text_types.get(first_bytes) or text_types.get(first_bytes >> 8, UNRECOGNIZED)
    return text_type


def parse_status(response: bytes) -> int:
    """Return the status code of a recognized HTTP/1 response, or 0 if its status line is cut or malformed."""
    if len(response) < STATUS_OFFSET + STATUS_DIGITS:
        return 0
    status: int = 0
    for index in range(STATUS_OFFSET, STATUS_OFFSET + STATUS_DIGITS):
        digit: int = response[index] - DIGIT_ZERO
        if not 0 <= digit <= 9:
            return 0
        status = 10 * status + digit
    return status


def is_prefix_needed(message_type: int) -> bool:
    """Return whether the tracker reads the bytes of such a message."""
    return message_type == TLS_ALERT or TLS_CLIENT_HELLO <= message_type <= HTTP_RESPONSE
