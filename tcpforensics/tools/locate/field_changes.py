"""Header fields of a connection that changed between the two capture points."""

from collections.abc import Iterator

from msgspec import Struct, field

from tcpforensics.capture.serial_numbers import MASK32
from tcpforensics.tools.locate.connection_match import ConnectionMatch
from tcpforensics.tools.locate.header_changes import HeaderChanges
from tcpforensics.tools.locate.one_way_transit import OneWayTransit


class FieldChange(Struct, frozen=True):
    name: str = field(name="field")
    role: str = field(name="of")  # "sender" or "receiver": the endpoint whose packets changed
    before: int | bool | str | None = field(name="before")  # both None if the field varies per packet
    after: int | bool | str | None = field(name="after")


class MatchedDirection(Struct):
    match: ConnectionMatch
    transit: OneWayTransit
    headers: HeaderChanges

    def iter_changes(self, role: str) -> Iterator[FieldChange]:
        first, second, headers = self.match.first, self.match.second, self.headers
        before, after = (first, second) if self.transit.is_forward else (second, first)
        if before.host != after.host:
            yield FieldChange("address", role, before.host, after.host)
        if before.port != after.port:
            yield FieldChange("port", role, before.port, after.port)
        if first.packets and second.packets and (second.isn - first.isn - self.match.seq_offset) & MASK32:
            yield FieldChange("sequence_numbers", role, None, None)
        if before.syn_options and after.syn_options and before.syn_options != after.syn_options:
            for name, value in before.syn_options.items():
                if after.syn_options.get(name, value) != value:
                    yield FieldChange(name, role, value, after.syn_options[name])
        for name, counter in (("ip_id", headers.ip_id), ("tsval", headers.tsval), ("ecn_bits", headers.ecn_bits)):
            if counter.is_rewritten():
                yield FieldChange(name, role, None, None)
