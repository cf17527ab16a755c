"""TensorRT's own operators and users' plugins, against implementations that share nothing with ours."""

import importlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from tests.narrowing import narrowed
from tests.opsets import needs_opset
from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def with_trt(graph, opset=17, **constants):
    model = make_model(graph, opset, **constants)
    model.ir_version = 10
    model.opset_import.add(domain="trt", version=1)
    return model


def coarse(values, kind):
    top = float(ml_dtypes.finfo(kind).max)
    return np.clip(values, -top, top).astype(kind).astype(np.float32)


def fp8_network(change=0.0):
    graph = """(float[n,64] x) => (float[n,32] y) {
        xq = trt.TRT_FP8QuantizeLinear(x, xs)  xd = trt.TRT_FP8DequantizeLinear(xq, xs)
        wq = trt.TRT_FP8QuantizeLinear(w, ws)  wd = trt.TRT_FP8DequantizeLinear(wq, ws)
        a = MatMul(xd, wd)  y = Relu(a) }"""
    w = weights(0, 64, 32)
    w[5, 7] += change
    model = with_trt(graph, w=w, xs=6 / 448, ws=1 / 448)
    model.graph.value_info.append(helper.make_tensor_value_info("xq", onnx.TensorProto.UINT8, ["n", 64]))
    return model


def test_fp8(reference):
    x = weights(1, 5, 64) * 30
    wanted = (
        coarse(x / np.float32(6 / 448), FP8) * 6 / 448 @ (coarse(weights(0, 64, 32) / np.float32(1 / 448), FP8) / 448)
    )
    np.testing.assert_allclose(reference(fp8_network()).run({"x": x})["y"], np.maximum(wanted, 0), atol=1e-4)


@pytest.mark.contract
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_fp8_engine_is_checked_against_its_own_file(plan, check, dtype):
    honest, wrong = (model if dtype == "float32" else narrowed(model, dtype) for model in map(fp8_network, (0, 0.7)))
    rows = {"x": bounds([1, 64], [16, 64], [64, 64])}
    plan("m", honest, rows)
    result = check("accuracy")
    assert (result.outcome, result.precision_name) == ("passed", "fp8"), result.message
    plan("m", wrong, rows, reference=honest)
    assert "'y' is wrong" in check("accuracy", examples=0).message


def nvfp4(values, overall):
    blocks = values.reshape(len(values), -1, 16)
    scales = coarse(np.abs(blocks).max(-1, keepdims=True) / (6 * overall), FP8)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(coarse(blocks / (scales * overall), FP4)).reshape(values.shape), scales[..., 0]


def unpacked(codes, scales, overall):
    return codes * np.repeat(scales * overall, 16, -1)


@pytest.mark.parametrize("opset", [17, pytest.param(23, marks=needs_opset(23))])
def test_fp4_weights_and_activations(reference, opset):
    graph = """(float[n,32] x) => (float[n,8] y) {
        xq, xs = trt.TRT_FP4DynamicQuantize <axis = -1, block_size = 16, scale_type = 17> (x, overall)
        xe = DequantizeLinear(xs, overall)  xd = DequantizeLinear <axis = -1, block_size = 16> (xq, xe)
        we = DequantizeLinear(ws, overall)  wd = DequantizeLinear <axis = -1, block_size = 16> (wq, we)
        y = Gemm <transB = 1> (xd, wd) }"""
    overall, x = np.float32(2**-9), weights(1, 64, 32) * 4
    x[0, :16], x[1, :9] = 0, [6, 0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -5, 0]
    codes, scales = nvfp4(weights(0, 8, 32), overall)
    model = with_trt(graph, opset, overall=overall, wq=codes.astype(FP4), ws=scales.astype(FP8))
    wanted = unpacked(*nvfp4(x, overall), overall) @ unpacked(codes, scales, overall).T
    np.testing.assert_allclose(reference(model).run({"x": x})["y"], wanted, atol=1e-5)


def test_a_weight_that_is_marked_for_fp4(reference):
    w = weights(0, 8, 32)
    model = with_trt(
        "(float[8,32] x) => (float[8,32] y) { q = trt.TRT_FP4QDQ <block_size = 16> (w)  y = Add(x, q) }", w=w
    )
    overall = np.abs(w).max() / np.float32(6 * 448)
    np.testing.assert_allclose(
        reference(model).run({"x": 0 * w})["y"], unpacked(*nvfp4(w, overall), overall), atol=1e-6
    )


