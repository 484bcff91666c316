"""Measures the wall time and peak memory of processes."""

import math
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

Argv = Sequence[object]
TIMEOUT_EXIT_STATUS = 124  # of timeout(1)
# Removed from the environment: an installed program has cached bytecode and buffered output.
EXCLUDED_ENV_VARS = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")


class ResourceUsage(NamedTuple):
    """Wall time and peak RSS. Both are NaN if the command failed, which propagates to derived values."""

    seconds: float
    megabytes: float


FAILED = ResourceUsage(math.nan, math.nan)


@dataclass
class ProcessTimer:
    runs: int
    timeout: int
    failures: list[str] = field(default_factory=list)

    def measure_commands(self, *commands: Argv) -> list[ResourceUsage]:
        """Return each command's median time and maximum memory. Runs alternate, so load affects all equally."""
        costs: list[list[ResourceUsage]] = [[] for _ in commands]
        for _ in range(self.runs):
            for command, samples in zip(commands, costs, strict=True):
                if FAILED not in samples:
                    samples.append(self._measure_once([str(argument) for argument in command]))
        return [
            FAILED
            if FAILED in command_costs
            else ResourceUsage(median(c.seconds for c in command_costs), max(c.megabytes for c in command_costs))
            for command_costs in costs
        ]

    def _measure_once(self, command: list[str]) -> ResourceUsage:
        """Run `command`. An argument that starts with `OUT.` becomes a path in a new temporary directory."""
        environment = {name: value for name, value in os.environ.items() if name not in EXCLUDED_ENV_VARS}
        with tempfile.TemporaryDirectory() as temp_directory:
            argv = [
                str(Path(temp_directory, argument)) if argument.startswith("OUT.") else argument for argument in command
            ]
            # Linux includes the parent's RSS in a child's peak, so the parent must be a small process: GNU time.
            peak_rss_path = Path(temp_directory, "peak")
            measured = [
                "time",
                "-q",
                "-f",
                "%M",
                "-o",
                str(peak_rss_path),
                "timeout",
                "--foreground",
                str(self.timeout),
                *argv,
            ]
            start = time.perf_counter()
            result = subprocess.run(measured, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            cost = ResourceUsage(time.perf_counter() - start, int(peak_rss_path.read_text()) * 1024 / 1e6)
        if not result.returncode:
            return cost
        messages = result.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {result.returncode}"]
        reason = f"timed out after {self.timeout} s" if result.returncode == TIMEOUT_EXIT_STATUS else messages[-1]
        self.failures.append(f"{shlex.join(command)}: {reason}")
        click.echo(self.failures[-1], err=True)
        return FAILED
