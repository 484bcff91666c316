"""Reads a capture in one pass and emits each finalized flow. The entry point of every command and the API."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.connection.detectors import detect_evidence
from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.flow.flow_result import FlowResult, finalize_flows, format_endpoint, get_attribution
from tcpforensics.analysis.query import Query
from tcpforensics.analysis.time_bounds import MAX_LEAD_S
from tcpforensics.capture.capture_statistics import CaptureStatistics
from tcpforensics.capture.flags import ABSENT
from tcpforensics.capture.reader import CaptureReader
from tcpforensics.common.containers import FloatArray
from tcpforensics.common.ranking import LargestFlows
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.common.source import Progress, Source, get_source_name, get_source_size
from tcpforensics.common.units import format_utc_range
from tcpforensics.conclusions.dns_evidence import add_lookup
from tcpforensics.conclusions.evidence_collector import EvidenceCollector
from tcpforensics.pipeline.reader_process import IngestTotals, read_in_subprocess, should_fork_reader
from tcpforensics.pipeline.selector import Selector
from tcpforensics.tracking.connection import Connection
from tcpforensics.tracking.connection_table import ConnectionEntry
from tcpforensics.tracking.flow import Flow
from tcpforensics.tracking.lookups import Lookup
from tcpforensics.tracking.recorder import PacketTables
from tcpforensics.tracking.tracker import ConnectionTracker
lazy from tcpforensics.capture.spool import rewind_sources, spool_sources
lazy from tcpforensics.pipeline.anonymization import anonymize_connection, anonymize_entry, anonymize_lookup
lazy from tcpforensics.pipeline.cause_finder import CauseFinder

MAX_CLOCK_STEPS = 4  # more are no adjustments of one clock
COARSE_TICK_NS = 900_000  # from about 1 ms, a tick is as long as the delays used for classification


class Scan:
    """One pass over a capture. For per-frame access, pass `run` a callback that drives `reader` and `tracker`."""

    def __init__(
        self,
        sources: Sequence[Source],
        query: Query,
        on_flow: Callable[[FlowResult], None],
        progress: Progress | None = None,
        on_connection: Callable[[ConnectionResult], None] | None = None,
        on_lookup: Callable[[Lookup], None] | None = None,
        unfiltered_evidence: EvidenceCollector | None = None,
    ) -> None:
        """`on_connection` gets each connection with its evidence, before `on_flow` gets its flows.

        A query with causes, or with host names and events or packets, makes a first pass here to find its streams.
        With causes, that pass fills `unfiltered_evidence` from the connections that the other filters select.
        """
        self._query, self._on_flow, self._on_connection, self._on_lookup = query, on_flow, on_connection, on_lookup
        self._sources, self._progress, self._resources = sources, progress, ExitStack()
        self.idle_s = 0.0  # for how long a live source was silent after its last frame
        self._end_s = 0.0  # of the capture, once it is known
        self._events = FloatArray()
        self._endpoints: dict[int, tuple[str, str]] = {}
        streams = None
        if query.causes or (query.has_names and (query.events or query.packets)):
            sources = self._resources.enter_context(spool_sources(sources))
            streams = _find_streams(sources, query, progress, unfiltered_evidence or EvidenceCollector(""))
            rewind_sources(sources)
        self._selector = Selector(query, streams) if query.has_filters else None
        self._is_name_pending = query.has_names and streams is None  # when a connection opens
        self._timed_query = resolve_wall_times(sources, query)
        self._uses_second_core = not query.stop_on_interrupt and should_fork_reader(sources)
        self.reader = CaptureReader(
            sources,
            self._on_first_frame if self._timed_query.has_wall_times else progress,
            tunnel_ports=query.tunnel_ports,
        )
        self.tracker = ConnectionTracker(self.reader)
        if query.has_wall_times and self.reader.sorter is not None and self.reader.sorter.origin_ns:
            self._timed_query = query.resolve_times(self.reader.sorter.origin_ns / 1e9)
        self._set_time_range()
        self.tracker.settings.default_window_scale = ABSENT if query.window_scale is None else query.window_scale
        self.tracker.on_opened = self._on_opened if query.events or query.packets or query.transactions else None
        self.tracker.lookups.on_finished = self._on_lookup_finished if on_lookup else None
        self.tracker.on_intervals, self.tracker.on_finalized = _attribute_batch, self._on_finalized

    def run(self, read: Callable[[], None] | None = None) -> Capture:
        gc_was_enabled = gc.isenabled()
        gc.disable()  # the tracker allocates many objects but no reference cycles
        try:
            return self._read_capture(read)
        finally:
            self.reader.close()
            self._resources.close()
            if gc_was_enabled:
                gc.enable()

    def copy_connection(self, entry: ConnectionEntry, now: float) -> ConnectionResult | None:
        """Return an open connection as if the capture ended at the time `now`, or None if it is not selected.

        Call it from the `progress` or `read` callback. It modifies no state, excludes the packets that the ingestor
        still buffers, and the flows have no events or packet tables.
        """
        if entry.connection is None or not self._is_selected(entry, entry.connection):
            return None
        recorders = entry.connection.first_flow.recorder, entry.connection.second_flow.recorder
        excluded = [entry.next, self._events, *(recorder.packet_tables for recorder in recorders)]
        clone = deepcopy(entry, dict.fromkeys(map(id, excluded)))  # the memo replaces these with None
        if (connection := clone.connection) is None or clone.reorder_buffer is None:
            return None
        clone.reorder_buffer.flush(-UNSET_TIME)
        connection.finalize_senders()
        if not connection.is_active:
            return None
        if self._query.anonymizer:
            clone = anonymize_connection(clone, connection, self._query.anonymizer)
        result = ConnectionResult(clone, connection, finalize_flows(clone, connection), now)
        detect_evidence(result)
        return result

    def list_open_lookups(self) -> list[Lookup]:
        return list(filter(None, map(self._select_lookup, self.tracker.lookups.open.values())))

    def get_origin(self) -> float:
        """Return the epoch time of the first frame."""
        return self.tracker.settings.clock.origin_ns * 1e-9

    def _on_first_frame(self, done: int, total: int | None) -> None:
        """Resolve the wall-clock times of a pipe. The reader reports progress before it returns the first frame."""
        self._timed_query = self._query.resolve_times(self.reader.first_time_ns / 1e9)
        self._set_time_range()
        self.reader.on_progress = self._progress

    def _set_time_range(self) -> None:
        start, end = self._timed_query.start, self._timed_query.end
        self.tracker.settings.start_s = -UNSET_TIME if start is None else start
        self.tracker.ingestor.end_s = UNSET_TIME if end is None else end

    def _read_capture(self, read: Callable[[], None] | None) -> Capture:
        tracker, on_progress = self.tracker, self.reader.on_progress
        may_fork = read is None and self._uses_second_core
        if may_fork and (totals := read_in_subprocess(tracker.ingestor, tracker.process_batch, on_progress)):
            return self._finalize_capture(totals, False)
        interrupted = False
        try:
            (read or tracker.process_input)()
        except KeyboardInterrupt:
            if not self._query.stop_on_interrupt:
                raise
            interrupted = True
            self.reader.close()
            tracker.process_input()  # drain the ingestor's buffered packets
        return self._finalize_capture(IngestTotals.from_ingestor(tracker.ingestor), interrupted)

    def _finalize_capture(self, totals: IngestTotals, interrupted: bool) -> Capture:
        tracker = self.tracker
        tracker.settings.clock.tick_ns = totals.clock_tick
        facts = replace(totals.facts, warnings=list(map(self._anonymize_warning, totals.facts.warnings)))
        self._end_s = min(tracker.ingestor.end_s, (facts.last_time_ns - facts.first_time_ns) * 1e-9 + self.idle_s)
        tracker.finalize_all()
        tracker.on_opened = tracker.on_finalized = tracker.lookups.on_finished = None
        warnings = facts.warnings + _check_time_range(self._timed_query, facts)
        return Capture(
            facts=facts,
            connections=tracker.connection_count,
            duplicates=totals.duplicates,
            warnings=warnings + _build_warnings(totals, interrupted) + tracker.format_warnings(),
            interrupted=interrupted,
            clock_resolution=totals.clock_tick * 1e-9,
            clock_steps=totals.clock_steps,
            events=self._events,
            endpoints=self._endpoints,
        )

    def _anonymize_warning(self, warning: str) -> str:
        """The reader's warnings about a file begin with its name."""
        for source in self._sources if self._query.anonymizer else ():
            if warning.startswith(((name := get_source_name(source)) + ":", f"{name} ")):
                return self._query.format_source_name(source) + warning.removeprefix(name)
        return warning

    def _is_selected(self, entry: ConnectionEntry, connection: Connection) -> bool:
        return self._selector is None or self._selector.is_connection_selected(entry, connection)

    def _on_opened(self, entry: ConnectionEntry) -> None:
        connection = entry.connection
        if connection is None or not (self._is_name_pending or self._is_selected(entry, connection)):
            return
        connection.application.keeps_transactions = self._query.transactions
        if not self._query.events and not self._query.packets:
            return
        if self._query.anonymizer:
            entry = anonymize_entry(entry, self._query.anonymizer)
        first = format_endpoint(entry.format_address(True), entry.first_port)
        self._endpoints[connection.stream] = first, format_endpoint(entry.format_address(False), entry.second_port)
        for flow in (connection.first_flow, connection.second_flow):
            flow.recorder.events = self._events if self._query.events else None
            flow.recorder.packet_tables = PacketTables() if self._query.packets else None

    def _on_finalized(self, entry: ConnectionEntry) -> None:
        connection = entry.connection
        if connection is None or (self._selector and not self._selector.is_connection_selected(entry, connection)):
            return
        if self._query.anonymizer:
            entry = anonymize_connection(entry, connection, self._query.anonymizer)
        flows = finalize_flows(entry, connection)
        if self._on_connection:
            result = ConnectionResult(entry, connection, flows, self._end_s)
            detect_evidence(result)
            self._on_connection(result)
        for flow in flows:
            self._on_flow(flow)

    def _select_lookup(self, lookup: Lookup) -> Lookup | None:
        if self._selector and not self._selector.is_lookup_selected(lookup):
            return None
        return anonymize_lookup(lookup, self._query.anonymizer) if self._query.anonymizer else lookup

    def _on_lookup_finished(self, lookup: Lookup) -> None:
        if self._on_lookup and (selected := self._select_lookup(lookup)):
            self._on_lookup(selected)


