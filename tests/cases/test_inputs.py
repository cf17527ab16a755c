"""What is inferred and learned about valid inputs, and the cases that come of it."""

import numpy as np
import onnx
import pytest
from hypothesis import given

from tests import models
from tests.plans import bounds
from trtcheck.cases import corners, polygraphy, strategies
from trtcheck.cases.values import make_inputs
from trtcheck.commands.demo import models as demo
from trtcheck.commands.demo.text import make_model, weights
from trtcheck.config.discover import discover
from trtcheck.core import tensors
from trtcheck.core.errors import ConfigError
from trtcheck.core.specs import sizes_of
from trtcheck.execution.loaded import LoadedEngine

TABLE = {"table": weights(0, 30, 4)}
SIZES = bounds([1, 1], [2, 8], [4, 20])


@pytest.fixture
def load(plan, engines, configure):
    def make(model, profile, settings="", **options):
        plan("m", model, profile, **options)
        configure(settings)
        return LoadedEngine(discover([engines])[0])

    return make


@pytest.mark.parametrize(
    ("graph", "constants", "inferred"),
    [
        ("(int64[b,s] a) => (float[b,s,4] y) { y = Gather(table, a) }", TABLE, "a: 0 to 29 (indexes a table)"),
        ("(int32[b,s] a) => (float[b,s,4] y) { c = Cast <to = 7> (a)  d = Add(c, two)  y = Gather(table, d) }", {**TABLE, "two": 2}, "a: 0 to 27"),
        ("(int64[b,s] a) => (float[b,s,4] y, float[b,s] z) { y = Gather(table, a)  z = Gather(few, a) }", {**TABLE, "few": [1.0, 2.0]}, "a: 0 to 1 "),
        ("(int64[b,s] a) => (float[b,s,5] y) { y = OneHot(a, depth, pair) }", {"depth": 5, "pair": [0.0, 1.0]}, "a: 0 to 4"),
        ("(float[b,s] x, int64[b,s] a) => (float[b,s] y) { y = GatherElements <axis = 1> (x, a) }", {}, "a: below s"),
        ("(float[b,s] x, bool[b,s] a) => (float[b,s] y) { w = Where(a, x, low)  y = Softmax(w) }", {"low": -1e9}, "a: a mask (masks a Softmax)"),
        ("(float[b,s] x, float[b,s] pad_mask) => (float[b,s] y) { y = Mul(x, pad_mask) }", {}, "pad_mask: a mask (a mask, by its name)"),
        ("(float[b,s] a) => (float[b,s] y) { y = Log(a) }", {}, "a: 0.01 to 100.0 (feeds a Log)"),
        ("(int64[b,s] x, int64[b,s] a) => (int64[b,s] y) { y = Div(x, a) }", {}, "a: 1 to 100 (is a divisor)"),
        (
            """(bool c, int64[b,s] a) => (float[b,s,4] y) { y = If (c) <
                then_branch = t () => (float[b,s,4] p) { p = Gather(table, a) },
                else_branch = e () => (float[b,s,4] q) { r = Gather(table, a)  q = Neg(r) }> }""",
            TABLE,
            "a: 0 to 29",
        ),
        (
            """(float[b,s] x, int64[b] a) => (bool[b,s] y) {
                shape = Shape(x)  n = Gather(shape, one)  at = Range(zero, n, one)  column = Unsqueeze(a, last)  y = Less(at, column) }""",
            {"one": 1, "zero": 0, "last": [1]},
            "a: lengths up to s",
        ),
    ],
)  # fmt: skip
def test_values_are_inferred_from_the_graph(load, check, graph, constants, inferred):
    model = make_model(graph, **constants)
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.input}
    profile = {name: bounds(*(corner[:rank] for corner in vars(SIZES).values())) for name, rank in ranks.items()}
    assert any(line.startswith(inferred) for line in load(model, profile).valid_inputs(0).space.describe())
    result = check("accuracy")
    assert (result.outcome, list(result.counts)) == ("passed", ["ok"])


CACHE = "(float[{}] past, float[{}] new, float[{}] bias) => (float[t] y) {{ all = Concat <axis = 0> (past, new)  y = Add(all, bias) }}"
CACHE_PROFILE = {
    "past": bounds([0], [8], [30]),
    "new": bounds([1], [4], [10]),
    "bias": bounds([1], [12], [40]),
}
HALVED = "(float[1,1,h,w] x) => (float[1,1,h,w] y) { a = MaxPool <kernel_shape = [8,8], strides = [8,8]> (x)  b = Resize(a, , up)  y = Add(b, x) }"
POSITIONS = (
    "(float[s,4] x) => (float[s,4] y) { n = Shape <end = 1> (x)  p = Slice(table, zero, n, zero)  y = Add(x, p) }"
)


