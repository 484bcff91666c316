"""`analyze` on multiple files, in local workers and on a Dask cluster."""

import json
import os
import shutil
import socket
import subprocess
import sys

import jsonschema
import pytest

from tcpforensics.pipeline import multi_file
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest
from tests.commands import (
    CONNECTION_FAILED_PCAP,
    ROOT,
    SLOW_START_PCAP,
    build_uploads,
    get_error_line,
    run_cli,
    run_csv,
    run_json,
)


@pytest.fixture
def capture_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("captures/deep")
    shutil.copy(SLOW_START_PCAP, "captures/a")
    shutil.copy(CONNECTION_FAILED_PCAP, "captures/deep/c")
    (tmp_path / "captures" / "b").write_bytes(b"")
    (tmp_path / "captures" / ".hidden").write_bytes(b"")
    return "captures"


def test_each_file_is_analysed_as_it_would_be_alone(capture_directory):
    report = run_json("analyze", capture_directory)
    jsonschema.validate(report, json.loads((ROOT / "docs" / "report.schema.json").read_text()))
    good, empty, failed = report["captures"]
    assert good["flows"] == run_json("analyze", SLOW_START_PCAP)["flows"]
    assert (empty["file"], "empty" in empty["error"]) == (os.path.join("captures", "b"), True)
    assert failed["error"] is None
    assert [part["conclusions"][0]["cause"] for part in (failed, report)] == ["connection_failed"] * 2
    assert {cause["limit"] for cause in report["summary"]["causes"]} == {"slow_start", "connection_failed"}


def test_text_ends_with_one_summary(capture_directory):
    result = run_cli("analyze", capture_directory, "captures/a")
    assert "3 files (1 not read)" in result.stdout
    assert "1 of 3 files not read" in result.stderr


def test_csv_has_a_row_for_a_bad_file_and_keeps_names_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=1+1,x").write_bytes(build_uploads(100))
    good, bad = run_csv("analyze", "=1+1,x", "missing")
    assert (good["file"], good["error"], good["bytes"]) == ("'=1+1,x", "", "100")
    assert (bad["file"], bad["error"], bad["findings"]) == ("missing", "No such file or directory", "")


def test_exit_status_distinguishes_failed_and_incomplete_checks(capture_directory):
    assert "deep/c: stream 0" in run_cli("analyze", capture_directory, "--fail-on", "warning", status=1).stderr
    run_cli("analyze", "captures/a", "captures/b", "--fail-on", "warning", status=2)
    run_cli("analyze", "captures/b", "missing", status=2)


def test_empty_directory_is_rejected(tmp_path):
    assert "holds no files" in get_error_line("analyze", tmp_path)


class CrashingPath:
    """A rules path whose `__fspath__` exits the process, to simulate the OOM killer."""

    def __init__(self, fallback_directory=None):
        self.fallback_directory = fallback_directory  # created by the first crash; later calls return it

    def __fspath__(self):
        if self.fallback_directory and self.fallback_directory.exists():
            return str(self.fallback_directory)
        if self.fallback_directory:
            self.fallback_directory.mkdir()
            (self.fallback_directory / "silent.toml").write_text('when = "false"\nmessage = "Never."')
        os._exit(1)


def make_job(*rules):
    return multi_file.FileJob("capture", str(SLOW_START_PCAP), AnalysisRequest(rules=rules), b"")


def get_errors(results):
    return [result.row.error for result in results]


def test_worker_crash_affects_only_its_file():
    results = multi_file.run_locally([make_job(), make_job(CrashingPath()), make_job()], 2)
    assert get_errors(results) == ["", multi_file.WORKER_DIED, ""]


@pytest.fixture
def unused_address():
    """A bound local port with no listener."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"


def test_without_dask_the_extra_is_named(monkeypatch, unused_address):
    monkeypatch.setitem(sys.modules, "distributed", None)
    error = get_error_line("analyze", SLOW_START_PCAP, "--scheduler", unused_address, "--format", "json")
    assert "extra `dask`" in error


def test_unreachable_scheduler_gives_one_line_error(monkeypatch, unused_address):
    pytest.importorskip("distributed")
    monkeypatch.setattr(multi_file, "CONNECT_TIMEOUT_S", 0.2)
    assert "no Dask scheduler answers" in get_error_line("analyze", SLOW_START_PCAP, "--scheduler", unused_address)


def start_local_cluster(workers):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "silence_logs": 60}
    schedule = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "allowed_failures": 1}
    return distributed.LocalCluster(n_workers=workers, scheduler_kwargs=schedule, **options)


def test_cluster_without_workers_gives_one_line_error(monkeypatch):
    monkeypatch.setattr(multi_file, "CONNECT_TIMEOUT_S", 1)
    with start_local_cluster(0) as empty:
        assert "has had no worker" in get_error_line("analyze", SLOW_START_PCAP, "--scheduler", empty.scheduler_address)


def test_files_left_when_the_last_worker_dies_are_rows(monkeypatch):
    monkeypatch.setattr(multi_file, "CONNECT_TIMEOUT_S", 1)
    options = ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    with start_local_cluster(0) as started:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", started.scheduler_address, *options]
        with subprocess.Popen(command, cwd=ROOT) as worker:
            try:
                started.wait_for_workers(1, timeout=60)
                jobs = [make_job(CrashingPath()), make_job(CrashingPath())]
                actual = get_errors(multi_file.run_on_cluster(jobs, started.scheduler_address))
            finally:
                worker.kill()
    assert actual == [multi_file.CLUSTER_UNAVAILABLE] * 2


def test_files_left_when_the_scheduler_stops_are_rows():
    with start_local_cluster(1) as started:
        results = multi_file.run_on_cluster([make_job(), make_job()], started.scheduler_address)
        first = next(results)
    assert get_errors([first, *results]) == ["", multi_file.CLUSTER_UNAVAILABLE]


@pytest.fixture(scope="module")
def cluster():
    with start_local_cluster(2) as started:
        yield started


def test_a_cluster_gives_the_same_report(cluster, capture_directory):
    expected = run_json("analyze", capture_directory)
    assert run_json("analyze", capture_directory, "--scheduler", cluster.scheduler_address) == expected


def test_crashed_job_is_rescheduled(cluster, tmp_path):
    jobs = [make_job(), make_job(CrashingPath(fallback_directory=tmp_path / "rules")), make_job()]
    assert get_errors(multi_file.run_on_cluster(jobs, cluster.scheduler_address)) == ["", "", ""]
    assert (tmp_path / "rules").exists()


def test_a_file_that_kills_every_worker_is_a_row(cluster):
    results = multi_file.run_on_cluster([make_job(CrashingPath())], cluster.scheduler_address)
    assert get_errors(results) == [multi_file.WORKER_DIED]
