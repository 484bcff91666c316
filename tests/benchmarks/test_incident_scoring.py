import json

import pytest

from benchmarks.incident_scoring import score_incident

FAULT = {"lead": ["slow_answer"], "also": ["slow_start", "accept_queue"], "not_high": ["accept_queue"]}
FAULT |= {"side": ["server"], "lost_s": 4.0, "endpoint": "10.0.0.2:80"}
HEALTHY = {"lead": []}
CONCLUSION = {"cause": "slow_answer", "severity": "warning", "confidence": "high", "side": "server"}
CONCLUSION |= {"lost_s": 4.9, "endpoint": "10.0.0.2:80"}
FIRST, FALSE_ALARM = "fault: first conclusion correct", "fault: no false alarm"
OVERCONFIDENT = "all: no wrong claim at high confidence"


def get_failed_measures(case, changes, flows=()):
    report = json.dumps({"conclusions": [CONCLUSION | change for change in changes], "flows": flows})
    return {scored.measure for scored in score_incident(report, case) if not scored.is_correct}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}], set()),
        ([{}, {"cause": "slow_start"}], set()),
        ([{"side": "path"}], {"fault: side"}),
        ([{"lost_s": 5.1}], {"fault: time lost within 25%"}),
        ([{"endpoint": "10.0.0.3:80"}], {FIRST}),
        ([{"severity": "info"}], {FIRST}),
        ([{"cause": "slow_start"}, {}], {FIRST}),
        ([{}, {"cause": "policer", "confidence": "medium"}], {FALSE_ALARM}),
        ([{}, {"cause": "policer"}], {FALSE_ALARM, OVERCONFIDENT}),
        ([{}, {"cause": "accept_queue"}], {OVERCONFIDENT}),
    ],
)
def test_incorrect_conclusion_fails_only_its_measure(changes, expected):
    assert get_failed_measures(FAULT, changes) == expected


def test_healthy_capture_fails_on_a_conclusion_or_flow_alarm():
    no_fault = {"cause": "none", "severity": "ok"}
    flow = {"verdict": {"severity": "info"}, "findings": [{"severity": "warning"}]}
    assert get_failed_measures(HEALTHY, [no_fault]) == set()
    assert get_failed_measures(HEALTHY, [no_fault], [flow]) == {"healthy: no alarm"}
    assert get_failed_measures(HEALTHY, [{}]) == {"healthy: no alarm", OVERCONFIDENT}


@pytest.mark.parametrize(("case", "measure_count"), [(FAULT, 3), (HEALTHY, 2)])
def test_failed_run_fails_every_measure(case, measure_count):
    assert [scored.is_correct for scored in score_incident("", case)] == [False] * measure_count
