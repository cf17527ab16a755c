"""Shows a trtcheck failure with nothing but TensorRT, cuda-bindings and NumPy.

    python repro.py [ENGINE] [--plugin LIB ...] [--allow-host-code]

It makes the calls in this folder on a fresh context, up to twelve times, and exits with 1 if an output
is ever out of tolerance, or with 2 if the plan cannot be loaded. It takes linear layouts only, and
compares whole tensors in order.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from cuda.bindings import driver as cu

HERE = Path(__file__).parent
NOT_COMPARED = "not-compared.safetensors"  # Outputs at padding, which are up to the kernel.
# By safetensors' name and by TensorRT's. NumPy has neither bfloat16 nor fp8, so those are held as their bits.
BFLOAT16, FP8 = np.dtype([("bfloat16", "u2")]), np.dtype([("fp8", "u1")])
TYPES: dict[str, Any] = {"F32": "f4", "F16": "f2", "F8_E4M3": FP8, "I8": "i1", "U8": "u1", "I32": "i4", "I64": "i8"}
TYPES |= {"FLOAT": "f4", "HALF": "f2", "FP8": FP8, "INT8": "i1", "UINT8": "u1", "INT32": "i4", "INT64": "i8"}
TYPES |= {"BF16": BFLOAT16, "BOOL": "?"}


def checked(answer: tuple[Any, ...]) -> Any:
    assert not answer[0], answer[0]
    return answer[-1]


def load(file: str, call: int) -> dict[str, Any]:
    data = (HERE / file).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for key, entry in json.loads(data[8:start]).items():
        if key.startswith(f"{call}/"):
            first, last = entry["data_offsets"]
            flat = np.frombuffer(data[start + first : start + last], TYPES[entry["dtype"]])
            tensors[key.partition("/")[2]] = flat.reshape(entry["shape"])
    return tensors


def as_numbers(array: Any) -> Any:
    if array.dtype == BFLOAT16:
        return (array["bfloat16"].astype(np.uint32) << np.uint32(16)).view(np.float32)
    if array.dtype == FP8:
        bits = array["fp8"].astype(np.int32)
        exponent = bits >> 3 & 15
        size = ((bits & 7) + 8 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 10)
        return np.where(bits & 127 == 127, np.nan, np.where(bits >> 7, -size, size))
    return array


def copy(target: int, source: int, size: int, stream: int) -> None:
    if size:
        checked(cu.cuMemcpyAsync(target, source, size, stream))
    checked(cu.cuStreamSynchronize(stream))


def run(trt: Any, engine: Any, context: Any, inputs: dict[str, Any], stream: int) -> dict[str, Any]:
    addresses = {}
    shapes = {}
    allocators = []
    blocks = []

    def reserve(name: str, size: int) -> int:
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        block = int(checked(cu.cuMemHostAlloc(size + 512, 0) if on_host else cu.cuMemAlloc(size + 512)))
        blocks.append((cu.cuMemFreeHost if on_host else cu.cuMemFree, block))
        addresses[name] = block + -block % 512
        checked(cu.cuMemsetD8Async(block, 0, size + 512, stream))
        checked(cu.cuStreamSynchronize(stream))
        return addresses[name]

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output_async(self, name: str, old: Any, size: int, alignment: int, stream: Any) -> int:
            return reserve(name, size)

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

    for name, value in inputs.items():
        assert context.set_input_shape(name, value.shape), f"TensorRT refused the shape of {name!r}"
        context.set_tensor_address(name, reserve(name, value.nbytes))
        copy(addresses[name], value.ctypes.data, value.nbytes, stream)
    context.infer_shapes()
    names = [name for name in map(engine.get_tensor_name, range(engine.num_io_tensors)) if name not in inputs]
    dtypes = {name: np.dtype(TYPES[engine.get_tensor_dtype(name).name]) for name in names}
    for name in names:
        shapes[name] = tuple(context.get_tensor_shape(name))
        if -1 in shapes[name]:
            allocators.append(Allocator())
            context.set_output_allocator(name, allocators[-1])
        else:
            context.set_tensor_address(name, reserve(name, int(np.prod(shapes[name])) * dtypes[name].itemsize))
    assert context.execute_async_v3(stream), "TensorRT refused the call"
    outputs = {name: np.empty(shapes[name], dtypes[name]) for name in names}
    for name, output in outputs.items():
        copy(output.ctypes.data, addresses.get(name, 0), output.nbytes, stream)
    for free, block in blocks:
        free(block)
    return outputs


def fault(got: Any, wanted: Any, score: dict[str, float] | None, is_padding: Any) -> str:
    got, wanted = as_numbers(got), as_numbers(wanted)
    if got.shape != wanted.shape:
        return f"shape {list(got.shape)}, expected {list(wanted.shape)}"
    got, wanted = np.where(is_padding, 0, got), np.where(is_padding, 0, wanted)
    if wanted.dtype.kind != "f" or not wanted.size:
        return "" if np.array_equal(got, wanted) else "differs"
    gap = got.astype(float) - wanted.astype(float)
    error = np.linalg.norm(gap) / (np.linalg.norm(wanted.astype(float)) or 1.0)
    peak = np.abs(gap).max()
    allowed, allowed_peak = (score["allowed"], score["allowed_peak"]) if score else (np.inf, np.inf)
    if error <= allowed and peak <= allowed_peak and np.isfinite(peak):
        return ""
    return f"relative error {error:.3%} (allowed {allowed:.3%}), off by up to {peak:.1e} (allowed {allowed_peak:.1e})"


def refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def load_plugin(trt: Any, plugin: str) -> None:
    if {".so", ".dll"} & set(Path(plugin.lower()).suffixes):
        path = str(Path(plugin).absolute()) if Path(plugin).is_file() else plugin
        shared = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        # Older libraries register as they load; newer ones wait for the registry to ask them.
        if hasattr(shared, "getCreators") or hasattr(shared, "getPluginCreators"):
            trt.get_plugin_registry().load_library(path)
    elif plugin.endswith(".py"):
        spec: Any = importlib.util.spec_from_file_location(f"plugin_{len(sys.modules)}", plugin)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        importlib.import_module(plugin)


def load_engine(trt: Any, runtime: Any, args: argparse.Namespace) -> Any:
    for plugin in args.plugin:
        try:
            load_plugin(trt, plugin)
        except Exception as error:
            refuse(f"The plugin {plugin!r} cannot be loaded: {error!r}. Check its path and its TensorRT version.")
    try:
        plan = Path(args.engine).read_bytes()
    except OSError as error:
        refuse(f"{args.engine!r} cannot be read ({error.strerror}). Pass the engine's path.")
    prefix = int.from_bytes(plan[:4], "little")
    if plan[4:6] == b'{"' and prefix < len(plan):  # From Ultralytics.
        plan = plan[4 + prefix :]
    runtime.engine_host_code_allowed = args.allow_host_code
    return runtime.deserialize_cuda_engine(plan) or refuse(
        f"TensorRT cannot load {args.engine!r}, and says why above. If it needs a plugin, pass --plugin. "
        "If it holds host code and you trust it, pass --allow-host-code."
    )


def arguments(engine: str) -> argparse.Namespace:
    """Reads the command line. It alone decides what code is loaded, since a bundle may come from anyone."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", nargs="?", default=engine, help="default: the engine that failed")
    parser.add_argument("--plugin", action="append", default=[], help="a library, a Python file or a module")
    parser.add_argument("--allow-host-code", action="store_true", help="let the plan run the code that it carries")
    return parser.parse_args()


