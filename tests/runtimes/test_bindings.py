"""trtcheck against NVIDIA's real Python bindings, with no GPU. `.ci/run` and tox install them.

TRTCHECK_BINDINGS lists folders that each hold one of tensorrt_lean or tensorrt_rtx.
"""

import ast
import functools
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from cuda.bindings import driver

import trtcheck
from tests import models
from tests.goldens import snapshot
from tests.narrowing import narrowed
from trtcheck.config.discover import discover
from trtcheck.core import DTYPES
from trtcheck.runtimes.tensorrt.flags import SETTERS
from trtcheck.runtimes.tensorrt.layout import LAYOUTS

pytestmark = pytest.mark.bindings
FOLDERS = [Path(folder) for folder in os.environ.get("TRTCHECK_BINDINGS", "unset").split(os.pathsep)]
PACKAGE = Path(trtcheck.__file__).parent

# What we call, with the types of the arguments that we pass by position.
CALLS = {
    "Runtime.deserialize_cuda_engine": ["buffer"],
    "ICudaEngine.create_engine_inspector": [],
    "ICudaEngine.create_execution_context": [],
    "ICudaEngine.create_runtime_config": [],
    "ICudaEngine.create_serialization_config": [],
    "ICudaEngine.get_aliased_input_tensor": ["str"],
    "ICudaEngine.get_device_memory_size_for_profile_v2": ["int"],
    "ICudaEngine.get_engine_stat": ["enginestat"],
    "ICudaEngine.get_tensor_dtype": ["str"],
    "ICudaEngine.get_tensor_format": ["str", "int"],
    "ICudaEngine.get_tensor_location": ["str"],
    "ICudaEngine.get_tensor_mode": ["str"],
    "ICudaEngine.get_tensor_name": ["int"],
    "ICudaEngine.get_tensor_profile_shape": ["str", "int"],
    "ICudaEngine.get_tensor_profile_values": ["int", "str"],
    "ICudaEngine.get_tensor_shape": ["str"],
    "ICudaEngine.get_weight_streaming_automatic_budget": [],
    "ICudaEngine.is_shape_inference_io": ["str"],
    "IExecutionContext.execute_async_v3": ["int"],
    "IExecutionContext.get_tensor_address": ["str"],
    "IExecutionContext.get_tensor_shape": ["str"],
    "IExecutionContext.infer_shapes": [],
    "IExecutionContext.set_debug_listener": ["listener"],
    "IExecutionContext.set_input_shape": ["str", "tuple"],
    "IExecutionContext.set_optimization_profile_async": ["int", "int"],
    "IExecutionContext.set_output_allocator": ["str", "allocator"],
    "IExecutionContext.set_tensor_address": ["str", "int"],
    "IPluginRegistry.load_library": ["str"],
    "ISerializationConfig.get_flag": ["serializationflag"],
    "EngineInspector.get_engine_information": ["format"],
}
NAMES = [
    "Runtime.engine_host_code_allowed", "ICudaEngine.num_io_tensors", "ICudaEngine.num_optimization_profiles",
    "ICudaEngine.profiling_verbosity", "IExecutionContext.active_optimization_profile", "ILogger.Severity.WARNING",
    "Logger.WARNING", "IOutputAllocator", "TensorIOMode.INPUT", "TensorLocation.HOST", "ProfilingVerbosity.DETAILED",
    "LayerInformationFormat.JSON", "BuilderFlag.TF32", "get_plugin_registry", "init_libnvinfer_plugins",
    "ICudaEngine.hardware_compatibility_level", "ICudaEngine.refittable", "ICudaEngine.streamable_weights_size",
    "ICudaEngine.num_aux_streams", "ICudaEngine.tactic_sources", "EngineStat.TOTAL_WEIGHTS_SIZE", "IProfiler",
    "IExecutionContext.profiler", "EngineInspector.execution_context", "IDebugListener",
    "IExecutionContext.unfused_tensors_debug_state",
    "EngineStat.STRIPPED_WEIGHTS_SIZE", "SerializationFlag.EXCLUDE_WEIGHTS", "ICudaEngine.weight_streaming_budget_v2",
    *(f"DataType.{row.tensorrt}" for row in DTYPES.values()), *(f"TensorFormat.{name}" for name in LAYOUTS),
]  # fmt: skip
RTX_ONLY = [
    "INetworkDefinition.mark_debug",
    "INetworkDefinition.mark_unfused_tensors_as_debug_tensors",
    "IRuntimeCache.deserialize",
    "IRuntimeCache.serialize",
    "IRuntimeConfig.create_runtime_cache",
    "IRuntimeConfig.set_runtime_cache",
    "IRuntimeConfig.dynamic_shapes_kernel_specialization_strategy",
    *(f"DynamicShapesKernelSpecializationStrategy.{name}" for name in ("LAZY", "EAGER", "NONE")),
]
BEFORE_10_1 = ["ICudaEngine.device_memory_size"]
# The lean runtime's bindings leave these out. RTX's, which share their source with the full ones, have them.
NOT_IN_LEAN = ("init_libnvinfer_plugins", "TensorFormat", "EngineInspector")

