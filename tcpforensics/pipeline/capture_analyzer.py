"""Single-pass analysis of one capture, shared by the command line, the Python API and multi-file runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import Query
from tcpforensics.common.source import Progress, Source
from tcpforensics.conclusions.capture_summary import DEFAULT_TOP, CaptureSummary, SummaryCollector
from tcpforensics.conclusions.conclusion import Conclusion, draw_conclusions
from tcpforensics.conclusions.dns_evidence import add_lookup
from tcpforensics.conclusions.evidence_builder import freeze_evidence
from tcpforensics.conclusions.evidence_collector import EvidenceCollector
from tcpforensics.conclusions.flow_summary import FlowSummary
from tcpforensics.pipeline.flow_exporter import Encoder, FlowExporter
from tcpforensics.pipeline.row_store import RowStore
from tcpforensics.pipeline.scan import Scan
from tcpforensics.rule_engine.rules import SEVERITIES, RuleSet
from tcpforensics.tracking.lookups import Lookup

type Listener = Callable[[FlowResult], None]
type ConnectionListener = Callable[[ConnectionResult], None]


@dataclass(frozen=True)
class AnalysisRequest:
    """Analysis options. Picklable, for worker processes."""

    query: Query = field(default_factory=Query)
    rules: tuple[str, ...] = ()  # directories
    top: int | None = DEFAULT_TOP  # flows retained in the summary; None for all
    sort: str = "trouble"
    only_top: bool = False  # export only the `top` flows, in rank order
    verbose: bool = False
    fail_on: str | None = None  # a severity
    encoder: Encoder | None = None  # converts flows to rows of the result


class CaptureResult(NamedTuple):
    capture: Capture
    summary: CaptureSummary
    rows: RowStore  # one per flow, from the request's `encoder`
    failure: str  # describes the first conclusion or flow that reached the `fail_on` severity
    conclusions: tuple[Conclusion, ...]

    @property
    def keys(self) -> Iterator[tuple[int, str]]:
        """The (stream, source endpoint) of each row."""
        return (entry[1:3] for entry in self.rows.entries)


class CaptureAnalyzer:
    """Passes each flow to the summary and to `listeners`. Without export or `fail_on`, diagnoses only shown flows."""

    def __init__(
        self,
        name: str,
        request: AnalysisRequest,
        rules: RuleSet,
        listeners: Iterable[Listener] = (),
        connection_listeners: Iterable[ConnectionListener] = (),
        lookup_listeners: Iterable[Callable[[Lookup], None]] = (),
    ) -> None:
        """`name` is the capture's path for the report's commands, or "-" if they cannot read it again."""
        self._request, self._rules = request, rules
        name = request.query.format_source_name(name) if request.query.anonymizer and name != "-" else name
        self.collector = SummaryCollector(rules, name, request.top, request.sort, request.verbose, not request.only_top)
        self._evidence = EvidenceCollector(name)
        self._listeners = [self.collector.add, *listeners]
        self._connection_listeners, self._lookup_listeners = [*connection_listeners], [*lookup_listeners]
        if not request.query.causes:  # otherwise the scan's first pass collects the evidence
            self._connection_listeners.insert(0, self._evidence.add_connection)
            self._lookup_listeners.insert(0, self._add_lookup)
        self._scan: Scan | None = None
        self._exports_top_only = request.only_top and request.top is not None  # known only after the scan
        scan_encoder = None if self._exports_top_only else request.encoder
        self._exporter = FlowExporter(rules, scan_encoder, request.fail_on, not request.query.stop_on_interrupt)
        if scan_encoder or request.fail_on:
            self._listeners.append(self._exporter.add_flow)

    def run(
        self, sources: Sequence[Source], progress: Progress | None = None, read: Callable[[Scan], None] | None = None
    ) -> CaptureResult:
        """`read` replaces the scan's own read loop."""
        on_flow, on_connection = _join_listeners(self._listeners), _join_listeners(self._connection_listeners)
        on_lookup, query = _join_listeners(self._lookup_listeners), self._request.query
        self._scan = Scan(sources, query, on_flow, progress, on_connection, on_lookup, self._evidence)
        with closing(self._exporter.workers) as workers:
            capture, self._scan = self._scan.run(read and partial(read, self._scan)), None
            workers.flush()
        if count := self.collector.evicted_server_count:
            capture.warnings.append(f"too many servers had faults; `summary.servers` omits {count:,} of their totals")
        summary = replace(self.collector.build_summary(), evidence=freeze_evidence(self._evidence, self._rules))
        conclusions = draw_conclusions(summary.evidence, self._rules)
        exporter = self._export_top_flows() if self._exports_top_only else self._exporter
        if not conclusions[0].is_alarm:
            summary = self._remove_alarms(summary)
            for item in {self._exporter, exporter}:
                item.remove_alarms()
        is_ranked = self._request.only_top and self._request.encoder
        exporter.sort_rows(map(_get_flow_key, summary.top_flows) if is_ranked else None)
        conclusions = select_conclusions(conclusions, query.causes)
        failure = self._find_failure(conclusions) or self._exporter.failure
        return CaptureResult(capture, summary, exporter.rows, failure, conclusions)

    def _add_lookup(self, lookup: Lookup) -> None:
        if self._scan:
            add_lookup(self._evidence, self._scan.get_origin(), lookup)

    def _export_top_flows(self) -> FlowExporter:
        exporter = FlowExporter(self._rules, self._request.encoder, None, may_fork=True)
        with closing(exporter.workers) as workers:
            for flow in self.collector.top_flows:
                exporter.add_flow(flow)
            workers.flush()
        return exporter

    def _remove_alarms(self, summary: CaptureSummary) -> CaptureSummary:
        """A built-in verdict or finding is an alarm only if some conclusion is."""
        lower = self._rules.remove_rendered_alarms
        connections = (
            connection._replace(
                flows=tuple(flow._replace(diagnosis=lower(flow.diagnosis)) for flow in connection.flows)
            )
            for connection in summary.connections
        )
        return replace(summary, connections=tuple(connections))

    def _find_failure(self, conclusions: Iterable[Conclusion]) -> str:
        if not self._request.fail_on:
            return ""
        failing = SEVERITIES[SEVERITIES.index(self._request.fail_on) :]
        if (first := next((item for item in conclusions if item.severity in failing), None)) is None:
            return ""
        return "".join(f"stream {stream}: " for stream in first.streams[:1]) + f"{first.severity}: {first.title}"


