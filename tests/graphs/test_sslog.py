import numpy as np
import pytest

from tcpforensics.errors import InputError
from tcpforensics.graphs.model import PlotData
from tcpforensics.graphs.sslog import read_flow_logs, read_ss_algorithms, read_ss_log
from tcpforensics.timeseries.packets import PacketColumns
from tests.graphs.flows import load_flows

CANONICAL_LOG = (
    "t,lport,cc,cwnd,ssthresh,rtt_ms,bytes_acked\n0.125,54710,reno,10,,40.5,1\n1.5,54710,reno,1200,600,81,2500000\n"
)
GERMAN_LOCALE_LOG = (
    CANONICAL_LOG.replace(",", ";").replace(".", ",").replace("1200", "1.200").replace("2500000", "2.500.000")
)
LOG_VARIANTS = {
    "as written": CANONICAL_LOG.encode(),
    "Excel's UTF-8": CANONICAL_LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": CANONICAL_LOG.replace(",", "\t").encode("utf-16"),
    "decimal commas and grouped digits": f"Übung 2;;\n\n{GERMAN_LOCALE_LOG};;;\n".encode("cp1252"),
    "quoted thousands": CANONICAL_LOG.replace("54710", '"54,710"').replace("2500000", "2.5E+06").encode(),
    "a header in words": CANONICAL_LOG.replace("rtt_ms", "RTT (ms)").replace("bytes_acked", " Bytes Acked").encode(),
    "UTF-16 without a BOM": CANONICAL_LOG.encode("utf-16-be"),
    "UTF-32": CANONICAL_LOG.encode("utf-32"),
    "commas in a column name": GERMAN_LOCALE_LOG.replace(";cc;", ";cc (reno, cubic, bbr);").encode(),
    "padded with tabs": GERMAN_LOCALE_LOG.replace(";", ";\t").encode(),
    "pipes": CANONICAL_LOG.replace(",", " | ").encode(),
    "a preamble that names lport": f"filter; lport = 54710\n{CANONICAL_LOG}".encode(),
    "restarted and truncated": (CANONICAL_LOG + CANONICAL_LOG.partition("\n")[0] + "\n1.6,54710").encode(),
}


def write_log(tmp_path, content):
    (path := tmp_path / "ss.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("variant", LOG_VARIANTS)
def test_log_variants_parse_identically(tmp_path, variant):
    expected = {
        "t": [0.125, 1.5],
        "lport": [54710, 54710],
        "cwnd": [10, 1200],
        "ssthresh": [np.nan, 600],
        "rtt_ms": [40.5, 81],
        "bytes_acked": [1, 2_500_000],
        "retrans_total": [np.nan, np.nan],
        "rto_ms": [np.nan, np.nan],
    }
    np.testing.assert_equal(read_ss_log(write_log(tmp_path, LOG_VARIANTS[variant])), expected)


def test_algorithms_are_read_by_port(tmp_path):
    log = write_log(tmp_path, "t,lport,cc,cwnd\n0.5,40000,Reno,10\n0.5,40001,,10\n")
    assert read_ss_algorithms(log) == {40000: "reno"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04\x00\x00\xff", "save it as CSV"),
        ("t,lport,cwnd\n", "no row"),
        (CANONICAL_LOG.replace("1200", "many"), "line 3: cwnd is 'many'"),
        (CANONICAL_LOG, "no row has lport 5201.*it logs 54710"),
    ],
)
def test_invalid_log_reports_cause(tmp_path, content, message):
    capture, (flow,) = load_flows("packet_loss")
    with pytest.raises(InputError, match=message):
        read_flow_logs([PlotData(capture, flow)], write_log(tmp_path, content))


def test_log_is_aligned_by_bytes_acked_and_filtered_by_port(tmp_path):
    capture, (flow,) = load_flows("packet_loss")
    acks = PacketColumns(flow).acks
    rows = np.flatnonzero(np.diff(acks["ack"]) > 0)[100::20] + 1
    lines = [f"{acks['time'][row] + 7:.3f},{flow.src_port},12,{acks['ack'][row]:.0f}" for row in rows]
    path = write_log(tmp_path, "\n".join(["t,lport,cwnd,bytes_acked", "0.0,1234,10,400", *lines]))
    (log,) = read_flow_logs([PlotData(capture, flow)], path)
    assert log["time"] == pytest.approx(acks["time"][rows], abs=0.002)
