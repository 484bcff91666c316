# cython: language_level=3
"""Counters and statistics that rules or exports read for every flow, compiled for speed.

Registered in `counts.py`; each docstring is the metric's public description.
"""

from math import sqrt
from typing import Any

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.native import Native
from tcpforensics.metrics.path_values import get_rtt_estimator
from tcpforensics.tracking.event_kinds import UNKNOWN_RETRANSMIT
from tcpforensics.tracking.timing import RunningStatistics


class SampleStatistics(Native):
    """The statistics of the samples that `get_samples(flow)` returns, times `scale`; None without samples."""

    _get_samples: Any
    _scale: float

    def __init__(self, get_samples: Any, scale: float) -> None:
        self._get_samples, self._scale = get_samples, scale

    def compute_min(self, flow: FlowResult) -> float | None:
        samples: RunningStatistics | None = self._get_samples(flow)
        return None if samples is None else self._scale * samples.minimum

    def compute_mean(self, flow: FlowResult) -> float | None:
        samples: RunningStatistics | None = self._get_samples(flow)
        return None if samples is None else self._scale * samples.total / samples.count

    def compute_max(self, flow: FlowResult) -> float | None:
        samples: RunningStatistics | None = self._get_samples(flow)
        return None if samples is None else self._scale * samples.maximum

    def compute_stdev(self, flow: FlowResult) -> float | None:
        samples: RunningStatistics | None = self._get_samples(flow)
        if samples is None or samples.count < 2:
            return None
        squared_deviations = max(0.0, samples.sum_of_squares - samples.total * samples.total / samples.count)
        return self._scale * sqrt(squared_deviations / (samples.count - 1))


def _has_rwnd(flow: FlowResult) -> bool:
    return flow.peer.window_scale >= 0 and flow.peer.counters.max_window != 0


def get_retransmission_delays(flow: FlowResult) -> RunningStatistics | None:
    sender = flow.track.sender
    return sender.retransmit_delays if sender and sender.retransmit_delays.count else None


def get_flight_statistics(flow: FlowResult) -> RunningStatistics | None:
    sender = flow.track.sender
    return sender.bytes_in_flight if sender and sender.bytes_in_flight.count and flow.peer.counters.packets else None


def get_rtt_statistics(flow: FlowResult) -> RunningStatistics | None:
    return rtt.stats if (rtt := get_rtt_estimator(flow)) else None


def count_retransmissions(flow: FlowResult) -> int:
    """All retransmissions in the capture, in wire-sized segments."""
    count = 0
    for kind in range(UNKNOWN_RETRANSMIT + 1):
        count += flow.count_own_events(kind)
    return count


def count_resets(flow: FlowResult) -> int:
    """Resets from either side."""
    return flow.track.counters.resets + flow.peer.counters.resets


def count_truncated_option_packets(flow: FlowResult) -> int:
    """Packets, in either direction, whose options the snap length truncated."""
    return flow.track.counters.truncated_options + flow.peer.counters.truncated_options


def get_min_segment_bytes(flow: FlowResult) -> int | None:
    """The smallest payload of a data packet."""
    return flow.track.counters.min_payload if flow.track.counters.data_packets else None


def get_mean_segment_bytes(flow: FlowResult) -> float | None:
    """The mean payload of a data packet."""
    counts = flow.track.counters
    return counts.data_bytes / counts.data_packets if counts.data_packets else None


def get_min_rwnd_bytes(flow: FlowResult) -> int | None:
    """The smallest non-zero receive window."""
    return flow.peer.counters.min_window if _has_rwnd(flow) else None


def get_mean_rwnd_bytes(flow: FlowResult) -> float | None:
    """The mean receive window."""
    return flow.peer.counters.window_sum / flow.peer.counters.window_samples if _has_rwnd(flow) else None


def get_max_rwnd_bytes(flow: FlowResult) -> int | None:
    """The largest receive window."""
    return flow.peer.counters.max_window if _has_rwnd(flow) else None
