"""The ONNX file that an engine is to be built from, and the precision that the old engine had."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from trtcheck.building.old import OldEngine
from trtcheck.config.settings import Target
from trtcheck.config.trtexec import Command
from trtcheck.core import HALVES, QUANTIZED, Array, ConfigError, coarsest, nearby
from trtcheck.core.precision import DEFAULT, from_file_name
from trtcheck.graph import definitions, protobuf
from trtcheck.graph.arithmetic import arithmetic_of
from trtcheck.graph.flow import PRODUCTS
from trtcheck.graph.values import name_of, names_of, outputs_of
from trtcheck.judge.precision import Sizes, decide, half_that_fits, telling_values
from trtcheck.runtimes.candidate import engine_signature

CONVERTED = ".converted.onnx"
"""The name of a file ends so if `trtcheck build` has changed its types."""
FILES_TYPES = "the ONNX file's types"
_CONVERSIONS = {"autocast": HALVES, "quantize": QUANTIZED}


class Source:
    def __init__(self, path: Path) -> None:
        flow = definitions.load(path)
        own = arithmetic_of(flow)
        self.path = path
        self.signature = engine_signature(flow, path)
        self.nodes = list(map(name_of, flow.nodes))
        self.tensors = names_of(outputs_of(flow.nodes))
        computed = {step.result for step in own.steps if step.key[0] != "output"} or own.precisions
        self.half = coarsest(computed.intersection(HALVES))
        """It computes in this type. Inputs that are cast to float32 at once do not count."""
        self.has_only_float32_products = {step.result for step in own.steps if step.key[0] in PRODUCTS} == {""}
        self.is_converted = path.name.endswith(CONVERTED)
        self.quantized = coarsest(own.precisions.intersection(QUANTIZED))
        self.weight_bytes = protobuf.weight_bytes(flow.model)

    def __str__(self) -> str:
        return nearby(self.path)


class Wanted:
    """Holds the precision to build in, and the sign that decided it."""

    def __init__(self, names: Collection[str | None], origin: str, *, is_guess: bool = False) -> None:
        self.half = next((name for name in HALVES if name in names), None)
        self.quantized = next((name for name in QUANTIZED if name in names), None)
        self.float32 = "fp32" if "fp32" in names else DEFAULT
        self.origin = origin
        self.is_guess = is_guess

    @property
    def name(self) -> str:
        return self.quantized or self.half or self.float32

    def fits(self, source: Source) -> bool:
        """A conversion only lowers float32. It undoes no other type."""
        return source.half in (None, self.half) and source.quantized in (None, self.quantized)

    def __str__(self) -> str:
        return f"{self.quantized} with {self.half}" if self.quantized and self.half else self.name


def wanted_for(target: Target, source: Source, command: Command, old: OldEngine) -> Wanted:
    told = target.settings.precision
    convert = target.settings.build.convert
    if told and convert and told not in _CONVERSIONS[convert]:
        raise ConfigError(f"{target.where('build', 'convert')} cannot give the `precision` {told}. Correct one.")
    flagged = command.stated_precisions
    if flagged and source.quantized:  # With Q/DQ nodes, --int8 only allows what the file has.
        flagged -= {"int8"}
    said = {command.origin: flagged}
    if not told and flagged is None and (recorded := old.precision()):
        said[old.origin] = frozenset({recorded})
    if named := from_file_name(target.engine):
        said["the file's name"] = frozenset({named})
    shown = {FILES_TYPES: frozenset(filter(None, (source.half, source.quantized)))}
    sizes = Sizes(old.size, source.weight_bytes)
    decision = decide(told, shown, said, lambda: _behaviour(old), lambda: sizes)
    origin = decision.sign or "TensorRT's default, since nothing shows another"
    wanted = Wanted(decision.precisions, origin, is_guess=decision.is_guess)

    if convert and (wanted.is_guess or decision.precisions.isdisjoint(_CONVERSIONS[convert])):
        wanted = Wanted({_CONVERSIONS[convert][0], None if wanted.is_guess else wanted.half}, f'convert = "{convert}"')
    if wanted.is_guess and sizes.may_be_quantized:
        raise ConfigError(
            f"Nothing names its precision, and {sizes}, as an INT8 or a sparse one would. "
            f"Set `precision`, or name the build's log as `build.trtexec`, under {target.where()}."
        )
    if "--noTF32" in command and not told:
        if wanted.name == DEFAULT:
            wanted.origin = command.origin
        wanted.float32 = "fp32"
    return wanted


def _behaviour(old: OldEngine) -> str:
    """Gives the half precision that its golden's outputs fit. An output with no error is the reference's own."""
    outputs: dict[str, list[Array]] = {}
    for case, values in old.cases("outputs"):
        for name, value in values.items():
            if value.dtype == np.float32 and (name not in case.scores or case.scores[name].error):
                outputs.setdefault(name, []).append(value)
    return half_that_fits(map(telling_values, outputs.values()))
