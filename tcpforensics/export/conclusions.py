"""Conclusions as a table and as JSON."""

from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.hints import format_conclusion_filter
from tcpforensics.export.records import Record
from tcpforensics.export.tables import Column, Table

CONCLUSIONS = Table(
    "conclusions",
    Column("cause", str, "", "What cost the time; `none` if nothing went wrong."),
    Column("kind", str | None, "", "What refines the cause."),
    Column("severity", str, "", "`ok`, `info`, `warning` or `critical`."),
    Column("confidence", str, "", "`high` if no other cause would leave the same packets; `medium` or `low`."),
    Column("side", str | None, "", "Where to look: `client`, `server`, `path` or `resolver`."),
    Column("endpoint", str | None, "", "The service to look at."),
    Column("name", str | None, "", "That service's name."),
    Column("start_epoch", float | None, "s", "When the first affected wait began."),
    Column("end_epoch", float | None, "s", "When the last affected wait ended."),
    Column("lost_s", float | None, "s", "How much sooner the work would have ended without this cause."),
    Column("affected_count", int, "", "The affected requests, lookups or connections."),
    Column("total_count", int, "", "All requests, lookups or connections to the endpoint."),
    Column("streams", list[int], "", "A sample of the affected streams, longest wait first."),
    Column("frames", list[int], "", "A sample of the frames that show the cause."),
    Column("title", str, "", "The conclusion in one line."),
    Column("message", str, "", "The evidence in words."),
    Column("fix", str, "", "The next step."),
    Column("alternatives", list[str], "", "Other causes that would leave the same packets."),
    Column("rule", str, "", "The id of the rule that wrote the texts."),
    Column("wireshark_filter", str | None, "", "The display filter for the connection with the longest wait."),
)


def build_conclusion_record(conclusion: Conclusion) -> Record:
    values = conclusion._asdict() | {"wireshark_filter": format_conclusion_filter(conclusion) or None}
    fields = ((name, values[name]) for name in CONCLUSIONS.names)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields}
