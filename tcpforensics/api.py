"""The Python API, documented in `docs/python.md`."""

import io
import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from datetime import datetime, time, timedelta, tzinfo
from functools import cached_property, partial
from html import escape
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from numbers import Integral
from typing import NamedTuple

import pandas as pd
lazy from matplotlib.figure import Figure

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import Query, parse_query
from tcpforensics.common.source import Source, get_source_path, get_source_size
from tcpforensics.conclusions.service_ranking import rank_services
from tcpforensics.errors import InputError
from tcpforensics.export.conclusions import CONCLUSIONS, build_conclusion_record
from tcpforensics.export.dataframes import build_dataframe, build_packed_dataframe, build_row_dataframe
from tcpforensics.export.episodes import EPISODES, iter_episode_rows
from tcpforensics.export.events import EVENTS, build_event_batch
from tcpforensics.export.flows import get_flow_table, pack_flows
from tcpforensics.export.series import SERIES, build_series_batch
from tcpforensics.export.services import SERVICES, build_service_record
from tcpforensics.export.transaction_collector import TransactionCollector
from tcpforensics.export.transactions import TRANSACTIONS
from tcpforensics.graphs import PLOT_KINDS, PlotOptions
from tcpforensics.graphs.activities import ActivityCollector
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.pipeline.scan import Scan, find_largest_flows
from tcpforensics.report.text.capture_report import print_report
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.timeseries import packets
lazy from tcpforensics.graphs.figures import build_figure
lazy from tcpforensics.graphs.waterfall_figure import build_waterfall_figure

type Path = str | os.PathLike[str]
type Host = str | IPv4Address | IPv6Address | IPv4Network | IPv6Network
type Time = float | str | datetime | time | timedelta
type Values[Item] = Item | Iterable[Item] | None

MAX_IN_MEMORY_BYTES = 4_000_000  # up to this size, retaining all packets is cheaper than rereading the file
PREVIEW_COLUMNS = ("bytes", "goodput_bps", "rtt.median_ms", "loss_rate", "verdict.limit", "findings")


class CaptureInfo(NamedTuple):
    frames: int
    tcp_packets: int
    connections: int
    duplicates: int
    warnings: list[str]


