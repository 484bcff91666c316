"""The kinds of `ExpressionNode`, and what the `value` of each holds."""

VARIABLE = 0  # its name
CONSTANT = 1  # the constant
COMPARISON = 2  # (index, function) pairs: the function compares the operands at index - 1 and index
CALL = 3  # a function of the operands
NEGATION = 4
CONJUNCTION = 5
DISJUNCTION = 6
CONDITIONAL = 7  # the operands are the test, the result if it is true, and the result if it is false
