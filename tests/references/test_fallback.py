"""The reference's trouble is never the engine's. A stand-in takes the place of ONNX Runtime's CUDA provider."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests import models
from trtcheck.core import LoadError
from trtcheck.references import sessions
from trtcheck.runtimes import ort
from trtcheck.session.worker import Worker

STAND_IN = """
import os, signal, time
from trtcheck.core.errors import RunError
from trtcheck.references import rewrites
from trtcheck.runtimes import cuda_provider, ort

class Session(ort.Inference):
    def __init__(self, model, path, *, provider=ort.CPU, **options):
        super().__init__(model, path, **options)
        self.provider, self.is_reference = provider, path.name == "m.onnx"

    def run(self, inputs):
        if self.is_reference and self.provider in {providers} and len(inputs["x"]) == {rows}:
            {trouble}
        return super().run(inputs)

ort.Inference, cuda_provider.problem, rewrites._QUICK_SECONDS, rewrites._CPU_SECONDS = Session, lambda: None, 0, 1e-12
"""
LAX = """
from trtcheck.graph.builder import Builder
from trtcheck.runtimes import cuda_provider, ort

class Session(ort.Inference):
    def __init__(self, model, path, *, provider=ort.CPU, **options):
        if provider == ort.CUDA:
            builder, node = Builder(model), next(node for node in model.graph if node.outputs[0].name == "picked")
            node.replace_input_with(1, builder.Mod(node.inputs[1], builder.Shape(node.inputs[0])))
            model.graph.sort()
        super().__init__(model, path, **options)
        self.provider = provider

ort.Inference, cuda_provider.problem = Session, lambda: None
"""
REFUSAL, CRASH = "raise RunError('CUDNN_STATUS_NOT_SUPPORTED')", "os.kill(os.getpid(), signal.SIGFPE)"


@pytest.fixture
def worker():
    with Worker() as own:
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
    assert (result.outcome, result.not_checked) == ("passed", []) and "CUDA" in result.reference
    troubled(REFUSAL, 16, "y[15:] = 0")
    assert "'y' is wrong" in check("accuracy").message


@pytest.mark.parametrize(("rows", "fault"), [(16, ""), (9, "time.sleep(0.05)")], ids=["alone", "beside the engine"])
def test_after_a_crash_the_reference_moves_to_the_cpu(troubled, check, rows, fault):
    troubled(f"time.sleep(0.01); {CRASH}", rows, fault)
    result = check("accuracy", examples=0)
    assert (result.outcome, result.not_checked) == ("passed", []) and "SIGFPE" in result.notes[-1]


def test_a_crash_on_the_cpu_too_is_unchecked_and_names_the_reference(troubled, check):
    troubled(CRASH, 16, providers="[ort.CUDA, ort.CPU]")
    result = check("accuracy")
    assert result.is_unchecked and "m.onnx broke down" in result.message and "Rebuild" not in result.message


def test_a_wrong_rounded_run_on_the_gpu_widens_no_tolerance(troubled, check):
    wrong = "if any(name.startswith('~') for name in self.inputs): return {'y': 0.9 * super().run(inputs)['y']}"
    troubled(wrong, 'len(inputs["x"])', "y *= 1.03", settings="precision = 'fp16'")
    assert "'y' is wrong" in check("accuracy").message


def test_an_index_that_the_cuda_provider_lets_pass_makes_no_input_valid(plan, configure, engines, check):
    plan("m", models.indexed_mask(), models.MASKED_ROWS)
    (engines / "cuda.py").write_text(LAX)
    configure("plugins = ['cuda.py']")
    result = check("accuracy")
    assert (result.outcome, list(result.counts)) == ("passed", ["ok"]) and "CUDA" in result.reference, result.message


@pytest.mark.parametrize(
    ("cpu_seconds", "gpu_seconds", "last_places"),
    [
        ([0.001] * 3, 0.002, "cccgg"),
        ([5], 0.002, "cgggg"),
        ([0.001, 5], 0.002, "ccggg"),
        ([], 0.002, "ggggg"),
        ([0.001], 0.3, "ggggg"),
    ],
    ids=["quicker", "slower", "quicker only once", "cannot load", "a large model"],
)
def test_a_change_of_shape_goes_to_the_cpu_where_that_is_quicker(monkeypatch, cpu_seconds, gpu_seconds, last_places):
    clock, places, planned, cpu_times = [0.0], [], [None], iter(cpu_seconds)
    monkeypatch.setattr(sessions, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def on_gpu(inputs):
        clock[0] += gpu_seconds + 0.2 * (planned[0] != len(inputs["x"]))
        planned[0] = len(inputs["x"])
        places.append("g")

    def on_cpu(inputs):
        clock[0] += next(cpu_times)
        places.append("c")

    def open_on(provider):
        if provider == ort.CPU and not cpu_seconds:
            raise LoadError("an operator for CUDA alone")
        return SimpleNamespace(provider=provider, run=on_cpu if provider == ort.CPU else on_gpu)

    both = sessions.Sessions(open_on, ort.CUDA)
    for size in (10, 11, 12, 13, 14, 15, 12, 100_000):
        both.run({"x": np.zeros(size)})
    assert "".join(places) == f"gggg{last_places}"
