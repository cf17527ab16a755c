"""Each layer's own error: `trtcheck layers` and `test_layers`."""

import re
import tracemalloc

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests import models
from tests.narrowing import narrowed
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.config.settings import Target
from trtcheck.core import Call, Case, EnginePrecision
from trtcheck.graph import definitions
from trtcheck.layers.compare import source_against_reference
from trtcheck.layers.pieces import Standard
from trtcheck.layers.walk import Walk
from trtcheck.session.runner import Runner

TOKENS = {"h0": bounds([1, 5, 32], [3, 5, 32], [4, 5, 32])}
LAYERS = "layers = true\nprofiles = [{ h0 = { min = [1, 5, 32], opt = [3, 5, 32], max = [4, 5, 32] } }]"


def deep(depth=24, gains=(), shape="n,5,32"):
    gains = dict(gains)
    body = "".join(f"m{n} = MatMul(h{n}, w{n})  t{n} = Tanh(m{n})  h{n + 1} = Add(h{n}, t{n})\n" for n in range(depth))
    constants = {f"w{n}": weights(n, 32, 32) * 0.5 * gains.get(n, 1) for n in range(depth)}
    return make_model(f"(float[{shape}] h0) => (float[{shape}] h{depth}) {{ {body} }}", **constants)


@pytest.fixture
def quantized(tmp_path):
    def quantize(model, **options):
        class Reader(quantization.CalibrationDataReader):
            def get_next(self):
                return next(calls, None)

        calls = ({"h0": np.random.default_rng(seed).standard_normal((4, 5, 32), "f4")} for seed in range(4))
        onnx.save(model, path := tmp_path / "quantized.onnx")
        quantization.quantize_static(path, path, Reader(), **options)
        return onnx.load(path)

    return quantize


@pytest.fixture
def compared(engines, configure, check):
    def run(source, reference, settings=LAYERS):
        onnx.save(source, engines / "source.onnx")
        onnx.save(reference, engines / "m.onnx")
        configure(f"engine = 'source.onnx'\nonnx = 'm.onnx'\n{settings}")
        return check("layers")

    return run


def blamed(result):
    return [layer.nodes for comparison in result.inside for layer in comparison.wrong]


@pytest.mark.parametrize(
    "options",
    [{}, {"per_channel": True, "op_types_to_quantize": ["MatMul"]}, {"reduce_range": True}],
    ids=["every node", "by channel", "7 bits"],
)
def test_a_small_fault_in_one_int8_layer_of_24_shows(compared, quantized, check, options):
    honest = compared(quantized(deep(), **options), deep())
    assert honest.outcome == "passed" and honest.inside[0].quantizes, honest.message
    assert honest.inside[0].layers[-1].so_far > 0.02
    faulty = compared(quantized(deep(gains={13: 1.04}), **options), deep())
    assert blamed(faulty) == [("m13",)] and "the layer of MatMul 'm13' is wrong" in faulty.message
    if not options:
        assert check("accuracy").outcome == "passed"


def test_a_fault_shows_in_a_weight_whose_quantization_costs_more(compared, quantized):
    def with_outlier(gain):
        model = deep(3, {1: gain})
        weight = onnx.numpy_helper.to_array(model.graph.initializer[1]).copy()
        weight[0, 0] = gain * 4
        model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(weight, "w1"))
        return model

    honest = compared(quantized(with_outlier(1)), with_outlier(1))
    assert honest.outcome == "passed" and honest.inside[0].layers[3].error > 0.04
    assert blamed(compared(quantized(with_outlier(1.04)), with_outlier(1))) == [("m1",)]


def test_a_norm_that_was_folded_before_quantizing_is_no_fault(compared, quantized):
    w, gain = weights(0, 32, 32), np.exp(np.random.default_rng(0).standard_normal(32)).astype("f4")
    graph = "(float[n,5,32] h0) => (float[n,5,32] y) {{ a = MatMul(h0, w)  {}  y = MatMul(b, v) }}".format
    reference = make_model(graph("s = Mul(a, gain)  b = Tanh(s)"), w=w, gain=gain, v=weights(1, 32, 32))
    source = quantized(make_model(graph("b = Tanh(a)"), w=w * gain, v=weights(1, 32, 32)), per_channel=True)
    assert (result := compared(source, reference)).outcome == "passed", result.message


