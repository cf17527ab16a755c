"""Sizes that follow from other sizes, such as `past + sequence`."""

import ast
import functools
import keyword
import operator
import re
from collections.abc import Callable, Mapping

from trtcheck.core.files import FORMULA_LENGTH

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.floordiv,
}


def identifier(name: str) -> str:
    """Gives the name of a dimension as a formula can spell it."""
    spelt = re.sub(r"\W+", "_", name).strip("_")
    return spelt if spelt.isidentifier() and not keyword.iskeyword(spelt) else f"d_{spelt}"


@functools.cache
def _tree(formula: str) -> ast.expr:
    return ast.parse(formula.strip(), mode="eval").body


def names_in(formula: str) -> set[str] | None:
    """Gives the sizes that a formula uses, or None if it is not whole-number arithmetic."""
    if len(formula) > FORMULA_LENGTH:
        return None
    try:
        nodes = list(ast.walk(_tree(formula)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # The parser has limits of its own.
        return None
    for node in nodes:
        is_number = isinstance(node, ast.Constant) and type(node.value) is int
        if not is_number and not isinstance(node, (ast.BinOp, ast.Name, ast.Load, *_OPERATORS)):
            return None
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def evaluate(formula: str, sizes: Mapping[str, int]) -> int:
    """A division by zero, or a result beyond 64 bits, gives -1, which no bounds admit."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return sizes[node.id] if isinstance(node, ast.Name) else int(ast.literal_eval(node))

    try:
        result = value(_tree(formula))
    except ZeroDivisionError:
        return -1
    return -1 if isinstance(result, int) and result.bit_length() > 63 else result
