"""concurrency: pooled contexts on their own threads and streams match their serial results."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trtcheck.cases.strategies import draw_cases
from trtcheck.core.case import Case
from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.errors import InputError, RunError
from trtcheck.core.protocols import Guarded
from trtcheck.core.verdict import Verdict
from trtcheck.execution import guarded
from trtcheck.execution.station import Station
from trtcheck.execution.trials import agreement, identical
from trtcheck.harness.experiment import conduct
from trtcheck.harness.job import Job, Skipped
from trtcheck.worker.messages import CREATING, REFERENCE, Stage

CIRCUMSTANCE = "when contexts run at the same time"
_THREADS, _ROUNDS = 4, 8


def run(job: Job) -> None:
    profiles, own = len(job.description.profiles), job.result.profile
    cases = [job.space().case(job.space().corner("opt"), job.seed)]
    for thread in range(1, _THREADS):
        space = job.space(own if thread < 2 else (own + thread - 1) % profiles)
        drawn = draw_cases(space, _THREADS, job.seed)
        cases.append(space.case(dict(drawn[thread % len(drawn)].sizes), job.seed + thread))
    conduct(job, experiment, cases, CIRCUMSTANCE)
    if job.result.counts.get("over budget", 0) >= _THREADS - 1:
        raise Skipped("There is no memory for two contexts at once.")
    job.require_a_check()


def experiment(station: Station, cases: Sequence[Case]) -> list[Verdict]:
    """Each case has a context of its own, first alone and then with all the others.

    A context sees one shape only, so that what it keeps from call to call is left to `sequence`.
    """
    verdicts: dict[int, Verdict] = {}
    work: dict[int, tuple[Any, dict[str, Array], dict[str, Array]]] = {}
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(station.runtime.pool(len(cases)))
        for index, case in enumerate(cases):
            inputs, _, refused = station.prepare(case)
            if refused:
                verdicts[index] = refused
                continue
            station.announce(CREATING)
            try:
                context = stack.enter_context(pool.context(case.profile))
            except RunError as error:
                verdicts[index] = Verdict(unchecked="over budget", reason=f"no room for another context: {error}")
                continue
            alone, verdicts[index] = station.call(case, inputs, context)
            if alone and not verdicts[index].findings:
                work[index] = context, inputs, alone
        if len(work) == 1:
            index, _ = work.popitem()
            verdicts[index] = Verdict(unchecked="rejected", reason="no second context could run beside it")
        station.announce(Stage("running several contexts at once", _ROUNDS, "; ".join(verdicts[i].call for i in work)))
        start = threading.Barrier(max(len(work), 1))
        with ThreadPoolExecutor(max(len(work), 1)) as threads:
            running = {index: threads.submit(_hammer, station, start, *parts) for index, parts in work.items()}
        station.announce(REFERENCE)
        for index, future in running.items():
            (_, inputs, alone), called = work[index], verdicts[index]
            for outputs, called.findings in future.result():
                judged = agreement(station, cases[index], inputs, outputs or alone, alone, "serial call")
                verdicts[index] = station.conclude(cases[index], called, judged, outputs, alone)
                if judged.findings:
                    break
    return [verdicts[index] for index in range(len(cases))]


def _hammer(station: Station, start: threading.Barrier, context: Any, inputs: Tensors, alone: Tensors) -> list[Guarded]:
    """The results that differ from the serial one, or else the last."""
    odd = []
    for _ in range(_ROUNDS):
        with contextlib.suppress(threading.BrokenBarrierError):
            start.wait()
        try:
            outputs, findings = context.guarded_run(inputs)
        except BaseException as error:
            start.abort()
            if isinstance(error, InputError | RunError):
                return [({}, [guarded.refusal(error, station.gpu)])]
            raise
        if findings or not identical(outputs, alone):
            odd.append((outputs, findings))
    return odd or [(outputs, findings)]
