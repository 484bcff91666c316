"""Sandboxed expressions over metrics. None means unknown and propagates; an unknown condition does not match."""

import ast
import math
import operator
from collections.abc import Callable, Collection
from typing import Any, Protocol
lazy from difflib import get_close_matches

from tcpforensics.analysis.flow.causes import LIMITS
from tcpforensics.errors import InputError
from tcpforensics.rule_engine import node_kinds
from tcpforensics.rule_engine.expression_node import ExpressionNode

MAX_EXPRESSION_CHARS = 2000
MAX_EXPRESSION_DEPTH = 40
NUMBER = (int, float)
CONSTANTS = frozendict(true=True, false=False)  # TOML spelling
MAX_EXACT_INT = 2**63  # larger integers become floats, which bounds the size of products


class MetricLookup(Protocol):
    def __getitem__(self, name: str, /) -> Any: ...


def format_suggestion(value: str, choices: Collection[str]) -> str:
    """Return an error message suffix with the element of `choices` closest to `value`, or an empty string."""
    matches = get_close_matches(value.lower(), list(choices), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def _wrap_numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to return None for a non-numeric operand or a non-finite result."""

    def call_checked(*operands: Any) -> Any:
        for operand in operands:
            if not isinstance(operand, NUMBER):
                return None
        try:
            result = function(*operands)
            return (result if abs(result) < MAX_EXACT_INT else float(result)) if math.isfinite(result) else None
        except ArithmeticError, TypeError, ValueError:
            return None

    return call_checked


COMPARATORS: dict[type[ast.AST], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: _wrap_numeric(operator.add),
    ast.Sub: _wrap_numeric(operator.sub),
    ast.Mult: _wrap_numeric(operator.mul),
    ast.Div: _wrap_numeric(operator.truediv),
    ast.FloorDiv: _wrap_numeric(operator.floordiv),
    ast.Mod: _wrap_numeric(operator.mod),
    ast.Pow: _wrap_numeric(math.pow),  # floats overflow at once; integer powers could run for hours
    ast.USub: _wrap_numeric(operator.neg),
    ast.UAdd: _wrap_numeric(operator.pos),
}
# name: (function, minimum argument count, maximum argument count)
FUNCTIONS: dict[str, tuple[Callable[..., Any], int, int]] = {
    "abs": (_wrap_numeric(abs), 1, 1),
    "min": (_wrap_numeric(min), 2, 16),
    "max": (_wrap_numeric(max), 2, 16),
    "round": (_wrap_numeric(lambda value, digits=None: round(float(value), digits)), 1, 2),
    "floor": (_wrap_numeric(math.floor), 1, 1),
    "ceil": (_wrap_numeric(math.ceil), 1, 1),
    "sqrt": (_wrap_numeric(math.sqrt), 1, 1),
    "log": (_wrap_numeric(math.log), 1, 2),
    "known": (lambda value: value is not None, 1, 1),
    "default": (lambda value, otherwise: otherwise if value is None else value, 2, 2),
}
_DEFAULT_HINT = "only metrics, numbers, quoted strings, arithmetic, comparisons and the listed functions may appear"
_HINTS: dict[type[ast.AST], str] = {
    ast.BitAnd: "write `and` for &",
    ast.BitOr: "write `or` for |",
    ast.BitXor: "write ** for a power",
    ast.Is: "write `not known(name)` to test for an unknown value",
    ast.IsNot: "write `known(name)` to test for a known value",
}


class Expression:
    """An expression validated on construction, so evaluation never raises. `location` (file, key) prefixes errors."""

    def __init__(self, text: str, names: Collection[str], location: str) -> None:
        self.text = " ".join(text.split())
        self.names: list[str] = []  # referenced metrics, in order
        self._allowed_names, self._location = names, location
        if len(self.text) > MAX_EXPRESSION_CHARS:
            raise InputError(f"{location}: an expression may have at most {MAX_EXPRESSION_CHARS:,} characters")
        try:
            tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else "it nests too deep"
            hint = "use ==, !=, and, or, not in lower case; write 5% as 0.05, and numbers without units"
            raise self._make_error(f"{reason} ({hint})" if self.text else "it is empty") from None
        self.root = self._translate_node(tree, 1)
        self.name = self.names[0] if self.names and isinstance(tree, ast.Name) else None  # set for a single name
        self.compute_value: Callable[[MetricLookup], Any] = self.root.compute_value
        self.is_true: Callable[[MetricLookup], bool] = self.root.is_true

    def _make_error(self, reason: str) -> InputError:
        excerpt = self.text if len(self.text) <= 60 else self.text[:57] + "..."
        return InputError(f"{self._location}: in {excerpt!r}: {reason}")

    def _translate_node(self, node: ast.expr, depth: int) -> ExpressionNode:
        if depth > MAX_EXPRESSION_DEPTH:
            raise self._make_error(f"it nests more than {MAX_EXPRESSION_DEPTH} deep")
        kind, value, operands = self._validate_node(node)
        return ExpressionNode(kind, value, [self._translate_node(operand, depth + 1) for operand in operands])

    def _validate_node(self, node: ast.expr) -> tuple[int, Any, list[ast.expr]]:
        """Return the kind, value and operands of the `ExpressionNode` for `node`. Reject any other syntax."""
        match node:
            case ast.Name(name):
                return *self._resolve_name(name), []
            case ast.Constant():
                return node_kinds.CONSTANT, self._validate_constant(node), []
            case ast.Compare(left, ops, operands):
                if isinstance(left, ast.Name) and left.id.lower() == "limit":
                    self._validate_verdicts(node)
                comparators = [(index, self._get_operator(COMPARATORS, op)) for index, op in enumerate(ops, 1)]
                return node_kinds.COMPARISON, comparators, [left, *operands]
            case ast.BoolOp(op, operands):
                return node_kinds.CONJUNCTION if isinstance(op, ast.And) else node_kinds.DISJUNCTION, None, operands
            case ast.UnaryOp(ast.Not(), operand):
                return node_kinds.NEGATION, None, [operand]
            case ast.UnaryOp(sign, operand):
                return node_kinds.CALL, self._get_operator(OPERATORS, sign), [operand]
            case ast.BinOp(left, binary_op, right):
                return node_kinds.CALL, self._get_operator(OPERATORS, binary_op), [left, right]
            case ast.IfExp(test, if_true, if_false):
                return node_kinds.CONDITIONAL, None, [test, if_true, if_false]
            case ast.Call():
                return node_kinds.CALL, self._resolve_function(node), node.args
            case ast.Tuple(items) | ast.List(items):
                constants = tuple(self._validate_constant(item) for item in items if isinstance(item, ast.Constant))
                if len(constants) == len(items):
                    return node_kinds.CONSTANT, constants, []
                return node_kinds.CALL, lambda *elements: elements, items
        raise self._make_error(_DEFAULT_HINT)

    def _get_operator[T](self, functions: dict[type[ast.AST], T], op: ast.AST) -> T:
        if type(op) not in functions:
            raise self._make_error(_HINTS.get(type(op), _DEFAULT_HINT))
        return functions[type(op)]

    def _validate_verdicts(self, comparison: ast.Compare) -> None:
        """Reject unknown verdict names in `comparison`, which would silently never match."""
        for node in ast.walk(comparison):
            if isinstance(node, ast.Constant) and isinstance(name := node.value, str) and name.lower() not in LIMITS:
                raise self._make_error(f"no verdict is called {name!r}{format_suggestion(name, LIMITS)}")

    def _validate_constant(self, node: ast.Constant) -> Any:
        if node.value is None:
            raise self._make_error(_HINTS[ast.Is])
        if not isinstance(node.value, str) and OPERATORS[ast.UAdd](node.value) is None:
            raise self._make_error("a value must be a quoted string or a finite number")
        return node.value

    def _resolve_name(self, raw_name: str) -> tuple[int, Any]:
        allowed = self._allowed_names
        name = raw_name if raw_name in allowed else raw_name.lower()
        if name in CONSTANTS:
            return node_kinds.CONSTANT, CONSTANTS[name]
        if name not in allowed:
            hint = format_suggestion(name, allowed) or "; put words in quotes, and see `tcpforensics rules --metrics`"
            raise self._make_error(f"no metric is called {raw_name!r}{hint}")
        if name not in self.names:
            self.names.append(name)
        return node_kinds.VARIABLE, name

    def _resolve_function(self, call: ast.Call) -> Callable[..., Any]:
        if not isinstance(call.func, ast.Name) or (name := call.func.id.lower()) not in FUNCTIONS:
            raise self._make_error(f"the only functions are {', '.join(FUNCTIONS)}")
        function, min_args, max_args = FUNCTIONS[name]
        if call.keywords or not min_args <= len(call.args) <= max_args:
            expected = min_args if min_args == max_args else f"{min_args} to {max_args}"
            raise self._make_error(f"{name}() takes {expected} positional argument(s), got {len(call.args)}")
        return function
