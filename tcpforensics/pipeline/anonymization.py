"""Anonymizes connections and lookups as they leave the tracker, so that no later layer sees a real address or name."""

from copy import deepcopy
from dataclasses import replace

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.connection.identification import get_server_name
from tcpforensics.common.anonymizer import Anonymizer
from tcpforensics.conclusions.dns_evidence import DISCOVERY_LABELS
from tcpforensics.pipeline.selector import pack_addresses
from tcpforensics.tracking.connection import Connection
from tcpforensics.tracking.connection_table import ConnectionEntry
from tcpforensics.tracking.lookups import Lookup


def anonymize_entry(entry: ConnectionEntry, anonymizer: Anonymizer) -> ConnectionEntry:
    """Return a copy of `entry` with pseudonymous addresses. The original remains the hash table's key."""
    memo = {id(entry.next): None, id(entry.reorder_buffer): None, id(entry.connection): entry.connection}
    clone = deepcopy(entry, memo)
    first, second = map(anonymizer.anonymize_address, pack_addresses(entry))
    clone.first_high, clone.first_low = _split_address(first)
    clone.second_high, clone.second_low = _split_address(second)
    return clone


def anonymize_connection(entry: ConnectionEntry, connection: Connection, anonymizer: Anonymizer) -> ConnectionEntry:
    """Replace the names and addresses in the finished `connection`, and return its anonymized entry."""
    application, name = connection.application, get_server_name(ConnectionResult(entry, connection, [], 0.0))
    application.name = name and anonymizer.anonymize_host_name(name)
    if transactions := application.transactions:
        transactions.first_request_head = None
        if transactions.tls:
            transactions.tls.client_hello = None
    if (error := application.icmp_error) and error.source:
        error.source = anonymizer.anonymize_address(error.source)
    return anonymize_entry(entry, anonymizer)


def anonymize_lookup(lookup: Lookup, anonymizer: Anonymizer) -> Lookup:
    name = lookup.name and anonymizer.anonymize_host_name(lookup.name)
    label, _, domain = (lookup.name or "").partition(".")
    if domain and label in DISCOVERY_LABELS:  # the label identifies no host, and decides the lookup's rating
        name = f"{label}.{name}"
    client, resolver = map(anonymizer.anonymize_address, (lookup.client, lookup.resolver))
    return replace(lookup, client=client, resolver=resolver, name=name, used_by=None)


def _split_address(address: bytes) -> tuple[int, int]:
    """The inverse of `pack_address`."""
    padded = address.rjust(16, b"\0")
    return int.from_bytes(padded[:8], signed=True), int.from_bytes(padded[8:], signed=True)
