"""Compares a tool's output for one capture with the ground truth. Each comparison yields a `ScoredCase`."""

import bisect
import csv
import io
import json
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]
TRIGGERS = ("fast", "timeout", "after_timeout", "tail_probe", "handshake")
CWND_LIMITED = ("bottleneck_bandwidth", "packet_loss")
IDENTIFIABLE_ALGORITHMS = ("reno", "cubic", "bbr")  # for any other, "unknown" is correct
TSHARK_FLAGS = ("fast_retransmission", "retransmission", "spurious_retransmission", "out_of_order")
MIN_DROP_COUNT = 20  # below this, one miscounted loss exceeds half the tolerance
MIN_IDENTIFICATION_DURATION_S = 9  # a shorter flow has too few cwnd cycles
TCP_CA_OPEN = 0  # enum tcp_ca_state


class ScoredCase(NamedTuple):
    measure: str
    is_correct: bool
    detail: str


def get_sender_address(truth: Json) -> str:
    return _parse_address(truth["flows"][0]["src"])


def _parse_address(endpoint: str) -> str:
    return endpoint.rsplit(":", 1)[0].strip("[]")


def _coarsen_label(label: str | None) -> str | None:
    """Map `label` to the lab's three classes of Wireshark flags: any non-fast retransmission is "timer"."""
    return label if label in ("fast", "out_of_order", None) else "timer"


def _score_labels(reported: dict[int, str], frames: dict[str, list[int]], exact: bool) -> Iterator[ScoredCase]:
    """Score each frame labelled by the tool or the truth, so false positives and false negatives weigh equally."""
    true_labels = {frame: label for label in (*TRIGGERS, "out_of_order") for frame in frames.get(label, [])}
    for frame in sorted(true_labels.keys() | reported.keys()):
        expected, actual = true_labels.get(frame), reported.get(frame)
        detail = f"frame {frame}: {actual}, expected {expected}"
        yield ScoredCase(
            "label: retransmission or not", (expected in TRIGGERS) == (actual not in (None, "out_of_order")), detail
        )
        yield ScoredCase(
            "label: fast/timer/reordered",
            actual != "unknown" and _coarsen_label(expected) == _coarsen_label(actual),
            detail,
        )
        if exact:
            yield ScoredCase("label: exact", expected == actual, detail)
        if exact and expected:
            yield ScoredCase(f"label: recall of {expected}", expected == actual, detail)


def score_tshark_fields(fields: str, truth: Json, point: str) -> Iterator[ScoredCase]:
    """Score `fields`, which has one line per sender frame: the frame number, then `TSHARK_FLAGS`."""
    reported = {}
    for line in fields.splitlines():
        frame, fast, retransmitted, spurious, reordered = line.split("\t")
        if fast or retransmitted or spurious or reordered:
            reported[int(frame)] = "fast" if fast else "timeout" if retransmitted or spurious else "out_of_order"
    return _score_labels(reported, truth["frames"][point], exact=False)


def score_events(events_csv: str, truth: Json, point: str) -> Iterator[ScoredCase]:
    host = get_sender_address(truth)  # the ground truth covers only this direction
    rows = csv.DictReader(io.StringIO(events_csv))
    events = [(int(row["frame"]), row["event"]) for row in rows if _parse_address(row["src"]) == host]
    reported = {
        n: e.removeprefix("retransmit_") for n, e in events if e.startswith("retransmit_") or e == "out_of_order"
    }
    yield from _score_labels(reported, truth["frames"][point], exact=True)
    spurious, expected = {n for n, e in events if e == "needless"}, set(truth["frames"][point].get("needless", []))
    for frame in sorted(spurious | expected):
        yield ScoredCase(
            "label: spurious", frame in spurious and frame in expected, f"frame {frame}: expected {frame in expected}"
        )


def find_main_flow(report_json: str, truth: Json) -> Json:
    """Return the report's entry for the first flow of `truth`, or {} if it is missing."""
    true_flow = truth["flows"][0]
    flows = json.loads(report_json)["flows"] if report_json else []
    return next((flow for flow in flows if (flow["src"], flow["dst"]) == (true_flow["src"], true_flow["dst"])), {})


def get_verdict(flow: Json) -> str | None:
    return (flow.get("verdict") or {}).get("limit")


