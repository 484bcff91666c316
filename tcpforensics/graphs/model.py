"""The graph data model, independent of the plotting library."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.graphs.downsampling import Float64Array, PlotView, ValueGetter, downsample_rows
from tcpforensics.graphs.theme import CAUSE_FILLS, EVENT_STYLES, FillStyle, PlotStyle
from tcpforensics.timeseries.packets import Columns, PacketColumns, get_events
from tcpforensics.tracking import event_kinds

TIME_LABEL = "Time since the capture's first frame (s)"
# Recorded on the peer flow.
PEER_EVENT_KINDS = (event_kinds.DUPLICATE_ACK, event_kinds.ZERO_WINDOW, event_kinds.ECN_ECHO)


@dataclass
class Layer:
    style: PlotStyle
    time: Float64Array
    value: Float64Array
    frame: Float64Array = field(default_factory=lambda: np.empty(0))  # empty if the points are not packets
    length: Float64Array | None = None  # bar heights, measured from `value`
    source_count: int = 0  # point count before downsampling
    sets_scale: bool = True  # if False, the layer may be clipped


class ReferenceLine(NamedTuple):
    style: PlotStyle
    value: float


class ShadedRegion(NamedTuple):
    fill: FillStyle
    periods: list[tuple[float, float]]


class Callout(NamedTuple):
    time: float
    value: float
    text: str


@dataclass
class Panel:
    """One subplot. A panel with the `unit` "band" has only shaded regions."""

    name: str
    unit: Literal["sequence", "B", "bit/s", "ms", "segments", "band"]
    view: PlotView
    layers: list[Layer] = field(default_factory=list)
    levels: list[ReferenceLine] = field(default_factory=list)
    shades: list[ShadedRegion] = field(default_factory=list)
    callouts: list[Callout] = field(default_factory=list)
    heading: str = ""
    legend_title: str = ""
    logarithmic: bool = False
    x_label: str = TIME_LABEL

    def __post_init__(self) -> None:
        self.layers = [layer for layer in self.layers if len(self.get_visible_values(layer))]

    def with_layers(self, layers: Iterable[Layer]) -> Panel:
        return replace(self, layers=[*self.layers, *layers])

    def get_visible_values(self, layer: Layer) -> Float64Array:
        """Return the values of `layer` within the view, plus the last earlier point of a line that enters it."""
        in_view = self.view.contains_times(layer.time)
        if layer.style.shape in ("steps", "line"):
            in_view[:-1] |= (layer.time[:-1] < self.view.start) & (layer.time[1:] >= self.view.start)
        values = layer.value[in_view]
        if layer.length is not None:
            values = np.concatenate([values, values + layer.length[in_view]])
        return values[~np.isnan(values)]

    @property
    def is_empty(self) -> bool:
        return not (self.shades if self.unit == "band" else self.layers)


class PlotData:
    """A flow with its packets and events. Among several flows it has the name `label`, and time 0 is `time_origin`."""

    def __init__(self, capture: Capture, flow: FlowResult, label: str = "", time_origin: float = 0.0) -> None:
        self.label, self.time_origin = label or f"stream {flow.stream}, port {flow.src_port}", time_origin
        self.capture, self.flow, self.packets = capture, flow, PacketColumns(flow)
        self.packet_count = flow.track.counters.packets + flow.peer.counters.packets  # both directions

    @cached_property
    def connection_events(self) -> Columns:
        return get_events(self.capture, self.flow)

    def get_events(self, kind: int) -> Columns:
        """Return the events of `kind` that apply to this flow's data."""
        table = self.connection_events
        rows = np.flatnonzero((table["kind"] == kind) & (table["flow"] == self.flow.id ^ (kind in PEER_EVENT_KINDS)))
        return {name: table[name][rows] for name in ("frame", "time", "seq", "length")}

    def build_event_layer(self, kind: int, view: PlotView, get_values: ValueGetter = lambda rows: rows["seq"]) -> Layer:
        """Build the markers for events of `kind`. The label includes the event count within `view`."""
        table, style = self.get_events(kind), EVENT_STYLES[kind]
        count = np.count_nonzero(view.contains_times(table["time"]))
        return build_layer(style._replace(label=f"{style.label} ({count:,})"), table, get_values, view)

    def get_frame_time(self, frame: int) -> float | None:
        """Return the time of `frame`, or None if it is not a packet of this connection."""
        for table in (*vars(self.packets).values(), self.connection_events):
            if (row := find_frame_row(table, frame)) is not None:
                return float(table["time"][row])
        return None

    def get_sack_blocks(self, frame: int) -> list[tuple[int, int]]:
        """Return the left and right edges of the SACK blocks in `frame`, an ACK of this flow's data."""
        sacks = self.packets.sacks
        rows = range(bisect_left(sacks["frame"], frame), bisect_right(sacks["frame"], frame))
        return [(int(sacks["left"][row]), int(sacks["right"][row])) for row in rows]

    def get_cause_regions(self, view: PlotView, *selected: str) -> dict[str, ShadedRegion]:
        """Return the intervals within `view` by cause: for the `selected` causes, or for all if it is empty."""
        regions: dict[str, ShadedRegion] = {}
        for interval in self.flow.timeline:
            cause, start, end = interval.cause, interval.start, interval.end
            if max(start, view.start) < min(end, view.end) and (not selected or cause in selected):
                regions.setdefault(cause, ShadedRegion(CAUSE_FILLS[cause], [])).periods.append((start, end))
        return regions


def merge_layers(first: Layer, second: Layer) -> Layer:
    """Merge two layers by time with a stable sort; `first` wins ties."""
    times = np.concatenate([np.maximum.accumulate(first.time), np.maximum.accumulate(second.time)])
    order = np.argsort(times, kind="stable")
    values, frames = np.concatenate([first.value, second.value]), np.concatenate([first.frame, second.frame])
    source_count = first.source_count + second.source_count
    return Layer(first.style, times[order], values[order], frames[order], source_count=source_count)


def find_frame_row(table: Columns, frame: int) -> int | None:
    row = bisect_left(table["frame"], frame)
    return row if row < len(table["frame"]) and table["frame"][row] == frame else None


def build_layer(
    style: PlotStyle,
    table: Columns,
    get_values: ValueGetter,
    view: PlotView,
    time_column: str = "time",
    get_lengths: ValueGetter | None = None,
) -> Layer:
    rows, source_count = downsample_rows(table, get_values, view, time_column)
    sampled = {name: column[rows] for name, column in table.items()}
    lengths = get_lengths(sampled) if get_lengths else None
    return Layer(style, sampled[time_column], get_values(sampled), sampled["frame"], lengths, source_count)
