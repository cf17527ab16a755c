"""Compiling ahead. TensorRT-RTX takes up to a second for each new shape, on one core, and keeps it in the cache.

So scouts, which are spare contexts on threads of their own, run the shapes that are about to come.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from trtcheck.core import Case, Context, Runtime, Tensors

# Each also keeps two or so cores busy in the background, with kernels that are specialized for its shapes.
MOST = min(6, (os.cpu_count() or 1) // 3)
_MEMORY = 1 << 30
_Key = tuple[int, tuple[tuple[str, int], ...]]


class Scouts:
    def __init__(self, runtime: Runtime, inputs: Callable[[Case], Tensors]) -> None:
        self._runtime, self._inputs = runtime, inputs
        self._known: dict[_Key, Future[None] | None] = {}
        self._threads: ThreadPoolExecutor | None = None
        self._contexts: dict[int, Context] = {}

    def send(self, cases: Iterable[Case], call_bytes: int) -> bool:
        """Whether any are out. `call_bytes` is the most that one call's tensors take."""
        new = dict.fromkeys(key for case in cases if (key := (case.profile, case.sizes)) not in self._known)
        scratch = max(self._runtime.device_memory(profile.index) or 0 for profile in self._runtime.profiles)
        if not self._threads and (count := min(MOST, len(new) // 2, _MEMORY // (scratch + call_bytes + 1))):
            self._threads = ThreadPoolExecutor(count)
        if self._threads:
            self._known |= {key: self._threads.submit(self._run, Case(*key)) for key in new}
        return bool(self._threads)

    def await_shape(self, case: Case) -> None:
        """Wait for the scout that is at this shape, if one is. Whatever went wrong for it is for the caller to meet."""
        scout = self._known.setdefault((case.profile, case.sizes), None)
        if scout and not scout.cancel():
            wait([scout])

    def recall(self) -> None:
        if not self._threads:
            return
        self._threads.shutdown(cancel_futures=True)
        with ThreadPoolExecutor(len(self._contexts) + 1) as closing:  # Each waits for its compiler.
            list(closing.map(lambda context: context.close(), self._contexts.values()))
        self._threads, self._contexts = None, {}

    def _run(self, case: Case) -> None:
        if (thread := threading.get_ident()) not in self._contexts:
            self._contexts[thread] = self._runtime.context(case.profile, warm=True)
        self._contexts[thread].set_profile(case.profile)
        self._contexts[thread].guarded_run(self._inputs(case))
