"""Draws panels with Matplotlib. Legends are in the right margin, so they never overlap data."""

import textwrap
from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.graphs import theme
from tcpforensics.graphs.model import Layer, Panel, ShadedRegion

# Inches. The layout is fixed because Matplotlib's layout engines render every figure twice.
FIGURE_WIDTH, LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 11.0, 1.15, 2.3, 0.8, 0.55
PANEL_GAP, TIME_AXIS_GAP, BAND_HEIGHT, LEGEND_LINE_HEIGHT = 0.2, 0.9, 0.32, 0.2
DPI = 130
TITLE_FONT, FONT_SIZE, SMALL_FONT = 12.5, 9, 8.5  # points
BAND_LEGEND_COLUMNS = 5
BAND_LEGEND_PLACEMENT = frozendict(loc="lower left", bbox_to_anchor=(0, 1.15), ncols=BAND_LEGEND_COLUMNS)
SIDE_LEGEND_PLACEMENT = frozendict(loc="upper left", bbox_to_anchor=(1.012, 1))
MAX_LEGEND_CHARS, MAX_TITLE_CHARS, MAX_SUBTITLE_CHARS = 27, 120, 140
FULL_SIZE_TITLE_CHARS = 88  # a longer title gets a smaller font

MAX_SPARSE_POINTS = 300  # layers up to this size get large markers
Y_PADDING = 0.06  # fraction of the value range
CALLOUT_PADDING = 0.4
MAX_RANGE_EXTENSION = 0.6  # fraction by which a layer without `sets_scale` may extend the value range
SHADE_OPACITY, BAND_OPACITY = 0.24, 0.8
MAX_TICK_VALUE, OFFSET_STEP = 1e8, 1e7  # larger tick labels would overflow the margin
LOG_AXIS_MIN_BYTES = 500  # below any full-sized segment
MARKERS = {
    "circle": "o", "square": "s", "diamond": "D", "star": "*", "cross": "P", "x": "X", "x-thin": "x",
    "triangle-up": "^", "triangle-down": "v", "triangle-right": ">", "line-ns": "|",
}  # fmt: skip
OPEN_MARKER, FILLED_MARKER = frozendict(markerfacecolor="none", markeredgewidth=0.9), frozendict(markeredgewidth=0)
LINE_STYLES = frozendict(solid="-", dash="--", dot=":")
SI_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


def create_figure(height: float, title: str, subtitle: str) -> Figure:
    """Create a titled figure. `height` is in inches and excludes the titles."""
    figure = Figure(figsize=(FIGURE_WIDTH, height + TOP_MARGIN), dpi=DPI, facecolor="white")
    title = textwrap.shorten(title, MAX_TITLE_CHARS, placeholder="…")
    for text, inches, size, weight, colour in (
        (title, 0.34, TITLE_FONT * min(1, FULL_SIZE_TITLE_CHARS / (len(title) or 1)), "bold", theme.BLACK),
        (textwrap.shorten(subtitle, MAX_SUBTITLE_CHARS, placeholder=" …"), 0.58, FONT_SIZE, "normal", theme.GREY),
    ):
        position = (LEFT_MARGIN / FIGURE_WIDTH, 1 - inches / (height + TOP_MARGIN))
        figure.text(*position, escape_unprintable(text), size=size, weight=weight, color=colour, parse_math=False)
    return figure


def stack_panels(panels: Sequence[Panel], heights: Sequence[float], title: str, subtitle: str) -> Figure:
    """Stack `panels` vertically. Adjacent panels with equal views share a time axis."""
    heights = [height + _get_legend_overflow(panel, height) for panel, height in zip(panels, heights, strict=True)]
    has_time_axis = [*(upper.view != lower.view for upper, lower in pairwise(panels)), True]
    gaps = [*(TIME_AXIS_GAP if has_axis else PANEL_GAP for has_axis in has_time_axis[:-1]), BOTTOM_MARGIN]
    top = sum(heights) + sum(gaps)
    figure = create_figure(top, title, subtitle)
    figure_height, shared_axes = figure.get_figheight(), None
    for panel, height, gap, show_axis in zip(panels, heights, gaps, has_time_axis, strict=True):
        axes_height = BAND_HEIGHT if panel.unit == "band" else height
        left, width = LEFT_MARGIN / FIGURE_WIDTH, 1 - (LEFT_MARGIN + RIGHT_MARGIN) / FIGURE_WIDTH
        box = (left, (top - height) / figure_height, width, axes_height / figure_height)
        axes = figure.add_axes(box, sharex=shared_axes)
        _draw_panel(axes, panel)
        axes.tick_params(labelbottom=show_axis)
        if show_axis:
            axes.set_xlabel(panel.x_label, size=FONT_SIZE + 1)
        top, shared_axes = top - height - gap, None if show_axis else axes
    figure.align_ylabels([axes for axes, panel in zip(figure.axes, panels, strict=True) if panel.unit != "band"])
    return figure


