"""Log-log plot of goodput against loss rate, with the Mathis prediction and the fitted slope."""

from collections.abc import Iterable, Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from tcpforensics.errors import InputError
from tcpforensics.graphs.drawing import add_legend, create_figure
from tcpforensics.graphs.theme import FLOW_COLOURS, GREY, LIGHT_GREY
from tcpforensics.tools.compare.comparison import (
    MAX_SERIES_RTT_RATIO,
    ComparisonRow,
    LossRateSeries,
    format_nominal_rtt,
)

HEIGHT = 5.5  # inches
AXES_RECTANGLE = (0.08, 0.1, 0.7, 0.77)  # left, bottom, width and height, as shares; the legend is on the right
MARKERS = "os^Dv<>p"
LOSS_RANGE_MARGIN = 1.5  # factor by which the Mathis lines extend past the points
PERCENT, MEGA = 100, 1e6


def build_loss_figure(rows: Sequence[ComparisonRow], series: Sequence[LossRateSeries]) -> Figure:
    lossy_rows = [row for row in rows if row.ratio]
    if not lossy_rows:
        raise InputError("--plot: no capture shows both a loss and an RTT, so there is nothing to draw against loss")
    figure = create_figure(HEIGHT, "Rate against loss", "Colours are algorithms, and shapes are RTTs.")
    axes = figure.add_axes(AXES_RECTANGLE, xscale="log", yscale="log")
    axes.set(xlabel="loss (%), with its 95% interval", ylabel="rate (Mbit/s)")
    axes.spines[["top", "right"]].set_visible(False)
    colours = dict(zip(sorted({fit.congestion_control for fit in series}), cycle(FLOW_COLOURS)))
    markers = dict(zip(_group_rtts(fit.rtt_ms for fit in series), cycle(MARKERS)))
    for fit in series:
        colour, marker = colours[fit.congestion_control], markers[max(rtt for rtt in markers if rtt <= fit.rtt_ms)]
        slope = "" if fit.slope is None else f": slope {fit.slope:.2f}"
        _draw_points(axes, fit.rows, fit.label + slope, colour, marker)
        if fit.slope is not None and fit.scale is not None:
            _draw_power_law(axes, _get_loss_range(fit.rows, 1), fit.scale, fit.slope, color=colour)
    fitted_rows = {row for fit in series for row in fit.rows}
    if unfitted_rows := [row for row in lossy_rows if row not in fitted_rows]:
        _draw_points(axes, unfitted_rows, "not limited by loss", GREY, "x")
    loss_range = _get_loss_range(lossy_rows, LOSS_RANGE_MARGIN)
    _draw_mathis_lines(axes, [fit.rows[0] for fit in series] or lossy_rows[:1], loss_range)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color=LIGHT_GREY)
    handles, labels = axes.get_legend_handles_labels()
    add_legend(axes, dict(zip(labels, handles, strict=True)), "", loc="upper left", bbox_to_anchor=(1.01, 1))
    return figure


def _group_rtts(rtts: Iterable[float]) -> list[float]:
    """Return the least RTT of each group of similar `rtts`."""
    groups: list[float] = []
    for rtt in sorted(rtts):
        if not groups or rtt > MAX_SERIES_RTT_RATIO * groups[-1]:
            groups.append(rtt)
    return groups


def _get_loss_range(rows: Sequence[ComparisonRow], margin: float) -> tuple[float, float]:
    losses = [row.loss_rate for row in rows if row.loss_rate]
    return min(losses) / margin, max(losses) * margin


def _draw_points(axes: Axes, rows: Sequence[ComparisonRow], label: str, colour: str, marker: str) -> None:
    losses, lows, highs = PERCENT * np.array([(r.loss_rate, r.loss_rate_low, r.loss_rate_high) for r in rows], float).T
    rates = [(row.goodput_bps or 0) / MEGA for row in rows]
    axes.hlines(rates, lows, highs, color=colour, linewidth=0.8, alpha=0.6)
    axes.plot(losses, rates, marker, color=colour, label=label)


def _draw_power_law(axes: Axes, loss_range: tuple[float, float], scale: float, slope: float, **style: str) -> None:
    losses = np.array(loss_range)
    axes.plot(PERCENT * losses, scale * losses**slope / MEGA, linewidth=1.2)[0].set(**style)


def _draw_mathis_lines(axes: Axes, rows: Sequence[ComparisonRow], loss_range: tuple[float, float]) -> None:
    """Draw one line per distinct RTT in `rows`."""
    previous_rtt, dashes = 0.0, cycle(("--", ":", "-."))
    for rtt, scale in sorted((r.median_rtt_ms or 0, (r.mathis_bps or 0) * (r.loss_rate or 0) ** 0.5) for r in rows):
        if rtt > MAX_SERIES_RTT_RATIO * previous_rtt:
            label = f"Mathis, {format_nominal_rtt(rtt)}: slope -0.5"
            _draw_power_law(axes, loss_range, scale, -0.5, color=GREY, linestyle=next(dashes), label=label)
            previous_rtt = rtt
