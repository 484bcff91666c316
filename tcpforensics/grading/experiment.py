"""Metrics of a lab run that need several flows or per-packet data. Requires `Query.packets`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow import cwnd_cycles, formulas
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.metrics import METRICS, path
from tcpforensics.metrics.path_values import count_lost_segments
from tcpforensics.metrics.transfer_values import get_connection_s, get_start_s
from tcpforensics.timeseries.packets import PacketColumns
from tcpforensics.tools.tables.definitions import DEFINITIONS
from tcpforensics.tools.tables.frames import Frame
from tcpforensics.tools.tables.values import CourseTables

SECOND_FLOW_PREFIX = "other_"  # selects a metric of the second flow
TWO_FLOW_METRICS = ("start_gap_s", "overlap_s", "earlier_bps", "later_bps", "jain_index", "meeting_s", "meeting_cycles")
EXPERIMENT_METRICS = ("flows", "train_bps", "random_losses", *TWO_FLOW_METRICS)
SELECTION_METRICS = ("flow_number", "selected_flows")  # known only under a rubric's `select`
HANDSHAKE_METRICS = ("src", "dst", "src_host", "dst_host", "src_port", "dst_port", "sack", "window_scale")
MIN_SIZE_RATIO = 0.01  # of the largest flow; iperf3's control connection is 0.001 of the shortest run
MIN_OVERLAP_SHARE = 0.1  # of the shorter flow's duration; one run's late segments may overlap the next run
CONVERGED_CWND_RATIO = 0.8  # smaller cwnd divided by larger cwnd
TRAIN_GAPS = 5  # inter-ACK gaps; an initial window of 10 segments elicits about as many
TRAIN_RATE_TOLERANCE = 0.15  # a link spaces packets uniformly; host jitter does not
MIN_TRAIN_DISPERSION = 0.3  # share of the train's duration added by the path; less means sender pacing
MIN_TRAIN_ACKS = 2 * TRAIN_GAPS

type Progress = Sequence[tuple[float, float]]  # (time, cumulative bytes delivered)


class Evidence(dict[str, Any]):
    """What one run of a lab left behind: a mapping from metric name to value. An absent metric is unknown."""

    def __init__(self, file: str) -> None:
        self.file = file

    def __missing__(self, name: str) -> Any:
        return None

    def find_frames(self, name: str) -> list[int]:
        """Return the frames that the value of `name` is read from, if they are few and certain."""
        return []


class Experiment(Evidence):
    """Concurrent flows of a capture, largest first. Metrics are computed on access."""

    def __init__(
        self, file: str, capture: Capture, flows: list[FlowResult], read_frames: Callable[[FlowResult], list[Frame]]
    ) -> None:
        super().__init__(file)
        self.capture, self.flows, self._read_frames = capture, flows, read_frames

    @cached_property
    def tables(self) -> CourseTables:
        return CourseTables(self.capture, self.flows[0], self._read_frames(self.flows[0]))

    def find_frames(self, name: str) -> list[int]:
        if name in HANDSHAKE_METRICS:
            return self.flows[0].find_evidence_frames("handshake")
        return self.tables.frames.get(name, []) if name in DEFINITIONS else []

    def __missing__(self, name: str) -> Any:
        if name in DEFINITIONS:
            return self.tables.values[name]
        if name in SELECTION_METRICS:
            return None
        if name in EXPERIMENT_METRICS:
            self.update(compute_experiment_metrics(self.flows))
            return self[name]
        if name in METRICS:
            return METRICS[name].compute(self.flows[0])
        return METRICS[name.removeprefix(SECOND_FLOW_PREFIX)].compute(self.flows[1]) if len(self.flows) > 1 else None


def group_experiments(flows: Sequence[FlowResult]) -> list[list[FlowResult]]:
    """Group the data flows that overlap in time between the same hosts. `flows` must be sorted largest first."""
    groups: list[list[FlowResult]] = []
    streams = set()
    for flow in flows:
        if flow.stream in streams or not flow.bytes or flow.bytes < MIN_SIZE_RATIO * flows[0].bytes:
            continue
        streams.add(flow.stream)
        if group := next((group for group in groups if _is_competing(group[0], flow)), None):
            group.append(flow)
        else:
            groups.append([flow])
    return groups


def compute_experiment_metrics(flows: Sequence[FlowResult]) -> dict[str, float | None]:
    """Return `EXPERIMENT_METRICS`."""
    metrics: dict[str, float | None] = dict.fromkeys(EXPERIMENT_METRICS) | {"flows": len(flows)}
    metrics["train_bps"], metrics["random_losses"] = estimate_train_bps(flows[0]), count_random_losses(flows[0])
    if len(flows) > 1 and flows[0].progress and flows[1].progress:
        earlier, later = sorted(flows[:2], key=get_start_s)
        start, end = _find_overlap(earlier, later)
        metrics |= compute_sharing_metrics(earlier.progress, later.progress, get_start_s(earlier), start, end)
        metrics["meeting_s"], metrics["meeting_cycles"] = _find_convergence(earlier, later, start, end)
    return metrics


def compute_sharing_metrics(
    earlier: Progress, later: Progress, earlier_start: float, start: float, end: float
) -> dict[str, float | None]:
    """Compare two flows that overlap from `start` to `end`. The rates are goodput over the second half of that time."""
    rates = [_compute_goodput(progress, (start + end) / 2, end) for progress in (earlier, later)]
    jain_index = formulas.compute_jain_index(rates) if any(rates) else None
    times = {"start_gap_s": start - earlier_start, "overlap_s": end - start}
    return {**times, "earlier_bps": rates[0], "later_bps": rates[1], "jain_index": jain_index}


def count_random_losses(flow: FlowResult) -> int | None:
    """Count lost segments, excluding those of episodes that began with a full queue."""
    lost, pairs = count_lost_segments(flow), zip(flow.episodes, cwnd_cycles.detect_overflows(flow), strict=True)
    overflowed = sum(episode.retransmitted_segments - episode.spurious_segments for episode, full in pairs if full)
    return None if lost is None else max(0, lost - overflowed)


def estimate_train_bps(flow: FlowResult) -> float | None:
    """Estimate the link rate, including headers, from packet train dispersion. Needs no full round of queueing."""
    acks = PacketColumns(flow).acks
    timed = acks["rtt"] > 0
    times, delivered, rtts = (acks[name][timed] for name in ("time", "delivered", "rtt"))
    if len(times) <= TRAIN_GAPS:
        return None
    spans, sizes, rtt_increases = (column[TRAIN_GAPS:] - column[:-TRAIN_GAPS] for column in (times, delivered, rtts))
    with np.errstate(divide="ignore", invalid="ignore"):
        rates = sizes / spans
        gap_rates = sliding_window_view(np.diff(delivered) / np.diff(times), TRAIN_GAPS)
        is_uniform = (np.abs(gap_rates / rates[:, None] - 1) < TRAIN_RATE_TOLERANCE).all(axis=1)
    trains = rates[is_uniform & (rtt_increases > MIN_TRAIN_DISPERSION * spans)]
    if len(trains) + TRAIN_GAPS < MIN_TRAIN_ACKS:
        return None
    return 8 * float(np.median(trains)) * path.compute_overhead_factor(flow)


def _find_overlap(first: FlowResult, other: FlowResult) -> tuple[float, float]:
    start = max(get_start_s(first), get_start_s(other))
    return start, min(get_start_s(flow) + get_connection_s(flow) for flow in (first, other))


def _is_competing(first: FlowResult, other: FlowResult) -> bool:
    start, end = _find_overlap(first, other)
    shorter = min(get_connection_s(first), get_connection_s(other))
    has_same_hosts = (first.src_host, first.dst_host) == (other.src_host, other.dst_host)
    return has_same_hosts and end - start > MIN_OVERLAP_SHARE * shorter


def _compute_goodput(progress: Progress, start: float, end: float) -> float:
    times, delivered = np.array(progress).T
    before, after = np.interp([start, end], times, delivered)
    return float(8 * (after - before) / (end - start))


def _find_convergence(earlier: FlowResult, later: FlowResult, start: float, end: float) -> tuple[float | None, ...]:
    """Return the time since `start` and the reduction count of `earlier` when both cwnds first match before a loss."""
    data = PacketColumns(later).data
    cycles = [episode for episode in cwnd_cycles.get_reductions(earlier) if start < episode.start < end]
    for count, episode in enumerate(cycles if len(data["cwnd"]) else [], 1):
        later_cwnd = float(np.interp(episode.start - episode.rtt, data["sent"], data["cwnd"]))
        if min(later_cwnd, episode.cwnd_before) >= CONVERGED_CWND_RATIO * max(later_cwnd, episode.cwnd_before) > 0:
            return episode.start - start, count
    return None, None
