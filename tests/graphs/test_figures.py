import io
import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from tcpforensics.analysis.query import Query
from tcpforensics.errors import InputError
from tcpforensics.graphs import GRAPH_KINDS, PlotOptions, views
from tcpforensics.graphs.figures import build_figure, build_flows_figure
from tcpforensics.graphs.model import PlotData
from tcpforensics.pipeline.scan import find_largest_flows
from tests import packets as p
from tests.graphs.flows import load_flows
from tests.timeline import TimelineSetup, simulate_capture


def draw_graph(name, kind, count=1, **options):
    return build_figure(kind, *load_flows(name, count), PlotOptions(**options))


def get_legend_labels(axes):
    return [" ".join(text.get_text().split()) for text in axes.get_legend().texts]


def get_texts(figure):
    return [" ".join(text.get_text().split()) for text in [*figure.texts, *figure.axes[-1].texts] if text.get_text()]


def find_line(axes, marker):
    (matching_line,) = [line for line in axes.lines if line.get_marker() == marker]
    return matching_line


def test_stevens_marks_retransmissions_at_their_time_and_seq():
    _, (flow,) = load_flows("packet_loss")
    (axes,) = draw_graph("packet_loss", "stevens").axes
    counts = [
        int(match[1])
        for label in get_legend_labels(axes)
        if (match := re.search(r"(?:retransmit|probe).*\((\d+)", label))
    ]
    assert sum(counts) == 32
    first = flow.episodes[0]
    assert find_line(axes, "v").get_ydata()[0] == first.missing_start
    assert find_line(axes, "v").get_xdata()[0] == pytest.approx(first.start, abs=0.002)
    assert (axes.get_xlabel()[-3:], axes.get_ylabel()) == ("(s)", "Sequence number (MB)")


def test_loss_episode_is_annotated():
    episode = load_flows("packet_loss")[1][0].episodes[1]
    figure = draw_graph("packet_loss", "tcptrace", loss=2)
    start, end = figure.axes[0].get_xlim()
    assert start < episode.original_send_time < episode.end < end < start + 0.5
    assert f"first duplicate ACK frame {episode.first_duplicate_frame}" in get_texts(figure)
    assert f"fast retransmit frame {episode.first_frame}" in get_texts(figure)
    assert {"SACK block", "acknowledged", "segment sent"} <= set(get_legend_labels(figure.axes[0]))


def test_stalled_receiver_shows_zero_windows_and_probes():
    labels = get_legend_labels(draw_graph("receiver_application", "window").axes[0])
    assert {"receive window", "zero window (8)", "window probe (6)", "limit: slow reader"} <= set(labels)


def test_throughput_matches_bottleneck_rate():
    (axes,) = draw_graph("bottleneck_bandwidth", "throughput").axes
    _, delivered, bottleneck = (line.get_ydata() for line in axes.lines)
    assert bottleneck[0] == pytest.approx(12e6 * 1448 / 1514, rel=0.03)
    assert np.median(delivered) == pytest.approx(bottleneck[0], rel=0.02)
    area = np.sum(delivered) * np.diff(axes.lines[1].get_xdata())[0] / 8
    assert area == pytest.approx(load_flows("bottleneck_bandwidth")[1][0].bytes, rel=0.01)


def test_cwnd_graph_has_bdp_line_and_rtt_panel():
    cwnd_axes, rtt_axes, _ = draw_graph("bottleneck_bandwidth", "cwnd").axes
    assert {"cwnd", "ssthresh", "loss", "slow start", "fast recovery with PRR", "BDP: 26 segments"} <= set(
        get_legend_labels(cwnd_axes)
    )
    assert rtt_axes.get_ylabel() == "RTT (ms)"
    assert cwnd_axes.get_shared_x_axes().joined(cwnd_axes, rtt_axes)


def test_brief_slow_start_is_enlarged():
    whole, _, detail = draw_graph("bottleneck_bandwidth", "cwnd").axes
    assert detail.get_xlim()[1] < 0.05 * whole.get_xlim()[1]
    assert "slow start" in get_legend_labels(detail)


