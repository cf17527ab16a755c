"""The steps of the composite operators for which ONNX gives none, in terms that every opset from 11 on has.

Each function takes the node and the opset. It gives the nodes from `in0`, `in1`, ... to `out0`, ... in ONNX's text
syntax, or None for a form that it lacks.
"""

import json
import math
import re
from collections.abc import Callable

import onnx_ir as ir

from trtcheck.graph.values import attributes_of, names_of

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _integers(name: str, *values: int) -> str:
    return f"{name} = Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> ()\n"


def _scalar(name: str, value: float) -> str:
    return f"{name} = Constant <value = float {{{value:.9e}}}> ()\n"


def _sum(result: str, terms: str, axes: list[int], opset: int, keep: int = 1) -> str:
    if opset >= 13 and axes:
        return f"{_integers('axes', *axes)} {result} = ReduceSum <keepdims = {keep}> ({terms}, axes)\n"
    return f"{result} = ReduceSum <keepdims = {keep}{f', axes = {axes}' if axes else ''}> ({terms})\n"


def _squares(node: ir.Node, opset: int) -> str | None:
    """From opset 18 on, ONNX has their bodies."""
    settings = attributes_of(node)
    last = "Sqrt" if node.op_type == "ReduceL2" else "Identity"
    total = _sum("s", "q", list(settings.get("axes", [])), opset, settings.get("keepdims", 1))
    return f"q = Mul(in0, in0)  {total}  out0 = {last}(s)" if opset < 18 else None


def _lp_norm(node: ir.Node, opset: int) -> str | None:
    settings = attributes_of(node)
    power = settings.get("p", 2)
    start = f"{_scalar('p', power)} {_scalar('root', 1 / power)} a = Abs(in0)  q = Pow(a, p)"
    if node.op_type == "LpNormalization":
        total = _sum("s", "q", [settings.get("axis", -1)], opset)
        return f"{start} {total} {_scalar('least', 2**-24)} n = Pow(s, root)  m = Max(n, least)  out0 = Div(in0, m)"
    if "dilations" in settings and opset < 19:
        return None
    count = _scalar("count", math.prod(settings["kernel_shape"]))
    window = ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items() if name != "p")
    pool = f"mean = AveragePool <count_include_pad = 1, {window}> (q)"
    return f"{start} {count} {pool}  s = Mul(mean, count)  out0 = Pow(s, root)"


def _remainder(node: ir.Node, opset: int) -> str | None:
    steps = (
        "q = Div(in0, in1)  a = Abs(q)  f = Floor(a)  s = Sign(q)  t = Mul(s, f)  m = Mul(t, in1)  out0 = Sub(in0, m)"
    )
    return steps if attributes_of(node).get("fmod") else None


def _gemm(node: ir.Node, opset: int) -> str | None:
    """The product may overflow before `alpha` shrinks it."""
    settings = attributes_of(node)
    if settings.get("alpha", 1) == 1:
        return None
    flags = f"transA = {settings.get('transA', 0)}, transB = {settings.get('transB', 0)}"
    last = "c = Mul(in2, beta)  out0 = Add(s, c)" if any(node.inputs[2:]) else "out0 = Identity(s)"
    scalars = _scalar("alpha", settings["alpha"]) + _scalar("beta", settings.get("beta", 1))
    return f"{scalars} p = Gemm <{flags}> (in0, in1)  s = Mul(p, alpha)  {last}"


def _normalization(node: ir.Node, opset: int) -> str | None:
    """It is one multiplication and one addition, which cancel where the mean is large beside the spread."""
    settings = attributes_of(node)
    if len(names_of(node.outputs)) > 1 or settings.get("training_mode"):
        return None
    statistics = "mean = Reshape(in3, column)  variance = Reshape(in4, column)"
    if node.op_type == "InstanceNormalization":
        statistics = "mean = GlobalAveragePool(x)  d = Sub(x, mean)  q = Mul(d, d)  variance = GlobalAveragePool(q)"
    return f"""
        {_integers("flat", 0, 0, -1)} {_integers("column", -1, 1)}
        {_scalar("epsilon", settings.get("epsilon", 1e-5))}
        x = Reshape(in0, flat)  scale = Reshape(in1, column)  bias = Reshape(in2, column)
        {statistics}
        padded = Add(variance, epsilon)  spread = Sqrt(padded)  gain = Div(scale, spread)
        moved = Mul(mean, gain)  offset = Sub(bias, moved)
        scaled = Mul(x, gain)  y = Add(scaled, offset)
        shape = Shape(in0)  out0 = Reshape(y, shape)"""


