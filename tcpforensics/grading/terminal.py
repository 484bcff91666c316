"""Terminal output of grading: the class table, and each student's criteria and answer key."""

import io
from collections import Counter
from collections.abc import Sequence

from tcpforensics.common.units import format_count
from tcpforensics.grading.results import CriterionResult, RunResult, SubmissionResult, format_names, format_points
from tcpforensics.report.text.terminal_writer import StyledText, TerminalWriter
from tcpforensics.tools.tables.text import write_rows

STATUS_STYLES = {"pass": "green", "FAIL": "bold red", "review": "yellow", "partial": "yellow"}
STATUS_CELLS: dict[str, StyledText] = {status: (status, style) for status, style in STATUS_STYLES.items()}


def format_gradebook_comment(result: SubmissionResult) -> str:
    """List every failed or undetermined criterion of `result` in one string."""
    failed = [
        outcome for run in result.runs if not run.rejection for outcome in run.criteria if outcome.passed is False
    ]
    failures = [f"{outcome.id}: {outcome.explanation}" for outcome in failed if not outcome.is_question]
    wrong = ", ".join(outcome.id for outcome in failed if outcome.is_question)
    return " ".join(
        filter(None, [*_list_problems(result), *failures, wrong and f"Wrong: {wrong}.", _format_review(result)])
    )


def _list_problems(result: SubmissionResult) -> list[str]:
    rejections = [f"{run.heading}. {run.rejection}" for run in result.runs if run.rejection]
    return [result.problem, *rejections] if result.problem else rejections


def _format_review(result: SubmissionResult) -> str:
    pending_ids = ", ".join(outcome.id for outcome in result.criteria if outcome.review_points)
    return pending_ids and f"To review, for {format_points(result.review_points)} more: {pending_ids}."


def format_answer_key(result: SubmissionResult) -> str:
    writer = TerminalWriter(buffer := io.StringIO())
    for run in result.runs:
        _write_answers(writer, run)
    _write_loss_table(writer, result)
    writer.flush()
    return buffer.getvalue()


def print_results(
    writer: TerminalWriter, title: str, results: Sequence[SubmissionResult], details: bool, show_answer_key: bool
) -> None:
    writer.add_line((title, "bold"))
    if details or show_answer_key or len(results) == 1:
        for result in results:
            _write_submission(writer, result, show_answer_key)
    if len(results) > 1:
        _write_class_table(writer, results)
    writer.flush()


def _write_class_table(writer: TerminalWriter, results: Sequence[SubmissionResult]) -> None:
    writer.add_blank_line()
    rows = [[item.name, STATUS_CELLS[item.status], item.score_text, _format_reasons(item)] for item in results]
    writer.add_table([["student", "result", "score", "why"], *rows], "<<><")
    writer.add_blank_line()
    counts = Counter(result.status for result in results)
    totals = [f"{counts['pass']:,} passed", f"{counts['review']:,} to review", f"{counts['FAIL']:,} failed"]
    writer.add_items([format_count(len(results), "submission"), *totals, "--details shows every criterion"])


def _format_reasons(result: SubmissionResult) -> str:
    """Describe only the first failure in full, since it often causes the others."""
    failed, reasons = result.filter_criteria(False), _list_problems(result)[:1]
    if failed:
        reasons.append(f"{failed[0].id}: {failed[0].message or failed[0].explanation}")
    if failed[1:]:
        reasons.append(f"Also {format_names([outcome.id for outcome in failed[1:]])}.")
    if result.review_points:
        reasons.append(_format_review(result))
    if result.same_recording_as:
        reasons.append(f"Same recording as {', '.join(result.same_recording_as)}.")
    return " ".join(reasons)


def _write_submission(writer: TerminalWriter, result: SubmissionResult, show_answer_key: bool) -> None:
    writer.add_blank_line()
    writer.add_line((result.name, "bold"), "  ", STATUS_CELLS[result.status], f"  {result.score_text}")
    duplicates = [f"same recording as {name}" for name in result.same_recording_as]
    for note in filter(None, [result.problem, *result.notes, _format_review(result), *duplicates]):
        writer.add_paragraph(note, 2)
    for run in result.runs:
        writer.add_blank_line()
        writer.add_paragraph(run.heading, 2, style="dim")
        for warning in run.warnings:
            writer.add_paragraph(warning, 2, ("warning: ", "yellow"))
        if run.rejection:
            writer.add_paragraph(run.rejection, 2, style="bold")
        _write_outcomes(writer, ("criterion", "measured"), [row for row in run.criteria if not row.is_question])
        if questions := [row for row in run.criteria if row.is_question]:
            writer.add_blank_line()
            _write_outcomes(writer, ("question", "answer"), questions)
        if show_answer_key:
            _write_answers(writer, run)
    if show_answer_key:
        _write_loss_table(writer, result)


def _write_outcomes(writer: TerminalWriter, titles: tuple[str, str], outcomes: list[CriterionResult]) -> None:
    rows: list[list[StyledText]] = [["", *titles, "expected"]]
    for row in outcomes:
        expected = f"{row.expected_text}, from {row.source}" if row.source else row.expected_text
        rows.append([STATUS_CELLS[row.status], row.title, row.measured_text, expected])
    writer.add_table(rows, "<<><", 2)
    if with_message := [outcome for outcome in outcomes if outcome.message]:
        writer.add_blank_line()
    for outcome in with_message:
        label = (f"{outcome.status:8}", STATUS_STYLES[outcome.status])
        writer.add_paragraph(f"{outcome.title}. {outcome.message}", 2, label)


def _write_answers(writer: TerminalWriter, run: RunResult) -> None:
    if scalars := [answer for answer in run.answers if not answer.is_table]:
        writer.add_blank_line()
        header = (f"answer key: {run.title}" if run.title else "answer key", "predicted", "measured")
        if any(answer.predicted is not None for answer in scalars):
            writer.add_table([header, *(answer.cells for answer in scalars)], "<><", 2)
        else:
            writer.add_table([header[::2], *(answer.cells[::2] for answer in scalars)], "<<", 2)
        writer.add_blank_line()
    for answer in scalars:
        if answer.remarks:
            writer.add_paragraph(" ".join([f"{answer.title}.", *answer.remarks]), 2, "- ", style="dim")
    for answer in run.answers:
        if answer.is_table:
            writer.add_blank_line()
            writer.add_paragraph(" ".join([f"{answer.title}.", *answer.remarks]), 2)
            write_rows(writer, answer.measured, 2)
    for loss in run.losses:
        writer.add_blank_line()
        for line in loss["text"].splitlines():
            writer.add_line("  ", line)


def _write_loss_table(writer: TerminalWriter, result: SubmissionResult) -> None:
    if result.loss_table:
        writer.add_blank_line()
        writer.add_table(result.loss_table, ">" * len(result.loss_table[0]), 2)
    for slope in result.loss_slopes:
        writer.add_paragraph(slope, 2)
