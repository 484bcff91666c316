"""Congestion window panels of one flow."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np

from tcpforensics.analysis.flow import cwnd_cycles, formulas
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow.upstream_queue import is_flight_hidden, model_cwnd
from tcpforensics.graphs import theme
from tcpforensics.graphs.downsampling import Float64Array, PlotView, ValueGetter
from tcpforensics.graphs.model import Layer, Panel, PlotData, ReferenceLine, ShadedRegion, build_layer
from tcpforensics.metrics import path
from tcpforensics.metrics.sender import classify_congestion_control
from tcpforensics.timeseries import named_phases
from tcpforensics.timeseries.packets import Columns, is_cwnd_observable
from tcpforensics.timeseries.sender_series import build_state_series
from tcpforensics.tracking.event_kinds import ECN_ECHO, FAST_RETRANSMIT, RTO_RETRANSMIT
from tcpforensics.tracking.sender_states import SENDING

REDUCTION_LABELS = {FAST_RETRANSMIT: "loss", RTO_RETRANSMIT: "timeout", ECN_ECHO: "ECN mark"}
SS_LOG_BUCKET_COUNT = 60  # more markers would obscure the cwnd estimate
MIN_CWND_SEGMENTS = 2  # minimum initial cwnd (RFC 5681 §3.1); less in flight gives no information
MIN_VISIBLE_FRACTION = 0.02  # of the time range; a shorter line is barely visible
CURVE_POINT_COUNT = 24  # per CUBIC epoch
MAX_CURVE_COUNT = 60  # in one view; more would be illegible
MAX_PLOTTED_ROUNDS = 1000  # about one per pixel
ROUND_LABEL = "Round (RTTs of sending)"


def build_cwnd_panel(plot_data: PlotData, view: PlotView) -> Panel:
    flow, packets = plot_data.flow, plot_data.packets
    if not len(packets.acks["ack"]):
        return Panel("cwnd", "segments", view)
    levels, phases = _build_capacity_lines(flow), _build_phase_regions(flow, view)
    if is_flight_hidden(flow):
        legend_title = "modelled from the algorithm, since a queue before the capture point hides bytes in flight"
        modelled = _build_step_layer(theme.CWND, [(time, cwnd or np.nan) for time, cwnd in model_cwnd(flow)])
        return Panel("cwnd", "segments", view, [modelled], levels, legend_title=legend_title)
    if classify_congestion_control(flow) == "bbr":
        mss, legend_title = flow.track.mss_estimator.mss, "BBR paces, and seldom fills its cwnd"
        flight = build_layer(theme.PACED_FLIGHT, packets.data, lambda rows: rows["in_flight"] / mss, view, "sent")
        return Panel("Window", "segments", view, [flight], levels, phases, legend_title=legend_title)
    estimate = build_layer(theme.CWND, packets.data, _make_cwnd_getter(flow), view, "sent")
    estimate.time = np.maximum.accumulate(estimate.time)
    visible = is_cwnd_observable(flow, estimate.time)
    if not visible.any() and estimate.value.max(initial=0) < MIN_CWND_SEGMENTS:
        return Panel("cwnd", "segments", view)
    parts = []
    for style, mask in ((theme.CWND_LOWER_BOUND, ~visible), (theme.CWND, visible)):
        extended_mask = mask | np.concatenate([[False], mask[:-1]])  # extend by one point to join the lines
        parts.append(replace(estimate, style=style, value=np.where(extended_mask, estimate.value, np.nan)))
    if np.diff(estimate.time)[~visible[:-1]].sum() < MIN_VISIBLE_FRACTION * (view.end - view.start) and visible.any():
        del parts[0]  # too short for a legend entry
    layers = [*parts, _build_ssthresh_layer(flow), *_build_cubic_layers(flow, view), _build_exit_layer(flow)]
    layers += _build_reduction_layers(flow, view)
    return Panel("cwnd", "segments", view, layers if estimate.source_count else [], levels, phases)


def build_round_panel(plot_data: PlotData, view: PlotView) -> Panel:
    """Build cwnd against the round number, as textbooks draw it, for the first rounds that start within `view`."""
    flow = plot_data.flow
    rounds = [interval for interval in flow.interval_blocks[0] if interval.kind == SENDING and interval.sent_bytes]
    if len(flow.interval_blocks) > 1:  # later blocks do not continue the numbering
        view = replace(view, end=min(view.end, flow.interval_blocks[0][-1].end))
    starts = np.array([interval.start for interval in rounds])
    indices = np.flatnonzero(view.contains_times(starts))[:MAX_PLOTTED_ROUNDS]
    series = build_state_series(flow)
    if not len(indices) or not len(series["time"]):
        return Panel("cwnd", "segments", view)
    # Each round takes the state at its last data packet.
    data, numbers = plot_data.packets.data, indices + 1.0
    last_rows = np.searchsorted(np.maximum.accumulate(data["sent"]), [rounds[index].end for index in indices]) - 1
    order = np.argsort(series["frame"], kind="stable")
    frames = data["frame"][np.maximum(0, last_rows)]
    rows = order[np.searchsorted(series["frame"][order], frames)]
    cwnd = series["cwnd_segments"][rows]
    layers = [
        Layer(theme.CWND._replace(shape="line", size=1.0), numbers, cwnd, frames),
        Layer(theme.CWND._replace(shape="dots", size=2.0), numbers, cwnd, frames),
        Layer(theme.SSTHRESH, numbers - 0.5, series["ssthresh_segments"][rows]),
    ]
    phases = [named_phases.PHASE_NAMES[int(index)] for index in series["phase"][rows]]
    regions = _group_phases((name, number - 0.5, number + 0.5) for name, number in zip(phases, numbers, strict=True))
    round_view = PlotView(numbers[0] - 0.5, numbers[-1] + 0.5)
    return Panel("cwnd", "segments", round_view, layers, _build_capacity_lines(flow), regions, x_label=ROUND_LABEL)


def build_ss_log_layers(log: Columns, view: PlotView, *columns: str) -> list[Layer]:
    """Build one layer per `ss` log column, downsampled so that the estimate stays visible between the markers."""
    sparse_view = replace(view, bucket_count=SS_LOG_BUCKET_COUNT, sample_count=SS_LOG_BUCKET_COUNT)
    return [build_layer(theme.SS_LOG_STYLES[column], log, itemgetter(column), sparse_view) for column in columns]


def _make_cwnd_getter(flow: FlowResult) -> ValueGetter:
    times, values = np.array([(-np.inf, np.nan), *named_phases.get_recovery_cwnd(flow)]).T

    def get_cwnd(rows: Columns) -> Float64Array:
        recovery_cwnd = values[np.searchsorted(times, rows["sent"], side="right") - 1]
        return np.where(recovery_cwnd > 0, recovery_cwnd, np.where(rows["cwnd"] > 0, rows["cwnd"], np.nan))

    return get_cwnd


def _build_exit_layer(flow: FlowResult) -> Layer:
    found = named_phases.find_slow_start_exit(flow)
    label = f"exit from slow start: {found.cwnd:.0f} segments" if found else ""
    return _build_step_layer(theme.SLOW_START_EXIT._replace(label=label), [found] if found else [])


def _build_cubic_layers(flow: FlowResult, view: PlotView) -> list[Layer]:
    """Build CUBIC's curve and W_max for each epoch. The legend states the parameters of the longest one."""
    epochs = [e for e in named_phases.find_cubic_epochs(flow) if e.end > view.start and e.start < view.end]
    if not 0 < len(epochs) <= MAX_CURVE_COUNT:
        return []
    curve, plateaus = [], []
    for epoch in epochs:
        for time in np.linspace(epoch.start, epoch.end, CURVE_POINT_COUNT).tolist():
            curve.append((time, formulas.compute_cubic_cwnd(epoch.w_max, epoch.cwnd_epoch, time - epoch.start)))
        curve.append((epoch.end, np.nan))
        plateaus += [(epoch.start, epoch.w_max), (epoch.end, epoch.w_max), (epoch.end, np.nan)]
    longest = max(epochs, key=lambda epoch: epoch.end - epoch.start)
    label = f"W_max; from {longest.start:.1f} s it is {longest.w_max:.0f}, and K = {longest.k_s:.1f} s"
    layers = [
        _build_step_layer(theme.CUBIC_CURVE, curve),
        _build_step_layer(theme.W_MAX._replace(label=label), plateaus),
    ]
    return [replace(layer, sets_scale=False) for layer in layers]


