"""What the reference shows of a profile's outputs before the engine runs: their floors, and which have tokens."""

from dataclasses import replace

import numpy as np

from trtcheck.cases.corners import odd_sizes
from trtcheck.cases.valid import ValidInputs
from trtcheck.cases.values import make_inputs
from trtcheck.core import OutputFact, RunError, Tensors, dtypes, is_equal, is_finite, tensors
from trtcheck.judge.padding import other_padding
from trtcheck.judge.tolerance import pool
from trtcheck.judge.verdict import Judge
from trtcheck.references.source import ReferenceSource

_CASES, _FEW_ELEMENTS = 3, 256


def calibrated(judge: Judge, valid: ValidInputs, reference: ReferenceSource) -> Judge:
    """Gives the judge with its floors. The cases are fixed, so that no verdict depends on the seed or on others."""
    space = valid.space
    judge = _with_pooled_outputs(judge, valid, reference)
    runs: list[tuple[Tensors, Tensors | None]] = []
    of_one_shape = []
    for seed in range(8):
        sizes = (sum(exact[name].size for exact, _ in runs) for name in reference.signature.outputs)
        if seed >= _CASES and min(sizes, default=0) >= _FEW_ELEMENTS:
            break
        case = space.case(odd_sizes(space) if seed else space.corner("opt"), seed)
        if valid.over_budget(case):
            continue
        inputs = make_inputs(space, space.lean(case) if seed < _CASES else case)
        reruns = judge.reruns(inputs)
        is_suspect = reruns.exact and not judge.has_empty_rows and not (runs and is_finite(reruns.exact))
        if is_suspect and judge.all_padding(inputs).undefined:
            judge = replace(judge, has_empty_rows=True)
            reruns = judge.reruns(inputs)
        if reruns.exact:
            runs.append((reruns.exact, reruns.rounded))
            if seed:
                of_one_shape.append(reruns.exact)

    facts = dict(judge.facts)
    if not reference.has_graph:
        varying = [name for name in facts if len({outputs[name].shape for outputs in of_one_shape}) > 1]
        facts |= dict.fromkeys(varying, OutputFact(selected=True, data_dependent=True))
    usual = {}
    for name in {name for exact, _ in runs[:1] for name, value in exact.items() if dtypes.is_float(value)}:
        pairs = [(exact[name], rounded[name] if rounded else None) for exact, rounded in runs]
        usual[name] = pool(pairs, judge.variants, facts.get(name, OutputFact()))
        if usual[name].whole and not reference.has_graph:  # Whole numbers show that the model makes choices.
            facts[name] = replace(facts[name], selected=True)
    return replace(judge, facts=facts, usual=usual)


def _with_pooled_outputs(judge: Judge, valid: ValidInputs, reference: ReferenceSource) -> Judge:
    """Notes the outputs that have no place for each token, and so do not change with what lies under the padding."""
    space = valid.space
    sizes = space.fit({name: max(size, 3) for name, size in odd_sizes(space).items()})
    case = space.unpadded(space.lean(space.case(sizes)))
    if not judge.masks or valid.over_budget(case):
        return judge
    inputs = tensors.copied(make_inputs(space, case))
    for name, mask in judge.masks.items():
        np.atleast_1d(inputs[name])[..., -1:] = mask.pad
    changed, _ = other_padding(judge.masks, inputs)
    try:
        before = reference.run(inputs)
        after = reference.run(inputs | changed)
    except RunError:
        return judge
    facts = dict(judge.facts)
    for name, fact in facts.items():
        if changed and is_equal(before[name], after[name]):
            facts[name] = replace(fact, has_tokens=False)
    return replace(judge, facts=facts)