def get_line_properties(style: theme.PlotStyle) -> dict[str, Any]:
    if style.shape in ("dots", "marks"):
        marker = MARKERS[style.marker.removesuffix("-open")]
        outline = OPEN_MARKER if style.marker.endswith("-open") else FILLED_MARKER
        return {"color": style.colour, "linestyle": "none", "marker": marker, "markersize": style.size, **outline}
    steps = "steps-post" if style.shape == "steps" else "default"
    return {"color": style.colour, "linewidth": style.size, "linestyle": LINE_STYLES[style.dash], "drawstyle": steps}


def add_legend(axes: Axes, entries: dict[str, Artist], title: str, **placement: Any) -> None:
    legend = axes.legend(entries.values(), entries.keys(), title=title, fontsize=SMALL_FONT, frameon=False, **placement)
    for text in legend.texts:
        text.set_parse_math(False)  # a label may hold a file name
    legend.get_title().set(color=theme.GREY, fontsize=SMALL_FONT)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    is_band = panel.unit == "band"
    axes.set_autoscale_on(False)
    axes.set_xlim(panel.view.start, panel.view.end)
    axes.ticklabel_format(axis="x", useOffset=False, style="plain")
    axes.tick_params(labelsize=FONT_SIZE, color=theme.GREY, bottom=not is_band)
    axes.spines[:].set_color(theme.GREY)
    axes.spines[["top", "right", "left", "bottom"] if is_band else ["top", "right"]].set_visible(False)
    axes.set_title(panel.heading, loc="left", size=FONT_SIZE + 1.5, weight="bold", y=1.0)
    regions = [_draw_shaded_region(axes, region, BAND_OPACITY if is_band else SHADE_OPACITY) for region in panel.shades]
    layers = [_draw_layer(axes, layer) for layer in panel.layers]
    levels = [axes.axhline(level.value, **get_line_properties(level.style)) for level in panel.levels]
    if is_band:
        axes.set_yticks([])
        axes.set_ylabel(panel.name, size=FONT_SIZE + 1, rotation=0, ha="right", va="center")
    else:
        _configure_y_axis(axes, panel)
        _draw_callouts(axes, panel)
    _draw_legend(axes, panel, [*layers, *levels, *regions])


def _draw_legend(axes: Axes, panel: Panel, handles: list[Artist]) -> None:
    """Draw the legend, deduplicating labels that several flows share."""
    entries = dict(zip(_get_legend_labels(panel), handles, strict=True))
    placement = BAND_LEGEND_PLACEMENT if panel.unit == "band" else SIDE_LEGEND_PLACEMENT
    title = textwrap.fill(panel.legend_title, MAX_LEGEND_CHARS + 5)
    add_legend(axes, entries, title, alignment="left", borderaxespad=0, borderpad=0, **placement)


def _draw_layer(axes: Axes, layer: Layer) -> Artist:
    """Draw `layer` and return its legend handle."""
    style, time, value = layer.style, layer.time, layer.value
    is_sparse = len(time) <= MAX_SPARSE_POINTS
    if layer.length is not None and style.shape == "area":
        return axes.fill_between(time, value, value + layer.length, color=style.colour, alpha=0.55, linewidth=0)
    if layer.length is not None:
        value = np.column_stack([value, value + layer.length, np.full(len(value), np.nan)]).ravel()
        (bars,) = axes.plot(np.repeat(time, 3), value, **get_line_properties(style))
        bars.set(marker="_" if is_sparse else "", markersize=3 * style.size, markeredgewidth=0.7)
        return Line2D([], [], color=style.colour, linestyle="none", marker="|", markersize=9, markeredgewidth=1.6)
    if style.shape == "dots":
        large = style._replace(size=2.2 * style.size)
        axes.plot(time, value, **get_line_properties(large if is_sparse else style))
        return Line2D([], [], **get_line_properties(large))
    (line,) = axes.plot(time, value, **get_line_properties(style))
    if style.shape != "marks" and time[0] == time[-1]:  # a zero-length line is invisible without a marker
        line.set(marker="o", markersize=4)
    return line


def _draw_shaded_region(axes: Axes, region: ShadedRegion, opacity: float) -> Artist:
    """Draw all periods as one polygon, because Matplotlib renders the hatch again for each patch."""
    outline = np.column_stack([np.repeat(region.periods, 2), np.tile([0, 1, 1, 0], len(region.periods))])
    polygon = Polygon(outline, transform=axes.get_xaxis_transform(), hatch=3 * region.fill.hatch, zorder=0, snap=False)
    polygon.set(facecolor=(region.fill.colour, opacity), edgecolor="white", linewidth=0)
    return axes.add_artist(polygon)


