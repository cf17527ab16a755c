"""Converting a float32 ONNX file with NVIDIA's Model Optimizer, which pins its own onnx and so lives apart."""

import importlib.util
import itertools
import math
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from trtcheck.building.programs import run_program
from trtcheck.building.recipe import Recipe
from trtcheck.building.wanted import Source
from trtcheck.cases import corners
from trtcheck.cases.samples import find_samples
from trtcheck.config.profiles import ranges
from trtcheck.core import ConfigError, LoadError, Tensors, command, counted, files, nearby
from trtcheck.graph import model as models
from trtcheck.graph import retype
from trtcheck.graph.values import name_of
from trtcheck.runtimes.tensorrt.library import is_shared_library
from trtcheck.session.session import Session
from trtcheck.store.short import in_full

_HOME = Path(".modelopt")
_PYTHON = _HOME / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
_LOG_LINES = 6
_OLDEST = (0, 43)  # This is the first whose AutoCast reads a folder of inputs.
_REQUIREMENT = f"nvidia-modelopt[onnx]>={_OLDEST[0]}.{_OLDEST[1]}"
_RUNTIMES_OWN = "SimplifiedLayerNormalization"  # ONNX Runtime has it outside its own domain.
_MOST_CALLS = 512
_MOST_CALLS_FOR_AUTOCAST = 16  # It keeps every tensor of every call, and looks only for large values.
_MOST_BYTES = 1 << 30


def calibration(recipe: Recipe) -> str:
    """Says what it calibrates on. Left to itself, it would take random inputs."""
    if recipe.calibration_cache:
        return nearby(recipe.calibration_cache)
    if recipe.settings.samples:
        return "your samples"
    return "the golden's inputs" if recipe.old.golden else "generated inputs"


def convert(recipe: Recipe, out: Path, why: str) -> None:
    if not (recipe.modelopt_python or importlib.util.find_spec("modelopt")):
        raise ConfigError(
            f"{why}, so NVIDIA's Model Optimizer has to convert it. Install that in an environment of its own:",
            command("python", "-m", "venv", _HOME),
            _install(_PYTHON),
            f"Then run this again with {command('--modelopt-python', _PYTHON)}",
        )
    python = recipe.modelopt_python or Path(sys.executable)
    if not (calls := _calls(recipe)):
        raise ConfigError(f"There is no valid input to calibrate on. Set `samples` under {recipe.target.where()}.")
    with files.temporary_folder() as scratch:
        # It writes beside its input, goes by nodes' names, and follows no link to external data.
        model = models.load(recipe.source.path)
        _require_able(python, model, recipe, scratch)
        for node in model.graph:
            node.name = name_of(node)
        # The quantizer cuts each input's data along its first axis, which a scalar lacks.
        scalars = [name for name, value in calls[0].items() if recipe.lacks_quantizers and not value.ndim]
        retype.reshape_inputs(model, scalars, (1,))
        models.save(model, scratch / "source.onnx")
        del model
        words = (_quantize if recipe.lacks_quantizers else _autocast)(recipe, calls, scratch)
        words += ["--onnx_path", "source.onnx", "--output_path", str(out)]
        if plugins := list(filter(is_shared_library, recipe.settings.plugins)):
            words += ["--trt_plugins", *plugins]
        if recipe.keep_float32:
            words += ["--nodes_to_exclude", *(f"^{re.escape(name)}$" for name in recipe.keep_float32)]
        done = _run(python, ["-m", *words], scratch)
    if done.returncode:
        advice = "Convert it yourself, and name the result as `build_from`."
        if recipe.calibration_cache:
            advice = f"{calibration(recipe)} may be of another export. Set `samples`, and leave out --calib."
        raise LoadError(
            f"{recipe.source}: Model Optimizer could not make it {recipe.precision}. {advice}",
            *(f"log: {line[:300]}" for line in done.stdout.strip().splitlines()[-_LOG_LINES:]),
        )
    if scalars:
        model = models.read(out)
        retype.reshape_inputs(model, scalars, ())
        ir.save(model, out, format="protobuf")
    _confirm(recipe, Source(out))


def _install(python: Path) -> str:
    return command(python, "-m", "pip", "install", _REQUIREMENT)


def _calls(recipe: Recipe) -> list[Tensors]:
    target = recipe.target
    source = recipe.source
    most = _MOST_CALLS if recipe.precision.quantized else _MOST_CALLS_FOR_AUTOCAST
    if not recipe.settings.samples:
        specs = source.signature.inputs
        stored = (in_full(values, case) for case, values in recipe.old.cases("inputs") if values.keys() == specs.keys())
        if calls := _first(
            ({name: values[name].astype(specs[name].numpy) for name in specs} for values in stored), most
        ):
            return calls
    # The old plan may not load, so the ONNX file stands in for it.
    stand_in = replace(target, engine=source.path, reference=source.path, is_guess=False)
    session = Session(
        stand_in.with_settings(profiles=ranges(recipe.profiles), reference_device="cpu"), recipe.old.worker
    )
    if recipe.settings.samples:
        paths = find_samples(target)[0]
        spread = paths[:: math.ceil(len(paths) / most)]
        return _first((call for path in spread for call in session.sample_inputs(path)), most)
    space = session.space(0)
    cases = [*(space.case(space.corner("opt"), seed) for seed in range(1, 5)), *corners.bounds(space, 0)]
    return _first((call.inputs for call in map(session.prepare, cases) if call.reached_engine), most)


