"""Evaluates one capture or log against one run of a rubric."""

from copy import replace
from typing import Any, NamedTuple

from tcpforensics.grading.answer_form import FilledForm
from tcpforensics.grading.answer_key import Scope, build_scope
from tcpforensics.grading.experiment import Evidence, Experiment
from tcpforensics.grading.questions import score_question
from tcpforensics.grading.results import CriterionResult, RunResult
from tcpforensics.grading.rubric import Rubric, RubricRun
from tcpforensics.grading.rubric_items import Criterion

UNDETERMINED_MESSAGE = "The capture cannot show this."
LOG_WARNING = "graded from a log: the points of criteria that only a capture can show are spread over the others"


class GradedRun(NamedTuple):
    rubric: Rubric
    run: RubricRun
    result: RunResult
    evidence: Evidence | None


def evaluate_run(rubric: Rubric, run: RubricRun, evidence: Evidence, forms: list[FilledForm]) -> RunResult:
    """Evaluate the criteria and, unless `forms` is empty, the answers of the best of them."""
    criteria, scope = rubric.get_criteria(run), build_scope(rubric, run, evidence)
    outcomes = [_evaluate_criterion(criterion, run, scope) for criterion in criteria]
    result = RunResult(run.id, run.title, outcomes, evidence.file, part=run.part)
    result.rejection = _find_rejection(rubric, list(zip(criteria, outcomes, strict=True)))
    questions = rubric.get_questions(run)
    scored = (
        [row for q in questions for row in score_question(q, rubric, run, scope, evidence, form)] for form in forms
    )
    answers = max(scored, key=lambda rows: sum(row.score for row in rows), default=[])
    if isinstance(evidence, Experiment):
        result.stream, result.warnings = evidence.flows[0].stream, evidence.capture.warnings
        result.criteria = outcomes + answers
    else:
        decided = [row for row in outcomes if row.passed is not None or row.message != UNDETERMINED_MESSAGE]
        answerable = [row for row in answers if row.expected is not None]
        result.criteria = _spread_points(outcomes, decided) + _spread_points(answers, answerable)
        result.warnings = [LOG_WARNING] if len(result.criteria) < len(outcomes + answers) else []
    if result.rejection:
        result.criteria = [replace(row, score=0) for row in result.criteria]
    else:
        result.criteria = [replace(r, review_points=r.max_score) if r.passed is None else r for r in result.criteria]
    return result


def count_points(rubric: Rubric, run: RubricRun, with_questions: bool) -> float:
    questions = rubric.get_questions(run) if with_questions else []
    return sum(criterion.points for criterion in rubric.get_criteria(run)) + sum(q.points for q in questions)


def build_missing_run_result(rubric: Rubric, run: RubricRun, with_questions: bool) -> RunResult:
    points, message = count_points(rubric, run, with_questions), "No capture of this run was handed in."
    title = f"Handed in: {run.title or rubric.title}"
    outcome = CriterionResult(run.qualify_id("capture"), title, False, 0, points, True, False, message=message)
    return RunResult(run.id, run.title, [outcome], part=run.part)


def conceal_answers(result: RunResult, rubric: Rubric, run: RubricRun) -> None:
    """Remove all that would answer a question of the form: the key, and criteria's values that a question asks for."""
    asked = {question.measured.text for question in rubric.get_questions(run)}
    secret_ids = {run.qualify_id(c.id) for c in rubric.get_criteria(run) if c.measured.text in asked}
    result.answers, result.losses = [], []
    for index, row in enumerate(result.criteria):
        if row.is_question:
            message = row.message if row.passed is None else ""
            blanks: dict[str, Any] = {"expected": None, "low": None, "high": None, "source": "", "frames": []}
            result.criteria[index] = replace(row, **blanks, message=message, is_hidden=True)
        elif row.id in secret_ids and row.passed is not False:  # a failure needs its explanation
            result.criteria[index] = replace(row, measured=None, is_hidden=True)


def _find_rejection(rubric: Rubric, pairs: list[tuple[Criterion, CriterionResult]]) -> str | None:
    """One wrong parameter is a slip. More than the rubric allows make the file another experiment."""
    if essential := [outcome.title for criterion, outcome in pairs if criterion.essential and not outcome.passed]:
        return f"This is not the experiment, so it earns nothing. It must pass: {'; '.join(essential)}."
    wrong = [outcome.title for criterion, outcome in pairs if criterion.checks_setup and outcome.passed is False]
    if wrong and len(wrong) > rubric.max_setup_failures:
        return f"This is another experiment, so it earns nothing. It differs from the set-up in: {'; '.join(wrong)}."
    return None


def _spread_points(rows: list[CriterionResult], kept: list[CriterionResult]) -> list[CriterionResult]:
    """Return `kept`, scaled to the points of all `rows`; or `rows`, if `kept` has no points."""
    if not (kept_points := sum(row.max_score for row in kept)):
        return rows
    scale = sum(row.max_score for row in rows) / kept_points
    return [replace(row, score=scale * row.score, max_score=scale * row.max_score) for row in kept]


def _evaluate_criterion(criterion: Criterion, run: RubricRun, scope: Scope) -> CriterionResult:
    measured = criterion.measured.compute_value(scope)
    bounds = {key: bound.compute_value(scope) for key, bound in criterion.bounds.items()}
    low, high = _resolve_range(bounds)
    expected = bounds.get("expected", low if high is None else high if low is None else None)
    scope = scope.new_child({"measured": measured, "expected": expected, "low": low, "high": high})
    passed, message = _is_within_bounds(measured, bounds, low, high), ""
    if passed is None:
        passed, message = (False if criterion.essential else None), UNDETERMINED_MESSAGE
    elif criterion.review_if.is_true(scope):
        passed, message = None, criterion.review.render_text(scope)
    if passed is False:
        hints = (hint.render_if_known(scope) for condition, hint in criterion.failure_hints if condition.is_true(scope))
        message = next(filter(None, hints), message)
    name, title, points = run.qualify_id(criterion.id), criterion.title.render_text(scope), criterion.points
    score = points if passed else 0
    return CriterionResult(name, title, passed, score, points, expected, measured, low, high, criterion.unit, message)


def _resolve_range(bounds: dict[str, Any]) -> tuple[float | None, float | None]:
    numbers = {key: value for key, value in bounds.items() if isinstance(value, int | float)}
    low, high = numbers.get("at_least"), numbers.get("at_most")
    if "expected" in numbers and "within" in numbers:
        center, margin = numbers["expected"], abs(numbers["within"])
        return center - margin if low is None else low, center + margin if high is None else high
    return low, high


def _is_within_bounds(measured: Any, bounds: dict[str, Any], low: float | None, high: float | None) -> bool | None:
    if measured in (None, "unknown") or None in bounds.values():
        return None
    if low is None and high is None:
        expected = bounds.get("expected")
        return bool(measured == (expected.strip().lower() if isinstance(expected, str) else expected))
    if not isinstance(measured, int | float):
        return None
    return (low is None or measured >= low) and (high is None or measured <= high)
