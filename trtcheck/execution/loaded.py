"""What is loaded for one engine. Each part is made when it is first needed, and kept."""

from __future__ import annotations

import functools
from pathlib import Path

from trtcheck import references
from trtcheck.cases.samples import read_samples
from trtcheck.compare.judge import Judge
from trtcheck.config.settings import Target
from trtcheck.core import tensors
from trtcheck.core.dtypes import Array
from trtcheck.core.precision import EnginePrecision
from trtcheck.core.protocols import Closing
from trtcheck.core.reference import ReferenceSource, Variants
from trtcheck.execution import calibration, loading, stages
from trtcheck.execution.calibration import ValidInputs
from trtcheck.worker.status import Stage, announce


class LoadedEngine(Closing):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.runtime = loading.load_runtime(target)
        self.rules = loading.output_rules(target, self.runtime)
        self._valid_inputs: dict[int, ValidInputs] = {}
        self._judges: dict[int, Judge] = {}
        self._samples: tuple[str, list[dict[str, Array]]] = ("", [])
        self._outputs = self._samples

    def close(self) -> None:
        announce(stages.UNLOADING)
        self.runtime.close()
        if self.runtime.gpu:
            self.runtime.gpu.release_cache()

    @functools.cached_property
    def reference(self) -> ReferenceSource | None:
        announce(Stage("loading the reference"))
        path = self.target.reference
        return references.kind_of(path)(path, self.target.settings.reference_device) if path else None

    @functools.cached_property
    def precision(self) -> EnginePrecision:
        return loading.precision_of(self.target, self.runtime, self.reference)

    @functools.cached_property
    def uncalibrated_judge(self) -> Judge:
        name = self.precision.name
        if not self.reference:
            return Judge(name, Variants(name), self.rules)
        return Judge(name, self.reference.variants(self.precision), self.rules, self.reference.output_facts)

    def valid_inputs(self, profile: int) -> ValidInputs:
        if profile not in self._valid_inputs:
            variants = self.uncalibrated_judge.variants
            announce(stages.REFERENCE)
            found = calibration.valid_inputs(self.runtime.profiles[profile], self.reference, variants, self.target)
            self._valid_inputs[profile] = found
        return self._valid_inputs[profile]

    def judge(self, profile: int) -> Judge:
        if profile not in self._judges:
            judge = self.uncalibrated_judge
            if self.reference and not self.target.is_piece:
                judge = calibration.calibrated(judge, self.valid_inputs(profile), self.reference)
            self._judges[profile] = judge
        return self._judges[profile]

    def samples(self, path: str) -> list[dict[str, Array]]:
        """Only the last file is kept, as for `stored_outputs`."""
        if self._samples[0] != path:
            self._samples = path, read_samples(Path(path), self.runtime.signature)
        return self._samples[1]

    def stored_outputs(self, path: str, count: int) -> list[dict[str, Array]]:
        """Of a golden or a bundle."""
        if self._outputs[0] != path:
            self._outputs = path, tensors.split(tensors.decode(Path(path).read_bytes(), Path(path)), count)
        return self._outputs[1]