def main() -> int:
    bundle = json.loads((HERE / "bundle.json").read_text(encoding="utf-8"))
    args = arguments(os.path.normpath(HERE.resolve() / bundle["home"] / bundle["engine_path"]))
    trt = importlib.import_module("tensorrt_rtx" if "RTX" in bundle["environment"]["tensorrt"] else "tensorrt")
    checked(cu.cuInit(0))
    checked(cu.cuCtxPushCurrent(checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(0))))))
    stream = int(checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    runtime = trt.Runtime(logger)
    engine = load_engine(trt, runtime, args)
    failed = False
    is_warm = bundle["environment"].get("runtime_cache") == "warm"
    for attempt in range(1, 25 if is_warm else 13):
        if is_warm and attempt % 2:  # This try fills a new cache for the next.
            config = engine.create_runtime_config()
            cache = config.create_runtime_cache()
            config.set_runtime_cache(cache)
        context = engine.create_execution_context(config) if is_warm else engine.create_execution_context()
        for index, call in enumerate(bundle["calls"]):
            context.set_optimization_profile_async(call["profile"], stream)
            outputs = run(trt, engine, context, load(bundle["inputs"]["file"], index), stream)
            blamed = {finding["tensor"] for finding in call["findings"]}
            padding = load(NOT_COMPARED, index) if (HERE / NOT_COMPARED).exists() else {}
            for name, wanted in load(bundle["expected"]["file"], index).items():
                if name in blamed:
                    problem = "missing"
                    if name in outputs:
                        problem = fault(outputs[name], wanted, call["scores"].get(name), padding.get(name, False))
                    print(f"try {attempt}, call {index + 1}, {name!r}: {problem or 'ok'}")
                    failed |= bool(problem)
        del context
        if failed:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
