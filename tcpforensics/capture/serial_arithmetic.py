# cython: language_level=3
"""Serial number arithmetic (RFC 1982) on 32-bit sequence numbers and timestamps."""

from tcpforensics.capture.serial_numbers import HALF32, MASK32, MAX_SEQ_JUMP


def subtract_serial(serial: int, other: int) -> int:
    """Return `serial` - `other` modulo 2**32, as a signed value from -2**31 to 2**31 - 1."""
    return ((serial - other + HALF32) & MASK32) - HALF32


def is_seq_near(seq: int, previous_seq: int) -> bool:
    return -MAX_SEQ_JUMP <= subtract_serial(seq, previous_seq) < MAX_SEQ_JUMP
