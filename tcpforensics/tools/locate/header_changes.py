# cython: language_level=3
"""Compares the headers of matched packets."""

from tcpforensics.capture.flags import ABSENT, ECN_CE
from tcpforensics.common.native import Native
from tcpforensics.common.quantiles import QuantileBuffer
from tcpforensics.tools.locate.one_way_transit import OneWayTransit

MIN_REWRITTEN_SHARE = 0.5  # a middlebox rewrites all packets; offload changes only a few
MIN_PRESERVED_SHARE = 0.95  # below this, the field causes more mismatches than it resolves


class FieldChangeCounter(Native):
    """Counts changes to one header field between the capture points."""

    _match_count: int
    _known_count: int  # present in both captures
    _changed_count: int

    def add(self, is_known: bool, is_changed: bool) -> None:
        self._match_count += 1
        self._known_count += is_known
        self._changed_count += is_known and is_changed

    def compare_values(self, before: int, after: int) -> None:
        self.add(before != ABSENT and after != ABSENT, before != after)

    def is_rewritten(self) -> bool:
        return self._changed_count > MIN_REWRITTEN_SHARE * self._known_count

    def is_preserved(self) -> bool:
        unchanged_count = self._known_count - self._changed_count
        return self._match_count > 0 and unchanged_count / self._match_count >= MIN_PRESERVED_SHARE


class HeaderChanges(Native):
    """Header changes in one direction. Requires a prior `measure_transit`."""

    ip_id: FieldChangeCounter
    tsval: FieldChangeCounter
    ecn_bits: FieldChangeCounter  # a change means that the bits were cleared
    ecn_marks: int
    hops: float  # median TTL decrease; NaN without matched packets

    def __init__(self, transit: OneWayTransit, ttl_deltas: QuantileBuffer) -> None:
        self.ip_id, self.tsval, self.ecn_bits = FieldChangeCounter(), FieldChangeCounter(), FieldChangeCounter()
        self._compare_headers(transit, ttl_deltas)

    def _compare_headers(self, transit: OneWayTransit, ttl_deltas: QuantileBuffer) -> None:
        matches, up, down = transit.segments, transit.get_upstream_rows(), transit.get_downstream_rows()
        ttl_deltas.clear()
        matches.reset()
        while matches.next_match():
            before = matches.first_row if transit.is_forward else matches.second_row
            after = matches.second_row if transit.is_forward else matches.first_row
            self.ip_id.compare_values(up.get_ip_id(before), down.get_ip_id(after))
            self.tsval.compare_values(up.get_tsval(before), down.get_tsval(after))
            self.ecn_bits.add(up.get_ecn(before) != 0, down.get_ecn(after) == 0)
            self.ecn_marks += down.get_ecn(after) == ECN_CE and up.get_ecn(before) != ECN_CE
            ttl_deltas.add(up.get_ttl(before) - down.get_ttl(after))
        self.hops = ttl_deltas.get_quantile(0.5)
