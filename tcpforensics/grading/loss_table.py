"""Throughput against loss over a rubric's runs: the course's table, and the slope on log-log axes."""

from collections.abc import Sequence
from copy import replace
from typing import Any, NamedTuple

from tcpforensics.analysis.flow.formulas import compute_mathis_bps
from tcpforensics.grading.evaluation import GradedRun
from tcpforensics.grading.experiment import Evidence
lazy from tcpforensics.tools.compare.comparison import METRIC_FIELDS, ComparisonRow, LossRateSeries, fit_series


class LossSummary(NamedTuple):
    table: list[list[str]]  # with its header
    slopes: list[str]
    rows: list[ComparisonRow]
    series: list[LossRateSeries]


def summarize_loss_runs(graded: Sequence[GradedRun]) -> LossSummary | None:
    """Return None unless a rubric with `loss_table` has a run that was accepted and that lost segments."""
    runs = [entry for entry in graded if entry.rubric.loss_table and _has_numeric_setup(entry.run.setup)]
    measured = [
        (run.setup, _build_row(evidence, run.setup))
        for _, run, result, evidence in runs
        if evidence is not None and not result.rejection and evidence["loss_rate"] and evidence["goodput_bps"]
    ]
    if not measured:
        return None
    algorithms = list(dict.fromkeys(str(entry.run.setup["algorithm"]) for entry in runs))
    rates = {(s["rtt_ms"], s["loss_percent"], s["algorithm"]): row.goodput_bps for s, row in measured}
    table = [["RTT, ms", "set loss, %", "Mathis, Mbit/s", *(f"{name}, Mbit/s" for name in algorithms)]]
    for (rtt_ms, percent), setup in sorted(
        {(e.run.setup["rtt_ms"], e.run.setup["loss_percent"]): e.run.setup for e in runs}.items()
    ):
        cells = [_predict_bps(setup, percent / 100), *(rates.get((rtt_ms, percent, name)) for name in algorithms)]
        table.append([f"{rtt_ms:g}", f"{percent:g}", *(f"{rate / 1e6:.2f}" if rate else "-" for rate in cells)])
    rows = [row for _, row in measured]
    series = fit_series(rows)
    as_set = fit_series([replace(row, loss_rate=setup["loss_percent"] / 100) for setup, row in measured])
    slopes = [
        f"{fit.label}: the slope is {other.slope:.2f} against the loss that was set, and {fit.slope:.2f} against the "
        "measured loss. Mathis's formula gives -0.5."
        for fit, other in zip(series, as_set, strict=True)
        if fit.slope is not None and other.slope is not None
    ]
    return LossSummary(table, slopes, rows, series)


def _has_numeric_setup(setup: dict[str, Any]) -> bool:
    return all(
        not isinstance(setup[name], str) and setup[name] > 0 for name in ("rtt_ms", "loss_percent", "segment_bytes")
    )


def _predict_bps(setup: dict[str, Any], loss_rate: float) -> float:
    return compute_mathis_bps(setup["segment_bytes"], setup["rtt_ms"] / 1000, loss_rate)


def _build_row(evidence: Evidence, setup: dict[str, Any]) -> ComparisonRow:
    """Take the algorithm and the RTT from `setup`, so that each series is one that the lab set."""
    values = {field.name: evidence[field.encode_name] for field in METRIC_FIELDS}
    mathis_bps = _predict_bps(setup, values["loss_rate"])
    values |= {"congestion_control": setup["algorithm"], "median_rtt_ms": setup["rtt_ms"], "limit": "packet_loss"}
    values |= {"mathis_bps": mathis_bps, "ratio": values["goodput_bps"] / mathis_bps}
    return ComparisonRow(capture=evidence.file, **values)
