"""Removes the waits that a proxy or an application server only passed on from its backend."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter

from tcpforensics.conclusions.capture_evidence import EvidenceGroup, Wait, get_host, remove_waits, select_waits

RELAYED_CAUSES = ("slow_answer", "no_answer")
BACKEND_CAUSES = (
    *RELAYED_CAUSES,
    "slow_connect",
    "connection_failed",
    "slow_dns",
    "timeouts",
    "round_trips",
    "accept_queue",
)
OPEN_ENDED_CAUSES = ("connection_failed", "slow_dns")
MIN_COVERED_SHARE = 0.6  # of the frontend's wait
RELAY_DELAY_S = 0.05  # the edges of the two waits differ by the proxy's own work and a delayed ACK
MAX_CONNECT_DELAY_S = 0.25  # the proxy may have to connect first
MAX_BACKEND_GROUPS = 64

type BackendWait = tuple[Wait, EvidenceGroup]


def link_proxies(groups: Sequence[EvidenceGroup]) -> Iterator[EvidenceGroup]:
    backends = sorted(
        (group for group in groups if group.cause in BACKEND_CAUSES), key=attrgetter("lost_s"), reverse=True
    )
    del backends[MAX_BACKEND_GROUPS:]
    if len({group.endpoint for group in backends}) < 2:
        yield from groups
        return
    waits = sorted(((wait, group) for group in backends for wait in group.waits), key=lambda item: item[0].start)
    proxies: dict[str | None, str | None] = {}
    remaining = [
        remove_waits(group, partial(_is_relayed, waits, proxies, group.endpoint))
        if group.cause in RELAYED_CAUSES and group in backends
        else group
        for group in groups
    ]
    for group in filter(None, remaining):
        if proxy := proxies.get(group.endpoint):
            named = (wait._replace(facts=wait.facts | {"other_endpoint": proxy}) for wait in group.waits)
            group = group._replace(waits=tuple(select_waits(named)))
        yield group


def _is_relayed(
    backend_waits: list[BackendWait], proxies: dict[str | None, str | None], endpoint: str | None, wait: Wait
) -> bool:
    """Return whether waits of the host behind `endpoint` fill `wait`; record it in `proxies` by their endpoints."""
    first = bisect_left(backend_waits, wait.start - RELAY_DELAY_S, key=lambda item: item[0].start)
    covered_s, backends = 0.0, []
    for index in range(first, len(backend_waits)):
        inner, group = backend_waits[index]
        backend = group.endpoint
        if inner.start > wait.end:
            break
        if backend == endpoint or inner.end > wait.end + 4 * RELAY_DELAY_S or inner.file != wait.file:
            continue
        # A proxy may connect from another of its addresses; then only the timing can link the two.
        is_same_host = get_host(inner.client) == get_host(endpoint)
        # The capture does not show when a client gave up on a connect or a lookup.
        inner_end = wait.end if group.cause in OPEN_ENDED_CAUSES and group.is_failure else inner.end
        is_nested = inner.start - wait.start < MAX_CONNECT_DELAY_S and abs(wait.end - inner_end) < RELAY_DELAY_S
        is_inner = inner.end - inner.start < wait.end - wait.start + (
            RELAY_DELAY_S if is_same_host and get_host(backend) != get_host(endpoint) else 0
        )
        if (is_same_host and is_inner) or (is_nested and is_inner and get_host(inner.client) != get_host(wait.client)):
            covered_s += inner.lost_s + inner_end - inner.end
            backends.append(backend)
    if covered_s < MIN_COVERED_SHARE * wait.lost_s:
        return False
    proxies |= dict.fromkeys(backends, endpoint)
    return True
