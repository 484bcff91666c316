"""The criteria, answers and questions of a rubric."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Required, TypedDict

from tcpforensics.common import units
from tcpforensics.errors import InputError
from tcpforensics.grading.experiment import SECOND_FLOW_PREFIX
from tcpforensics.rule_engine.expressions import Expression
from tcpforensics.rule_engine.templates import Template
from tcpforensics.rule_engine.toml_reader import convert_table, parse_choice
from tcpforensics.tools.tables.definitions import MAX_ROWS, TABLE_COLUMNS

MAX_TABLE_COUNTS = frozendict(criterion=100, run=32, answer=100, question=100, slip=20, also=20, accept=20)
MAX_POINTS = 1_000_000
BOUND_KEYS = ("expected", "within", "at_least", "at_most")
OUTCOME_NAMES = ("measured", "expected", "low", "high")  # in scope for failure hints and reviews
DEFAULT_REVIEW = "The capture cannot decide this."

type ExpressionSource = str | int | float | bool  # numbers and booleans need no quotes


class MeasurementTable(TypedDict, total=False):
    runs: Any
    measured: Required[ExpressionSource]
    unit: str


class SelectionTable(MeasurementTable, total=False):
    column: str
    rows: int


class AnswerTable(SelectionTable, total=False):
    id: str
    title: Required[str]
    predicted: ExpressionSource
    note: str
    also: Any


class QuestionTable(SelectionTable, total=False):
    id: Required[str]
    title: Required[str]
    points: int | float
    within: ExpressionSource
    accept: Any


class AlternativeTable(TypedDict, total=False):
    measured: ExpressionSource
    column: str
    within: ExpressionSource
    credit: int | float
    say: Required[str]


class CriterionTable(MeasurementTable, total=False):
    id: Required[str]
    title: str
    points: int | float
    essential: bool
    setup: bool
    expected: ExpressionSource
    within: ExpressionSource
    at_least: ExpressionSource
    at_most: ExpressionSource
    review_if: ExpressionSource
    review: str
    slip: Any


class FailureHintTable(TypedDict, total=False):
    when: ExpressionSource
    say: Required[str]


class Measurement:
    """An expression that is evaluated for each of `runs` (run ids; empty means all)."""

    def __init__(self, table: MeasurementTable, names: set[str], run_ids: list[str], location: str) -> None:
        self.runs = parse_choices(table.get("runs", []), run_ids, f"{location}: runs")
        self.measured = parse_expression(table, "measured", names, location)
        default_unit = units.get_unit((self.measured.name or "").removeprefix(SECOND_FLOW_PREFIX))
        self.unit = parse_choice(table.get("unit", default_unit), units.UNITS, f"{location}: unit")


class Selection(Measurement):
    """A measurement that may be a table, of which it takes the first `row_count` rows and one or all columns."""

    def __init__(self, table: SelectionTable, names: set[str], run_ids: list[str], location: str) -> None:
        super().__init__(table, names, run_ids, location)
        self.columns = TABLE_COLUMNS.get(self.measured.name or "")
        if not self.columns and ("column" in table or "rows" in table):
            raise InputError(f"{location}: 'column' and 'rows' need a table in 'measured': {', '.join(TABLE_COLUMNS)}")
        self.row_count = table.get("rows", MAX_ROWS)
        if not 1 <= self.row_count <= MAX_ROWS:
            raise InputError(f"{location}: 'rows' must be from 1 to {MAX_ROWS:,}, got {self.row_count}")
        self.column = parse_choice(table["column"], self.columns or (), location) if "column" in table else None
        if self.column and "unit" not in table:
            self.unit = units.get_unit(self.column)


class Alternative(NamedTuple):
    """Another definition of a value, or a wider tolerance. A question gives `credit` of its points for it."""

    selection: Selection
    within: Expression | None
    credit: float
    message: str


class AnswerDefinition(Selection):
    def __init__(self, table: AnswerTable, location: str, names: set[str], run_ids: list[str]) -> None:
        super().__init__(table, names, run_ids, location)
        self.title = Template(table["title"], names, f"{location}: title")
        self.id = parse_id(table["id"], location) if "id" in table else None
        self.predicted = parse_expression(table, "predicted", names, location) if "predicted" in table else None
        self.note = Template(table["note"], names, f"{location}: note") if "note" in table else None
        self.alternatives = [
            _parse_alternative(table, *entry, names) for entry in _iter_alternatives(table, "also", location)
        ]


class Question(Selection):
    """One row of the answer form or, for a table's column, `row_count` rows. `title` must not depend on a capture."""

    def __init__(
        self, table: QuestionTable, location: str, names: set[str], run_ids: list[str], setup_names: Collection[str]
    ) -> None:
        self.id = parse_id(table["id"], location)
        location = f"{location} ({self.id})"
        super().__init__(table, names, run_ids, location)
        self.title = Template(table["title"], {*setup_names, "row"}, f"{location}: title")
        self.points = _parse_points(table.get("points", 1), location)
        self.row_count = table.get("rows", 1)
        accepted = [(AlternativeTable(say=""), location), *_iter_alternatives(table, "accept", location)]
        self.alternatives = [_parse_alternative(table, *entry, names) for entry in accepted]
        if any(entry.selection.columns and not entry.selection.column for entry in self.alternatives):
            raise InputError(f"{location}: a question about a table needs a 'column'")

    def format_row_id(self, row: int) -> str:
        return f"{self.id}.{row}" if self.row_count > 1 else self.id


