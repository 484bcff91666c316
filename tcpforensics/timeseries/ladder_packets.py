"""Ladder diagram data: each packet's send and arrival time at the endpoints, and the causes of idle gaps."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.capture.flags import FIN, RST, SYN
from tcpforensics.timeseries.packets import Columns, PacketColumns
from tcpforensics.tracking import event_kinds
from tcpforensics.tracking.event_kinds import FAST_RETRANSMIT, POST_RTO_RETRANSMIT, RTO_RETRANSMIT, TAIL_LOSS_PROBE
from tcpforensics.tracking.records import RecoveryEpisode
from tcpforensics.tracking.thresholds import MIN_DELAYED_ACK_S

MAX_ACK_DELAY_S = 0.55  # RFC 9293 §3.8.6.3 allows 0.5 s
LOSS_RETRANSMIT_KINDS = (FAST_RETRANSMIT, RTO_RETRANSMIT, POST_RTO_RETRANSMIT, TAIL_LOSS_PROBE)
TIMER_EVENTS = {
    RTO_RETRANSMIT: "retransmission timer",
    event_kinds.SYN_RETRANSMIT: "SYN timer",
    TAIL_LOSS_PROBE: "tail probe timer",
    event_kinds.ZERO_WINDOW_PROBE: "zero window",
    event_kinds.KEEP_ALIVE: "keep-alive timer",
}


@dataclass
class LadderPacket:
    """One packet. Its times assume symmetric one-way delays and no queueing."""

    frame: int  # 0 if it was not captured
    from_client: bool
    send_time: float
    arrival_time: float
    seq: int = 0
    length: int = 0
    ack: int = 0
    flags: int = 0  # known only for a packet without payload
    events: set[int] = field(default_factory=set)
    dupack_number: int = 0  # its position in a run of duplicate ACKs
    lost: bool = False  # retransmitted, and not spuriously
    ends_recovery: bool = False
    unacked: bool = False  # may not have been delivered

    @property
    def is_pure_ack(self) -> bool:
        return not self.length and not self.flags & (SYN | FIN | RST)

    @property
    def is_retransmission(self) -> bool:
        return any(kind <= event_kinds.UNKNOWN_RETRANSMIT for kind in self.events)


class IdleGap(NamedTuple):
    at_client: bool
    start: float
    end: float
    reason: str
    seconds: float  # the host's wait, including the transit time of its own last packet


def build_ladder_packets(
    flow: FlowResult, events: Columns, start: float, end: float, max_count: int
) -> list[LadderPacket]:
    """Return the first `max_count` packets captured from `start` to `end`, labelled with the connection's `events`."""
    packets, by_frame = PacketColumns(flow), dict[int, LadderPacket]()
    for source, target, tables in (
        (flow.track, flow.peer, (packets.data, packets.peer_acks, packets.control)),
        (flow.peer, flow.track, (packets.peer_data, packets.acks, packets.peer_control)),
    ):
        from_client = (source is flow.track) != flow.from_server
        delay_before, delay_after = source.half_rtt.get_min_rtt() / 2, target.half_rtt.get_min_rtt() / 2
        for table in tables:
            first = bisect_left(table["time"], start)
            for row in range(first, min(first + max_count, bisect_right(table["time"], end))):
                frame, time = int(table["frame"][row]), float(table["time"][row])
                by_frame.setdefault(frame, LadderPacket(frame, from_client, time - delay_before, time + delay_after))
                for name in table.keys() & {"seq", "length", "ack", "flags"}:
                    setattr(by_frame[frame], name, int(table[name][row]))
    by_frame = dict(sorted(by_frame.items())[:max_count])
    _apply_events(by_frame, events)
    recovery_end_frames = {episode.last_frame for episode in flow.episodes if episode.finished and episode.number}
    for packet in by_frame.values():
        packet.ends_recovery = packet.frame in recovery_end_frames
        packet.unacked |= _is_never_acked(flow, packet)
    return list(by_frame.values())


def infer_uncaptured_original(flow: FlowResult, episode: RecoveryEpisode) -> LadderPacket | None:
    """Return the segment lost before the capture point, if any, with the send time of the next captured segment."""
    if episode.original_frame or episode.undone or episode.original_send_time >= episode.start:
        return None
    send_time = episode.original_send_time - flow.track.half_rtt.get_min_rtt() / 2
    arrival_time = episode.original_send_time + flow.peer.half_rtt.get_min_rtt() / 2
    length = episode.missing_end - episode.missing_start
    return LadderPacket(0, not flow.from_server, send_time, arrival_time, episode.missing_start, length, lost=True)