def score_flow(report_json: str, truth: Json, point: str) -> Iterator[ScoredCase]:
    flow, scenario = find_main_flow(report_json, truth), truth["scenario"]
    if limit := scenario["limit"]:
        yield ScoredCase("verdict", get_verdict(flow) == limit, f"{get_verdict(flow)}, expected {limit}")
    reported_rules = {finding["rule"] for finding in flow.get("findings", [])}
    for rule in scenario["findings"]:
        yield ScoredCase("finding: reported", rule in reported_rules, f"{rule} missing")
    false_positives = sorted(reported_rules & _get_impossible_findings(truth))
    yield ScoredCase(
        "finding: no false positive", bool(flow) and not false_positives, ", ".join(false_positives) or "no such flow"
    )
    yield ScoredCase("capture point", flow.get("capture_point") == point, f"{flow.get('capture_point')}")
    expected, actual = scenario["traffic"][0]["cc"], flow.get("congestion_control")
    yield ScoredCase("algorithm: not misidentified", actual in (expected, "unknown"), f"{actual}, expected {expected}")
    is_long_enough = scenario["traffic"][0]["seconds"] >= MIN_IDENTIFICATION_DURATION_S
    if limit in CWND_LIMITED and expected in IDENTIFIABLE_ALGORITHMS and is_long_enough:
        yield ScoredCase("algorithm: identified", actual == expected, f"{actual}, expected {expected}")
    yield from _score_metrics(flow, truth, point)


def _get_impossible_findings(truth: Json) -> set[str]:
    scenario = truth["scenario"]
    possible = {
        "policer": scenario["path"]["police_rate"],
        "no_sack": "tcp_sack" in scenario["sender_sysctl"],
        "no_window_scaling": "tcp_window_scaling" in scenario["receiver_sysctl"],
        "zero_window": any("ZeroWindow" in name for name in truth["kernel_counters"]["receiver"]),
        "reordering": scenario["path"]["reorder"],
    }
    never = {"capture_loss", "one_direction", "window_scale_unknown"}
    return {*scenario["absent"], *never, *(rule for rule, is_possible in possible.items() if not is_possible)}


def _score_value(name: str, actual: float | None, expected: float, rel_tol: float, abs_tol: float = 0) -> ScoredCase:
    is_correct = actual is not None and abs(actual - expected) <= max(rel_tol * expected, abs_tol)
    return ScoredCase(f"{name} within {rel_tol:.0%}", is_correct, f"{actual}, expected {expected:.5g}")


def _score_metrics(flow: Json, truth: Json, point: str) -> Iterator[ScoredCase]:
    scenario, true_flow = truth["scenario"], truth["flows"][0]
    path, is_only_flow = scenario["path"], len(truth["flows"]) == 1
    if not scenario["deadline"]:
        yield _score_value("bytes", flow.get("bytes"), true_flow["bytes"], 0.02)
    if is_only_flow:
        yield _score_value("min RTT", (flow.get("rtt") or {}).get("min_ms"), path["rtt"] * 1000, 0.05, abs_tol=1.5)
    countable = point == "sender" or not scenario["ipv6"]  # without IP IDs, a lost retransmission is undetectable
    if (drops := sum(true_flow["drops"].values())) >= MIN_DROP_COUNT and countable:
        yield _score_value("loss rate", flow.get("loss_rate"), drops / true_flow["data_segments"], 0.1)
    if scenario["limit"] == "bottleneck_bandwidth" and is_only_flow and not path["cross_load"]:
        yield _score_value("bottleneck", flow.get("bottleneck_bps"), path["rate"], 0.05)


def is_cwnd_observable(truth: Json) -> bool:
    """Return whether bytes in flight equal cwnd, which holds only for a cwnd-limited flow without BBR."""
    scenario = truth["scenario"]
    return (
        scenario["limit"] in CWND_LIMITED and scenario["traffic"][0]["cc"] != "bbr" and "samples" in truth["flows"][0]
    )


def score_cwnd(series_csv: str, truth: Json) -> ScoredCase:
    """Compare the estimated cwnd with each `tcp_info` sample in state TCP_CA_Open."""
    true_flow, samples = truth["flows"][0], truth["flows"][0]["samples"]
    series = [r for r in csv.DictReader(io.StringIO(series_csv)) if r["src"] == true_flow["src"] and r["cwnd_segments"]]
    times = [float(row["epoch"]) for row in series]
    errors = [
        abs(float(series[max(0, bisect.bisect(times, time) - 1)]["cwnd_segments"]) - cwnd) / cwnd
        for time, cwnd, state in zip(samples["epoch"], samples["cwnd"], samples["ca_state"], strict=True)
        if series and state == TCP_CA_OPEN
    ]
    error = statistics.median(errors) if errors else 1.0
    return ScoredCase("cwnd: median error under 5%", error <= 0.05, f"{error:.1%}")


class FlowOutcome(NamedTuple):
    """The results that must be invariant under capture impairments."""

    verdict: str | None
    retransmissions: int  # data only: a capture without the handshake has no SYN retransmissions


def parse_outcome(report_json: str, truth: Json) -> FlowOutcome:
    flow = find_main_flow(report_json, truth)
    return FlowOutcome(get_verdict(flow), _count_data_retransmissions(flow))


def get_true_outcome(truth: Json) -> FlowOutcome:
    return FlowOutcome(truth["scenario"]["limit"], _count_data_retransmissions(truth["flows"][0]))


def _count_data_retransmissions(flow: Json) -> int:
    return sum(count or 0 for kind, count in (flow.get("retransmissions") or {}).items() if kind != "handshake")
