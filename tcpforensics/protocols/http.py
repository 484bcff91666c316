"""Reads the head of an HTTP/1 message (RFC 9112 §2.1). A line that the snap length cut is absent."""

import re

from tcpforensics.protocols.host_names import decode_host_name

REQUEST_PATH = re.compile(rb"[A-Z]+ (?:https?://[^/ ?#]*)?(/[^ ?#;\r\n]*)[ ?#;]")  # without userinfo, query, parameters
HOST_FIELD = re.compile(rb"(?:[^\r\n]+\r\n)+?(?i:host):[ \t]*\[?([^\]\s]*?)\]?(?::\d+)?[ \t]*\r\n")
CONTENT_LENGTH_FIELD = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})[ \t]*\r\n", re.IGNORECASE)
HEAD_END = b"\r\n\r\n"
BODILESS_STATUSES = (204, 304)


def parse_method(request: bytes) -> str:
    return request.partition(b" ")[0].decode("ascii", "replace")


def parse_path(request: bytes) -> str | None:
    return match[1].decode("ascii", "backslashreplace") if (match := REQUEST_PATH.match(request)) else None


def parse_host(request: bytes) -> str | None:
    return decode_host_name(match[1]) if (match := HOST_FIELD.match(request)) else None


def expects_continue(request: bytes) -> bool:
    return b"\r\nexpect: 100-continue" in request.lower()


def parse_message_size(message: bytes, status: int) -> int | None:
    """Return the size of the head and the body, if `message` holds a whole head with a Content-Length."""
    end = message.find(HEAD_END)
    match = CONTENT_LENGTH_FIELD.search(message, 0, end + 2)
    if not match or status in BODILESS_STATUSES:
        return None
    return end + len(HEAD_END) + int(match[1])
