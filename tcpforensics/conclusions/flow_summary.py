"""The reported values of one flow, as immutable, picklable data."""

from collections.abc import Iterable
from typing import NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult, Value
from tcpforensics.rule_engine.rules import Diagnosis, RuleSet

HEADLINE_METRICS = (
    "stream", "src", "dst", "bytes", "duration_s", "goodput_bps", "limit", "confidence",
    "capture_point", "rtt_to_sender_ms", "rtt_to_receiver_ms", "min_rtt_ms", "median_rtt_ms", "p95_rtt_ms",
    "bottleneck_bps", "loss_rate", "congestion_control", "round_trips", "resends", "fast_resends", "timeout_resends",
    "after_timeout_resends", "tail_probe_resends", "syn_resends", "unknown_resends", "needless_resends",
    "duplicate_acks", "zero_windows", "data_packets", "loss_episodes", "path_mtu_resends", "loss_rate_is_bound",
)  # fmt: skip


class FlowRank(NamedTuple):
    """A total order of flows, highest score first. `file` and `flow_id` break ties."""

    negated_score: float
    file: str
    flow_id: int
    limit: str


class FlowSummary(NamedTuple):
    rank: FlowRank
    file: str
    metrics: frozendict[str, Value]
    diagnosis: Diagnosis
    shares: frozendict[str, float]
    progress: tuple[tuple[float, int], ...]


def summarize_flow(flow: FlowResult, rank: FlowRank, rules: RuleSet, metric_names: Iterable[str]) -> FlowSummary:
    matches = rules.match_rules(flow)
    metrics, shares = frozendict({name: matches.metrics[name] for name in metric_names}), frozendict(flow.shares)
    return FlowSummary(rank, rank.file, metrics, matches.build_diagnosis(), shares, tuple(flow.progress))
