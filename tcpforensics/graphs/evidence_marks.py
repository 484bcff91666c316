"""Finds the part of each activity that a conclusion cites."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import isclose
from typing import NamedTuple

from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.graphs.activities import Activity

TIME_TOLERANCE_S = 1e-5  # a float of epoch seconds resolves 0.24 µs
MIN_COVERED_SHARE = 0.5  # of the shorter of an activity and a wait; less overlap is a coincidence

type CitedPart = tuple[Activity, float, float]  # with its start and end


class EvidenceMark(NamedTuple):
    number: int  # of the conclusion, from 1
    start: float
    end: float


class _ActivityIndex:
    """Finds the activities that overlap a period. They must be in the order of their start."""

    def __init__(self, activities: Sequence[Activity]) -> None:
        self._activities, self._starts = activities, [activity.start for activity in activities]
        self._latest_ends = list(accumulate((activity.end for activity in activities), max))

    def find_overlapping(self, start: float, end: float) -> Sequence[Activity]:
        first = bisect_left(self._latest_ends, start - TIME_TOLERANCE_S)
        return self._activities[first : bisect_right(self._starts, end + TIME_TOLERANCE_S)]


def find_marks(
    activities: Sequence[Activity], conclusions: Sequence[Conclusion], origin: float
) -> dict[Activity, list[EvidenceMark]]:
    """Return the marks of the alarms. `activities` are in time order, and `origin` is the epoch of time 0."""
    by_stream = defaultdict(list)
    for activity in activities:
        by_stream[activity.stream].append(activity)
    lookups = _ActivityIndex([activity for activity in activities if activity.phases[0].name == "dns"])
    indexes: dict[int, _ActivityIndex] = {}
    marks = defaultdict(list)
    for number, conclusion in enumerate(conclusions, 1):
        for wait in conclusion.waits if conclusion.is_alarm else ():
            start, end = wait.start - origin, wait.end - origin
            if wait.stream is not None:
                if wait.stream not in indexes:
                    indexes[wait.stream] = _ActivityIndex(by_stream[wait.stream])
                parts = _iter_delayed_parts(indexes[wait.stream], start, end, wait.lost_s)
            elif conclusion.cause == "slow_dns":
                parts = _iter_lookup_parts(lookups, start, end)
            else:
                parts = _iter_setup_parts(activities, conclusion.endpoint)
            for activity, part_start, part_end in parts:
                marks[activity].append(EvidenceMark(number, part_start, part_end))
    return marks


def _iter_delayed_parts(index: _ActivityIndex, start: float, end: float, lost_s: float) -> Iterator[CitedPart]:
    """A wait may span several stalls and the quick requests between them, so take the longest up to `lost_s`."""
    overlaps = [(min(item.end, end) - max(item.start, start), item) for item in index.find_overlapping(start, end)]
    for overlap, activity in sorted(overlaps, key=lambda pair: -pair[0]):
        if overlap + TIME_TOLERANCE_S >= MIN_COVERED_SHARE * min(activity.duration, end - start):
            part_start = max(start, activity.start)
            # After a failure, the client may wait on until it tries something else.
            yield activity, part_start, end if activity.failure else part_start + max(0.0, overlap)
            if (lost_s := lost_s - overlap) <= TIME_TOLERANCE_S:
                return


def _iter_lookup_parts(lookups: _ActivityIndex, start: float, end: float) -> Iterator[CitedPart]:
    """A connection's DNS phase has its lookup's length, but ends at the SYN."""
    for activity in lookups.find_overlapping(start, end):
        phase = activity.phases[0]
        if isclose(phase.end - phase.start, end - start, abs_tol=TIME_TOLERANCE_S):
            yield activity, phase.start, phase.end


def _iter_setup_parts(activities: Sequence[Activity], endpoint: str | None) -> Iterator[CitedPart]:
    """A wait of a whole service is for the set-up of its connections."""
    for activity in activities:
        if activity.endpoint == endpoint and (phases := [p for p in activity.phases if p.name in ("connect", "tls")]):
            yield activity, phases[0].start, phases[-1].end
