"""Builds complete figures without pyplot or a display. The flows must be analysed with packets and events retained."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from matplotlib.figure import Figure

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow.upstream_queue import is_flight_hidden
from tcpforensics.common import units
from tcpforensics.common.outputs import Destination, write_atomic
from tcpforensics.common.source import Source
from tcpforensics.graphs import (
    GRAPH_KINDS,
    MAX_FLOWS_PER_GRAPH,
    PlotOptions,
    congestion,
    panels,
    sequence,
    theme,
    views,
)
from tcpforensics.graphs.downsampling import PlotView
from tcpforensics.graphs.drawing import BAND_HEIGHT, stack_panels
from tcpforensics.graphs.ladder import build_ladder_figure
from tcpforensics.graphs.model import Panel, PlotData
from tcpforensics.graphs.overlay import build_overlay_panel
from tcpforensics.graphs.sslog import read_flow_logs
from tcpforensics.metrics.path_values import count_loss_episodes, get_median_rtt_ms
from tcpforensics.metrics.transfer_values import get_duration_s, get_goodput_bps, is_unidirectional
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.timeseries.packets import CWND_HIDING_CAUSES

TITLES = frozendict(
    stevens="Sequence numbers over time (Stevens)",
    tcptrace="Segments, ACKs and the window (tcptrace)",
    throughput="Throughput",
    rtt="Round-trip time",
    window="Receive window and bytes in flight",
    cwnd="Congestion window",
    ladder="Time diagram",
)
SINGLE_PANEL_BUILDERS = frozendict(
    stevens=sequence.build_stevens_panel,
    throughput=panels.build_throughput_panel,
    rtt=panels.build_timer_panel,
    window=panels.build_static_window_panel,
)
TALL_HEIGHT, MEDIUM_HEIGHT, SHORT_HEIGHT = 4.0, 2.6, 1.5  # inches
MAX_PACKETS_WITHOUT_DETAIL = 300  # with more, a recovery is illegible in the full graph
DETAIL_RTTS = 5  # width of the detail panel of a lossless flow
MIN_LEGIBLE_SHARE = 0.03  # of the time axis; a shorter slow start gets a detail panel
SLOW_START_ZOOM = 2  # that panel's period, in lengths of the slow start
MAX_LADDER_OVERVIEW_PACKETS = 16  # up to this count, the overview is a ladder diagram
MAX_PLOTTED_FLOWS = 20  # per output directory; each takes a few seconds

type Flows = Sequence[FlowResult]
type PanelStack = list[tuple[Panel, float]]  # (panel, height in inches)

_load_builtin_rules = cache(RuleSet)


def build_figure(
    kind: str, capture: Capture, flows: Flows, options: PlotOptions | None = None, rules: RuleSet | None = None
) -> Figure:
    """Build the graph `kind` of one capture. Only `cwnd` uses more than `flows[0]`."""
    datasets = [PlotData(capture, flow) for flow in flows[: MAX_FLOWS_PER_GRAPH if kind == "cwnd" else 1]]
    return build_flows_figure(kind, datasets, options or PlotOptions(), rules)


def build_flows_figure(
    kind: str, datasets: list[PlotData], options: PlotOptions, rules: RuleSet | None = None
) -> Figure:
    """Build the graph `kind`, or a ladder diagram if it is empty. Several `datasets` need one of `OVERLAY_KINDS`."""
    options.validate_kind(kind)
    if kind != "ladder" and (figure := _build_graph(kind, datasets, options, rules)):
        return figure
    flow, title = datasets[0].flow, _format_title(kind, datasets, options, rules)
    if kind not in ("ladder", "overview"):
        title = f"No {kind} graph: {_explain_empty_graph(flow, options)}. The packets instead"
    return build_ladder_figure(datasets[0], options, title, _format_subtitle(flow))


def render_figure(figure: Figure, image_format: str) -> bytes:
    """Encode `figure` in `image_format`, one of `IMAGE_FORMATS`."""
    figure.savefig(file := io.BytesIO(), format=image_format, dpi="figure")
    return file.getvalue()


def write_plots(
    directory: Destination, capture: Capture, flows: Flows, inputs: Sequence[Source] = (), rules: RuleSet | None = None
) -> list[Path]:
    """Write every nonempty graph of the first `MAX_PLOTTED_FLOWS` flows, creating `directory` if needed."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    paths = []
    for name, figure in _iter_figures([PlotData(capture, flow) for flow in flows[:MAX_PLOTTED_FLOWS]], rules):
        paths.append(Path(directory, f"{name}.png"))
        write_atomic(paths[-1], render_figure(figure, "png"), inputs)
    return paths


