from pathlib import Path

import pytest

from tcpforensics.cli import common


@pytest.fixture(autouse=True)
def disable_slow_run_hint(monkeypatch):
    """Prevent the slow-run hint from appearing in command output on a loaded machine."""
    monkeypatch.setattr(common, "PROGRESS_DELAY_S", float("inf"))


def pytest_addoption(parser):
    parser.addoption(
        "--shared-directory",
        type=Path,
        default=Path(__file__).parents[2] / "shared",
        help="the directory of the `public` and `lab` captures; tests that need them skip if they are missing",
    )


@pytest.fixture(scope="session")
def shared_directory(pytestconfig):
    return pytestconfig.getoption("shared_directory").absolute()
