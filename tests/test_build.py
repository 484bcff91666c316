"""The static checks and generated declarations, and the behaviour that both forms of the package must share."""

import ast
import copy
import shutil
import subprocess
import sys
from array import array
from pathlib import Path

import pytest

from tcpforensics._build.checks import find_violations
from tcpforensics._build.extensions import format_hash_check, write_extension
from tcpforensics._build.sources import Package
from tcpforensics.common.containers import INITIAL_CAPACITY, FloatArray, RingBuffer
from tcpforensics.common.installation import CORE_EXTENSION, PACKAGE_DIRECTORY, is_compiled
from tcpforensics.ingest.segment_queue import PackedSegmentQueue
from tests.commands import PACKET_LOSS_PCAP

MARKER = "# cython: language_level=3\n"
requires_extension = pytest.mark.skipif(not is_compiled(), reason="only the plain form is installed")


def create_package(directory, plain="", **compiled):
    """Write a package of one plain module and the `compiled` modules. `__` in a keyword separates directories."""
    for name, source in ({name: MARKER + source for name, source in compiled.items()} | {"plain": plain}).items():
        path = directory / "tcpforensics" / f"{name.replace('__', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return Package(directory / "tcpforensics")


def generate_extension(directory, extension=CORE_EXTENSION, **modules):
    path = write_extension(create_package(directory, **modules), extension, directory / "build")
    return path.read_text(), path.with_suffix(".pxd").read_text()


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("lazy import os", 2, "`lazy import`"),
        ("lazy from os import path", 2, "`lazy import`"),
        ("type Row = list[int]", 2, "`type` statements"),
        ("def get_first[T](items): ...", 2, "type parameters"),
        ("from . import plain", 2, "relative import"),
        ("def wrap_seq(seq):\n    return seq % 2147483648", 3, "literal 2147483648"),
        ("def get_last(items):\n    return items[-1]", 3, "negative index in `items[-1]`"),
        ("def count(): ...\ndef add_rows(count): ...", 3, "parameter `count` shadows"),
        ("class Row(Native):\n    def __init__(self):\n        self.size = 0", 4, "field `size` is not annotated"),
        ("import tcpforensics.a\nfrom tcpforensics.a import Queue\nclass Queue: ...", 4, "`Queue` is defined by both"),
        ("from tcpforensics.a import Queue\nfrom cmath import log", 3, "`log` is defined by both math and cmath"),
        ("from tcpforensics.plain import create_queue", 2, "import cycle"),
    ],
)
def test_violation_names_file_and_line(tmp_path, source, line, message):
    first, plain = "from math import log\nclass Queue(Native): ...", "from tcpforensics.a import Queue"
    [violation] = find_violations(create_package(tmp_path, plain, a=first, b=source))
    assert violation.startswith(f"{tmp_path}/tcpforensics/b.py:{line}: ") and message in violation


def test_named_large_literal_and_largest_int32_are_accepted(tmp_path):
    source = "SEQ_MASK = 0xFFFFFFFF\ndef wrap_seq(seq):\n    return seq & SEQ_MASK & 2147483647"
    assert find_violations(create_package(tmp_path, a=source)) == []


def test_imported_function_is_called_by_its_joined_name(tmp_path):
    source, pxd = generate_extension(
        tmp_path,
        a="from tcpforensics.b import scale as scale_by\ndef run() -> None:\n    scale_by(1.0)\n    return",
        b="def scale(value: float, factor: int = 2) -> float: ...",
    )
    assert "    scale_in_b(1.0)\n    return 0" in source and "tcpforensics.b import" not in source
    assert "cpdef double scale_in_b(double value, long long factor=*) except? -1" in pxd
    assert "cpdef int run_in_a() except -1" in pxd


def test_constant_of_plain_module_becomes_c_literal(tmp_path):
    _, pxd = generate_extension(tmp_path, plain="BITS = 32", a="from tcpforensics.plain import BITS\nSPAN = 1 << BITS")
    assert 'const long long SPAN_in_a "(4294967296LL)"' in pxd


def test_field_may_share_its_name_with_a_function(tmp_path):
    _, pxd = generate_extension(tmp_path, a="def size(): ...\nclass Row(Native):\n    size: int\n    next: Row | None")
    assert "cdef long long size " in pxd and "cdef Row next " in pxd


@pytest.mark.parametrize(("setter", "expected"), [("__init__", "self.next.next"), ("relink", "row.next")])
def test_alias_is_inlined_only_if_its_field_is_never_reassigned(tmp_path, setter, expected):
    methods = f"def {setter}(self): self.next = self\n    def skip(self): row = self.next; return row.next"
    source, _ = generate_extension(tmp_path, a=f"class Row(Native):\n    next: Row\n    {methods}")
    assert f"return {expected}" in source


def test_tools_extension_imports_the_core_at_c_level(tmp_path):
    core = "NAMES = []\nclass Row(Native): ...\ndef reset() -> None: ..."
    tool = "from tcpforensics.a import NAMES, Row, reset"
    source, pxd = generate_extension(tmp_path, f"{CORE_EXTENSION}_tools", a=core, tools__b=tool)
    assert "cimport Row" in pxd and "cimport reset_in_a" in pxd and f"from {CORE_EXTENSION} import NAMES_in_a" in source
    assert "Row" not in [getattr(node, "name", None) for node in ast.parse(source).body]


def test_source_hash_covers_constants_of_plain_modules(tmp_path):
    source = "from tcpforensics.plain import LIMIT"
    assert len({format_hash_check(create_package(tmp_path, f"LIMIT = {n}", a=source)) for n in (1, 2, 1)}) == 2


@requires_extension
@pytest.mark.parametrize("change", [lambda path: path.write_text(path.read_text() + "\n"), Path.unlink])
def test_stale_extension_is_refused(tmp_path, change):
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "tcpforensics")
    change(tmp_path / "tcpforensics" / "tracking" / "sender" / "scoreboard.py")
    command = [sys.executable, "-m", "tcpforensics", "events", PACKET_LOSS_PCAP]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "") and "do not match its sources" in line


@requires_extension
@pytest.mark.parametrize(("field", "value"), [("size", "1"), ("_slots", ())])
def test_compiled_field_rejects_another_type(field, value):
    with pytest.raises(TypeError):
        setattr(RingBuffer(list), field, value)


def test_constant_is_importable_from_compiled_module():
    assert INITIAL_CAPACITY == 8


@pytest.mark.parametrize("size", [0, 3])
def test_deep_copy_keeps_a_view_on_its_copied_array(size):
    original = FloatArray(size)
    clone = copy.deepcopy(original)
    clone.append(1.5)
    clone.set_value(0, 1.5)
    assert (clone.values()[0], clone.size, original.values().tolist()) == (1.5, size + 1, [0.0] * size)


@pytest.mark.parametrize("words", [array("q", [0] * 4), memoryview(bytearray(64)).cast("q")[4:]])
def test_deep_copy_copies_the_buffer_of_a_view(words):
    words[0] = 7
    clone = copy.deepcopy(PackedSegmentQueue(words))
    words[0] = 8
    assert list(clone._words) == [7, 0, 0, 0]


def test_deep_copy_preserves_shared_references_and_rebinds_methods():
    ring, values = RingBuffer(FloatArray), FloatArray(1)
    record = ring.push()
    ring_copy, record_copy = copy.deepcopy([ring, record])
    assert ring_copy.get(0) is record_copy is not record
    ring_copy, values_copy = copy.deepcopy([RingBuffer(values.values), values])
    values_copy.set_value(0, 2.0)
    assert (ring_copy.push()[0], values.get(0)) == (2.0, 0.0)
