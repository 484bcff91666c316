"""Parses a rubric and validates it fully before any capture is graded. See `docs/rubrics.md` for the format."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Required, TypedDict

from tcpforensics.analysis.flow.causes import LIMITS
from tcpforensics.errors import InputError
from tcpforensics.grading.experiment import EXPERIMENT_METRICS, SECOND_FLOW_PREFIX, SELECTION_METRICS
from tcpforensics.grading.rubric_items import (
    OUTCOME_NAMES,
    AnswerDefinition,
    AnswerTable,
    Criterion,
    CriterionTable,
    Measurement,
    Question,
    QuestionTable,
    iter_tables,
    parse_choices,
    parse_expression,
    parse_id,
)
from tcpforensics.grading.submission_scanner import LOG_MARKERS
from tcpforensics.graphs import GRAPH_KINDS
from tcpforensics.metrics import METRICS
from tcpforensics.rule_engine import toml_reader
from tcpforensics.rule_engine.expressions import Expression, format_suggestion
from tcpforensics.rule_engine.toml_reader import Document, check_keys, convert_table, parse_choice
from tcpforensics.tools.tables.definitions import DEFINITIONS

RUBRIC_FORMAT_VERSION = 1
BUILTIN_DIRECTORY = toml_reader.get_builtin_directory("rubrics")
SECOND_FLOW_METRICS = tuple(SECOND_FLOW_PREFIX + name for name in METRICS)
MEASURED_NAMES = frozenset((*METRICS, *SECOND_FLOW_METRICS, *EXPERIMENT_METRICS, *SELECTION_METRICS, *DEFINITIONS))
REVEAL_CHOICES = ("key", "always", "never")
LOSS_TABLE_SETUP = ("algorithm", "rtt_ms", "loss_percent", "segment_bytes")
ENUM_METRIC_VALUES = frozendict(congestion_control=("reno", "cubic", "bbr"), limit=LIMITS)


class RubricTable(TypedDict, total=False):
    """The keys of the top-level table. `iter_tables` and `parse_choices` validate the values of type Any."""

    format: int
    title: str
    graphs: Any
    first_loss: bool
    loss_table: bool
    select: str | list[str]
    logs: Any
    max_setup_failures: int
    require_form: bool
    reveal: str
    setup: Document
    derived: Document
    run: Any
    criterion: Any
    answer: Any
    question: Any


class RunTable(TypedDict, total=False):
    id: Required[str]
    title: str
    required: bool
    setup: Document


class RubricRun(NamedTuple):
    """One capture that the lab requires. A rubric without [[run]] has one implicit run with an empty `id`."""

    id: str
    title: str
    required: bool
    setup: Document
    part: str = ""  # the rubric's name, if several are graded together

    def qualify_id(self, item_id: str) -> str:
        return "/".join(filter(None, (self.part, self.id, item_id)))


class Rubric:
    """A parsed and validated rubric. `overrides` replace values of `[setup]`."""

    def __init__(
        self, document: Document, location: str, overrides: Mapping[str, Any] = frozendict(), is_part: bool = False
    ) -> None:
        self._constructor_args = (document, location, overrides, is_part)
        toml_reader.check_format(document, RUBRIC_FORMAT_VERSION, location)
        table = convert_table(document, RubricTable, location)
        self.name = Path(location).stem
        self.title, self.first_loss = table.get("title", self.name), table.get("first_loss", False)
        self.graphs = parse_choices(table.get("graphs", "overview"), GRAPH_KINDS, f"{location}: graphs")
        self.logs = parse_choices(table.get("logs", []), LOG_MARKERS, f"{location}: logs")
        self.reveal = parse_choice(table.get("reveal", "key"), REVEAL_CHOICES, f"{location}: reveal")
        self.require_form, self.loss_table = table.get("require_form", False), table.get("loss_table", False)
        self.max_setup_failures = table.get("max_setup_failures", 1)
        self.setup = setup = _parse_setup(table.get("setup", {}), location)
        if self.loss_table and not setup.keys() >= set(LOSS_TABLE_SETUP):
            raise InputError(f"{location}: 'loss_table' needs {', '.join(LOSS_TABLE_SETUP)} in [setup]")
        setup.update(overrides)
        runs = [_parse_run(*entry, setup) for entry in iter_tables(table, "run", RunTable, location)]
        part = self.name if is_part else ""
        self.runs = [run._replace(part=part) for run in runs or [RubricRun("", "", True, setup)]]
        conditions = [select] if isinstance(select := table.get("select", []), str) else select
        self.selectors = [Expression(text, {*METRICS, *setup}, f"{location}: select") for text in conditions]
        _check_unique_ids("runs", run_ids := [run.id for run in self.runs], location)
        names = {*MEASURED_NAMES, *setup}  # setup names shadow metrics, so new metrics break no rubric
        self.derived: dict[str, Expression] = {}
        for name in table.get("derived", {}):
            _check_variable(name, table["derived"][name], "derived", location)
            self.derived[name] = parse_expression(table["derived"], name, names, f"{location}: [derived]")
            names.add(name)
        criteria = iter_tables(table, "criterion", CriterionTable, location)
        self.criteria = [Criterion(*entry, names, run_ids) for entry in criteria]
        answers = iter_tables(table, "answer", AnswerTable, location)
        self.answers = [AnswerDefinition(*entry, names, run_ids) for entry in answers]
        questions = iter_tables(table, "question", QuestionTable, location)
        self.questions = [Question(*entry, names, run_ids, setup) for entry in questions]
        for run in self.runs:
            self._validate_run(run, location)

    def __reduce__(self) -> tuple[type[Rubric], tuple[Any, ...]]:
        """Pickle the constructor arguments; unpickling parses the document again."""
        return Rubric, self._constructor_args

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Rubric:
        """Return a copy with those of `overrides` that `[setup]` has."""
        document, location, _, is_part = self._constructor_args
        return Rubric(document, location, {k: v for k, v in overrides.items() if k in self.setup}, is_part)

    def get_criteria(self, run: RubricRun) -> list[Criterion]:
        return _filter_by_run(self.criteria, run)

    def get_answers(self, run: RubricRun) -> list[AnswerDefinition]:
        return _filter_by_run(self.answers, run)

    def get_questions(self, run: RubricRun) -> list[Question]:
        return _filter_by_run(self.questions, run) if run.required else []

    def _validate_run(self, run: RubricRun, location: str) -> None:
        criteria = self.get_criteria(run)
        if not criteria:
            raise InputError(f"{location}: there is no [[criterion]]" + (f" for the run {run.id!r}" if run.id else ""))
        _check_unique_ids("criteria", [criterion.id for criterion in criteria], location)
        _check_unique_ids("questions", [question.id for question in self.get_questions(run)], location)
        constants = dict(run.setup)
        for name, expression in self.derived.items():
            if (value := _evaluate_constant(expression, constants, f"{location}: {name}")) is not None:
                constants[name] = value
        for criterion in criteria:
            choices = ENUM_METRIC_VALUES.get(criterion.measured.name or "")
            for key, bound in criterion.bounds.items():
                bound_location = f"{location}: {key} of {criterion.id}"
                value = _evaluate_constant(bound, constants, bound_location, allow_string=key == "expected")
                if value is not None and key == "expected" and choices:
                    parse_choice(str(value), choices, bound_location)


def list_builtin_rubrics() -> list[str]:
    return sorted(path.stem for path in BUILTIN_DIRECTORY.glob("*.toml"))


def load_rubrics(paths: list[Path], overrides: Mapping[str, Any]) -> list[Rubric]:
    """Load the parts of one assignment. Each takes those of `overrides` that its `[setup]` has."""
    rubrics = [Rubric(toml_reader.read_toml(path), str(path), is_part=len(paths) > 1) for path in paths]
    _check_unique_ids("rubrics", [rubric.name for rubric in rubrics], "RUBRIC")
    check_keys(dict(overrides), list(dict.fromkeys(name for rubric in rubrics for name in rubric.setup)), "--set")
    return [rubric.apply_overrides(overrides) for rubric in rubrics] if overrides else rubrics


def resolve_rubric_paths(names: str) -> list[Path]:
    """Resolve `names`, which are joined by "+" or ","; a file's own name may hold those too."""
    return list(map(resolve_rubric_path, [names] if Path(names).exists() else re.split(r"[+,]", names)))


