"""Causes that only several connects show: a fallback, a full listen queue, a host that ignores some SYNs, no reuse."""

from collections.abc import Iterator, Mapping, Sequence

from tcpforensics.conclusions.capture_evidence import (
    TIME_PARTS,
    EvidenceGroup,
    ServiceSummary,
    Wait,
    build_group,
    compute_lost_time,
    get_port,
    merge_groups,
    remove_waits,
)

type Services = Mapping[str | None, ServiceSummary]

FAILED_CONNECTS = frozenset((
    ("connection_failed", "unanswered"), ("connection_failed", "refused"), ("rejected_by_icmp", "connect"),
))  # fmt: skip
LISTEN_QUEUE_SYMPTOMS = frozenset((
    ("slow_connect", "syn_lost"), ("slow_connect", "syn_ack_lost"), ("timeouts", "first_data"),
    ("connection_failed", "unanswered"),
))  # fmt: skip
FALLBACK_SLACK_S = 1.0  # beyond the time at which the next SYN would have been due
MIN_QUEUED_CONNECTS = 4
MIN_QUEUE_CONCURRENCY = 1.5  # connects waiting at once, on average; loss hits them at unrelated times
MAX_QUEUE_LOSS_SHARE = 0.25  # timeouts of established connections, against the connects' waits
MIN_UNREUSED_CONNECTIONS = 10
MIN_UNREUSED_SHARE = 0.8


def link_fallbacks(groups: Sequence[EvidenceGroup], services: Services) -> Iterator[EvidenceGroup]:
    """A failed connect that the client followed with one to another address of the service only cost time."""
    by_port: dict[int | None, list[ServiceSummary]] = {}
    for service in services.values():
        if service.endpoint and service.connect_times:
            by_port.setdefault(get_port(service.endpoint), []).append(service)
    for group in groups:
        if (group.cause, group.kind) not in FAILED_CONNECTS or not group.endpoint:
            yield group
            continue
        others = [
            other
            for other in by_port.get(get_port(group.endpoint), ())
            if _is_alternative(services[group.endpoint], other)
        ]
        fallbacks = {wait: fallback for wait in group.waits if (fallback := _find_fallback(wait, others))}
        if fallbacks:
            yield build_group("slow_connect", "fallback", group.endpoint, list(fallbacks.values()))
        if remainder := remove_waits(group, fallbacks.__contains__):
            yield remainder


def link_listen_queue(groups: Sequence[EvidenceGroup], service: ServiceSummary) -> Sequence[EvidenceGroup]:
    """Reinterpret the evidence of one endpoint that accepts some connects and ignores others."""
    symptoms = [group for group in groups if (group.cause, group.kind) in LISTEN_QUEUE_SYMPTOMS]
    if not symptoms or not service.connect_times:
        return groups
    others = [group for group in groups if group not in symptoms]
    merged = merge_groups(symptoms)
    loss_s = sum(group.lost_s for group in others if group.cause in ("timeouts", "packet_loss"))
    is_concurrent = merged.lost_s >= MIN_QUEUE_CONCURRENCY * compute_lost_time(merged) > 0
    has_recovered = any(not group.is_failure for group in symptoms)
    if (
        merged.affected_count >= MIN_QUEUED_CONNECTS
        and is_concurrent
        and has_recovered
        and loss_s <= MAX_QUEUE_LOSS_SHARE * merged.lost_s
    ):
        alternatives = () if service.is_captured_at_server else ("a burst of loss on the path",)
        # Connections that wait in the queue look like slow answers, or like segments that the host ignores.
        queued = [group for group in others if group.cause in ("slow_answer", "ignored_by_host")]
        overflow = _relabel_group(merged, "accept_queue", "overflow", alternatives)
        return [overflow._replace(is_failure=False), *(group for group in others if group not in queued)]
    if not service.is_captured_at_server:
        return groups
    return [
        _relabel_group(group, "ignored_by_host", "syn", ("a full listen queue",))
        if group.kind == "unanswered"
        else group
        for group in groups
    ]


def detect_missing_reuse(service: ServiceSummary) -> EvidenceGroup | None:
    count, setup_s = service.single_request_count, service.single_request_setup_s
    if not service.client_host or count < max(MIN_UNREUSED_CONNECTIONS, MIN_UNREUSED_SHARE * service.connection_count):
        return None
    duration = service.end - service.start
    # Where connections overlap, the setup's share of their busy time is its share of the duration.
    lost_s = setup_s * (count - 1) / count * min(1.0, duration / (sum(service.seconds[: len(TIME_PARTS)]) or 1))
    client, frames = f"{service.client_host}:0", (service.single_request_frame,)
    wait = Wait(
        lost_s, service.start, service.end, None, frames, client, "client", (), count, lost_s, lost_s / (duration or 1)
    )
    return build_group("no_connection_reuse", "single_request", service.endpoint, [wait])


def _is_alternative(failed: ServiceSummary, other: ServiceSummary) -> bool:
    """Return whether `other` is another address of the same name or, without names, of the other IP version."""
    if failed.name and other.name:
        return failed.name == other.name and failed is not other
    return ("[" in (failed.endpoint or "")) != ("[" in (other.endpoint or ""))


def _find_fallback(wait: Wait, services: Sequence[ServiceSummary]) -> Wait | None:
    deadline = wait.end + wait.lost_s + 2 * FALLBACK_SLACK_S
    connects = [
        (time, service.endpoint)
        for service in services
        for time in service.connect_times
        if wait.start - FALLBACK_SLACK_S <= time <= deadline
    ]
    if not connects:
        return None
    time, endpoint = min(connects, key=lambda connect: (connect[0] < wait.start, connect[0]))
    lost_s = max(0.0, time - wait.start)
    facts = wait.facts | {"other_endpoint": endpoint}
    return wait._replace(lost_s=lost_s, connection_lost_s=lost_s, end=wait.start + lost_s, alternatives=(), facts=facts)


def _relabel_group(group: EvidenceGroup, cause: str, kind: str, alternatives: tuple[str, ...]) -> EvidenceGroup:
    waits = tuple(wait._replace(side="server", alternatives=alternatives) for wait in group.waits)
    return group._replace(cause=cause, kind=kind, waits=waits)
