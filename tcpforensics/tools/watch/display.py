"""Prints the alerts of `watch` as lines of text or JSON, and its live table."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import StringIO
from time import gmtime, strftime

import msgspec
lazy from rich.console import Console, Group
lazy from rich.live import Live
lazy from rich.text import Text

from tcpforensics.common.outputs import escape_unencodable, escape_unprintable
from tcpforensics.common.units import format_count
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.hints import format_conclusion_filter
from tcpforensics.conclusions.service_ranking import rank_services
from tcpforensics.export import SCHEMA_VERSION
from tcpforensics.export.conclusions import build_conclusion_record
from tcpforensics.pipeline.alerts import Alert
from tcpforensics.pipeline.watch import WatchUpdate
from tcpforensics.report.text.conclusion_report import format_alternatives
from tcpforensics.report.text.service_table import write_services
from tcpforensics.report.text.terminal_writer import TerminalWriter

MAX_SERVICE_ROWS = 10
MAX_FAULT_ROWS = 5
ALERT_STYLES = {"warning": "bold yellow", "critical": "bold red", "ended": "bold green"}

type Display = Callable[[WatchUpdate, str | None], None]  # the update, and the file saved for its alerts


def print_json_alerts(update: WatchUpdate, saved_path: str | None) -> None:
    for alert in update.alerts:
        path = escape_unprintable(saved_path) if saved_path and alert.event == "started" else None
        header = {"schema": SCHEMA_VERSION, "event": alert.event, "epoch": alert.epoch}
        record = {
            **header,
            **build_conclusion_record(alert.conclusion),
            "replaced_by": alert.replaced_by,
            "saved": path,
        }
        sys.stdout.buffer.write(msgspec.json.encode(record) + b"\n")
        sys.stdout.buffer.flush()


def print_text_alerts(update: WatchUpdate, saved_path: str | None) -> None:
    for alert in update.alerts:
        print(_sanitize_text("  ".join(_format_alert(alert, saved_path))), flush=True)


@contextmanager
def open_live_table(name: str) -> Iterator[Display]:
    """Yield a display that keeps the table below the alerts, which scroll."""
    with Live(console=Console(highlight=False), auto_refresh=False, redirect_stdout=False, transient=True) as live:

        def show_update(update: WatchUpdate, saved_path: str | None) -> None:
            for alert in update.alerts:
                time, label, text = map(_sanitize_text, _format_alert(alert, saved_path))
                style = ALERT_STYLES[label.lower()]
                live.console.print(Text.assemble((time, "dim"), "  ", (label, style), "  ", text))
            live.update(_build_screen(name, update), refresh=True)

        live.update(Text(_sanitize_text(f"{name} · waiting for packets"), "dim"), refresh=True)
        yield show_update


def _format_alert(alert: Alert, saved_path: str | None) -> tuple[str, str, str]:
    conclusion, time = alert.conclusion, strftime("%Y-%m-%d %H:%M:%S UTC", gmtime(alert.epoch))
    title = f"{conclusion.title.rstrip('.')} [{conclusion.cause}]."
    if alert.replaced_by:
        return time, "ENDED", f"{title} Later packets showed that this was {alert.replaced_by}."
    if alert.event == "ended":
        return time, "ENDED", f"{title} Last seen at {_format_time(conclusion.end_epoch or alert.epoch)}."
    display_filter = format_conclusion_filter(conclusion)
    sentences = (
        title,
        conclusion.message,
        format_alternatives(conclusion),
        conclusion.fix and f"Next: {conclusion.fix}",
        display_filter and f"· Wireshark: {display_filter}",
        saved_path and f"· Saved: {saved_path}",
    )
    return time, conclusion.severity.upper(), " ".join(filter(None, sentences))


def _build_screen(name: str, update: WatchUpdate) -> Group:
    facts = [name, format_count(update.frame_count, "packet"), update.frame_count and _format_time(update.epoch)]
    heading = Text(_sanitize_text(" · ".join(map(str, filter(None, [*facts, "Ctrl-C prints the report"])))), "dim")
    faults = list(map(_format_fault, update.active[:MAX_FAULT_ROWS])) or [Text("No fault at present.", "green")]
    if omitted_count := len(update.active[MAX_FAULT_ROWS:]):
        faults.append(Text(f"and {omitted_count} more", "dim"))
    table = StringIO()
    writer = TerminalWriter(table)
    write_services(writer, rank_services(update.services, update.active)[:MAX_SERVICE_ROWS], update.active, None)
    writer.flush()
    rows = (Text(_sanitize_text(row), no_wrap=True) for row in table.getvalue().splitlines())
    return Group("", heading, *faults, "", *rows)


def _format_fault(conclusion: Conclusion) -> Text:
    label = (f"{conclusion.severity.upper():10}", ALERT_STYLES[conclusion.severity])
    return Text.assemble(label, _sanitize_text(conclusion.title))


def _format_time(epoch: float) -> str:
    return strftime("%H:%M:%S UTC", gmtime(epoch))


def _sanitize_text(text: str) -> str:
    return escape_unencodable(escape_unprintable(text), sys.stdout.encoding)
