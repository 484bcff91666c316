"""Loads rules and evaluates them on a flow: one rule renders the verdict, and any number produce findings."""

import math
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from tcpforensics.analysis.flow.causes import LIMITS
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.units import CAUSE_LABELS
from tcpforensics.errors import InputError
from tcpforensics.metrics import METRICS, Metrics
from tcpforensics.rule_engine import toml_reader
from tcpforensics.rule_engine.conclusion_variables import CAUSES, CONCLUSION_VARIABLES
from tcpforensics.rule_engine.expression_node import ExpressionNode, find_matching, select_matching
from tcpforensics.rule_engine.expressions import Expression, MetricLookup
from tcpforensics.rule_engine.templates import ConditionalTemplate
from tcpforensics.rule_engine.toml_reader import Document, convert_table, parse_choice
from tcpforensics.tracking.event_kinds import EVENT_NAMES

FORMAT_VERSION = 1
SEVERITIES = ("ok", "info", "warning", "critical")  # ascending
ALARM_SEVERITIES = ("warning", "critical")
FALLBACK_SEVERITY = "info"
EVIDENCE_NAMES = ("handshake", *EVENT_NAMES, *LIMITS)
TEXT_KEYS = ("title", "message", "why", "fix")
ANY_VERDICT = "any"  # wildcard for the `verdict` key
RULE_ID = r"[a-z0-9][a-z0-9_.-]{0,63}"
MAX_RULES = 1000  # per directory; more indicate the wrong directory


class Finding(NamedTuple):
    """A rule's rendered output for one flow. Texts that the rule does not define are empty."""

    rule: str
    severity: str
    title: str
    message: str
    why: str
    fix: str
    frames: tuple[int, ...]
    evidence: str = ""  # the source of `frames`: an event, a cause, or "handshake"


class Diagnosis(NamedTuple):
    verdict: Finding
    findings: tuple[Finding, ...]  # most severe first
    severity: str  # the maximum of the verdict and the findings
    suppressed_ids: tuple[str, ...]  # findings that are redundant or harmless for this flow

    @property
    def unsuppressed_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.rule not in self.suppressed_ids]


class RuleTable(TypedDict, total=False):
    """The keys of a rule file. Not a `msgspec.Struct`, so that loading the built-in rules does not import msgspec."""

    format: int
    id: str
    verdict: str
    conclusion: str
    alarm_when: str
    alternatives: list[str]
    when: str
    severity: str
    enabled: bool
    title: str | list[str]
    message: str | list[str]
    why: str | list[str]
    fix: str | list[str]
    evidence: str | list[str]
    quiet_when: str
    references: str | list[str]
    example: list[dict[str, Any]]


class ExampleTable(TypedDict):
    given: dict[str, Any]  # omitted metrics are unknown
    fires: bool
    says: NotRequired[str]  # expected substring of the rendered text


