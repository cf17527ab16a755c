"""concurrency: contexts on their own threads and streams match their serial results."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from trtcheck.cases.strategies import draw_cases
from trtcheck.checks.run import CheckRun, Experiment
from trtcheck.core import Call, Case, RunError, Verdict, identical
from trtcheck.runtimes.protocols import Context
from trtcheck.session import stages
from trtcheck.session.comparing import agreement
from trtcheck.session.runner import Runner
from trtcheck.session.stages import Stage, announce

_THREADS = 4
_ROUNDS = 8


class Concurrency(Experiment):
    name = "concurrency"
    circumstance = "when contexts run at the same time"

    def run(self, run: CheckRun) -> None:
        space = run.space()
        cases = [space.case(space.corner("opt"), run.seed)]
        for thread in range(1, _THREADS):  # Two threads share the check's own profile, and the others take the next.
            space = run.space((run.profile.index + thread - 1) % len(run.description.profiles))
            drawn = draw_cases(space, _THREADS, run.seed)
            cases.append(space.case(dict(drawn[thread % len(drawn)].sizes), run.seed + thread))
        self.conduct(run, cases)
        if run.result.counts.get("over budget", 0) >= _THREADS - 1:
            run.skip("There is no memory for two contexts at once.")
        run.require_a_check()

    def perform(self, runner: Runner, cases: Sequence[Case]) -> list[Call]:
        """Each case has a context of its own, first alone and then with all the others.

        A context sees one shape only, so that what it keeps from call to call is left to `sequence`.
        """
        calls = [runner.prepare(case) for case in cases]
        if runner.runtime.has_cache and not cases[0].cold:
            # After a failure the runtime cache is empty. It is filled once, or else each copy would compile everything.
            if (first := runner.call(calls[0])).failed:
                return [first, *calls[1:]]
            runner.restart()
        contexts: dict[int, Context] = {}
        with contextlib.ExitStack() as opened:
            for index, call in enumerate(calls):
                if not call.reached_engine:
                    continue
                announce(stages.CREATING)
                try:
                    context = runner.runtime.context(call.case.profile, cache="none" if cases[0].cold else "copy")
                except RunError as error:
                    calls[index] = call.not_run("over budget", f"no room for another context: {error}")
                    continue
                calls[index] = runner.call(call, opened.enter_context(context))
                if calls[index].status == "ok":
                    contexts[index] = context
            if len(contexts) > 1:
                return _together(runner, calls, contexts)
        alone = Verdict(unchecked="rejected", reason="no second context could run beside it")
        return [call.with_verdict(alone) if index in contexts else call for index, call in enumerate(calls)]


def _together(runner: Runner, serial: list[Call], contexts: dict[int, Context]) -> list[Call]:
    """Gives the serial calls, with each that has a context made again while the others run."""
    described = "; ".join(serial[index].description for index in contexts)
    announce(Stage("running several contexts at once", _ROUNDS, described))
    start = threading.Barrier(len(contexts))
    with ThreadPoolExecutor(len(contexts)) as threads:
        running = {index: threads.submit(_repeat, runner, start, contexts[index], serial[index]) for index in contexts}
    announce(stages.REFERENCE)
    calls = list(serial)
    for index, future in running.items():
        alone = serial[index].outputs
        for call in future.result():
            verdict = agreement(runner, call, alone, "serial call") if call.outputs else Verdict()
            calls[index] = call.judged(verdict, alone)
            if calls[index].failed:
                break
    return calls


def _repeat(runner: Runner, start: threading.Barrier, context: Context, serial: Call) -> list[Call]:
    """Gives the calls that differ from the serial one, or else the last."""
    rounds = 1 if runner.target.is_candidate else _ROUNDS  # A candidate's contexts share nothing to race for.
    odd = []
    try:
        for _ in range(rounds):
            with contextlib.suppress(threading.BrokenBarrierError):
                start.wait()
            call = runner.answer(serial, context.guarded_run)
            if not call.outputs:
                return [call]
            if call.failed or not identical(call.outputs, serial.outputs):
                odd.append(call)
    finally:
        start.abort()  # No other thread may wait for one that has ended.
    return odd or [call]