def analyze(
    source: Source | list[Source] | tuple[Source, ...],
    *,
    stream: Values[int] = None,
    host: Values[Host] = None,
    port: Values[int] = None,
    exclude_host: Values[Host] = None,
    exclude_port: Values[int] = None,
    cause: Values[str] = None,
    start: Time | None = None,
    end: Time | None = None,
    timezone: str | tzinfo = "UTC",
    window_scale: int | None = None,
    tunnel_ports: Values[str] = None,
    rules: Values[Path] = None,
    verbose: bool = False,
    show_paths: bool = False,
    anonymize: bool = False,
) -> Analysis:
    """Read a capture: a path, a binary file object, or a list of them that are parts of one capture.

    The options are those of the command line; `start` and `end` are `--from` and `--to`.
    Raises `InputError` if the capture, a rule or an option cannot be used.
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    for item in sources:
        if not isinstance(item, str | os.PathLike) and not hasattr(item, "read"):
            raise InputError(f"source must be a path or a binary file object, got {type(item).__name__}")
    directories = []
    for directory in rules if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules] * bool(rules):
        if not isinstance(directory, str | os.PathLike) or "\0" in os.fsdecode(directory):
            raise InputError(f"rules must be a path or several paths, got {directory!r}")
        directories.append(directory)
    query = parse_query(
        stream=stream, host=host, port=port, exclude_host=exclude_host, exclude_port=exclude_port, cause=cause,
        start=start, end=end, timezone=timezone, window_scale=window_scale, tunnel_ports=tunnel_ports,
        anonymize=anonymize,
    )  # fmt: skip
    return Analysis(sources, replace(query, show_paths=show_paths), RuleSet(directories), verbose)


class Analysis:
    """The result of `analyze`. Its string representation is the text report."""

    def __init__(self, sources: list[Source], query: Query, rules: RuleSet, verbose: bool) -> None:
        sizes = [get_source_size(source) for source in sources]
        keeps_packets = None in sizes or sum(filter(None, sizes)) <= MAX_IN_MEMORY_BYTES
        self._query, self._keeps_packets, self._verbose = query, keeps_packets, verbose
        self._paths = [os.path.abspath(path) for path in map(get_source_path, sources) if path]
        self._file_stats = None if keeps_packets else self._stat_files()
        self._episodes: list[tuple[object, ...]] = []
        self._cached_flows: dict[tuple[int, str], FlowResult] = {}
        self._transactions, self._activities = TransactionCollector(query), ActivityCollector()
        query = replace(query, events=True, packets=keeps_packets, transactions=keeps_packets)
        request = AnalysisRequest(query, verbose=verbose, encoder=partial(pack_flows, verbose=verbose))
        hint_path = (get_source_path(sources[0]) if len(sources) == 1 else None) or "-"
        connection_listeners = [self._transactions.add_connection, self._activities.add_connection]
        listeners = (connection_listeners, [self._activities.add_lookup]) if keeps_packets else ([], [])
        analyzer = CaptureAnalyzer(hint_path, request, rules, [self._record_flow], *listeners)
        with closing(self._transactions):
            self._result = analyzer.run(sources)
            self._transactions.sort_rows()
        self._name = query.format_source_name(sources[0])

    @property
    def capture(self) -> CaptureInfo:
        capture, stats = self._result.capture, self._result.capture.facts
        return CaptureInfo(stats.frames, stats.tcp_packets, capture.connections, capture.duplicates, capture.warnings)

    @cached_property
    def conclusions(self) -> pd.DataFrame:
        """A row for each conclusion, most important first, with the fields of `analyze --format json`."""
        records = map(build_conclusion_record, self._result.conclusions)
        return build_row_dataframe(CONCLUSIONS, (tuple(record.values()) for record in records))

    @cached_property
    def services(self) -> pd.DataFrame:
        """A row for each service, with the fields of `analyze --format json`."""
        services = rank_services(self._result.summary.evidence.services, self._result.conclusions)
        return build_row_dataframe(SERVICES, (tuple(build_service_record(service).values()) for service in services))

    @cached_property
    def transactions(self) -> pd.DataFrame:
        """A row for each request, in time order, with the columns of `transactions --format csv`."""
        collector = self._transactions
        if not self._keeps_packets:
            self._check_files_unchanged()
            collector, query = TransactionCollector(self._query), replace(self._query, transactions=True)
            with closing(collector):
                Scan(self._paths, query, lambda flow: None, on_connection=collector.add_connection).run()
                collector.sort_rows()
        return build_packed_dataframe(TRANSACTIONS, rows := collector.sort_rows(), len(rows))

    @cached_property
    def flows(self) -> pd.DataFrame:
        """A row for each direction that carried data, largest first, with the columns of `analyze --format csv`."""
        return build_packed_dataframe(get_flow_table(self._verbose), self._result.rows, len(self._result.rows))

    @cached_property
    def events(self) -> pd.DataFrame:
        """A row for each event, by frame, with the columns of `events --format csv`."""
        capture = self._result.capture
        return build_dataframe(EVENTS, build_event_batch(capture, packets.get_events(capture)))

    @cached_property
    def episodes(self) -> pd.DataFrame:
        """A row for each loss recovery episode and each ECN-triggered cwnd reduction."""
        episodes = build_row_dataframe(EPISODES, self._episodes)
        return episodes.sort_values("first_frame", kind="stable", ignore_index=True)

    def series(self, stream: int | None = None, src: str | None = None) -> pd.DataFrame:
        """The sender's state over time, for the largest flow that has this stream number and sender."""
        origin_ns = self._result.capture.facts.first_time_ns
        return build_dataframe(SERIES, build_series_batch(self._get_flow(stream, src), origin_ns))

    def plot(
        self,
        kind: str = "overview",
        stream: int | None = None,
        src: str | None = None,
        *,
        start: Time | None = None,
        end: Time | None = None,
        loss: int | None = None,
        title: str | None = None,
    ) -> Figure:
        """Plot the flow that `series` selects, or the waterfall. `start`, `end` or `loss` restrict the time range."""
        if kind not in PLOT_KINDS:
            raise InputError(f"kind must be one of {', '.join(PLOT_KINDS)}, got {kind!r}")
        if not isinstance(loss, Integral | None):
            raise InputError(f"loss must be an integer, got {loss!r}")
        view = parse_query(start=start, end=end).resolve_times(self._result.capture.facts.first_time_ns / 1e9)
        options = PlotOptions(start=view.start, end=view.end, loss=loss, title=title and str(title))
        if kind == "waterfall":
            return build_waterfall_figure(self._collect_activities(options, stream), self._result, options, stream)
        return build_figure(kind, self._result.capture, [self._get_flow(stream, src)], options)

    def __repr__(self) -> str:
        print_report(self._name, self._result, self._verbose, text := io.StringIO())
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        preview = self.flows[["stream", "src", "dst", *PREVIEW_COLUMNS]]
        table = preview.to_html(max_rows=10, index=False, na_rep="", border=0)
        return f"<pre>{escape(repr(self))}</pre>{table}"

    def _record_flow(self, flow: FlowResult) -> None:
        self._episodes += iter_episode_rows(flow)
        if self._keeps_packets:
            self._cached_flows[flow.stream, flow.src] = flow

    def _collect_activities(self, options: PlotOptions, stream: int | None) -> ActivityCollector:
        """Return the waterfall's rows. A large file is read again, for only the period and `stream`."""
        if self._keeps_packets:
            return self._activities
        self._check_files_unchanged()
        collector, query = ActivityCollector(options.start, options.end), replace(self._query, transactions=True)
        query = query if stream is None else replace(query, streams=(stream,))
        Scan(self._paths, query, lambda flow: None, None, collector.add_connection, collector.add_lookup).run()
        return collector

    def _get_flow(self, stream: int | None, src: str | None) -> FlowResult:
        """Return the matching flow with its packets. For a large file, only the last requested connection is cached."""
        key = next((key for key in self._result.keys if stream in (None, key[0]) and src in (None, key[1])), None)
        if key is None:
            raise InputError(f"{self._name}: no flow has stream={stream} and src={src!r}; `.flows` lists them")
        if key not in self._cached_flows:
            self._check_files_unchanged()
            _, flows = find_largest_flows(self._paths, replace(self._query, streams=(key[0],), causes=()), count=2)
            self._cached_flows = {(flow.stream, flow.src): flow for flow in flows}
        return self._cached_flows[key]

    def _check_files_unchanged(self) -> None:
        if self._stat_files() != self._file_stats:
            raise InputError(f"{self._name}: the file has changed or was deleted since the analysis")

    def _stat_files(self) -> list[tuple[int, float]]:
        return [(os.path.getsize(path), os.path.getmtime(path)) for path in self._paths if os.path.exists(path)]
