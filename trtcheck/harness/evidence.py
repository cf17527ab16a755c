"""Making a failure's bundle, and turning a bundle back into cases."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from trtcheck.cases import polygraphy
from trtcheck.compare.explain import gaps
from trtcheck.compare.norms import norms
from trtcheck.config.settings import Precision
from trtcheck.core import dtypes, tensors
from trtcheck.core import files as model_files
from trtcheck.core.case import Case
from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.errors import InputError, RecordError, RunError
from trtcheck.core.result import ErrorMap
from trtcheck.core.specs import Profile, sizes_of, tightest
from trtcheck.core.text import command
from trtcheck.core.verdict import FATAL, Finding
from trtcheck.execution.station import Station
from trtcheck.harness.driver import Step
from trtcheck.harness.job import Job
from trtcheck.records import bundle as bundles
from trtcheck.records import storage
from trtcheck.records.bundle import Bundle, StoredCall
from trtcheck.records.golden import StoredCase
from trtcheck.records.storage import Blob
from trtcheck.runtimes.tensorrt.library import is_shared_library

_POLYGRAPHY_INPUTS, _POLYGRAPHY_OUTPUTS = "polygraphy-inputs.json", "polygraphy-outputs.json"
_MAP_ROWS, _MAP_COLUMNS = 16, 48


def gather(job: Job, steps: Sequence[Step], verdict: str, stored: StoredCase | None) -> dict[str, bytes]:
    """The files of the bundle."""
    target = job.target
    failing = next(number for number, step in enumerate(steps) if step.verdict.findings)
    finding = steps[failing].verdict.findings[0]
    files, job.result.error_map, peak = job.call(_tensor_files, [step.case for step in steps], failing, finding)
    inputs, outputs, expected = [
        Blob(name, storage.sha256(files[name])) for name in (bundles.INPUTS, bundles.OUTPUTS, bundles.EXPECTED)
    ]
    calls = tuple(
        StoredCall(
            step.case.profile,
            step.verdict.call,
            step.verdict.status,
            step.verdict.scores,
            tuple(step.verdict.findings),
        )
        for step in steps
    )
    bundle = Bundle(
        engine=target.name,
        check=job.result.check,
        engine_path=str(target.engine),
        onnx_path=str(target.onnx) if target.onnx else None,
        engine_folder=str(target.folder),
        engine_sha256=model_files.digest([target.engine]),
        environment=dict(job.description.environment),
        seed=job.options.seed,
        precision=job.call(_precision),
        settings=bundles.without_code(target.settings),
        profiles=tuple(dict(profile.bounds) for profile in job.description.profiles),
        calls=calls,
        verdict=verdict,
        inputs=inputs,
        outputs=outputs,
        expected=expected,
        golden=stored,
    )
    lines = [verdict, "", "In this folder:", "  trtcheck replay ."]
    if not target.is_candidate:
        files["repro.py"] = (Path(bundles.__file__).parent / "repro.py").read_bytes()
        lines.append("  python repro.py")
    if _POLYGRAPHY_INPUTS in files and len({call.profile for call in calls}) == 1:
        lines.append(f"  {_polygraphy_command(job, calls[failing], finding, peak)}")
    readme = "\n".join([*lines, ""]).encode(errors="backslashreplace")
    return {**files, "README.txt": readme, bundles.MANIFEST: bundles.FORMAT.encode(bundle, 1)}


def _precision(station: Station) -> Precision:
    return cast(Precision, station.precision[0])


def _polygraphy_command(job: Job, call: StoredCall, finding: Finding, peak: float) -> str:
    target = job.target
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
    is_rtx = "RTX" in job.description.environment.get("tensorrt", "")
    return ("POLYGRAPHY_USE_TENSORRT_RTX=1 " if is_rtx else "") + command(*words)


def _tensor_files(
    station: Station, cases: Sequence[Case], failing: int, finding: Finding
) -> tuple[dict[str, bytes], ErrorMap | None, float]:
    seen = station.evidence.get(cases[failing])
    inputs = [station.inputs(case) for case in cases]
    outputs: list[Tensors] = [{} for _ in cases]
    expected: list[Tensors] = [{} for _ in cases]
    station.restart()
    for number, case in enumerate(cases):
        if number == failing and seen:
            outputs[number], expected[number] = seen
            continue
        # The calls that were right were not kept. They are made again, unless that could end the worker.
        if number < failing and finding.kind not in FATAL:
            outputs[number] = station.call(case, inputs[number])[0]
        with contextlib.suppress(RunError):
            expected[number] = station.reference.run(inputs[number]) if station.reference else outputs[number]
    files = {
        name: tensors.encode(tensors.join(calls))
        for name, calls in (
            (bundles.INPUTS, inputs),
            (bundles.OUTPUTS, outputs),
            (bundles.EXPECTED, expected),
        )
    }
    arrays = [value for call in (*inputs, *expected) for value in call.values()]
    if all(expected) and not any(
        dtypes.name_of(value) in ("bfloat16", "fp8") for value in arrays
    ):  # Its JSON has neither.
        files[_POLYGRAPHY_INPUTS] = polygraphy.encode_inputs(inputs)
        files[_POLYGRAPHY_OUTPUTS] = polygraphy.encode_outputs("expected", expected)
    got, wanted = outputs[failing].get(finding.tensor), expected[failing].get(finding.tensor)
    if got is None or wanted is None or got.shape != wanted.shape or not got.size:
        return files, None, 0.0
    peak = norms(got, wanted)[1]
    return files, error_map(finding.tensor, got, wanted), peak if math.isfinite(peak) else 0.0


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


def cases_of(station: Station, folder: Path, bundle: Bundle) -> list[Case]:
    """The bundle's calls, each on the profile that has the bounds it had, or else the tightest that takes it."""
    path, runtime = str(folder / bundle.inputs.file), station.runtime
    stored = station.samples(path)
    if len(stored) != len(bundle.calls):
        raise storage.damaged(folder / bundles.MANIFEST, "its calls do not fit its inputs")
    cases = []
    for index, (call, inputs) in enumerate(zip(bundle.calls, stored, strict=True)):
        same: list[Profile] = [
            profile for profile in runtime.profiles if dict(profile.bounds) == bundle.profiles[call.profile]
        ]
        same.sort(key=lambda profile: profile.index != call.profile)
        try:
            profile = same[0] if same else tightest(runtime.profiles, sizes_of(runtime.signature, inputs))
        except InputError as error:
            raise RecordError(f"{folder}: call {index + 1} does not fit {station.target.engine}. {error}") from None
        cases.append(Case(profile.index, sample=path, sample_index=index, label=folder.name))
    return cases


def pinned(job: Job) -> list[tuple[Case, ...]]:
    """The calls of each pinned bundle of this engine whose last call is on this profile."""
    found = []
    for manifest in sorted(job.target.pinned.glob(f"*/{bundles.MANIFEST}")):
        if bundles.FORMAT.read(manifest).engine == job.target.name:
            cases = job.call(cases_of, manifest.parent, bundles.read(manifest.parent))
            if cases[-1].profile == job.result.profile:
                found.append(tuple(cases))
                job.result.notes.append(f"The pinned bundle {manifest.parent.name} was tried.")
    return found
