"""Nothing hides behind something larger, behind noise, or behind an engine's own scales."""

import numpy as np
import onnx
import pytest

from tests import models
from tests.plans import bounds
from trtcheck.checks import registry
from trtcheck.checks.run import Options
from trtcheck.checks.suite import Suite
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.discover import discover
from trtcheck.session.session import Session
from trtcheck.store.writes import Folders

HALF = "y = y.astype('f2').astype('f4')\n"


def verdict(result):
    if result.is_unchecked:
        return "unchecked"
    return "wrong" if "is wrong" in result.headline else result.outcome


def test_an_index_in_a_float_is_exact(plan, check, first_finding):
    model = make_model("(float[n,9000] x) => (float[n,1] y) { i = ArgMax<axis=1>(x)  y = Cast<to=1>(i) }")
    profile = {"x": bounds([1, 9000], [4, 9000], [4, 9000])}
    plan("m_fp16", model, profile)
    assert verdict(check("accuracy")) == "passed"
    plan("m_fp16", model, profile, fault=HALF)
    assert "is wrong" in first_finding().headline
    plan("m_fp16", model, profile, fault="y += y > 8000")
    assert "is wrong" in first_finding().headline


@pytest.mark.parametrize(("fault", "expected"), [("", "passed"), ("y[:, 400:] = 1 - y[:, 400:]", "wrong")])
def test_scores_beside_boxes_in_one_row(plan, check, fault, expected):
    sizes = np.repeat([1280.0, 1.0], [400, 100])
    graph = "(float[1,8] x) => (float[1,500] y) { a = MatMul(x, w)  s = Sigmoid(a)  y = Mul(s, sizes) }"
    plan("m", make_model(graph, w=weights(0, 8, 500), sizes=sizes), fault=f"{fault}\n{HALF}")
    assert verdict(check("accuracy")) == expected


def test_a_large_bias_beside_a_masks_constant(plan, check, first_finding):
    graph = "(float[n,8] x) => (float[n,8] y) { a = MatMul(x, w)  b = Add(a, bias)  y = Where(kept, b, low) }"
    model = make_model(graph, w=weights(0, 8, 8), bias=-120.0, kept=np.arange(8) < 6, low=-1e9)
    plan("m", model, models.ROWS)
    assert verdict(check("accuracy")) == "passed"
    plan("m", model, models.ROWS, fault="y[:, :6] += 10")
    assert "is wrong" in first_finding().headline


def test_a_common_offset_does_not_widen_the_cap(plan, first_finding):
    model = make_model("(float[n,8] x) => (float[n,8] y) { a = Tanh(x)  y = Add(a, offset) }", offset=1000.0)
    plan("m_fp16", model, models.ROWS, fault=HALF)
    assert "too coarse" in first_finding().headline


def test_class_scores_that_have_the_tokens_size_are_no_padding(plan, first_finding):
    model = make_model(
        """(float[n,4,8] x, int64[n,4] attention_mask) => (float[n,4] y) { f = Cast<to=1>(attention_mask)
        m = Unsqueeze(f, two)  k = Mul(x, m)  pooled = ReduceSum<keepdims=0>(k, one)  y = MatMul(pooled, w) }""",
        two=[2], one=[1], w=weights(0, 8, 4),
    )  # fmt: skip
    profile = {"x": bounds([1, 4, 8], [2, 4, 8], [4, 4, 8]), "attention_mask": bounds([1, 4], [2, 4], [4, 4])}
    plan("m", model, profile, fault="y[attention_mask[:, 0] == 0, 0] += 5")
    assert "is wrong" in first_finding().headline


def noisy(seed=0):
    graph = "(float[n,8] x) => (float[n,8] y) { a = MatMul(x, w)  r = RandomNormalLike<scale=0.3>(a)  y = Add(a, r) }"
    return make_model(graph, w=weights(seed, 8, 8))


@pytest.mark.parametrize(("seed", "expected"), [(0, "passed"), (1, "wrong")])
def test_other_weights_under_noise(plan, check, seed, expected):
    plan("m", noisy(seed), models.ROWS, reference=noisy())
    assert verdict(check("accuracy")) == expected


