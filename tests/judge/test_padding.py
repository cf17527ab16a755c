"""Outputs at padding that has nothing to attend to are not compared: in a run, and wherever its calls are made again."""

import json
import runpy
import sys

import numpy as np
import pytest

from tests import models
from tests.plans import bounds
from trtcheck import assert_matches
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.core import Mask
from trtcheck.judge.padding import Padding

TOKENS = {"x": bounds([1, 1, 4], [2, 8, 4], [4, 20, 4]), "attention_mask": bounds([1, 1], [2, 8], [4, 20])}
ATTENTION = """(float[b,s,4] x, int64[b,s] attention_mask) => (float[b,s,4] y) {
    k = Transpose <perm = [0,2,1]> (x)  a = MatMul(x, k)  h = Equal(attention_mask, zero)  u = Unsqueeze(h, axis)
    m = Where(u, low, a)  p = Softmax(m)  y = MatMul(p, x) }"""
LEFT = "left = np.cumsum(attention_mask, 1) == 0\n"


def test_only_the_outputs_at_left_padding_are_excused(plan, check, first_finding):
    model = make_model(ATTENTION, zero=0, axis=[1], low=-1e4)
    plan("m", model, TOKENS, fault=f"{LEFT}y[left] = np.nan")
    assert check("accuracy").outcome == "passed"
    for places in ("left.any(1), -1", "(attention_mask == 0) & ~left"):
        plan("m", model, TOKENS, fault=f"{LEFT}y[{places}] *= 1.1")
        assert first_finding().headline == "'y' is wrong"


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1)])
def test_left_padding_is_found_in_any_layout(plan, check, order):
    graph = ATTENTION.replace("[b,s,4] y", "[?,?,?] y").replace("y = MatMul(p, x)", f"o = MatMul(p, x)  y = Transpose <perm = {list(order)}> (o)")  # fmt: skip
    plan("m", make_model(graph, zero=0, axis=[1], low=-1e4), TOKENS, fault=f"{LEFT}y.transpose{order}[left] += 1")
    assert check("accuracy").outcome == "passed"


CAUSAL = ATTENTION.replace("p = Softmax(m)", "s = Shape(m)  e = Expand(low, s)  t = Trilu(e, one)  c = Add(m, t)  p = Softmax(c)")  # fmt: skip


def test_a_reference_that_is_nan_only_at_left_padding_checks_the_rest(plan, check, first_finding):
    model = make_model(CAUSAL, zero=0, one=1, axis=[1], low=-np.inf)
    plan("m", model, TOKENS)
    assert list(check("accuracy").counts) == ["ok"]
    plan("m", model, TOKENS, fault=f"{LEFT}y[left.any(1), -1] *= 1.1")
    assert first_finding().headline == "'y' is wrong"


def test_the_assertion_excuses_left_padding_too(reference):
    truth = reference(make_model(ATTENTION, zero=0, axis=[1], low=-1e4))
    inputs = {"x": weights(0, 1, 3, 4).astype("f"), "attention_mask": np.array([[0, 1, 1]])}
    assert_matches({"y": truth.run(inputs)["y"] * np.float32([[[2], [1], [1]]])}, truth, inputs)
    with pytest.raises(AssertionError, match="'y' is wrong"):
        assert_matches({"y": truth.run(inputs)["y"] * np.float32([[[1], [2], [1]]])}, truth, inputs)


def test_a_reference_whose_nan_spreads_from_left_padding_gets_none(plan, check, cli, engines):
    graph = CAUSAL.replace("y = MatMul(p, x)", "o = MatMul(p, x)  y = CumSum(o, one)")
    path = plan("m", make_model(graph, zero=0, one=1, axis=[1], low=-np.inf), TOKENS)
    assert "no finite result with padding on the left" in cli("inspect", path).text
    assert list(check("accuracy").counts) == ["ok"]


