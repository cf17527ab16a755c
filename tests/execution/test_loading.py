"""What is worked out as an engine is loaded."""

import pytest

from tests import models
from trtcheck.commands.demo.text import narrowed


@pytest.mark.parametrize(
    ("name", "model", "options", "settings", "precision"),
    [
        ("m", models.dense(), {}, "", "tf32 (assumed)"),
        ("m_fp32", models.dense(), {}, "", "tf32 (assumed)"),
        ("m_half", models.dense(), {}, "", "fp16 (from the file's name)"),
        ("m", narrowed(models.dense(), "bfloat16"), {}, "", "bf16 (from the ONNX)"),
        ("m", models.dense(), {"layers": '"Format/Datatype": "Half"'}, "", "fp16 (from the engine)"),
        ("m_half", models.dense(), {}, "precision = 'fp32'", "fp32 (configured)"),
    ],
)
def test_precision(plan, check, configure, name, model, options, settings, precision):
    plan(name, model, models.ROWS, **options)
    configure(settings, name)
    result = check("accuracy", examples=0)
    assert (result.precision, result.outcome) == (precision, "passed")
