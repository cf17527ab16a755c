"""Finding the elements of an output that a call never wrote."""

from collections.abc import Callable

import numpy as np

from trtcheck.compare import explain
from trtcheck.core import Array, Finding, Guarded

# Both are large as floats, so that an engine that adds to its output shows too.
POISONS = (0x7B, 0xF6)


def with_poison(call: Callable[[int], Guarded]) -> Guarded:
    """An element that equals the poison may be a true result, so it has to equal a second poison too."""
    outputs, findings = call(POISONS[0])
    suspects = {name: mask for name, value in outputs.items() if (mask := _poisoned(value, POISONS[0])).any()}
    if suspects:
        again, _ = call(POISONS[1])
        for name, mask in suspects.items():
            if (
                again[name].shape == mask.shape
                and (unwritten := np.asarray(mask & _poisoned(again[name], POISONS[1]))).any()
            ):
                first = np.unravel_index(int(np.argmax(unwritten)), unwritten.shape)
                summary = f"{np.count_nonzero(unwritten)} of {unwritten.size} elements still hold the poison"
                place = f"{name}[{','.join(map(str, first))}] is the first{explain.where(unwritten)}"
                findings.append(Finding("unwritten", name, summary, place))
    return outputs, findings


def _poisoned(array: Array, poison: int) -> Array:
    return np.asarray(array.view(f"u{array.itemsize}") == int.from_bytes(bytes([poison]) * array.itemsize, "little"))
