import pytest

from tcpforensics.analysis.query import Query
from tcpforensics.grading.experiment import compute_experiment_metrics, group_experiments
from tcpforensics.metrics import Metrics
from tcpforensics.pipeline.scan import find_largest_flows
from tests.grading.lab import PART2, PART3, PART6


def load_single_experiment(capture):
    (flows,) = group_experiments(find_largest_flows([capture], Query(), 10)[1])
    return flows


def test_control_connection_is_not_a_competing_flow():
    assert [flow.stream for flow in load_single_experiment(PART3)] == [1]


def test_two_flows_share_the_link_fairly():
    metrics = compute_experiment_metrics(load_single_experiment(PART6))
    assert (metrics["flows"], round(metrics["start_gap_s"])) == (2, 10)
    assert metrics["earlier_bps"] + metrics["later_bps"] == pytest.approx(10e6 * 1448 / 1514, rel=0.01)
    assert metrics["jain_index"] > 0.95


def test_queue_overflows_are_not_random_losses():
    assert [
        compute_experiment_metrics(load_single_experiment(capture))["random_losses"] for capture in (PART2, PART3)
    ] == [0, 19]


def test_packet_train_and_delivery_rates_match_link_rate():
    flows = load_single_experiment(PART2)
    assert compute_experiment_metrics(flows)["train_bps"] == pytest.approx(10e6, rel=0.02)
    assert Metrics(flows[0])["slow_second_bps"] == pytest.approx(10e6 * 1448 / 1514, rel=0.01)
