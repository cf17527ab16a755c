"""Running one case and judging it: against the reference, or against another run of the engine."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from trtcheck.compare.norms import norms
from trtcheck.compare.tolerance import Pooled
from trtcheck.core import dtypes
from trtcheck.core.case import Case
from trtcheck.core.dtypes import Tensors
from trtcheck.core.verdict import Verdict

if TYPE_CHECKING:
    from trtcheck.execution.station import Station


def trial(station: Station, case: Case, fresh: bool, upcoming: Case | None = None) -> Verdict:
    """One more call on the context that is being driven, or the first on a `fresh` one."""
    if fresh:
        station.restart()
    inputs, expected, refused = station.prepare(case)
    if upcoming:
        station.look_ahead(upcoming)
    if refused:
        return refused
    outputs, called = station.call(case, inputs)
    if not outputs:
        return called
    if station.reference:
        return station.conclude(
            case, called, station.against_reference(case, inputs, outputs, expected), outputs, expected
        )
    with station.new_context(case.profile) as context:
        expected, first = station.call(case, inputs, context)
        again, second = station.call(case, inputs, context) if expected else (expected, first)
    if not again:
        return second
    judged = agreement(station, case, inputs, again, expected, "first call")
    if judged.findings:
        judged.findings = [dataclasses.replace(finding, kind="nondeterministic") for finding in judged.findings]
        return station.conclude(case, called, judged, again, expected)
    return station.conclude(
        case, called, agreement(station, case, inputs, outputs, expected, "fresh context"), outputs, expected
    )


def agreement(station: Station, case: Case, inputs: Tensors, outputs: Tensors, twin: Tensors, against: str) -> Verdict:
    """Whether two runs of the engine on the same inputs agree, up to rounding."""
    judge = station.table_judge(against)
    judge.pooled = _usual_sizes(station, case, twin)
    direct = judge.compare(outputs, twin)
    if not station.reference or identical(outputs, twin):
        return direct
    # The measured tolerance is sharper than the table, and knows of ties. Only it can call them different.
    measured = station.against_reference(case, inputs, outputs)
    if not measured.findings:
        return measured
    both_wrong = station.against_reference(case, inputs, twin).findings
    return direct if both_wrong else measured


def identical(first: Tensors, second: Tensors) -> bool:
    return all(
        first[name].shape == value.shape and np.array_equal(dtypes.raw_bytes(first[name]), dtypes.raw_bytes(value))
        for name, value in second.items()
    )


def _usual_sizes(station: Station, case: Case, outputs: Tensors) -> dict[str, Pooled]:
    """The largest that each output has been, which one element that cancels to nothing cannot tell."""
    seen = station.usual.setdefault(case.profile, {})
    for name, value in outputs.items():
        level = norms(value)[0] / math.sqrt(value.size) if dtypes.is_float(value) and value.size else 0.0
        if not case.values and seen.get(name, Pooled()).usual < level < math.inf:
            seen[name] = Pooled(usual=level)
    return seen
