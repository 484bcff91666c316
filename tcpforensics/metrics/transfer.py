"""Transfer metrics: size, rate and time per limiting cause."""

from operator import methodcaller

from tcpforensics.analysis.flow.causes import LIMITS, NAGLE, ROUND_TRIPS, SENDER_APPLICATION
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.metrics.groups import TRANSFER
from tcpforensics.metrics.transfer_values import (
    classify_confidence,
    get_connection_s,
    get_delivered_bytes,
    get_duration_s,
    get_goodput_bps,
    get_limit_share,
    get_start_s,
    is_peer_responding,
    is_unidirectional,
)

TRANSFER.add_metric("stream", int, "stream", "The connection's number, from 0 in order of first appearance.")
TRANSFER.add_metric("src", str, "src", "The sender's address and port.")
TRANSFER.add_metric("dst", str, "dst", "The receiver's address and port.")
TRANSFER.add_metric("src_host", str, "src_host", "The sender's address.")
TRANSFER.add_metric("dst_host", str, "dst_host", "The receiver's address.")
TRANSFER.add_metric("src_port", int, "src_port", "The sender's port.")
TRANSFER.add_metric("dst_port", int, "dst_port", "The receiver's port.")
TRANSFER.add_metric("from_server", bool, "from_server", "The sender accepted the connection.")
TRANSFER.add_metric("bytes", int, "bytes", "Distinct payload bytes.")
TRANSFER.add_metric("limit", str, "limit", "The verdict: the cause that cost the most time.")
TRANSFER.add_metric("active_s", float, "active_seconds", "The flow's time, less what it spent idle.")
for _cause, _name in enumerate(LIMITS):
    _description = f"The share of the active time that goes to `{_name}`."
    TRANSFER.add_metric(f"{_name}_share", float, methodcaller("get_share", _cause), _description)


def _add_total(name: str, field: str, return_type: type, description: str) -> None:
    TRANSFER.add_metric(name, return_type, f"attribution.{field}", description)


TRANSFER.add_function("limit_share", float, get_limit_share)
TRANSFER.add_function("confidence", str, classify_confidence)
TRANSFER.add_function("peer_answers", bool, is_peer_responding)
TRANSFER.add_function("one_direction", bool, is_unidirectional)
TRANSFER.add_function("start_s", float, get_start_s)
TRANSFER.add_function("connection_s", float, get_connection_s)
TRANSFER.add_function("duration_s", float | None, get_duration_s)
TRANSFER.add_function("delivered_bytes", int | None, get_delivered_bytes)
TRANSFER.add_function("goodput_bps", float | None, get_goodput_bps)


@TRANSFER.register_metric("peak_bps")
def get_peak_bps(flow: FlowResult) -> float | None:
    """The best rate of delivery over one round trip."""
    return 8 * flow.attribution.peak_rate or None


_add_total("acks_missing", "are_acks_missing", bool, "The capture holds the receiver's data, but not its pure ACKs.")
_add_total("mostly_missed", "is_mostly_missed", bool, "The capture holds under half of the delivered bytes.")
_add_total("round_trips", "round_trips", int, "Round trips spent sending.")
_add_total("exchanges", "transaction_count", int, "Messages sent that a message of the peer preceded or answered.")
_add_total("server_s", "server_seconds", float, "Time between a request's end and the start of its response.")
_add_total("client_s", "client_seconds", float, "Time between a response's end and the next request, less idle time.")
_add_total("idle_s", "idle_seconds", float, "Pauses before a keep-alive, or of over five seconds with no response due.")


@TRANSFER.register_metric("lossless_linear_growth")
def has_lossless_linear_growth(flow: FlowResult) -> bool:
    """Bytes in flight grew by one segment per round trip before any loss, as under a delay-based algorithm."""
    return flow.attribution.has_delay_based_growth()


@TRANSFER.register_metric("round_trips_s")
def get_round_trips_s(flow: FlowResult) -> float:
    """Time spent on the handshake and on messages that fit one round trip."""
    return flow.attribution.timeline.get_seconds(ROUND_TRIPS)


@TRANSFER.register_metric("path_wait_s")
def get_path_wait_s(flow: FlowResult) -> float | None:
    """The part of `round_trips_s` that the base RTT explains: the most that a shorter path would save."""
    return min(get_round_trips_s(flow), flow.base_rtt * (flow.attribution.round_trips + 1)) if flow.base_rtt else None


@TRANSFER.register_metric("transfer_s")
def get_transfer_s(flow: FlowResult) -> float:
    """Active time that is neither an application's pause nor a single round trip."""
    paused_s = flow.attribution.timeline.get_seconds(SENDER_APPLICATION)
    return max(0.0, flow.active_seconds - paused_s - get_round_trips_s(flow))


_add_total("zero_window_s", "zero_window_seconds", float, "Time for which the receiver advertised a zero window.")
_add_total("recovery_s", "recovery_seconds", float, "Time spent sending during loss recovery.")
_add_total("nagle_stalls", "nagle_stalls", int, "Small writes that waited for a delayed ACK.")


@TRANSFER.register_metric("nagle_stall_ms")
def get_nagle_stall_ms(flow: FlowResult) -> float | None:
    """The mean time that a small write waited for a delayed ACK, its round trip included."""
    stalls = flow.attribution.nagle_stalls
    return 1000 * flow.attribution.timeline.get_seconds(NAGLE) / stalls if stalls else None
