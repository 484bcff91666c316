"""Selects the top N of a stream of flows."""

import heapq
from collections.abc import Callable
from typing import Protocol


class Rankable(Protocol):
    bytes: int

    @property
    def id(self) -> int: ...


class TopN[F: Rankable, Item]:
    """Holds `factory(flow)` for the `count` flows with the highest scores. The earlier flow wins a tie."""

    def __init__(self, count: int, factory: Callable[[F], Item]) -> None:
        self._count, self._factory = count, factory
        self._heap: list[tuple[float, int, Item]] = []

    def add_candidate(self, flow: F, score: float) -> None:
        """Insert `flow` if `score` is among the top N; only then is `factory` called."""
        if len(self._heap) < self._count:
            heapq.heappush(self._heap, (score, -flow.id, self._factory(flow)))
        elif (score, -flow.id) > self._heap[0][:2]:
            heapq.heapreplace(self._heap, (score, -flow.id, self._factory(flow)))

    def get_items_by_id(self) -> dict[int, Item]:
        """Return the items by flow ID, highest score first."""
        return {-negated_id: item for _, negated_id, item in sorted(self._heap, reverse=True)}


class LargestFlows[F: Rankable](TopN[F, F]):
    def __init__(self, count: int) -> None:
        super().__init__(count, lambda flow: flow)

    def add(self, flow: F) -> None:
        self.add_candidate(flow, flow.bytes)

    def get_flows(self) -> list[F]:
        """Return the flows, largest first."""
        return list(self.get_items_by_id().values())
