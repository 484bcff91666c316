"""Aggregates any number of flows in bounded memory: totals by cause, faulty servers and the top-ranked flows."""

import heapq
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.conclusions.capture_evidence import CaptureEvidence
from tcpforensics.conclusions.connection_summary import ConnectionSummary, summarize_connection
from tcpforensics.conclusions.flow_counter import SMALL_SCORE, TICKS_PER_SECOND, FlowCounter, FlowHeap, convert_to_ticks
from tcpforensics.conclusions.flow_summary import HEADLINE_METRICS, FlowRank, FlowSummary, summarize_flow
from tcpforensics.conclusions.shared_bottleneck import (
    MAX_FLOWS,
    FlowSeries,
    SharedLink,
    build_flow_series,
    find_shared_links,
    may_share_queue,
)
from tcpforensics.metrics import METRICS
from tcpforensics.rule_engine.rules import RuleSet

type ServerKey = tuple[str, str]  # (endpoint, verdict)

DEFAULT_TOP = 3
UNKNOWN_SCORE = -1e300  # a flow without the sort metric is ranked last, but not omitted
MIN_CAUSE_SCORE_SHARE = 0.02  # of the top score; a cause that scores less gets no reserved position
MAX_SERVERS = 4096  # above this, the half with the least fault time is evicted

# Sort keys other than "trouble", and their metrics. The order is descending, or ascending with a minus sign.
_SORT_METRICS = frozendict(
    {
        "bytes": "bytes",
        "time": "active_s",
        "rate": "-goodput_bps",
        "loss": "loss_rate",
        "resends": "resends",
        "rtt": "median_rtt_ms",
        "start": "-start_s",
    }
)
SORT_KEYS = ("trouble", *_SORT_METRICS)


class FlowTotals(NamedTuple):
    flows: int
    ticks: int
    bytes: int
    first_flow: tuple[str, int]  # the lowest (file, flow ID); breaks ties in rankings

    @property
    def seconds(self) -> float:
        return self.ticks / TICKS_PER_SECOND

    def merge(self, other: FlowTotals | None) -> FlowTotals:
        if other is None:
            return self
        first_flow = min(self.first_flow, other.first_flow)
        return FlowTotals(self.flows + other.flows, self.ticks + other.ticks, self.bytes + other.bytes, first_flow)


