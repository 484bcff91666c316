"""The flows table, and its encoders. They work by column, so that the loops over flows run in C."""

from collections.abc import Iterable
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Any

from msgspec import json

from tcpforensics.analysis.flow.causes import LIMITS
from tcpforensics.analysis.flow.flow_result import CauseInterval
from tcpforensics.export.packed_rows import pack_rows
from tcpforensics.export.serialization import define_record, encode_csv_rows
from tcpforensics.export.tables import Category, Column, Table
from tcpforensics.metrics import METRICS
from tcpforensics.rule_engine.rules import Finding, RuleMatches

# Maps the JSON path of a flow field, which is also its CSV column name, to a metric name.
METRIC_FIELDS = {
    **{name: name for name in ("stream", "src", "dst", "bytes", "goodput_bps")},
    **{f"verdict.{name}": name for name in ("limit", "confidence")},
    **{name: name for name in ("start_s", "duration_s", "loss_rate", "loss_rate_is_bound")},
    **{f"rtt.{statistic}_ms": f"{statistic}_rtt_ms" for statistic in ("min", "median", "p95", "max")},
    **{f"retransmissions.{kind}": f"{kind}_resends" for kind in ("fast", "timeout", "after_timeout", "tail_probe")},
    "retransmissions.handshake": "syn_resends",
    "retransmissions.path_mtu": "path_mtu_resends",
    "retransmissions.unknown": "unknown_resends",
    **{name: name for name in ("needless_resends", "capture_point", "congestion_control", "bottleneck_bps")},
}
# Metrics that only the CSV has, mostly tcptrace's statistics. Each additional column slows a large export.
EXTRA_COLUMNS = (
    "src_host", "src_port", "dst_host", "dst_port", "from_server", "connection_s", "delivered_bytes", "lost_segments",
    "missed_bytes", "loss_episodes", "handshake_rtt_ms", "closed", "mss", "offered_mss", "initial_window",
    "window_scale", "sender_offers_scaling", "sender_offers_sack", "timestamps", "srtt_ms", "rttvar_ms", "rto_ms",
    "out_of_order_segments", "window_full_segments", "zero_window_probes", "keep_alives", "ecn_marks", "ecn_responses",
    "icmp_too_big", "capture_duplicates", "duplicate_acks", "zero_windows", "window_updates", "ecn_echoes", "packets",
    "ack_packets", "pure_acks", "sack_packets", "dsack_packets", "max_sack_blocks", "syn_packets", "fin_packets",
    "reset_packets", "urgent_packets", "pushed_packets", "data_packets", "sent_bytes", "truncated_packets",
    "truncated_bytes", "max_segment_bytes", "max_idle_s", "resends", "resent_bytes", "max_resends",
    "min_resend_delay_ms", "mean_resend_delay_ms", "max_resend_delay_ms", "stdev_resend_delay_ms",
    "triple_duplicate_acks", "resets", "offloaded_frames", "options_cut_packets", "min_segment_bytes",
    "mean_segment_bytes", "min_rwnd_bytes", "mean_rwnd_bytes", "max_rwnd_bytes", "min_flight_bytes",
    "mean_flight_bytes", "max_flight_bytes", "rtt_samples", "mean_rtt_ms", "stdev_rtt_ms",
)  # fmt: skip
UNIT_BY_SUFFIX = frozendict(s="s", ms="ms", bps="bit/s", bytes="bytes", segments="segments")
CATEGORY_TYPES = frozendict[object, object]({str: Category, str | None: Category | None})
STRING_METRICS = frozenset({"src", "dst", "src_host", "dst_host", "limit"})  # other string metrics are categorical


class FlowTable(Table):
    def __init__(self, verbose: bool) -> None:
        metrics = METRIC_FIELDS | {f"verdict.shares.{limit}": f"{limit}_share" for limit in LIMITS}
        extra_names = (*EXTRA_COLUMNS, *METRICS) if verbose else EXTRA_COLUMNS
        metrics |= {name: name for name in extra_names if name not in metrics.values()}
        severity = Column("severity", str, "", "The highest severity of the verdict and the findings.")
        findings = Column("findings", str, "", "The rule ids of the findings, separated by spaces.")
        super().__init__("flows", *starmap(_build_column, metrics.items()), severity, findings)
        self._getters = [METRICS[name].compute for name in metrics.values()]

    def build_columns(self, batch: list[RuleMatches]) -> list[list[Any]]:
        flows = [matches.flow for matches in batch]
        severities = [matches.severity for matches in batch]
        rule_ids = [" ".join([rule.id for rule in matches.findings]) if matches.findings else "" for matches in batch]
        return [*(list(map(compute, flows)) for compute in self._getters), severities, rule_ids]


get_flow_table = cache(FlowTable)


def encode_flows_csv(batch: list[RuleMatches], verbose: bool) -> list[bytes]:
    table = get_flow_table(verbose)
    return encode_csv_rows(table, table.build_columns(batch))


def pack_flows(batch: list[RuleMatches], verbose: bool) -> list[bytes]:
    table = get_flow_table(verbose)
    return pack_rows(table, table.build_columns(batch))


def encode_flows_json(batch: list[RuleMatches], verbose: bool) -> list[bytes]:
    flows = [matches.flow for matches in batch]
    fields: dict[str, Any] = {}  # a column, or the columns of a nested object
    for path, name in METRIC_FIELDS.items():
        group, _, key = path.rpartition(".")
        (fields.setdefault(group, {}) if group else fields)[key] = map(METRICS[name].compute, flows)
    fields["verdict"]["shares"] = map(attrgetter("shares"), flows)
    verdicts = map(RuleMatches.build_verdict, batch)
    fields["verdict"].update(zip(Finding._fields, zip(*verdicts, strict=True), strict=True))
    fields["findings"] = [[item._asdict() for item in m.build_findings()] if m.findings else () for m in batch]
    fields["timeline"] = [list(map(CauseInterval.to_dict, flow.timeline)) for flow in flows]
    if verbose:
        fields["metrics"] = {name: map(metric.compute, flows) for name, metric in METRICS.items()}
    return list(map(json.Encoder().encode, _build_records(fields)))


def _build_records(fields: dict[str, Any]) -> Iterable[object]:
    columns = [_build_records(column) if isinstance(column, dict) else column for column in fields.values()]
    return map(define_record(tuple(fields)), *columns, strict=True)


def _build_column(name: str, metric_name: str) -> Column:
    metric = METRICS[metric_name]
    value_type = CATEGORY_TYPES.get(metric.return_type, metric.return_type)
    value_type = value_type or (
        bool if name == "from_server" else float if metric_name.endswith(("_s", "_share")) else int
    )
    unit = UNIT_BY_SUFFIX.get(metric_name.rpartition("_")[2], "")
    return Column(name, str if metric_name in STRING_METRICS else value_type, unit, metric.description)