def find_idle_gaps(packets: Sequence[LadderPacket], min_gap_s: float) -> list[IdleGap]:
    """Return the gaps of at least `min_gap_s` without a packet in transit, each attributed to the next sender."""
    gaps: list[IdleGap] = []
    latest: LadderPacket | None = None
    for packet in sorted(packets, key=lambda packet: packet.send_time):
        if latest is not None and packet.send_time - latest.arrival_time >= min_gap_s:
            wait_start = latest.send_time if latest.from_client == packet.from_client else latest.arrival_time
            reason, wait_s = _classify_gap(latest, packet), packet.send_time - wait_start
            gaps.append(IdleGap(packet.from_client, latest.arrival_time, packet.send_time, reason, wait_s))
        if latest is None or packet.arrival_time >= latest.arrival_time:
            latest = packet
    return gaps


def find_round_trips(packets: Sequence[LadderPacket], at_client: bool) -> list[tuple[float, float]]:
    """Return non-overlapping (send time, ACK arrival time) pairs at the endpoint selected by `at_client`."""
    trips: list[tuple[float, float]] = []
    timed: LadderPacket | None = None
    for packet in sorted(packets, key=lambda p: p.send_time if p.from_client == at_client else p.arrival_time):
        if packet.from_client != at_client:
            if timed is not None and packet.ack >= timed.seq + max(1, timed.length):
                trips.append((timed.send_time, packet.arrival_time))
                timed = None
        elif packet.lost or packet.unacked or packet.is_retransmission:
            timed = None  # Karn's algorithm, RFC 6298 §3
        elif timed is None and (packet.length or packet.flags & SYN):
            timed = packet
    return trips


def find_transactions(packets: Sequence[LadderPacket]) -> list[tuple[float, float]]:
    """Return (request send time, response arrival time) pairs at the client, by the first packet of each."""
    spans, request_time = [], None
    for packet in packets:
        if packet.length and packet.from_client and request_time is None:
            request_time = packet.send_time
        elif packet.length and not packet.from_client and request_time is not None:
            spans.append((request_time, packet.arrival_time))
            request_time = None
    return spans


def _apply_events(by_frame: dict[int, LadderPacket], events: Columns) -> None:
    for row in np.flatnonzero(np.isin(events["frame"], list(by_frame))):
        packet, kind = by_frame[int(events["frame"][row])], int(events["kind"][row])
        packet.events.add(kind)
        if kind == event_kinds.DUPLICATE_ACK:
            packet.dupack_number = int(events["duplicate_acks"][row])
    spurious = np.isin(events["frame"], events["frame"][events["kind"] == event_kinds.SPURIOUS_RETRANSMIT])
    for row in np.flatnonzero(np.isin(events["earlier_frame"], list(by_frame))):
        earlier, kind = by_frame[int(events["earlier_frame"][row])], int(events["kind"][row])
        earlier.unacked |= kind in (RTO_RETRANSMIT, event_kinds.SYN_RETRANSMIT)
        if kind in LOSS_RETRANSMIT_KINDS and not spurious[row]:
            earlier.lost |= earlier.length <= int(events["length"][row])  # else a partial retransmission


def _is_never_acked(flow: FlowResult, packet: LadderPacket) -> bool:
    if flow.limit == "mtu_black_hole" and packet.from_client != flow.from_server:
        return packet.seq >= flow.track.snd_una and packet.length >= flow.track.mss_estimator.mss
    return flow.limit == "connection_failed" and not flow.peer.counters.packets


def _classify_gap(before: LadderPacket, after: LadderPacket) -> str:
    for kind, reason in TIMER_EVENTS.items():
        if kind in after.events:
            return reason
    if event_kinds.WINDOW_UPDATE in after.events or event_kinds.ZERO_WINDOW in before.events:
        return "waiting for the reader"
    is_reply = before.from_client != after.from_client and before.length > 0
    if is_reply and after.is_pure_ack and MIN_DELAYED_ACK_S <= after.send_time - before.arrival_time <= MAX_ACK_DELAY_S:
        return "delayed ACK"
    return "silence"
