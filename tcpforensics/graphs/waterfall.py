"""Selects the rows of a waterfall and marks the conclusions' evidence on them, for a figure or for the page."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from math import ceil, floor, inf, log10
from typing import NamedTuple

from tcpforensics.common.units import format_count, format_duration
from tcpforensics.graphs import PlotOptions, theme
from tcpforensics.graphs.activities import Activity, ActivityCollector, Phase
from tcpforensics.graphs.evidence_marks import EvidenceMark, find_marks
from tcpforensics.pipeline.capture_analyzer import CaptureResult

MAX_ROWS = 48  # that fit on a page; more activities are drawn as points
MAX_SLOWEST_ROWS = 8
MIN_RESPONSE_TIME_S = 1e-4  # the floor of the logarithmic axis
AXIS_MARGIN = 0.1  # decades


class WaterfallRow(NamedTuple):
    activity: Activity
    marks: tuple[EvidenceMark, ...]
    is_median: bool = False

    @property
    def note(self) -> str:
        parts = (format_duration(self.activity.duration), self.activity.failure, "the median" * self.is_median)
        return ", ".join(filter(None, parts))

    @property
    def phases_by_duration(self) -> list[Phase]:
        """In drawing order: a bar of minimal width then has the colour of its longest phase."""
        return sorted(self.activity.phases, key=lambda phase: phase.end - phase.start)

    @property
    def phase_summary(self) -> str:
        seconds: dict[str, float] = defaultdict(float)
        for name, start, end in self.activity.phases:
            seconds[theme.WATERFALL_FILLS[name].label] += end - start
        return ", ".join(f"{label} {format_duration(total)}" for label, total in seconds.items())

    @property
    def numbers(self) -> list[int]:
        return sorted({mark.number for mark in self.marks})

    @property
    def point_style(self) -> theme.PlotStyle:
        if self.activity.failure:
            return theme.FAILED_POINT
        return theme.EVIDENCE_POINT if self.marks else theme.COMPLETED_POINT


class Waterfall(NamedTuple):
    """With `points`, `rows` are the slowest few, and each is drawn from its own start."""

    rows: list[WaterfallRow]
    points: list[WaterfallRow]
    start: float
    end: float
    summary: str

    def get_row_offset(self, row: WaterfallRow) -> float:
        """Return the time of `row` that lies at 0 on the rows' axis."""
        return row.activity.start if self.points else 0.0

    def get_row_range(self) -> tuple[float, float]:
        if self.points:
            return 0.0, max(MIN_RESPONSE_TIME_S, *(row.activity.duration for row in self.rows))
        return self.start, self.end

    def get_duration_range(self) -> tuple[float, float]:
        """Return the range of the points' axis: whole decades, with a margin."""
        exponents = [log10(max(MIN_RESPONSE_TIME_S, row.activity.duration)) for row in self.points]
        return 10.0 ** (floor(min(exponents)) - AXIS_MARGIN), 10.0 ** (ceil(max(exponents)) + AXIS_MARGIN)


def build_waterfall(
    collector: ActivityCollector, result: CaptureResult, options: PlotOptions, stream: int | None = None
) -> Waterfall | None:
    """Return None if no activity of `stream` lies in the period of `options`."""
    start, end = -inf if options.start is None else options.start, inf if options.end is None else options.end
    retained = collector.list_activities()
    activities = [
        item for item in retained if item.end >= start and item.start <= end and stream in (None, item.stream)
    ]
    if not activities:
        return None
    marks = find_marks(activities, result.conclusions, result.capture.facts.first_time_ns * 1e-9)
    rows = [WaterfallRow(item, tuple(marks.get(item, ()))) for item in activities]
    start, end = max(start, activities[0].start), min(end, max(item.end for item in activities))
    end = max(end, start + MIN_RESPONSE_TIME_S)
    summary = ", ".join(
        format_count(count, kind) for kind, count in Counter(item.kind for item in activities).most_common()
    )
    if len(retained) < collector.count:
        summary += f": an even sample of all {collector.count:,}, and the slowest"
    if len(rows) <= MAX_ROWS:
        return Waterfall(rows, [], start, end, summary)
    return Waterfall(_select_slowest(rows), rows, start, end, summary)


def _select_slowest(rows: Sequence[WaterfallRow]) -> list[WaterfallRow]:
    """Take the slowest rows of each conclusion in turn, then the slowest others, and add the median for scale."""
    by_duration = sorted(rows, key=lambda row: -row.activity.duration)
    by_conclusion = defaultdict(list)
    for row in by_duration:
        if row.marks:
            by_conclusion[row.numbers[0]].append(row)
    marked = [
        row for turn in zip_longest(*(by_conclusion[key] for key in sorted(by_conclusion))) for row in turn if row
    ]
    slowest = list(dict.fromkeys([*marked[:MAX_SLOWEST_ROWS], *by_duration[:MAX_SLOWEST_ROWS]]))[:MAX_SLOWEST_ROWS]
    slowest.sort(key=lambda row: -row.activity.duration)
    return [*slowest, by_duration[len(rows) // 2]._replace(is_median=True)]