def _first(calls: Iterable[Tensors], most: int) -> list[Tensors]:
    taken: list[Tensors] = []
    total = 0
    for call in itertools.islice(calls, most):
        total += sum(value.nbytes for value in call.values())
        if taken and total > _MOST_BYTES:
            break
        taken.append(call)
    return taken


def _require_able(python: Path, model: ir.Model, recipe: Recipe, folder: Path) -> None:
    done = _run(python, ["-c", "import modelopt; print('modelopt', modelopt.__version__); import tensorrt"], folder)
    found = re.search(r"modelopt ((\d+)\.(\d+)\S*)", done.stdout)
    if found and (int(found[2]), int(found[3])) < _OLDEST:
        raise ConfigError(
            f"{nearby(python)} has Model Optimizer {found[1]}, which is too old. Upgrade it: {_install(python)}"
        )
    operators = {node.op_type for node in model.graph.all_nodes() if node.domain != "com.microsoft"}
    plugins = sorted(itertools.filterfalse(onnx.defs.has, operators - {_RUNTIMES_OWN}))
    if plugins and found and done.returncode:
        raise ConfigError(
            f"{recipe.source}: Model Optimizer needs TensorRT and a GPU to run {', '.join(plugins)}, "
            f"and {nearby(python)} cannot import tensorrt.",
            "Install there the TensorRT that its onnxruntime-gpu is built for.",
            "Or convert the file yourself, and name the result as `build_from`.",
        )


def _autocast(recipe: Recipe, calls: Sequence[Tensors], scratch: Path) -> list[str]:
    (scratch / "calibration").mkdir()
    for number, call in enumerate(calls):
        np.savez(scratch / f"calibration/{number}.npz", **call)  # type: ignore[arg-type]
    types = ["--low_precision_type", str(recipe.precision.half), "--keep_io_types"]
    return ["modelopt.onnx.autocast", *types, "--calibration_data", "calibration"]


def _quantize(recipe: Recipe, calls: Sequence[Tensors], scratch: Path) -> list[str]:
    """The quantizer takes one array for each input, so only the calls of the commonest shapes calibrate it."""
    by_shapes = defaultdict(list)
    for call in calls:
        by_shapes[tuple(value.shape for value in call.values())].append(call)
    used = max(by_shapes.values(), key=len)
    words = ["modelopt.onnx.quantization", "--quantize_mode", recipe.precision.name, "--calibration_eps", "cpu"]
    words += ["--high_precision_dtype", recipe.precision.half or "fp32"]
    if (scratch / "source.onnx_data").exists():
        words.append("--use_external_data_format")
    shapes = (f"{name}:{'x'.join(map(str, value.shape or [1]))}" for name, value in used[0].items())
    words += ["--calibration_shapes", ",".join(shapes)]
    if recipe.calibration_cache:
        return [*words, "--calibration_cache_path", str(recipe.calibration_cache)]
    if len(used) < len(calls) and recipe.settings.samples:
        recipe.notes.append(
            f"Only {len(used)} of {counted(len(calls), 'sample')} share a shape and calibrate it. Pad the rest."
        )
    joined = {name: np.concatenate([np.atleast_1d(call[name]) for call in used]) for name in used[0]}
    np.savez(scratch / "all.npz", **joined)  # type: ignore[arg-type]
    return [*words, "--calibration_data_path", "all.npz"]


def _run(python: Path, words: Sequence[str], folder: Path) -> subprocess.CompletedProcess[str]:
    try:
        done = run_program(
            [python, *words], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise ConfigError(f"{python}: cannot be run ({error.strerror}). Correct --modelopt-python.") from None
    if re.search(r"No module named '(modelopt|onnx\w*)", done.stdout):
        raise ConfigError(f"{nearby(python)} has no Model Optimizer for ONNX. Install it: {_install(python)}")
    return done


def _confirm(recipe: Recipe, converted: Source) -> None:
    """Model Optimizer succeeds although it has changed nothing."""
    if recipe.lacks_quantizers and not converted.quantized:
        raise ConfigError(
            f"Model Optimizer found nothing in {recipe.source} to make {recipe.precision.quantized}. "
            f"Set another `precision` under {recipe.target.where()}."
        )
    if recipe.lacks_half and not converted.half:
        recipe.refuse(str(recipe.precision.half), "", f"Model Optimizer left {recipe.source} in float32")
