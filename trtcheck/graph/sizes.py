"""Equations between the inputs' sizes, by symbolic shape inference.

They come from the operators that join two tensors. Inference loses track in some graphs, and then finds only some.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir
import sympy
from onnx_shape_inference import infer_symbolic_shapes

from trtcheck.graph.flow import COMPARISONS
from trtcheck.graph.values import nodes_of, outputs_of

_BROADCASTS = {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "And", "Or", "Xor"}
_BROADCASTS |= {"PRelu", *COMPARISONS}
Size = int | ir.SymbolicDim


def equations(model: ir.Model, shapes: Mapping[str, Sequence[int | str]]) -> list[tuple[str, str]]:
    """Both sides are formulas of the names in `shapes`. One that could be solved has a bare name on its left."""
    names = list(dict.fromkeys(size for shape in shapes.values() for size in shape if isinstance(size, str)))
    # A user's name could be one of SymPy's own, such as N.
    aliases: dict[int | str, str] = {name: f"size{number}" for number, name in enumerate(names)}
    symbols = {alias: sympy.Symbol(name, integer=True) for name, alias in aliases.items()}
    model = model.clone()
    for value in outputs_of(nodes_of(model.graph)):
        value.shape = None  # What the file declares may be wrong.
        value.type = copy.deepcopy(value.type)  # Clones of the model share it.
    for value in model.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(aliases.get(size, size) for size in shapes[str(value.name)])
    try:
        infer_symbolic_shapes(model, warn_on_missing=False, adopt_declared_symbols=False)
    except Exception:  # Its errors have no common base, and running the reference finds the rules too.
        return []
    found = []
    for pair in dict.fromkeys(pair for node in model.graph for pair in _meetings(node)):
        try:
            # SymPy evaluates its text, which may be a name from the file. Adding 0 has onnx-ir parse it first.
            left, right = (sympy.sympify(str(side + 0), locals=symbols) for side in pair)
            difference = sympy.expand(left - right)
            if difference.free_symbols and difference.free_symbols <= set(symbols.values()):
                found.append(_solved(difference, names))
        except (TypeError, ValueError):
            continue
    return list(dict.fromkeys(found))


def _meetings(node: ir.Node) -> Iterator[tuple[Size, Size]]:
    """Gives the sizes that the node needs to be equal."""
    shapes = [list(value.shape) for value in node.inputs if value is not None and value.shape is not None]
    if node.op_type == "MatMul" and len(shapes) == 2 and min(map(len, shapes)) >= 2:
        yield shapes[0][-1], shapes[1][-2]
        yield from _aligned([shape[:-2] for shape in shapes])
    elif node.op_type in _BROADCASTS:
        yield from _aligned(shapes)
    elif node.op_type == "Concat" and shapes and shapes[0]:
        axis = node.attributes.get_int("axis", 0) % len(shapes[0])
        yield from _aligned([shape[:axis] + shape[axis + 1 :] for shape in shapes])


def _aligned(shapes: Sequence[Sequence[Size]]) -> Iterator[tuple[Size, Size]]:
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        yield from itertools.pairwise(dict.fromkeys(size for size in sizes if size != 1))


def _solved(difference: sympy.Expr, names: Sequence[str]) -> tuple[str, str]:
    """Solves for the last name that the others give without a subtraction, as `total` in `total = past + new`."""
    if len(difference.free_symbols) > 1:
        for symbol in sorted(difference.free_symbols, key=lambda symbol: -names.index(symbol.name)):
            for rest in (symbol - difference, symbol + difference):
                terms = (term for term in sympy.Add.make_args(rest) if term.free_symbols)
                if symbol not in rest.free_symbols and not any(term.could_extract_minus_sign() for term in terms):
                    return symbol.name, _spelt(rest)
    return "0", _spelt(difference)


def _spelt(expression: sympy.Expr) -> str:
    """Writes it in whole-number arithmetic."""

    def enclosed(part: sympy.Expr) -> str:
        return _spelt(part) if part.is_Atom else f"({_spelt(part)})"

    if expression.is_Integer or expression.is_Symbol:
        return str(expression)
    if isinstance(expression, sympy.floor | sympy.ceiling):
        above, below = sympy.fraction(sympy.together(expression.args[0]))
        above += below - 1 if isinstance(expression, sympy.ceiling) else 0
        return f"{enclosed(above)} // {enclosed(below)}"
    if expression.is_Add:
        return " + ".join(map(_spelt, expression.as_ordered_terms())).replace("+ -", "- ")
    if expression.is_Mul:
        return " * ".join(map(enclosed, expression.args))
    raise ValueError(f"{expression} is no formula")
