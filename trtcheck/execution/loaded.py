"""What is loaded for one engine. Each part is made when it is first needed, and kept."""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from trtcheck import references
from trtcheck.cases.feeds import masks_of
from trtcheck.cases.samples import SampleReader, find_samples
from trtcheck.config.settings import Target
from trtcheck.core import Array, Closing, ReferenceSource, Tensors, Variants, tensors
from trtcheck.core.errors import ConfigError, LoadError
from trtcheck.core.precision import EnginePrecision
from trtcheck.core.reference import Outline
from trtcheck.execution import calibration, loading, stages
from trtcheck.execution.calibration import ValidInputs
from trtcheck.judge.precision import Decision
from trtcheck.judge.verdict import Judge
from trtcheck.worker.messages import STARTING, announce

if TYPE_CHECKING:
    from trtcheck.graph.blocks import Blocks

_FEW_SAMPLES = 16


class LoadedEngine(Closing):
    def __init__(self, target: Target, *, with_torch: bool = False) -> None:
        self.target = target
        self.runtime = loading.load_runtime(target, with_torch=with_torch)
        self.rules = loading.output_rules(target, self.runtime)
        self.valid_inputs, self.judge = functools.cache(self._valid_inputs), functools.cache(self._judge)
        reader = SampleReader(
            self.runtime.signature, self.runtime.profiles, lambda: self.outline.signature if self.outline else None
        )
        # These files can be large, so only the last of each kind is kept.
        self.samples = functools.lru_cache(1)(lambda path: reader.read_stored(Path(path)))
        self.own_samples = functools.lru_cache(1)(lambda path: reader.read_own(Path(path), target.settings))
        self.stored_outputs = functools.lru_cache(1)(_read_outputs)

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
        own, path = self.reference.outline if self.reference else None, self.target.graph
        if path and not (self.reference and self.reference.has_graph):
            from trtcheck.references.onnx import read_outline

            with contextlib.suppress(LoadError):  # `signature` reports a file that is damaged, or has other inputs.
                graph = read_outline(path, self.target.settings.operators)
                if graph.signature.inputs.keys() == self.runtime.signature.inputs.keys():
                    return dataclasses.replace(graph, ranges=own.ranges if own else {})
        return own

    @functools.cached_property
    def blocks(self) -> "Blocks":
        from trtcheck.graph.blocks import Blocks

        announce(STARTING)
        return Blocks(self.target.sources)

    @functools.cached_property
    def evidence(self) -> loading.Evidence:
        return loading.Evidence(self.target, self.runtime, self.reference)

    @functools.cached_property
    def decision(self) -> Decision:
        return self.evidence.decision(self.target.behaviour or "")

    @functools.cached_property
    def precision(self) -> EnginePrecision:
        return self.evidence.precision(self.decision)

    @property
    def is_to_be_observed(self) -> bool:
        """Whether only running it can tell its precision."""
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
        """`accuracy` reads them all, and says what is wrong with one."""
        with contextlib.suppress(ConfigError):
            paths = find_samples(self.target)[0]
            spread = paths[:: math.ceil(len(paths) / _FEW_SAMPLES) or 1]
            return [sample.inputs for path in spread for sample in self.own_samples(str(path))[:_FEW_SAMPLES]]
        return []

    def _valid_inputs(self, profile: int) -> ValidInputs:
        # They come before the engine has run. Only whether it is quantized matters, which running it does not tell.
        variants, samples = self._variants(self.evidence.precision(self.evidence.decision("fp16"))), self._some_samples
        announce(stages.REFERENCE)
        return calibration.valid_inputs(
            self.runtime.profiles[profile], self.reference, variants, self.target, self.outline, samples
        )

    def _judge(self, profile: int) -> Judge:
        if not self.reference or self.target.is_piece:
            return self.uncalibrated_judge
        return calibration.calibrated(self.uncalibrated_judge, self.valid_inputs(profile), self.reference)


def _read_outputs(path: Path) -> defaultdict[int, dict[str, Array]]:
    return defaultdict(dict, enumerate(tensors.split(tensors.decode(path.read_bytes(), path))))
