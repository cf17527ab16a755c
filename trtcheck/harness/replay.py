"""Running a bundle's calls again."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from trtcheck.checks.golden import stored_trial
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target
from trtcheck.core.case import Case
from trtcheck.core.errors import ConfigError
from trtcheck.harness.driver import Driver, Step
from trtcheck.harness.experiment import attempt
from trtcheck.harness.job import Job
from trtcheck.records.bundle import Bundle
from trtcheck.records.golden import StoredCase

EXPERIMENTS = ("batch", "concurrency", "cuda_graph")
PIECE = "locate"


def target_of(bundle: Bundle, engine: Path | None, onnx: Path | None) -> Target:
    if not engine and not Path(bundle.engine_path).exists():
        raise ConfigError(f"The bundle's engine {bundle.engine_path} is not here. Pass --engine FILE.")
    recorded = Path(bundle.onnx_path) if bundle.onnx_path and Path(bundle.onnx_path).exists() else None
    settings = dataclasses.replace(bundle.settings, profiles=ranges(bundle.profiles))
    return Target(
        bundle.engine, engine or Path(bundle.engine_path), onnx or recorded, settings,
        folder=Path(bundle.engine_folder), is_piece=bundle.check == PIECE,
    )  # fmt: skip


def uses_stored_outputs(bundle: Bundle, target: Target) -> bool:
    return bundle.check not in EXPERIMENTS and bool(bundle.golden or (bundle.onnx_path and not target.onnx))


def replay_once(job: Job, folder: Path, bundle: Bundle, cases: Sequence[Case]) -> list[Step]:
    """A step for each call up to the first that fails."""
    if bundle.check in EXPERIMENTS:
        steps = attempt(job, import_module(f"trtcheck.checks.{bundle.check}").experiment, cases)
        if isinstance(steps, str):
            raise ConfigError(f"{job.target.engine}: {bundle.check} does not apply to this engine: {steps}")
        return steps
    steps, driver = [], Driver(job)
    for number, (case, call) in enumerate(zip(cases, bundle.calls, strict=True)):
        if uses_stored_outputs(bundle, job.target):
            scores = {name: dataclasses.replace(score, error=0.0) for name, score in call.scores.items()}
            stored = StoredCase("", scores, bundle.golden.unstable if bundle.golden else {})
            verdict = job.verdict(stored_trial, case, folder / bundle.expected.file, stored, False, not number)
        else:
            verdict = driver.run(case)
        steps.append(Step(case, verdict))
        if verdict.findings:
            break
    return steps
