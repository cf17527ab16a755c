"""trtcheck build"""

import argparse
import contextlib
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path

from trtcheck.building import making
from trtcheck.building.old import OldEngine
from trtcheck.building.recipe import Recipe, with_its_command
from trtcheck.cli import common
from trtcheck.cli.build.destination import NewFolder, check_destination
from trtcheck.cli.common import say, show
from trtcheck.config.discover import discover
from trtcheck.config.settings import CONFIG_NAME, Target
from trtcheck.core import ConfigError, TrtcheckError, absolute, command, nearby
from trtcheck.graph import model as models
from trtcheck.graph.values import signature_of
from trtcheck.report.terminal import table
from trtcheck.session.pairing import confirmed
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import goldens
from trtcheck.store.origins import under_recorded_names, vanished


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the old engines and their ONNX files")
    parser.add_argument("--out", type=absolute, metavar="NEW", help="the folder for the new engines")
    parser.add_argument("--dry-run", action="store_true", help="only show each setting and where it comes from")
    parser.add_argument("--golden-dir", type=Path, metavar="DIR", help="default: golden/")
    parser.add_argument(
        "--trtexec", type=absolute, metavar="FILE", help="a log or script for the engines that name none of their own"
    )
    common.add_modelopt(parser)
    common.add_config(parser)
    common.add_untrusted(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.out or args.dry_run):
        raise ConfigError("Pass --out NEW for the new engines, or --dry-run to see their settings.")
    old = absolute(args.folder)
    golden_dir = args.golden_dir or Path("golden")
    targets = discover([old], args.config, untrusted=args.untrusted)
    common.name_code(targets)
    if args.out:
        check_destination(old, args.out, targets)
    if args.golden_dir and not golden_dir.is_dir():
        say(f"Note: there is no folder {golden_dir}, so no profile or precision comes from a golden.")
    targets = under_recorded_names(targets, golden_dir)
    failed = []
    noted = []
    folder = None if args.dry_run else NewFolder(old, args.out, targets)
    with folder or contextlib.nullcontext(), Worker() as worker:
        for number, target in enumerate(targets, 1):
            say(f"[{number}/{len(targets)}] {target.name}")
            try:
                if _rebuild(target, folder, golden_dir, worker, args):
                    noted.append(target.name)
            except (TrtcheckError, OSError) as error:
                failed.append(target.name)
                show(f"  {'failed' if folder else 'cannot be built'}: {error}")
    summary = f"{'Built' if folder else 'Could build'} {len(targets) - len(failed)} of {len(targets)}."
    lists = {"Failed:": failed, "See the notes on": noted}
    say(summary + "".join(f" {title} {', '.join(names)}." for title, names in lists.items() if names))
    for name in vanished(golden_dir, {target.name: target for target in targets}, [old]):
        say(
            f"Not built: {name}, which has a golden but no plan in {nearby(old)}. "
            f"To build it from its ONNX file, name the plan as `engine` in {CONFIG_NAME}; the file need not exist."
        )
    if folder and len(failed) < len(targets):
        say(f"Next: {_test_command(targets, golden_dir, args)}")
    return int(bool(failed))


def _test_command(targets: Sequence[Target], golden_dir: Path, args: argparse.Namespace) -> str:
    words = ["pytest", f"--engine-dir={nearby(args.out)}"]
    if args.golden_dir:
        words.append(f"--trt-golden-dir={nearby(absolute(golden_dir))}")
    if args.golden_dir or any(goldens.folder_of(golden_dir, target.name).exists() for target in targets):
        words.append("--trt-strict")
    if args.untrusted:
        words.append("--trt-untrusted")
    return command(*words)


def _rebuild(
    target: Target, folder: NewFolder | None, golden_dir: Path, worker: Worker, args: argparse.Namespace
) -> bool:
    """With no folder it only shows the settings. Tells whether there are notes."""
    start = time.monotonic()
    named = target.code
    target, trtexec = with_its_command(target, args.trtexec)
    target.require_trust()
    for code in target.code:
        if code not in named:  # The trtexec command has brought this plugin.
            say(f"  runs {code}")
    build = target.settings.build
    if folder and build.command:
        _announce_command(target)
    target = _confirmed(target, golden_dir, worker)
    if folder:
        folder.carry_over(target)
    if target.is_candidate and not (build.convert or build.keep_float32):
        say("  a candidate, copied" if folder else "  a candidate, to be copied")
        return False
    is_unlisted = args.trtexec and not (trtexec.words or target.is_candidate)
    if is_unlisted:
        say(f"  {nearby(args.trtexec)} has no command whose --saveEngine is {target.engine.name}.")
    recipe = Recipe(target, trtexec, OldEngine(target, golden_dir, worker), args.modelopt_python)
    if target.is_guess:
        recipe.notes.append(target.guess_note)
    try:
        making.explain(recipe, may_lack_tensorrt=not folder)
        if folder:
            folder.build(recipe)
            say(f"  done in {time.monotonic() - start:.1f} s: {_summary(recipe)}")
        else:
            show(textwrap.indent(table(("setting", "value", "from"), recipe.rows()).rstrip(), "  "))
    finally:
        for note in recipe.notes:
            say(f"  {note}")
    return bool(recipe.notes or is_unlisted)


def _summary(recipe: Recipe) -> str:
    text = f"{recipe.precision} from {recipe.precision.origin}"
    if recipe.profiles:
        text = f"profiles from {recipe.profiles_origin}, {text}"
    if recipe.conversion:
        text += f", by {recipe.conversion.value}"
    return text


def _announce_command(target: Target) -> None:
    line = command(*target.settings.build.command)
    if target.is_untrusted:
        raise ConfigError(
            f"{target.where('build', 'command')} is code, which an untrusted run refuses: {line}. "
            "Read that code, and run without the option if you trust it."
        )
    say(f"  runs {line}")


def _confirmed(target: Target, golden_dir: Path, worker: Worker) -> Target:
    """A guessed ONNX file is held against the old plan, or against its golden where that no longer loads."""
    if not (target.is_guess and target.reference):
        return target
    try:
        return Session(target, worker).target
    except TrtcheckError:
        if not (golden := goldens.read_manifest(golden_dir, target.name)):
            return target
        changes = goldens.signature_changes(golden, signature_of(models.read(target.reference)), dtypes=False)
        return confirmed(target, next(changes, ""))
