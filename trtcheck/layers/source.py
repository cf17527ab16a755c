"""An engine's ONNX file, or a candidate, against the reference: which tensors correspond."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtcheck.core import Array, Tensors
from trtcheck.core.precision import Step
from trtcheck.graph import rounding
from trtcheck.graph.arithmetic import steps_of
from trtcheck.graph.flow import Flow
from trtcheck.graph.retype import widen
from trtcheck.layers.pieces import Runnable


def paired(reference: Flow, source: Flow) -> dict[str, str]:
    """Gives the source's tensor for each of the reference that has one, in an order in which both can be computed."""
    ours, theirs = ([entry for entry in steps_of(flow) if entry[1].key[0] != "output"] for flow in (reference, source))
    pairs = {ours[row][0]: theirs[column][0] for row, column in _aligned(ours, theirs)}
    return pairs | {name: name for name in reference.signature.outputs if name in source.signature.outputs}


def _aligned(ours: Sequence[tuple[str, Step]], theirs: Sequence[tuple[str, Step]]) -> list[tuple[int, int]]:
    """Gives the best common subsequence by operators, and then by names.

    difflib would start from the longest run, which in a model of like blocks can lie a whole block away.
    """
    numbers: dict[object, int] = {}
    ours_, theirs_ = (
        np.array([[numbers.setdefault(part, len(numbers)) for part in (step.key, name)] for name, step in steps])
        for steps in (ours, theirs)
    )
    best = np.zeros((len(ours) + 1, len(theirs) + 1), np.int32)
    for row, step in enumerate(ours_ if theirs else ()):
        gains = (theirs_ == step) @ [2, 1]
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + gains))
    pairs = []
    row, column = len(ours), len(theirs)
    while row and column:
        if best[row, column] == best[row - 1, column]:
            row -= 1
        elif best[row, column] == best[row, column - 1]:
            column -= 1
        else:
            row, column = row - 1, column - 1
            pairs.append((row, column))
    return pairs[::-1]


def tensors_of(source: Runnable, names: Sequence[str], inputs: Tensors) -> Iterator[Array]:
    """Computes them one after the other, each from those before it."""
    known = dict(inputs)
    for name in names:
        known |= {} if name in known else source.run([name], known)
        yield known[name]
        source.release(known)


def as_candidate(source: Flow) -> ir.Model:
    """Takes over its model, and makes that round as its types say."""
    widen(source.model)
    rounding.emulate_halves(source)
    return source.model
