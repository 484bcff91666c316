"""Handshake metrics and negotiated options."""

from collections.abc import Callable

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.capture.flags import ABSENT, ACK
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.metrics.groups import HANDSHAKE
from tcpforensics.metrics.transfer_values import (
    count_handshake_retransmissions,
    get_advertised_mss,
    get_handshake_rtt_ms,
    get_window_scale,
    has_sack_option,
    has_timestamps,
    has_wscale_option,
    is_sack_enabled,
    is_window_scaling_enabled,
)
from tcpforensics.tracking.flow import Flow


def _is_deferred(server: Flow, client: Flow, completion_time: float) -> bool:
    """Return whether the SYN-ACK was repeated to a connected client with no request yet (TCP_DEFER_ACCEPT)."""
    if not server.syn_time <= completion_time < server.last_syn_time or not client.counters.data_packets:
        return False
    is_request_first = (
        not server.counters.data_packets or client.counters.first_data_time <= server.counters.first_data_time
    )
    return is_request_first and client.counters.first_data_time > server.last_syn_time


def _add_option_metrics(suffix: str, has_option: Callable[[Flow], bool | None], option: str) -> None:
    text = f"SYN offers {option}."
    HANDSHAKE.add_metric(f"sender_{suffix}", bool | None, lambda f: has_option(f.track), f"The sender's {text}")
    HANDSHAKE.add_metric(f"receiver_{suffix}", bool | None, lambda f: has_option(f.peer), f"The receiver's {text}")


@HANDSHAKE.register_metric("handshake_seen")
def is_handshake_captured(flow: FlowResult) -> bool:
    """Both SYNs are in the capture."""
    return bool(flow.track.syn_frame and flow.peer.syn_frame)


HANDSHAKE.add_function("handshake_rtt_ms", float | None, get_handshake_rtt_ms)
HANDSHAKE.add_function("handshake_resends", int, count_handshake_retransmissions)


@HANDSHAKE.register_metric("handshake_wait_s")
def get_handshake_wait_s(flow: FlowResult) -> float:
    """The time spent waiting for SYN or SYN-ACK retransmissions."""
    completion_time = flow.connection.handshake.completion_time
    pairs = ((flow.track, flow.peer), (flow.peer, flow.track))
    waits = (own.last_syn_time - own.syn_time for own, peer in pairs if not _is_deferred(own, peer, completion_time))
    return max(waits, default=0.0)


@HANDSHAKE.register_metric("handshake_completed")
def is_handshake_completed(flow: FlowResult) -> bool | None:
    """The SYN-ACK was ACKed."""
    return flow.connection.handshake.completion_time < UNSET_TIME if is_handshake_captured(flow) else None


@HANDSHAKE.register_metric("refused")
def is_refused(flow: FlowResult) -> bool:
    """A reset answered the SYN."""
    return flow.limit == "connection_failed" and flow.peer.counters.resets > 0


@HANDSHAKE.register_metric("unanswered")
def is_unanswered(flow: FlowResult) -> bool:
    """Nothing answered the SYN."""
    return flow.limit == "connection_failed" and not flow.peer.counters.resets and not get_icmp_error_frame(flow)


@HANDSHAKE.register_metric("icmp_error_frame")
def get_icmp_error_frame(flow: FlowResult) -> int | None:
    """The frame of the first ICMP error, other than "too big", that quotes a packet of this connection."""
    error = flow.connection.application.icmp_error
    return None if error is None else error.frame


@HANDSHAKE.register_metric("rejected_by_icmp")
def is_rejected_by_icmp(flow: FlowResult) -> bool:
    """An ICMP error answered the SYN."""
    return flow.limit == "connection_failed" and get_icmp_error_frame(flow) is not None


@HANDSHAKE.register_metric("aborted")
def is_aborted(flow: FlowResult) -> bool:
    """A reset ended the connection while this flow's data was still unACKed."""
    return flow.connection.is_reset and flow.track.snd_una < flow.track.data_end and flow.peer.counters.packets > 0


@HANDSHAKE.register_metric("reset_by_receiver")
def is_reset_by_receiver(flow: FlowResult) -> bool | None:
    """The connection's first reset bore the receiver's address."""
    reset = flow.connection.application.reset
    return None if reset is None else reset.is_from_first != flow.is_first


@HANDSHAKE.register_metric("reset_after_fin")
def is_reset_after_fin(flow: FlowResult) -> bool | None:
    """A FIN of either side preceded the connection's first reset."""
    reset = flow.connection.application.reset
    return None if reset is None else reset.follows_fin


HANDSHAKE.add_metric("closed", bool, lambda f: f.connection.is_closed(), "Both FINs were ACKed, or a reset was seen.")
HANDSHAKE.add_function("sack", bool | None, is_sack_enabled)
_add_option_metrics("offers_sack", has_sack_option, "SACK")


HANDSHAKE.add_function("window_scaling", bool | None, is_window_scaling_enabled)
_add_option_metrics("offers_scaling", has_wscale_option, "window scaling")


HANDSHAKE.add_function("window_scale", int | None, get_window_scale)
HANDSHAKE.add_metric("window_scale_known", bool, lambda f: f.peer.window_scale != ABSENT, "`window_scale` is known.")


@HANDSHAKE.register_metric("least_window_scale")
def get_min_window_scale(flow: FlowResult) -> int | None:
    """If `window_scale` is unknown: the smallest shift count at which the data in flight fits the window."""
    sender = flow.track.sender
    return sender.window.window_scale if sender and sender.window.is_known and not sender.window.scale_known else None


HANDSHAKE.add_function("offered_mss", int | None, get_advertised_mss)
HANDSHAKE.add_function("timestamps", bool, has_timestamps)


@HANDSHAKE.register_metric("ecn")
def is_ecn_enabled(flow: FlowResult) -> bool | None:
    """Both sides agreed to ECN, classic or accurate."""
    handshake = flow.connection.handshake
    has_syn_ack = (flow.track.syn_flags | flow.peer.syn_flags) & ACK
    return handshake.accurate_ecn or (handshake.classic_ecn if has_syn_ack else None)


HANDSHAKE.add_metric("fast_open_bytes", int, "track.syn_length", "Data in the sender's SYN.")
HANDSHAKE.add_metric("multipath", bool, lambda f: f.track.multipath or f.peer.multipath, "The flow uses Multipath TCP.")
HANDSHAKE.add_metric("ipv6", bool, "entry.is_ipv6", "The connection runs over IPv6.")
