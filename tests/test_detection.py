"""A quick part of benchmarks/detection.py: two faults of each group, and every honest engine, on one seed."""

import functools
import itertools

import pytest

from benchmarks import planted

GROUPS = itertools.groupby(planted.faults().items(), key=lambda item: item[1].group)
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


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_engine_passes(outcomes, name):
    assert {(result.outcome, result.message) for result in outcomes(HONEST[name])} == {("passed", "")}
