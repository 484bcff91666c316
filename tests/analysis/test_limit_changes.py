from types import SimpleNamespace
from unittest.mock import patch

from tcpforensics.analysis.flow.flow_result import CauseInterval
from tcpforensics.metrics import Metrics


def find_limit_change(*phases):
    """Return the limit-change metrics of a flow built from `phases`, each a (cause, seconds) pair."""
    intervals, now = [], 0
    for index, (cause, seconds) in enumerate(phases):
        intervals.append(CauseInterval(cause, now, now + seconds, 100 * index, 100 * index + 99))
        now += seconds
    attribution = SimpleNamespace(round_trips=100)
    flow = SimpleNamespace(timeline=intervals, active_seconds=now, attribution=attribution, cache={})
    with patch("tcpforensics.metrics.limit_changes.get_limit_share", return_value=0.5):
        return [Metrics(flow)[name] for name in ("earlier_limit", "later_limit", "change_s", "change_frame")]


def test_limit_change_is_at_the_best_split_point():
    phases = [("slow_start", 1), ("policer", 4), ("timeouts", 0.5), ("policer", 4), ("receive_window", 8)]
    assert find_limit_change(*phases) == ["policer", "receive_window", 9.5, 400]


def test_alternating_causes_are_not_a_limit_change():
    assert find_limit_change(*[("policer", 1), ("timeouts", 1)] * 10) == [None] * 4


def test_slow_start_exit_is_not_a_limit_change():
    assert find_limit_change(("slow_start", 5), ("packet_loss", 5)) == [None] * 4
