"""Records any of the benchmark's sets, with the recorder that the set needs."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.options import matches_any

# Lazy, because the recorders need Linux-only modules and scoring is portable.
lazy from benchmarks.incidents.case import SCENARIOS
lazy from benchmarks.incidents.worker import load_scenarios
lazy from benchmarks.stacks.record import record_stacks
lazy from benchmarks.testbed.record import record_all
lazy from benchmarks.testbed.sets import get_scenarios

SET_NAMES = ("incidents", "stacks", "ordinary", "wide", "lab")


def record_set(set_name: str, directory: Path, seeds: Sequence[int], patterns: Sequence[str]) -> None:
    """Add the missing recordings of the scenarios that match `patterns` to `directory`."""
    if set_name == "incidents":
        _record_incidents(directory, seeds, patterns)
    elif set_name == "stacks":
        record_stacks(directory, seeds, patterns)
    else:
        record_all([each for each in get_scenarios(set_name, seeds) if matches_any(each.name, patterns)], directory)


def _record_incidents(directory: Path, seeds: Sequence[int], patterns: Sequence[str]) -> None:
    load_scenarios()
    for seed in seeds:
        missing = [
            name
            for name in SCENARIOS
            if matches_any(f"{name}-{seed}", patterns) and not (directory / f"{name}-{seed}.pcap.gz").exists()
        ]
        command = [sys.executable, "-m", "benchmarks.incidents", str(directory.resolve()), f"--seed={seed}"]
        if missing and subprocess.run([*command, "--only", *missing], stdout=sys.stderr).returncode:
            click.echo(f"seed {seed}: not every incident was recorded; run the command again to retry", err=True)
