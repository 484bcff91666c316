import csv
import io

import pytest

from tcpforensics.analysis.flow.formulas import compute_mathis_bps
from tcpforensics.tools.compare.comparison import ComparisonRow, fit_series
from tcpforensics.tools.compare.loss_plot import build_loss_figure
from tests.commands import get_error_line
from tests.grading.lab import PART3, PART3_80MS, SAMPLES, run_cli


def make_mathis_row(rtt_ms, loss, algorithm="reno", limit="packet_loss"):
    rate = compute_mathis_bps(1448, rtt_ms / 1000, loss)
    return ComparisonRow(
        "a", 1, 20, rtt_ms, rtt_ms, 1448, loss, loss / 2, 2 * loss, 30, algorithm, rate, rate, 1, limit
    )


ROWS = [
    make_mathis_row(40, 0.001),
    make_mathis_row(41, 0.01),
    make_mathis_row(40, 0.02),
    make_mathis_row(80, 0.01),
    make_mathis_row(40, 0.01, "cubic"),
    make_mathis_row(40, 0.3, limit="bottleneck_bandwidth"),
]


def test_slope_is_fitted_for_each_algorithm_and_rtt_over_loss_limited_runs():
    assert [(fit.label, len(fit.rows), fit.slope) for fit in fit_series(ROWS)] == [
        ("cubic, 40 ms", 1, None),
        ("reno, 40 ms", 3, pytest.approx(-0.5, abs=0.01)),
        ("reno, 80 ms", 1, None),
    ]


def test_plot_is_log_log_with_a_mathis_line_for_each_rtt():
    (axes,) = build_loss_figure(ROWS, fit_series(ROWS)).axes
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    lines = {line.get_label(): line for line in axes.lines}
    assert {"reno, 40 ms: slope -0.50", "not limited by loss", "Mathis, 40 ms: slope -0.5"} <= set(lines)
    percent, megabits = lines["Mathis, 80 ms: slope -0.5"].get_xydata()[0]
    assert megabits == pytest.approx(compute_mathis_bps(1448, 0.08, percent / 100) / 1e6)


def test_csv_has_one_row_per_capture(tmp_path):
    result = run_cli("compare", PART3, PART3_80MS, "--format", "csv", "--plot", tmp_path / "mathis.SVG")
    row_40ms, row_80ms = csv.DictReader(io.StringIO(result.stdout))
    assert [(row["stream"], round(float(row["min_rtt_ms"]))) for row in (row_40ms, row_80ms)] == [("1", 40), ("1", 80)]
    assert float(row_40ms["ratio"]) == pytest.approx(float(row_40ms["goodput_bps"]) / float(row_40ms["mathis_bps"]))
    assert b"<svg" in (tmp_path / "mathis.SVG").read_bytes()


def test_two_captures_report_limit_change():
    text = " ".join(run_cli("compare", SAMPLES / "receive_window.pcap.gz", PART3).stdout.split())
    assert "The limit was receive_window and is now packet_loss." in text


def test_unreadable_capture_is_reported_and_skipped(tmp_path):
    result = run_cli("compare", PART3, tmp_path / "absent.pcap")
    assert result.exit_code == 2
    assert "absent.pcap" in result.stderr
    assert "packet_loss" in result.stdout


def test_same_path_for_table_and_plot_is_rejected(tmp_path):
    assert "same path" in get_error_line("compare", PART3, "-o", tmp_path / "a.png", "--plot", tmp_path / "a.png")
