"""The strategy and the assertion for users' own tests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies as st

from trtcheck.cases.space import Space
from trtcheck.cases.strategies import cases
from trtcheck.cases.values import extreme_inputs, make_inputs
from trtcheck.config.settings import Settings, Target
from trtcheck.core import Array, Case, Profile, Variants, dtypes, show_shape, tensors
from trtcheck.core import precision as precisions
from trtcheck.core.errors import InputError, suggest
from trtcheck.core.precision import EnginePrecision
from trtcheck.core.text import printable
from trtcheck.execution.calibration import valid_inputs
from trtcheck.execution.reference import Reference
from trtcheck.judge.verdict import Judge

_SHOWN = 3


def inputs(profile: Profile, reference: Reference | None = None) -> st.SearchStrategy[dict[str, Array]]:
    """Valid inputs within the profile's bounds, as NumPy arrays by name.

    The `trt_profile` fixture brings what the graph and the configuration say about them. For any
    other profile, pass the `reference` whose graph should be read.
    """
    if not isinstance(profile, Profile):
        raise InputError(f"{profile!r} is no profile. Pass the trt_profile fixture or one of Engine.profiles.")
    space = profile.space
    if not isinstance(space, Space):
        source, variants = (
            (reference.source, reference.judge.variants) if reference else (None, Variants(EnginePrecision("fp32")))
        )
        target = Target("engine", Path(), settings=Settings(memory_budget_mb=float("inf")))
        space = valid_inputs(profile, source, variants, target).space

    def made(case: Case) -> _Inputs:
        arrays = _Inputs(tensors.copied(make_inputs(space, case)))
        arrays.is_ordinary = not extreme_inputs(space, case)
        return arrays

    return cases(space).map(made)


class _Inputs(dict[str, Array]):
    """Hypothesis and pytest print what a failing test has drawn, and arrays would fill the screen."""

    is_ordinary = False

    def __repr__(self) -> str:
        first = _arrays(dict(list(self.items())[:_SHOWN]))
        shown = [f"{name} {dtypes.name_of(array)}{show_shape(array.shape)}" for name, array in first.items()]
        if len(self) > _SHOWN:
            shown.append(f"and {len(self) - _SHOWN} more")
        return f"<{', '.join(shown)}>"


def assert_matches(
    outputs: Mapping[str, Any],
    expected: Reference | Mapping[str, Any],
    inputs: Mapping[str, Any] | None = None,
    *,
    precision: str | None = None,
) -> None:
    """Assert what the `accuracy` check would.

    Against a `Reference`, pass the `inputs`, and the tolerance is measured. Against arrays it comes
    from a table, by `precision` or else by the outputs' dtypes. A case that can be neither right nor
    wrong is discarded under Hypothesis, and is an error elsewhere.
    """
    __tracebackhide__ = True
    actual = _arrays(outputs)
    if isinstance(expected, Mapping):
        if precision is not None and precision not in precisions.ROUNDOFF:
            raise InputError(f"{precision!r} is no precision. {suggest(precision, precisions.ROUNDOFF)}")
        rows = (dtypes.of(value.dtype) for value in actual.values())
        seen = [precisions.DEFAULT, *(row.precision for row in rows if row and row.precision)]
        if not expected:
            raise InputError("`expected` is empty, so nothing would be checked. Pass the outputs to compare with.")
        name = precision or precisions.coarsest(seen) or precisions.DEFAULT
        verdict = Judge(Variants(EnginePrecision(name)), against="expected").compare(actual, _arrays(expected), {})
    elif inputs is None or precision is not None:
        raise InputError("With a Reference, pass the inputs too, and give the precision to the Reference itself.")
    else:
        arrays = _arrays(inputs)
        # Nothing tells how usual other values are.
        is_ordinary = isinstance(inputs, _Inputs) and inputs.is_ordinary
        verdict = expected.judge.compare(actual, expected.run(arrays), arrays, "ordinary" if is_ordinary else "extreme")
    if verdict.findings:
        lines = (f"{found.headline}: {found.summary}\n  {found.worst}".rstrip() for found in verdict.findings[:_SHOWN])
        more = [f"And {len(verdict.findings) - _SHOWN} more outputs."] if len(verdict.findings) > _SHOWN else []
        raise AssertionError(printable("\n".join([*lines, *more]).rstrip()))
    if verdict.unchecked:
        if hypothesis.currently_in_test_context():
            hypothesis.reject()
        raise InputError(f"These inputs can neither pass nor fail: {verdict.reason}. Use smaller values.")


def _arrays(given: Mapping[str, Any]) -> dict[str, Array]:
    return {name: dtypes.as_array(value) for name, value in given.items()}
