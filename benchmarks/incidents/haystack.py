"""Background traffic: many clients, each with its own address and one short, healthy connection."""

import time
from collections.abc import Callable
from functools import partial

from benchmarks.incidents.backend import Backend
from benchmarks.incidents.clients import build_api_paths, fetch_path, open_connection, run_concurrently
from benchmarks.incidents.lab import Lab
from benchmarks.incidents.services import start_nginx

DURATION_S = 14
AFFECTED_CLIENT_INDEX = 400


def start_site(lab: Lab) -> tuple[Backend, str]:
    """Return the backend, and the address of the one client that a scenario's fault affects."""
    lab.start_network()
    lab.add_client_pool()
    backend = start_nginx(lab)
    backend.max_body_bytes = 2000
    return backend, lab.get_pool_address(AFFECTED_CLIENT_INDEX)


def run_visit(lab: Lab, address: str, paths: list[str], timeout_s: float = 30) -> None:
    connection = open_connection(lab, address, timeout_s=timeout_s)
    try:
        for path in paths:
            fetch_path(connection, path)
    finally:
        connection.close()


def run_healthy_visit(lab: Lab, address: str, paths: list[str]) -> None:
    """Raise RuntimeError if scheduling noise adds more than 0.25 s to the visit's round trips."""
    start = time.monotonic()
    run_visit(lab, address, paths)
    excess_s = time.monotonic() - start - (1 + len(paths) + 2 * lab.tls) * lab.rtt_s
    if excess_s > 0.25:
        raise RuntimeError(f"a background connection was delayed by {excess_s:.2f} s")


def run_background_traffic(lab: Lab, extra_task: Callable[[], object] | None, *capture_points: str) -> int:
    """Run `extra_task` among the healthy connections, and return their number."""
    count = lab.rng.randint(50, 85) if lab.tls else lab.rng.randint(110, 220)
    tasks: list[tuple[float, Callable[[], object]]] = []
    for index in lab.rng.sample(range(AFFECTED_CLIENT_INDEX), count):
        paths = build_api_paths(lab, lab.rng.randint(1, 3))
        tasks.append(
            (lab.rng.uniform(0, DURATION_S), partial(run_healthy_visit, lab, lab.get_pool_address(index), paths))
        )
    if extra_task:
        tasks.append((lab.rng.uniform(2, 5), extra_task))
    lab.start_capture(*capture_points or ("server", "middle"))
    run_concurrently(tasks)
    return count
