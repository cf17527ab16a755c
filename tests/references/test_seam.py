"""References other than ONNX get what it gets. The contract tests also run on real engines."""

import shlex

import numpy as np
import onnx
import pytest

from tests import models
from tests.narrowing import narrowed
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.discover import discover
from trtcheck.core import ConfigError

TRUTH = """
import numpy as np
from pathlib import Path

w, v, c = np.load(Path(__file__).with_name("weights.npz")).values()

def dense(x):
    return np.tanh(x @ w) @ v + c

def run(inputs):
    {}
"""


@pytest.fixture
def worker(lasting_worker):
    return lasting_worker


@pytest.fixture
def truth(engines, configure):
    def write(body="return {'y': dense(inputs['x'])}", settings=""):
        np.savez(engines / "weights.npz", weights(0, 8, 32), weights(1, 32, 6), weights(2, 6))
        # A module is imported once in a worker, so each text gets a file of its own.
        (engines / (name := f"truth{len(list(engines.glob('*.py'))) or ''}.py")).write_text(TRUTH.format(body))
        configure(f"reference = '{name}:run'\n{settings}")

    return write


def altered():
    """One weight of 448 differs."""
    model, changed = models.dense(), weights(1, 32, 6)
    changed[3, 2] += 0.3
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(changed, "v"))
    return model


@pytest.mark.contract
@pytest.mark.parametrize("kind", ["function", "engine"])
def test_an_honest_engine_passes_every_check_and_an_altered_weight_fails(plan, truth, engines, run_pytest, kind):
    plan("honest", narrowed(models.dense(), "float16"), models.ROWS, reference=None)
    plan("wrong", narrowed(altered(), "float16"), models.ROWS, reference=None)
    truth()
    if kind == "engine":
        plan(".old/fp32", models.dense(), models.ROWS, reference=None)
    named = "truth.py:run" if kind == "function" else ".old/fp32.engine"
    tables = (f"[engines.{name}]\nreference = '{named}'\nprecision = 'fp16'" for name in ("honest", "wrong"))
    (engines / "trtcheck.toml").write_text("\n".join(tables))
    done = run_pytest("-k", "(honest or accuracy) and not timing", "--trt-update-golden", "--trt-strict")
    assert list(done.failures()) == ["accuracy[wrong-p0]"] and list(done.outcomes().values()).count("passed") == 7
    assert "call 1   x float32[1,8]" in done.text and f"reference engines/{named}" in done.text


@pytest.mark.parametrize(
    "body",
    [
        "return dense(inputs['x'])",
        "return [dense(inputs['x']).astype(np.float64)]",
        "x = inputs.pop('x'); y = dense(x); x[:] = 0; return {'y': y, 'spare': 1}",
    ],
)
def test_a_function_may_give_its_outputs_in_any_usual_form(plan, check, truth, body):
    plan("m", models.dense(), models.ROWS, reference=None)
    truth(body)
    result = check("accuracy")
    assert (result.outcome, result.reference, result.is_compared) == ("passed", "a Python function", True)


MISTAKES = """
def misnamed(inputs): return {'Y': dense(inputs['x'])}
def too_many(inputs): return dense(inputs['x']), 1
def no_return(inputs): dense(inputs['x'])
def raising(inputs): return dense(inputs['image'])
"""


def test_a_mistake_in_a_function_is_one_failure_that_names_it(plan, truth, engines, run_pytest):
    messages = {
        "truth.py:misnamed": "truth.py:misnamed gave no 'y'. Did you mean 'Y'?",
        "truth.py:too_many": "truth.py:too_many gave 2 outputs",
        "truth.py:no_return": "truth.py:no_return gave a NoneType for 'y'",
        "truth.py:raising": "truth.py:raising raised KeyError: 'image'",
        "truth.py:absent": "truth.py has no 'absent'",
        "syntax.py:run": "syntax.py raised SyntaxError",
        "imports.py:run": "imports.py raised ModuleNotFoundError",
    }
    truth(f"pass{MISTAKES}")
    (engines / "syntax.py").write_text("def run(inputs): return )")
    (engines / "imports.py").write_text("import not_installed")
    tables = []
    for number, reference in enumerate(messages):
        plan(f"m{number}", models.dense(), models.ROWS, reference=None)
        tables.append(f"engines.m{number}.reference = '{reference}'")
    (engines / "trtcheck.toml").write_text("\n".join(tables))
    done = run_pytest()
    assert done.code == 1
    for number, message in enumerate(messages.values()):
        (text,) = [text for test, text in done.failures().items() if f"[m{number}" in test]
        assert message in text


