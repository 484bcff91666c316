"""Finds the connections behind a cause. It needs a pass of its own, since some causes span connections."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.conclusions.capture_evidence import MAX_WAITS
from tcpforensics.conclusions.conclusion import draw_conclusions
from tcpforensics.conclusions.evidence_builder import freeze_evidence
from tcpforensics.conclusions.evidence_collector import EvidenceCollector
from tcpforensics.errors import InputError
from tcpforensics.rule_engine.conclusion_variables import CAUSES
from tcpforensics.rule_engine.expressions import format_suggestion
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.tracking.transaction_kinds import MIN_WAIT_S


class CauseFinder:
    def __init__(self, causes: Sequence[str], evidence: EvidenceCollector) -> None:
        check_causes(causes)
        self._causes, self._evidence = causes, evidence
        self._streams: set[int] = set()
        self._service_streams = defaultdict[str | None, array[int]](lambda: array("q"))
        self._delayed_streams: set[int] = set()

    def add_connection(self, result: ConnectionResult) -> None:
        self._evidence.add_connection(result)
        stream = result.connection.stream
        causes = {item.cause for item in result.evidence} | {flow.limit for flow in result.flows}
        if result.application.lookup_s >= MIN_WAIT_S:
            causes.add("slow_dns")
        if not causes.isdisjoint(self._causes):
            self._streams.add(stream)
        if result.evidence:
            self._delayed_streams.add(stream)
        self._service_streams[result.get_endpoint(result.server)].append(stream)

    def find_streams(self) -> set[int]:
        """Return the streams with one of the causes as a verdict, as evidence, or as a conclusion."""
        rules, streams = RuleSet(), self._streams.copy()
        for conclusion in draw_conclusions(freeze_evidence(self._evidence, rules), rules):
            if conclusion.cause not in self._causes:
                continue
            sample = {wait.stream for wait in conclusion.waits if wait.stream is not None}
            streams |= sample
            if not sample:  # the cause concerns the service as a whole
                streams.update(self._service_streams[conclusion.endpoint])
            elif len(conclusion.waits) == MAX_WAITS and not sample <= self._streams:
                streams |= self._delayed_streams.intersection(self._service_streams[conclusion.endpoint])
        return streams


def check_causes(causes: Sequence[str]) -> None:
    for cause in causes:
        if cause not in CAUSES:
            hint = format_suggestion(cause, CAUSES) or f"; the causes are {', '.join(CAUSES)}"
            raise InputError(f"--cause {cause!r} is not a cause{hint}")
