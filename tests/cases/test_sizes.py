"""Rules about sizes: derived from the graph, named, or learned by running the reference."""

import pytest
from hypothesis import given

from tests.plans import bounds
from trtcheck.cases import strategies
from trtcheck.cases.values import make_inputs
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.core import sizes_of
from trtcheck.references.onnx import OnnxReference

CACHE = "(float[{}] past, float[{}] new, float[{}] bias) => (float[t] y) {{ all = Concat <axis = 0> (past, new)  y = Add(all, bias) }}"
CACHE_PROFILE = {"past": bounds([0], [8], [30]), "new": bounds([1], [4], [10]), "bias": bounds([1], [12], [40])}
ONE_TOKEN = {**CACHE_PROFILE, "new": bounds([1], [1], [10]), "bias": bounds([1], [9], [40])}
# As in transformers, a mask that is too long is cut.
CUT = CACHE.replace("y = Add(all, bias)", "end = Shape(all)  part = Slice(bias, zero, end)  y = Add(all, part)")
HALVED = "(float[1,1,h,w] x) => (float[1,1,h,w] y) { a = MaxPool <kernel_shape = [8,8], strides = [8,8]> (x)  b = Resize(a, , up)  y = Add(b, x) }"
POSITIONS = "(float[s,4] x) => (float[s,4] y) { n = Shape <end = 1> (x)  p = Slice(table, zero, n, zero)  y = Add(x, p) }"  # fmt: skip
TWO = "(float[{}] a, float[{}] b) => (float[?,?] y) {{ y = Add(a, b) }}"


def with_bias(graph, size, **constants):
    """ONNX's parser takes a quoted dimension only from 1.22."""
    model = make_model(graph.format("p", "n", "total"), **constants)
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = size
    return model


def pyramid():
    down = "  ".join(f"f{n + 1} = Conv <strides = [2], pads = [1,1]> (f{n}, w)" for n in range(5))
    up = "u = Resize(f5, , twice)  c = Concat <axis = 1> (f4, u)  v = Resize(c, , twice)  y = Concat <axis = 1> (f3, v)"
    return make_model(f"(float[1,1,h] f0) => (float[1,3,?] y) {{ {down}  {up} }}", w=weights(0, 1, 1, 3), twice=[1.0, 1.0, 2.0])  # fmt: skip


@pytest.mark.parametrize("derives", [True, False], ids=["derived", "learned"])
@pytest.mark.parametrize(
    ("model", "profile", "rules"),
    [
        (with_bias(CACHE, "p + n"), CACHE_PROFILE, ["bias_0 = p + n"]),
        (make_model(CACHE.format("p", "n", "total")), CACHE_PROFILE, ["total = p + n"]),
        (make_model(CACHE.format("N", "S", "E")), CACHE_PROFILE, ["E = N + S"]),
        (with_bias(CACHE, "p + 1"), ONE_TOKEN, ["bias_0 = p + n"]),
        (with_bias(CUT, "p + 1", zero=[0]), ONE_TOKEN, ["bias_0 = p + n"]),
        (make_model(CUT.format("p", "n", "total"), zero=[0]), CACHE_PROFILE, ["total = p + n"]),
        (make_model(TWO.format("?,?", "?,?")), dict.fromkeys("ab", bounds([1, 1], [4, 4], [9, 9])), ["b_0 = a_0", "b_1 = a_1"]),
        (make_model(TWO.format("s10,4", "s86,4")), dict.fromkeys("ab", bounds([1, 4], [2, 4], [4, 4])), ["s86 = s10"]),
        (make_model(HALVED, up=[1.0, 1.0, 8.0, 8.0]), {"x": bounds([1, 1, 8, 16], [1, 1, 32, 32], [1, 1, 64, 96])}, ["h 8 to 64 in steps of 8", "w 16 to 96 in steps of 8"]),
    ],
)  # fmt: skip
def test_rules(load, monkeypatch, derives, model, profile, rules):
    if not derives:
        monkeypatch.setattr(OnnxReference, "equations", lambda *_: [])
    loaded = load(model, profile)
    valid = loaded.valid_inputs(0)
    found = [sorted(str(dim).partition(" (")[0].split()) for dim in valid.space.dims.values() if dim.reason]
    assert (found, valid.refusals) == ([sorted(rule.split()) for rule in rules], {})
    for case in strategies.draw_cases(valid.space, 30, 0):
        assert loaded.reference.run(make_inputs(valid.space, case))


