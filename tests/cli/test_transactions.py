"""`transactions`, and the conclusions, services and transactions of the other outputs."""

import io
import re
import shlex

import pandas as pd
import pytest

import tcpforensics
from tcpforensics import api
from tcpforensics.cli import analyze as analyze_module
from tests import packets as p
from tests.commands import run_cli, run_csv, run_json
from tests.dialogue import AT_CLIENT, PAYLOADS, build_frames
from tests.incidents import INCIDENTS, build_capture

CONTRACT_COLUMNS = (
    "stream,client,server,name,request_frame,response_frame,epoch,request_bytes,response_bytes,dns_ms,connect_ms,tls_ms,"
    "wait_ms,server_ms,transfer_ms,outcome"
)
SLOW_ANSWER = AT_CLIENT + "0.04 > GET\n0.08 < ack\n3.08 < OK"


@pytest.fixture
def capture_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "a.pcap").write_bytes(INCIDENTS)
    return "a.pcap"


def test_rows_split_each_request_into_its_phases(capture_name):
    rows = run_csv("transactions", capture_name)
    assert ",".join(rows[0]).startswith(CONTRACT_COLUMNS)
    columns = ("stream", "name", "dns_ms", "connect_ms", "tls_ms", "wait_ms", "server_ms", "status", "tls_version")
    assert [[row[name] for name in columns] for row in rows] == [
        ["0", "shop.example", "1500.0", "40.0", "", "50.0", "10.0", "200", ""],
        ["0", "shop.example", "", "", "", "60.0", "20.0", "503", ""],
        ["1", "shop.example", "", "40.0", "", "3040.0", "3000.0", "200", ""],
        ["2", "shop.example", "", "40.0", "40.0", "70.0", "30.0", "", "TLS 1.3"],
    ]
    assert (rows[0]["epoch"], rows[0]["request_frame"], rows[0]["method"]) == ("1700000001.55", "6", "GET")


def test_paths_need_the_option_and_never_hold_the_query(capture_name):
    for output_format in ("table", "csv", "json"):
        assert "orders" not in run_cli("transactions", capture_name, "-f", output_format).stdout
        text = run_cli("transactions", capture_name, "-f", output_format, "--show-paths").stdout
        assert "/orders" in text and "secret" not in text


def test_path_cannot_inject_terminal_escapes(monkeypatch):
    monkeypatch.setitem(PAYLOADS, "GET", b"GET /\x1b[2J HTTP/1.1\r\nHost: =cmd|x\r\n\r\n")
    for output_format in ("table", "csv"):
        arguments = ("transactions", "-", "--show-paths", "-f", output_format)
        text = run_cli(*arguments, stdin=build_capture(build_frames(SLOW_ANSWER))).stdout
        assert "/\\x1b[2J" in text and "\x1b" not in text and "=cmd" not in text


def test_sort_ranks_a_hung_request_by_its_wait():
    hung = build_frames(AT_CLIENT + "0.04 > GET\n0.08 < ack\n8 > fin", start=1, client_port=2)
    quick = build_frames(AT_CLIENT + "0.04 > GET\n0.08 < OK 900", start=2, client_port=3)
    capture = build_capture(build_frames(SLOW_ANSWER), hung, quick)
    rows = run_csv("transactions", "-", "--sort", "wait", "--top", 2, stdin=capture)
    assert [(row["stream"], row["outcome"], row["wait_ms"]) for row in rows] == [
        ("1", "unanswered", ""),
        ("0", "answered", "3040.0"),
    ]
    assert [row["stream"] for row in run_csv("transactions", "-", "--top", 1, stdin=capture)] == ["1"]
    assert run_csv("transactions", "-", "--sort", "bytes", stdin=capture)[0]["stream"] == "2"


@pytest.mark.parametrize("arguments", ["analyze", "analyze a.pcap missing -j1", "transactions", "events", "series"])
def test_parquet_has_the_csv_columns_and_values(capture_name, arguments):
    command = [*arguments.split(), capture_name]
    run_cli(*command, "-f", "parquet", "-o", "out.parquet")
    actual = pd.read_parquet("out.parquet").replace("", None)  # CSV cannot tell an empty string from a null
    expected = pd.read_csv(io.StringIO(run_cli(*command, "-f", "csv").stdout), dtype=dict(actual.dtypes))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5, rtol=0)
    assert len(actual) and pd.api.types.is_integer_dtype(actual["stream"])


def test_empty_parquet_file_keeps_its_types(tmp_path):
    run_cli("transactions", "-", "-f", "parquet", "-o", tmp_path / "out", stdin=p.build_pcap([]))
    dtypes = pd.read_parquet(tmp_path / "out").dtypes
    assert [str(dtypes[name]) for name in ("name", "status", "wait_ms")] == ["str", "Int64", "float64"]


