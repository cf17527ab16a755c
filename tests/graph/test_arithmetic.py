"""Which nodes round, where a typed graph or a plan's layers say so."""

import json

import numpy as np
import onnx
import pytest

from tests import models
from tests.models import flow_of
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.core import EnginePrecision
from trtcheck.graph.arithmetic import arithmetic_of, formats_of

NORM = "q = Mul(x, x)  m = ReduceMean <axes = [-1]> (q)  r = Sqrt(m)  u = Div(x, r)"
PLAIN = f"{NORM}  p = MatMul(u, w)  t = Tanh(p)  y = Add(t, x)"
MIXED = f"{NORM}  a = Cast <to = 10> (u)  b = Cast <to = 10> (w)  c = MatMul(a, b)  d = Tanh(c)  t = Cast <to = 1> (d)  y = Add(t, x)"


def net(body):
    return make_model(f"(float[n,8] x) => (float[n,8] y) {{ {body} }}", w=weights(0, 8, 8))


def halves(source):
    flow = flow_of(net(PLAIN))
    formats = formats_of(flow, EnginePrecision("fp16", shown=arithmetic_of(flow_of(source))))
    return "".join(node.outputs[0].name for node in flow.nodes if formats.of(node).own == "fp16")


def test_nodes_are_matched_whatever_their_names():
    assert halves(net(MIXED)) == "pt"
    assert halves(onnx.compose.add_prefix(net(MIXED), "other_", rename_inputs=False, rename_outputs=False)) == "pt"


def test_a_node_that_the_engine_lacks_or_has_too_changes_no_other():
    assert halves(net(MIXED.replace("d = Tanh(c)", "d = Identity(c)"))) == "pt"
    assert halves(net(MIXED.replace("u = Div(x, r)", "v = Div(x, r)  u = Abs(v)"))) == "pt"


def test_a_graph_with_no_types_says_nothing():
    assert halves(net(PLAIN)) == "qmrupty"


def layers(*rows):
    def layer(nodes, before, after):
        metadata = "\x1f".join(f"[ONNX Layer: /net/{name}[0]]" for name in nodes)
        return {"Inputs": [{"Datatype": before}], "Outputs": [{"Format/Datatype": after}], "Metadata": metadata}

    return json.dumps({"Layers": [layer(*row) for row in rows]})


@pytest.mark.parametrize("told_by", ["build_from", "the inspector"])
def test_only_the_half_precision_nodes_round(plan, check, configure, engines, told_by):
    model = make_model(
        "(float[n,8] x) => (float[n,8] y) { a = Mul(x, rate)  s = Sin(a)  y = MatMul(s, w) }",
        w=weights(0, 8, 8),
        rate=77.7,
    )
    for node in model.graph.node:
        node.name = f"/net/{node.output[0]}[0]"
    shown = {"layers": layers(("as", "Float", "Float"), ("y", "Half", "Float"))} if told_by == "the inspector" else {}
    plan("m_fp16", model, models.ROWS, fault="y *= 1.02", **shown)
    if told_by == "build_from":
        body = "a = Mul(x, rate)  s = Sin(a)  h = Cast <to = 10> (s)  p = MatMul(h, w)  y = Cast <to = 1> (p)"
        typed = make_model(
            f"(float[n,8] x) => (float[n,8] y) {{ {body} }}", w=weights(0, 8, 8).astype(np.float16), rate=77.7
        )
        onnx.save(typed, engines / "typed.onnx")
    configure(
        "inputs.x.distributions = ['normal']\n" + ("build_from = 'typed.onnx'" if told_by == "build_from" else ""),
        "m_fp16",
    )
    result = check("accuracy", examples=0)
    assert "relative error 1.6%" in result.message
