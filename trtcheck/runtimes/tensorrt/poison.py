"""Finding the elements of an output that a call never wrote."""

from collections.abc import Callable, Container

import numpy as np

from trtcheck.core import Array, Finding, Guarded, show_shape
from trtcheck.judge import explain
from trtcheck.judge.norms import in_stretches

# Both are large as floats, so that an engine that adds to its output shows too.
POISONS = (0x7B, 0xF6)


def with_poison(call: Callable[[int], Guarded], partly_written: Container[str]) -> Guarded:
    """An element that equals the poison may be a true result, so it has to equal a second poison too.

    In the `partly_written` outputs such elements become zero, unless nothing else is there.
    """
    outputs, findings = call(POISONS[0])
    suspects = {name: _poisoned(value, POISONS[0]) for name, value in outputs.items() if any(in_stretches(_any, value))}
    again = call(POISONS[1])[0] if suspects else {}
    for name, mask in suspects.items():
        if again[name].shape != mask.shape:
            continue
        unwritten = np.asarray(mask & _poisoned(again[name], POISONS[1]))
        if name in partly_written and not unwritten.all():
            outputs[name][unwritten] = 0
        elif unwritten.any():
            first = np.unravel_index(int(np.argmax(unwritten)), unwritten.shape)
            summary = f"{np.count_nonzero(unwritten)} of {unwritten.size} elements still hold the poison"
            if not unwritten.all():
                summary += "; `partly_written` allows that"
            place = f"{name}{show_shape(first)} is the first{explain.where(unwritten)}"
            findings.append(Finding("unwritten", name, summary, place))
    return outputs, findings


def _any(array: Array) -> bool:
    return bool(_poisoned(array, POISONS[0]).any())


def _poisoned(array: Array, poison: int) -> Array:
    return np.asarray(array.view(f"u{array.itemsize}") == int.from_bytes(bytes([poison]) * array.itemsize, "little"))
