"""Grading results, as picklable values for worker processes."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from tcpforensics.analysis.flow.flow_result import Value
from tcpforensics.common import units

MAX_LISTED_FRAMES = 8
MAX_LISTED_NAMES = 5
HIDDEN = "hidden"
UNIT_SUFFIXES = frozendict(rate=" bit/s", size=" bytes", time=" s", ms=" ms", share="%", number="")
SIGNIFICANT_DIGITS = 4  # of an estimate in an answer key


def format_with_unit(value: Value, unit: str) -> str:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return units.UNITS[unit](value) if is_number else units.format_metric("", value)  # type: ignore[arg-type]


def format_key_value(value: Any, unit: str, is_exact: bool) -> str:
    """Format `value` without separators or prefixes. An estimate keeps its whole part and `SIGNIFICANT_DIGITS`."""
    if isinstance(value, list):
        return ", ".join(format_key_value(item, unit, is_exact) for item in value) or "none"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return units.format_metric("", value)
    number = 100 * value if unit == "share" else value
    if not is_exact:
        number = round(number) if abs(number) >= 10**SIGNIFICANT_DIGITS else float(f"{number:.{SIGNIFICANT_DIGITS}g}")
    text = f"{number:.6f}".rstrip("0").rstrip(".") + UNIT_SUFFIXES[unit]
    return f"{text} ({units.format_rate(value)})" if unit == "rate" and value >= 1000 else text


def format_frames(frames: Sequence[int]) -> str:
    if len(frames) > MAX_LISTED_FRAMES:
        return f"{len(frames):,} frames from {min(frames)} to {max(frames)}"
    return f"frame{'s' * (len(frames) > 1)} {', '.join(map(str, frames))}" if frames else ""


def format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_points(points: float) -> str:
    return f"{round(points, 2):.10g}"


class CriterionResult(Struct, frozen=True):
    """The result of a criterion, or of a row of the answer form. `passed` is None if a person must decide."""

    id: str = field(name="id")
    title: str = field(name="title")
    passed: bool | None = field(name="passed")
    score: float = field(name="score")
    max_score: float = field(name="max_score")
    expected: Value = field(default=None, name="expected")
    measured: Value = field(default=None, name="measured")  # of a question, the student's text
    low: float | None = field(default=None, name="low")
    high: float | None = field(default=None, name="high")
    unit: str = field(default="number", name="unit")
    message: str = field(default="", name="message")  # the failure hint, or the reason for manual review
    review_points: float = field(default=0, name="review_points")  # neither earned nor lost yet
    is_question: bool = field(default=False, name="question")
    source: str = field(default="", name="source")  # where the capture shows a question's answer
    frames: list[int] = field(default_factory=list, name="frames")
    is_hidden: bool = field(default=False, name="hidden")  # the capture's value was removed

    @property
    def status(self) -> str:
        return (
            "partial"
            if self.passed is False and self.score
            else {True: "pass", False: "FAIL", None: "review"}[self.passed]
        )

    @property
    def measured_text(self) -> str:
        if self.is_question:
            return str(self.measured or "no answer")
        return HIDDEN if self.is_hidden else format_with_unit(self.measured, self.unit)

    @property
    def expected_text(self) -> str:
        if self.is_question:
            return HIDDEN if self.is_hidden else self._format_expected_answer()
        expected, low, high = (format_with_unit(value, self.unit) for value in (self.expected, self.low, self.high))
        if self.low is None and self.high is None:
            return expected
        one_sided = f"at most {high}" if self.low is None else f"at least {low}"
        bounds = one_sided if None in (self.low, self.high) else f"{low} to {high}"
        return bounds if self.expected in (None, self.low, self.high) else f"{expected} ({bounds})"

    @property
    def explanation(self) -> str:
        if not self.is_question:
            return f"expected {self.expected_text}, measured {self.measured_text}. {self.message}".strip()
        answer = f"answered {self.measured}" if self.measured else "no answer"
        source = f", from {self.source}" if self.source else ""
        expected = "" if self.is_hidden or self.expected is None else f"expected {self.expected_text}{source}; "
        return f"{expected}{answer}. {self.message}".strip()

    def _format_expected_answer(self) -> str:
        text = format_key_value(self.expected, self.unit, is_exact=bool(self.frames))
        if self.low is None or self.high is None or self.low == self.high:
            return text
        return f"{text} ± {format_with_unit((self.high - self.low) / 2, self.unit)}"


class AnswerRow(Struct, frozen=True):
    """A row of the answer key. `measured` may be a list of values, or a list of a table's rows."""

    id: str | None = field(name="id")
    title: str = field(name="title")
    predicted: Value = field(name="predicted")
    measured: Any = field(name="measured")
    unit: str = field(name="unit")
    is_exact: bool = field(default=False, name="exact")  # read from headers and timestamps, not estimated
    frames: list[int] = field(default_factory=list, name="frames")
    definition: str = field(default="", name="definition")
    working: list[str] = field(default_factory=list, name="working")  # the steps to `predicted`
    alternatives: list[dict[str, Any]] = field(default_factory=list, name="also")  # `say` and a different `measured`

    @property
    def is_table(self) -> bool:
        return isinstance(self.measured, list) and any(isinstance(row, dict) for row in self.measured)

    @property
    def cells(self) -> tuple[str, str, str]:
        predicted = "" if self.predicted is None else format_key_value(self.predicted, self.unit, False)
        return self.title, predicted, format_key_value(self.measured, self.unit, self.is_exact)

    @property
    def remarks(self) -> list[str]:
        """The definition, the frames and each alternative, as sentences."""
        frames = f"From {format_frames(self.frames)}." if self.frames and not self.is_table else ""
        others = (
            f"{e['say']}: {format_key_value(e['measured'], self.unit, self.is_exact)}." for e in self.alternatives
        )
        return list(filter(None, [self.definition, frames, *others]))


