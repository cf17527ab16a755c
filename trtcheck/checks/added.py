"""Checks from other packages: their public base, and what makes one of them run like a built-in check."""

import contextlib
import copy
import functools
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trtcheck.checks.run import BaseCheck, CheckRun
from trtcheck.checks.search import Search, try_last_failure
from trtcheck.core import DTYPES, Array, Call, RunError, TrtcheckError, Verdict, extensions, sizes_of
from trtcheck.session.comparing import Assessment
from trtcheck.session.runner import Runner
from trtcheck.session.stages import Stage, announce

Infer = Callable[[Mapping[str, Any]], dict[str, Array]]


class Check:
    """A test of each engine and profile. A package adds one as a `trtcheck.checks` entry point.

    Override `judge` to look at calls, or `run` to look at the engine as a whole.
    """

    name = ""
    """This is the entry point's name. The test is `test_<name>`."""
    needs_reference = False
    """With none, the check does not run."""
    needs_plan = False
    """It is not collected for a candidate."""
    gates_recording = False
    """An engine that fails it is refused a golden."""

    def judge(self, call: Call, infer: Infer) -> Verdict | None:
        """Is called for each case. Return nothing to pass. To fail, return `Verdict.wrong` or assert."""
        raise NotImplementedError("Override `judge` or `run`.")

    def run(self, run: CheckRun) -> None:
        """Is called for each profile. By default it puts corners, samples and generated cases to `judge`."""
        try_last_failure(run)
        Search(run).run()


class Added(BaseCheck):
    searches = True
    plain_calls = is_built_in = False

    def __init__(self, name: str, check: Check) -> None:
        self._check = check
        self.name = check.name = name
        self.needs_reference = check.needs_reference
        self.needs_plan = check.needs_plan
        self.gates_recording = check.gates_recording

    @property
    def assess(self) -> Assessment:  # type: ignore[override]
        try:
            pickle.dumps(self._check)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            advice = "Make that attribute in a module-level function with functools.cache."
            raise TrtcheckError(f"The check {self.name!r} cannot be pickled for the worker: {error}", advice) from None
        return functools.partial(_assess, self._check)

    def run(self, run: CheckRun) -> None:
        """It runs a copy, so that `judge` never leans on what `run` has set: a replay calls `judge` alone."""
        who = f"The check {self.name!r}"
        pinned = dict(run.result.counts)
        for finding in extensions.verdict_of(who, copy.copy(self._check).run, run).findings:
            run.fail(finding.headline, finding.summary, *finding.log)
        if type(self._check).judge is not Check.judge and run.result.counts == pinned:
            raise TrtcheckError(f"{who} never called its `judge`. End its `run` with `super().run(run)`.")


class _EngineFault(RunError):
    """It ends the user's function when a further call of theirs has failed."""


def _assess(check: Check, runner: Runner, call: Call) -> Call:
    signature = runner.runtime.signature
    stage = Stage(f"running the check {check.name!r}")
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
    # Generated inputs share their memory with later cases', and the bundle needs the tensors as they were.
    with contextlib.suppress(_EngineFault):
        verdict = extensions.verdict_of(f"The check {check.name!r}", check.judge, copy.deepcopy(call), infer)
    return call.with_verdict(faults[0].verdict if faults else verdict)
