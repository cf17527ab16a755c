"""Shows a trtcheck failure with nothing but TensorRT, torch and NumPy.

    python repro.py [ENGINE [PLUGIN.so ...]]

It makes the calls in this folder on a fresh context, up to twelve times, and exits with 1 if an output
is ever out of tolerance. It takes linear layouts only, and compares whole tensors in order.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

HERE = Path(__file__).parent
STORED = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "I8": "int8"}
STORED |= {"U8": "uint8", "I32": "int32", "I64": "int64", "BOOL": "bool"}
ENGINE_TYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}


def load(file: str, call: int) -> dict[str, torch.Tensor]:
    data = (HERE / file).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for key, entry in json.loads(data[8:start]).items():
        if key.startswith(f"{call}/"):
            first, last = entry["data_offsets"]
            dtype = getattr(torch, STORED[entry["dtype"]])
            raw = torch.from_numpy(np.frombuffer(data[start + first : start + last], np.uint8).copy())
            tensors[key.partition("/")[2]] = (raw.view(dtype) if last > first else raw.to(dtype)).reshape(
                entry["shape"]
            )
    return tensors


def run(trt: Any, engine: Any, context: Any, inputs: dict[str, torch.Tensor], device: str) -> dict[str, torch.Tensor]:
    memory, shapes, allocators = {}, {}, []

    def reserve(name: str, size: int) -> int:
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        block = torch.zeros(size + 512, dtype=torch.uint8, device="cpu" if on_host else device)
        memory[name] = block[-block.data_ptr() % 512 :]
        return memory[name].data_ptr()

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output_async(self, name: str, old: Any, size: int, alignment: int, stream: Any) -> int:
            return reserve(name, size)

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

    for name, value in inputs.items():
        assert context.set_input_shape(name, tuple(value.shape)) and context.set_tensor_address(
            name, reserve(name, value.nbytes)
        )
        memory[name][: value.nbytes].view(value.dtype).copy_(value.reshape(-1))
    context.infer_shapes()
    names = [name for name in map(engine.get_tensor_name, range(engine.num_io_tensors)) if name not in inputs]
    kinds = {name: engine.get_tensor_dtype(name).name for name in names}
    dtypes = {name: getattr(torch, ENGINE_TYPES.get(kind, kind.lower())) for name, kind in kinds.items()}
    for name in names:
        shapes[name] = tuple(context.get_tensor_shape(name))
        if -1 in shapes[name]:
            allocators.append(Allocator())
            context.set_output_allocator(name, allocators[-1])
        else:
            context.set_tensor_address(name, reserve(name, int(np.prod(shapes[name])) * dtypes[name].itemsize))
    assert context.execute_async_v3(0), "TensorRT refused the call"
    sizes = {name: int(np.prod(shapes[name])) * dtypes[name].itemsize for name in names}
    return {name: memory[name][: sizes[name]].cpu().view(dtypes[name]).reshape(shapes[name]) for name in names}


def fault(got: torch.Tensor, wanted: torch.Tensor, score: dict[str, float] | None) -> str:
    if got.shape != wanted.shape:
        return f"shape {list(got.shape)}, expected {list(wanted.shape)}"
    if not wanted.is_floating_point() or not wanted.numel():
        return "" if torch.equal(got.to(wanted.dtype), wanted) else "differs"
    gap = got.double() - wanted.double()
    error, peak = float(gap.norm()) / (float(wanted.double().norm()) or 1.0), float(gap.abs().max())
    allowed, allowed_peak = (score["allowed"], score["allowed_peak"]) if score else (np.inf, np.inf)
    if error <= allowed and peak <= allowed_peak and np.isfinite(peak):
        return ""
    return f"relative error {error:.1e} (allowed {allowed:.1e}), off by up to {peak:.1e} (allowed {allowed_peak:.1e})"


def main(device: str = "cuda") -> int:
    bundle = json.loads((HERE / "bundle.json").read_text(encoding="utf-8"))
    trt = importlib.import_module("tensorrt_rtx" if "RTX" in bundle["environment"]["tensorrt"] else "tensorrt")
    torch.zeros(1, device=device)
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    for plugin in sys.argv[2:]:
        ctypes.CDLL(plugin, ctypes.RTLD_GLOBAL)
    plan = Path(sys.argv[1] if sys.argv[1:] else bundle["engine_path"]).read_bytes()
    if plan[4:6] == b'{"' and (prefix := int.from_bytes(plan[:4], "little")) < len(plan):  # From Ultralytics.
        plan = plan[4 + prefix :]
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    assert engine, "TensorRT cannot load the plan"
    failed = False
    for attempt in range(1, 13):
        context = engine.create_execution_context()
        for index, call in enumerate(bundle["calls"]):
            context.set_optimization_profile_async(call["profile"], 0)
            outputs = run(trt, engine, context, load(bundle["inputs"]["file"], index), device)
            blamed = {finding["tensor"] for finding in call["findings"]}
            for name, wanted in load(bundle["expected"]["file"], index).items():
                if name in blamed:
                    problem = fault(outputs[name], wanted, call["scores"].get(name)) if name in outputs else "missing"
                    print(f"try {attempt}, call {index + 1}, {name!r}: {problem or 'ok'}")
                    failed |= bool(problem)
        if failed:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
