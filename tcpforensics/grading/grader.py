"""Grades submissions against one or several rubrics, and detects duplicates."""

from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tcpforensics.analysis.query import Query
from tcpforensics.common.outputs import write_atomic
from tcpforensics.common.parallel import map_parallel
from tcpforensics.grading import evaluation
from tcpforensics.grading.answer_key import add_answers
from tcpforensics.grading.evaluation import GradedRun
from tcpforensics.grading.experiment import Experiment
from tcpforensics.grading.fingerprints import Fingerprint, compute_fingerprint, group_duplicate_captures
from tcpforensics.grading.loss_table import summarize_loss_runs
from tcpforensics.grading.results import RunResult, SubmissionResult, format_names
from tcpforensics.grading.rubric import Rubric
from tcpforensics.grading.run_matching import match_runs
from tcpforensics.grading.submission_reader import StudentWork, read_work
from tcpforensics.grading.submission_scanner import FORM, SubmissionFile
from tcpforensics.grading.submissions import Submission
lazy from tcpforensics.grading.feedback import render_feedback_page

MAX_LISTED_FILES = 3  # per message
MAX_LISTED_DUPLICATES = 10  # per row; an entire class may submit the same capture


@dataclass(frozen=True)
class GradingOptions:
    query: Query = field(default_factory=Query)
    scores_forms: bool = False
    shows_key: bool = False
    review: str = "hold"  # or "award" or "deny": what becomes of the points that await review
    given_capture: SubmissionFile | None = None  # replaces every student's captures


def should_score_forms(rubrics: Sequence[Rubric], submissions: Sequence[Submission]) -> bool:
    """Decide for the whole class, so that all have the same maximum. Standalone captures cannot have a form."""
    is_class = not all(submission.student.standalone for submission in submissions)
    is_required = is_class and any(rubric.require_form for rubric in rubrics)
    return is_required or 2 * sum(bool(submission.forms) for submission in submissions) > len(submissions)


