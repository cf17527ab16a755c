"""Each check on the double, with a fault that only it should name."""

import numpy as np
import pytest

from tests import models
from trtcheck.checks import registry
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model

GENERAL = [name for name in registry() if name not in ("quality", "rollout")]


@pytest.mark.parametrize("name", [name for name in GENERAL if name not in ("golden", "timing")])
@pytest.mark.parametrize("profile", [0, 1])
def test_an_honest_engine_passes(plan, check, name, profile):
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS)
    result = check(name, profile=profile)
    assert (result.outcome, result.message) == ("passed", "")
    assert name == "signature" or result.counts["ok"]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (
            "(float[n,8] X) => (float[n,8] y) { y = Neg(X) }",
            "input 'X' is missing from the engine. Did you mean 'x'?",
        ),
        (
            "(float[n,8] x) => (float[n,8] y, float[n,8] z) { y = Neg(x)  z = Neg(x) }",
            "output 'z' is missing",
        ),
        ("(float16[n,8] x) => (float16[n,8] y) { y = Neg(x) }", "another dtype"),
        ("(float[n,8,1] x) => (float[n,8,1] y) { y = Neg(x) }", "another rank"),
        ("(float[n,9] x) => (float[n,9] y) { y = Neg(x) }", "axis 1 is 8, not 9"),
        ("(float[4,8] x) => (float[4,8] y) { y = Neg(x) }", "axis 0 is 1 to 16, not 4"),
    ],
)
def test_signature(plan, check, graph, message):
    plan("m", models.doubler(), models.ROWS, reference=make_model(graph))
    assert message in check("signature").message


def test_half_precision_at_the_edge_has_to_be_declared(plan, check, configure):
    plan(
        "m",
        make_model("(float16[n,8] x) => (float16[n,8] y) { y = Add(x, x) }"),
        models.ROWS,
        reference=models.doubler(),
    )
    assert 'set precision = "fp16"' in check("signature").message
    configure("precision = 'fp16'")
    assert check("signature").outcome == check("accuracy").outcome == "passed"


def test_a_change_of_profile(plan, check):
    plan(
        "m",
        models.dense(),
        models.ROWS,
        models.MORE_ROWS,
        fault="if history and history[-1].profile == 1 != profile: y += 1",
    )
    assert "after a change of profile" in check("sequence").message


WRITE = "ctypes.memset(context._addresses['{}'] + {}, 1, 4)"


@pytest.mark.parametrize("name", GENERAL[1:])
@pytest.mark.parametrize(
    ("fault", "headline", "detail"),
    [
        ("unwritten['y'] = np.s_[-1, 2:]", "'y' has elements that were never written", "4 of"),
        (WRITE.format("y", "y.nbytes + 8"), "wrote out of bounds of 'y'", "up to 12 bytes past its end"),
        (WRITE.format("x", "-16"), "wrote out of bounds of 'x'", "up to 16 bytes before its start"),
        (WRITE.format("x", 0), "modified its input 'x'", "bytes changed"),
        ("refusal = 'no tactic'", "refused a valid input", "TensorRT: IExecutionContext: no tactic"),
    ],
)
def test_memory_faults_and_refusals_have_their_own_names_in_every_check(plan, check, name, fault, headline, detail):
    plan("m", models.dense(), models.ROWS, fault=fault)
    message = check(name, update_golden=True, update_timings=True).message
    assert headline in message.partition("\n")[0] and detail in message


def test_a_write_past_a_data_dependent_output(plan, check):
    fault = """
write = type(context)._write
def spill(name, value, unwritten):
    done = write(context, name, value, unwritten)
    ctypes.memset(context._allocators[name].notify_shape.__self__.buffer.memory.address + -(-value.nbytes // 512) * 512, 1, 4)
    return done
context._write = spill"""
    plan("m", demo.detector(), models.ANCHORS, fault=fault)
    assert "wrote out of bounds of 'boxes'" in check("accuracy").message


def test_a_result_that_equals_the_poison_is_no_fault(plan, check):
    graph = "(uint8[n,8] x) => (uint8[n,8] y) { a = Cast <to = 6> (x)  b = Max(a, p)  y = Cast <to = 2> (b) }"
    plan("m", make_model(graph, p=np.int32(0x7B)), models.ROWS)
    assert check("accuracy").outcome == "passed"


def test_nondeterminism_shows_with_no_reference(plan, check):
    plan("m", models.dense(), models.ROWS, fault="y *= 1 + np.random.normal(0, 1e-5, y.shape)", reference=None)
    assert check("sequence").outcome == "passed"
    plan("m", models.dense(), models.ROWS, fault="y *= 1 + np.random.normal(0, 0.2, y.shape)", reference=None)
    assert "'y' changes between equal calls" in check("sequence").message


@pytest.mark.parametrize("reference", [True, None])
def test_a_graph_that_keeps_its_captured_input(plan, check, reference):
    plan("m", models.dense(), models.ROWS, fault="if captured: y = compute(captured)['y']", reference=reference)
    assert "'y' is wrong when a CUDA graph is replayed" in check("cuda_graph").message


def test_an_engine_that_cannot_be_captured_is_skipped_with_the_reason(plan, check):
    plan("m", demo.detector(), models.ANCHORS)
    result = check("cuda_graph", strict=True)
    assert result.outcome == "skipped" and "the shape of 'boxes' depends on the data" in result.message


@pytest.mark.parametrize("reference", [True, None])
def test_scratch_memory_that_contexts_share(plan, check, reference):
    fault = "state['scratch'] = y[0].copy()\ntime.sleep(0.01)\ny[0] = state['scratch']"
    plan("m", models.dense(), models.ROWS, models.MORE_ROWS, fault=fault, reference=reference)
    assert "'y' is wrong when contexts run at the same time" in check("concurrency").message


@pytest.mark.parametrize("fault", ["y[1:2] *= 1.1", "y += 0.2 * y.mean(0)"])
def test_rows_that_depend_on_their_place_or_their_neighbours(plan, check, configure, fault):
    plan("m", models.dense(), models.ROWS, fault=fault, reference=None)
    assert check("batch").outcome == "skipped"
    configure("independent_rows = true")
    assert "'y' is wrong when its rows are moved" in check("batch").message


def test_batch_leaves_a_graph_that_mixes_rows_alone(plan, check):
    plan("m", make_model("(float[n,8] x) => (float[n,8] y) { y = Softmax <axis = 0> (x) }"), models.ROWS)
    assert "depends on that row alone" in check("batch").message
    plan("m", models.dense(), models.ROWS, fault="y[1:2] *= 1.1")
    assert check("batch").outcome == "failed"


def test_a_profile_visits_a_few_others_however_many_there_are(plan, check, configure, tmp_path):
    configure("precision = 'tf32'")  # So that no call is spent on finding it out.
    log, visited = tmp_path / "profiles", set()
    plan("m", models.dense(), *[models.ROWS] * 9, fault=f"open({str(log)!r}, 'a').write(str(profile))")
    for seed in range(4):
        log.write_text("")
        assert check("sequence", profile=4, seed=seed, examples=2).outcome == "passed"
        now = set(log.read_text())
        assert len(now) == 4 and now > set("345")
        visited |= now
    assert len(visited) > 4
