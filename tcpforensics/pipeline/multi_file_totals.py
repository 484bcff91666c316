"""Merges the results of a multi-file run as they arrive."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from tcpforensics.conclusions.capture_evidence import CaptureEvidence, build_evidence
from tcpforensics.conclusions.capture_summary import CaptureSummary
from tcpforensics.conclusions.conclusion import Conclusion, draw_conclusions
from tcpforensics.pipeline.capture_analyzer import select_conclusions
from tcpforensics.pipeline.file_row import FileRow
from tcpforensics.pipeline.multi_file import FileResult
from tcpforensics.rule_engine.rules import RuleSet


class MultiFileTotals:
    def __init__(self, rules: RuleSet, causes: Sequence[str]) -> None:
        self.rows: list[FileRow] = []
        self.failure = ""  # the first --fail-on message of a file that was read to its end
        self._rules, self._causes, self._summary = rules, causes, CaptureSummary()
        self._evidence = [CaptureEvidence()]  # merged so far, then pending
        self._pending_size = 0

    def add_result(self, result: FileResult) -> None:
        self.rows.append(result.row)
        if result.failure and not result.row.is_incomplete:
            self.failure = self.failure or f"{result.row.name}: {result.failure}"
        if result.summary is None:
            return
        self._summary = self._summary.merge_capture(replace(result.summary, evidence=CaptureEvidence()))
        self._evidence.append(result.summary.evidence)
        self._pending_size += len(result.summary.evidence.services) + 1
        if self._pending_size > len(self._evidence[0].services):  # a merge for each file would take quadratic time
            self._merge_evidence()

    def build_totals(self) -> tuple[CaptureSummary, tuple[Conclusion, ...]]:
        evidence = self._merge_evidence()
        conclusions = select_conclusions(draw_conclusions(evidence, self._rules), self._causes)
        return replace(self._summary, evidence=evidence), conclusions

    def _merge_evidence(self) -> CaptureEvidence:
        merged = build_evidence(*map(chain.from_iterable, zip(*self._evidence, strict=True)))
        self._evidence, self._pending_size = [merged], 0
        return merged
