"""Fills in the sheet that Moodle or Canvas exported. Every cell but the grades and comments is written back as read."""

import csv
import html
import io
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mode

from tcpforensics.common.outputs import escape_csv_cell, escape_unprintable
from tcpforensics.errors import InputError
from tcpforensics.export.serialization import BYTE_ORDER_MARK
from tcpforensics.grading.lms_layouts import format_moodle_feedback_name
from tcpforensics.grading.results import SubmissionResult, format_names, format_points
from tcpforensics.grading.spreadsheets import Sheet, normalize_cell, read_sheet
from tcpforensics.grading.submissions import Submission
from tcpforensics.grading.terminal import format_gradebook_comment
from tcpforensics.grading.typed_values import parse_quantity

MAX_SHEET_BYTES = 32 << 20
MAX_GRADE = 9999  # so "100.000" is 100, and "1,000" is 1000
# Moodle writes its headers in the teacher's language.
MOODLE_ID_HEADER = re.compile(r"identifier|id|identifiant|identifica[dt]or[e]?|идентификатор")
NAME_HEADER = re.compile(r"student|full name|vollständiger name|nom complet|nombre completo|nome|полное имя")
MOODLE_GROUP_HEADER = re.compile(r"group|gruppe|groupe|grupo|gruppo|группа")
MOODLE_COMMENT_HEADER = re.compile(r".*(omment|oment|оммент).*")
MOODLE_MAX_HEADER = re.compile(r".*(max|máx|massim|best|макс).*")
CANVAS_ASSIGNMENT_HEADER = re.compile(r"(?P<title>.+) \((?P<id>\d+)\)")
NOTHING_HANDED_IN = "Nothing was handed in."

type Row = list[str]