def _draw_callouts(axes: Axes, panel: Panel) -> None:
    """Draw the callouts in a row below the data, in time order, so that neither texts nor arrows cross."""
    callouts = [callout for callout in panel.callouts if panel.view.start <= callout.time <= panel.view.end]
    arrow = {"arrowstyle": "->", "color": theme.GREY, "linewidth": 0.8, "relpos": (0.5, 1), "shrinkB": 4}
    for index, (time, value, text) in enumerate(callouts):
        position = ((index + 0.6) / (len(callouts) + 0.2), 0.19)
        annotation = axes.annotate(text, (time, value), position, textcoords="axes fraction", arrowprops=arrow)
        annotation.set(size=SMALL_FONT, ha="center", va="top")


def _get_value_range(panel: Panel) -> tuple[float, float]:
    """Return the y range. It includes zero, except for sequence numbers."""
    scaling_layers = [layer for layer in panel.layers if layer.sets_scale] or panel.layers
    values = np.concatenate([*map(panel.get_visible_values, scaling_layers), [level.value for level in panel.levels]])
    low, high = values.min() if panel.unit == "sequence" else 0.0, values.max()
    overall_max = max(panel.get_visible_values(layer).max() for layer in panel.layers)
    return low, max(high, overall_max) if overall_max - high <= MAX_RANGE_EXTENSION * (high - low) else high


def _configure_y_axis(axes: Axes, panel: Panel) -> None:
    low, high = _get_value_range(panel)
    axes.grid(color=theme.SILVER, alpha=0.35, linewidth=0.6)
    axes.set_axisbelow(True)
    if panel.logarithmic:
        axes.set_yscale("log")
        layer_floors = (panel.get_visible_values(layer).max() / 2 or 1 for layer in panel.layers)
        axes.set_ylim(min(LOG_AXIS_MIN_BYTES, *layer_floors), 1.5 * high)
        axes.yaxis.set_major_formatter(EngFormatter(unit=panel.unit))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.set_ylabel(f"{panel.name} (log scale)", size=FONT_SIZE + 1)
        return
    span = high - low or 1
    axes.set_ylim(low - span * (CALLOUT_PADDING if panel.callouts else Y_PADDING / 2), low + span * (1 + Y_PADDING))
    divisor, unit = _select_unit(panel, span)
    offset = low // OFFSET_STEP * OFFSET_STEP if divisor == 1 and high >= MAX_TICK_VALUE else 0
    unit += f" past {offset:,.0f}" if offset else ""
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=panel.unit != "ms"))
    axes.yaxis.set_major_formatter(lambda value, _: f"{(value - offset) / divisor:,.9g}" if value >= 0 else "")
    axes.set_ylabel(f"{panel.name} ({unit})", size=FONT_SIZE + 1)


def _select_unit(panel: Panel, span: float) -> tuple[float, str]:
    """Return (divisor, unit). Sequence numbers are unscaled while segments are distinguishable, to match Wireshark."""
    if panel.unit in ("ms", "segments"):
        return 1, panel.unit
    for divisor, prefix in SI_PREFIXES[:2] if panel.unit == "sequence" else SI_PREFIXES:
        if span >= divisor:
            return divisor, prefix + panel.unit.replace("sequence", "B")
    return 1, "bit/s" if panel.unit == "bit/s" else "bytes"


def _get_legend_labels(panel: Panel) -> list[str]:
    high = _get_value_range(panel)[1] if panel.layers else 0
    notes = (" (far above)" if panel.get_visible_values(layer).min() > high else "" for layer in panel.layers)
    labels = [layer.style.label + note for layer, note in zip(panel.layers, notes, strict=True)]
    labels += [*(level.style.label for level in panel.levels), *(region.fill.label for region in panel.shades)]
    return [label if panel.unit == "band" else textwrap.fill(label, MAX_LEGEND_CHARS) for label in labels]


def _get_legend_overflow(panel: Panel, height: float) -> float:
    """Return the height in inches that the legend needs beyond `height`. A band's legend is in rows above it."""
    if panel.unit == "band":
        return LEGEND_LINE_HEIGHT * ceil(len(panel.shades) / BAND_LEGEND_COLUMNS)
    label_lines = sum(label.count("\n") + 1 for label in _get_legend_labels(panel))
    title_lines = len(textwrap.wrap(panel.legend_title, MAX_LEGEND_CHARS))
    return max(0.0, LEGEND_LINE_HEIGHT * (label_lines + title_lines) - height)
