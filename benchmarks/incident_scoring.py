"""Compares the conclusions for a recorded incident with its entry in `cases.json` (see `incidents/case.py`)."""

import json
from collections.abc import Iterator

from benchmarks.scoring import Json, ScoredCase

ALARM_SEVERITIES = ("warning", "critical")
# These causes explain a duration without implying a fault, so they are correct at any severity.
BENIGN_CAUSES = ("bottleneck_bandwidth", "slow_start", "round_trips", "sender_application")
LOST_TIME_REL_TOL, LOST_TIME_ABS_TOL_S = 0.25, 0.1


def _filter_alarms(items: list[Json]) -> list[Json]:
    return [item for item in items if item["severity"] in ALARM_SEVERITIES]


def score_incident(report_json: str, case: Json) -> Iterator[ScoredCase]:
    """Score one JSON report. An empty `report_json`, from a failed run, fails every measure that it is scored on."""
    report = json.loads(report_json) if report_json else {"conclusions": [], "flows": []}
    conclusions = report["conclusions"]
    alarms = _filter_alarms(conclusions)
    actual = ", ".join(f"{item['cause']} ({item['severity']}, {item['confidence']})" for item in conclusions)
    detail = f"{actual or 'no report'}, expected {' or '.join(case['lead']) or 'no alarm'}"
    false_alarms = [alarm for alarm in alarms if alarm["cause"] not in (*case["lead"], *case.get("also", ()))]
    unproven = false_alarms + [alarm for alarm in alarms if alarm["cause"] in case.get("not_high", ())]
    is_overconfident = any(alarm["confidence"] == "high" for alarm in unproven)
    yield ScoredCase("all: no wrong claim at high confidence", bool(conclusions) and not is_overconfident, detail)
    is_accurate = bool(conclusions) and not false_alarms
    if case["lead"]:
        yield ScoredCase("fault: no false alarm", is_accurate, detail)
        yield from _score_first_conclusion(conclusions[0] if conclusions else {}, case, detail)
    else:
        # A flow's warning is a false alarm unless it belongs to a conclusion that `also` allows.
        flow_alarms = _filter_alarms(
            [item for flow in report["flows"] for item in (flow["verdict"], *flow["findings"])]
        )
        yield ScoredCase("healthy: no alarm", is_accurate and bool(alarms or not flow_alarms), detail)


def _score_first_conclusion(first: Json, case: Json, detail: str) -> Iterator[ScoredCase]:
    is_correct = (
        first.get("cause") in case["lead"]
        and (first["severity"] in ALARM_SEVERITIES or first["cause"] in BENIGN_CAUSES)
        and case.get("endpoint") in (None, first["endpoint"])
    )
    if "endpoint" in case:
        detail += f" at {case['endpoint']}, reported at {first.get('endpoint')}"
    yield ScoredCase("fault: first conclusion correct", is_correct, detail)
    if is_correct and "side" in case:
        yield ScoredCase("fault: side", first["side"] in case["side"], f"{first['side']}, expected {case['side']}")
    if is_correct and "lost_s" in case:
        actual, expected = first["lost_s"], case["lost_s"]
        tolerance = max(LOST_TIME_REL_TOL * expected, LOST_TIME_ABS_TOL_S)
        yield ScoredCase(
            f"fault: time lost within {LOST_TIME_REL_TOL:.0%}",
            actual is not None and abs(actual - expected) <= tolerance,
            f"{actual}, expected {expected}",
        )
