"""Draws an `ss` log alone, for a run without a capture."""

import os
from collections.abc import Collection
from operator import itemgetter

import numpy as np
from matplotlib.figure import Figure

from tcpforensics.errors import InputError
from tcpforensics.graphs import MAX_FLOWS_PER_GRAPH, PlotOptions, theme
from tcpforensics.graphs.downsampling import PlotView
from tcpforensics.graphs.drawing import stack_panels
from tcpforensics.graphs.model import Panel, build_layer
from tcpforensics.graphs.sslog import format_ports, read_ss_log
from tcpforensics.graphs.views import MIN_VIEW_DURATION_S
from tcpforensics.timeseries.packets import Columns

LOG_TIME_LABEL = "Time in the log (s)"
CWND_HEIGHT, RTT_HEIGHT = 3.1, 1.8  # inches
INFINITE_SSTHRESH = 0xFFFF  # `ss` omits this and more, but scripts that read TCP_INFO do not


def build_ss_log_figure(
    path: str | os.PathLike[str], options: PlotOptions, ports: Collection[int] = (), count: int | None = None
) -> Figure:
    """Draw the sockets with the local `ports`, or the `count` busiest; by default those whose cwnd changes."""
    log = read_ss_log(path)
    sockets = _select_sockets(log, ports, count)
    if not sockets:
        raise InputError(f"{os.fspath(path)}: no row has lport {min(ports)}; it logs {format_ports(log)}")
    start = log["t"][0] if options.start is None else options.start
    end = max(log["t"][-1], start + MIN_VIEW_DURATION_S) if options.end is None else options.end
    view, window_layers, rtt_layers = PlotView(start, end), [], []
    for (port, rows), colour in zip(sockets.items(), theme.FLOW_COLOURS, strict=False):
        style = theme.CWND._replace(label=f"port {port}", colour=colour)
        window_layers.append(build_layer(style, rows, itemgetter("cwnd"), view, "t"))
        rtt_layers.append(build_layer(style, rows, itemgetter("rtt_ms"), view, "t"))
        if len(sockets) == 1:
            rows["ssthresh"][rows["ssthresh"] >= INFINITE_SSTHRESH] = np.nan
            window_layers.append(build_layer(theme.SSTHRESH, rows, itemgetter("ssthresh"), view, "t"))
    window_panel = Panel("cwnd", "segments", view, window_layers, x_label=LOG_TIME_LABEL)
    if window_panel.is_empty or start >= end:
        raise InputError(f"nothing to draw in that period: the log runs from {log['t'][0]:g} to {log['t'][-1]:g} s")
    rtt_panel = Panel("SRTT", "ms", view, rtt_layers, x_label=LOG_TIME_LABEL)
    panels = [window_panel] if rtt_panel.is_empty else [window_panel, rtt_panel]
    heights = (CWND_HEIGHT, RTT_HEIGHT)[: len(panels)]
    return stack_panels(panels, heights, options.title or "Congestion window", "as logged by ss")


def _select_sockets(log: Columns, ports: Collection[int], count: int | None) -> dict[int, Columns]:
    order = np.argsort(log["lport"], kind="stable")
    logged_ports, starts = np.unique(log["lport"][order], return_index=True)
    row_indexes = dict(zip(map(int, logged_ports), np.split(order, starts[1:]), strict=True))
    selected = [port for port in row_indexes if not ports or port in ports]
    if not ports and not count:  # iperf3's control connection stays at the initial window
        selected = [port for port in selected if np.ptp(log["cwnd"][row_indexes[port]])] or selected
    selected.sort(key=lambda port: -log["cwnd"][row_indexes[port]].sum())
    columns = log | {"frame": np.zeros(len(order))}
    return {
        port: {name: column[row_indexes[port]] for name, column in columns.items()}
        for port in selected[: count or MAX_FLOWS_PER_GRAPH]
    }