def test_a_quantized_reference_is_sharper_still(compared, quantized):
    source = quantized(deep(6))
    (scale,) = (tensor for tensor in source.graph.initializer if tensor.name == "w2_scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(1.005), scale.name))
    assert blamed(compared(source, quantized(deep(6)))) == [("m2",)]


def test_the_costliest_quantizer_is_named_and_not_blamed(compared, quantized, cli, engines):
    source = quantized(deep(6), op_types_to_quantize=["MatMul"])
    (scale,) = (tensor for tensor in source.graph.initializer if tensor.name == "m3_scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * 10, scale.name))
    assert compared(source, deep(6)).outcome == "passed"
    done = cli("layers", engines / "source.onnx")
    assert done.code == 0 and re.search(r"costs most in these.\n.*\n.*\n.* Tanh 't3'\n", done.text), done.text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_two_faults_are_both_placed_and_nothing_behind_them(compared, dtype):
    assert compared(narrowed(deep(8), dtype), deep(8)).outcome == "passed"
    assert blamed(compared(narrowed(deep(8, {1: -3, 2: 1.1}), dtype), deep(8))) == [("m1",), ("m2",)]


@pytest.mark.parametrize(
    "steps",
    [
        "a = MatMul(x, twice)  b = Relu(a)  y = MatMul(b, half)",
        "s = MatMul(x, w)  a = Add(s, s)  b = Relu(a)  c = Neg(b)  d = Neg(c)  y = MatMul(d, half)",
    ],
)
def test_a_factor_that_has_moved_is_no_fault(compared, steps):
    w, v = weights(0, 8, 8), weights(1, 8, 8)
    graph = "(float[4,8] x) => (float[4,8] y) {{ {} }}".format
    reference = make_model(graph("a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v)"), w=w, v=v)
    source = make_model(graph(steps), half=v / 2, **({"twice": 2 * w} if "twice" in steps else {"w": w}))
    result = compared(source, reference, "layers = true")
    assert result.outcome == "passed", result.message


@pytest.mark.parametrize(("last", "fault"), [("Tanh", []), ("Neg", [("b",)])])
def test_an_overflow_is_blamed_unless_it_is_absorbed(compared, last, fault):
    graph = f"(float[4,8] x) => (float[4,8] y) {{ a = Mul(x, big)  b = Mul(a, a)  c = Mul(b, tiny)  y = {last}(c) }}"
    model = make_model(graph, big=300.0, tiny=0.01)
    assert blamed(compared(narrowed(model, "float16"), model, "layers = true")) == fault


@pytest.mark.parametrize("seed", range(12))
def test_wrong_matches_are_never_blamed(tmp_path, seed):
    """An honest subject, some of whose tensors are taken for a neighbour, transposed or scaled."""
    onnx.save(deep(5, shape="32,32"), path := tmp_path / "m.onnx")
    standard = Standard(definitions.load(path), path, EnginePrecision("fp16"))
    rng = np.random.default_rng(seed)
    inputs = {"h0": rng.standard_normal((32, 32), "f4")}
    names = [f"{kind}{n + (kind == 'h')}" for n in range(5) for kind in "mth"]
    values = standard.plain.run(names, inputs)
    walk = Walk(standard, inputs, {})
    for number, name in enumerate(names):
        value = values[name]
        if name != "h5" and rng.random() < 0.4:
            value = [values[names[number - 1]], value.T, value * 1.01, value + 0.003, value * 100][rng.integers(5)]
        walk.take(name, value.astype(np.float16))
    assert walk.layers[-1].tensor == "h5" and [layer for layer in walk.layers if layer.fault] == []


def test_memory_stays_near_a_few_layers(tmp_path):
    onnx.save(deep(16, shape="65536,32"), path := tmp_path / "m.onnx")
    inputs = {"h0": np.random.default_rng(0).standard_normal((65536, 32), "f4")}
    with Runner(Target("m", path, path)) as runner:
        tracemalloc.start()
        comparison, _ = source_against_reference(runner, path, Call(Case(0), inputs))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert len(comparison.layers) == 48 and peak < 20 * inputs["h0"].nbytes


@pytest.mark.contract
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_honest_engine_has_its_layers_matched_and_none_blamed(plan, configure, check, cli, dtype):
    model = deep(4) if dtype == "float32" else narrowed(deep(4), dtype)
    path = plan("m", model, TOKENS)
    configure("layers = true")
    result = check("layers")
    assert result.outcome == "passed", result.message
    (comparison,) = result.inside
    assert comparison.subject == "TensorRT" and len(comparison.layers) >= max(4, 0.7 * comparison.offered)
    assert all(layer.error <= layer.allowed < 0.01 for layer in comparison.layers)
    done = cli("layers", path, "--all")
    assert done.code == 0 and "gives the engine's outputs" in done.text
    assert done.text.count(" ok ") == len(comparison.layers)


def test_a_fault_of_the_builder_is_told_from_one_of_the_file(engines, configure, cli, check, tmp_path, quantized):
    source = quantized(deep(), op_types_to_quantize=["MatMul"], extra_options={"ActivationSymmetric": True})
    next(node for node in source.graph.node if node.output == ["m13"]).doc_string = "factor: 1.04"
    onnx.save(deep(), engines / "m.onnx")
    onnx.save(source, engines / "int8.onnx")
    configure(f"engine = 'm.engine'\nbuild_from = 'int8.onnx'\n{LAYERS}")
    assert cli("build", engines, "--out", "built").code == 0
    (tmp_path / "built/m.engine").rename(engines / "m.engine")
    result = check("layers")
    of_the_file, of_tensorrt = result.inside
    assert not of_the_file.wrong and [layer.nodes for layer in of_tensorrt.wrong] == [("m13",)]
    done = cli(*re.search("layers:  trtcheck (.*)", result.message)[1].split())
    assert done.code == 1 and done.text.count("FAIL") == 1


def test_a_twin_that_is_not_the_engine_checks_nothing(plan, configure, check, cli):
    path = plan("m", deep(3, {1: 1.3}), TOKENS, reference=deep(3))
    configure("layers = true")
    result = check("layers")
    assert result.is_unchecked and "the layers are the twin's" in result.message and "`build_from`" in result.message
    assert cli("layers", path).code == 1


def test_a_bundle_is_looked_at_on_its_own_call(candidate, cli):
    done = cli("layers", candidate(deep(3, {1: 1.3}, "4,32"), deep(3, shape="4,32")))
    assert done.code == 1 and "(m-p0-accuracy)" in done.text and re.search("FAIL .* MatMul 'm1'", done.text)


def test_it_is_collected_only_when_asked_for(plan, configure, run_inline):
    plan("m", models.dense(), models.ROWS)
    assert "layers[m-p0]" not in run_inline("-k", "layers or signature").outcomes()
    configure("layers = true")
    run = run_inline("-k", "layers")
    assert run.code == 0 and run.outcomes() == {"layers[m-p0]": "passed"} and run.report.results[0].inside


def test_a_tensorrt_without_the_feature_gets_a_clear_message(plan, configure, run_pytest):
    plan("m", models.dense(), models.ROWS)
    configure("layers = true")
    run = run_pytest("-k", "layers", DOUBLE_VERSION="10.08.0.double")
    assert run.code == 1 and "cannot hand out the tensors between its layers" in run.text


def test_a_float32_file_that_needs_converting_names_the_way_out(plan, configure, run_pytest):
    plan("m", narrowed(models.dense(), "float16"), models.ROWS, reference=models.dense())
    configure("layers = true\nprecision = 'fp16'")
    (message,) = run_pytest("-k", "layers", TRTCHECK_TENSORRT="tensorrt_rtx").failures().values()
    assert "no twin of it can be built" in message and "`build_from`" in message


def test_a_file_is_not_its_own_reference_and_a_source_has_to_fit(engines, cli):
    onnx.save(models.dense(), engines / "a.onnx")
    onnx.save(models.dense(), engines / "b.onnx")
    onnx.save(deep(1), engines / "other.onnx")
    done = cli("layers", engines / "a.onnx")
    assert done.code == 4 and "--reference" in done.text
    assert cli("layers", engines / "a.onnx", "--reference", engines / "b.onnx").code == 0
    done = cli("layers", engines / "a.onnx", "--reference", engines / "b.onnx", "--source", engines / "other.onnx")
    assert done.code == 4 and "takes ['h0'], and the engine ['x']" in done.text


def test_a_model_that_is_all_one_layer_is_unchecked(compared, quantized):
    body = "".join(f"h{n + 1} = MatMul(h{n}, w{n})\n" for n in range(60))
    turns = {f"w{n}": np.linalg.qr(weights(n, 32, 32))[0] for n in range(60)}
    model = make_model(f"(float[n,5,32] h0) => (float[n,5,32] h60) {{ {body} }}", **turns)
    result = compared(quantized(model, quant_format=quantization.QuantFormat.QOperator, reduce_range=True), model)
    assert result.is_unchecked and "Too few tensors were matched" in result.message


def test_no_quantizer_excuses_nan(compared, quantized):
    graph = "(float[n,5,32] h0) => (float[n,5,32] y) { m = MatMul(h0, w)  s = Add(m, h0)  y = Neg(s) }"
    model = make_model(graph, w=weights(0, 32, 32))
    source = quantized(model, op_types_to_quantize=["MatMul"])
    (scale,) = (tensor for tensor in source.graph.initializer if tensor.name == "m_scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.array(np.inf, "f4"), scale.name))
    assert blamed(compared(source, model)) == [("s",)]


def test_a_coarse_bias_is_a_rounding_too(compared, quantized):
    graph = "(float[n,5,32] h0) => (float[n,5,32] y) { a = Mul(h0, big)  b = LayerNormalization(a, gain, bias)  y = Tanh(b) }"
    model = make_model(graph, big=30.0, gain=weights(0, 32) + 1, bias=weights(1, 32))
    assert (result := compared(quantized(model), model)).outcome == "passed", result.message


def test_a_fault_that_thins_out_is_still_placed(compared):
    graph = "(float[4,8] x) => (float[4,8] y) {{ a = {}(x)  b = Mul(a, tiny)  c = Add(b, x)  d = Mul(c, big)  e = Tanh(d)  y = Add(e, c) }}"
    source, reference = (make_model(graph.format(first), tiny=3e-5, big=1e4) for first in ("Sin", "Cos"))
    assert blamed(compared(source, reference, "layers = true")) in ([("a",)], [("a", "b")])


def walked(tmp_path, steps, gain):
    """A subject whose second product has this gain. `steps` changes how some of its tensors are handed over."""
    for name, model in (("m", deep(4, shape="32,32")), ("faulty", deep(4, {1: gain}, "32,32"))):
        onnx.save(model, tmp_path / f"{name}.onnx")
    standard, faulty = (
        Standard(definitions.load(path), path, EnginePrecision("fp16"))
        for path in (tmp_path / "m.onnx", tmp_path / "faulty.onnx")
    )
    inputs = {"h0": np.random.default_rng(0).standard_normal((32, 32), "f4")}
    names = [f"{kind}{n + (kind == 'h')}" for n in range(4) for kind in "mth"]
    walk = Walk(standard, inputs, {})
    for name, value in faulty.plain.run(names, inputs).items():
        walk.take(name, steps.get(name, np.asarray)(value), is_guess=name in steps)
    return [layer for layer in walk.layers if layer.fault]


def test_a_wrong_layout_around_a_real_fault_is_not_taken_for_one(tmp_path):
    (layer,) = walked(tmp_path, {"m1": np.flipud, "t1": np.flipud}, gain=1.1)
    assert "m1" in layer.nodes and layer.error < 0.1


def test_nothing_more_is_blamed_behind_a_gross_fault_whose_layout_was_guessed(tmp_path):
    (layer,) = walked(tmp_path, {"m1": np.flipud, "t1": np.flipud}, gain=-30)
    assert "m1" in layer.nodes


def test_a_gross_fault_in_each_small_branch_is_blamed_in_each_and_no_moved_factor_undoes_it(tmp_path):
    """As in SegFormer, whose attention has its scale moved to the queries."""
    block = "a{0} = MatMul(h{0}, w)  b{0} = MatMul(a{0}, small)  c{0} = Add(h{0}, b{0})  q{0} = MatMul(c{0}, w)  h{1} = MatMul(q{0}, w)"
    graph = f"(float[32,32] h0) => (float[32,32] h3) {{ {'  '.join(block.format(n, n + 1) for n in range(3))} }}"
    w = np.linalg.qr(weights(0, 32, 32))[0]
    small = weights(1, 32, 32) / 500
    onnx.save(make_model(graph, w=w, small=small), path := tmp_path / "m.onnx")
    h = np.random.default_rng(0).standard_normal((32, 32), "f4")
    walk = Walk(Standard(definitions.load(path), path, EnginePrecision("fp16")), {"h0": h}, {})
    for n in range(3):
        a = np.flipud(h) @ w
        c = h + a @ small
        h = c @ w @ w
        walk.take(f"a{n}", a, is_guess=True)
        walk.take(f"b{n}", a @ small)
        walk.take(f"c{n}", c)
        walk.take(f"q{n}", c @ w / 3, is_guess=True)
        walk.take(f"h{n + 1}", h)
    assert [layer.tensor for layer in walk.layers if layer.fault] == ["a0", "a1", "a2"]
