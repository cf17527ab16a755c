"""trtcheck replay"""

import argparse
import dataclasses
import glob
from pathlib import Path

from trtcheck.checks import registry
from trtcheck.commands import common
from trtcheck.commands.common import say
from trtcheck.config.discover import absolute
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target, file_of, is_code
from trtcheck.core import Case, files
from trtcheck.core.errors import ConfigError
from trtcheck.core.extensions import is_function
from trtcheck.core.text import nearby
from trtcheck.harness import replay
from trtcheck.harness.check import Check
from trtcheck.harness.engine_worker import EngineWorker
from trtcheck.harness.failure import describe
from trtcheck.harness.kinds import Piece
from trtcheck.harness.run import CheckRun, Skipped
from trtcheck.harness.suite import Suite
from trtcheck.records import bundle as bundles
from trtcheck.records.bundle import Bundle
from trtcheck.records.storage import sha256

TRIES = 12


def _reference(text: str) -> Path:
    is_module = is_function(text) and not file_of(text).endswith(".py")
    return Path(text) if is_module else absolute(text)


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=absolute, metavar="BUNDLE", help="a folder from failures/")
    parser.add_argument("--engine", type=absolute, metavar="FILE", help="default: the engine that failed")
    parser.add_argument(
        "--reference",
        "--onnx",
        dest="onnx",
        type=_reference,
        metavar="FILE",
        help="default: the one that it failed against, unless that is code",
    )
    parser.add_argument("--samples", type=absolute, metavar="DIR", help="where its sample lies, if that has moved")
    parser.add_argument("--preprocess", type=_reference, metavar="FUNCTION", help="what its sample went through")
    common.add_loading(parser)


def target_of(bundle: Bundle, args: argparse.Namespace) -> Target:
    if not args.engine and not Path(bundle.engine_path).exists():
        raise ConfigError(f"The bundle's engine {bundle.engine_path} is not here. Pass --engine FILE.")
    # A bundle never decides what code runs.
    path = bundle.onnx_path
    recorded = Path(path) if path and not is_code(path) and Path(path).exists() else None
    settings = dataclasses.replace(
        bundle.settings,
        profiles=ranges(bundle.profiles),
        samples=(glob.escape(str(args.samples)),) if args.samples else (),
        preprocess=args.preprocess and str(args.preprocess),
    )
    target = Target(
        name=bundle.engine,
        engine=args.engine or Path(bundle.engine_path),
        reference=args.onnx or recorded,
        settings=settings,
        folder=Path(bundle.engine_folder),
        is_piece=bundle.check == Piece.name,
    )
    return common.with_loading(target, args)


def check_of(bundle: Bundle, folder: Path) -> Check:
    if check := {Piece.name: Piece(), **registry()}.get(bundle.check):
        return check
    raise ConfigError(f"{folder}: its check {bundle.check!r} is not installed. Install the package that adds it.")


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
    bundle = bundles.read(args.bundle)
    check = check_of(bundle, args.bundle)
    if args.pin is not None:
        return _pin(args.bundle, bundle, args.pin)
    target = target_of(bundle, args)
    if check.needs_reference and not check.plain_calls and not target.reference:
        raise ConfigError(f"{args.bundle}: {check.name} needs the reference {bundle.onnx_path}. Pass --reference FILE.")
    with EngineWorker(args.timeout) as worker:
        suite = Suite(target, worker)
        suite.load_reference(0, overlap=False)
        if target.reference and not suite.target.reference:
            if args.onnx or not check.plain_calls:
                raise ConfigError(suite.target.no_reference)
            say(suite.target.no_reference)
        cases = worker.call(suite.target, replay.cases_of, args.bundle, bundle)
        again = CheckRun(suite, check, replay.profile_of(check, cases))
        if not args.engine and files.digest([target.engine]) != bundle.engine_sha256:
            say(f"{nearby(target.engine)} has changed since the failure.")
        if replay.uses_stored_outputs(again, bundle):
            say("Comparing with the outputs that the bundle holds.")
        if _still_fails(again, args.bundle, bundle, cases):
            return 1
    say(f"{nearby(target.engine)} passed {TRIES} times in {TRIES}, on {suite.description.runtime}.")
    return 0


def _still_fails(again: CheckRun, folder: Path, bundle: Bundle, cases: list[Case]) -> bool:
    """A failure may come and go, so one good try clears nothing."""
    for attempt in range(1, TRIES + 1):
        try:
            calls = replay.replay(again, folder, bundle, cases)
        except Skipped as skip:
            raise ConfigError(f"{again.path}: {bundle.check} does not apply to this engine: {skip}") from None
        if any(call.failed for call in calls):
            again.result.fail(*describe(calls, again.check.circumstance, f"It still fails, on try {attempt}."))
            say(again.result.message)
            return True
        for number, (call, old) in enumerate(zip(calls, bundle.calls, strict=True), 1):
            if old.findings and call.verdict.unchecked:
                say(f"Call {number} is {call.status}, so it does not pass: {call.verdict.reason}")
                return True
    return False


def _pin(folder: Path, bundle: Bundle, engine_folder: str) -> int:
    home = absolute(engine_folder or bundle.engine_folder)
    if not home.is_dir():
        raise ConfigError(f"The engine folder {home} is not here. Pass it as --pin DIR.")
    if bundle.check == Piece.name:
        raise ConfigError(f"{folder} is for a piece of a graph, which no run checks. Pin the bundle that it came from.")
    samples = "".join(f"{call.sample.sha256} {call.sample.index}" for call in bundle.calls if call.sample)
    digest = sha256(f"{bundle.inputs.sha256}{samples}".encode()) if samples else bundle.inputs.sha256
    name = bundles.folder_name(bundle.engine, f"{bundle.check}-{digest[:8]}")
    destination = Target(bundle.engine, home, folder=home).pinned / name
    kept = {blob.file: blob.read(folder) for blob in (bundle.inputs, bundle.outputs, bundle.expected)}
    bundles.write(destination.parent, name, {**kept, bundles.MANIFEST: bundles.encode(bundle, destination)})
    say(f"Pinned as {nearby(destination)}. Every run on that folder now tries it; delete it to stop.")
    return 0
