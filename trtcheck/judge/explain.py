"""Words for where and how an output is wrong."""

import numpy as np

from trtcheck.core import Array, Finding, dtypes, show_shape


def gaps(actual: Array, expected: Array) -> Array:
    """Gives the distance of each element from the expected one."""
    with np.errstate(all="ignore"):
        distance = np.asarray(np.subtract(actual, expected, dtype=np.float32, casting="unsafe"))
    np.abs(distance, out=distance)
    return distance


def other_axes(array: Array, axis: int) -> tuple[int, ...]:
    return (*range(axis), *range(axis + 1, array.ndim))


def worst(name: str, actual: Array, expected: Array, wrong: Array, against: str, rank: Array | None = None) -> str:
    """Names the worst of the `wrong` elements by `rank`, or else the first, and says how many there are and where."""
    index = np.unravel_index(np.argmax(wrong if rank is None else rank), wrong.shape)
    got, wanted = actual[index], expected[index]
    if dtypes.is_float(actual):
        # It takes as many digits as tell the two apart.
        texts = [(f"{float(got):.{digits}g}", f"{float(wanted):.{digits}g}") for digits in (4, 6, 9)]
        got, wanted = next((pair for pair in texts if pair[0] != pair[1]), texts[0])
    place = show_shape(index) if index else ""
    return f"{name}{place} = {got!s}, {against} {wanted!s}; {_how_many(wrong)} out{where(wrong)}"


def _how_many(wrong: Array) -> str:
    count = np.count_nonzero(wrong)
    verb = "is" if count == 1 else "are"
    return f"{count} of {wrong.size} elements {verb}"


def where(wrong: Array) -> str:
    """Names the box that holds every wrong element, if there are several."""
    if np.count_nonzero(wrong) < 2:
        return ""
    spans = []
    for axis, length in enumerate(wrong.shape):
        first, last = np.flatnonzero(wrong.any(other_axes(wrong, axis)))[[0, -1]]
        if last - first + 1 == length:
            spans.append(":")
        else:
            spans.append(f"{first}" if first == last else f"{first}:{last + 1}")
    return ", all over the tensor" if set(spans) == {":"} else f", all within {show_shape(spans)}"


def non_finite(name: str, actual: Array, expected: Array, against: str) -> Finding | None:
    """Gives a finding if NaN and infinity are not exactly where they are expected."""
    got, wanted = actual.astype(np.float32), expected.astype(np.float32)
    for kind, word, wrong in (
        ("nan", "NaN", np.isnan(got) & ~np.isnan(wanted)),
        ("infinity", "infinite", np.isinf(got) & (got != wanted)),
        ("value", f"finite where the {against} is not", np.isfinite(got) & ~np.isfinite(wanted)),
    ):
        if wrong.any():
            return Finding(kind, name, f"{_how_many(wrong)} {word}", worst(name, got, wanted, wrong, against))
    return None