def test_cwnd_by_round_doubles_in_slow_start():
    (axes,) = draw_graph("slow_start", "cwnd", by_round=True).axes
    rounds, cwnd = axes.lines[0].get_data()
    assert (list(rounds[:3]), list(cwnd[:3])) == ([1, 2, 3], [10, 20, 40])


def test_buffer_limited_flow_shows_cwnd_lower_bound():
    assert "max in flight: cwnd is at least this" in get_legend_labels(draw_graph("send_buffer", "cwnd").axes[0])


def test_paced_flow_shows_cwnd_lower_bound():
    labels = get_legend_labels(draw_graph("reordering", "cwnd").axes[0])
    assert labels[0] == "in flight: cwnd is at least this"
    assert "congestion avoidance" not in labels


def test_overview_has_verdict_title_and_cause_band():
    figure = draw_graph("timeouts", "overview")
    assert "timeouts" in get_texts(figure)[0]
    assert get_legend_labels(figure.axes[0])[0].startswith("timeouts ")
    assert len(figure.axes) == 5


def test_ladder_splits_nagle_stall_into_rtt_and_delayed_ack():
    texts = get_texts(draw_graph("nagle_delayed_ack", "ladder"))
    wait_ms = float(next(match[1] for text in texts if (match := re.fullmatch(r"delayed ACK: (\S+) ms", text))))
    response_ms = float(
        next(match[1] for text in texts if (match := re.fullmatch(r"request to reply: (\S+) ms", text)))
    )
    assert 39 < wait_ms < 46
    assert sum(text.startswith("request to reply") for text in texts) == 2
    assert response_ms == pytest.approx(2 * 12 + wait_ms, abs=3)


def test_ladder_labels_rto_backoff_and_lost_retransmissions():
    texts = get_texts(draw_graph("mtu_black_hole", "ladder"))
    timers = [text.split(": ")[1].split(" (")[0] for text in texts if text.startswith("retransmission timer")]
    assert timers[1:4] == ["504 ms", "1.02 s", "2.02 s"]
    assert "401.2 ms #15 RTO retransmit, lost" in texts


def test_ladder_groups_initial_window_as_one_burst():
    assert any(text.endswith(" 10 data packets") for text in get_texts(draw_graph("slow_start", "ladder")))


def test_lossless_flow_has_detail_panel_of_five_rtts():
    start, end = draw_graph("receive_window", "tcptrace").axes[1].get_xlim()
    assert end - start == pytest.approx(5 * 0.094, rel=0.1)


def test_from_and_to_narrow_the_view():
    assert draw_graph("packet_loss", "rtt", start=2, end=3).axes[0].get_xlim() == (2, 3)
    assert -0.02 < draw_graph("packet_loss", "stevens", end=0.5).axes[0].get_xlim()[0] <= 0


@pytest.mark.parametrize(
    ("name", "kind", "title"),
    [
        ("connection_failed", "rtt", "No rtt graph: the connection failed"),
        ("data only", "cwnd", "No cwnd graph: it needs both directions"),
        ("nagle_delayed_ack", "cwnd", "No cwnd graph: too little was in flight"),
    ],
)
def test_empty_graph_falls_back_to_ladder(name, kind, title):
    assert get_texts(draw_graph(name, kind))[0].startswith(title)


@pytest.mark.parametrize("name", ["four packets", "connection_failed", "data only", "acks only"])
def test_no_panel_is_empty_and_each_has_a_legend(name):
    for kind in GRAPH_KINDS:
        for axes in draw_graph(name, kind).axes:
            assert get_legend_labels(axes)
            assert any(len(line.get_xdata()) for line in axes.lines) or axes.patches


