"""The reference on generated cases: which fit the memory budget, whether they are heavy, and their outputs."""

from trtcheck.cases.space import Sizes, Space
from trtcheck.cases.values import make_inputs, shape_tensor
from trtcheck.core import Case, RunError, Tensors
from trtcheck.references.source import ReferenceSource

HEAVY_BYTES = 1 << 30
_MOST_KEPT = 1000


class Trials:
    def __init__(self, space: Space, reference: ReferenceSource | None, megabytes: float) -> None:
        self._reference = reference
        self.budget = megabytes * 2**20
        self._kept: dict[object, Tensors] = {}
        largest = space.case({dim.name: dim.max for dim in space.free})
        held, total = self._bytes(space, largest)
        self._always_fits = held <= self.budget
        self.is_heavy = False
        if reference and reference.has_graph:
            # Shape inference loses track in many exports, and then only the weights tell.
            rows = max((shape[0] for shape in space.shapes(largest).values() if shape), default=1)
            self.is_heavy = total + reference.constant_bytes * min(rows, 16) > HEAVY_BYTES

    def _bytes(self, space: Space, case: Case) -> tuple[int, int]:
        """Gives the size of the inputs, the outputs and the largest tensor between them, and then that of all."""
        size = space.input_bytes(case)
        if not self._reference or size > self.budget:
            return size, size
        sizes = space.resolve(dict(case.sizes))
        values = {name: shape_tensor(feed, sizes) for name, feed in space.feeds.items() if feed.kind == "shape"}
        held, total = self._reference.result_bytes(space.shapes(case), values)
        return size + held, size + total

    def fits(self, space: Space, case: Case) -> bool:
        return self._always_fits or self._bytes(space, case)[0] <= self.budget

    def expected(self, space: Space, case: Case) -> Tensors:
        """A heavy profile keeps the outputs that were asked for last, in half of the memory budget."""
        assert self._reference
        kept = self._kept
        key = repr((sorted(space.resolve(dict(case.sizes)).items()), case.values, case.seed, case.offset, space.feeds))
        outputs = kept[key] = kept.pop(key, {}) or self._reference.run(make_inputs(space, case))
        most = _MOST_KEPT if self.is_heavy else 0
        while (
            len(kept) > most or sum(value.nbytes for own in kept.values() for value in own.values()) > self.budget / 2
        ):
            del kept[next(iter(kept))]
        return outputs

    def refusal(self, space: Space, sizes: Sizes) -> str | None:
        case = space.case(sizes)
        try:
            if self._reference and self.fits(space, case):
                self.expected(space, case)
        except RunError as error:
            return str(error)
        return None