def _iter_figures(datasets: list[PlotData], rules: RuleSet | None) -> Iterator[tuple[str, Figure]]:
    for plot_data in datasets:
        flow = plot_data.flow
        name = f"stream{flow.stream}-{'server' if flow.from_server else 'client'}"
        for kind in GRAPH_KINDS:
            if kind in ("overview", "ladder"):
                yield f"{name}-{kind}", build_figure(kind, plot_data.capture, [flow], rules=rules)
            elif figure := _build_graph(kind, [plot_data], PlotOptions(), rules):
                yield f"{name}-{kind}", figure
    link_limited = [data for data in datasets if data.flow.limit == "bottleneck_bandwidth"][:MAX_FLOWS_PER_GRAPH]
    if len(link_limited) > 1 and (figure := _build_graph("cwnd", link_limited, PlotOptions(), rules)):
        yield "competing-cwnd", figure


def _build_graph(kind: str, datasets: list[PlotData], options: PlotOptions, rules: RuleSet | None) -> Figure | None:
    """Build the graph `kind`, or return None if its main panel is empty."""
    flows = [plot_data.flow for plot_data in datasets]
    is_one_capture = all(plot_data.capture is datasets[0].capture for plot_data in datasets)
    view = views.select_view(flows, options) if is_one_capture else views.select_aligned_view(datasets, options)
    if len(datasets) > 1:
        parts = _layout_overlay(kind, datasets, view, options)
    elif kind == "overview":
        parts = _layout_overview(datasets[0], view, options)
    elif kind == "cwnd":
        parts = _layout_cwnd(datasets[0], view, options)
    elif kind == "tcptrace":
        parts = _layout_tcptrace(datasets[0], view, options)
    else:
        parts = [(SINGLE_PANEL_BUILDERS[kind](datasets[0], view), TALL_HEIGHT)]
    if not parts or parts[0][0].is_empty:
        return None
    nonempty, heights = zip(*((panel, height) for panel, height in parts if not panel.is_empty), strict=True)
    destinations = "  ·  ".join(dict.fromkeys(f"to {flow.dst}" for flow in flows))
    subtitle = _format_subtitle(flows[0]) if len(flows) == 1 else destinations
    return stack_panels(nonempty, heights, _format_title(kind, datasets, options, rules), subtitle)


def _layout_overview(plot_data: PlotData, view: PlotView, options: PlotOptions) -> PanelStack:
    """Lay out the overview. Its last panel is cwnd if cwnd limits the flow, otherwise the receive window."""
    if not plot_data.flow.bytes or plot_data.packet_count <= MAX_LADDER_OVERVIEW_PACKETS:
        return []
    window_panel = congestion.build_cwnd_panel(plot_data, view)
    if window_panel.is_empty or plot_data.flow.limit in CWND_HIDING_CAUSES:
        window_panel = panels.build_static_window_panel(plot_data, view)
    parts = [
        (panels.build_cause_panel(plot_data, view), BAND_HEIGHT),
        ((sequence.build_tcptrace_panel if options.is_zoomed else sequence.build_stevens_panel)(plot_data, view), 2.0),
        (panels.build_throughput_panel(plot_data, view), SHORT_HEIGHT),
        (panels.build_rtt_panel(plot_data, view), SHORT_HEIGHT),
        (window_panel, 2.0),
    ]
    return [part for part in parts if not part[0].is_empty]


