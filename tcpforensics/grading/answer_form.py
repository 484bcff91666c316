"""Reads a filled answer form: a table with the columns `id` and `answer`."""

import re

from tcpforensics.errors import InputError
from tcpforensics.grading.spreadsheets import normalize_cell, read_sheet

FORM_HEADER = ("id", "question", "unit", "answer")  # the answer is last, so an unquoted decimal comma shifts nothing
FORM_NAME = re.compile(r"(answer|(?<![a-z])form(?![a-z])).*\.(csv|tsv|xlsx?|ods|numbers)$", re.I)
MAX_ANSWER_CHARS = 200

type FilledForm = dict[str, str]  # by `normalize_cell` of the id; without blank answers


def read_form(name: str, content: bytes) -> FilledForm | None:
    """Return None if the file is not a form. Raise `InputError` if only its `name` says that it is one."""
    try:
        sheet = read_sheet(content, lambda header: {"id", "answer"} <= set(header), errors="replace")
        if sheet is None:
            raise InputError("no row names the columns id and answer; save the form as CSV or XLSX, with its header")
    except InputError:
        if FORM_NAME.search(name):
            raise
        return None
    header = list(map(normalize_cell, sheet.header))
    id_index, answer_index = header.index("id"), header.index("answer")
    answers: FilledForm = {}
    for row in sheet.rows:
        overflow = row[len(header) :] if answer_index == len(header) - 1 and sheet.delimiter == "," else []
        if answer := ",".join([row[answer_index], *overflow]).strip().strip(",")[:MAX_ANSWER_CHARS]:
            row_id = normalize_cell(row[id_index])
            if row_id and answers.setdefault(row_id, answer) != answer:
                raise InputError(f"{row[id_index]!r:.70} has two answers, {answers[row_id]!r} and {answer!r}")
    return answers
