import io
import math
import pickle
import random
from collections import defaultdict
from itertools import chain
from pathlib import Path

import pytest

from tcpforensics.analysis.query import Query
from tcpforensics.capture.flags import ACK, RST, SYN
from tcpforensics.conclusions import capture_summary
from tcpforensics.conclusions.capture_summary import CaptureSummary, SummaryCollector
from tcpforensics.conclusions.flow_summary import FlowRank
from tcpforensics.conclusions.shared_bottleneck import is_same_queue
from tcpforensics.pipeline.scan import Scan
from tcpforensics.rule_engine.rules import RuleSet
from tests.packets import CLIENT, SERVER, START_TIME_NS, build_ethernet, build_frame, build_ip, build_pcap, build_tcp

SAMPLES = Path(__file__).parents[2] / "sample_pcaps"
RULES = RuleSet()
PORTS = [81, 82, 83, 81, 84, 85]


def summarize_capture(source, **options):
    collector = SummaryCollector(RULES, "name", **options)
    Scan([io.BytesIO(source) if isinstance(source, bytes) else SAMPLES / source], Query(), collector.add).run()
    return collector.build_summary()


def build_refused_connections(ports):
    packets = []
    for client_port, port in enumerate(ports, 20000):
        packets.append(build_ip(build_tcp(sport=client_port, dport=port, flags=SYN)))
        packets.append(
            build_ip(build_tcp(sport=port, dport=client_port, ack=1001, flags=RST | ACK), src=SERVER, dst=CLIENT)
        )
    return build_pcap(
        build_frame(build_ethernet(packet), time=START_TIME_NS + 10**6 * index) for index, packet in enumerate(packets)
    )


def get_limits(summary):
    return [flow.metrics["limit"] for flow in summary.top_flows]


def test_server_with_most_faults_survives_eviction(monkeypatch):
    monkeypatch.setattr(capture_summary, "MAX_SERVERS", 8)
    summary = summarize_capture(build_refused_connections(port for other in range(100, 150) for port in (81, other)))
    server, totals, cause = summary.rank_faulty_servers(1)[0]
    assert (server, totals.flows, cause) == ("10.0.0.2:81", 50, "connection_failed")
    assert (summary.faulty_count, len(summary.top_flows)) == (100, 3)
    assert len(summary.servers) <= 8


def test_minor_flows_are_omitted_only_when_grouped_by_cause():
    assert get_limits(summarize_capture("lab/part3.pcap.gz", group_by_cause=True)) == ["packet_loss"]
    assert [len(summarize_capture("lab/part3.pcap.gz", top=top).top_flows) for top in (3, None)] == [3, 3]


def test_another_sort_key_ranks_by_that_metric():
    rates = [flow.metrics["goodput_bps"] for flow in summarize_capture("lab/part3.pcap.gz", sort="rate").top_flows]
    assert rates == sorted(rates)


def test_summaries_pickle_merge_and_list_distinct_causes_first():
    total = CaptureSummary()
    for name in ["packet_loss.pcap"] * 7 + ["nagle_delayed_ack.pcap.gz", "timeouts.pcap.gz"]:
        total = total.merge_capture(pickle.loads(pickle.dumps(summarize_capture(name, group_by_cause=True))))
    assert get_limits(total) == ["packet_loss", "timeouts", "nagle_delayed_ack"]
    assert [(cause, totals.flows) for cause, totals in total.rank_causes()][:2] == [("packet_loss", 7), ("timeouts", 1)]


@pytest.fixture(scope="module")
def connections():
    """Lists of flows, by connection: tied refusals, several causes, and a shared bottleneck."""
    names = ["lab/part6.pcap.gz", "timeouts.pcap.gz", "nagle_delayed_ack.pcap.gz", "packet_loss.pcap"]
    flows_by_connection = defaultdict(list)
    for index, source in enumerate([*(SAMPLES / name for name in names), io.BytesIO(build_refused_connections(PORTS))]):
        flows = []
        scan = Scan([source], Query(), flows.append)
        scan.tracker.next_stream = 100 * index  # distinct stream numbers
        scan.run()
        for flow in flows:
            flows_by_connection[flow.stream].append(flow)
    return list(flows_by_connection.values())


@pytest.mark.parametrize("sort", ["trouble", "resends"])
@pytest.mark.parametrize(("top", "group_by_cause"), [(1, True), (3, True), (4, False), (None, False)])
def test_any_grouping_of_connections_gives_an_equal_summary(connections, sort, top, group_by_cause):
    def summarize_group(group):
        collector = SummaryCollector(RULES, "name", top, sort, group_by_cause=group_by_cause)
        for flow in chain.from_iterable(group):
            collector.add(flow)
        return collector.build_summary()

    def merge_randomly(group):
        if len(group) < 2 or rng.random() < 0.2:
            return summarize_group(group)
        index = rng.randrange(len(group))
        return merge_randomly(group[:index]).merge(merge_randomly(group[index:]))

    rng, expected = random.Random(1), summarize_group(connections)
    assert expected == CaptureSummary().merge(expected) == expected.merge(CaptureSummary())
    for _ in range(10):
        actual = merge_randomly(rng.sample(connections, len(connections)))
        assert (actual, actual.rank_faulty_servers(9)) == (expected, expected.rank_faulty_servers(9))


def test_merge_restores_a_flow_displaced_by_a_reserved_position():
    def make_summary(*scores):
        ranks = [FlowRank(-score, "name", score, limit) for score, limit in scores]
        flows = tuple(template.flows[0]._replace(rank=rank) for rank in ranks)
        return CaptureSummary(3, True, connections=(template._replace(flows=flows),))

    (template,) = summarize_capture(build_refused_connections([81])).connections
    assert (template.server, template.termination, template.end_s) == ("10.0.0.2:81", "reset", 0.001)
    first = make_summary((10, "policer"), (9, "policer")).merge(make_summary((2, "timeouts"), (1, "send_buffer")))
    assert [flow.rank.flow_id for flow in first.top_flows] == [10, 2, 1]
    assert [flow.rank.flow_id for flow in first.merge(make_summary((900, "policer"))).top_flows] == [900, 10, 9]


def test_lab_flows_share_a_link_with_synchronized_losses():
    (link,) = summarize_capture("lab/part6.pcap.gz").shared_links
    assert sum(flow.goodput_bps for flow in link.flows) == pytest.approx(9.55e6, rel=0.01)
    assert link.flows[0].share == pytest.approx(0.58, abs=0.02)
    assert link.jain_index == pytest.approx(0.974, abs=0.01)
    assert link.has_synchronized_losses


def sample_rtts(delay, step=0.05):
    times = [index * step for index in range(round(10 / step))]
    return times, [delay(time) for time in times]


def make_sawtooth(period, base=0.04, depth=0.05):
    return lambda time: base + depth * (time % period) / period


def test_shared_queue_is_detected_with_different_base_rtts():
    assert is_same_queue(sample_rtts(make_sawtooth(2)), sample_rtts(make_sawtooth(2, base=0.07), step=0.07))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (make_sawtooth(2), make_sawtooth(3)),
        (make_sawtooth(2), make_sawtooth(2, depth=0.2)),
        (lambda _: 0.04, lambda _: 0.04),
        (lambda time: 0.05 * time + 0.01 * math.sin(5 * time), lambda time: 0.05 * time + 0.01 * math.sin(8 * time)),
    ],
    ids=["other period", "other depth", "no queue", "both merely grow"],
)
def test_separate_queues_are_not_classified_as_shared(one, other):
    assert not is_same_queue(sample_rtts(one), sample_rtts(other))
