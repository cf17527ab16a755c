"""The inputs that Model Optimizer calibrates on. With none it would take random ones."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

from trtcheck.cases import corners
from trtcheck.cases.samples import find_samples
from trtcheck.cli.build.old import OldEngine
from trtcheck.cli.build.recipe import Recipe
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target
from trtcheck.core import DTYPES, Tensors
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker

SAMPLES, GOLDEN, GENERATED = "your samples", "the golden's inputs", "generated inputs"
# AutoCast keeps every tensor of every call, and looks only for large values.
_MOST_CALLS = {False: 16, True: 512}
_MOST_BYTES = 1 << 30


def origin_of(target: Target, old: OldEngine) -> str:
    return SAMPLES if target.settings.samples else GOLDEN if old.golden else GENERATED


def calls_for(target: Target, recipe: Recipe, old: OldEngine, worker: Worker) -> list[Tensors]:
    most, specs = _MOST_CALLS[bool(recipe.precision.quantized)], recipe.source.signature.inputs
    if origin_of(target, old) == GOLDEN:
        stored = (values for _, values in old.cases("inputs") if values.keys() == specs.keys())
        cast = (
            {name: values[name].astype(DTYPES[spec.dtype].numpy) for name, spec in specs.items()} for values in stored
        )
        if calls := _first(cast, most):
            return calls
    # The old plan may not load, so the ONNX file stands in for it.
    stand_in = replace(target, engine=recipe.source.path, reference=recipe.source.path, is_guess=False)
    profiles = ranges([profile.bounds for profile in recipe.profiles])
    session = Session(stand_in.with_settings(profiles=profiles, reference_device="cpu"), worker)
    if target.settings.samples:
        paths = find_samples(target)[0]
        spread = paths[:: math.ceil(len(paths) / most)]
        return _first(itertools.chain.from_iterable(map(session.sample_inputs, spread)), most)
    space = session.space(0)
    cases = [*(space.case(space.corner("opt"), seed) for seed in range(1, 5)), *corners.bounds(space, 0)]
    return _first((call.inputs for call in map(session.prepare, cases) if call.reached_engine), most)


def _first(calls: Iterable[Tensors], most: int) -> list[Tensors]:
    taken: list[Tensors] = []
    total = 0
    for call in itertools.islice(calls, most):
        total += sum(value.nbytes for value in call.values())
        if taken and total > _MOST_BYTES:
            break
        taken.append(call)
    return taken
