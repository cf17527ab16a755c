"""References with no ONNX graph, such as a function or another engine.

They take the engine's names, and tell of rounding by experiment.
"""

import contextlib
import re
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtcheck.config.settings import Settings, file_of
from trtcheck.core import (
    DTYPES,
    HALVES,
    Arithmetic,
    Array,
    EnginePrecision,
    InputError,
    LoadError,
    OutputFact,
    Profile,
    RunError,
    Signature,
    Tensors,
    counted,
    dtypes,
    extensions,
    nearby,
    sizes_of,
    suggest,
)
from trtcheck.core.precision import from_file_name
from trtcheck.judge.tolerance import Variants
from trtcheck.references.source import ReferenceSource
from trtcheck.runtimes.protocols import Context
from trtcheck.runtimes.tensorrt.engine import EngineWithoutTorch

# A probe moves each input by this many roundings. Times its gain, that is half of the table's tolerance, so it adds to
# the table only for a model that magnifies errors or is near a tie.
_SHAKE = 2.0
_NUMBERED = re.compile(r"output_?(\d+)")
Results = Mapping[str, Any] | Sequence[Any]


class OpaqueReference(ReferenceSource):
    def __init__(self, path: Path, settings: Settings, like: Profile) -> None:
        super().__init__(path)
        outputs = like.signature.outputs
        self._engine_outputs = list(outputs)
        wanted = {name: spec for name, spec in outputs.items() if name not in settings.ignored}
        self.signature = Signature(like.signature.inputs, wanted)
        # Indices or counts among the outputs show that the model makes choices.
        chooses = not all(DTYPES[spec.dtype].is_float for spec in wanted.values())
        self.output_facts = dict.fromkeys(wanted, OutputFact(selected=chooses))

    @abstractmethod
    def compute(self, inputs: dict[str, Array]) -> Results:
        """The inputs are its own, and their floats are float32."""

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.signature.check_names(inputs)
        own = {}
        for name in self.signature.inputs:
            value = np.asarray(inputs[name])
            own[name] = value.astype(np.float32 if dtypes.is_float(value) else value.dtype)
        if extensions.is_function(self.path):
            extensions.import_code(file_of(self.path))
        results = self._named(self.compute(own))
        return {name: self._converted(name, results[name]) for name in self.signature.outputs}

    def variants(self, precision: EnginePrecision) -> Variants:
        return Shaken(self, precision)

    def run_again(self, inputs: Tensors) -> Tensors:
        """Runs it once more, before a failure is believed."""
        return self.run(inputs)

    def _refusal(self, problem: str) -> RunError:
        return RunError(f"{nearby(self.path)} {problem}")

    def _named(self, results: Results) -> Mapping[str, Any]:
        """Matches outputs by name, or else by the numbers that Torch-TensorRT gives them, or in the engine's order."""
        if isinstance(results, Mapping) and set(self.signature.outputs) <= set(results):
            return results
        names = self._engine_outputs
        numbers = [int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match]
        is_numbered = sorted(numbers) == list(range(len(names)))
        if isinstance(results, Mapping) and not is_numbered:
            name = next(name for name in self.signature.outputs if name not in results)
            raise self._refusal(f"gave no {name!r}. {suggest(name, map(str, results))}")
        values = list(results.values() if isinstance(results, Mapping) else results)
        if len(values) < len(names) or (len(values) > len(names) and not is_numbered):
            raise self._refusal(f"gave {counted(len(values), 'output')}. Return one for each of {', '.join(names)}.")
        if is_numbered:
            values = [values[number] for number in numbers]
        return dict(zip(names, values, strict=True))

    def _converted(self, name: str, value: Any) -> Array:
        """Gives a copy, since a function may use its buffer again."""
        wanted = DTYPES[self.signature.outputs[name].dtype]
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            array = dtypes.as_array(value)
            is_whole = array.dtype.kind in "biu"
            if is_whole and not wanted.is_float:
                narrowed = array.astype(wanted.numpy, order="C")
                return narrowed if (narrowed == array).all() else array.astype(np.int64, order="C")
            if is_whole or dtypes.is_float(array):
                return array.astype(np.float32, order="C")
        raise self._refusal(f"gave a {type(value).__name__} for {name!r}. Return an array or a tensor of numbers.")