def test_a_crash_in_a_function_is_not_the_engines(plan, check, truth):
    plan("m", models.dense(), models.ROWS, reference=None)
    truth("import os; os.abort()")
    result = check("accuracy")
    assert result.is_unchecked and "truth.py:run broke down, and not the engine" in result.message


def test_a_function_that_gives_another_shape_fails_signature(plan, check, truth):
    plan("m", models.dense(), models.ROWS, reference=None)
    truth("return dense(inputs['x'])[:, :5]")
    assert "axis 1 is 6, not 5" in check("signature").message


def test_a_bundle_runs_the_function_only_if_it_is_named(plan, check, truth, engines, cli):
    plan("m", altered(), models.ROWS, reference=None)
    truth("Path(__file__).with_name('ran').touch(); return dense(inputs['x'])")
    printed = shlex.split(check("accuracy").message.rpartition("replay:")[2].splitlines()[0])
    assert printed[0] == "trtcheck" and printed[3:] == ["--reference", "engines/truth.py:run"]
    (engines / "ran").unlink()
    for words, has_run in ((printed[1:3], False), (printed[1:], True)):
        done = cli(*words)
        assert done.code == 1 and "still fails" in done.text and (engines / "ran").exists() == has_run


def test_a_golden_fails_when_the_engine_and_the_functions_weights_have_both_changed(
    plan, check, truth, engines, worker
):
    plan("m", models.dense(), models.ROWS, reference=None)
    truth()
    assert check("golden", update_golden=True).outcome == "passed"
    plan("m", models.dense(seed=7), models.ROWS, reference=None)
    np.savez(engines / "weights.npz", weights(7, 8, 32), weights(1, 32, 6), weights(2, 6))
    worker.close()  # The function has read the old weights.
    assert [check(name).outcome for name in ("accuracy", "golden")] == ["passed", "failed"]


def test_a_near_tie_is_excused_and_another_class_is_not(plan, check, truth):
    graph = "(float[n,8] x) => (int64[n] y) { a = MatMul(x, w)  y = ArgMax <axis = 1, keepdims = 0> (a) }"
    model, rows = narrowed(make_model(graph, w=weights(0, 8, 32)), "float16"), {"x": bounds([1, 8], [900, 8], [999, 8])}
    truth("return (inputs['x'] @ w).argmax(1)", "precision = 'fp16'")
    rounding = "y = (x.astype('f2').astype('f4') @ np.load('{}')['arr_0'].astype('f2')).astype('f2').argmax(1)"
    path = plan("m", model, rows, reference=None)
    fault = rounding.format(path.with_name("weights.npz"))
    plan("m", model, rows, reference=None, fault=fault)
    assert check("accuracy").outcome == "passed"
    plan("m", model, rows, reference=None, fault=f"{fault}\ny[y == 3] = 4")
    assert check("accuracy").outcome == "failed"


def test_a_graph_that_cannot_run_still_tells_the_inputs(plan, check, truth):
    graph = "(int64[n] ids) => (float[n,6] y) {{ rows = Gather(table, ids)  y = {}(rows) }}"
    plugin = make_model(graph.format("Fancy"), table=weights(1, 32, 6))
    model = make_model(graph.format("Neg"), table=weights(1, 32, 6))
    plan("m", model, {"ids": bounds([1], [4], [9])}, reference=plugin, fault="y[ids == 31] = 0")
    truth("return -v[inputs['ids']]")
    result = check("accuracy")
    assert result.outcome == "failed" and any("0 to 31" in line for line in result.inferred)


