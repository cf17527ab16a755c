"""What the reference shows of a profile's outputs before the engine runs: their floors, and which have tokens."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.valid import ValidInputs
from trtcheck.cases.values import make_inputs
from trtcheck.core import OutputFact, RunError, Tensors, dtypes, tensors
from trtcheck.core.arrays import is_equal, is_finite
from trtcheck.judge.padding import other_padding
from trtcheck.judge.tolerance import pool
from trtcheck.judge.verdict import Judge
from trtcheck.references.source import ReferenceSource

_FEW_ELEMENTS = 256


def calibrated(judge: Judge, valid: ValidInputs, reference: ReferenceSource) -> Judge:
    """It uses fixed cases, so that a verdict does not depend on the seed or on the cases before it."""
    runs: list[tuple[Tensors, Tensors | None]] = []
    odd: list[Tensors] = []
    space, judge = valid.space, _with_pooled_outputs(judge, valid, reference)
    for seed in range(8):
        sizes = (sum(exact[name].size for exact, _ in runs) for name in reference.signature.outputs)
        if seed >= 3 and min(sizes, default=0) >= _FEW_ELEMENTS:
            break
        case = space.case(corners.odd_sizes(space) if seed else space.corner("opt"), seed)
        if not valid.over_budget(case):
            inputs = make_inputs(space, case)
            reruns = judge.reruns(inputs)
            is_suspect = reruns.exact and not judge.has_empty_rows and not (runs and is_finite(reruns.exact))
            if is_suspect and judge.all_padding(inputs).undefined:
                judge = replace(judge, has_empty_rows=True)
                reruns = judge.reruns(inputs)
            if reruns.exact:
                runs.append((reruns.exact, reruns.rounded))
            if reruns.exact and seed:
                odd.append(reruns.exact)
    facts = dict(judge.facts) if reference.has_graph else _with_varying_sizes(judge.facts, odd)
    usual = {}
    for name in {name for exact, _ in runs[:1] for name, value in exact.items() if dtypes.is_float(value)}:
        pairs = [(exact[name], rounded[name] if rounded else None) for exact, rounded in runs]
        usual[name] = pool(pairs, judge.variants, facts.get(name, OutputFact()))
        if usual[name].whole and not reference.has_graph:  # Whole numbers show that the model makes choices.
            facts[name] = replace(facts[name], selected=True)
    return replace(judge, facts=facts, usual=usual)


def _with_pooled_outputs(judge: Judge, valid: ValidInputs, reference: ReferenceSource) -> Judge:
    """An output with a place for each token changes with what lies under the padding. Class scores do not."""
    space = valid.space
    sizes = space.fit({name: max(size, 3) for name, size in corners.odd_sizes(space).items()})
    case = space.unpadded(space.case(sizes))
    if not judge.masks or valid.over_budget(case):
        return judge
    inputs = tensors.copied(make_inputs(space, case))
    for name, mask in judge.masks.items():
        np.atleast_1d(inputs[name])[..., -1:] = mask.pad
    changed, _ = other_padding(judge.masks, inputs)
    with contextlib.suppress(RunError):
        before, after = (reference.run(given) for given in (inputs, {**inputs, **changed}))
        pooled = [name for name in judge.facts if changed and is_equal(before[name], after[name])]
        facts = {name: replace(judge.facts[name], has_tokens=False) for name in pooled}
        return replace(judge, facts={**judge.facts, **facts})
    return judge


def _with_varying_sizes(facts: Mapping[str, OutputFact], results: Sequence[Tensors]) -> dict[str, OutputFact]:
    """With no graph to tell, a shape depends on the data if it has differed between inputs of one shape."""
    varying = (name for name in facts if len({outputs[name].shape for outputs in results}) > 1)
    return {**facts, **{name: OutputFact(selected=True, data_dependent=True) for name in varying}}
