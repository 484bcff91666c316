"""The options that narrow a capture, on the command line and in the API."""

import io
from datetime import UTC, datetime, time, timedelta
from ipaddress import ip_address, ip_network

import pytest

import tcpforensics
from tcpforensics.analysis.query import parse_query
from tests.commands import SAMPLES, get_error_line, run_cli, run_csv, run_json
from tests.dialogue import AT_SERVER, build_frames
from tests.incidents import INCIDENTS, build_capture


@pytest.fixture(scope="module")
def capture_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("filters") / "incidents.pcap"
    path.write_bytes(INCIDENTS)
    return path


def list_streams(rows):
    return sorted({int(row["stream"]) for row in rows})


@pytest.mark.parametrize(
    ("options", "streams"),
    [
        ("--port 443 --port 22", [2, 3]),
        ("--port 443,22", [2, 3]),
        ("--host 10.9.0.0/16", [1]),
        ("--host 10.9.0.1 --host fd00::/8 --host 10.0.0.1", [0, 1, 2, 3, 4]),
        ("--host 10.0.0.1 --port 80", [0]),
        ("--host SHOP.example.", [0, 1, 2]),
        ("--host *.test --exclude-port 80", [2, 3, 4]),
        ("--exclude-host shop.example", [3, 4]),
        ("--exclude-host 10.9.0.1 --exclude-port 22", [0, 2, 4]),
        ("--cause slow_answer", [1]),
        ("--cause slow-dns --cause rejected_by_icmp", [0, 4]),
        ("--from 22:13:39 --to 22:13:55", [2, 3]),
        ("--from 23:13:39 --to 23:13:55 --timezone Europe/Berlin", [2, 3]),
        ("--from 2023-11-14T17:13:39-05:00 --to 35", [2, 3]),
        ("--from 1700000019 --to 22:13:55Z", [2, 3]),
    ],
)
def test_filters_select_the_same_streams_from_a_file_and_a_pipe(capture_path, options, streams):
    assert list_streams(run_json("analyze", capture_path, *options.split())["flows"]) == streams
    assert list_streams(run_json("analyze", "-", *options.split(), stdin=INCIDENTS)["flows"]) == streams


@pytest.mark.parametrize("option", [("--host", "shop.example", "--port", 443), ("--cause", "slow_answer")])
def test_every_table_holds_only_the_selected_stream(option):
    expected = [2 if "--host" in option else 1]
    for command in ("transactions", "series"):
        assert list_streams(run_csv(command, "-", *option, stdin=INCIDENTS)) == expected
    assert run_csv("events", "-", *option, stdin=INCIDENTS) == []  # only stream 3 has events


def test_cause_keeps_the_figures_of_the_whole_capture(capture_path):
    (expected,) = [item for item in run_json("analyze", capture_path)["conclusions"] if item["cause"] == "slow_answer"]
    assert run_json("analyze", capture_path, "--cause", "slow_answer")["conclusions"] == [expected]
    assert (expected["affected_count"], expected["total_count"]) == (1, 3)


def test_absent_cause_is_not_reported_as_a_healthy_capture(capture_path):
    (conclusion,) = run_json("analyze", capture_path, "--cause", "policer", "--fail-on", "warning")["conclusions"]
    assert (conclusion["title"], conclusion["severity"]) == ("No conclusion has the cause policer", "info")


def test_cause_that_spans_connections_selects_them():
    handshake = "0 > syn\n1 > syn\n1 < syn\n1.04 > ack"
    queued = [build_frames(handshake, start=index / 1000, client_port=41000 + index) for index in range(6)]
    capture = build_capture(*queued, build_frames(AT_SERVER, start=5))
    report = run_json("analyze", "-", "--cause", "accept_queue", stdin=capture)
    assert (report["conclusions"][0]["cause"], list_streams(report["flows"])) == ("accept_queue", [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ("23:55", "0:05", (300, 900)),
        ("00:05", None, (900, None)),
        ("23:45", None, (-300, None)),
        ("12:00", "00:00", (-42600, 600)),
        ("2024-01-01 01:00 Europe/Berlin", None, (600, None)),
        ("01:00:00.5 +01:00", None, (600.5, None)),
    ],
)
def test_clock_times_resolve_across_midnight(start, end, expected):
    query = parse_query(start=start, end=end).resolve_times(datetime(2023, 12, 31, 23, 50, tzinfo=UTC).timestamp())
    assert (query.start, query.end) == expected


@pytest.mark.parametrize("option", [("--from", "09:00"), ("--to", "20:00"), ("--to", "2020-01-01")])
def test_time_outside_the_capture_warns_with_its_period(capture_path, option):
    assert "covers 2023-11-14 22:13:20 to 22:14:10 UTC" in run_cli("analyze", capture_path, *option).stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--host 10.0.0.256", "not an IP address, a CIDR block or a host name"),
        ("--host shop.example:80", "give the port to --port"),
        ("--port 65536", "from 0 to 65535"),
        ("--cause slow_anwser", "did you mean 'slow_answer'"),
        ("--from 25:00", "is not a time"),
        ("--from 3parsecs", "is not a time"),
        ("--from 12:00 --timezone Mars/Olympus", "not a time zone"),
        ("--from 2023-11-15 --to 2023-11-14", "--from must be less than --to"),
    ],
)
def test_invalid_filter_gives_one_line_error(capture_path, options, expected):
    assert expected in get_error_line("analyze", capture_path, *options.split())


@pytest.mark.parametrize(
    ("options", "streams"),
    [
        ({"host": ip_address("10.9.0.1")}, [1]),
        ({"host": [ip_network("10.0.0.0/31")], "exclude_port": range(100)}, [2, 4]),
        ({"port": "443", "stream": "2"}, [2]),
        ({"cause": "slow_answer"}, [1]),
        ({"start": datetime(2023, 11, 14, 22, 13, 39), "end": timedelta(seconds=35)}, [2, 3]),
        ({"start": time(23, 13, 39), "end": "35", "timezone": "+01:00"}, [2, 3]),
    ],
)
def test_api_takes_the_same_filters(options, streams):
    assert sorted(set(tcpforensics.analyze(io.BytesIO(INCIDENTS), **options).flows["stream"])) == streams


@pytest.mark.parametrize(
    "name", ["stream", "host", "port", "exclude_host", "cause", "start", "end", "timezone", "window_scale", "rules"]
)
@pytest.mark.parametrize("value", [object(), -1.5, float("nan"), b"\xff", [[object()]], "\0", True])
def test_api_raises_only_input_error(name, value):
    with pytest.raises(tcpforensics.InputError):
        tcpforensics.analyze(io.BytesIO(INCIDENTS), **{name: value})


@pytest.mark.parametrize(
    ("options", "is_selected"),
    [
        ("--port 80", True),
        ("--host 10.24.2.20", True),
        ("--stream 1", True),
        ("--port 80 --anonymize", True),
        ("--port 443", False),
        ("--exclude-port 80", False),
        ("--port 80 --exclude-port 53", False),
    ],
)
def test_filter_selects_the_lookup_that_a_selected_connection_waited_for(monkeypatch, options, is_selected):
    monkeypatch.setenv("TCPFORENSICS_ANONYMIZE_KEY", "0123456789abcdef")
    report = run_json("analyze", SAMPLES / "incidents" / "slow_dns_dead_resolver.pcap.gz", *options.split())
    assert (report["conclusions"][0]["cause"] == "slow_dns") == is_selected


def test_report_repeats_a_clock_time_as_a_clock_time(capture_path):
    assert "Only: --from 22:13:39" in run_cli("analyze", capture_path, "--from", "22:13:39").stdout
