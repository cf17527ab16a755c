"""trtcheck locate."""

import onnx
import pytest

from tests.narrowing import narrowed
from tests.plans import double_plan
from trtcheck.building import making
from trtcheck.cli.demo.models import make_model, weights


def residual_chain(altered=None, depth=30):
    body = "".join(f"m{n} = MatMul(h{n}, w{n})  t{n} = Tanh(m{n})  h{n + 1} = Add(h{n}, t{n})\n" for n in range(depth))
    constants = {f"w{n}": weights(n, 8, 8) * (0.6 if n == altered else 0.3) for n in range(depth)}
    return make_model(f"(float[n,8] h0) => (float[n,8] h{depth}) {{ {body} }}", **constants)


@pytest.mark.parametrize(("altered", "precision"), [(0, "float32"), (17, "float16"), (29, "float32")])
def test_locate_finds_an_altered_node_in_one_build(candidate, cli, altered, precision):
    source = residual_chain(altered)
    folder = candidate(narrowed(source, precision) if precision != "float32" else source, residual_chain())
    done = cli("locate", folder)
    assert done.code == 0 and f"has 1 of 90 nodes:\n  MatMul, which makes 'm{altered}'" in done.text
    assert done.text.count("\nbuild ") == 1 and "not in TensorRT" in done.text
    assert len(onnx.load(folder / "located/piece.onnx").graph.node) == 1
    assert cli("replay", folder / "located/m-p0-locate").code == 1
    assert "not an empty folder" in cli("locate", folder).text


def test_locate_says_when_a_rebuild_does_not_show_the_fault(candidate, cli, engines):
    done = cli("locate", candidate(residual_chain(3), residual_chain()), "--source", engines / "m.onnx")
    assert done.code == 1 and "does not show the failure" in done.text


def test_locate_has_nothing_to_find_where_the_reference_is_not_finite(candidate, cli):
    model = make_model("(float[4,8] x) => (float[4,8] y) { a = Abs(x)  b = Sub(less, a)  y = Sqrt(b) }", less=-1.0)
    done = cli("locate", candidate(model, model))
    assert "cannot judge its calls" in done.text and "another file" not in done.text


def test_locate_bisects_a_fault_that_depends_on_earlier_calls(failing, cli, monkeypatch):
    fused = "{'Neg', 'Exp'} <= {node.op_type for node in context._engine._network.nodes}"
    model = make_model("(float[n,8] x) => (float[n,8] y) { a = Tanh(x)  b = Neg(a)  c = Exp(b)  y = Add(c, c) }")
    fault = f"if history and {fused}: locals()[next(iter(context._engine._outputs))] *= 2"

    def faulty(_, path, profiles, **options):
        return double_plan(onnx.load(path), profiles, fault=fault)

    monkeypatch.setattr(making, "by_builder", faulty)
    done = cli("locate", failing(model=model, fault=fault))
    assert "has 2 of 4 nodes" in done.text and "Cutting further hides the fault" in done.text
    assert "twin" not in done.text and "None of these makes it pass" in done.text


def attention(masked, numbers):
    """Two layers. `numbers` name the tensors, as an exporter counts them."""
    lines = ["{} = Unsqueeze(mask, one)", "{} = Sub(unit, {0})", "{} = Mul({1}, low)"] * masked
    source, bias = "x", "{2}"
    for layer in range(2):
        at = [f"{{{len(lines) + step}}}" for step in range(9)]
        lines += [
            f"{{}} = Unsqueeze({source}, one)",
            f"{{}} = Squeeze({at[0]}, one)",
            f"{{}} = MatMul({at[1]}, w{layer})",
        ]
        lines += [f"{{}} = Transpose <perm = [0,2,1]> ({source})", f"{{}} = MatMul({at[2]}, {at[3]})"]
        lines += [f"{{}} = Add({at[4]}, {bias})"] * masked
        lines += [f"{{}} = Softmax({at[4 + masked]})", f"{{}} = MatMul({at[5 + masked]}, {source})"]
        lines += [f"{{}} = Add({at[6 + masked]}, {source})"]
        source = at[7 + masked]
    names = [f"t{number}" for number in numbers[: len(lines) - 1]] + ["y"]
    body = "  ".join(line.replace("{}", name).format(*names) for line, name in zip(lines, names, strict=True))
    constants = {"one": [1], "unit": 1.0, "low": -1e4, "w0": weights(0, 4, 4) / 3, "w1": weights(1, 4, 4) / 3}
    return make_model(f"(float[2,5,4] x, float[2,5] mask) => (float[2,5,4] y) {{ {body} }}", **constants)


