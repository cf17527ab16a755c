"""One graph on the CUDA provider, and on the CPU for whatever that refuses or is slower at."""

import contextlib
import functools
import math
import re
import time
import timeit
from collections.abc import Callable

import numpy as np

from trtcheck.core import Array, LoadError, RunError, Tensors
from trtcheck.core.errors import Fatal
from trtcheck.runtimes import ort

# After one of these no call on the GPU can be trusted, the engine's included.
_POISONED = re.compile(
    "illegal (memory|instruction)|device-side assert|misaligned address|launch failure", re.IGNORECASE
)
# cuDNN plans every convolution anew at each change of shape. For MobileNetV3 that takes 0.1 to 0.5 s, and the whole run
# on the CPU 0.01 s. If even the quickest of a few changes has taken this long, the CPU gets a try.
SLOW_CHANGE_SECONDS, _CHANGES = 0.03, 3


def elements_of(inputs: Tensors) -> int:
    """Gives the measure of what a run costs, which is never zero."""
    return sum(map(np.size, inputs.values())) + 1


class Sessions:
    def __init__(self, open_on: Callable[[str], ort.Inference], provider: str) -> None:
        self._open_on = functools.cache(open_on)
        try:
            self.first = self._open_on(provider)
        except LoadError:
            if provider == ort.CPU:
                raise
            self.first = self._open_on(ort.CPU)
        self._shapes: object = None
        self._asked: object = None
        self._changes: list[float] = []
        self._cpu_rate = 0.0
        """The CPU is expected to take this many seconds for an element of the inputs."""
        self._cpu_has_lost = False

    def run(self, inputs: Tensors) -> dict[str, Array]:
        if self.first.provider == ort.CPU:
            return self.first.run(inputs)
        shapes = [np.shape(value) for value in inputs.values()]
        elements = elements_of(inputs)
        is_passing = shapes not in (self._shapes, self._asked)  # One that comes twice is worth its planning.
        self._asked = shapes
        if is_passing and self._suits_the_cpu(elements):
            with contextlib.suppress(LoadError, RunError):  # It lacks some of the CUDA provider's operators.
                return self._on_cpu(inputs, elements)
        try:
            return self._on_gpu(inputs, shapes)
        except RunError as error:
            if _POISONED.search(error.summary):
                raise Fatal("cuda_error", error.summary) from None
        return self._on_cpu(inputs, elements)

    def _suits_the_cpu(self, elements: int) -> bool:
        least = min(self._changes) if len(self._changes) >= _CHANGES else 0.0
        return least > max(SLOW_CHANGE_SECONDS, elements * self._cpu_rate)

    def _on_gpu(self, inputs: Tensors, shapes: object) -> dict[str, Array]:
        start = time.perf_counter()
        outputs = self.first.run(inputs)
        if shapes != self._shapes:
            self._shapes = shapes
            self._changes.append(time.perf_counter() - start)
            if len(self._changes) == _CHANGES and min(self._changes) > SLOW_CHANGE_SECONDS:
                again = timeit.timeit(lambda: self.first.run(inputs), timer=time.perf_counter, number=1)
                if again > self._changes[-1] / 2:  # It is the model that is slow, and not the planning.
                    self._cpu_rate, self._cpu_has_lost = math.inf, True
        return outputs

    def _on_cpu(self, inputs: Tensors, elements: int) -> dict[str, Array]:
        known = self._cpu_rate
        self._cpu_rate = known or math.inf  # It stays so if the CPU fails at its first try.
        session = self._open_on(ort.CPU)
        start = time.perf_counter()
        outputs = session.run(inputs)
        seconds = time.perf_counter() - start
        # Small inputs overstate the rate, and a decoder's cache understates it. So it is the best until that misleads.
        self._cpu_has_lost |= bool(known) and seconds > min(self._changes, default=math.inf)
        choose = max if self._cpu_has_lost else min
        self._cpu_rate = choose(self._cpu_rate, seconds / elements)
        return outputs
