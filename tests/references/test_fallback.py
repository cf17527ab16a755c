"""The reference's trouble is never the engine's. A stand-in takes the place of ONNX Runtime's CUDA provider."""

import pytest

from tests import models
from trtcheck.harness.engine_worker import EngineWorker

STAND_IN = """
import os, signal, time
from trtcheck.core.errors import RunError
from trtcheck.references import onnx
from trtcheck.runtimes import cuda_provider, ort

class Session(ort.Session):
    def __init__(self, model, path, *, provider=ort.CPU, **options):
        super().__init__(model, path, **options)
        self.provider, self.is_reference = provider, path.name == "m.onnx"

    def run(self, inputs):
        if self.is_reference and self.provider in {providers} and len(inputs["x"]) == {rows}:
            {trouble}
        return super().run(inputs)

ort.Session, cuda_provider.problem, onnx._QUICK_SECONDS = Session, lambda: None, 0
"""
REFUSAL, CRASH = "raise RunError('CUDNN_STATUS_NOT_SUPPORTED')", "os.kill(os.getpid(), signal.SIGFPE)"


@pytest.fixture
def worker():
    with EngineWorker() as own:
        yield own


@pytest.fixture
def troubled(plan, configure, engines):
    def make(trouble, rows, fault="", providers="[ort.CUDA]", settings=""):
        plan("m", models.dense(), models.ROWS, fault=fault)
        (engines / "cuda.py").write_text(STAND_IN.format(trouble=trouble, rows=rows, providers=providers))
        configure(f"plugins = ['cuda.py']\n{settings}")

    return make


def test_a_case_that_the_cuda_provider_refuses_runs_on_the_cpu(troubled, check):
    troubled(REFUSAL, 16)
    result = check("accuracy")
    assert (result.outcome, result.weak, result.not_checked) == ("passed", [], []) and "CUDA" in result.reference
    troubled(REFUSAL, 16, "y[15:] = 0")
    assert "'y' is wrong" in check("accuracy").message


@pytest.mark.parametrize(("rows", "fault"), [(16, ""), (9, "time.sleep(0.05)")], ids=["alone", "beside the engine"])
def test_after_a_crash_the_reference_moves_to_the_cpu(troubled, check, rows, fault):
    troubled(f"time.sleep(0.01); {CRASH}", rows, fault)
    result = check("accuracy", examples=0)
    assert (result.outcome, result.not_checked) == ("passed", []) and "SIGFPE" in result.notes[-1]


def test_a_crash_on_the_cpu_too_is_a_skip_that_names_the_reference(troubled, check):
    troubled(CRASH, 16, providers="[ort.CUDA, ort.CPU]")
    result = check("accuracy")
    assert result.outcome == "skipped" and "m.onnx broke down" in result.message and "Rebuild" not in result.message


def test_a_wrong_rounded_run_on_the_gpu_widens_no_tolerance(troubled, check):
    wrong = "if any(name.startswith('~') for name in self.inputs): return {'y': 0.9 * super().run(inputs)['y']}"
    troubled(wrong, 'len(inputs["x"])', "y *= 1.03", settings="precision = 'fp16'")
    assert "'y' is wrong" in check("accuracy").message
