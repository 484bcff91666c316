"""Click options shared by the benchmark commands."""

import shlex
import sys
from collections.abc import Iterable
from fnmatch import fnmatch

import click

CONTEXT_SETTINGS = {"show_default": True, "help_option_names": ["-h", "--help"]}

product_option = click.option(
    "--command",
    "product",
    default=shlex.join([sys.executable, "-m", "tcpforensics"]),
    show_default="python -m tcpforensics",
    callback=lambda _context, _parameter, text: shlex.split(text),
    help="Command that runs tcpforensics.",
)
only_option = click.option(
    "--only", multiple=True, default=["*"], help="Select the names that match this glob. Repeatable."
)


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
