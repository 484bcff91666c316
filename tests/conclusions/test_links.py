"""Causes that only several connections, or DNS, show; and the merging of their evidence."""

import pickle
from functools import reduce
from random import Random

import pytest

from tcpforensics.conclusions.capture_evidence import MAX_WAITS, CaptureEvidence
from tcpforensics.conclusions.conclusion import draw_conclusions
from tcpforensics.rule_engine.rules import RuleSet
from tests.conclusions.test_connection_causes import EXCHANGE, FAULTS
from tests.dialogue import AT_CLIENT, AT_SERVER, RULES, SERVER, analyze_frames, build_frames, list_alarms

RESOLVER = {"server": "10.0.0.53", "port": 53}
VISIT = AT_CLIENT + EXCHANGE + "0.08 > fin\n0.12 < fin\n0.12 > ack"


def build_slow_request(delay_s, **options):
    return build_frames(f"{AT_CLIENT}0.04 > GET\n0.08 < ack\n{0.08 + delay_s} < OK", **options)


def test_one_slow_request_surfaces_among_many_and_names_the_service():
    visits = [build_frames(VISIT, start=0.5 * i, client=f"10.1.0.{i}") for i in range(1, 200)]
    (first,) = [item for item in analyze_frames(*visits, build_slow_request(2, start=7)).conclusions if item.is_alarm]
    assert (first.cause, first.confidence, first.name) == ("slow_answer", "high", "shop.example")
    assert (first.affected_count, first.total_count) == (1, 200)


def test_overlapping_waits_count_once():
    requests = [build_slow_request(2, start=start, client_port=40000 + start) for start in (0, 1, 10)]
    assert analyze_frames(*requests).conclusions[0].lost_s == pytest.approx(5, abs=0.01)


def test_unanswered_syns_are_one_conclusion_with_a_true_count():
    count = 3 * MAX_WAITS
    syns = [build_frames("0 > syn", start=0.01 * i, client_port=10000 + i) for i in range(count)]
    result = analyze_frames(*syns, build_frames(VISIT, start=60, port=443))
    assert [(item.cause, item.affected_count) for item in result.conclusions] == [("connection_failed", count)]
    assert len(result.conclusions[0].waits) == MAX_WAITS


def test_proxy_only_passes_its_backend_wait_on():
    frontend = build_frames(AT_SERVER + "0.04 > GET\n0.04 < ack\n2.1 < OK")
    backend = build_frames(
        "0.041 > syn\n0.042 < syn\n0.042 > GET\n0.043 < ack\n2.099 < OK", client=SERVER, server="10.0.0.3"
    )
    alarms = [item for item in analyze_frames(frontend, backend).conclusions if item.is_alarm]
    assert [(item.cause, item.endpoint) for item in alarms] == [("slow_answer", "10.0.0.3:80")]
    assert "10.0.0.2:80 only passed" in alarms[0].message


@pytest.mark.parametrize(("delay_s", "expected"), [(5, [("slow_connect", "fallback")]), (0.25, [])])
def test_fallback_to_ipv4_costs_only_its_wait(delay_s, expected):
    attempts = build_frames("0 > syn\n1 > syn\n3 > syn", client="fd00::1", server="fd00::2")
    assert list_alarms(analyze_frames(attempts, build_frames(VISIT, start=delay_s)).conclusions) == expected


@pytest.mark.parametrize(("interval_s", "cause"), [(0.001, "accept_queue"), (10, "slow_connect")])
def test_listen_queue_needs_simultaneous_waits(interval_s, cause):
    late = "0 > syn\n1 > syn\n1 < syn\n1.04 > ack"
    connects = [build_frames(late if i else AT_SERVER, start=i * interval_s, client_port=40000 + i) for i in range(6)]
    assert analyze_frames(*connects).conclusions[0].cause == cause


