"""Wireshark display filters. They use addresses and ports, since our stream numbers can differ from `tcp.stream`."""


def format_connection_filter(*endpoints: str | None) -> str:
    """Return the filter for the packets between `endpoints`. None and port 0 match anything."""
    addresses, ports = [], []
    for endpoint in filter(None, endpoints):
        host, _, port = endpoint.rpartition(":")
        addresses.append(f"{'ipv6' if ':' in host else 'ip'}.addr=={host.strip('[]')}")
        if port != "0":
            ports.append(f"tcp.port=={port}")
    return " && ".join(dict.fromkeys(addresses + ports))
