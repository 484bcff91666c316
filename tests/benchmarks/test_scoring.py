import json
import shlex
import sys
from collections.abc import Iterable

import pytest
from click.testing import CliRunner

from benchmarks import accuracy, scoring
from benchmarks.scoring import FlowOutcome

SRC, DST = "10.13.1.1:4000", "10.13.2.2:5201"
TRUTH = {
    "scenario": {
        "limit": "packet_loss",
        "findings": ["no_sack"],
        "absent": ["bufferbloat"],
        "deadline": 0,
        "ipv6": False,
        "path": {"rate": 1e7, "rtt": 0.1, "police_rate": 0, "reorder": 0, "cross_load": 0},
        "traffic": [{"cc": "reno", "seconds": 12}],
        "sender_sysctl": {"tcp_sack": 0},
        "receiver_sysctl": {},
    },
    "kernel_counters": {"receiver": {}},
    "flows": [
        {
            "src": SRC,
            "dst": DST,
            "bytes": 1_000_000,
            "data_segments": 1000,
            "drops": {"random": 20},
            "retransmissions": {"fast": 19, "timeout": 1, "handshake": 1},
            "samples": {"epoch": [1.5, 2.5, 3.5], "cwnd": [10, 100, 20], "ca_state": [0, 3, 0]},
        }
    ],
    "frames": {"sender": {"fast": [5], "tail_probe": [7], "out_of_order": [9], "needless": [7]}},
}
FLOW = {
    "src": SRC,
    "dst": DST,
    "bytes": 1_019_000,
    "loss_rate": 0.021,
    "rtt": {"min_ms": 104},
    "retransmissions": {"fast": 18, "unknown": 1, "handshake": 1},
    "capture_point": "sender",
    "congestion_control": "reno",
    "verdict": {"limit": "packet_loss"},
    "findings": [{"rule": "no_sack"}],
}
EVENTS = {5: "retransmit_fast", 7: "retransmit_tail_probe", 9: "out_of_order"}


def get_failed_measures(cases: Iterable[scoring.Case]):
    return {case.measure for case in cases if not case.is_correct}


def make_report(**changes):
    return json.dumps({"flows": [FLOW | changes]})


@pytest.mark.parametrize(
    ("changes", "measures"),
    [
        ({}, set()),
        ({"verdict": {"limit": "timeouts"}}, {"verdict"}),
        ({"bytes": 1_021_000}, {"bytes within 2%"}),
        ({"loss_rate": None}, {"loss rate within 10%"}),
        ({"rtt": {"min_ms": 106}}, {"min RTT within 5%"}),
        ({"capture_point": "middle"}, {"capture point"}),
        ({"congestion_control": "unknown"}, {"algorithm: identified"}),
        ({"congestion_control": "cubic"}, {"algorithm: identified", "algorithm: not misidentified"}),
        ({"findings": []}, {"finding: reported"}),
        ({"findings": [{"rule": "no_sack"}, {"rule": "policer"}]}, {"finding: no false positive"}),
    ],
)
def test_incorrect_field_fails_only_its_measure(changes, measures):
    assert get_failed_measures(scoring.score_flow(make_report(**changes), TRUTH, "sender")) == measures


def test_empty_output_fails_every_case():
    assert [case.is_correct for case in scoring.score_flow("", TRUTH, "sender")] == [False] * 9


@pytest.mark.parametrize(
    ("changes", "measures"),
    [
        ({}, set()),
        ({7: "retransmit_timeout"}, {"exact", "recall of tail_probe"}),
        ({7: "retransmit_unknown"}, {"exact", "recall of tail_probe", "fast/timer/reordered"}),
        ({11: "retransmit_fast"}, {"exact", "fast/timer/reordered", "retransmission or not"}),
        ({11: "needless"}, {"spurious"}),
    ],
)
def test_false_negative_and_false_positive_labels_both_fail(changes, measures):
    rows = [f"{frame},{SRC},{event}" for frame, event in (EVENTS | changes).items()]
    table = "\n".join(["frame,src,event", *rows, f"7,{SRC},needless", f"8,{DST},retransmit_fast"])
    assert get_failed_measures(scoring.score_events(table, TRUTH, "sender")) == {
        f"label: {measure}" for measure in measures
    }


def test_tshark_is_scored_on_three_label_classes():
    cases = scoring.score_tshark_fields("5\t1\t1\t\t\n6\t\t\t\t\n7\t\t1\t\t\n9\t\t1\t\t\n", TRUTH, "sender")
    assert [case.detail for case in cases if not case.is_correct] == ["frame 9: timeout, expected out_of_order"] * 2


def test_cwnd_score_uses_latest_estimate_and_excludes_recovery():
    series = f"epoch,src,cwnd_segments\n1,{SRC},10\n2,{SRC},5\n3,{SRC},21\n4,{SRC},90"
    assert scoring.score_cwnd(series, TRUTH)[1:] == (True, "2.5%")


def test_outcomes_exclude_syn_retransmissions():
    assert scoring.parse_outcome(make_report(), TRUTH) == FlowOutcome("packet_loss", 19)
    assert scoring.get_true_outcome(TRUTH) == FlowOutcome("packet_loss", 20)


def test_opposite_retransmission_errors_cancel_only_in_net_error():
    results = [
        {
            "true": FlowOutcome("policer", 50),
            "original": FlowOutcome("policer", 50),
            "wrap": FlowOutcome("policer", 53),
        },
        {"true": FlowOutcome(None, 50), "original": FlowOutcome("timeouts", 50), "wrap": FlowOutcome("policer", 49)},
    ]
    assert accuracy.build_impairment_row("wrap", results) == ["wrap", "1/1 100.0%", "1/2  50.0%", "+2.0%", "4.0%"]
    assert list(accuracy.list_impairment_misses(results[0])) == ["wrap: 53 retransmissions, expected 50"]
    assert list(accuracy.list_impairment_misses(results[1])) == ["wrap: verdict policer, originally timeouts"]


@pytest.mark.parametrize(
    ("command", "message"),
    [(shlex.quote(sys.executable), "contains no matching"), ("no-such-program", "cannot run no-such-program")],
)
def test_missing_recordings_or_program_is_an_error(tmp_path, command, message):
    result = CliRunner().invoke(accuracy.main, [str(tmp_path), "--command", command])
    assert result.exit_code != 0
    assert message in result.output