@dataclass(frozen=True)
class CaptureSummary:
    """The immutable, picklable summary of a set of connections. `CaptureSummary()` is the identity of `merge`."""

    top: int | None = None  # None keeps every flow
    group_by_cause: bool = False  # list each cause's top flow first; minor flows only if there are no others
    flows: int = 0
    bytes: int = 0
    faulty_count: int = 0
    minor_count: int = 0  # small healthy flows: requests, control connections
    causes: frozendict[str, FlowTotals] = frozendict()  # by verdict, without requests
    servers: frozendict[ServerKey, FlowTotals] = frozendict()  # faulty flows only
    connections: tuple[ConnectionSummary, ...] = ()  # with a flow that is shown, or may be after a merge
    queued_flows: tuple[FlowSeries, ...] = ()  # the largest that may share a bottleneck
    evidence: CaptureEvidence = CaptureEvidence()  # noqa: RUF009 (immutable)

    @cached_property
    def top_flows(self) -> tuple[FlowSummary, ...]:
        """The flows to report, in display order."""
        flows = {flow.rank: flow for connection in self.connections for flow in connection.flows}
        ranks = _list_ranks(self.connections)
        return tuple(flows[rank] for rank in _select_shown(ranks, self.top, self.group_by_cause))

    @cached_property
    def shared_links(self) -> tuple[SharedLink, ...]:
        return find_shared_links(self.queued_flows)

    def merge(self, other: CaptureSummary) -> CaptureSummary:
        """Combine summaries of disjoint connections, collected with equal options. Associative and commutative."""
        top, group_by_cause = self.top or other.top, self.group_by_cause or other.group_by_cause
        connections = sorted(self.connections + other.connections)
        if top is not None:
            retained = _select_retained(_list_ranks(connections), top, group_by_cause)
            connections = [
                connection._replace(flows=flows)
                for connection in connections
                if (flows := tuple(flow for flow in connection.flows if flow.rank in retained))
            ]
        return CaptureSummary(
            top,
            group_by_cause,
            self.flows + other.flows,
            self.bytes + other.bytes,
            self.faulty_count + other.faulty_count,
            self.minor_count + other.minor_count,
            self.causes | {key: totals.merge(self.causes.get(key)) for key, totals in other.causes.items()},
            self.servers | {key: totals.merge(self.servers.get(key)) for key, totals in other.servers.items()},
            tuple(connections),
            tuple(sorted(self.queued_flows + other.queued_flows)[:MAX_FLOWS]),
            self.evidence.merge(other.evidence),
        )

    def merge_capture(self, other: CaptureSummary) -> CaptureSummary:
        """Merge an unrelated capture, which shares no queue with this one, and evict servers to bound memory."""
        merged = self.merge(other)
        return replace(merged, servers=frozendict(_evict_servers(merged.servers)), queued_flows=())

    def rank_causes(self) -> list[tuple[str, FlowTotals]]:
        return sorted(self.causes.items(), key=lambda item: (-item[1].ticks, -item[1].flows, item[1].first_flow))

    def rank_faulty_servers(self, count: int) -> list[tuple[str, FlowTotals, str]]:
        """Return up to `count` (endpoint, totals of its faulty flows, dominant cause) tuples, most fault time first."""
        totals: dict[str, FlowTotals] = {}
        causes: dict[str, str] = {}
        for (server, cause), subtotal in _sort_servers(self.servers):
            totals[server] = subtotal.merge(totals.get(server))
            causes.setdefault(server, cause)
        worst = heapq.nlargest(count, totals, key=lambda server: totals[server].ticks)
        return [(server, totals[server], causes[server]) for server in worst]


