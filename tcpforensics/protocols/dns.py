"""Parses a DNS message (RFC 1035 §4.1) as far as the snap length kept it, which dpkt cannot do."""

from struct import Struct
from struct import error as TruncationError
from typing import NamedTuple

HEADER = Struct("!HHHH4x")  # ID, flags, question count, answer count
QUESTION = Struct("!H2x")  # type
RECORD = Struct("!H6xH")  # type, data length
IS_RESPONSE = 0x8000
OPCODE_MASK = 0x7800
IS_TRUNCATED = 0x0200
POINTER = 0xC0  # RFC 1035 §4.1.4
ADDRESS_LENGTHS = frozendict({1: 4, 28: 16})  # of the types A and AAAA
NO_ERROR, NAME_ERROR = 0, 3
RESPONSE_CODES = ("NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED")


class DnsMessage(NamedTuple):
    identifier: int
    is_response: bool
    is_truncated: bool  # the client must ask again over TCP
    response_code: int
    answer_count: int
    name: str | None  # None if the snap length cut the question
    asks_for_address: bool
    addresses: tuple[bytes, ...]


def parse_dns(data: bytes) -> DnsMessage | None:
    """Return None unless `data` starts a standard query or response with one question."""
    if len(data) < HEADER.size:
        return None
    identifier, flags, question_count, answer_count = HEADER.unpack_from(data)
    if question_count != 1 or flags & OPCODE_MASK:
        return None
    name, asks_for_address, addresses = None, True, []
    try:
        labels, offset = _read_labels(data, HEADER.size)
        name = b".".join(labels).lower().decode("ascii", "backslashreplace")
        asks_for_address = QUESTION.unpack_from(data, offset)[0] in ADDRESS_LENGTHS
        offset += QUESTION.size
        for _ in range(answer_count):
            _, offset = _read_labels(data, offset)
            record_type, length = RECORD.unpack_from(data, offset)
            offset += RECORD.size + length
            if ADDRESS_LENGTHS.get(record_type) == length and offset <= len(data):
                addresses.append(data[offset - length : offset])
    except IndexError, TruncationError:
        pass
    is_response, is_truncated = bool(flags & IS_RESPONSE), bool(flags & IS_TRUNCATED)
    return DnsMessage(
        identifier, is_response, is_truncated, flags & 15, answer_count, name, asks_for_address, tuple(addresses)
    )


def get_response_code_name(code: int) -> str:
    return RESPONSE_CODES[code] if code < len(RESPONSE_CODES) else f"response code {code}"


def _read_labels(data: bytes, offset: int) -> tuple[list[bytes], int]:
    """Return the labels before any compression pointer, and the offset after the name."""
    labels = []
    while 0 < (length := data[offset]) < POINTER:
        labels.append(data[offset + 1 : offset + 1 + length])
        offset += 1 + length
    return labels, offset + (2 if length else 1)
