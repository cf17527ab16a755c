"""The back end on cuda-bindings, where the contract tests cannot see."""

import subprocess
import sys
import weakref

import numpy as np
import onnx_ir as ir
import pytest
from cuda.bindings import driver

from tests import models
from trtcheck import Engine, TrtcheckError
from trtcheck.runtimes import ort
from trtcheck.runtimes.device.gpu import Device


@pytest.fixture
def gpu():
    device = Device(0)
    with device.current():
        yield device
    device.release_cache()


def test_a_block_serves_again_only_when_dropped_and_only_its_own_stream(gpu):
    first, second = gpu.new_stream(), gpu.new_stream()
    kept, dropped = gpu.allocate(1000, first), gpu.allocate(1000, first).address
    assert gpu.allocate(1000, second).address not in (kept.address, dropped)
    assert gpu.allocate(900, first).address == dropped != kept.address


def test_pinned_memory_stays_while_a_view_of_it_does(gpu):
    view = gpu.pinned(100)[10:].view("u2")
    assert gpu.pinned(100).ctypes.data != view.ctypes.data - 10


def test_idle_blocks_make_room_and_pinned_memory_is_not_needed(gpu, monkeypatch):
    taken = sum(block.size for block in driver.BLOCKS.values())
    monkeypatch.setattr(driver.STATE, "room", taken + (10 << 20))
    stream = gpu.new_stream()
    gpu.allocate(6 << 20, stream)
    held = gpu.allocate(8 << 20, stream)
    assert gpu.pinned(held.size).size == held.size
    with pytest.raises(RuntimeError, match="out of memory"):
        gpu.allocate(8 << 20, stream)


def test_cuda_bindings_are_imported_only_for_a_plan():
    script = """
import sys
import trtcheck.plugin.own_tests, trtcheck.references.opaque, trtcheck.runtimes.candidate
assert "cuda.bindings" not in sys.modules
sys.modules["cuda.bindings"] = None
trtcheck.runtimes.device.open_gpu()"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "LoadError: Running a plan needs cuda-bindings" in done.stderr


def test_what_needs_torch_says_so(plan, monkeypatch):
    class OnGpu:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 2, 0

    monkeypatch.setitem(sys.modules, "trtcheck.runtimes.device.with_torch", None)
    context = Engine(plan("m", models.doubler(), models.ROWS)).context()
    with pytest.raises(TrtcheckError, match="no __cuda_array_interface__ needs a CUDA build of torch"):
        context.run({"x": OnGpu()})
    with pytest.raises(TrtcheckError, match="output='torch' needs a CUDA build of torch"):
        context.run({"x": models.weights(0, 2, 8)}, output="torch")
    with pytest.raises(TrtcheckError, match="There is no GPU 3"):
        Engine(plan("m", models.doubler(), models.ROWS), device=3)


@pytest.mark.parametrize(
    ("driver_version", "words"),
    [
        (
            "12060",
            [
                "pip install 'cuda-bindings==12.*'",
                "is built for CUDA 13, and the driver has CUDA 12",
                "<1.27",
                "Only ONNX",
            ],
        ),
        ("13000", ["is built for CUDA 13, and finds no libcublas.so.13.", "pip install 'onnxruntime-gpu[cuda,cudnn]'"]),
    ],
)
def test_doctor_says_why_the_reference_is_not_on_the_gpu(monkeypatch, driver_version, words):
    script = """
import onnxruntime, sys
from trtcheck.cli import main
from trtcheck.runtimes import cuda_provider
onnxruntime.cuda_version, onnxruntime.get_available_providers = "13.0", lambda: ["CUDAExecutionProvider"]
onnxruntime.preload_dlls = lambda: print("Failed to load libcublas.so.13: cannot open shared object file")
cuda_provider._probe = lambda: "it does not start"
sys.exit(main(["doctor"]))"""
    monkeypatch.setenv("DOUBLE_DRIVER", driver_version)
    text = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert [word for word in words if word not in text] == []


def test_a_references_weights_are_uploaded_all_or_none_and_leave_with_it(monkeypatch):
    before, shared = dict(driver.BLOCKS), {name: ir.Tensor(np.ones(1000_000, np.uint8)) for name in "abc"}
    monkeypatch.setattr(driver.STATE, "room", sum(block.size for block in before.values()) + 2500_000)
    with pytest.raises(RuntimeError, match="out of memory"):
        ort._upload(shared.values())
    assert set(driver.BLOCKS) <= set(before) and not any(weight.meta for weight in shared.values())
    del shared["c"]
    ort._upload(shared.values())
    assert len(set(driver.BLOCKS) - set(before)) == 2
    shared.clear()
    assert set(driver.BLOCKS) <= set(before)


def test_tensorrt_frees_its_memory_while_its_gpu_is_current(plan):
    engine, statuses = Engine(plan("m", models.doubler(), models.ROWS)), []
    context = engine.context()
    for owner in (context._native, engine):
        weakref.finalize(owner.handle, lambda: statuses.append(driver.cuCtxGetDevice()[0]))
    engine.close()
    assert statuses == [driver.CUresult.CUDA_SUCCESS] * 2
