"""The cause, throughput, RTT and window panels of one flow."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from tcpforensics.analysis.flow.upstream_queue import is_flight_hidden
from tcpforensics.common import units
from tcpforensics.graphs import theme
from tcpforensics.graphs.downsampling import PlotView, ValueGetter
from tcpforensics.graphs.model import Layer, Panel, PlotData, ReferenceLine, ShadedRegion, build_layer, merge_layers
from tcpforensics.metrics import path
from tcpforensics.metrics.path_values import get_min_rtt_ms, get_p95_rtt_ms
from tcpforensics.timeseries.packets import get_rwnd
from tcpforensics.timeseries.rates import compute_rate_series
from tcpforensics.timeseries.sender_series import build_timer_series, has_rfc_minimum_rto
from tcpforensics.tracking.event_kinds import ZERO_WINDOW, ZERO_WINDOW_PROBE

SAMPLES_PER_AVERAGE = 30  # divides `view.sample_count`: about 130 averages in a static graph
MIN_ENVELOPE_RTTS = 50  # per graph; with more, the oscillation of bytes in flight is illegible
MAX_ENVELOPE_BINS = 400  # per graph
ENVELOPE_BIN_RTTS = 1.1  # so that no bin falls between two bursts
LOG_SCALE_RWND_RATIO = 5  # rwnd / bytes in flight above which a linear axis flattens the latter


def build_cause_panel(plot_data: PlotData, view: PlotView) -> Panel:
    """Build the cause band, labelled with each cause's share of the whole flow, largest first."""
    shares, cause_regions = plot_data.flow.shares, plot_data.get_cause_regions(view)
    regions = []
    for cause in sorted(cause_regions, key=lambda cause: -shares.get(cause, 0)):
        fill, periods = cause_regions[cause]
        share = f" {units.format_share(shares[cause])}" if cause in shares else ""
        regions.append(ShadedRegion(fill._replace(label=fill.label + share), periods))
    return Panel("Limit", "band", view, shades=regions)


