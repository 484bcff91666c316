"""The Python API."""

import io
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import tcpforensics
from tcpforensics import api
from tcpforensics.metrics import METRICS
from tests import packets as p
from tests.commands import CONNECTION_FAILED_PCAP, PACKET_LOSS_PCAP, ROOT, build_uploads, run_cli, run_csv


@pytest.fixture(scope="module")
def lossy_result():
    return tcpforensics.analyze(PACKET_LOSS_PCAP)


def test_package_import_does_not_load_numpy():
    script = "import sys, tcpforensics; assert 'analyze' in dir(tcpforensics) and 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("command", ["analyze", "events", "series"])
def test_dataframes_match_command_output(lossy_result, command):
    frame = {"analyze": lossy_result.flows, "events": lossy_result.events, "series": lossy_result.series()}[command]
    rows = run_csv(command, PACKET_LOSS_PCAP)
    assert list(frame.columns.drop("time", errors="ignore")) == list(rows[0])
    assert list(frame["src"]) == [row["src"] for row in rows]


def test_flows_dataframe_equals_parsed_csv(lossy_result):
    text = run_cli("analyze", PACKET_LOSS_PCAP, "--format", "csv").stdout
    expected = pd.read_csv(io.StringIO(text), dtype=lossy_result.flows.dtypes.to_dict())
    pd.testing.assert_frame_equal(lossy_result.flows, expected.fillna({"findings": ""}))


def test_flows_dataframe_has_expected_values(lossy_result):
    flow = lossy_result.flows.iloc[0]
    assert (flow["bytes"], flow["lost_segments"], flow["verdict.limit"]) == (1_703_936, 32, "packet_loss")
    assert lossy_result.capture.frames == 1966


def test_dtypes_do_not_depend_on_missing_values(lossy_result):
    failed = tcpforensics.analyze(CONNECTION_FAILED_PCAP)
    for name in ("flows", "events", "episodes"):
        assert list(map(str, getattr(failed, name).dtypes)) == list(map(str, getattr(lossy_result, name).dtypes))
    assert failed.flows["lost_segments"][0] is pd.NA


def test_verbose_adds_every_other_metric(lossy_result):
    flows = tcpforensics.analyze(PACKET_LOSS_PCAP, verbose=True).flows
    assert set(lossy_result.flows) < set(flows) and len(flows.columns) == len(METRICS) + 2  # severity and findings


def test_events_have_exact_times(lossy_result):
    first = lossy_result.events.iloc[0]
    assert first["time"].value == p.read_records(PACKET_LOSS_PCAP)[first["frame"] - 1].time


def test_episodes_account_for_every_retransmission(lossy_result):
    assert lossy_result.episodes["resent_segments"].sum() == 32
    assert lossy_result.episodes["first_frame"][0] == 64


def test_str_returns_the_text_report(lossy_result):
    assert str(lossy_result) == run_cli("analyze", PACKET_LOSS_PCAP).stdout.rstrip()


def test_html_repr_escapes_the_file_name():
    file = io.BytesIO(build_uploads(100))
    file.name = "<script>"
    html = tcpforensics.analyze(file)._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<table" in html


def test_series_is_available_after_the_file_object_is_closed():
    with io.BytesIO(build_uploads(100, 300, 200)) as file:
        result = tcpforensics.analyze(file)
    assert result.series()["in_flight_bytes"].max() == 300
    assert result.series(stream=2)["in_flight_bytes"].max() == 200
    assert result.plot("stevens", src="10.0.0.1:40000").axes


def test_a_large_file_is_read_again_for_its_packets_unless_it_has_changed(lossy_result, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "MAX_IN_MEMORY_BYTES", 0)
    path = shutil.copy(PACKET_LOSS_PCAP, tmp_path / "capture")
    pd.testing.assert_frame_equal(tcpforensics.analyze(path).series(), lossy_result.series())
    result = tcpforensics.analyze(path)
    path.write_bytes(build_uploads(100))
    with pytest.raises(tcpforensics.InputError, match="has changed"):
        result.series()


def test_capture_without_tcp_gives_empty_dataframes():
    result = tcpforensics.analyze(io.BytesIO(p.build_pcap([])))
    assert [len(frame) for frame in (result.flows, result.events, result.episodes)] == [0, 0, 0]
    assert "goodput_bps" in result.flows


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda _: tcpforensics.analyze("missing.pcap"), "No such file"),
        (lambda _: tcpforensics.analyze(b"bytes"), "path or a binary file object"),
        (lambda _: tcpforensics.analyze(PACKET_LOSS_PCAP, window_scale=128), "from 0 to 14"),
        (lambda result: result.series(stream=9), "no flow has stream=9"),
        (lambda result: result.plot("pie"), "kind must be one of"),
    ],
)
def test_invalid_arguments_raise_input_error(lossy_result, call, cause):
    with pytest.raises(tcpforensics.InputError, match=cause):
        call(lossy_result)
