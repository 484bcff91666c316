"""The series table: the sender's state after each data packet and each ACK."""

from collections.abc import Callable, Sequence

import numpy as np

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common import containers
from tcpforensics.export.columns import BATCH_ROWS, Batch, EpochArray, LabelArray
from tcpforensics.export.tables import FLOW_KEY, Category, Column, Epoch, Table
from tcpforensics.timeseries import packets, sender_series
from tcpforensics.timeseries.named_phases import PHASE_NAMES

SERIES = Table(
    "series",
    Column("epoch", Epoch, "s", "When the sender handled the packet."),
    *FLOW_KEY,
    Column("in_flight_bytes", int | None, "bytes", "Data sent but not ACKed."),
    Column("rwnd_bytes", int | None, "bytes", "The receive window; null while its scale is unknown."),
    Column("rtt_ms", float | None, "ms", "This ACK's RTT sample."),
    Column("cwnd_segments", int | None, "segments", "The estimated congestion window."),
    Column("ssthresh_segments", int | None, "segments", "The estimated slow start threshold."),
    Column("srtt_ms", float | None, "ms", "The smoothed RTT."),
    Column("delivered_bytes", int, "bytes", "Data ACKed or SACKed so far."),
    Column("frame", int, "", "The packet's frame number."),
    Column("time_s", float, "s", "`epoch`, relative to the first frame."),
    Column("rttvar_ms", float | None, "ms", "The RTT variation (RFC 6298 §2)."),
    Column("rto_ms", float | None, "ms", "The retransmission timeout before any backoff."),
    Column("phase", Category, "", "The phase of congestion control; `unknown` where the capture does not show it."),
    Column("cubic_w_max_segments", float | None, "segments", "CUBIC's W_max, in congestion avoidance."),
    Column("cubic_k_s", float | None, "s", "CUBIC's K: the time from the end of recovery to W_max."),
)

type RowRange = tuple[int, str, str, int]  # (stream, src, dst, row count) of consecutive rows of one flow


class SeriesBatcher:
    """Passes rows to `on_batch` in batches of `BATCH_ROWS`, splitting large flows and combining small ones."""

    def __init__(self, on_batch: Callable[[Batch], None]) -> None:
        self._on_batch = on_batch
        self._ranges: list[RowRange] = []
        self._rows = containers.FloatArray()
        self._free_rows = BATCH_ROWS
        self._origin_ns = 0

    def add(self, flow: FlowResult, origin_ns: int) -> None:
        self._origin_ns = origin_ns
        iterator = sender_series.create_state_iterator(flow)
        while count := min(iterator.count_remaining(), self._free_rows):
            iterator.append_rows(self._rows, count)
            self._ranges.append((flow.stream, flow.src, flow.dst, count))
            self._free_rows -= count
            if not self._free_rows:
                self.flush()

    def flush(self) -> None:
        """Pass the pending rows to `on_batch`. The batch is valid only during that call: its buffer is reused."""
        if self._ranges:
            self._on_batch(_build_batch(self._ranges, sender_series.get_state_columns(self._rows), self._origin_ns))
        self._ranges, self._rows.size, self._free_rows = [], 0, BATCH_ROWS


def build_series_batch(flow: FlowResult, origin_ns: int) -> Batch:
    rows = sender_series.build_state_series(flow)
    return _build_batch([(flow.stream, flow.src, flow.dst, len(rows["time"]))], rows, origin_ns)


def _build_batch(ranges: Sequence[RowRange], rows: packets.Columns, origin_ns: int) -> Batch:
    streams, senders, receivers, counts = zip(*ranges, strict=True)
    index = np.repeat(np.arange(len(ranges)), counts)
    times: Batch = {"epoch": EpochArray(rows["time"], origin_ns), "time_s": rows["time"]}
    endpoints = {"src": LabelArray(index, senders), "dst": LabelArray(index, receivers)}
    phases = {"phase": LabelArray(rows["phase"].astype(np.intp), PHASE_NAMES)}
    return {**rows, **times, **endpoints, **phases, "stream": np.array(streams, dtype=np.float64)[index]}
