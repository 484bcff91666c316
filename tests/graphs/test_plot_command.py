import re

import pytest

from tests.commands import PACKET_LOSS_PCAP, SAMPLES, SLOW_START_PCAP, build_uploads, get_error_line, run_cli
from tests.graphs import http_captures as h


def get_svg_texts(svg):
    """Return the texts in `svg`. Matplotlib renders glyphs as paths and writes each string as an XML comment."""
    return re.findall(r"<!-- (.*?) -->", svg.read_text(encoding="utf-8"))


@pytest.mark.parametrize(("name", "magic"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_file_extension_selects_format(tmp_path, name, magic):
    run_cli("plot", "-", "--kind", "rtt", "-o", tmp_path / name, stdin=SLOW_START_PCAP.read_bytes())
    assert (tmp_path / name).read_bytes().startswith(magic)


def test_zoom_preserves_classification_from_earlier_packets(tmp_path):
    output = tmp_path / "zoom.svg"
    run_cli("plot", SAMPLES / "timeouts.pcap.gz", "--kind", "stevens", "--from", "1.2", "--to", "4", "-o", output)
    assert "RTO retransmit (3)" in get_svg_texts(output)


def test_several_streams_share_one_cwnd_graph_with_the_log(tmp_path):
    (capture := tmp_path / "three.pcap").write_bytes(build_uploads(900, 1000, 1100))
    (log := tmp_path / "ss.csv").write_text("t,lport,cwnd\n0,40000,10\n")
    run_cli("plot", capture, "--stream", 0, "--stream", 2, "--ss-log", log, "-o", tmp_path / "both.svg")
    assert {"Congestion windows of 2 flows", "cwnd logged by ss"} <= set(get_svg_texts(tmp_path / "both.svg"))


def test_reverse_draws_the_other_direction(tmp_path):
    (capture := tmp_path / "one.pcap").write_bytes(build_uploads(900))
    run_cli("plot", capture, "--reverse", "--kind", "ladder", "-o", tmp_path / "back.svg")
    assert any(text.startswith("10.0.0.2:80 → 10.0.0.1:40000") for text in get_svg_texts(tmp_path / "back.svg"))


@pytest.mark.parametrize(
    ("options", "name", "says"),
    [
        ([], "a.jpg", "must end in .png, .svg or .pdf"),
        ([], "missing/a.png", "its directory does not exist"),
        (["--kind", "window", "--flows", 2], "a.png", "only --kind cwnd"),
        (["--stream", 0, "--stream", 7], "a.png", "--stream 7"),
        (["--loss", 99], "a.png", "has no loss 99"),
    ],
)
def test_rejected_options_write_no_file(tmp_path, options, name, says):
    assert says in get_error_line("plot", PACKET_LOSS_PCAP, *options, "-o", tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_output_does_not_overwrite_capture(tmp_path):
    (capture := tmp_path / "capture.png").write_bytes(build_uploads(900))
    assert "is an input" in get_error_line("plot", capture, "-o", capture)


def test_analyze_writes_only_nonempty_graphs(tmp_path):
    failed = (SAMPLES / "connection_failed.pcap.gz").read_bytes()
    run_cli("analyze", "-", "--plots", tmp_path / "new", stdin=failed)
    kinds = {path.stem.removeprefix("stream0-client-") for path in (tmp_path / "new").iterdir()}
    assert kinds == {"overview", "stevens", "tcptrace", "ladder"}


def test_waterfall_shows_names_unless_anonymized(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    capture = h.build_capture(h.build_lookup(0, 0.03, 3, "gone.example"), h.build_request(1, 40000, 2))
    for options, is_shown in (([], True), (["--anonymize"], False)):
        run_cli("plot", "-", "--kind", "waterfall", *options, "-o", tmp_path / "a.svg", stdin=capture)
        texts = " ".join(get_svg_texts(tmp_path / "a.svg"))
        assert [text in texts for text in ("shop.example", "gone.example", "10.0.0.2")] == [is_shown] * 3


def test_captures_share_one_graph_named_by_file(tmp_path):
    (other := tmp_path / "$a_$.pcap.gz").write_bytes(SLOW_START_PCAP.read_bytes())
    run_cli("plot", SLOW_START_PCAP, other, "--kind", "throughput", "--title", "Two runs", "-o", tmp_path / "a.svg")
    assert {"Two runs", "slow_start.pcap.gz", "$a_$.pcap.gz"} <= set(get_svg_texts(tmp_path / "a.svg"))


def test_ss_log_is_drawn_alone_without_the_idle_socket(tmp_path):
    rows = "0,40000,10,,40\n0,40001,10,,40\n1,40000,10,,40\n1,40001,20,15,50\n"
    (log := tmp_path / "ss.csv").write_text(f"t,lport,cwnd,ssthresh,rtt_ms\n{rows}")
    run_cli("plot", "--ss-log", log, "-o", tmp_path / "a.svg")
    texts = set(get_svg_texts(tmp_path / "a.svg"))
    assert texts & {"port 40000", "port 40001", "ssthresh", "SRTT (ms)"} == {"port 40001", "ssthresh", "SRTT (ms)"}
    assert "it logs 40000, 40001" in get_error_line("plot", "--ss-log", log, "--port", 7, "-o", tmp_path / "b.svg")
    assert "give a CAPTURE" in get_error_line("plot", "-o", tmp_path / "b.svg")
