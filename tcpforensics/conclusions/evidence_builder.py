"""Freezes an `EvidenceCollector` into `CaptureEvidence`."""

from tcpforensics.analysis.flow.causes import LIMITS
from tcpforensics.analysis.flow.flow_result import FlowResult, Value
from tcpforensics.conclusions.capture_evidence import CaptureEvidence, EvidenceGroup, build_evidence
from tcpforensics.conclusions.evidence_collector import EvidenceCollector
from tcpforensics.metrics import Metrics
from tcpforensics.rule_engine.conclusion_variables import FLOW_METRICS
from tcpforensics.rule_engine.rules import RuleSet


def freeze_evidence(collector: EvidenceCollector, rules: RuleSet) -> CaptureEvidence:
    """Leaves `collector` unchanged."""
    flows = {(cause, flow.stream): flow for cause, heap in collector.worst_flows.items() for *_, flow in sorted(heap)}
    services = collector.services.values()
    groups = (_add_flow_facts(group, flows, rules) for service in services for group in service.build_groups())
    summaries = (service.build_summary() for service in services)
    return build_evidence(summaries, groups, collector.transfers, collector.delayed_connections)


def _add_flow_facts(group: EvidenceGroup, flows: dict[tuple[str, int], FlowResult], rules: RuleSet) -> EvidenceGroup:
    worst = group.waits[0]
    if worst.stream is None or (flow := flows.get((group.cause, worst.stream))) is None:
        return group
    metrics = Metrics(flow)
    facts: dict[str, Value] = {name: metrics[name] for name in FLOW_METRICS}
    # A cause that is not the flow's verdict held for less than half of its time.
    facts["confidence"] = metrics["confidence"] if flow.limit == group.cause else "medium"
    if group.cause in LIMITS and (rule := rules.find_verdict_rule(group.cause, metrics)):
        facts["verdict_fix"] = rule.render_finding(metrics).fix or None
    return group._replace(waits=(worst._replace(facts=worst.facts | facts), *group.waits[1:]))
