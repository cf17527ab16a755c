"""cuda_graph: replaying a captured call equals a plain call, with new data before each replay."""

from __future__ import annotations

from collections.abc import Sequence

from trtcheck.cases import corners
from trtcheck.core.case import Case
from trtcheck.core.errors import RunError
from trtcheck.core.verdict import Verdict
from trtcheck.execution import guarded
from trtcheck.execution.station import Station
from trtcheck.execution.trials import agreement
from trtcheck.harness.experiment import conduct
from trtcheck.harness.job import Job, Skipped
from trtcheck.worker.messages import REFERENCE, Stage

CIRCUMSTANCE = "when a CUDA graph is replayed"
_REPLAYS = 3


def run(job: Job) -> None:
    if job.target.is_candidate:
        raise Skipped("A candidate runs on the CPU.")
    for corner in corners.bounds(job.space(), job.seed):
        cases = [job.space().case(dict(corner.sizes), job.seed + number) for number in range(1 + _REPLAYS)]
        if reason := conduct(job, experiment, cases, CIRCUMSTANCE):
            job.worker.close()  # A failed capture can leave CUDA's state in doubt.
            raise Skipped(f"The engine cannot be captured: {reason}")
    job.require_a_check()


def experiment(station: Station, cases: Sequence[Case]) -> list[Verdict] | str:
    """Capture the first case, and replay with the values of each."""
    prepared = [station.prepare(case) for case in cases]
    if refused := next((verdict for _, _, verdict in prepared if verdict), None):
        return [refused] * len(cases)
    verdicts = []
    with station.new_context(cases[0].profile) as context:
        plain = [station.call(case, inputs, context) for case, (inputs, _, _) in zip(cases, prepared, strict=True)]
        if any(verdict.findings or not outputs for outputs, verdict in plain):
            return [verdict for _, verdict in plain]
        station.announce(Stage("capturing a CUDA graph", 10, plain[0][1].call))
        try:
            captured = context.capture(prepared[0][0])
        except RunError as error:
            guarded.refusal(error, station.gpu)
            return str(error)
        for case, (inputs, _, _), (twin, called) in zip(cases, prepared, plain, strict=True):
            if any(inputs[name].shape != value.shape for name, value in prepared[0][0].items()):
                verdicts.append(Verdict(unchecked="rejected", reason="the adjust function changed its shape"))
                continue
            station.announce(Stage("replaying a CUDA graph", 1, called.call))
            try:
                outputs, called.findings = captured(inputs)
            except RunError as error:
                outputs, called.findings = twin, [guarded.refusal(error, station.gpu)]
            station.announce(REFERENCE)
            judged = agreement(station, case, inputs, outputs, twin, "plain call")
            verdicts.append(station.conclude(case, called, judged, outputs, twin))
    return verdicts
