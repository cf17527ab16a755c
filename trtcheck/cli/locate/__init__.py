"""trtcheck locate"""

import argparse
import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtcheck.checks.run import CheckRun, Options
from trtcheck.cli.build.making import Maker
from trtcheck.cli.build.old import OldEngine
from trtcheck.cli.build.recipe import recipe_for
from trtcheck.cli.common import add_modelopt, say
from trtcheck.cli.locate.bisection import FailingPiece, Locator
from trtcheck.cli.locate.correspondence import differences
from trtcheck.cli.locate.cure import Cure, how_to_apply
from trtcheck.cli.locate.pieces import REFERENCE, SOURCE, Cutter
from trtcheck.cli.replay import TRIES, Piece, add_bundle, check_of, target_of
from trtcheck.config import trtexec
from trtcheck.config.discover import absolute, discover
from trtcheck.config.settings import Target
from trtcheck.core import HALVES, ConfigError, LoadError, TrtcheckError, counted, nearby
from trtcheck.core.files import temporary_folder
from trtcheck.core.precision import DEFAULT
from trtcheck.failures.failure import Failure
from trtcheck.failures.replaying import cases_of
from trtcheck.failures.tries import has_failed, try_again
from trtcheck.graph import cut
from trtcheck.graph import model as models
from trtcheck.graph.values import name_of
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import bundles, writes
from trtcheck.store.bundles import Bundle
from trtcheck.store.folder import Folder, ListedFolder
from trtcheck.store.storage import is_occupied

_LISTED = 12
_PRIVATE = Path(".trtcheck/located")


def arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle(parser)
    parser.add_argument(
        "--source",
        type=absolute,
        metavar="FILE",
        help="the ONNX that the engine was built from, if it is not the reference",
    )
    parser.add_argument("--out", type=absolute, metavar="DIR", help="default: located/ in the bundle")
    add_modelopt(parser)


def _subject(args: argparse.Namespace) -> tuple[bundles.Bundle, Target]:
    bundle = bundles.read(args.bundle)
    target = target_of(bundle, args)
    if not (target.reference and target.onnx):
        raise ConfigError(f"{args.bundle}: there is no graph to cut. Pass --reference FILE.")
    if not check_of(bundle, args.bundle).plain_calls:
        raise ConfigError(
            f"{args.bundle}: a {bundle.check} failure is not one of plain calls, which is all that locate replays."
        )
    return bundle, target


def run(args: argparse.Namespace) -> int:
    bundle, target = _subject(args)
    # A piece's inputs come from the bundle's, and must stay out of a report if those do.
    out = (
        args.out or (_PRIVATE / args.bundle.name if bundle.names_samples else args.bundle / bundles.LOCATED).absolute()
    )
    if is_occupied(out):
        raise ConfigError(f"{out} is not an empty folder. Delete it, or pass another as --out.")
    owner = _owner(target)
    with Worker(args.timeout) as worker, temporary_folder() as scratch:
        whole = Session(_as_it_was_built(target, owner, bundle), worker)
        cases = cases_of(whole, args.bundle, bundle)
        for profile in whole.description.profiles:
            whole.setup(profile.index)
        kinds = {finding.kind for call in bundle.calls for finding in call.findings}
        may_be_precision = len(cases) == 1 and kinds <= {"value", "coarse", "nan", "infinity", "unchecked"}
        # Where nothing has told the precision, a result that is not finite is a sign of FP16.
        if may_be_precision and (bundle.precision == "fp16" or (bundle.precision == DEFAULT and "value" not in kinds)):
            cure = Cure(whole, _maker(whole, args, precision="fp16"), cases, scratch, say)
            if overflow := cure.overflow():
                say(
                    f"The first tensor to leave float16's range is {overflow.tensor!r}: it reaches "
                    f"{overflow.peak:.3g}, and float16 ends at 65504.",
                    f"It comes from {cut.label(overflow.node)}.",
                )
                _try_float32(cure, owner, args, needed=overflow.nodes)
                return 0
        maker = _maker(whole, args)
        if kinds == {"coarse"} and may_be_precision and bundle.precision in HALVES:
            say(f"No node is wrong: {bundle.precision.upper()} is too coarse for some of them.")
            _try_float32(Cure(whole, maker, cases, scratch, say), owner, args)
            return 0
        locator = Locator(whole, cutter := Cutter(whole, maker, cases, scratch), scratch, say)
        if not (piece := locator.locate()):
            return _no_piece(locator, maker.recipe.source.path, args.bundle)
        _explain(piece, cutter, locator)
        _keep(piece, out, bundle.seed)
        if out.parent == _PRIVATE.absolute():
            Folder(_PRIVATE.parent).hide_from_git()
        if may_be_precision and bundle.precision in HALVES:
            say("")
            members = cutter.members(piece.start, piece.outputs)
            _try_float32(Cure(whole, maker, cases, scratch, say), owner, args, likely=list(map(name_of, members)))
    return 0


def _owner(target: Target) -> Target:
    """The engine as its folder's configuration has it, if that is at hand."""
    with contextlib.suppress(ConfigError):
        return next((other for other in discover([target.folder]) if other.engine == target.engine), target)
    return target


