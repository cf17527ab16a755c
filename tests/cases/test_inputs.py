"""The cases that come of a profile: corners, drawn ones, overrides and samples."""

import numpy as np
import onnx
import pytest

from tests import models
from tests.plans import bounds
from trtcheck.cases import corners, polygraphy, strategies
from trtcheck.cases.values import make_inputs
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model
from trtcheck.core import ConfigError, tensors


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
        ({"x": np.full((1, 8), {}, object)}, "cannot be read"),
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
    result = check("accuracy", examples=0)
    assert result.outcome == "passed" and result.counts["over budget"]
    assert "over budget: it needs over the 1 MB of memory_budget_mb" in "".join(result.not_checked)


def test_a_candidate_with_no_profile_gets_modest_sizes_and_says_so(engines, check, configure):
    for name in ("m.onnx", "copy.onnx"):
        onnx.save(demo.encoder(), engines / name)
    configure("engine = 'copy.onnx'\nonnx = 'm.onnx'")
    result = check("accuracy", examples=0)
    assert result.outcome == "passed" and "(candidate)" in result.runtime
    assert "the sizes are a guess" in result.notes[0]
