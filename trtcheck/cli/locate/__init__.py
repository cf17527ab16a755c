"""trtcheck locate"""

import argparse
import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtcheck.building.old import OldEngine
from trtcheck.building.recipe import Recipe
from trtcheck.checks.run import CheckRun, Options
from trtcheck.cli.common import add_modelopt, say
from trtcheck.cli.locate.correspondence import differences
from trtcheck.cli.locate.cure import Cure, how_to_apply
from trtcheck.cli.locate.pieces import REFERENCE, SOURCE, FailingPiece, Locator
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


def _subject(bundle: Bundle, args: argparse.Namespace) -> Target:
    target = target_of(bundle, args)
    if not (target.reference and target.onnx):
        raise ConfigError(f"{args.bundle}: there is no graph to cut. Pass --reference FILE.")
    if not check_of(bundle, args.bundle).plain_calls:
        raise ConfigError(
            f"{args.bundle}: a {bundle.check} failure is not one of plain calls, which is all that locate replays."
        )
    return target


def run(args: argparse.Namespace) -> int:
    bundle = bundles.read(args.bundle)
    target = _subject(bundle, args)
    # A piece's inputs come from the bundle's, and must stay out of a report if those do.
    private = absolute(".trtcheck/located")
    out = args.out or (private / args.bundle.name if bundle.names_samples else args.bundle / bundles.LOCATED)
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
            cure = Cure(whole, _recipe(whole.target.with_settings(precision="fp16"), worker, args), cases, scratch)
            if overflow := cure.overflow():
                say(
                    f"The first tensor to leave float16's range is {overflow.tensor!r}: it reaches "
                    f"{overflow.peak:.3g}, and float16 ends at 65504.",
                    f"It comes from {cut.label(overflow.node)}.",
                )
                _try_float32(cure, owner, needed=overflow.nodes)
                return 0
        recipe = _recipe(whole.target, worker, args)
        may_be_cured = may_be_precision and bundle.precision in HALVES
        if may_be_cured and kinds == {"coarse"}:
            say(f"No node is wrong: {bundle.precision.upper()} is too coarse for some of them.")
            _try_float32(Cure(whole, recipe, cases, scratch), owner)
            return 0
        locator = Locator(whole, recipe, cases, scratch)
        piece = locator.locate()
        if not piece and locator.unbuilt:
            raise ConfigError(
                f"{args.bundle}: the reference cannot judge its calls, so there is no wrong node to find. "
                "The bundle's README.txt says why, and what to set."
            )
        if not piece:
            say(
                f"A rebuild of {nearby(recipe.source.path)} does not show the failure, so it lies in that one plan: "
                "it was built from another file, with other flags or by another TensorRT, or got other kernels. "
                "If it came from another ONNX file, pass that as --source."
            )
            return 1
        _explain(piece, locator)
        _keep(piece, out, bundle.seed)
        if out.parent == private:
            Folder(private.parent).hide_from_git()
        if may_be_cured:
            say("")
            _try_float32(Cure(whole, recipe, cases, scratch), owner, likely=list(map(name_of, piece.nodes)))
    return 0


def _owner(target: Target) -> Target:
    """Gives the engine as its folder's configuration has it, if that is at hand."""
    with contextlib.suppress(ConfigError):
        return next((other for other in discover([target.folder]) if other.engine == target.engine), target)
    return target


def _as_it_was_built(target: Target, owner: Target, bundle: Bundle) -> Target:
    """Gives it the owner's settings for the builder and its samples, but none of its code."""
    target = target.with_settings(precision=bundle.precision, build=replace(owner.settings.build, command=()))
    are_readable = owner.settings.preprocess == target.settings.preprocess and not owner.settings.metrics
    if are_readable and not target.settings.samples:
        target = target.with_settings(samples=owner.settings.samples)
    return replace(target, config=owner.config, table=owner.table)


