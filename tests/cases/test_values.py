"""The values that the graph, a name or a setting gives an input."""

import numpy as np
import pytest
from hypothesis import given

from tests import models
from tests.opsets import needs_opset
from tests.plans import bounds
from trtcheck.cases import corners, strategies
from trtcheck.cases.values import make_inputs
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.core import ConfigError

TABLE = {"table": weights(0, 30, 4)}
SIZES = {"b": (1, 2, 4), "s": (1, 8, 20), "past": (0, 4, 12), "total": (1, 12, 32)}


def profile_of(model):
    def corner(value, which):
        return [dim.dim_value or SIZES[dim.dim_param][which] for dim in value.type.tensor_type.shape.dim]

    return {value.name: bounds(*(corner(value, which) for which in range(3))) for value in model.graph.input}


@pytest.fixture
def space_of(load):
    return lambda model, settings="", **options: (
        load(model, profile_of(model), settings, **options).valid_inputs(0).space
    )


def at_corners(space):
    return [make_inputs(space, case) for case in corners.corners(space, 0)]


MASKED = "(float[b,s] x, {}[b,s] {}) => (float[b,s] y) {{ {} }}"
LOW = {"low": -1e9, "one": 1.0, "zero": 0.0}
SINES = "({}[b] a) => (float[b,3] y) {{ f = Cast <to = 1> (a)  k = Mul(f, gain)  c = Unsqueeze(k, last)  p = Mul(c, rates)  y = Sin(p) }}"
BATCHED_NMS = """(float[1,s,4] a, float[1,1,s] scores, int64[s] c) => (int64[?,3] y) { f = Cast <to = 1> (c)  u = Unsqueeze(f, last)
    apart = Mul(u, far)  moved = Add(a, apart)  y = NonMaxSuppression(moved, scores, most, overlap) }"""
NMS = {"last": [1], "far": 2000.0, "most": [50], "overlap": [0.5]}
RATES = {"last": [1], "rates": [1.0, 0.1, 0.01]}


