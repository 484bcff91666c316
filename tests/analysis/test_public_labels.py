"""Checks public captures of other TCP stacks against the expected values in their `index.json`."""

import json
from pathlib import Path

import pytest

from tcpforensics.common.installation import is_compiled
from tcpforensics.metrics import Metrics
from tests.analysis.invariants import assert_invariants
from tests.timeline import get_events, get_findings, read_flows

PUBLIC_CAPTURES = Path(__file__).parents[3] / "shared" / "public"
if not PUBLIC_CAPTURES.is_dir():
    pytest.skip("the public captures are not beside the checkout", allow_module_level=True)
INDEX = json.loads((PUBLIC_CAPTURES / "index.json").read_text(encoding="utf-8"))
EXPECTED = {entry["file"]: entry["expect"] for entry in INDEX if not entry["expect"].get("may_refuse")}
MAX_INTERPRETED_FRAMES = 4000


def select_captures(key):
    return [name for name, expected in EXPECTED.items() if key in expected]


@pytest.mark.parametrize("name", select_captures("events"))
def test_events(name):
    events, expected = get_events(read_flows(PUBLIC_CAPTURES / name)[0]), EXPECTED[name]["events"]
    assert {kind: [event.frame for event in events if event.name == kind] for kind in expected} == expected


@pytest.mark.parametrize("name", select_captures("resends"))
def test_retransmission_count(name):
    assert sum(Metrics(flow)["resends"] for flow in read_flows(PUBLIC_CAPTURES / name)[1]) == EXPECTED[name]["resends"]


@pytest.mark.parametrize("name", select_captures("connections"))
def test_connection_count(name):
    assert read_flows(PUBLIC_CAPTURES / name)[0].connections == EXPECTED[name]["connections"]


@pytest.mark.parametrize("name", select_captures("frames"))
def test_invariants_hold_for_every_flow(name):
    if EXPECTED[name]["frames"] > MAX_INTERPRETED_FRAMES and not is_compiled():
        pytest.skip("slow in plain Python")
    capture, flows = read_flows(PUBLIC_CAPTURES / name)
    assert capture.facts.tcp_packets == EXPECTED[name]["tcp_packets"]
    assert_invariants(capture, flows)


@pytest.mark.skipif(not is_compiled(), reason="slow in plain Python")
@pytest.mark.parametrize(
    ("group", "files", "least", "most"),
    [("policed", 12, 11, 12), ("policed-shared", 8, 6, 8), ("not-policed", 16, 0, 0)],
)
def test_policer_detection(group, files, least, most):
    names = [entry["file"] for entry in INDEX if entry["what"] == group]
    detected = [name for name in names if "policer" in get_findings(read_flows(PUBLIC_CAPTURES / name)[1][0])]
    assert len(names) == files
    assert least <= len(detected) <= most, detected
