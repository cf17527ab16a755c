"""trtcheck replay"""

from __future__ import annotations

import argparse
from pathlib import Path

from trtcheck.commands import common
from trtcheck.commands.common import say
from trtcheck.config.discover import absolute
from trtcheck.config.settings import Target
from trtcheck.core import files
from trtcheck.core.errors import ConfigError
from trtcheck.core.text import nearby
from trtcheck.harness import replay
from trtcheck.harness.evidence import cases_of
from trtcheck.harness.failure import describe
from trtcheck.harness.job import standalone
from trtcheck.records import bundle as bundles
from trtcheck.records.bundle import Bundle
from trtcheck.worker.client import Worker

_TRIES = 12


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=absolute, metavar="BUNDLE", help="a folder from failures/")
    parser.add_argument("--engine", type=absolute, metavar="FILE", help="default: the engine that failed")
    parser.add_argument("--onnx", type=absolute, metavar="FILE", help="default: the reference that it failed against")
    common.add_loading(parser)


def open_bundle(args: argparse.Namespace) -> tuple[Bundle, Target]:
    bundle = bundles.read(args.bundle)
    return bundle, common.with_loading(replay.target_of(bundle, args.engine, args.onnx), args)


def arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle(parser)
    parser.add_argument(
        "--pin",
        nargs="?",
        const="",
        metavar="DIR",
        help="copy it into pinned/ of the engine folder, for every later run to try",
    )


def run(args: argparse.Namespace) -> int:
    if args.pin is not None:
        return _pin(args.bundle, args.pin)
    bundle, target = open_bundle(args)
    with Worker(args.timeout) as worker:
        job = standalone(target, bundle.check, worker)
        if not args.engine and files.digest([target.engine]) != bundle.engine_sha256:
            say(f"{nearby(target.engine)} has changed since the failure.")
        if replay.uses_stored_outputs(bundle, target):
            say("Comparing with the outputs that the bundle holds.")
        cases = job.call(cases_of, args.bundle, bundle)
        job.result.profile = cases[-1].profile
        # A failure may come and go, so one good run clears nothing.
        for attempt in range(1, _TRIES + 1):
            steps = replay.replay_once(job, args.bundle, bundle, cases)
            if any(step.verdict.findings for step in steps):
                job.result.fail(*describe(steps, remark=f"It still fails, on try {attempt}."))
                say(job.result.message)
                return 1
            for number, (step, call) in enumerate(zip(steps, bundle.calls, strict=True), 1):
                if call.findings and step.verdict.unchecked:
                    say(f"Call {number} is {step.verdict.unchecked}, so it does not pass: {step.verdict.reason}")
                    return 1
    say(f"{nearby(target.engine)} passed {_TRIES} times in {_TRIES}, on {job.description.runtime}.")
    return 0


def _pin(folder: Path, engine_folder: str) -> int:
    bundle = bundles.read(folder)
    home = absolute(engine_folder or bundle.engine_folder)
    if not home.is_dir():
        raise ConfigError(f"The engine folder {home} is not here. Pass it as --pin DIR.")
    if bundle.check == replay.PIECE:
        raise ConfigError(f"{folder} is for a piece of a graph, which no run checks. Pin the bundle that it came from.")
    name = bundles.folder_name(bundle.engine, f"{bundle.check}-{bundle.inputs.sha256[:8]}")
    destination = Target(bundle.engine, home, folder=home).pinned / name
    kept = (bundles.MANIFEST, bundle.inputs.file, bundle.outputs.file, bundle.expected.file)
    bundles.write(destination, {file: (folder / file).read_bytes() for file in kept})
    say(f"Pinned as {nearby(destination)}. Every run on that folder now tries it; delete it to stop.")
    return 0
