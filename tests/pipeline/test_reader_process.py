"""The reader process changes no result and leaks no process or file descriptor."""

import io
import os
import signal
import threading

import pytest

from tcpforensics import InputError
from tcpforensics.analysis.query import Query
from tcpforensics.ingest.queue_layout import MAX_BUCKET_WORDS
from tcpforensics.pipeline import reader_process, scan
from tcpforensics.pipeline.scan import Scan
from tests import packets as p
from tests.many_connections import build_interleaved_capture, collect_results

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux uses a second process"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),  # pytest's own threads
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("relay") / "crowd.pcap"
    path.write_bytes(build_interleaved_capture(4, 40, 400) + b"cut short")
    return path


@pytest.fixture
def children(monkeypatch):
    """Force a reader process with small batches for every file, then assert that no process or descriptor leaked."""
    forked, fork = [], os.fork
    monkeypatch.setattr(scan, "should_fork_reader", lambda sources: not isinstance(sources[0], io.BytesIO))
    monkeypatch.setattr(reader_process, "BATCH_BYTES", 8 * (MAX_BUCKET_WORDS + 1000))
    monkeypatch.setattr(os, "fork", lambda: forked.append(fork()) or forked[-1])
    descriptors = set(os.listdir("/proc/self/fd"))
    yield forked
    assert not [child for child in forked if os.path.exists(f"/proc/{child}")]
    assert set(os.listdir("/proc/self/fd")) <= descriptors


def analyze_in_one_process(path):
    source = io.BytesIO(path.read_bytes())
    source.name = str(path)
    return collect_results(source)


def test_reader_process_gives_equal_results_and_reports_progress(path, children):
    progress = []
    assert collect_results(path, progress=lambda *arguments: progress.append(arguments)) == analyze_in_one_process(path)
    assert len(children) == 1
    assert progress[-1] == (path.stat().st_size, path.stat().st_size)


def test_fork_failure_falls_back_to_one_process(path, children, monkeypatch):
    def fail_fork():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", fail_fork)
    assert collect_results(path) == analyze_in_one_process(path)


def test_input_error_propagates_from_the_child(tmp_path, children):
    (path := tmp_path / "usb.pcapng").write_bytes(p.build_pcapng([p.build_frame(b"\0" * 60, link_type=220)]))
    with pytest.raises(InputError, match=r"usb\.pcapng: .* is not supported"):
        collect_results(path)
    assert len(children) == 1


def test_interrupt_terminates_the_child(path, children):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        collect_results(path, progress=raise_interrupt)
    assert len(children) == 1


def test_killed_child_raises_instead_of_giving_a_partial_report(path, children):
    capture_scan = Scan([path], Query(), lambda flow: None)
    capture_scan.tracker.on_opened = lambda entry: os.kill(children[0], signal.SIGKILL)
    with pytest.raises(InputError, match="was killed"):
        capture_scan.run()


def test_reader_process_requires_large_file_two_cores_and_one_thread(path, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert not reader_process.should_fork_reader([path])
    monkeypatch.setattr(reader_process, "MIN_CAPTURE_BYTES", 1000)
    assert reader_process.should_fork_reader([path])
    assert not reader_process.should_fork_reader([path, "-"])
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    assert not reader_process.should_fork_reader([path])
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert not reader_process.should_fork_reader([path])
