"""The reported values of one connection, as immutable, picklable data."""

from typing import Literal, NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.conclusions.flow_summary import FlowSummary


class ConnectionSummary(NamedTuple):
    file: str
    stream: int
    client: str
    server: str
    start_s: float
    end_s: float
    termination: Literal["fin", "reset", "open"]
    flows: tuple[FlowSummary, ...]  # the diagnosed directions, highest rank first


def summarize_connection(flow: FlowResult, file: str) -> ConnectionSummary:
    """Summarize the connection of `flow`, with empty `flows`."""
    client, server = (flow.dst, flow.src) if flow.from_server else (flow.src, flow.dst)
    sides = [side.counters for side in (flow.track, flow.peer) if side.counters.packets]
    start_s, end_s = min(side.first_time for side in sides), max(side.last_time for side in sides)
    termination: Literal["fin", "open"] = "fin" if flow.connection.is_closed() else "open"
    return ConnectionSummary(
        file, flow.stream, client, server, start_s, end_s, "reset" if flow.connection.is_reset else termination, ()
    )
