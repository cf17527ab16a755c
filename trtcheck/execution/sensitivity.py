"""What a pass could have seen, for each output, and what kept it from seeing more."""

import dataclasses
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from trtcheck.core import Array, Call, Case, OutputFact, dtypes
from trtcheck.core.precision import HALVES
from trtcheck.execution.runner import Runner
from trtcheck.judge import metrics
from trtcheck.judge.detects import smallest_errors
from trtcheck.judge.verdict import Judge

WEAK = 0.05
_MEASURED_CASES = 3
_QUALITY = "With `samples` and `metrics`, `quality` measures it on its task."
_REAL_INPUTS = "Give `samples`, or the inputs' real `range`."


@dataclass(frozen=True)
class Sensitivity:
    detects: float | None = None
    """The least relative error that fails, of whichever kind. None if some kind never does."""
    is_blind: bool = True
    """No error that was tried fails."""
    never_varied: bool = False
    weakness: str = ""
    """Its cause, and what would sharpen it."""

    @property
    def is_sharp(self) -> bool:
        return self.detects is not None and self.detects <= WEAK


def measure(runner: Runner, cases: Sequence[Case]) -> dict[str, Sensitivity]:
    """On cases that have passed, the most telling first. It goes on only while an output is in doubt."""
    judge = runner.engine.judge(cases[0].profile)
    names = [name for name, rule in judge.rules.items() if not rule.ignore]
    found, tries = dict.fromkeys(names, Sensitivity()), dict.fromkeys(names, 0)
    variation = _Variation([name for name in names if not judge.facts.get(name, OutputFact()).is_constant])
    for case in cases:
        doubtful = [name for name in found if not found[name].is_sharp and tries[name] < _MEASURED_CASES]
        if not doubtful and not variation.pending:
            break
        if not (call := runner.prepare(case)).expected:
            continue
        variation.add(call)
        reruns = judge.reruns(call.inputs, call.standing, seen=call.expected)
        expected = reruns.padding.blanked(call.expected)
        for name in filter(call.expected.__contains__, doubtful):
            value = expected[name]
            if value.size and (not dtypes.is_float(value) or value.any()):
                tries[name] += 1
                if dtypes.is_float(value) and not judge.rules[name].has_tolerance:
                    reruns.make_probes()
                found[name] = _better(found[name], smallest_errors(judge, reruns, expected, name))
    for name in variation.constant:
        found[name] = dataclasses.replace(found[name], never_varied=True)
    for name, entry in found.items():
        # A shape's zeros, or an empty cache, are right by design.
        if not tries[name] and judge.facts.get(name, OutputFact()).is_constant:
            found[name] = entry = Sensitivity(0.0, is_blind=False)
        found[name] = dataclasses.replace(entry, weakness=_weakness(judge, name, entry, was_measured=bool(tries[name])))
    return found


def _better(old: Sensitivity, errors: list[float | None]) -> Sensitivity:
    sizes = [size for size in errors if size is not None]
    options = [size for size in (old.detects, max(sizes) if len(sizes) == len(errors) else None) if size is not None]
    return Sensitivity(min(options, default=None), old.is_blind and not sizes)


class _Variation:
    """Which outputs have differed between two calls whose inputs had the same shapes."""

    def __init__(self, names: Sequence[str]) -> None:
        self.pending = set(names)
        self._seen: dict[object, tuple[int, dict[str, object]]] = {}
        self._was_compared = False

    @property
    def constant(self) -> set[str]:
        return self.pending if self._was_compared else set()

    def add(self, call: Call) -> None:
        def digest(value: Array) -> int:
            return zlib.crc32(dtypes.raw_bytes(value).data)

        key = (call.case.sizes, tuple(value.shape for value in call.inputs.values()))
        given = hash(tuple(map(digest, call.inputs.values())))
        now: dict[str, object] = {
            name: (value.shape, digest(value)) for name, value in call.expected.items() if name in self.pending
        }
        before, then = self._seen.setdefault(key, (given, now))
        self._was_compared |= given != before
        self.pending -= {name for name in now if now[name] != then[name]}


def _weakness(judge: Judge, name: str, entry: Sensitivity, *, was_measured: bool) -> str:
    rule = judge.rules[name]
    if not was_measured:
        return f"the reference gave nothing but zeros, or nothing at all. {_REAL_INPUTS}"
    if entry.never_varied:
        return f"the reference gave the same for every input. {_REAL_INPUTS}"
    is_users = rule.compare not in metrics.BUILT_IN or rule.has_tolerance
    if entry.is_sharp or (is_users and not entry.is_blind):
        return ""
    if is_users:
        return "its own `atol`, `rtol` or metric lets that pass. Tighten it."
    return _cause_of_tolerance(judge, name)


def _cause_of_tolerance(judge: Judge, name: str) -> str:
    fact, variants = judge.facts.get(name, OutputFact()), judge.variants
    if fact.random:
        return "it is random. Export the model with its noise as an input."
    if variants.imitates_quantization or variants.rounds_to != variants.precision.floats:
        return f"the engine is quantized and the reference is not. {_QUALITY} Or use its quantized ONNX too."
    if variants.is_quantized:
        return f"codes that flip under rounding move it that far. {_QUALITY}"
    if fact.can_jump:
        return f"near-ties decide much of it. {_REAL_INPUTS}"
    if not judge.floors:
        return "there is no graph to round, so the tolerance comes from the table. Set `atol` and `rtol`."
    rounding = f"honest {variants.rounds_to.upper()} rounding moves it that far."
    shown = variants.precision.shown
    if variants.rounds_to in HALVES and not shown.steps and not shown.float32_nodes:
        return f"{rounding} If some nodes stay in float32, name the typed ONNX as `build_from`. {_REAL_INPUTS}"
    return f"{rounding} {_REAL_INPUTS} Or check a build with more precision too."
