"""The page's flow table, with a diagnosis for every row."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any, NamedTuple

from tcpforensics.analysis.flow.flow_result import FlowResult, Value
from tcpforensics.common.ranking import TopN
from tcpforensics.common.units import CAUSE_LABELS
from tcpforensics.conclusions.flow_counter import FAULT_CAUSES
from tcpforensics.graphs.theme import CAUSE_FILLS, EVENT_STYLES
from tcpforensics.metrics import METRICS
from tcpforensics.metrics.transfer_values import classify_confidence, get_connection_s
from tcpforensics.report.html.flows import serialize_fill
from tcpforensics.report.html.packing import pack_document
from tcpforensics.rule_engine.rules import Diagnosis, Finding, RuleSet
from tcpforensics.tracking.event_kinds import EVENT_NAMES

MAX_INDEX_ROWS = 20_000  # each takes a fraction of a millisecond to diagnose
MAX_INDEX_BYTES = 7_000_000  # leaves space for the graphs
DIAGNOSES_PER_CHUNK = 200  # the browser unpacks one chunk to show a flow
COLUMNS = (
    "stream",
    "src",
    "dst",
    "limit",
    "bytes",
    "duration_s",
    "goodput_bps",
    "median_rtt_ms",
    "loss_rate",
    "loss_rate_is_bound",
)
EVIDENCE_LABELS = frozendict(
    {name: name.replace("_", " ") for name in (*EVENT_NAMES, "handshake")}
    | {EVENT_NAMES[kind]: style.label for kind, style in EVENT_STYLES.items()}
    | {cause: f"start of a period limited by {label}" for cause, label in CAUSE_LABELS.items()}
)


class IndexRow(NamedTuple):
    values: tuple[Value, ...]  # of `COLUMNS`
    diagnosis: Diagnosis
    confidence: str


class FlowIndex:
    """Retains the flows with a fault, and then the largest."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules, self._flow_count = rules, 0
        self._rows = TopN(MAX_INDEX_ROWS, self._build_row)

    def add_flow(self, flow: FlowResult) -> None:
        self._flow_count += 1
        self._rows.add_candidate(flow, float("inf") if flow.limit in FAULT_CAUSES else flow.bytes)

    def pack_documents(self, first_flows: Iterable[FlowResult], has_alarm: bool) -> dict[str, bytes]:
        """Return the table and the chunks of diagnoses by element ID. `first_flows` lead the table."""
        first_rows = {flow.id: self._build_row(flow) for flow in first_flows}
        rows = list((first_rows | self._rows.get_items_by_id()).items())
        while True:
            documents = {"index": self._pack_table(rows)}
            for number, chunk in enumerate(batched(rows, DIAGNOSES_PER_CHUNK, strict=False)):
                documents[f"diagnoses-{number}"] = pack_document(
                    [self._serialize_row(row, has_alarm) for _, row in chunk]
                )
            if sum(map(len, documents.values())) <= MAX_INDEX_BYTES or len(rows) <= len(first_rows):
                return documents
            rows = rows[: max(len(first_rows), len(rows) * 3 // 4)]

    def _build_row(self, flow: FlowResult) -> IndexRow:
        values = {name: METRICS[name].compute(flow) for name in COLUMNS}
        if flow.limit == "connection_failed":
            values["duration_s"] = get_connection_s(flow)
        return IndexRow(tuple(values.values()), self._rules.diagnose_flow(flow), classify_confidence(flow))

    def _pack_table(self, rows: Sequence[tuple[int, IndexRow]]) -> bytes:
        columns = {name: [row.values[index] for _, row in rows] for index, name in enumerate(COLUMNS)}
        listed = Counter(columns["limit"])
        return pack_document({
            "causes": {cause: serialize_fill(fill) for cause, fill in CAUSE_FILLS.items()},
            "limits": listed.most_common(),
            "omittedCount": max(0, self._flow_count - len(rows)),
            "chunkSize": DIAGNOSES_PER_CHUNK,
            "columns": {"id": [flow_id for flow_id, _ in rows], **columns},
        })  # fmt: skip

    def _serialize_row(self, row: IndexRow, has_alarm: bool) -> list[dict[str, Any]]:
        """Return the verdict and the findings. They are alarms only if some conclusion is."""
        diagnosis = row.diagnosis if has_alarm else self._rules.remove_rendered_alarms(row.diagnosis)
        verdict = _serialize_finding(diagnosis.verdict) | {"confidence": row.confidence}
        return [verdict, *map(_serialize_finding, diagnosis.unsuppressed_findings)]


def _serialize_finding(finding: Finding) -> dict[str, Any]:
    return finding._asdict() | {"evidence": EVIDENCE_LABELS.get(finding.evidence, "")}
