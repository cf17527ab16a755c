"""Making a failure's bundle."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from trtcheck.config.emit import relative
from trtcheck.config.settings import InputRule, OutputRule, Precision, Settings, Target, is_code
from trtcheck.core import Call, Finding, first_failure
from trtcheck.core.text import command, one_line, printable, with_relative_paths
from trtcheck.execution import describing
from trtcheck.execution.bundling import TensorFiles, tensor_files
from trtcheck.harness.run import CheckRun
from trtcheck.judge import metrics
from trtcheck.records import bundle as bundles
from trtcheck.records import storage
from trtcheck.records.bundle import Bundle, StoredCall
from trtcheck.records.golden import StoredCase
from trtcheck.records.storage import Blob
from trtcheck.runtimes.tensorrt.library import RTX, is_shared_library

_PRIVATE = (
    "It names its sample, and holds neither that nor the outputs on it. For a bug report with those and repro.py,\n"
    "set copy_samples = true under [defaults] in trtcheck.toml, and run pytest again."
)


def files_for(
    run: CheckRun, folder: Path, calls: Sequence[Call], verdict: str, stored: StoredCase | None
) -> dict[str, bytes]:
    """`folder` is where they are going to lie."""
    target, failing = run.target, first_failure(calls)
    finding = calls[failing].verdict.findings[0]
    made = run.ask(tensor_files, calls, stored)
    files, run.result.error_map = made.files, made.error_map
    names = (bundles.INPUTS, bundles.OUTPUTS, bundles.EXPECTED)
    inputs, outputs, expected = (Blob(name, storage.sha256(files[name])) for name in names)
    stored_calls = (
        StoredCall(
            call.case.profile,
            call.description,
            call.status,
            call.verdict.scores,
            tuple(call.verdict.findings),
            sample,
            call.case.median_of,
        )
        for call, sample in zip(calls, made.samples, strict=True)
    )
    is_warm = run.description.has_cache and not calls[0].case.cold
    bundle = Bundle(
        engine=target.name,
        check=run.result.check,
        engine_path=str(target.engine),
        onnx_path=str(target.reference) if target.reference else None,
        engine_folder=str(target.folder),
        engine_sha256=run.suite.engine_digest,
        environment={**run.description.environment, **(bundles.WARM_CACHE if is_warm else {})},
        seed=run.options.seed,
        precision=cast(Precision, run.ask(describing.precision)),
        settings=_as_measured(bundles.without_code(target.settings), made, finding.tensor),
        profiles=tuple(dict(profile.bounds) for profile in run.description.profiles),
        calls=tuple(stored_calls),
        verdict=verdict,
        inputs=inputs,
        outputs=outputs,
        expected=expected,
        golden=stored,
    )
    spelt = functools.partial(relative, folder=Path(os.path.realpath(folder)))
    commands = [command("trtcheck", "replay", ".", *replay_flags(target, calls, spelt))]
    compared_by = {rule.compare for rule in target.settings.outputs.values()}
    # Only trtcheck can ask another package's check or metric.
    if not run.check.is_built_in or not compared_by <= set(metrics.BUILT_IN):
        files = {name: files[name] for name in names}
    elif not (target.is_candidate or bundle.names_samples):
        files[bundles.REPRO] = (Path(bundles.__file__).parent / bundles.REPRO).read_bytes()
        commands.append(command("python", bundles.REPRO, *_loading_flags(target.settings, spelt)))
    if bundles.POLYGRAPHY_INPUTS in files and len({call.case.profile for call in calls}) == 1:
        commands.append(_polygraphy_command(run, bundle.calls[failing], finding, made.peak, spelt))
    lines = [printable(with_relative_paths(verdict)), "", *([_PRIVATE, ""] if bundle.names_samples else [])]
    lines += ["In this folder:", *(f"  {one_line(line)}" for line in commands), ""]
    files[bundles.README] = "\n".join(lines).encode()
    texts = (Blob(name, storage.sha256(files[name])) for name in (bundles.README, bundles.REPRO) if name in files)
    return {**files, bundles.MANIFEST: bundles.encode(dataclasses.replace(bundle, texts=tuple(texts)), folder)}


def replay_flags(target: Target, calls: Sequence[Call], spelt: Callable[[Path], str]) -> list[str]:
    """The manifest names no code, so whoever runs the bundle has to."""
    flags, settings = _loading_flags(target.settings, spelt), target.settings
    if target.reference and is_code(target.reference):
        flags += ["--reference", _code(str(target.reference), spelt)]
    if settings.preprocess and not settings.copy_samples and any(call.case.is_users_sample for call in calls):
        flags += ["--preprocess", _code(settings.preprocess, spelt)]
    return flags


def _code(text: str, spelt: Callable[[Path], str]) -> str:
    """A module, or a library on the system's path, goes by its name."""
    return spelt(Path(text)) if Path(text).is_absolute() else text


def _loading_flags(settings: Settings, spelt: Callable[[Path], str]) -> list[str]:
    flags = [word for plugin in settings.plugins for word in ("--plugin", _code(plugin, spelt))]
    return [*flags, "--allow-host-code"] if settings.allow_host_code else flags


def _as_measured(settings: Settings, made: TensorFiles, output: str) -> Settings:
    """So that `replay` with no ONNX file or no samples, and `locate` on a piece, judge as the run did."""
    masks = {
        name: InputRule(kind="mask", padding=settings.inputs.get(name, InputRule()).padding, true_is=meaning)
        for name, meaning in made.true_is.items()
    }
    rule = dataclasses.replace(settings.outputs.get(output, OutputRule()), spread=made.spread)
    outputs = {**settings.outputs, output: rule} if made.spread else settings.outputs
    return dataclasses.replace(settings, inputs={**settings.inputs, **masks}, outputs=outputs)


def _polygraphy_command(
    run: CheckRun, call: StoredCall, finding: Finding, peak: float, spelt: Callable[[Path], str]
) -> str:
    target = run.target
    # Polygraphy has no L2 norm, so the output that failed in it is held to just under its largest error.
    limits = {name: score.allowed_peak for name, score in call.scores.items()}
    if finding.tensor in limits and peak:
        limits[finding.tensor] = min(limits[finding.tensor], 0.9 * peak)
    as_plan = ["--model-type", "engine", "--trt", "--optimization-profile", str(call.profile)]
    runner = ["--onnxrt"] if target.is_candidate else as_plan
    plugins = [_code(plugin, spelt) for plugin in target.settings.plugins if is_shared_library(plugin)]
    words = [
        "polygraphy", "run", spelt(target.engine), *runner, *(["--plugins", *plugins] if plugins else []),
        "--load-inputs", bundles.POLYGRAPHY_INPUTS, "--load-outputs", bundles.POLYGRAPHY_OUTPUTS,
        "--rtol", "0", "--atol", "0", *(f"{name}:{limit:.3g}" for name, limit in limits.items()),
    ]  # fmt: skip
    return ("POLYGRAPHY_USE_TENSORRT_RTX=1 " if run.description.library == RTX else "") + command(*words)
