"""The reference, the strategy and the assertion for users' own tests."""

import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import hypothesis
from hypothesis import strategies as st

from trtcheck.cases.feeds import masks_of
from trtcheck.cases.space import Space
from trtcheck.cases.strategies import cases
from trtcheck.cases.valid import valid_inputs
from trtcheck.cases.values import extreme_inputs, make_inputs
from trtcheck.config.settings import Settings, Target
from trtcheck.core import (
    ROUNDOFF,
    Array,
    Case,
    EnginePrecision,
    InputError,
    Profile,
    coarsest,
    dtypes,
    printable,
    show_shape,
    suggest,
    tensors,
)
from trtcheck.core.precision import DEFAULT
from trtcheck.judge.tolerance import Variants
from trtcheck.judge.verdict import Judge
from trtcheck.references.source import ReferenceSource


class Reference:
    """A reference is an ONNX model, run by ONNX Runtime with float16 and bfloat16 widened to float32.

    `precision` is that of the engine it will be compared with; by default the graph's own, or tf32.
    `device` is "auto", for the CUDA provider where it works, or "cpu".
    """

    def __init__(self, path: str | os.PathLike[str], *, precision: str | None = None, device: str = "auto") -> None:
        from trtcheck.references.onnx import OnnxReference

        for value, choices in ((precision or DEFAULT, ROUNDOFF), (device, ("auto", "cpu"))):
            if value not in choices:
                raise InputError(f"{value!r} is not known. {suggest(value, choices)}")
        source = OnnxReference(Path(path), Settings(reference_device=cast(Any, device)))
        name = precision or coarsest(source.arithmetic.precisions) or DEFAULT
        variants = source.variants(EnginePrecision(name, shown=source.arithmetic))
        masks = masks_of(source.signature, source.input_facts or {}, {})
        self._use(source, Judge(variants, facts=source.output_facts, masks=masks))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Gives the outputs as NumPy arrays. Those that the model has as float16 or bfloat16 are float32."""
        return self.source.run(inputs)

    def _use(self, source: ReferenceSource, judge: Judge) -> None:
        self.source = source
        self.judge = judge
        self.precision = judge.variants.precision.name
        self.path = source.path
        self.signature = source.signature
        self.runtime = source.runtime


class EngineReference(Reference):
    """It is for a fixture, whose engine has its reference and its judge already."""

    def __init__(self, source: ReferenceSource, judge: Judge) -> None:
        self._use(source, judge)


_SHOWN = 3


def inputs(profile: Profile, reference: Reference | None = None) -> st.SearchStrategy[dict[str, Array]]:
    """Draws valid inputs within the profile's bounds, as NumPy arrays by name.

    The `trt_profile` fixture brings what the graph and the configuration say about them. For any
    other profile, pass the `reference` whose graph should be read.
    """
    if not isinstance(profile, Profile):
        raise InputError(f"{profile!r} is no profile. Pass the trt_profile fixture or one of Engine.profiles.")
    space = profile.space
    if not isinstance(space, Space):
        source = reference.source if reference else None
        variants = reference.judge.variants if reference else Variants(EnginePrecision("fp32"))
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
        shown = (f"{name} {dtypes.name_of(array)}{show_shape(array.shape)}" for name, array in _arrays(self).items())
        return f"<{textwrap.shorten(', '.join(shown), 100)}>"


def assert_matches(
    outputs: Mapping[str, Any],
    expected: Reference | Mapping[str, Any],
    inputs: Mapping[str, Any] | None = None,
    *,
    precision: str | None = None,
) -> None:
    """Asserts what the `accuracy` check would.

    Against a `Reference`, pass the `inputs`, and the tolerance is measured. Against arrays it comes
    from a table, by `precision` or else by the outputs' dtypes. A case that can be neither right nor
    wrong is discarded under Hypothesis, and is an error elsewhere.
    """
    __tracebackhide__ = True
    actual = _arrays(outputs)
    if isinstance(expected, Mapping):
        if precision is not None and precision not in ROUNDOFF:
            raise InputError(f"{precision!r} is no precision. {suggest(precision, ROUNDOFF)}")
        if not expected:
            raise InputError("`expected` is empty, so nothing would be checked. Pass the outputs to compare with.")
        seen = [row.precision for value in actual.values() if (row := dtypes.of(value.dtype)) and row.precision]
        name = precision or coarsest([DEFAULT, *seen]) or DEFAULT
        verdict = Judge(Variants(EnginePrecision(name)), against="expected").compare(actual, _arrays(expected), {})
    elif inputs is None or precision is not None:
        raise InputError("With a Reference, pass the inputs too, and give the precision to the Reference itself.")
    else:
        arrays = _arrays(inputs)
        # Nothing tells how usual other values are.
        is_ordinary = isinstance(inputs, _Inputs) and inputs.is_ordinary
        verdict = expected.judge.compare(actual, expected.run(arrays), arrays, "ordinary" if is_ordinary else "extreme")
    if verdict.findings:
        lines = [f"{found.headline}: {found.summary}\n  {found.worst}".rstrip() for found in verdict.findings]
        if len(lines) > _SHOWN:
            lines[_SHOWN:] = [f"And {len(lines) - _SHOWN} more outputs."]
        raise AssertionError(printable("\n".join(lines)))
    if verdict.unchecked:
        if hypothesis.currently_in_test_context():
            hypothesis.reject()
        raise InputError(f"These inputs can neither pass nor fail: {verdict.reason}. Use smaller values.")


def _arrays(given: Mapping[str, Any]) -> dict[str, Array]:
    return {name: dtypes.as_array(value) for name, value in given.items()}
