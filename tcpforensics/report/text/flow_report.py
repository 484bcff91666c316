"""One flow's section of the text report: the verdict, then the supporting metrics and frames."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from tcpforensics.common import units
from tcpforensics.common.interpolation import interpolate_linear
from tcpforensics.common.outputs import SPARKLINE_BLOCKS
from tcpforensics.common.units import format_milliseconds as format_ms
from tcpforensics.conclusions.flow_summary import FlowSummary
from tcpforensics.metrics.groups import group_metrics
from tcpforensics.report.text.formatting import INDENT, format_list
from tcpforensics.report.text.terminal_writer import StyledText, TerminalWriter
from tcpforensics.rule_engine.rules import Finding

BAR_CELLS = 24
MIN_SHOWN_SHARE = 0.015  # smaller shares round to 1% or 0%
METRIC_CELL_WIDTH = 36  # two cells fit in 80 columns, three in 120
MAX_LABEL_WIDTH = 16  # a longer hanging indent leaves too little of the line
MAX_SPARKLINE_CELLS = 32
MIN_SPARKLINE_CELLS = 6  # each spans at least one RTT; fewer show no trend
SEVERITY_STYLES = {"ok": "bold green", "info": "bold cyan", "warning": "bold yellow", "critical": "bold red"}
UNRATED_LIMITS = ("undetermined", "connection_failed")  # confidence does not apply
VERDICT_FINDINGS = ("second_cause", "cause_changed")  # they qualify the verdict
LOW_SEVERITIES = ("ok", "info")
CAUSE_STYLES = {"bottleneck_bandwidth": "green", "slow_start": "cyan", "round_trips": "cyan", "undetermined": "dim"}
RETRANSMISSION_LABELS = {
    "fast_resends": "fast",
    "timeout_resends": "by timeout",
    "after_timeout_resends": "after a timeout",
    "tail_probe_resends": "tail probe",
    "syn_resends": "handshake",
    "path_mtu_resends": "for a lower path MTU",
    "unknown_resends": "of unknown trigger",
}
EVIDENCE_LABELS = {
    "handshake": "Handshake",
    "retransmit_fast": "Retransmissions",
    "retransmit_timeout": "Timeouts",
    "retransmit_tail_probe": "Tail probes",
    "retransmit_handshake": "Retransmitted",
    "needless": "Spurious retransmissions",
    "zero_window": "Zero window",
    "window_full": "Window full",
    "out_of_order": "Out of order",
    "reset": "Reset",
    "capture_gap": "Gaps",
}
ALGORITHM_LABELS = {"reno": "Reno", "cubic": "CUBIC", "bbr": "BBR"}

type MetricMapping = Mapping[str, Any]


class FlowWriter:
    """Writes flows to `terminal`, without repeating advice already written for an earlier flow."""

    def __init__(self, terminal: TerminalWriter, verbose: bool, brief: bool, with_file: bool) -> None:
        self._terminal, self._verbose, self._brief, self._with_file = terminal, verbose, brief, with_file
        self._written_advice: set[str] = set()

    def write(self, flow: FlowSummary, concluded_causes: Collection[str] = ()) -> None:
        """`concluded_causes` are those of the conclusions about `flow`. A root cause replaces the verdict."""
        self._write_heading(flow)
        is_concluded = bool(concluded_causes) and not self._verbose
        is_verdict_replaced = is_concluded and flow.rank.limit not in concluded_causes
        if not is_concluded:
            self._write_separator()
            self._write_verdict(flow)
        elif not is_verdict_replaced:
            self._terminal.add_paragraph(_capitalize_first(_format_message(flow.diagnosis.verdict)), INDENT)
            self._write_advice(flow.diagnosis.verdict, explain=False)
        else:
            concluded_causes = [*concluded_causes, *VERDICT_FINDINGS]
        unsaid = [finding for finding in flow.diagnosis.unsuppressed_findings if finding.rule not in concluded_causes]
        findings = flow.diagnosis.findings if self._verbose else unsaid
        notes = [finding for finding in findings if finding.severity in LOW_SEVERITIES and not self._verbose]
        for finding in findings:
            if finding not in notes:
                self._write_finding(finding)
        self._write_notes(notes, only_titles=self._brief or is_concluded)
        if flow.metrics["bytes"]:
            if not is_concluded:
                self._write_separator()
            self._write_key_metrics(flow, with_time_bars=not is_verdict_replaced)
        if self._verbose:
            self._write_all_metrics(flow.metrics)

    def write_title(self, flow: FlowSummary) -> None:
        """Write only the heading and verdict title, for a flow similar to one already written."""
        verdict = flow.diagnosis.verdict
        self._write_heading(flow)
        self._terminal.add_paragraph(verdict.title, INDENT, style=SEVERITY_STYLES[verdict.severity])

    def _write_separator(self) -> None:
        if not self._brief:
            self._terminal.add_blank_line()

    def _write_heading(self, flow: FlowSummary) -> None:
        values: MetricMapping = flow.metrics
        amount = units.format_size(values["bytes"]) if values["bytes"] else "no data"
        if values["duration_s"]:
            amount += f" in {units.format_duration(values['duration_s'])}"
        items: list[list[StyledText]] = [[(f"{values['src']} → {values['dst']}", "bold")], [amount]]
        if values["goodput_bps"]:
            items.append([(units.format_rate(values["goodput_bps"]), "bold")])
        items.append([(f"stream {values['stream']}" + (f" of {flow.file}" if self._with_file else ""), "dim")])
        self._terminal.add_blank_line()
        self._terminal.add_items(items, sep="   ")

    def _write_verdict(self, flow: FlowSummary) -> None:
        terminal, verdict = self._terminal, flow.diagnosis.verdict
        if verdict.severity == "ok":
            if len(verdict.title) <= MAX_LABEL_WIDTH:
                terminal.add_paragraph(verdict.message, INDENT, (f"{verdict.title}: ", SEVERITY_STYLES["ok"]))
            else:
                terminal.add_heading([(verdict.title, SEVERITY_STYLES["ok"])], "", INDENT)
                terminal.add_paragraph(_capitalize_first(verdict.message), INDENT)
            self._write_advice(verdict, explain=False)
            return
        has_confidence = flow.metrics["limit"] not in UNRATED_LIMITS and not verdict.rule.startswith("limit.any.")
        confidence = f"{flow.metrics['confidence']} confidence" if has_confidence else ""
        terminal.add_heading([(verdict.title, SEVERITY_STYLES[verdict.severity])], confidence, INDENT)
        terminal.add_paragraph(_format_message(verdict), INDENT)
        self._write_advice(verdict, explain=not self._brief)

    def _write_finding(self, finding: Finding) -> None:
        self._write_separator()
        kind = "Note" if finding.severity in LOW_SEVERITIES else finding.severity.capitalize()
        title = (f"{kind}: {finding.title}", SEVERITY_STYLES[finding.severity])
        self._terminal.add_heading([title], finding.rule, INDENT)
        self._terminal.add_paragraph(_format_message(finding), INDENT)
        self._write_advice(finding, explain=False)

    def _write_notes(self, notes: list[Finding], only_titles: bool) -> None:
        if only_titles:
            self._terminal.add_items((note.title for note in notes), INDENT, ("Note: ", "cyan"))
            return
        if notes:
            self._terminal.add_blank_line()
        for note in notes:
            fix = "" if note.fix in self._written_advice else f" {note.fix}"
            self._written_advice.add(note.fix)
            text = f"{_format_message(note)}{fix.rstrip()} [{note.rule}]"
            self._terminal.add_paragraph(text, INDENT, ("Note: ", "cyan"))

    def _write_advice(self, finding: Finding, explain: bool) -> None:
        if (explain or self._verbose) and finding.why not in self._written_advice:
            self._terminal.add_paragraph(finding.why, INDENT, ("Why:  ", "dim"), "dim")
            self._written_advice.add(finding.why)
        if finding.fix:
            fix = "As above." if finding.fix in self._written_advice else finding.fix
            self._terminal.add_paragraph(fix, INDENT, ("Next: ", "bold"))
            self._written_advice.add(finding.fix)

    def _write_key_metrics(self, flow: FlowSummary, with_time_bars: bool) -> None:
        rows: dict[str, Iterable[list[StyledText] | str]] = {}
        if with_time_bars:
            rows["time"] = _format_time_bars(flow.shares)
        if not self._brief:
            rows |= {"rate": _format_rate_items(flow), "rtt": _format_rtt_items(flow.metrics)}
            rows |= {"retrans": _format_retransmission_items(flow.metrics), "seen": _format_other_items(flow.metrics)}
        for label, items in rows.items():
            self._terminal.add_items(items, INDENT, (f"{label:8}", "dim"), sep="  " if label == "time" else " · ")

    def _write_all_metrics(self, values: MetricMapping) -> None:
        for title, metrics in group_metrics().items():
            cells = [(name, _format_value(name, values[name])) for name, *_ in metrics if values[name] is not None]
            if not cells:
                continue
            self._terminal.add_blank_line()
            self._terminal.add_line(" " * INDENT, (title, "bold"))
            width = max(METRIC_CELL_WIDTH, *(len(name) + len(value) + 2 for name, value in cells))
            rows: list[list[StyledText]] = [[(name, "dim"), value.rjust(width - len(name))] for name, value in cells]
            self._terminal.add_items(rows, INDENT, sep="    ")


def _format_value(name: str, value: object) -> str:
    is_size = isinstance(value, int | float) and units.get_unit(name) == "size"
    return f"{value:,.0f}" if is_size else units.format_metric(name, value)


def _capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def _format_message(finding: Finding) -> str:
    if not finding.frames:
        return finding.message
    label = EVIDENCE_LABELS.get(finding.evidence) or ("Sets in" if finding.evidence in units.CAUSE_LABELS else "Seen")
    return f"{finding.message} ({label}: frame{'s' * (len(finding.frames) > 1)} {format_list(finding.frames)})"


def format_share_bar(cause: str, share: float, cells: int = BAR_CELLS) -> StyledText:
    return (SPARKLINE_BLOCKS[-1] * max(1, round(cells * share)), CAUSE_STYLES.get(cause, "yellow"))


def _format_time_bars(shares: Mapping[str, float]) -> Iterator[list[StyledText]]:
    for cause, share in shares.items():
        if share >= MIN_SHOWN_SHARE:
            yield [f"{units.CAUSE_LABELS[cause]} ", format_share_bar(cause, share), f" {share:.0%}"]


def _compute_rates(progress: Sequence[tuple[float, int]], cells: int) -> list[float]:
    """Return the delivery rate in bit/s for each of `cells` equal time intervals."""
    times, delivered = map(list, zip(*progress, strict=True))
    step = (times[-1] - times[0]) / cells
    totals = [interpolate_linear(times, delivered, times[0] + step * cell) for cell in range(cells + 1)]
    return [8 * (later - earlier) / step for earlier, later in pairwise(totals)]


def _format_rate_items(flow: FlowSummary) -> Iterator[list[StyledText] | str]:
    values: MetricMapping = flow.metrics
    progress, cells = flow.progress, min(MAX_SPARKLINE_CELLS, values["round_trips"])
    has_trend = cells >= MIN_SPARKLINE_CELLS and progress and progress[-1][0] > progress[0][0]
    if has_trend and max(rates := _compute_rates(progress, cells)) > 0:
        max_rate, max_level = max(rates), len(SPARKLINE_BLOCKS) - 1
        sparkline = "".join(SPARKLINE_BLOCKS[max(0, round(rate / max_rate * max_level))] for rate in rates)
        yield [(sparkline, "cyan"), f" up to {units.format_rate(max_rate)}"]
    if values["bottleneck_bps"]:
        yield f"link {units.format_rate(values['bottleneck_bps'])}"


def _format_rtt_items(values: MetricMapping) -> Iterator[str]:
    if values["min_rtt_ms"] is not None:
        for name in ("min", "median", "p95"):
            if (rtt_ms := values[f"{name}_rtt_ms"]) is not None:  # without ACKs, only the handshake gives one
                yield f"{format_ms(rtt_ms)} {name}"
    elif values["rtt_to_receiver_ms"] is not None:
        yield f"{format_ms(values['rtt_to_receiver_ms'])} from the capture point to the receiver and back"


def _format_retransmission_items(values: MetricMapping) -> Iterator[str]:
    yield from (f"{values[name]:,} {kind}" for name, kind in RETRANSMISSION_LABELS.items() if values[name])
    if values["data_packets"] and not values["resends"]:
        yield "none"
    if values["needless_resends"]:
        yield f"{values['needless_resends']:,} spurious among these"
    if values["loss_rate"]:
        bound = "at least " if values["loss_rate_is_bound"] else ""
        yield f"{bound}{units.format_share(values['loss_rate'])} of segments lost"


def _format_other_items(values: MetricMapping) -> Iterator[str]:
    point = values["capture_point"]
    if point == "middle":
        sender_side, receiver_side = (format_ms(values[f"rtt_to_{end}_ms"]) for end in ("sender", "receiver"))
        yield f"from mid-path (RTT {sender_side} to the sender, {receiver_side} to the receiver)"
    elif point != "unknown":
        yield f"at the {point}"
    if algorithm := ALGORITHM_LABELS.get(values["congestion_control"]):
        yield f"sender runs {algorithm}"
    if values["duplicate_acks"]:
        yield units.format_count(values["duplicate_acks"], "duplicate ACK")
    if values["zero_windows"]:
        yield units.format_count(values["zero_windows"], "zero window")
