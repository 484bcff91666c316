"""Draws a waterfall with Matplotlib: one bar for each request, or response time against time and the slowest few."""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from tcpforensics.common import units
from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.common.units import format_utc_time
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.errors import InputError
from tcpforensics.graphs import PlotOptions, drawing, theme
from tcpforensics.graphs.activities import ActivityCollector
from tcpforensics.graphs.drawing import FIGURE_WIDTH, FONT_SIZE, SMALL_FONT, get_line_properties
from tcpforensics.graphs.model import TIME_LABEL
from tcpforensics.graphs.waterfall import MIN_RESPONSE_TIME_S, Waterfall, WaterfallRow, build_waterfall
from tcpforensics.pipeline.capture_analyzer import CaptureResult

# Inches
LABEL_MARGIN, NOTE_MARGIN, AXIS_HEIGHT, LEGEND_HEIGHT, LINE_HEIGHT = 2.9, 1.95, 0.6, 0.4, 0.2
ROW_HEIGHT, MIN_ROWS_HEIGHT, POINTS_HEIGHT, HEADING_HEIGHT = 0.2, 0.6, 2.8, 0.35
BAR_HEIGHT, MARK_HEIGHT = 0.56, 0.86  # of a row
MIN_BAR_SHARE = 0.002  # of the axis, so that the shortest bar is visible
MAX_LABEL_CHARS, MAX_CONCLUSION_CHARS = 30, 140
MAX_LARGE_POINTS = 2000
MARK_OUTLINE: frozendict[str, Any] = frozendict(facecolor="none", edgecolor=theme.VERMILION, linewidth=1.3)


def build_waterfall_figure(
    collector: ActivityCollector, result: CaptureResult, options: PlotOptions, stream: int | None = None
) -> Figure:
    options.validate_kind("waterfall")
    if not (waterfall := build_waterfall(collector, result, options, stream)):
        raise InputError("nothing to draw: the selection holds no connect, request or DNS lookup")
    numbers = sorted({number for row in waterfall.points or waterfall.rows for number in row.numbers})
    rows_height = max(MIN_ROWS_HEIGHT, ROW_HEIGHT * len(waterfall.rows))
    footer_height = LEGEND_HEIGHT + LINE_HEIGHT * len(numbers)
    points_height = POINTS_HEIGHT + AXIS_HEIGHT + HEADING_HEIGHT if waterfall.points else 0
    start_time = format_utc_time(result.capture.facts.first_time_ns * 1e-9)
    figure = drawing.create_figure(
        points_height + rows_height + AXIS_HEIGHT + footer_height,
        options.title or result.conclusions[0].title,
        f"{waterfall.summary}  ·  time 0 is {start_time} UTC",
    )
    rows_axes = _add_axes(figure, footer_height + AXIS_HEIGHT, rows_height)
    _draw_rows(rows_axes, waterfall)
    if waterfall.points:
        rows_axes.set_title(
            "The evidence and the slowest, each from its own start", loc="left", size=FONT_SIZE + 1, weight="bold"
        )
        bottom = footer_height + rows_height + 2 * AXIS_HEIGHT + HEADING_HEIGHT
        _draw_points(_add_axes(figure, bottom, POINTS_HEIGHT), waterfall)
    _draw_footer(figure, rows_axes, waterfall.rows, {number: result.conclusions[number - 1] for number in numbers})
    return figure


def _add_axes(figure: Figure, bottom: float, height: float) -> Axes:
    width, figure_height = FIGURE_WIDTH - LABEL_MARGIN - NOTE_MARGIN, figure.get_figheight()
    box = LABEL_MARGIN / FIGURE_WIDTH, bottom / figure_height, width / FIGURE_WIDTH, height / figure_height
    axes = figure.add_axes(box)
    axes.spines[:].set_color(theme.GREY)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=FONT_SIZE, color=theme.GREY)
    axes.ticklabel_format(axis="x", useOffset=False, style="plain")
    axes.grid(axis="x", color=theme.SILVER, alpha=0.35, linewidth=0.6)
    axes.set_axisbelow(True)
    return axes


def _set_time_range(axes: Axes, start: float, end: float, label: str) -> None:
    axes.set_xlim(start - 0.01 * (end - start), end + 0.02 * (end - start))
    axes.set_xlabel(label, size=FONT_SIZE + 1)