def test_false_means_no_reference_even_in_a_strict_run(plan, check, configure):
    plan("m", models.dense(), models.ROWS, reference=models.doubler())
    configure("reference = false")
    outcomes = [check(name, strict=True).outcome for name in ("signature", "accuracy", "sequence")]
    assert outcomes == ["skipped", "skipped", "passed"]


def test_an_engine_with_a_narrower_profile_checks_what_it_takes(plan, check, configure):
    plan("m", models.dense(), models.ROWS, reference=None)
    plan(".old/m", models.dense(), {"x": bounds([2, 8], [4, 8], [9, 8])}, reference=None)
    configure("reference = '.old/m.engine'")
    result = check("accuracy")
    assert result.outcome == "passed" and "2 to 9 (all that the reference takes)" in result.not_checked[0]


def test_a_fault_of_the_other_engine_that_needs_earlier_calls_is_not_ours(plan, check, configure):
    plan("m", models.dense(), models.ROWS, reference=None)
    plan(".old/m", models.dense(), models.ROWS, reference=None, fault="if len(history) > 3: y *= 2")
    configure("reference = '.old/m.engine'")
    assert check("accuracy").outcome == "passed"


@pytest.mark.parametrize(
    "setting", ["reference = true", "reference = 'truth.py'", "preprocess = 'a.py:b'", "metrics.top1 = 1"]
)
def test_a_setting_that_cannot_be_meant_is_refused(engines, configure, setting):
    (engines / "m.engine").touch()
    configure(setting)
    with pytest.raises(ConfigError, match=r"trtcheck.toml: engines.m.\w+ (must|needs)"):
        discover([engines])


def test_all_new_code_is_named_and_can_be_refused(engines, configure):
    (engines / "m.engine").touch()
    configure("reference = 'a.pt2'\nsamples = 's'\npreprocess = 'b.py:f'\nmetrics.'c.py:f' = 1\noperators.Op = 'd.e:f'")
    with pytest.raises(ConfigError, match=r"refuses: \S*a.pt2, \S*b.py, d.e, \S*c.py\."):
        discover([engines], untrusted=True)[0].require_trust()


def test_build_takes_the_code_along(engines, configure, cli, tmp_path):
    onnx.save(models.dense(), engines / "m.onnx")
    for name in ("a.py", "c.py"):
        (engines / name).touch()
    np.save(engines / "s.npy", np.ones((1, 8)))
    configure("engine = 'm.onnx'\nreference = 'a.py:run'\nsamples = 's.npy'\nmetrics.'c.py:f' = 1")
    assert cli("build", "engines", "--out", "new").code == 0
    assert discover([tmp_path / "new"])[0].code == ["new/a.py", "new/c.py"] and (tmp_path / "new/c.py").exists()


def test_indices_that_no_graph_bounds_are_unchecked(plan, check, truth):
    model = make_model("(int64[n] ids) => (float[n,6] y) { y = Gather(table, ids) }", table=weights(1, 32, 6))
    plan("m", model, {"ids": bounds([1], [4], [9])}, reference=None)
    truth("return v[inputs['ids']]")
    assert check("accuracy").headline == "'ids' was only ever 0 or 1"
    truth("return v[inputs['ids']]", "inputs.ids.range = [0, 31]")
    assert check("accuracy").outcome == "passed"


def test_a_mask_is_not_read_the_other_way_round(plan, check, truth):
    graph = "(float[b,s] x, bool[b,s] padding_mask) => (float[b,s] y) { y = Neg(x) }"
    profile = dict.fromkeys(("x", "padding_mask"), bounds([1, 1], [2, 4], [3, 9]))
    plan("m", make_model(graph), profile, reference=None, fault="y[padding_mask.all(1)] = np.nan")
    truth("return -inputs['x']")
    assert check("accuracy").outcome == "passed"
