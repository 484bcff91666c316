"""An input as the caller names it: a path, "-" for standard input, or a binary file object."""

import io
import os
from collections.abc import Callable
from typing import IO

type Source = str | os.PathLike[str] | IO[bytes] | io.IOBase
type Progress = Callable[[int, int | None], None]  # bytes read, and the total if it is known


def get_source_path(source: Source) -> str | None:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) and source != "-" else None


def get_source_name(source: Source) -> str:
    """Return a printable, single-line name for `source`."""
    name = "standard input" if source == "-" else get_source_path(source) or getattr(source, "name", None)
    if not isinstance(name, str):
        return "the capture"
    return name if name.isprintable() else repr(name)


def get_source_size(source: Source) -> int | None:
    """Return None unless `source` is the path of a regular file, the only kind that can be reopened."""
    path = get_source_path(source)
    return os.path.getsize(path) if path and os.path.isfile(path) else None
