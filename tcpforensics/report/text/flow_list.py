"""The flows of the text report: totals by cause, each flow's section, and the links that flows share."""

from collections.abc import Sequence
from typing import Any

from tcpforensics.common.display_filters import format_connection_filter
from tcpforensics.common.units import CAUSE_LABELS, format_count, format_duration, format_rate, format_size
from tcpforensics.conclusions.capture_summary import CaptureSummary
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.flow_summary import FlowSummary
from tcpforensics.conclusions.hints import format_command
from tcpforensics.conclusions.shared_bottleneck import SharedLink
from tcpforensics.report.text.conclusion_report import write_hints
from tcpforensics.report.text.flow_report import FlowWriter, format_share_bar
from tcpforensics.report.text.formatting import INDENT
from tcpforensics.report.text.terminal_writer import StyledText, TerminalWriter

MIN_OVERVIEW_FLOWS = 6  # from this count, the list starts with an overview
MAX_SHARED_LINK_FLOWS = 6
OVERVIEW_BAR_CELLS = 12


def needs_overview(summary: CaptureSummary) -> bool:
    return sum(totals.flows for totals in summary.causes.values()) >= MIN_OVERVIEW_FLOWS


def write_flows(
    terminal: TerminalWriter,
    summary: CaptureSummary,
    verbose: bool,
    with_file: bool = False,
    conclusions: Sequence[Conclusion] = (),
) -> None:
    """Write the selected flows, without repeating `conclusions`, which the report has already stated."""
    has_overview = with_file or needs_overview(summary)
    if has_overview:
        _write_causes(terminal, summary)
    writer = FlowWriter(terminal, verbose, brief=has_overview and not verbose, with_file=with_file)
    shown = summary.top_flows
    reported_rules: set[str] = set()
    for flow in shown:
        if has_overview and summary.group_by_cause and flow.diagnosis.verdict.rule in reported_rules:
            writer.write_title(flow)
        else:
            writer.write(flow, [item.cause for item in conclusions if is_about_flow(item, flow)])
        reported_rules.add(flow.diagnosis.verdict.rule)
    write_shared_links(terminal, summary, shown)
    if not conclusions or len(shown) > 1 or verbose:
        terminal.add_blank_line()
    # A conclusion with another cause than the verdict has already given its own hints.
    if shown and not any(item.cause != shown[0].rank.limit and is_about_flow(item, shown[0]) for item in conclusions):
        _write_next_steps(terminal, shown[0], has_overview)
    has_only_small = summary.flows - summary.minor_count <= len(shown)
    is_reverse_flow = has_only_small and len(shown) == 1 and summary.flows == 2  # the transfer's request
    if (hidden := summary.flows - len(shown)) and not is_reverse_flow:
        kind = "small flow" if has_only_small else "more flow"
        text = f"{format_count(hidden, kind)} not shown (--all, --top N, --sort KEY)"
        terminal.add_paragraph(text, INDENT, style="dim")


def is_about_flow(conclusion: Conclusion, flow: FlowSummary) -> bool:
    """Return whether the longest wait of `conclusion` is in `flow`."""
    if not conclusion.waits:
        return False
    wait, src = conclusion.waits[0], flow.metrics["src"]
    return (wait.file, wait.stream, wait.facts.get("src", src)) == (flow.file, flow.metrics["stream"], src)


def write_shared_links(terminal: TerminalWriter, summary: CaptureSummary, shown: Sequence[FlowSummary]) -> None:
    for link in summary.shared_links:
        _write_shared_link(terminal, link, shown)


def _write_causes(terminal: TerminalWriter, summary: CaptureSummary) -> None:
    causes = summary.rank_causes()
    total = sum(totals.seconds for _, totals in causes) or 1.0
    rows: list[list[StyledText]] = [["limited by", "flows", "data", "time", "", ""]]
    for cause, totals in causes:
        share = totals.seconds / total
        cells = [f"{totals.flows:,}", format_size(totals.bytes), format_duration(totals.seconds), f"{share:.0%}"]
        rows.append([CAUSE_LABELS[cause], *cells, format_share_bar(cause, share, OVERVIEW_BAR_CELLS)])
    terminal.add_blank_line()
    terminal.add_table(rows, "<>>>><", INDENT)


def _write_shared_link(terminal: TerminalWriter, link: SharedLink, shown: Sequence[FlowSummary]) -> None:
    terminal.add_blank_line()
    terminal.add_line((f"{len(link.flows)} flows share one bottleneck", "bold"))
    total = sum(flow.goodput_bps for flow in link.flows)
    streams = {flow.stream for flow in link.flows}
    link_rates: list[Any] = [flow.metrics["bottleneck_bps"] for flow in shown if flow.metrics["stream"] in streams]
    text = f"Their queueing delays rise and fall together. From {link.start:.1f} s to {link.end:.1f} s they got"
    text += f" {format_rate(total)} between them. Jain's fairness index is {link.jain_index:.3f} (1 is an even split)."
    if link.has_synchronized_losses is not None:
        text += f" They {'lose packets together' if link.has_synchronized_losses else 'mostly lose packets apart'}:"
        text += f" {link.joint_loss_events:,} of {link.loss_events:,} bursts of loss hit more than one."
    if any(0 < (rate or 0) < total for rate in link_rates):
        text += " Where a flow's link rate above is less than that sum, it is only the flow's share."
    terminal.add_paragraph(text, INDENT)
    rows: list[list[StyledText]] = [["stream", "rate", "share", "flow"]]
    for flow in link.flows[:MAX_SHARED_LINK_FLOWS]:
        rows.append([str(flow.stream), format_rate(flow.goodput_bps), f"{flow.share:.0%}", f"{flow.src} → {flow.dst}"])
    terminal.add_table(rows, ">>><", INDENT)
    if (omitted := len(link.flows) - MAX_SHARED_LINK_FLOWS) > 0:
        terminal.add_paragraph(f"and {omitted} slower", INDENT, style="dim")


def _write_next_steps(terminal: TerminalWriter, flow: FlowSummary, is_brief: bool) -> None:
    # `explain` has no output for a flow without loss.
    name = "analyze" if is_brief else "explain" if flow.metrics["loss_episodes"] else "plot"
    options = f"--stream {flow.metrics['stream']}" + " -o graph.png" * (name == "plot")
    command = "" if flow.file == "-" else format_command(name, flow.file, options)
    write_hints(terminal, command, format_connection_filter(str(flow.metrics["src"]), str(flow.metrics["dst"])))