def resolve_rubric_path(name: str) -> Path:
    """Resolve `name` as a built-in rubric (case-insensitive), otherwise as a file path."""
    normalized = name.strip().lower().replace("_", "-")
    if normalized in (names := list_builtin_rubrics()):
        return BUILTIN_DIRECTORY / f"{normalized}.toml"
    if not Path(name).exists():
        hint = format_suggestion(normalized.removesuffix(".toml"), names) or f"; those are {', '.join(names)}"
        raise InputError(f"{name}: neither a file nor a built-in rubric{hint}")
    if Path(name).is_dir() or re.search(r"\.(pcap|pcapng|gz|zip|7z)$", normalized):
        raise InputError(f"{name}: not a rubric; name the rubric first, as in `grade lab-part2 {name}`")
    return Path(name)


def _filter_by_run[T: Measurement](items: list[T], run: RubricRun) -> list[T]:
    return [item for item in items if not item.runs or run.id in item.runs]


def _check_unique_ids(kind: str, ids: list[str], location: str) -> None:
    if duplicate := next((entry for entry in ids if ids.count(entry) > 1), None):
        raise InputError(f"{location}: two {kind} have the id {duplicate!r}")


def _evaluate_constant(expression: Expression, constants: Document, location: str, allow_string: bool = True) -> Any:
    """Evaluate `expression` from `constants`, or return None if it depends on a capture.

    Raise InputError if it has no value: an unknown bound would pass every submission.
    """
    if not all(variable in constants for variable in expression.names):
        return None
    value = expression.compute_value(constants)
    if value is None or (isinstance(value, str) and not allow_string):
        operands = ", ".join(f"{variable} = {constants[variable]!r}" for variable in expression.names)
        advice = "write numbers without quotes or units, and do not divide by 0"
        raise InputError(f"{location} gives no number from {operands or expression.text}; {advice}")
    return value


def _check_variable(name: str, value: object, section: str, location: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in OUTCOME_NAMES:
        raise InputError(f"{location}: {name!r} is a reserved or invalid name in [{section}]; use a-z, 0-9 and '_'")
    if not isinstance(value, str | int) and not (isinstance(value, float) and math.isfinite(value)):
        raise InputError(f"{location}: {name!r} in [{section}] must be a number, text in quotes, true or false")


def _parse_setup(table: Document, location: str) -> Document:
    for name, value in table.items():
        _check_variable(name, value, "setup", location)
    return {name: value.strip().lower() if isinstance(value, str) else value for name, value in table.items()}


def _parse_run(table: RunTable, location: str, setup: Document) -> RubricRun:
    run_id, run_setup = parse_id(table["id"], location), _parse_setup(table.get("setup", {}), location)
    check_keys(run_setup, setup, f"{location}: setup")
    return RubricRun(run_id, table.get("title", run_id), table.get("required", True), setup | run_setup)