def _build_ssthresh_layer(flow: FlowResult) -> Layer:
    steps = [(time, value or np.nan) for time, value in named_phases.estimate_ssthresh(flow)]
    if steps:
        steps.append((flow.timeline[-1].end, steps[-1][1]))
    return _build_step_layer(theme.SSTHRESH, steps)


def _build_step_layer(style: theme.PlotStyle, steps: Sequence[tuple[float, float]]) -> Layer:
    times, values = np.array(steps, dtype=np.float64).reshape(-1, 2).T
    return Layer(style, times, values)


def _build_reduction_layers(flow: FlowResult, view: PlotView) -> list[Layer]:
    points: dict[int, list[tuple[float, float, int]]] = {kind: [] for kind in REDUCTION_LABELS}
    for episode in cwnd_cycles.get_reductions(flow):
        kind = RTO_RETRANSMIT if episode.timeouts else ECN_ECHO if episode.kind == ECN_ECHO else FAST_RETRANSMIT
        points[kind].append((episode.start, episode.cwnd_before, episode.first_frame))
    layers = []
    for kind, label in REDUCTION_LABELS.items():
        table = dict(zip(("time", "cwnd", "frame"), np.array(points[kind], np.float64).reshape(-1, 3).T, strict=True))
        layers.append(build_layer(theme.EVENT_STYLES[kind]._replace(label=label), table, itemgetter("cwnd"), view))
    return layers


def _build_capacity_lines(flow: FlowResult) -> list[ReferenceLine]:
    bdp, buffer = path.compute_bdp_bytes(flow), path.compute_buffer_bytes(flow)
    if not bdp or not (segment := path.get_wire_segment_bytes(flow)):
        return []
    sizes = [(theme.UPPER_REFERENCE, "BDP + buffer", (bdp + buffer) / segment)] if buffer else []
    sizes.append((theme.LOWER_REFERENCE, "BDP", bdp / segment))
    return [ReferenceLine(style._replace(label=f"{name}: {size:,.0f} segments"), size) for style, name, size in sizes]


def _build_phase_regions(flow: FlowResult, view: PlotView) -> list[ShadedRegion]:
    phases = named_phases.find_named_phases(flow)
    return _group_phases(phase for phase in phases if phase.end > view.start and phase.start < view.end)


def _group_phases(phases: Iterable[tuple[str, float, float]]) -> list[ShadedRegion]:
    regions = {name: ShadedRegion(fill, []) for name, fill in theme.PHASE_FILLS.items()}
    for name, start, end in phases:
        if name in regions:
            periods = regions[name].periods
            periods.append((periods.pop()[0] if periods and periods[-1][1] == start else start, end))
    return [region for region in regions.values() if region.periods]
