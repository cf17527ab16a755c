"""What the reference can tell about a profile before the engine runs: its valid sizes and its floor."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from trtcheck.cases import corners
from trtcheck.cases.learn import LearnedSpace, learn
from trtcheck.cases.space import Sizes, Space, spell
from trtcheck.cases.values import make_inputs
from trtcheck.compare.tolerance import Pooled
from trtcheck.core.case import Case
from trtcheck.core.dtypes import Tensors
from trtcheck.core.errors import RunError
from trtcheck.graph import model as models

if TYPE_CHECKING:
    from trtcheck.references.onnx import Reference

_FEW_ELEMENTS = 256


class Survey:
    def __init__(self, space: Space, reference: Reference | None, budget_mb: float) -> None:
        self._reference, self._budget = reference, budget_mb * 2**20
        self._declared = space
        self.lesson = learn(space, self._refusal) if reference else LearnedSpace(space, {})
        self.space = self.lesson.space

    def over_budget(self, case: Case, space: Space | None = None) -> str | None:
        """Worked out from shapes alone, before anything is allocated."""
        if case.sample or self._always_fits:
            return None
        needed = self._footprint(space or self.space, case)
        if needed <= self._budget:
            return None
        return f"it needs over the {self._budget / 2**20:g} MB of memory_budget_mb"

    @functools.cached_property
    def pooled(self) -> dict[str, Pooled]:
        """From fixed cases, so that a verdict does not depend on the seed or on the cases before it."""
        from trtcheck.references.onnx import Opinions

        if not self._reference:
            return {}
        runs: list[tuple[Tensors, Tensors]] = []
        for seed in range(8):
            if seed >= 3 and all(
                sum(exact[name].size for exact, _ in runs) >= _FEW_ELEMENTS
                for name in self._reference.signature.outputs
            ):
                break
            case = self.space.case(corners.odd_sizes(self.space) if seed else self.space.corner("opt"), seed)
            if not self.over_budget(case):
                opinions = Opinions(self._reference, make_inputs(self.space, case))
                if (exact := opinions.exact()) and (rounded := opinions.rounded()):
                    runs.append((exact, rounded))
        return self._reference._judge.calibrate(runs)

    @functools.cached_property
    def _always_fits(self) -> bool:
        space = self._declared
        return self._footprint(space, space.case({dim.name: dim.max for dim in space.free})) <= self._budget

    def _footprint(self, space: Space, case: Case) -> int:
        """The bytes of the inputs, the outputs and the largest tensor between them."""
        shapes, feeds = space.shapes(case), space.feeds
        total = space.input_bytes(case)
        if not self._reference or total > self._budget:
            return total
        sizes = space.resolve(dict(case.sizes))
        values = {
            name: np.array(spell(feed.sizes, sizes), feed.dtype).reshape(feed.shape)
            for name, feed in feeds.items()
            if feed.kind == "shape"
        }
        flow = self._reference._flow
        results = {
            name: math.prod(max(size, 1) for size in spec.shape) * (8 if spec.dtype == "int64" else 4)
            for name, spec in models.infer(flow.skeleton, shapes, values).items()
            if spec.shape is not None and name not in feeds and name not in flow.constants
        }
        outputs = sum(results.pop(name, 0) for name in flow.signature.outputs)
        return total + outputs + max(results.values(), default=0)

    def _refusal(self, space: Space, sizes: Sizes) -> str | None:
        assert self._reference
        case = space.case(sizes)
        try:
            if not self.over_budget(case, space):
                self._reference.run(make_inputs(space, case))
        except RunError as error:
            return str(error)
        return None
