"""Compile the modules marked `# cython:`. Without a C compiler, the same source runs as plain Python."""

import os
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

# An empty parent package, so that the imports below do not execute tcpforensics/__init__.py.
sys.modules["tcpforensics"] = ModuleType("tcpforensics")
sys.modules["tcpforensics"].__path__ = [os.path.abspath("tcpforensics")]

from tcpforensics._build.checks import find_violations
from tcpforensics._build.extensions import translate_extension, write_lines
from tcpforensics._build.sources import Package
from tcpforensics.common.installation import get_extension_name

MODE = os.environ.get("TCPFORENSICS_BUILD", "auto")
if MODE not in ("auto", "compiled", "debug", "plain"):
    sys.exit(f"TCPFORENSICS_BUILD must be auto, compiled, debug or plain, got {MODE!r}")
PACKAGE = Package(Path("tcpforensics"))
OUTPUT_DIRECTORY = Path("build", "cython")
RELEASE_FLAGS = [
    "-O2",
    "-flto=auto",  # generates code on every core
    "-fno-tree-vectorize",  # one load of two fields that were just stored is slow
    '-DCYTHON_SMALL_CODE=__attribute__((optimize("O0")))',  # module initialisation
    # Cython's error handling makes small functions look large to GCC. Clang ignores these.
    "--param=max-inline-insns-single=300",
    "--param=max-inline-insns-auto=120",
    "--param=inline-unit-growth=400",
    "--param=large-function-growth=1000",
]
# No fused multiply-add, so that both forms round alike.
C_FLAGS = [] if os.name == "nt" else ["-g0", "-ffp-contract=off", *(["-O0"] if MODE == "debug" else RELEASE_FLAGS)]


class BuildExtensions(build_ext):
    def run(self) -> None:
        if violations := find_violations(PACKAGE):
            sys.exit("\n".join(violations))
        self.parallel = self.parallel or True
        try:
            super().run()
        except (BaseError, CCompilerError) as error:
            if MODE != "auto":
                raise
            print(f"tcpforensics: not compiled ({error}); installing the plain form", file=sys.stderr)
            self.extensions.clear()

    def build_extensions(self) -> None:
        write_lines(probe := OUTPUT_DIRECTORY / "probe.c", "#include <Python.h>")
        self.compiler.compile([str(probe)], self.build_temp)  # without a compiler, fail before the slow translation
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        extension.sources = [str(translate_extension(PACKAGE, extension.name, OUTPUT_DIRECTORY))]
        super().build_extension(extension)


EXTENSIONS = [
    Extension(name, [], include_dirs=["tcpforensics/_build"], extra_compile_args=C_FLAGS, extra_link_args=C_FLAGS)
    for name in sorted(set(map(get_extension_name, PACKAGE.compiled)))
]
setup(
    packages=[*find_packages(include=["tcpforensics*"]), "tcpforensics.rules"],
    package_dir={"tcpforensics.rules": "rules"},
    ext_modules=[] if MODE == "plain" else EXTENSIONS,
    cmdclass={"build_ext": BuildExtensions},
)