@pytest.mark.parametrize(("interval_s", "expected"), [(0.1, [("no_connection_reuse", "single_request")]), (1, [])])
def test_new_connections_are_an_alarm_only_back_to_back(interval_s, expected):
    visits = [build_frames(VISIT, start=i * interval_s, client_port=40000 + i) for i in range(40)]
    assert list_alarms(analyze_frames(*visits).conclusions) == expected


def test_requests_behind_a_full_queue_are_not_the_servers_fault():
    lines = [(0.04, "> GET")]
    for index in range(300):
        send_time = 0.04 + index * 0.02
        lines += [
            (send_time, "< 1400"),
            (send_time + min(0.8, 0.04 + index * 0.02), f"> ack raw_ack {1401 + index * 1400}"),
        ]
    download = build_frames(
        AT_SERVER + "\n".join(f"{time:.3f} {line}" for time, line in sorted(lines, key=lambda x: x[0]))
    )
    exchanges = "".join(f"{1 + i} > GET\n{1 + i} < OK\n{1.8 + i} > ack\n" for i in range(5))
    result = analyze_frames(download, build_frames(AT_SERVER + exchanges, client_port=40001))
    assert list_alarms(result.conclusions) == [("bufferbloat", "shared_queue")]
    assert result.conclusions[0].streams == (1,)


def test_connect_waits_for_a_lookup_that_was_asked_twice():
    lookup = build_frames("0 > query a.example\n2 > query a.example\n2.02 < answer a.example", **RESOLVER)
    first = analyze_frames(lookup, build_frames(VISIT, start=2.021)).conclusions[0]
    assert (first.cause, first.side, first.endpoint, first.is_alarm) == ("slow_dns", "resolver", "10.0.0.53:53", True)
    assert first.lost_s == pytest.approx(2.02)


@pytest.mark.parametrize(
    ("lookup", "expected"),
    [
        ("0 > query a.example\n0.02 < answer a.example rcode 2", [("slow_dns", "server_failure")]),
        ("0 > query a.example\n0.02 < answer a.example rcode 3", [("slow_dns", "no_such_name")]),
        ("0 > query a.example\n1 > query a.example", [("slow_dns", "unanswered")]),
        ("0 > query wpad.example\n0.02 < answer wpad.example rcode 3", []),
        ("0 > query a.svc.test\n0.02 < answer a.svc.test rcode 3\n0.02 > query a.test\n0.04 < answer a.test", []),
    ],
)
def test_failed_lookup_without_tcp(lookup, expected):
    assert list_alarms(analyze_frames(build_frames(lookup, **RESOLVER)).conclusions) == expected


def test_user_rule_overrides_a_threshold(tmp_path):
    (tmp_path / "strict.toml").write_text(
        'conclusion = "slow_answer"\nalarm_when = "max_wait_s >= 0.3"\nmessage = "{service} broke its objective"'
    )
    frames = build_slow_request(0.4)
    assert list_alarms(analyze_frames(frames).conclusions) == []
    first = analyze_frames(frames, rules=RuleSet([tmp_path])).conclusions[0]
    assert (first.severity, first.message) == ("warning", "shop.example (10.0.0.2:80) broke its objective")


@pytest.mark.parametrize("seed", range(5))
def test_evidence_merges_in_any_grouping(seed):
    rng = Random(seed)
    texts = rng.choices([VISIT, *(fault[0] for fault in FAULTS.values())], k=8)
    parts = [analyze_frames(build_frames(text, start=100 * i)).summary.evidence for i, text in enumerate(texts)]
    expected = reduce(CaptureEvidence.merge, parts)
    rng.shuffle(parts)
    split = rng.randrange(1, len(parts))
    merged = reduce(CaptureEvidence.merge, parts[:split]).merge(reduce(CaptureEvidence.merge, parts[split:]))
    assert pickle.loads(pickle.dumps(merged)) == expected == CaptureEvidence().merge(expected)
    assert draw_conclusions(merged, RULES) == draw_conclusions(expected, RULES)
