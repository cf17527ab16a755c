"""What the reference can tell about a profile before the engine runs: its valid inputs and its floors."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.budget import MemoryBudget
from trtcheck.cases.derive import with_broadcasts
from trtcheck.cases.feeds import Reach, like_samples, masks_of
from trtcheck.cases.finite import with_finite_results
from trtcheck.cases.infer import infer_space, within
from trtcheck.cases.learn import LearnedSpace, learn
from trtcheck.cases.space import Feed, Sizes, Space
from trtcheck.cases.values import make_inputs
from trtcheck.config.settings import Target
from trtcheck.core import Case, OutputFact, Profile, ReferenceSource, Shape, Tensors, Variants, dtypes, tensors
from trtcheck.core.errors import LoadError, RunError
from trtcheck.core.reference import Outline
from trtcheck.judge.norms import is_equal, is_finite
from trtcheck.judge.padding import Padding, other_padding
from trtcheck.judge.tolerance import pool
from trtcheck.judge.verdict import Judge

_FEW_ELEMENTS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidInputs(LearnedSpace):
    budget: MemoryBudget

    def over_budget(self, case: Case) -> str | None:
        return self.budget.refusal(self.space, case)


def valid_inputs(
    profile: Profile,
    reference: ReferenceSource | None,
    variants: Variants,
    target: Target,
    graph: Outline | None = None,
    samples: Sequence[Tensors] = (),
) -> ValidInputs:
    """`graph` tells the inputs in the reference's place."""
    reach: Reach = "extreme" if reference and variants.tells_overflow else "wide"
    # Beyond its calibration a quantized engine clips, which a float reference cannot foretell.
    if reference and variants.imitates_quantization:
        reach = "ordinary"
    graph = graph or (reference.outline if reference else None)
    declared = _inferred(profile, graph, target, reach)
    declared = declared.with_feeds(*(like_samples(feed, samples) for feed in declared.feeds.values()))
    if reference and not reference.has_graph:
        declared = _with_likely_masks(declared)
    source = None if target.is_piece else reference
    budget = MemoryBudget(declared, source, target.settings.memory_budget_mb)
    if not source:
        return ValidInputs(declared, {}, budget=budget)

    def refusal(space: Space, sizes: Sizes) -> str | None:
        try:
            if not budget.refusal(space, space.case(sizes)):
                source.run(make_inputs(space, space.case(sizes)))
        except RunError as error:
            return str(error)
        return None

    def stays_finite(space: Space, case: Case) -> bool:
        """Or there is no telling."""
        with contextlib.suppress(RunError):
            if not budget.refusal(space, case):
                inputs = make_inputs(space, case)
                outputs = Padding(masks, inputs).blanked(source.run(inputs))
                return is_finite({name: outputs[name] for name in judged})
        return True

    masks = masks_of(profile.signature, graph.input_facts if graph else None, target.settings.inputs)
    rules = target.settings.outputs
    judged = [
        name
        for name in source.signature.outputs
        if not (name in rules and (rules[name].ignore or rules[name].non_finite))
    ]
    learned = learn(declared, refusal, source.equations)
    space = with_finite_results(learned.space, stays_finite) if learned.is_usable else learned.space
    if learned.is_usable and source.has_graph:
        space = with_broadcasts(space, lambda space, sizes: not refusal(space, sizes))
    return ValidInputs(space, learned.refusals, learned.is_usable, budget=budget)


def _with_likely_masks(space: Space) -> Space:
    """The other reading of a mask hides whole rows, and only a graph shows which outputs that leaves undefined."""

    def likely(feed: Feed) -> Feed:
        return dataclasses.replace(feed, distributions=tuple(name for name in feed.distributions if name != "inverted"))

    return space.with_feeds(*map(likely, space.feeds.values()))


def _inferred(profile: Profile, outline: Outline | None, target: Target, reach: Reach) -> Space:
    if not outline:
        return infer_space(profile, target, reach=reach)
    if set(outline.signature.inputs) != set(profile.bounds):
        raise LoadError(
            f"{target.reference} takes {', '.join(outline.signature.inputs)}, but the engine takes "
            f"{', '.join(profile.bounds)}. Name the ONNX file that the engine was built from."
        )
    # With no names for the axes, those that have the same bounds are tied.
    is_named = any(any(spec.dim_names) for spec in outline.signature.inputs.values())
    graph = outline.signature if is_named or outline.is_of_a_graph else None
    space = infer_space(profile, target, graph=graph, facts=outline.input_facts, reach=reach)
    return within(space, outline.ranges)


def calibrated(judge: Judge, valid: ValidInputs, reference: ReferenceSource) -> Judge:
    """On fixed cases, so that a verdict does not depend on the seed or on the cases before it."""
    runs: list[tuple[Tensors, Tensors | None]] = []
    shapes: list[dict[str, Shape]] = []
    space, judge = valid.space, _with_pooled_outputs(judge, valid, reference)
    for seed in range(8):
        sizes = (sum(exact[name].size for exact, _ in runs) for name in reference.signature.outputs)
        if seed >= 3 and min(sizes, default=0) >= _FEW_ELEMENTS:
            break
        case = space.case(corners.odd_sizes(space) if seed else space.corner("opt"), seed)
        if not valid.over_budget(case):
            inputs = make_inputs(space, case)
            reruns = judge.reruns(inputs)
            is_suspect = reruns.exact and not judge.has_blind_queries and not (runs and is_finite(reruns.exact))
            if is_suspect and judge.all_padding(inputs).blind:
                judge = dataclasses.replace(judge, has_blind_queries=True)
                reruns = judge.reruns(inputs)
            if reruns.exact:
                runs.append((reruns.exact, reruns.rounded))
                shapes += [{name: value.shape for name, value in reruns.exact.items()}] if seed else []
    facts = dict(judge.facts) if reference.has_graph else _with_varying_sizes(judge.facts, shapes)
    usual = {}
    for name, value in runs[0][0].items() if runs else ():
        if dtypes.is_float(value):
            pairs = [(exact[name], rounded[name] if rounded else None) for exact, rounded in runs]
            usual[name] = pool(pairs, judge.variants, facts.get(name, OutputFact()))
            if usual[name].whole and not reference.has_graph:  # Whole numbers show that the model makes choices.
                facts[name] = dataclasses.replace(facts[name], selected=True)
    return dataclasses.replace(judge, facts=facts, usual=usual)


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
        facts = {name: dataclasses.replace(judge.facts[name], has_tokens=False) for name in pooled}
        return dataclasses.replace(judge, facts={**judge.facts, **facts})
    return judge


def _with_varying_sizes(
    facts: Mapping[str, OutputFact], shapes: Sequence[Mapping[str, Shape]]
) -> dict[str, OutputFact]:
    """With no graph to tell, a shape depends on the data if it has differed between inputs of one shape."""
    varying = (name for name in facts if len({call[name] for call in shapes}) > 1)
    return {**facts, **{name: OutputFact(selected=True, data_dependent=True) for name in varying}}
