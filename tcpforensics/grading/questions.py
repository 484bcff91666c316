"""Writes a rubric's blank answer form, and scores a filled one against the student's own capture."""

from collections.abc import Iterator, Sequence
from copy import replace
from typing import Any

from tcpforensics.grading.answer_form import FORM_HEADER, FilledForm
from tcpforensics.grading.answer_key import KeyValue, Scope, select_values
from tcpforensics.grading.experiment import Evidence, Experiment
from tcpforensics.grading.results import CriterionResult, format_frames
from tcpforensics.grading.rubric import Rubric, RubricRun
from tcpforensics.grading.rubric_items import Alternative, Question
from tcpforensics.grading.spreadsheets import normalize_cell
from tcpforensics.grading.typed_values import FORM_UNITS, normalize_text, parse_boolean, parse_quantity

ID_PREFIX = "answer."  # keeps a question's result apart from a criterion's with the same id
DEFAULT_TOLERANCE = 0.005  # relative, for a value that is no integer: three significant digits are always within it
ROUNDING_ERROR = 1e-12  # relative, of a unit conversion


def build_blank_form(rubrics: Sequence[Rubric]) -> list[list[str]]:
    rows = [list(FORM_HEADER)]
    for rubric in rubrics:
        for run in rubric.runs:
            for question, row in iter_question_rows(rubric, run):
                title = ": ".join(filter(None, (run.title, _format_title(question, run, row))))
                rows.append([run.qualify_id(question.format_row_id(row)), title, FORM_UNITS[question.unit], ""])
    return rows


def iter_question_rows(rubric: Rubric, run: RubricRun) -> Iterator[tuple[Question, int]]:
    return ((question, row + 1) for question in rubric.get_questions(run) for row in range(question.row_count))


def format_result_id(question: Question, run: RubricRun, row: int) -> str:
    return run.qualify_id(ID_PREFIX + question.format_row_id(row))


def score_question(
    question: Question, rubric: Rubric, run: RubricRun, scope: Scope, evidence: Evidence, form: FilledForm
) -> list[CriterionResult]:
    """Return a result for each row. The rows of a table that the capture has share the question's points."""
    keys = [select_values(alternative.selection, scope, evidence) for alternative in question.alternatives]
    keys[0] = keys[0][: question.row_count] or [KeyValue(None, [])]
    results, points = [], question.points / len(keys[0])
    for row, key in enumerate(keys[0], 1):
        row_ids = (each.qualify_id(question.format_row_id(row)) for each in (run, run._replace(part="")))
        text = next(filter(None, (form.get(normalize_cell(row_id)) for row_id in row_ids)), None)
        margin = _compute_margin(question.alternatives[0], key.value, scope)
        result = CriterionResult(
            id=format_result_id(question, run, row),
            title=_format_title(question, run, row),
            passed=False,
            score=0,
            max_score=points,
            expected=key.value,
            measured=text,
            low=None if margin is None else key.value - margin,
            high=None if margin is None else key.value + margin,
            unit=question.unit,
            is_question=True,
            source=format_frames(key.frames) or _describe_source(question, rubric, evidence),
            frames=key.frames,
        )
        pairs = zip(question.alternatives, keys, strict=True)
        accepted = [(alternative, values[row - 1].value) for alternative, values in pairs if row <= len(values)]
        results.append(_score_text(result, text, accepted, scope) if text else result)
    return results


def _score_text(
    result: CriterionResult, text: str, accepted: list[tuple[Alternative, Any]], scope: Scope
) -> CriterionResult:
    outcomes = [_is_match(text, value, result.unit, _compute_margin(entry, value, scope)) for entry, value in accepted]
    if matches := [entry for (entry, _), outcome in zip(accepted, outcomes, strict=True) if outcome]:
        best = max(matches, key=lambda entry: entry.credit)
        return replace(result, passed=best.credit == 1, score=best.credit * result.max_score, message=best.message)
    if outcomes[0] is False:
        return result
    if result.expected in (None, "unknown"):
        return replace(result, passed=None, message="The capture cannot show this.")
    kind = (
        "yes or no"
        if isinstance(result.expected, bool)
        else f"one number {FORM_UNITS[result.unit] and 'with its unit'}"
    )
    return replace(result, passed=None, message=f"The answer could not be read: write {kind.strip()}.")


def _is_match(text: str, expected: Any, unit: str, margin: float | None) -> bool | None:
    """Return None if `expected` is unknown, or if `text` is no value of its type."""
    if expected in (None, "unknown"):
        return None
    if isinstance(expected, bool):
        return None if (answer := parse_boolean(text)) is None else answer == expected
    if margin is None:
        return normalize_text(text) == normalize_text(str(expected))
    readings = parse_quantity(text, unit)
    return any(abs(x - expected) <= margin + ROUNDING_ERROR * abs(expected) for x in readings) if readings else None


def _compute_margin(alternative: Alternative, expected: Any, scope: Scope) -> float | None:
    """Return None if `expected` is no number."""
    if isinstance(expected, bool) or not isinstance(expected, int | float):
        return None
    margin = alternative.within.compute_value(scope.new_child({"expected": expected})) if alternative.within else None
    if isinstance(margin, int | float):
        return abs(margin)
    return 0 if isinstance(expected, int) else DEFAULT_TOLERANCE * abs(expected)


def _format_title(question: Question, run: RubricRun, row: int) -> str:
    return question.title.render_text({**run.setup, "row": row})


def _describe_source(question: Question, rubric: Rubric, evidence: Evidence) -> str:
    constants = set(rubric.setup)
    for name, expression in rubric.derived.items():
        constants |= {name} if constants.issuperset(expression.names) else set()
    if constants.issuperset(question.measured.names):
        return "the set-up"
    return f"all frames of stream {evidence.flows[0].stream}" if isinstance(evidence, Experiment) else evidence.file
