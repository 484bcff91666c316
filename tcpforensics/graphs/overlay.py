"""Draws several flows, of one capture or of several, on one graph with a colour for each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tcpforensics.analysis.flow.upstream_queue import is_flight_hidden
from tcpforensics.graphs import congestion, panels, sequence, theme
from tcpforensics.graphs.downsampling import PlotView
from tcpforensics.graphs.model import Layer, Panel, PlotData
from tcpforensics.metrics.path import get_bottleneck_bps


class OverlaySpec(NamedTuple):
    build_panel: Callable[[PlotData, PlotView], Panel]
    styles: tuple[theme.PlotStyle, ...]  # of the layers to keep; all but the first are lower bounds
    legend_title: str = ""


OVERLAY_SPECS = frozendict(
    cwnd=OverlaySpec(congestion.build_cwnd_panel, (theme.CWND, theme.CWND_LOWER_BOUND, theme.PACED_FLIGHT)),
    throughput=OverlaySpec(panels.build_throughput_panel, (theme.DELIVERED_RATE,), "delivered, as a moving average"),
    rtt=OverlaySpec(panels.build_rtt_panel, (theme.SMOOTHED_RTT,), "smoothed (SRTT)"),
    stevens=OverlaySpec(sequence.build_stevens_panel, (theme.SEGMENT_DOTS,)),
)
ALIGNED_TIME_LABEL = "Time since each capture's first flow began (s)"
LINE_WIDTH, MARK_SIZE = 1.3, 4.5


def build_overlay_panel(kind: str, datasets: Sequence[PlotData], view: PlotView) -> Panel:
    """Overlay the flows' panels of `kind`. The times of `view` count from each flow's `time_origin`."""
    spec, flow_panels, lines, marks = OVERLAY_SPECS[kind], [], [], []
    for plot_data, colour in zip(datasets, theme.FLOW_COLOURS, strict=False):
        origin = plot_data.time_origin
        flow_panels.append(spec.build_panel(plot_data, replace(view, start=view.start + origin, end=view.end + origin)))
        for layer in flow_panels[-1].layers:
            style = layer.style
            if style in spec.styles:
                label = plot_data.label + ": cwnd is at least this" * (style != spec.styles[0])
                size = style.size if style.shape == "dots" else LINE_WIDTH
                lines.append(_restyle_layer(layer, origin, style._replace(label=label, colour=colour, size=size)))
            elif style.label in congestion.REDUCTION_LABELS.values() and not is_flight_hidden(plot_data.flow):
                marks.append(_restyle_layer(layer, origin, style._replace(colour=theme.BLACK, size=MARK_SIZE)))
    # In one capture, the highest estimate is the link's rate, since the other flows may have measured only their share.
    best = flow_panels[max(range(len(datasets)), key=lambda index: get_bottleneck_bps(datasets[index].flow) or 0)]
    panel = Panel(best.name, best.unit, view, [*lines, *marks], legend_title=spec.legend_title)
    if all(plot_data.capture is datasets[0].capture for plot_data in datasets):
        return replace(panel, levels=best.levels)
    return replace(panel, x_label=ALIGNED_TIME_LABEL)


def _restyle_layer(layer: Layer, origin: float, style: theme.PlotStyle) -> Layer:
    return replace(layer, style=style, time=layer.time - origin)