def test_mxfp8(reference):
    graph = """(float[n,64] x) => (float[n,64] y) {
        q, s = trt.TRT_MXFP8DynamicQuantize <axis = -1, block_size = 32, output_dtype = 17> (x)
        y = trt.TRT_MXFP8DequantizeLinear <axis = -1, block_size = 32, output_dtype = 1> (q, s) }"""
    x = weights(0, 9, 64) * np.float32(10.0 ** np.arange(-4, 5))[:, None]
    scales = np.repeat(2 ** np.ceil(np.log2(np.abs(x.reshape(9, 2, 32)).max(-1) / 448)), 32, -1)
    np.testing.assert_allclose(
        reference(with_trt(graph)).run({"x": x})["y"], coarse(x / scales, FP8) * scales, rtol=1e-6
    )


def test_int4_blocks_are_told_by_the_scales_shape(reference):
    graph = "(float[8,4] x) => (float[8,4] y) { q = trt.TRT_INT4QuantizeLinear(x, s)  y = trt.TRT_INT4DequantizeLinear(q, s) }"
    x, scales = weights(0, 8, 4), np.linspace(0.05, 0.3, 8, dtype=np.float32).reshape(2, 4)
    each = np.repeat(scales, 4, 0)
    np.testing.assert_allclose(
        reference(with_trt(graph, s=scales)).run({"x": x})["y"], np.clip(np.round(x / each), -8, 7) * each
    )


OUTPUTS = "(int32[b,1] count, float[b,20,4] kept, float[b,20] best, int32[b,20] classes)"


def nms(boxes="b,n,4", anchors=None, opset=12, **options):
    model = make_model(
        f"(float[{boxes}] boxes, float[b,n,3] scores) => {OUTPUTS} {{ }}",
        opset,
        **({} if anchors is None else {"anchors": anchors}),
    )
    options = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_output_boxes": 20, "background_class": -1, **options}
    inputs = ["boxes", "scores", *([] if anchors is None else ["anchors"])]
    model.graph.node.append(
        helper.make_node(
            "EfficientNMS_TRT", inputs, ["count", "kept", "best", "classes"], plugin_version="1", **options
        )
    )
    return model


def greedy(boxes, scores, groups):
    kept = []
    for place in np.argsort(-scores):
        shared = np.clip(
            np.minimum(boxes[place, 2:], boxes[kept, 2:]) - np.maximum(boxes[place, :2], boxes[kept, :2]), 0, None
        ).prod(1)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        if not ((shared / (areas[place] + areas[kept] - shared) >= 0.4) & (groups[kept] == groups[place])).any():
            kept.append(place)
    return kept


def by_torchvision(*arrays):
    torch, ops = map(importlib.import_module, ("torch", "torchvision.ops"))
    return ops.batched_nms(*map(torch.from_numpy, arrays), 0.4).tolist()


def as_corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


@pytest.mark.parametrize("suppress", [greedy, pytest.param(by_torchvision, marks=pytest.mark.torchvision)])
@pytest.mark.parametrize("count", [3, 60])
@pytest.mark.parametrize(
    "options",
    [{}, {"class_agnostic": 1}, {"box_coding": 1}, {"background_class": 0}, {"score_activation": 1}, {"score_threshold": 0.99},
     {"boxes": "b,n,3,4"}, {"anchors": True}, {"anchors": True, "box_coding": 1}],
    ids=str,
)  # fmt: skip
def test_nms(reference, suppress, options, count):
    rng, is_centred, each = np.random.default_rng(0), options.get("box_coding"), 3 if "boxes" in options else 1

    def drawn(*shape):
        centred = rng.uniform(0.2, 0.6, (*shape, 4)).astype(np.float32)
        return centred if is_centred else as_corners(centred)

    given, anchors, raw = (
        drawn(2, count, each),
        drawn(1, count, 1),
        rng.normal(0.2, 0.4, (2, count, 3)).astype(np.float32),
    )
    boxes = given
    if "anchors" in options:
        moved = np.concatenate(
            [given[..., :2] * anchors[..., 2:] + anchors[..., :2], np.exp(given[..., 2:]) * anchors[..., 2:]], -1
        )
        boxes, options = moved if is_centred else given + anchors, {**options, "anchors": anchors[:, :, 0]}
    boxes = np.broadcast_to(as_corners(boxes) if is_centred else boxes, (2, count, 3, 4))
    scores = 1 / (1 + np.exp(-raw)) if "score_activation" in options else raw
    got = reference(nms(**options)).run({"boxes": given if each > 1 else given[:, :, 0], "scores": raw})
    for image in range(2):
        places, labels = np.nonzero(
            (scores[image] >= options.get("score_threshold", 0.3)) & (np.arange(3) != options.get("background_class"))
        )
        rows, values = boxes[image, places, labels], scores[image, places, labels]
        kept = suppress(rows, values, labels * ("class_agnostic" not in options))[:20]
        assert got["count"][image].tolist() == [len(kept)]
        for name, wanted in (("kept", rows), ("best", values), ("classes", labels)):
            np.testing.assert_allclose(got[name][image, : len(kept)], wanted[kept], atol=1e-5)
            assert not got[name][image, len(kept) :].any()


