"""Odd files load, run and round like any other. Damaged ones give an error that names them."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from trtcheck import Reference
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.core import LoadError
from trtcheck.graph import cut, definitions, protobuf
from trtcheck.graph import model as models
from trtcheck.graph.retype import reshape_inputs
from trtcheck.runtimes import ort

X, W = weights(0, 3, 4, fan_in=2), weights(1, 4, fan_in=2)
YES = "yes = Constant <value = bool {1}> ()"
NOT_UTF8 = b"\xd6\xd0\xce\xc4"


def net(body, outputs="float[n,4] y", opset=17):
    return make_model(f"(float[n,4] x) => ({outputs}) {{ {body} }}", opset, w=W, once=1, first=0)


def branches(result, steps):
    sides = (f"{side}_branch = {side} () => (float[n,4] p) {{ {steps} }}" for side in ("then", "else"))
    return f"{YES}  {result} = If (yes) <{', '.join(sides)}>"


def loop(results, steps, carried="v", more=""):
    header = f"(int64 i, bool c, float[n,4] {carried}) => (bool c, float[n,4] p{more})"
    return f"{YES}  {results} = Loop (once, yes, x) <body = b {header} {{ {steps} }}>"


def with_function(body, function):
    model = net(body)
    model.opset_import.add(domain="own", version=1)
    model.functions.append(onnx.parser.parse_function(f'<domain: "own", opset_import: ["": 17, "own": 1]> {function}'))
    return model


def renamed(model, **names):
    """Changes the bytes of the file, so a new name need not be text. It has the old one's length."""
    content = model.SerializeToString()
    for old, new in names.items():
        content = content.replace(old.encode(), new)
    return onnx.load_from_string(content)


def changed(model, change):
    change(model)
    return model


def sparse(places, as_node=False):
    model = net("y = Mul(x, s)")
    tensor = helper.make_sparse_tensor(
        numpy_helper.from_array(W, "s"), numpy_helper.from_array(np.int64(places)), [1, 4]
    )
    if as_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=tensor))
    else:
        model.graph.sparse_initializer.append(tensor)
    return model


def in_ai_onnx():
    model = net("y = Mul(x, w)", opset=9)
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    return model


def with_old_ir():
    model = make_model("(float[n,4] x, float[4] w) => (float[n,4] y) { y = Mul(x, w) }", 7, w=W)
    model.ir_version = 3
    return model


def without_last_output(body):
    return changed(net(body), lambda model: model.graph.node[-1].output.__setitem__(-1, ""))


def with_text(owner, field):
    return renamed(
        changed(net("y = Mul(x, w)"), lambda model: setattr(owner(model.graph), field, "QQQQ")), QQQQ=NOT_UTF8
    )


