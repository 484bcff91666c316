"""Host metrics: operating systems, so that advice fits them, and proxies that answer for the far host."""

lazy from ipaddress import ip_address

from tcpforensics.analysis.connection.identification import identify_system
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.metrics.groups import HOSTS
from tcpforensics.metrics.path_values import is_same_host
from tcpforensics.metrics.registry import cache_per_flow
from tcpforensics.tracking.flow import Flow

MAX_LOCAL_RTT_S = 0.002  # 200 km of fibre and no router
MIN_PROXIED_HANDSHAKE_RTT_S = 0.01  # a host's own stack answers a SYN sooner, even after ARP
INITIAL_TTLS = (64, 128, 255)


def _classify_system(direction: Flow) -> str | None:
    return identify_system(direction) or ("other" if direction.syn_frame or direction.ttl > 128 else None)


def _add_system_metrics(role: str, is_sender: bool | None) -> None:
    """With `is_sender` None, the role is the server's."""

    def get_system(flow: FlowResult) -> str | None:
        return _classify_system(flow.track if (flow.from_server if is_sender is None else is_sender) else flow.peer)

    description = f"The {role}'s system, by its TTL and SYN: `linux`, `windows`, `bsd` or `other`."
    HOSTS.add_metric(f"{role}_system", str | None, get_system, description)
    description = f"`{role}_system` is `linux` or unknown, so Linux commands may apply."
    HOSTS.add_metric(f"{role}_may_be_linux", bool, lambda flow: get_system(flow) in ("linux", None), description)


_add_system_metrics("sender", True)
_add_system_metrics("receiver", False)
_add_system_metrics("server", None)


HOSTS.add_function("same_host", bool, is_same_host)


@HOSTS.register_metric("local_proxy")
@cache_per_flow
def has_local_proxy(flow: FlowResult) -> bool:
    """Something beside a private client answers for a public server, so RTT, loss and options are not the path's."""
    if not 0 < flow.base_rtt < MAX_LOCAL_RTT_S:
        return False
    server, client = (flow.track, flow.peer) if flow.from_server else (flow.peer, flow.track)
    if not (server.syn_frame and client.syn_frame) or client.ttl not in INITIAL_TTLS:
        return False
    is_syn_relayed = server.syn_time - client.last_syn_time > MIN_PROXIED_HANDSHAKE_RTT_S
    if not is_syn_relayed and server.ttl not in INITIAL_TTLS:
        return False
    server_host, client_host = (flow.src_host, flow.dst_host) if flow.from_server else (flow.dst_host, flow.src_host)
    return ip_address(server_host).is_global and not ip_address(client_host).is_global