DESCRIBE = """
import functools, importlib, json, sys
trt = importlib.import_module(sys.argv[1])
def doc(name):
    try:
        return functools.reduce(getattr, name.split("."), trt).__doc__ or ""
    except AttributeError:
        return None
print(json.dumps({name: doc(name) for name in sys.argv[2:]}))
"""


def is_rtx(folder):
    return (folder / "tensorrt_rtx").exists()


def has(folder, name):
    return is_rtx(folder) or not name.startswith(NOT_IN_LEAN)


@functools.cache
def documented(folder):
    command = [
        sys.executable,
        "-c",
        DESCRIBE,
        "tensorrt_rtx" if is_rtx(folder) else "tensorrt_lean",
        *CALLS,
        *NAMES,
        *RTX_ONLY,
    ]
    return json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(folder)}))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_every_name_exists(folder):
    wanted = [name for name in (*CALLS, *NAMES) if has(folder, name)]
    assert [name for name in (*wanted, *(RTX_ONLY if is_rtx(folder) else ())) if documented(folder)[name] is None] == []
    for callback in (
        "reallocate_output(self, tensor_name, memory, size, alignment)",
        "reallocate_output_async(self, tensor_name, memory, size, alignment, stream)",
        "notify_shape(self, tensor_name, shape)",
    ):
        assert callback in documented(folder)["IOutputAllocator"]


@pytest.mark.parametrize(
    ("folder", "call"), [(folder, call) for folder in FOLDERS for call in CALLS if has(folder, call)]
)
def test_every_call_fits_an_overload(folder, call):
    def fits(parameters):
        declared = parameters.split(", ")[1:]
        types = [parameter.partition(": ")[2].lower() for parameter in declared]
        passed = all(wanted in kind for wanted, kind in zip(CALLS[call], types, strict=False))
        return passed and len(types) >= len(CALLS[call]) and all(" = " in kind for kind in types[len(CALLS[call]) :])

    overloads = re.findall(rf"{call.partition('.')[2]}\((self: .*)\) ->", documented(folder)[call])
    assert any(map(fits, overloads)), overloads


def test_the_lists_above_hold_all_that_the_source_uses():
    listed = {part for name in (*CALLS, *NAMES, *RTX_ONLY, *BEFORE_10_1) for part in name.split(".")} | {
        "__version__",
        "__init__",
        "split",
    }
    holders = r"(.*\.)?(trt(\.\w+)*|_?handle|_runtime|inspector|registry)"
    used = set()
    # The lean bindings have no builder. The tests below run the real one of TensorRT-RTX.
    runner = [path for path in PACKAGE.glob("runtimes/tensorrt/*.py") if path.name not in ("builder.py", "flags.py")]
    for path in [*runner, PACKAGE / "failures/repro.py"]:
        # These two hold TensorRT's own objects under the names that the others use for ours.
        pattern = holders + {"plan.py": "|engine|saving", "repro.py": "|engine|context|runtime"}.get(path.name, "")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.fullmatch(pattern, ast.unparse(node.value)):
                used.add(node.attr)
    assert len(used) > 35 and used <= listed, used - listed


