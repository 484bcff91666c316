"""Evaluates the rules on every flow, for the exported rows and for `--fail-on`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.pipeline.batch_workers import BatchWorkers
from tcpforensics.pipeline.row_store import RowBatch, RowEntry, RowStore
from tcpforensics.rule_engine.rules import ALARM_SEVERITIES, RuleMatches, RuleSet

type Encoder = Callable[[list[RuleMatches]], list[bytes]]
type FlowKey = tuple[int, str]  # (stream, source endpoint)

MAX_ALARMING_FLOWS = 10_000  # kept in two forms; a capture with more has an alarm among its conclusions
ENCODER_BATCH_FLOWS = 64  # their state stays in the CPU cache from one column to the next


class _BatchResult(NamedTuple):
    rows: RowBatch
    rows_without_alarms: RowBatch
    failure: str
    failure_without_alarms: str


class FlowExporter:
    """Keeps each result both with and without its alarms, because the conclusions decide between the two later."""

    def __init__(self, rules: RuleSet, encoder: Encoder | None, fail_on: str | None, may_fork: bool) -> None:
        self._rules, self._encoder, self._fail_on = rules, encoder, fail_on
        self.workers = BatchWorkers(self._evaluate_flows, self._add_result, may_fork)
        self.rows = RowStore()
        self.failure = self._failure_without_alarms = ""  # describes the first flow with the severity `fail_on`
        self._entries_without_alarms: list[RowEntry] = []

    def add_flow(self, flow: FlowResult) -> None:
        if self._encoder or not self._failure_without_alarms:
            self.workers.add(flow, flow.connection)

    def remove_alarms(self) -> None:
        self.failure = self._failure_without_alarms
        if replacements := {entry[:3]: entry for entry in self._entries_without_alarms}:
            self.rows.entries = [replacements.get(entry[:3], entry) for entry in self.rows.entries]

    def sort_rows(self, keys: Iterable[FlowKey] | None = None) -> None:
        """Put the rows in the order of `keys`, or else the largest flow first."""
        if keys is None:
            self.rows.entries.sort()
        else:
            entries = {entry[1:3]: entry for entry in self.rows.entries}
            self.rows.entries = [entries[key] for key in keys]

    def _evaluate_flows(self, flows: list[FlowResult]) -> _BatchResult:
        rows: list[bytes] = []
        alarming: list[RuleMatches] = []
        failure = failure_without_alarms = ""
        for start in range(0, len(flows), ENCODER_BATCH_FLOWS):
            batch = list(map(self._rules.match_rules, flows[start : start + ENCODER_BATCH_FLOWS]))
            if self._fail_on and not failure_without_alarms:
                failure = failure or _find_failure(batch, self._fail_on)
                if failure:
                    failure_without_alarms = _find_failure(map(self._rules.remove_alarms, batch), self._fail_on)
            if self._encoder:
                rows += self._encoder(batch)
                alarming += [matches for matches in batch if matches.severity in ALARM_SEVERITIES]
        del alarming[MAX_ALARMING_FLOWS - len(self._entries_without_alarms) :]
        lowered = list(map(self._rules.remove_alarms, alarming))
        lowered_rows = self._encoder(lowered) if self._encoder and lowered else []
        row_batch = _build_row_batch(flows if rows else [], rows)
        row_batch.entries.sort()  # so that the final sort only merges
        lowered_batch = _build_row_batch([matches.flow for matches in lowered], lowered_rows)
        return _BatchResult(row_batch, lowered_batch, failure, failure_without_alarms)

    def _add_result(self, result: _BatchResult) -> None:
        self.rows.entries += self.rows.write_batch(result.rows)
        self._entries_without_alarms += self.rows.write_batch(result.rows_without_alarms)
        del self._entries_without_alarms[MAX_ALARMING_FLOWS:]
        self.failure = self.failure or result.failure
        self._failure_without_alarms = self._failure_without_alarms or result.failure_without_alarms


def _build_row_batch(flows: list[FlowResult], rows: list[bytes]) -> RowBatch:
    return RowBatch.from_rows([(-flow.bytes, flow.stream, flow.src) for flow in flows], rows)


def _find_failure(batch: Iterable[RuleMatches], severity: str) -> str:
    if (matches := next((item for item in batch if item.has_min_severity(severity)), None)) is None:
        return ""
    flow, diagnosis = matches.flow, matches.build_diagnosis()
    finding = next(item for item in (diagnosis.verdict, *diagnosis.findings) if item.severity == matches.severity)
    return f"stream {flow.stream} ({flow.src} to {flow.dst}): {finding.severity}: {finding.title}"
