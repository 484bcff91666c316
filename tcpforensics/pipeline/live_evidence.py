"""The evidence of a live scan: for all of the capture so far, and for its most recent part."""

from collections import deque

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.conclusions.capture_evidence import CaptureEvidence, ServiceSummary, remove_waits
from tcpforensics.conclusions.dns_evidence import add_lookup
from tcpforensics.conclusions.evidence_builder import freeze_evidence
from tcpforensics.conclusions.evidence_collector import EvidenceCollector
from tcpforensics.pipeline.open_connections import HANG_TIMEOUT_S, OpenConnections
from tcpforensics.pipeline.scan import Scan
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.tracking.lookups import Lookup

FILE_NAME = "-"  # a live capture cannot be read again, so no conclusion suggests a command on it
INTERVAL_S = 5.0  # finalized work is summarized in intervals of this length, which expire as a whole
LOOKUP_SETTLE_S = 0.3  # the next name of a search list, or the connect, follows a response within this time


class LiveEvidence:
    """All times are in seconds from the first frame."""

    def __init__(self, rules: RuleSet, scan: Scan) -> None:
        self.open_connections = OpenConnections()
        self._rules, self._scan = rules, scan
        self._total, self._interval = EvidenceCollector(FILE_NAME), EvidenceCollector(FILE_NAME)
        self._interval_start = self._now = 0.0
        self._past_intervals: deque[tuple[float, CaptureEvidence]] = deque()  # (end, evidence)
        self._has_connections = False

    def add_connection(self, result: ConnectionResult) -> None:
        self._total.add_connection(result)
        self._interval.add_connection(result)
        self._has_connections = True

    def add_lookup(self, lookup: Lookup) -> None:
        add_lookup(self._total, self._scan.get_origin(), lookup)
        add_lookup(self._interval, self._scan.get_origin(), lookup)

    def advance_time(self, now: float) -> None:
        self._now = now
        self.open_connections.update_results(self._scan, now)
        for lookup in self._scan.tracker.lookups.open.values():
            # Set in the tracker, so that the final report has the hang too. A response or a retry overwrites it.
            if lookup.response_code is None and now - lookup.start >= HANG_TIMEOUT_S:
                lookup.end = max(lookup.end, lookup.start + HANG_TIMEOUT_S)
        if now - self._interval_start >= INTERVAL_S:
            self._past_intervals.append((now, freeze_evidence(self._interval, self._rules)))
            self._interval, self._interval_start = EvidenceCollector(FILE_NAME), now

    def build_total(self) -> CaptureEvidence:
        return freeze_evidence(self._total, self._rules).merge(self._build_pending(float("-inf")))

    def build_recent(self, start: float) -> CaptureEvidence:
        """Return the evidence of the waits that ended after `start`, and discard older intervals."""
        while self._past_intervals and self._past_intervals[0][0] < start:
            self._past_intervals.popleft()
        evidence = freeze_evidence(self._interval, self._rules).merge(self._build_pending(start))
        for _, past in self._past_intervals:
            evidence = evidence.merge(past)
        epoch, services = self._scan.get_origin() + start, evidence.services
        has_connections = self._has_connections or self.open_connections.results
        if has_connections and not any(service.connection_count for service in services):
            # The rules rate a failed lookup higher in a capture without any connection.
            evidence = evidence.merge(CaptureEvidence((ServiceSummary(None, connection_count=1),)))
        groups = (remove_waits(group, lambda wait: wait.end < epoch) for group in evidence.groups)
        return evidence._replace(
            groups=tuple(filter(None, groups)),
            transfers=tuple(sample for sample in evidence.transfers if sample.end >= epoch),
            delayed_connections=tuple(sample for sample in evidence.delayed_connections if sample.end >= epoch),
        )

    def _build_pending(self, start: float) -> CaptureEvidence:
        pending = EvidenceCollector(FILE_NAME)
        for result in self.open_connections.results.values():
            if result.end >= start or result.has_failed:
                pending.add_connection(result)
        for lookup in self._scan.list_open_lookups():
            if self._now - (lookup.end if lookup.response_frame else lookup.last_query_time) >= LOOKUP_SETTLE_S:
                add_lookup(pending, self._scan.get_origin(), lookup)
        return freeze_evidence(pending, self._rules)