@pytest.mark.parametrize(
    ("name", "kind", "loss"),
    [("timeouts", "overview", None), ("timeouts", "ladder", 3), ("packet_loss", "tcptrace", None)],
)
def test_texts_do_not_overlap_or_overflow_figure(name, kind, loss):
    figure = draw_graph(name, kind, loss=loss)
    renderer = FigureCanvasAgg(figure).get_renderer()
    figure.draw_without_rendering()
    texts = [*figure.texts, *(text for axes in figure.axes for text in [*axes.texts, *axes.get_legend().texts])]
    texts += [axes.yaxis.label for axes in figure.axes]
    boxes = [Text.get_window_extent(text, renderer).padded(-1) for text in texts if text.get_text()]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)


@pytest.mark.parametrize(
    ("name", "kind", "options", "says"),
    [
        ("slow_start", "tcptrace", {"loss": 1}, "it has no retransmission"),
        ("packet_loss", "tcptrace", {"loss": 99}, "numbered 1 to"),
        ("packet_loss", "rtt", {"start": 500}, "nothing to draw in that period"),
        ("packet_loss", "rtt", {"ss_log": "ss.csv"}, "only on the cwnd graph"),
        ("packet_loss", "pie", {}, "no graph called 'pie'"),
    ],
)
def test_invalid_plot_options_are_rejected(name, kind, options, says):
    with pytest.raises(InputError, match=says):
        draw_graph(name, kind, **options)


def test_overlay_aligns_each_flow_at_its_time_origin():
    capture, (flow,) = load_flows("slow_start")
    datasets = [PlotData(capture, flow, "a"), PlotData(replace(capture), flow, "b", time_origin=0.05)]
    first, second = build_flows_figure("stevens", datasets, PlotOptions()).axes[0].lines
    assert first.get_xdata()[-5:] - second.get_xdata()[-5:] == pytest.approx(0.05)


TWO_LOSSES = """
    0.000 > 1:1001 lost
    0.001 > 1001:2001
    0.002 > 2001:3001
    0.003 > 3001:4001
    0.004 > 4001:5001 lost
    0.005 > 5001:6001
    0.041 < ack 1 sack 1001:2001
    0.042 < ack 1 sack 1001:3001
    0.043 < ack 1 sack 1001:4001
    0.0431 > 1:1001
    0.045 < ack 1 sack 5001:6001 1001:4001
    0.0831 < ack 4001 sack 5001:6001
    0.0832 > 4001:5001
    0.1232 < ack 6001
"""


@pytest.mark.parametrize("capture_point", ["sender", "receiver"])
def test_loss_ladder_has_each_lost_segment_with_ack_numbers_and_sack_edges(capture_point):
    capture = p.build_pcap(frame for _, frame in simulate_capture(TWO_LOSSES, TimelineSetup(at=capture_point)))
    figure = build_figure("ladder", *find_largest_flows([io.BytesIO(capture)], Query()), PlotOptions(loss=1))
    captions = [re.sub(r"^\S+ ms (#\d+ )?", "", text) for text in get_texts(figure) if re.match(r"\S+ ms ", text)]
    assert captions == [
        "lost 1,000 B at 1",
        "data 1,000 B at 1,001",
        "data 1,000 B at 2,001",
        "data 1,000 B at 3,001",
        "lost 1,000 B at 4,001",
        "fast retransmit 1,000 B at 1",
        "fast retransmit 1,000 B at 4,001",
        "duplicate ACK 1 ACK 1, SACK 1,001–2,001",
        "duplicate ACK 2 ACK 1, SACK 1,001–3,001",
        "duplicate ACK 3 ACK 1, SACK 1,001–4,001",
        "partial ACK ACK 4,001, SACK 5,001–6,001",
        "recovery ends ACK 6,001",
    ]


def test_cleanest_loss_is_one_segment_after_three_duplicate_acks():
    _, (flow,) = load_flows("bottleneck_bandwidth")
    episode = views.get_loss_episode(flow, views.find_cleanest_loss(flow))
    assert flow.episodes[0].retransmitted_segments > episode.retransmitted_segments == 1
    assert 0 < episode.third_duplicate_frame < episode.first_frame
