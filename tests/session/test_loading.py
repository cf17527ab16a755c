"""What is worked out as an engine is loaded."""

from pathlib import Path

import pytest

from tests import models
from tests.narrowing import narrowed
from trtcheck.core.precision import from_file_name
from trtcheck.runtimes.tensorrt.inspector import shown_by


@pytest.mark.parametrize(
    ("name", "model", "options", "settings", "precision"),
    [
        ("m", models.dense(), {}, "", "tf32 (assumed)"),
        ("m_fp32", models.dense(), {}, "", "tf32 (assumed)"),
        ("m_half", models.dense(), {}, "", "fp16 (from the file's name)"),
        ("m", narrowed(models.dense(), "bfloat16"), {}, "", "bf16 (from the ONNX)"),
        (
            "m",
            models.dense(),
            {"layers": '{"Layers": [{"Inputs": [{"Format/Datatype": "Half"}]}]}'},
            "",
            "fp16 (from the engine)",
        ),
        ("m_half", models.dense(), {}, "precision = 'fp32'", "fp32 (configured)"),
    ],
)
def test_precision(plan, check, configure, name, model, options, settings, precision):
    plan(name, model, models.ROWS, **options)
    configure(settings, name)
    result = check("accuracy", examples=0)
    assert (result.precision, result.outcome) == (precision, "passed")


@pytest.mark.parametrize(
    ("path", "precision"),
    [
        ("net_int8.onnx_b4_gpu0_fp16.engine", "fp16"),
        ("net_fp16.onnx_b1_dla0_fp32.engine", None),
        ("net.onnx_b1_gpu0_int8.engine", "int8"),
        ("net_int8_fp16.engine", "int8"),
        ("net_fp16/3/model.plan", "fp16"),
        ("fp16/net.plan", None),
    ],
)
def test_the_precision_in_a_name(path, precision):
    assert from_file_name(Path(path)) == precision


@pytest.mark.parametrize(
    ("flags", "precisions"),
    [({"quantize": 16}, {"fp16"}), ({"quantize": 8}, {"int8"}), ({"quantize": 32}, set()), ({"half": True}, {"fp16"})],
)
def test_the_precision_that_ultralytics_writes(flags, precisions):
    assert shown_by({"args": flags}, "").precisions == precisions


def test_a_float32_candidate_is_fp32(candidates):
    result = candidates(models.dense(), models.dense())
    assert result.precision_name == "fp32" and result.coverage.least_sensitive < 1e-4
