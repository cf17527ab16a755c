"""Asking a check from another package for its verdict on a call."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trtcheck.core import DTYPES, Array, Call, extensions, sizes_of, tensors
from trtcheck.core.errors import RunError
from trtcheck.execution.runner import Runner
from trtcheck.worker.messages import Stage, announce

Infer = Callable[[Mapping[str, Any]], dict[str, Array]]


class _EngineFault(RunError):
    """Ends the user's function when a further call of theirs has failed."""


def assess(name: str, judge: Callable[[Call, Infer], object], runner: Runner, call: Call) -> Call:
    signature, stage = runner.runtime.signature, Stage(f"running the check {name!r}")
    faults: list[Call] = []

    def infer(inputs: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            raise TypeError("infer takes a dict of all inputs by name")
        signature.check_names(inputs)
        arrays = {key: np.array(inputs[key], DTYPES[spec.dtype].numpy) for key, spec in signature.inputs.items()}
        runner.runtime.profiles[call.case.profile].require(sizes_of(signature, arrays))
        further = runner.call(Call(call.case, arrays, description=call.description))
        announce(stage)
        if further.status != "ok":
            faults.append(further)
            raise _EngineFault
        return dict(further.outputs)

    if call.failed:
        return call
    announce(stage)
    # Generated inputs share their memory with later cases', and the bundle needs all three as they were.
    own = dataclasses.replace(
        call,
        inputs=tensors.copied(call.inputs),
        outputs=tensors.copied(call.outputs),
        expected=tensors.copied(call.expected),
    )
    with contextlib.suppress(_EngineFault):
        verdict = extensions.verdict_of(f"The check {name!r}", judge, own, infer)
    return call.with_verdict(faults[0].verdict if faults else verdict)
