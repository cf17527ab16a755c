"""Large weights are held once, and every session of a reference reads them there."""

import numpy as np
import onnx
import pytest

from tests.narrowing import narrowed
from trtcheck import Reference
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.runtimes import ort

W, X = weights(0, 64, 50), {"x": weights(1, 4, 64, fan_in=2)}
PRODUCT = "(float[n,64] x) => (float[n,50] y) { y = MatMul(x, w) }"
BRANCHES = """(float[n,64] x) => (float[n,50] y) { y = If (yes) <
    then_branch = t () => (float[n,50] p) { p = MatMul(x, w) }, else_branch = e () => (float[n,50] q) { q = MatMul(x, w) }> }"""


def old_style():
    model = make_model(PRODUCT, opset=9, w=W)
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, W.shape))
    return model


MODELS = {
    "plain": make_model(PRODUCT, w=W),
    "weights listed as inputs": old_style(),
    "read in a branch": make_model(BRANCHES, w=W, yes=np.bool_(True)),
}


@pytest.mark.contract
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_variant_computes_with_the_one_copy(tmp_path, monkeypatch, name, is_external, is_large):
    if is_large:
        monkeypatch.setattr(ort, "_MOST_EMBEDDED", 0)
        monkeypatch.setattr("trtcheck.references.rewrites._QUICK_SECONDS", 0)
        monkeypatch.setattr("trtcheck.references.rewrites._CPU_SECONDS", 1e-12)
    model = onnx.load_from_string(MODELS[name].SerializeToString())
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external)
    reference = Reference(tmp_path / "m.onnx", precision="fp16")
    variants, half = reference.judge.variants, lambda array: array.astype(np.float16).astype(np.float64)
    for outputs in (reference.run(X), variants.exact(X)):
        np.testing.assert_allclose(outputs["y"], X["x"] @ W, atol=1e-5)
    assert np.mean(variants.rounded(X)["y"] == half(half(X["x"]) @ half(W))) > 0.98
    assert 1e-4 < np.abs(variants.probe(X, salt=1, gain=1)["y"] - X["x"] @ W).max() < 0.02
    sessions = [sessions.first for sessions in variants._sessions.values()]
    sessions += [reference.source._sessions.first] * is_large
    assert len({id(weight.numpy()) for session in sessions for weight in session._weights.values()}) == 2
    assert reference.source._message.ByteSize() < W.nbytes / 10


@pytest.mark.parametrize(
    ("dtype", "precision", "arrays"), [("float16", "fp16", 1), ("bfloat16", "bf16", 1), ("float16", "bf16", 2)]
)
def test_a_weight_that_the_precision_holds_has_no_error_to_keep(reference, dtype, precision, arrays):
    variants = reference(narrowed(MODELS["plain"], dtype), precision).judge.variants
    np.testing.assert_allclose(variants.rounded(X)["y"], X["x"] @ W, atol=0.05)
    assert 1 + len(variants._errors) == arrays


def test_a_large_constant_with_infinities_is_rounded_and_known_as_a_fill(reference):
    mask = np.where(np.arange(3200).reshape(64, 50) % 2, -np.inf, W).astype(np.float32)
    loaded = reference(make_model("(float[64,50] x) => (float[64,50] y) { y = Add(x, w) }", w=mask), "fp16")
    assert loaded.judge.facts["y"].fills
    np.testing.assert_allclose(loaded.judge.variants.rounded({"x": W})["y"], W + mask, atol=2e-3)


def test_four_bit_products_are_computed_alike_in_every_variant(reference, monkeypatch):
    monkeypatch.setattr(ort, "_MOST_EMBEDDED", 0)
    packed = np.random.default_rng(0).integers(256, size=(50, 2, 16), dtype=np.uint8)
    product = "com.microsoft.MatMulNBits <K = 64, N = 50, bits = 4, block_size = 32, accuracy_level = 4> (x, w, s)"
    model = make_model(PRODUCT.replace("MatMul(x, w)", product), w=packed, s=np.full(100, 0.1))
    model.opset_import.add(domain="com.microsoft", version=1)
    (wanted,) = ort.onnxruntime.InferenceSession(model.SerializeToString()).run(None, X)
    loaded = reference(model)
    for outputs in (loaded.run(X), loaded.judge.variants.exact(X)):
        np.testing.assert_allclose(outputs["y"], wanted, atol=1e-5)