def grade_submissions(
    rubrics: Sequence[Rubric],
    submissions: Sequence[Submission],
    options: GradingOptions,
    page_paths: Sequence[Path] = (),
    worker_count: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[SubmissionResult]:
    """Grade `submissions`. Given `page_paths`, write one HTML page for each."""
    paths: Sequence[Path | None] = page_paths or [None] * len(submissions)
    results, fingerprints = [], []
    work = partial(_grade_submission, rubrics, options)
    for result, hashes in map_parallel(work, list(zip(submissions, paths, strict=True)), worker_count):
        results.append(result)
        fingerprints.append(hashes)
        progress(len(results), len(submissions))
    for group in group_duplicate_captures(fingerprints):
        for index in group:
            others = [other for other in group[: MAX_LISTED_DUPLICATES + 1] if other != index]
            results[index].same_recording_as = [results[other].name for other in others[:MAX_LISTED_DUPLICATES]]
    return results


def _grade_submission(
    rubrics: Sequence[Rubric], options: GradingOptions, job: tuple[Submission, Path | None]
) -> tuple[SubmissionResult, Fingerprint]:
    submission, page = job
    files = [file for file in submission.files if options.scores_forms or file.kind != FORM]
    if options.given_capture:
        files = [options.given_capture, *(file for file in files if not file.path or file.kind == FORM)]
    work = read_work(files, rubrics, options.query)
    is_standalone = submission.student.standalone and not options.given_capture
    graded = _grade_runs(rubrics, work, is_standalone, options) if any(work.candidates) else []
    result = _summarize_runs(rubrics, submission, work, graded, options.scores_forms)
    _conceal_answers(result, [entry for entry in graded if entry.rubric.reveal == "never"])
    if page:
        title = " · ".join(rubric.title for rubric in rubrics)
        write_atomic(page, render_feedback_page(title, result, graded), [file.path or "" for file in files])
        result.page = str(page)
    if not options.shows_key:
        with_form = (e for e in graded if e.rubric.require_form or (options.scores_forms and e.rubric.questions))
        _conceal_answers(result, [entry for entry in with_form if entry.rubric.reveal == "key"])
    experiments = (e.evidence for e in graded if isinstance(e.evidence, Experiment) and not options.given_capture)
    return result, compute_fingerprint(experiments)


def _conceal_answers(result: SubmissionResult, graded: Sequence[GradedRun]) -> None:
    for rubric, run, run_result, _ in graded:
        evaluation.conceal_answers(run_result, rubric, run)
        if rubric.loss_table:
            result.loss_table, result.loss_slopes = [], []


def _summarize_runs(
    rubrics: Sequence[Rubric], submission: Submission, work: StudentWork, graded: list[GradedRun], scores_forms: bool
) -> SubmissionResult:
    required = [(rubric, run) for rubric in rubrics for run in rubric.runs if run.required]
    points = [evaluation.count_points(rubric, run, scores_forms) for rubric, run in required]
    result = SubmissionResult(submission.student.name, submission.student.id, 0, [entry.result for entry in graded])
    result.max_score = round(sum(outcome.max_score for outcome in result.criteria) if graded else sum(points), 6)
    errors = work.open_errors + work.content_errors
    if not graded:
        names = [*submission.other_files, *(file.parts[-1] for file in submission.files)]
        suffix = f", only {format_names(names)}" if names else ""
        result.problem = "; ".join(errors[:MAX_LISTED_FILES]) or f"no capture was handed in{suffix}"
    elif work.open_errors and not result.passed:
        result.problem, result.notes = "; ".join(work.open_errors[:MAX_LISTED_FILES]), work.content_errors
    else:
        result.notes = errors
    result.is_unreadable = bool(work.open_errors and result.problem)
    candidate_files = {candidate.file for candidates in work.candidates for candidate in candidates}
    if unused := sorted(candidate_files - {run.file for run in result.runs}):
        result.notes.append(f"not graded, since another file fits better: {format_names(unused)}")
    if graded and scores_forms and not work.forms:
        result.notes.append("no filled answer form was handed in")
    if summary := summarize_loss_runs(graded):
        result.loss_table, result.loss_slopes = summary.table, summary.slopes
    return result


def _grade_runs(
    rubrics: Sequence[Rubric], work: StudentWork, standalone: bool, options: GradingOptions
) -> list[GradedRun]:
    """Grade a standalone capture on the runs that it contains, and a directory on all required runs."""
    forms = (work.forms or [{}]) if options.scores_forms else []
    tables = [
        [[evaluation.evaluate_run(rubric, run, evidence, forms) for evidence in candidates] for run in rubric.runs]
        for rubric, candidates in zip(rubrics, work.candidates, strict=True)
    ]
    passes = {(r.file, r.stream, r.part) for table in tables for row in table for r in row if r.is_setup_correct}
    graded = []
    for rubric, table, candidates in zip(rubrics, tables, work.candidates, strict=True):
        parts = ([part for file, stream, part in passes if (file, stream) == (r.file, r.stream)] for r in table[0])
        is_reserved = [bool(names) and rubric.runs[0].part not in names for names in parts]
        matched = match_runs(table, [standalone or run.required for run in rubric.runs], is_reserved)
        for index, run in enumerate(rubric.runs):
            if index in matched:
                result, evidence = table[index][matched[index]], candidates[matched[index]]
                add_answers(result, rubric, run, evidence)
                _settle_points(result, standalone or run.required, options.review)
                graded.append(GradedRun(rubric, run, result, evidence))
            elif run.required and not standalone:
                missing = evaluation.build_missing_run_result(rubric, run, options.scores_forms)
                graded.append(GradedRun(rubric, run, missing, None))
    return graded


def _settle_points(result: RunResult, is_scored: bool, review: str) -> None:
    if not is_scored:
        result.criteria = [replace(row, score=0, max_score=0, review_points=0) for row in result.criteria]
    elif review != "hold":
        share = review == "award"
        result.criteria = [
            replace(r, score=r.score + share * r.review_points, review_points=0) for r in result.criteria
        ]
