"""The detection benchmark's subjects: engines with a planted fault, and honest ones.

They are plans for the TensorRT double, whose `fault` is Python that runs after each computation.
The honest ones compute in torch or in ONNX Runtime's quantized kernels, not with trtcheck's rounding.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tests import models
from tests.narrowing import narrowed
from tests.plans import bounds, double_plan
from trtcheck.cli.demo import models as demo
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.core import DTYPES


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto
    profiles: list
    fault: str = ""
    group: str = "honest"
    source: onnx.ModelProto | None = None
    settings: str = ""

    def write(self, folder, name):
        plan = double_plan(self.source or self.model, self.profiles, fault=self.fault)
        (folder / f"{name}.engine").write_bytes(plan)
        onnx.save(self.model, folder / f"{name}.onnx")


def write_folder(folder, subjects):
    folder.mkdir(parents=True, exist_ok=True)
    for name, subject in subjects.items():
        subject.write(folder, name)
    tables = (f'[engines."{name}"]\n{subject.settings}\n' for name, subject in subjects.items())
    (folder / "trtcheck.toml").write_text("".join(tables))


def _convolution():
    return make_model(
        "(float[n,3,h,w] x) => (float[n,8,h,w] y) { a = Conv <pads = [1,1,1,1]> (x, k, b)  y = LeakyRelu(a) }",
        k=weights(0, 8, 3, 3, 3),
        b=weights(1, 8),
    )


def _head(outputs, body, **constants):
    return make_model(
        f"(float[n,64] x) => ({outputs}) {{ s = MatMul(x, w)  {body} }}", w=weights(0, 64, 50), **constants
    )


CONV = (_convolution(), [{"x": bounds([1, 3, 4, 4], [2, 3, 32, 32], [6, 3, 140, 140])}])
DENSE = (models.dense(), [models.ROWS, models.MORE_ROWS])
TEXT = (demo.encoder(), [models.TOKENS])
BOXES = (demo.detector(), [models.ANCHORS])
WIDE = [{"x": bounds([1, 64], [16, 64], [200, 64])}]
INTEGERS = (
    make_model("(int64[n] x, bool[n] on) => (int64[n] y) { a = Add(x, x)  y = Where(on, a, x) }"),
    [dict.fromkeys(("x", "on"), bounds([1], [8], [50]))],
)
ARGMAX = _head("int64[n] y", "y = ArgMax <axis = 1, keepdims = 0> (s)")
TOP_K = _head("float[n,5] v, int64[n,5] y", "v, y = TopK(s, k)", k=[5])
COUNT = _head("int64 y", "o = Greater(s, t)  c = Cast <to = 7> (o)  y = ReduceSum <keepdims = 0> (c)", t=0.5)
MIXED = _head("float[n,100] y", "p = Sigmoid(s)  b = Mul(s, size)  y = Concat <axis = 1> (b, p)", size=640.0)
_IDS = "dict(input_ids=input_ids, attention_mask=attention_mask)"


def _text(changes, condition="True"):
    return f"if {condition}: hidden = compute({_IDS} | dict({changes}))['hidden']"


def faults():
    rows = {
        "shape": {
            "at_max": (CONV, "if x.shape == (6, 3, 140, 140): y *= 1.02"),
            "at_max_batch": (CONV, "if len(x) == 6: y[-1] = 0"),
            "batch_of_two": (CONV, "if len(x) == 2: y *= 0.98"),
            "odd_width": (CONV, "if x.shape[3] % 2: y[..., -1] = 0"),
            "not_square": (CONV, "if x.shape[2] != x.shape[3]: y = np.roll(y, 1, -1)"),
            "narrow_and_tall": (CONV, "if x.shape[3] < 8 and x.shape[2] > 24: y *= 1.05"),
            "one_size": (CONV, "if x.shape[2] == 64: y *= 1.05"),
        },
        "profile": {
            "second_profile": (DENSE, "if profile == 1: y += 0.02"),
            "profile_switch": (DENSE, "if history and history[-1].profile != profile: y *= 0.9"),
        },
        "row": {
            "last_row_copies_first": (DENSE, "y[-1] = y[0]"),
            "rows_swapped": (DENSE, "if len(x) > 4: y[[3, 4]] = y[[4, 3]]"),
            "row_leaks": (DENSE, "y[1:] += 0.02 * y[:-1]"),
        },
        "tile edge": {
            "past_128": (CONV, "y[..., 128:] = 0"),
            "tail_of_one": (CONV, "if x.shape[3] % 32 == 1: y[..., -1] *= 0.9"),
            "full_tile": (CONV, "if x.shape[2] % 16 == 0 and x.shape[2] != 32: y[:, :, -1] = y[:, :, -2]"),
            "one_element": (CONV, "if y.size > 9000: y.reshape(-1)[8191] += np.sqrt(np.mean(y**2))"),
        },
        "value range": {
            "clips_large": (CONV, "y = np.clip(y, -500, 500)"),
            "flushes_small": (DENSE, "y = compute(dict(x=np.where(abs(x) < 1e-3, 0, x)))['y']"),
            "all_negative": (CONV, "if x.max() < 0: y = np.maximum(y, 0)"),
            "nan_on_zeros": (DENSE, "y = y * (abs(x).sum(1, keepdims=True) / abs(x).sum(1, keepdims=True))"),
            "signed_bytes": (CONV, "y = compute(dict(x=np.where((x > 127) & (x < 256), x - 256, x)))['y']"),
            "scale_of_one_percent": (CONV, "y *= 1.01"),
            "small_columns": ((MIXED, WIDE), "y[:, 50:] *= 1.1"),
        },
        "mask": {
            "mask_dropped": (TEXT, _text("attention_mask=attention_mask * 0 + 1")),
            "mask_of_first_row": (TEXT, _text("attention_mask=attention_mask * 0 + attention_mask[:1]")),
            "mask_one_long": (TEXT, _text("attention_mask=attention_mask | np.roll(attention_mask, 1, 1)")),
        },
        "index": {
            "last_token": (TEXT, _text("input_ids=np.minimum(input_ids, 98)")),
            "integers_through_float": (INTEGERS, "y = y.astype(np.float32).astype(np.int64)"),
            "flag_ignored": (INTEGERS, "y = 2 * x"),
            "argmax_skips_last": ((ARGMAX, WIDE), "y = np.where(y == 49, 0, y)"),
            "top_k_repeats": ((TOP_K, WIDE), "y[:, 4] = y[:, 3]"),
            "count_off_by_one": ((COUNT, WIDE), "y = y + 1"),
        },
        "empty result": {
            "empty_gives_one": (BOXES, "if not len(boxes): boxes = np.zeros((1, 4))"),
            "single_is_lost": (BOXES, "if len(boxes) == 1: boxes = boxes[:0]"),
            "capped": (BOXES, "boxes = boxes[:256]"),
            "empty_keeps_old": (BOXES, "if history and not len(boxes): boxes = history[-1].outputs['boxes']"),
        },
        "history": {
            "after_smallest_first": (CONV, "if history and history[0].inputs['x'].size == 48 and x.size > 48: y *= 1.06"),
            "after_shrinking": (DENSE, "if history and len(history[-1].inputs['x']) > len(x): y[-1] = history[-1].outputs['y'][-1]"),
            "same_shape_is_stale": (DENSE, "if history and history[-1].inputs['x'].shape == x.shape: y = history[-1].outputs['y']"),
            "first_call": (DENSE, "if not history: y[0] = 0"),
            "after_largest_first": (DENSE, "if history and len(history[0].inputs['x']) == 16 and len(x) < 16: y *= 1.06"),
            "one_call_in_thirty": (DENSE, "state['n'] = state.get('n', 0) + 1\nif state['n'] % 30 == 0: y[0] += 1"),
        },
    }  # fmt: skip
    return {
        name: Subject(*base, fault, group) for group, table in rows.items() for name, (base, fault) in table.items()
    }


_TORCH = """
import torch
from trtcheck.cli.demo.models import weights
def t(array): return torch.from_numpy(np.array(array)).to(torch.{dtype})
def tf32(array): return ((np.array(array, np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
"""
_HALF_CONV = "y = torch.nn.functional.leaky_relu(torch.conv2d(t(x), t(weights(0, 8, 3, 3, 3)), padding=1) + t(weights(1, 8))[:, None, None]).float().numpy()"
_HALF_DENSE = "y = (torch.tanh(t(x) @ t(weights(0, 8, 32))) @ t(weights(1, 32, 6)) + t(weights(2, 6))).float().numpy()"
_HALF_SCORES = "s = (t(x) @ t(weights(0, 64, 50))).float()\n"
_HALF_TEXT = """
e = t(weights(5, 100, 16, fan_in=2))[torch.from_numpy(input_ids)]
s = (e @ t(weights(6, 16, 16, fan_in=128))) @ (e @ t(weights(7, 16, 16, fan_in=32))).mT + ((1 - t(attention_mask)) * -1e4)[:, None]
hidden = torch.layer_norm(s.softmax(-1) @ e + e, (16,), t(1 + weights(8, 16)), t(weights(9, 16))).float().numpy()
"""
_HALF_BOXES = (
    "boxes = (t(features) @ t(weights(10, 8, 4)))[: int((t(features).mean(1) > t(0.3)).sum())].float().numpy()"
)


def _in_torch(base, precision, code, settings=""):
    dtype = {"fp16": "float16", "bf16": "bfloat16"}.get(precision, "float32")
    return Subject(*base, _TORCH.format(dtype=dtype) + code, settings=f'precision = "{precision}"\n' + settings)


def _q_dq(dtype):
    return make_model(
        """(float[n,64] x) => (float[n,50] y) {
            a = QuantizeLinear(x, step, zero)  b = DequantizeLinear(a, step, zero)
            s = MatMul(b, w)
            c = QuantizeLinear(s, step, zero)  y = DequantizeLinear(c, step, zero)
        }""",
        opset=19,
        w=weights(0, 64, 50),
        step=0.04,
        zero=np.zeros((), DTYPES[dtype].numpy),
    )


def _q_dq_code(dtype):
    code = (
        "(v / 0.04).round().clamp(-128, 127)"
        if dtype == "int8"
        else "(v / 0.04).clamp(-448, 448).to(torch.float8_e4m3fn).float()"
    )
    return f"def q(v): return {code} * 0.04\ny = q(torch.from_numpy(tf32(q(t(x))) @ tf32(weights(0, 64, 50)))).numpy()"


def _statically_quantized(model):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        cases = iter(
            [{"x": np.random.RandomState(seed).standard_normal((16, 8)).astype(np.float32)} for seed in range(20)]
        )

        def get_next(self):
            return next(self.cases, None)

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "float.onnx"))
        quantization.quantize_static(source, result := Path(folder, "int8.onnx"), Reader())
        return onnx.load(result)


def honest():
    long_sum = make_model("(float[n,4096] x) => (float[n,1] y) { y = MatMul(x, w) }", w=weights(0, 4096, 1))
    long_rows = [{"x": bounds([1, 4096], [2, 4096], [8, 4096])}]
    single = _head("float[1,1] y", "y = ReduceMean(s)")
    picked = _head("float[n,5] y", "v, i = TopK(s, k)  o = Sin(s)  y = GatherElements <axis = 1> (o, i)", k=[5])
    return {
        "identical": Subject(*DENSE),
        "fp32_other_library": _in_torch(CONV, "fp32", _HALF_CONV),
        "fp32_sum_in_reverse": _in_torch((long_sum, long_rows), "fp32", "y = np.cumsum((x * weights(0, 4096, 1).T)[:, ::-1], 1)[:, -1:]"),
        "tf32": _in_torch(DENSE, "tf32", "y = tf32(np.tanh(tf32(x) @ tf32(weights(0, 8, 32)))) @ tf32(weights(1, 32, 6)) + weights(2, 6)"),
        "fp16_convolution": _in_torch(CONV, "fp16", _HALF_CONV),
        "fp16_attention": _in_torch(TEXT, "fp16", _HALF_TEXT),
        "fp16_graph": Subject(narrowed(demo.classifier(), "float16"), [models.IMAGES]),
        "fp16_sum_in_eight_parts": _in_torch((long_sum, long_rows), "fp16", "y = sum(t(x[:, i::8]) @ t(weights(0, 4096, 1)[i::8]) for i in range(8)).float().numpy()"),
        "fp16_one_element": _in_torch((single, WIDE), "fp16", _HALF_SCORES + "y = s.mean().half().reshape(1, 1).float().numpy()"),
        "fp16_mixed_scales": _in_torch((MIXED, WIDE), "fp16", _HALF_SCORES + "y = torch.cat([s.half() * 640, s.half().sigmoid()], 1).float().numpy()"),
        "bf16_dense": _in_torch(DENSE, "bf16", _HALF_DENSE),
        "bf16_attention": _in_torch(TEXT, "bf16", _HALF_TEXT),
        "int8_q_dq": _in_torch((_q_dq("int8"), WIDE), "int8", _q_dq_code("int8")),
        "fp8_q_dq": _in_torch((_q_dq("fp8"), WIDE), "fp8", _q_dq_code("fp8")),
        "int8_against_float": Subject(*DENSE, source=_statically_quantized(DENSE[0]), settings='precision = "int8"'),
        "ties_argmax": _in_torch((ARGMAX, WIDE), "fp16", _HALF_SCORES + "y = 49 - s.flip(1).argmax(1).numpy()"),
        "ties_top_k": _in_torch((TOP_K, WIDE), "bf16", _HALF_SCORES + "v, y = (part.numpy() for part in s.topk(5))"),
        "ties_gathered": _in_torch((picked, WIDE), "fp16", _HALF_SCORES + "y = s.sin().gather(1, s.topk(5)[1]).numpy()"),
        "ties_count": _in_torch((COUNT, WIDE), "fp16", _HALF_SCORES + "y = (s > 0.5).sum().numpy()"),
        "ties_length": _in_torch(BOXES, "bf16", _HALF_BOXES),
        "boxes_in_any_order": _in_torch(BOXES, "fp16", _HALF_BOXES + "[::-1]", settings='outputs.boxes.compare = "unordered"'),
    }  # fmt: skip
