# cython: language_level=3
"""RTT, loss and window metrics that rules or exports read for every flow, compiled for speed.

Registered in `hosts.py`, `path.py`, `sender.py`; each docstring is the metric's public description.
"""

from math import ceil

from tcpforensics.analysis.flow.causes import NEAR_HOST_RTT_SHARE
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common.quantiles import compute_quantile
from tcpforensics.metrics.transfer_values import is_unidirectional
from tcpforensics.tracking.sender.intervals import SenderInterval
from tcpforensics.tracking.timing import RttEstimator

MAX_LOOPBACK_RTT_S = 0.001  # with more, the delay is emulated and the capture point lies within it


def is_same_host(flow: FlowResult) -> bool:
    """Both ends are on one host."""
    return flow.src_host == flow.dst_host or flow.src_host.startswith("127.")


def _compute_rtt_quantile_ms(flow: FlowResult, fraction: float) -> float | None:
    min_rtt, rtt = get_min_rtt_ms(flow), get_rtt_estimator(flow)
    if flow.attribution.are_acks_missing:
        return None
    if min_rtt is None or rtt is None:
        return min_rtt
    if "rtt_samples" not in flow.cache:
        flow.cache["rtt_samples"] = sorted(rtt.get_samples())  # makes the sort of each quantile linear
    return max(min_rtt, 1000 * compute_quantile(flow.cache["rtt_samples"], fraction))


def get_rtt_estimator(flow: FlowResult) -> RttEstimator | None:
    """Return the sender's RTT estimator if it has end-to-end samples, else None."""
    sender = flow.track.sender
    return (
        sender.rtt
        if sender and sender.rtt.stats.count and flow.base_rtt and not flow.attribution.are_acks_missing
        else None
    )


def get_min_rtt_ms(flow: FlowResult) -> float | None:
    """The base RTT of the whole path, as the sender measures it."""
    return 1000 * flow.base_rtt or None


def get_median_rtt_ms(flow: FlowResult) -> float | None:
    """The median RTT."""
    return _compute_rtt_quantile_ms(flow, 0.5)


def get_p95_rtt_ms(flow: FlowResult) -> float | None:
    """The RTT that 95% of samples stay under."""
    return _compute_rtt_quantile_ms(flow, 0.95)


def get_max_rtt_ms(flow: FlowResult) -> float | None:
    """The largest RTT."""
    if flow.attribution.are_acks_missing:
        return None
    sender, min_rtt = flow.track.sender, get_min_rtt_ms(flow)
    return max(min_rtt, 1000 * sender.rtt.stats.maximum) if sender and min_rtt is not None else min_rtt


def classify_capture_point(flow: FlowResult) -> str:
    """The capture point: `sender` or `receiver` (within a tenth of the base RTT), `middle` or `unknown`."""
    sender_side, receiver_side = flow.track.half_rtt.min_rtt, flow.peer.half_rtt.min_rtt
    if not flow.base_rtt:
        return "unknown"
    if flow.base_rtt < MAX_LOOPBACK_RTT_S and is_same_host(flow):
        return "sender"
    threshold = NEAR_HOST_RTT_SHARE * flow.base_rtt
    return "sender" if sender_side < threshold else "receiver" if receiver_side < threshold else "middle"


def count_transmissions(flow: FlowResult) -> int:
    """Data segments sent, including retransmissions and segments that the capture missed."""
    return flow.track.sender.count_transmissions() if flow.track.sender else 0


def count_lost_segments(flow: FlowResult) -> int | None:
    """Transmissions that the network dropped. Unknown without the ACKs, which reveal spurious retransmissions."""
    sender, has_data = flow.track.sender, flow.track.counters.data_packets
    return sender.count_lost_segments() if sender and has_data and not is_unidirectional(flow) else None


def count_lost_before_capture(flow: FlowResult) -> int | None:
    """Segments dropped between the sender and the capture point."""
    sender, lost = flow.track.sender, count_lost_segments(flow)
    if sender is None or lost is None:
        return None
    uncaptured = sender.retransmitted_uncaptured + sender.uncaptured.count_retransmissions()
    return min(lost, max(0, uncaptured - sender.spurious.spurious_uncaptured))


def get_loss_rate(flow: FlowResult) -> float | None:
    """Lost segments over transmissions."""
    lost, sent = count_lost_segments(flow), count_transmissions(flow)
    return lost / sent if lost is not None and sent else None


def is_loss_rate_lower_bound(flow: FlowResult) -> bool:
    """`loss_rate` is only a lower bound: losses precede the capture point, and no IP ID counts repeated ones."""
    return bool(count_lost_before_capture(flow)) and not flow.track.ip_ids.is_monotonic()


def count_loss_episodes(flow: FlowResult) -> int:
    """Recoveries: groups of retransmissions for one loss or burst of losses."""
    return flow.track.sender.episodes.loss_episode_count if flow.track.sender else 0


def get_missed_bytes(flow: FlowResult) -> int:
    """Bytes that were delivered but that the capture does not hold."""
    missed = flow.track.sender.missed_bytes if flow.track.sender else 0
    return 0 if missed and is_unidirectional(flow) else missed


def get_full_rounds(flow: FlowResult) -> list[SenderInterval]:
    """Return the rounds that did not end for lack of data. `ended_short` may predate the final MSS estimate."""
    mss = flow.track.mss_estimator.mss
    rounds = []
    for item in flow.rounds:
        interval: SenderInterval = item
        if interval.sent_bytes and not (interval.ended_short and interval.drained and interval.sent_bytes % mss):
            rounds.append(interval)
    return rounds


def get_mss(flow: FlowResult) -> int | None:
    """The payload of a full segment, options deducted."""
    size = flow.track.mss_estimator
    return size.mss if size.is_confirmed or flow.track.counters.max_payload >= size.mss else None


def get_initial_window(flow: FlowResult) -> int | None:
    """Segments in the first flight that cwnd limited."""
    rounds = get_full_rounds(flow)
    if not flow.track.counters.syns or not rounds or is_unidirectional(flow):
        return None
    first: SenderInterval = rounds[0]
    second: SenderInterval = rounds[min(1, len(rounds) - 1)]
    if first is not second and second.max_bytes_in_flight <= first.max_bytes_in_flight and not second.in_recovery:
        return None  # cwnd would have grown, so another limit applied
    # A short segment counts as one, but a FIN does not.
    return ceil((first.max_bytes_in_flight - 1) / flow.track.mss_estimator.mss) or None


def get_srtt_ms(flow: FlowResult) -> float | None:
    """The smoothed RTT at the end (RFC 6298 §2)."""
    return 1000 * rtt.srtt if (rtt := get_rtt_estimator(flow)) else None


def get_rttvar_ms(flow: FlowResult) -> float | None:
    """The RTT variation at the end (RFC 6298 §2)."""
    return 1000 * rtt.rttvar if (rtt := get_rtt_estimator(flow)) else None


def get_rto_ms(flow: FlowResult) -> float | None:
    """The retransmission timeout at the end, as Linux sets it: SRTT + max(4 RTTVAR, 200 ms)."""
    return 1000 * rtt.get_linux_rto() if (rtt := get_rtt_estimator(flow)) else None
