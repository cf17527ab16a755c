"""Calling a loaded engine: a case's inputs, contexts, and the guarded call. It compares nothing."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtcheck.cases.samples import find_samples
from trtcheck.cases.values import distribution_of, extreme_inputs, keep_pools_in, make_inputs
from trtcheck.config.settings import Target
from trtcheck.core import Array, Cache, Call, Case, Closing, Context, Guarded, Tensors, Verdict, show_shape, sizes_of
from trtcheck.core.case import Standing
from trtcheck.core.errors import InputError, RunError
from trtcheck.execution import stages
from trtcheck.execution.loaded import LoadedEngine
from trtcheck.judge.tolerance import Usual
from trtcheck.worker.messages import Stage, announce

# A cold context that is made ahead holds its scratch memory until `sequence` comes, so a large one is not.
_SPARE_BYTES = 256 << 20


class Runner(Closing):
    """What the worker holds between requests, and the first argument of each function that is sent to it."""

    def __init__(self, target: Target) -> None:
        self.engine = LoadedEngine(target)
        self.runtime = self.engine.runtime
        if gpu := self.runtime.gpu:
            keep_pools_in(gpu.pinned)
        self.usual_sizes: dict[int, dict[str, Usual]] = {}
        """By profile, how large each output has been."""
        self.ongoing: Iterator[Any] | None = None
        """Work that goes on from one request to the next."""
        self._context: Context | None = None
        self._spares: dict[Cache, Context] = {}
        self._helper = futures.ThreadPoolExecutor(1)
        self._ahead: dict[Case, futures.Future[Call]] = {}

    def close(self) -> None:
        self._helper.shutdown()
        self.engine.close()

    @functools.cached_property
    def sample_files(self) -> tuple[list[Path], list[Path]]:
        """The samples, and the files in their folders that are none."""
        return find_samples(self.engine.target)

    def inputs(self, case: Case) -> dict[str, Array]:
        if case.sample:
            if case.standing:
                return self.engine.samples(case.sample)[case.sample_index]
            return self.engine.own_samples(case.sample)[case.sample_index].inputs
        return make_inputs(self.engine.valid_inputs(case.profile).space, case)

    def prepare(self, case: Case) -> Call:
        """With its inputs and the reference's outputs, or with the verdict that it cannot be run."""
        announce(stages.REFERENCE)
        if ahead := self._ahead.pop(case, None):
            return ahead.result()
        self._drop_look_ahead()
        return self._prepare(case)

    def prepare_inputs(self, case: Case) -> Call:
        """The same without the reference."""
        if not case.sample and (reason := self.engine.valid_inputs(case.profile).over_budget(case)):
            return Call(case, verdict=Verdict(unchecked="over budget", reason=reason))
        inputs = self.inputs(case)
        call = Call(case, inputs, description=self._describe(case, inputs), standing=self._standing(case))
        if reason := self.runtime.profiles[case.profile].refusal(sizes_of(self.runtime.signature, inputs)):
            return call.with_verdict(Verdict(unchecked="rejected", reason=reason))
        return call

    def with_expected(self, call: Call) -> Call:
        if not (reference := self.engine.reference) or not call.reached_engine:
            return call
        try:
            return dataclasses.replace(call, expected=reference.run(call.inputs))
        except RunError as error:
            return call.with_verdict(Verdict(unchecked="rejected", reason=str(error)))

    def look_ahead(self, case: Case) -> None:
        """Start on the next case's reference, which then runs beside this case's engine."""
        if self.engine.reference and self.engine.reference.has_graph and not case.sample:
            self.engine.valid_inputs(case.profile)
            self._ahead[case] = self._helper.submit(self._prepare, case)

    def empty_cache(self) -> None:
        """The next warm context starts from an empty cache, as in a new process."""
        self.restart()
        self._drop_warm_spare()
        self.runtime.empty_cache()

    @contextmanager
    def creating_ahead(self, profile: int, *, cold_too: bool) -> Iterator[Callable[[], bool]]:
        """Meanwhile make the contexts that will be asked for. If that fails, asking for one shows why.

        Gives a function that tells whether they are there yet.
        """
        self.restart()
        is_small = (self.runtime.device_memory(profile) or 0) <= _SPARE_BYTES
        caches: list[Cache] = ["shared", "none"] if cold_too and is_small else ["shared"]
        creations = {cache: self._helper.submit(self.runtime.context, profile, cache=cache) for cache in caches}
        try:
            yield creations[caches[-1]].done
        finally:
            announce(stages.CREATING)
            self._spares = {cache: made.result() for cache, made in creations.items() if not made.exception()}

    def new_context(self, case: Case, *, settled: bool = False, cache: Cache = "shared") -> Context:
        announce(stages.CREATING)
        cache = "none" if case.cold else cache
        if not settled and cache in self._spares and self._spares[cache].profile.index == case.profile:
            return self._spares.pop(cache)
        self._drop_warm_spare()
        try:
            return self.runtime.context(case.profile, settled=settled, cache=cache)
        except RunError as error:
            stages.refusal(error, self.runtime.gpu)
            raise

    def restart(self) -> None:
        """The next call that names no context gets one that has never run."""
        self._drop_look_ahead()
        context, self._context = self._context, None
        if context:
            announce(stages.CLOSING)
            context.close()

    def call(self, prepared: Call, context: Context | None = None) -> Call:
        """With the engine's outputs, and a verdict on memory and errors. One that cannot be run comes back as it is."""
        if not prepared.reached_engine:
            return prepared
        if context is None:
            context = self._context = self._context or self.new_context(prepared.case)
        announce(Stage("running the engine", 1, prepared.description))
        try:
            context.set_profile(prepared.case.profile)
            call = answered(prepared, context.guarded_run(prepared.inputs))
        except (InputError, RunError) as error:
            call = self.refused(prepared, error)
            # With no reference, only the engine knows which shapes go together.
            if not self.engine.target.reference and (isinstance(error, InputError) or not self.runtime.gpu):
                call = call.with_verdict(Verdict(unchecked="rejected", reason=str(error)))
        announce(stages.REFERENCE)
        return call

    def refused(self, prepared: Call, error: InputError | RunError) -> Call:
        return answered(prepared, ({}, [stages.refusal(error, self.runtime.gpu)]))

    def _drop_warm_spare(self) -> None:
        if spare := self._spares.pop("shared", None):
            spare.close()

    def _drop_look_ahead(self) -> None:
        futures.wait(self._ahead.values())
        self._ahead.clear()

    def _prepare(self, case: Case) -> Call:
        return self.with_expected(self.prepare_inputs(case))

    def _standing(self, case: Case) -> Standing:
        if case.sample:
            return case.standing or "sample"
        return "extreme" if extreme_inputs(self.engine.valid_inputs(case.profile).space, case) else "ordinary"

    def _describe(self, case: Case, inputs: Tensors) -> str:
        feeds = {} if case.sample else self.engine.valid_inputs(case.profile).space.feeds
        parts = []
        for name, spec in self.runtime.signature.inputs.items():
            what = distribution_of(feeds[name], case) if feeds else ""
            what = f"= {show_shape(inputs[name].reshape(-1))}" if spec.is_shape else what
            parts.append(f"{name} {spec.dtype}{show_shape(inputs[name].shape)} {what}".rstrip())
        shifted = f", shifted by {case.offset:.3g}" if case.offset else ""
        return ", ".join(parts) + shifted + (f" ({case.label})" if case.sample and case.label else "")


def answered(prepared: Call, answer: Guarded) -> Call:
    outputs, findings = answer
    shapes = {name: value.shape for name, value in outputs.items()}
    return dataclasses.replace(prepared, outputs=outputs, shapes=shapes, verdict=Verdict(findings))
