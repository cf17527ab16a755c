"""What is worked out about a profile before its first case."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtcheck import references
from trtcheck.cases.space import RANGED, Space
from trtcheck.config.settings import CONFIG_NAME
from trtcheck.core import DTYPES, LoadError, RunError, Signature, TensorSpec, dtypes, files, show_shape
from trtcheck.session.runner import Runner


@dataclass(frozen=True)
class Setup:
    space: Space
    refusals: dict[str, str]
    """It says why the reference rejects the profile's own min, opt or max."""
    is_noisy: bool
    data_dependent: list[str]
    notes: list[str]
    not_checked: list[str]
    why_unusable: list[str]
    """It says why no valid input can be generated, and which setting would help."""


def set_up(runner: Runner, profile: int) -> Setup:
    valid = runner.valid_inputs(profile)
    judge = runner.judge(profile)
    is_guess = runner.runtime.profiles_are_guessed
    notes = []
    if is_guess:
        config = runner.target.config or CONFIG_NAME
        notes.append(f"No profile is configured, so the sizes are a guess. Set `profiles` in {config}.")
    if not any(usual.l2 for usual in judge.usual.values()) and judge.variants.problem and valid.is_usable:
        notes.append(f"Tolerances come from the table, since {judge.variants.problem}")
    not_checked = [f"other sizes than {dim}" for dim in valid.space.free if dim.reason == RANGED]
    not_checked += [f"{name!r} is ignored by the configuration" for name, rule in judge.rules.items() if rule.ignore]
    return Setup(
        space=valid.space,
        refusals={} if is_guess and valid.is_usable else valid.refusals,
        is_noisy=judge.variants.is_noisy,
        data_dependent=[name for name, fact in judge.facts.items() if fact.data_dependent and not fact.random],
        notes=notes,
        not_checked=not_checked,
        why_unusable=[] if valid.is_usable else _why_unusable(runner, valid.space),
    )


def reference_signature(runner: Runner, profile: int) -> Signature | None:
    """Reads it from an ONNX file. Any other kind shows its outputs on one call, and gives None if it refuses that."""
    if path := runner.target.onnx:
        return references.read_signature(path)
    assert runner.reference
    space = runner.space(profile)
    declared = runner.reference.signature
    expected = runner.prepare(space.case(space.corner("opt"))).expected
    if not expected:
        return None
    outputs = {}
    for name, value in expected.items():
        own = declared.outputs[name]
        is_alike = dtypes.is_float(value) == DTYPES[own.dtype].is_float
        outputs[name] = TensorSpec(name, own.dtype if is_alike else dtypes.name_of(value), value.shape)
    return Signature(declared.inputs, outputs)


def _why_unusable(runner: Runner, space: Space) -> list[str]:
    """Gives the lines of a failure. Values are to blame if zeros or ones in their place get through."""
    reference = runner.reference
    target = runner.target
    assert reference
    inputs = runner.inputs(space.case(space.corner("opt")))

    def refusal(names: Collection[str] = (), value: int = 0) -> str:
        try:
            reference.run({**inputs, **{name: np.full_like(inputs[name], value) for name in names}})
        except RunError as error:
            return str(error)
        return ""

    names = [name for name, feed in space.feeds.items() if feed.kind != "shape"]
    integers = [name for name in names if inputs[name].dtype.kind in "iu"]
    groups = [*([name] for name in names), integers, names]
    blamed = next((group for group in groups for value in (0, 1) if group and not refusal(group, value)), None)
    varying = [dim.name for dim in space.varying]
    if blamed:
        where = target.where("inputs", *blamed) if len(blamed) == 1 else target.where("inputs")
        advice = f"It takes other values in {', '.join(map(repr, blamed))}. Set `range` or `values` under {where}."
        if blamed[0] in integers and inputs[blamed[0]].ndim <= 1 and not refusal(blamed, 1):
            advice += ' If it holds lengths, set kind = "length".'
    elif not reference.has_graph:
        advice = (
            f"Correct the reference, or say what it takes under {target.where()}, with `inputs`, `dims` or `adjust`."
        )
    elif runner.runtime.profiles_are_guessed:
        advice = f"With no profile, those sizes were a guess. Set `profiles` under {target.where()}."
    elif varying:
        advice = (
            f"Zeros and ones fare no better, so it is likely the sizes. Give a formula or `multiple_of` for "
            f"{', '.join(varying)} under {target.where('dims')}. Or give `samples` or an `adjust` function."
        )
    else:
        advice = f"Check the profile's sizes, or give `inputs`, `samples` or `adjust` under {target.where()}."
    shapes = ", ".join(f"{name} {show_shape(value.shape)}" for name, value in inputs.items())
    return [f"opt      {shapes}", f"The reference rejects that, and every other shape tried: {refusal()}", advice]


def reference_digest(runner: Runner, path: Path) -> str | None:
    """Gives None if it cannot be read, which `signature` and `accuracy` report."""
    with contextlib.suppress(LoadError, OSError):
        return files.digest(references.files_of(path))
    return None
