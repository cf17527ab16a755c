"""What is worked out about a profile before its first case."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtcheck import references
from trtcheck.cases.learn import LearnedSpace
from trtcheck.cases.space import RANGED
from trtcheck.config.settings import CONFIG_NAME
from trtcheck.core import (
    DTYPES,
    LoadError,
    RunError,
    Signature,
    TensorSpec,
    dtypes,
    files,
    show_shape,
)
from trtcheck.session.runner import Runner


@dataclass(frozen=True, kw_only=True)
class Setup(LearnedSpace):
    """What was worked out about a profile before its first case."""

    is_noisy: bool
    data_dependent: tuple[str, ...]
    notes: tuple[str, ...]
    not_checked: tuple[str, ...]
    why_unusable: tuple[str, ...]
    """It says why no valid input can be generated, and which setting would help."""


def set_up(runner: Runner, profile: int) -> Setup:
    valid, judge = runner.valid_inputs(profile), runner.judge(profile)
    notes, not_checked, refusals = [], [], valid.refusals
    if runner.runtime.profiles_are_guessed:
        config = runner.target.config or CONFIG_NAME
        notes.append(f"No profile is configured, so the sizes are a guess. Set `profiles` in {config}.")
        refusals = refusals if not valid.is_usable else {}
    if not any(usual.l2 for usual in judge.usual.values()) and judge.variants.problem and valid.is_usable:
        notes.append(f"Tolerances come from the table, since {judge.variants.problem}")
    narrowed = (dim for dim in valid.space.free if dim.reason == RANGED)
    not_checked += [f"other sizes than {dim}" for dim in narrowed]
    not_checked += [f"{name!r} is ignored by the configuration" for name, rule in judge.rules.items() if rule.ignore]
    return Setup(
        space=valid.space,
        refusals=refusals,
        is_usable=valid.is_usable,
        is_noisy=judge.variants.is_noisy,
        data_dependent=tuple(name for name, fact in judge.facts.items() if fact.data_dependent and not fact.random),
        notes=tuple(notes),
        not_checked=tuple(not_checked),
        why_unusable=() if valid.is_usable else why_unusable(runner, valid),
    )


def reference_signature(runner: Runner, profile: int) -> Signature | None:
    """An ONNX file is only read. Any other kind shows its outputs on one call, and None if it takes none."""
    if path := runner.target.onnx:
        return references.read_signature(path)
    assert runner.reference
    space, declared = runner.space(profile), runner.reference.signature
    if not (expected := runner.prepare(space.case(space.corner("opt"))).expected):
        return None
    outputs = {}
    for name, value in expected.items():
        own = declared.outputs[name]
        is_alike = dtypes.is_float(value) == DTYPES[own.dtype].is_float
        outputs[name] = TensorSpec(name, own.dtype if is_alike else dtypes.name_of(value), value.shape)
    return Signature(declared.inputs, outputs)


def why_unusable(runner: Runner, valid: LearnedSpace) -> tuple[str, ...]:
    """Gives the lines of a failure. Values are to blame if zeros or ones in their place get through."""
    space, reference, target = valid.space, runner.reference, runner.target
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
    varying = [dim.name for dim in space.free if dim.count > 1]
    if blamed:
        where = target.where("inputs", *blamed) if len(blamed) == 1 else target.where("inputs")
        advice = f"It takes other values in {', '.join(map(repr, blamed))}. Set `range` or `values` under {where}."
        is_length = blamed[0] in integers and inputs[blamed[0]].ndim <= 1 and not refusal(blamed, 1)
        advice += ' If it holds lengths, set kind = "length".' if is_length else ""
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
    return f"opt      {shapes}", f"The reference rejects that, and every other shape tried: {refusal()}", advice


def reference_digest(runner: Runner, path: Path) -> str | None:
    """Gives None if it cannot be read, which `signature` and `accuracy` report."""
    with contextlib.suppress(LoadError, OSError):
        return files.digest(references.files_of(path))
    return None
