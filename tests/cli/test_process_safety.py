"""Import isolation of workers, system errors, short writes, and cleanup after signals."""

import errno
import io
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tcpforensics.capture.sources import CountingReader
from tcpforensics.common import parallel
from tests.commands import PACKET_LOSS_PCAP, ROOT, SLOW_START_PCAP, get_error_line

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, resource limits and POSIX signals")

MODULE = ["-m", "tcpforensics"]
SCRIPT = f"import sys; sys.path.append({str(ROOT)!r}); from tcpforensics.__main__ import run; run()"


@contextmanager
def start_python(directory, *arguments, env=None, max_file_bytes=None, **options):
    """Start Python in a new session, with `directory` as the working directory and its `tmp` as TMPDIR."""
    import resource

    def configure_child():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        if max_file_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    (directory / "tmp").mkdir()
    variables = {"PYTHONPATH": str(ROOT), "TMPDIR": str(directory / "tmp"), "PYTHONDONTWRITEBYTECODE": "1"}
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
    options |= {"cwd": directory, "env": os.environ | variables | (env or {}), "start_new_session": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], preexec_fn=configure_child, **options) as process:
        try:
            yield process
        finally:
            for pid in list_session_processes(process):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def list_session_processes(leader):
    """Return the command line of each live process in the session of `leader`, by PID."""
    processes = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getsid(int(path.name)) == leader.pid and (command := (path / "cmdline").read_bytes()):
                processes[int(path.name)] = command
    return processes


def wait_until(predicate, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_clean_exit(process, number, directory):
    process.send_signal(number)
    process.stdin.close()  # CPython defers a handler if the signal arrives just before a blocking read
    assert process.wait(30) == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not list_session_processes(process), 20)
    assert not [*directory.glob("tmp/*"), *directory.rglob("*.part")]
    assert number == signal.SIGKILL or b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("launcher", [MODULE, ["-E", "bin/script"]])
def test_no_module_is_imported_from_working_directory(tmp_path, launcher):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "script").write_text(f"if __name__ == '__main__': {SCRIPT}")
    for name in ("socket", "signal", "struct", "threading", "pickle", "multiprocessing", "click", "msgspec"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')")
    with start_python(tmp_path, *launcher, "analyze", SLOW_START_PCAP, PACKET_LOSS_PCAP, "-j2") as process:
        assert b"2 files" in process.communicate()[0]
    assert (process.returncode, (tmp_path / "imported").exists()) == (0, False)


def get_import_path(_):
    return sys.path


def test_workers_do_not_inherit_working_directory_from_caller_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert all(str(tmp_path) not in path for path in parallel.map_parallel(get_import_path, [1, 2], 2))
    assert str(tmp_path) in sys.path


def test_default_worker_count_follows_cpu_affinity(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    assert list(parallel.map_parallel(lambda _: os.getpid(), [1, 2])) == [os.getpid()] * 2


@pytest.mark.parametrize(
    "arguments", [("grade", "lab-part3", "class.zip", "-f", "csv"), ("annotate", "-"), ("follow", "-")]
)
def test_full_tmpdir_is_named_and_no_output_is_written(tmp_path, arguments):
    with zipfile.ZipFile(tmp_path / "class.zip", "w") as archive:
        archive.write(PACKET_LOSS_PCAP, "alice/run.pcap")
    with start_python(tmp_path, *MODULE, *arguments, "-o", "out", max_file_bytes=4096) as process:
        (message,) = process.communicate(PACKET_LOSS_PCAP.read_bytes())[1].splitlines()
    assert (process.returncode, b"(TMPDIR)" in message, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EMFILE, "EMFILE"), OSError(errno.EIO, "EIO")])
