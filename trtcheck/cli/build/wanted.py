"""The ONNX file that an engine is to be built from, and the precision that the old engine had."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trtcheck.cli.build.old import OldEngine
from trtcheck.config.settings import Target
from trtcheck.config.trtexec import Command
from trtcheck.core import HALVES, QUANTIZED, Array, ConfigError, coarsest
from trtcheck.core.precision import DEFAULT, from_file_name
from trtcheck.graph import definitions, protobuf
from trtcheck.graph.arithmetic import arithmetic_of
from trtcheck.graph.flow import PRODUCTS
from trtcheck.graph.values import name_of
from trtcheck.judge.signs import Sizes, decide, half_that_fits, telling_values
from trtcheck.runtimes.candidate import engine_signature

CONVERTED = ".converted.onnx"
"""How the name ends of a file whose types `trtcheck build` has changed."""


class Source:
    def __init__(self, path: Path) -> None:
        flow = definitions.load(path)
        own = arithmetic_of(flow)
        self.path, self.signature = path, engine_signature(flow, path)
        self.nodes = list(map(name_of, flow.nodes))
        computed = {step.result for step in own.steps if step.key[0] != "output"} or own.precisions
        self.half = coarsest(set(HALVES) & computed)
        """That it computes in. Inputs that are cast to float32 at once do not count."""
        products = [step.result for step in own.steps if step.key[0] in PRODUCTS]
        self.has_only_float32_products = bool(products) and not any(products)
        self.is_converted = path.name.endswith(CONVERTED)
        self.quantized = coarsest(own.precisions & set(QUANTIZED))
        self.weight_bytes = protobuf.weight_bytes(flow.model)


_NAME, _DEFAULT_SIGN = "the file's name", "TensorRT's default, since nothing shows another"
_CONVERSIONS = {"autocast": HALVES, "quantize": QUANTIZED}


@dataclass(frozen=True, kw_only=True)
class Wanted:
    origin: str
    half: str | None = None
    quantized: str | None = None
    float32: str = DEFAULT
    is_guess: bool = False
    is_forced: bool = False
    """A flag or `convert` asks for it, and not just some node of the ONNX file."""

    @property
    def name(self) -> str:
        return self.quantized or self.half or self.float32

    def fits(self, source: Source) -> bool:
        """A conversion only lowers float32. It undoes no other type."""
        return source.half in (None, self.half) and source.quantized in (None, self.quantized)

    def within(self, source: Source) -> "Wanted":
        half, quantized = source.half or self.half, source.quantized or self.quantized
        return replace(self, half=half, quantized=quantized, origin="the ONNX file's types")

    def __str__(self) -> str:
        return " with ".join(filter(None, (self.quantized, self.half))) or self.float32


def _of(names: Collection[str], origin: str, *, is_guess: bool = False) -> Wanted:
    return Wanted(
        origin=origin,
        half=next((name for name in HALVES if name in names), None),
        quantized=next((name for name in QUANTIZED if name in names), None),
        float32="fp32" if "fp32" in names else DEFAULT,
        is_guess=is_guess,
    )


def wanted_for(target: Target, source: Source, command: Command | None, old: OldEngine) -> Wanted:
    told, convert = target.settings.precision, target.settings.build.convert
    if told and convert and told not in _CONVERSIONS[convert]:
        raise ConfigError(f"{target.where('build', 'convert')} cannot give the `precision` {told}. Correct one.")
    own, sizes = frozenset(filter(None, (source.half, source.quantized))), Sizes(old.size or 0, source.weight_bytes)
    flagged = command.stated_precisions if command else None
    # With Q/DQ nodes, --int8 only allows what the file has.
    said = (
        {command.origin: flagged - {"int8"} if source.quantized else flagged} if command and flagged is not None else {}
    )
    for name, origin in ((None if told or said else old.precision, old.origin), (from_file_name(target.engine), _NAME)):
        said |= {origin: frozenset({name})} if name else {}
    decision = decide(told, {"the ONNX file's types": own}, said, lambda: _behaviour(old), lambda: sizes)
    wanted = _of(decision.precisions, decision.sign or _DEFAULT_SIGN, is_guess=decision.is_guess)

    if convert and (wanted.is_guess or not (wanted.half if convert == "autocast" else wanted.quantized)):
        wanted = _of({_CONVERSIONS[convert][0], "" if wanted.is_guess else wanted.half or ""}, f'convert = "{convert}"')
    if wanted.is_guess and sizes.may_be_quantized:
        raise ConfigError(
            f"Nothing names its precision, and {sizes}, as an INT8 or a sparse one would. "
            f"Set `precision`, or name the build's log as `build.trtexec`, under {target.where()}."
        )
    if command and "--noTF32" in command and not told:
        origin = command.origin if wanted.name == DEFAULT else wanted.origin
        wanted = replace(wanted, float32="fp32", origin=origin)
    is_flagged = bool(command and wanted.half in command.precisions)
    return replace(wanted, is_forced=is_flagged or bool(convert))


def _behaviour(old: OldEngine) -> str:
    """From the outputs in its golden. With no error, the reference has those very values."""
    outputs: dict[str, list[Array]] = {}
    for case, values in old.cases("outputs"):
        for name, value in values.items():
            if value.dtype == np.float32 and (name not in case.scores or case.scores[name].error):
                outputs.setdefault(name, []).append(value)
    return half_that_fits(map(telling_values, outputs.values()))
