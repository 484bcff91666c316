"""Lays out the waterfall in percentages, so that the page draws it at any width without JavaScript."""

from math import ceil, floor, log10
from typing import NamedTuple

from tcpforensics.common.units import format_duration
from tcpforensics.graphs import theme
from tcpforensics.graphs.waterfall import MIN_RESPONSE_TIME_S, Waterfall, WaterfallRow

MAX_TICKS = 6  # that fit on a phone
TICK_STEPS = (1, 2, 5, 10)
GRID_COLUMNS, GRID_ROWS = 200, 60  # one point of each style is drawn in a cell


class Tick(NamedTuple):
    percent: float
    label: str


class Span(NamedTuple):
    left: float
    width: float
    phase: str = ""


class TimelineRow(NamedTuple):
    row: WaterfallRow
    phases: list[Span]
    marks: list[Span]
    end: float


class Point(NamedTuple):
    x: float
    y: float  # from the top
    row: WaterfallRow


class Timeline(NamedTuple):
    summary: str
    rows: list[TimelineRow]
    row_ticks: list[Tick]
    points: dict[theme.PlotStyle, list[Point]]  # empty if every activity has a row
    time_ticks: list[Tick]
    duration_ticks: list[Tick]


def layout_timeline(waterfall: Waterfall) -> Timeline:
    rows, row_ticks = [_layout_row(waterfall, row) for row in waterfall.rows], _list_ticks(*waterfall.get_row_range())
    if not waterfall.points:
        return Timeline(waterfall.summary, rows, row_ticks, {}, [], [])
    low, high = map(log10, waterfall.get_duration_range())
    cells: dict[theme.PlotStyle, dict[tuple[int, int], Point]] = {style: {} for style in theme.WATERFALL_POINTS}
    for row in waterfall.points:
        x = _to_percent(row.activity.start, waterfall.start, waterfall.end)
        y = _to_percent(log10(max(MIN_RESPONSE_TIME_S, row.activity.duration)), high, low)
        cells[row.point_style][int(x * GRID_COLUMNS / 100), int(y * GRID_ROWS / 100)] = Point(x, y, row)
    points = {style: list(by_cell.values()) for style, by_cell in cells.items() if by_cell}
    exponents = range(ceil(low), floor(high) + 1)
    duration_ticks = [Tick(_to_percent(exponent, high, low), format_duration(10.0**exponent)) for exponent in exponents]
    time_ticks = _list_ticks(waterfall.start, waterfall.end)
    return Timeline(waterfall.summary, rows, row_ticks, points, time_ticks, duration_ticks)


def _layout_row(waterfall: Waterfall, row: WaterfallRow) -> TimelineRow:
    axis_range, offset = waterfall.get_row_range(), waterfall.get_row_offset(row)

    def build_span(start: float, end: float, phase: str = "") -> Span:
        left, right = (_to_percent(time - offset, *axis_range) for time in (start, end))
        return Span(left, round(right - left, 2), phase)

    phases = [build_span(phase.start, phase.end, phase.name) for phase in row.phases_by_duration]
    marks = [build_span(mark.start, mark.end) for mark in row.marks]
    return TimelineRow(row, phases, marks, _to_percent(row.activity.end - offset, *axis_range))


def _to_percent(value: float, start: float, end: float) -> float:
    return round(100 * min(1.0, max(0.0, (value - start) / (end - start))), 2)


def _list_ticks(start: float, end: float) -> list[Tick]:
    min_step = (end - start) / MAX_TICKS
    step = next(step for factor in TICK_STEPS if (step := factor * 10.0 ** floor(log10(min_step))) >= min_step)
    times = (index * step for index in range(ceil(start / step), floor(end / step) + 1))
    return [Tick(_to_percent(time, start, end), f"{time:.10g} s") for time in times]
