"""Path metrics: RTT, bottleneck rate, queueing and loss."""

from itertools import pairwise

from tcpforensics.analysis.flow import cwnd_cycles
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.analysis.flow.formulas import compute_wilson_interval
from tcpforensics.metrics.groups import PATH
from tcpforensics.metrics.hosts import has_local_proxy
from tcpforensics.metrics.path_values import (
    classify_capture_point,
    count_loss_episodes,
    count_lost_before_capture,
    count_lost_segments,
    count_transmissions,
    get_loss_rate,
    get_max_rtt_ms,
    get_median_rtt_ms,
    get_min_rtt_ms,
    get_missed_bytes,
    get_p95_rtt_ms,
    is_loss_rate_lower_bound,
)
from tcpforensics.metrics.registry import cache_per_flow
from tcpforensics.metrics.transfer_values import get_goodput_bps
from tcpforensics.tracking.event_kinds import ACKED_OUT_OF_ORDER, FAST_RETRANSMIT, OUT_OF_ORDER

MIN_ACK_DELAY_MS = 25  # below the delayed-ACK timeout of any stack
MAX_ACK_DELAY_MS = 250  # 40 ms on Linux, up to 200 ms on Windows and BSD
MAX_PPP_HEADER_BYTES = 4  # RFC 1662 §3.1
MIN_QUEUE_FLIGHT_SEGMENTS = 2  # a lone segment's RTT may be a delayed ACK
ETHERNET_HEADER_BYTES = 14  # counted per packet by `tc` and most routers; excludes tunnel headers


def _compute_loss_interval(flow: FlowResult) -> tuple[float | None, float | None]:
    lost, sent = count_lost_segments(flow), count_transmissions(flow)
    return compute_wilson_interval(lost, sent) if lost is not None and sent else (None, None)


def compute_overhead_factor(flow: FlowResult) -> float:
    """Return the ratio of on-wire bytes to payload bytes for a full-sized segment."""
    counters = flow.track.counters
    link_header_bytes = counters.header_bytes - counters.ip_header_bytes
    if not 0 < link_header_bytes <= MAX_PPP_HEADER_BYTES:
        link_header_bytes = ETHERNET_HEADER_BYTES
    return 1 + (counters.ip_header_bytes + link_header_bytes) / flow.track.mss_estimator.mss


PATH.add_function("min_rtt_ms", float | None, get_min_rtt_ms)
PATH.add_function("median_rtt_ms", float | None, get_median_rtt_ms)
PATH.add_function("p95_rtt_ms", float | None, get_p95_rtt_ms)
PATH.add_function("max_rtt_ms", float | None, get_max_rtt_ms)


@PATH.register_metric("rtt_to_sender_ms")
def get_rtt_to_sender_ms(flow: FlowResult) -> float | None:
    """The minimum RTT between the capture point and the sender."""
    return 1000 * flow.track.half_rtt.min_rtt if flow.track.half_rtt.is_measured else None


@PATH.register_metric("rtt_to_receiver_ms")
def get_rtt_to_receiver_ms(flow: FlowResult) -> float | None:
    """The minimum RTT between the capture point and the receiver: the RTT that Wireshark shows for data."""
    return 1000 * flow.peer.half_rtt.min_rtt if flow.peer.half_rtt.is_measured else None


PATH.add_function("capture_point", str, classify_capture_point)


@PATH.register_metric("queue_delay_ms")
@cache_per_flow
def compute_queue_delay_ms(flow: FlowResult) -> float | None:
    """The median RTT above the base. If the RTT cannot show a queue before the capture point, half its depth."""
    min_rtt, median_rtt = get_min_rtt_ms(flow), get_median_rtt_ms(flow)
    if min_rtt is None or median_rtt is None:
        return None
    min_flight_bytes = MIN_QUEUE_FLIGHT_SEGMENTS * flow.track.mss_estimator.mss
    single_segment = (interval.max_bytes_in_flight < min_flight_bytes for interval in flow.rounds)
    if MIN_ACK_DELAY_MS < median_rtt - min_rtt < MAX_ACK_DELAY_MS and all(single_segment):
        return None  # indistinguishable from a delayed ACK
    upstream_queue_ms = get_max_queue_ms(flow) if flow.attribution.link.upstream_queue_unobservable else None
    return max(median_rtt - min_rtt, (upstream_queue_ms or 0.0) / 2)


@PATH.register_metric("max_queue_ms")
@cache_per_flow
def get_max_queue_ms(flow: FlowResult) -> float | None:
    """The delay of the deepest standing queue."""
    return 1000 * cwnd_cycles.estimate_max_queue_delay(flow) if flow.attribution.link.rate else None


@PATH.register_metric("bottleneck_bps")
def get_bottleneck_bps(flow: FlowResult) -> float | None:
    """The link's rate, headers included. Known only if the flow filled the link and had it to itself for a while."""
    link = flow.attribution.link
    if not link.is_exact or flow.attribution.policer or has_local_proxy(flow) or link.is_rate_a_share():
        return None
    return 8 * link.rate * compute_overhead_factor(flow)


@PATH.register_metric("available_bps")
def get_available_bps(flow: FlowResult) -> float | None:
    """The payload rate that the flow got while the link was full: all of the link, or its share."""
    return 8 * flow.attribution.link.rate or None