def test_report_leads_with_the_conclusion_and_fits_one_screen(capture_name):
    lines = run_cli("analyze", capture_name, "--port", 80).stdout.splitlines()
    assert "Only: --port 80" in lines
    assert max(map(len, lines)) <= 80
    assert len(run_cli("analyze", capture_name, "--port", 80, "--from", 5).stdout.splitlines()) <= 24
    pattern = r"2023-11-14 22:13:20 to .* WARNING shop.example .* from 22:13:30.0\d0 UTC .* where the time went server "
    assert re.search(pattern + r".* p95 max retrans shop.example\S* .*3 1 ", " ".join(" ".join(lines).split()))


@pytest.mark.parametrize(
    ("timeline", "expected"),
    [
        ("0 > syn\n1 > syn\n3 > syn\n7 > syn", "connect 100%"),
        (AT_CLIENT + "0.04 > GET\n0.08 < OK\n1 > GET lost\n2 > again lost\n4 > again lost\n8 > again lost", "stalls 9"),
        (AT_CLIENT + "0.04 > GET lost\n1.04 > again lost\n3.04 > again\n3.08 < OK", "stalls 9"),
    ],
)
def test_time_parts_include_failed_connects_and_count_stalls_once(timeline, expected):
    text = run_cli("analyze", "-", "-f", "markdown", stdin=build_capture(build_frames(timeline))).stdout
    assert f"Where the time went: {expected}" in text


def test_each_hint_leads_to_its_own_conclusion(capture_name):
    text = run_cli("analyze", capture_name, "--verbose").stdout.partition("where the time went")[0]
    commands = [shlex.split(line)[2:] for line in text.splitlines() if line.startswith("  More: ")]
    conclusions = [item for item in run_json("analyze", capture_name)["conclusions"] if item["frames"]]
    for command, conclusion in zip(commands, conclusions, strict=True):
        assert (command[3:4] if "--stream" in command else []) == list(map(str, conclusion["streams"][:1]))
    filters = {item["cause"]: item["wireshark_filter"] for item in conclusions}
    assert filters["slow_answer"] == "ip.addr==10.9.0.1 && ip.addr==10.0.0.2 && tcp.port==40000 && tcp.port==80"


def test_markdown_is_a_dozen_lines_and_keeps_names_as_text(capture_name, tmp_path):
    (tmp_path / "`[a](b).pcap").write_bytes(INCIDENTS)
    text = run_cli("analyze", "`[a](b).pcap", "-f", "markdown", "--stream", 1).stdout
    assert text.startswith("**WARNING: shop.example") and len(text.splitlines()) <= 12
    assert "`` `[a](b).pcap ``" in text and "from 22:13:30.0" in text and "`ip.addr==10.9.0.1 && " in text


def test_multi_file_run_merges_conclusions_and_shows_warnings(capture_name, tmp_path):
    (tmp_path / "b.pcap").write_bytes(build_capture(build_frames(SLOW_ANSWER + "\n4 > ack", start=100))[:-5])
    arguments = ("analyze", capture_name, "b.pcap", "--port", 80, "-j1")
    report = run_json(*arguments)
    counts = [part["conclusions"][0]["affected_count"] for part in (*report["captures"], report)]
    assert counts == [1, 1, 2] and report["services"][0]["requests"] == 4
    result = run_cli(*arguments, "-f", "csv")
    warnings = pd.read_csv(io.StringIO(result.stdout)).groupby("file")["warnings"].first()
    assert pd.isna(warnings["a.pcap"]) and "truncated" in warnings["b.pcap"] and "b.pcap" in result.stderr


def test_fail_on_does_not_pass_a_truncated_file(capture_name, tmp_path):
    healthy = build_capture(build_frames(AT_CLIENT + "0.04 > GET\n0.08 < OK\n0.08 > ack"))
    (tmp_path / "whole").write_bytes(healthy)
    (tmp_path / "cut").write_bytes(healthy[:-5])
    run_cli("analyze", "whole", "--fail-on", "warning")
    run_cli("analyze", "cut")
    assert "truncated" in run_cli("analyze", "cut", "--fail-on", "warning", status=2).stderr.splitlines()[-1]
    run_cli("analyze", "whole", "cut", "-j1", "--fail-on", "warning", status=2)


@pytest.mark.parametrize("option", ["-o", "--html", "--plots"])
def test_unwritable_output_is_rejected_before_the_analysis(capture_name, option, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)  # permissions do not bind root
    monkeypatch.setattr(analyze_module, "CaptureAnalyzer", None)
    assert "writ" in run_cli("analyze", capture_name, option, "out", status=2).stderr


@pytest.mark.parametrize("max_in_memory_bytes", [0, api.MAX_IN_MEMORY_BYTES])
def test_api_has_the_tables_of_the_command_line(capture_name, monkeypatch, max_in_memory_bytes):
    monkeypatch.setattr(api, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    result, report = tcpforensics.analyze(capture_name, show_paths=True), run_json("analyze", capture_name)
    assert list(result.transactions["wait_ms"]) == [50, 60, 3040, 70] and result.transactions["path"][0] == "/orders"
    for name in ("title", "streams", "affected_count"):
        assert list(result.conclusions[name]) == [item[name] for item in report["conclusions"]]
    assert list(result.services["endpoint"]) == [item["endpoint"] for item in report["services"]]