@pytest.fixture
def build(tmp_path):
    """`trtcheck build` with the real TensorRT-RTX builder, which needs no GPU."""

    def run(*words):
        environment = {
            **os.environ,
            "PYTHONPATH": str(next(filter(is_rtx, FOLDERS))),
            "TRTCHECK_TENSORRT": "tensorrt_rtx",
        }
        command = [sys.executable, "-m", "trtcheck", "build", "engines", "--out", "new", *words]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_build_carries_on_past_failures_and_leaves_a_ready_folder(build, plan, check, engines, tmp_path):
    for name in ("from_golden", "sub/configured", "half_fp16", "converted", "unknown", "calibrated_int8"):
        plan(name, models.dense(), models.ROWS, models.MORE_ROWS)
    check("golden", "from_golden", update_golden=True)
    plan("deleted", models.dense(), models.ROWS)
    check("golden", "deleted", update_golden=True)
    (engines / "deleted.engine").unlink()
    onnx.save(narrowed(models.dense(), "float16"), engines / "as half.onnx")
    np.save(engines / "real.npy", np.zeros((2, 8), "float32"))
    profiles = "profiles = [{ x = { min = [1, 8], opt = [2, 8], max = [3, 8] } }]"
    (engines / "trtcheck.toml").write_text(
        "".join(f"[engines.{name}]\n{profiles}\n" for name in ("half_fp16", "calibrated_int8"))
        + "[engines.deleted]\nengine = 'deleted.engine'\n"
        + f"[engines.configured]\n{profiles}\nsamples = '*.npy'\n"
        + f"[engines.converted]\n{profiles}\nprecision = 'fp16'\nbuild_from = 'as half.onnx'\n"
    )
    before = snapshot(engines)
    for _ in range(2):
        done = build()
        assert done.returncode == 1 and "Built 4 of 7" in done.stdout, done.stdout + done.stderr
    for words in (
        "profiles from the golden",
        "has no fp16 flag",
        "has no Q/DQ nodes",
        "the old plan does not load",
    ):
        assert words in done.stdout
    assert snapshot(engines) == before
    targets = {target.name: target for target in discover([tmp_path / "new"])}
    assert {name for name, target in targets.items() if target.engine.exists()} == {
        "from_golden",
        "configured",
        "converted",
        "deleted",
    }
    assert len(targets) == 7 and all(
        target.reference.is_relative_to(tmp_path / "new") and target.reference.exists() for target in targets.values()
    )
    assert [profile["x"].max for profile in targets["from_golden"].settings.profiles] == [(16, 8), (64, 8)]
    assert (
        targets["configured"].settings.samples == (str(tmp_path / "new/*.npy"),)
        and (tmp_path / "new/real.npy").exists()
    )


def test_the_real_builder_takes_every_flag_or_it_is_named(build, engines, configure):
    values = {
        "--memPoolSize": "workspace:100,tacticSharedMem:48K",
        "--sparsity": "enable",
        "--tacticSources": "-CUDNN,-cublasLt,+JIT_CONVOLUTIONS",
        "--preview": "+runtimeActivationResize",
        "--profilingVerbosity": "detailed",
        "--hardwareCompatibilityLevel": "ampere+",
        "--runtimePlatform": "SameAsBuild",
    }
    onnx.save(models.dense(), engines / "m.onnx")
    flags = " ".join(f"{flag}={values.get(flag, 1)}" for flag in SETTERS)
    configure(f"engine = 'm.engine'\nbuild.trtexec = '--shapes=x:2x8 {flags}'")
    assert sorted(re.findall(r"Not honoured: (--\w+)", build("--dry-run").stdout)) == [
        "--excludeLeanRuntime",
        "--hardwareCompatibilityLevel",
        "--useDLACore",
        "--vc",
        "--versionCompatible",
    ]


@pytest.mark.parametrize("folder", os.environ.get("TRTCHECK_CUDA_BINDINGS", "unset").split(os.pathsep))
def test_cuda_bindings_have_what_we_call_with_the_parameters_of_the_double(folder):
    sources = "".join(
        path.read_text() for path in [*PACKAGE.glob("runtimes/device/*.py"), PACKAGE / "failures/repro.py"]
    )
    used = sorted(set(re.findall(r"\bcu\.((?:cu|CU)[\w.]+)", sources)))
    command = [sys.executable, "-c", DESCRIBE, "cuda.bindings.driver", *used]
    documents = json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": folder}))
    assert len(used) > 35 and [name for name in used if documents[name] is None] == []
    for name in (name for name in used if hasattr(getattr(driver, name, None), "__wrapped__")):
        declared = re.match(rf"\s*{name}\((.*?)\)", documents[name])[1]
        assert len(declared.split(", ") if declared else []) == len(inspect.signature(getattr(driver, name)).parameters)
