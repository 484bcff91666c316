"""Selects the few packets that explain one loss episode, as a textbook would draw it."""

from collections.abc import Sequence
from typing import NamedTuple

from tcpforensics.graphs import views
from tcpforensics.graphs.model import PlotData
from tcpforensics.timeseries.ladder_packets import LadderPacket, build_ladder_packets
from tcpforensics.tracking.event_kinds import DUPLICATE_ACK, SPURIOUS_RETRANSMIT
from tcpforensics.tracking.records import RecoveryEpisode

type SegmentAckPair = tuple[LadderPacket | None, LadderPacket | None]

MAX_EPISODE_PACKETS = 100_000  # searched; two round trips at 10 Gbit/s and 40 ms
MAX_RETRANSMISSIONS = 4
DUPLICATE_ACK_THRESHOLD = 3  # RFC 5681 §3.2
ORIGINAL_LEAD_S = 1e-6  # of an uncaptured segment before its successor, only to order the two


class LossPackets(NamedTuple):
    packets: list[LadderPacket]
    omitted_count: int  # between the first and the last of `packets`
    omitted_retransmission_count: int


def select_loss_packets(plot_data: PlotData, episode: RecoveryEpisode) -> LossPackets:
    """Select the lost segments, three duplicate ACKs with their triggers, and the retransmissions with their ACKs."""
    flow, view = plot_data.flow, views.get_episode_view(plot_data.flow, episode)
    packets = build_ladder_packets(flow, plot_data.connection_events, view.start, view.end, MAX_EPISODE_PACKETS)
    data = [packet for packet in packets if packet.from_client != flow.from_server and packet.length]
    acks = [packet for packet in packets if packet.from_client == flow.from_server]
    originals = [packet for packet in data if not packet.is_retransmission]
    repairs = [packet for packet in data if packet.is_retransmission and packet.frame >= episode.first_frame]
    repairs = [packet for packet in repairs if not episode.finished or packet.frame <= episode.last_frame]
    retransmissions = repairs[:MAX_RETRANSMISSIONS]

    pairs = _pair_duplicate_acks(plot_data, episode, originals, acks)
    ack_delay = max((ack.send_time - segment.send_time for segment, ack in pairs[:1] if segment and ack), default=0.0)
    lost = [_find_original(packet, originals) for packet in {item.seq: item for item in retransmissions}.values()]
    for retransmission in retransmissions:
        if not retransmission.lost:
            pairs.append(_pair_repair_ack(retransmission, repairs, acks))
    for segment, ack in pairs:  # a receiver acknowledges these at once (RFC 5681 §4.2), which times their arrival
        if segment and ack:
            segment.arrival_time = max(segment.arrival_time, ack.send_time)
    for segment in filter(None, lost):
        segment.arrival_time = max(segment.arrival_time, segment.send_time + ack_delay)

    last_acks = [ack for ack in acks if ack.frame == episode.last_frame and episode.finished]
    selected = filter(None, [*lost, *retransmissions, *(packet for pair in pairs for packet in pair), *last_acks])
    distinct = sorted({id(packet): packet for packet in selected}.values(), key=lambda packet: packet.send_time)
    frames = {packet.frame for packet in distinct if packet.frame}
    first, last = min(frames, default=0), max(frames, default=0)
    omitted_count = sum(first < packet.frame < last and packet.frame not in frames for packet in packets)
    return LossPackets(distinct, omitted_count, len(repairs) - len(retransmissions))


def _pair_duplicate_acks(
    plot_data: PlotData, episode: RecoveryEpisode, originals: Sequence[LadderPacket], acks: Sequence[LadderPacket]
) -> list[SegmentAckPair]:
    """Pair each ACK with the segment that its first SACK block ends with (RFC 2018 §4), or else with the next."""
    duplicates = [ack for ack in acks if DUPLICATE_ACK in ack.events and ack.ack == episode.missing_start]
    later = (packet for packet in originals if packet.seq >= episode.missing_end and not packet.lost)
    by_end = {packet.seq + packet.length: packet for packet in originals}
    return [
        (by_end.get(blocks[0][1]) if (blocks := plot_data.get_sack_blocks(ack.frame)) else next(later, None), ack)
        for ack in duplicates[:DUPLICATE_ACK_THRESHOLD]
    ]


def _pair_repair_ack(
    retransmission: LadderPacket, repairs: Sequence[LadderPacket], acks: Sequence[LadderPacket]
) -> SegmentAckPair:
    """Return the first ACK of `retransmission`, and `retransmission` itself unless a later one triggered that ACK."""
    ack = next((ack for ack in acks if ack.frame > retransmission.frame and ack.ack > retransmission.seq), None)
    covered = [packet for packet in repairs if ack and packet.frame < ack.frame and packet.seq < ack.ack]
    return retransmission if covered and covered[-1] is retransmission else None, ack


def _find_original(retransmission: LadderPacket, originals: Sequence[LadderPacket]) -> LadderPacket | None:
    """Return the first transmission. One that was lost before the capture point gets its successor's times."""
    packet = next((packet for packet in originals if packet.seq + packet.length > retransmission.seq), None)
    if packet is None or packet.seq <= retransmission.seq:
        return packet
    if SPURIOUS_RETRANSMIT in retransmission.events or packet.frame > retransmission.frame:
        return None
    times = packet.send_time - ORIGINAL_LEAD_S, packet.arrival_time - ORIGINAL_LEAD_S
    return LadderPacket(0, packet.from_client, *times, retransmission.seq, retransmission.length, lost=True)
