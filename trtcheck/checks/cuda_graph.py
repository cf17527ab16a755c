"""cuda_graph: replaying a captured call equals a plain call, with new data before each replay."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trtcheck.cases import corners
from trtcheck.checks.run import CheckRun, Experiment, Skipped
from trtcheck.core import Call, Case, RunError, Tensors, Verdict, identical
from trtcheck.runtimes.protocols import Guarded
from trtcheck.session import stages
from trtcheck.session.comparing import agreement
from trtcheck.session.runner import Runner
from trtcheck.session.stages import Stage, announce

_REPLAYS = 3


class CudaGraph(Experiment):
    name = "cuda_graph"
    needs_plan = True
    circumstance = "when a CUDA graph is replayed"

    def run(self, run: CheckRun) -> None:
        space = run.space()
        for corner in corners.bounds(space, run.seed):
            self.conduct(run, [space.case(dict(corner.sizes), run.seed + number) for number in range(1 + _REPLAYS)])
        run.require_a_check()

    def perform(self, runner: Runner, cases: Sequence[Case]) -> list[Call]:
        """Captures the first case, and replays it with the values of each."""
        prepared = [runner.prepare(case) for case in cases]
        for refused in prepared:
            if not refused.reached_engine:
                return [call.with_verdict(refused.verdict) for call in prepared]
        with runner.new_context(cases[0]) as context:
            plain = [runner.call(call, context) for call in prepared]
            if any(call.status != "ok" for call in plain):
                return plain
            announce(Stage("capturing a CUDA graph", 10, plain[0].description))
            try:
                graph = context.capture(plain[0].inputs)
            except RunError as error:
                stages.refusal(error, runner.runtime.gpu)
                raise Skipped(f"The engine cannot be captured: {error.summary}", *error.details) from None
            return [_replayed(runner, graph, call, plain[0].inputs) for call in plain]


def _replayed(runner: Runner, graph: Callable[[Tensors], Guarded], plain: Call, captured: Tensors) -> Call:
    if any(plain.inputs[name].shape != value.shape for name, value in captured.items()):
        return plain.not_run("rejected", "the adjust function changed its shape")
    announce(Stage("replaying a CUDA graph", 1, plain.description))
    call = runner.answer(plain, graph)
    announce(stages.REFERENCE)
    if call.outputs and identical(call.outputs, plain.outputs):  # Its page-locked memory then serves the next replay.
        call = replace(call, outputs=plain.outputs)
    verdict = agreement(runner, call, plain.outputs, "plain call") if call.outputs else Verdict()
    return call.judged(verdict, plain.outputs)
