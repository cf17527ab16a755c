"""What is loaded for one engine. Each part is made when it is first needed, and kept."""

import contextlib
import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtcheck import references
from trtcheck.cases.feeds import masks_of
from trtcheck.cases.infer import check_tensor_names
from trtcheck.cases.samples import SampleReader, find_samples
from trtcheck.cases.space import Space
from trtcheck.cases.valid import ValidInputs, valid_inputs
from trtcheck.config.settings import OutputRule, Target
from trtcheck.core import Closing, ConfigError, EnginePrecision, LoadError, Tensors, tensors
from trtcheck.core.errors import UnfitError
from trtcheck.judge.metrics import metric_named
from trtcheck.judge.signatures import differences
from trtcheck.judge.tolerance import Variants
from trtcheck.judge.verdict import Judge
from trtcheck.references.source import Outline, ReferenceSource
from trtcheck.runtimes.protocols import Runtime
from trtcheck.session import calibration, stages
from trtcheck.session.pairing import Evidence
from trtcheck.session.stages import announce

if TYPE_CHECKING:
    from trtcheck.graph.blocks import Blocks

_FEW_SAMPLES = 16


class LoadedEngine(Closing):
    def __init__(self, target: Target, *, with_torch: bool = False) -> None:
        self.target = target
        self.runtime = load_runtime(target, with_torch=with_torch)
        self.rules = _output_rules(target, self.runtime)
        self.valid_inputs = functools.cache(self._valid_inputs)
        self.judge = functools.cache(self._judge)
        reader = SampleReader(
            self.runtime.signature, self.runtime.profiles, lambda: self.outline.signature if self.outline else None
        )
        # These files can be large, so only the last of each kind is kept.
        self.samples = functools.lru_cache(1)(lambda path: reader.read_stored(Path(path)))
        self.own_samples = functools.lru_cache(1)(lambda path: reader.read_own(Path(path), target.settings))
        self.stored_outputs = functools.lru_cache(1)(
            lambda path: tensors.split(tensors.decode(path.read_bytes(), path))
        )

    def close(self) -> None:
        announce(stages.UNLOADING)
        if reference := vars(self).get("reference"):
            reference.close()
        self.runtime.close()
        if self.runtime.gpu:
            self.runtime.gpu.release_cache()

    @functools.cached_property
    def reference(self) -> ReferenceSource | None:
        announce(stages.LOADING_REFERENCE)
        path = self.target.reference
        return references.load(path, self.target.settings, self.runtime.profiles) if path else None

    @functools.cached_property
    def outline(self) -> Outline | None:
        """Gives what the reference says of the inputs. If it has no graph, an ONNX file beside it may say more."""
        own = self.reference.outline if self.reference else None
        path = self.target.graph
        if path and not (self.reference and self.reference.has_graph):
            from trtcheck.references.onnx import read_outline

            with contextlib.suppress(LoadError):  # `signature` reports a file that is damaged, or has other inputs.
                graph = read_outline(path, self.target.settings.operators)
                if graph.signature.inputs.keys() == self.runtime.signature.inputs.keys():
                    return replace(graph, ranges=own.ranges if own else {})
        return own

    def load_reference(self) -> None:
        self.reference  # noqa: B018

    def disagreement(self) -> str:
        """Says where a guessed reference does not fit. A build may change dtypes, so those do not count."""
        assert self.target.reference
        try:
            graph = references.read_signature(self.target.reference)
        except LoadError as error:
            return error.summary
        for profile in self.runtime.profiles:
            for difference in differences(profile, graph, self.target.settings, dtypes=False):
                return difference
        return ""

    def sample_inputs(self, path: Path) -> list[Tensors]:
        """Gives all that one sample holds, or nothing if it is left unread since it fits no profile."""
        with contextlib.suppress(UnfitError):
            return [sample.inputs for sample in self.own_samples(str(path))]
        return []

    def space(self, profile: int) -> Space:
        return self.valid_inputs(profile).space

    @functools.cached_property
    def blocks(self) -> "Blocks":
        from trtcheck.graph.blocks import Blocks

        announce(stages.STARTING)
        return Blocks(self.target.sources)

    @functools.cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.target, self.runtime, self.reference)

    @functools.cached_property
    def precision(self) -> EnginePrecision:
        return self.evidence.precision(self.target.behaviour or "")

    @property
    def is_to_be_observed(self) -> bool:
        """Tells whether only running it can tell its precision."""
        return self.target.behaviour is None and self.evidence.decision("fp16").is_guess

    @functools.cached_property
    def uncalibrated_judge(self) -> Judge:
        facts = self.outline.input_facts if self.outline else None
        masks = masks_of(self.runtime.signature, facts, self.target.settings.inputs)
        outputs = self.reference.output_facts if self.reference else {}
        cap = self.target.settings.max_tolerance
        return Judge(self._variants(self.precision), self.rules, outputs, max_tolerance=cap, masks=masks)

    def _variants(self, precision: EnginePrecision) -> Variants:
        return self.reference.variants(precision) if self.reference else Variants(precision)

    @functools.cached_property
    def _some_samples(self) -> list[Tensors]:
        with contextlib.suppress(ConfigError):  # `accuracy` reads them all, and says what is wrong with one.
            paths = find_samples(self.target)[0]
            spread = paths[:: math.ceil(len(paths) / _FEW_SAMPLES) or 1]
            return [inputs for path in spread for inputs in self.sample_inputs(path)[:_FEW_SAMPLES]]
        return []

    def _valid_inputs(self, profile: int) -> ValidInputs:
        # They come before the engine has run. Only whether it is quantized matters, which running it does not tell.
        variants = self._variants(self.evidence.precision("fp16"))
        samples = self._some_samples
        announce(stages.REFERENCE)
        return valid_inputs(
            self.runtime.profiles[profile], self.reference, variants, self.target, self.outline, samples
        )

    def _judge(self, profile: int) -> Judge:
        if not self.reference or self.target.is_piece:
            return self.uncalibrated_judge
        return calibration.calibrated(self.uncalibrated_judge, self.valid_inputs(profile), self.reference)


