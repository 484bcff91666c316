"""Matches connections and DNS lookups against a query's streams, hosts and ports."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from ipaddress import ip_address

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.connection.identification import get_server_name
from tcpforensics.analysis.query import Host, Query
from tcpforensics.capture.segment import pack_address
from tcpforensics.protocols.message_types import DNS_PORT
from tcpforensics.tracking.connection import Connection
from tcpforensics.tracking.connection_table import ConnectionEntry
from tcpforensics.tracking.lookups import Lookup

MAX_NAMED_SERVICES = 100_000


class Selector:
    """A name is known only once its connection has carried data. `streams`, from a first pass, replaces the hosts."""

    def __init__(self, query: Query, streams: Collection[int] | None = None) -> None:
        self._query, self._streams = query, frozenset(query.streams) or None if streams is None else streams
        self._matches_hosts = streams is None and bool(query.hosts or query.excluded_hosts)
        self._has_names = query.has_names
        self._service_names: dict[str, str] = {}  # by endpoint

    def is_connection_selected(self, entry: ConnectionEntry, connection: Connection) -> bool:
        if self._streams is not None and connection.stream not in self._streams:
            return False
        if not self._match_ports(entry.first_port, entry.second_port):
            return False
        if not self._matches_hosts:
            return True
        names = self._list_names(ConnectionResult(entry, connection, [], 0.0)) if self._has_names else []
        return self._match_hosts(pack_addresses(entry), names)

    def is_lookup_selected(self, lookup: Lookup) -> bool:
        """A lookup also has the stream, address and ports of the connection that waited for it."""
        used_by = lookup.used_by
        if self._query.streams and (used_by is None or used_by.stream not in self._query.streams):
            return False
        addresses = [lookup.client, lookup.resolver, *([used_by.server_address] if used_by else [])]
        is_port_selected = self._match_ports(DNS_PORT, *(used_by.ports if used_by else ()))
        return is_port_selected and self._match_hosts(addresses, [lookup.name] if lookup.name else [])

    def _match_ports(self, *ports: int) -> bool:
        included, excluded = self._query.ports, self._query.excluded_ports
        is_included = not included or any(port in included for port in ports)
        return is_included and not (excluded and any(port in excluded for port in ports))

    def _match_hosts(self, addresses: Sequence[bytes], names: Sequence[str]) -> bool:
        is_included = not self._query.hosts or any(_match_host(host, addresses, names) for host in self._query.hosts)
        return is_included and not any(_match_host(host, addresses, names) for host in self._query.excluded_hosts)

    def _list_names(self, result: ConnectionResult) -> list[str]:
        """A connection without a name, such as a failed connect, inherits the latest name of its service."""
        endpoint = result.get_endpoint(result.server)
        if name := get_server_name(result):
            if len(self._service_names) >= MAX_NAMED_SERVICES:
                self._service_names.clear()
            self._service_names[endpoint] = name
        return list(filter(None, (self._service_names.get(endpoint), result.application.name)))


def pack_addresses(entry: ConnectionEntry) -> tuple[bytes, bytes]:
    first = pack_address(entry.is_ipv6, entry.first_high, entry.first_low)
    return first, pack_address(entry.is_ipv6, entry.second_high, entry.second_low)


def _match_host(host: Host, addresses: Sequence[bytes], names: Sequence[str]) -> bool:
    if isinstance(host, str):
        return any(fnmatchcase(name.removesuffix("."), host) for name in names)
    return any(ip_address(address) in host for address in addresses)