class SummaryCollector:
    """Pass `add` to a `Scan`, then call `build_summary`. Only the flows that may be reported are diagnosed."""

    def __init__(
        self,
        rules: RuleSet,
        file: str,
        top: int | None = DEFAULT_TOP,
        sort: str = "trouble",
        verbose: bool = False,
        group_by_cause: bool = False,
    ) -> None:
        self._rules, self._file, self._top, self._group_by_cause = rules, file, top, group_by_cause and top is not None
        self._metric_names = tuple(METRICS) if verbose else HEADLINE_METRICS
        scorer = None if sort == "trouble" else _make_scorer(_SORT_METRICS[sort])
        on_scored = self._keep_flow if top is None else None
        self._counter = FlowCounter(top or 0, scorer, on_scored, self._add_fault, self._add_transfer)
        self.add: Callable[[FlowResult], None] = self._counter.add_flow
        self._servers: dict[ServerKey, FlowTotals] = {}
        self._connections: dict[int, ConnectionSummary] = {}  # by stream; used only if `top` is None
        self._queued_flows = FlowHeap(MAX_FLOWS)
        self.evicted_server_count = 0
        self.top_flows: list[FlowResult] = []  # set by `build_summary`; empty if `top` is None

    def build_summary(self) -> CaptureSummary:
        counter, connections = self._counter, self._connections.copy()
        if self._top is not None:
            entries = (entry for verdict in counter.verdicts.values() for entry in verdict.heap.entries)
            flows = {FlowRank(-score, self._file, flow.id, flow.limit): flow for score, _, flow in entries}
            self.top_flows = [flows[rank] for rank in _select_shown(flows, self._top, self._group_by_cause)]
            for rank in _select_retained(flows, self._top, self._group_by_cause):
                self._add_flow_summary(connections, flows[rank], rank)
        causes = {
            name: FlowTotals(verdict.flow_count, verdict.ticks, verdict.byte_count, (self._file, verdict.first_flow_id))
            for name, verdict in counter.verdicts.items()
            if verdict.flow_count
        }
        return CaptureSummary(
            self._top,
            self._group_by_cause,
            counter.flow_count,
            counter.byte_count,
            counter.faulty_count,
            counter.minor_count,
            frozendict(causes),
            frozendict(self._servers),
            tuple(sorted(connections.values())),
            tuple(sorted(build_flow_series(flow) for _, _, flow in self._queued_flows.entries)),
        )

    def _add_flow_summary(self, connections: dict[int, ConnectionSummary], flow: FlowResult, rank: FlowRank) -> None:
        connection = connections.get(flow.stream) or summarize_connection(flow, self._file)
        flows = [*connection.flows, summarize_flow(flow, rank, self._rules, self._metric_names)]
        connections[flow.stream] = connection._replace(flows=tuple(sorted(flows)))

    def _keep_flow(self, flow: FlowResult, score: float) -> None:
        self._add_flow_summary(self._connections, flow, FlowRank(-score, self._file, flow.id, flow.limit))

    def _add_transfer(self, flow: FlowResult) -> None:
        if may_share_queue(flow):
            self._queued_flows.push(flow.bytes, flow)

    def _add_fault(self, flow: FlowResult, fault_s: float) -> None:
        key = flow.src if flow.from_server else flow.dst, flow.limit
        totals = FlowTotals(1, convert_to_ticks(fault_s), flow.bytes, (self._file, flow.id))
        self._servers[key] = totals.merge(self._servers.get(key))
        if len(self._servers) > MAX_SERVERS:
            self.evicted_server_count += len(self._servers) - MAX_SERVERS // 2
            self._servers = dict(_evict_servers(self._servers))


def _sort_servers(servers: Mapping[ServerKey, FlowTotals]) -> list[tuple[ServerKey, FlowTotals]]:
    return sorted(servers.items(), key=lambda item: (-item[1].ticks, item[1].first_flow))


def _evict_servers(servers: Mapping[ServerKey, FlowTotals]) -> Mapping[ServerKey, FlowTotals]:
    return servers if len(servers) <= MAX_SERVERS else dict(_sort_servers(servers)[: MAX_SERVERS // 2])


def _list_ranks(connections: Iterable[ConnectionSummary]) -> list[FlowRank]:
    return [flow.rank for connection in connections for flow in connection.flows]


def _select_shown(ranks: Iterable[FlowRank], top: int | None, group_by_cause: bool) -> list[FlowRank]:
    """Return the `ranks` to report, in display order."""
    order = sorted(ranks)
    if not group_by_cause or not order:
        return order[:top]
    best = -order[0].negated_score
    min_score = 0.0 if best >= 0 else min(best, SMALL_SCORE)
    order = [rank for rank in order if -rank.negated_score >= min_score]
    top_by_cause = {rank.limit: rank for rank in reversed(order) if -rank.negated_score >= MIN_CAUSE_SCORE_SHARE * best}
    return sorted(order, key=lambda rank: rank is not top_by_cause.get(rank.limit))[:top]


def _select_retained(ranks: Collection[FlowRank], top: int, group_by_cause: bool) -> set[FlowRank]:
    """Return the shown `ranks` and those that they displace: a merge can revoke a cause's reserved position."""
    eligible = _select_shown(ranks, None, group_by_cause)
    return {*eligible[:top], *sorted(eligible)[:top]}


def _make_scorer(name: str) -> Callable[[FlowResult], float]:
    sign, compute = -1 if name.startswith("-") else 1, METRICS[name.lstrip("-")].compute

    def score_flow(flow: FlowResult) -> float:
        value = compute(flow)
        return sign * value if isinstance(value, int | float) else UNKNOWN_SCORE

    return score_flow
