"""Analyzes multiple files as independent captures, in local worker processes or on a Dask cluster."""

import logging
import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from functools import lru_cache
from typing import Any, NamedTuple

lazy from distributed import Client, Future, KilledWorker

from tcpforensics.analysis.capture import CaptureMetadata
from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.common.parallel import map_in_processes
from tcpforensics.common.source import get_source_name
from tcpforensics.conclusions.capture_summary import CaptureSummary
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.errors import InputError
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.pipeline.file_row import FileRow, build_file_row
from tcpforensics.rule_engine.rules import RuleSet

WORKER_DIED = "the process that read it died; it may have run out of memory"
CLUSTER_UNAVAILABLE = "the cluster lost its scheduler or its last worker"
CONNECT_TIMEOUT_S = 10  # scheduler and worker timeout; Dask restarts a dead worker sooner


class FileJob(NamedTuple):
    name: str  # as given on the command line
    path: str  # absolute, because cluster workers have other working directories
    request: AnalysisRequest
    run_id: bytes  # cache key that separates runs in a long-lived worker


class FileResult(NamedTuple):
    """The picklable result of one file. An unreadable file has only `row`, which holds the error."""

    row: FileRow
    summary: CaptureSummary | None = None
    capture: CaptureMetadata | None = None
    flows: Sequence[Any] = ()
    failure: str = ""
    conclusions: tuple[Conclusion, ...] = ()


def analyze_files(
    files: Sequence[str], request: AnalysisRequest, processes: int | None = None, scheduler: str | None = None
) -> Generator[FileResult]:
    """Yield one result per file, in the order of `files`."""
    run_id = os.urandom(8)
    jobs = [FileJob(name, os.path.abspath(name), request, run_id) for name in files]
    return run_on_cluster(jobs, scheduler) if scheduler else run_locally(jobs, processes)


def analyze_file(job: FileJob) -> FileResult:
    try:
        name = job.path if job.request.query.anonymizer else job.name
        result = CaptureAnalyzer(name, job.request, _load_rules(job.request.rules, job.run_id)).run([job.path])
    except (InputError, OSError) as error:
        return _make_error_result(job, str(error).removeprefix(f"{get_source_name(job.path)}: "))
    except MemoryError:
        return _make_error_result(job, "out of memory")
    except Exception as error:  # an internal error must not discard the other files' results
        return _make_error_result(job, f"internal error: {error!r}")
    row, metadata = build_file_row(_get_display_name(job), result), result.capture.get_metadata()
    return FileResult(row, result.summary, metadata, list(result.rows), result.failure, result.conclusions)


def _make_error_result(job: FileJob, reason: str) -> FileResult:
    name = _get_display_name(job)
    if job.request.query.anonymizer:
        reason = reason.replace(job.path, name)
    return FileResult(FileRow(name, error=escape_unprintable(reason)))


def _get_display_name(job: FileJob) -> str:
    """A pseudonym derives from the absolute path, since a cluster's worker has another working directory."""
    return job.request.query.format_source_name(job.path) if job.request.query.anonymizer else job.name


@lru_cache(maxsize=1)
def _load_rules(directories: tuple[str, ...], run_id: bytes) -> RuleSet:
    return RuleSet(directories)


def run_locally(jobs: Sequence[FileJob], processes: int | None) -> Generator[FileResult]:
    return map_in_processes(analyze_file, jobs, processes, lambda job: _make_error_result(job, WORKER_DIED))


def run_on_cluster(jobs: Sequence[FileJob], scheduler: str) -> Generator[FileResult]:
    """Run `jobs` on Dask, which reschedules a dead worker's jobs but has no timeout if no worker remains."""
    with _connect_client(scheduler) as client:
        if not _has_worker(client):
            raise InputError(
                f"the Dask scheduler at {scheduler} has had no worker for {CONNECT_TIMEOUT_S} s;"
                f" start one with `dask worker {scheduler}`"
            )
        futures = deque(client.map(analyze_file, jobs, pure=False))  # popping a future frees its result
        for index, job in enumerate(jobs):
            if (result := _wait_for_result(client, futures.popleft(), job)) is None:
                yield from (_make_error_result(pending, CLUSTER_UNAVAILABLE) for pending in jobs[index:])
                return
            yield result


def _connect_client(scheduler: str) -> Client:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask; install the extra `dask`: pip install '.[dask]'") from None
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # suppresses a redundant traceback
    try:
        return Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler}: {error}") from None


def _has_worker(client: Client) -> bool:
    try:
        client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_S)
    except TimeoutError:
        return False
    return True


def _wait_for_result(client: Client, future: Future[FileResult], job: FileJob) -> FileResult | None:
    """Return the result of `future`, or None if the scheduler or the last worker is gone."""
    while True:
        try:
            return future.result(timeout=CONNECT_TIMEOUT_S)
        except TimeoutError:
            if not _has_worker(client):
                return None
        except CancelledError, OSError:  # scheduler disconnected
            return None
        except KilledWorker:
            return _make_error_result(job, WORKER_DIED)
        except Exception as error:  # Dask re-raises remote exceptions with their original class
            raise InputError(f"the cluster failed on {job.name}: {error!r}") from None
