"""Two engines timed in turns, each in a worker of its own. What disturbs one then disturbs the other too."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from trtcheck.config.settings import Target
from trtcheck.core import (
    Closing,
    ConfigError,
    InputError,
    LoadError,
    ProfiledLayer,
    RunError,
    sizes_of,
    tensors,
    tightest,
)
from trtcheck.core.times import HOST_THRESHOLD, ON_THE_HOST
from trtcheck.graph.blocks import Blocks
from trtcheck.report import slowdown
from trtcheck.session.loaded import load_runtime
from trtcheck.session.measuring import TIMED, warm_up
from trtcheck.session.stages import CREATING, Stage, announce, refusal
from trtcheck.session.worker import Worker
from trtcheck.store.benches import PairTiming

CONFIDENCE = 0.99
_FEWEST_ROUNDS = 8  # Fewer give no interval of that confidence.
_MOST_ROUNDS = 32
_MOST_SECONDS = 30
_LONG_ROUND_SECONDS = 0.5
_TIMING = Stage("timing the engine", 100)
_COPIES_BYTES = 512 << 20
_SIDES = _OLD, _NEW = 0, 1


class Ratio(NamedTuple):
    """Holds the new time over the old, with its interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Ratio":
        """Gives the median with the sign test's interval, which a disturbed round does not harm."""
        ranked = sorted(ratios)
        count = len(ratios)
        outside = 0
        while 2 * sum(math.comb(count, below) for below in range(outside + 2)) <= (1 - CONFIDENCE) * 2**count:
            outside += 1
        return cls(statistics.median(ranked), ranked[outside], ranked[-1 - outside])

    def verdict(self, threshold: float) -> str:
        """The median tells on which side of the threshold it lies, and the interval must bear that out."""
        value, low, high = (math.log(max(ratio, 1e-9)) / math.log1p(threshold) for ratio in self)
        if value > 1 and low > 1 / 2:
            return "slower"
        if value < -1 and high < -1 / 2:
            return "faster"
        return "same" if abs(value) <= 1 and low >= -2 and high <= 2 else "unsure"


class Task(NamedTuple):
    corner: str
    call: str
    profile: str
    inputs: bytes


class Contender(Closing):
    """Holds one engine in its worker. That may have another NumPy, so only plain values and bytes pass in and out."""

    def __init__(self, target: Target) -> None:
        self.runtime = load_runtime(target)
        self._open = contextlib.ExitStack()
        self._engines = [self.runtime]
        """The engine is followed by its copies."""

    def describe(self) -> tuple[str, dict[str, str], str | None]:
        """Gives its runtime, its environment, and its GPU."""
        runtime = self.runtime
        return runtime.runtime, dict(runtime.environment), runtime.gpu.uuid if runtime.gpu else None

    def take(self, task: Task) -> None:
        """Takes the next calls' inputs, for the profile with the task's bounds or else for the tightest."""
        self._start_over()
        signature = self.runtime.signature
        given = tensors.decode(task.inputs, Path())
        signature.check_names(given)
        self._inputs = {name: given[name].astype(spec.numpy) for name, spec in signature.inputs.items()}
        profiles = [
            profile for profile in self.runtime.profiles if profile.key == task.profile
        ] or self.runtime.profiles
        self._profile = tightest(profiles, sizes_of(signature, self._inputs)).index
        announce(CREATING)
        with self.runtime.context(self._profile, settled=True, cache="shared") as context:
            context.run(self._inputs)

    def renew(self, number: int) -> None:
        """Makes a new context for the round of this number, on another copy of the engine.

        Where a small engine's weights lie in memory moves its time by up to 1% on an H200, for as long as it is
        loaded. The copies stay, so that each lies elsewhere. Large weights lie all over, and need no copies.
        """
        self._open.close()
        announce(CREATING)
        facts = self.runtime.facts
        if facts and number > 1 and (len(self._engines) + 1) * facts.file_bytes <= _COPIES_BYTES:
            self._engines.append(self.runtime.loaded_again())
        engine = self._engines[(number - 1) % len(self._engines)]
        self._context = self._open.enter_context(engine.context(self._profile, settled=True, cache=TIMED))
        self._watching = self._open.enter_context(contextlib.ExitStack())

    def begin(self, graph: bool, warm_up_ms: float) -> bool:
        """Starts a stopwatch, and gives False if the call cannot be captured."""
        self._watching.close()
        announce(_TIMING)
        try:
            self._watch = self._watching.enter_context(self._context.stopwatch(self._inputs, graph=graph))
        except RunError as error:
            refusal(error, self.runtime.gpu)
            if graph:
                return False
            raise
        if warm_up_ms:
            warm_up(self._watch, warm_up_ms)
        return True

    def turn(self) -> tuple[float, str]:
        """Gives the median milliseconds of a few calls, and the method."""
        announce(_TIMING)
        with self.runtime.gpu.current() if self.runtime.gpu else contextlib.nullcontext():
            return statistics.median(self._watch.batch()), self._watch.method

    def layers(self) -> list[ProfiledLayer]:
        self._watching.close()
        announce(_TIMING)
        return self._context.profile_layers(self._inputs)

    def close(self) -> None:
        self._start_over()
        self.runtime.close()

    def _start_over(self) -> None:
        self._open.close()
        while len(self._engines) > 1:
            self._engines.pop().close()


