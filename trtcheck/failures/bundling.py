"""Making a failure's bundle."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from trtcheck.cases import polygraphy
from trtcheck.config.settings import InputRule, OutputRule, Precision, Settings, Target, is_code
from trtcheck.core import (
    FATAL,
    Call,
    Result,
    Tensors,
    command,
    dtypes,
    first_failure,
    norms,
    one_line,
    printable,
    relative,
    tensors,
    with_relative_paths,
)
from trtcheck.core.results import ErrorMap
from trtcheck.failures.failure import Failure
from trtcheck.judge import metrics
from trtcheck.judge.explain import gaps
from trtcheck.judge.padding import Padding
from trtcheck.runtimes.tensorrt.library import RTX, is_shared_library
from trtcheck.session.session import Session
from trtcheck.session.stored import name_sample
from trtcheck.store import bundles
from trtcheck.store.storage import Blob, sha256

Spelling = Callable[[Path], str]
"""It writes a path as a command needs it."""

_MAP_SHAPE = (16, 48)
_PRIVATE = (
    "It names its sample, and holds neither that nor the outputs on it. For a bug report with those and repro.py,\n"
    "set copy_samples = true under [defaults] in trtcheck.toml, and run pytest again."
)


def bundle_files(
    session: Session, failure: Failure, result: Result, *, seed: int, folder: Path, text: str, is_built_in: bool
) -> dict[str, bytes]:
    """Gives the files that are to lie in `folder`. The result gets its map of the errors."""
    target = session.target
    description = session.description
    failing = first_failure(failure.calls)
    calls = _with_tensors(session, failure)
    samples = [name_sample(target, call) for call in calls]
    # Outputs can tell as much as their sample. Those of a golden have been shared already, and only it has them.
    shared = [Call(call.case) if sample else call for call, sample in zip(calls, samples, strict=True)]
    sides = {
        bundles.INPUTS: [call.inputs for call in shared],
        bundles.OUTPUTS: [call.outputs for call in shared],
        bundles.EXPECTED: [call.expected for call in (calls if failure.stored else shared)],
    }
    files = {name: tensors.encode(tensors.join(side)) for name, side in sides.items()}
    inputs, outputs, expected = (Blob(name, sha256(data)) for name, data in files.items())
    paddings = [session.padding(call.case.profile, call.inputs, failure.stored) for call in calls]
    result.error_map, peak = _errors(calls[failing], failure.finding.tensor, paddings[failing])
    stored_calls = (
        bundles.StoredCall(
            call.case.profile,
            call.description,
            call.status,
            call.verdict.scores,
            tuple(call.verdict.findings),
            sample,
            call.case.median_of,
        )
        for call, sample in zip(failure.calls, samples, strict=True)
    )
    environment = dict(description.environment)
    if description.has_cache and not calls[0].case.cold:
        environment |= bundles.WARM_CACHE
    bundle = bundles.Bundle(
        engine=target.name,
        check=result.check,
        engine_path=str(target.engine),
        onnx_path=str(target.reference) if target.reference else None,
        engine_folder=str(target.folder),
        engine_sha256=session.engine_digest,
        environment=environment,
        seed=seed,
        precision=cast(Precision, session.pairing.precision.name),
        settings=_as_measured(bundles.without_code(target.settings), failure, paddings),
        profiles=tuple(dict(profile.bounds) for profile in description.profiles),
        calls=tuple(stored_calls),
        verdict=text,
        inputs=inputs,
        outputs=outputs,
        expected=expected,
        golden=failure.stored,
    )
    spelt = functools.partial(relative, folder=Path(os.path.realpath(folder)))
    commands = [command("trtcheck", "replay", ".", *replay_flags(target, calls, spelt))]
    # Only trtcheck can ask another package's check or metric.
    is_portable = is_built_in and all(rule.compare in metrics.BUILT_IN for rule in target.settings.outputs.values())
    has_excerpts = failure.stored and failure.stored.shapes.keys() & description.signature.outputs
    if is_portable and not bundle.names_samples and not has_excerpts:
        files |= _for_other_tools(sides[bundles.INPUTS], sides[bundles.EXPECTED], paddings)
        if not target.is_candidate:
            files[bundles.REPRO] = Path(__file__).with_name(bundles.REPRO).read_bytes()
            commands.append(command("python", bundles.REPRO, *_loading_flags(target.settings, spelt)))
    if bundles.POLYGRAPHY_INPUTS in files and len({call.case.profile for call in calls}) == 1:
        commands.append(_polygraphy_command(session, failure, peak, spelt))
    lines = [printable(with_relative_paths(text)), ""]
    if bundle.names_samples:
        lines += [_PRIVATE, ""]
    lines += ["In this folder:", *(f"  {one_line(line)}" for line in commands), ""]
    files[bundles.README] = "\n".join(lines).encode()
    texts = (Blob(name, sha256(files[name])) for name in (bundles.README, bundles.REPRO) if name in files)
    files[bundles.MANIFEST] = bundles.encode(replace(bundle, texts=tuple(texts)), folder)
    return files


def _with_tensors(session: Session, failure: Failure) -> list[Call]:
    """Makes the calls again that have left their tensors behind. With no reference, their outputs are the expected."""
    session.restart()
    calls = list(failure.calls)
    for number, call in enumerate(calls):
        if call.inputs or call.outputs:
            continue
        if not call.reached_engine:
            again = Call(call.case, session.inputs(call.case))
        elif failure.finding.kind in FATAL or number > first_failure(failure.calls):
            again = session.prepare(call.case)
        else:
            again = session.call(call.case, None)
        calls[number] = replace(again, expected=again.expected or again.outputs)
    return calls


def _errors(call: Call, name: str, padding: Padding) -> tuple[ErrorMap | None, float]:
    """Gives a map of the output's errors, and the largest of them."""
    got, wanted = (padding.blanked(side, like=call.expected).get(name) for side in (call.outputs, call.expected))
    if got is None or wanted is None or got.shape != wanted.shape or not got.size:
        return None, 0.0
    distance = gaps(got, wanted) if dtypes.is_float(wanted) else np.asarray(got != wanted, np.float32)
    top = float(distance[np.isfinite(distance)].max(initial=0)) or 1.0
    across = next((size for size in reversed(distance.shape) if size > 1), 1)
    # Cells are shares of the largest error. NaN and infinity count as the largest.
    grid = np.nan_to_num(distance / top, nan=1, posinf=1).reshape(-1, across)
    for axis, cells in enumerate(_MAP_SHAPE):
        starts = np.unique(np.arange(cells) * grid.shape[axis] // cells)
        grid = np.maximum.reduceat(grid, starts, axis)
    rows = tuple(tuple(round(cell, 2) for cell in row) for row in grid.tolist())
    return ErrorMap(name, got.shape, rows), norms(got, wanted)[1]


def replay_flags(target: Target, calls: Sequence[Call], spelt: Spelling) -> list[str]:
    """Gives the flags that name the code to load, since the manifest names none."""
    settings = target.settings
    flags = _loading_flags(settings, spelt)
    if target.reference and is_code(target.reference):
        flags += ["--reference", _code(str(target.reference), spelt)]
    if settings.preprocess and not settings.copy_samples and any(call.case.is_users_sample for call in calls):
        flags += ["--preprocess", _code(settings.preprocess, spelt)]
    return flags


def _code(text: str, spelt: Spelling) -> str:
    """Spells a file's path. A module, or a library on the system's path, goes by its name."""
    return spelt(Path(text)) if Path(text).is_absolute() else text


def _loading_flags(settings: Settings, spelt: Spelling) -> list[str]:
    flags = [word for plugin in settings.plugins for word in ("--plugin", _code(plugin, spelt))]
    return [*flags, "--allow-host-code"] if settings.allow_host_code else flags


def _as_measured(settings: Settings, failure: Failure, paddings: Sequence[Padding]) -> Settings:
    """Adds what lets `replay` with no ONNX file or no samples, and `locate` on a piece, judge as the run did."""
    inputs = dict(settings.inputs)
    outputs = dict(settings.outputs)
    output = failure.finding.tensor
    for padding in paddings:
        for name, meaning in padding.true_is.items():
            inputs[name] = InputRule(kind="mask", padding=inputs.get(name, InputRule()).padding, true_is=meaning)
    if failure.finding.kind == "coarse":
        outputs[output] = replace(outputs.get(output, OutputRule()), spread=failure.call.verdict.scores[output].spread)
    return replace(settings, inputs=inputs, outputs=outputs)


def _polygraphy_command(session: Session, failure: Failure, peak: float, spelt: Spelling) -> str:
    target = session.target
    output = failure.finding.tensor
    words = ["polygraphy", "run", spelt(target.engine)]
    if target.is_candidate:
        words.append("--onnxrt")
    else:
        words += ["--model-type", "engine", "--trt", "--optimization-profile", str(failure.call.case.profile)]
    if plugins := [_code(plugin, spelt) for plugin in target.settings.plugins if is_shared_library(plugin)]:
        words += ["--plugins", *plugins]
    words += ["--load-inputs", bundles.POLYGRAPHY_INPUTS, "--load-outputs", bundles.POLYGRAPHY_OUTPUTS]
    words += ["--rtol", "0", "--atol", "0"]
    for name, score in failure.call.verdict.scores.items():
        # Polygraphy has no L2 norm, so the output that failed in it is held to just under its largest error.
        limit = min(score.allowed_peak, 0.9 * peak) if name == output and peak else score.allowed_peak
        words.append(f"{name}:{limit:.3g}")
    return ("POLYGRAPHY_USE_TENSORRT_RTX=1 " if session.description.library == RTX else "") + command(*words)


def _for_other_tools(inputs: list[Tensors], expected: list[Tensors], paddings: list[Padding]) -> dict[str, bytes]:
    """Gives the padding for repro.py, or else files for Polygraphy, which compares every place and lacks two types."""
    if any(padding.true_is or padding.undefined for padding in paddings):
        places = [
            {name: padding.places(name, value.shape) for name, value in call.items()}
            for padding, call in zip(paddings, expected, strict=True)
        ]
        return {bundles.NOT_COMPARED: tensors.encode(tensors.join(places))}
    kinds = {dtypes.name_of(value) for call in (*inputs, *expected) for value in call.values()}
    if not all(expected) or kinds & {"bfloat16", "fp8"}:
        return {}
    return {
        bundles.POLYGRAPHY_INPUTS: polygraphy.encode_inputs(inputs),
        bundles.POLYGRAPHY_OUTPUTS: polygraphy.encode_outputs("expected", expected),
    }
