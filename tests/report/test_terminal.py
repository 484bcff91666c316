import io
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from tcpforensics.capture.flags import SYN
from tcpforensics.cli import main
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.pipeline.file_row import FileRow, build_file_row
from tcpforensics.report.text.capture_report import print_multi_file_report, print_report
from tcpforensics.report.text.flow_report import FlowWriter
from tcpforensics.report.text.rule_listing import format_metrics_markdown
from tcpforensics.report.text.terminal_writer import TerminalWriter
from tcpforensics.rule_engine.rules import RuleSet
from tests.packets import (
    NS_PER_SECOND,
    START_TIME_NS,
    build_ethernet,
    build_frame,
    build_ip,
    build_pcap,
    build_tcp,
    build_udp,
)

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_pcaps"
RULES = RuleSet()


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")


def analyze_capture(source, name="a.pcap", verbose=False):
    source = io.BytesIO(source) if isinstance(source, bytes) else SAMPLES / source
    return name, CaptureAnalyzer(name, AnalysisRequest(verbose=verbose), RULES).run([source])


def render_report(result, file=None, verbose=False):
    file = file or io.StringIO()
    print_report(*result, verbose, file)
    file.seek(0)
    return file.read()


@pytest.mark.parametrize("name", [path.name for path in SAMPLES.glob("*.pcap*") if path.stat().st_size < 60_000])
def test_a_report_fits_the_width_and_is_plain_when_piped(name, monkeypatch):
    result = analyze_capture(name)
    for columns in (80, 120):
        monkeypatch.setenv("COLUMNS", str(columns))
        text = render_report(result)
        assert max(map(len, text.splitlines())) <= columns
        assert not re.search(r"[\x00\x1b{}]|unknown|None| $", text, re.M)
        assert re.search(r"\A.*(\n.+)*\n\n  (OK|NOTE|WARNING|CRITICAL)  ", text)


def test_a_healthy_transfer_takes_one_line():
    text = render_report(analyze_capture("bottleneck_bandwidth.pcap.gz"))
    assert "\n  The transfer fills the link (11.4 Mbit/s of data on 12 Mbit/s).\n  time " in text
    assert "Next:" not in text


def test_terminal_output_has_colour_unless_no_color_is_set(monkeypatch):
    result, colour = analyze_capture("timeouts.pcap.gz"), r"\x1b\[(\d;)*3\dm"
    styled = render_report(result, FakeTerminal())
    assert re.search(colour, styled)
    assert re.sub(r"\x1b\[[\d;]*m", "", styled).split() == render_report(result).split()
    monkeypatch.setenv("NO_COLOR", "1")
    assert not re.search(colour, render_report(result, FakeTerminal()))


def test_table_does_not_wrap_between_value_and_unit():
    writer = TerminalWriter(text := io.StringIO(), width=22)
    writer.add_table([["expected"], ["2.45 Mbit/s to 7.9 Mbit/s"]], "<")
    writer.flush()
    assert text.getvalue().splitlines() == ["expected", "2.45 Mbit/s to", "7.9 Mbit/s"]


def test_an_ascii_terminal_gets_ascii():
    text = render_report(analyze_capture("receive_window.pcap.gz", "é.pcap"), io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert "85.6 kB / 94.8 ms" in " ".join(text.split())
    assert "\\xe9.pcap" in text and " -> " in text and "###" in text


def test_file_name_is_escaped_for_terminal_and_shell():
    assert "[red]a\\x1b[2J:smile:" in render_report(
        analyze_capture("slow_start.pcap.gz", "[red]a\x1b[2J:smile:"), FakeTerminal()
    )
    assert "plot './-a $(b).pcap' --stream 0" in render_report(analyze_capture("slow_start.pcap.gz", "-a $(b).pcap"))


def test_verbose_lists_tcptrace_statistics():
    text = render_report(analyze_capture("packet_loss.pcap", verbose=True), verbose=True)
    assert re.search(r"fast_resends +32\b", text) and re.search(r"max_segment_bytes +1,448", text)


def test_capture_without_tcp_lists_other_protocols():
    assert "UDP (3)" in render_report(
        analyze_capture(build_pcap([build_frame(build_ethernet(build_ip(build_udp(b"x", dport=53))))] * 3))
    )
    assert "holds no packets" in render_report(analyze_capture(build_pcap([])))


def test_bulk_transfer_states_its_cause_and_advice_once():
    name, result = analyze_capture("receive_window.pcap.gz")
    text = " ".join(render_report((name, result)).split())
    verdict = result.summary.top_flows[0].diagnosis.verdict
    assert text.index(result.conclusions[0].title) < text.index(verdict.message) < text.index(" rtt ")
    assert (text.count("Next:"), text.count("Wireshark:"), text.count("confidence")) == (1, 1, 1)
    assert verdict.title not in text and "p95 max" not in text


def test_flow_without_progress_after_its_first_timestamp_has_no_sparkline():
    (flow, *_) = analyze_capture("receive_window.pcap.gz")[1].summary.top_flows
    terminal = TerminalWriter(text := io.StringIO())
    FlowWriter(terminal, False, False, False).write(flow._replace(progress=((0.0, 1000), (5.0, 1000))))
    terminal.flush()
    assert "  rtt " in text.getvalue() and "▁" not in text.getvalue()


def test_capture_warnings_are_reported():
    assert "Capture: " in render_report(analyze_capture((SAMPLES / "packet_loss.pcap").read_bytes()[:-7]))


def test_many_connections_fit_one_screen():
    attempts = [(second, port) for second in (0, 1) for port in range(20000, 20300)]
    syns = (
        build_frame(
            build_ethernet(build_ip(build_tcp(sport=port, flags=SYN))), time=START_TIME_NS + time_s * NS_PER_SECOND
        )
        for time_s, port in attempts
    )
    text = render_report(analyze_capture(build_pcap(syns)))
    assert re.search(r"CRITICAL .* 300 of 300 ", text) and re.search(r"10\.0\.0\.2:80 +0 +300 ", text)
    assert len(text.splitlines()) <= 24


def test_multi_file_report_has_a_row_per_file_and_one_summary():
    name, result = analyze_capture("timeouts.pcap.gz", "in/a.pcap")
    rows, file = (
        [build_file_row(name, result), FileRow("in/b.txt", error="in/b.txt: not a capture")],
        io.StringIO(),
    )
    print_multi_file_report(rows, result.summary, result.conclusions, file=file, lists_flows=True)
    assert re.search(r"^b\.txt +not read: not a capture$", file.getvalue(), re.M)
    assert "2 files (1 not read)" in file.getvalue() and "stream 0 of in/a.pcap" in file.getvalue()


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        ([], 0, "limit.packet_loss"),
        (["Zero-Window"], 0, "zero_windows > 0"),
        (["packet_loss"], 0, "limit == 'packet_loss'"),
        (["policer", "--toml"], 0, 'id = "policer"'),
        ([], 0, "conclusion.slow_dns"),
        (["slow_answer"], 0, "max_wait_s: The longest single wait."),
        (["--metrics"], 0, "lookup_name"),
        (["--metrics"], 0, "goodput_bps"),
        (["buferbloat"], 2, "did you mean 'bufferbloat'"),
    ],
)
def test_the_rules_command(words, status, says):
    result = CliRunner().invoke(main, ["rules", *words])
    assert result.exit_code == status and says in result.output


def test_metrics_documentation_is_up_to_date():
    writer = (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8")
    assert writer == format_metrics_markdown(), "run: tcpforensics rules --metrics --markdown > docs/metrics.md"
