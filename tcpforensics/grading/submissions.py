"""Assigns files to students by the names that a course site gave them, or else by directory."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tcpforensics.errors import InputError
from tcpforensics.grading.lms_layouts import Owner, find_owners
from tcpforensics.grading.submission_scanner import CAPTURE, FORM, FileTree, SubmissionFile, SubmissionScanner

SECTION_NAME = re.compile(r"(group|section|class|cohort|tutorial|группа)[\W_]*[\w-]{0,8}", re.I)
RUN_NAME = re.compile(r"(part|lab|run|try|task|attempt|test|exp|capture|pcap|result|data|часть).*|[\d\W]{1,2}", re.I)


class Student(NamedTuple):
    name: str
    id: str = ""
    standalone: bool = False  # a single capture, not a student's complete submission


class Assignment(NamedTuple):
    student: Student
    file: SubmissionFile  # `parts` are relative to the student's directory
    owner: Owner | None = None


@dataclass
class Submission:
    student: Student
    owner: Owner | None = None  # the site's own names for the latest attempt
    files: list[SubmissionFile] = field(default_factory=list)  # captures, forms and logs
    other_files: list[str] = field(default_factory=list)

    @property
    def captures(self) -> list[SubmissionFile]:
        return [file for file in self.files if file.is_capture]

    @property
    def forms(self) -> list[SubmissionFile]:
        return [file for file in self.files if file.kind == FORM]


def find_submissions(
    paths: Sequence[str],
    scanner: SubmissionScanner,
    student: str | None = None,
    depth: int | None = None,
    last_attempt_only: bool = False,
) -> list[Submission]:
    """Return submissions in the order of `paths`, sorted by student name within a directory or archive.

    If `student` is given, all files belong to that student. `depth` is the level of the students' directories.
    """
    trees = [scanner.scan_path(path) for path in paths]
    if student is not None:
        return _group_by_student([Assignment(Student(student), file) for tree in trees for file in tree], False)
    if len(paths) == 1 and len(trees[0]) == 1 and trees[0][0].parts[-1]:
        (file,) = trees[0]
        if file.error:
            raise InputError(file.error)
        trees = [[file._replace(path=file.path or paths[0])]]  # a sole file argument is treated as a capture
    by_path = [
        sorted(_assign_owners(tree, len(paths) > 1, depth), key=lambda a: (a.student.name.casefold(), a.student.id))
        for tree in trees
    ]
    submissions = _group_by_student(_attach_documents(_disambiguate_students(paths, by_path)), last_attempt_only)
    if not submissions:
        raise InputError(f"{paths[0]}{' and the rest' if len(paths) > 1 else ''}: found no capture to grade")
    return submissions


def _group_by_student(assignments: Iterable[Assignment], last_attempt_only: bool) -> list[Submission]:
    groups: dict[Student, list[Assignment]] = defaultdict(list)
    for assignment in assignments:
        groups[assignment.student].append(assignment)
    name_counts, submissions = Counter(student.name for student in groups), []
    for student, group in groups.items():
        owners = [assignment.owner for assignment in group if assignment.owner]
        latest = max(owners, key=lambda owner: (owner.attempt, bool(owner.feedback_name)), default=None)
        is_namesake = student.id and name_counts[student.name] > 1
        submission = Submission(student._replace(name=f"{student.name} ({student.id})") if is_namesake else student)
        submission.owner = latest
        for _, file, owner in group:
            if last_attempt_only and owner and latest and owner.attempt != latest.attempt:
                continue
            if file.is_work:
                submission.files.append(file)
            elif file.parts[-1] and not file.path:
                submission.other_files.append(file.parts[-1])
        submissions.append(submission)
    return submissions


def _disambiguate_students(paths: Sequence[str], by_path: list[list[Assignment]]) -> list[Assignment]:
    """Qualify a student name that occurs under several `paths` with its path, unless the student has an LMS id."""
    path_counts = Counter(student for assignments in by_path for student in {a.student for a in assignments})
    result = []
    for path, assignments in zip(paths, by_path, strict=True):
        for student, file, owner in assignments:
            if path_counts[student] > 1 and not student.id:
                is_root = os.path.basename(os.path.abspath(path)) == student.name
                student = student._replace(name=path if is_root else os.path.join(path, student.name))
            result.append(Assignment(student, file, owner))
    return result


def _attach_documents(assignments: list[Assignment]) -> list[Assignment]:
    """Give a standalone form or log to the standalone capture whose stem starts its name, or to the only one.

    Where there is no capture, iperf3's logs take that role.
    """
    standalone = [a for a in assignments if a.student.standalone]
    anchor_kind = CAPTURE if any(a.file.kind == CAPTURE for a in standalone) else "iperf3"
    anchors = [a.student for a in standalone if a.file.kind == anchor_kind]
    by_stem = {os.path.join(os.path.dirname(s.name), os.path.basename(s.name).split(".")[0]): s for s in anchors}
    form_count = sum(a.file.kind == FORM for a in standalone)
    only_anchor = anchors[0] if len(anchors) == 1 and form_count <= 1 else None

    def find_student(assignment: Assignment) -> Student:
        if not assignment.student.standalone or assignment.file.kind == anchor_kind:
            return assignment.student
        name = assignment.student.name
        stems = reversed([name[: match.start()] for match in re.finditer(r"[\W_]", name)])
        return next((by_stem[stem] for stem in stems if stem in by_stem), only_anchor or assignment.student)

    return [assignment._replace(student=find_student(assignment)) for assignment in assignments]


def _assign_owners(tree: FileTree, multiple_paths: bool, depth: int | None) -> list[Assignment]:
    if depth or not (owners := find_owners(tree)):
        return _assign_directory_owners(tree, multiple_paths, depth)
    assignments, students = [], dict[tuple[str, str], Student]()
    for file in tree:
        # The outermost component decides, because the student controls the inner ones.
        length = next((length for length in range(1, len(file.parts) + 1) if file.parts[:length] in owners), None)
        if length:
            owner = owners[file.parts[:length]]
            # Moodle numbers participants and groups separately, and for each assignment anew.
            key = (owner.id, owner.name if owner.site in ("moodle", "gradescope") else owner.site)
            student = students.setdefault(key, Student(owner.name, owner.id))
            assignments.append(Assignment(student, file._replace(parts=file.parts[length:] or file.parts[-1:]), owner))
        elif file.is_capture:  # added manually; the other files are LMS metadata
            assignments.append(Assignment(Student("/".join(file.parts[1:]), standalone=True), file))
    return assignments


def _assign_directory_owners(tree: FileTree, multiple_paths: bool, given_depth: int | None) -> list[Assignment]:
    """Assign one student per directory or archive at the first branching level; files there are standalone."""
    work = [file for file in tree if file.is_work]
    if len(tree[0].parts) == 1:
        return [Assignment(Student(file.parts[0], standalone=True), file) for file in work]
    depth = 1
    while len(subdirectories := {file.parts[depth] for file in tree if len(file.parts) > depth + 1}) == 1:
        if any(len(file.parts) == depth + 1 for file in work):
            break
        depth += 1
    is_one_student = sum(file.is_capture for file in work) <= 1 and sum(file.kind == FORM for file in work) <= 1
    if not given_depth and is_one_student and (multiple_paths or (depth > 1 and not subdirectories)):
        name = tree[0].parts[0] if multiple_paths else next(f.parts[depth - 1] for f in tree if len(f.parts) > depth)
        return [Assignment(Student(name), file._replace(parts=file.parts[depth:] or file.parts[-1:])) for file in tree]
    student_depth = given_depth or depth + _holds_sections(tree, depth)
    directories = {file.parts[: student_depth + 1] for file in tree if len(file.parts) > student_depth + 1}
    name_counts, assignments = Counter(directory[-1] for directory in directories), []
    for file in tree:
        path = file.parts[min(depth, student_depth) : student_depth + 1]
        if len(file.parts) > student_depth + 1:
            student = Student(path[-1] if name_counts[path[-1]] == 1 else "/".join(path))
            assignments.append(Assignment(student, file._replace(parts=file.parts[student_depth + 1 :])))
        elif file.is_work:
            student = Student("/".join(filter(None, path)) or file.parts[-1] or file.parts[-2], standalone=True)
            assignments.append(Assignment(student, file._replace(parts=file.parts[-1:])))
    return assignments


def _holds_sections(tree: FileTree, depth: int) -> bool:
    """Return whether the directories at `depth` are groups of students, as in group1/ann/ and group2/bo/."""
    paths = [file.parts[depth:] for file in tree if file.is_work and len(file.parts) > depth + 1]
    is_nested = all(len(path) > 2 and SECTION_NAME.fullmatch(path[0]) for path in paths)
    return bool(paths) and is_nested and not any(RUN_NAME.fullmatch(path[1]) for path in paths)
