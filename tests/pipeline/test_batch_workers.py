"""Worker processes and the temporary file change no output, and leak no process."""

import os
import signal

import pytest

import tcpforensics
from tcpforensics import InputError
from tcpforensics.export.transaction_collector import TransactionCollector
from tcpforensics.pipeline import batch_workers, row_store
from tcpforensics.pipeline.flow_exporter import FlowExporter
from tests.commands import run_cli
from tests.many_connections import build_interleaved_capture

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux uses workers"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),  # pytest's own threads
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("workers") / "connections.pcap"
    path.write_bytes(build_interleaved_capture(4, 30, 40))
    return str(path)


@pytest.fixture
def enable_workers(monkeypatch):
    """Yield a function that forces three workers, small batches and the temporary file, and returns the PIDs."""
    pids, fork = [], os.fork

    def patch_limits():
        monkeypatch.setattr(batch_workers, "count_forkable_cpus", lambda: 3)
        for name, value in {"MAX_BATCH_ITEMS": 5, "SMALL_BATCH_ITEMS": 2, "MIN_FORKED_ITEMS": 3}.items():
            monkeypatch.setattr(batch_workers, name, value)
        monkeypatch.setattr(row_store, "MAX_MEMORY_BYTES", 500)
        monkeypatch.setattr(os, "fork", lambda: pids.append(fork()) or pids[-1])
        return pids

    yield patch_limits
    assert not [pid for pid in pids if os.path.exists(f"/proc/{pid}")]


def run_command(output, *arguments):
    result = run_cli(*arguments, "-o", output, status=int("--fail-on" in arguments))
    return result.stderr, output.read_bytes()


@pytest.mark.parametrize(
    "arguments",
    [
        "analyze --format json --fail-on info",
        "analyze --format csv --sort bytes",
        "transactions --format csv",
        "transactions --format json --top 4",
    ],
)
def test_one_and_several_workers_give_equal_output(path, tmp_path, enable_workers, arguments):
    expected = run_command(tmp_path / "expected", *arguments.split(), path)
    pids = enable_workers()
    assert run_command(tmp_path / "actual", *arguments.split(), path) == expected
    assert len(pids) > 3
    assert expected[1].count(b"\n") > 4


def test_fork_failure_falls_back_to_one_process(path, enable_workers, monkeypatch):
    def fail_fork():
        raise BlockingIOError

    expected = tcpforensics.analyze(path).flows
    enable_workers()
    monkeypatch.setattr(os, "fork", fail_fork)
    assert tcpforensics.analyze(path).flows.equals(expected)


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), InputError, "was killed"),
        (lambda: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_worker_failure_raises_instead_of_omitting_rows(path, enable_workers, monkeypatch, fail, error, message):
    parent_pid, evaluate_flows = os.getpid(), FlowExporter._evaluate_flows
    monkeypatch.setattr(
        FlowExporter, "_evaluate_flows", lambda *args: evaluate_flows(*args) if os.getpid() == parent_pid else fail()
    )
    enable_workers()
    with pytest.raises(error, match=message):
        tcpforensics.analyze(path)


def test_interrupt_terminates_the_workers(path, enable_workers, monkeypatch):
    pids, add_connection = enable_workers(), TransactionCollector.add_connection

    def add_or_interrupt(*arguments):
        if len(pids) >= 2:
            raise KeyboardInterrupt
        add_connection(*arguments)

    monkeypatch.setattr(TransactionCollector, "add_connection", add_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tcpforensics.analyze(path)
