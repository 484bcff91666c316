"""Retains the flows that the conclusions may cite, since the conclusions are drawn only after the scan."""

from heapq import heappush, heappushpop

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.conclusions.service_counters import round_time

MAX_FIRST_CONNECTIONS, MAX_FIRST_PACKETS = 500, 200_000  # up to these, every connection is retained
MAX_GROUPS = 256  # of one cause and kind at one endpoint; the others compete within their cause
CONNECTIONS_PER_GROUP = 5
MAX_BUSIEST_CONNECTIONS = 25  # a cause that spans connections, such as a shared queue, cites these

type ConnectionHeap = list[tuple[float, float, int, ConnectionResult]]  # (score, negated start, stream, connection)


class ConnectionRetainer:
    def __init__(self) -> None:
        self._first: list[ConnectionResult] = []
        self._first_packet_count = 0
        self._busiest: ConnectionHeap = []
        self._groups: dict[tuple[str, ...], ConnectionHeap] = {}

    def add_connection(self, result: ConnectionResult) -> None:
        packet_count = self._first_packet_count + result.client.counters.packets + result.server.counters.packets
        if len(self._first) < MAX_FIRST_CONNECTIONS and packet_count <= MAX_FIRST_PACKETS:
            self._first.append(result)
            self._first_packet_count = packet_count
        _push_connection(self._busiest, MAX_BUSIEST_CONNECTIONS, result.busy_s, result)
        longest: dict[tuple[str, ...], float] = {}
        for evidence in result.evidence:
            key: tuple[str, ...] = evidence.cause, evidence.kind, result.get_endpoint(result.server)
            key = key if key in self._groups or len(self._groups) < MAX_GROUPS else key[:2]
            longest[key] = max(longest.get(key, 0.0), round_time(evidence.lost_s))
        for key, lost_s in longest.items():
            _push_connection(self._groups.setdefault(key, []), CONNECTIONS_PER_GROUP, lost_s, result)

    def get_connections(self) -> dict[int, ConnectionResult]:
        """Return the retained connections by stream."""
        ranked = (entry[-1] for heap in (self._busiest, *self._groups.values()) for entry in heap)
        return {result.connection.stream: result for result in (*self._first, *ranked)}


def _push_connection(heap: ConnectionHeap, max_size: int, score: float, result: ConnectionResult) -> None:
    (heappush if len(heap) < max_size else heappushpop)(heap, (score, -result.start, result.connection.stream, result))
