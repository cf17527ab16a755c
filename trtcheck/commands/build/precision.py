"""The precision that an old engine had. A plan from `trtexec --fp16` does not say, but it leaves signs."""

import dataclasses
import statistics
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from trtcheck.commands.build.old import OldEngine
from trtcheck.commands.build.source import Source
from trtcheck.config.settings import Target
from trtcheck.config.trtexec import Command
from trtcheck.core import DTYPES, Array
from trtcheck.core.errors import ConfigError
from trtcheck.core.precision import DEFAULT, FLOAT16_MAX, HALVES, QUANTIZED, from_file_name
from trtcheck.core.text import size

# A plan's size over that of the float32 weights. It also holds kernels: on TensorRT-RTX an FP16 ViT with 12 MB of
# weights came to 0.78, so a small plan can hide its precision. Far below a quarter, the file is no whole plan.
_HALF_SIZE, _QUARTER_SIZE, _LEAST_SIZE = 0.85, 0.45, 0.2
_FEWEST_BYTES, _FEWEST_VALUES = 64 << 10, 12
# The tolerance is six times the rounding of TF32, and honest TF32 engines stay near that rounding.
_SUSPECT_SHARE = 0.4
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
        return dataclasses.replace(self, half=half, quantized=quantized, origin="the ONNX file's types")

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
    wanted = _named(target, source, command, old) or _from_signs(target, source, old)
    if command and "--noTF32" in command and not target.settings.precision:
        origin = command.origin if wanted.name == DEFAULT else wanted.origin
        wanted = dataclasses.replace(wanted, float32="fp32", origin=origin)
    is_flagged = bool(command and wanted.half in command.precisions)
    return dataclasses.replace(wanted, is_forced=is_flagged or bool(target.settings.build.convert))


def _named(target: Target, source: Source, command: Command | None, old: OldEngine) -> Wanted | None:
    told, convert = target.settings.precision, target.settings.build.convert
    flagged = set(command.precisions) if command else set()
    own = {name for name in (source.half, source.quantized) if name}
    if told and convert and told not in _CONVERSIONS[convert]:
        raise ConfigError(f"{target.where('build', 'convert')} cannot give the `precision` {told}. Correct one.")
    if told:
        beside = (flagged | own) & set(HALVES) if told in QUANTIZED else set()
        return _of({told, *beside}, "the configuration")
    found = _told_by_others(target, own, command, old)
    if convert and not (found and (found.half if convert == "autocast" else found.quantized)):
        return _of({_CONVERSIONS[convert][0], (found and found.half) or ""}, f'convert = "{convert}"')
    return found


def _told_by_others(target: Target, own: set[str], command: Command | None, old: OldEngine) -> Wanted | None:
    # A few flags by themselves are not the whole command, so that none lowers the precision says nothing.
    if command and (command.precisions or "--onnx" in command):
        flagged = command.precisions - {"int8"} if own & set(QUANTIZED) else command.precisions
        origin = command.origin if flagged or not own else "the ONNX file's types"
        return _of(flagged | own, origin)
    for name, origin in ((old.precision, old.origin), (from_file_name(target.engine), "the file's name")):
        if name:
            return _of({name, *own}, origin)
    return _of(own, "the ONNX file's types") if own else None


def _from_signs(target: Target, source: Source, old: OldEngine) -> Wanted:
    share = (old.size or 0) / source.weight_bytes if source.weight_bytes >= _FEWEST_BYTES else 0
    sizes = f"the old plan has {size(old.size or 0)} for {size(source.weight_bytes)} of float32 weights"
    advice = f"Set `precision`, or name the build's log as `build.trtexec`, under {target.where()}."
    if _LEAST_SIZE < share < _QUARTER_SIZE:
        raise ConfigError(f"Nothing names its precision, and {sizes}, as an INT8 or a sparse one would. {advice}")
    if half := _half_of_outputs(old):
        return _of({half}, f"the golden, whose float32 outputs all fit {half} exactly", is_guess=True)
    if _QUARTER_SIZE <= share < _HALF_SIZE:
        return _of({"fp16"}, f"its size: {sizes}", is_guess=True)
    used = [score.used for case, _ in old.cases("outputs") for score in case.scores.values()]
    if used and statistics.median(used) > _SUSPECT_SHARE:
        raise ConfigError(
            f"Nothing names its precision, and its golden has {statistics.median(used):.0%} of the error that TF32 "
            f"is allowed, as an FP16 engine would. {advice}"
        )
    return _of((), "TensorRT's default, since nothing shows another", is_guess=True)


def _half_of_outputs(old: OldEngine) -> str | None:
    """An engine whose last layer is in half precision only widens its result."""
    outputs: dict[str, list[Array]] = {}
    for case, values in old.cases("outputs"):
        for name, value in values.items():
            # With no error, the reference has those very values: a count, or a constant.
            if value.dtype == np.float32 and (name not in case.scores or case.scores[name].error):
                outputs.setdefault(name, []).append(value.reshape(-1))
    for every in (np.unique(np.concatenate(parts)) for parts in outputs.values()):
        # Whole numbers, halves and the like fit any type.
        telling = every[(np.abs(every) < FLOAT16_MAX) & (np.fmod(np.nan_to_num(every), 1 / 16) != 0)]
        for dtype in ("bfloat16", "float16") if len(telling) >= _FEWEST_VALUES else ():
            if np.array_equal(telling.astype(DTYPES[dtype].numpy).astype(np.float32), telling):
                return DTYPES[dtype].precision
    return None
