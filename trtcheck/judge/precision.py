"""The precision of an engine, for tests and for `build`. It is known by evidence, and never by the size of an error."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from trtcheck.core import DTYPES, HALVES, QUANTIZED, Array, coarsest, size

CONFIGURATION = "the configuration"
# These are a plan's size over that of the float32 weights. It also holds kernels: on TensorRT-RTX an FP16 ViT with
# 12 MB of weights came to 0.78, so a small plan can hide its precision. Far below a quarter, the file is no whole plan.
_HALF_SIZE = 0.85
_QUARTER_SIZE = 0.45
_LEAST_SIZE = 0.2
_FEWEST_BYTES = 64 << 10
ENOUGH_VALUES = 8  # So many float16 values all fit bfloat16 once in 16 million times.


@dataclass(frozen=True)
class Sizes:
    plan: int = 0
    weights: int = 0
    """These are the bytes of the ONNX file's weights."""

    @property
    def share(self) -> float:
        return self.plan / self.weights if self.weights >= _FEWEST_BYTES else 0.0

    @property
    def may_be_quantized(self) -> bool:
        return _LEAST_SIZE < self.share < _QUARTER_SIZE

    def __str__(self) -> str:
        return f"the plan has {size(self.plan)} for {size(self.weights)} of float32 weights"


@dataclass(frozen=True)
class Decision:
    precisions: frozenset[str] = frozenset()
    """It is empty if nothing shows a reduced one."""
    sign: str = ""
    """It names the sign that decided, for people to read."""
    is_guess: bool = False


def decide(
    told: str | None,
    shown: Mapping[str, frozenset[str]],
    said: Mapping[str, Collection[str] | None],
    behaviour: Callable[[], str],
    sizes: Callable[[], Sizes],
) -> Decision:
    """Goes through the signs in the order of docs/tolerances.md.

    `shown` has the types in the engine and its graphs, which all count. Of `said`, only the first that speaks does.
    """
    speaker = next((sign for sign, names in said.items() if names is not None), None)
    signs = {speaker: frozenset(said[speaker] or ()), **shown} if speaker else shown
    found = frozenset().union(*signs.values())
    if told:
        beside = found.intersection(HALVES) if told in QUANTIZED else ()
        return Decision(frozenset({told, *beside}), CONFIGURATION)
    if found:
        return Decision(found, next(sign for sign, names in signs.items() if coarsest(found) in names))
    if speaker:
        return Decision(sign=speaker)
    if half := behaviour():
        return Decision(frozenset({half}), f"its float32 outputs, which show only the digits of {half}", is_guess=True)
    measured = sizes()
    if _QUARTER_SIZE <= measured.share < _HALF_SIZE:
        return Decision(frozenset({"fp16"}), f"its size: {measured}", is_guess=True)
    return Decision(is_guess=True)


def telling_values(parts: Iterable[Array]) -> Array:
    """Gives the distinct values of one float32 output, but for the small whole numbers that fit any type."""
    values = np.unique(np.concatenate([part.reshape(-1)[:4096] for part in parts]))
    values = values[np.isfinite(values)]
    return np.asarray(values[(values != np.round(values)) | (np.abs(values) > 256)])


def half_that_fits(outputs: Iterable[Array]) -> str:
    """Takes the telling values of each output. A last layer in half precision only widens its result."""
    for values in outputs:
        for row in (DTYPES["bfloat16"], DTYPES["float16"]):
            with np.errstate(over="ignore"):
                if len(values) >= ENOUGH_VALUES and np.array_equal(values.astype(row.numpy).astype(np.float32), values):
                    return str(row.precision)
    return ""
