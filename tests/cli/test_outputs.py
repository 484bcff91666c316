"""Outputs are atomic, never overwrite an input, and escape untrusted strings."""

import os
import shutil
import stat

import pytest

from tcpforensics.common.outputs import escape_csv_cell, escape_unprintable, open_atomic, write_atomic
from tcpforensics.errors import InputError
from tests.commands import SLOW_START_PCAP, get_error_line, run_cli, spawn_cli

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, modes and named pipes")


@pytest.fixture
def capture(tmp_path):
    return shutil.copy(SLOW_START_PCAP, tmp_path / "capture")


@pytest.mark.parametrize("arguments", [("analyze", "-o"), ("analyze", "--html"), ("events", "-o"), ("series", "-o")])
@pytest.mark.parametrize("link", [None, os.link, pytest.param(os.symlink, marks=posix_only)])
def test_input_is_never_overwritten(capture, arguments, link):
    target = capture.with_name("other") if link else capture
    if link:
        link(capture, target)
    assert "is an input" in get_error_line(*arguments, target, capture)
    assert capture.read_bytes() == SLOW_START_PCAP.read_bytes()


def test_stdin_file_is_never_overwritten(capture):
    with capture.open("rb") as file, spawn_cli("analyze", "-", "-o", capture, stdin=file) as process:
        assert b"is an input" in process.communicate()[1]
    assert capture.read_bytes() == SLOW_START_PCAP.read_bytes()


def test_rule_file_is_never_overwritten(tmp_path):
    (rule := tmp_path / "mine.toml").write_text('when = "bytes > 0"\nmessage = "Data."')
    assert "is an input" in get_error_line("analyze", SLOW_START_PCAP, "--rules", tmp_path, "-o", rule)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "report").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write(b"half of the new")
        raise KeyboardInterrupt
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("report", b"old")]


def test_bad_input_leaves_no_output(tmp_path):
    get_error_line("series", tmp_path / "missing", "-o", tmp_path / "series.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [("analyze",), ("analyze", "-f", "json"), ("events",), ("series",)])
def test_a_file_gets_what_standard_output_would(tmp_path, arguments):
    assert run_cli(*arguments, SLOW_START_PCAP, "-o", tmp_path / "out").stdout == ""
    assert (tmp_path / "out").read_text(encoding="utf-8") == run_cli(*arguments, SLOW_START_PCAP).stdout


@pytest.mark.parametrize(
    ("name", "cause"), [("absent/report", "directory does not exist"), (".", "not of a directory")]
)
def test_invalid_destination_is_rejected(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        write_atomic(tmp_path / name, "text")


@posix_only
def test_symlink_and_mode_are_preserved(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_atomic(link, "new")
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o600)


@posix_only
def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomic(pipe, "text")
        assert (reader.read(), pipe.is_fifo()) == (b"text", True)


def test_formulas_and_control_characters_are_escaped():
    assert [escape_csv_cell(cell) for cell in ("=1+1", "@x", "-2", "a=b", -2)] == ["'=1+1", "'@x", "'-2", "a=b", -2]
    assert escape_unprintable("é\x1b[31m\n\u202e") == "é\\x1b[31m\\n\\u202e"
