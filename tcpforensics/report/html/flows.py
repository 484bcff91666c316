"""Serializes the panels, losses and evidence times of each graphed flow for the HTML report."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from tcpforensics.graphs import panels, sequence, views
from tcpforensics.graphs.downsampling import PlotView
from tcpforensics.graphs.model import Layer, Panel, PlotData
from tcpforensics.graphs.theme import FillStyle
from tcpforensics.report.html.evidence import get_frame_margin
from tcpforensics.report.html.packing import ArrayStore, pack_document
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.tracking.records import RecoveryEpisode

type Json = dict[str, Any]

BYTES_PER_ROW = 20  # initial estimate of page bytes per packet, over all panels
MIN_ROWS, MAX_ROWS = 64, 300_000  # per flow; more rows slow the browser
MAX_DOWNSAMPLED_ROWS = 60_000  # after downsampling, more rows add no visible detail
MAX_BUCKETS, ROWS_PER_BUCKET = 2000, 4
MAX_LISTED_LOSSES = 200  # zoom targets; all losses are still marked
US_PER_SECOND = 1e6
TIME_RANGE = attrgetter("start", "end")  # of a PlotView
PANELS: tuple[Callable[[PlotData, PlotView], Panel], ...] = (
    panels.build_cause_panel,
    partial(sequence.build_tcptrace_panel, centers_marks=False),  # so that a mark's tooltip has its sequence number
    panels.build_throughput_panel,
    panels.build_rtt_panel,
    panels.build_window_panel,
)


def pack_flows(
    plots: Sequence[PlotData], rules: RuleSet, max_bytes: int, cited_frames: Collection[int]
) -> dict[int, bytes]:
    """Return packed flows by id, within `max_bytes`. Only the largest flows are downsampled, all to the same size."""
    sizes = {plot.flow.id: _count_packets(plot) for plot in plots}
    max_rows, packed = min(MAX_ROWS, _compute_row_limit(sorted(sizes.values()), max_bytes // BYTES_PER_ROW)), {}
    while True:
        for plot in plots:
            fits = sizes[plot.flow.id] <= max_rows
            rows = max_rows if fits else min(MAX_DOWNSAMPLED_ROWS, max_rows // 2)  # the other half is for `focus`
            packed[plot.flow.id] = _pack_flow(plot, rules, rows, cited_frames)
        used_bytes = sum(map(len, packed.values()))
        if used_bytes <= max_bytes or max_rows <= MIN_ROWS:
            return packed
        max_rows = max(MIN_ROWS, int(0.85 * min(max_rows, max(sizes.values())) * max_bytes / used_bytes))


def _count_packets(plot: PlotData) -> int:
    return max(len(table["frame"]) for table in (plot.packets.data, plot.packets.acks, plot.packets.sacks))


def _compute_row_limit(sizes: list[int], rows: int) -> int:
    """Return the per-flow row limit at which the ascending `sizes` sum to `rows` (max-min fair allocation)."""
    for index, size in enumerate(sizes):
        if size * (len(sizes) - index) > rows:
            return max(MIN_ROWS, rows // (len(sizes) - index))
        rows -= size
    return max(MIN_ROWS, rows + max(sizes, default=0))


def _pack_flow(plot: PlotData, rules: RuleSet, rows: int, cited_frames: Collection[int]) -> bytes:
    flow, arrays = plot.flow, ArrayStore()
    diagnosis = rules.diagnose_flow(flow)
    frames = {*cited_frames, *(frame for item in (diagnosis.verdict, *diagnosis.findings) for frame in item.frames)}
    frame_times = {frame: time for frame in sorted(frames) if (time := plot.get_frame_time(frame)) is not None}
    losses = [episode for episode in flow.episodes if episode.number][:MAX_LISTED_LOSSES]
    focus = [*frame_times.values(), *(episode.start for episode in losses)]
    view, bucket_count = views.get_flow_view(flow, trim_idle=False), min(MAX_BUCKETS, rows // ROWS_PER_BUCKET)
    view = replace(view, bucket_count=bucket_count, sample_count=rows, focus_times=focus)
    document = {
        "extent": TIME_RANGE(view),
        "period": TIME_RANGE(views.get_flow_view(flow)),
        "frameTimes": frame_times,
        "frameMargin": get_frame_margin(flow),
        "losses": [_serialize_loss(plot, episode) for episode in losses],
        "panels": [_serialize_panel(panel, arrays) for build in PANELS if not (panel := build(plot, view)).is_empty],
    }
    return pack_document(document, arrays)


def _serialize_loss(plot: PlotData, episode: RecoveryEpisode) -> Json:
    time, period = plot.get_frame_time(episode.first_frame), TIME_RANGE(views.get_episode_view(plot.flow, episode))
    return {"frame": episode.first_frame, "time": episode.start if time is None else time, "period": period}


def _serialize_panel(panel: Panel, arrays: ArrayStore) -> Json:
    return {
        "name": panel.name,
        "unit": panel.unit,
        "legendTitle": panel.legend_title,
        "logarithmic": panel.logarithmic,
        "layers": [_serialize_layer(layer, arrays, 1000 if panel.unit == "ms" else 1) for layer in panel.layers],
        "levels": [{"label": s.label, "colour": s.colour, "dash": s.dash, "value": value} for s, value in panel.levels],
        "shades": [serialize_fill(f) | {"edges": arrays.add(np.ravel(t), US_PER_SECOND)} for f, t in panel.shades],
    }


def serialize_fill(fill: FillStyle) -> Json:
    return {"label": fill.label, "colour": fill.colour, "hatch": fill.hatch}


def _serialize_layer(layer: Layer, arrays: ArrayStore, scale: float) -> Json:
    style = layer.style
    appearance = {"colour": style.colour, "shape": style.shape, "size": style.size, "marker": style.marker}
    return appearance | {
        "dash": style.dash,
        "label": style.label,
        "time": arrays.add(layer.time, US_PER_SECOND),
        "value": arrays.add(layer.value, scale),
        "frame": arrays.add(layer.frame) if len(layer.frame) else None,
        "length": None if layer.length is None else arrays.add(layer.length),
        "total": layer.source_count,
        "setsScale": layer.sets_scale,
    }