# In each, y is x * w.
ODD = {
    "branches share names": net(branches("y", "a = Mul(x, w)  p = Identity(a)")),
    "a branch has the output's name": net(branches("p", "p = Mul(x, w)") + "  y = Identity(p)"),
    "a loop hides the input": net("a = Neg(x)  " + loop("y", "p = Mul(x, w)", carried="x")),
    "a loop leaves out a result": without_last_output(loop("y, r", "p = Mul(v, w)  q = Neg(v)", more=", float[n,4] q")),
    "a split leaves out a result": without_last_output("a = Mul(x, w)  b = Concat <axis = 1> (a, x)  y, r = Split <axis = 1> (b)"),
    "left-out inputs": net('a = Mul(x, w)  y = Clip(a, "", "")'),
    "an output twice": net("y = Mul(x, w)", "float[n,4] y, float[n,4] y"),
    "an input as an output": net("y = Mul(x, w)", "float[n,4] y, float[?,?] x"),
    "an initializer as an output": net("y = Mul(x, w)", "float[n,4] y, float[4] w"),
    "sparse initializer": sparse(range(4)),
    "sparse by coordinates": sparse([[0, place] for place in range(4)]),
    "sparse constant": sparse(range(4), as_node=True),
    "strings": net('t = Constant <value = string[1] {"1"}> ()  k = Cast <to = 1> (t)  a = Mul(x, k)  y = Mul(a, w)'),
    "a function's default": with_function("a = own.F(x)  y = Mul(a, w)", "F <k: float = 1.0> (p) => (q) { c = Constant <value_float: float = @k> ()  q = Mul(p, c) }"),
    "a function takes a graph": with_function(f"{YES}  y = own.F <g = t () => (float[n,4] p) {{ p = Mul(x, w) }}> (yes)", "F <g> (c) => (q) { q = If (c) <then_branch: graph = @g, else_branch: graph = @g> }"),
    "the domain ai.onnx": in_ai_onnx(),
    "old IR": with_old_ir(),
    "our own names": renamed(net("QQQQQ = Mul(x, w)  RRRRRRRRR = Identity(QQQQQ)  y = Identity(RRRRRRRRR)"), QQQQQ=b"~gain", RRRRRRRRR=b"~overflow"),
    "our own name in a loop": renamed(net(loop("y", "p = Mul(v, w)").replace("int64 i", "int64 QQ")), QQ=b"~0"),
    "a map over a sequence": net("s = SequenceConstruct(x)  t = SequenceMap (s) <body = b (float[n,4] v) => (float[n,4] p) { p = Mul(v, w) }>  y = SequenceAt(t, first)"),
    "a node's name is not UTF-8": with_text(lambda graph: graph.node[0], "name"),
    "a description is not UTF-8": with_text(lambda graph: graph.input[0], "doc_string"),
}  # fmt: skip


@pytest.mark.parametrize("name", ODD)
def test_an_odd_file_runs_and_rounds(reference, name):
    loaded, inputs = reference(ODD[name], "fp16"), {"x": X}
    variants, half = loaded.judge.variants, np.float16
    assert loaded.source.signature.inputs["x"].dim_names == ("n", "")
    for outputs in (loaded.run(inputs), variants.exact(inputs)):
        np.testing.assert_array_equal(outputs["y"], X * W)
    np.testing.assert_array_equal(variants.rounded(inputs)["y"], half(X) * half(W))
    assert 0 < np.abs(variants.probe(inputs, salt=1, gain=1)["y"] - X * W).max() < 0.02


def test_an_initializer_that_is_only_an_output_is_rounded(reference):
    variants = reference(net("y = Neg(x)", "float[n,4] y, float[4] w"), "fp16").judge.variants
    np.testing.assert_array_equal(variants.rounded({"x": X})["w"], np.float16(W))


def test_a_left_out_bias_does_not_crash_onnx_runtime(reference):
    assert reference(net('y = LayerNormalization(x, w, "")')).run({"x": X})["y"].shape == X.shape


def test_a_name_stands_for_the_main_graphs_tensor(tmp_path):
    onnx.save(
        net(branches("b", "a = Neg(x)  p = Identity(a)") + "  a = Abs(b)  y = Neg(a)"), path := tmp_path / "m.onnx"
    )
    model = models.load(path)
    assert ir.convenience.create_value_mapping(model.graph)["a"].graph is model.graph
    np.testing.assert_array_equal(
        ort.Inference(cut.exposing(model, ["a"]), path, names=["a"]).run({"x": X})["a"], abs(X)
    )


def test_an_old_file_stays_valid_and_keeps_its_metadata_when_it_is_rewritten(tmp_path):
    source = make_model("(float[1,4] x, float[4] w) => (float[1,4] y) { y = Mul(x, w) }", 7, w=W)
    source.ir_version = 3
    helper.set_model_props(source, {"task": "detect"})
    onnx.save(source, path := tmp_path / "m.onnx")
    reshape_inputs(model := protobuf.with_types(models.load(path)), ["x"], (4,))
    models.save(model, path)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).metadata_props == source.metadata_props


