"""trtcheck locate"""

import argparse
import functools
import itertools
from dataclasses import replace
from pathlib import Path

from trtcheck.building import making
from trtcheck.building.recipe import Recipe, recipe_of
from trtcheck.checks.run import CheckRun, Options
from trtcheck.cli.common import add_source, say
from trtcheck.cli.layers import look
from trtcheck.cli.locate import changes
from trtcheck.cli.locate.cure import Cure, other_cases
from trtcheck.cli.locate.differences import differences
from trtcheck.cli.locate.overflow import first_overflow
from trtcheck.cli.locate.pieces import REFERENCE, SOURCE, FailingPiece, Locator
from trtcheck.cli.replay import TRIES, Piece, add_bundle, as_it_was_built, check_of
from trtcheck.config.discover import absolute
from trtcheck.config.settings import Target
from trtcheck.core import ConfigError, TrtcheckError, counted, nearby, sizes_of
from trtcheck.core.files import temporary_folder
from trtcheck.core.precision import DEFAULT
from trtcheck.failures.failure import Failure
from trtcheck.failures.replaying import cases_of
from trtcheck.failures.tries import has_failed, try_again
from trtcheck.graph import cut
from trtcheck.graph import model as models
from trtcheck.graph.values import name_of
from trtcheck.layers import OF_VALUES, Survey
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import bundles, writes
from trtcheck.store.bundles import Bundle
from trtcheck.store.folder import Folder, ListedFolder
from trtcheck.store.storage import is_occupied

_LISTED = 12
_PRIVATE = ".trtcheck/located"


def arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle(parser)
    parser.add_argument("--out", type=absolute, metavar="DIR", help="default: located/ in the bundle")
    add_source(parser)


def run(args: argparse.Namespace) -> int:
    bundle = bundles.read(args.bundle)
    target, owner = as_it_was_built(bundle, args)
    if not (target.reference and target.onnx):
        raise ConfigError(f"{args.bundle}: there is no graph to cut. Pass --reference FILE.")
    if not check_of(bundle, args.bundle).plain_calls:
        raise ConfigError(
            f"{args.bundle}: a {bundle.check} failure is not one of plain calls, which is all that locate replays."
        )
    kinds = {finding.kind for call in bundle.calls for finding in call.findings}
    # A piece's inputs come from the bundle's, and must stay out of a report if those do.
    out = args.out or (absolute(_PRIVATE) / args.bundle.name if bundle.names_samples else args.bundle / bundles.LOCATED)
    if is_occupied(out):
        raise ConfigError(f"{out} is not an empty folder. Delete it, or pass another as --out.")
    with Worker(args.timeout) as worker, temporary_folder() as scratch:
        search = _Search(Session(target, worker), owner, bundle, args, scratch)
        # Where nothing has told the precision, a result that is not finite is a sign of FP16.
        has_fp16 = "fp16" in search.whole.pairing.precision.shown.precisions
        may_overflow = has_fp16 or (bundle.precision == DEFAULT and "value" not in kinds)
        if may_overflow and len(bundle.calls) == 1 and kinds <= {*OF_VALUES, "unchecked"} and search.overflow():
            return 0
        if kinds <= {"unchecked", "unjudged"}:
            raise ConfigError(
                f"{args.bundle}: the reference cannot judge its calls, so there is no wrong node to find. "
                "The bundle's README.txt says why, and what to set."
            )
        return int(not search.fault(kinds, out))


