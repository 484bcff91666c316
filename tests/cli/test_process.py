"""The program as a process: pipes, signals, terminals, completion and what it imports."""

import json
import os
import signal
import subprocess
import sys

import pytest

import tcpforensics
from tcpforensics.cli import COMMANDS, common
from tests.commands import PACKET_LOSS_PCAP, ROOT, SLOW_START_PCAP, get_error_line, run_cli, spawn_cli

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


def test_version_names_build_type():
    from tcpforensics.tracking import tracker

    build_type = "plain Python" if tracker.ConnectionTracker.__module__ == tracker.__name__ else "compiled"
    assert run_cli("--version").stdout == f"tcpforensics {tcpforensics.__version__} ({build_type})\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help(command):
    assert f"\n  {command} " in run_cli("--help").stdout
    assert run_cli(command, "--help").stdout.startswith(f"Usage: tcpforensics {command} ")


@pytest.mark.parametrize(
    ("word", "hint"),
    [("analyse", "did you mean 'analyze'?"), (PACKET_LOSS_PCAP, "put `analyze` before"), ("--bogus", "--help")],
)
def test_unknown_command_gives_hint(word, hint):
    assert hint in get_error_line(word)


def test_the_shell_can_complete_an_options_value():
    completion_env = {
        "_TCPFORENSICS_COMPLETE": "bash_complete",
        "COMP_WORDS": "tcpforensics analyze -f j",
        "COMP_CWORD": "3",
    }
    with spawn_cli(env=completion_env) as process:
        assert process.communicate()[0].split() == [b"plain,json"]


def test_the_text_report_imports_no_heavy_library():
    script = "import sys, tcpforensics.cli as c; c.main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    completed = subprocess.run(
        [sys.executable, "-c", script, "analyze", PACKET_LOSS_PCAP], cwd=ROOT, capture_output=True, check=True
    )
    assert not {b"numpy", b"pandas", b"matplotlib", b"dpkt", b"rich"} & set(completed.stdout.split())


@posix_only
def test_a_closed_pipe_ends_the_program_quietly():
    with spawn_cli("series", PACKET_LOSS_PCAP) as process:
        process.stdout.close()
        assert (process.wait(), b"Error" in process.stderr.read()) == (141, False)


@posix_only
def test_ctrl_c_on_a_pipe_prints_the_report_so_far():
    def restore_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN

    with spawn_cli("analyze", "-", "--format", "json", preexec_fn=restore_sigint) as process:
        process.stdin.write(PACKET_LOSS_PCAP.read_bytes() * 2)  # exceeds the pipe buffer, so the read has started
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        report = json.load(process.stdout)
        assert process.wait() == 0
    assert report["capture"]["interrupted"] and report["flows"][0]["bytes"] > 0


def test_a_terminal_without_unicode_still_gets_the_report():
    with spawn_cli("events", PACKET_LOSS_PCAP, env={"PYTHONIOENCODING": "ascii"}) as process:
        assert process.communicate()[0].count(b"retransmit_fast") == 32


def test_uncompiled_build_warns_once(monkeypatch):
    monkeypatch.setattr(common, "PROGRESS_DELAY_S", 0)
    monkeypatch.setattr(common, "is_compiled", lambda: False)
    common._warn_if_uncompiled.cache_clear()
    assert run_cli("analyze", SLOW_START_PCAP, PACKET_LOSS_PCAP, "--join").stderr.count("plain Python") == 1
