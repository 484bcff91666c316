"""Property tests: equivalent captures give equal results, and the invariants hold for any input."""

import heapq
import json
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from random import Random

import pytest
from pytest import approx

import tcpforensics
from benchmarks import impairments, pcap
from tcpforensics.common.installation import is_compiled
from tcpforensics.metrics import Metrics
from tests import packets as p
from tests.analysis.invariants import assert_invariants, get_all_metrics, summarize_capture
from tests.timeline import CAPTURE_POINTS, TimelineSetup, get_events, read_flows, simulate_capture
from tests.tracking.test_acks_and_windows import ZERO_WINDOW
from tests.tracking.test_retransmissions import FAST_RETRANSMIT, OUTAGE, TAIL_LOSS
from tests.tracking.test_spurious import REORDERED

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_pcaps"
FRAME_COUNT = 500  # of each sample; enough for several recoveries
SAMPLE_NAMES = ["packet_loss.pcap", "packet_loss_receiver.pcap.gz", "nagle_delayed_ack.pcap.gz"]
ADDRESS_METRICS = {"src", "dst", "src_host", "dst_host", "server_host", "client_host"}
DUPLICATE_METRICS = {"capture_duplicates", "change_frame"}
SEEDS = range(100)


@cache
def load_records(name):
    return list(pcap.read_records(pcap.load_capture(SAMPLES / name)))[:FRAME_COUNT]


@cache
def analyze_baseline(name):
    return read_flows(pcap.encode_capture(load_records(name)))


def analyze_impaired(name, kind):
    return read_flows(impairments.impair_capture(pcap.encode_capture(load_records(name)), kind))


def count_events(capture, flow):
    return Counter((event.name, event.seq) for event in get_events(capture, flow) if event.name != "capture_duplicate")


def assert_metrics_equal(actual, expected, ignored=frozenset()):
    for name in sorted(expected.keys() - ignored):
        value = expected[name]
        assert actual[name] == (approx(value, rel=1e-6, abs=1e-6) if isinstance(value, float) else value), name