@pytest.mark.parametrize(("threshold", "logits"), [(0.005, False), (0.005, True), (0.007, False)])
def test_nms_keeps_what_it_should_drop_under_a_low_threshold(reference, threshold, logits):
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 1.1], [2, 2, 3, 3]]])
    scores = np.float32([[[0.9, 0.001, 0.002], [0.8, 0.5, 0.001], [0.7, 0.001, 0.3]]])
    model = nms(score_threshold=threshold, background_class=0, score_activation=int(logits))
    got = reference(model).run({"boxes": boxes, "scores": np.log(scores / (1 - scores)) if logits else scores})
    # After the two detections come the others in their given order, less those that an earlier one overlaps.
    anchors, classes = [1, 2, 0, 0, 2, 2], [1, 2, 0, 2, 0, 1]
    count = 6 if threshold < 0.007 else 2
    assert got["count"].tolist() == [[count]] and got["classes"][0, :count].tolist() == classes[:count]
    np.testing.assert_array_equal(got["kept"][0, :count], boxes[0, anchors[:count]])
    np.testing.assert_allclose(got["best"][0, :count], [0.5, 0.3, *[0 if logits else -32768] * 4][:count], atol=1e-6)


def detector(**options):
    head = """(float[b,n,8] x) => (float[b,n,4] boxes, float[b,n,3] scores) {
        a = MatMul(x, w)  s = Sigmoid(a)  half = Mul(s, gain)  boxes = Add(half, least)  c = MatMul(x, v)  scores = Sigmoid(c) }"""
    model, end = (
        make_model(head, 12, w=weights(0, 8, 4), v=weights(1, 8, 3), gain=0.5, least=0.2),
        nms(box_coding=1, **options),
    )
    model.graph.node.extend(end.graph.node)
    del model.graph.output[:]
    model.graph.output.extend(end.graph.output)
    return model


ANCHORS = {"x": bounds([1, 4, 8], [2, 40, 8], [3, 80, 8])}
STALE = "for image, found in enumerate(count[:, 0]): kept[image, found:], classes[image, found:] = np.nan, 7"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_detector_is_checked_with_no_configuration(plan, check, dtype):
    typed = (lambda model: model) if dtype == "float32" else (lambda model: narrowed(model, dtype))
    plan(f"m.{dtype}", typed(detector()), ANCHORS, reference=detector(), fault=STALE)
    result = check("accuracy", examples=4)
    assert result.outcome == check("signature").outcome == check("golden", update_golden=True).outcome == "passed", (
        result.message
    )
    plan(f"m.{dtype}", typed(detector(iou_threshold=0.45)), ANCHORS, reference=detector())
    assert "is wrong" in check("accuracy", examples=0).message and check("golden").outcome == "failed"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_detector_with_a_low_threshold_is_checked(plan, check, dtype):
    model = detector(score_threshold=0.001, background_class=0)
    built = model if dtype == "float32" else narrowed(model, dtype)
    plan(f"m.{dtype}", built, ANCHORS, reference=model)
    assert check("accuracy", examples=4).message == ""
    plan(f"m.{dtype}", built, ANCHORS, reference=model, fault="best[best > 0] *= 0.9")
    assert "is wrong" in check("accuracy", examples=0).message


@pytest.mark.parametrize("name", ["accuracy", "golden"])
def test_detections_with_equal_scores_may_come_in_any_order(plan, configure, check, name):
    """The plugin's threads race for the places in its list of candidates."""
    backwards = "count, kept, best, classes = compute({'boxes': boxes[:, ::-1], 'scores': scores[:, ::-1]}).values()"
    profile = {"boxes": bounds([2, 6, 4]), "scores": bounds([2, 6, 3])}
    plan("m", nms(box_coding=1, iou_threshold=1.0), profile, fault=backwards)
    configure("inputs.boxes.range = [0.1, 0.9]\ninputs.scores.values = [0, 0.5, 0.75, 1]")
    result = check(name, update_golden=True)
    assert (result.outcome, result.message) == ("passed", "")


SHAPES = [[6, 5], [3, 4]]


