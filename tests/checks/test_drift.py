"""The running figures of a rollout."""

import statistics

import numpy as np
import pytest

from trtcheck.checks.rollout import Leak
from trtcheck.core import Call, Case, EnginePrecision
from trtcheck.judge.tolerance import Variants
from trtcheck.judge.verdict import Judge


def test_a_leak_is_that_of_all_the_steps_so_far():
    rng, judge, leak = np.random.default_rng(0), Judge(Variants(EnginePrecision("fp16"))), Leak()
    gains, floors, state = rng.normal(-0.01, 0.001, 20), rng.uniform(0.002, 0.004, 20), np.ones(8, np.float32)
    for count, (gain, floor) in enumerate(zip(gains.tolist(), floors.tolist(), strict=True), 1):
        call = Call(Case(0), outputs={"h": state * (1 + gain)}, expected={"h": state})
        leak.add(judge, call, ["h"], {"h": state * (1 + floor)})
        found = leak.worst(judge.variants.roundoff)
        if count < 16:
            assert found is None
        else:
            allowed = statistics.median(floors[:count]) + 4 * statistics.stdev(gains[:count]) / count**0.5
            assert found == ("h", pytest.approx(gains[:count].mean(), 1e-4), pytest.approx(allowed, 1e-4))
    assert leak.worst(roundoff=0.01) is None
