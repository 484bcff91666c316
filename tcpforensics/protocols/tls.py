# cython: language_level=3
"""Reads the clear text of a TLS handshake (RFC 8446 §4.1). Each function takes the start of a record."""

from tcpforensics.protocols.host_names import decode_host_name
from tcpforensics.protocols.message_types import CLIENT_HELLO

VERSION_OFFSET = 9  # after the record's and the handshake message's headers
SESSION_ID_OFFSET = 43
SERVER_NAME = 0
ALPN = 16
TLS_1_2 = 0x0303
TLS_1_3_SUITES = 0x13  # first byte of the cipher suite (RFC 8446 §B.4)
ALERT_RECORD_BYTES = 7
version_names = {0x0300: "SSL 3.0", 0x0301: "TLS 1.0", 0x0302: "TLS 1.1", 0x0303: "TLS 1.2", 0x0304: "TLS 1.3"}
alert_names = {
    0: "close_notify", 10: "unexpected_message", 20: "bad_record_mac", 40: "handshake_failure", 42: "bad_certificate",
    43: "unsupported_certificate", 44: "certificate_revoked", 45: "certificate_expired", 46: "certificate_unknown",
    47: "illegal_parameter", 48: "unknown_ca", 49: "access_denied", 50: "decode_error", 51: "decrypt_error",
    70: "protocol_version", 71: "insufficient_security", 80: "internal_error", 86: "inappropriate_fallback",
    90: "user_canceled", 109: "missing_extension", 110: "unsupported_extension", 112: "unrecognized_name",
    116: "certificate_required", 120: "no_application_protocol",
}  # fmt: skip


def parse_server_name(client_hello: bytes) -> str | None:
    """RFC 6066 §3."""
    return decode_host_name(_find_extension(client_hello, SERVER_NAME)[5:])


def parse_alpn(server_hello: bytes) -> str | None:
    """RFC 7301 §3.1. TLS 1.3 encrypts the server's choice."""
    return _find_extension(server_hello, ALPN)[3:].decode("ascii", "backslashreplace") or None


def parse_version(server_hello: bytes) -> str | None:
    version: int = _read_integer(server_hello, VERSION_OFFSET, 2)
    if version == TLS_1_2:  # which TLS 1.3 also states here; its cipher suites tell them apart
        suite_offset: int = _skip_vector(server_hello, SESSION_ID_OFFSET, 1)
        if suite_offset >= len(server_hello):
            return None
        version += _read_integer(server_hello, suite_offset, 1) == TLS_1_3_SUITES
    return version_names.get(version)


def parse_alert(record: bytes) -> str | None:
    """Return None for an alert that is encrypted or cut."""
    if len(record) < ALERT_RECORD_BYTES or _read_integer(record, 3, 2) != 2:
        return None
    return alert_names.get(record[6], f"alert {record[6]}")


def _find_extension(hello: bytes, extension_type: int) -> bytes:
    """Return the extension's data, or nothing if it is absent or cut."""
    offset: int = _skip_vector(hello, SESSION_ID_OFFSET, 1)
    if _read_integer(hello, 5, 1) == CLIENT_HELLO:
        offset = _skip_vector(hello, _skip_vector(hello, offset, 2), 1)
    else:
        offset += 3
    end: int = min(len(hello), _skip_vector(hello, offset, 2), _skip_vector(hello, 6, 3))
    offset += 2
    while offset + 4 <= end:
        next_offset: int = _skip_vector(hello, offset + 2, 2)
        if _read_integer(hello, offset, 2) == extension_type and next_offset <= end:
            return hello[offset + 4 : next_offset]
        offset = next_offset
    return b""


def _skip_vector(data: bytes, offset: int, length_bytes: int) -> int:
    return offset + length_bytes + _read_integer(data, offset, length_bytes)


def _read_integer(data: bytes, offset: int, size: int) -> int:
    """Return 0 for a field beyond the end of `data`."""
    value: int = 0
    if offset + size <= len(data):
        for index in range(offset, offset + size):
            value = value << 8 | data[index]
    return value
