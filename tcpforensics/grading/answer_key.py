"""Builds the answer key of one run: values with their frames and definitions, and the working of each prediction."""

import re
from collections import ChainMap
from collections.abc import Iterator
from typing import Any, NamedTuple

from tcpforensics.grading.experiment import Evidence, Experiment
from tcpforensics.grading.results import AnswerRow, RunResult, format_key_value
from tcpforensics.grading.rubric import Rubric, RubricRun
from tcpforensics.grading.rubric_items import AnswerDefinition, Selection
from tcpforensics.rule_engine.expressions import Expression
from tcpforensics.tools.explain.loss_explanation import LossExplanation, explain_loss
from tcpforensics.tools.explain.loss_text import format_loss_explanation
from tcpforensics.tools.tables.definitions import DEFINITIONS
from tcpforensics.tracking.event_kinds import FAST_RETRANSMIT
from tcpforensics.tracking.thresholds import DUPACK_THRESHOLD

type Scope = ChainMap[str, Any]

IDENTIFIER = re.compile(r"'[^']*'|\"[^\"]*\"|(?<![\w.])[A-Za-z_]\w*")  # matches strings too, to skip them
FRAME_COLUMNS = ("frame", "ack_frame")


class KeyValue(NamedTuple):
    value: Any
    frames: list[int]


def build_scope(rubric: Rubric, run: RubricRun, evidence: Evidence) -> Scope:
    scope = ChainMap(dict(run.setup), evidence)
    for name, expression in rubric.derived.items():
        scope[name] = expression.compute_value(scope)
    return scope


def select_values(selection: Selection, scope: Scope, evidence: Evidence) -> list[KeyValue]:
    """Return the one value of an expression, or an entry for each selected row of a table."""
    value = selection.measured.compute_value(scope)
    if not isinstance(value, list):
        names = (name for name in selection.measured.names if name not in scope.maps[0])
        return [KeyValue(value, sorted({frame for name in names for frame in evidence.find_frames(name)}))]
    return [
        KeyValue(row[selection.column] if selection.column else row, list(filter(None, map(row.get, FRAME_COLUMNS))))
        for row in value[: selection.row_count]
    ]


def add_answers(result: RunResult, rubric: Rubric, run: RubricRun, evidence: Evidence) -> None:
    scope, shown_names = build_scope(rubric, run, evidence), set[str]()
    rows = [_build_row(answer, rubric, scope, evidence, shown_names) for answer in rubric.get_answers(run)]
    is_capture = isinstance(evidence, Experiment)
    result.answers = [row for row in rows if is_capture or row.measured is not None or row.predicted is not None]
    if rubric.first_loss and isinstance(evidence, Experiment):
        losses = _explain_first_losses(evidence)
        result.losses = [{**loss.to_record(), "text": format_loss_explanation(loss)} for loss in losses]


def _build_row(
    answer: AnswerDefinition, rubric: Rubric, scope: Scope, evidence: Evidence, shown: set[str]
) -> AnswerRow:
    measured, frames = _collect_values(answer, scope, evidence)
    others = ((entry.message, _collect_values(entry.selection, scope, evidence).value) for entry in answer.alternatives)
    name = answer.measured.name or ""
    return AnswerRow(
        id=answer.id,
        title=answer.title.render_text(scope),
        predicted=answer.predicted.compute_value(scope) if answer.predicted else None,
        measured=measured,
        unit=answer.unit,
        is_exact=name in DEFINITIONS,
        frames=frames,
        definition=(answer.note.render_if_known(scope) or "") if answer.note else DEFINITIONS.get(name, ""),
        working=_list_steps(answer.predicted, rubric, scope, shown) if answer.predicted else [],
        alternatives=[{"say": say, "measured": value} for say, value in others if value not in (None, measured)],
    )


def _collect_values(selection: Selection, scope: Scope, evidence: Evidence) -> KeyValue:
    """Return one value or, for a table, the list of its selected rows. One cell stands alone."""
    entries = select_values(selection, scope, evidence)
    if selection.measured.compute_value(scope) is None or not selection.columns:
        return entries[0]
    if selection.column and selection.row_count == 1:
        return entries[0] if entries else KeyValue(None, [])
    return KeyValue([entry.value for entry in entries], sorted({frame for entry in entries for frame in entry.frames}))


def _list_steps(predicted: Expression, rubric: Rubric, scope: Scope, shown: set[str]) -> list[str]:
    """A prediction that is one derived name shows that name's formula, even if an earlier one did."""
    if predicted.name in rubric.derived:
        shown.add(predicted.name)
        return list(_iter_steps(predicted.name, rubric.derived[predicted.name], rubric, scope, shown))
    return list(_iter_steps("predicted", predicted, rubric, scope, shown))


def _iter_steps(label: str, expression: Expression, rubric: Rubric, scope: Scope, shown: set[str]) -> Iterator[str]:
    """Yield "name = formula = numbers = value", after the steps of the derived names that are not yet `shown`."""
    for name in expression.names:
        if name in rubric.derived and name not in shown:
            shown.add(name)
            yield from _iter_steps(name, rubric.derived[name], rubric, scope, shown)

    def substitute_value(match: re.Match[str]) -> str:
        name = match[0].lower()
        return format_key_value(scope[name], "number", False) if name in expression.names else match[0]

    forms = [expression.text, IDENTIFIER.sub(substitute_value, expression.text)]
    forms.append(format_key_value(expression.compute_value(scope), "number", False))
    yield " = ".join(dict.fromkeys([label, *forms])).replace("**", "^").replace("*", "×")


def _explain_first_losses(experiment: Experiment) -> list[LossExplanation]:
    """Explain the first loss and, if it had under three duplicate ACKs, the first fast retransmit that had three."""
    capture, flow = experiment.capture, experiment.flows[0]
    first = explain_loss(capture, flow)
    if first is None or first.dupack_count >= DUPACK_THRESHOLD:
        return [first] if first else []
    fast_episode = next((e.number for e in flow.episodes if e.kind == FAST_RETRANSMIT and e.third_duplicate_frame), 1)
    return [first, later] if fast_episode > 1 and (later := explain_loss(capture, flow, fast_episode)) else [first]
