"""Machine-readable grading output: JSON, the rows of a CSV or XLSX table, and Gradescope's `results.json`."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from tcpforensics.common.outputs import escape_unprintable
from tcpforensics.export import SCHEMA_VERSION
from tcpforensics.export.serialization import format_json
from tcpforensics.grading.questions import format_result_id, iter_question_rows
from tcpforensics.grading.results import CriterionResult, RunResult, SubmissionResult
from tcpforensics.grading.rubric import Rubric
from tcpforensics.grading.terminal import format_answer_key, format_gradebook_comment

CSV_COLUMNS = ("name", "id", "score", "max_score", "passed", "status", "review_points", "same_recording_as", "comment")
UNREADABLE_NOTICE = "This score is not a mark: a file could not be opened. Hand it in again, or ask for a review."


def format_grades_json(rubrics: Sequence[Rubric], results: Sequence[SubmissionResult]) -> str:
    names, submissions = "+".join(rubric.name for rubric in rubrics), list(map(_serialize_submission, results))
    return format_json({"schema": SCHEMA_VERSION, "rubric": names, "submissions": submissions})


def build_grade_rows(
    rubrics: Sequence[Rubric], results: Sequence[SubmissionResult], with_questions: bool, with_key: bool
) -> list[list[object]]:
    """Return the header and a row for each student: the total, each part's score, each item's, and then the key."""
    parts = [rubric.name for rubric in rubrics] if len(rubrics) > 1 else []
    item_ids = []
    for rubric in rubrics:
        for run in rubric.runs:
            item_ids += [run.qualify_id(criterion.id) for criterion in rubric.get_criteria(run)]
            questions = iter_question_rows(rubric, run) if with_questions else ()
            item_ids += [format_result_id(question, run, row) for question, row in questions]
    keys = [_flatten_key(result) if with_key else {} for result in results]
    key_columns = list(dict.fromkeys(column for key in keys for column in key))
    rows: list[list[object]] = [[*CSV_COLUMNS, *parts, *item_ids, *key_columns]]
    for result, key in zip(results, keys, strict=True):
        scores = {row.id: round(row.score, 6) for row in result.criteria if not row.review_points}
        passed = None if result.passed is None else str(result.passed).lower()
        verdict = [result.score, result.max_score, passed, result.status.lower(), result.review_points]
        remarks = ["; ".join(result.same_recording_as), format_gradebook_comment(result)]
        details = [*map(result.sum_scores, parts), *map(scores.get, item_ids), *map(key.get, key_columns)]
        rows.append([result.name, result.student_id, *verdict, *remarks, *details])
    return [[escape_unprintable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]


def format_gradescope_json(result: SubmissionResult, show_answer_key: bool) -> str:
    """Format `results.json`. It has no hidden test, since Gradescope would then hide the total score too."""
    tests = [_build_gradescope_test(run, outcome) for run in result.runs for outcome in run.criteria]
    if show_answer_key and (key := format_answer_key(result)):
        tests.append({"name": "Answer key", "score": 0, "max_score": 0, "output": key})
    tests = [test | {"visibility": "visible"} for test in tests]
    lines = [UNREADABLE_NOTICE if result.is_unreadable else None, result.problem]
    for run in result.runs:
        lines += [run.file and f"Graded {run.heading}", run.rejection, *run.warnings]
    formats = dict.fromkeys(("output_format", "test_output_format", "test_name_format"), "text")
    output = "\n".join(filter(None, [*lines, *result.notes]))
    score = round(sum(run.score for run in result.runs), 6)  # Gradescope requires one
    return format_json({"score": score, "output": output, **formats, "tests": tests})


def _flatten_key(result: SubmissionResult) -> dict[str, object]:
    """Map a column name to each value of the answer key. A table gives a column for each of its cells."""
    cells: dict[str, object] = {}
    for run in result.runs:
        for answer in run.answers:
            name = "key: " + "/".join(filter(None, (run.part, run.id, answer.id or answer.title)))
            if answer.is_table:
                rows = enumerate(answer.measured, 1)
                cells |= {f"{name}.{number}.{column}": row[column] for number, row in rows for column in row}
            else:
                is_list = isinstance(answer.measured, list)
                cells[name] = " ".join(map(str, answer.measured)) if is_list else answer.measured
    return cells


def _serialize_submission(result: SubmissionResult) -> dict[str, Any]:
    return {
        "name": result.name,
        "id": result.student_id or None,
        "passed": result.passed,
        "score": result.score,
        "max_score": result.max_score,
        "review_points": result.review_points,
        "needs_review": result.needs_review,
        "same_recording_as": result.same_recording_as,
        "problem": result.problem,
        "notes": result.notes,
        "page": result.page,
        "loss_table": result.loss_table,
        "loss_slopes": result.loss_slopes,
        "criteria": [_serialize_struct(outcome) for outcome in result.criteria],
        "runs": [
            {
                "id": run.id or None,
                "part": run.part or None,
                "score": round(run.score, 6),
                "rejection": run.rejection,
                "file": run.file,
                "stream": run.stream,
                "warnings": run.warnings,
                "answers": [_serialize_struct(answer) for answer in run.answers],
                "losses": run.losses,
            }
            for run in result.runs
        ],
    }


def _serialize_struct(struct: Struct) -> dict[str, Any]:
    """Map each declared key to its value. `msgspec.to_builtins` would reject a NumPy float."""
    return {field.encode_name: getattr(struct, field.name) for field in structs.fields(struct)}


def _build_gradescope_test(run: RunResult, outcome: CriterionResult) -> dict[str, Any]:
    name = ": ".join(filter(None, (run.part, run.title, outcome.title)))
    test = {"name": name, "score": round(outcome.score, 6), "max_score": round(outcome.max_score, 6)}
    if outcome.passed is None:
        return test | {"output": f"For review: {outcome.explanation}"}
    return test | {"status": "passed" if outcome.passed else "failed", "output": outcome.explanation}