@pytest.mark.parametrize(
    ("model", "profile", "rules"),
    [
        (make_model(CACHE.format("p", "n", '"p + n"')), CACHE_PROFILE, ["bias_0 = p + n"]),
        (make_model(CACHE.format("p", "n", "total")), CACHE_PROFILE, ["total = p + n"]),
        (
            make_model("(float[?,?] a, float[?,?] b) => (float[?,?] y) { y = Add(a, b) }"),
            dict.fromkeys("ab", bounds([1, 1], [4, 4], [9, 9])),
            ["b_0 = a_0", "b_1 = a_1"],
        ),
        (
            make_model(HALVED, up=[1.0, 1.0, 8.0, 8.0]),
            {"x": bounds([1, 1, 8, 16], [1, 1, 32, 32], [1, 1, 64, 96])},
            ["h 8 to 64 in steps of 8", "w 16 to 96 in steps of 8"],
        ),
    ],
)
def test_sizes_are_derived_or_learned(load, check, model, profile, rules):
    space = load(model, profile).valid_inputs(0).space
    assert [str(dim).partition(" (")[0] for dim in space.dims.values() if dim.reason] == rules
    result = check("accuracy", examples=30)
    assert (result.outcome, list(result.counts)) == ("passed", ["ok"])


def test_the_unusable_share_is_reported(load, check):
    load(
        make_model(HALVED, up=[1.0, 1.0, 8.0, 8.0]),
        {"x": bounds([1, 1, 8, 8], [1, 1, 8, 32], [1, 1, 8, 104])},
    )
    assert check("accuracy").not_checked[0].startswith("86.6% of the profile's shapes")  # 13 widths of 97.


def test_a_profile_whose_max_cannot_run_fails_and_names_the_limit(load, check, configure):
    load(make_model(POSITIONS, **TABLE, zero=[0]), {"x": bounds([1, 4], [8, 4], [50, 4])})
    message = check("accuracy").message
    assert "the profile's max cannot run" in message and "s 1 to 30" in message
    configure("dims.s = { max = 30 }")
    assert check("accuracy").outcome == "passed"


def test_generated_cases_are_valid_and_within_the_profile(load):
    loaded = load(make_model(CACHE.format("p", "n", '"p + n"')), {**CACHE_PROFILE, "bias": bounds([5], [12], [20])})
    space, runtime = loaded.valid_inputs(0).space, loaded.runtime

    @given(strategies.cases(space))
    def valid(case):
        inputs = make_inputs(space, case)
        assert runtime.profiles[0].refusal(sizes_of(runtime.signature, inputs)) is None
        assert len(inputs["bias"]) == len(inputs["past"]) + len(inputs["new"])

    valid()


def test_corners(load):
    profile = {"image": bounds([1, 3, 4, 4], [4, 3, 50, 50], [8, 3, 200, 200])}
    space = load(demo.classifier(), profile).valid_inputs(0).space
    cases = corners.corners(space, 0)
    shapes = [space.shapes(case)["image"] for case in cases]
    assert shapes[:3] == list(vars(profile["image"]).values())
    assert {1, 2, 8} <= {shape[0] for shape in shapes}
    for axis in (2, 3):
        assert {4, 200, *(tile + side for tile in (8, 16, 32, 64, 128) for side in (-1, 0, 1))} <= {
            shape[axis] for shape in shapes
        }
    assert any(shape[2] % 2 and shape[3] % 2 and shape[2] != shape[3] for shape in shapes)
    values = {dict(case.values).get("image"): make_inputs(space, case)["image"] for case in cases}
    assert values["negative"].max() < 0 and not values["zeros"].any() and np.ptp(values["constant"]) == 0
    assert values["image"].max() == 255 and abs(values["large"]).max() > 1e3 > 1e-2 > abs(values["small"]).max()
    assert all(np.isfinite(array).all() for array in values.values())


def test_integers_reach_both_ends_and_pass_what_float32_holds(load):
    model = make_model(
        "(int64[n] a, uint8[n] b, bool[n] c) => (int64[n] x, uint8[n] y, bool[n] z) { x = Neg(a)  y = Identity(b)  z = Not(c) }"
    )
    space = load(model, dict.fromkeys("abc", bounds([1], [4], [9]))).valid_inputs(0).space
    inputs = [make_inputs(space, case) for case in corners.corners(space, 0)]
    a, b, c = (np.concatenate([case[name] for case in inputs]) for name in "abc")
    assert (a.astype(np.float32).astype(np.int64) != a).any() and a.min() < -(2**24)
    assert (b.min(), b.max(), c.min(), c.max()) == (0, 255, False, True)


