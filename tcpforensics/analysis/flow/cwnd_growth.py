"""Measures how cwnd grows between reductions, from the peak bytes in flight of each round."""

from bisect import bisect_left
from itertools import pairwise
from math import inf
from statistics import fmean, linear_regression, median_high
from typing import NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.tracking.sender.intervals import SenderInterval

MAX_ROUND_GAP_S = 1e-6  # consecutive rounds share a boundary
MIN_SLOW_START_STEP = 1.3  # between the 1.5 of a sender that counts delayed ACKs and congestion avoidance
BYTE_COUNTING_STEP = 1.75  # between that 1.5 and the 2 of a sender that counts bytes (RFC 3465)
MIN_STEP_SEGMENTS = 3  # a smaller flight doubles by rounding alone
FALL_RATIO = 0.85  # of the previous round; segmentation offload varies a flight by less
MAX_SLOW_START_ROUNDS = 16  # at the beginning of a run that follows a timeout
MAX_SLOPE_RATIO = 3  # to the median run; a steeper one is slow start that a loss cut short
MIN_GROWTH_ROUNDS = 4
MIN_CURVATURE_ROUNDS = 20  # in shorter runs, one segment of rounding error dominates the slope of each half


class GrowthRun(NamedTuple):
    """Consecutive rounds of congestion avoidance. `flights` are in segments."""

    rounds: list[SenderInterval]
    flights: list[float]

    @property
    def step_count(self) -> int:
        return len(self.flights) - 1

    def compute_slope(self, start: int = 0, stop: int | None = None) -> float:
        """Return the growth of `flights[start:stop]`, in segments per round."""
        flights = self.flights[start:stop]
        return linear_regression(range(len(flights)), flights).slope


def get_flight(flow: FlowResult, interval: SenderInterval) -> float:
    return interval.max_bytes_in_flight / flow.track.mss_estimator.mss


def is_cwnd_limited(interval: SenderInterval) -> bool:
    """Return whether the round had enough data and enough receive window."""
    is_full = interval.max_bytes_in_flight > 0 and not interval.short_segments
    return is_full and (3 * interval.min_usable_window > interval.rwnd)


def find_lossless_runs(flow: FlowResult, allows_recovery: bool = False) -> list[list[SenderInterval]]:
    """Return runs of consecutive cwnd-limited rounds, without a recovery episode unless `allows_recovery`."""
    runs: list[list[SenderInterval]] = []
    previous = None
    for interval in flow.rounds:
        if not is_cwnd_limited(interval) or (interval.in_recovery and not allows_recovery):
            previous = None
            continue
        is_same_cycle = previous and (allows_recovery or previous.reduction_count == interval.reduction_count)
        if not (previous and is_same_cycle and interval.start - previous.end < MAX_ROUND_GAP_S):
            runs.append([])
        runs[-1].append(interval)
        previous = interval
    return runs


def split_at_falls(flow: FlowResult, run: list[SenderInterval]) -> list[GrowthRun]:
    """Split `run` wherever the flight falls, and omit the rounds that precede each trough."""
    parts = [GrowthRun([], [])]
    for interval in run:
        flight, part = get_flight(flow, interval), parts[-1]
        if part.flights and flight < FALL_RATIO * part.flights[-1]:
            parts[-1:] = [part, GrowthRun([], [])] if part.step_count else [GrowthRun([], [])]
        parts[-1].rounds.append(interval)
        parts[-1].flights.append(flight)
    return parts


def find_growth_runs(flow: FlowResult) -> list[GrowthRun]:
    """Return the runs of congestion avoidance that follow a reduction, less any slow start at their beginning."""
    first_reduction_time = flow.episodes[0].start if flow.episodes else inf
    max_flight = max((interval.max_bytes_in_flight for interval in flow.rounds), default=0)
    runs = []
    for run in find_lossless_runs(flow):
        for index, (rounds, flights) in enumerate(split_at_falls(flow, run)):
            if not index and rounds[0].start < first_reduction_time:
                continue
            steps = enumerate(pairwise(flights[:MAX_SLOW_START_ROUNDS]), 1)
            start = max((number for number, step in steps if _is_slow_start_step(*step)), default=0)
            # A send buffer may cap the flight at its maximum.
            stop = bisect_left(rounds, max_flight, key=lambda interval: interval.max_bytes_in_flight) + 1
            if min(stop, len(flights)) - start >= MIN_GROWTH_ROUNDS:
                runs.append(GrowthRun(rounds[start:stop], flights[start:stop]))
    slopes = [run.compute_slope() for run in runs]
    max_slope = MAX_SLOPE_RATIO * max(1.0, median_high(slopes)) if runs else 0.0
    return [run for run, slope in zip(runs, slopes, strict=True) if slope <= max_slope]


def estimate_growth(runs: list[GrowthRun]) -> float | None:
    """Return the mean growth of `runs`, in segments per round."""
    return fmean((run.compute_slope() for run in runs), [run.step_count for run in runs]) if runs else None


def estimate_curvature(runs: list[GrowthRun]) -> float | None:
    """Return the growth in the second half of the long `runs` over that in their first half: 1 if it is linear."""
    long_runs = [run for run in runs if len(run.flights) >= MIN_CURVATURE_ROUNDS]
    early = sum(run.step_count * run.compute_slope(stop=len(run.flights) // 2) for run in long_runs)
    late = sum(run.step_count * run.compute_slope(start=len(run.flights) // 2) for run in long_runs)
    return late / early if early > 0 else None


def detect_byte_counting(flow: FlowResult, max_flight: float = inf) -> bool | None:
    """Return whether the first slow start doubles cwnd each round. It grows by half if it counts delayed ACKs.

    Rounds that doubling would take beyond `max_flight` segments are not judged.
    """
    runs = find_lossless_runs(flow)
    if not flow.track.counters.syns or not runs or runs[0][0].reduction_count:
        return None
    flights = [get_flight(flow, interval) for interval in runs[0]]
    steps = [later / earlier for earlier, later in pairwise(flights) if MIN_STEP_SEGMENTS <= earlier <= max_flight / 2]
    steps = [step for step in steps if step > MIN_SLOW_START_STEP]
    return median_high(steps) > BYTE_COUNTING_STEP if steps else None  # the last step may be cut short


def _is_slow_start_step(earlier: float, later: float) -> bool:
    return later >= MIN_SLOW_START_STEP * earlier and (later > earlier + 1.5 or earlier < MIN_STEP_SEGMENTS)
