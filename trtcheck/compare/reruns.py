"""Further runs of the reference on one case. Each is made only when a verdict needs it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trtcheck.compare.norms import norms
from trtcheck.compare.tolerance import L2_FACTOR
from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.reference import Variants


@dataclass
class Reruns:
    variants: Variants
    inputs: Tensors

    @functools.cached_property
    def exact(self) -> Tensors | None:
        return self.variants.exact(self.inputs)

    @functools.cached_property
    def rounded(self) -> Tensors | None:
        return self.variants.rounded(self.inputs)

    def draws(self, name: str, count: int) -> list[Array]:
        """Of an output that is random."""
        return [outputs[name] for _ in range(count) if (outputs := self.variants.exact(self.inputs))]

    def probes(self, name: str, count: int, *, both_ways: bool) -> Iterator[Array]:
        """`both_ways` pairs each probe with its opposite, so that one of the two crosses a near threshold."""
        for number in range(count):
            salt, sign = (number // 2, (-1) ** number) if both_ways else (number, 1)
            if (outputs := self.variants.probe(self.inputs, salt=salt, gain=sign * L2_FACTOR)) is not None:
                yield outputs[name]

    def leaps(self, name: str, count: int) -> Iterator[Array]:
        """The rounded run, then probes. A count sums many ties, and no probe need tip them as plain rounding does."""
        if count and self.rounded:
            yield self.rounded[name]
        yield from self.probes(name, count, both_ways=True)

    def overflows(self, name: str) -> bool:
        """Whether a slightly different order of operations could overflow."""
        outputs = self.variants.probe(self.inputs, salt=0, gain=1.0, headroom=2.0)
        return outputs is not None and math.isinf(norms(outputs[name])[0])
