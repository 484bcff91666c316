"""Command lines for curl, psql and OpenSSH, and an HTTP client for workloads with many connections."""

import http.client
import ssl
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from benchmarks.incidents.lab import SERVER_NAME, Lab
from benchmarks.incidents.services import SSH_USER, get_postgres_program


def get_url(lab: Lab, path: str) -> str:
    return f"{'https' if lab.tls else 'http'}://{SERVER_NAME}:{lab.port}{path}"


def build_curl_command(lab: Lab, paths: Iterable[str], options: str = "") -> list[str]:
    command = ["curl", "-q", "-sS", "--cacert", f"{lab.asset_directory}/tls.crt", "-m", "45", *options.split()]
    return command + [argument for path in paths for argument in ("-o", "/dev/null", get_url(lab, path))]


def run_curl(lab: Lab, paths: Iterable[str], options: str = "", expected_status: tuple[int, ...] = (0,)) -> str:
    return lab.client.run_command(*build_curl_command(lab, paths, options), expected_status=expected_status)


def build_api_paths(lab: Lab, count: int) -> list[str]:
    return [f"/api/orders/{number}" for number in lab.rng.sample(range(1000, 9999), count)]


def run_psql(lab: Lab, statements: Iterable[str]) -> str:
    options = f"-X -q -v ON_ERROR_STOP=1 -h {SERVER_NAME} -U postgres -o /dev/null".split()
    return lab.client.run_command(get_postgres_program("psql"), *options, stdin="\n".join(statements))


def build_ssh_command(lab: Lab, program: str, *options: str) -> list[str]:
    """The command line up to, and excluding, the destination."""
    settings = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", f"User={SSH_USER}", "LogLevel=ERROR"]
    settings += ["IdentitiesOnly=yes", f"IdentityFile={lab.asset_directory}/user_key"]
    return [program, "-F", "/dev/null", *(f"-o{setting}" for setting in settings), *options]


@cache
def get_tls_context(asset_directory: Path) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=asset_directory / "tls.crt")


def open_connection(
    lab: Lab, source_address: str = "", source_port: int = 0, timeout_s: float = 30
) -> http.client.HTTPConnection:
    source = (source_address, source_port) if source_address else None
    connection = http.client.HTTPConnection(SERVER_NAME, lab.port, timeout_s, source)
    if lab.tls:
        context = get_tls_context(lab.asset_directory)
        connection = http.client.HTTPSConnection(
            SERVER_NAME, lab.port, timeout=timeout_s, source_address=source, context=context
        )
    with lab.client.enter_namespace():
        connection.connect()
    return connection


def fetch_path(connection: http.client.HTTPConnection, path: str) -> bytes:
    connection.request("GET", path, headers={"User-Agent": "orders-client/2.4", "Accept": "application/json"})
    return connection.getresponse().read()


def run_concurrently(tasks: Iterable[tuple[float, Callable[[], object]]]) -> None:
    """Start each task at its offset in seconds, wait for all of them, and raise the first exception."""
    start = time.monotonic()
    with ThreadPoolExecutor(48) as executor:
        futures = []
        for offset_s, task in sorted(tasks, key=lambda item: item[0]):
            time.sleep(max(0.0, start + offset_s - time.monotonic()))
            futures.append(executor.submit(task))
    for future in futures:
        future.result()
