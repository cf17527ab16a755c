"""A quick part of benchmarks/detection.py: two faults of each group, and every honest engine, on one seed."""

import functools
import itertools

import pytest

from benchmarks import planted

ALL = planted.faults()
# It moves the output by about 0.2%, which is the edge of what TF32 rounding explains: few cases show it.
FAINT = ALL.pop("flushes_small")
GROUPS = itertools.groupby(ALL.items(), key=lambda item: item[1].group)
FAULTS = {name: subject for _, group in GROUPS for name, subject in itertools.islice(group, 2)}
HONEST = planted.honest()


@pytest.fixture
def outcomes(engines, check):
    def run(subject):
        planted.write_folder(engines, {"m": subject})
        seeded = functools.partial(check, seed=1, examples=20)
        return (
            seeded(name, profile=index) for name in ("accuracy", "sequence") for index in range(len(subject.profiles))
        )

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(outcomes, name):
    assert any("call 1" in result.message for result in outcomes(FAULTS[name]))


def test_a_fault_as_faint_as_tf32_rounding_is_caught_once_the_precision_is_stated(outcomes, configure):
    results = outcomes(FAINT)
    configure("precision = 'fp32'")
    assert "call 1" in next(results).message


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_engine_passes(outcomes, name):
    assert {(result.outcome, result.message) for result in outcomes(HONEST[name])} == {("passed", "")}
