"""Outputs that belong together, and what ties excuse in them."""

import numpy as np
import pytest

from trtcheck.cli.demo.models import make_model, weights

ANCHORS = {"x": np.random.default_rng(0).standard_normal((2, 2000, 8), np.float32)}
HEAD = """
    l = MatMul(x, v)  s = Sigmoid(l)  b = MatMul(x, w)  t = Sigmoid(b)  all = Mul(t, size)
    scores, order = TopK(s, k)  column = Unsqueeze(order, last)  places = Expand(column, four)
    boxes = GatherElements <axis = 1> (all, places)  c = ArgMax <axis = 2, keepdims = 0> (x)  labels = GatherElements <axis = 1> (c, order)
"""
# The scores lie so close together that rounding reorders nearly all of them.
CONSTANTS = {"v": weights(0, 8) / 10, "w": weights(1, 8, 4), "size": 640.0, "k": [100], "last": [2], "four": [1, 1, 4]}
APART = make_model(
    f"(float[n,2000,8] x) => (float[n,100,4] boxes, float[n,100] scores, int64[n,100] labels) {{ {HEAD} }}", **CONSTANTS
)
JOINED = make_model(
    f"(float[n,2000,8] x) => (float[n,100,5] y) {{ {HEAD}  u = Unsqueeze(scores, last)  y = Concat <axis = 2> (boxes, u) }}",
    **CONSTANTS,
)


def in_float16():
    x, v, w = (array.astype(np.float16) for array in (ANCHORS["x"], CONSTANTS["v"], CONSTANTS["w"]))
    every_score, every_box = ((1 / (1 + np.exp(-(x @ part).astype("f4")))).astype("f2") for part in (v, w))
    order = np.argsort(-every_score, 1)[:, :100]
    boxes = np.take_along_axis(every_box * np.float16(640), order[..., None], 1).astype("f4")
    scores, labels = (np.take_along_axis(part, order, 1) for part in (every_score.astype("f4"), x.argmax(2)))
    return {"boxes": boxes, "scores": scores, "labels": labels}


def status(loaded, outputs):
    return loaded.judge.compare(outputs, loaded.run(ANCHORS), ANCHORS).status


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda found: {}, "ok"),
        (lambda found: {"boxes": found["boxes"] * 1.03}, "failed"),
        (lambda found: {"boxes": found["boxes"] + 12}, "failed"),
        (lambda found: {"labels": np.roll(found["labels"], 1, 1)}, "failed"),
        (lambda found: {name: value[:, ::-1] for name, value in found.items()}, "failed"),
    ],
    ids=["honest", "scaled", "moved", "labels of other boxes", "reversed"],
)
def test_ties_excuse_an_order_and_no_error(reference, spoil, verdict):
    loaded, found = reference(APART, "fp16"), in_float16()
    assert (found["labels"] != loaded.run(ANCHORS)["labels"]).mean() > 0.2
    assert status(loaded, found | spoil(found)) == verdict


@pytest.mark.parametrize(("gain", "verdict"), [(1, "ok"), (1.04, "failed")])
def test_the_same_for_one_tensor_that_holds_it_all(reference, gain, verdict):
    found = in_float16()
    y = np.concatenate([found["boxes"], found["scores"][..., None]], 2) * np.float32(gain)
    assert status(reference(JOINED, "fp16"), {"y": y}) == verdict


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [("boxes, scores = boxes[:, ::-1], scores[:, ::-1]", "passed"), ("boxes = boxes[:, ::-1]", "failed")],
)
def test_unordered_outputs_are_matched_together(plan, check, configure, fault, outcome):
    text = "(float[2,6,8] x) => (float[2,6,4] boxes, float[2,6] scores) { boxes = MatMul(x, w)  scores = MatMul(x, v) }"
    plan("m", make_model(text, w=CONSTANTS["w"], v=CONSTANTS["v"]), {}, fault=fault)
    configure("outputs.boxes.compare = 'unordered'\noutputs.scores.compare = 'unordered'")
    result = check("accuracy", examples=2)
    assert result.outcome == outcome and (outcome == "passed" or "rows of 'boxes' and 'scores'" in result.message)


@pytest.mark.parametrize(("y", "kind"), [([0.9], None), ([np.nan], "nan"), ([], "shape")])
def test_a_tie_excuses_a_length_and_no_nan(reference, y, kind):
    loaded = reference(
        make_model("(float[3] x) => (float[?] y) { o = Greater(x, t)  y = Compress(x, o) }", t=0.3), "fp16"
    )
    inputs = {"x": np.float32([0.9, 0.30001, 0.1])}
    findings = loaded.judge.compare({"y": np.float32(y)}, loaded.run(inputs), inputs).findings
    assert [finding.kind for finding in findings] == ([kind] if kind else [])