def _draw_rows(axes: Axes, waterfall: Waterfall) -> None:
    start, end = waterfall.get_row_range()
    min_width = MIN_BAR_SHARE * (end - start)
    for index, row in enumerate(waterfall.rows):
        offset, activity, phases = waterfall.get_row_offset(row), row.activity, row.phases_by_duration
        bars = [(phase.start - offset, max(min_width, phase.end - phase.start)) for phase in phases]
        colours = [theme.WATERFALL_FILLS[phase.name].colour for phase in phases]
        axes.broken_barh(bars, (index - BAR_HEIGHT / 2, BAR_HEIGHT), facecolors=colours, linewidth=0)
        if row.marks:
            axes.axhspan(index - 0.5, index + 0.5, color=theme.VERMILION, alpha=0.07, linewidth=0, zorder=0)
            boxes = [(mark.start - offset, max(min_width, mark.end - mark.start)) for mark in row.marks]
            axes.broken_barh(boxes, (index - MARK_HEIGHT / 2, MARK_HEIGHT)).set(**MARK_OUTLINE)
        if activity.failure:
            axes.plot(activity.end - offset, index, **get_line_properties(theme.FAILED_POINT))
        _draw_row_texts(axes, index, row)
    axes.set(ylim=(len(waterfall.rows) - 0.4, -0.6), yticks=[])
    _set_time_range(axes, start, end, "Time since the start (s)" if waterfall.points else TIME_LABEL)


def _draw_row_texts(axes: Axes, index: int, row: WaterfallRow) -> None:
    label, stream = escape_unprintable(row.activity.label), row.activity.stream
    label = label if len(label) <= MAX_LABEL_CHARS else label[: MAX_LABEL_CHARS - 1] + "…"
    label += "" if stream is None else f" · stream {stream}"
    note = "".join(f"[{number}] " for number in row.numbers) + row.note
    colour = theme.VERMILION if row.marks else theme.BLACK if row.activity.failure else theme.GREY
    for x, text, align in ((-0.01, label, "right"), (1.01, note, "left")):
        artist = axes.text(x, index, text, transform=axes.get_yaxis_transform(), parse_math=False)
        artist.set(size=FONT_SIZE - 1.5, ha=align, va="center", color=colour)


def _draw_points(axes: Axes, waterfall: Waterfall) -> None:
    groups: dict[theme.PlotStyle, list[WaterfallRow]] = {style: [] for style in theme.WATERFALL_POINTS}
    for row in waterfall.points:
        groups[row.point_style].append(row)
    entries: dict[str, Artist] = {}
    for style, rows in groups.items():
        if rows:
            times = [row.activity.start for row in rows]
            durations = [max(MIN_RESPONSE_TIME_S, row.activity.duration) for row in rows]
            properties = get_line_properties(style._replace(size=style.size / (1 + (len(rows) > MAX_LARGE_POINTS))))
            axes.plot(times, durations, **properties, rasterized=len(rows) > MAX_LARGE_POINTS)
            entries[style.label] = Line2D([], [], **get_line_properties(style))
    axes.set_yscale("log")
    axes.set_ylim(*waterfall.get_duration_range())
    axes.yaxis.set_major_formatter(lambda seconds, _: units.format_duration(seconds))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y", color=theme.SILVER, alpha=0.35, linewidth=0.6)
    axes.set_ylabel("Response time, with set-up (log scale)", size=FONT_SIZE + 1)
    _set_time_range(axes, waterfall.start, waterfall.end, TIME_LABEL)
    drawing.add_legend(axes, entries, "", **drawing.SIDE_LEGEND_PLACEMENT)


def _draw_footer(figure: Figure, axes: Axes, rows: Sequence[WaterfallRow], marked: dict[int, Conclusion]) -> None:
    """Draw the legend of the phases, and under it the titles of the `marked` conclusions by their number."""
    names = {phase.name for row in rows for phase in row.activity.phases}
    fills = (fill for name, fill in theme.WATERFALL_FILLS.items() if name in names)
    entries: dict[str, Artist] = {fill.label: Patch(color=fill.colour) for fill in fills}
    if any(row.activity.failure for row in rows):
        entries[theme.FAILED_POINT.label] = Line2D([], [], **get_line_properties(theme.FAILED_POINT))
    if marked:
        entries["evidence"] = Patch(**MARK_OUTLINE)
    left, top = drawing.LEFT_MARGIN, LINE_HEIGHT * len(marked) + 0.05
    placement = {"loc": "lower left", "bbox_to_anchor": (left, top), "bbox_transform": figure.dpi_scale_trans}
    drawing.add_legend(axes, entries, "", ncols=len(entries), borderaxespad=0, **placement)
    for line, (number, conclusion) in enumerate(marked.items()):
        frames = ", ".join(map(str, conclusion.waits[0].frames))
        text = textwrap.shorten(
            f"[{number}] {conclusion.title}" + f" · frame{'s' * (',' in frames)} {frames}" * bool(frames),
            MAX_CONCLUSION_CHARS,
        )
        artist = figure.text(left, top - LINE_HEIGHT * (line + 0.7), escape_unprintable(text), parse_math=False)
        artist.set(transform=figure.dpi_scale_trans, size=SMALL_FONT, color=theme.VERMILION)
