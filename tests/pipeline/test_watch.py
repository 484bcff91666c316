import io

import pytest

from tcpforensics.analysis.query import Query
from tcpforensics.pipeline import open_connections
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.pipeline.scan import Scan
from tests import packets as p
from tests.commands import SAMPLES
from tests.live_replay import (
    RULES,
    LiveReplay,
    build_dns_query,
    build_http_exchange,
    build_http_exchanges,
    split_capture,
)


def test_hang_is_reported_once_within_two_seconds_without_a_packet():
    replay = LiveReplay(build_http_exchange(0, None), end=45)
    assert replay.events == [("started", "no_answer")]
    assert 1.5 < replay.alerts[0][0] < 2
    assert (replay.result.conclusions[0].cause, round(replay.result.conclusions[0].lost_s)) == ("no_answer", 45)


def test_open_requests_and_idle_connections_are_no_fault():
    frames = [*build_http_exchange(0, 0.6, closes=False), *build_http_exchange(9, None, port=40001)]
    assert LiveReplay(frames, end=10).alerts == []


def test_fault_ends_and_its_recurrence_has_its_own_evidence():
    frames = [*build_http_exchanges([1.2, 1.1, 0.01, 1]), *build_http_exchange(60, 0.9, port=41000)]
    replay = LiveReplay(frames, end=63)
    assert replay.events == [("started", "slow_answer"), ("ended", "slow_answer"), ("started", "slow_answer")]
    assert [time for time, _, _ in replay.alerts] == pytest.approx([1.3, 34, 61], abs=0.5)
    assert replay.conclusions[2].streams == (4,)


def test_service_known_to_answer_late_does_not_hang_at_each_request():
    replay = LiveReplay(build_http_exchanges([3] * 8, 3.1))
    assert replay.events == [("started", "no_answer"), ("started", "slow_answer"), ("ended", "no_answer")]
    assert replay.replacements == ["slow_answer"]


def test_long_polling_is_silent_once_it_is_recognised():
    replay = LiveReplay(build_http_exchanges([25] * 6, 25.1))
    assert [event for event, cause in replay.events if cause == "slow_answer"] == ["started", "ended"]
    assert replay.alerts[-1][0] < 90


def test_unanswered_lookup_is_reported_before_its_retry():
    replay = LiveReplay([build_dns_query(0), build_dns_query(5, identifier=2)], end=8)
    assert replay.events == [("started", "slow_dns")]
    assert replay.alerts[0][0] < 2


def test_lookup_that_is_never_retried_is_in_the_final_report():
    assert LiveReplay([build_dns_query(0)], end=10).result.conclusions[0].cause == "slow_dns"


def test_silence_inside_a_record_is_buffering_and_no_hang():
    *chunks, (time, last) = split_capture(build_http_exchange(0)[:5])
    replay = LiveReplay((), chunks=[*chunks, (time, last[:20]), (8, last[20:])])
    assert replay.alerts == []
    assert ["tcpdump -U" in warning for warning in replay.warnings] == [True]


def test_backlog_that_spans_hours_loses_no_fault():
    frames = [*build_http_exchange(0, 2), *build_http_exchange(7200, port=40001)]
    assert LiveReplay((), end=1, chunks=[(0, p.build_pcap(frames))]).events == [("started", "slow_answer")]


def test_cause_filter_selects_alerts():
    frames = [build_dns_query(0), *build_http_exchange(0.1, None)]
    assert LiveReplay(frames, 3, Query(causes=("slow_dns",))).events == [("started", "slow_dns")]


@pytest.mark.parametrize("name", ["timeouts", "mtu_black_hole", "slow_start", "connection_failed"])
def test_result_equals_that_of_analyze(name):
    frames = sorted(p.read_records(SAMPLES / f"{name}.pcap.gz"), key=lambda frame: frame.time)
    expected = CaptureAnalyzer("-", AnalysisRequest(), RULES).run([io.BytesIO(p.build_pcap(frames))])
    replay = LiveReplay(frames)
    assert (replay.result.conclusions, replay.result.summary) == (expected.conclusions, expected.summary)
    assert {cause for _, cause in replay.events} == {item.cause for item in expected.conclusions if item.is_alarm}


def test_idle_connections_are_not_copied_again_and_hide_no_hang(monkeypatch):
    copied_streams, copy_connection = [], Scan.copy_connection

    def record_copy(scan, entry, now):
        copied_streams.append(entry.connection.stream)
        return copy_connection(scan, entry, now)

    monkeypatch.setattr(Scan, "copy_connection", record_copy)
    monkeypatch.setattr(open_connections, "MAX_HEALTHY_COPIES", 5)
    frames = [
        frame for index in range(30) for frame in build_http_exchange(index / 1000, port=41000 + index, closes=False)
    ]
    replay = LiveReplay([*frames, *build_http_exchange(1, None)], end=6)
    assert replay.events == [("started", "no_answer")]
    assert sorted(copied_streams) == [0, 1, 2, 3, 4, 30]