def _layout_tcptrace(plot_data: PlotData, view: PlotView, options: PlotOptions) -> PanelStack:
    """Lay out the tcptrace graph. A long flow gets a detail panel: its first loss, or else `DETAIL_RTTS` RTTs."""
    flow, main = plot_data.flow, sequence.build_tcptrace_panel(plot_data, view)
    if options.loss is not None:
        main.callouts = sequence.build_loss_callouts(plot_data, views.get_loss_episode(flow, options.loss))
        return [(main, TALL_HEIGHT + 1)]
    if options.is_zoomed or flow.track.counters.data_packets <= MAX_PACKETS_WITHOUT_DETAIL:
        return [(main, TALL_HEIGHT)]
    if not count_loss_episodes(flow):
        times, rtt = plot_data.packets.data["time"], (get_median_rtt_ms(flow) or 0) / 1000
        if not 0 < 2 * DETAIL_RTTS * rtt < view.end - view.start:
            return [(main, TALL_HEIGHT)]
        middle, half_width = times[len(times) // 2], DETAIL_RTTS * rtt / 2
        detail = sequence.build_tcptrace_panel(plot_data, PlotView(middle - half_width, middle + half_width))
        detail.heading = "A few round trips from the middle, enlarged"
        return [(main, MEDIUM_HEIGHT), (detail, MEDIUM_HEIGHT)]
    episode = views.get_loss_episode(flow, 1)
    detail = sequence.build_tcptrace_panel(plot_data, views.get_episode_view(flow, episode))
    detail.heading = f"Loss 1 of {count_loss_episodes(flow):,}, enlarged"
    detail.callouts = sequence.build_loss_callouts(plot_data, episode)
    return [(main, MEDIUM_HEIGHT), (detail, TALL_HEIGHT)]


def _layout_cwnd(plot_data: PlotData, view: PlotView, options: PlotOptions) -> PanelStack:
    if options.by_round:
        return [(congestion.build_round_panel(plot_data, view), TALL_HEIGHT)]
    window_panel, rtt_panel = congestion.build_cwnd_panel(plot_data, view), panels.build_rtt_panel(plot_data, view)
    for log in read_flow_logs([plot_data], options.ss_log) if options.ss_log else ():
        window_panel = window_panel.with_layers(congestion.build_ss_log_layers(log, view, "cwnd", "ssthresh"))
        rtt_panel = rtt_panel.with_layers(congestion.build_ss_log_layers(log, view, "rtt_ms"))
    parts = [(window_panel, MEDIUM_HEIGHT + 0.5), (rtt_panel, SHORT_HEIGHT + 0.3)]
    periods = next((periods for fill, periods in window_panel.shades if fill == theme.PHASE_FILLS["slow_start"]), [])
    if periods and not options.is_zoomed:
        start, end = periods[0]
        if 0 < end - start < MIN_LEGIBLE_SHARE * (view.end - view.start):
            detail = congestion.build_cwnd_panel(plot_data, PlotView(start, start + SLOW_START_ZOOM * (end - start)))
            parts.append((replace(detail, heading="Slow start, enlarged"), MEDIUM_HEIGHT))
    return parts


def _layout_overlay(kind: str, datasets: list[PlotData], view: PlotView, options: PlotOptions) -> PanelStack:
    """Lay out several flows. Their congestion windows are drawn above the rates and RTTs that they cause."""
    main = build_overlay_panel(kind, datasets, view)
    if kind != "cwnd":
        return [(main, TALL_HEIGHT)]
    for log in read_flow_logs(datasets, options.ss_log) if options.ss_log else ():
        main = main.with_layers(congestion.build_ss_log_layers(log, view, "cwnd"))
    others = [(build_overlay_panel(other, datasets, view), SHORT_HEIGHT) for other in ("throughput", "rtt")]
    return [(main, MEDIUM_HEIGHT + 0.5), *others]


def _format_title(kind: str, datasets: list[PlotData], options: PlotOptions, rules: RuleSet | None) -> str:
    if options.title:
        return options.title
    flow = datasets[0].flow
    title = _format_verdict(flow, rules or _load_builtin_rules()) if kind == "overview" else TITLES[kind]
    if len(datasets) > 1:
        title = f"{'Congestion windows' if kind == 'cwnd' else title} of {len(datasets)} flows"
    return title if options.loss is None else f"{title}: loss {options.loss} of {count_loss_episodes(flow):,}"


def _format_verdict(flow: FlowResult, rules: RuleSet) -> str:
    """Return the verdict's title. Append the limit if the severity is "ok", since such titles omit it."""
    verdict = rules.diagnose_flow(flow).verdict
    return verdict.title + f" (limit: {units.CAUSE_LABELS[flow.limit]})" * (verdict.severity == "ok")


def _format_subtitle(flow: FlowResult) -> str:
    parts = [f"{flow.src} → {flow.dst}", f"stream {flow.stream}"]
    if (seconds := get_duration_s(flow)) and (rate := get_goodput_bps(flow)) is not None:
        parts += [f"{units.format_size(flow.bytes)} in {units.format_duration(seconds)}", units.format_rate(rate)]
    if is_unidirectional(flow):
        parts.append("only one direction was captured")
    return "  ·  ".join(parts)


def _explain_empty_graph(flow: FlowResult, options: PlotOptions) -> str:
    if not flow.bytes:
        return "the connection failed" if flow.limit == "connection_failed" else "no data was sent"
    if is_unidirectional(flow):
        return "it needs both directions"
    if is_flight_hidden(flow):
        return "a queue before the capture point hides it"
    if flow.limit in CWND_HIDING_CAUSES and not options.is_zoomed:
        return "too little was in flight to show it"
    return "the capture does not show it" + " in this period" * options.is_zoomed
