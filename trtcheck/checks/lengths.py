"""Outputs whose size depends on the data: steering them to their extremes, and saying which lengths they had."""

import math
from collections.abc import Callable
from dataclasses import replace

from trtcheck.checks.run import CheckRun
from trtcheck.core import Call, Case, Shape

_BISECTIONS = 16


class Lengths:
    def __init__(self, run: CheckRun) -> None:
        self._run, self._space = run, run.space()
        self._shapes: dict[str, dict[object, set[Shape]]] = {name: {} for name in run.setup.data_dependent}
        """By output and by the sizes of the inputs."""

    def note(self, call: Call) -> None:
        for name in self._shapes.keys() & call.shapes.keys() if call.status == "ok" and not call.case.sample else ():
            self._shapes[name].setdefault(call.case.sizes, set()).add(call.shapes[name])

    def steer(self, attempt: Callable[[Case], Call]) -> None:
        """Shift the float inputs until each has been empty, single and at its largest."""
        for name in self._shapes:

            def is_empty(case: Case, offset: float, name: str = name) -> bool | None:
                shapes = attempt(replace(case, offset=offset)).shapes
                return 0 in shapes[name] if name in shapes else None

            for which in ("max", "opt"):
                case = self._space.case(self._space.corner(which), self._run.seed)
                ends = {offset: is_empty(case, offset) for offset in (0.0, -8.0, 8.0)}
            empty, full = (next((at for at, was in ends.items() if was is wanted), None) for wanted in (True, False))
            for _ in range(_BISECTIONS):
                if empty is None or full is None or 1 in self._lengths(name):
                    break
                middle = (empty + full) / 2
                empty, full = (empty, middle) if is_empty(case, middle) is False else (middle, full)

    def report(self) -> None:
        result = self._run.result
        for name in filter(self._shapes.get, self._shapes):
            if not (lengths := self._lengths(name)):
                result.coverage.unexercised.append(f"the shape of {name!r} depends on the data, and no data changed it")
                continue
            words = ((0, "empty"), (1, "single"))
            small = ", ".join(f"{word} {'reached' if size in lengths else 'not reached'}" for size, word in words)
            result.notes.append(f"{name!r} had {len(lengths)} lengths from {min(lengths)} to {max(lengths)}: {small}.")

    def _lengths(self, name: str) -> set[int]:
        """Along the axes that have differed between two calls with the same sizes."""
        groups = self._shapes[name].values()
        columns = (enumerate(zip(*shapes, strict=False)) for shapes in groups)
        axes = {axis for column in columns for axis, sizes in column if len(set(sizes)) > 1}
        shapes = (shape for group in groups for shape in group if axes)
        return {math.prod(size for axis, size in enumerate(shape) if axis in axes) for shape in shapes}