def _as_it_was_built(target: Target, owner: Target, bundle: Bundle) -> Target:
    """With the owner's settings for the builder and its samples, but none of its code."""
    build = replace(owner.settings.build, command=())
    are_readable = owner.settings.preprocess == target.settings.preprocess and not owner.settings.metrics
    samples = target.settings.samples or (owner.settings.samples if are_readable else ())
    settings = replace(target.settings, precision=bundle.precision, build=build, samples=samples)
    return replace(target, settings=settings, config=owner.config, table=owner.table)


def _maker(whole: Session, args: argparse.Namespace, **changes: Any) -> Maker:
    target, worker = whole.target.with_settings(**changes), whole.worker
    old = OldEngine(target, Path("golden"), worker)
    if args.source and target.is_candidate:
        target = replace(target, engine=args.source)
    elif args.source:
        target = target.with_settings(build_from=str(args.source))
    command = None
    try:
        command = None if target.is_candidate else trtexec.command_of(target)
    except (ConfigError, LoadError) as error:  # The bundle has the precision, which is enough for most faults.
        say(f"Building without trtexec's flags. {error}")
    return Maker(target, recipe_for(target, command, old), old, worker, args.modelopt_python)


def _no_piece(locator: Locator, source: Path, bundle: Path) -> int:
    if locator.unbuilt:
        raise ConfigError(
            f"{bundle}: the reference cannot judge its calls, so there is no wrong node to find. "
            "The bundle's README.txt says why, and what to set."
        )
    say(
        f"A rebuild of {nearby(source)} does not show the failure, so it lies in that one plan: it was built "
        "from another file, with other flags or by another TensorRT, or got other kernels. "
        "If it came from another ONNX file, pass that as --source."
    )
    return 1


def _try_float32(
    cure: Cure, owner: Target, args: argparse.Namespace, *, needed: Sequence[str] = (), likely: Sequence[str] = ()
) -> None:
    try:
        names = cure.search(needed, likely)
    except TrtcheckError as error:
        say(f"Whether float32 cures it could not be tried: {error}")
        names = list(needed) or None
    else:
        if names is None:
            advice = " If such an input cannot occur, give the inputs' real `range`." if needed else ""
            say(f"Keeping nodes in float32 does not cure it.{advice}")
        elif names or not cure.maker.recipe.source.half:
            kept = f"With {counted(len(names), 'node')} in float32" if names else "Converted by Model Optimizer"
            say("", f"{kept}, the bundle's calls pass, and so do {counted(len(cure.others), 'other case')}.")
            _list([cut.label(node) for node in cure.nodes if name_of(node) in names])
    if names or (names == [] and not cure.maker.recipe.source.half):
        say(*how_to_apply(names, owner, cure.maker, args.modelopt_python))


def _list(labels: Sequence[str]) -> None:
    """A fault may lie at either end."""
    half = _LISTED // 2
    for label in (
        labels if len(labels) <= _LISTED else (*labels[:half], f"... {len(labels) - _LISTED} more", *labels[-half:])
    ):
        say(f"  {label}")


def _explain(piece: FailingPiece, cutter: Cutter, locator: Locator) -> None:
    members = cutter.members(piece.start, piece.outputs)
    lacking = [node for node in members if not cutter.has_counterpart(node)]
    say(
        "",
        f"The smallest piece found to fail, in {counted(locator.builds, 'build')}, "
        f"has {len(members)} of {counted(len(cutter.nodes), 'node')}:",
    )
    _list([cut.label(node) + (" (not in the engine's ONNX file)" if node in lacking else "") for node in members])
    if lacking:
        say("The engine's ONNX file differs from the reference there, so it cannot be cut further.")
    elif len(members) > 1:
        say(
            "Cutting further hides the fault: it needs these nodes together, "
            "as one in a fusion or in a choice of kernel does."
        )
    folder = piece.session.target.folder
    if cutter.has_another_source:
        for line in itertools.islice(
            differences(*(models.read(folder / name) for name in (REFERENCE, SOURCE))), _LISTED
        ):
            say(line)
    if locator.unbuilt:
        say(f"{counted(locator.unbuilt, 'piece')} could not be built or judged, so a smaller one may fail too.")


def _keep(piece: FailingPiece, out: Path, seed: int) -> None:
    """Move the piece out of the scratch folder, and give it a bundle that points at its new place."""
    old = piece.session.target
    assert old.reference
    folder = ListedFolder(out)
    folder.write({path.name: path for path in old.folder.iterdir()})
    settings = replace(
        old.settings, build_from=old.settings.build_from and str(out / Path(old.settings.build_from).name)
    )
    target = replace(
        old, engine=out / old.engine.name, reference=out / old.reference.name, folder=out, settings=settings
    )
    session, options = Session(target, piece.session.worker), Options(seed, folders=writes.Folders(failures=out))
    run = CheckRun(session, Piece(), piece.calls[-1].case.profile, options)
    # The bundle wants outputs that are wrong, and a failure may take a few tries to show.
    calls = try_again(session, session.replay, [call.case for call in piece.calls], TRIES)
    say(f"It is in {nearby(out / old.reference.name)}.", "")
    say(str(run.report(Failure(calls if has_failed(calls) else piece.calls))))
    for entry in run.writes:
        folder.write({f"{entry['name']}/{name}": data for name, data in entry["files"].items()})
