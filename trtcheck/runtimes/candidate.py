"""An ONNX file in an engine's place, run by ONNX Runtime on the CPU."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from trtcheck.config.profiles import declared_profiles
from trtcheck.config.settings import ShapeRange
from trtcheck.core import (
    DTYPES,
    HALVES,
    Arithmetic,
    Array,
    LoadError,
    Profile,
    RunError,
    Signature,
    Tensors,
    dtypes,
    sizes_of,
)
from trtcheck.core.specs import pick_profile
from trtcheck.graph import definitions, rounding
from trtcheck.graph.arithmetic import arithmetic_of
from trtcheck.graph.flow import Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import names_of
from trtcheck.runtimes import ort
from trtcheck.runtimes.protocols import Cache, Context, Guarded, Inputs, Runtime


def engine_signature(flow: Flow, path: Path) -> Signature:
    """Gives the graph's tensors as an engine built from it would have them."""
    inputs, outputs = flow.signature.inputs, flow.signature.outputs
    for spec in (*inputs.values(), *outputs.values()):
        if spec.dtype not in DTYPES:
            raise LoadError(f"{path}: {spec.name!r} is {spec.dtype}. Export it as one of {dtypes.SUPPORTED}.")
    marked = {name: replace(spec, is_shape=name in names_of(flow.shape_inputs)) for name, spec in inputs.items()}
    return Signature(marked, outputs)


class Candidate(Runtime):
    library = "onnxruntime"

    def __init__(
        self,
        path: Path,
        profiles: Sequence[Mapping[str, ShapeRange]],
        where: str,
        operators: Mapping[str, str] | None = None,
    ) -> None:
        flow = definitions.load(path, operators)
        self.signature = engine_signature(flow, path)
        self.profiles, self.profiles_are_guessed = declared_profiles(self.signature, profiles, where)
        kind = "candidate"
        self._arithmetic = arithmetic_of(flow)
        # The CPU provider has no bfloat16 kernels, and computes most float16 nodes in float32.
        if self._arithmetic.precisions.intersection(HALVES):
            widen(flow.model)
            rounding.emulate_halves(flow)
            kind += ", half precision emulated"
        self.runtime = f"{ort.label(ort.CPU)} ({kind})"
        self.environment = {"candidate": self.runtime}
        self._session = ort.open_session(flow.model, path, names=list(self.signature.outputs))

    def context(self, profile: int | Profile = 0, *, settled: bool = False, cache: Cache = "none") -> CandidateContext:
        return CandidateContext(self._session, self.profiles, profile)

    def arithmetic(self) -> Arithmetic:
        return self._arithmetic

    def close(self) -> None:
        """Nothing outlives the last reference to the session."""


class CandidateContext(Context):
    def __init__(self, session: ort.Inference, profiles: Sequence[Profile], profile: int | Profile) -> None:
        self._session, self._profiles = session, profiles
        self.set_profile(profile)

    def set_profile(self, profile: int | Profile) -> None:
        self.profile = pick_profile(self._profiles, profile)

    def run(self, inputs: Inputs, *, cast: bool = False) -> dict[str, Array]:
        signature = self.profile.signature
        signature.check_names(inputs)
        arrays = {name: spec.as_array(inputs[name], cast=cast) for name, spec in signature.inputs.items()}
        self.profile.require(sizes_of(signature, arrays))
        outputs = self._session.run(arrays)
        return {name: spec.as_array(outputs[name], cast=True) for name, spec in signature.outputs.items()}

    def guarded_run(self, inputs: Tensors) -> Guarded:
        """ONNX Runtime owns a candidate's memory, so there is none to guard."""
        return self.run(inputs), []

    def capture(self, inputs: Tensors) -> NoReturn:
        raise RunError("a candidate runs on the CPU.")

    def stopwatch(self, inputs: Tensors, *, graph: bool) -> AbstractContextManager[_WallClock]:
        return nullcontext(_WallClock(lambda: self.run(inputs)))

    def close(self) -> None:
        """A candidate keeps nothing between calls."""


@dataclass
class _WallClock:
    run: Callable[[], object]
    method = "cpu"
    enqueue = 0.0

    def batch(self) -> list[float]:
        return [timeit.timeit(self.run, number=1) * 1e3]