class Rule:
    """One rule file. It renders the `verdict` or the `conclusion` that it names, or else produces a finding."""

    def __init__(self, path: Path, document: Document) -> None:
        """`document` must conform to `RuleTable`."""
        self.conclusion: str | None = document.get("conclusion")
        if self.conclusion is not None:
            self.conclusion = parse_choice(self.conclusion, CAUSES, f"{path}: conclusion")
        names: Collection[str] = CONCLUSION_VARIABLES if self.conclusion else METRICS
        self.path, self._document, self._names = path, document, names
        self.id: str = document.get("id", path.stem).strip().lower()
        self.enabled: bool = document.get("enabled", True)
        self.verdict: str | None = document.get("verdict")
        if self.verdict is not None:
            self.verdict = parse_choice(self.verdict, (*LIMITS, ANY_VERDICT), f"{path}: verdict")
        self.is_fallback = "when" not in document
        self.when = Expression(document.get("when", "true"), names, f"{path}: when")
        self.severity = parse_choice(document.get("severity", "warning"), SEVERITIES, f"{path}: severity")
        evidence = self.get_strings("evidence")
        self.evidence = [parse_choice(name, EVIDENCE_NAMES, f"{path}: evidence") for name in evidence]
        self.references = self.get_strings("references")

    def get_strings(self, key: str) -> list[str]:
        """Return the string or list of strings at `key`, as a list."""
        value = self._document.get(key, [])
        return value if isinstance(value, list) else [value]

    @cached_property
    def _templates(self) -> list[ConditionalTemplate]:
        """The text templates, parsed lazily to reduce start-up time, since most rules do not match."""
        sources = {key: self._document.get(key, []) for key in TEXT_KEYS}
        sources["title"] = sources["title"] or re.sub("[_-]", " ", self.id).capitalize()
        return [ConditionalTemplate(source, self._names, f"{self.path}: {key}") for key, source in sources.items()]

    @cached_property
    def _quiet_when(self) -> Expression:
        return Expression(self._document.get("quiet_when", "false"), self._names, f"{self.path}: quiet_when")

    @cached_property
    def _alarm_when(self) -> Expression:
        return Expression(self._document.get("alarm_when", "true"), self._names, f"{self.path}: alarm_when")

    @cached_property
    def as_note(self) -> Rule:
        """This rule, with a severity that raises no alarm."""
        note = copy(self)
        note.severity = min(self.severity, FALLBACK_SEVERITY, key=SEVERITIES.index)
        return note

    def get_severity(self, variables: MetricLookup) -> str:
        return (self if self._alarm_when.is_true(variables) else self.as_note).severity

    def get_alternatives(self, variables: MetricLookup) -> list[str]:
        """Return the other causes that would leave the same packets."""
        location = f"{self.path}: alternatives"
        templates = [ConditionalTemplate([text], self._names, location) for text in self.get_strings("alternatives")]
        return [text for template in templates if (text := template.render_text(variables))]

    def render_finding(self, metrics: MetricLookup, frames: Sequence[int] = (), evidence: str = "") -> Finding:
        title, message, why, fix = [template.render_text(metrics) for template in self._templates]
        return Finding(self.id, self.severity, title, message, why, fix, tuple(frames), evidence)

    def build_finding(self, flow: FlowResult, metrics: MetricLookup) -> Finding:
        for evidence in self.evidence:
            if frames := flow.find_evidence_frames(evidence):
                return self.render_finding(metrics, frames, evidence)
        return self.render_finding(metrics)

    def is_suppressed(self, metrics: MetricLookup) -> bool:
        return self._quiet_when.is_true(metrics)

    def validate_definition(self) -> None:
        """Check the required keys, parse every template and run every example; raise `InputError` on failure."""
        if not re.fullmatch(RULE_ID, self.id):
            raise InputError(f"{self.path}: the id {self.id!r} must be up to 64 letters, digits, '_', '-' and '.'")
        if not self.enabled:
            return
        misplaced = ("verdict", "evidence", "quiet_when") if self.conclusion else ("alarm_when", "alternatives")
        if key := next(filter(self._document.__contains__, misplaced), None):
            relation = "cannot be combined with" if self.conclusion else "needs"
            raise InputError(f"{self.path}: the key {key!r} {relation} the key 'conclusion'")
        for key in ("message",) if self.verdict or self.conclusion else ("when", "message"):
            if not self.get_strings(key):
                raise InputError(f"{self.path}: the key {key!r} is missing")
        unknown: MetricLookup = defaultdict(lambda: None)
        self.render_finding(unknown)
        self.is_suppressed(unknown)
        self.get_severity(unknown)
        self.get_alternatives(unknown)
        for number, table in enumerate(self._document.get("example", []), 1):
            location = f"{self.path}: example {number}"
            self._run_example(convert_table(table, ExampleTable, location), location)

    def _run_example(self, example: ExampleTable, location: str) -> None:
        for name, value in example["given"].items():
            parse_choice(name, self._names, location)
            if not isinstance(value, str | int) and not (isinstance(value, float) and math.isfinite(value)):
                raise InputError(f"{location}: {name!r} must be a string, finite number or boolean, got {value!r}")
        given = defaultdict(lambda: None, example["given"])
        if (self.when.is_true(given) and self._alarm_when.is_true(given)) != example["fires"]:
            raise InputError(f"{location} should {'fire, but does not' if example['fires'] else 'not fire, but does'}")
        finding, expected = self.render_finding(given), example.get("says", "")
        if expected not in (rendered := f"{finding.title} {finding.message} {finding.why} {finding.fix}"):
            raise InputError(f"{location} should say {expected!r}, but says {rendered!r}")


