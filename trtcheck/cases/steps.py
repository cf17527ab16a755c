"""The cases of a rollout. Each step's sizes follow from the state that the step before has left."""

from collections.abc import Collection, Mapping

import numpy as np

from trtcheck.cases.space import Sizes, Space
from trtcheck.core import Array, Case, Shape

# A short prompt leaves the cache room to grow.
_PROMPT = 5


def first_case(space: Space, state: Collection[str], seed: int) -> Case:
    caches = {name: space.dims[name].min for name in _cache_dims(space, state)}
    wanted = {dim.name: min(dim.opt, _PROMPT) if caches else dim.opt for dim in space.free}
    shortest = _pinned(space, caches).fit(wanted)
    return _case(space, shortest if space.admits(shortest) else space.fit(wanted), seed)


def next_case(space: Space, shapes: Mapping[str, Shape], seed: int) -> Case | None:
    """For state of these shapes, with as few new tokens as possible. None if the profile does not take it."""
    held: Sizes = {}
    for name, shape in shapes.items():
        sizes = map(space.leader, space.feeds[name].sizes)
        held |= {size: given for size, given in zip(sizes, shape, strict=False) if isinstance(size, str)}
    free = _pinned(space, held).corner("min" if _cache_dims(space, shapes) else "opt")
    case = _case(space, free, seed)
    return case if space.admits(free) and shapes.items() <= space.shapes(case).items() else None


def counting_on(space: Space, state: Collection[str], inputs: Mapping[str, Array], step: int) -> dict[str, Array]:
    """The positions that no growing cache tells, as beside one of a fixed size."""
    moved = {}
    for name, feed in space.feeds.items():
        if feed.kind == "positions" and name not in state and not _cache_dims(space, state):
            count = inputs[name].shape[-1]
            later = np.broadcast_to(step * count + np.arange(count), inputs[name].shape)
            moved[name] = (later % (int(feed.range[1]) + 1) if feed.range else later).astype(inputs[name].dtype)
    return moved


def _pinned(space: Space, sizes: Sizes) -> Space:
    """One of them may itself follow from others, as a cache's length does from its mask's."""
    return space.with_dims(*(space.dims[name].limited_to([size], "") for name, size in sizes.items()))


def _case(space: Space, sizes: Sizes, seed: int) -> Case:
    """Padding that changed from step to step would hide parts of the state."""
    return space.unpadded(space.case(sizes, seed))


def _cache_dims(space: Space, state: Collection[str]) -> set[str]:
    """Those that the state has and no other input does. An empty cache of a prefill profile is one too."""

    def dims_of(names: Collection[str]) -> set[str]:
        sizes = (space.leader(size) for name in names for size in space.feeds[name].sizes)
        return {size for size in sizes if isinstance(size, str)}

    return dims_of(state) - dims_of(space.feeds.keys() - set(state))
