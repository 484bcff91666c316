"""Turns DNS lookups into evidence."""

from ipaddress import ip_address

from tcpforensics.analysis.flow.flow_result import format_endpoint
from tcpforensics.conclusions.capture_evidence import Wait
from tcpforensics.conclusions.evidence_collector import EvidenceCollector
from tcpforensics.conclusions.service_counters import round_time
from tcpforensics.protocols.dns import NAME_ERROR, NO_ERROR, get_response_code_name
from tcpforensics.protocols.message_types import DNS_PORT
from tcpforensics.tracking.lookups import Lookup
from tcpforensics.tracking.transaction import get_bucket
from tcpforensics.tracking.transaction_kinds import MIN_WAIT_S

MIN_UNANSWERED_S = 1.0  # a lone query in a file has no duration: its response may just not be captured
# Systems probe for these names unasked, and expect them not to exist.
DISCOVERY_LABELS = ("wpad", "isatap", "teredo")


def add_lookup(collector: EvidenceCollector, origin: float, lookup: Lookup) -> None:
    """`origin` is the epoch time of the capture's first frame."""
    endpoint, duration = (
        format_endpoint(str(ip_address(lookup.resolver)), DNS_PORT),
        round_time(lookup.end - lookup.start),
    )
    kind = _classify_lookup(lookup, duration)
    is_failure = kind in ("unanswered", "no_such_name", "server_failure")
    service = collector.add_service(endpoint, endpoint, is_failure)
    service.protocol = "DNS"
    service.request_count += 1
    service.failed_count += is_failure
    service.dns_s += duration
    service.extend_period(origin + lookup.start, origin + lookup.end)
    if lookup.response_frame:
        bucket = get_bucket(duration)
        service.response_times[bucket] = service.response_times.get(bucket, 0) + 1
        service.max_response_s = max(service.max_response_s, duration)
    if kind is None:
        return
    group = service.get_group("slow_dns", kind)
    group.is_failure |= is_failure
    group.affected_count += 1
    group.lost_s += duration
    code = None if lookup.response_code is None else get_response_code_name(lookup.response_code)
    facts = frozendict(detail=code, lookup_name=lookup.name, retry_count=lookup.retry_count)
    frames = tuple(filter(None, (lookup.frame, lookup.response_frame)))
    alternatives = ("a path that drops the queries",) if kind == "unanswered" or lookup.retry_count else ()
    start, end, client = origin + lookup.start, origin + lookup.end, format_endpoint(str(ip_address(lookup.client)), 0)
    group.add_wait(
        Wait(
            duration,
            start,
            end,
            None,
            frames,
            client,
            "resolver",
            alternatives,
            1,
            duration,
            1.0,
            facts,
            collector.file,
        )
    )


def _classify_lookup(lookup: Lookup, duration: float) -> str | None:
    if lookup.response_code is None:
        return "unanswered" if lookup.retry_count or duration >= MIN_UNANSWERED_S else None
    if lookup.response_code == NAME_ERROR:
        label, _, domain = (lookup.name or "").partition(".")
        return None if lookup.is_superseded or label in DISCOVERY_LABELS or (label and not domain) else "no_such_name"
    if lookup.response_code != NO_ERROR:
        return None if lookup.is_superseded else "server_failure"
    if duration < MIN_WAIT_S:
        return None
    return "slow" if lookup.is_used else "slow_unused"