class RuleMatches:
    """The rules that match a flow, not yet rendered, since tables and severity checks need no text."""

    __slots__ = ("findings", "flow", "metrics", "severity", "verdict")

    def __init__(self, flow: FlowResult, metrics: MetricLookup, verdict: Rule | None, findings: list[Rule]) -> None:
        self.flow, self.metrics = flow, metrics
        self.verdict = verdict  # None if its rule is disabled
        self.findings = findings  # most severe first
        self.severity = verdict.severity if verdict else FALLBACK_SEVERITY
        if findings and not self.has_min_severity(findings[0].severity):
            self.severity = findings[0].severity

    def has_min_severity(self, severity: str) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)

    def build_verdict(self) -> Finding:
        flow = self.flow
        if self.verdict:
            return self.verdict.build_finding(flow, self.metrics)
        return Finding(flow.limit, FALLBACK_SEVERITY, f"Limited by {CAUSE_LABELS[flow.limit]}", "", "", "", ())

    def build_findings(self) -> tuple[Finding, ...]:
        return tuple(rule.build_finding(self.flow, self.metrics) for rule in self.findings)

    def build_diagnosis(self) -> Diagnosis:
        suppressed_ids = tuple(rule.id for rule in self.findings if rule.is_suppressed(self.metrics))
        return Diagnosis(self.build_verdict(), self.build_findings(), self.severity, suppressed_ids)


