"""Formats a comparison of captures as an annotated table, CSV or JSON."""

import os
from collections.abc import Sequence

from msgspec import structs, to_builtins

from tcpforensics.common.units import format_metric, format_milliseconds, format_number, format_rate, format_share
from tcpforensics.export import SCHEMA_VERSION
from tcpforensics.export.serialization import format_csv, format_json
from tcpforensics.report.text.terminal_writer import TerminalWriter
from tcpforensics.tools.compare.comparison import LOSS_LIMITS, ComparisonRow, LossRateSeries
from tcpforensics.tools.compare.service_changes import OutcomeChanges
from tcpforensics.tools.compare.service_text import (
    build_change_records,
    write_conclusion_changes,
    write_service_changes,
)

MIN_RELIABLE_EPISODES = 10  # with fewer, identically configured runs differ by a third or more


def format_comparison_csv(rows: Sequence[ComparisonRow], to_file: bool) -> str:
    return format_csv([[f.encode_name for f in structs.fields(ComparisonRow)], *map(structs.astuple, rows)], to_file)


def format_comparison_json(
    rows: Sequence[ComparisonRow], series: Sequence[LossRateSeries], changes: OutcomeChanges | None
) -> str:
    fits = [
        {"congestion_control": fit.congestion_control, "rtt_ms": fit.rtt_ms, "runs": len(fit.rows), "slope": fit.slope}
        for fit in series
    ]
    records = build_change_records(changes) if changes else {}
    return format_json({"schema": SCHEMA_VERSION, **records, "runs": to_builtins(list(rows)), "fits": fits})


def print_comparison(
    writer: TerminalWriter,
    rows: Sequence[ComparisonRow],
    series: Sequence[LossRateSeries],
    changes: OutcomeChanges | None,
) -> None:
    """After a table of `rows`, only the services with failures or a significant change are listed."""
    if rows:
        _write_runs(writer, rows, series)
    if changes:
        writer.add_blank_line()
        write_conclusion_changes(writer, changes.conclusions)
        services = [item for item in changes.services if not rows or item.is_significant or item.service.failed_count]
        write_service_changes(writer, services)
    writer.flush()


def _write_runs(writer: TerminalWriter, rows: Sequence[ComparisonRow], series: Sequence[LossRateSeries]) -> None:
    header = ["capture", "base RTT", "RTT", "loss", "algorithm", "rate", "Mathis", "ratio", "verdict"]
    same_directory = len({os.path.dirname(row.capture) for row in rows}) == 1
    cells = [[os.path.basename(row.capture) if same_directory else row.capture, *_format_cells(row)] for row in rows]
    writer.add_table([header, *cells], "<>>><>>><")
    writer.add_blank_line()
    if len(rows) == 2:
        writer.add_paragraph(" ".join(_describe_changes(*rows)))
    for fit in series if len(rows) > 2 else ():
        if fit.slope is not None:
            writer.add_paragraph(f"{fit.label}: rate goes as loss to the power {fit.slope:.2f}; Mathis says -0.5.")
    if any(row.mathis_bps and row.limit not in LOSS_LIMITS for row in rows):
        writer.add_paragraph("(In brackets: not limited by loss, so Mathis's formula does not apply.)", style="dim")


def _format_cells(row: ComparisonRow) -> list[str]:
    names = ("min_rtt_ms", "median_rtt_ms", "loss_rate", "congestion_control", "goodput_bps", "mathis_bps")
    *cells, mathis = ("-" if (value := getattr(row, name)) is None else format_metric(name, value) for name in names)
    model_cells = [mathis, f"{row.ratio:.2f}" if row.ratio else "-"]
    if row.ratio and row.limit not in LOSS_LIMITS:
        model_cells = [f"({text})" for text in model_cells]
    return [*cells, *model_cells, row.limit]


def _describe_changes(before: ComparisonRow, after: ComparisonRow) -> list[str]:
    sentences = []
    if before.goodput_bps and after.goodput_bps:
        rates = f"{format_rate(before.goodput_bps)} to {format_rate(after.goodput_bps)}"
        sentences.append(f"The rate went from {rates} (×{format_number(after.goodput_bps / before.goodput_bps)}).")
    if before.median_rtt_ms and after.median_rtt_ms:
        rtts = map(format_milliseconds, (before.median_rtt_ms, after.median_rtt_ms))
        sentences.append(f"RTT went from {' to '.join(rtts)}.")
    if before.loss_rate is not None and after.loss_rate is not None and (before.loss_rate or after.loss_rate):
        overlap = all((a.loss_rate_high or 0) >= (b.loss_rate_low or 0) for a, b in ((before, after), (after, before)))
        caveat = ", which may be chance" if overlap else ""
        sentences.append(f"Loss went from {format_share(before.loss_rate)} to {format_share(after.loss_rate)}{caveat}.")
    limit_change = "is still" if before.limit == after.limit else f"was {before.limit} and is now"
    sentences.append(f"The limit {limit_change} {after.limit}.")
    if any(row.limit in LOSS_LIMITS and row.loss_episodes < MIN_RELIABLE_EPISODES for row in (before, after)):
        sentences.append(f"With under {MIN_RELIABLE_EPISODES} loss episodes a rate is unreliable: capture for longer.")
    return sentences
