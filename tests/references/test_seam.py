"""A kind of reference with no graph needs only a signature and `run`."""

import pytest

from tests import models
from trtcheck import references
from trtcheck.config.discover import discover
from trtcheck.core.reference import ReferenceSource
from trtcheck.core.specs import Signature, TensorSpec
from trtcheck.execution import describing, stored, trials
from trtcheck.execution.runner import Runner


class Twice(ReferenceSource):
    runtime = "arithmetic"
    signature = Signature(*({name: TensorSpec(name, "float32", (-1, 8))} for name in "xy"))

    def run(self, inputs):
        return {"y": 2 * inputs["x"]}


@pytest.mark.parametrize(("fault", "status"), [("", "ok"), ("y *= 1.05", "failed")])
def test_it_judges_and_records(plan, engines, monkeypatch, fault, status):
    plan("m", models.doubler(), models.ROWS, fault=fault, reference=models.dense())
    monkeypatch.setattr(references, "kind_of", lambda path: Twice)
    (target,) = discover([engines])
    with Runner(target) as runner:
        setup = describing.set_up(runner, 0)
        case = setup.space.case(setup.space.corner("opt"))
        assert (setup.reference, describing.reference_signature(runner, target.reference)) == (
            "arithmetic",
            Twice.signature,
        )
        assert trials.trial(runner, case, trials.assess_values, fresh=True).status == status
        assert len(stored.record(runner, [case], 1e6).cases) == (status == "ok")
