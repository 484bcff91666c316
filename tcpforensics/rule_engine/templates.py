"""Message templates with metric fields: "{loss_rate} of {transmissions:segment|segments} at {bytes / 2:size}"."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from string import Formatter
from typing import Any

from tcpforensics.common import units
from tcpforensics.errors import InputError
from tcpforensics.rule_engine.expressions import Expression, MetricLookup, format_suggestion

MAX_TEMPLATE_CHARS = 4000
PYTHON_FORMAT = re.compile(r"\+?,?(\.\d)?[feg%]|\+?,?d|,")  # no widths, which could allocate gigabytes of padding
CLAUSE = re.compile(r"\s*\{(?:(else)|(else )?if ([^{}]*))\}\s*")

type ValueFormatter = Callable[[Any], str]


class Template:
    """A field is an expression plus a unit, Python number format or `one|many`. A metric name implies its unit."""

    def __init__(self, text: str, names: Collection[str], location: str) -> None:
        if len(text) > MAX_TEMPLATE_CHARS:
            raise InputError(f"{location}: a template may have at most {MAX_TEMPLATE_CHARS:,} characters")
        self.text = " ".join(text.split())
        self._parts: list[tuple[str, Expression | None, ValueFormatter]] = []
        try:
            fields = list(Formatter().parse(self.text))
        except ValueError as error:
            raise InputError(f"{location}: {error}; write {{{{ and }}}} for a literal brace") from None
        for literal, field, spec, conversion in fields:
            if conversion:
                raise InputError(f"{location}: {{{field}!{conversion}}} has an unsupported conversion")
            value = None if field is None else Expression(field, names, location)
            self._parts.append((literal, value, _get_formatter(spec or "", value, location)))
        self.has_fields = any(value for _, value, _ in self._parts)

    def render_text(self, values: MetricLookup) -> str:
        """Render with `values`, writing "unknown" for each None."""
        parts = self._parts
        return "".join([text + render(field.compute_value(values)) if field else text for text, field, render in parts])

    def render_if_known(self, values: MetricLookup) -> str | None:
        """Render with `values`, or return None if any field is None."""
        parts = []
        for text, expression, formatter in self._parts:
            parts.append(text)
            if expression:
                if (value := expression.compute_value(values)) is None:
                    return None
                parts.append(formatter(value))
        return "".join(parts)


class ConditionalTemplate:
    """One template, or a list of sentence templates of which those with an unknown field are omitted.

    A sentence may start with `{if CONDITION}`, `{else if CONDITION}` or `{else}`.
    """

    def __init__(self, source: str | Sequence[str], names: Collection[str], location: str) -> None:
        self._is_single = isinstance(source, str)
        self._sentences: list[tuple[bool, Expression | None, Template]] = []
        for sentence in [source] if isinstance(source, str) else source:
            clause = CLAUSE.match(sentence)
            is_else = bool(clause and (clause[1] or clause[2]))
            condition = Expression(clause[3], names, location) if clause and clause[3] is not None else None
            template = Template(sentence[clause.end() :] if clause else sentence, names, location)
            self._sentences.append((is_else, condition, template))
        is_constant = not any(condition or template.has_fields for _, condition, template in self._sentences)
        self._constant_text = self._join_sentences({}) if is_constant else None

    def render_text(self, values: MetricLookup) -> str:
        return self._join_sentences(values) if self._constant_text is None else self._constant_text

    def _join_sentences(self, values: MetricLookup) -> str:
        rendered, branch_taken = [], False
        for is_else, condition, template in self._sentences:
            if is_else and branch_taken:
                continue
            text = None
            if condition is None or condition.is_true(values):
                text = template.render_text(values) if self._is_single else template.render_if_known(values)
            branch_taken = text is not None
            if text:
                rendered.append(text)
        return " ".join(rendered)


def _get_formatter(spec: str, value: Expression | None, location: str) -> ValueFormatter:
    if not spec:
        return units.get_metric_formatter((value and value.name) or "")
    if "|" in spec:
        singular, _, plural = spec.partition("|")
        return partial(_format_numeric, partial(units.format_count, singular=singular, plural=plural))
    if unit := units.UNITS.get(spec.strip().lower()):
        return partial(_format_numeric, unit)
    if PYTHON_FORMAT.fullmatch(spec):
        return partial(_format_numeric, lambda number: format(round(number) if spec[-1] == "d" else number, spec))
    hint = format_suggestion(spec, units.UNITS) or f"; use {', '.join(units.UNITS)}, one|many, .1f, .0% or d"
    raise InputError(f"{location}: {spec!r} is not a format{hint}")


def _format_numeric(formatter: ValueFormatter, value: object) -> str:
    return formatter(value) if isinstance(value, int | float) else units.format_metric("", value)