def test_noise_that_a_sample_turns_off_hides_not_even_a_small_error(plan, check, configure, engines):
    graph = (
        "(float[n,8] x, float[1] level) => (float[n,8] y) { r = RandomNormalLike(x)  s = Mul(r, level)  y = Add(x, s) }"
    )
    plan("m", make_model(graph), models.ROWS, fault="y *= 1.02")
    np.savez(engines / "quiet.npz", x=np.float32(weights(1, 4, 8)), level=np.zeros(1, "f4"))
    configure("samples = 'quiet.npz'")
    assert "(quiet.npz)   relative error" in check("accuracy").message


def quantized(reach=None):
    steps = "q = QuantizeLinear(h, s, z)  d = DequantizeLinear(q, s, z)" if reach else "d = Identity(h)"
    graph = f"(float[n,8] x) => (float[n,64] y) {{ h = MatMul(x, w)  {steps}  y = MatMul(d, v) }}"
    scales = {"s": reach / 127, "z": np.int8(0)} if reach else {}
    return make_model(graph, w=weights(0, 8, 64), v=weights(1, 64, 64), **scales)


@pytest.mark.parametrize(("reach", "expected"), [(7, "passed"), (1.5, "wrong"), (200, "wrong")])
def test_an_engines_own_scales_do_not_excuse_it(candidates, reach, expected):
    profile = "profiles = [{ x = { min = [1, 8], max = [16, 8] } }]"
    assert verdict(candidates(quantized(reach), quantized(), profile)) == expected


def pooling(leak):
    return make_model(
        """(float[b,s,8] x, int64[b,s] attention_mask) => (float[b,8] y) { f = Cast<to=1>(attention_mask)
        g = Max(f, leak)  m = Unsqueeze(g, two)  h = MatMul(x, w)  k = Mul(h, m)  y = ReduceSum<keepdims=0>(k, one) }""",
        two=[2], one=[1], w=weights(0, 8, 8), leak=leak,
    )  # fmt: skip


TOKENS = {"x": bounds([1, 1, 8], [2, 8, 8], [4, 20, 8]), "attention_mask": bounds([1, 1], [2, 8], [4, 20])}


def test_a_quantized_engine_must_ignore_the_padding_that_its_reference_ignores(plan, check, first_finding):
    plan("m_int8", pooling(0.0), TOKENS)
    assert verdict(check("accuracy")) == "passed"
    plan("m_int8", pooling(0.01), TOKENS, reference=pooling(0.0))
    assert "with what lies under its padding" in first_finding().summary


def test_quality_runs_samples_as_padded_batches_too(plan, check, configure, engines):
    for seed in range(4):
        np.savez(engines / f"s{seed}.npz", x=np.float32(weights(seed, 1, 4, 8)), attention_mask=np.ones((1, 4), int))
    configure("samples = '*.npz'\nmetrics = { cosine = 0.99 }", "m_int8")
    plan("m_int8", pooling(0.0), TOKENS)
    assert check("quality").outcome == "passed"
    plan("m_int8", pooling(0.0), TOKENS, fault="y[(attention_mask == 0).any(1)] *= -1")
    assert check("quality").outcome == "failed"


def test_the_cosine_of_one_score_is_refused(plan, check, configure, engines):
    plan("m", make_model("(float[n,8] x) => (float[n,1] y) { y = MatMul(x, w) }", w=weights(0, 8, 1)), models.ROWS)
    np.savez(engines / "s.npz", x=np.float32(weights(1, 4, 8)))
    configure("samples = 's.npz'\nmetrics = { cosine = 0.99 }")
    result = check("quality")
    assert result.outcome == "failed" and "cosine" in result.message and "'y'" in result.message


def test_a_float16_candidate_overflows_as_an_engine_would(candidates):
    norm = "a = Mul({0}, big)  q = Mul(a, a)  m = ReduceMean<axes=[-1]>(q)  r = Sqrt(m)  {1} = Div(a, r)"
    head = "(float[4,8] x) => (float[4,8] y) "
    half = make_model(
        f"{head}{{ h = Cast<to=10>(x)  {norm.format('h', 'g')}  y = Cast<to=1>(g) }}", big=np.float16(1000)
    )
    assert verdict(candidates(half, make_model(f"{head}{{ {norm.format('x', 'y')} }}", big=1000.0))) == "wrong"