def resolve_wall_times(sources: Sequence[Source], query: Query) -> Query:
    """Make the times of `query` relative, unless a source is a pipe, whose first frame can be read only once."""
    if not query.has_wall_times or None in map(get_source_size, sources):
        return query
    with closing(CaptureReader(sources)) as reader:
        reader.read_frame()
        return query.resolve_times(reader.first_time_ns / 1e9)


def find_largest_flows(
    sources: Sequence[Source], query: Query, count: int = 1, progress: Progress | None = None
) -> tuple[Capture, list[FlowResult]]:
    """Return the `count` largest flows that match `query`, largest first, with their packets and events."""
    largest = LargestFlows[FlowResult](count)
    capture = Scan(sources, replace(query, events=True, packets=True), largest.add, progress).run()
    return capture, largest.get_flows()


def _find_streams(
    sources: Sequence[Source], query: Query, progress: Progress | None, evidence: EvidenceCollector
) -> set[int]:
    streams: set[int] = set()
    finder = CauseFinder(query.causes, evidence) if query.causes else None
    first_pass = replace(query, causes=(), events=False, packets=False, transactions=False)
    if finder is None:
        Scan(sources, first_pass, lambda flow: streams.add(flow.stream), progress).run()
        return streams

    def on_lookup(lookup: Lookup) -> None:
        add_lookup(evidence, scan.get_origin(), lookup)

    scan = Scan(sources, first_pass, lambda flow: None, progress, finder.add_connection, on_lookup)
    scan.run()
    return finder.find_streams()