@pytest.mark.parametrize("numbers", [range(30), range(3, 33), range(30, 0, -1)])
def test_locate_blames_no_namesake_from_another_export(candidate, cli, numbers):
    done = cli("locate", candidate(attention(False, numbers), attention(True, range(30))))
    listed = done.text.partition("nodes:\n")[2].partition("Compared with the reference")[0].splitlines()
    assert listed[-2:] == ["  Add, which makes 't8'", "  Softmax, which makes 't9'"]
    assert "1 Add fewer there" in done.text and "sample" not in done.text


def test_locate_finds_a_weight_although_all_names_differ(candidate, cli):
    source = attention(True, range(30, 0, -1))
    source.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(weights(1, 4, 4), "w1"))
    done = cli("locate", candidate(source, attention(True, range(30))))
    assert "Out of tolerance: 1 layer" in done.text and "makes 't14': relative error" in done.text
    assert "no weight there that equals the reference's 'w1'" in done.text


def keys_and_values(key="wk", value="wv", keys="kt = Transpose <perm = [1,2,0]> (k)", last="Sub(o, q)"):
    nodes = (
        f"h = Tanh(x)  k = MatMul(h, {key})  v = MatMul(h, {value})  {keys}  vt = Transpose <perm = [1,0,2]> (v)"
        "  q = Transpose <perm = [1,0,2]> (h)  s = MatMul(q, kt)  p = Softmax(s)  o = MatMul(p, vt)"
    )
    constants = {name: weights(seed, 4, 4) for seed, name in enumerate(("wk", "wv")) if name in (key, value)}
    return make_model(f"(float[5,2,4] x) => (float[2,5,4] y) {{ {nodes}  y = {last} }}", **constants)


@pytest.mark.parametrize(("key", "value"), [("wv", "wk"), ("wv", "wv"), ("wk", "wk")])
@pytest.mark.parametrize("in_two_steps", [False, True])
def test_locate_blames_the_product_whose_weight_was_swapped_or_copied(candidate, cli, key, value, in_two_steps):
    steps = (
        {"keys": "ks = Transpose <perm = [1,0,2]> (k)  kt = Transpose <perm = [0,2,1]> (ks)"} if in_two_steps else {}
    )
    text = cli("locate", candidate(keys_and_values(key, value), keys_and_values(**steps))).text
    wrong = [name for name, weight in (("k", key), ("v", value)) if weight != f"w{name}"]
    listed = text.partition("nodes:\n")[2]
    assert any(
        f"MatMul, which makes '{name}'" in listed and f"equals the reference's 'w{name}'" in listed for name in wrong
    ), text


def test_locate_blames_the_node_whose_operands_were_swapped(candidate, cli):
    text = cli("locate", candidate(keys_and_values(last="Sub(q, o)"), keys_and_values())).text
    assert "has 2 of 10 nodes:\n  Transpose, which makes 'q'\n  Sub, which makes 'y'" in text, text


def test_locate_sees_past_an_operator_that_one_export_writes_in_steps(candidate, cli):
    def model(norm, scale):
        body = "".join(
            f"m{n} = MatMul(h{n}, w{n})  s{n} = Add(m{n}, h{n})  {norm.format(n, n + 1)}\n" for n in range(4)
        )
        constants = {f"w{n}": weights(n, 8, 8) * (scale if n == 1 else 1) for n in range(4)}
        return make_model(
            f"(float[n,8] h0) => (float[n,8] h4) {{ {body} }}", gain=weights(9, 8), tiny=1e-5, **constants
        )

    whole = "h{1} = LayerNormalization(s{0}, gain)"
    steps = (
        "a{0} = ReduceMean <axes = [1]> (s{0})  c{0} = Sub(s{0}, a{0})  q{0} = Mul(c{0}, c{0})  v{0} = ReduceMean <axes = [1]> (q{0})"
        "  e{0} = Add(v{0}, tiny)  r{0} = Sqrt(e{0})  u{0} = Div(c{0}, r{0})  h{1} = Mul(u{0}, gain)"
    )
    done = cli("locate", candidate(model(whole, 2), model(steps, 1)))
    assert "has 1 of 40 nodes:\n  MatMul, which makes 'm1'" in done.text, done.text


def test_locate_names_the_first_tensor_that_overflows(failing, cli):
    model = make_model(
        "(float[n,8] x) => (float[n,8] y) { a = Abs(x)  b = Add(a, big)  c = Mul(b, b)  y = Sqrt(c) }",
        big=300.0,
    )
    for header in ({}, {"layers": '"Datatype": "Half"'}):
        folder = failing(model=model, fault="y *= np.inf", **header)
        assert "first tensor to leave float16's range is 'c'" in cli("locate", folder).text