@pytest.mark.parametrize(
    "target",
    [
        "tcpforensics.grading.submission_scanner._is_capture",
        "tcpforensics.grading.submission_reader.Scan",
        "os.listdir",
        "read",
    ],
)
def test_system_error_produces_no_gradebook(tmp_path, monkeypatch, target, error):
    def raise_error(*_):
        raise error

    def open_failing_file(_):
        return type("FailingFile", (io.BytesIO,), {"readinto1": raise_error})(PACKET_LOSS_PCAP.read_bytes())

    shutil.copy(PACKET_LOSS_PCAP, tmp_path)
    if target == "read":
        monkeypatch.setattr(
            "tcpforensics.capture.sources.CountingReader", lambda file: CountingReader(open_failing_file(file))
        )
    else:
        monkeypatch.setattr(target, raise_error)
    message = get_error_line("grade", "lab-part3", tmp_path, "-f", "csv", "-o", tmp_path / "grades.csv")
    assert getattr(error, "strerror", "out of memory") in message
    assert not (tmp_path / "grades.csv").exists()


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [("grade", "lab-part3", "--show"), ("analyze", SLOW_START_PCAP), ("--help",)])
def test_short_write_to_stdout_exits_with_status_2(tmp_path, arguments, unbuffered):
    options = {"env": {"PYTHONUNBUFFERED": unbuffered}, "max_file_bytes": 100}
    with (
        (tmp_path / "out").open("wb") as file,
        start_python(tmp_path, *MODULE, *arguments, stdout=file, **options) as p,
    ):
        assert b"File too large" in p.communicate()[1]
    assert p.returncode == 2


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_signal_removes_temporary_directory(tmp_path, name):
    with start_python(tmp_path, *MODULE, "grade", "lab-part3", "-") as process:
        process.stdin.write(PACKET_LOSS_PCAP.read_bytes() * 8)
        wait_until(lambda: list(tmp_path.glob("tmp/*/*")))
        assert_clean_exit(process, signal.Signals[name], tmp_path)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_signal_terminates_workers_and_removes_their_partial_files(tmp_path, name):
    (tmp_path / "script.py").write_text(
        "import time\n"
        "from tcpforensics import errors; from tcpforensics.common import outputs, parallel\n"
        "def write_slowly(path):\n"
        "    with outputs.open_atomic(path): time.sleep(600)\n"
        "if __name__ == '__main__':\n"
        "    try:\n"
        "        with errors.exit_on_signals(): list(parallel.map_parallel(write_slowly, 'abcdef', 2))\n"
        "    except KeyboardInterrupt: raise SystemExit(130)\n"
    )
    with start_python(tmp_path, "script.py") as process:
        wait_until(lambda: len(list(tmp_path.glob("*.part"))) == 2)
        time.sleep(0.2)  # lets both workers enter the block
        assert_clean_exit(process, signal.Signals[name], tmp_path)


def test_sigterm_ends_multi_file_analysis(tmp_path):
    for name in "ab":
        os.mkfifo(tmp_path / name)  # blocks the worker that opens it
    arguments = ("analyze", "a", "b", "-j2", "-f", "csv", "-o", "out")
    with start_python(tmp_path, *MODULE, *arguments) as process, (tmp_path / "a").open("wb"):
        assert_clean_exit(process, signal.SIGTERM, tmp_path)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_signal_ends_forked_reader(tmp_path, name):
    if os.process_cpu_count() < 2:
        pytest.skip("the reader is forked only with two CPUs")
    capture = PACKET_LOSS_PCAP.read_bytes()
    (tmp_path / "large.pcap").write_bytes(capture + capture[24:] * 150)
    with start_python(tmp_path, *MODULE, "analyze", "large.pcap") as process:
        wait_until(lambda: len(list_session_processes(process)) == 2)
        assert_clean_exit(process, signal.Signals[name], tmp_path)


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
def test_sigterm_ends_tshark(tmp_path):
    pytest.importorskip("pyshark")
    with start_python(tmp_path, *MODULE, "crosscheck", PACKET_LOSS_PCAP) as process:
        wait_until(lambda: any(b"frames.pcapng" in command for command in list_session_processes(process).values()))
        assert_clean_exit(process, signal.SIGTERM, tmp_path)
