"""Frame-level details of one loss episode. Requires `Query.packets` and `Query.events`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field, to_builtins

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow import cwnd_cycles
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow_ids import get_reverse_id
from tcpforensics.metrics import path
from tcpforensics.metrics.path_values import count_loss_episodes, get_min_rtt_ms
from tcpforensics.timeseries.packets import Columns, PacketColumns, get_events, is_cwnd_observable
from tcpforensics.tools.explain.timer_explanation import Expiration, TimerDetails, explain_timer
from tcpforensics.tracking import event_kinds
from tcpforensics.tracking.event_kinds import EVENT_NAMES
from tcpforensics.tracking.recorder import EVENT_COLUMNS
from tcpforensics.tracking.records import RecoveryEpisode
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD


class EventRow(NamedTuple):
    """A row of the events table. A frame of 0, or a delay or count of -1, means unknown."""

    frame: int
    time: float
    flow: int
    kind: int
    seq: int
    length: int
    segments: int
    earlier_frame: int
    trigger_frame: int
    delay: float
    duplicate_acks: int
    episode: int


class DuplicateAck(Struct, frozen=True):
    number: int = field(name="number")  # per RFC 6675 §2: any ACK that SACKs new data counts
    frame: int = field(name="frame")
    time: float = field(name="time")
    ack: int = field(name="ack")
    sacks: list[tuple[int, int]] = field(name="sacks")
    wireshark: str = field(name="wireshark")  # see `_classify_as_wireshark`
    wireshark_number: int | None = field(name="wireshark_number")


class RetransmissionDetails(Struct, frozen=True):
    frame: int = field(name="frame")
    time: float = field(name="time")
    event: str = field(name="event")
    start: int = field(name="start")
    end: int = field(name="end")
    spurious_evidence_frame: int | None = field(name="needless_by_frame")  # proves an earlier delivery


class LossExplanation(Struct, frozen=True):
    """Sequence numbers are relative; times are seconds from the first frame; windows are in segments."""

    number: int = field(name="number")
    episode_count: int = field(name="episodes")
    stream: int = field(name="stream")
    src: str = field(name="src")
    dst: str = field(name="dst")
    missing_start: int = field(name="missing_start")
    missing_end: int = field(name="missing_end")
    original_frame: int | None = field(name="original_frame")  # None if it was dropped before the capture point
    gap_frame: int | None = field(name="gap_frame")  # in that case, the first frame with a higher seq
    duplicate_acks: list[DuplicateAck] = field(name="duplicate_acks")
    retransmission: RetransmissionDetails = field(name="resend")
    reason: str = field(name="reason")  # see `_classify_trigger`
    trigger_frame: int | None = field(name="trigger_frame")  # the sender's last ACK, or what started its timer
    trigger_delay_ms: float | None = field(name="trigger_to_resend_ms")
    dupack_count: int = field(name="duplicates_before_resend")  # as received by the sender
    third_dupack_delay_ms: float | None = field(name="third_to_resend_ms")  # None unless that ACK is captured first
    rtt_to_sender_ms: float | None = field(name="position_ms")  # included in the two delays above
    base_rtt_ms: float | None = field(name="base_rtt_ms")
    wireshark_rtt_ms: float | None = field(name="wireshark_rtt_ms")  # base RTT from capture point to receiver
    rtt_at_loss_ms: float | None = field(name="rtt_at_loss_ms")
    queue_full: bool = field(name="queue_full")
    cwnd_before: float | None = field(name="cwnd_before")
    cwnd_after: float | None = field(name="cwnd_after")
    retransmissions: list[RetransmissionDetails] = field(name="resends")  # all retransmissions of the episode
    timeouts: int = field(name="timeouts")
    partial_acks: int = field(name="partial_acks")
    undone: bool = field(name="undone")
    end_frame: int | None = field(name="end_frame")  # None if the capture ends first
    recovery_ms: float | None = field(name="recovery_ms")
    timer: TimerDetails | None = field(name="timer")  # None without a timeout

    def to_record(self) -> dict[str, Any]:
        return dict(to_builtins(self))


def iter_event_rows(table: Columns) -> Iterator[EventRow]:
    columns = [table[name].astype(float if name in ("time", "delay") else int).tolist() for name in EVENT_COLUMNS]
    return map(EventRow._make, zip(*columns, strict=True))


def explain_loss(capture: Capture, flow: FlowResult, number: int = 1) -> LossExplanation | None:
    """Explain episode `number` of a `flow` from `find_largest_flows`; return None if it does not exist."""
    index = next((i for i, episode in enumerate(flow.episodes) if episode.number == number > 0), None)
    if index is None:
        return None
    episode, packets, table = flow.episodes[index], PacketColumns(flow), get_events(capture, flow)
    events = list(iter_event_rows(select_rows(table, (table["flow"] == flow.id) & (table["episode"] == number))))
    retransmissions = _list_retransmissions(events)
    first = next(event for event in events if event.kind == episode.kind and event.seq == episode.missing_start)
    duplicates = _list_dupacks(get_reverse_id(flow.id), episode, packets, table)
    third = duplicates[2] if len(duplicates) >= DUPACK_THRESHOLD else None
    cwnd_observable = bool(is_cwnd_observable(flow, np.array([episode.start]))[0])
    previous = flow.episodes[index - 1]
    overlaps_previous = index > 0 and previous.number > 0 and previous.end > episode.start
    expirations = [
        Expiration(event.frame, event.seq, 1000 * event.delay if event.delay >= 0 else None)
        for event in events
        if event.kind == event_kinds.RTO_RETRANSMIT
    ]
    return LossExplanation(
        number=number,
        episode_count=count_loss_episodes(flow),
        stream=flow.stream,
        src=flow.src,
        dst=flow.dst,
        missing_start=episode.missing_start,
        missing_end=episode.missing_end,
        original_frame=episode.original_frame or None,
        gap_frame=None if episode.original_frame else _find_gap_frame(packets.data, first),
        duplicate_acks=duplicates,
        retransmission=next(details for details in retransmissions if details.frame == first.frame),
        reason="sack_in_recovery" if overlaps_previous else _classify_trigger(flow, first, duplicates),
        trigger_frame=first.trigger_frame or None,
        trigger_delay_ms=1000 * first.delay if first.delay >= 0 else None,
        dupack_count=first.duplicate_acks,
        third_dupack_delay_ms=1000 * (first.time - third.time) if third and third.frame < first.frame else None,
        rtt_to_sender_ms=path.get_rtt_to_sender_ms(flow),
        base_rtt_ms=get_min_rtt_ms(flow),
        wireshark_rtt_ms=path.get_rtt_to_receiver_ms(flow),
        rtt_at_loss_ms=1000 * episode.rtt if episode.rtt and get_min_rtt_ms(flow) is not None else None,
        queue_full=cwnd_cycles.detect_overflows(flow)[index],
        cwnd_before=episode.cwnd_before if episode.cwnd_before and cwnd_observable else None,
        cwnd_after=episode.cwnd_after if episode.cwnd_after and cwnd_observable else None,
        retransmissions=retransmissions,
        timeouts=episode.timeouts,
        partial_acks=episode.partial_acks,
        undone=episode.undone,
        end_frame=episode.last_frame if episode.finished else None,
        recovery_ms=1000 * (episode.end - episode.start) if episode.finished else None,
        timer=explain_timer(flow, expirations),
    )


def select_rows(table: Columns, rows: np.ndarray) -> Columns:
    return {name: column[rows] for name, column in table.items()}


def _list_retransmissions(events: list[EventRow]) -> list[RetransmissionDetails]:
    evidence = {event.frame: event.trigger_frame for event in events if event.kind == event_kinds.SPURIOUS_RETRANSMIT}
    return [
        RetransmissionDetails(e.frame, e.time, EVENT_NAMES[e.kind], e.seq, e.seq + e.length, evidence.get(e.frame))
        for e in events
        if e.kind <= event_kinds.UNKNOWN_RETRANSMIT
    ]


def _find_gap_frame(data: Columns, retransmission: EventRow) -> int | None:
    later = data["frame"][(data["seq"] > retransmission.seq) & (data["frame"] < retransmission.frame)]
    return int(later[0]) if len(later) else None


def _classify_trigger(flow: FlowResult, retransmission: EventRow, duplicates: list[DuplicateAck]) -> str:
    if retransmission.kind != event_kinds.FAST_RETRANSMIT:
        return EVENT_NAMES[retransmission.kind]
    if retransmission.duplicate_acks >= DUPACK_THRESHOLD:
        return "three_duplicates"
    received = duplicates[: retransmission.duplicate_acks]
    if not received:
        return EVENT_NAMES[event_kinds.FAST_RETRANSMIT]
    sacked = {block for block in received[-1].sacks if block[0] > retransmission.seq}
    if sum(right - left for left, right in sacked) > (DUPACK_THRESHOLD - 1) * flow.track.mss_estimator.mss:
        return "three_sacked"  # RFC 6675 §4, IsLost()
    return "rack" if sacked else "early_retransmit"


def _list_dupacks(flow_id: int, episode: RecoveryEpisode, packets: PacketColumns, table: Columns) -> list[DuplicateAck]:
    """Return the duplicate ACKs of `flow_id` for the cumulative ACK number at which `episode` began."""
    dupacks = select_rows(table, (table["flow"] == flow_id) & (table["kind"] == event_kinds.DUPLICATE_ACK))
    snd_una = dupacks["seq"][dupacks["frame"] == episode.first_duplicate_frame]
    if not len(snd_una):
        return []
    dupacks = select_rows(dupacks, (dupacks["seq"] == snd_una[0]) & (dupacks["frame"] >= episode.first_duplicate_frame))
    labels = _classify_as_wireshark(packets, int(snd_una[0]))
    blocks: dict[int, list[tuple[int, int]]] = {}
    sacks = select_rows(packets.sacks, np.isin(packets.sacks["frame"], dupacks["frame"]))
    for frame, left, right in zip(sacks["frame"], sacks["left"], sacks["right"], strict=True):
        blocks.setdefault(int(frame), []).append((int(left), int(right)))
    return [
        DuplicateAck(number, event.frame, event.time, event.seq, blocks.get(event.frame, []), *labels[event.frame])
        for number, event in enumerate(iter_event_rows(dupacks), 1)
    ]


def _classify_as_wireshark(packets: PacketColumns, snd_una: int) -> dict[int, tuple[str, int | None]]:
    """Label ACKs of `snd_una` as Wireshark 4.0 does: a duplicate is a pure ACK with unchanged number and window."""
    acks = packets.acks
    rows = np.flatnonzero(acks["ack"] == snd_una)
    with_data = np.isin(acks["frame"][rows], packets.peer_data["frame"])
    labels: dict[int, tuple[str, int | None]] = {}
    count = 0
    for row, carries_data in zip(rows.tolist(), with_data.tolist(), strict=True):
        if carries_data:
            label = "data"
        elif row and acks["ack"][row - 1] != snd_una:
            label, count = "advance", 0
        elif not row or acks["rwnd"][row] <= 0:
            label = "unknown"
        elif acks["rwnd"][row] != acks["rwnd"][row - 1]:
            label = "window_update"
        else:
            label, count = "duplicate", count + 1
        labels[int(acks["frame"][row])] = (label, count if label == "duplicate" else None)
    return labels