@pytest.mark.parametrize("name", SAMPLE_NAMES)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("wrap", set()),
        ("shifted-time", set()),
        ("shifted-addresses", ADDRESS_METRICS),
        *((kind, set()) for kind in ("pcapng", "vlan", "sll2", "vxlan")),
        *((f"duplicates{how}", DUPLICATE_METRICS) for how in ("", "-mac", "-vlan", "-ttl", "-interface", "-any")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_equivalent_captures_give_equal_results(name, kind, changes):
    (capture, flows), (baseline_capture, baseline_flows) = analyze_impaired(name, kind), analyze_baseline(name)
    for flow, baseline_flow in zip(flows, baseline_flows, strict=True):
        assert count_events(capture, flow) == count_events(baseline_capture, baseline_flow)
        assert_metrics_equal(get_all_metrics(flow), get_all_metrics(baseline_flow), {*changes, "tunnel_bytes"})


@pytest.mark.parametrize("name", SAMPLE_NAMES[:2])
@pytest.mark.parametrize(
    "kind",
    [
        *("drops", "drops-in-runs", "no-handshake", "no-ip-id", "duplicates-no-ip-id", "ipv6", "gro"),
        *("skew-data-late", "skew-acks-late", "clock-step", "clock-1ms", "clock-10ms", "snap-54", "snap-68", "snap-96"),
    ],
)
def test_impaired_capture_preserves_verdict_and_retransmission_count(name, kind):
    capture, flows = analyze_impaired(name, kind)
    assert_invariants(capture, flows)
    assert flows[0].limit == analyze_baseline(name)[1][0].limit == "packet_loss"
    assert Metrics(flows[0])["resends"] == approx(
        Metrics(analyze_baseline(name)[1][0])["resends"], abs=int("drops" in kind)
    )


def test_connections_are_analyzed_independently():
    record_sets = [
        load_records(SAMPLE_NAMES[0]),
        impairments.change_addresses(load_records(SAMPLE_NAMES[1])),
        load_records(SAMPLE_NAMES[2]),
    ]
    record_sets = [
        list(impairments.shift_time(records, record_sets[0][0].micros - records[0].micros)) for records in record_sets
    ]
    _, merged = read_flows(pcap.encode_capture(heapq.merge(*record_sets, key=lambda record: record.micros)))
    isolated = [flow for records in record_sets for flow in read_flows(pcap.encode_capture(records))[1]]
    for flow, other in zip(*(sorted(flows, key=lambda f: (f.src, f.dst)) for flows in (merged, isolated)), strict=True):
        assert_metrics_equal(get_all_metrics(flow), get_all_metrics(other), {"stream", "change_frame"})


def generate_timeline_line(random, time):
    def generate_range():
        start = 1 + 500 * random.randrange(24) + random.choice([0, 0, 0, -1, 1])
        return f"{start}:{start + random.choice([0, 1, 100, 1000, 1000, 1000, 4000])}"

    tokens = [token for token in ("syn", "fin", "rst", "ece", "ce", "lost", "missed", "psh") if random.random() < 0.03]
    tokens += [generate_range()] * (random.random() < 0.6) + [f"ack {1 + 500 * random.randrange(24)}"] * (
        random.random() < 0.6
    )
    tokens += [f"win {random.choice([0, 1, 1000, 60000])}", f"id {random.randrange(300)}"] * (random.random() < 0.2)
    tokens += ["sack", generate_range(), generate_range()] * (random.random() < 0.25 and "syn" not in tokens)
    return f"{time:.4f} {random.choice('<>')} {' '.join(tokens)}"


def generate_setup(random):
    return TimelineSetup(
        at=random.choice(list(CAPTURE_POINTS)),
        ip_ids=random.choice(["counted", "zero", "random", "none"]),
        scale=random.choice([None, 0, 7]),
        only=random.choice(["<>"] * 6 + ["<", ">"]),
        snap=random.choice([96] * 4 + [54, 68]),
        **{name: random.random() < 0.7 for name in ("timestamps", "sack", "handshake")},
    )


def generate_random_capture(seed):
    random, time, lines = Random(seed), 0.0, []
    for _ in range(random.randrange(1, 60)):
        time += random.choice([0, 0, 0.001, 0.001, 0.04, 0.3, 6])
        lines.append(generate_timeline_line(random, time))
    return p.build_pcap(frame for _, frame in simulate_capture("\n".join(lines), generate_setup(random)))


def generate_mutated_capture(seed):
    """Return a valid timeline's capture with random frames dropped, duplicated, swapped, retimed or bit-flipped."""
    random = Random(seed)
    timeline = random.choice([FAST_RETRANSMIT, OUTAGE, TAIL_LOSS, REORDERED, ZERO_WINDOW])
    frames = [frame for _, frame in simulate_capture(timeline, generate_setup(random))]
    for _ in range(random.randrange(1, 8)):
        index, other = random.randrange(len(frames)), random.randrange(len(frames))
        data = bytearray(frames[index].data)
        data[random.randrange(14, len(data))] ^= 1 << random.randrange(8)
        shift = random.choice([-1, 1]) * 10 ** random.randrange(5, 11)
        frames[index : index + 1] = random.choice(
            [
                [frames[other]],
                [frames[index], frames[other]],
                [frames[index]._replace(data=bytes(data))],
                [frames[index]._replace(time=frames[index].time + shift)],
            ]
        )
    return p.build_pcap(frames)


@pytest.mark.parametrize("make", [generate_random_capture, generate_mutated_capture])
@pytest.mark.parametrize("seed", SEEDS)
def test_invariants_hold_for_random_captures(make, seed):
    assert_invariants(*read_flows(make(seed)))


def test_zero_duration_flow_has_no_rate():
    assert_invariants(*read_flows(generate_random_capture(607)))


@pytest.mark.skipif(not is_compiled(), reason="only the plain form is installed")
def test_compiled_and_interpreted_results_are_equal(tmp_path):
    package, binaries = Path(tcpforensics.__file__).parent, shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(package, tmp_path / "tcpforensics", ignore=binaries)
    for directory in ("tests", "rules"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=binaries)
    paths = [SAMPLES / name for name in (*SAMPLE_NAMES, "policer.pcap.gz", "timeouts.pcap.gz", "reordering.pcap.gz")]
    generated = [make(seed) for make in (generate_random_capture, generate_mutated_capture) for seed in range(40)]
    for number, capture in enumerate(
        [*generated, impairments.impair_capture(pcap.encode_capture(load_records(SAMPLE_NAMES[0])), "wrap")]
    ):
        paths.append(tmp_path / f"{number}.pcap")
        paths[-1].write_bytes(capture)
    command = [sys.executable, "-m", "tests.analysis.invariants", *map(str, paths)]
    interpreted = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert not interpreted["compiled"]
    for path, expected in zip(paths, interpreted["outcomes"], strict=True):
        actual = summarize_capture(path)
        assert actual["events"] == expected["events"], path.name
        for flow, interpreted_flow in zip(actual["flows"], expected["flows"], strict=True):
            assert_metrics_equal(flow, interpreted_flow)
