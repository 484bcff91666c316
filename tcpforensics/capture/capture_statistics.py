"""Capture statistics and interface metadata returned by the reader."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class CaptureStatistics:
    """Totals for the frames read so far. `skipped` counts every decoded frame that produced no segment."""

    frames: int
    tcp_packets: int  # as in Wireshark, includes truncated and malformed TCP headers; excludes those quoted by ICMP
    first_time_ns: int  # since the epoch; 0 if there are no frames
    last_time_ns: int  # maximum over all frames
    skipped: dict[str, int]  # frame count by reason, in descending order
    interface_drops: int
    truncated_options_count: int  # packets
    required_snaplen: int  # the `tcpdump -s` value that captures every TCP header; 0 if none was truncated
    warnings: list[str]
    is_incomplete: bool = False  # reading stopped before the end of a truncated or corrupt file


class InterfaceDescription(NamedTuple):
    """The contents of a pcapng Interface Description Block."""

    link_type: int
    snaplen: int = 0  # 0 means unlimited
    name: bytes = b""
    description: bytes = b""