@PATH.register_metric("utilisation")
def compute_utilisation(flow: FlowResult) -> float | None:
    """Goodput as a share of `available_bps`."""
    available, goodput = get_available_bps(flow), get_goodput_bps(flow)
    return min(1.0, goodput / available) if available and goodput is not None else None


@PATH.register_metric("bdp_bytes")
def compute_bdp_bytes(flow: FlowResult) -> float | None:
    """The bandwidth-delay product: the link's rate times the base RTT."""
    rate, min_rtt = get_bottleneck_bps(flow), get_min_rtt_ms(flow)
    return rate / 8 * min_rtt / 1000 if rate and min_rtt else None


@PATH.register_metric("buffer_bytes")
@cache_per_flow
def compute_buffer_bytes(flow: FlowResult) -> float | None:
    """The bottleneck's buffer: its rate times the deepest queue. Known only if it overflowed."""
    rate = get_bottleneck_bps(flow)
    return rate / 8 * cwnd_cycles.estimate_max_queue_delay(flow) if rate and count_overflow_episodes(flow) else None


@PATH.register_metric("wire_segment_bytes")
def get_wire_segment_bytes(flow: FlowResult) -> int | None:
    """A full segment on the link, with its TCP, IP and link headers."""
    mss = flow.track.mss_estimator.mss
    return round(mss * compute_overhead_factor(flow)) if flow.track.counters.data_packets else None


PATH.add_function("transmissions", int, count_transmissions)
PATH.add_function("lost_segments", int | None, count_lost_segments)
PATH.add_function("lost_before_capture", int | None, count_lost_before_capture)


@PATH.register_metric("lost_after_capture")
def count_lost_after_capture(flow: FlowResult) -> int | None:
    """Segments dropped between the capture point and the receiver."""
    lost, before = count_lost_segments(flow), count_lost_before_capture(flow)
    return None if lost is None or before is None else lost - before


PATH.add_function("loss_rate", float | None, get_loss_rate)
PATH.add_function("loss_rate_is_bound", bool, is_loss_rate_lower_bound)


@PATH.register_metric("loss_rate_low")
def get_loss_rate_low(flow: FlowResult) -> float | None:
    """The lower bound of the loss rate's 95% Wilson interval."""
    return _compute_loss_interval(flow)[0]


@PATH.register_metric("loss_rate_high")
def get_loss_rate_high(flow: FlowResult) -> float | None:
    """The upper bound of the loss rate's 95% Wilson interval."""
    return _compute_loss_interval(flow)[1]


PATH.add_function("loss_episodes", int, count_loss_episodes)


@PATH.register_metric("overflow_episodes")
@cache_per_flow
def count_overflow_episodes(flow: FlowResult) -> int:
    """Loss episodes that began with the bottleneck's queue full."""
    return sum(cwnd_cycles.detect_overflows(flow))


@PATH.register_metric("overflow_share")
def compute_overflow_share(flow: FlowResult) -> float | None:
    """`overflow_episodes` as a share of the episodes with a true loss."""
    loss_count = sum(episode.number > 0 and not episode.undone for episode in flow.episodes)
    return count_overflow_episodes(flow) / loss_count if loss_count else None


PATH.add_metric("policed", bool, lambda f: f.attribution.policer is not None, "The losses match a token bucket.")


@PATH.register_metric("policer_bps")
def get_policer_bps(flow: FlowResult) -> float | None:
    """The policer's rate, headers included. Unknown if other flows share it, or if its bucket is tiny."""
    policer = flow.attribution.policer
    return 8 * policer.rate * compute_overhead_factor(flow) if policer and policer.rate else None


@PATH.register_metric("policer_burst_bytes")
def get_policer_burst_bytes(flow: FlowResult) -> float | None:
    """The size of the policer's token bucket."""
    policer = flow.attribution.policer
    return policer.burst_bytes * compute_overhead_factor(flow) if policer and policer.burst_bytes else None


@PATH.register_metric("reordered_segments")
def count_reordered_segments(flow: FlowResult) -> int:
    """Segments that later ones overtook, before the capture point or, as the ACKs show, after it."""
    # Without SACK, the duplicate ACKs that spurious retransmissions draw cannot be told from those of reordering.
    undone = len(flow.episodes) and sum(
        episode.undone and episode.kind == FAST_RETRANSMIT and episode.first_duplicate_frame > 0
        for previous, episode in pairwise([None, *flow.episodes])
        if episode and (flow.peer.counters.sacks or not (previous and previous.spurious_segments))
    )
    return max(flow.count_own_events(OUT_OF_ORDER), flow.count_peer_events(ACKED_OUT_OF_ORDER) + undone)


PATH.add_function("missed_bytes", int, get_missed_bytes)


@PATH.register_metric("icmp_mtu")
def get_icmp_mtu(flow: FlowResult) -> int | None:
    """The smallest MTU that an ICMP "fragmentation needed" or "packet too big" message reported."""
    return flow.track.min_icmp_mtu if flow.track.min_icmp_mtu > 0 else None


PATH.add_metric(
    "coalesced_frames_dropped",
    bool,
    "attribution.are_coalesced_frames_dropped",
    "Frames of several segments never arrive, while single segments do.",
)


@PATH.register_metric("largest_delivered_bytes")
def get_max_delivered_bytes(flow: FlowResult) -> int | None:
    """The largest segment known to have arrived."""
    return flow.track.sender.max_delivered_payload if flow.track.sender else None