def load_runtime(target: Target, *, with_torch: bool = False) -> Runtime:
    """Loads the engine or the candidate. Its libraries are imported first, since that is not the engine's time."""
    target.require_trust()
    settings = target.settings
    runtime: Runtime
    if target.is_candidate:
        from trtcheck.runtimes.candidate import Candidate

        announce(stages.LOADING)
        runtime = Candidate(target.engine, settings.profiles, target.where("profiles"), settings.operators)
    else:
        from trtcheck.runtimes.tensorrt.engine import Engine, EngineWithoutTorch, warm_up

        warm_up()
        announce(stages.LOADING)
        runtime = (Engine if with_torch else EngineWithoutTorch)(
            target.engine,
            plugins=settings.plugins,
            allow_host_code=settings.allow_host_code,
            kernel_specialization=settings.kernel_specialization,
            partly_written=[name for name, rule in settings.outputs.items() if rule.partly_written],
            modified=[name for name, rule in settings.inputs.items() if rule.modified],
        )
    announce(stages.STARTING)
    check_tensor_names(target, runtime.signature)
    return runtime


def _output_rules(target: Target, runtime: Runtime) -> dict[str, OutputRule]:
    rules = {name: target.settings.outputs.get(name, OutputRule()) for name in runtime.signature.outputs}
    for name, rule in rules.items():
        try:
            metric_named(rule.compare)
        except ConfigError as error:
            raise ConfigError(f"{target.where('outputs', name, 'compare')}: {error}") from None
    # NaN and infinity on the way in may come out anywhere.
    if any(rule.non_finite for rule in target.settings.inputs.values()):
        return {name: replace(rule, non_finite=True) for name, rule in rules.items()}
    return rules
