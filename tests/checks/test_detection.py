"""A quick part of benchmarks/detection.py: two faults of each group, and every honest engine, on one seed."""

import functools
import itertools

import numpy as np
import onnx
import pytest

from benchmarks import planted
from trtcheck import Reference, assert_matches
from trtcheck.cli.demo.models import weights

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


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.torch] * ("torch" in HONEST[name].fault)) for name in HONEST]
)
def test_an_honest_engine_passes(outcomes, name):
    assert {(result.outcome, result.message) for result in outcomes(HONEST[name])} == {("passed", "")}


@pytest.mark.parametrize("seed", [60, 108])
def test_a_count_of_many_ties_may_be_what_plain_rounding_makes_it(seed, tmp_path):
    """On these inputs the honest count lies outside that of every probe."""
    onnx.save(planted.COUNT, tmp_path / "m.onnx")
    reference = Reference(tmp_path / "m.onnx", precision="fp16")
    x = np.random.default_rng(seed).standard_normal((197, 64), np.float32)
    left, right = (value.astype(np.float16).astype(np.float32) for value in (x, weights(0, 64, 50)))
    count = np.asarray(((left @ right).astype(np.float16) > 0.5).sum())
    assert count != reference.run({"x": x})["y"]
    assert_matches({"y": count}, reference, {"x": x})
    with pytest.raises(AssertionError):
        assert_matches({"y": np.asarray(count + 30)}, reference, {"x": x})