def _recurrence(node: ir.Node, opset: int) -> str | None:
    """It is a Scan for each direction, in which the state is rounded at every step."""
    settings = attributes_of(node)
    kind = node.op_type
    direction = settings.get("direction", "forward")
    reverses = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
    activations = [name.lower() for name in settings.get("activations", [])]
    given = {slot for slot, value in enumerate(node.inputs) if value}
    is_usual = activations in ([], _USUAL_ACTIVATIONS[kind] * len(reverses)) and 7 not in given
    if not is_usual or "hidden_size" not in settings or any(map(settings.get, ("clip", "input_forget", "layout"))):
        return None
    size = settings["hidden_size"]
    gates = _GATES[kind]
    text = "".join(_integers(f"at{number}", number * size) for number in range(2 * gates + 1))
    text += _integers("last", -1) + _integers("steps", 0, 1, -1, size) + _integers("state", 1, -1, size)
    text += f"""{_integers("down", -1, 1, 1)} {_integers("across", 1, -1, 1)}
        zero = Constant <value = int64 {{0}}> ()  one = Constant <value = int64 {{1}}> ()
        nothing = Constant <value = float {{0.0}}> ()
        shape = Shape(in0)  count = Gather(shape, zero)  times = Range(zero, count, one)  time = Reshape(times, down)
        lengths = Cast <to = 7> ({"in4" if 4 in given else "count"})  length = Reshape(lengths, across)
        valid = Less(time, length)"""
    for side, reverse in enumerate(reverses):
        text += re.sub(r"_\b", str(side), _direction(node, given, ("zero", "one")[side], reverse))
    for slot, (result, axis) in enumerate((("y", 1), ("h", 0), ("c", 0))):
        parts = ", ".join(f"{result}out{side}" for side in range(len(reverses)))
        text += f" out{slot} = Concat <axis = {axis}> ({parts})"
    return text


def _direction(node: ir.Node, given: set[int], index: str, reverse: int) -> str:
    """The `_` that ends a name stands for the direction's number."""
    kind = node.op_type
    gates = _GATES[node.op_type]

    def gate(name: str, source: str, number: int) -> str:
        return f"{name} = Slice({source}, at{number}, at{number + 1}, last)\n"

    biases = "wb_ = Identity(nothing)  rb_ = Mul(row_, nothing)"
    if 3 in given:
        biases = f"""b_ = Gather(in3, {index})
            wb_ = Slice(b_, at0, at{gates}, last)  rb_ = Slice(b_, at{gates}, at{2 * gates}, last)"""
    first = [f"Gather(in{slot}, {index})" if slot in given else "ConstantOfShape(size_)" for slot in (5, 6)]
    cell = "sum_ = Add(x_, hb_)  hn_ = Tanh(sum_)  cn_ = Identity(c_)"
    if kind == "LSTM":
        parts = "".join(gate(f"{name}s_", "sum_", number) for number, name in enumerate("iofg"))
        cell = f"""sum_ = Add(x_, hb_)  {parts}
            i_ = Sigmoid(is_)  o_ = Sigmoid(os_)  f_ = Sigmoid(fs_)  g_ = Tanh(gs_)
            kept_ = Mul(f_, c_)  new_ = Mul(i_, g_)  cn_ = Add(kept_, new_)  ct_ = Tanh(cn_)  hn_ = Mul(o_, ct_)"""
    elif kind == "GRU":
        reset = f"{gate('nh_', 'hb_', 2)} reset_ = Mul(r_, nh_)"
        if not attributes_of(node).get("linear_before_reset"):
            reset = f"rh_ = Mul(r_, h_)  rp_ = MatMul(rh_, rt_)  rq_ = Add(rp_, rb_)  {gate('reset_', 'rq_', 2)}"
        cell = f"""sum_ = Add(x_, hb_)  {gate("zs_", "sum_", 0)} {gate("rs_", "sum_", 1)} {gate("nx_", "x_", 2)}
            z_ = Sigmoid(zs_)  r_ = Sigmoid(rs_)  {reset}  ns_ = Add(nx_, reset_)  n_ = Tanh(ns_)
            gap_ = Sub(h_, n_)  kept_ = Mul(z_, gap_)  hn_ = Add(n_, kept_)  cn_ = Identity(c_)"""
    return f"""
        wd_ = Gather(in1, {index})  wt_ = Transpose(wd_)  rd_ = Gather(in2, {index})  rt_ = Transpose(rd_)
        row_ = Gather(rt_, zero)  {biases}
        p_ = MatMul(in0, wt_)  xs_ = Add(p_, wb_)
        start_ = Gather(xs_, zero)  {gate("like_", "start_", 0)} size_ = Shape(like_)
        hfirst_ = {first[0]}  cfirst_ = {first[1]}
        hlast_, clast_, ys_ = Scan <
            num_scan_inputs = 2, scan_input_directions = [{reverse}, {reverse}], scan_output_directions = [{reverse}],
            body = cell (float[?,?] h_, float[?,?] c_, float[?,?] x_, bool[?,?] on_)
                => (float[?,?] hnext_, float[?,?] cnext_, float[?,?] y_) {{
                hr_ = MatMul(h_, rt_)  hb_ = Add(hr_, rb_)  {cell}
                hnext_ = Where(on_, hn_, h_)  cnext_ = Where(on_, cn_, c_)  y_ = Where(on_, hn_, nothing)
            }}
        > (hfirst_, cfirst_, xs_, valid)
        yout_ = Reshape(ys_, steps)  hout_ = Reshape(hlast_, state)  cout_ = Reshape(clast_, state)"""


BODIES: dict[str, Callable[[ir.Node, int], str | None]] = {
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _normalization),
    **dict.fromkeys(_GATES, _recurrence),
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare"), _squares),
    **dict.fromkeys(("LpNormalization", "LpPool"), _lp_norm),
    "Mod": _remainder,
    "Gemm": _gemm,
}
