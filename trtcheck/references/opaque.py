"""What the references with no ONNX graph share: they take the engine's names, and tell of rounding by experiment."""

import contextlib
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtcheck.config.settings import Settings, file_of
from trtcheck.core import (
    DTYPES,
    Array,
    EnginePrecision,
    OutputFact,
    Profile,
    RunError,
    Signature,
    Tensors,
    counted,
    dtypes,
    nearby,
    suggest,
)
from trtcheck.core.extensions import import_code, is_function
from trtcheck.judge.tolerance import Variants
from trtcheck.references.source import ReferenceSource

# A probe moves each input by this many roundings. Times its gain, that is half of the table's tolerance, so it adds to
# the table only for a model that magnifies errors or is near a tie.
_SHAKE = 2.0
_NUMBERED = re.compile(r"output_?(\d+)")


class OpaqueReference(ReferenceSource):
    def __init__(self, path: Path, settings: Settings, like: Profile) -> None:
        super().__init__(path)
        self._like, ignored = like.signature, settings.ignored
        wanted = {name: spec for name, spec in self._like.outputs.items() if name not in ignored}
        self.signature = Signature(self._like.inputs, wanted)
        # Indices or counts among the outputs show that the model makes choices.
        chooses = not all(DTYPES[spec.dtype].is_float for spec in wanted.values())
        self.output_facts = dict.fromkeys(wanted, OutputFact(selected=chooses))

    @abstractmethod
    def compute(self, inputs: dict[str, Array]) -> Mapping[str, Any] | Sequence[Any]:
        """The inputs are its own, and their floats are float32."""

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.signature.check_names(inputs)
        given = {name: np.asarray(inputs[name]) for name in self.signature.inputs}
        own = {
            name: value.astype(np.float32 if dtypes.is_float(value) else value.dtype) for name, value in given.items()
        }
        if is_function(self.path):
            import_code(file_of(self.path))
        results = self._named(self.compute(own))
        return {name: self._converted(name, results[name]) for name in self.signature.outputs}

    def variants(self, precision: EnginePrecision) -> Variants:
        return Shaken(self, precision)

    def run_again(self, inputs: Tensors) -> Tensors:
        """Before a failure is believed."""
        return self.run(inputs)

    def _refusal(self, problem: str) -> RunError:
        return RunError(f"{nearby(self.path)} {problem}")

    def _named(self, results: Mapping[str, Any] | Sequence[Any]) -> Mapping[str, Any]:
        """By name; or else by the numbers that Torch-TensorRT gives them, or in the engine's order."""
        if isinstance(results, Mapping) and set(self.signature.outputs) <= set(results):
            return results
        names = list(self._like.outputs)
        numbers = [int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match]
        is_numbered = sorted(numbers) == list(range(len(names)))
        if isinstance(results, Mapping) and not is_numbered:
            name = next(name for name in self.signature.outputs if name not in results)
            raise self._refusal(f"gave no {name!r}. {suggest(name, map(str, results))}")
        values = list(results.values() if isinstance(results, Mapping) else results)
        if len(values) < len(names) or (len(values) > len(names) and not is_numbered):
            raise self._refusal(f"gave {counted(len(values), 'output')}. Return one for each of {', '.join(names)}.")
        return dict(zip(names, [values[number] for number in numbers] if is_numbered else values, strict=True))

    def _converted(self, name: str, value: Any) -> Array:
        """A copy, since a function may use its buffer again."""
        with contextlib.suppress(ValueError):
            array, wanted = dtypes.as_array(value), DTYPES[self.signature.outputs[name].dtype]
            if dtypes.is_float(array) or (wanted.is_float and array.dtype.kind in "biu"):
                with np.errstate(over="ignore"):
                    return array.astype(np.float32, order="C")
            if array.dtype.kind in "biu":
                return array.astype(
                    wanted.numpy if (array.astype(wanted.numpy) == array).all() else np.int64, order="C"
                )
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
        rng, size = np.random.default_rng(salt), np.float32(gain * _SHAKE * self.roundoff)

        def shaken(value: Array) -> Array:
            """Whole numbers may be a mask or a label."""
            if not dtypes.is_float(value) or ((wide := value.astype(np.float32)) == np.round(wide)).all():
                return value
            return np.asarray(wide * (1 + size * rng.standard_normal(wide.shape, np.float32)))

        with contextlib.suppress(RunError):
            return self._source.run({name: shaken(value) for name, value in inputs.items()})
        return None
