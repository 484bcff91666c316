"""Invariants of every analysis result, and a JSON-serializable summary for comparing two runs."""

import json
import math
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from pytest import approx

from tcpforensics.common.installation import is_compiled
from tcpforensics.metrics import METRICS, Metrics
from tcpforensics.timeseries import sender_series
from tests.timeline import get_events, get_findings, read_flows


def get_all_metrics(flow):
    metrics = Metrics(flow)
    return {name: metrics[name] for name in METRICS}


def assert_invariants(capture, flows):
    assert all(1 <= event.frame <= capture.facts.frames for event in get_events(capture))
    for flow in flows:
        _assert_timeline_is_partition(flow)
        for name, value in get_all_metrics(flow).items():
            if isinstance(value, int | float) and name not in ("start_s", "change_s"):  # frames may be out of order
                assert 0 <= value < 1e17, f"{name} is {value}"
                assert value <= 1 + 1e-9 or not name.endswith(("_share", "loss_rate")), f"{name} is {value}"
        series = sender_series.build_state_series(flow)
        assert np.all(np.diff(series.pop("time")) >= 0)
        assert [name for name, column in series.items() if np.any(column < 0)] == []
        get_findings(flow)


def _assert_timeline_is_partition(flow):
    assert sum(flow.shares.values()) == approx(1)
    assert min(flow.shares.values()) > 0
    assert all(interval.start <= interval.end for interval in flow.timeline)
    assert all(
        math.isclose(previous.end, following.start, abs_tol=1e-9) for previous, following in pairwise(flow.timeline)
    )


def summarize_capture(source):
    capture, flows = read_flows(source)
    return {
        "events": sorted([event.frame, event.name] for event in get_events(capture)),
        "flows": [get_all_metrics(flow) for flow in flows],
    }


if __name__ == "__main__":
    json.dump(
        {"compiled": is_compiled(), "outcomes": [summarize_capture(Path(name)) for name in sys.argv[1:]]}, sys.stdout
    )
