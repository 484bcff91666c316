"""Conventions shared by all commands, and hints that refer to other commands."""

import shutil
from pathlib import Path

import pytest

from tcpforensics.graphs import figures
from tests import packets as p
from tests.commands import (
    PACKET_LOSS_PCAP,
    SAMPLES,
    SLOW_START_PCAP,
    build_uploads,
    get_error_line,
    run_cli,
    run_csv,
    run_json,
    spawn_cli,
)

RECEIVER = SAMPLES / "packet_loss_receiver.pcap.gz"


@pytest.mark.parametrize("arguments", [["explain"], ["explain", "--frame", 64], ["locate", RECEIVER]])
def test_output_file_cannot_overwrite_capture(arguments, tmp_path):
    capture = Path(shutil.copy(PACKET_LOSS_PCAP, tmp_path))
    assert run_cli(*arguments, capture, "-o", tmp_path / "out.txt").stdout == ""
    assert (tmp_path / "out.txt").read_text(encoding="utf-8") == run_cli(*arguments, capture).stdout
    assert "never overwritten" in get_error_line(*arguments, capture, "-o", capture)


def test_truncated_file_is_named_once_verbatim(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cut.pcap").write_bytes(PACKET_LOSS_PCAP.read_bytes()[:50_000])
    assert "\nCapture: the file is truncated" in run_cli("analyze", "cut.pcap").stdout
    assert run_cli("locate", "cut.pcap", PACKET_LOSS_PCAP).stderr.count("cut.pcap") == 1


def test_capture_without_tcp_lists_protocols():
    capture = p.build_pcap([p.build_frame(p.build_ethernet(p.build_ip(p.build_udp(b"", dport=53))))])
    assert "it holds: UDP (1)" in run_cli("explain", "-", stdin=capture, status=2).stderr
    assert "it holds: no packets" in run_cli("explain", "-", stdin=p.build_pcap([]), status=2).stderr


def test_the_report_points_to_explain_only_where_there_is_a_loss():
    assert "tcpforensics explain" in run_cli("analyze", PACKET_LOSS_PCAP).stdout
    assert "tcpforensics plot" in run_cli("analyze", SLOW_START_PCAP).stdout


def test_plots_use_custom_rules_and_warn_at_limit(tmp_path, monkeypatch):
    titles = []
    monkeypatch.setattr(figures, "MAX_PLOTTED_FLOWS", 1)
    monkeypatch.setattr(figures, "GRAPH_KINDS", ["overview"])
    monkeypatch.setattr(figures, "render_figure", lambda figure, _: titles.extend(figure.findobj(is_text)) or b"")
    (tmp_path / "mine.toml").write_text('verdict = "any"\nwhen = "true"\ntitle = "Mine"\nmessage = "m"')
    arguments = ("analyze", "-", "--all", "--rules", tmp_path, "--plots", tmp_path / "plots")
    assert "the first 1 of 2 flows" in run_cli(*arguments, stdin=build_uploads(100, 300)).stderr
    assert any(title.get_text() == "Mine" for title in titles)


def is_text(artist):
    return hasattr(artist, "get_text")


def test_a_terminal_without_unicode_gets_ascii():
    text, _ = spawn_cli("locate", PACKET_LOSS_PCAP, RECEIVER, env={"PYTHONIOENCODING": "cp1252"}).communicate()
    assert b"A --32 lost--> B" in text


def test_compare_accepts_directory(tmp_path):
    for capture in (PACKET_LOSS_PCAP, SLOW_START_PCAP):
        shutil.copy(capture, tmp_path)
    assert len(run_csv("compare", tmp_path)) == 2


def test_grade_evaluates_only_selected_interval():
    result = run_json("grade", "lab-part3", SAMPLES / "lab" / "part3.pcap.gz", "--to", 2, status=1)
    assert "duration" in [each["id"] for each in result["submissions"][0]["criteria"] if each["passed"] is False]


def test_series_starts_at_the_initial_window():
    assert run_csv("series", PACKET_LOSS_PCAP)[0]["cwnd_segments"] == "10"


def test_series_gives_no_cwnd_for_bbr(monkeypatch):
    monkeypatch.setattr("tcpforensics.timeseries.sender_series.classify_congestion_control", lambda flow: "bbr")
    assert {row["cwnd_segments"] + row["ssthresh_segments"] for row in run_csv("series", PACKET_LOSS_PCAP)} == {""}
