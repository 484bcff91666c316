import io

import pytest

import tcpforensics
from tcpforensics import api
from tcpforensics.errors import InputError
from tcpforensics.graphs import PlotOptions, activities
from tcpforensics.graphs.activities import Activity, Phase
from tcpforensics.graphs.evidence_marks import find_marks
from tcpforensics.graphs.waterfall import build_waterfall
from tcpforensics.graphs.waterfall_figure import build_waterfall_figure
from tcpforensics.protocols.dns import NAME_ERROR
from tests.graphs import http_captures as h


def load_waterfall(capture, **options):
    return build_waterfall(*h.collect_activities(capture), PlotOptions(**options))


def get_phase_durations(row):
    return {name: round(end - start, 6) for name, start, end in row.activity.phases}


def get_mark_periods(row):
    return [(round(mark.start, 4), round(mark.end, 4)) for mark in row.marks]


def test_slow_lookup_is_the_marked_phase_of_its_request():
    (row,) = load_waterfall(h.build_capture(h.build_lookup(0, 2), h.build_request(2.001, 40000))).rows
    assert get_phase_durations(row) == {"dns": 2, "connect": 0.02, "request": 0, "wait": 0.03, "transfer": 0}
    assert (row.activity.label, get_mark_periods(row)) == ("GET shop.example", [(0.001, 2.001)])


def test_only_the_servers_share_of_the_slow_request_is_marked():
    rows = load_waterfall(h.build_requests(0.01, 2, 0.01, 0.01)).rows
    assert list(map(get_mark_periods, rows)) == [[], [(0.14, 2.14)], [], []]


def test_wait_across_several_stalls_marks_only_the_stalled_requests():
    _, result = h.collect_activities(h.build_requests(2))
    periods = (0, 0.25), (0.25, 0.26), (0.26, 0.5), (0.5, 0.51)
    requests = [Activity(start, end, 1, 0, None, "", (Phase("wait", start, end),)) for start, end in periods]
    wait = result.conclusions[0].waits[0]._replace(start=0.0, end=0.51, lost_s=0.46)
    assert list(find_marks(requests, [result.conclusions[0]._replace(waits=(wait,))], 0.0)) == requests[::2]


def test_failed_work_has_a_row_until_it_was_given_up():
    capture = h.build_capture(
        h.build_lookup(0, 0.03, NAME_ERROR, "missing.example"),
        h.build_refused_connect(1, 40000),
        h.build_unanswered_connect(2, 40001),
        h.build_request(3, 40002, None),
    )
    rows = load_waterfall(capture).rows
    expected = ["30 ms, NXDOMAIN", "20 ms, refused", "3 s, no connection", "5.02 s, no answer"]
    assert [row.note for row in rows] == expected
    assert rows[0].activity.label == "DNS missing.example"
    assert all(row.marks for row in rows[1:])  # one failed lookup is no alarm


def test_period_selects_the_overlapping_rows():
    capture = h.build_requests(0.01, 2, 0.01, 0.01)
    waterfall = load_waterfall(capture, start=0.28, end=1)
    assert ([row.activity.stream for row in waterfall.rows], waterfall.start, waterfall.end) == ([1, 3], 0.28, 1)
    with pytest.raises(InputError, match="nothing to draw"):
        build_waterfall_figure(*h.collect_activities(capture), PlotOptions(start=50))


def test_many_requests_become_points_and_the_slowest_survives_sampling(monkeypatch):
    monkeypatch.setattr(activities, "MAX_SAMPLE_SIZE", 100)
    monkeypatch.setattr(activities, "MAX_WAITS", 4)
    collected = h.collect_activities(h.build_requests(*[0.01] * 77, 3, *[0.01] * 150))
    waterfall = build_waterfall(*collected, PlotOptions())
    assert len(waterfall.points) < 100
    assert "of all 228" in waterfall.summary
    assert (waterfall.rows[0].activity.stream, waterfall.rows[-1].note) == (77, "50 ms, the median")
    _, points_axes = build_waterfall_figure(*collected, PlotOptions()).axes
    completed, evidence = (line.get_ydata() for line in points_axes.lines)
    assert (max(completed), *evidence) == pytest.approx((0.05, 3.04))


@pytest.mark.parametrize("max_in_memory_bytes", [0, 10**6])
def test_api_draws_the_waterfall(tmp_path, monkeypatch, max_in_memory_bytes):
    monkeypatch.setattr(api, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    (path := tmp_path / "a.pcap").write_bytes(h.build_requests(0.01, 2, 0.01))
    figure = tcpforensics.analyze(path).plot("waterfall", stream=1, title="Costs $1 and $2")
    assert [text.get_text() for text in figure.axes[0].texts] == ["GET shop.example · stream 1", "[1] 2.04 s"]
    assert figure.texts[0].get_text() == "Costs $1 and $2"
    figure.savefig(io.BytesIO(), format="svg")
