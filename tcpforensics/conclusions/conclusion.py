"""Draws the conclusions from a capture's evidence: one for each cause and endpoint, most important first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tcpforensics.analysis.flow.flow_result import Value
from tcpforensics.common.units import format_utc_time
from tcpforensics.conclusions.capture_evidence import (
    CaptureEvidence,
    EvidenceGroup,
    ServiceSummary,
    Wait,
    compute_lost_time,
    get_host,
    get_port,
    group_by,
    merge_groups,
    merge_services,
)
from tcpforensics.conclusions.connect_links import Services, detect_missing_reuse, link_fallbacks, link_listen_queue
from tcpforensics.conclusions.proxy_links import link_proxies
from tcpforensics.conclusions.queue_links import link_queues
from tcpforensics.rule_engine.rules import SEVERITIES, Rule, RuleSet

MAX_ENDPOINTS = 4  # for each cause and kind; the others share one conclusion
MAX_SAMPLES = 10  # streams and frames
LISTED_TIMES = 3
MIN_EXPLAINED_SHARE = 0.4  # of all busy time, for a cause that is no fault to be worth a conclusion
MIN_BENIGN_S = 1.0  # in one connection, unless the capture is of one transfer
MAX_TRANSFER_CONNECTIONS = 2  # with its control connection
MIN_NOTE_S = 0.2  # a fault that cost less, and failed nothing, is not mentioned
CONFIDENCES = ("high", "medium", "low")  # by the number of alternatives
# These explain a duration without implying a fault.
BENIGN_CAUSES = frozenset(("bottleneck_bandwidth", "slow_start", "round_trips", "sender_application", "undetermined"))
# The capture shows how long these limits applied, but not how fast the transfer would have been without them.
RATE_LIMITS = frozenset((
    "bottleneck_bandwidth", "packet_loss", "policer", "receive_window", "send_buffer", "ecn_marks", "reordering",
    "application_window", "undetermined",
))  # fmt: skip


class Conclusion(NamedTuple):
    """See `docs/formats.md` for the fields."""

    cause: str
    kind: str | None
    severity: str
    confidence: str
    side: str | None
    endpoint: str | None
    name: str | None
    start_epoch: float | None
    end_epoch: float | None
    lost_s: float | None
    affected_count: int
    total_count: int
    streams: tuple[int, ...]
    frames: tuple[int, ...]
    title: str
    message: str
    fix: str
    alternatives: tuple[str, ...]
    rule: str
    is_failure: bool
    waits: tuple[Wait, ...]  # the longest, longest first

    @property
    def is_alarm(self) -> bool:
        return self.severity in ("warning", "critical")


class _Candidate(NamedTuple):
    group: EvidenceGroup
    rule: Rule
    severity: str
    cost_s: float


def draw_conclusions(evidence: CaptureEvidence, rules: RuleSet) -> tuple[Conclusion, ...]:
    """Never empty: without an alarm, one conclusion has the cause `none`."""
    services = {service.endpoint: service for service in evidence.services}
    total = merge_services(evidence.services or [ServiceSummary(None)])
    rated = (
        _rate_group(group, services, total, rules) for group in _limit_endpoints(_link_evidence(evidence, services))
    )
    candidates = sorted((item for item in rated if item and _is_notable(item, total)), key=_get_rank)
    conclusions = []
    for same in sorted(
        group_by(candidates, lambda item: (item.group.cause, item.group.endpoint or "")),
        key=lambda same: _get_rank(same[0]),
    ):
        lead = same[0]
        # Kinds that alarm no one do not inflate the figures of one that does.
        group = merge_groups([item.group for item in same if item.severity == lead.severity])
        conclusions.append(_build_conclusion(lead._replace(group=group), services, total))
    if not any(conclusion.is_alarm or conclusion.cause == "none" for conclusion in conclusions):
        healthy = _rate_group(EvidenceGroup("none", "healthy", None, False, 0, 0.0, ()), {}, total, rules)
        index = sum(conclusion.cause in BENIGN_CAUSES or conclusion.severity == "ok" for conclusion in conclusions[:1])
        index = index or int(bool(conclusions) and candidates[0].cost_s >= MIN_EXPLAINED_SHARE * sum(total.seconds))
        conclusions[index:index] = [_build_conclusion(healthy, {}, total)] if healthy else []
    return tuple(conclusions)


def _link_evidence(evidence: CaptureEvidence, services: Services) -> list[EvidenceGroup]:
    groups: list[EvidenceGroup] = []
    for same in group_by(link_fallbacks(evidence.groups, services), lambda group: group.endpoint or ""):
        groups += link_listen_queue(same, services[same[0].endpoint]) if same[0].endpoint else same
    groups += filter(None, map(detect_missing_reuse, evidence.services))
    return list(link_proxies(list(link_queues(groups, evidence))))


def _limit_endpoints(groups: Sequence[EvidenceGroup]) -> Iterator[EvidenceGroup]:
    for same in group_by(groups, lambda group: (group.cause, group.kind)):
        same.sort(key=lambda group: (group.endpoint is None, -group.lost_s, -group.affected_count))
        if len(same) > MAX_ENDPOINTS:
            same[MAX_ENDPOINTS - 1 :] = [merge_groups(same[MAX_ENDPOINTS - 1 :])]
        yield from same


def _rate_group(group: EvidenceGroup, services: Services, total: ServiceSummary, rules: RuleSet) -> _Candidate | None:
    variables = _build_variables(group, services, total)
    for rule in rules.get_conclusion_rules(group.cause):
        if rule.when.is_true(variables):
            return _Candidate(group, rule, rule.get_severity(variables), compute_lost_time(group))
    return None


def _is_notable(candidate: _Candidate, total: ServiceSummary) -> bool:
    if candidate.severity not in ("ok", "info"):
        return True
    group = candidate.group
    explains_duration = group.lost_s >= MIN_EXPLAINED_SHARE * sum(total.seconds)
    if group.cause in BENIGN_CAUSES:
        is_one_transfer = total.connection_count <= MAX_TRANSFER_CONNECTIONS and group.cause != "round_trips"
        is_prominent = group.waits[0].lost_s >= MIN_BENIGN_S or is_one_transfer
        return explains_duration and is_prominent
    return group.is_failure or group.cause == "none" or candidate.cost_s >= MIN_NOTE_S


def _get_rank(candidate: _Candidate) -> tuple[int, bool, float]:
    """Alarms first, failures first among them, and then by cost."""
    level = SEVERITIES.index(candidate.severity)
    is_alarm = level >= SEVERITIES.index("warning")
    return -level if is_alarm else 0, not (is_alarm and candidate.group.is_failure), -candidate.cost_s


def _count_total(group: EvidenceGroup, service: ServiceSummary) -> int:
    counts_requests = (
        group.cause in ("slow_answer", "no_answer", "slow_client", "slow_dns", "none", "bufferbloat")
        or group.kind == "lock_step"
    )
    return max(group.affected_count, service.request_count if counts_requests else service.connection_count)


def _build_variables(group: EvidenceGroup, services: Services, total: ServiceSummary) -> defaultdict[str, Value]:
    service = services.get(group.endpoint, total) if group.endpoint else total
    variables: defaultdict[str, Value] = defaultdict(lambda: None)
    variables |= {
        "cause": group.cause, "kind": group.kind, "endpoint": group.endpoint, "failed": group.is_failure,
        "server_address": get_host(group.endpoint), "server_port": get_port(group.endpoint),
        "service": _format_service(group.endpoint, service.name),
        "server_system": service.server_system if group.endpoint else None,
        "affected_count": group.affected_count, "total_count": _count_total(group, service),
        "connection_count": service.connection_count, "request_count": service.request_count,
        "answered_count": sum(service.response_times.values()), "failed_count": service.failed_count,
        "capture_connection_count": total.connection_count, "captured_at_server": service.is_captured_at_server,
        "p50_response_s": service.get_percentile(0.5), "p95_response_s": service.get_percentile(0.95),
        "max_response_s": service.max_response_s if service.response_times else None, "base_rtt_s": service.min_rtt_s,
        "retransmitted_share": service.retransmitted_count / service.segment_count if service.segment_count else None,
        "lost_s": compute_lost_time(group),
    }  # fmt: skip
    if not group.waits:
        return variables
    worst = group.waits[0]
    clients = {get_host(wait.client) for wait in group.waits}
    ends = sorted(wait.start for wait in group.waits[:LISTED_TIMES])
    variables |= worst.facts
    variables |= {
        "side": worst.side, "client_address": get_host(worst.client), "client_count": len(clients),
        "max_wait_s": worst.lost_s, "min_wait_s": group.waits[-1].lost_s,
        "max_connection_lost_s": max(wait.connection_lost_s for wait in group.waits),
        "lost_share": max(group.waits, key=lambda wait: wait.connection_lost_s).share,
        "repeat_count": max(Counter(wait.facts.get("lookup_name") for wait in group.waits).values()),
        "times": ", ".join(map(format_utc_time, ends)) + " UTC",
    }  # fmt: skip
    return variables


def _build_conclusion(candidate: _Candidate, services: Services, total: ServiceSummary) -> Conclusion:
    group, rule = candidate.group, candidate.rule
    service = services.get(group.endpoint, total) if group.endpoint else total
    if group.cause == "timeouts":  # one connection can have evidence of several kinds
        group = group._replace(affected_count=min(group.affected_count, service.connection_count))
    variables = _build_variables(group, services, total)
    text, worst = rule.render_finding(variables), group.waits[0] if group.waits else None
    alternatives = (*(worst.alternatives if worst else ()), *rule.get_alternatives(variables))
    confidence = max(
        CONFIDENCES[min(len(alternatives), 2)], str(variables["confidence"] or "high"), key=CONFIDENCES.index
    )
    sample = [wait for wait in group.waits if worst and wait.file == worst.file][:MAX_SAMPLES]
    return Conclusion(
        cause=group.cause,
        kind=None if group.kind in ("transfer", "healthy") else group.kind,
        severity=candidate.severity,
        confidence=confidence,
        side=worst and worst.side,
        endpoint=group.endpoint,
        name=service.name if group.endpoint else None,
        start_epoch=min((wait.start for wait in group.waits), default=None),
        end_epoch=max((wait.end for wait in group.waits), default=None),
        lost_s=None if group.cause in RATE_LIMITS or group.cause == "none" else compute_lost_time(group),
        affected_count=group.affected_count,
        total_count=_count_total(group, service),
        streams=tuple(dict.fromkeys(wait.stream for wait in sample if wait.stream is not None)),
        frames=tuple(dict.fromkeys(frame for wait in sample for frame in wait.frames))[:MAX_SAMPLES],
        title=text.title,
        message=text.message,
        fix=text.fix,
        alternatives=alternatives,
        rule=rule.id,
        is_failure=group.is_failure,
        waits=group.waits,
    )


def _format_service(endpoint: str | None, name: str | None) -> str:
    if endpoint is None:
        return "several services"
    return f"{name} ({endpoint})" if name else endpoint
