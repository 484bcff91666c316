"""Frame and TCP packet counts of public captures match Wireshark's."""

import json

import pytest

from tcpforensics.capture.reader import CaptureReader
from tcpforensics.errors import InputError

UNSUPPORTED_FORMATS = ["tcptrace_all.snoop.gz", "tcptrace_eth.erf.gz", "tcptrace_reno.epeek.gz"]


def pytest_generate_tests(metafunc):
    """Parametrize from the index. Without it the parameter sets are empty, so the tests are skipped."""
    directory = metafunc.config.getoption("shared_directory") / "public"
    index = json.loads((directory / "index.json").read_bytes()) if directory.is_dir() else []
    expected = {entry["file"]: entry["expect"] for entry in index if "/" not in entry["file"]}
    if "expected" in metafunc.fixturenames:
        names = sorted(expected.keys() - UNSUPPORTED_FORMATS)
        metafunc.parametrize(("path", "expected"), [(directory / name, expected[name]) for name in names], ids=names)
    else:
        names = UNSUPPORTED_FORMATS if index else []
        metafunc.parametrize("path", [directory / name for name in names], ids=names)


def test_counts_match_wireshark(path, expected):
    reader = CaptureReader([path])
    while reader.read_segment():
        pass
    stats = reader.get_statistics()
    assert (stats.frames, stats.tcp_packets) == (expected["frames"], expected["tcp_packets"])


def test_unsupported_format_error_suggests_editcap(path):
    with pytest.raises(InputError, match="editcap -F pcapng"):
        CaptureReader([path])
