# cython: language_level=3
"""Evaluates a validated expression, for every rule on every flow. The logic is three-valued, as in SQL."""

from typing import Any

from tcpforensics.common.native import Native
from tcpforensics.rule_engine.node_kinds import CALL, COMPARISON, CONDITIONAL, CONJUNCTION, CONSTANT, NEGATION, VARIABLE


class ExpressionNode(Native):
    _kind: int
    _value: Any
    _lowercase_value: Any
    _operands: list[ExpressionNode]

    def __init__(self, kind: int, value: Any, operands: list[ExpressionNode]) -> None:
        self._kind, self._value, self._operands = kind, value, operands
        self._lowercase_value = _to_lowercase(value)

    def compute_value(self, values: Any) -> Any:
        """Evaluate with the variables in `values`. None means unknown."""
        if self._kind == VARIABLE:
            return values[self._value]
        if self._kind == CONSTANT:
            return self._value
        if self._kind == COMPARISON:
            return self._compare_operands(values)
        if self._kind == CALL:
            if len(self._operands) == 2:  # the usual count; saves a list and a tuple
                return self._value(self._compute_operand(0, values), self._compute_operand(1, values))
            return self._value(*[operand.compute_value(values) for operand in self._operands])
        if self._kind != NEGATION and self._kind != CONDITIONAL:
            return self._combine_operands(values, self._kind != CONJUNCTION)
        test = self._compute_operand(0, values)
        if test is None:
            return None
        return not test if self._kind == NEGATION else self._compute_operand(1 if test else 2, values)

    def is_true(self, values: Any) -> bool:
        """Return the truth of `compute_value`. A conjunction stops at an unknown operand, to compute fewer metrics."""
        if self._kind != CONJUNCTION:
            return bool(self._compare_operands(values) if self._kind == COMPARISON else self.compute_value(values))
        for item in self._operands:
            operand: ExpressionNode = item
            if not operand.is_true(values):
                return False
        return True

    def _compute_operand(self, index: int, values: Any) -> Any:
        operand: ExpressionNode = self._operands[index]
        return operand.compute_value(values)

    def _combine_operands(self, values: Any, short_circuit: bool) -> Any:
        has_unknown: bool = False
        for item in self._operands:
            operand: ExpressionNode = item
            value = operand.compute_value(values)
            if value is None:
                has_unknown = True
            elif bool(value) == short_circuit:
                return short_circuit
        return None if has_unknown else not short_circuit

    def _compare_operands(self, values: Any) -> Any:
        """Evaluate a chain such as `0 < bytes < 9`. Strings ignore case; ordering one against a number is unknown."""
        operand: ExpressionNode = self._operands[0]
        left = values[operand._value] if operand._kind == VARIABLE else operand.compute_value(values)
        for index, compare in self._value:
            operand = self._operands[index]
            right = operand._value if operand._kind == CONSTANT else operand.compute_value(values)
            if left is None or right is None:
                return None
            if type(left) is str:
                left, right = (
                    left.lower(),
                    operand._lowercase_value if operand._kind == CONSTANT else _to_lowercase(right),
                )
            try:
                if not compare(left, right):
                    return False
            except TypeError:
                return None
            left = right
        return True


def select_matching(conditions: list[tuple[ExpressionNode, Any]], values: Any) -> list[Any]:
    """Return the item of each (condition, item) pair in `conditions` whose condition is true for `values`."""
    matches = []
    for pair in conditions:
        condition: ExpressionNode = pair[0]
        if condition.is_true(values):
            matches.append(pair[1])
    return matches


def find_matching(conditions: list[tuple[ExpressionNode, Any]], values: Any) -> Any:
    """Return the first item that `select_matching` would, or None."""
    for pair in conditions:
        condition: ExpressionNode = pair[0]
        if condition.is_true(values):
            return pair[1]
    return None


def _to_lowercase(value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_to_lowercase(item) for item in value])
    return value.lower() if type(value) is str else value
