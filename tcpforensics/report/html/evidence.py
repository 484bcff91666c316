"""Links each conclusion to its longest waits: the flow to graph, and the packets around the cited frames."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from tcpforensics.analysis.capture import Capture
from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.conclusions.capture_evidence import Wait
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.flow_counter import has_fault
from tcpforensics.graphs.captions import describe_role, format_header
from tcpforensics.graphs.model import PlotData, find_frame_row
from tcpforensics.graphs.views import MIN_VIEW_DURATION_S
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.timeseries.ladder_packets import build_ladder_packets

MAX_WAITS = 3  # for each conclusion
MAX_VERDICT_FRAMES = 2
CONTEXT_PACKETS = 2  # before and after each cited frame
MAX_SIMULTANEOUS_PACKETS = 1000  # with the timestamp of a cited frame's context, on a coarse clock
FRAME_MARGIN_RTTS = 3
WAIT_MARGIN_SHARE = 0.1


class PacketRow(NamedTuple):
    frame: int
    time: float
    sender: str
    text: str
    is_cited: bool
    link: str = ""  # the fragment that shows it in the graphs


class WaitEvidence(NamedTuple):
    wait: Wait
    flow: FlowResult | None
    link: str
    packets: list[PacketRow]


def build_evidence(
    conclusion: Conclusion, capture: Capture, connections: Mapping[int, ConnectionResult], rules: RuleSet
) -> list[WaitEvidence]:
    origin, evidence = capture.facts.first_time_ns * 1e-9, []
    for wait in conclusion.waits[:MAX_WAITS]:
        start, end = wait.start - origin, wait.end - origin
        if connection := _find_connection(wait, connections):
            flow = _select_flow(wait, connection.flows)
            if flow.limit == conclusion.cause and "src" in wait.facts:  # such a wait cites only its start and end
                verdict_frames = rules.diagnose_flow(flow).verdict.frames[:MAX_VERDICT_FRAMES]
                wait = wait._replace(frames=tuple(sorted({*wait.frames, *verdict_frames})))
            packets = _list_packets(PlotData(capture, flow), connection, wait.frames)
            link = format_link(flow) if wait.stream is None else format_link(flow, start, end)
            evidence.append(WaitEvidence(wait, flow, link, packets))
        else:
            packets = list(_list_lookup_packets(wait, start, end)) if conclusion.cause == "slow_dns" else []
            evidence.append(WaitEvidence(wait, None, "", packets))
    return evidence


def get_frame_margin(flow: FlowResult) -> float:
    """Return the time to show on either side of a frame."""
    return max(MIN_VIEW_DURATION_S, FRAME_MARGIN_RTTS * flow.attribution.link.base_rtt)


def format_link(flow: FlowResult, start: float | None = None, end: float = 0.0, frame: int = 0) -> str:
    """Return the URL fragment for `flow`: whole, or from `start` to `end`. A `frame` lies at `start`. See state.js."""
    state: dict[str, object] = {"flow": flow.id}
    if start is not None:
        margin = max(get_frame_margin(flow), WAIT_MARGIN_SHARE * (end - start))
        state |= {"from": f"{start - margin:.6f}", "to": f"{end + margin:.6f}"}
    if frame:
        state |= {"frame": frame, "at": f"{start:.6f}"}
    return urlencode(state)


def select_main_flow(flows: Sequence[FlowResult]) -> FlowResult:
    return max(flows, key=lambda flow: (has_fault(flow), flow.bytes))


def _select_flow(wait: Wait, flows: Sequence[FlowResult]) -> FlowResult:
    return next((flow for flow in flows if flow.src == wait.facts.get("src")), None) or select_main_flow(flows)


def _find_connection(wait: Wait, connections: Mapping[int, ConnectionResult]) -> ConnectionResult | None:
    """A wait that spans connections has no stream, and cites the SYN of one."""
    if wait.stream is not None:
        return connections.get(wait.stream)
    return next((result for result in connections.values() if result.client.syn_frame in wait.frames), None)


def _list_lookup_packets(wait: Wait, start: float, end: float) -> Iterator[PacketRow]:
    name, code = wait.facts.get("lookup_name"), wait.facts.get("detail")
    packets = (
        (start, "client", f"DNS query for {name or 'an unknown name'}"),
        (end, "resolver", f"DNS response: {code}"),
    )
    for frame, (time, sender, text) in zip(wait.frames, packets, strict=False):
        yield PacketRow(frame, time, sender, text, True)


def _list_packets(plot: PlotData, connection: ConnectionResult, cited: Sequence[int]) -> list[PacketRow]:
    rows: dict[int, PacketRow] = {}
    for frame in cited:
        if not (times := _find_context(plot, frame)):
            continue
        period = min(times.values()), max(times.values())
        for packet in build_ladder_packets(plot.flow, plot.connection_events, *period, MAX_SIMULTANEOUS_PACKETS):
            if (time := times.get(packet.frame)) is not None:
                header = format_header(packet, plot.get_sack_blocks(packet.frame)) + _format_window(plot, packet.frame)
                text = f"{header}: {role}" if (role := describe_role(packet)) else header
                sender, link = (
                    "client" if packet.from_client else "server",
                    format_link(plot.flow, time, time, packet.frame),
                )
                rows[packet.frame] = PacketRow(packet.frame, time, sender, text, packet.frame in cited, link)
    if (error := connection.application.icmp_error) and error.frame in cited:
        rows[error.frame] = PacketRow(error.frame, error.time, "path", "ICMP error", True)
    return sorted(rows.values())


def _find_context(plot: PlotData, frame: int) -> dict[int, float]:
    """Return the times of `frame` and of the connection's `CONTEXT_PACKETS` on either side, by frame."""
    times: dict[int, float] = {}
    for table in vars(plot.packets).values():
        row = bisect_left(table["frame"], frame)
        rows = slice(max(0, row - CONTEXT_PACKETS), row + CONTEXT_PACKETS + 1)
        times |= dict(zip(map(int, table["frame"][rows]), table["time"][rows].tolist(), strict=True))
    frames = sorted(times)
    index = bisect_left(frames, frame)
    return {number: times[number] for number in frames[max(0, index - CONTEXT_PACKETS) : index + CONTEXT_PACKETS + 1]}


def _format_window(plot: PlotData, frame: int) -> str:
    acks = plot.packets.acks
    row = find_frame_row(acks, frame)
    return f", window {acks['rwnd'][row]:,.0f}" if row is not None and acks["rwnd"][row] >= 0 else ""
