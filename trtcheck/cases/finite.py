"""Rules about values that only running the reference shows: those that keep its result finite."""

import dataclasses
from collections.abc import Callable, Iterator

from trtcheck.cases import corners
from trtcheck.cases.space import CONFIGURED, Feed, Space
from trtcheck.cases.values import distributions
from trtcheck.core import DTYPES, Case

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
            if not is_finite(space, dataclasses.replace(space.case(sizes), values=((feed.name, "left"),))):
                others = tuple(name for name in feed.distributions if name != "left")
                reason = f"{feed.reason}; the reference has no finite result with padding on the left"
                space = space.with_feeds(
                    dataclasses.replace(feed, padding="right", distributions=others, reason=reason)
                )
    return space


def _in_domains(space: Space) -> Iterator[Space]:
    """As for Sqrt(1 - x * x), where the graph's domain lies behind more than a scale and a shift."""
    floats = [feed for feed in space.feeds.values() if DTYPES[feed.dtype].is_float and feed.reason != CONFIGURED]
    free = [feed for feed in floats if feed.distributions == distributions(Feed("", feed.dtype, ()))]
    for group in (*([feed] for feed in free[:_MOST_TRIED_ALONE]), *([free] if free[1:] else [])):
        for domain in _DOMAINS:
            ranged = [
                dataclasses.replace(feed, range=domain, usual=None, reason="keeps the reference finite")
                for feed in group
            ]
            yield space.with_feeds(*(dataclasses.replace(feed, distributions=distributions(feed)) for feed in ranged))
