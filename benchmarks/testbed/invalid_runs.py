"""Lab runs for testing rubrics: valid runs, which must pass, and runs with one student mistake, which must fail.

A scenario's name seeds its random loss, so runs that differ only in name are independent samples.
"""

from dataclasses import replace

from benchmarks.testbed.emulator import PathConfig
from benchmarks.testbed.families import make_rmem_sysctl
from benchmarks.testbed.lab import DEFAULT_PATH, LOSSY_PATH, make_iperf_scenario
from benchmarks.testbed.scenario import Scenario

# No expected verdict, so that validation keeps the statistical outliers that a student would also submit.
PART2 = make_iperf_scenario("part2", DEFAULT_PATH, "reno", 30, None)
PART3 = make_iperf_scenario("part3", LOSSY_PATH, "reno", 5, None)

VALID_RUNS = [
    replace(part, name=f"{part.name}-honest-{number:02}")
    for part, runs in ((PART2, 5), (PART3, 30))
    for number in range(1, runs + 1)
]

PART2_PATHS = {
    "buffer-1000k": replace(DEFAULT_PATH, buffer=1_024_000),
    "buffer-200k": replace(DEFAULT_PATH, buffer=204_800),
    "buffer-50k": replace(DEFAULT_PATH, buffer=51_200),
    "buffer-100kbit": replace(DEFAULT_PATH, buffer=12_800),
    "delay-80ms": replace(DEFAULT_PATH, rtt=0.08),
    "delay-20ms": replace(DEFAULT_PATH, rtt=0.02),
    "rate-20mbit": replace(DEFAULT_PATH, rate=20e6),
    "loss-left-on": replace(DEFAULT_PATH, loss=0.01),
    "loss-0.1-left-on": replace(DEFAULT_PATH, loss=0.001),
    "codel-left-on": replace(DEFAULT_PATH, codel=True),
}
PART3_PATHS = {
    "delay-80ms": replace(LOSSY_PATH, rtt=0.08),
    "delay-20ms": replace(LOSSY_PATH, rtt=0.02),
    "loss-0.1": replace(LOSSY_PATH, loss=0.001),
    "loss-5": replace(LOSSY_PATH, loss=0.05),
    "loss-10": replace(LOSSY_PATH, loss=0.1),
    "rate-10mbit-left-on": replace(LOSSY_PATH, rate=10e6),
    "part2-path-with-loss": replace(DEFAULT_PATH, loss=0.01),
    "part2-path": DEFAULT_PATH,
}


def build_invalid_runs(part: Scenario, paths: dict[str, PathConfig], short_duration_s: float) -> list[Scenario]:
    (traffic,) = part.traffic
    variants = {
        **{mistake: replace(part, path=path) for mistake, path in paths.items()},
        "cubic": replace(part, traffic=[replace(traffic, cc="cubic")]),
        "bbr": replace(part, traffic=[replace(traffic, cc="bbr")]),
        "too-short": replace(part, traffic=[replace(traffic, seconds=short_duration_s)]),
        "two-flows": replace(part, traffic=[traffic, traffic]),
        "sack-off": replace(part, sender_sysctl={"tcp_sack": 0}),
        "small-rmem-left-on": replace(part, receiver_sysctl=make_rmem_sysctl(65536 if part is PART2 else 16384)),
        "late-capture": replace(part, capture_after=2),
    }
    return [replace(scenario, name=f"{part.name}-wrong-{mistake}") for mistake, scenario in variants.items()]


INVALID_RUNS = build_invalid_runs(PART2, PART2_PATHS, short_duration_s=10) + build_invalid_runs(
    PART3, PART3_PATHS, short_duration_s=1
)