def test_a_mask_is_a_prefix_with_a_one(load):
    space = load(demo.encoder(), models.TOKENS).valid_inputs(0).space

    @given(strategies.cases(space))
    def valid(case):
        mask = make_inputs(space, case)["attention_mask"]
        assert mask[:, 0].all() and (np.diff(mask) <= 0).all()

    valid()


def test_large_tensors_differ_between_seeds_and_repeat_within_one(load):
    space = load(models.doubler(), {"x": bounds([600_000, 8])}).valid_inputs(0).space
    first, again, other = (make_inputs(space, space.case(space.corner("opt"), seed))["x"] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and (first != other).mean() > 0.99
    assert abs(first.std() - 1) < 0.01


def test_a_seed_repeats_and_another_explores_even_in_ci(load, monkeypatch):
    monkeypatch.setenv("CI", "true")
    space = load(demo.classifier(), models.IMAGES).valid_inputs(0).space
    first, again, other = (strategies.draw_cases(space, 40, seed) for seed in (1, 1, 2))
    assert first == again and len(set(first)) == 40
    assert len(set(first) & set(other)) < 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("inputs.imag.range = [0, 1]", "inputs has no tensor 'imag'. Did you mean 'image'"),
        ("outputs.logit.atol = 1", "Did you mean 'logits'"),
        ("dims.hight = { multiple_of = 2 }", "Did you mean 'height'"),
        ("dims.height = 'wdth'", "Did you mean 'width'"),
        ("dims.height = '__import__(\"os\")'", "Use names of dimensions"),
        ("dims.height = 'width'\ndims.width = 'height'", "depend on each other"),
        ("dims.height = 'width + 100'", "no shape of profile 0 meets"),
        ("dims.height = { multiple_of = 64 }", "leaves no size"),
        ("inputs.image.distributions = ['normel']", "Did you mean 'normal'"),
    ],
)
def test_a_wrong_override(load, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(demo.classifier(), models.IMAGES, settings).valid_inputs(0)


def test_overrides_and_an_adjust_function(load, engines):
    (engines / "cases.py").write_text("def blank(inputs, rng):\n    inputs['image'][:, 0] = 0.25")
    settings = "adjust = 'cases.py:blank'\ninputs.image.range = [0, 1]\ndims.height = { multiple_of = 16 }\ndims.width = 'height // 2'"
    space = load(demo.classifier(), models.IMAGES, settings).valid_inputs(0).space
    for case in corners.corners(space, 0):
        image = make_inputs(space, case)["image"]
        assert image.shape[2:] in ((16, 8), (32, 16))
        assert 0 <= image.min() <= image.max() <= 1 and (image[:, 0] == 0.25).all()


WRITERS = {
    "npz": lambda path, x: np.savez(path, x=x.astype(np.float64)),
    "npy": np.save,
    "safetensors": lambda path, x: path.write_bytes(tensors.encode({"x": x})),
    "json": lambda path, x: path.write_bytes(polygraphy.encode_inputs([{"x": x * 0}, {"x": x}])),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_samples_are_run(plan, check, configure, engines, suffix):
    plan("m", models.dense(), models.ROWS, fault="if (x == 42).all(): y += 1")
    WRITERS[suffix](engines / f"réel 1.{suffix}", np.full((3, 8), 42, np.float32))
    configure(f"samples = '*.{suffix}'")
    assert f"x float32[3,8] (réel 1.{suffix}" in check("accuracy").message


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": np.zeros((2, 8))}, "Did you mean 'x'"),
        ({"x": np.zeros((99, 8))}, "No profile takes these inputs"),
        ({"x": np.full((2, 8), 1e300)}, "float32 cannot hold"),
        ({"x": np.array([{}], object)}, "cannot be read"),
    ],
)
def test_a_bad_sample_is_named(plan, check, configure, engines, arrays, message):
    plan("m", models.dense(), models.ROWS)
    np.savez(engines / "s.npz", **arrays)
    configure("samples = 's.npz'")
    result = check("accuracy")
    assert "s.npz: " in result.message and message in result.message


def test_a_case_over_the_memory_budget_is_refused_and_listed(plan, check, configure):
    plan("m", models.expander(), {"size": bounds([1, 1], [2, 3], [10**6, 10**6])})
    configure("memory_budget_mb = 1")
    result = check("accuracy")
    assert result.outcome == "passed" and result.counts["over budget"]
    assert "over budget: it needs over the 1 MB of memory_budget_mb" in result.not_checked[0]


def test_a_candidate_with_no_profile_gets_modest_sizes_and_says_so(engines, check, configure):
    onnx.save(demo.encoder(), engines / "m.onnx")
    configure("engine = 'm.onnx'\nonnx = 'm.onnx'")
    result = check("accuracy")
    assert result.outcome == "passed" and "(candidate)" in result.runtime
    assert "the sizes are a guess" in result.notes[0]
