"""Groups DNS messages into lookups, and links each lookup to the connection that waited for it."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tcpforensics.protocols.dns import NAME_ERROR, NO_ERROR, DnsMessage, parse_dns

MAX_RETRY_INTERVAL_S = 6.0  # glibc's default timeout is 5 s; a later query starts a new lookup
MAX_CONNECT_DELAY_S = 1.0  # from the response to a SYN that was waiting for it
MAX_UNNAMED_CONNECT_DELAY_S = 0.1  # the same, where the snap length cut the addresses
MAX_PARALLEL_QUERY_DELAY_S = 0.05  # between the A and AAAA queries of one lookup
MAX_RECENT_FAILURES = 64
MAX_OPEN_LOOKUPS = 20_000
MAX_ADDRESSES = 100_000


class WaitingConnection(NamedTuple):
    stream: int
    server_address: bytes
    ports: tuple[int, int]


@dataclass(slots=True)
class Lookup:
    """All queries of one client for one name, to any resolver, until it has an answer or gives up."""

    client: bytes
    name: str | None
    resolver: bytes  # the one asked first
    start: float
    frame: int
    last_query_time: float = 0.0
    end: float = 0.0  # of the latest response, or else query
    response_frame: int = 0
    response_code: int | None = None  # None without a response
    has_addresses: bool = False
    is_used: bool = False  # a connection followed at once
    used_by: WaitingConnection | None = None  # that connection, for filters
    is_superseded: bool = False  # it failed, and the next name of the search list was found
    retry_count: int = 0
    pending_ids: set[int] = field(default_factory=set)

    @property
    def is_complete(self) -> bool:
        return self.is_used or (not self.pending_ids and self.response_code in (NO_ERROR, NAME_ERROR))


class LookupTracker:
    """Passes each lookup to `on_finished` once no packet can change it."""

    def __init__(self) -> None:
        self.on_finished: Callable[[Lookup], None] | None = None
        self.open: OrderedDict[tuple[bytes, str | None], Lookup] = OrderedDict()  # oldest first
        self.by_address: dict[bytes, Lookup] = {}
        self._latest_unnamed: Lookup | None = None
        self._recent_failures: deque[Lookup] = deque(maxlen=MAX_RECENT_FAILURES)

    def on_message(self, payload: bytes, src: bytes, dst: bytes, frame: int, time: float) -> None:
        message = parse_dns(payload)
        if message is None or not message.asks_for_address:
            return
        self._expire_lookups(time)
        if not message.is_response:
            self._on_query(message, src, dst, frame, time)
        elif (lookup := self.open.get((dst, message.name))) and message.identifier in lookup.pending_ids:
            self._on_response(lookup, message, frame, time)

    def on_connect(self, stream: int, address: bytes, ports: tuple[int, int], time: float) -> tuple[str | None, float]:
        """Return the name of `address`, and the duration of the lookup that this connect waited for, or 0."""
        lookup = self.by_address.get(address)
        name, max_delay = (lookup.name, MAX_CONNECT_DELAY_S) if lookup else (None, MAX_UNNAMED_CONNECT_DELAY_S)
        lookup = lookup or self._latest_unnamed
        if lookup is None or lookup.is_used:
            return name, 0.0
        if lookup.pending_ids and lookup.retry_count and time - lookup.last_query_time <= MAX_RETRY_INTERVAL_S:
            lookup.end = time  # the client waited for its other query until it timed out
        elif time - lookup.end > max_delay:
            return name, 0.0
        lookup.is_used, lookup.used_by = True, WaitingConnection(stream, address, ports)
        return name, lookup.end - lookup.start

    def finish_lookups(self) -> None:
        for key in list(self.open):
            self._finish_lookup(key)

    def _on_query(self, message: DnsMessage, client: bytes, resolver: bytes, frame: int, time: float) -> None:
        key = client, message.name
        lookup = self.open.get(key)
        if lookup and time - lookup.last_query_time > MAX_PARALLEL_QUERY_DELAY_S:
            if lookup.is_complete or time - lookup.last_query_time > MAX_RETRY_INTERVAL_S:
                self._finish_lookup(key)
            else:
                lookup.retry_count += 1
        if key not in self.open:
            self.open[key] = Lookup(client, message.name, resolver, time, frame)
        lookup = self.open[key]
        lookup.pending_ids.add(message.identifier)
        lookup.last_query_time = lookup.end = time

    def _on_response(self, lookup: Lookup, message: DnsMessage, frame: int, time: float) -> None:
        lookup.pending_ids.remove(message.identifier)
        if lookup.is_used or message.is_truncated:
            return
        lookup.end, lookup.response_frame = time, frame
        if not lookup.has_addresses:
            lookup.response_code = message.response_code
            lookup.has_addresses = message.response_code == NO_ERROR and message.answer_count > 0
        if lookup.has_addresses:
            self._link_search_list(lookup)
        elif message.response_code != NO_ERROR:
            self._recent_failures.append(lookup)
        if message.answer_count > 0 and not message.addresses:
            self._latest_unnamed = lookup
        if len(self.by_address) >= MAX_ADDRESSES:
            self.by_address.clear()
        self.by_address |= dict.fromkeys(message.addresses, lookup)

    def _link_search_list(self, lookup: Lookup) -> None:
        """A resolver library tries the name in each search domain in turn, so the lookup began with the first."""
        label = (lookup.name or "").partition(".")[0]
        for failed in reversed(self._recent_failures):
            is_same_name = failed.client == lookup.client and (failed.name or "").partition(".")[0] == label
            if (
                is_same_name
                and not failed.is_superseded
                and 0 <= lookup.start - failed.end <= MAX_PARALLEL_QUERY_DELAY_S
            ):
                failed.is_superseded, lookup.start, lookup.frame = True, failed.start, failed.frame

    def _expire_lookups(self, time: float) -> None:
        while self.open:
            key, oldest = next(iter(self.open.items()))
            if time - oldest.end <= MAX_RETRY_INTERVAL_S and len(self.open) < MAX_OPEN_LOOKUPS:
                return
            self._finish_lookup(key)

    def _finish_lookup(self, key: tuple[bytes, str | None]) -> None:
        lookup = self.open.pop(key)
        if self.on_finished:
            self.on_finished(lookup)
