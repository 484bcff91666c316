"""The conclusions of the text report, each with its evidence and the way to its packets."""

from collections.abc import Collection, Sequence

from tcpforensics.common.units import format_count, format_duration, format_utc_time
from tcpforensics.conclusions.conclusion import Conclusion
from tcpforensics.conclusions.hints import format_conclusion_command, format_conclusion_filter
from tcpforensics.report.text.flow_report import SEVERITY_STYLES
from tcpforensics.report.text.formatting import INDENT, format_list
from tcpforensics.report.text.terminal_writer import TerminalWriter

MAX_DETAILED_ALARMS = 3
MAX_LISTED_CONCLUSIONS = 6
MIN_STATED_LOSS_S = 0.05  # an immediate failure, such as a refusal, has no cost worth stating
SEVERITY_LABELS = frozendict(ok="OK", info="NOTE", warning="WARNING", critical="CRITICAL")


def write_conclusions(
    terminal: TerminalWriter,
    conclusions: Sequence[Conclusion],
    verbose: bool = False,
    explained: Collection[Conclusion] = (),
    with_file: bool = False,
) -> None:
    """Write the first few in full and the others' titles. A flow's own section gives the details of `explained`."""
    if not verbose:
        lead, *others = conclusions
        conclusions = [lead, *(item for item in others if _is_worth_listing(item, lead, item in explained))]
    listed = conclusions if verbose else conclusions[:MAX_LISTED_CONCLUSIONS]
    follows_details = True
    for index, conclusion in enumerate(listed):
        is_prominent = verbose or index == 0 or (conclusion.is_alarm and index < MAX_DETAILED_ALARMS)
        is_detailed = is_prominent and conclusion not in explained
        if is_detailed or follows_details:
            terminal.add_blank_line()
        if is_detailed:
            write_conclusion(terminal, conclusion, with_file)
        else:
            _write_title(terminal, conclusion, is_prominent)
            if is_prominent and conclusion.is_alarm and conclusion.lost_s:
                terminal.add_items(list_evidence(conclusion), INDENT, ("Seen: ", "dim"))
        follows_details = is_detailed
    if omitted := len(conclusions) - len(listed):
        terminal.add_paragraph(f"and {format_count(omitted, 'more conclusion')} (--verbose)", INDENT, style="dim")


def write_conclusion(terminal: TerminalWriter, conclusion: Conclusion, with_file: bool = False) -> None:
    _write_title(terminal, conclusion, True)
    terminal.add_paragraph(f"{conclusion.message} {format_alternatives(conclusion)}", INDENT)
    if conclusion.fix:
        terminal.add_paragraph(conclusion.fix, INDENT, ("Next: ", "bold"))
    if not conclusion.waits:
        return
    evidence = [*list_evidence(conclusion), *([f"in {conclusion.waits[0].file}"] if with_file else [])]
    terminal.add_items(evidence, INDENT, ("Seen: ", "dim"))
    write_hints(terminal, format_conclusion_command(conclusion), format_conclusion_filter(conclusion))


def write_hints(terminal: TerminalWriter, command: str, display_filter: str) -> None:
    """The filter wraps between its terms, which Wireshark accepts. A command must stay on one line."""
    if command:
        terminal.add_line(" " * INDENT, (f"More: {command}", "dim"))
    first, *others = display_filter.split(" && ")
    if first:
        terms = [first, *(f"&& {term}" for term in others)]
        terminal.add_items(([(term, "dim")] for term in terms), INDENT, ("Wireshark: ", "dim"), sep=" ")


def list_evidence(conclusion: Conclusion) -> list[str]:
    """Return when the first wait began, the total cost, and the frames of the longest wait."""
    items = [] if conclusion.start_epoch is None else [f"from {format_utc_time(conclusion.start_epoch)} UTC"]
    if conclusion.lost_s is not None and conclusion.lost_s >= MIN_STATED_LOSS_S:
        items.append(f"{format_duration(conclusion.lost_s)} {'lost' if conclusion.is_alarm else 'in all'}")
    if conclusion.waits and (frames := conclusion.waits[0].frames):
        items.append(f"frame{'s' * (len(frames) > 1)} {format_list(frames, 4)}")
    return items


def format_alternatives(conclusion: Conclusion) -> str:
    return f"The capture cannot rule out {', or '.join(conclusion.alternatives)}." if conclusion.alternatives else ""


def _is_worth_listing(conclusion: Conclusion, lead: Conclusion, is_explained: bool) -> bool:
    """Omit good news beside an alarm, and a transfer's minor limits, which its time bar shows."""
    if conclusion.is_alarm or conclusion.cause == "none":
        return True
    is_minor_limit = is_explained or any("src" in wait.facts for wait in conclusion.waits[:1])
    return not is_minor_limit and not (lead.is_alarm and conclusion.severity == "ok")


def _write_title(terminal: TerminalWriter, conclusion: Conclusion, with_confidence: bool) -> None:
    style = SEVERITY_STYLES[conclusion.severity]
    is_rated = with_confidence and conclusion.severity != "ok" and conclusion.cause not in ("none", "undetermined")
    title = f"{SEVERITY_LABELS[conclusion.severity]}  {conclusion.title}"
    terminal.add_heading([(title, style)], f"{conclusion.confidence} confidence" if is_rated else "", INDENT)
