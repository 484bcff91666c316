"""`tcpforensics grade`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
lazy from tempfile import TemporaryDirectory

import click

from tcpforensics.analysis.query import Query
from tcpforensics.cli import EXIT_CHECK_FAILED
from tcpforensics.cli.common import (
    INPUT_PATH,
    add_output_options,
    add_query_options,
    check_outputs,
    print_warnings,
    show_progress,
)
from tcpforensics.common.outputs import open_atomic_text, write_atomic
from tcpforensics.errors import InputError
lazy from tcpforensics.export.serialization import format_csv
lazy from tcpforensics.grading import formats
lazy from tcpforensics.grading.feedback_files import make_page_paths, write_feedback_zip
lazy from tcpforensics.grading.gradebook import Gradebook
lazy from tcpforensics.grading.grader import GradingOptions, grade_submissions, should_score_forms
lazy from tcpforensics.grading.questions import build_blank_form
lazy from tcpforensics.grading.results import SubmissionResult, format_names
lazy from tcpforensics.grading.rubric import Rubric, load_rubrics, resolve_rubric_paths
lazy from tcpforensics.grading.spreadsheets import format_xlsx
lazy from tcpforensics.grading.submission_reader import read_work
lazy from tcpforensics.grading.submission_scanner import FORM, SubmissionFile, SubmissionScanner
lazy from tcpforensics.grading.submissions import Submission, find_submissions
lazy from tcpforensics.grading.terminal import print_results
lazy from tcpforensics.report.text.terminal_writer import TerminalWriter

INPUT_FILE = click.Path(exists=True, dir_okay=False)
POSITIVE = click.IntRange(min=1)
ATTEMPTS = click.Choice(("best", "last"), case_sensitive=False)
REVIEW_POLICIES = click.Choice(("hold", "award", "deny"), case_sensitive=False)


@dataclass(frozen=True)
class GradeArguments:
    rubric_names: str
    paths: tuple[str, ...]
    output_format: str
    output: str
    details: bool
    with_key: bool
    feedback_path: Path | None
    sheet_path: str | None
    column: str | None
    groups_path: str | None
    write_form: bool
    scores_forms: bool | None
    capture_path: str | None
    student: str | None
    depth: int | None
    attempt: str
    review: str
    zip_encoding: str | None
    settings: tuple[str, ...]
    jobs: int | None
    show: bool
    query: Query

    @property
    def is_xlsx(self) -> bool:
        return self.output_format == "xlsx" or (self.output_format == "text" and self.output.lower().endswith(".xlsx"))

    @property
    def feedback_zip(self) -> Path | None:
        return self.feedback_path if self.feedback_path and self.feedback_path.suffix.lower() == ".zip" else None


@click.command()
@click.argument("rubric_names", metavar="RUBRIC")
@click.argument("paths", metavar="PATH...", type=INPUT_PATH, nargs=-1)
@add_output_options("text", "csv", "xlsx", "json", "gradescope")
@click.option("--details", is_flag=True, help="Show every criterion for each student, as for a single one.")
@click.option("--key", "with_key", is_flag=True, help="Show the right answers for each capture too.")
@click.option("--out", "feedback_path", type=Path, metavar="DIR|ZIP", help="Write feedback with answers and graphs.")
@click.option("--gradebook", "sheet_path", type=INPUT_FILE, help="Fill in this Moodle or Canvas sheet, as the output.")
@click.option("--column", metavar="NAME", help="The assignment's column in the gradebook.")
@click.option("--groups", "groups_path", type=INPUT_FILE, help="Canvas's roster of a group set, for the gradebook.")
@click.option("--form", "write_form", is_flag=True, help="Write the blank answer form, and grade nothing.")
@click.option("--answers/--no-answers", "scores_forms", default=None, help="Score forms. [default: if most have one]")
@click.option("--capture", "capture_path", type=INPUT_FILE, help="Score every form against this one capture.")
@click.option("--student", metavar="NAME", help="Take all the files as this one student's.")
@click.option("--depth", type=POSITIVE, metavar="N", help="The students' directories are N levels below PATH.")
@click.option("--attempt", type=ATTEMPTS, default="best", show_default=True, help="Which of a student's attempts.")
@click.option("--review", type=REVIEW_POLICIES, default="hold", show_default=True, help="Points that await review.")
@click.option("--zip-encoding", metavar="NAME", help="The code page of names in a zip, such as cp866 or gbk.")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="Change a value of the rubric's [setup].")
@click.option("-j", "--jobs", type=POSITIVE, metavar="N", help="Grade this many at once. [default: cores]")
@click.option("--show", is_flag=True, help="Print the rubric's file, to copy and change, and grade nothing.")
@add_query_options
def grade(**values: Any) -> None:
    """Grade lab captures and answer forms against a rubric.

    RUBRIC is kurose-ross, stony-brook, lab-part1 to lab-part7, lab-part3-table, or a TOML file; join several with +.
    A PATH is a capture, a directory, or the zip that a course site exports. The status is 1 if any submission fails.

    \b
    tcpforensics grade lab-part2 my.pcap
    tcpforensics grade kurose-ross --form -o answers.csv
    tcpforensics grade lab-part2+lab-part3 submissions.zip --gradebook sheet.csv -o filled.csv --out feedback.zip
    tcpforensics grade lab-part2 --show -o my-lab.toml
    """
    arguments = GradeArguments(**values)
    _check_arguments(arguments)
    rubric_paths = resolve_rubric_paths(arguments.rubric_names)
    rubrics = load_rubrics(rubric_paths, dict(map(_parse_setting, arguments.settings)))
    if (arguments.write_form or arguments.scores_forms) and not any(rubric.questions for rubric in rubrics):
        raise InputError(f"{arguments.rubric_names}: there is no [[question]], and so no answer form")
    if arguments.show:
        if len(rubric_paths) > 1:
            raise click.UsageError("--show takes one rubric")
        write_atomic(arguments.output, rubric_paths[0].read_bytes(), rubric_paths)
    elif arguments.write_form:
        check_outputs([arguments.output], list(map(str, rubric_paths)))
        _write_table(arguments, build_blank_form(rubrics))
    elif not arguments.paths:
        raise click.UsageError("give a capture, a directory or a zip to grade")
    else:
        with TemporaryDirectory(prefix="tcpforensics-") as directory:
            results = _grade_paths(arguments, rubrics, rubric_paths, Path(directory))
        if any(result.passed is False for result in results):
            sys.exit(EXIT_CHECK_FAILED)


def _check_arguments(arguments: GradeArguments) -> None:
    if arguments.is_xlsx and arguments.output == "-":
        raise click.UsageError("--format xlsx needs -o FILE")
    if (arguments.sheet_path or arguments.write_form) and arguments.output_format in ("json", "gradescope"):
        raise click.UsageError("--gradebook and --form write CSV or XLSX")
    if (arguments.column or arguments.groups_path) and not arguments.sheet_path:
        raise click.UsageError("--column and --groups need --gradebook")
    if arguments.feedback_path and not arguments.feedback_zip and arguments.feedback_path.is_file():
        raise click.UsageError(f"--out takes a directory or a name that ends in .zip, not {arguments.feedback_path}")
    try:
        b"a".decode(arguments.zip_encoding or "ascii", "replace")
    except LookupError, UnicodeError:
        raise click.UsageError(f"--zip-encoding {arguments.zip_encoding!r} is no code page, such as cp866") from None


def _parse_setting(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip().lower() for part in text.partition("="))
    if not equals:
        raise click.UsageError(f"--set takes NAME=VALUE, such as rtt_ms=80, not {text!r}")
    try:
        return name, int(value) if value.isdecimal() else float(value)
    except ValueError:
        return name, {"true": True, "false": False}.get(value, value)


def _grade_paths(
    arguments: GradeArguments, rubrics: list[Rubric], rubric_paths: list[Path], temporary_directory: Path
) -> list[SubmissionResult]:
    sheet_path, zip_path = arguments.sheet_path, arguments.feedback_zip
    gradebook = Gradebook(sheet_path, arguments.column, arguments.groups_path) if sheet_path else None
    submissions, scanned_paths = _find_submissions(arguments, rubrics, temporary_directory)
    inputs = [
        *rubric_paths,
        *arguments.paths,
        *scanned_paths,
        sheet_path,
        arguments.groups_path,
        arguments.capture_path,
    ]
    check_outputs([arguments.output, *([str(zip_path)] if zip_path else [])], list(map(str, filter(None, inputs))))
    if gradebook:
        gradebook.match_rows(submissions)
    options = _resolve_options(arguments, rubrics, submissions)
    pages = []
    if page_directory := temporary_directory / "pages" if zip_path else arguments.feedback_path:
        page_directory.mkdir(parents=True, exist_ok=True)
        pages = make_page_paths(page_directory, submissions)
    with show_progress("grading") as progress:
        results = grade_submissions(rubrics, submissions, options, pages, arguments.jobs, progress)
    if zip_path:
        names = write_feedback_zip(zip_path, submissions, pages, gradebook.list_feedback_names() if gradebook else {})
        for result, name in zip(results, names, strict=True):
            result.page = name
    is_one_file = len(results) == len(arguments.paths) == 1 and not Path(arguments.paths[0]).is_dir()
    problem = results[0].problem if is_one_file and submissions[0].student.standalone else None
    if not (problem and arguments.output_format == "text"):
        _write_results(arguments, rubrics, results, options, gradebook)
    if problem:
        raise InputError(problem)
    return results


def _find_submissions(
    arguments: GradeArguments, rubrics: list[Rubric], temporary_directory: Path
) -> tuple[list[Submission], list[str]]:
    """Return the submissions, and the paths of the files that they were read from."""
    kinds = {kind for rubric in rubrics for kind in rubric.logs} | {FORM for rubric in rubrics if rubric.questions}
    scanner = SubmissionScanner(temporary_directory, arguments.feedback_path, kinds, arguments.zip_encoding)
    student = arguments.student or ("submission" if arguments.output_format == "gradescope" else None)
    submissions = find_submissions(arguments.paths, scanner, student, arguments.depth, arguments.attempt == "last")
    if names := scanner.undecoded_names:
        cause = "the zip does not state the code page of its names"
        print_warnings([f"{cause}, such as {names[0]}; give it with --zip-encoding, such as cp866, cp850 or gbk"])
    undated = [s.student.name for s in submissions if s.owner and s.owner.site == "brightspace" and not s.owner.attempt]
    if undated and arguments.attempt == "last":
        print_warnings([f"the dates of {format_names(undated)} are not in English, so the best attempt is graded"])
    with_directories = (
        s for s in submissions if not s.owner and len({f.parts[0] for f in s.captures if f.parts[1:]}) > 1
    )
    if not (student or arguments.depth) and (nested := [submission.student.name for submission in with_directories]):
        print_warnings([f"taken as one student each: {format_names(nested)}; if they hold students, give --depth"])
    return submissions, scanner.inputs


def _resolve_options(arguments: GradeArguments, rubrics: list[Rubric], submissions: list[Submission]) -> GradingOptions:
    scores_forms, given_capture = arguments.scores_forms, None
    if arguments.capture_path:
        given_capture = SubmissionFile((Path(arguments.capture_path).name,), arguments.capture_path)
        if not any((work := read_work([given_capture], rubrics, arguments.query)).candidates):
            raise InputError((work.open_errors + work.content_errors)[0])
    if scores_forms is None:
        scores_forms = bool(given_capture) or should_score_forms(rubrics, submissions)
        if not scores_forms and (names := [submission.student.name for submission in submissions if submission.forms]):
            print_warnings([f"only {format_names(names)} handed in an answer form; to score forms, give --answers"])
    return GradingOptions(arguments.query, scores_forms, arguments.with_key, arguments.review, given_capture)


def _write_results(
    arguments: GradeArguments,
    rubrics: list[Rubric],
    results: list[SubmissionResult],
    options: GradingOptions,
    gradebook: Gradebook | None,
) -> None:
    output, with_key = arguments.output, arguments.with_key
    shows_key = with_key or all(rubric.reveal == "always" for rubric in rubrics)
    if gradebook:
        gradebook.fill_rows(results)
        write_atomic(output, format_xlsx(gradebook.get_rows()) if arguments.is_xlsx else gradebook.format_csv())
        copies = [result.name for result in results if result.same_recording_as]
        print_warnings([*gradebook.warnings, *([f"these share a recording: {format_names(copies)}"] if copies else [])])
    elif arguments.is_xlsx or arguments.output_format == "csv":
        _write_table(arguments, formats.build_grade_rows(rubrics, results, options.scores_forms, with_key))
        print_warnings(f"{result.name}: {note}" for result in results for note in result.notes)
    elif arguments.output_format == "json":
        write_atomic(output, formats.format_grades_json(rubrics, results))
    elif arguments.output_format == "gradescope":
        write_atomic(output, formats.format_gradescope_json(results[0], shows_key))
    else:
        with open_atomic_text(output) as text:
            title = " · ".join(rubric.title for rubric in rubrics)
            print_results(TerminalWriter(text), title, results, arguments.details, with_key)


def _write_table(arguments: GradeArguments, rows: Sequence[Sequence[object]]) -> None:
    write_atomic(
        arguments.output, format_xlsx(rows) if arguments.is_xlsx else format_csv(rows, arguments.output != "-")
    )
