"""Facts about copies that the ingestor passes to the tracker, in the `payload_prefix` of a COPY_NOTICE record."""

import marshal
from typing import NamedTuple

from tcpforensics.capture.four_tuple import FourTuple


class CopyNotice(NamedTuple):
    translated_fields: tuple[str, ...] = ()
    captured_tuple: FourTuple | None = None  # of the packet before it was rewritten
    drop_interfaces: tuple[str, str] | None = None  # the packet retransmits data that was dropped between these


def encode_translation(captured_tuple: FourTuple, four_tuple: FourTuple, is_shifted: bool) -> bytes:
    endpoint_pairs = list(zip(captured_tuple[1:], four_tuple[1:], strict=True))
    changes = {
        "addresses": any(captured[:2] != own[:2] for captured, own in endpoint_pairs),
        "ports": any(captured[2] != own[2] for captured, own in endpoint_pairs),
        "sequence numbers": is_shifted,
    }
    return marshal.dumps((tuple(name for name, is_changed in changes.items() if is_changed), captured_tuple))


def encode_drop(interface_name: str, next_interface_name: str) -> bytes:
    return marshal.dumps(((), None, (interface_name, next_interface_name)))


def decode_notice(data: bytes) -> CopyNotice:
    return CopyNotice(*marshal.loads(data))
