"""Whether a case fits in memory, worked out from shapes alone, before anything is allocated."""

import numpy as np

from trtcheck.cases.space import Space, spell
from trtcheck.core import Case, ReferenceSource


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
