"""The inputs that Model Optimizer calibrates on. With none it would take random ones."""

import dataclasses
import itertools
import math
from collections.abc import Iterable

from trtcheck.cases import corners
from trtcheck.cases.samples import find_samples
from trtcheck.commands.build.old import OldEngine
from trtcheck.commands.build.recipe import Recipe
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target
from trtcheck.core import DTYPES, Tensors
from trtcheck.execution.runner import Runner
from trtcheck.harness.engine_worker import EngineWorker

SAMPLES, GOLDEN, GENERATED = "your samples", "the golden's inputs", "generated inputs"
# AutoCast keeps every tensor of every call, and looks only for large values.
_MOST_CALLS = {False: 16, True: 512}
_MOST_BYTES = 1 << 30


def origin_of(target: Target, old: OldEngine) -> str:
    return SAMPLES if target.settings.samples else GOLDEN if old.golden else GENERATED


def calls_for(target: Target, recipe: Recipe, old: OldEngine, worker: EngineWorker) -> list[Tensors]:
    most, specs = _MOST_CALLS[bool(recipe.precision.quantized)], recipe.source.signature.inputs
    if origin_of(target, old) == GOLDEN:
        stored = (values for _, values in old.cases("inputs") if values.keys() == specs.keys())
        cast = (
            {name: values[name].astype(DTYPES[spec.dtype].numpy) for name, spec in specs.items()} for values in stored
        )
        if calls := _first(cast, most):
            return calls
    # The old plan may not load, so the ONNX file stands in for it.
    profiles = ranges([profile.bounds for profile in recipe.profiles])
    settings = dataclasses.replace(target.settings, profiles=profiles, reference_device="cpu")
    source = recipe.source.path
    return worker.call(dataclasses.replace(target, engine=source, reference=source, settings=settings), _made, most)


def _made(runner: Runner, most: int) -> list[Tensors]:
    engine = runner.engine
    if engine.target.settings.samples:
        paths = find_samples(engine.target)[0]
        spread = paths[:: math.ceil(len(paths) / most)]
        return _first((sample.inputs for path in spread for sample in engine.own_samples(str(path))), most)
    space = engine.valid_inputs(0).space
    cases = [*(space.case(space.corner("opt"), seed) for seed in range(1, 5)), *corners.bounds(space, 0)]
    return _first((call.inputs for call in map(runner.prepare, cases) if call.reached_engine), most)


def _first(calls: Iterable[Tensors], most: int) -> list[Tensors]:
    taken: list[Tensors] = []
    total = 0
    for call in itertools.islice(calls, most):
        total += sum(value.nbytes for value in call.values())
        if taken and total > _MOST_BYTES:
            break
        taken.append(call)
    return taken
