"""Indexes one capture: a packet trace and a summary for each endpoint of each connection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec import Struct

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow_ids import get_reverse_id, get_stream
from tcpforensics.analysis.query import Query
from tcpforensics.capture.flags import ABSENT, ACK, AE, CWR, ECE
from tcpforensics.common.source import Progress, Source
from tcpforensics.metrics import path
from tcpforensics.metrics.path_values import (
    classify_capture_point,
    count_lost_before_capture,
    get_min_rtt_ms,
    get_missed_bytes,
)
from tcpforensics.pipeline.packet_iterator import PacketIterator
from tcpforensics.pipeline.scan import Scan
from tcpforensics.tools.locate.trace import FlowTrace, TraceRecorder
from tcpforensics.tracking.flow import Flow

type SynOptions = Mapping[str, int | bool | None]


# There can be millions of these records. They form no reference cycles, so gc=False is safe.
class FlowPathMetrics(Struct, frozen=True, gc=False):
    """Path metrics of a flow that `analyze` would list."""

    lost_before: int | None
    lost_after: int | None
    is_at_receiver: bool
    rtt_ms: float | None
    has_capture_drops: bool


class EndpointRecord(Struct, frozen=True, gc=False):
    """One endpoint of a connection and the packets that it sent."""

    id: int  # flow id
    host: str
    port: int
    isn: int  # raw sequence number of relative 0
    syn_options: SynOptions | None  # None without a SYN
    bytes: int
    acked: int
    packets: int
    first_time: float
    last_time: float
    trace: FlowTrace
    syn_count: int
    is_passive: bool  # its SYN has the ACK flag
    has_reset: bool
    reset_frame: int  # 0 unless it ended with a reset instead of a FIN
    reset_time: float

    @property
    def stream(self) -> int:
        return get_stream(self.id)


@dataclass(frozen=True)
class IndexedCapture:
    capture: Capture
    start_time: float
    end_time: float
    endpoints: dict[int, EndpointRecord]  # by flow id; both endpoints of each connection
    metrics: dict[int, FlowPathMetrics]


def index_capture(sources: Sequence[Source], query: Query, progress: Progress | None = None) -> IndexedCapture:
    endpoints: dict[int, EndpointRecord] = {}
    metrics: dict[int, FlowPathMetrics] = {}
    recorder = TraceRecorder()

    def on_flow(flow: FlowResult) -> None:
        if flow.id not in endpoints:
            endpoints[flow.id] = _build_endpoint(flow.src_host, flow.src_port, flow.track, recorder)
            endpoints[get_reverse_id(flow.id)] = _build_endpoint(flow.dst_host, flow.dst_port, flow.peer, recorder)
        metrics[flow.id] = _compute_path_metrics(flow)

    scan = Scan(sources, query, on_flow, progress)
    packets = PacketIterator(scan.reader, scan.tracker)
    capture = scan.run(lambda: recorder.read(packets))
    end_time = max(packets.time, (capture.facts.last_time_ns - capture.facts.first_time_ns) * 1e-9)
    end_time = end_time if query.end is None else min(end_time, query.end)
    return IndexedCapture(capture, query.start or 0.0, end_time, endpoints, metrics)


def _compute_path_metrics(flow: FlowResult) -> FlowPathMetrics:
    lost = count_lost_before_capture(flow), path.count_lost_after_capture(flow)
    is_at_receiver = classify_capture_point(flow) == "receiver"
    return FlowPathMetrics(*lost, is_at_receiver, get_min_rtt_ms(flow), get_missed_bytes(flow) > 0)


def _build_endpoint(host: str, port: int, flow: Flow, recorder: TraceRecorder) -> EndpointRecord:
    flow_id, counts = flow.recorder.flow_id, flow.counters
    totals = flow.count_payload_bytes(), flow.snd_una, counts.packets, counts.first_time, counts.last_time
    reset_frame = flow.progress.close_frame if counts.resets and not counts.fins else 0
    control = counts.syns, bool(flow.syn_flags & ACK), counts.resets > 0, reset_frame, flow.progress.close_time
    trace = recorder.get_trace(flow_id)
    return EndpointRecord(flow_id, host, port, flow.isn, _get_syn_options(flow), *totals, trace, *control)


def _get_syn_options(flow: Flow) -> SynOptions | None:
    if not flow.syn_frame:
        return None
    flags = flow.sack_permitted, flow.last_syn_tsval != ABSENT, flow.fast_open, bool(flow.syn_flags & (ECE | CWR | AE))
    return _build_syn_options(flow.advertised_mss, flow.advertised_window_scale, *flags, flow.syn_options_truncated)


@lru_cache  # a capture has few distinct sets of SYN options
def _build_syn_options(
    mss: int, window_scale: int, sack: bool, timestamps: bool, fast_open: bool, ecn: bool, is_truncated: bool
) -> SynOptions:
    """Return the SYN options by name. If `is_truncated`, omit absent ones: the snap length may have removed them."""
    values = {"mss": mss, "window_scale": window_scale}
    options = {name: None if value == ABSENT else value for name, value in values.items()}
    options |= {"sack": sack, "timestamps": timestamps, "fast_open": fast_open}
    return {name: value for name, value in options.items() if value or not is_truncated} | {"ecn": ecn}
