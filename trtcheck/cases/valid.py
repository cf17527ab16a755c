"""A profile's valid inputs: what is declared of them, and then what running the reference shows."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.derive import with_broadcasts
from trtcheck.cases.feeds import Reach, like_samples, masks_of
from trtcheck.cases.infer import infer_space, within
from trtcheck.cases.learn import LearnedSpace, learn
from trtcheck.cases.space import CONFIGURED, Feed, Sizes, Space, spell
from trtcheck.cases.values import distributions, make_inputs
from trtcheck.config.settings import Target
from trtcheck.core import DTYPES, Case, LoadError, Profile, RunError, Tensors
from trtcheck.core.arrays import is_finite
from trtcheck.judge.padding import Padding
from trtcheck.judge.tolerance import Variants
from trtcheck.references.source import Outline, ReferenceSource


class MemoryBudget:
    def __init__(self, space: Space, reference: ReferenceSource | None, megabytes: float) -> None:
        self._reference, self._megabytes = reference, megabytes
        self._always_fits = self._fits(space, space.case({dim.name: dim.max for dim in space.free}))

    def refusal(self, space: Space, case: Case) -> str | None:
        if case.sample or self._always_fits or self._fits(space, case):
            return None
        return f"it needs over the {self._megabytes:g} MB of memory_budget_mb"

    def _fits(self, space: Space, case: Case) -> bool:
        """The inputs, the outputs and the largest tensor between them count."""
        room = self._megabytes * 2**20 - space.input_bytes(case)
        if not self._reference or room < 0:
            return room >= 0
        sizes = space.resolve(dict(case.sizes))
        shape_tensors = {
            name: np.array(spell(feed.sizes, sizes), feed.dtype).reshape(feed.shape)
            for name, feed in space.feeds.items()
            if feed.kind == "shape"
        }
        return self._reference.result_bytes(space.shapes(case), shape_tensors) <= room


IsFinite = Callable[[Space, Case], bool]
_DOMAINS = ((-0.99, 0.99), (0.01, 0.99), (1.01, 100.0))
_MOST_TRIED_ALONE = 4


def with_finite_results(space: Space, is_finite: IsFinite) -> Space:
    case = space.case(corners.odd_sizes(space))
    if not is_finite(space, case):
        working = (narrowed for narrowed in _in_domains(space) if is_finite(narrowed, case))
        if (found := next(working, None)) is None:
            return space
        space = found
    for feed in space.feeds.values():
        # With a causal mask of -inf, the NaN at padding on the left spreads over the whole row.
        if feed.padding == "both" and "left" in feed.distributions[1:]:
            sizes = space.fit({name: max(size, 3) for name, size in case.sizes})
            if not is_finite(space, replace(space.case(sizes), values=((feed.name, "left"),))):
                others = tuple(name for name in feed.distributions if name != "left")
                reason = f"{feed.reason}; the reference has no finite result with padding on the left"
                space = space.with_feeds(replace(feed, padding="right", distributions=others, reason=reason))
    return space


def _in_domains(space: Space) -> Iterator[Space]:
    """As for Sqrt(1 - x * x), where the graph's domain lies behind more than a scale and a shift."""
    floats = [feed for feed in space.feeds.values() if DTYPES[feed.dtype].is_float and feed.reason != CONFIGURED]
    free = [feed for feed in floats if feed.distributions == distributions(Feed("", feed.dtype, ()))]
    for group in (*([feed] for feed in free[:_MOST_TRIED_ALONE]), *([free] if free[1:] else [])):
        for domain in _DOMAINS:
            ranged = [replace(feed, range=domain, usual=None, reason="keeps the reference finite") for feed in group]
            yield space.with_feeds(*(replace(feed, distributions=distributions(feed)) for feed in ranged))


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
        return replace(feed, distributions=tuple(name for name in feed.distributions if name != "inverted"))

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
