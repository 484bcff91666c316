# cython: language_level=3
"""Transfer and handshake metrics that rules or exports read for every flow, compiled for speed.

Registered in `transfer.py`, `handshake.py`; each docstring is the metric's public description.
"""

from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.capture.flags import ABSENT, ACK
from tcpforensics.common.sentinels import UNSET_TIME
from tcpforensics.tracking.event_kinds import SYN_RETRANSMIT
from tcpforensics.tracking.flow import Flow

HIGH_CONFIDENCE_SHARE = 0.7  # of the active time; see also MIN_ROUND_TRIPS
MIN_LEADING_SHARE = 0.45  # below this, the other causes combined dominate
MIN_ROUND_TRIPS = 10  # with fewer, slow start resembles almost any limit
OBSERVED_LIMITS = ("timeouts", "receiver_application", "nagle_delayed_ack", "mtu_black_hole", "connection_failed")


def get_limit_share(flow: FlowResult) -> float:
    """The share of the active time that the verdict's cause cost."""
    return flow.get_share(flow.attribution.limit)


def classify_confidence(flow: FlowResult) -> str:
    """The confidence in the verdict: `high`, `medium` or `low`."""
    share = get_limit_share(flow)
    if flow.limit == "undetermined" or share < MIN_LEADING_SHARE:
        return "low"
    if flow.limit == "mtu_black_hole" and not is_peer_responding(flow):
        return "low"
    if flow.limit in OBSERVED_LIMITS:  # seen directly, not inferred
        return "high" if share >= HIGH_CONFIDENCE_SHARE and not is_unidirectional(flow) else "medium"
    sender = flow.track.sender
    # A delay-based algorithm holds bytes in flight level too, and a tiny buffer resembles a shared policer.
    policer = flow.attribution.policer
    has_alternative = flow.limit == "send_buffer" or (flow.limit == "policer" and not (policer and policer.rate))
    fully_observed = flow.track.half_rtt.is_measured and sender is not None and sender.window.scale_known
    enough_rounds = flow.attribution.round_trips >= MIN_ROUND_TRIPS or flow.limit in ("slow_start", "round_trips")
    level: int = max(0, (share >= HIGH_CONFIDENCE_SHARE) + fully_observed + enough_rounds - 1)
    return ("low", "medium", "medium" if has_alternative else "high")[level]


def is_peer_responding(flow: FlowResult) -> bool:
    """At least one packet of this flow is known to have arrived, if only its SYN."""
    sender = flow.track.sender
    is_syn_delivered = bool(flow.track.syn_frame and flow.track.has_sent_ack)
    return is_syn_delivered or (sender is not None and sender.scoreboard.delivered_bytes > 0)


def is_unidirectional(flow: FlowResult) -> bool:
    """The capture holds only this flow's data, or only its ACKs."""
    own, peer = flow.track.counters, flow.peer.counters
    return (not peer.packets and own.acks > own.syns) or (not own.packets and peer.acks > peer.syns)


def get_start_s(flow: FlowResult) -> float:
    """When the connection's first packet was captured, from the capture's first frame."""
    own, peer = flow.track.counters, flow.peer.counters
    if own.packets and peer.packets:
        return min(own.first_time, peer.first_time)
    return own.first_time if own.packets else peer.first_time if peer.packets else 0.0


def get_connection_s(flow: FlowResult) -> float:
    """The time from the connection's first packet to its last."""
    return max(0.0, max(flow.track.counters.last_time, flow.peer.counters.last_time) - get_start_s(flow))


def get_duration_s(flow: FlowResult) -> float | None:
    """The time from the first data sent to the last delivered."""
    sender, counts = flow.track.sender, flow.track.counters
    if sender is None or sender.first_send_time == UNSET_TIME or not flow.bytes:
        return None
    if not counts.data_packets:
        return get_connection_s(flow)
    has_unacked = sender.scoreboard.snd_una < flow.track.data_end
    end = max(sender.last_delivery_time, counts.last_data_time if has_unacked else -UNSET_TIME)
    return round(max(0.0, end - sender.first_send_time), 9)


def get_delivered_bytes(flow: FlowResult) -> int | None:
    """Bytes that the receiver ACKed or SACKed."""
    sender = flow.track.sender
    if sender is None or not flow.peer.counters.packets:
        return None
    return max(0, flow.bytes - max(0, flow.track.data_end - sender.scoreboard.snd_una - sender.scoreboard.sacked_bytes))


def get_goodput_bps(flow: FlowResult) -> float | None:
    """Distinct payload delivered over the duration; where no ACK was captured, payload sent."""
    seconds, delivered = get_duration_s(flow), get_delivered_bytes(flow)
    return 8 * (flow.bytes if delivered is None else delivered) / seconds if seconds else None


def _get_syn_option(direction: Flow, is_present: bool) -> bool | None:
    return is_present if direction.syn_frame and (is_present or not direction.syn_options_truncated) else None


def _is_negotiated(flow: FlowResult, own: bool | None, peer: bool | None) -> bool | None:
    if own is False or peer is False:
        return False
    in_syn_ack = (own and flow.track.syn_flags & ACK) or (peer and flow.peer.syn_flags & ACK)
    return True if in_syn_ack or (own and peer) else None


def has_sack_option(direction: Flow) -> bool | None:
    return _get_syn_option(direction, direction.sack_permitted)


def has_wscale_option(direction: Flow) -> bool | None:
    return _get_syn_option(direction, direction.advertised_window_scale != ABSENT)


def get_handshake_rtt_ms(flow: FlowResult) -> float | None:
    """The time from the SYN to the ACK of the SYN-ACK."""
    return 1000 * flow.connection.handshake.rtt or None


def count_handshake_retransmissions(flow: FlowResult) -> int:
    """SYNs and SYN-ACKs retransmitted by either side."""
    return flow.count_own_events(SYN_RETRANSMIT) + flow.count_peer_events(SYN_RETRANSMIT)


def is_sack_enabled(flow: FlowResult) -> bool | None:
    """SACK is in use."""
    if flow.track.counters.sacks or flow.peer.counters.sacks:
        return True
    return _is_negotiated(flow, has_sack_option(flow.track), has_sack_option(flow.peer))


def is_window_scaling_enabled(flow: FlowResult) -> bool | None:
    """Window scaling is in use."""
    return _is_negotiated(flow, has_wscale_option(flow.track), has_wscale_option(flow.peer))


def get_window_scale(flow: FlowResult) -> int | None:
    """The shift count of the receive window, from the handshake or `--wscale`."""
    return None if flow.peer.window_scale == ABSENT else flow.peer.window_scale


def get_advertised_mss(flow: FlowResult) -> int | None:
    """The MSS in the sender's SYN."""
    return flow.track.advertised_mss if flow.track.syn_frame and flow.track.advertised_mss != ABSENT else None


def has_timestamps(flow: FlowResult) -> bool:
    """TCP timestamps are in use."""
    own, peer = flow.track, flow.peer
    return (own.uses_timestamps or not own.counters.packets) and (peer.uses_timestamps or not peer.counters.packets)