class Pair(Closing):
    def __init__(self, old: Target, new: Target, *, old_python: Path | None, timeout: float) -> None:
        self._targets = old, new
        self._workers = Worker(timeout, python=old_python), Worker(timeout)
        self._threads = ThreadPoolExecutor(2)
        try:
            self.runtimes, self.environments, gpus = zip(*self._both(Contender.describe), strict=True)
            if gpus[_OLD] != gpus[_NEW]:
                raise ConfigError(f"One runs on {' and the other on '.join(self.runtimes)}. Time both on one device.")
        except BaseException as error:
            self.close()
            if isinstance(error, LoadError) and error.summary.startswith(str(old.engine)):
                advice = "To run it under the TensorRT that built it, pass --old-python."
                raise LoadError(*error.args, f"It ran under {old_python}." if old_python else advice) from None
            raise
        self.has_gpu = gpus[_NEW] is not None

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()

    def _ask(self, side: int, function: Callable[..., Any], *arguments: object) -> Any:
        target = self._targets[side]
        try:
            return self._workers[side].request(target.engine, function, *arguments, resource=(Contender, target))
        except (InputError, RunError) as error:
            raise type(error)(f"{target.engine}: {error.summary}", *error.details) from None

    def _both(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        return list(self._threads.map(lambda side: self._ask(side, function, *arguments), _SIDES))

    def take(self, task: Task) -> None:
        self._both(Contender.take, task)

    def measure(self, task: Task, graphs: Sequence[bool], *, warm_up_ms: float, threshold: float) -> list[PairTiming]:
        """Times the task that was taken, in rounds, while a verdict is open. Each has new contexts and copies."""
        start = time.monotonic()
        pending: dict[bool, list[tuple[float, ...]]] = {graph: [] for graph in graphs}
        found = {}
        for number in range(1, _MOST_ROUNDS + 1):
            self._both(Contender.renew, number)
            for graph, rounds in list(pending.items()):
                if not all(self._ask(side, Contender.begin, graph, warm_up_ms) for side in _SIDES):
                    del pending[graph]
                    continue
                times, method = self._round(first=number % 2)
                rounds.append(times)
                if number % _FEWEST_ROUNDS == 0:
                    found[graph] = _timing(task, method, rounds, threshold)
                    if found[graph].verdict != "unsure" or time.monotonic() - start > _MOST_SECONDS:
                        del pending[graph]
            if not pending:
                break
            warm_up_ms = 0
        return list(found.values())

    def _round(self, first: int) -> tuple[tuple[float, ...], str]:
        """Times one, the other twice, and the first again, so that a drift cancels. Slow ones get one turn each."""
        start = time.monotonic()
        times: tuple[list[float], ...] = [], []
        methods = []
        for leader in (first, 1 - first):
            for side in (leader, 1 - leader):
                milliseconds, method = self._ask(side, Contender.turn)
                times[side].append(milliseconds)
                methods.append(method)
            if time.monotonic() - start > _LONG_ROUND_SECONDS:
                break
        return tuple(map(statistics.fmean, times)), max(methods)  # "single" comes last.

    def parts(self, corner: str) -> list[slowdown.Part]:
        old, new = (
            Blocks(target.sources).layers(self._ask(side, Contender.layers), corner)
            for side, target in enumerate(self._targets)
        )
        return slowdown.parts(old, new, corner)


def _timing(task: Task, method: str, rounds: Sequence[tuple[float, ...]], threshold: float) -> PairTiming:
    ratio = Ratio.of([new / max(old, 1e-9) for old, new in rounds])
    if method in ON_THE_HOST:
        threshold = max(threshold, HOST_THRESHOLD)
    old, new = zip(*rounds, strict=True)
    return PairTiming(
        corner=task.corner,
        call=task.call,
        profile=task.profile,
        method=method,
        old=old,
        new=new,
        ratio=ratio.value,
        low=ratio.low,
        high=ratio.high,
        threshold=threshold,
        verdict=ratio.verdict(threshold),
    )