def _recipe(target: Target, worker: Worker, args: argparse.Namespace) -> Recipe:
    old = OldEngine(target, Path("golden"), worker)
    command = None
    if target.is_candidate:
        target = replace(target, engine=args.source or target.engine)
    else:
        if args.source:
            target = target.with_settings(build_from=str(args.source))
        try:
            command = trtexec.command_of(target)
        except (ConfigError, LoadError) as error:  # The bundle has the precision, which is enough for most faults.
            say(f"Building without trtexec's flags. {error}")
    return Recipe(target, command or trtexec.Command(), old, args.modelopt_python)


def _try_float32(cure: Cure, owner: Target, *, needed: Sequence[str] = (), likely: Sequence[str] = ()) -> None:
    try:
        names = cure.search(needed, likely)
    except TrtcheckError as error:
        say(f"Whether float32 cures it could not be tried: {error}")
        if needed:
            say(*how_to_apply(needed, owner, cure.recipe))
        return
    if names is None:
        advice = " If such an input cannot occur, give the inputs' real `range`." if needed else ""
        say(f"Keeping nodes in float32 does not cure it.{advice}")
    elif names or not cure.recipe.source.half:
        kept = f"With {counted(len(names), 'node')} in float32" if names else "Converted by Model Optimizer"
        say("", f"{kept}, the bundle's calls pass, and so do {counted(len(cure.others), 'other case')}.")
        _list([cut.label(node) for node in cure.nodes if name_of(node) in names])
        say(*how_to_apply(names, owner, cure.recipe))


def _list(labels: list[str]) -> None:
    """A long list loses its middle, since a fault may lie at either end."""
    if len(labels) > _LISTED:
        labels[_LISTED // 2 : -_LISTED // 2] = [f"... {len(labels) - _LISTED} more"]
    for label in labels:
        say(f"  {label}")


def _explain(piece: FailingPiece, locator: Locator) -> None:
    lacking = [node for node in piece.nodes if not locator.has_counterpart(node)]
    say(
        "",
        f"The smallest piece found to fail, in {counted(locator.builds, 'build')}, "
        f"has {len(piece.nodes)} of {counted(len(locator.nodes), 'node')}:",
    )
    _list([cut.label(node) + (" (not in the engine's ONNX file)" if node in lacking else "") for node in piece.nodes])
    if lacking:
        say("The engine's ONNX file differs from the reference there, so it cannot be cut further.")
    elif len(piece.nodes) > 1:
        say(
            "Cutting further hides the fault: it needs these nodes together, "
            "as one in a fusion or in a choice of kernel does."
        )
    if locator.has_another_source:
        folder = piece.session.target.folder
        lines = differences(models.read(folder / REFERENCE), models.read(folder / SOURCE))
        for line in itertools.islice(lines, _LISTED):
            say(line)
    if locator.unbuilt:
        say(f"{counted(locator.unbuilt, 'piece')} could not be built or judged, so a smaller one may fail too.")


def _keep(piece: FailingPiece, out: Path, seed: int) -> None:
    """Copies the piece out of the scratch folder, and gives it a bundle that points at its new place."""
    old = piece.session.target
    folder = ListedFolder(out)
    folder.write({path.name: path for path in old.folder.iterdir()})
    target = replace(old, engine=out / old.engine.name, reference=out / REFERENCE, folder=out)
    if old.settings.build_from:
        target = target.with_settings(build_from=str(out / SOURCE))
    session = Session(target, piece.session.worker)
    run = CheckRun(session, Piece(), piece.calls[-1].case.profile, Options(seed, folders=writes.Folders(failures=out)))
    # The bundle wants outputs that are wrong, and a failure may take a few tries to show.
    calls = try_again(session, session.replay, [call.case for call in piece.calls], TRIES)
    say(
        f"The piece is in {nearby(out)}: {REFERENCE} is the reference's, and {SOURCE} the engine's.",
        "",
        str(run.report(Failure(calls if has_failed(calls) else piece.calls))),
    )
    for entry in run.writes:
        folder.write({f"{entry['name']}/{name}": data for name, data in entry["files"].items()})
