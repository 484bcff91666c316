"""Reads the `submission_metadata.yml` of a Gradescope export."""

import os
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

lazy import yaml

from tcpforensics.errors import InputError
from tcpforensics.grading.submission_scanner import ROSTER_NAME

MAX_ROSTER_DEPTH = 32  # YAML nesting depth; far above that of a real export
MAX_ROSTER_BYTES = 64 << 20  # a roster also holds the results of all earlier attempts


@cache
def read_roster(path: str) -> dict[str, tuple[str, str]]:
    """Read Gradescope's mapping from numbered submission directory to (name, id)."""
    if os.path.getsize(path) > MAX_ROSTER_BYTES:
        raise InputError(f"{ROSTER_NAME}: larger than the limit of {MAX_ROSTER_BYTES >> 20} MiB")
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # both construct only str, list and dict
    try:
        data = Path(path).read_bytes()
        events = yaml.parse(data, loader)
        deltas = (isinstance(e, yaml.CollectionStartEvent) - isinstance(e, yaml.CollectionEndEvent) for e in events)
        if any(depth > MAX_ROSTER_DEPTH for depth in accumulate(deltas)):  # the C loader would overflow its stack
            raise RecursionError
        entries = yaml.load(data, loader)
        return {directory: _parse_team(entry[":submitters"]) for directory, entry in entries.items()}
    except yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError:
        raise InputError(f"{ROSTER_NAME}: not as Gradescope writes it; remove it to grade by submission id") from None


def _parse_team(members: list[dict[str, Any]]) -> tuple[str, str]:
    ids = (member.get(":sid") or member.get(":email", "") for member in members)
    return ", ".join(member[":name"] for member in members), ", ".join(ids)
