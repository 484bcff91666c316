"""Computes the values of `definitions.py` from one connection's frames."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from statistics import median
from typing import Any

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.capture.flags import ACK, RST, SYN
from tcpforensics.metrics import Metrics
from tcpforensics.timeseries.packets import get_events
from tcpforensics.tools.tables import loss_labels
from tcpforensics.tools.tables.definitions import DEFINITIONS, TABLE_COLUMNS
from tcpforensics.tools.tables.frames import Frame
from tcpforensics.tools.tables.loss_labels import LossLabels, Row
from tcpforensics.tracking.event_kinds import EVENT_NAMES
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD

RTT_GAIN = 1 / 8  # RFC 6298 §2.3


class CourseTables:
    """`values` by name, None where the capture lacks the frames; and the `frames` that each scalar comes from."""

    def __init__(self, capture: Capture, flow: FlowResult, frames: Sequence[Frame]) -> None:
        self.values: dict[str, Any] = dict.fromkeys(DEFINITIONS)
        self.frames: dict[str, list[int]] = {}
        self._mss = Metrics(flow)["mss"]
        self._data = [frame for frame in frames if frame.from_sender and frame.payload_bytes]
        self._acks = [f for f in frames if not f.from_sender and f.flags & (SYN | RST | ACK) == ACK]
        self._advances = _find_advances(self._acks, self._data)
        self._add_handshake(frames)
        self._add_losses(capture, flow, LossLabels(frames))
        self._add_segments()
        self._add_rounds()
        if self._advances:
            self._add_totals(frames)

    def _set_value(self, name: str, value: object, *frames: Frame) -> None:
        self.values[name], self.frames[name] = value, [frame.number for frame in frames]

    def _set_count(self, name: str, rows: list[Row]) -> None:
        self.values[name], self.frames[name] = len(rows), [row["frame"] for row in rows]

    def _find_covering_ack(self, segment: Frame) -> Frame | None:
        index = bisect_left(self._advances, segment.end, key=lambda ack: ack.ack)
        return self._advances[index] if index < len(self._advances) else None

    def _count_segments(self, frames: Sequence[Frame]) -> int:
        return sum(ceil(frame.payload_bytes / (self._mss or frame.payload_bytes)) for frame in frames)

    def _add_handshake(self, frames: Sequence[Frame]) -> None:
        if syn := next((frame for frame in frames if frame.flags & (SYN | ACK) == SYN), None):
            self._set_value("syn_seq_raw", syn.seq_raw, syn)
        if syn_ack := next((frame for frame in frames if frame.flags & (SYN | ACK) == SYN | ACK), None):
            self._set_value("synack_seq_raw", syn_ack.seq_raw, syn_ack)
            self._set_value("synack_ack_raw", syn_ack.ack_raw, syn_ack)
            self._set_value("synack_window_bytes", syn_ack.window, syn_ack)
            if smallest := min(self._acks, key=lambda ack: ack.window, default=None):
                self._set_value("min_ack_window_bytes", smallest.window, smallest)

    def _add_losses(self, capture: Capture, flow: FlowResult, labels: LossLabels) -> None:
        events, reasons = get_events(capture, flow), dict[int, str]()
        for frame, kind in zip(events["frame"].tolist(), events["kind"].tolist(), strict=True):
            if (name := EVENT_NAMES[int(kind)]).startswith(("retransmit_", "out_of_order")):
                reasons[int(frame)] = name
        rows = [row | {"tcpforensics": reasons.get(row["frame"])} for row in labels.retransmissions]
        triples = [row for row in rows if row["textbook"] == loss_labels.TRIPLE_DUPLICATE]
        fast = [row for row in rows if row["wireshark"] == loss_labels.FAST_RETRANSMISSION]
        first_acks = [row for row in labels.duplicate_acks if triples and row["ack"] == triples[0]["seq"]]
        self.values |= {
            "retransmission_table": rows,
            "triple_duplicate_table": triples,
            "wireshark_fast_table": fast,
            "duplicate_ack_table": labels.duplicate_acks,
            "first_triple_acks": [row for row in first_acks if row["number"]][:DUPACK_THRESHOLD],
            "wireshark_duplicate_acks": [r for r in labels.duplicate_acks if r["wireshark"] == loss_labels.DUP_ACK],
        }
        self._set_count("retransmitted_frames", rows)
        self._set_count("triple_duplicate_frames", triples)
        self._set_count("timeout_frames", [row for row in rows if row["textbook"] == loss_labels.TIMEOUT])
        self._set_count("wireshark_fast_frames", fast)
        labelled = [row for row in rows if row["wireshark"] != loss_labels.OUT_OF_ORDER]
        self._set_count("wireshark_retransmitted_frames", labelled)
        self._set_count("window_full_frames", [{"frame": number} for number in labels.window_full_frames])

    def _add_segments(self) -> None:
        retransmitted = set(self.frames["retransmitted_frames"])
        segments, exchanges, estimate = [], [], None
        for frame in self._data:
            if frame.number in retransmitted:
                continue
            common = {"frame": frame.number, "seq": frame.seq, "seq_raw": frame.seq_raw}
            segment: Row = dict.fromkeys(TABLE_COLUMNS["first_segments"]) | common
            segment |= {"payload_bytes": frame.payload_bytes, "header_bytes": frame.header_bytes}
            segment["sent_s"] = _to_seconds(frame)
            exchange: Row = dict.fromkeys(TABLE_COLUMNS["first_exchanges"]) | common
            exchange |= {"ack": frame.ack, "ack_raw": frame.ack_raw}
            exchange |= {"window_raw": frame.window_raw, "window_bytes": frame.window}
            if (ack := self._find_covering_ack(frame)) and ack.number > frame.number:
                rtt_ms = (ack.time_ns - frame.time_ns) / 1e6
                estimate = rtt_ms if estimate is None else (1 - RTT_GAIN) * estimate + RTT_GAIN * rtt_ms
                segment |= {"ack_frame": ack.number, "acked_s": _to_seconds(ack)}
                segment |= {"rtt_ms": round(rtt_ms, 3), "estimated_rtt_ms": round(estimate, 3)}
                exchange |= {"ack_frame": ack.number, "reply_seq_raw": ack.seq_raw, "reply_ack_raw": ack.ack_raw}
                exchange |= {"reply_window_raw": ack.window_raw, "reply_window_bytes": ack.window}
            segments.append(segment)
            exchanges.append(exchange)
        self.values |= {"first_segments": segments, "first_exchanges": exchanges}

    def _add_rounds(self) -> None:
        rounds: list[tuple[list[Frame], Frame | None]] = []
        for frame in self._data:
            if not rounds or ((ack := rounds[-1][1]) is not None and ack.number < frame.number):
                rounds.append(([], self._find_covering_ack(frame)))
            rounds[-1][0].append(frame)
        self.values["round_table"] = [
            {
                "round": number,
                "frame": frames[0].number,
                "sent_s": _to_seconds(frames[0]),
                "frames": len(frames),
                "segments": self._count_segments(frames),
                "payload_bytes": sum(frame.payload_bytes for frame in frames),
                "ack_frame": ack and ack.number,
            }
            for number, (frames, ack) in enumerate(rounds, 1)
        ]

    def _add_totals(self, frames: Sequence[Frame]) -> None:
        first, last = self._data[0], self._advances[-1]
        data_end = max(frame.end for frame in self._data)
        edges = [first.end - first.payload_bytes, *(min(ack.ack, data_end) for ack in self._advances)]
        steps = [end - start for start, end in pairwise(edges)]
        self.values["ack_steps"] = [
            {"frame": ack.number, "time_s": _to_seconds(ack), "ack": ack.ack, "acked_bytes": step}
            for ack, step in zip(self._advances, steps, strict=True)
        ]
        middle = median(steps)
        self._set_value("median_ack_step_bytes", int(middle) if middle == int(middle) else middle, *self._advances)
        self._set_value("acked_bytes", sum(steps), first, last)
        self._set_rate("throughput_bps", sum(steps), first, last)
        sent = [frame for frame in frames if frame.from_sender]
        self._set_rate(
            "tcp_throughput_bps", sum(f.header_bytes + f.payload_bytes for f in sent), sent[0], self._acks[-1]
        )
        first_ack = next((ack for ack in self._acks if ack.number > first.number), None)
        if first_ack and self.values["syn_seq_raw"] is not None:
            flight = [frame for frame in self._data if frame.number < first_ack.number]
            self._set_value("first_flight_segments", self._count_segments(flight), *flight)

    def _set_rate(self, name: str, byte_count: int, first: Frame, last: Frame) -> None:
        if last.time_ns > first.time_ns:
            self._set_value(name, round(8e9 * byte_count / (last.time_ns - first.time_ns)), first, last)


def _find_advances(acks: Sequence[Frame], data: Sequence[Frame]) -> list[Frame]:
    """Return the `acks` that cover new payload. The ACK of a FIN alone covers none."""
    if not data:
        return []
    advances, highest, data_end = [], data[0].end - data[0].payload_bytes, max(frame.end for frame in data)
    for ack in acks:
        if highest < min(ack.ack, data_end):
            advances.append(ack)
            highest = ack.ack
    return advances


def _to_seconds(frame: Frame) -> float:
    return round(frame.time_ns / 1e9, 6)