class RuleSet:
    """The built-in rules and those in `directories`, which extend them or override them by ID."""

    def __init__(self, directories: Iterable[str | PathLike[str]] = ()) -> None:
        self._user_rules: dict[str, Rule] = {}
        for directory in directories:
            self._user_rules |= _load_user_rules(Path(directory))
        self._verdicts: dict[str, list[Rule]] = {}
        self._verdict_conditions: dict[str, list[tuple[ExpressionNode, Rule]]] = {}
        self._conclusions: dict[str, list[Rule]] = {}
        self.findings = self._load_rules("findings", None, None)
        self._any_verdict_rules = self._load_rules("verdicts", ANY_VERDICT, None)
        self.findings.sort(key=lambda rule: -SEVERITIES.index(rule.severity))
        self._conditions = [(rule.when.root, rule) for rule in self.findings]

    def __iter__(self) -> Iterator[Rule]:
        for limit in LIMITS:
            yield from (rule for rule in reversed(self.get_verdict_rules(limit)) if rule.verdict != ANY_VERDICT)
        yield from self._any_verdict_rules
        yield from self.findings
        for cause in CAUSES:
            yield from reversed(self.get_conclusion_rules(cause))

    def get_verdict_rules(self, limit: str) -> list[Rule]:
        """Return the rules for `limit` in evaluation order: those with `when` first, then user before built-in."""
        if limit not in self._verdicts:
            self._verdicts[limit] = self._sort_rules(
                [*self._any_verdict_rules, *self._load_rules("verdicts", limit, None)]
            )
        return self._verdicts[limit]

    def get_conclusion_rules(self, cause: str) -> list[Rule]:
        """Return the rules for `cause`, in the same order as those for a verdict."""
        if cause not in self._conclusions:
            self._conclusions[cause] = self._sort_rules(self._load_rules("conclusions", None, cause))
        return self._conclusions[cause]

    def find_verdict_rule(self, limit: str, metrics: MetricLookup) -> Rule | None:
        if limit not in self._verdict_conditions:
            self._verdict_conditions[limit] = [(rule.when.root, rule) for rule in self.get_verdict_rules(limit)]
        match: Rule | None = find_matching(self._verdict_conditions[limit], metrics)
        return match

    def match_rules(self, flow: FlowResult) -> RuleMatches:
        metrics = Metrics(flow)
        findings = select_matching(self._conditions, metrics)
        return RuleMatches(flow, metrics, self.find_verdict_rule(flow.limit, metrics), findings)

    def remove_alarms(self, matches: RuleMatches) -> RuleMatches:
        """Lower the built-in rules to `info`, for a capture in which no conclusion is an alarm."""
        verdict = matches.verdict and self._lower_rule(matches.verdict)
        findings = sorted(map(self._lower_rule, matches.findings), key=lambda rule: -SEVERITIES.index(rule.severity))
        return RuleMatches(matches.flow, matches.metrics, verdict, findings)

    def remove_rendered_alarms(self, diagnosis: Diagnosis) -> Diagnosis:
        """Like `remove_alarms`, for a flow that is already rendered."""
        verdict, *findings = (
            item
            if item.rule in self._user_rules or item.severity == "ok"
            else item._replace(severity=FALLBACK_SEVERITY)
            for item in (diagnosis.verdict, *diagnosis.findings)
        )
        findings.sort(key=lambda item: -SEVERITIES.index(item.severity))
        severity = max((item.severity for item in (verdict, *findings)), key=SEVERITIES.index)
        return Diagnosis(verdict, tuple(findings), severity, diagnosis.suppressed_ids)

    def diagnose_flow(self, flow: FlowResult) -> Diagnosis:
        return self.match_rules(flow).build_diagnosis()

    def _lower_rule(self, rule: Rule) -> Rule:
        return rule if rule.id in self._user_rules else rule.as_note

    def _sort_rules(self, rules: list[Rule]) -> list[Rule]:
        return sorted(rules, key=lambda rule: (rule.is_fallback, rule.id not in self._user_rules))

    def _load_rules(self, directory: str, verdict: str | None, conclusion: str | None) -> list[Rule]:
        """Return the enabled rules with these two keys. The tests validate the built-in files."""
        paths = sorted(toml_reader.get_builtin_directory(directory).glob(f"{verdict or conclusion or ''}*.toml"))
        builtin = (Rule(path, tomllib.loads(path.read_bytes().decode())) for path in paths)
        rules = [*self._user_rules.values(), *(rule for rule in builtin if rule.id not in self._user_rules)]
        return [rule for rule in rules if rule.enabled and (rule.verdict, rule.conclusion) == (verdict, conclusion)]


def read_rule(path: Path) -> Rule:
    """Read and fully validate the rule file at `path`."""
    document = toml_reader.read_toml(path)
    toml_reader.check_format(document, FORMAT_VERSION, str(path))
    if document.get("enabled") is False:  # these keys of a disabled rule are unused, and may hold anything
        document = {key: value for key, value in document.items() if key not in (*TEXT_KEYS, "quiet_when", "example")}
    convert_table(document, RuleTable, str(path))
    rule = Rule(path, document)
    rule.validate_definition()
    return rule


def _load_user_rules(directory: Path) -> dict[str, Rule]:
    try:
        paths = [directory] if directory.is_file() else sorted(filter(_is_rule_file, directory.iterdir()))
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}") from None
    if not 0 < len(paths) <= MAX_RULES:
        raise InputError(f"{directory}: holds {len(paths):,} .toml files; a rule directory has 1 to {MAX_RULES:,}")
    rules: dict[str, Rule] = {}
    for path in paths:
        rule = read_rule(path)
        if rules.setdefault(rule.id, rule) is not rule:
            raise InputError(f"{path}: the id {rule.id!r} is also that of {rules[rule.id].path}")
    return rules


def _is_rule_file(path: Path) -> bool:
    return path.suffix.lower() == ".toml" and not path.name.startswith(".")
