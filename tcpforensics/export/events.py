"""The events table, and its text format."""

from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow_ids import get_stream
from tcpforensics.export.columns import BATCH_ROWS, Batch, EpochArray, LabelArray
from tcpforensics.export.tables import FLOW_KEY, Category, Column, Epoch, Table
from tcpforensics.timeseries import packets
from tcpforensics.tracking.event_kinds import EVENT_NAMES, ICMP_TOO_BIG, SPURIOUS_RETRANSMIT, UNKNOWN_RETRANSMIT

EVENTS = Table(
    "events",
    Column("frame", int, "", "The frame that shows the event."),
    Column("epoch", Epoch, "s", "The frame's timestamp."),
    *FLOW_KEY,
    Column("event", Category, "", "The event type."),
    Column("time_s", float, "s", "The time since the first frame."),
    Column("seq", int, "bytes", "The relative sequence number; for an ACK, the acknowledgment number."),
    Column("length", int, "bytes", "The payload length."),
    Column("segments", int, "segments", "The number of wire-sized segments."),
    Column("earlier_frame", int | None, "", "The previous transmission of retransmitted data."),
    Column("trigger_frame", int | None, "", "The ACK that triggered a retransmission, or the start of its timer."),
    Column("delay_ms", float | None, "ms", "The time since `trigger_frame`."),
    Column("duplicate_acks", int | None, "", "Duplicate ACKs before a retransmission; for one of them, its number."),
    Column("episode", int | None, "", "The recovery episode of a retransmission."),
)
INTEGER_COLUMNS = ("frame", "flow", "kind", "seq", "length", "earlier_frame", "trigger_frame", "duplicate_acks")


def select_events(capture: Capture, names: Collection[str] = EVENT_NAMES) -> Iterator[packets.Columns]:
    """Yield non-empty batches of the events whose type is in `names`, in frame order."""
    kinds = [kind for kind, name in enumerate(EVENT_NAMES) if name in names]
    for batch in packets.iter_event_batches(capture, BATCH_ROWS):
        if (mask := np.isin(batch["kind"], kinds)).any():
            yield batch if mask.all() else {name: column[mask] for name, column in batch.items()}


def build_event_batch(capture: Capture, events: packets.Columns) -> Batch:
    flows, flow_index = np.unique(events["flow"].astype(np.intp), return_inverse=True)
    endpoints = list(map(capture.get_endpoints, flows.tolist()))
    # `epoch` is the frame's original timestamp, as in Wireshark, without the corrections for backward clock steps.
    steps = np.array([(0, 0.0), *capture.clock_steps])
    correction = steps[np.searchsorted(steps[:, 0], events["frame"], side="right") - 1, 1]
    return {
        **{name: events[name] for name in ("frame", "seq", "length", "segments")},
        **{name: _mask_below(1, events[name]) for name in ("earlier_frame", "trigger_frame", "episode")},
        "epoch": EpochArray(events["time"] - correction, capture.facts.first_time_ns),
        "stream": get_stream(flows).astype(np.float64)[flow_index],
        "src": LabelArray(flow_index, [src for src, _ in endpoints]),
        "dst": LabelArray(flow_index, [dst for _, dst in endpoints]),
        "event": LabelArray(events["kind"].astype(np.intp), EVENT_NAMES),
        "time_s": events["time"],
        "delay_ms": 1000 * _mask_below(0, events["delay"]),
        "duplicate_acks": _mask_below(0, events["duplicate_acks"]),
    }


def format_events(capture: Capture, names: Collection[str]) -> Iterator[str]:
    """Yield a header line, then batches of aligned lines."""
    flow_width = max((len(first) + len(second) + 3 for first, second in capture.endpoints.values()), default=0)
    frame_width, event_width = max(len("frame"), len(str(capture.facts.frames))), max(map(len, EVENT_NAMES))
    yield f"{'frame':>{frame_width}} {'time':>12} stream  {'from → to':{flow_width}}  {'event':{event_width}}  detail\n"
    line_format = f"%{frame_width}d %12.6f %s  %-{event_width}s  %s\n"  # twice as fast as an f-string with widths
    for batch in select_events(capture, names):
        frames, flows, kinds, *evidence = (batch[name].astype(np.int64).tolist() for name in INTEGER_COLUMNS)
        labels = {i: f"{get_stream(i):6}  {' → '.join(capture.get_endpoints(i)):{flow_width}}" for i in set(flows)}
        details = map(_format_detail, kinds, *evidence, batch["delay"].tolist(), strict=True)
        columns = frames, batch["time"].tolist(), map(labels.get, flows), map(EVENT_NAMES.__getitem__, kinds), details
        yield "".join(map(line_format.__mod__, zip(*columns, strict=True)))


def _format_detail(
    kind: int, seq: int, length: int, earlier_frame: int, trigger_frame: int, dupacks: int, delay: float
) -> str:
    seq_text = f"seq {seq}:{seq + length}" if length else f"at {seq}"
    if kind == ICMP_TOO_BIG:
        return f"MTU {length}" if length else "no MTU stated"
    if kind == SPURIOUS_RETRANSMIT:
        return f"{seq_text}, shown by frame {trigger_frame}" if trigger_frame else seq_text
    if kind > UNKNOWN_RETRANSMIT:
        return f"{seq_text}, number {dupacks}" if dupacks > 0 else seq_text
    parts = [seq_text, f"repeats frame {earlier_frame}" if earlier_frame else "earlier copy not captured"]
    if trigger_frame and delay >= 0:
        parts.append(f"{1000 * delay:.1f} ms after frame {trigger_frame}")
    if dupacks > 0:
        parts.append(f"{dupacks} dupACK{'s' * (dupacks > 1)} before it")
    return ", ".join(parts)


def _mask_below(minimum: int, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Replace `values` below `minimum`, the tracker's sentinels for "unset", with NaN."""
    return np.where(values >= minimum, values, np.nan)
