"""One engine in the worker: its runtime, its reference, and the context that is being driven."""

from __future__ import annotations

import functools
import platform
import re
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trtcheck
from trtcheck.cases.samples import read_samples
from trtcheck.cases.values import distribution_of, keep_pools_in, make_inputs
from trtcheck.compare.judge import Judge
from trtcheck.compare.tolerance import Pooled
from trtcheck.config.settings import Target
from trtcheck.core import tensors
from trtcheck.core.case import Case
from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.errors import InputError, RunError
from trtcheck.core.specs import Description, show_shape, sizes_of
from trtcheck.core.verdict import Verdict
from trtcheck.devices import monitor
from trtcheck.execution import guarded, loading
from trtcheck.execution.survey import Survey
from trtcheck.worker import messages
from trtcheck.worker.messages import Setup, Stage

if TYPE_CHECKING:
    from trtcheck.references.onnx import Reference

# No input is to blame for these, and after one of them every case would look rejected.
_GPU_TROUBLE = re.compile("illegal memory|device-side assert|out of memory|failed to allocate", re.IGNORECASE)
Prepared = tuple[dict[str, Array], Tensors, Verdict | None]


class Station:
    def __init__(self, target: Target, announce: Callable[[Stage], None]) -> None:
        self.target, self.announce = target, announce
        self.runtime = loading.load_runtime(target, lambda: announce(messages.LOADING))
        announce(messages.STARTING)
        self.gpu: Any = self.runtime.gpu
        if gpu := self.gpu:
            keep_pools_in(lambda size: gpu.pinned(size).numpy())
        self.rules = loading.output_rules(target, self.runtime)
        self.context: Any = None
        self.evidence: dict[Case, tuple[Tensors, Tensors]] = {}
        """The engine's outputs and the expected ones, of the last call that failed."""
        self.usual: dict[int, dict[str, Pooled]] = {}
        self._surveys: dict[int, Survey] = {}
        self._samples: tuple[str, list[dict[str, Array]]] = ("", [])
        self._stored = self._samples
        self._helper = futures.ThreadPoolExecutor(1)
        self._ahead: dict[Case, futures.Future[Prepared]] = {}

    def close(self) -> Any:
        self._helper.shutdown()
        self.announce(messages.UNLOADING)
        self.runtime.close()
        return self.gpu

    @functools.cached_property
    def reference(self) -> Reference | None:
        self.announce(Stage("loading the reference"))
        return loading.load_reference(self.target, self.runtime) if self.target.onnx else None

    @functools.cached_property
    def precision(self) -> tuple[str, str]:
        return loading.precision_of(self.target, self.runtime, self.reference)

    def describe(self) -> Description:
        environment = {"trtcheck": trtcheck.__version__, "python": platform.python_version()}
        environment |= {**self.runtime.environment, **(monitor.versions() if self.gpu else {})}
        return Description(
            self.runtime.runtime, self.runtime.library, self.runtime.signature, self.runtime.profiles, environment
        )

    def survey(self, profile: int) -> Survey:
        if profile not in self._surveys:
            space = loading.space_of(self.target, self.runtime.profiles[profile], self.reference)
            self.announce(messages.REFERENCE)
            self._surveys[profile] = Survey(
                space, None if self.target.is_piece else self.reference, self.target.settings.memory_budget_mb
            )
        return self._surveys[profile]

    def setup(self, profile: int) -> Setup:
        survey, reference = self.survey(profile), self.reference
        facts = reference._output_facts if reference else {}
        notes, not_checked, refusals = [], [], survey.lesson.refusals
        if self.runtime.profiles_are_guessed:
            notes.append(
                f"No profile is configured, so the sizes are a guess. Set them under {self.target.where('profiles')}."
            )
            refusals = refusals if not survey.lesson.usable else {}
        if reference and not survey.pooled and reference._problem:
            notes.append(f"Tolerances come from the table, since {reference._problem}")
        for name, rule in self.rules.items():
            if rule.ignore:
                not_checked.append(f"{name!r} is ignored by the configuration")
            elif name in facts and facts[name].random:
                not_checked.append(
                    f"{name!r} is random: only its rank, fixed sizes, finiteness and magnitude are checked"
                )
        return Setup(
            survey.space,
            *self.precision,
            reference.runtime if reference else "",
            refusals,
            survey.lesson.usable,
            tuple(name for name, fact in facts.items() if fact.data_dependent and not fact.random),
            tuple(notes),
            tuple(not_checked),
        )

    def samples(self, path: str) -> list[dict[str, Array]]:
        if self._samples[0] != path:
            self._samples = path, read_samples(Path(path), self.runtime.signature)
        return self._samples[1]

    def stored(self, path: str, count: int) -> list[dict[str, Array]]:
        """Outputs from a golden or a bundle."""
        if self._stored[0] != path:
            self._stored = path, tensors.split(tensors.decode(Path(path).read_bytes(), Path(path)), count)
        return self._stored[1]

    def inputs(self, case: Case) -> dict[str, Array]:
        if case.sample:
            return self.samples(case.sample)[case.sample_index]
        return make_inputs(self.survey(case.profile).space, case)

    def show(self, case: Case, inputs: Tensors) -> str:
        parts = []
        for name, spec in self.runtime.signature.inputs.items():
            what = "" if case.sample else distribution_of(self.survey(case.profile).space.feeds[name], case)
            what = f"= {show_shape(inputs[name].reshape(-1))}" if spec.is_shape else what
            parts.append(f"{name} {spec.dtype}{show_shape(inputs[name].shape)} {what}".rstrip())
        shifted = f", shifted by {case.offset:.3g}" if case.offset else ""
        return ", ".join(parts) + shifted + (f" ({case.label})" if case.sample and case.label else "")

    def new_context(self, profile: int, settled: bool = False) -> Any:
        """A `settled` one has from its first call the kernels that it would otherwise swap in later."""
        self.announce(messages.CREATING)
        try:
            return self.runtime.context(profile, settled=settled)
        except RunError as error:
            guarded.refusal(error, self.gpu)
            raise

    def restart(self) -> None:
        """The next call gets a context that has never run."""
        self._drop_look_ahead()
        context, self.context = self.context, None
        if context:
            self.announce(messages.CLOSING)
            context.close()

    def call(self, case: Case, inputs: Tensors, context: Any = None) -> tuple[dict[str, Array], Verdict]:
        """Run the engine, by default on the context that is being driven. The verdict is on memory and errors."""
        if context is None:
            context = self.context = self.context or self.new_context(case.profile)
        verdict = Verdict(call=self.show(case, inputs))
        self.announce(Stage("running the engine", 1, verdict.call))
        outputs: dict[str, Array] = {}
        try:
            context.set_profile(case.profile)
            outputs, verdict.findings = context.guarded_run(inputs)
        except (InputError, RunError) as error:
            finding = guarded.refusal(error, self.gpu)
            # With no reference, only the engine knows which shapes go together.
            if not self.reference and (isinstance(error, InputError) or not self.gpu):
                verdict.unchecked, verdict.reason = "rejected", str(error)
            else:
                verdict.findings = [finding]
        self.announce(messages.REFERENCE)
        verdict.shapes = {name: value.shape for name, value in outputs.items()}
        return outputs, verdict

    def prepare(self, case: Case) -> Prepared:
        """The inputs and the reference's outputs, or the verdict on a case that cannot be run."""
        self.announce(messages.REFERENCE)
        if ahead := self._ahead.pop(case, None):
            return ahead.result()
        self._drop_look_ahead()
        return self._prepare(case)

    def look_ahead(self, case: Case) -> None:
        """Start on the next case's reference, which then runs beside this case's engine."""
        if self.reference and not case.sample and case.profile in self._surveys:
            self._ahead[case] = self._helper.submit(self._prepare, case)

    def _drop_look_ahead(self) -> None:
        futures.wait(self._ahead.values())
        self._ahead.clear()

    def _prepare(self, case: Case) -> Prepared:
        if reason := self.survey(case.profile).over_budget(case):
            return {}, {}, Verdict(unchecked="over budget", reason=reason)
        inputs = self.inputs(case)
        reason = self.runtime.profiles[case.profile].refusal(sizes_of(self.runtime.signature, inputs))
        if not reason:
            try:
                return inputs, self.reference.run(inputs) if self.reference else {}, None
            except RunError as error:
                reason = str(error)
            if self.reference and "CUDA" in self.reference.runtime and _GPU_TROUBLE.search(reason):
                raise messages.Fatal("cuda_error", f'{reason} (try reference_device = "cpu")')
        return inputs, {}, Verdict(unchecked="rejected", reason=reason, call=self.show(case, inputs))

    def against_reference(
        self,
        case: Case,
        inputs: Tensors,
        outputs: Tensors,
        expected: Tensors | None = None,
        thorough: bool = False,
    ) -> Verdict:
        assert self.reference
        self.reference._judge.pooled = self.survey(case.profile).pooled
        return self.reference._verdict(outputs, inputs, expected, thorough)

    def table_judge(self, against: str) -> Judge:
        """For outputs that have only another run of the engine to be compared with."""
        facts = self.reference._output_facts if self.reference else {}
        return Judge(self.precision[0], self.rules, facts, against=against)

    def conclude(self, case: Case, called: Verdict, judged: Verdict, outputs: Tensors, expected: Tensors) -> Verdict:
        """Join the verdicts on a call and on its values. A memory fault explains the wrong values it causes."""
        blamed = {finding.tensor for finding in called.findings}
        judged.findings = called.findings + [finding for finding in judged.findings if finding.tensor not in blamed]
        judged.call = called.call
        if judged.findings:
            self.evidence = {case: (outputs, expected)}
        return judged
