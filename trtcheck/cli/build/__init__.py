"""trtcheck build"""

import argparse
import contextlib
import time
from pathlib import Path

from trtcheck.cli import common
from trtcheck.cli.build.destination import NewFolder, check_destination
from trtcheck.cli.build.making import Maker
from trtcheck.cli.build.old import OldEngine
from trtcheck.cli.build.recipe import Recipe, recipe_for, with_its_command
from trtcheck.cli.common import say
from trtcheck.config.discover import absolute, discover
from trtcheck.config.settings import CONFIG_NAME, Target
from trtcheck.core import ConfigError, TrtcheckError, nearby, one_line
from trtcheck.core.text import command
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
    parser.add_argument("--out", type=Path, metavar="NEW", help="the folder for the new engines")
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
    old, golden_dir = absolute(args.folder), args.golden_dir or Path("golden")
    targets = discover([old], args.config, untrusted=args.untrusted)
    common.name_code(targets)
    if args.out:
        check_destination(old, absolute(args.out), targets)
    if args.golden_dir and not golden_dir.is_dir():
        say(f"Note: there is no folder {golden_dir}, so no profile or precision comes from a golden.")
    targets, failed, noted = under_recorded_names(targets, golden_dir), [], []
    folder = None if args.dry_run else NewFolder(old, absolute(args.out), targets)
    with folder or contextlib.nullcontext(), Worker() as worker:
        for number, target in enumerate(targets, 1):
            say(f"[{number}/{len(targets)}] {one_line(target.name)}")
            try:
                if _rebuild(target, folder, golden_dir, worker, args):
                    noted.append(target.name)
            except (TrtcheckError, OSError) as error:
                failed.append(target.name)
                say(f"  {'cannot be built' if args.dry_run else 'failed'}: {error}")
    done = f"{'Could build' if args.dry_run else 'Built'} {len(targets) - len(failed)} of {len(targets)}."
    lists = (
        f"{title} {', '.join(names)}." for title, names in (("Failed:", failed), ("See the notes on", noted)) if names
    )
    say(one_line(" ".join((done, *lists))))
    for name in vanished(golden_dir, {target.name: target for target in targets}, [old]):
        say(
            f"Not built: {one_line(name)}, which has a golden but no plan in {nearby(old)}. "
            f"To build it from its ONNX file, name the plan as `engine` in {CONFIG_NAME}; the file need not exist."
        )
    if folder and len(failed) < len(targets):
        options = [f"--trt-golden-dir={nearby(absolute(golden_dir))}"] if args.golden_dir else []
        is_recorded = args.golden_dir or any(goldens.folder_of(golden_dir, target.name).exists() for target in targets)
        options += ["--trt-strict"] if is_recorded else []
        options += ["--trt-untrusted"] if args.untrusted else []
        say(f"Next: {command('pytest', f'--engine-dir={nearby(absolute(args.out))}', *options)}")
    return int(bool(failed))


def _rebuild(
    target: Target, folder: NewFolder | None, golden_dir: Path, worker: Worker, args: argparse.Namespace
) -> bool:
    """With no folder it only shows the settings. Gives whether there are notes."""
    start, own_code, build = time.monotonic(), target.code, target.settings.build
    target, trtexec = with_its_command(target, args.trtexec)
    _require_trust(target, own_code, is_dry=not folder)
    target = _confirmed(target, golden_dir, worker)
    if folder:
        folder.carry_over(target)
    if target.is_candidate and not (build.convert or build.keep_float32):
        say("  a candidate, copied" if folder else "  a candidate, to be copied")
        return False
    if is_unlisted := bool(args.trtexec and not (trtexec or target.is_candidate)):
        say(one_line(f"  {nearby(args.trtexec)} has no command whose --saveEngine is {target.engine.name}."))
    old = OldEngine(target, golden_dir, worker)
    recipe = recipe_for(target, trtexec, old)
    recipe.notes += [target.guess_note] if target.is_guess else []
    maker = Maker(target, recipe, old, worker, args.modelopt_python)
    try:
        maker.explain(may_lack_tensorrt=not folder)
        if folder:
            folder.build(maker)
            say(one_line(f"  done in {time.monotonic() - start:.1f} s: {_story(recipe)}"))
        else:
            rows = [(name, *entry) for name, entry in recipe.settings.items()]
            say(*(f"  {line}" for line in table(("setting", "value", "from"), rows).splitlines()))
    finally:
        for note in recipe.notes:
            say(one_line(f"  {note}"))
    return bool(recipe.notes) or is_unlisted


def _story(recipe: Recipe) -> str:
    parts = [f"profiles from {recipe.settings['profile 0'][1]}"] if recipe.profiles else []
    parts.append(f"{recipe.precision} from {recipe.precision.origin}")
    parts += [f"by {recipe.settings['conversion'][0]}"] if "conversion" in recipe.settings else []
    return ", ".join(parts)


def _require_trust(target: Target, announced: list[str], *, is_dry: bool) -> None:
    """A trtexec command may bring plugins."""
    target.require_trust()
    words = () if is_dry else target.settings.build.command
    if words and target.is_untrusted:
        raise ConfigError(
            f"{target.where('build', 'command')} is code, which an untrusted run refuses: {command(*words)}. "
            "Read that code, and run without the option if you trust it."
        )
    for code in (*(code for code in target.code if code not in announced), *([command(*words)] if words else [])):
        say(one_line(f"  runs {code}"))


def _confirmed(target: Target, golden_dir: Path, worker: Worker) -> Target:
    """A guessed ONNX file is held against the old plan, or against its golden where that no longer loads."""
    if not (target.is_guess and target.reference):
        return target
    try:
        return Session(target, worker).target
    except TrtcheckError:
        golden, graph = goldens.read_manifest(golden_dir, target.name), models.read(target.reference)
        changes = goldens.signature_changes(golden, signature_of(graph), dtypes=False) if golden else iter(())
        return confirmed(target, next(changes, ""))