class _Search:
    def __init__(self, whole: Session, owner: Target, bundle: Bundle, args: argparse.Namespace, scratch: Path) -> None:
        self.whole = whole
        self._owner = owner
        self._bundle = bundle
        self._args = args
        self._scratch = scratch
        self._cases_of = functools.partial(cases_of, folder=args.bundle, bundle=bundle)
        self._cases = self._cases_of(whole)
        for profile in whole.description.profiles:
            whole.setup(profile.index)

    def overflow(self) -> bool:
        """Tells whether the model leaves float16's range on the failing call. If so, that is the whole story."""
        half = Session(self.whole.target.with_settings(precision="fp16"), self.whole.worker)
        recipe = self._recipe(half if self._bundle.precision == DEFAULT else self.whole)
        others = other_cases(self.whole, self._cases[-1].profile)
        if not (found := first_overflow(self.whole, recipe.source.path, self._cases, others)):
            return False
        say(
            f"The first tensor to leave float16's range is {found.tensor!r}: it reaches "
            f"{found.peak:.3g}, and float16 ends at 65504.",
            f"It comes from {cut.label(found.node)}.",
        )
        cure = self._cure(recipe)
        options = list(changes.in_float32(recipe, changes.Place(recipe, found.tensor, found.nodes), widening=True))
        if not cure.search(options):
            say("If such an input cannot occur, give the inputs' real `range`.")
            if cure.untried == options:
                say("", "The likeliest is the first.", *cure.how_to_apply(options[0]))
        return True

    def fault(self, kinds: set[str], out: Path) -> bool:
        """Finds the place, and then a way out. Tells whether a rebuild shows the failure at all."""
        recipe = self._recipe(self.whole)
        typed = making.converted(recipe, self._scratch)
        # A crash would end the twin too, and earlier calls leave their traces in no one layer.
        survey = self._survey(typed) if len(self._cases) == 1 and kinds <= OF_VALUES else Survey()
        wrong = survey.first_wrong
        is_half = bool(recipe.precision.half)
        if (is_half and survey.is_right) or (kinds == {"coarse"} and not wrong):
            rise = survey.steepest_rise
            where = f" The error grows most at {rise!r}." if rise else ""
            say("", f"No node is wrong: {self._bundle.precision.upper()} is too coarse for some of them.{where}")
            if is_half:
                self._cure(recipe).search([*changes.in_float32(recipe, changes.Place(recipe, rise), widening=True)])
            return True

        is_in_the_file = bool(survey.pairs and wrong is survey.comparisons[0])
        pairs = survey.pairs if is_in_the_file or self.whole.target.is_candidate else {}
        locator = Locator(self.whole, typed, self._cases, self._scratch, pairs)
        say("")
        piece = locator.cut_out(wrong.wrong[0]) if wrong else locator.bisect()
        if piece:
            _explain(piece, locator, is_in_the_file=bool(pairs))
            _keep(piece, out, self._bundle.seed)
        elif wrong:
            say("Cut out of the graph, that layer does not fail.")
        else:
            say(
                f"A rebuild of {nearby(recipe.source.path)} does not show the failure, so it lies in that one plan: "
                "it was built from another file, with other flags or by another TensorRT, or got other kernels. "
                "If it came from another ONNX file, pass that as --source."
            )
            return False

        if wrong:  # A fault of one fusion comes again in each like block.
            tensor = wrong.wrong[0].tensor
            nodes = [node for layer in wrong.wrong for node in layer.nodes]
            place = changes.Place(recipe, pairs.get(tensor, tensor), nodes)
        elif piece:
            place = changes.Place(
                recipe, pairs.get(piece.outputs[-1], piece.outputs[-1]), list(map(name_of, piece.nodes))
            )
        options = (
            list(changes.in_float32(recipe, place, widening=not wrong and len(self._cases) == 1)) if is_half else []
        )
        if is_in_the_file:
            say("", f"The fault is in {nearby(recipe.source.path)}, and not in TensorRT. Export or convert it again.")
        elif not self.whole.target.is_candidate:
            options += changes.of_the_builder(recipe, place, specializes=self.whole.description.has_cache)
            last = self._cases[-1]
            failing = sizes_of(self.whole.description.signature, self.whole.inputs(last))
            options += changes.of_the_profile(recipe, self.whole.space(last.profile), failing)
        if options:
            self._cure(recipe).search(options)
        return True

    def _recipe(self, session: Session) -> Recipe:
        return recipe_of(session, self._args.source, self._args.modelopt_python)

    def _cure(self, recipe: Recipe) -> Cure:
        return Cure(self.whole, recipe, self._owner, self._cases_of, self._scratch)

    def _survey(self, typed: Recipe) -> Survey:
        try:
            return look(self.whole, typed, self._cases)
        except TrtcheckError as error:
            say(f"Its layers cannot be seen, so the graph is cut in halves. {error.summary}")
            return Survey()


def _list(labels: list[str]) -> None:
    """A long list loses its middle, since a fault may lie at either end."""
    if len(labels) > _LISTED:
        labels[_LISTED // 2 : -_LISTED // 2] = [f"... {len(labels) - _LISTED} more"]
    for label in labels:
        say(f"  {label}")


def _explain(piece: FailingPiece, locator: Locator, *, is_in_the_file: bool) -> None:
    say(
        "",
        f"The smallest piece found to fail, in {counted(locator.builds, 'build')}, "
        f"has {len(piece.nodes)} of {counted(len(locator.nodes), 'node')}:",
    )
    _list(list(map(cut.label, piece.nodes)))
    if is_in_the_file:
        folder = piece.session.target.folder
        lines = differences(models.read(folder / REFERENCE), models.read(folder / SOURCE))
        for line in itertools.islice(lines, _LISTED):
            say(line)
    elif len(piece.nodes) > 1 and locator.builds > 2:
        say(
            "Cutting further hides the fault: it needs these nodes together, "
            "as one in a fusion or in a choice of kernel does."
        )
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
    if out.parent == absolute(_PRIVATE):
        Folder(out.parents[1]).hide_from_git()
