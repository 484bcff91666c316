"""The evidence of a whole capture: immutable, picklable, bounded, and with an associative merge."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from tcpforensics.tracking.transaction_kinds import HISTOGRAM_BASE, MIN_DURATION_S

MAX_WAITS = 256  # for each cause and endpoint; the others remain in the totals
MAX_CONNECT_TIMES = 32
MAX_TRANSFERS = 128
MAX_DELAYED_CONNECTIONS = 512
TIME_PARTS = ("dns", "connect", "tls", "server", "client", "round_trips", "transfer")

type Facts = frozendict[str, int | float | str | None]


class Wait(NamedTuple):
    """One piece of evidence. Times are seconds since the epoch."""

    lost_s: float
    start: float
    end: float
    stream: int | None  # None for a DNS lookup
    frames: tuple[int, ...]
    client: str  # with its port, for TCP
    side: str | None
    alternatives: tuple[str, ...] = ()
    affected_count: int = 1
    connection_lost_s: float = 0.0  # to this cause, in the whole connection
    share: float = 1.0  # of the connection's busy time
    facts: Facts = frozendict()  # further variables for the rules
    file: str = ""


class EvidenceGroup(NamedTuple):
    cause: str
    kind: str
    endpoint: str | None  # None stands for several
    is_failure: bool
    affected_count: int
    lost_s: float  # overlaps included
    waits: tuple[Wait, ...]  # the longest, longest first


class ServiceSummary(NamedTuple):
    """All connections to one endpoint, or all lookups at one resolver."""

    endpoint: str | None  # None stands for those beyond the limit on services
    name: str | None = None
    protocol: str | None = None
    connection_count: int = 0
    request_count: int = 0
    failed_count: int = 0
    byte_count: int = 0
    segment_count: int = 0
    retransmitted_count: int = 0
    response_times: frozendict[int, int] = frozendict()  # a histogram
    max_response_s: float = 0.0
    seconds: tuple[float, ...] = (0.0,) * len(TIME_PARTS)
    min_rtt_s: float | None = None
    is_captured_at_server: bool = False
    connect_times: tuple[float, ...] = ()  # of the first connects that succeeded
    start: float = 0.0
    end: float = 0.0
    single_request_count: int = 0  # connections that carried one small request
    single_request_setup_s: float = 0.0
    single_request_frame: int = 0
    client_host: str | None = None  # if there is only one
    server_system: str | None = None

    def get_percentile(self, share: float) -> float | None:
        """Return the response time in seconds that `share` of the answered requests did not exceed."""
        remaining = share * sum(self.response_times.values())
        for bucket, count in sorted(self.response_times.items()):
            if (remaining := remaining - count) <= 0:
                return min(self.max_response_s, MIN_DURATION_S * HISTOGRAM_BASE**bucket)
        return None


class QueueSample(NamedTuple):
    """A connection whose RTT may include a standing queue."""

    endpoint: str
    client: str
    stream: int
    frame: int
    start: float
    end: float
    byte_count: int
    is_upload: bool
    min_rtt_s: float
    mean_rtt_s: float
    exchange_count: int
    steady_rate: float  # of a link that it fills, in bytes a second; 0 if it fills none
    peak_rate: float
    file: str = ""


class CaptureEvidence(NamedTuple):
    services: tuple[ServiceSummary, ...] = ()
    groups: tuple[EvidenceGroup, ...] = ()
    transfers: tuple[QueueSample, ...] = ()
    delayed_connections: tuple[QueueSample, ...] = ()

    def merge(self, other: CaptureEvidence) -> CaptureEvidence:
        return build_evidence(
            self.services + other.services,
            self.groups + other.groups,
            self.transfers + other.transfers,
            self.delayed_connections + other.delayed_connections,
        )


def build_evidence(
    services: Iterable[ServiceSummary],
    groups: Iterable[EvidenceGroup],
    transfers: Iterable[QueueSample],
    delayed_connections: Iterable[QueueSample],
) -> CaptureEvidence:
    """Merge equal keys, and bring everything into a canonical order."""
    return CaptureEvidence(
        tuple(map(merge_services, group_by(services, lambda service: service.endpoint or ""))),
        tuple(map(merge_groups, group_by(groups, lambda group: (group.cause, group.kind, group.endpoint or "")))),
        tuple(select_transfers(transfers)),
        tuple(select_delayed_connections(delayed_connections)),
    )


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the items of each key, in the order of the keys."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return [groups[key] for key in sorted(groups)]  # type: ignore[type-var]


def select_waits(waits: Iterable[Wait]) -> list[Wait]:
    return sorted(waits, key=lambda wait: (-wait.lost_s, wait.start, wait.file, wait.frames))[:MAX_WAITS]


def select_transfers(samples: Iterable[QueueSample]) -> list[QueueSample]:
    return sorted(samples, key=lambda sample: (-sample.byte_count, sample))[:MAX_TRANSFERS]


def select_delayed_connections(samples: Iterable[QueueSample]) -> list[QueueSample]:
    ranked = sorted(samples, key=lambda sample: (-sample.exchange_count * sample.mean_rtt_s, sample))
    return ranked[:MAX_DELAYED_CONNECTIONS]


def merge_groups(groups: Sequence[EvidenceGroup]) -> EvidenceGroup:
    """The result has the cause and kind of the first."""
    first = groups[0]
    if len(groups) == 1:
        return first
    return first._replace(
        endpoint=_get_common(group.endpoint for group in groups),
        is_failure=any(group.is_failure for group in groups),
        affected_count=sum(group.affected_count for group in groups),
        lost_s=sum(group.lost_s for group in groups),
        waits=tuple(select_waits(chain.from_iterable(group.waits for group in groups))),
    )


def merge_services(services: Sequence[ServiceSummary]) -> ServiceSummary:
    if len(services) == 1:
        return services[0]
    response_times: Counter[int] = Counter()
    for service in services:
        response_times.update(service.response_times)
    columns = ServiceSummary(*zip(*services, strict=True))._asdict()  # type: ignore[arg-type]
    fields: dict[str, Any] = {name: sum(columns[name]) for name in (*_COUNT_FIELDS, "single_request_setup_s")}
    fields |= {name: min(filter(None, columns[name]), default=None) for name in ("name", "protocol", "server_system")}
    return ServiceSummary(
        **fields,
        endpoint=_get_common(columns["endpoint"]),
        response_times=frozendict(response_times),
        max_response_s=max(columns["max_response_s"]),
        seconds=tuple(map(sum, zip(*columns["seconds"], strict=True))),
        min_rtt_s=min((rtt for rtt in columns["min_rtt_s"] if rtt is not None), default=None),
        is_captured_at_server=any(columns["is_captured_at_server"]),
        connect_times=tuple(sorted(chain.from_iterable(columns["connect_times"]))[:MAX_CONNECT_TIMES]),
        start=min(columns["start"]),
        end=max(columns["end"]),
        single_request_frame=min(filter(None, columns["single_request_frame"]), default=0),
        client_host=_get_common(columns["client_host"]),
    )


def compute_lost_time(group: EvidenceGroup) -> float:
    """Return `group.lost_s` with overlaps counted once. A wait's loss is spread evenly over its extent."""
    waits = [wait for wait in group.waits if wait.end > wait.start and wait.lost_s > 0]
    if len(waits) < 2:
        return group.lost_s
    edges = sorted((time, index) for index, wait in enumerate(waits) for time in (wait.start, wait.end))
    densities: dict[int, float] = {}
    union_s = previous = 0.0
    for time, index in edges:
        union_s += (time - previous) * max(densities.values(), default=0.0)
        if densities.pop(index, None) is None:
            densities[index] = waits[index].lost_s / (waits[index].end - waits[index].start)
        previous = time
    return group.lost_s * min(1.0, union_s / sum(wait.lost_s for wait in waits))