def _check_time_range(query: Query, facts: CaptureStatistics) -> list[str]:
    """Warn of a time range that misses the capture, which usually means a wrong time zone."""
    duration = (facts.last_time_ns - facts.first_time_ns) / 1e9
    start, end = query.start or 0.0, duration if query.end is None else query.end
    if not facts.frames or (start <= duration and 0 <= end <= duration + 12 * MAX_LEAD_S):
        return []
    period = format_utc_range(facts.first_time_ns / 1e9, facts.last_time_ns / 1e9)
    return [f"--from or --to lies outside the capture, which covers {period}; see --timezone"]


def _attribute_batch(entry: ConnectionEntry, flow: Flow) -> None:
    if connection := entry.connection:
        peer = connection.get_peer(flow)
        get_attribution(entry, flow, peer, flow is connection.first_flow).consume_intervals(flow, peer)


def _build_warnings(totals: IngestTotals, interrupted: bool) -> list[str]:
    warnings = []
    if interrupted:
        warnings.append(f"interrupted after frame {totals.facts.frames}; this is the capture so far")
    if count := totals.duplicates:
        warnings.append(
            f"{count:,} of the packets were captured more than once (a mirror port, or `-i any`); copies are ignored"
        )
    if len(steps := totals.clock_steps) > MAX_CLOCK_STEPS:
        warnings.append(
            f"the timestamps jump {len(steps):,} times from frame {steps[0][0]} on, so times and verdicts are "
            "unreliable; save the capture to a file, and sort it with `reordercap` if this warning remains"
        )
    elif steps:
        warnings.append(f"the capture's clock steps back at frame {steps[0][0]}; times are corrected from there on")
    if (tick := totals.clock_tick) >= COARSE_TICK_NS:
        warnings.append(f"the capture's clock ticks only every {tick / 1e6:.3g} ms, so shorter delays are uncertain")
    return warnings
