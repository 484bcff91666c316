"""Column-aligned Markdown tables, and the version and hardware strings printed with them."""

import os
import platform
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

import click


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [header, *rows]
    widths = [max(4, *map(len, column)) for column in zip(*cells, strict=True)]
    separator = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    click.echo(f"\n### {title}\n")
    for first, *rest in (header, separator, *cells[1:]):
        click.echo(f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True)])} |")


def get_version(*command: str) -> str:
    """Return the first output line of `command`. Raise ClickException if the program is missing or fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise click.ClickException(f"cannot run {command[0]}: {error.strerror}") from None
    lines = (result.stdout or result.stderr).strip().splitlines()
    if result.returncode or not lines:
        raise click.ClickException(f"{' '.join(command)} failed: {lines[-1] if lines else 'no output'}")
    return lines[0]


def describe_hardware() -> str:
    names = (
        line.split(":")[1].strip() for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    )
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{next(names, platform.machine())}, {os.cpu_count()} cores, {memory_gib:.0f} GiB; "
        f"Linux {platform.release()}; Python {platform.python_version()}"
    )
