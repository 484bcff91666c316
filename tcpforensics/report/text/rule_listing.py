"""The rule and metric listings of `tcpforensics rules`."""

import re
from collections import defaultdict
from collections.abc import Iterable

from tcpforensics.analysis.flow.flow_result import Value
from tcpforensics.metrics import METRICS
from tcpforensics.metrics.groups import group_metrics
from tcpforensics.report.text.flow_report import SEVERITY_STYLES
from tcpforensics.report.text.formatting import INDENT
from tcpforensics.report.text.terminal_writer import StyledText, TerminalWriter
from tcpforensics.rule_engine.conclusion_variables import CONCLUSION_VARIABLES
from tcpforensics.rule_engine.rules import Rule

METRICS_PREFACE = """\
What [rules](rules.md) and rubrics can ask about a flow, which is one direction of a connection.
`analyze --verbose` shows their values. A name ends in its unit: `_s`, `_ms`, `_bps` (bit/s), `_bytes`, or `_share`
(from 0 to 1). A value that the capture cannot supply is unknown.

This page is the output of `tcpforensics rules --metrics --markdown`."""
CONCLUSION_PLACEHOLDERS: dict[str, Value] = {
    "service": "SERVICE", "endpoint": "SERVICE", "server_address": "SERVER", "client_address": "CLIENT",
    "other_endpoint": "OTHER", "lookup_name": "NAME", "affected_count": 2, "total_count": 9, "connection_count": 9,
    "side": "SIDE", "detail": "DETAIL", **{name: 2.0 for name in CONCLUSION_VARIABLES if name.endswith("_s")},
}  # fmt: skip


def format_generic_title(rule: Rule) -> str:
    """Return the title of `rule` rendered with placeholders, and with every other variable unknown."""
    placeholders = CONCLUSION_PLACEHOLDERS if rule.conclusion else {}
    return rule.render_finding(defaultdict(lambda: None, placeholders)).title or rule.id


def print_rules(rules: Iterable[Rule]) -> None:
    conclusions: list[list[StyledText]] = [["conclusion", "severity", ""]]
    verdicts: list[list[StyledText]] = [["verdict", "severity", ""]]
    findings: list[list[StyledText]] = [["finding", "severity", ""]]
    for rule in rules:
        row: list[StyledText] = [rule.id, (rule.severity, SEVERITY_STYLES[rule.severity]), format_generic_title(rule)]
        (conclusions if rule.conclusion else verdicts if rule.verdict else findings).append(row)
    terminal = TerminalWriter()
    for rows in (conclusions, verdicts, findings):
        terminal.add_table(rows, "<<<")
        terminal.add_blank_line()
    terminal.add_paragraph("`tcpforensics rules ID` explains one. `tcpforensics rules --metrics` lists their inputs.")
    terminal.flush()


def print_rule(rules: Iterable[Rule]) -> None:
    terminal = TerminalWriter()
    for rule in rules:
        terminal.add_blank_line()
        title = (format_generic_title(rule), SEVERITY_STYLES[rule.severity])
        terminal.add_heading([title], f"{rule.id} · {rule.severity}")
        for label, texts in _get_rule_sections(rule).items():
            for index, text in enumerate(texts):
                terminal.add_paragraph(" ".join(text.split()), INDENT, (f"{'' if index else label:9}", "dim"))
    terminal.flush()


def _get_rule_sections(rule: Rule) -> dict[str, list[str]]:
    when = [f"limit == {rule.verdict!r}"] if rule.verdict and rule.verdict != "any" else []
    when += [] if rule.is_fallback else [f"({rule.when.text})" if when else rule.when.text]
    if rule.conclusion:
        when = [f"cause == {rule.conclusion!r}", *(f"({text})" for text in when)]
    expressions = " ".join([rule.when.text, *rule.get_strings("alarm_when")])
    variables = {name: CONCLUSION_VARIABLES.get(name) for name in re.findall(r"\w+", expressions) if rule.conclusion}
    return {
        "When": [" and ".join(when) or "always"],
        "Alarm": rule.get_strings("alarm_when"),
        "Says": rule.get_strings("message"),
        "Or else": rule.get_strings("alternatives"),
        "Why": rule.get_strings("why"),
        "Fix": rule.get_strings("fix"),
        "Metrics": [f"{name}: {METRICS[name].description}" for name in rule.when.names if not rule.conclusion],
        "Inputs": [f"{name}: {text}" for name, text in variables.items() if text],
        "See": rule.references,
        "File": [str(rule.path)],
    }


def print_metrics() -> None:
    terminal = TerminalWriter()
    for title, metrics in group_metrics().items():
        terminal.add_blank_line()
        terminal.add_table([[title, ""], *([metric.name, metric.description] for metric in metrics)], "<<")
    terminal.add_blank_line()
    terminal.add_table([["Variables of conclusion rules", ""], *CONCLUSION_VARIABLES.items()], "<<")
    terminal.flush()


def format_metrics_markdown() -> str:
    lines = ["# Metrics", "", METRICS_PREFACE]
    for title, metrics in group_metrics().items():
        lines += ["", f"## {title}", "", "| metric | meaning |", "|---|---|"]
        lines += [f"| `{metric.name}` | {metric.description} |" for metric in metrics]
    lines += ["", "## Variables of conclusion rules", "", "| variable | meaning |", "|---|---|"]
    lines += [f"| `{name}` | {description} |" for name, description in CONCLUSION_VARIABLES.items()]
    return "\n".join(lines) + "\n"