def test_an_output_may_have_the_batch_and_the_tokens_on_one_axis(plan, check, first_finding):
    graph = ATTENTION.replace("[b,s,4] y", "[?,4] y").replace("y = MatMul(p, x)", "o = MatMul(p, x)  y = Flatten <axis = 2> (o)")  # fmt: skip
    model = make_model(graph, zero=0, axis=[1], low=-1e4)
    plan("m", model, TOKENS, fault=f"{LEFT}y[left.ravel()] += 1")
    assert check("accuracy").outcome == "passed"
    plan("m", model, TOKENS, fault=f"{LEFT}y[(np.roll(left, 1, 1) & ~left).ravel()] += 1")
    assert first_finding().headline == "'y' is wrong"


HIDING, HIDDEN = models.hiding(), {"x": TOKENS["x"], "hide": TOKENS["attention_mask"]}


def test_a_bundle_goes_green_once_only_the_padding_differs(failing, plan, cli, engines, monkeypatch):
    folder = failing(model=HIDING, profile=HIDDEN, fault=models.AFTER_PADDING)
    (engines / "m.onnx").unlink()
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    script = runpy.run_path(str(folder / "repro.py"))["main"]
    assert (cli("replay", folder).code, script()) == (1, 1)
    plan("m", HIDING, HIDDEN, fault=models.AT_PADDING, reference=None)
    assert (cli("replay", folder).code, script()) == (0, 0)
    assert "polygraphy" not in (folder / "README.txt").read_text()


def test_the_map_of_the_error_leaves_the_padding_out(plan, check):
    plan("m", HIDING, HIDDEN, fault=models.AFTER_PADDING)
    cells = check("accuracy").error_map.cells
    assert not any(cells[0]) and max(map(max, cells)) == 1


def test_a_golden_knows_its_masks_with_no_onnx_file(plan, check, cli, engines, golden, tmp_path):
    plan("m", HIDING, HIDDEN)
    assert check("golden", update_golden=True).outcome == "passed"
    assert any(case["true_is"] for case in json.loads((golden / "m/manifest.json").read_text())["profiles"][0]["cases"])
    (engines / "m.onnx").unlink()
    plan("m", HIDING, HIDDEN, fault=models.AFTER_PADDING, reference=None)
    folder = tmp_path / check("golden").bundle
    assert cli("replay", folder).code == 1
    plan("m", HIDING, HIDDEN, fault=models.AT_PADDING, reference=None)
    assert (check("golden").outcome, cli("replay", folder).code) == ("passed", 0)


def test_a_precision_is_seen_whatever_lies_at_the_padding(plan, check, configure):
    plan("m", HIDING, HIDDEN, fault=f"y = y.astype('f2').astype('f')\n{models.AT_PADDING}")
    configure("inputs.hide.distributions = ['left']")
    assert check("accuracy", examples=0).precision_name == "fp16"


def test_locate_does_not_blame_a_node_that_differs_only_at_the_padding(candidate, cli):
    """The smallest piece does not read the mask."""
    graph = """(float[b,s,4] x, int64[b,s] attention_mask) => (float[b,s,4] y) {
        f = Cast <to = 1> (attention_mask)  kept = Unsqueeze(f, last)  padding = Sub(one, kept)
        noise = Mul(padding, level)  o = Add(x, noise)  y = Mul(o, gain) }"""
    source, truth = (make_model(graph, last=[2], one=1.0, level=level, gain=gain) for level, gain in ((3.0, 1.5), (1.0, 1.0)))  # fmt: skip
    profile = (
        "profiles = [{ x = { min = [1, 4, 4], max = [1, 8, 4] }, attention_mask = { min = [1, 4], max = [1, 8] } }]"
    )
    folder = candidate(
        source, truth, f"{profile}\ninputs.attention_mask = {{ padding = 'left', distributions = ['left'] }}"
    )
    assert "has 1 of 6 nodes:\n  Mul, which makes 'y'" in cli("locate", folder).text
    assert cli("replay", folder / "located/m-p0-locate").code == 1


@pytest.mark.contract
def test_an_engine_keeps_a_mask_that_it_does_not_read(plan, check):
    """As the pieces that `locate` builds do."""
    plan("m", make_model("(float[b,s,4] x, int64[b,s] attention_mask) => (float[b,s,4] y) { y = Tanh(x) }"), TOKENS)
    assert check("accuracy").coverage.unexercised == ["the input 'attention_mask' never changed an output"]