class Shaken(Variants):
    """The tolerance comes from the table. Probes with slightly moved inputs show what else rounding could do."""

    tells_overflow = False

    def __init__(self, source: OpaqueReference, precision: EnginePrecision) -> None:
        super().__init__(precision)
        self._source = source

    def exact(self, inputs: Tensors) -> Tensors | None:
        with contextlib.suppress(RunError):
            return self._source.run_again(inputs)
        return None

    def probe(self, inputs: Tensors, *, salt: int, gain: float, overflow: bool = False) -> Tensors | None:
        rng = np.random.default_rng(salt)
        size = np.float32(gain * _SHAKE * self.roundoff)
        shaken = dict(inputs)
        for name, value in inputs.items():
            wide = value.astype(np.float32)
            if (wide != np.round(wide)).any():  # Whole numbers may be a mask or a label.
                shaken[name] = wide * (1 + size * rng.standard_normal(wide.shape, np.float32))
        with contextlib.suppress(RunError), contextlib.ExitStack() as stack:
            # What a function leaves to torch is rounded too.
            if isinstance(self._source, FunctionReference) and sys.modules.get("torch"):
                from trtcheck.references.torch_rounding import Rounding

                stack.enter_context(Rounding(self.precision.floats, salt=salt, gain=gain).applied())
            return self._source.run(shaken)
        return None


class FunctionReference(OpaqueReference):
    """The function takes a dict of arrays. It gives a dict or a sequence of them, or one alone."""

    runtime = "a Python function"

    def __init__(self, path: Path, settings: Settings, like: Profile, function: Any) -> None:
        super().__init__(path, settings, like)
        self._function = function

    def compute(self, inputs: dict[str, Array]) -> Results:
        with extensions.blaming(nearby(self.path), RunError):
            results = self._function(inputs)
        return results if isinstance(results, Mapping | list | tuple) else [results]


class PlanReference(OpaqueReference):
    """The reference is another engine."""

    def __init__(self, path: Path, settings: Settings, like: Profile) -> None:
        super().__init__(path, settings, like)
        # Kernels that are swapped in later would make it change from one call to the next.
        self._engine = engine = EngineWithoutTorch(
            path, plugins=settings.plugins, allow_host_code=settings.allow_host_code, kernel_specialization="none"
        )
        self._context: Context | None = None
        own, ours = engine.signature.inputs, self.signature.inputs
        if own.keys() != ours.keys():
            raise LoadError(
                f"{path} takes {', '.join(own)}, but the engine takes {', '.join(ours)}. "
                "Name a build of the same network."
            )
        self.runtime = f"another engine, on {engine.runtime}"
        edges = {DTYPES[spec.dtype].precision for spec in engine.specs.values()} & set(HALVES)
        # The tolerance has to cover the coarser of the two.
        named = filter(None, (*edges, from_file_name(path)))
        self.arithmetic = Arithmetic(precisions=engine.arithmetic().precisions.union(named))
        ranges = {}
        for name, bounds in like.bounds.items():
            every = [profile.bounds[name] for profile in engine.profiles]
            if len(every[0].min) == len(bounds.min):
                for axis in range(len(bounds.min)):
                    low, high = min(each.min[axis] for each in every), max(each.max[axis] for each in every)
                    ranges[name, axis] = range(low, high + 1)
        self.ranges = ranges

    def compute(self, inputs: dict[str, Array]) -> Results:
        engine = self._engine
        try:
            profile = engine.profile_for(sizes_of(engine.signature, inputs))
            self._context = self._context or engine.context(profile, cache="shared")
            self._context.set_profile(profile)
            return self._context.run(inputs, cast=True)
        except (InputError, RunError) as error:
            engine.gpu.require_sound()
            raise RunError(f"{nearby(self.path)}: {error.summary}", *error.details) from None

    def run_again(self, inputs: Tensors) -> Tensors:
        """Takes a fresh context, since this engine too may have a fault that depends on earlier calls."""
        context, self._context = self._context, None
        if context:
            context.close()
        return self.run(inputs)

    def close(self) -> None:
        self._engine.close()
