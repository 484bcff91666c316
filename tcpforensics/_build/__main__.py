"""Check the compiled modules without a C compiler."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from tcpforensics._build.checks import find_violations
from tcpforensics._build.extensions import translate_extension
from tcpforensics._build.sources import Package
from tcpforensics.common.installation import get_extension_name

parser = ArgumentParser(prog="python -m tcpforensics._build", description=__doc__)
parser.add_argument("--translate", action="store_true", help="also translate to C in build/cython (needs Cython)")
arguments, package = parser.parse_args(), Package(Path("tcpforensics"))
if violations := find_violations(package):
    sys.exit("\n".join(violations))
for extension in sorted(set(map(get_extension_name, package.compiled))) if arguments.translate else ():
    print(translate_extension(package, extension, Path("build", "cython")))
