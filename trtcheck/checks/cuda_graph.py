"""cuda_graph: replaying a captured call equals a plain call, with new data before each replay."""

from collections.abc import Callable, Sequence

from trtcheck.cases import corners
from trtcheck.core import Call, Case, Guarded, Tensors, Verdict
from trtcheck.core.errors import RunError
from trtcheck.execution import stages
from trtcheck.execution.runner import Runner, answered
from trtcheck.execution.trials import agreement
from trtcheck.harness.kinds import Experiment
from trtcheck.harness.run import CheckRun, Skipped
from trtcheck.worker.messages import Stage, announce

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
        """Capture the first case, and replay with the values of each."""
        prepared = [runner.prepare(case) for case in cases]
        if refused := next((call for call in prepared if not call.reached_engine), None):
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
        return plain.with_verdict(Verdict(unchecked="rejected", reason="the adjust function changed its shape"))
    announce(Stage("replaying a CUDA graph", 1, plain.description))
    try:
        call = answered(plain, graph(plain.inputs))
    except RunError as error:
        return runner.refused(plain, error).judged(Verdict(), plain.outputs)
    announce(stages.REFERENCE)
    return call.judged(agreement(runner, call, plain.outputs, "plain call"), plain.outputs)
