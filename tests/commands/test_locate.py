"""trtcheck locate."""

import onnx
import pytest

from trtcheck.commands.demo.text import make_model, narrowed, weights


def residual_chain(altered=None, depth=30):
    body = "".join(f"m{n} = MatMul(h{n}, w{n})  t{n} = Tanh(m{n})  h{n + 1} = Add(h{n}, t{n})\n" for n in range(depth))
    constants = {f"w{n}": weights(n, 8, 8) * (0.6 if n == altered else 0.3) for n in range(depth)}
    return make_model(f"(float[n,8] h0) => (float[n,8] h{depth}) {{ {body} }}", **constants)


@pytest.mark.parametrize(("altered", "precision"), [(0, "float32"), (17, "float16"), (29, "float32")])
def test_locate_finds_an_altered_node_in_few_builds(candidate, cli, altered, precision):
    source = residual_chain(altered)
    folder = candidate(narrowed(source, precision) if precision != "float32" else source, residual_chain())
    done = cli("locate", folder)
    assert done.code == 0 and f"has 1 of 90 nodes:\n  MatMul, which makes 'm{altered}'" in done.text
    assert done.text.count("\nbuild ") < 11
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


def test_locate_says_when_cutting_hides_the_fault(candidate, cli):
    graph = "(float[n,8] x) => (float[n,8] y) {{ a = Tanh(x)  {} = Neg(a)  c = Exp({})  y = Add(c, c) }}"
    done = cli("locate", candidate(make_model(graph.format("z", "a")), make_model(graph.format("b", "b"))))
    assert "has 2 of 4 nodes" in done.text and "Cutting further hides the fault" in done.text


def test_locate_names_the_first_tensor_that_overflows(failing, cli):
    model = make_model(
        "(float[n,8] x) => (float[n,8] y) { a = Abs(x)  b = Add(a, big)  c = Mul(b, b)  y = Sqrt(c) }",
        big=300.0,
    )
    for header in ({}, {"layers": '"Datatype": "Half"'}):
        folder = failing(model=model, fault="y *= np.inf", **header)
        assert "first tensor to leave float16's range is 'c'" in cli("locate", folder).text