def select_conclusions(conclusions: tuple[Conclusion, ...], causes: Sequence[str]) -> tuple[Conclusion, ...]:
    """Return the conclusions with one of `causes`, or else one that says so. Empty `causes` selects all."""
    if not causes:
        return conclusions
    title = f"No conclusion has the cause {' or '.join(causes)}"
    message = f"Without --cause, the first is: {conclusions[0].title}."
    values = dict.fromkeys(Conclusion._fields) | dict.fromkeys(("streams", "frames", "alternatives", "waits"), ())
    values |= {"affected_count": 0, "total_count": 0, "is_failure": False, "rule": "", "fix": "", "confidence": "high"}
    values |= {"cause": "none", "severity": "info", "title": title, "message": message}
    empty = Conclusion._make(values.values())
    return tuple(conclusion for conclusion in conclusions if conclusion.cause in causes) or (empty,)


def _get_flow_key(flow: FlowSummary) -> tuple[Any, Any]:
    return flow.metrics["stream"], flow.metrics["src"]


def _join_listeners[Item](listeners: Sequence[Callable[[Item], None]]) -> Callable[[Item], None]:
    def notify_all(item: Item) -> None:
        for listener in listeners:
            listener(item)

    return listeners[0] if len(listeners) == 1 else notify_all
