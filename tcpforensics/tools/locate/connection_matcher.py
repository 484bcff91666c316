"""Matches connections between two captures, tolerating header rewriting by a NAT or firewall."""

from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np

from tcpforensics.analysis.flow_ids import get_reverse_id, is_second_direction
from tcpforensics.tools.locate import match_keys
from tcpforensics.tools.locate.connection_match import ConnectionMatch
from tcpforensics.tools.locate.indexed_capture import EndpointRecord, IndexedCapture
from tcpforensics.tools.locate.match_keys import Array, SampleColumns, hash_columns, select_rows

BY_SEQUENCE, BY_TIMESTAMPS, BY_IP_IDS, BY_SIGNATURE = "sequence_numbers", "timestamps", "ip_ids", "shape"
WEAK_EVIDENCE = (BY_IP_IDS, BY_SIGNATURE)  # can match by chance, so timing must confirm the match
MIN_IP_ID_MATCHES = 4  # per seq offset, without a SYN: 16-bit IDs often collide, but rarely at one offset

type KeyFunction = Callable[[SampleColumns], Array]  # one key per packet; 0 means no key
type SignatureFunction = Callable[[EndpointRecord, EndpointRecord], Hashable]  # (server, client)


def _hash_raw_headers(rows: SampleColumns) -> Array:
    return hash_columns(rows["raw_seq"], rows["raw_ack"], rows["ports"], rows["hosts"])


def _hash_timestamps(rows: SampleColumns) -> Array:
    return np.where(rows["tsval"] > 0, hash_columns(rows["tsval"], rows["tsecr"]), np.uint64(0))


PACKET_KEYS: tuple[tuple[str, KeyFunction], ...] = (
    (BY_SEQUENCE, _hash_raw_headers),
    (BY_SEQUENCE, lambda rows: hash_columns(rows["raw_seq"], rows["raw_ack"], rows["ports"])),
    (BY_SEQUENCE, lambda rows: hash_columns(rows["raw_seq"], rows["raw_ack"])),
    (BY_TIMESTAMPS, lambda rows: _hash_timestamps(rows) * (rows["ports"] | np.uint64(1))),
    (BY_TIMESTAMPS, _hash_timestamps),
    (BY_IP_IDS, lambda rows: hash_columns(rows["ip_id"], rows["length"], rows["ports"]) * (rows["ip_id"] > 0)),
    (BY_IP_IDS, lambda r: hash_columns(r["ip_id"], r["dst_port"]) * ((r["ip_id"] > 0) & (r["seq"] == 0))),
)
# Fallback if every packet key is rewritten: match connections whose handshake is in both captures by signature.
SIGNATURES: tuple[SignatureFunction, ...] = (
    lambda server, client: (server.host, server.port, client.host, client.port),
    lambda server, client: (server.port, client.port),
    lambda server, client: (server.bytes, client.bytes, server.host, server.port),
    lambda server, client: (server.bytes, client.bytes),
    lambda server, client: (server.host, server.port),
)


def match_connections(first: IndexedCapture, second: IndexedCapture) -> list[ConnectionMatch]:
    """Apply the match keys from strongest to weakest, each to the connections still unmatched."""
    matcher = ConnectionMatcher(first, second)
    unmatched = matcher.unmatched_a, matcher.unmatched_b
    # SYNs alone match most connections, at a fraction of the cost.
    syns_a, syns_b = (match_keys.sample_segments(ends, syns_only=True) for ends in unmatched)
    matcher.match_by_key(syns_a, syns_b, _hash_raw_headers, BY_SEQUENCE)
    if not all(unmatched):
        return matcher.matches
    samples = match_keys.sample_segments(matcher.unmatched_a), match_keys.sample_segments(matcher.unmatched_b)
    for evidence, key in PACKET_KEYS:
        if evidence in WEAK_EVIDENCE and any(match.evidence == BY_SEQUENCE for match in matcher.matches):
            return matcher.matches  # this path preserves sequence numbers, so the rest is unrelated traffic
        matcher.match_by_key(*samples, key, evidence)
    for get_signature in SIGNATURES:
        matcher.match_by_signature(get_signature)
    return matcher.matches


