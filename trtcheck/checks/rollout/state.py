"""The state of a rollout: which outputs feed which inputs, and the cases that take them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from trtcheck.cases.space import Sizes, Space
from trtcheck.core import DTYPES, Array, Call, Case, ConfigError, Signature, Tensors, TensorSpec, suggest
from trtcheck.core.facts import snake_case
from trtcheck.session import stages
from trtcheck.session.runner import Runner
from trtcheck.session.stages import announce

# A short prompt leaves the cache room to grow.
_PROMPT = 5
_DIRECTIONS = {"past", "present", "prev", "previous", "next", "new", "old", "updated", "in", "out", "input", "output"}
_STATEFUL = {"past", "present", "prev", "previous", "state", "states", "cache", "memory", "mems", "h", "c", "cell"}


def pairs_of(state: Mapping[str, str], signature: Signature, where: str) -> dict[str, str]:
    """Gives the output that feeds each input. A `*` stands for the same text on both sides."""
    pairs: dict[str, str] = {}
    for pattern, source in state.items():
        regex = re.escape(pattern).replace(r"\*", "(.*)", 1)
        matches = [match for name in signature.inputs if (match := re.fullmatch(regex, name))]
        if not matches:
            raise ConfigError(f"{where} has no input {pattern!r}. {suggest(pattern, signature.inputs)}")
        for match in matches:
            name = match[0]
            output = pairs[name] = source.replace("*", match[1], 1) if match.groups() else source
            if output not in signature.outputs:
                raise ConfigError(f"{where} has no output {output!r}. {suggest(output, signature.outputs)}")
            if not _can_feed(signature.outputs[output], signature.inputs[name]):
                types = f"{output!r} is {signature.outputs[output]}, and {name!r} is {signature.inputs[name]}"
                raise ConfigError(f"{where}: {types}. Name the output that has the next call's state.")
    return pairs


def suggested(signature: Signature) -> dict[str, str]:
    """Gives the output that seems to feed each input, going by their names."""
    pairs = {}
    for name, spec in signature.inputs.items():
        twins = [
            other
            for other, given in signature.outputs.items()
            if _stem(other) == _stem(name) and _can_feed(given, spec)
        ]
        if len(twins) == 1 and (_STATEFUL & set(_words(name)) or {"next", "new"} & set(_words(twins[0]))):
            pairs[name] = twins[0]
    return pairs


def _words(name: str) -> list[str]:
    """`h0` and `hn`, or `state` and `stateN`, are one tensor before and after a call."""
    spaced = re.sub(r"^(h|c|state)_?[0nN]$", r"\1", name).replace("key_values", "")
    return re.findall(r"[a-z]+|\d+", snake_case(spaced))


def _stem(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _DIRECTIONS]


def _can_feed(output: TensorSpec, given: TensorSpec) -> bool:
    if DTYPES[output.dtype].is_float != DTYPES[given.dtype].is_float:
        return False
    if output.shape is None or given.shape is None:
        return True
    sizes = zip(output.shape, given.shape, strict=False)
    return len(output.shape) == len(given.shape) and all(min(pair) < 0 or pair[0] == pair[1] for pair in sizes)


def first_case(space: Space, state: Collection[str], seed: int) -> Case:
    caches = {name: space.dims[name].min for name in _cache_dims(space, state)}
    wanted = {dim.name: min(dim.opt, _PROMPT) if caches else dim.opt for dim in space.free}
    shortest = _pinned(space, caches).fit(wanted)
    # Padding that changed from step to step would hide parts of the state.
    return space.unpadded(space.case(shortest if space.admits(shortest) else space.fit(wanted), seed))


def next_case(runner: Runner, last: Case, state: Tensors) -> Case | None:
    """Gives the case with the fewest new tokens that takes this state, or None if no profile has one.

    It stays on the profile if it can, and otherwise moves on, as a decoder does after its prefill.
    """
    shapes = {name: value.shape for name, value in state.items()}
    for profile in sorted(runner.runtime.profiles, key=lambda profile: profile.index != last.profile):
        if profile.refusal(shapes):
            continue
        space = runner.space(profile.index)
        held: Sizes = {}
        for name, shape in shapes.items():
            sizes = map(space.leader, space.feeds[name].sizes)
            held |= {size: given for size, given in zip(sizes, shape, strict=False) if isinstance(size, str)}
        free = _pinned(space, held).corner("min" if _cache_dims(space, state) else "opt")
        case = space.unpadded(space.case(free, last.seed + 1))
        if space.admits(free) and shapes.items() <= space.shapes(case).items():
            return case
    return None


def initial_state(runner: Runner, case: Case, names: Collection[str]) -> dict[str, Array]:
    """Gives zeros, as a program does, unless the input's values are known or no other input would move it."""
    feeds = runner.space(case.profile).feeds
    inputs = runner.inputs(case)
    state = {name: inputs[name] for name in names}
    for name in names:
        feed = feeds[name]
        if len(names) < len(feeds) and feed.kind == "values" and not (feed.range or feed.values):
            state[name] = np.zeros_like(state[name])
    return state


def prepare_step(runner: Runner, case: Case, state: Tensors, earlier_steps: int) -> Call:
    """Gives the case's call with the state in its inputs, and the reference's outputs for those."""
    call = runner.prepare_inputs(case)
    if not call.reached_engine:
        return call
    space = runner.space(case.profile)
    inputs = dict(call.inputs)
    for name, feed in space.feeds.items():
        if name in state:
            inputs[name] = state[name].astype(runner.runtime.signature.inputs[name].numpy, copy=False)
        elif feed.kind == "positions" and not _cache_dims(space, state):
            # No growing cache tells the positions, as beside one of a fixed size, so they count on by themselves.
            count = inputs[name].shape[-1]
            later = earlier_steps * count + np.arange(count)
            if feed.range:
                later %= int(feed.range[1]) + 1
            inputs[name] = np.full_like(inputs[name], later)
    announce(stages.REFERENCE)
    description = f"step {earlier_steps + 1}: {call.description}"
    return runner.with_expected(replace(call, inputs=inputs, description=description))


def _pinned(space: Space, sizes: Sizes) -> Space:
    """One of them may itself follow from others, as a cache's length does from its mask's."""
    return space.with_dims(*(space.dims[name].limited_to([size], "") for name, size in sizes.items()))


def _cache_dims(space: Space, state: Collection[str]) -> set[str]:
    """Gives those that the state has and no other input does. An empty cache of a prefill profile is one too."""

    def dims_of(names: Collection[str]) -> set[str]:
        sizes = (space.leader(size) for name in names for size in space.feeds[name].sizes)
        return {size for size in sizes if isinstance(size, str)}

    return dims_of(state) - dims_of(space.feeds.keys() - set(state))
