"""Analyzes a capture while it is written, and draws its conclusions several times a second."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import filterfalse
from typing import NamedTuple

from tcpforensics.capture.live_input import LiveInput
from tcpforensics.conclusions.capture_evidence import ServiceSummary
from tcpforensics.conclusions.conclusion import Conclusion, draw_conclusions
from tcpforensics.errors import InputError
from tcpforensics.pipeline.alerts import Alert, AlertTracker
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer, CaptureResult, select_conclusions
from tcpforensics.pipeline.cause_finder import check_causes
from tcpforensics.pipeline.live_evidence import LiveEvidence
from tcpforensics.pipeline.open_connections import HANG_TIMEOUT_S
from tcpforensics.pipeline.scan import Scan
from tcpforensics.rule_engine.rules import RuleSet

RECENT_S = 20.0  # a fault is current while the evidence of this period makes it an alarm
MIN_UPDATE_INTERVAL_S = 0.2
MAX_UPDATE_INTERVAL_S = 1.0
READ_TIME_RATIO = 10  # time for reading, relative to the time of an update, within the limits above
TOTAL_INTERVAL_S = 1.0  # between updates of the totals
HANG_TIMEOUT_RATIO = 1.2  # to the longest wait of a service that is known to answer late
MAX_PARTIAL_FRAME_S = 2.0  # a writer that stays inside one record for longer is buffering its output
BUFFERING_WARNING = "the capture arrives in blocks, so a hang shows only with the next one; give tcpdump -U"


class WatchUpdate(NamedTuple):
    epoch: float
    frame_count: int
    alerts: list[Alert]  # new since the previous update
    active: list[Conclusion]  # the faults that have not ended
    services: tuple[ServiceSummary, ...]  # of the whole capture


class CaptureWatcher:
    """Runs `CaptureAnalyzer` on its batched path, and updates the conclusions from within the source's reads."""

    _causes: tuple[str, ...]
    _scan: Scan
    _evidence: LiveEvidence

    def __init__(
        self,
        source: LiveInput,
        rules: RuleSet,
        on_update: Callable[[WatchUpdate], None],
        warn: Callable[[str], None],
    ) -> None:
        self._source, self._rules, self._on_update, self._warn = source, rules, on_update, warn
        self._get_time, self._alerts = source.get_time, AlertTracker()
        self._update_deadline = self._total_deadline = self._previous_now = 0.0
        self._services: tuple[ServiceSummary, ...] = ()
        self._poll_timeouts: dict[str | None, float] = {}  # of the services whose late answers are no alarm
        self._has_warned = False
        self.on_read: Callable[[], None] = lambda: None  # called before each read, once the capture's header is read

    def run(self, name: str, request: AnalysisRequest) -> CaptureResult:
        """Read until EOF or an interrupt, and return what `analyze` would."""
        self._causes = request.query.causes  # applied to the conclusions only: selecting streams needs two passes
        check_causes(self._causes)
        analyzer = CaptureAnalyzer(
            name,
            replace(request, query=replace(request.query, causes=(), stop_on_interrupt=True)),
            self._rules,
            connection_listeners=[lambda result: self._evidence.add_connection(result)],
            lookup_listeners=[lambda lookup: self._evidence.add_lookup(lookup)],
        )
        try:
            result = analyzer.run([self._source], read=self._read_packets)
        except InputError as error:
            raise self._source.error or error from None
        if self._source.error:
            raise self._source.error
        now, self._services = self._get_now(), result.summary.evidence.services
        self._publish_alerts(self._draw_recent(now), result.conclusions, now, is_final=True)
        return result._replace(conclusions=select_conclusions(result.conclusions, self._causes))

    def get_frame_count(self) -> int:
        return self._scan.reader.get_statistics().frames

    def request_update(self) -> None:
        self._update_deadline = 0.0

    def _read_packets(self, scan: Scan) -> None:
        self._scan, self._evidence = scan, LiveEvidence(self._rules, scan)
        self._source.on_poll = self._on_poll
        self._update_deadline = self._get_time() + MIN_UPDATE_INTERVAL_S
        gc.enable()  # the scan disables it, but rendering creates reference cycles, and this loop may run for weeks
        scan.tracker.process_input()

    def _on_poll(self) -> None:
        scan, idle_s, start = self._scan, self._source.idle_s, self._get_time()
        self.on_read()
        # Silence inside a record is the writer's buffering, and says nothing about the network.
        scan.idle_s = 0.0 if not idle_s or scan.reader.has_partial_frame() else idle_s
        if idle_s - scan.idle_s > MAX_PARTIAL_FRAME_S and not self._has_warned:
            self._has_warned = True
            self._warn(BUFFERING_WARNING)
        if start >= self._update_deadline:
            self._update_conclusions(start)
            end = self._get_time()
            interval_s = (end - start) * (1 if idle_s else READ_TIME_RATIO)
            self._update_deadline = end + min(MAX_UPDATE_INTERVAL_S, max(MIN_UPDATE_INTERVAL_S, interval_s))

    def _update_conclusions(self, time: float) -> None:
        self._scan.tracker.process_buffered()
        now = self._get_now()
        recent = self._draw_recent(now)
        total: tuple[Conclusion, ...] = ()
        if time >= self._total_deadline:
            evidence = self._evidence.build_total()
            total, self._services = draw_conclusions(evidence, self._rules), evidence.services
            self._poll_timeouts = _compute_hang_timeouts(item for item in total if not item.is_alarm)
            self._total_deadline = time + TOTAL_INTERVAL_S
        self._evidence.open_connections.hang_timeouts = self._poll_timeouts | _compute_hang_timeouts(recent)
        self._publish_alerts(recent, total, now)

    def _draw_recent(self, now: float) -> tuple[Conclusion, ...]:
        # Counted from the previous update, so that no evidence of a backlog expires before it is rated.
        start, self._previous_now = min(now, self._previous_now) - RECENT_S, now
        self._evidence.advance_time(now)
        return tuple(filterfalse(self._is_long_poll, draw_conclusions(self._evidence.build_recent(start), self._rules)))

    def _is_long_poll(self, conclusion: Conclusion) -> bool:
        """The recent period holds too few polls to recognise them."""
        timeout_s = self._poll_timeouts.get(conclusion.endpoint, 0.0)
        return conclusion.cause == "slow_answer" and conclusion.waits[0].lost_s <= timeout_s

    def _get_now(self) -> float:
        """Return the seconds from the first frame up to which every packet has been read."""
        reader = self._scan.reader
        # The segment's time is corrected for steps of the clock; the statistics include frames of other protocols.
        latest_ns = max(reader.get_statistics().last_time_ns, reader.segment.time_ns)
        return min(self._scan.tracker.ingestor.end_s, (latest_ns - reader.first_time_ns) * 1e-9 + self._scan.idle_s)

    def _publish_alerts(
        self, recent: tuple[Conclusion, ...], total: tuple[Conclusion, ...], now: float, is_final: bool = False
    ) -> None:
        epoch = self._scan.get_origin() + now
        recent, total = (select_conclusions(item, self._causes) if item else () for item in (recent, total))
        alerts = self._alerts.update_alerts(recent, total, epoch, is_final)
        active = [alert.conclusion for alert in self._alerts.active.values() if not alert.replaced_by]
        self._on_update(WatchUpdate(epoch, self.get_frame_count(), alerts, active, self._services))


def _compute_hang_timeouts(conclusions: Iterable[Conclusion]) -> dict[str | None, float]:
    """A request to a service that is known to answer late has not hung until it has waited longer than those."""
    return {
        conclusion.endpoint: timeout_s
        for conclusion in conclusions
        if conclusion.cause == "slow_answer"
        and (timeout_s := HANG_TIMEOUT_RATIO * conclusion.waits[0].lost_s) > HANG_TIMEOUT_S
    }
