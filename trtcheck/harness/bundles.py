"""Making a failure's bundle."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from trtcheck.cases import polygraphy
from trtcheck.compare import metrics
from trtcheck.compare.explain import gaps
from trtcheck.compare.norms import norms
from trtcheck.config.settings import Precision
from trtcheck.core import dtypes, tensors
from trtcheck.core import files as model_files
from trtcheck.core.call import Call, first_failure
from trtcheck.core.dtypes import Array
from trtcheck.core.result import ErrorMap
from trtcheck.core.text import command
from trtcheck.core.verdict import FATAL, Finding
from trtcheck.execution import describing
from trtcheck.execution.trials import remake
from trtcheck.harness.run import CheckRun
from trtcheck.records import bundle as bundles
from trtcheck.records import storage
from trtcheck.records.bundle import Bundle, StoredCall
from trtcheck.records.golden import StoredCase
from trtcheck.records.storage import Blob
from trtcheck.runtimes.tensorrt.library import RTX, is_shared_library

_POLYGRAPHY_INPUTS, _POLYGRAPHY_OUTPUTS = "polygraphy-inputs.json", "polygraphy-outputs.json"
_MAP_ROWS, _MAP_COLUMNS = 16, 48


def files_for(run: CheckRun, calls: Sequence[Call], verdict: str, stored: StoredCase | None) -> dict[str, bytes]:
    target, failing = run.target, first_failure(calls)
    finding = calls[failing].verdict.findings[0]
    calls = _with_tensors(run, calls, 0 if finding.kind in FATAL else failing + 1)
    files = {
        bundles.INPUTS: tensors.encode(tensors.join([call.inputs for call in calls])),
        bundles.OUTPUTS: tensors.encode(tensors.join([call.outputs for call in calls])),
        bundles.EXPECTED: tensors.encode(tensors.join([call.expected for call in calls])),
    }
    inputs, outputs, expected = (Blob(name, storage.sha256(data)) for name, data in files.items())
    stored_calls = (
        StoredCall(call.case.profile, call.description, call.status, call.verdict.scores, tuple(call.verdict.findings))
        for call in calls
    )
    bundle = Bundle(
        engine=target.name,
        check=run.result.check,
        engine_path=str(target.engine),
        onnx_path=str(target.reference) if target.reference else None,
        engine_folder=str(target.folder),
        engine_sha256=model_files.digest([target.engine]),
        environment=dict(run.description.environment),
        seed=run.options.seed,
        precision=cast(Precision, run.ask(describing.precision)),
        settings=bundles.without_code(target.settings),
        profiles=tuple(dict(profile.bounds) for profile in run.description.profiles),
        calls=tuple(stored_calls),
        verdict=verdict,
        inputs=inputs,
        outputs=outputs,
        expected=expected,
        golden=stored,
    )
    run.result.error_map, peak = _error_of(calls[failing], finding.tensor)
    # Only trtcheck can ask another package's check or metric, and only a reader of version 2 knows to.
    is_extended = not run.check.is_built_in or any(
        rule.compare not in metrics.BUILT_IN for rule in target.settings.outputs.values()
    )
    lines = [verdict, "", "In this folder:", "  trtcheck replay ."]
    if not target.is_candidate and not is_extended:
        files["repro.py"] = (Path(bundles.__file__).parent / "repro.py").read_bytes()
        lines.append("  python repro.py")
    if _suits_polygraphy(calls) and not is_extended:
        files[_POLYGRAPHY_INPUTS] = polygraphy.encode_inputs([call.inputs for call in calls])
        files[_POLYGRAPHY_OUTPUTS] = polygraphy.encode_outputs("expected", [call.expected for call in calls])
        if len({call.case.profile for call in calls}) == 1:
            lines.append(f"  {_polygraphy_command(run, bundle.calls[failing], finding, peak)}")
    readme = "\n".join([*lines, ""]).encode(errors="backslashreplace")
    manifest = bundles.FORMAT.encode(bundle, version=2 if is_extended else 1)
    return {**files, "README.txt": readme, bundles.MANIFEST: manifest}


def _with_tensors(run: CheckRun, calls: Sequence[Call], safe: int) -> list[Call]:
    """Calls that were right left their tensors behind. Only the first `safe` of them are put to the engine again."""
    whole = []
    for number, call in enumerate(calls):
        if not call.inputs and not call.outputs:
            again = run.ask(remake, call.case, fresh=not number, with_engine=number < safe and call.reached_engine)
            call = dataclasses.replace(call, inputs=again.inputs, outputs=again.outputs, expected=again.expected)
        whole.append(call)
    return whole


def _suits_polygraphy(calls: Sequence[Call]) -> bool:
    """Its JSON has neither bfloat16 nor fp8."""
    kinds = {dtypes.name_of(value) for call in calls for value in (*call.inputs.values(), *call.expected.values())}
    return all(call.expected for call in calls) and not kinds & {"bfloat16", "fp8"}


def _polygraphy_command(run: CheckRun, call: StoredCall, finding: Finding, peak: float) -> str:
    target = run.target
    # Polygraphy has no L2 norm, so the output that failed in it is held to just under its largest error.
    limits = {name: score.allowed_peak for name, score in call.scores.items()}
    if finding.tensor in limits and peak:
        limits[finding.tensor] = min(limits[finding.tensor], 0.9 * peak)
    runner = (
        ["--onnxrt"]
        if target.is_candidate
        else ["--model-type", "engine", "--trt", "--optimization-profile", str(call.profile)]
    )
    plugins = list(filter(is_shared_library, target.settings.plugins))
    words = [
        "polygraphy", "run", str(target.engine), *runner, *(["--plugins", *plugins] if plugins else []),
        "--load-inputs", _POLYGRAPHY_INPUTS, "--load-outputs", _POLYGRAPHY_OUTPUTS,
        "--rtol", "0", "--atol", "0", *(f"{name}:{limit:.3g}" for name, limit in limits.items()),
    ]  # fmt: skip
    return ("POLYGRAPHY_USE_TENSORRT_RTX=1 " if run.description.library == RTX else "") + command(*words)


def _error_of(call: Call, name: str) -> tuple[ErrorMap | None, float]:
    """Where it lies in this output, and its largest element."""
    got, wanted = call.outputs.get(name), call.expected.get(name)
    if got is None or wanted is None or got.shape != wanted.shape or not got.size:
        return None, 0.0
    peak = norms(got, wanted)[1]
    return error_map(name, got, wanted), peak if math.isfinite(peak) else 0.0


def error_map(name: str, actual: Array, expected: Array) -> ErrorMap:
    """Cells are shares of the largest error. NaN and infinity count as the largest."""
    distance = gaps(actual, expected) if dtypes.is_float(expected) else np.asarray(actual != expected, np.float32)
    top = float(distance[np.isfinite(distance)].max(initial=0)) or 1.0
    across = next((size for size in reversed(distance.shape) if size > 1), 1)
    grid = np.nan_to_num(distance / top, nan=1, posinf=1).reshape(-1, across)
    for axis, cells in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
        starts = np.unique(np.arange(cells) * grid.shape[axis] // cells)
        grid = np.maximum.reduceat(grid, starts, axis)
    return ErrorMap(name, actual.shape, tuple(tuple(round(float(cell), 2) for cell in row) for row in grid))
