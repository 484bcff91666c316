"""Throughput predicted by the models in `formulas.py`, and the settings and expected gain of a fix."""

from math import ceil, log2, log10

from tcpforensics.analysis.flow import formulas
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.metrics import hosts, path, sender, transfer
from tcpforensics.metrics.groups import MODELS
from tcpforensics.metrics.path_values import get_loss_rate, get_median_rtt_ms, get_min_rtt_ms, get_rto_ms
from tcpforensics.metrics.transfer_values import get_goodput_bps, get_limit_share

MAX_MATHIS_LOSS_RATE = 0.02  # above this, retransmission timeouts are significant
BUFFER_TO_WINDOW_RATIO = 2  # Linux reserves about half of a socket buffer for overhead
MIN_BUFFER_LOG2 = 16  # 64 KiB, the usual default
MAX_BUFFER_BYTES = 2**31 - 1  # `sysctl` rejects more
MAX_WINDOW_BYTES = 2**30  # RFC 7323 §2.3
MIN_TUNNEL_HEADER_BYTES = 20  # IP in IP; VLAN tags and cooked link headers add less
IPV4_HEADER_BYTES = 40  # IP and TCP, without options (RFC 9293 §3.7.1)
IPV6_HEADER_BYTES = 60
SAFE_MSS = 1220  # fits the minimum IPv6 MTU of 1280 (RFC 8200 §5)


def _compute_mathis_rate(flow: FlowResult, loss: float | None) -> float | None:
    rtt = get_median_rtt_ms(flow)
    return formulas.compute_mathis_bps(flow.track.mss_estimator.mss, rtt / 1000, loss) if rtt and loss else None


def _compute_window_rate(flow: FlowResult, window: float | None) -> float | None:
    rtt = get_median_rtt_ms(flow)
    return formulas.compute_window_limited_bps(window, rtt / 1000) if window and rtt else None


@MODELS.register_metric("mathis_bps")
def compute_mathis_bps(flow: FlowResult) -> float | None:
    """MSS / RTT × 1.22 / √loss: what Reno gets under random loss."""
    return _compute_mathis_rate(flow, get_loss_rate(flow))


@MODELS.register_metric("mathis_low_bps")
def compute_mathis_low_bps(flow: FlowResult) -> float | None:
    """The Mathis rate at `loss_rate_high`."""
    return _compute_mathis_rate(flow, get_loss_rate(flow) and path.get_loss_rate_high(flow))


@MODELS.register_metric("mathis_high_bps")
def compute_mathis_high_bps(flow: FlowResult) -> float | None:
    """The Mathis rate at `loss_rate_low`."""
    return _compute_mathis_rate(flow, get_loss_rate(flow) and path.get_loss_rate_low(flow))


@MODELS.register_metric("padhye_bps")
def compute_padhye_bps(flow: FlowResult) -> float | None:
    """Reno's rate by Padhye's model, which adds timeouts to the Mathis model."""
    rtt, loss, rto = get_median_rtt_ms(flow), sender.get_loss_event_rate(flow), get_rto_ms(flow)
    mss = flow.track.mss_estimator.mss
    return formulas.compute_padhye_bps(mss, rtt / 1000, loss, rto / 1000) if rtt and loss and rto else None


@MODELS.register_metric("loss_model")
def select_loss_model(flow: FlowResult) -> str | None:
    """The model that suits the loss rate: `Mathis` up to 2%, `Padhye` above."""
    loss = get_loss_rate(flow)
    return None if not loss else "Mathis" if loss <= MAX_MATHIS_LOSS_RATE else "Padhye"


@MODELS.register_metric("loss_model_bps")
def compute_loss_model_bps(flow: FlowResult) -> float | None:
    """The rate that `loss_model` predicts."""
    return compute_padhye_bps(flow) if select_loss_model(flow) == "Padhye" else compute_mathis_bps(flow)


@MODELS.register_metric("rwnd_bound_bps")
def compute_rwnd_bound_bps(flow: FlowResult) -> float | None:
    """The receive window over the RTT."""
    return _compute_window_rate(flow, sender.get_rwnd_bytes(flow))


@MODELS.register_metric("flight_bound_bps")
def compute_flight_bound_bps(flow: FlowResult) -> float | None:
    """`typical_flight_bytes` over the RTT."""
    return _compute_window_rate(flow, sender.get_median_flight_bytes(flow))


@MODELS.register_metric("path_shown_bps")
def get_observed_path_bps(flow: FlowResult) -> float | None:
    """The most that the capture shows the path to carry: a full link's rate, or else the best round trip's."""
    return None if hosts.has_local_proxy(flow) else path.get_available_bps(flow) or transfer.get_peak_bps(flow)


@MODELS.register_metric("possible_gain")
def compute_possible_gain(flow: FlowResult) -> float | None:
    """`path_shown_bps` over the goodput."""
    path_rate, goodput = get_observed_path_bps(flow), get_goodput_bps(flow)
    return path_rate / goodput if path_rate and goodput else None


@MODELS.register_metric("seconds_without_limit")
def compute_seconds_without_limit(flow: FlowResult) -> float:
    """The active time less what the verdict's cause cost; a fair forecast only where that cause is a wait."""
    return flow.active_seconds * (1 - get_limit_share(flow))


@MODELS.register_metric("target_bps")
def compute_target_bps(flow: FlowResult) -> float | None:
    """What `needed_buffer_bytes` is sized for: the link's rate, or else a power of ten over twice the goodput; at
    most what TCP's largest window allows."""
    rate, goodput = path.get_bottleneck_bps(flow), get_goodput_bps(flow)
    if not rate and goodput:
        rate = float(10 ** ceil(log10(2 * goodput)))
    return min(rate, 8 * MAX_WINDOW_BYTES / flow.base_rtt) if rate and flow.base_rtt else rate


@MODELS.register_metric("needed_buffer_bytes")
def compute_required_buffer_bytes(flow: FlowResult) -> int | None:
    """A socket buffer for `target_bps`: twice its BDP, rounded up to a power of two."""
    rate, rtt = compute_target_bps(flow), get_min_rtt_ms(flow)
    size = BUFFER_TO_WINDOW_RATIO * rate / 8 * rtt / 1000 if rate and rtt else None
    return min(MAX_BUFFER_BYTES, 1 << max(MIN_BUFFER_LOG2, ceil(log2(size)))) if size else None


@MODELS.register_metric("safe_mss")
def compute_safe_mss(flow: FlowResult) -> int:
    """An MSS to clamp to: by ICMP's report if there is one, else one that fits every IPv6 path."""
    if not (mtu := path.get_icmp_mtu(flow)):
        return SAFE_MSS
    return mtu - get_tunnel_bytes(flow) - (IPV6_HEADER_BYTES if flow.entry.is_ipv6 else IPV4_HEADER_BYTES)


@MODELS.register_metric("tunnel_bytes")
def get_tunnel_bytes(flow: FlowResult) -> int:
    """The headers that a tunnel adds to each packet at the capture point."""
    counters = flow.track.counters
    extra_bytes = counters.header_bytes - counters.ip_header_bytes - path.ETHERNET_HEADER_BYTES
    return extra_bytes if extra_bytes >= MIN_TUNNEL_HEADER_BYTES else 0
