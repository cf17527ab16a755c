"""Calling a loaded engine: a case's inputs, contexts, and the guarded call. It compares nothing."""

import contextlib
import functools
import platform
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtcheck.cases.corners import odd_sizes
from trtcheck.cases.rows import rows_of, stacked
from trtcheck.cases.values import distribution_of, extreme_inputs, keep_pools_in, make_inputs
from trtcheck.config.settings import Known, Target
from trtcheck.core import (
    DTYPES,
    Array,
    Call,
    Case,
    InputError,
    PlanFacts,
    Profile,
    RunError,
    Signature,
    Tensors,
    TrtcheckError,
    Verdict,
    __version__,
    dtypes,
    is_equal,
    show_shape,
    sizes_of,
    tensors,
    tightest,
)
from trtcheck.core.errors import UnfitError
from trtcheck.judge.precision import ENOUGH_VALUES, half_that_fits, telling_values
from trtcheck.judge.tolerance import Usual
from trtcheck.runtimes.device import monitor
from trtcheck.runtimes.protocols import Cache, Context, Guarded
from trtcheck.session import stages
from trtcheck.session.loaded import LoadedEngine
from trtcheck.session.pairing import Pairing
from trtcheck.session.stages import Stage, announce


@dataclass(frozen=True)
class Description:
    """Holds what loading an engine tells about it."""

    runtime: str
    library: str
    signature: Signature
    profiles: tuple[Profile, ...]
    environment: Mapping[str, str]
    """It has the versions of the libraries, and the GPU."""
    has_cache: bool
    """Its contexts can be warm or cold."""
    plan: PlanFacts | None
    device_memory: tuple[int | None, ...]
    """By profile, these are the bytes of scratch memory that a context needs."""


# A cold context that is made ahead holds its scratch memory until `sequence` comes, so a large one is not.
_SPARE_BYTES = 256 << 20