def windowed(low, tail="y = Identity(o)"):
    """Each token attends to itself and its two neighbours. `low` decides what a query gives whose keys are all masked."""
    graph = f"""(float[b,s,4] x, int64[b,s] attention_mask) => (float[?,?,4] y) {{
        k = Transpose <perm = [0,2,1]> (x)  a = MatMul(x, k)  h = Equal(attention_mask, zero)  u = Unsqueeze(h, axis)
        s = Shape(a)  e = Expand(low, s)  ahead = Trilu(e, two)  behind = Trilu <upper = 0> (e, less)
        keys = Where(u, low, none)  bias = Min(ahead, behind, keys)  m = Add(a, bias)  p = Softmax(m)  o = MatMul(p, x)  {tail} }}"""
    return make_model(graph, zero=0, two=2, less=-2, axis=[1], low=low, none=0.0, start=[0], end=[99], step=[2])


HALVED = "y = Slice(o, start, end, axis, step)"


@pytest.mark.parametrize("tail", ["y = Identity(o)", HALVED])
@pytest.mark.parametrize("low", [-1e30, -np.inf])
def test_right_padding_behind_a_window_is_excused_in_any_layout(plan, check, low, tail):
    plan("m", windowed(-1e30 if low == -np.inf else -np.inf, tail), TOKENS, reference=windowed(low, tail))
    result = check("accuracy")
    assert result.outcome == "passed" and result.counts["ok"] > 0.9 * sum(result.counts.values())


@pytest.mark.parametrize("low", [-1e30, -np.inf])
def test_right_padding_within_a_window_is_compared(plan, check, cli, tmp_path, monkeypatch, low):
    blind = "kept = attention_mask.sum(1, keepdims=True)\nat = np.arange(y.shape[1]) * attention_mask[:, :1]\ny[at > kept] = 7\n"
    plan("m", windowed(low), TOKENS, fault=f"{blind}y[(at == kept) & (kept + 1 < y.shape[1])] *= 1.1")
    result = check("accuracy")
    assert result.headline == "'y' is wrong"
    folder = tmp_path / result.bundle
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    script = runpy.run_path(str(folder / "repro.py"))["main"]
    assert (cli("replay", folder).code, script()) == (1, 1)
    plan("m", windowed(low), TOKENS, fault=blind)
    assert (cli("replay", folder).code, script()) == (0, 0)


def test_a_golden_with_nan_at_the_padding_still_judges(plan, check):
    plan("m", windowed(-np.inf), TOKENS)
    assert check("golden", update_golden=True).outcome == "passed"
    assert list(check("golden").counts) == ["ok"]
    plan("m", windowed(-np.inf), TOKENS, fault="y *= 1.1 if np.isnan(y).any() else 1")
    assert check("golden").outcome == "failed"


@pytest.mark.parametrize(("mask", "ids"), [("encoder_attention_mask", "tokens"), ("attention_mask", "decoder_tokens")])
def test_an_encoders_padding_excuses_nothing_of_the_decoder(plan, first_finding, mask, ids):
    graph = f"""(float[2,6,4] x, int64[2,6] {mask}, float[2,6,4] {ids}) => (float[2,6,4] y) {{
        k = Transpose <perm = [0,2,1]> (x)  a = MatMul({ids}, k)  h = Equal({mask}, zero)  u = Unsqueeze(h, axis)
        m = Where(u, low, a)  p = Softmax(m)  y = MatMul(p, x) }}"""
    plan("m", make_model(graph, zero=0, axis=[1], low=-1e4), fault=f"y[{mask}[:, 0] == 0, 0] *= 1.1")
    assert first_finding().headline == "'y' is wrong"


def test_only_tokens_behind_a_cache_are_the_end_of_a_mask():
    mask, tokens = {"mask": np.array([[0, 0, 0, 1, 1]])}, {"ids": np.zeros((1, 3))}
    places = (Padding({"mask": Mask()}, mask | tokens | more).places("y", (1, 3)) for more in ({}, {"past": np.zeros((1, 7, 2, 8))}))  # fmt: skip
    assert [found.tolist() for found in places] == [False, [[True, False, False]]]
