"""rollout. The contract tests also run on real engines."""

import pytest

from tests import stateful
from tests.narrowing import narrowed
from tests.opsets import needs_opset
from trtcheck.checks.rollout.state import suggested
from trtcheck.cli.demo.models import make_model
from trtcheck.core import Signature, TensorSpec

HALVES = {
    "lstm": (stateful.lstm, stateful.LSTM_STATE, [stateful.LSTM_PROFILE]),
    "decoder": (stateful.decoder, stateful.DECODER_STATE, [stateful.PREFILL, stateful.DECODE]),
}


@pytest.mark.contract
@pytest.mark.parametrize("name", HALVES)
def test_an_honest_fp16_engine_passes_on_every_seed_and_a_leak_is_caught(plan, check, configure, pytestconfig, name):
    make, state, profiles = HALVES[name]
    configure(f"{state}\nsteps = 100\nprecision = 'fp16'")
    plan("m", narrowed(make(), "float16"), *profiles, reference=make())
    results = [check("rollout", seed=seed) for seed in range(10 if pytestconfig.getoption("gpu") else 2)]
    print(name, [round(max(drift.used for drift in result.drift), 2) for result in results])
    assert [(result.outcome, result.not_checked) for result in results] == [("passed", [])] * len(results), results[
        0
    ].message
    plan("m", narrowed(make(leak=0.999), "float16"), *profiles, reference=make())
    result = check("rollout")
    print(result.message)
    assert result.outcome == "failed" and ("drifted" in result.headline or "in each step" in result.headline)


def test_a_failure_gives_the_first_step_and_the_curve(plan, run_pytest, configure, tmp_path):
    configure("state.state = 'new_state'\nsteps = 300\nprecision = 'fp16'")
    plan("m", stateful.accumulator(0.999), reference=stateful.accumulator())
    done = run_pytest("-k", "rollout or accuracy")
    assert list(done.failures()) == ["rollout[m-p0]"]
    curve = done.report.results[1].drift
    first = next(drift.step for drift in curve if drift.error > drift.allowed)
    assert f"drifted out of tolerance at step {first}" in done.text and curve[-1].step == 300
    assert curve[-1].error == pytest.approx(1 - (1 - 0.999**300) / 0.3, rel=0.05)
    assert "\n  allowed " in done.text and "--trt-seed=1 -k rollout" in done.text
    assert "<polyline" in (tmp_path / "report/report.html").read_text()


def test_a_cache_grows_to_the_bound_of_the_decode_profile(plan, check, configure):
    configure(stateful.DECODER_STATE)
    plan("m", stateful.decoder(), stateful.PREFILL, stateful.DECODE)
    assert [check("rollout", profile=index).inferred[-1] for index in (0, 1)] == [
        "37 steps, on profile 0 and then 1",
        "40 steps, on profile 1",
    ]


def test_one_wrong_step_has_a_bundle(plan, check, configure, cli, tmp_path):
    configure(stateful.DECODER_STATE)
    plan(
        "m",
        stateful.decoder(),
        stateful.decoding((1, 2, 8), (0, 9, 40)),
        fault="if attention_mask.shape[1] == 33: logits *= 2",
    )
    result = check("rollout")
    assert result.headline == "'logits' is wrong at step 32" and cli("replay", tmp_path / result.bundle).code == 1


def test_a_crash_names_its_step(plan, check, configure):
    configure(stateful.LSTM_STATE)
    plan("m", stateful.lstm(), stateful.LSTM_PROFILE, fault="if len(history) == 6: os.abort()")
    assert check("rollout").headline == "the engine crashed at step 7"


@needs_opset(24)
@pytest.mark.contract
def test_state_that_is_updated_in_place(plan, check, configure):
    graph = """(float[1,2,6,4] cache, float[1,2,1,4] new, int64[1] at) => (float[1,2,6,4] out, float[1,2,6,4] y) {
        out = TensorScatter(cache, new, at)  y = Tanh(out) }"""
    configure("state.cache = 'out'\nsteps = 20")
    plan("m", make_model(graph, opset=24))
    assert check("rollout").counts == {"ok": 20}


def test_a_chaotic_model_is_not_failed_and_its_drift_is_listed_as_not_checked(plan, check, configure):
    graph = "(float[1,64] x, float[1,64] h) => (float[1,64] hn) { a = Mul(h, gain)  b = Add(a, x)  hn = Sin(b) }"
    configure("state.h = 'hn'\nsteps = 60\nprecision = 'fp16'")
    plan("m", narrowed(model := make_model(graph, gain=4.0), "float16"), reference=model)
    result = check("rollout")
    assert result.outcome == "passed" and "sent the states apart" in result.not_checked[0]


def test_a_function_keeps_its_own_state_too(plan, check, configure, engines):
    (engines / "sums.py").write_text("def run(inputs): return inputs['state'] + abs(inputs['x'])")
    configure("reference = 'sums.py:run'\nstate.state = 'new_state'")
    for leak, outcome in ((1.0, "passed"), (0.999, "failed")):
        plan("m", stateful.accumulator(leak), reference=None)
        assert check("rollout").outcome == outcome


@pytest.mark.parametrize(
    ("state", "message"),
    [("H = 'hn'", "no input 'H'. Did you mean 'h'"), ("h = 'h_n'", "no output 'h_n'"), ("h = 'y'", "'y' is float32")],
)
def test_state_that_cannot_be_is_refused(plan, check, configure, state, message):
    configure(f"state.{state}")
    plan("m", stateful.lstm(), stateful.LSTM_PROFILE)
    assert message in check("rollout").message


def test_state_that_no_profile_takes_back_is_no_pass(plan, check, configure):
    configure(stateful.DECODER_STATE)
    plan("m", stateful.decoder(), stateful.PREFILL)
    assert "no second step can be made" in check("rollout").message


@pytest.mark.parametrize(
    ("name", "output", "is_state"),
    [
        ("past_key_values.0.decoder.key", "present.0.decoder.key", True),
        ("past_key_values.0.key", "present.1.key", False),
        ("past_key_3", "present_key_3", True),
        ("h0", "hn", True),
        ("state", "stateN", True),
        ("cache_in", "cache_out", True),
        ("conv_buffer", "new_conv_buffer", True),
        ("input", "output", False),
        ("image_in", "image_out", False),
    ],
)
def test_state_is_suggested_from_names(name, output, is_state):
    signature = Signature(*({key: TensorSpec(key, "float32", (-1, 4))} for key in (name, output)))
    assert suggested(signature) == ({name: output} if is_state else {})


def test_init_suggests_it(plan, cli, check, engines):
    plan("m", stateful.decoder(), stateful.DECODE)
    assert cli("init", engines).code == 0
    (config := engines / "trtcheck.toml").write_text(config.read_text().replace("# state.", "state."))
    assert check("rollout").counts == {"ok": 40}


def test_a_leak_that_the_model_forgets_is_caught_against_another_engine(plan, check, configure):
    configure(f"{stateful.LSTM_STATE}\nsteps = 40\nprecision = 'fp16'\nreference = '.old/m.engine'")
    plan(".old/m", stateful.lstm(), stateful.LSTM_PROFILE, reference=None)
    for leak, headline in ((1.0, ""), (0.999, "'cn' loses 0.")):
        plan("m", narrowed(stateful.lstm(leak), "float16"), stateful.LSTM_PROFILE, reference=None)
        assert check("rollout").headline[:13] == headline
