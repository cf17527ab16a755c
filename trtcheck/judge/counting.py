"""Whether an output of a case counts. The reference alone settles that: nothing here looks at the engine's."""

import math

import numpy as np

from trtcheck.core import Array, dtypes
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.judge.floats import Floor
from trtcheck.judge.norms import L2, PEAK, norms
from trtcheck.judge.output import Output
from trtcheck.judge.tolerance import L2_FACTOR, VACUOUS


def why_not(output: Output) -> str | None:
    reruns = output.reruns
    if reruns.standing == "sample":
        return None
    if not output.has_finite_reference and not output.against_exact().has_finite_reference:
        return f"the {output.against} is not finite"
    if output.fact.converted and _has_overflowed(output.expected):
        return f"an integer overflows in the {output.against}"
    if reruns.standing != "extreme" or not (rounded := reruns.rounded):
        return None
    rounding = f"honest {reruns.variants.rounds_to.upper()} rounding"
    if ranking := output.fact.ranking:
        scores, exact = rounded[ranking.scores], (reruns.exact or rounded)[ranking.scores]
        is_lost = dtypes.is_float(scores) and math.isinf(norms(scores)[0]) and math.isfinite(norms(exact)[0])
        return f"{rounding} overflows" if is_lost else None
    if output.fact.can_jump and not output.fact.random and reruns.overflow_changes(output.name):
        return f"{rounding} overflows"
    if not output.is_float:
        return None
    if math.isinf(norms(output.comparable(rounded[output.name]))[0]):
        return f"{rounding} overflows"
    if output.rule.has_tolerance or output.fact.random:
        return None
    floor = Floor(output)
    return f"{rounding} swamps it" if L2_FACTOR * floor.of_rounding()[L2] > VACUOUS * floor.scale else None


def is_beyond_float16(output: Output) -> bool:
    """Ordinary values that give such a result are extreme for this model."""
    is_half = output.reruns.variants.precision.floats == "fp16"
    return is_half and output.is_float and output.ruler.size[PEAK] > FLOAT16_MAX / 2


def _has_overflowed(expected: Array) -> bool:
    """CPUs give the lowest or the highest integer for a value that does not fit."""
    is_wide = expected.dtype.kind == "i" and expected.itemsize >= 4
    return is_wide and bool(np.isin(expected, (np.iinfo(expected.dtype).min, np.iinfo(expected.dtype).max)).any())
