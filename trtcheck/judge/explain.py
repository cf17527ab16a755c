"""Words for where and how an output is wrong."""

from typing import Any

import numpy as np

from trtcheck.core import Array, Finding, dtypes, show_shape


def gaps(actual: Array, expected: Array) -> Array:
    """The distance of each element from the expected one."""
    with np.errstate(all="ignore"):
        distance = np.asarray(np.subtract(actual, expected, dtype=np.float32, casting="unsafe"))
        np.abs(distance, out=distance)
    return distance


def worst(name: str, actual: Array, expected: Array, wrong: Array, against: str, rank: Array | None = None) -> str:
    """The worst of the `wrong` elements by `rank` (else the first), how many there are, and where."""
    order = wrong if rank is None else rank
    index = np.unravel_index(int(np.argmax(order)), wrong.shape)
    got, wanted = _apart(actual[index], expected[index])
    count = int(np.count_nonzero(wrong))
    return (
        f"{name}{show_shape(index) if index else ''} = {got}, {against} {wanted}; "
        f"{count} of {wrong.size} elements {'is' if count == 1 else 'are'} out{where(wrong)}"
    )


def _apart(first: Any, second: Any) -> tuple[str, str]:
    """Both values, with enough digits to tell them apart."""
    if not dtypes.is_float(np.asarray(first)):
        return str(first), str(second)
    texts = [(f"{float(first):.{digits}g}", f"{float(second):.{digits}g}") for digits in (4, 6, 9)]
    return next((pair for pair in texts if pair[0] != pair[1]), texts[0])


def where(wrong: Array) -> str:
    """The box that holds every wrong element, if it is smaller than the tensor."""
    if np.count_nonzero(wrong) < 2:
        return ""
    spans = []
    for axis, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        first, last = int(hit[0]), int(hit[-1])
        spans.append(":" if last - first + 1 == length else str(first) if first == last else f"{first}:{last + 1}")
    return ", all over the tensor" if set(spans) == {":"} else f", all within {show_shape(spans)}"


def non_finite(name: str, actual: Array, expected: Array, against: str) -> Finding | None:
    """A finding if NaN and infinity are not exactly where they are expected."""
    got, wanted = actual.astype(np.float32), expected.astype(np.float32)
    for kind, word, wrong in (
        ("nan", "NaN", np.isnan(got) & ~np.isnan(wanted)),
        ("infinity", "infinite", np.isinf(got) & (got != wanted)),
        ("value", f"finite where the {against} is not", np.isfinite(got) & ~np.isfinite(wanted)),
    ):
        if count := int(np.count_nonzero(wrong)):
            summary = f"{count} of {got.size} elements {'is' if count == 1 else 'are'} {word}"
            return Finding(kind, name, summary, worst(name, got, wanted, np.asarray(wrong), against))
    return None