@pytest.mark.parametrize(
    ("graph", "constants", "inferred"),
    [
        ("(int64[b,s] a) => (float[b,s,4] y) { y = Gather(table, a) }", TABLE, "a: 0 to 29 (indexes a table)"),
        ("(int32[b,s] a) => (float[b,s,4] y) { c = Cast <to = 7> (a)  d = Add(c, two)  y = Gather(table, d) }", {**TABLE, "two": 2}, "a: 0 to 27"),
        ("(int64[b,s] a) => (float[b,s,4] y) { d = Mul(a, two)  y = Gather(table, d) }", {**TABLE, "two": 2}, "a: 0 to 14"),
        ("(int64[b,s] a) => (float[b,s,4] y, float[b,s] z) { y = Gather(table, a)  z = Gather(few, a) }", {**TABLE, "few": [1.0, 2.0]}, "a: 0 to 1 "),
        ("(int64[b,s] a) => (float[b,s,5] y) { y = OneHot(a, depth, pair) }", {"depth": 5, "pair": [0.0, 1.0]}, "a: 0 to 4"),
        ("(int64[b,2] a) => (float[b] y) { y = GatherND(table, a) }", TABLE, "a: 0 to 3"),
        ("(float[b,s] x, int64[b,s] a) => (float[b,s] y) { y = GatherElements <axis = 1> (x, a) }", {}, "a: below s"),
        ("(float[b,2,9,9] x, float[s,4] r, int64[s] a) => (float[s,2,1,1] y) { y = RoiAlign(x, r, a) }", {}, "a: below b"),
        ("(float[b,2,9,9] x, float[s,4] r, int64[s] a) => (float[s,2,1,1] y) { y = RoiAlign <spatial_scale = 0.25> (x, r, a) }", {}, "r: boxes all over 9 x 9 cells of 4"),
        ("(float[b,1,5,5] x, float[b,s,3,2] a) => (float[b,1,s,3] y) { y = GridSample(x, a) }", {}, "a: -1.0 to 1.0, or -1.5 to 1.5"),
        (MASKED.format("bool", "a", "w = Where(a, x, low)  y = Softmax(w)"), LOW, "a: a mask with 0 on padding (masks a Softmax)"),
        (MASKED.format("bool", "a", "w = Where(a, low, x)  y = Softmax(w)"), LOW, "a: a mask with 1 on padding (masks a Softmax)"),
        (MASKED.format("float", "a", "n = Sub(one, a)  m = Mul(n, low)  w = Add(x, m)  y = Softmax(w)"), LOW, "a: a mask with 0 on padding"),
        (MASKED.format("float", "a", "m = Mul(a, low)  w = Add(x, m)  y = Softmax(w)"), LOW, "a: a mask with 1 on padding"),
        (MASKED.format("float", "mask", "w = Add(x, mask)  y = Softmax(w)"), {}, "mask: a mask with -10000 on padding"),
        (MASKED.format("float", "a", "m = Mul(a, gain)  w = Add(x, m)  y = Softmax(w)"), {"gain": 100.0}, "a: any values"),
        (MASKED.format("float", "pad_mask", "y = Mul(x, pad_mask)"), {}, "pad_mask: a mask with 0 on padding (zeroes padding)"),
        (MASKED.format("bool", "mask", "y = Where(mask, zero, x)"), LOW, "mask: a mask with 1 on padding (zeroes padding)"),
        (MASKED.format("bool", "mask", "n = Neg(x)  y = Where(mask, n, x)"), {}, "mask: a mask with 0 or 1 on padding (by its name)"),
        ("(float[b,1,s,4] mask_input) => (float[b,1,s,4] y) { y = Tanh(mask_input) }", {}, "mask_input: any values"),
        ("(float[b,s] x, float[1] has_mask) => (float[b,s] y) { n = Sub(one, has_mask)  y = Mul(n, x) }", LOW, "has_mask: 0.0 to 1.0 (blends"),
        ("(float[b,s] a) => (float[b,s] y) { y = Log(a) }", {}, "a: 0.01 to 100.0 (feeds a Log)"),
        ("(float[b,s] a) => (float[b,s] y) { n = Sub(one, a)  p = Log(a)  q = Log(n)  y = Sub(p, q) }", LOW, "a: 0.01 to 0.99 "),
        ("(float[b,s] a) => (float[b,s] y) { q = Mul(a, a)  d = Sub(one, q)  y = Sqrt(d) }", LOW, "a: -0.99 to 0.99 (keeps the reference finite)"),
        ("(float[b,s,4] x, float[b,s,1] x_mask) => (float[b,s,4] y) { y = Mul(x, x_mask) }", {}, "x_mask: one of 0, 1 "),
        ("(float[b,4,s] x, float[b,1,s] x_mask) => (float[b,4,s] y) { y = Mul(x, x_mask) }", {}, "x_mask: a mask with 0 on padding"),
        (BATCHED_NMS, NMS, "a: boxes within 0.0 to 1.0\nc: 0 to 2 "),
        (
            """(float[b,s] x, int64[b] a) => (float[b,s] y) { k = Shape(a)  sorted, order = TopK(a, k)
                y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, sorted) }""",
            {},
            "a: lengths up to s",
        ),
        ("(float[b,s] a) => (float[b,s] y) { y = Acosh(a) }", {}, "a: 1.0 to 100.0"),
        ("(float[b,s] a) => (float[b,s] y) { y = Atanh(a) }", {}, "a: -0.99 to 0.99"),
        ("(float[b,s] a) => (float[b,s] y) { y = Pow(a, e) }", {"e": 2.2}, "a: 0.01 to 100.0"),
        ("(float[b,s] a) => (float[b,s] y) { y = Pow(a, e) }", {"e": 2.0}, "a: any values"),
        ("(int64[b,s] x, int64[b,s] a) => (int64[b,s] y) { y = Div(x, a) }", {}, "a: 1 to 100 (is a divisor)"),
        (SINES.format("float"), {**RATES, "gain": 1.0}, "a: 0.0 to 1.0, or 0.0 to 1000.0 (is a timestep)"),
        (SINES.format("float"), {**RATES, "gain": 1000.0}, "a: 0.0 to 1.0 (is a timestep)"),
        (SINES.format("int64"), {**RATES, "gain": 1.0}, "a: 0 to 999 (is a timestep)"),
        ("(float[b,2] x, int64[b,2] a) => (float[b,2] y) { f = Cast <to = 1> (a)  y = Mul(x, f) }", {}, "a: 64 to 1280"),
        ("(float[b,s] x, int64 a) => (float[b,s] y) { c = Equal(a, rate)  y = Where(c, x, one) }", {**LOW, "rate": 16000}, "a: one of 8000, 16000 "),
        ("(float[b,s] x, int64 a) => (float[b,s] y) { c = Cast <to = 9> (a)  y = Where(c, x, one) }", LOW, "a: one of 0, 1 "),
        ("(float[b,s] x, int64 a) => (float[b,s] y) { c = Less(a, most)  y = Where(c, x, one) }", {**LOW, "most": 5000}, "a: any values, often 4999, 5000, 5001"),
        ("(int64[b,s] a) => (float[b,s,4] y, bool[b,s] z) { y = Gather(table, a)  z = Equal(a, pad) }", {**TABLE, "pad": 7}, "a: 0 to 29, often 7 "),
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
def test_values_are_inferred_from_the_graph(plan, check, graph, constants, inferred):
    model = make_model(graph, **constants)
    plan("m", model, profile_of(model))
    result = check("accuracy", examples=4)
    for start in inferred.split("\n"):
        assert any(line.startswith(start) for line in result.inferred), result.inferred
    assert (result.outcome, list(result.counts)) == ("passed", ["ok"])
    assert not [line for line in result.coverage.unexercised if "never taken" in line]


@pytest.mark.parametrize(
    ("graph", "opset", "inferred"),
    [
        pytest.param("(float[b,1,s,4] x, int64[b,s] a) => (float[b,1,s,4] y) { y = RotaryEmbedding(x, table, table, a) }", 23, "a: positions", marks=needs_opset(23)),
        pytest.param("(float[b,20,4] cache, float[b,s,4] x, int64[b] a) => (float[b,20,4] y) { y = TensorScatter(cache, x, a) }", 24, "a: up to 20 - s", marks=needs_opset(24)),
    ],
)  # fmt: skip
def test_indices_of_a_decoders_own_operators(plan, check, graph, opset, inferred):
    model = make_model(graph, table=weights(0, 24, 2))
    model.opset_import[0].version = opset
    plan("m", model, profile_of(model))
    result = check("accuracy", examples=4)
    assert result.inferred[-1].startswith(inferred)
    assert (result.outcome, list(result.counts)) == ("passed", ["ok"])


def sides_of(space, name, keep):
    rows = [row == keep for inputs in at_corners(space) for row in inputs[name] if len(row) > 1]
    return {"none" if row.all() else "right" if row[0] else "left" for row in rows if row.any()}


@pytest.mark.parametrize(
    ("settings", "keep", "sides"),
    [("", 1, "none left right"), ("padding = 'left'", 1, "none left"), ("padding = 'right'\ntrue_is = 'padding'", 0, "none right")],
)  # fmt: skip
def test_the_sides_of_a_mask(load, settings, keep, sides):
    space = load(demo.encoder(), models.TOKENS, f"[engines.m.inputs.attention_mask]\n{settings}").valid_inputs(0).space
    assert sides_of(space, "attention_mask", keep) == set(sides.split())

    @given(strategies.cases(space))
    def has_one_run_in_each_row(case):
        kept = make_inputs(space, case)["attention_mask"] == keep
        assert kept.any(1).all() and (np.diff(kept).sum(1) <= 1).all()

    has_one_run_in_each_row()


def test_a_mask_that_is_not_sure_is_unpadded_in_both_readings(space_of):
    space = space_of(make_model(MASKED.format("bool", "mask", "n = Neg(x)  y = Where(mask, n, x)")))
    rows = [row for inputs in at_corners(space) for row in inputs["mask"] if len(row) > 1]
    assert any(row.all() for row in rows) and any(not row.any() for row in rows)


STEP = """(float[b,past,4] cache, int64[b,s] position_ids{}) => (float[b,total,4] y) {{
    new = Gather(long, position_ids)  all = Concat <axis = 1> (cache, new)  {} }}"""


def test_positions_go_on_from_the_cache(space_of):
    space = space_of(make_model(STEP.format("", "y = Neg(all)"), long=weights(0, 40, 4)))
    inputs = make_inputs(space, space.case({"b": 2, "past": 5, "s": 3}))
    assert inputs["position_ids"].tolist() == [[5, 6, 7]] * 2


def test_positions_count_what_the_mask_keeps(space_of):
    graph = STEP.format(", float[b,total] mask", "m = Unsqueeze(mask, last)  y = Mul(all, m)")
    space = space_of(make_model(graph, long=weights(0, 40, 4), last=[2]))
    counting = [case for case in corners.corners(space, 0) if "position_ids" not in dict(case.values)]
    for inputs in (make_inputs(space, case) for case in counting):
        assert inputs["position_ids"][:, -1].tolist() == (inputs["mask"].sum(1) - 1).tolist()


BAGS = """(int64[s] ids, int64[b] {0}) => (float[1,4] y) {{
    rows = Gather(table, ids)  first = Gather({0}, zero)  last = Gather({0}, less)  bag = Slice(rows, first, last)
    y = ReduceSum(bag, zero) }}"""


@pytest.mark.parametrize(
    "graph",
    [
        BAGS.format("cuts"),
        "(int64[s] ids, int64[b] offsets) => (float[s,4] y, int64[b] z) { y = Gather(table, ids)  z = Neg(offsets) }",
    ],
)
def test_offsets_rise_from_zero_within_their_list(space_of, check, graph):
    calls = [list(inputs.values()) for inputs in at_corners(space_of(make_model(graph, **TABLE, zero=[0], less=[-1])))]
    assert all(cuts[0] == 0 and cuts[-1] < len(ids) and (np.diff(cuts) >= 0).all() for ids, cuts in calls)
    assert {bool((np.diff(cuts) == 0).any()) for _, cuts in calls if cuts.any()} == {True, False}
    assert not any("depends on the data" in line for line in check("accuracy").coverage.unexercised)


def test_durations_may_be_zero(space_of):
    graph = "(int64[b,s] durations) => (int64[?] y) { total = ReduceSum <keepdims = 0> (durations)  y = Range(zero, total, one) }"
    durations = [inputs["durations"] for inputs in at_corners(space_of(make_model(graph, zero=0, one=1)))]
    assert (min(map(np.min, durations)), max(map(np.max, durations))) == (0, 8)


def test_boxes_have_their_corners_in_order(space_of):
    space = space_of(make_model("(float[b,s,4] boxes) => (float[b,s,4] y) { y = Neg(boxes) }"))
    boxes = np.concatenate([inputs["boxes"].reshape(-1, 4) for inputs in at_corners(space)])
    assert (boxes[:, :2] <= boxes[:, 2:]).all() and boxes.min() == 0 and boxes.max() > 900


def test_a_step_of_one_token_gets_left_padding(space_of):
    graph = STEP.format(", float[b,total] mask", "m = Unsqueeze(mask, last)  y = Mul(all, m)")
    steps = at_corners(space_of(make_model(graph, long=weights(0, 40, 4), last=[2])))
    assert any(inputs["position_ids"].shape[1] == 1 and not inputs["mask"][0, 0] for inputs in steps)


@pytest.mark.parametrize("kind", ["mask", "length"])
def test_a_mask_or_a_length_stays_one_under_non_finite(space_of, kind):
    space = space_of(make_model(MASKED.format("float", "a", "y = Mul(x, a)")), f"inputs.a = {{ kind = '{kind}', non_finite = true }}")  # fmt: skip
    assert all(np.isfinite(inputs["a"]).all() for inputs in at_corners(space))


def test_a_masks_settings_are_refused_for_token_ids(load):
    with pytest.raises(ConfigError, match="are for masks, and this input indexes a table"):
        load(demo.encoder(), models.TOKENS, "inputs.input_ids.padding = 'left'").valid_inputs(0)


def test_a_flag_takes_true_and_false_as_values(space_of):
    space = space_of(make_model(SWITCH.replace("int64", "bool")), "inputs.a.values = [false]")
    assert not any(inputs["a"] for inputs in at_corners(space))


SWITCH = "(float[b,s] x, int64 a) => (float[b,s] y) { f = Cast <to = 1> (a)  y = Add(x, f) }"


def test_values_are_all_that_is_sent_and_each_is_sent(space_of):
    space = space_of(make_model(SWITCH), "inputs.a.values = [3, 44100, -7]")
    assert {inputs["a"].item() for inputs in at_corners(space)} == {3, 44100, -7}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("values = []", "`values` is empty"),
        ("values = [1.5]", "int64 has no value 1.5"),
        ("values = [1], range = [0, 1]", "`values` and `range` contradict"),
        ("padding = 'left', kind = 'length'", "`padding` and `kind` contradict"),
        ("true_is = 'yes'", "padding"),
    ],
)
def test_a_wrong_rule(space_of, rule, message):
    with pytest.raises(ConfigError, match=message):
        space_of(make_model(SWITCH), f"inputs.a = {{ {rule} }}")


@pytest.mark.parametrize(("name", "distribution"), [("timestep", "normal"), ("mask", "single")])
def test_configured_distributions_outrank_what_is_inferred(space_of, name, distribution):
    model = make_model(f"(float[b,1,1] {name}) => (float[b,1,1] y) {{ y = Neg({name}) }}")
    assert space_of(model, f"inputs.{name}.distributions = ['{distribution}']").feeds[name].distributions == (
        distribution,
    )
