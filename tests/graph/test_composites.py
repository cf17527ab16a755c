"""Composite operators, spelt out so that their steps round."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.models import flow_of
from tests.opsets import needs_opset
from tests.rounders import X
from trtcheck import assert_matches
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.core import EnginePrecision
from trtcheck.graph import composites
from trtcheck.graph.arithmetic import formats_of

SEQUENCE = {"x": np.random.default_rng(0).standard_normal((7, 3, 4), np.float32)}


def recurrent(kind, attributes="", outputs="y, h", more=", b, lengths, first", sides=1):
    size = {"RNN": 5, "GRU": 15, "LSTM": 20}[kind]
    shapes = {"w": (sides, size, 4), "r": (sides, size, 5), "b": (sides, 2 * size), "first": (sides, 3, 5)}
    constants = {name: weights(seed, *shape, fan_in=8) for seed, (name, shape) in enumerate(shapes.items())}
    declared = ", ".join(f"float[] {name}" for name in outputs.split(", ") if name != '""')
    body = f"{outputs} = {kind} <hidden_size = 5{attributes}> (x, w, r{more})"
    return make_model(f"(float[7,3,4] x) => ({declared}) {{ {body} }}", 14, **constants, lengths=np.int32([7, 2, 4]))


def single(body, opset=17):
    constants = {name: 1 + weights(seed, 3) for seed, name in enumerate(("scale", "bias", "mean", "variance"))}
    return make_model(
        f"(float[7,3,4] x) => (float[7,3,4] y) {{ y = {body} }}", opset, **constants, last=1 + weights(9, 4)
    )


BOTH = ', direction = "bidirectional"'
MODELS = {
    "rnn": recurrent("RNN", more=""),
    "gru": recurrent("GRU", BOTH, sides=2),
    "gru, reset last": recurrent("GRU", ", linear_before_reset = 1"),
    "lstm": recurrent("LSTM", BOTH, "y, h, c", ", b, lengths, first, first", sides=2),
    "lstm in reverse, state only": recurrent("LSTM", ', direction = "reverse"', '"", h'),
    "elu, old opset": single("Elu <alpha = 2.0> (x)", 11),
    "selu": single("Selu(x)"),
    "gelu": single('Gelu <approximate = "tanh"> (x)', 20),
    "softmax": single("Softmax <axis = 1> (x)", 13),
    "layer norm": single("LayerNormalization(x, last)"),
    "instance norm": single("InstanceNormalization(x, scale, bias)"),
    "batch norm": single("BatchNormalization <epsilon = 0.1> (x, scale, bias, mean, variance)"),
    "group norm": single("GroupNormalization <num_groups = 3> (x, scale, bias)", 21),
    "hard swish": single("HardSwish(x)"),
    "lp norm": single("LpNormalization <axis = 1> (x)", 12),
    "lp pool": single("LpPool <kernel_shape = [3], pads = [1,1], p = 3> (x)"),
    "l2 norm": make_model("(float[7,3,4] x) => (float[7,4] y) { y = ReduceL2 <axes = [1], keepdims = 0> (x) }"),
    "remainder": single("Mod <fmod = 1> (x, last)"),
    "attention": single("Attention <q_num_heads = 2, kv_num_heads = 2> (x, x, x)", 23),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_opset(23)] * (name == "attention")) for name in MODELS]
)
def test_the_steps_compute_what_the_operator_does(reference, name):
    model = MODELS[name]
    operator, wanted, flow = model.graph.node[0].op_type, reference(model).run(SEQUENCE), flow_of(model)
    composites.expand(flow, formats_of(flow, EnginePrecision("fp16")))
    assert operator not in [node.op_type for node in flow.model.graph]
    for got, value in zip(reference(ir.to_proto(flow.model)).run(SEQUENCE).values(), wanted.values(), strict=True):
        np.testing.assert_allclose(got, value, atol=1e-5)
    rounded = reference(MODELS[name], "fp16").judge.variants.rounded(SEQUENCE)
    assert all(1e-5 < abs(rounded[output] - value).max() < 0.02 for output, value in wanted.items())


def test_a_composite_that_reads_another_rounds_inside_too():
    flow = flow_of(make_model("(float[16,8] x) => (float[16,8] y) { a = Softplus(x)  y = Elu(a) }", 18))
    formats = formats_of(flow, EnginePrecision("fp16"))
    composites.expand(flow, formats)
    assert [formats.of(node).own for node in flow.model.graph if node.op_type == "Exp"] == ["fp16", "fp16"]


def test_an_activation_may_round_inside_itself_and_is_still_checked(reference):
    loaded, x = reference(make_model("(float[16,8] x) => (float[16,8] y) { y = Elu(x) }"), "fp16"), X * np.float32(1e-3)
    half = x.astype(np.float16)
    verdict = loaded.judge.compare({"y": np.where(half > 0, half, np.exp(half) - 1)}, loaded.run({"x": x}), {"x": x})
    assert [finding.kind for finding in verdict.findings] == ["coarse"] and verdict.scores["y"].error > 0.05
    with pytest.raises(AssertionError):
        assert_matches({"y": 1.01 * loaded.run({"x": X})["y"]}, loaded, {"x": X})


@pytest.mark.torch
def test_a_state_that_is_kept_for_long_may_drift_as_it_does_in_float16(reference, torch):
    cell, x = torch.nn.LSTMCell(8, 16), np.random.default_rng(0).standard_normal((300, 2, 8), np.float32) / 1000
    for seed, parameter in enumerate(cell.parameters()):
        parameter.data = torch.from_numpy(weights(seed, *parameter.shape, fan_in=200))
    cell.bias_ih.data[:32] += torch.tensor([-5.0, 5.0]).repeat_interleave(16)
    w, r, wb, rb = (
        np.concatenate([part.detach().chunk(4)[gate] for gate in (0, 3, 1, 2)]) for part in cell.parameters()
    )
    text = '(float[t,2,8] x) => (float[1,2,16] h) { "", h = LSTM <hidden_size = 16> (x, w, r, b) }'
    loaded, state = reference(make_model(text, w=w[None], r=r[None], b=np.concatenate([wb, rb])[None]), "fp16"), None
    for step in torch.from_numpy(x).half():
        state = cell.half()(step, state)
    verdict = loaded.judge.compare({"h": state[0][None].detach().float().numpy()}, loaded.run({"x": x}), {"x": x})
    assert verdict.status == "ok" and verdict.scores["h"].error > 0.005
