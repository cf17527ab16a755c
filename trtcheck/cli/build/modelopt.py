"""Converting a float32 ONNX file with NVIDIA's Model Optimizer, which pins its own onnx and so lives apart."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from trtcheck.cli.build.recipe import Recipe
from trtcheck.cli.programs import run_program
from trtcheck.core import ConfigError, LoadError, Tensors, files, nearby
from trtcheck.core.text import command
from trtcheck.graph import model as models
from trtcheck.graph import retype
from trtcheck.graph.values import name_of

_HOME = Path(".modelopt")
_PYTHON = _HOME / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
_LOG_LINES = 6
_OLDEST = (0, 43)  # The first whose AutoCast reads a folder of inputs.
_REQUIREMENT = f"nvidia-modelopt[onnx]>={_OLDEST[0]}.{_OLDEST[1]}"
_RUNTIMES_OWN = "SimplifiedLayerNormalization"  # ONNX Runtime has it outside its own domain.


def interpreter(given: Path | None, why: str) -> Path:
    if given or importlib.util.find_spec("modelopt"):
        return given or Path(sys.executable)
    raise ConfigError(
        f"{why}, so NVIDIA's Model Optimizer has to convert it. Install that in an environment of its own:",
        command("python", "-m", "venv", _HOME),
        command(_PYTHON, "-m", "pip", "install", _REQUIREMENT),
        f"Then run this again with {command('--modelopt-python', _PYTHON)}",
    )


def stackable(calls: Sequence[Tensors]) -> list[Tensors]:
    """The quantizer takes one array for each input, so only the most common shapes can calibrate it."""
    shapes = [tuple(value.shape for value in call.values()) for call in calls]
    commonest = Counter(shapes).most_common(1)[0][0]
    return [call for call, shape in zip(calls, shapes, strict=True) if shape == commonest]


def convert(python: Path, recipe: Recipe, calls: Sequence[Tensors], plugins: Sequence[str], out: Path) -> None:
    """`calls` calibrate it, unless the recipe has a cache."""
    with files.temporary_folder() as scratch:
        # It writes beside its input, goes by nodes' names, and follows no link to external data.
        model = models.load(recipe.source.path)
        _require_able(python, model, recipe, scratch)
        for node in model.graph:
            node.name = name_of(node)
        is_quantized = recipe.precision.quantized and not recipe.source.quantized
        # The quantizer cuts each input's data along its first axis, which a scalar lacks.
        scalars = [name for name, value in calls[0].items() if is_quantized and not value.ndim]
        retype.reshape_inputs(model, scalars, (1,))
        models.save(model, given := scratch / "source.onnx")
        del model
        (folder := scratch / "out").mkdir()
        words = ["--onnx_path", given.name, "--output_path", os.fspath(folder / out.name)]
        words += ["--trt_plugins", *plugins] if plugins else []
        if recipe.keep_float32:
            words += ["--nodes_to_exclude", *(f"^{re.escape(name)}$" for name in recipe.keep_float32)]
        _run(python, [*(_quantize if is_quantized else _autocast)(recipe, calls, scratch), *words], scratch, recipe)
        if scalars:
            retype.reshape_inputs(model := models.read(folder / out.name), scalars, ())
            ir.save(model, folder / out.name, format="protobuf")
        out.parent.mkdir(parents=True, exist_ok=True)
        for path in models.model_files(folder / out.name):
            shutil.move(path, out.with_name(path.name))


def _require_able(python: Path, model: ir.Model, recipe: Recipe, folder: Path) -> None:
    """`_run` explains a Python that cannot be run, or that has no Model Optimizer."""
    script = "import modelopt; print('modelopt', modelopt.__version__); import tensorrt"
    try:
        done = subprocess.run([python, "-c", script], cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError:
        return
    found = re.search(r"modelopt ((\d+)\.(\d+)\S*)", done.stdout)
    if not found:
        return
    if (int(found[2]), int(found[3])) < _OLDEST:
        install = command(python, "-m", "pip", "install", _REQUIREMENT)
        raise ConfigError(f"{nearby(python)} has Model Optimizer {found[1]}, which is too old. Upgrade it: {install}")
    nodes = [node for node in model.graph.all_nodes() if node.domain != "com.microsoft"]
    plugins = sorted({node.op_type for node in nodes if not onnx.defs.has(node.op_type)} - {_RUNTIMES_OWN})
    if plugins and done.returncode:
        raise ConfigError(
            f"{nearby(recipe.source.path)}: Model Optimizer needs TensorRT and a GPU to run {', '.join(plugins)}, "
            f"and {nearby(python)} cannot import tensorrt.",
            "Install there the TensorRT that its onnxruntime-gpu is built for.",
            "Or convert the file yourself, and name the result as `build_from`.",
        )


def _autocast(recipe: Recipe, calls: Sequence[Tensors], scratch: Path) -> list[str]:
    (folder := scratch / "calibration").mkdir()
    for number, call in enumerate(calls):
        _save(call, folder / f"{number}.npz")
    half = str(recipe.precision.half)
    return [
        "modelopt.onnx.autocast",
        "--low_precision_type",
        half,
        "--keep_io_types",
        "--calibration_data",
        folder.name,
    ]


def _quantize(recipe: Recipe, calls: Sequence[Tensors], scratch: Path) -> list[str]:
    precision = recipe.precision
    words = ["modelopt.onnx.quantization", "--quantize_mode", str(precision.quantized), "--calibration_eps", "cpu"]
    words += ["--high_precision_dtype", precision.half or "fp32"]
    words += ["--use_external_data_format"] if (scratch / "source.onnx_data").exists() else []
    shapes = (f"{name}:{'x'.join(map(str, value.shape or [1]))}" for name, value in calls[0].items())
    words += ["--calibration_shapes", ",".join(shapes)]
    if recipe.calibration_cache:
        return [*words, "--calibration_cache_path", os.fspath(recipe.calibration_cache)]
    _save(
        {name: np.concatenate([np.atleast_1d(call[name]) for call in calls]) for name in calls[0]}, scratch / "all.npz"
    )
    return [*words, "--calibration_data_path", "all.npz"]


def _save(arrays: Tensors, path: Path) -> None:
    np.savez(path, **arrays)  # type: ignore[arg-type]


def _run(python: Path, words: Sequence[str], folder: Path, recipe: Recipe) -> None:
    try:
        done = run_program(
            [python, "-m", *words],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ConfigError(f"{python}: cannot be run ({error.strerror}). Correct --modelopt-python.") from None
    if re.search(r"No module named '(modelopt|onnx\w*)", done.stdout):
        install = command(python, "-m", "pip", "install", _REQUIREMENT)
        raise ConfigError(f"{nearby(python)} has no Model Optimizer for ONNX. Install it: {install}")
    if done.returncode:
        cache = recipe.calibration_cache
        advice = f"{nearby(cache)} may be of another export. Set `samples`, and leave out --calib." if cache else ""
        raise LoadError(
            f"{nearby(recipe.source.path)}: Model Optimizer could not make it {recipe.precision}. "
            + (advice or "Convert it yourself, and name the result as `build_from`."),
            *(f"log: {line[:300]}" for line in done.stdout.strip().splitlines()[-_LOG_LINES:]),
        )