class Runner(LoadedEngine):
    """Calls the engine. The worker holds one between requests."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if gpu := self.runtime.gpu:
            keep_pools_in(gpu.pinned)
        self.usual_sizes: dict[int, dict[str, Usual]] = {}
        """It says for each profile how large each output has been."""
        self.signature = self.runtime.signature
        self.known: Mapping[int, Known] = {}
        self.has_shown: set[int] = set()
        """These `known` entries have excused a call."""
        self.ongoing: Iterator[Any] | None = None
        """This work goes on from one request to the next."""
        self._context: Context | None = None
        self._spares: dict[Cache, Context] = {}
        self._helper = futures.ThreadPoolExecutor(1)
        self._ahead: dict[Case, futures.Future[Call]] = {}

    def close(self) -> None:
        self._helper.shutdown()
        super().close()

    def describe(self) -> Description:
        runtime = self.runtime
        environment = {"trtcheck": __version__, "python": platform.python_version(), **runtime.environment}
        return Description(
            runtime=runtime.runtime,
            library=runtime.library,
            signature=runtime.signature,
            profiles=runtime.profiles,
            environment=environment | (monitor.versions() if runtime.gpu else {}),
            has_cache=runtime.has_cache,
            plan=runtime.facts,
            device_memory=tuple(runtime.device_memory(profile.index) for profile in runtime.profiles),
        )

    def observe(self) -> str:
        """Settles the precision. Gives the half precision that a few calls show, if nothing else tells it."""
        if self.is_to_be_observed:
            behaviour = ""
            with contextlib.suppress(TrtcheckError):  # The checks meet it again, and report it.
                behaviour = self._observed_half()
            self.restart()
            self.target = replace(self.target, behaviour=behaviour)
        return self.target.behaviour or ""

    def pairing(self) -> Pairing:
        return Pairing(self.target, self.precision, self.reference.runtime if self.reference else "")

    def cases_in(self, path: Path, name: str, profile: int) -> tuple[list[Case], list[str]]:
        """Gives the cases of one sample that fit the profile, and a line for each that fits none."""
        announce(Stage(f"reading {name}"[:200]))
        profiles = self.runtime.profiles
        try:
            stored = self.own_samples(str(path))
        except UnfitError as error:
            return [], [str(error)]
        cases, unfit = [], []
        for index, sample in enumerate(stored):
            sizes = sizes_of(self.signature, sample.inputs)
            which = f", case {index + 1}" if stored[1:] else ""
            try:
                tightest(profiles, sizes)
            except UnfitError as error:
                unfit.append(f"{path}{which}: {error}")
            if not profiles[profile].refusal(sizes):
                cases.append(Case(profile, sample=str(path), sample_index=index, label=name + which))
        return cases, unfit

    def inputs(self, case: Case) -> Tensors:
        if case.is_users_sample:
            return self.own_samples(case.sample)[case.sample_index].inputs
        if case.sample:
            return self.samples(case.sample)[case.sample_index]
        return make_inputs(self.space(case.profile), case)

    def prepare(self, case: Case) -> Call:
        """Gives the call with its inputs and the reference's outputs, or with the reason why it cannot be run."""
        announce(stages.REFERENCE)
        if ahead := self._ahead.pop(case, None):
            return ahead.result()
        self._drop_look_ahead()
        return self._prepare(case)

    def prepare_inputs(self, case: Case) -> Call:
        """Does the same without the reference."""
        if not case.sample and (reason := self.valid_inputs(case.profile).over_budget(case)):
            return Call(case).not_run("over budget", reason)
        inputs = self.inputs(case)
        if case.sample:
            category = case.category or "sample"
        else:
            category = "extreme" if extreme_inputs(self.space(case.profile), case) else "ordinary"
        call = Call(case, inputs, description=self._describe(case, inputs), category=category)
        if reason := self.runtime.profiles[case.profile].refusal(sizes_of(self.runtime.signature, inputs)):
            return call.not_run("rejected", reason)
        return call

    def with_expected(self, call: Call) -> Call:
        if not self.reference or not call.reached_engine:
            return call
        try:
            return replace(call, expected=self.reference.run(call.inputs))
        except RunError as error:
            return call.not_run("rejected", str(error))

    def look_ahead(self, case: Case) -> None:
        """Starts on the next case's reference, which then runs beside this case's engine."""
        if self.reference and self.reference.has_graph and not case.sample:
            self.valid_inputs(case.profile)
            self._ahead[case] = self._helper.submit(self._prepare, case)

    def empty_cache(self) -> None:
        """Lets the next warm context start from an empty cache, as in a new process."""
        self.restart()
        self._drop_warm_spare()
        self.runtime.empty_cache()

    def start_ahead(self, profile: int, cold_too: bool) -> None:
        """Makes the first contexts while the reference calibrates, since each takes seconds to compile.

        If one cannot be made, asking for it shows why.
        """
        self.restart()
        is_small = (self.runtime.device_memory(profile) or 0) <= _SPARE_BYTES
        caches: list[Cache] = ["shared", "none"] if cold_too and is_small else ["shared"]
        creations = {cache: self._helper.submit(self.runtime.context, profile, cache=cache) for cache in caches}
        try:
            space = self.space(profile)
            if not self.is_to_be_observed:
                variants = self.judge(profile).variants
                if not creations[caches[-1]].done() and variants.is_quick:
                    variants.probe(self.inputs(space.case(space.corner("min"))), salt=0, gain=1)  # This loads it.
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
        """Gives the next call that names no context one that has never run."""
        self._drop_look_ahead()
        context, self._context = self._context, None
        if context:
            announce(stages.CLOSING)
            context.close()

    def call(self, prepared: Call, context: Context | None = None) -> Call:
        """Adds the engine's outputs, and a verdict on memory and errors. A call that cannot be run stays as it is."""
        if not prepared.reached_engine:
            return prepared
        if context is None:
            context = self._context = self._context or self.new_context(prepared.case)

        def run(inputs: Tensors) -> Guarded:
            context.set_profile(prepared.case.profile)
            return context.guarded_run(inputs)

        announce(Stage("running the engine", 1, prepared.description))
        call = self.answer(prepared, run)
        announce(stages.REFERENCE)
        return call

    def answer(self, prepared: Call, run: Callable[[Tensors], Guarded]) -> Call:
        """Does the same as `call` with another way to run the engine."""
        try:
            outputs, findings = run(prepared.inputs)
        except (InputError, RunError) as error:
            outputs = {}
            findings = [stages.refusal(error, self.runtime.gpu)]
            # With no reference, only the engine knows which shapes go together.
            if not self.target.reference and (isinstance(error, InputError) or not self.runtime.gpu):
                return prepared.not_run("rejected", str(error))
        shapes = {name: value.shape for name, value in outputs.items()}
        return replace(prepared, outputs=outputs, shapes=shapes, verdict=Verdict(findings))

    def _observed_half(self) -> str:
        """Gives the half precision whose low bits the engine drops from its outputs, or else from its inputs."""
        outputs: dict[str, list[Array]] = {}
        space = self.space(0)
        for seed in range(2 * ENOUGH_VALUES):
            call = self.call(self.prepare(space.case(odd_sizes(space) if seed else space.corner("min"), seed)))
            for name, value in call.outputs.items():
                # What the reference gives too, such as the rows of a table, says nothing of the arithmetic.
                if value.dtype == np.float32 and not np.array_equal(value, call.expected.get(name, ())):
                    outputs.setdefault(name, []).append(value.copy())
            is_enough = all(len(telling_values(parts)) >= ENOUGH_VALUES for parts in outputs.values())
            if is_enough and (outputs or seed):
                break
        if half := half_that_fits(map(telling_values, outputs.values())):
            return half
        # Only BF16 can be told by the inputs, since a product in TF32 keeps as many of their bits as one in FP16.
        return "bf16" if outputs and call.status == "ok" and call.expected and self._ignores_low_bits(call) else ""

    def _ignores_low_bits(self, call: Call) -> bool:
        """Tells whether rounding the inputs to BF16 moves the reference and not the engine, which does read them."""
        floats = {name: value for name, value in call.inputs.items() if value.dtype == np.float32}
        outputs = tensors.copied(call.outputs)  # The next call may use their memory.

        def changed(change: Callable[[Array], Array]) -> Call:
            inputs = {**call.inputs, **{name: np.asarray(change(value), np.float32) for name, value in floats.items()}}
            return self.call(self.with_expected(replace(call, inputs=inputs, outputs={})))

        def has_moved(before: Tensors, after: Tensors) -> bool:
            return any(not is_equal(before[name], value) for name, value in after.items() if dtypes.is_float(value))

        rounded = changed(lambda value: value.astype(DTYPES["bfloat16"].numpy))
        if rounded.status != "ok" or has_moved(outputs, rounded.outputs):
            return False
        return has_moved(call.expected, rounded.expected) and has_moved(outputs, changed(lambda x: x / 2).outputs)

    def _drop_warm_spare(self) -> None:
        if spare := self._spares.pop("shared", None):
            spare.close()

    def _drop_look_ahead(self) -> None:
        futures.wait(self._ahead.values())
        self._ahead.clear()

    def _prepare(self, case: Case) -> Call:
        call = self.prepare_inputs(case)
        if case.sample or not call.reached_engine or not self.space(case.profile).is_heavy:
            return self.with_expected(call)
        valid = self.valid_inputs(case.profile)
        try:
            expected = stacked(functools.partial(valid.trials.expected, valid.space), rows_of(valid.space, case))
        except RunError as error:
            return call.not_run("rejected", str(error))
        return replace(call, expected=expected)

    def _describe(self, case: Case, inputs: Tensors) -> str:
        parts = []
        for name, spec in self.runtime.signature.inputs.items():
            part = f"{name} {spec.dtype}{show_shape(inputs[name].shape)}"
            if spec.is_shape:
                part += f" = {show_shape(inputs[name].reshape(-1))}"
            elif not case.sample:
                part += f" {distribution_of(self.space(case.profile).feeds[name], case)}"
            parts.append(part.rstrip())
        if case.offset:
            parts.append(f"shifted by {case.offset:.3g}")
        text = ", ".join(parts)
        return f"{text} ({case.label})" if case.sample and case.label else text
