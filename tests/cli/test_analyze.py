"""`analyze` on one capture."""

import json

import jsonschema
import pytest

from tcpforensics.metrics import METRICS
from tests import packets as p
from tests.commands import (
    CONNECTION_FAILED_PCAP,
    PACKET_LOSS_PCAP,
    ROOT,
    SAMPLES,
    SLOW_START_PCAP,
    build_upload,
    build_uploads,
    get_error_line,
    run_cli,
    run_csv,
    run_json,
)

SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_text())


def test_json_matches_ground_truth():
    report = run_json("analyze", PACKET_LOSS_PCAP)
    (flow,) = report["flows"]
    assert (report["capture"]["frames"], report["capture"]["connections"]) == (1966, 1)
    assert (flow["src"], flow["dst"], flow["bytes"]) == ("10.13.1.1:5201", "10.13.2.2:36832", 1_703_936)
    assert flow["loss_rate"] == pytest.approx(32 / 1209)
    assert sum(flow["retransmissions"].values()) == 32
    assert (flow["verdict"]["limit"], flow["capture_point"]) == ("packet_loss", "sender")
    assert sum(flow["verdict"]["shares"].values()) == pytest.approx(1)


@pytest.mark.parametrize("name", ["connection_failed", "mtu_black_hole", "nagle_delayed_ack", "timeouts"])
def test_json_follows_the_schema(name):
    report = run_json("analyze", SAMPLES / f"{name}.pcap.gz", "--verbose")
    jsonschema.validate(report, SCHEMA)
    assert set(report["flows"][0]["metrics"]) == set(METRICS)


def test_schema_covers_every_field_and_rejects_invalid_value():
    report = run_json("analyze", PACKET_LOSS_PCAP, "--verbose")
    records = {"flow": report["flows"][0], "capture": report["capture"], "summary": report["summary"]}
    definitions = {name: set(SCHEMA["$defs"][name]["properties"]) for name in (*records, "flows_row")}
    definitions["flow"] |= definitions.pop("flows_row")
    assert {name: set(record) for name, record in records.items()} == definitions
    report["flows"][0]["verdict"]["limit"] = "gremlins"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, SCHEMA)


def test_csv_matches_json_and_leaves_unknown_values_empty():
    (row,), (flow,) = run_csv("analyze", PACKET_LOSS_PCAP, "--verbose"), run_json("analyze", PACKET_LOSS_PCAP)["flows"]
    assert None not in row and None not in row.values()  # the cell count equals the column count
    assert (row["src"], float(row["rtt.min_ms"])) == (flow["src"], flow["rtt"]["min_ms"])
    assert (row["verdict.limit"], row["policer_bps"], row["sack"]) == ("packet_loss", "", "true")


def test_csv_counts_packets_as_tcptrace_does():
    (row,) = run_csv("analyze", PACKET_LOSS_PCAP)
    assert [row[name] for name in ("packets", "data_packets", "resends")] == ["1211", "1209", "32"]


@pytest.mark.parametrize(
    ("options", "streams"),
    [
        ([], [1, 2, 0]),
        (["--stream", 0, "--stream", 2], [2, 0]),
        (["--port", 40001], [1]),
        (["--host", p.SERVER], [1, 2, 0]),
        (["--from", "500ms", "--to", "1.5"], [1]),
        (["--sort", "start"], [0, 1, 2]),
        (["--sort", "bytes", "--top", 2], [1, 2]),
    ],
)
def test_options_filter_and_sort_flows(options, streams):
    report = run_json("analyze", "-", *options, stdin=build_uploads(100, 300, 200))
    assert [flow["stream"] for flow in report["flows"]] == streams


def test_text_shows_the_top_flows_or_all():
    capture = build_uploads(*range(100, 110))
    assert run_cli("analyze", "-", "--top", 2, stdin=capture).stdout.count(" → ") == 2
    assert run_cli("analyze", "-", "--all", stdin=capture).stdout.count(" → ") == 10


def test_empty_selection_warns():
    result = run_cli("analyze", SLOW_START_PCAP, "--port", 1, "--format", "json")
    assert json.loads(result.stdout)["flows"] == []
    assert "no connection matches --port 1" in result.stderr


def test_rotated_files_are_joined_in_the_order_of_their_packets(tmp_path):
    frames = build_upload(500)
    (tmp_path / "a").write_bytes(p.build_pcap(frames[2:]))
    (tmp_path / "b").write_bytes(p.build_pcap(frames[:2]))
    expected = run_json("analyze", "-", stdin=p.build_pcap(frames))
    assert run_json("analyze", tmp_path / "a", tmp_path / "b", "--join") == expected
    assert run_json("analyze", tmp_path, "--join") == expected


def test_truncated_file_gives_partial_report():
    result = run_cli("analyze", "-", "--format", "json", stdin=build_uploads(100, 200)[:-5])
    capture = json.loads(result.stdout)["capture"]
    assert capture["frames"] == 7
    assert result.stderr.startswith(f"warning: {capture['warnings'][0]}\n") and "after frame 7" in result.stderr


@pytest.mark.parametrize("output_format", ["text", "json", "csv"])
def test_fail_on_sets_the_status_after_the_report(output_format):
    result = run_cli("analyze", CONNECTION_FAILED_PCAP, "--fail-on", "warning", "--format", output_format, status=1)
    assert "stream 0" in result.stderr and "10.13." in result.stdout
    run_cli("analyze", SLOW_START_PCAP, "--fail-on", "warning", "--format", output_format, status=0)


@pytest.mark.parametrize("output_format", ["text", "csv"])
def test_fail_on_sees_a_users_rule_on_a_flow_that_is_not_shown(tmp_path, output_format):
    (tmp_path / "tiny.toml").write_text('when = "bytes == 1"\nseverity = "critical"\nmessage = "One byte."')
    options = ("--rules", tmp_path, "--fail-on", "critical", "--top", 1, "--format", output_format)
    result = run_cli("analyze", "-", *options, stdin=build_uploads(900, 1, 800), status=1)
    assert "stream 1" in result.stderr and ":40000" in result.stdout and ":40001" not in result.stdout


def test_page_and_plots_are_written_from_standard_input(tmp_path):
    options = ("--html", tmp_path / "page.html", "--plots", tmp_path / "plots", "--top", 1)
    run_cli("analyze", "-", *options, stdin=build_uploads(100, 300))
    assert "10.0.0.2:80" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert {path.name.split("-")[0] for path in (tmp_path / "plots").iterdir()} == {"stream1"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["missing.pcap"], "missing.pcap: No such file"),
        ([ROOT / "README.md"], "not a capture"),
        ([SLOW_START_PCAP, "--host", "10.0.0"], "not an IP address"),
        ([SLOW_START_PCAP, "--from", 5, "--to", 2], "--from must be less than --to"),
        ([SLOW_START_PCAP, "--wscale", 128], "from 0 to 14"),
        ([SLOW_START_PCAP, "--format", "xml"], "'xml' is not one of"),
        ([SLOW_START_PCAP, "--top", 1, "--all"], "not both"),
        ([SLOW_START_PCAP, CONNECTION_FAILED_PCAP, "--html", "page.html"], "need one capture"),
        ([SLOW_START_PCAP, "--html", "same", "-o", "./same"], "same path"),
    ],
)
def test_invalid_input_gives_one_line_error(arguments, expected):
    assert expected in get_error_line("analyze", *arguments)
