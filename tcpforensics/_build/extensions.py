"""Writes each extension's joined source and translates it to C."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

from tcpforensics._build.declarations import BUILTIN_TYPES, declare_field_table, declare_module
from tcpforensics._build.rewriter import rewrite_modules
from tcpforensics._build.sources import Package, get_defined_name
from tcpforensics.common.installation import CORE_EXTENSION, get_extension_name, hash_sources

SOURCE_HEADER = """\
# cython: language_level=3, annotation_typing=False, infer_types=True, wraparound=False, initializedcheck=False
# cython: auto_pickle=False, binding=False, cpow=True, emit_code_comments=False
from __future__ import annotations
import cython
from tcpforensics.common.installation import check_source_hash
from tcpforensics.common.native import copy_native"""
PXD_HEADER = 'cimport cython\ncdef extern from "fields.h":\n    int add_field_descriptors(dict) except -1'
RUN_CYTHON = "import gc; gc.disable(); from Cython.Compiler.Main import setuptools_main; setuptools_main()"
# Keeps the optimiser's time for the package's own functions. Each pattern matches a prefix of C function names.
FUNCTION_ATTRIBUTES = {
    'optimize("O0")': r"__pyx_p[wf]_\w+_\d*(?:{cpdef_names})\b|__pyx_tp_(?:clear|traverse|init)_",  # Python wrappers
    "noinline, cold": "__Pyx_(?:AddTraceback|Raise)",
    "noinline": r"__Pyx_+(?:PyObject_(?!IsTrue)|PyLong_As_|PyNumber_|ParseKeywords|GetModuleGlobal|Call|AllocateExt)",
}


def write_lines(path: Path, *lines: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")


def write_extension(package: Package, extension: str, directory: Path) -> Path:
    """Write the joined module of `extension` and its declarations under `directory`. Return the module's path."""
    trees, path = rewrite_modules(package), directory.joinpath(extension, *extension.split(".")).with_suffix(".py")
    modules = [module for module in trees if get_extension_name(module) == extension]
    source, pxd = [SOURCE_HEADER, format_hash_check(package)], [PXD_HEADER]
    types = [*BUILTIN_TYPES, *(name for name, module in package.native.items() if module in modules)]
    if extension != CORE_EXTENSION:  # calls the core through function pointers, so its methods are not declared inline
        core = {module: tree for module, tree in trees.items() if module not in modules}
        core_pxd = "\n".join(line for module in core for line in declare_module(package, module, core[module]))
        write_lines(path.with_name("_compiled.pxd"), "cimport cython", core_pxd.replace(" inline ", " "))
        types = [*BUILTIN_TYPES, *package.native]
        pxd += [f"from {CORE_EXTENSION} cimport {name}" for name, module in package.native.items() if module in core]
        for origin, alias in (pair for module in modules for pair in package.list_imports(module) if pair[0] in core):
            name = package.get_joined_name(origin, alias.name)
            if f" {name}(" in core_pxd:
                pxd.append(f"from {CORE_EXTENSION} cimport {name}")
            elif name not in package.native and alias.name not in package.find_constants(origin):
                source.append(f"from {CORE_EXTENSION} import {name}")
    source += [ast.unparse(trees[module]) for module in modules]
    source.append(f"add_field_descriptors({{{', '.join(f'{name!r}: {name}' for name in types)}}})")
    write_lines(path.with_name("__init__.py"))
    write_lines(path, *source, f"EXPORTS = { {module: list_exports(package, module) for module in modules} }")
    write_lines(path.with_suffix(".pxd"), *pxd, *(s for m in modules for s in declare_module(package, m, trees[m])))
    return path


def format_hash_check(package: Package) -> str:
    """Return the statement that checks the compiled modules, and the modules whose constants they embed."""
    modules = list(package.compiled)
    for module in modules:
        origins = {o for o, alias in package.list_imports(module) if alias.name in package.find_constants(module)}
        modules += origins.difference(modules)
    paths = sorted(package.paths[module].relative_to(package.directory).as_posix() for module in modules)
    return f"check_source_hash({' '.join(paths)!r}.split(), {hash_sources(package.directory, paths)!r})"


def list_exports(package: Package, module: str) -> dict[str, str | float]:
    """Map each public name that `module` defines to its joined name, or for a constant to its value."""
    names = [getattr(node, "name", get_defined_name(node)) for node in package.trees[module].body]
    constants = package.find_constants(module)
    return {name: constants.get(name, package.get_joined_name(module, name)) for name in names if name[:1].isalpha()}


def translate_extension(package: Package, extension: str, directory: Path) -> Path:
    """Translate `extension` in a subprocess, so that extensions translate in parallel. Return the C file's path."""
    path = write_extension(package, extension, directory)
    subprocess.run([sys.executable, "-c", RUN_CYTHON, str(path)], check=True)
    code = path.with_suffix(".c").read_text(encoding="utf-8")
    names = "|".join(re.findall(r"cpdef [^(]* (\w+)\(", path.with_suffix(".pxd").read_text(encoding="utf-8")))
    for attribute, pattern in FUNCTION_ATTRIBUTES.items() if os.name != "nt" else ():
        declaration = rf"(?m)^static (?:CYTHON_INLINE )?(?=[\w *]+[ *](?:{pattern.format(cpdef_names=names)})\w*\()"
        code = re.sub(declaration, f"static __attribute__(({attribute})) ", code)
    write_lines(path.with_suffix(".c"), code, *declare_field_table(package, extension))
    return path.with_suffix(".c")
