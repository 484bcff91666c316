"""Assembles the HTML report: static conclusions and timeline, and packed flows for the scripts."""

import os
import re
import zlib
from base64 import b64encode
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from tcpforensics.analysis.connection.evidence import ConnectionResult
from tcpforensics.analysis.flow.flow_result import FlowResult
from tcpforensics.common import units
from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.common.ranking import LargestFlows
from tcpforensics.conclusions.capture_summary import SummaryCollector
from tcpforensics.conclusions.flow_counter import SMALL_FLOW_BYTES, has_fault, is_request
from tcpforensics.conclusions.hints import format_conclusion_filter
from tcpforensics.conclusions.service_ranking import rank_services
from tcpforensics.graphs import PlotOptions, theme
from tcpforensics.graphs.activities import Activity, ActivityCollector
from tcpforensics.graphs.model import PlotData
from tcpforensics.graphs.waterfall import build_waterfall
from tcpforensics.pipeline.capture_analyzer import CaptureResult
from tcpforensics.report.html.evidence import build_evidence, format_link, select_main_flow
from tcpforensics.report.html.flow_index import FlowIndex
from tcpforensics.report.html.flows import pack_flows
from tcpforensics.report.html.retention import ConnectionRetainer
from tcpforensics.report.html.timeline import layout_timeline
from tcpforensics.report.text import conclusion_report, service_table
from tcpforensics.report.text.capture_report import format_capture_statistics
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.tracking.lookups import Lookup

MAX_PAGE_BYTES = 14_500_000  # below the common 15 MB attachment limit of mail and ticket systems
MAX_GRAPHED_FLOWS = 25  # applies separately to the largest and the top-ranked flows
MAX_SERVICES, MAX_SERVICE_LABEL_CHARS = 10, 70
SCRIPTS = ("unpack.js", "state.js", "terms.js", "table.js", "traces.js", "graphs.js", "diagnosis.js", "page.js")
PACKED_DOCUMENTS_MARKER = b"<!-- packed documents -->"  # escaped text cannot contain it


class HtmlPage:
    """Retains what the page displays. Its `add_*` methods listen to a scan with events, packets and transactions."""

    def __init__(self, rules: RuleSet | None = None) -> None:
        self._rules = rules or RuleSet()
        self._index, self._activities = FlowIndex(self._rules), ActivityCollector()
        self._retainer = ConnectionRetainer()
        self._largest = LargestFlows[FlowResult](MAX_GRAPHED_FLOWS)
        self._top_ranked = SummaryCollector(self._rules, "", MAX_GRAPHED_FLOWS, group_by_cause=True)

    def add_flow(self, flow: FlowResult) -> None:
        # A small request without a fault is represented by the row of its response.
        if flow.bytes >= SMALL_FLOW_BYTES or not is_request(flow) or has_fault(flow):
            self._index.add_flow(flow)
            self._largest.add(flow)
            self._top_ranked.add(flow)

    def add_connection(self, result: ConnectionResult) -> None:
        self._retainer.add_connection(result)
        self._activities.add_connection(result)

    def add_lookup(self, lookup: Lookup) -> None:
        self._activities.add_lookup(lookup)

    def render_html(self, result: CaptureResult, name: str) -> bytes:
        """Return the page as UTF-8 bytes. Its title is the last component of the path `name`."""
        capture, connections = result.capture, self._retainer.get_connections()
        evidence = [build_evidence(conclusion, capture, connections, self._rules) for conclusion in result.conclusions]
        waterfall = build_waterfall(self._activities, result, PlotOptions())
        streams = {row.activity.stream for row in waterfall.rows} if waterfall else set()
        timeline_flows = {key: select_main_flow(item.flows) for key, item in connections.items() if key in streams}
        graphed = self._select_graphed([item.flow for items in evidence for item in items], timeline_flows)

        def link_activity(activity: Activity) -> str:
            flow = None if activity.stream is None else timeline_flows.get(activity.stream)
            return format_link(flow, activity.start, activity.end) if flow else ""

        static_html = _create_environment().get_template("page.html.jinja").render(
            name=os.path.basename(name), path=name, result=result, statistics=list(format_capture_statistics(capture)),
            evidence=evidence, timeline=waterfall and layout_timeline(waterfall), link_activity=link_activity,
        )  # fmt: skip
        head, _, tail = static_html.encode().partition(PACKED_DOCUMENTS_MARKER)
        documents = self._index.pack_documents(graphed, result.conclusions[0].is_alarm) | {"plotly": _pack_plotly()}
        free_bytes = MAX_PAGE_BYTES - len(head) - len(tail) - len(_embed_documents(documents))
        free_bytes -= len(_embed_documents({f"flow-{flow.id}": b"" for flow in graphed}))
        cited_frames = [frame for items in evidence for item in items for frame in item.wait.frames]
        flows = pack_flows([PlotData(capture, flow) for flow in graphed], self._rules, free_bytes, cited_frames)
        return head + _embed_documents(documents | {f"flow-{key}": data for key, data in flows.items()}) + tail

    def _select_graphed(self, cited: list[FlowResult | None], linked: dict[int, FlowResult]) -> list[FlowResult]:
        """Return the flows that get graphs, in the table's initial order."""
        self._top_ranked.build_summary()
        flows = (*filter(None, cited), *self._top_ranked.top_flows, *self._largest.get_flows(), *linked.values())
        return list({flow.id: flow for flow in flows}.values())


def _embed_documents(documents: dict[str, bytes]) -> bytes:
    template = b'<script type="text/plain" id="%b">%b</script>\n'
    return b"".join(template % (element_id.encode(), data) for element_id, data in documents.items())


@cache
def _pack_plotly() -> bytes:
    return b64encode(zlib.compress(get_plotlyjs().encode()))


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True,
        lstrip_blocks=True, finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )  # fmt: skip
    environment.filters |= {
        **units.UNITS,
        "clock": units.format_utc_time,
        "date": _format_date,
        "code": _mark_code_spans,
    }
    environment.globals |= {
        "style": Markup(_read_asset("page.css")),
        "script": Markup("\n".join(map(_read_asset, SCRIPTS))),
        "theme": theme,
        "format_count": units.format_count,
        "format_conclusion_filter": format_conclusion_filter,
        "rank_services": rank_services,
        "service_table": service_table,
        "conclusion_report": conclusion_report,
        "max_services": MAX_SERVICES,
        "max_label_chars": MAX_SERVICE_LABEL_CHARS,
    }
    return environment


def _format_date(epoch: float) -> str:
    return f"{datetime.fromtimestamp(epoch, UTC):%Y-%m-%d %H:%M:%S}"


def _mark_code_spans(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]*)`", r"<code>\1</code>", str(escape(escape_unprintable(text)))))


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