def build_throughput_panel(plot_data: PlotData, view: PlotView) -> Panel:
    flow = plot_data.flow
    max_windows = min(view.sample_count // SAMPLES_PER_AVERAGE, view.bucket_count)
    averages = compute_rate_series(flow, view.start, view.end, max_windows)
    curves = ((theme.SENT_RATE, averages.sent), (theme.DELIVERED_RATE, averages.delivered))
    layers = [Layer(style, averages.time, rate) for style, rate in curves if rate is not None and flow.bytes]
    levels = []
    for name, rate in (("bottleneck", path.get_bottleneck_bps(flow)), ("policer", path.get_policer_bps(flow))):
        if rate:
            payload = rate / path.compute_overhead_factor(flow)
            label = f"{name}: {units.format_rate(rate)}, or {units.format_rate(payload)} of payload"
            levels.append(ReferenceLine(theme.UPPER_REFERENCE._replace(label=label), payload))
    legend_title = f"averaged over {units.format_duration(averages.window_s)}"
    return Panel("Throughput", "bit/s", view, layers, levels, legend_title=legend_title)


def build_rtt_panel(plot_data: PlotData, view: PlotView) -> Panel:
    """Build the RTT panel. If the sender-side delay is unmeasured, plot and label only the receiver-side RTT."""
    acks, sender_side = plot_data.packets.acks, plot_data.flow.track.half_rtt
    assumed_delay = 0.0 if sender_side.is_measured else sender_side.get_min_rtt()

    def make_ms_getter(column: str) -> ValueGetter:
        return lambda rows: np.where(rows[column] > assumed_delay, 1000 * (rows[column] - assumed_delay), np.nan)

    layers = [build_layer(theme.RTT_SAMPLES, acks, make_ms_getter("rtt"), view)]
    if layers[0].source_count > 1 and sender_side.is_measured:
        layers.append(build_layer(theme.SMOOTHED_RTT, acks, make_ms_getter("srtt"), view))
    levels = []
    if base_rtt_ms := get_min_rtt_ms(plot_data.flow):
        label = f"base RTT: {units.format_duration(base_rtt_ms / 1000)}"
        levels.append(ReferenceLine(theme.LOWER_REFERENCE._replace(label=label), base_rtt_ms))
    legend_title = "" if sender_side.is_measured else "only from the capture point to the receiver and back"
    if is_flight_hidden(plot_data.flow):
        legend_title = "less the queue before the capture point, which cannot be timed"
    return Panel("RTT", "ms", view, layers, levels, legend_title=legend_title)


def build_timer_panel(plot_data: PlotData, view: PlotView) -> Panel:
    """Build the RTT panel with RTTVAR and the RTO (RFC 6298 §2), if the capture shows the whole RTT."""
    flow, panel = plot_data.flow, build_rtt_panel(plot_data, view)
    if panel.is_empty or is_flight_hidden(flow) or not flow.track.half_rtt.is_measured:
        return panel
    timers = build_timer_series(flow)
    formula = "max(SRTT + 4 RTTVAR, 1 s)" if has_rfc_minimum_rto(flow) else "as Linux sets it"

    def build_ms_layer(style: theme.PlotStyle, get_seconds: ValueGetter) -> Layer:
        return build_layer(
            style, timers, lambda rows: np.where(rows["rto"] > 0, 1000 * get_seconds(rows), np.nan), view
        )

    return panel.with_layers(
        [
            build_ms_layer(theme.RTT_VARIATION, itemgetter("rttvar")),
            build_ms_layer(theme.RFC_RTO, lambda rows: rows["srtt"] + 4 * rows["rttvar"]),
            build_ms_layer(theme.RTO._replace(label=f"RTO before backoff, {formula}"), itemgetter("rto")),
        ]
    )


def build_window_panel(plot_data: PlotData, view: PlotView) -> Panel:
    packets = plot_data.packets
    advertised = build_layer(theme.RECEIVE_WINDOW, packets.acks, get_rwnd, view, "arrived")
    kinds = (ZERO_WINDOW, ZERO_WINDOW_PROBE)
    markers = [plot_data.build_event_layer(kind, view, lambda rows: 0 * rows["seq"]) for kind in kinds]
    is_observable = len(packets.acks["ack"]) and len(packets.data["seq"]) and not is_flight_hidden(plot_data.flow)
    in_flight = [_build_in_flight_layer(plot_data, view)] if is_observable else []
    regions = plot_data.get_cause_regions(view, "receive_window", "receiver_application").values()
    limited = [ShadedRegion(fill._replace(label=f"limit: {fill.label}"), periods) for fill, periods in regions]
    panel = Panel("Window", "B", view, [advertised, *in_flight, *markers], shades=limited)
    if (packets.acks["rwnd"][:1] < 0).any():
        panel.legend_title = "the receive window's scale was not captured (see --wscale)"
    elif in_flight and panel.get_visible_values(advertised).all():
        max_rwnd = panel.get_visible_values(advertised).max(initial=0)
        max_in_flight = panel.get_visible_values(in_flight[0]).max(initial=1)
        panel.logarithmic = bool(max_rwnd > LOG_SCALE_RWND_RATIO * max_in_flight)
    return panel


def build_static_window_panel(plot_data: PlotData, view: PlotView) -> Panel:
    """Build the window panel. If an RTT spans few pixels, draw bytes in flight as a min/max envelope, since its
    peaks are what reach rwnd."""
    panel, rtt_s = build_window_panel(plot_data, view), (get_p95_rtt_ms(plot_data.flow) or 0) / 1000
    in_flight = next((layer for layer in panel.layers if layer.style == theme.IN_FLIGHT), None)
    if in_flight is None or in_flight.source_count < view.bucket_count:
        return panel
    if not 0 < MIN_ENVELOPE_RTTS * rtt_s <= view.end - view.start:
        return panel
    bin_s = max(ENVELOPE_BIN_RTTS * rtt_s, (view.end - view.start) / MAX_ENVELOPE_BINS)
    edges = np.arange(in_flight.time[0], in_flight.time[-1] + bin_s / 2, bin_s)
    bin_starts = np.searchsorted(in_flight.time, edges, side="right")
    edge_values, values = in_flight.value[bin_starts - 1], np.append(in_flight.value, in_flight.value[-1])
    empty = np.diff(bin_starts, append=len(in_flight.time)) == 0  # empty bins use the edge value
    minima, maxima = (
        np.where(empty, edge_values, ufunc(edge_values, ufunc.reduceat(values, bin_starts)))
        for ufunc in (np.minimum, np.maximum)
    )
    band = Layer(theme.FLIGHT_RANGE, edges + bin_s / 2, minima, length=maxima - minima)
    envelope = [band, Layer(theme.PEAK_FLIGHT, band.time, maxima)]
    layers = [new for layer in panel.layers for new in (envelope if layer is in_flight else [layer])]
    return replace(panel, layers=layers)


def _build_in_flight_layer(plot_data: PlotData, view: PlotView) -> Layer:
    """Build bytes in flight from transmissions and ACKs, in the order that the sender processed them."""
    at_acks = build_layer(theme.IN_FLIGHT, plot_data.packets.acks, itemgetter("in_flight"), view, "arrived")
    at_sends = build_layer(theme.IN_FLIGHT, plot_data.packets.data, itemgetter("in_flight"), view, "sent")
    return merge_layers(at_acks, at_sends)
