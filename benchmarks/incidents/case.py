"""The known answer of a scenario, its tshark checks, and the scenario registry."""

import math
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.incidents.lab import Lab

SYN = "tcp.flags.syn==1 && tcp.flags.ack==0"
RESET = "tcp.flags.reset==1"
RETRANSMISSION = "(tcp.analysis.retransmission || tcp.analysis.out_of_order) && tcp.len>0"
NETWORK_CAUSES = ["packet_loss", "timeouts", "policer", "mtu_black_hole", "receive_window", "send_buffer"]


@dataclass
class Check:
    """The number of frames that match `display_filter` must be in [minimum, maximum]."""

    display_filter: str
    minimum: int = 1
    maximum: float = math.inf


NO_RETRANSMISSION = Check(RETRANSMISSION, 0, 0)


def build_delay_check(port: int, delay_s: float, count: int = 1) -> Check:
    """At least `count` data segments from `port` follow a gap of about `delay_s` in their connection."""
    return Check(f"tcp.srcport=={port} && tcp.len>0 && tcp.time_delta>{0.8 * delay_s - 0.08:.3f}", count)


@dataclass
class Case:
    """`docs/benchmarks.md` describes the keys. `excluded` is written as the key `not`."""

    what: str
    lead: list[str]
    checks: list[Check]
    also: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    side: list[str] = field(default_factory=list)
    lost_s: float | None = None
    findings: list[str] = field(default_factory=list)
    not_high: list[str] = field(default_factory=list)
    endpoint: str | None = None

    def build_entry(self) -> dict[str, object]:
        optional = {"also": self.also, "not": self.excluded, "side": self.side, "findings": self.findings}
        entry: dict[str, object] = {"what": self.what, "lead": self.lead}
        entry |= {key: value for key, value in optional.items() if value}
        entry |= {key: value for key, value in (("not_high", self.not_high), ("endpoint", self.endpoint)) if value}
        return entry | ({"lost_s": round(self.lost_s, 2)} if self.lost_s else {})


type Scenario = Callable[[Lab], Case]
SCENARIOS: dict[str, Scenario] = {}


def register_scenario(scenario: Scenario) -> Scenario:
    SCENARIOS[scenario.__name__.removeprefix("record_")] = scenario
    return scenario


def verify_capture(path: Path, checks: list[Check]) -> None:
    """Raise RuntimeError if tshark's frame count for a check is out of range."""
    statistic = ",".join(["io,stat,0", *(check.display_filter for check in checks)])
    preferences = ["-o", "tcp.desegment_tcp_streams:FALSE", "-o", "tcp.check_checksum:TRUE"]
    result = subprocess.run(
        ["tshark", "-nq", "-r", path, *preferences, "-z", statistic], capture_output=True, text=True
    )
    row = next((line for line in result.stdout.splitlines() if "<>" in line), None)
    if row is None:
        raise RuntimeError(f"tshark printed no statistics: {result.stderr[-300:]}")
    for check, cell in zip(checks, row.split("|")[2::2], strict=False):
        if not check.minimum <= int(cell) <= check.maximum:
            raise RuntimeError(f"{int(cell)} frames match {check}")