def test_a_pyramid_gets_all_its_sizes_and_the_others_are_not_called_unchecked(load, check):
    space = load(pyramid(), {"f0": bounds([1, 1, 64], [1, 1, 96], [1, 1, 128])}).valid_inputs(0).space
    assert space.describe()[0] == "h 64, 89 to 96, 121 to 128 (the graph needs it)"
    result = check("accuracy")
    assert (list(result.counts), result.not_checked, result.coverage.sizes["h"].tried) == (["ok"], [], 17)


def test_without_inference_a_pyramids_multiple_is_learned(load, monkeypatch):
    monkeypatch.setattr(OnnxReference, "equations", lambda *_: [])
    space = load(pyramid(), {"f0": bounds([1, 1, 64], [1, 1, 128], [1, 1, 256])}).valid_inputs(0).space
    assert list(space.dims["h"].sizes) == list(range(64, 257, 32))


def test_tied_batch_axes_are_mixed_together(load, check):
    load(make_model(TWO.format("s10,4", "s86,4")), dict.fromkeys("ab", bounds([1, 4], [2, 4], [4, 4])))
    assert check("batch").outcome == "passed"


def test_an_equation_never_rules_out_the_size_that_runs(load):
    """A traced export has fixed the length, of which shape inference sees only the broadcast."""
    graph = "(float[n,1] x) => (float[5,1] y) { r = Reshape(x, five)  a = Add(x, r)  y = Add(a, r) }"
    valid = load(make_model(graph, five=[5, 1]), {"x": bounds([1, 1], [5, 1], [9, 1])}).valid_inputs(0)
    assert valid.space.admits({"n": 5}) and list(valid.refusals) == ["min", "max"]


def test_a_corner_that_broadcasts_is_kept(load):
    profile = {"a": bounds([1, 4], [4, 4], [8, 4]), "b": bounds([1, 4], [1, 4], [8, 4])}
    valid = load(make_model(TWO.format("n,4", "m,4")), profile).valid_inputs(0)
    assert not valid.refusals and "graph" not in valid.space.dims["m"].reason


@pytest.mark.parametrize(
    ("model", "profile", "limit", "rule"),
    [
        (make_model(POSITIONS, table=weights(0, 30, 4), zero=[0]), {"x": bounds([1, 4], [8, 4], [50, 4])}, "s 1 to 30", "s = { max = 30 }"),
        (pyramid(), {"f0": bounds([1, 1, 64], [1, 1, 96], [1, 1, 100])}, "h 64, 89 to 96", "h = { multiple_of = 32 }"),
    ],
)  # fmt: skip
def test_a_profile_whose_max_cannot_run_fails_and_names_the_limit(load, check, configure, model, profile, limit, rule):
    load(model, profile)
    message = check("accuracy").message
    assert "the profile's max cannot run" in message and limit in message
    configure(f"dims.{rule}")
    assert check("accuracy").outcome == "passed"


def test_generated_cases_are_valid_and_within_the_profile(load):
    loaded = load(with_bias(CACHE, "p + n"), {**CACHE_PROFILE, "bias": bounds([5], [12], [20])})
    space, runtime = loaded.valid_inputs(0).space, loaded.runtime

    @given(strategies.cases(space))
    def valid(case):
        inputs = make_inputs(space, case)
        assert runtime.profiles[0].refusal(sizes_of(runtime.signature, inputs)) is None
        assert len(inputs["bias"]) == len(inputs["past"]) + len(inputs["new"])

    valid()


def test_a_few_sizes_are_run_and_inference_is_left_for_when_one_is_refused(load, monkeypatch):
    asked, equations = [], OnnxReference.equations
    monkeypatch.setattr(OnnxReference, "equations", lambda *arguments: asked.append(1) or equations(*arguments))
    plain = load(make_model("(float[n] x) => (float[n] y) { y = Relu(x) }"), {"x": bounds([1], [4], [8])})
    assert plain.valid_inputs(0).space.shape_count == 8 and not asked
    space = load(pyramid(), {"f0": bounds([1, 1, 92], [1, 1, 96], [1, 1, 98])}).valid_inputs(0).space
    assert space.describe()[0] == "h 92 to 96 (the graph needs it)"
