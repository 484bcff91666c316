"""Renders HTML reports, and reads their packed documents."""

import io
import re
import zlib
from base64 import b64decode
from dataclasses import replace

from tcpforensics.analysis.query import Query
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.report.html.page import HtmlPage
from tcpforensics.rule_engine.rules import RuleSet

RULES = RuleSet()
PACKED_DOCUMENT = re.compile(r'<script type="text/plain" id="([\w-]+)">([^<]*)</script>')


def render_html(capture, name="a.pcap", query=None):
    page, query = HtmlPage(RULES), replace(query or Query(), events=True, packets=True, transactions=True)
    listeners = [page.add_flow], [page.add_connection], [page.add_lookup]
    result = CaptureAnalyzer("-", AnalysisRequest(query), RULES, *listeners).run([io.BytesIO(capture)])
    return page.render_html(result, name).decode()


def unpack_documents(html):
    """Return the decompressed documents by element ID, without the plotting library."""
    return {key: zlib.decompress(b64decode(text)) for key, text in PACKED_DOCUMENT.findall(html) if key != "plotly"}


def get_static_text(html):
    """Return the text that a viewer without JavaScript shows."""
    return " ".join(re.sub(r"(?s)<(script|style)\b.*?</\1>|<[^>]*>", " ", html).split())
