"""Compares the largest flow of each capture and fits goodput against loss rate."""

from collections.abc import Sequence
from math import exp, log
from statistics import linear_regression, median
from typing import Any, NamedTuple

from msgspec import Struct, field, structs

from tcpforensics.analysis.connection.thresholds import MIN_TRANSFER_BYTES
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import Query
from tcpforensics.common import units
from tcpforensics.common.ranking import LargestFlows
from tcpforensics.errors import InputError
from tcpforensics.metrics import METRICS
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.tools.compare.service_changes import CaptureOutcome

LOSS_LIMITS = ("packet_loss", "timeouts")  # the Mathis formula applies only under these limits
MAX_SERIES_RTT_RATIO = 1.2  # max RTT / min RTT within one series
MIN_LOSS_RATE_RATIO = 2  # max / min loss rate; below this, noise dominates the slope


class ComparisonRow(Struct, frozen=True):
    capture: str = field(name="capture")
    stream: int = field(name="stream")
    duration_s: float | None = field(name="duration_s")
    min_rtt_ms: float | None = field(name="min_rtt_ms")
    median_rtt_ms: float | None = field(name="median_rtt_ms")
    mss: int | None = field(name="mss")
    loss_rate: float | None = field(name="loss_rate")
    loss_rate_low: float | None = field(name="loss_rate_low")
    loss_rate_high: float | None = field(name="loss_rate_high")
    loss_episodes: int = field(name="loss_episodes")
    congestion_control: str = field(name="congestion_control")
    goodput_bps: float | None = field(name="goodput_bps")
    mathis_bps: float | None = field(name="mathis_bps")
    ratio: float | None = field(name="ratio")  # goodput_bps / mathis_bps
    limit: str = field(name="limit")


METRIC_FIELDS = [f for f in structs.fields(ComparisonRow) if f.name not in ("capture", "ratio")]


class ComparisonReadResult(NamedTuple):
    row: ComparisonRow | None
    warnings: list[str]  # the error message if `row` is None
    outcome: CaptureOutcome | None = None  # None if the capture is unreadable, or has neither connections nor lookups
    is_bulk: bool = False  # the flow of `row` is a transfer with most of the capture's bytes


class LossRateSeries(NamedTuple):
    """Loss-limited runs of one algorithm at one RTT, fitted as `goodput = scale * loss_rate ** slope`."""

    congestion_control: str
    rtt_ms: float
    rows: list[ComparisonRow]
    slope: float | None
    scale: float | None

    @property
    def label(self) -> str:
        return f"{self.congestion_control}, {format_nominal_rtt(self.rtt_ms)}"


def format_nominal_rtt(rtt_ms: float) -> str:
    """Round to whole milliseconds, so that the runs of one path get one label."""
    return units.format_milliseconds(round(rtt_ms) or rtt_ms)


def read_comparison_row(query: Query, source: str) -> ComparisonReadResult:
    name, largest = query.format_source_name(source), LargestFlows[FlowResult](1)
    try:
        result = CaptureAnalyzer(source, AnalysisRequest(query), RuleSet(), [largest.add]).run([source])
    except InputError as error:
        return ComparisonReadResult(None, [str(error)])
    services = result.summary.evidence.services
    outcome = CaptureOutcome(services, result.conclusions) if services else None
    warnings = [warning if warning.startswith(name) else f"{name}: {warning}" for warning in result.capture.warnings]
    if not (flows := largest.get_flows()):
        message = f"{name}: no TCP connection{' matches' if query.has_filters else ''}"
        return ComparisonReadResult(None, [message, *warnings], outcome)
    is_bulk = flows[0].bytes >= max(MIN_TRANSFER_BYTES, result.summary.bytes / 2)
    return ComparisonReadResult(_build_row(name, flows[0]), warnings, outcome, is_bulk)


def _build_row(name: str, flow: FlowResult) -> ComparisonRow:
    values: dict[str, Any] = {f.name: METRICS[f.encode_name].compute(flow) for f in METRIC_FIELDS}
    goodput, mathis = values["goodput_bps"], values["mathis_bps"]
    return ComparisonRow(capture=name, ratio=goodput / mathis if goodput and mathis else None, **values)


def fit_series(rows: Sequence[ComparisonRow]) -> list[LossRateSeries]:
    runs = [(row.median_rtt_ms, row) for row in rows if row.median_rtt_ms and row.ratio and row.limit in LOSS_LIMITS]
    groups: list[list[tuple[float, ComparisonRow]]] = []
    for rtt, row in sorted(runs, key=lambda pair: (pair[1].congestion_control, pair[0])):
        min_rtt, first_row = groups[-1][0] if groups else (0.0, row)
        if first_row.congestion_control != row.congestion_control or rtt > MAX_SERIES_RTT_RATIO * min_rtt:
            groups.append([])
        groups[-1].append((rtt, row))
    return [_fit_power_law(median(rtt for rtt, _ in group), [row for _, row in group]) for group in groups]


def _fit_power_law(rtt_ms: float, rows: list[ComparisonRow]) -> LossRateSeries:
    log_loss_rates = [log(row.loss_rate or 1) for row in rows]
    if max(log_loss_rates) - min(log_loss_rates) < log(MIN_LOSS_RATE_RATIO):
        return LossRateSeries(rows[0].congestion_control, rtt_ms, rows, None, None)
    slope, intercept = linear_regression(log_loss_rates, [log(row.goodput_bps or 1) for row in rows])
    return LossRateSeries(rows[0].congestion_control, rtt_ms, rows, slope, exp(intercept))
