"""The UDP ports on which tunnels are decoded."""

from collections.abc import Iterable

from tcpforensics.capture import layers
from tcpforensics.errors import InputError

TUNNEL_LAYERS = {
    "vxlan": layers.VXLAN,
    "geneve": layers.GENEVE,
    "gtp": layers.GTP,
    "l2tp": layers.L2TP,
    "tzsp": layers.TZSP,
}
DEFAULT_TUNNEL_PORTS = {
    1701: layers.L2TP,
    2152: layers.GTP,
    4789: layers.VXLAN,
    4790: layers.VXLAN,  # the generic protocol extension
    6081: layers.GENEVE,
    8472: layers.VXLAN,  # Linux's default
    37008: layers.TZSP,
}
MAX_PORT = 65535


def parse_tunnel_ports(values: Iterable[str]) -> dict[int, int]:
    """Return the layer of each default port and of each PROTOCOL:PORT in `values`."""
    ports = dict(DEFAULT_TUNNEL_PORTS)
    for value in values:
        protocol, _, port = (part.strip() for part in value.lower().partition(":"))
        if protocol not in TUNNEL_LAYERS or not (port.isdecimal() and len(port) <= 5 and 0 < int(port) <= MAX_PORT):
            names = ", ".join(TUNNEL_LAYERS)
            raise InputError(
                f"--tunnel-port must be PROTOCOL:PORT with one of {names}, as in vxlan:4800, got {value!r}"
            )
        ports[int(port)] = TUNNEL_LAYERS[protocol]
    return ports