class Gradebook:
    """A site's sheet. `match_rows` runs before grading, so that a sheet of another class fails at once."""

    def __init__(self, path: str, column: str | None, groups_path: str | None) -> None:
        self._path = path
        expected = "Moodle's grading worksheet or Canvas's gradebook export"
        self._sheet = _read_file(path, lambda header: _is_canvas(header) or _is_moodle(header), expected)
        self._header = list(map(normalize_cell, self._sheet.header))
        self._is_canvas = _is_canvas(self._header)
        self._id_index = self._header.index("id") if self._is_canvas else self._find_column(MOODLE_ID_HEADER) or 0
        self._name_index = self._find_column(NAME_HEADER)  # absent under anonymous grading
        self._rows = {id(row): row for row in self._sheet.rows if self._get_id(row)}
        self._comment_index = None if self._is_canvas else self._find_column(MOODLE_COMMENT_HEADER, last=True)
        self._grade_index, self._max_text = (
            self._locate_canvas(column) if self._is_canvas else self._locate_moodle(column)
        )
        readings = [reading for reading in parse_quantity(self._max_text, "number") if 0 < reading <= MAX_GRADE]
        if not readings:
            raise InputError(f"{path}: the maximum grade is {self._max_text!r:.40}; the assignment must be in points")
        self._max_grade = max(readings)
        self._groups = _read_groups(groups_path) if groups_path else {}
        self._matches: list[list[Row]] = []
        self._may_hide_members = False
        self.warnings: list[str] = []

    def match_rows(self, submissions: Sequence[Submission]) -> None:
        rows_by_id = {self._get_id(row): row for row in self._rows.values()}
        rows_by_group = defaultdict(list)
        group_index = self._find_column(MOODLE_GROUP_HEADER)
        for row_id, row in rows_by_id.items():
            in_sheet = _squeeze_name(row[group_index]) if group_index is not None and not self._is_canvas else ""
            rows_by_group[self._groups.get(row_id, in_sheet)].append(row)
        rows_by_group.pop("", None)
        is_nameless = self._name_index is None and group_index is None
        for submission in submissions:
            name, student_id = (submission.owner or submission.student).name, submission.student.id
            own_row = rows_by_id.get(student_id)
            if members := rows_by_group.get(self._groups.get(student_id) or _squeeze_name(name)):
                self._matches.append(members)
            elif own_row and (self._is_canvas or is_nameless or self._has_name(own_row, name)):
                self._matches.append([own_row])
                # Canvas names a group's files after the group, with the id of one member.
                self._may_hide_members |= self._is_canvas and not self._has_name(own_row, name)
            else:
                self._matches.append([])
        self._check_matches([submission.student.name for submission in submissions])

    def fill_rows(self, results: Sequence[SubmissionResult]) -> None:
        remaining, held = dict(self._rows), []
        for result, rows in zip(results, self._matches, strict=True):
            is_final = result.score is not None and not result.review_points
            held += [result.name] if rows and not is_final else []
            grade = self._max_grade * (result.score or 0) / (result.max_score or 1)
            for row in rows:
                del remaining[id(row)]
                if is_final:
                    self._write_row(row, grade, f"{result.score_text}. {format_gradebook_comment(result)}".strip())
        if held:
            self.warnings.append(f"left unchanged, since they await review: {format_names(held)}")
        if not all(self._matches) or self._may_hide_members:
            return
        for row in remaining.values():
            if row[self._grade_index].strip() in ("", "-"):  # keeps an earlier grade, and Canvas's EX for excused
                self._write_row(row, 0, NOTHING_HANDED_IN)

    def list_feedback_names(self) -> dict[int, list[str]]:
        """Return the names in a Moodle feedback zip, by submission index. Each member of a group needs a copy."""
        return {
            index: [format_moodle_feedback_name(self._get_name(row), self._get_id(row)) for row in rows]
            for index, rows in enumerate([] if self._is_canvas else self._matches)
        }

    def get_rows(self) -> list[Row]:
        return [self._sheet.header, *self._sheet.rows]

    def format_csv(self) -> str:
        csv.writer(text := io.StringIO(), delimiter=self._sheet.delimiter).writerows(self.get_rows())
        return text.getvalue() if text.getvalue().isascii() else BYTE_ORDER_MARK + text.getvalue()

    def _find_column(self, pattern: re.Pattern[str], last: bool = False) -> int | None:
        indexes = [index for index, title in enumerate(self._header) if pattern.fullmatch(title)]
        return indexes[-last] if indexes else None

    def _get_id(self, row: Row) -> str:
        match = re.search(r"\d+$", re.sub(r"(?<=\d)[\s,.](?=\d{3})", "", row[self._id_index].strip()))
        return match[0] if match else ""

    def _get_name(self, row: Row) -> str:
        return row[self._id_index if self._name_index is None else self._name_index].strip()

    def _has_name(self, row: Row, name: str) -> bool:
        """Whether `name` holds a word of the row's name or, under anonymous grading, of its identifier."""
        cells = (
            [] if self._is_canvas else row[self._id_index : self._id_index + 2]
        )  # in any language, the name is second
        words = normalize_cell(" ".join([self._get_name(row), *cells])).split()
        return any(word.rstrip("0123456789") in _squeeze_name(name) for word in words if not word.isdecimal())

    def _locate_moodle(self, column: str | None) -> tuple[int, str]:
        """Return the grade's column index and the maximum grade, which is in the next column."""
        max_index = self._find_column(MOODLE_MAX_HEADER)
        if not max_index or not self._rows:
            raise InputError(f"{self._path}: no participant has a maximum grade; the assignment must be in points")
        grade_index = self._header.index("grade") if "grade" in self._header else max_index - 1
        index = self._choose_column(column, range(len(self._header))) if column else grade_index
        return index, mode(row[max_index] for row in self._rows.values())

    def _locate_canvas(self, column: str | None) -> tuple[int, str]:
        titles = enumerate(self._sheet.header)
        index = self._choose_column(
            column, [i for i, title in titles if CANVAS_ASSIGNMENT_HEADER.fullmatch(title.strip())]
        )
        rows = (row for row in self._sheet.rows if "points possible" in map(normalize_cell, row))
        return index, next((row[index] for row in rows), "")

    def _choose_column(self, column: str | None, indexes: Sequence[int]) -> int:
        """Choose by the whole header, else by an assignment's title or id, else by a part of the header."""
        text, titles = normalize_cell(column or ""), {index: self._header[index] for index in indexes}
        exact = [index for index, title in titles.items() if text in (title, *title.rsplit(" ", 1))]
        if len(found := exact or [index for index, title in titles.items() if text in title]) != 1:
            choices = "; ".join(self._sheet.header[index] for index in found or indexes) or "it has no assignment"
            raise InputError(f"{self._path}: name one column with --column: {choices}")
        return found[0]

    def _check_matches(self, names: list[str]) -> None:
        if not any(self._matches):
            advice = "use the zip and the sheet of one assignment"
            if names[0].startswith("anon_"):
                advice = "Canvas's anonymous ids are in no sheet, so leave out --gradebook"
            raise InputError(f"{self._path}: no row matches a submission, such as {names[0]}; {advice}")
        owners: dict[int, int] = {}
        for index, rows in enumerate(self._matches):
            if (
                other := next((o for row in rows if (o := owners.setdefault(id(row), index)) != index), None)
            ) is not None:
                raise InputError(f"{self._path}: {names[other]} and {names[index]} both match one row")
        if unmatched := [name for name, rows in zip(names, self._matches, strict=True) if not rows]:
            self.warnings.append(
                f"no row of {self._path} matches {format_names(unmatched)}; so no other row was given 0"
            )
        if self._may_hide_members:
            self.warnings.append(
                "these look like groups' files, so no other row was given 0; name the members with --groups"
            )

    def _write_row(self, row: Row, grade: float, comment: str) -> None:
        has_decimal_comma = bool(re.search(r",\d{1,2}\s*$", self._max_text))
        row[self._grade_index] = format_points(grade).replace(".", "," if has_decimal_comma else ".")
        if self._comment_index is not None and not row[self._comment_index].strip():  # Moodle shows it as HTML
            row[self._comment_index] = escape_csv_cell(html.escape(escape_unprintable(comment), quote=False))


def _is_canvas(header: Row) -> bool:
    return {"student", "id", "section"} <= set(header)


def _is_moodle(header: Row) -> bool:
    return (
        any(map(MOODLE_ID_HEADER.fullmatch, header))
        and any(map(MOODLE_MAX_HEADER.fullmatch, header))
        and "score" not in header
    )


def _read_file(path: str, is_header: Callable[[Row], bool], expected: str) -> Sheet:
    with Path(path).open("rb") as file:
        content = file.read(MAX_SHEET_BYTES + 1)
    try:
        if len(content) > MAX_SHEET_BYTES:
            raise InputError(f"larger than the limit of {MAX_SHEET_BYTES >> 20} MiB")
        if (sheet := read_sheet(content, is_header)) is None:
            raise InputError(f"not {expected}; give the file as the site exported it")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return sheet


def _read_groups(path: str) -> dict[str, str]:
    """Return the group of each user id, from the roster that Canvas exports for a group set."""
    columns = ("canvas user id", "group name")
    sheet = _read_file(path, lambda header: set(columns) <= set(header), "a roster with canvas_user_id and group_name")
    id_index, group_index = map(list(map(normalize_cell, sheet.header)).index, columns)
    return {row[id_index].strip(): _squeeze_name(row[group_index]) for row in sheet.rows}


def _squeeze_name(name: str) -> str:
    return normalize_cell(name).replace(" ", "")