def test_a_function_reference_gets_values_beyond_a_clip(plan, first_finding, configure, engines):
    plan("m", make_model("(float[n,8] x) => (float[n,8] y) { y = Relu(x) }"), models.ROWS, reference=None)
    (engines / "truth.py").write_text("def run(inputs):\n    return inputs['x'].clip(0, 6)\n")
    configure("reference = 'truth.py:run'")
    assert "is wrong" in first_finding().headline


def test_one_row_is_tried_against_many(plan, first_finding):
    model = make_model("(float[n,8] x, float[m,8] z) => (float[?,8] y) { y = Add(x, z) }")
    plan("m", model, dict.fromkeys("xz", models.ROWS["x"]), fault="if len(x) != len(z): y[1:] = y[0]")
    assert "is wrong" in first_finding().headline


def test_an_engine_whose_reference_cannot_load_is_unchecked_until_the_user_accepts_that(
    plan, check, configure, engines
):
    plan("m", models.dense(), models.ROWS)
    onnx.save(make_model("(float[n,8] x) => (float[n,6] y) { y = Mystery(x) }"), engines / "m.onnx")
    assert verdict(check("accuracy")) == "unchecked"
    configure("reference = false")
    assert verdict(check("accuracy")) == "skipped"


@pytest.mark.parametrize(("fault", "expected"), [("", "passed"), ("y *= 0", "wrong")])
def test_a_small_random_output_must_have_its_noise(plan, check, fault, expected):
    plan("m", make_model("(float[2,16] x) => (float[2,16] y) { y = RandomNormalLike(x) }"), fault=fault)
    assert verdict(check("accuracy")) == expected
    assert check("concurrency", examples=2).outcome == "passed"


def test_a_leak_from_under_padding_shows_in_bfloat16_too(plan, first_finding):
    plan("m_bf16", pooling(0.02), TOKENS, reference=pooling(0.0))
    assert "with what lies under its padding" in first_finding().summary


def test_an_error_of_several_floors_is_not_called_rounding(plan, check, configure):
    plan("m_fp16", models.dense(), models.ROWS, fault="y *= 1.002")
    configure("max_tolerance = 0.001", "m_fp16")
    result = check("accuracy")
    assert result.headline == "'y' is wrong" and "To accept it" not in result.message


def test_a_missing_reference_is_one_red(plan, configure, engines, worker, tmp_path):
    plan("m", models.dense(), models.ROWS, reference=None)
    configure("onnx = 'gone.onnx'")
    (target,), checks = discover([engines]), registry()
    folders = Folders(tmp_path / "golden", tmp_path / "examples", tmp_path / "failures")
    suite = Suite(Session(target, worker), Options(examples=0, folders=folders, checks=checks))
    outcomes = [suite.run(check, 0).result.outcome for check in checks.values() if check.applies_to(target)]
    assert outcomes.count("failed") == 1


@pytest.mark.parametrize(("size", "expected"), [(1.0, "passed"), (640.0, "wrong")])
def test_one_scale_for_boxes_and_scores(candidates, size, expected):
    def detector(end):
        graph = f"(float[50,8] x) => (float[50,5] y) {{ a = MatMul(x, w)  s = Sigmoid(a)  f = Mul(s, sizes)  {end} }}"
        return make_model(graph, w=weights(0, 8, 5), sizes=[size] * 4 + [1.0], step=size / 127, zero=np.int8(0))

    engine = detector("q = QuantizeLinear(f, step, zero)  y = DequantizeLinear(q, step, zero)")
    assert verdict(candidates(engine, detector("y = Identity(f)"))) == expected


def test_a_channel_that_is_only_somewhat_small_is_not_held_as_a_score(candidates):
    def embedder(end):
        graph = f"(float[50,8] x) => (float[50,64] y) {{ a = MatMul(x, w)  s = Sigmoid(a)  f = Mul(s, sizes)  {end} }}"
        return make_model(graph, w=weights(0, 8, 64), sizes=[127.0, *[20.0] * 62, 0.5], step=1.0, zero=np.int8(0))

    engine = embedder("q = QuantizeLinear(f, step, zero)  y = DequantizeLinear(q, step, zero)")
    assert verdict(candidates(engine, embedder("y = Identity(f)"))) == "passed"
