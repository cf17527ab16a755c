"""The worker's side of timing two engines in turns. It may run under another Python, with another NumPy."""

import contextlib
import statistics
from pathlib import Path

from trtcheck.config.settings import Target
from trtcheck.core import DTYPES, Closing, ProfiledLayer, RunError, sizes_of, tensors, tightest
from trtcheck.session import stages
from trtcheck.session.loaded import load_runtime
from trtcheck.session.measuring import TIMED, warm_up
from trtcheck.session.stages import Stage, announce

_TIMING = Stage("timing the engine", 100)
_COPIES_BYTES = 512 << 20


class Contender(Closing):
    """Holds one of the two engines. Only plain values and bytes pass in and out."""

    def __init__(self, target: Target) -> None:
        self.runtime = load_runtime(target)
        self._open = contextlib.ExitStack()
        self._watching = contextlib.ExitStack()
        self._engines = [self.runtime]
        """The engine is followed by its copies."""

    def describe(self) -> tuple[str, dict[str, str], str | None]:
        """Gives its runtime, its environment, and its GPU."""
        runtime = self.runtime
        return runtime.runtime, dict(runtime.environment), runtime.gpu.uuid if runtime.gpu else None

    def take(self, inputs: bytes, profile_key: str) -> None:
        """Takes the next calls' inputs, for the profile with those bounds or else for the tightest."""
        self._start_over()
        signature = self.runtime.signature
        given = tensors.decode(inputs, Path())
        signature.check_names(given)
        self._inputs = {name: given[name].astype(DTYPES[spec.dtype].numpy) for name, spec in signature.inputs.items()}
        profiles = [profile for profile in self.runtime.profiles if profile.key == profile_key] or self.runtime.profiles
        self._profile = tightest(profiles, sizes_of(signature, self._inputs)).index
        announce(stages.CREATING)
        with self.runtime.context(self._profile, settled=True, cache="shared") as context:
            context.run(self._inputs)

    def renew(self) -> None:
        """Makes a new context, on another copy of the engine.

        Where a small engine's weights lie in memory moves its time by up to 1% on an H200, for as long as it is
        loaded. The copies stay, so that each lies elsewhere. Large weights lie all over, and need no copies.
        """
        self._watching.close()
        self._open.close()
        announce(stages.CREATING)
        facts = self.runtime.facts
        if facts and self._rounds and (len(self._engines) + 1) * facts.file_bytes <= _COPIES_BYTES:
            self._engines.append(self.runtime.loaded_again())
        engine = self._engines[self._rounds % len(self._engines)]
        self._rounds += 1
        self._context = self._open.enter_context(engine.context(self._profile, settled=True, cache=TIMED))

    def begin(self, graph: bool, warm_up_ms: float) -> bool:
        """Starts a stopwatch, and gives False if the call cannot be captured."""
        self._watching.close()
        announce(_TIMING)
        try:
            self._watch = self._watching.enter_context(self._context.stopwatch(self._inputs, graph=graph))
        except RunError as error:
            stages.refusal(error, self.runtime.gpu)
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
        self._watching.close()
        self._open.close()
        while len(self._engines) > 1:
            self._engines.pop().close()
        self._rounds = 0