class RunResult(Struct):
    """The result of one rubric run. `file` is None if nothing that was handed in matched the run."""

    id: str
    title: str
    criteria: list[CriterionResult]
    file: str | None = None
    stream: int | None = None  # None for a log
    warnings: list[str] = field(default_factory=list)
    answers: list[AnswerRow] = field(default_factory=list)
    losses: list[dict[str, Any]] = field(default_factory=list)  # `explain` output plus a `text` key
    part: str = ""
    rejection: str | None = None  # why the file is not this experiment, and so earns nothing

    @property
    def score(self) -> float:
        return sum(outcome.score for outcome in self.criteria)

    @property
    def passed(self) -> bool:
        return all(outcome.passed is not False for outcome in self.criteria)

    @property
    def is_setup_correct(self) -> bool:
        return all(outcome.passed is not False for outcome in self.criteria if not outcome.is_question)

    @property
    def heading(self) -> str:
        source = (self.file or "no capture") + ("" if self.stream is None else f", stream {self.stream}")
        return ": ".join(filter(None, (self.part, self.title, source)))


class SubmissionResult(Struct):
    name: str
    student_id: str
    max_score: float
    runs: list[RunResult] = field(default_factory=list)
    problem: str | None = None  # the error that prevented grading
    is_unreadable: bool = False  # a file that could change the score did not open
    notes: list[str] = field(default_factory=list)
    same_recording_as: list[str] = field(default_factory=list)
    page: str | None = None
    loss_table: list[list[str]] = field(default_factory=list)  # with its header
    loss_slopes: list[str] = field(default_factory=list)

    @property
    def criteria(self) -> list[CriterionResult]:
        return [outcome for run in self.runs for outcome in run.criteria]

    @property
    def score(self) -> float | None:
        return self.sum_scores(None)

    @property
    def review_points(self) -> float:
        return round(sum(outcome.review_points for outcome in self.criteria), 6)

    @property
    def passed(self) -> bool | None:
        return None if self.is_unreadable else self.problem is None and all(run.passed for run in self.runs)

    @property
    def needs_review(self) -> bool:
        return bool(self.is_unreadable or self.same_recording_as or self.review_points)

    @property
    def status(self) -> str:
        return "FAIL" if self.passed is False else "review" if self.needs_review else "pass"

    @property
    def score_text(self) -> str:
        return f"{'?' if self.score is None else format_points(self.score)}/{format_points(self.max_score)}"

    def sum_scores(self, part: str | None) -> float | None:
        """Return the score of one `part`, or the total for None."""
        return None if self.is_unreadable else round(sum(r.score for r in self.runs if part in (None, r.part)), 6)

    def filter_criteria(self, passed: bool | None) -> list[CriterionResult]:
        return [outcome for outcome in self.criteria if outcome.passed is passed]
