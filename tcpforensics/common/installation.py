"""Imports each module marked `# cython:` from its extension, if the package was compiled.

Under `python -m` this runs with the working directory on `sys.path`, so it imports only what `runpy` has loaded.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import source_hash
lazy from collections.abc import Sequence
lazy from types import ModuleType

CORE_EXTENSION = "tcpforensics._compiled"
PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))


class StaleExtensionError(ImportError):
    def __str__(self) -> str:
        return f"the extensions in {PACKAGE_DIRECTORY} do not match its sources; reinstall, or delete _compiled*"


def get_extension_name(module_name: str) -> str:
    return f"{CORE_EXTENSION}_tools" if module_name.startswith("tcpforensics.tools.") else CORE_EXTENSION


def is_compiled() -> bool:
    """Search only `PACKAGE_DIRECTORY`: an editable install would also find the extension of another checkout."""
    return PathFinder.find_spec(CORE_EXTENSION, [PACKAGE_DIRECTORY]) is not None


def hash_sources(directory: str | os.PathLike[str], relative_paths: list[str]) -> bytes:
    hashes = []
    for path in relative_paths:
        with open(f"{directory}/{path}", "rb", buffering=0) as file:
            hashes.append(source_hash(file.read()))
    return source_hash(b"".join(hashes))


def check_source_hash(relative_paths: list[str], expected_hash: bytes) -> None:
    """Each extension calls this first, with the files that it was built from."""
    try:
        if hash_sources(PACKAGE_DIRECTORY, relative_paths) != expected_hash:
            raise StaleExtensionError
    except FileNotFoundError:
        raise StaleExtensionError from None


class ExtensionImporter:
    """A meta path finder and loader. It loads an extension on the first import of one of its modules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("tcpforensics.") else None
        if spec and spec.origin:
            with open(spec.origin, "rb", buffering=0) as file:
                if file.read(9) == b"# cython:":
                    return ModuleSpec(name, self, origin=spec.origin)  # type: ignore[arg-type]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Use the default module type."""

    def exec_module(self, module: ModuleType) -> None:
        extension = import_module(get_extension_name(module.__name__))
        if module.__name__ not in extension.EXPORTS:
            raise StaleExtensionError
        for name, value in extension.EXPORTS[module.__name__].items():
            setattr(module, name, getattr(extension, value) if isinstance(value, str) else value)


def install_importer() -> None:
    if is_compiled():
        sys.meta_path.insert(0, ExtensionImporter())
