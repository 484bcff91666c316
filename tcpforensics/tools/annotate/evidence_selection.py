"""Selects the connections, DNS lookups and ICMP errors behind a capture's conclusions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_address

import numpy as np

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.query import MAX_STREAM, Query
from tcpforensics.capture.segment import Segment, pack_address
from tcpforensics.capture.spool import rewind_sources
from tcpforensics.common.containers import FloatArray
from tcpforensics.common.source import Progress, Source
from tcpforensics.conclusions.capture_evidence import Wait, get_host
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.errors import InputError
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.pipeline.scan import Scan
from tcpforensics.protocols.dns import parse_dns
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.tools.annotate.frame_collector import collect_related_frames
from tcpforensics.tools.frame_selection import FrameSelection
from tcpforensics.tracking.lookups import MAX_CONNECT_DELAY_S
from tcpforensics.tracking.transaction_kinds import MIN_WAIT_S

TIME_TOLERANCE_S = 0.001  # epoch times are rounded


class ConnectionIndex:
    """Finds the connections of a conclusion: those that waited, and those that explain or continue the wait."""

    def __init__(self) -> None:
        self._periods = defaultdict[str | None, list[tuple[float, float, int]]](list)  # (start, end, stream) by server
        self._late_connects: list[tuple[float, int]] = []  # (start, stream) of those that waited for a slow lookup

    def add_connection(self, result: ConnectionResult) -> None:
        origin, stream = result.connection.settings.clock.origin_ns * 1e-9, result.connection.stream
        self._periods[result.get_endpoint(result.server)].append((origin + result.start, origin + result.end, stream))
        if result.application.lookup_s >= MIN_WAIT_S:
            self._late_connects.append((origin + result.start, stream))

    def find_streams(self, conclusion: Conclusion) -> Iterator[int]:
        for wait in conclusion.waits:
            if wait.stream is not None:
                yield wait.stream
            elif conclusion.cause == "slow_dns":
                delays = ((start - wait.end, stream) for start, stream in self._late_connects)
                yield from (stream for delay, stream in delays if -TIME_TOLERANCE_S <= delay <= MAX_CONNECT_DELAY_S)
            else:  # the wait concerns the service as a whole
                yield from self._find_overlapping(conclusion.endpoint, wait)
            if isinstance(stream := wait.facts.get("other_stream"), int):  # the transfer that fills a queue
                yield stream
            elif endpoint := wait.facts.get("other_endpoint"):  # a proxy, or the address of a fallback
                yield from self._find_overlapping(str(endpoint), wait)

    def _find_overlapping(self, endpoint: str | None, wait: Wait) -> Iterator[int]:
        periods = self._periods[endpoint]
        return (stream for start, end, stream in periods if start <= wait.end + TIME_TOLERANCE_S and end >= wait.start)


def select_evidence(
    sources: Sequence[Source], query: Query, rules: RuleSet, on_flow: Callable[[FlowResult], None], progress: Progress
) -> FrameSelection:
    """Find the conclusions in one pass and their frames in another. `sources` must come from `spool_sources`."""
    index = ConnectionIndex()
    analyzer = CaptureAnalyzer("-", AnalysisRequest(query), rules, connection_listeners=[index.add_connection])
    conclusions = [item for item in analyzer.run(sources, progress).conclusions if item.waits]
    conclusions = [item for item in conclusions if item.is_alarm] or conclusions
    if not conclusions:
        raise InputError("--evidence: no conclusion cites a packet, since nothing went wrong")
    waits = [wait for conclusion in conclusions for wait in conclusion.waits]
    lookups = [wait for conclusion in conclusions if conclusion.cause == "slow_dns" for wait in conclusion.waits]
    streams = {stream for conclusion in conclusions for stream in index.find_streams(conclusion)}
    # An empty tuple would select every stream.
    selected = replace(query, streams=(*streams, MAX_STREAM), causes=(), events=True, stop_on_interrupt=False)
    scan, frames = Scan(rewind_sources(sources), selected, on_flow, progress), FloatArray()
    is_dns_selected = _create_dns_filter(lookups)
    capture = scan.run(lambda: collect_related_frames(scan.reader, scan.tracker, frames, is_dns_selected))
    cited = [frame for wait in waits for frame in wait.frames if frame]
    return FrameSelection(sources, capture, np.union1d(frames.values(), cited).astype(np.int64), tuple(conclusions))


def _create_dns_filter(lookups: Iterable[Wait]) -> Callable[[Segment], bool]:
    """Match by client, time and first label, which retries at other resolvers and search domains share."""
    periods = defaultdict(list)
    for wait in lookups:
        label = str(wait.facts.get("lookup_name") or "").partition(".")[0]
        periods[ip_address(get_host(wait.client) or "").packed, label].append((wait.start, wait.end))

    def is_selected(segment: Segment) -> bool:
        if not periods or (message := parse_dns(segment.payload_prefix or b"")) is None:
            return False
        high, low = (segment.dst_high, segment.dst_low) if message.is_response else (segment.src_high, segment.src_low)
        key = pack_address(segment.is_ipv6, high, low), (message.name or "").partition(".")[0]
        time = segment.time_ns * 1e-9
        return any(start - TIME_TOLERANCE_S <= time <= end + MIN_WAIT_S for start, end in periods.get(key, ()))

    return is_selected
