"""What a check from another package can do. tests/test_extensions.py installs one."""

import numpy as np
import pytest

import trtcheck
from tests import models


class Odd(trtcheck.Check):
    name = "odd"
    gates_recording = True

    def judge(self, call, infer):
        call.inputs["x"] *= -1
        np.testing.assert_array_equal(infer(call.inputs)["y"], -call.outputs["y"])


class Acts(trtcheck.Check):
    name = "acts"

    def __init__(self, code, **traits):
        vars(self).update(traits, code=code)

    def judge(self, call, infer):
        return eval(self.code, {**globals(), **locals()})


class Whole(Acts):
    judge = trtcheck.Check.judge

    def run(self, run):
        return eval(self.code, {**globals(), **locals()})


class Both(Acts):
    def run(self, run):
        self.limit = 1
        if self.goes_on:
            super().run(run)


def test_a_failed_assertion_is_shrunk_and_bundled_with_its_inputs_untouched(plan, check):
    plan("m", models.doubler(), models.ROWS)
    result = check("odd", extra=[Odd()])
    assert result.outcome == "passed" and result.counts["ok"] > 20
    plan("m", models.doubler(), models.ROWS, fault="if len(x) > 6 and x.max() < 0: y += 1")
    result = check("odd", extra=[Odd()], examples=100)
    assert "an assertion does not hold" in result.headline and result.bundle
    assert "x float32[7,8]" in result.message and "Arrays are not equal" in result.message


def test_it_can_gate_a_recording(plan, check, golden):
    plan("m", models.dense(), models.ROWS)
    assert "the engine fails test_odd[m-p0]" in check("golden", extra=[Odd()], update_golden=True).message
    assert not golden.exists()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("trtcheck.Verdict()", ""),
        ("np.testing.assert_array_equal(call.expected['y'], call.outputs['y'])", ""),
        ("trtcheck.Verdict.wrong('y', 'it is too even')", "x float32[1,8] normal   it is too even"),
        ("False", "The check 'acts' returned bool"),
        ("trtcheck.Verdict(False)", "The check 'acts' returned Verdict(False)"),
        ("infer(call.inputs['x'])", "infer takes a dict"),
        ("call.outputs['z']", "The check 'acts' raised KeyError: 'z'\n  at "),
        ("pytest.fail('no')", "The check 'acts' raised Failed: no"),
        ("infer({'x': np.zeros((99, 8))})", "acts cannot run"),
        ("infer({'x': np.full((2, 8), 77)})", "the engine modified its input 'x'"),
    ],
)
def test_what_judge_may_do(plan, check, code, words):
    plan("m", models.doubler(), models.ROWS, fault="if x[0, 0] == 77: ctypes.memset(context._addresses['x'], 1, 4)")
    result = check("acts", extra=[Acts(code)])
    assert result.outcome == ("failed" if words else "passed") and words in result.message


@pytest.mark.parametrize(
    ("code", "outcome", "words"),
    [
        ("run.path.stat() and None", "passed", ""),
        (
            "run.fail(f'it takes {run.profile.bounds[\"x\"].max}', 'and', *run.signature.inputs)",
            "failed",
            "it takes (16, 8)",
        ),
        ("run.skip('not today')", "skipped", "not today"),
        ("trtcheck.Verdict.wrong('y', 'it is too even')", "failed", "it is too even"),
        ("False", "failed", "returned bool"),
        ("np.testing.assert_equal(1, 2)", "failed", "an assertion does not hold"),
        ("1 / 0", "failed", "The check 'acts' raised ZeroDivisionError"),
    ],
)
def test_what_run_may_do(plan, check, code, outcome, words):
    plan("m", models.doubler(), models.ROWS)
    result = check("acts", extra=[Whole(code)])
    assert result.outcome == outcome and words in result.message


def test_a_check_that_overrides_nothing_does_not_pass(plan, check):
    plan("m", models.doubler(), models.ROWS)
    assert "Override `judge` or `run`" in check("", extra=[trtcheck.Check()]).message


def test_a_reference_is_needed_only_if_the_check_says_so(plan, check):
    plan("m", models.doubler(), models.ROWS, reference=None)
    assert check("acts", extra=[Acts("None")]).outcome == "passed"
    needy = [Acts("None", needs_reference=True)]
    assert check("acts", extra=needy).is_unchecked


@pytest.mark.parametrize(
    ("added", "words"),
    [
        (Both("None", goes_on=True), ""),
        (Both("None", goes_on=False), "never called its `judge`"),
        (Both("self.limit", goes_on=True), "no attribute 'limit'"),
        (Acts("None", helper=lambda: 0), "cannot be pickled for the worker"),
    ],
)
def test_judge_is_reached_as_a_replay_would_reach_it(plan, check, added, words):
    plan("m", models.doubler(), models.ROWS)
    result = check("acts", extra=[added])
    assert result.outcome == ("failed" if words else "passed") and words in result.message
