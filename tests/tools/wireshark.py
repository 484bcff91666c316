"""Runs tshark as the test oracle."""

import shutil
import subprocess
from functools import cache

import pytest


def run_tshark(*arguments):
    return subprocess.run(
        ["tshark", "-n", *map(str, arguments)], capture_output=True, encoding="utf-8", check=True
    ).stdout


@cache
def get_tshark_version():
    return run_tshark("-v").split()[2] if shutil.which("tshark") else None


def require_tshark(version_prefix=""):
    return pytest.mark.skipif(
        not (get_tshark_version() or "").startswith(version_prefix) or not get_tshark_version(),
        reason=f"needs tshark {version_prefix}",
    )


def read_field_values(path, field_name):
    """Return (frame, value) for each frame of `path` that has `field_name`."""
    lines = run_tshark(
        "-r", path, "-Y", field_name, "-T", "fields", "-e", "frame.number", "-e", field_name
    ).splitlines()
    return [line.split("\t") for line in lines]
