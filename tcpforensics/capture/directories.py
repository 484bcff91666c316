"""Expands file and directory arguments to a list of files."""

import os
from collections.abc import Iterable

from tcpforensics.common.source import get_source_name
from tcpforensics.errors import InputError


def expand_paths(paths: Iterable[str]) -> list[str]:
    """Replace each directory in `paths` with its non-hidden files, recursively, and remove duplicates."""
    by_real_path: dict[str, str] = {}
    for path in paths:
        expanded = _list_files(path) if path != "-" and os.path.isdir(path) else [path]
        if not expanded:
            raise InputError(f"{get_source_name(path)}: the directory holds no files")
        for file in expanded:
            by_real_path.setdefault(os.path.realpath(file), file)
    return list(by_real_path.values())


def _list_files(directory: str) -> list[str]:
    """Omit FIFOs, which would block. Keep unreadable paths, so that the reader reports them."""
    file_paths: list[str] = []
    for parent, directories, files in os.walk(directory, onerror=lambda error: file_paths.append(error.filename)):
        directories[:] = sorted(name for name in directories if not name.startswith("."))
        paths = (os.path.join(parent, name) for name in sorted(files) if not name.startswith("."))
        file_paths.extend(path for path in paths if os.path.isfile(path) or not os.path.exists(path))
    return file_paths
