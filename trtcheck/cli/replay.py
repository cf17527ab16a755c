"""trtcheck replay"""

import argparse
import contextlib
import glob
from dataclasses import replace
from pathlib import Path

from trtcheck.checks import registry
from trtcheck.checks.run import BaseCheck, CheckRun, Options, Skipped
from trtcheck.cli import common
from trtcheck.cli.common import say, show
from trtcheck.config.discover import discover
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target, file_of, is_code
from trtcheck.core import Case, ConfigError, absolute, nearby
from trtcheck.core.extensions import is_function
from trtcheck.failures.failure import Failure
from trtcheck.failures.replaying import by_stored_outputs, cases_of
from trtcheck.failures.tries import has_failed, try_again
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import bundles
from trtcheck.store.bundles import Bundle
from trtcheck.store.storage import sha256

TRIES = 12


class Piece(BaseCheck):
    """`trtcheck locate` puts a piece of a graph through it. No run collects it."""

    name = "locate"


def _reference(text: str) -> Path:
    is_module = is_function(text) and not file_of(text).endswith(".py")
    return Path(text) if is_module else absolute(text)


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=absolute, metavar="BUNDLE", help="a folder from failures/")
    add_bundle_options(parser)


def add_bundle_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", type=absolute, metavar="FILE", help="default: the engine that failed")
    parser.add_argument(
        "--reference",
        type=_reference,
        metavar="FILE",
        help="default: the engine's own, or the one that a bundle failed against unless that is code",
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
    settings = replace(
        bundle.settings,
        profiles=ranges(bundle.profiles),
        samples=(glob.escape(str(args.samples)),) if args.samples else (),
        preprocess=args.preprocess and str(args.preprocess),
    )
    target = Target(
        name=bundle.engine,
        engine=args.engine or Path(bundle.engine_path),
        reference=args.reference or recorded,
        settings=settings,
        folder=Path(bundle.engine_folder),
        is_piece=bundle.check == Piece.name,
    )
    return common.with_loading(target, args)


def as_it_was_built(bundle: Bundle, args: argparse.Namespace) -> tuple[Target, Target]:
    """Gives the bundle's engine, and the same as its folder's configuration has it, if that is at hand.

    The first gets the second's settings for the builder and its samples, but none of its code.
    """
    owner = target = target_of(bundle, args)
    with contextlib.suppress(ConfigError):
        owner = next((other for other in discover([target.folder]) if other.engine == target.engine), target)
    target = target.with_settings(precision=bundle.precision, build=replace(owner.settings.build, command=()))
    are_readable = owner.settings.preprocess == target.settings.preprocess and not owner.settings.metrics
    if are_readable and not target.settings.samples:
        target = target.with_settings(samples=owner.settings.samples)
    return replace(target, config=owner.config, table=owner.table), owner


def check_of(bundle: Bundle, folder: Path) -> BaseCheck:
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
        _pin(args.bundle, bundle, args.pin)
        return 0
    target = target_of(bundle, args)
    if check.needs_reference and not check.plain_calls and not target.reference:
        raise ConfigError(f"{args.bundle}: {check.name} needs the reference {bundle.onnx_path}. Pass --reference FILE.")
    with Worker(args.timeout) as worker:
        session = Session(target, worker)
        settled = session.settle()
        if target.reference and not settled.reference:
            if args.reference or not check.plain_calls:
                raise ConfigError(settled.no_reference)
            show(settled.no_reference)
        cases = cases_of(session, args.bundle, bundle)
        if not args.engine and session.engine_digest != bundle.engine_sha256:
            say(f"{nearby(target.engine)} has changed since the failure.")
        again = CheckRun(session, check, cases[-1 if check.plain_calls else 0].profile, Options())
        if check.plain_calls and (by_outputs := by_stored_outputs(session, args.bundle, bundle)):
            say("Comparing with the outputs that the bundle holds.")
            again.replay = by_outputs
        if _still_fails(again, bundle, cases):
            return 1
    say(f"{nearby(target.engine)} passed {TRIES} times in {TRIES}, on {session.description.runtime}.")
    return 0


def _still_fails(again: CheckRun, bundle: Bundle, cases: list[Case]) -> bool:
    """A failure may come and go, so one good try clears nothing."""
    for attempt in range(1, TRIES + 1):
        try:
            calls = try_again(again.session, again.replay, cases)
        except Skipped as skip:
            raise ConfigError(f"{again.path}: {bundle.check} does not apply to this engine: {skip}") from None
        if has_failed(calls):
            again.result.fail(*Failure(calls, again.check.circumstance, [f"It still fails, on try {attempt}."]).lines())
            show(again.result.message)
            return True
        for number, (call, old) in enumerate(zip(calls, bundle.calls, strict=True), 1):
            if old.findings and call.verdict.unchecked:
                say(f"Call {number} is {call.status}, so it does not pass: {call.verdict.reason}")
                return True
    return False


def _pin(folder: Path, bundle: Bundle, engine_folder: str) -> None:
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
