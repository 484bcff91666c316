# cython: language_level=3
"""Counts every flow of a capture by its verdict, scores it, and keeps the top-ranked flows of each verdict."""

from heapq import heappush, heapreplace
from typing import Any, Final

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.native import Native

TICKS_PER_SECOND: Final = 2.0**80  # durations are summed as integers, because float addition is not associative
SMALL_FLOW_BYTES: Final = 20_000  # about an initial window, too little for a meaningful rate
SMALL_SCORE: Final = -1.0  # small healthy flows score from this to 0, by size
REQUEST_SCORE = -2.0
MIN_FAULT_S = 0.2  # a shorter total delay in a connection is not a fault
REFUSAL_COST_S = 1.0  # a refusal is immediate, but ranks like a lost SYN
HEALTHY_WEIGHT = 0.1  # score per second of a healthy transfer; a second of a fault scores 1
REQUEST_RATIO = 10  # a direction with under 1/10 of its peer's bytes carries only requests
FAULT_CAUSES: Final = frozenset((
    "packet_loss", "timeouts", "policer", "receive_window", "receiver_application", "send_buffer",
    "nagle_delayed_ack", "mtu_black_hole", "connection_failed",
))  # fmt: skip


class FlowHeap(Native):
    """The `max_size` flows with the highest scores; of equal ones, those with the lowest IDs."""

    entries: list[tuple[float, int, FlowResult]]  # (score, negated flow ID, flow)
    _max_size: int
    _min_score: float
    _min_negated_id: int

    def __init__(self, max_size: int) -> None:
        self.entries, self._max_size = [], max_size

    def push(self, score: float, flow: FlowResult) -> None:
        negated_id = -flow.track.recorder.flow_id
        if len(self.entries) < self._max_size:
            heappush(self.entries, (score, negated_id, flow))
        elif not self.entries or score < self._min_score:
            return
        elif score > self._min_score or negated_id > self._min_negated_id:
            heapreplace(self.entries, (score, negated_id, flow))
        self._min_score, self._min_negated_id = self.entries[0][0], self.entries[0][1]


class VerdictCounters(Native):
    heap: FlowHeap
    flow_count: int  # without healthy requests, like the fields below
    ticks: Any  # exceeds 64 bits
    byte_count: int
    first_flow_id: int

    def __init__(self, top: int) -> None:
        self.heap, self.ticks = FlowHeap(top), 0

    def add_flow(self, flow: FlowResult) -> None:
        flow_id = flow.track.recorder.flow_id
        self.first_flow_id = min(self.first_flow_id, flow_id) if self.flow_count else flow_id
        self.flow_count += 1
        self.ticks += convert_to_ticks(flow.active_seconds)
        self.byte_count += flow.bytes


class FlowCounter(Native):
    verdicts: dict[str, VerdictCounters]
    flow_count: int
    byte_count: int
    faulty_count: int
    minor_count: int  # small healthy flows: requests, control connections
    _top: int
    _on_fault: Any  # called with the flow and the seconds that it lost
    _on_transfer: Any  # called with each flow that is not small
    _on_scored: Any  # if not None, called with each flow and its score
    _scorer: Any  # if not None, replaces the default score

    def __init__(self, top: int, scorer: Any, on_scored: Any, on_fault: Any, on_transfer: Any) -> None:
        self.verdicts, self._top, self._scorer = {}, top, scorer
        self._on_scored, self._on_fault, self._on_transfer = on_scored, on_fault, on_transfer

    def add_flow(self, flow: FlowResult) -> None:
        self.flow_count += 1
        self.byte_count += flow.bytes
        verdict: VerdictCounters | None = self.verdicts.get(flow.limit)
        if verdict is None:
            verdict = self.verdicts[flow.limit] = VerdictCounters(self._top)
        if flow.bytes >= SMALL_FLOW_BYTES:
            self._on_transfer(flow)
        score: float = REQUEST_SCORE
        if not is_request(flow):
            score = self._count_flow(verdict, flow)
        elif has_fault(flow):
            score = self._count_flow(verdict, flow)
            if flow.peer.count_payload_bytes() >= SMALL_FLOW_BYTES:  # rank the transfer above its requests
                score = HEALTHY_WEIGHT * MIN_FAULT_S
        else:
            self.minor_count += 1
        if self._scorer is not None:
            score = self._scorer(flow)
        if self._on_scored is not None:
            self._on_scored(flow, score)
        verdict.heap.push(score, flow)

    def _count_flow(self, verdict: VerdictCounters, flow: FlowResult) -> float:
        """Add `flow` to the totals and return its ranking score."""
        verdict.add_flow(flow)
        fault_s = _get_fault_seconds(flow)
        if fault_s:
            self.faulty_count += 1
            self._on_fault(flow, fault_s)
            return fault_s
        if flow.bytes >= SMALL_FLOW_BYTES:
            return HEALTHY_WEIGHT * flow.active_seconds
        self.minor_count += 1
        return SMALL_SCORE * (1 - flow.bytes / SMALL_FLOW_BYTES)


def convert_to_ticks(seconds: float) -> Any:
    scaled: Any = seconds * TICKS_PER_SECOND
    return int(scaled)


def is_request(flow: FlowResult) -> bool:
    """Return whether `flow` is the smaller direction, and too small to be a transfer of its own."""
    size, peer_size = flow.bytes, flow.peer.count_payload_bytes()
    is_smaller: bool = peer_size > size or (peer_size == size and size > 0 and not flow.is_first)
    return is_smaller and (size < SMALL_FLOW_BYTES or size * REQUEST_RATIO < peer_size)


def has_fault(flow: FlowResult) -> bool:
    return flow.active_seconds >= MIN_FAULT_S and flow.limit in FAULT_CAUSES


def _get_fault_seconds(flow: FlowResult) -> float:
    """Return the time that `flow` lost to a fault, or 0."""
    if flow.limit == "connection_failed":
        return REFUSAL_COST_S if flow.peer.counters.resets else flow.active_seconds  # the capture may end after a SYN
    if flow.limit != "sender_application":
        return flow.active_seconds if has_fault(flow) else 0.0
    server_s = flow.attribution.server_seconds
    return server_s if server_s >= MIN_FAULT_S * max(1, flow.attribution.transaction_count) else 0.0