class Criterion(Measurement):
    def __init__(self, table: CriterionTable, location: str, names: set[str], run_ids: list[str]) -> None:
        self.id = parse_id(table["id"], location)
        location, outcome_names = f"{location} ({self.id})", {*names, *OUTCOME_NAMES}
        super().__init__(table, names, run_ids, location)
        self.title = Template(table.get("title", self.id), names, f"{location}: title")
        self.essential = table.get("essential", False)  # the run scores 0 unless this criterion passes
        self.checks_setup = table.get("setup", False)  # it measures a parameter that the student had to set
        self.points = _parse_points(table.get("points", 1), location)
        self.bounds = {key: parse_expression(table, key, names, location) for key in BOUND_KEYS if key in table}
        if not self.bounds or ("within" in self.bounds and "expected" not in self.bounds):
            raise InputError(f"{location}: give 'expected' (with 'within' for a tolerance), 'at_least' or 'at_most'")
        self.review_if = parse_expression({"review_if": False, **table}, "review_if", outcome_names, location)
        self.review = Template(table.get("review", DEFAULT_REVIEW), outcome_names, f"{location}: review")
        self.failure_hints: list[tuple[Expression, Template]] = []  # (condition, message)
        for hint, hint_location in iter_tables(table, "slip", FailureHintTable, location):
            condition = parse_expression({"when": True, **hint}, "when", outcome_names, hint_location)
            self.failure_hints.append((condition, Template(hint["say"], outcome_names, f"{hint_location}: say")))


def _iter_alternatives(parent: Mapping[str, Any], key: str, location: str) -> Iterator[tuple[AlternativeTable, str]]:
    return iter_tables(parent, key, AlternativeTable, location)


def _parse_alternative(
    parent: Mapping[str, Any], table: AlternativeTable, location: str, names: set[str]
) -> Alternative:
    """Parse `table`, whose `measured`, `column` and `within` default to those of `parent`."""
    merged: Any = {key: value for key, value in {**parent, **table}.items() if key != "runs"}
    if str(merged["measured"]).strip().lower() not in TABLE_COLUMNS and "measured" in table:
        merged = {key: value for key, value in merged.items() if key not in ("column", "rows")}
    if not 0 <= (credit := table.get("credit", 1)) <= 1:
        raise InputError(f"{location}: 'credit' must be from 0 to 1, got {credit}")
    within = parse_expression(merged, "within", {*names, "expected"}, location) if "within" in merged else None
    return Alternative(Selection(merged, names, [], location), within, credit, table["say"])


def _parse_points(points: float, location: str) -> float:
    if not 0 <= points <= MAX_POINTS:
        raise InputError(f"{location}: 'points' must be from 0 to {MAX_POINTS:,}, got {points}")
    return points


def iter_tables[T](parent: Mapping[str, Any], key: str, schema: type[T], location: str) -> Iterator[tuple[T, str]]:
    """Yield (table, location) for each [[key]] table of `parent`, validated against `schema`."""
    tables = parent.get(key, [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{location}: write each {key} as a [[{key}]] table, with double brackets")
    if len(tables) > MAX_TABLE_COUNTS[key]:
        raise InputError(f"{location}: more than the limit of {MAX_TABLE_COUNTS[key]} [[{key}]] tables")
    for number, table in enumerate(tables, 1):
        yield convert_table(table, schema, f"{location}: {key} {number}"), f"{location}: {key} {number}"


def parse_id(text: str, location: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", normalized := text.strip().lower()):
        raise InputError(f"{location}: the id {normalized!r} must be up to 64 letters, digits, '_', '-' and '.'")
    return normalized


def parse_expression(table: Mapping[str, Any], key: str, names: set[str], location: str) -> Expression:
    return Expression(str(table[key]), names, f"{location}: {key}")


def parse_choices(value: object, choices: Collection[str], location: str) -> list[str]:
    """Parse `value`, which is one of `choices` or a list of them."""
    return [parse_choice(str(item), choices, location) for item in (value if isinstance(value, list) else [value])]
