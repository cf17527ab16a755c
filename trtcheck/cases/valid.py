"""A profile's valid inputs: what is declared of them, and then what running the reference shows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trtcheck.cases.corners import odd_sizes
from trtcheck.cases.feeds import Reach, like_samples, masks_of
from trtcheck.cases.infer import infer_space
from trtcheck.cases.learn import LearnedSpace, learn
from trtcheck.cases.space import CONFIGURED, NAMED, Space
from trtcheck.cases.trials import Trials
from trtcheck.cases.values import UNBOUNDED, distributions, make_inputs
from trtcheck.config.settings import Target
from trtcheck.core import DTYPES, Case, Profile, RunError, Tensors, all_finite
from trtcheck.core.arrays import is_close
from trtcheck.judge.padding import Padding
from trtcheck.judge.tolerance import Variants
from trtcheck.references.source import Outline, ReferenceSource

_DOMAINS = ((-0.99, 0.99), (0.01, 0.99), (1.01, 100.0))
_MOST_TRIED_ALONE = 4
_MOST_ROWS = 512


@dataclass(frozen=True, kw_only=True)
class ValidInputs(LearnedSpace):
    trials: Trials

    def over_budget(self, case: Case) -> str | None:
        if case.sample or self.trials.fits(self.space, case):
            return None
        return f"it needs over the {self.trials.budget / 2**20:g} MB of memory_budget_mb"


def valid_inputs(
    profile: Profile,
    reference: ReferenceSource | None,
    variants: Variants,
    target: Target,
    graph: Outline | None = None,
    samples: Sequence[Tensors] = (),
) -> ValidInputs:
    """`graph` tells the inputs in the reference's place."""
    reach: Reach = "wide"
    if reference:
        graph = graph or reference.outline
        if variants.imitates_quantization:  # Beyond its calibration it clips, which a float reference cannot foretell.
            reach = "ordinary"
        elif variants.tells_overflow:
            reach = "extreme"
    declared = infer_space(profile, graph, target, reach)
    feeds = [like_samples(feed, samples) for feed in declared.feeds.values()]
    if reference and not reference.has_graph:
        # The other reading of a mask hides whole rows, and only a graph shows which outputs that leaves undefined.
        feeds = [feed.without("inverted") for feed in feeds]
    declared = declared.with_feeds(*feeds)

    source = None if target.is_piece else reference
    trials = Trials(declared, source, target.settings.memory_budget_mb)
    if not source:
        return ValidInputs(declared, {}, trials=trials)
    masks = masks_of(profile.signature, (graph or source.outline).input_facts, target.settings.inputs)
    exempt = {name for name, rule in target.settings.outputs.items() if rule.ignore or rule.non_finite}

    def is_finite(space: Space, case: Case) -> bool:
        """A case that cannot be run is given the benefit of the doubt."""
        with contextlib.suppress(RunError):
            if trials.fits(space, case):
                inputs = make_inputs(space, case)
                outputs = Padding(masks, inputs).blanked(source.run(inputs))
                return all(all_finite(outputs[name]) for name in source.signature.outputs if name not in exempt)
        return True

    learned = learn(declared, trials.refusal, source.equations)
    space = _with_finite_results(learned.space, is_finite) if learned.is_usable else learned.space
    if learned.is_usable and source.has_graph:
        space = _with_broadcasts(space, trials)
        space = replace(space, is_heavy=trials.is_heavy)
        if space.is_heavy and target.settings.independent_rows is not False:
            space = _with_batch(space, source, trials)
    return ValidInputs(space, learned.refusals, learned.is_usable, trials=trials)


def _with_finite_results(declared: Space, is_finite: Callable[[Space, Case], bool]) -> Space:
    odd = odd_sizes(declared)
    space = next((option for option in _in_domains(declared) if is_finite(option, option.case(odd))), None)
    if not space:
        return declared
    # With a causal mask of -inf, the NaN at padding on the left spreads over the whole row.
    case = space.case(space.fit({name: max(size, 3) for name, size in odd.items()}))
    for name, feed in space.feeds.items():
        has_both_sides = feed.padding == "both" and "left" in feed.distributions[1:]
        if has_both_sides and not is_finite(space, replace(case, values=((name, "left"),))):
            reason = f"{feed.reason}; the reference has no finite result with padding on the left"
            space = space.with_feeds(replace(feed.without("left"), padding="right", reason=reason))
    return space


def _in_domains(space: Space) -> Iterator[Space]:
    """Gives the space, and then narrower ones. The graph does not show a domain such as that of Sqrt(1 - x * x)."""
    yield space
    free = [feed for feed in space.feeds.values() if feed.distributions == UNBOUNDED and feed.reason != CONFIGURED]
    groups = [[feed] for feed in free[:_MOST_TRIED_ALONE]]
    if len(free) > 1:
        groups.append(free)
    for group in groups:
        for domain in _DOMAINS:
            ranged = (replace(feed, range=domain, usual=None, reason="keeps the reference finite") for feed in group)
            yield space.with_feeds(*(replace(feed, distributions=distributions(feed)) for feed in ranged))


def _with_broadcasts(space: Space, trials: Trials) -> Space:
    """Tied batches of floats may also be one row against many. A mask or an index that broadcasts is no use."""
    batched = [feed for feed in space.feeds.values() if feed.sizes]
    batches = {feed.sizes[0] for feed in batched}
    batches -= {feed.sizes[0] for feed in batched if feed.kind != "values" or not DTYPES[feed.dtype].is_float}
    small = odd_sizes(space)
    found = []
    for name, dim in space.dims.items():
        leader = dim.formula or ""
        if {name, leader} <= batches and dim.reason not in (CONFIGURED, NAMED) and small.get(leader, 0) > 1:
            for sizes in (small | {name: 1}, small | {leader: 1, name: small[leader]}):
                if all(space.dims[key].takes(size) for key, size in sizes.items()) and not trials.refusal(space, sizes):
                    found.append(sizes)
    return replace(space, broadcasts=tuple(found))


def _with_batch(space: Space, reference: ReferenceSource, trials: Trials) -> Space:
    """Names the first axis as the batch, if rows of the largest case give alone what they give there."""
    firsts = {space.leader(feed.input_shape[0]) if feed.input_shape else 1 for feed in space.feeds.values()}
    dim = next((dim for dim in space.varying if firsts == {dim.name} and dim.min == 1), None)
    case = space.case(space.corner("max"))
    if not dim or dim.max > _MOST_ROWS or space.adjust or space.broadcasts or not trials.fits(space, case):
        return space
    by_rows = replace(space, batch=dim.name)
    inputs = make_inputs(space, case)
    with contextlib.suppress(RunError):
        whole = trials.expected(space, case)
        for rows in (slice(1), slice(-1, None)):
            row = {name: value[rows] for name, value in inputs.items()}
            if {name: value.shape for name, value in row.items()} != space.shapes(by_rows.lean(case)):
                return space
            for name, alone in reference.run(row).items():
                if whole[name].shape[:1] != (dict(case.sizes)[dim.name],) or not is_close(alone, whole[name][rows]):
                    return space
        return by_rows
    return space