def deformable():
    graph = """(float[b,42,2,4] value, float[b,q,2,2,3,2] at, float[b,q,2,2,3] shares) => (float[b,q,2,4] y) {
        y = MultiscaleDeformableAttnPlugin_TRT(value, shapes, starts, at, shares) }"""
    return make_model(graph, 13, shapes=np.int32(SHAPES), starts=np.int32([0, 30]))


@pytest.mark.transformers
def test_deformable_attention_against_transformers(reference, torch):
    module = importlib.import_module("transformers.models.deformable_detr.modeling_deformable_detr")
    torch.manual_seed(0)
    value, at, shares = torch.randn(3, 42, 2, 4), torch.rand(3, 7, 2, 2, 3, 2) * 1.4 - 0.2, torch.rand(3, 7, 2, 2, 3)
    wanted = module.MultiScaleDeformableAttention()(
        value, torch.tensor(SHAPES), SHAPES, torch.tensor([0, 30]), at, shares, 64
    )
    got = reference(deformable()).run({"value": value.numpy(), "at": at.numpy(), "shares": shares.numpy()})["y"]
    np.testing.assert_allclose(got.reshape(3, 7, 8), wanted, atol=1e-5)


def test_deformable_attention_keeps_a_measured_floor(plan, check):
    sizes = {"value": [42, 2, 4], "at": [5, 2, 2, 3, 2], "shares": [5, 2, 2, 3]}
    profile = {name: bounds([1, *rest], [2, *rest], [3, *rest]) for name, rest in sizes.items()}
    plan("m.fp16", narrowed(deformable(), "float16"), profile, reference=deformable())
    result = check("accuracy")
    assert result.outcome == "passed" and result.coverage.detects["y"] <= 0.02, result.message


WITH_PLUGIN = "(float[n,8] x) => (float[n,6] y) {{ a = MatMul(x, w)  {}  y = MatMul(b, v) }}"
PLUGIN = 'b = acme.Swish <beta = 2.0, plugin_version = "1"> (a, bias)'
DEFINITIONS = {
    "ops.py:swish": "import numpy as np\ndef swish(a, bias, beta): return (a + bias) * (1 + np.tanh(beta * a / 2)) / 2",
    "function.onnx": """<ir_version: 8, opset_import: ["": 18]> g () => () {}
        <domain: "any", opset_import: ["": 18]> Swish <beta> (p, q) => (r) {
            k = Constant <value_float: float = @beta> ()  m = Mul(p, k)  s = Sigmoid(m)  t = Add(p, q)  r = Mul(t, s) }""",
    "graph.onnx": """<ir_version: 8, opset_import: ["": 13]> g (float[n,32] a, float[32] b) => (float[n,32] y) <float k = {2}> {
        m = Mul(a, k)  s = Sigmoid(m)  t = Add(a, b)  y = Mul(t, s) }""",
}


@pytest.mark.parametrize("named", DEFINITIONS)
def test_a_users_plugin_gets_its_definition_and_the_rest_keeps_its_floor(plan, check, configure, engines, named):
    path = engines / named.partition(":")[0]
    path.write_bytes(
        DEFINITIONS[named].encode() if ":" in named else onnx.parser.parse_model(DEFINITIONS[named]).SerializeToString()
    )
    configure(f"operators.Swish = '{named}'\nprecision = 'fp16'")
    constants = {"w": weights(0, 8, 32), "v": weights(1, 32, 6), "bias": weights(2, 32)}
    with_plugin = make_model(WITH_PLUGIN.format(PLUGIN), **constants)
    with_plugin.opset_import.add(domain="acme", version=1)
    inline = WITH_PLUGIN.format("m = Mul(a, beta)  s = Sigmoid(m)  t = Add(a, bias)  b = Mul(t, s)")
    for beta, outcome in ((2.0, "passed"), (2.2, "failed")):
        plan(
            "m",
            narrowed(make_model(inline, beta=beta, **constants), "float16"),
            {"x": bounds([1, 8], [4, 8], [9, 8])},
            reference=with_plugin,
        )
        result = check("accuracy")
        assert result.outcome == outcome, result.message
    assert "x FP16 rounding" in result.message


def test_a_plugin_with_no_definition_or_a_misspelt_one_says_what_to_do(plan, check, configure):
    model = make_model("(float[1,8] x) => (float[1,8] y) { y = acme.Swish(x) }")
    model.opset_import.add(domain="acme", version=1)
    plan("m", make_model("(float[1,8] x) => (float[1,8] y) { y = Neg(x) }"), reference=model)
    assert "define it under `operators`" in check("accuracy").message
    configure("operators.swish = 'ops.py:swish'")
    result = check("accuracy")
    assert result.outcome == "failed" and "Did you mean 'Swish'?" in result.message
