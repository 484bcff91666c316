"""Where the time went: the services' time with work outstanding, and the stalls that the evidence shows."""

from collections.abc import Iterable

from tcpforensics.conclusions.capture_evidence import TIME_PARTS, EvidenceGroup, ServiceSummary

STALL_CAUSES = frozenset(("timeouts", "mtu_black_hole", "idle_connection_dropped", "ignored_by_host"))
CONNECT_CAUSES = frozenset(("connection_failed", "rejected_by_icmp", "stale_connection"))


def sum_time_parts(services: Iterable[ServiceSummary], groups: Iterable[EvidenceGroup]) -> dict[str, float]:
    """Return the seconds of each of `TIME_PARTS`, and of "stalls", summed over connections."""
    seconds = dict.fromkeys((*TIME_PARTS, "stalls"), 0.0)
    for service in services:
        for part, value in zip(TIME_PARTS, service.seconds, strict=True):
            seconds[part] += value
    for group in groups:
        if group.cause in CONNECT_CAUSES and group.is_failure:  # `connect` holds only completed handshakes
            seconds["connect"] += group.lost_s
        elif group.cause in STALL_CAUSES:
            seconds["stalls"] += group.lost_s
            # A stall that ended lies within a request's duration, and must not count twice.
            remaining = 0.0 if group.is_failure else group.lost_s
            for part in sorted(("round_trips", "transfer"), key=seconds.__getitem__, reverse=True):
                moved = min(remaining, seconds[part])
                seconds[part] -= moved
                remaining -= moved
    return seconds
