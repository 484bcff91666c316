"""A connection matched between two captures."""

from msgspec import Struct

from tcpforensics.tools.locate.indexed_capture import EndpointRecord
from tcpforensics.tools.locate.one_way_transit import OneWayTransit


class ConnectionMatch(Struct, frozen=True, gc=False):
    """`first` and `second` are the same endpoint in each capture; the `_peer` fields are the other endpoint."""

    first: EndpointRecord
    first_peer: EndpointRecord
    second: EndpointRecord
    second_peer: EndpointRecord
    seq_offset: int  # second capture's relative seq + seq_offset = first capture's
    ack_offset: int
    evidence: str

    def swap_endpoints(self) -> ConnectionMatch:
        endpoints = self.first_peer, self.first, self.second_peer, self.second
        return ConnectionMatch(*endpoints, self.ack_offset, self.seq_offset, self.evidence)

    def create_transits(self, rate_ratio: float) -> tuple[OneWayTransit, OneWayTransit]:
        """Return the transits from and to this endpoint. `rate_ratio` is the second clock rate / the first."""
        forward = OneWayTransit(self.first.trace, self.second.trace, self.seq_offset, self.ack_offset, rate_ratio)
        peers = self.first_peer.trace, self.second_peer.trace
        return forward, OneWayTransit(*peers, self.ack_offset, self.seq_offset, rate_ratio)