@pytest.mark.parametrize("outputs", ["float[n,4] y", "float[n,4] y, float[n,4] x"])
def test_the_largest_tensor_may_lie_in_a_branch(reference, outputs):
    wide = f"a = Concat <axis = 1> ({', '.join('x' * 10)})  b = ReduceMax(a)  p = Mul(x, b)"
    assert (
        reference(net(branches("y", wide), outputs)).source.result_bytes({"x": (100, 4)}, {})[0] == 100 * (4 + 40) * 4
    )


def test_a_definition_keeps_the_names_within_its_branches_to_itself(tmp_path):
    side = "g () => (float[n,4] p) <float[1] x = {2}> { p = Mul(a, x) }"
    body = f"{YES}  b = If (yes) <then_branch = {side}, else_branch = {side}>"
    onnx.save(make_model(f"(float[n,4] a) => (float[n,4] b) {{ {body} }}"), tmp_path / "twice.onnx")
    onnx.save(net("y = Twice(x)"), path := tmp_path / "m.onnx")
    model = definitions.load(path, {"Twice": str(tmp_path / "twice.onnx")}).model
    np.testing.assert_array_equal(ort.Inference(model, path).run({"x": X})["y"], 2 * X)


def test_external_data_may_have_a_name_that_is_not_utf8(tmp_path):
    onnx.save(
        net("y = Mul(x, w)"), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, location="QQQQ"
    )
    path.write_bytes(path.read_bytes().replace(b"QQQQ", NOT_UTF8))
    (tmp_path / "QQQQ").rename(tmp_path / NOT_UTF8.decode(errors="surrogateescape"))
    np.testing.assert_array_equal(Reference(path).run({"x": X})["y"], X * W)


def without_values(*dims):
    model = net("y = Mul(x, w)")
    model.graph.initializer[0].CopyFrom(onnx.TensorProto(name="w", data_type=1, dims=dims))
    return model


DAMAGED = {
    "a weight has no values": (without_values(4), "weights cannot be loaded"),
    "a huge weight has no values": (without_values(1 << 30, 1 << 20), "weights cannot be loaded"),
    "a tensor is missing": (net("y = Neg(a)"), "nothing makes 'a'"),
    "a tensor is made twice": (net("y = Neg(x)  y = Abs(x)"), "'y' is redeclared"),
    "a cycle": (net("y = Neg(a)  a = Neg(y)"), "cycle"),
    "an input is missing": (net("y = Add(x)"), "the Add 'y' lacks an input"),
    "an output is missing": (changed(net("y = Neg(x)"), lambda model: model.graph.node.add(op_type="Constant")), "or an output"),
    "a constant is empty": (net("k = Constant()  y = Mul(x, k)"), "Constant"),
    "an attribute has another type": (net('y = ArgMax <axis = "last"> (x)', "int64[n,1] y"), "'axis' of the ArgMax 'y'"),
    "an axis is out of range": (make_model("(int64[n] i) => (float[n] y) { y = Gather <axis = 7> (w, i) }", w=W), "axis"),
    "an operator is no text": (renamed(net("y = Tanh(x)"), Tanh=NOT_UTF8), "no valid ONNX graph"),
    "a dimension is no text": (renamed(net("y = Neg(x)", "float[QQQQ,4] y"), QQQQ=NOT_UTF8), "no valid ONNX graph"),
    "a function calls itself": (with_function("y = own.F(x)", "F (p) => (q) { q = own.F(p) }"), "cycle"),
    "a map": (net("y = ai.onnx.ml.ZipMap(x)", "seq(map(int64, float)) y"), "Export tensors only"),
}  # fmt: skip


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named(reference, tmp_path, name):
    model, words = DAMAGED[name]
    with pytest.raises(LoadError, match=f"{re.escape(str(tmp_path / 'm.onnx'))}: .*{words}"):
        reference(model)
