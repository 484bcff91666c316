# cython: language_level=3
"""Decides whether a reset came from the host whose address it bears."""

from tcpforensics.analysis.connection.evidence import ConnectionResult, Evidence
from tcpforensics.tracking.flow import Flow

MAX_TTL_VARIATION = 1  # parallel routes often differ by a hop
MIN_RESPONSE_RTT_SHARE = 0.5  # of the host's half RTT; an answer that comes sooner did not travel from it
MIN_TIMED_RTT_S = 0.002  # shorter delays are within the hosts' jitter


def detect_forged_reset(result: ConnectionResult, start: float) -> bool:
    """Add evidence, and return True, if the TTL, the timing or later packets contradict the connection's reset."""
    reset = result.application.reset
    if reset is None:
        return False
    host: Flow = result.connection.first_flow if reset.is_from_first else result.connection.second_flow
    signs = []
    host_ttl = reset.host_ttl or host.progress.ttl
    if host_ttl and _is_ttl_inconsistent(reset.ttl, host_ttl):
        signs.append(f"its TTL is {reset.ttl}, where that host's packets have {host_ttl}")
    half_rtt = host.half_rtt.get_min_rtt()
    is_reply: bool = result.transactions is not None and result.transactions.client is not host and reset.answers_data
    if is_reply and half_rtt >= MIN_TIMED_RTT_S and reset.silence_s < MIN_RESPONSE_RTT_SHARE * half_rtt:
        signs.append("it acknowledges data sooner than that host could")
    if host.counters.packets - host.counters.resets > reset.host_packets and (signs or reset.is_contradicted):
        signs.append("the host itself carried on afterwards")
    if not signs:
        return False
    evidence: Evidence = result.add_failure("middlebox_reset", "forged", "path", start, reset.time, (reset.frame,))
    evidence.detail = f"The reset bears the address {result.get_host(host)}, but {', and '.join(signs)}"
    if len(signs) == 1:
        evidence.allow_alternative("a load balancer or a changed route")
    return True


def _is_ttl_inconsistent(reset_ttl: int, host_ttl: int) -> bool:
    """Some stacks start resets at another initial TTL, so compare the hop counts too."""
    reset_hops, host_hops = _count_hops(reset_ttl), _count_hops(host_ttl)
    if reset_hops == 0 and host_hops > 0:  # the first router sent it; no parallel route bypasses that router
        return True
    return min(abs(reset_ttl - host_ttl), abs(reset_hops - host_hops)) > MAX_TTL_VARIATION


def _count_hops(ttl: int) -> int:
    return (64 if ttl <= 64 else 128 if ttl <= 128 else 255) - ttl
