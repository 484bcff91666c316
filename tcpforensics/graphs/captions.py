"""Selects and formats the packet captions of a ladder diagram."""

from collections.abc import Sequence
from typing import NamedTuple

from tcpforensics.capture.flags import ACK, FIN, RST, SYN
from tcpforensics.graphs import theme
from tcpforensics.timeseries.ladder_packets import LadderPacket
from tcpforensics.tracking import event_kinds

MAX_UNFILTERED_CAPTIONS = 24  # per host; above this, only notable packets are captioned
MAX_CAPTIONS = 40
MIN_BURST_PACKETS, MAX_BURST_GAP_RTTS = 4, 0.05
NOTABLE_DUPACK_COUNTS = (1, 2, 3)
FLAG_NAMES = {SYN: "SYN", FIN: "FIN", RST: "RST"}
MAX_SACK_BLOCKS = 1  # the first is the new one (RFC 2018 §4), and more would not fit


class Caption(NamedTuple):
    packet: LadderPacket
    text: str


def build_captions(packets: Sequence[LadderPacket], start_time: float, rtt: float) -> list[Caption]:
    """Caption one host's `packets`. Above MAX_UNFILTERED_CAPTIONS, similar packets within `rtt` share a caption."""
    packets = sorted(packets, key=lambda packet: packet.send_time)
    groups = _group_bursts(packets, rtt)
    if len(groups) > MAX_UNFILTERED_CAPTIONS:
        groups = []
        for packet in packets:
            if groups and _can_share_caption(groups[-1][0], packet, rtt):
                groups[-1].append(packet)
            elif is_notable(packet) or packet is packets[0] or packet is packets[-1]:
                groups.append([packet])
    return [Caption(group[0], _format_caption(group, start_time)) for group in groups[:MAX_CAPTIONS]]


def is_notable(packet: LadderPacket) -> bool:
    events = packet.events & theme.EVENT_STYLES.keys() - {event_kinds.DUPLICATE_ACK}
    is_transition = packet.lost or packet.ends_recovery or packet.flags & (SYN | FIN)
    return bool(events or is_transition) or packet.dupack_number in NOTABLE_DUPACK_COUNTS


def _group_bursts(packets: Sequence[LadderPacket], rtt: float) -> list[list[LadderPacket]]:
    """Group back-to-back packets that are not notable, such as an initial window, under one caption."""
    groups: list[list[LadderPacket]] = []
    for packet in packets:
        is_adjacent = groups and packet.send_time - groups[-1][-1].send_time < MAX_BURST_GAP_RTTS * rtt
        if is_adjacent and _get_burst_label(packet) == _get_burst_label(groups[-1][-1]) != "":
            groups[-1].append(packet)
        else:
            groups.append([packet])
    return [part for group in groups for part in ([group] if len(group) >= MIN_BURST_PACKETS else [[p] for p in group])]


def _get_burst_label(packet: LadderPacket) -> str:
    if is_notable(packet):
        return ""
    return "data packets" if packet.length else "duplicate ACKs" if packet.dupack_number else "ACKs"


def _can_share_caption(first: LadderPacket, other: LadderPacket, rtt: float) -> bool:
    if other.dupack_number or other.ends_recovery or other.send_time - first.send_time >= rtt:
        return False
    is_similar = (first.events, first.lost, first.flags) == (other.events, other.lost, other.flags)
    return is_similar and is_notable(first) and is_notable(other)


def _format_caption(group: Sequence[LadderPacket], start_time: float) -> str:
    first = group[0]
    description = _describe_packet(first)
    if len(group) > 1:
        label = _get_burst_label(first)
        description = f"{len(group):,} {label}" if label else f"{description.partition(':')[0]} (×{len(group)})"
    return _format_prefix(first, start_time) + description


def build_detailed_caption(packet: LadderPacket, start_time: float, sack_blocks: Sequence[tuple[int, int]]) -> Caption:
    """Caption a `packet` of a loss episode in two lines: its role, and its header fields."""
    role = describe_role(packet) or ("data" if packet.length else "partial ACK")
    header = format_header(packet, sack_blocks[:MAX_SACK_BLOCKS])
    return Caption(packet, f"{_format_prefix(packet, start_time)}{role}\n{header}")


def describe_role(packet: LadderPacket) -> str:
    """Return what the analysis says of `packet`, or "" for an ordinary one."""
    if event_kinds.DUPLICATE_ACK in packet.events:
        return f"duplicate ACK {packet.dupack_number}" if packet.dupack_number > 0 else "SACK"
    if events := [style.label for kind, style in theme.EVENT_STYLES.items() if kind in packet.events]:
        return events[0] + ", spurious" * (event_kinds.SPURIOUS_RETRANSMIT in packet.events) + ", lost" * packet.lost
    return "lost" if packet.lost else "recovery ends" * packet.ends_recovery


def format_header(packet: LadderPacket, sack_blocks: Sequence[tuple[int, int]] = ()) -> str:
    """Format the flags and the relative sequence numbers. SACK right edges are exclusive, as on the wire."""
    parts = [name for flag, name in FLAG_NAMES.items() if packet.flags & flag]
    if packet.flags & SYN:
        parts = [f"SYN-ACK, seq {packet.seq}, ACK {packet.ack}" if packet.flags & ACK else f"SYN, seq {packet.seq}"]
    if packet.length:
        parts.append(f"{packet.length:,} B at {packet.seq:,}")
    blocks = (f"SACK {left:,}–{right:,}" for left, right in sack_blocks)
    return ", ".join([*(parts or [f"ACK {packet.ack:,}"]), *blocks])


def _format_prefix(packet: LadderPacket, start_time: float) -> str:
    return f"{1000 * (packet.send_time - start_time):,.1f} ms  " + f"#{packet.frame}  " * bool(packet.frame)


def _describe_packet(packet: LadderPacket) -> str:
    """Describe `packet` in one short line. An event other than a duplicate ACK replaces the header fields."""
    role = describe_role(packet)
    if packet.events & theme.EVENT_STYLES.keys() and event_kinds.DUPLICATE_ACK not in packet.events:
        return role
    return f"{role}: {format_header(packet)}" if role else format_header(packet)