class ConnectionMatcher:
    """The matches found so far, and each capture's unmatched endpoints by flow id."""

    def __init__(self, first: IndexedCapture, second: IndexedCapture) -> None:
        self.matches: list[ConnectionMatch] = []
        self.unmatched_a, self.unmatched_b = dict(first.endpoints), dict(second.endpoints)

    def match_by_key(self, rows_a: SampleColumns, rows_b: SampleColumns, key: KeyFunction, evidence: str) -> None:
        """Count each `key` value that is unique in both captures toward its flow pair and sequence offsets."""
        rows_a, rows_b = _compute_keys(rows_a, key, self.unmatched_a), _compute_keys(rows_b, key, self.unmatched_b)
        rows_a, rows_b = match_keys.join_on_unique_keys(rows_a, rows_b)
        candidates = (rows_a["flow"], rows_b["flow"], rows_a["seq"] - rows_b["seq"], rows_a["ack"] - rows_b["ack"])
        has_ack = rows_a["ack"] != 0
        _, indices, counts = np.unique(hash_columns(*candidates, has_ack), return_index=True, return_counts=True)
        if evidence == BY_IP_IDS:
            flow_totals = np.bincount(rows_a["flow"])[rows_a["flow"][indices]]
            is_significant = (rows_a["seq"][indices] == 0) | (counts >= np.maximum(MIN_IP_ID_MATCHES, flow_totals / 2))
            indices, counts = indices[is_significant], counts[is_significant]
        ranked = indices[np.lexsort((-counts, ~has_ack[indices]))]
        for flow_a, flow_b, seq_offset, ack_offset in np.column_stack(candidates)[ranked].tolist():
            if flow_a in self.unmatched_a and flow_b in self.unmatched_b:
                self._add_match(flow_a, flow_b, seq_offset, ack_offset, evidence)

    def match_by_signature(self, get_signature: SignatureFunction) -> None:
        flows_b = _index_by_signature(self.unmatched_b, get_signature)
        for signature, flow_a in _index_by_signature(self.unmatched_a, get_signature).items():
            if signature in flows_b:
                self._add_match(flow_a, flows_b[signature], 0, 0, BY_SIGNATURE)

    def _add_match(self, flow_a: int, flow_b: int, seq_offset: int, ack_offset: int, evidence: str) -> None:
        first, first_peer = self.unmatched_a.pop(flow_a), self.unmatched_a.pop(get_reverse_id(flow_a))
        second, second_peer = self.unmatched_b.pop(flow_b), self.unmatched_b.pop(get_reverse_id(flow_b))
        if evidence != BY_SEQUENCE:  # the offset is 0 if both captures are relative to the SYN
            seq_offset = 0 if first.syn_options and second.syn_options else seq_offset
            ack_offset = 0 if first_peer.syn_options and second_peer.syn_options else ack_offset
        self.matches.append(ConnectionMatch(first, first_peer, second, second_peer, seq_offset, ack_offset, evidence))


def _compute_keys(samples: SampleColumns, key: KeyFunction, unmatched: dict[int, EndpointRecord]) -> SampleColumns:
    """Return the first packet with each `key` value in each flow of `unmatched`."""
    rows = select_rows(samples, np.flatnonzero(np.isin(samples["flow"], list(unmatched))))
    rows["key"] = key(rows)
    _, first_indices = np.unique(hash_columns(rows["key"], rows["flow"]), return_index=True)
    return select_rows(rows, first_indices[rows["key"][first_indices] != 0])


def _index_by_signature(endpoints: dict[int, EndpointRecord], get_signature: SignatureFunction) -> dict[Hashable, int]:
    """Map each unique signature to its server flow id. The endpoint seen second sent the SYN-ACK."""
    pairs = [(end, endpoints[get_reverse_id(i)]) for i, end in endpoints.items() if is_second_direction(i)]
    signatures = {a.id: get_signature(a, b) for a, b in pairs if a.syn_options and b.syn_options}
    counts = Counter(signatures.values())
    return {signature: flow for flow, signature in signatures.items() if counts[signature] == 1}
