"""Which outputs feed which inputs: as `state` says, or as their names suggest."""

import re
from collections.abc import Mapping

from trtcheck.core import DTYPES, ConfigError, Signature, TensorSpec, suggest
from trtcheck.core.facts import snake_case

_DIRECTIONS = {"past", "present", "prev", "previous", "next", "new", "old", "updated", "in", "out", "input", "output"}
_STATEFUL = {"past", "present", "prev", "previous", "state", "states", "cache", "memory", "mems", "h", "c", "cell"}


def pairs_of(state: Mapping[str, str], signature: Signature, where: str) -> dict[str, str]:
    """Gives the output that feeds each input. A `*` stands for the same text on both sides."""
    pairs: dict[str, str] = {}
    for pattern, source in state.items():
        matches = (re.fullmatch(re.escape(pattern).replace(r"\*", "(.*)", 1), name) for name in signature.inputs)
        found = {match[0]: source.replace("*", match[1], 1) if match.groups() else source for match in matches if match}
        if not found:
            raise ConfigError(f"{where} has no input {pattern!r}. {suggest(pattern, signature.inputs)}")
        for name, output in found.items():
            if output not in signature.outputs:
                raise ConfigError(f"{where} has no output {output!r}. {suggest(output, signature.outputs)}")
            if not _can_feed(signature.outputs[output], signature.inputs[name]):
                types = f"{output!r} is {signature.outputs[output]}, and {name!r} is {signature.inputs[name]}"
                raise ConfigError(f"{where}: {types}. Name the output that has the next call's state.")
        pairs |= found
    return pairs


def suggested(signature: Signature) -> dict[str, str]:
    pairs = {}
    for name, spec in signature.inputs.items():
        twins = [
            other
            for other, given in signature.outputs.items()
            if _stem(other) == _stem(name) and _can_feed(given, spec)
        ]
        if len(twins) == 1 and (_STATEFUL.intersection(_words(name)) or {"next", "new"}.intersection(_words(twins[0]))):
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
