"""Tests of the HTML report's content, without a browser."""

import json
import re
from functools import cache

from tcpforensics.report.html import flow_index, retention
from tcpforensics.report.html import page as page_module
from tests.commands import PACKET_LOSS_PCAP, build_uploads, run_cli
from tests.graphs import http_captures as h
from tests.report.html_pages import get_static_text, render_html, unpack_documents


def read_document(html, element_id):
    return json.loads(unpack_documents(html)[element_id].partition(b"\n")[0])["document"]


@cache
def render_loss_html():
    return render_html(PACKET_LOSS_PCAP.read_bytes())


def test_loss_conclusion_lists_a_retransmission():
    assert re.search(r" 64 \S+ server 1,448 B at 21,721: fast retransmit", get_static_text(render_loss_html()))


def test_conclusion_timeline_and_packets_need_no_javascript():
    text = get_static_text(render_html(h.build_requests(0.01, 2, 0.01), "/home/alice/api.pcap"))
    assert text.startswith("api.pcap · tcpforensics api.pcap")
    assert "alice" not in text
    assert text.index("slow to answer") < text.index("Timeline") < text.index("GET shop.example · stream 1 2.04 s")
    assert re.search(rf"\b11 0\.120000 client {len(h.REQUEST)} B at 1\b", text)


def test_failed_lookup_lists_its_packets():
    text = get_static_text(render_html(h.build_capture(h.build_lookup(0, 0.03, 3, "missing.example"))))
    assert "1 0.000000 client DNS query for missing.example 2 0.030000 resolver DNS response: NXDOMAIN" in text


def test_unanswered_connects_have_a_summary_and_their_cost():
    html = render_html(h.build_capture(*(h.build_unanswered_connect(index, 40000 + index) for index in range(4))))
    assert read_document(html, "index")["columns"]["duration_s"] == [3.0] * 4
    assert "10.0.0.2:80 4 0 4" in get_static_text(html)


def test_evidence_has_graphs_even_among_larger_flows(monkeypatch):
    monkeypatch.setattr(page_module, "MAX_GRAPHED_FLOWS", 1)
    monkeypatch.setattr(retention, "MAX_FIRST_CONNECTIONS", 0)
    monkeypatch.setattr(retention, "MAX_BUSIEST_CONNECTIONS", 1)
    requests = (h.build_request(index, 40000 + index, time) for index, time in enumerate([0.01, 2, 0.01, 3]))
    html = render_html(h.build_capture(*requests, h.build_refused_connect(4, 50000)))
    assert set(re.findall(r"Graphs of stream (\d+)", html)) == {"1", "3", "4"}
    assert {f"flow-{flow_id}" for flow_id in re.findall(r'data-link="flow=(\d+)', html)} <= unpack_documents(
        html
    ).keys()


def test_table_keeps_the_largest_flows_with_a_diagnosis_for_each(monkeypatch):
    monkeypatch.setattr(flow_index, "MAX_INDEX_ROWS", 3)
    monkeypatch.setattr(page_module, "MAX_GRAPHED_FLOWS", 1)
    monkeypatch.setattr(retention, "MAX_FIRST_CONNECTIONS", 0)
    monkeypatch.setattr(retention, "MAX_BUSIEST_CONNECTIONS", 0)
    html = render_html(build_uploads(10, 50, 30, 40, 20))
    index = read_document(html, "index")
    assert (index["columns"]["bytes"], index["omittedCount"]) == ([50, 40, 30], 2)
    assert [bool(verdict["title"]) for verdict, *_ in read_document(html, "diagnoses-0")] == [True] * 3


def test_small_page_is_under_2_5_mb_and_downsamples_to_a_lower_limit(monkeypatch):
    size = len(render_loss_html().encode())
    assert size < 2_500_000
    monkeypatch.setattr(page_module, "MAX_PAGE_BYTES", size - 8000)
    html = render_html(PACKET_LOSS_PCAP.read_bytes())
    assert len(html.encode()) <= size - 8000
    (flow,) = (key for key in unpack_documents(html) if key.startswith("flow-"))
    assert "fast retransmit (32)" in [layer["label"] for layer in read_document(html, flow)["panels"][1]["layers"]]


def test_anonymized_page_holds_no_real_address_or_name(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    lookups = h.build_lookup(0, 0.03, 3, "missing.example"), h.build_lookup(1, 2)
    capture = h.build_capture(*lookups, h.build_request(3.001, 40000, 2), h.build_refused_connect(4, 40001))
    (path := tmp_path / "customer.pcap").write_bytes(capture)
    secrets = ("10.0.0.1", "10.0.0.2", "shop.example", "missing.example", "customer")
    for options, is_shown in (([], True), (["--anonymize"], False)):
        run_cli("analyze", path, *options, "--html", tmp_path / "page.html")
        html = (tmp_path / "page.html").read_text(encoding="utf-8")
        content = html.encode() + b"".join(unpack_documents(html).values())
        assert [secret.encode() in content for secret in secrets] == [is_shown] * len(secrets)