def remove_waits(group: EvidenceGroup, is_explained: Callable[[Wait], bool]) -> EvidenceGroup | None:
    """Return `group` without the waits that another cause explains. Those not sampled go in proportion."""
    waits = tuple(wait for wait in group.waits if not is_explained(wait))
    if len(waits) == len(group.waits):
        return group
    if not waits:
        return None
    count_share = sum(wait.affected_count for wait in waits) / sum(wait.affected_count for wait in group.waits)
    lost_share = sum(wait.lost_s for wait in waits) / (sum(wait.lost_s for wait in group.waits) or 1)
    count = round(group.affected_count * count_share)
    return group._replace(waits=waits, affected_count=count, lost_s=group.lost_s * lost_share)


def build_group(cause: str, kind: str, endpoint: str | None, waits: Sequence[Wait]) -> EvidenceGroup:
    count, lost_s = sum(wait.affected_count for wait in waits), sum(wait.lost_s for wait in waits)
    return EvidenceGroup(cause, kind, endpoint, False, count, lost_s, tuple(select_waits(waits)))


def get_host(endpoint: str | None) -> str | None:
    return endpoint and endpoint.rpartition(":")[0].strip("[]")


def get_port(endpoint: str | None) -> int | None:
    return int(endpoint.rpartition(":")[2]) if endpoint else None


def _get_common(values: Iterable[str | None]) -> str | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


_COUNT_FIELDS = (
    "connection_count", "request_count", "failed_count", "byte_count", "segment_count", "retransmitted_count",
    "single_request_count",
)  # fmt: skip
