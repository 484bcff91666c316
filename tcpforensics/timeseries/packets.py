"""The tracker's tables as NumPy columns. Requires `Query.packets` or `Query.events`."""

from collections.abc import Iterator, Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow_ids import get_stream
from tcpforensics.common.containers import FloatArray
from tcpforensics.tracking import recorder
from tcpforensics.tracking.recorder import EVENT_COLUMNS, PacketTables

type Columns = dict[str, NDArray[np.float64]]
BATCH_ROWS = 4000  # fits in the CPU cache during transposition to columns
CWND_HIDING_CAUSES = (
    "receive_window", "receiver_application", "send_buffer", "sender_application", "round_trips",
    "nagle_delayed_ack", "undetermined", "idle",
)  # fmt: skip


def view_columns(table: FloatArray, names: Sequence[str]) -> Columns:
    """Return the columns of `table` by name, as views without copying."""
    return dict(zip(names, _view_matrix(table, names).T, strict=True))


def _view_matrix(table: FloatArray, names: Sequence[str]) -> NDArray[np.float64]:
    return np.frombuffer(table.values(), dtype=np.float64).reshape(-1, len(names))


class PacketColumns:
    """Per-packet columns of a flow and its ACKs, as described in `tracking/recorder.py`."""

    def __init__(self, flow: FlowResult) -> None:
        tables, peer = (track.recorder.packet_tables or PacketTables() for track in (flow.track, flow.peer))
        self.data = view_columns(tables.data, recorder.DATA_COLUMNS)
        self.acks = view_columns(tables.acks, recorder.ACK_COLUMNS)
        self.sacks = view_columns(tables.sacks, recorder.SACK_COLUMNS)
        self.control = view_columns(tables.control, recorder.CONTROL_COLUMNS)
        self.peer_data = view_columns(peer.data, recorder.DATA_COLUMNS)
        self.peer_acks = view_columns(peer.acks, recorder.ACK_COLUMNS)
        self.peer_control = view_columns(peer.control, recorder.CONTROL_COLUMNS)


def get_rwnd(acks: Columns) -> NDArray[np.float64]:
    return np.where(acks["rwnd"] < 0, np.nan, acks["rwnd"])  # negative if the window scale is unknown


def get_events(capture: Capture, flow: FlowResult | None = None) -> Columns:
    """Return all events, or those of the connection of `flow`, sorted by frame."""
    rows = _find_event_rows(capture, flow)
    return concatenate_batches(_iter_events_at(capture, rows, BATCH_ROWS), EVENT_COLUMNS, len(rows))


def iter_event_batches(capture: Capture, batch_size: int) -> Iterator[Columns]:
    """Yield all events in frame order, `batch_size` at a time, without copying the whole table."""
    return _iter_events_at(capture, _find_event_rows(capture, None), batch_size)


def _find_event_rows(capture: Capture, flow: FlowResult | None) -> NDArray[np.intp]:
    table = view_columns(capture.events, EVENT_COLUMNS)
    if flow is None:
        return np.argsort(table["frame"], kind="stable")
    rows = np.flatnonzero(get_stream(table["flow"].astype(np.int64)) == flow.stream)
    return rows[np.argsort(table["frame"][rows], kind="stable")]


def _iter_events_at(capture: Capture, rows: NDArray[np.intp], batch_size: int) -> Iterator[Columns]:
    """Yield the events at `rows`. Gathering whole rows is several times faster than one pass per column."""
    table = _view_matrix(capture.events, EVENT_COLUMNS)
    for start in range(0, len(rows), batch_size):
        yield dict(zip(EVENT_COLUMNS, table.take(rows[start : start + batch_size], axis=0).T, strict=True))


def concatenate_batches(batches: Iterator[Columns], names: Sequence[str], count: int) -> Columns:
    """Concatenate `batches` of `BATCH_ROWS` rows into one array per column, which a DataFrame can use uncopied."""
    result = {name: np.empty(count) for name in names}
    for start, batch in zip(range(0, count, BATCH_ROWS), batches, strict=True):
        for name, column in result.items():
            column[start : start + BATCH_ROWS] = batch[name]
    return result


def is_cwnd_observable(flow: FlowResult, times: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return, for each of `times` (as in the `sent` column), whether bytes in flight reflect cwnd."""
    starts, observable = zip(*get_cwnd_observability(flow), strict=True)
    return np.array(observable)[np.searchsorted(starts, times, side="right") - 1]


def get_cwnd_observability(flow: FlowResult) -> list[tuple[float, float]]:
    """Return (time, whether cwnd is observable from then on) pairs."""
    steps = [(interval.start, interval.cause not in CWND_HIDING_CAUSES) for interval in flow.timeline]
    return [(-inf, bool(steps) and steps[0][1]), *steps[1:]]
