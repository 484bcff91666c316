import gc
import sys
from importlib.util import find_spec

import pytest

from tcpforensics.tools.crosscheck.comparison import compare_labels
from tcpforensics.tools.explain.loss_explanation import EventRow
from tcpforensics.tracking.event_kinds import EVENT_NAMES
from tests.commands import PACKET_LOSS_PCAP, SAMPLES, build_uploads, get_error_line, run_cli, run_json
from tests.tools.wireshark import read_field_values, require_tshark

PART3 = SAMPLES / "lab" / "part3.pcap.gz"
needs_pyshark = pytest.mark.skipif(not find_spec("pyshark"), reason="needs the wireshark extra")


def find_differences(ours, theirs):
    labels = {name: EventRow(9, 0.0, 0, EVENT_NAMES.index(name), 1, 100, 1, 0, 0, -1.0, 0, 0) for name in ours}
    return [(entry.ours, entry.wireshark) for entry in compare_labels({9: labels}, {9: set(theirs)})[1]]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (["retransmit_timeout"], ["retransmission"], []),
        (["retransmit_fast"], ["retransmission", "fast_retransmission"], []),
        (["retransmit_fast", "needless"], ["retransmission", "spurious_retransmission"], []),
        (["retransmit_fast"], ["retransmission"], [("retransmit_fast", "retransmission")]),
        (["retransmit_timeout", "needless"], ["retransmission"], [("needless", None)]),
        (["zero_window_probe"], ["keep_alive"], [("zero_window_probe", "keep_alive")]),
        ([], ["duplicate_ack"], [(None, "duplicate_ack")]),
        (["capture_duplicate"], ["spurious_retransmission"], [("capture_duplicate", "spurious_retransmission")]),
    ],
)
def test_only_non_equivalent_labels_are_disagreements(ours, theirs, expected):
    assert find_differences(ours, theirs) == expected


@needs_pyshark
@require_tshark()
def test_agreement_counts_match_tshark():
    rows = {row["label"]: row for row in run_json("crosscheck", PACKET_LOSS_PCAP)["agreement"]}
    for label, flag in (("any retransmission", "retransmission"), ("duplicate ACK", "duplicate_ack")):
        assert (
            rows[label]["both"] + rows[label]["only_wireshark"]
            == len(read_field_values(PACKET_LOSS_PCAP, f"tcp.analysis.{flag}"))
            > 0
        )


@needs_pyshark
@require_tshark("4.0")
def test_stream_from_stdin_preserves_frame_numbers():
    output = " ".join(run_cli("crosscheck", "-", "--stream", 1, stdin=PART3.read_bytes()).stdout.split())
    assert "We say retransmit_fast, Wireshark says out_of_order: 9 frames" in output
    assert "Frame 713: It repeats bytes 291982–293429" in output


@needs_pyshark
@require_tshark()
def test_unrelated_config_ini_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "config.ini").write_text("[database]\n")
    monkeypatch.setattr("pyshark.config.fp_config_path", tmp_path / "config.ini")
    assert "Neither tool labels any frame" in run_cli("crosscheck", "-", stdin=build_uploads(100)).stdout


def test_missing_pyshark_reports_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyshark", None)
    assert "pip install '.[wireshark]'" in get_error_line("crosscheck", PACKET_LOSS_PCAP)


@needs_pyshark
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere pyshark also looks outside PATH")
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "needs tshark"),
        ("exit 1", "does not give its version"),
        ('[ "$1" = -v ] && echo "TShark 4.0.0"', "tshark"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_missing_or_broken_tshark_is_an_error(tmp_path, monkeypatch, script, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "tshark").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "tshark").chmod(0o755)
    assert cause in get_error_line("crosscheck", PACKET_LOSS_PCAP)
    gc.collect()  # pyshark's destructor must not emit a warning
