"""The hint for a failure against the reference."""

from trtcheck.cases import corners
from trtcheck.core import Call, Case
from trtcheck.core.precision import HALVES, coarser_than
from trtcheck.execution.runner import Runner
from trtcheck.execution.trials import against_reference
from trtcheck.judge import hints


def hint_for(runner: Runner, case: Case) -> str:
    engine, reference = runner.engine, runner.engine.reference
    assert reference
    judge, precision, space = engine.judge(case.profile), engine.precision, engine.valid_inputs(case.profile).space

    def made(case: Case) -> Call:
        runner.restart()
        call = runner.call(runner.prepare(case))
        return call.judged(against_reference(runner, call), call.expected)

    if not (failing := made(case)).failed or not failing.outputs:
        return ""
    # A candidate's own types leave no doubt, and an engine that is known to be FP16 is hardly BF16.
    is_known = engine.target.is_candidate or precision.name in HALVES
    coarser = [name for name in coarser_than(precision.name) if name in precision.shown.precisions or not is_known]
    if (hint := hints.overflow_hint(judge, failing)) or not coarser:
        return hint
    odd = space.case(corners.odd_sizes(space))
    others = [made(other) for other in (odd, space.unpadded(space.case(space.corner("opt"), 1)))]
    return hints.precision_hint(
        (judge.at(reference, name) for name in coarser), failing, [call for call in others if call.outputs]
    )
