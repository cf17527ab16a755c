"""trtcheck locate"""

import argparse
import functools
from pathlib import Path

from trtcheck.building import making
from trtcheck.building.recipe import Recipe, recipe_of
from trtcheck.cli.common import add_source, say
from trtcheck.cli.layers import look
from trtcheck.cli.locate.cure import Cure, Place, of_the_profile
from trtcheck.cli.locate.overflow import first_overflow
from trtcheck.cli.locate.pieces import PRIVATE, Locator
from trtcheck.cli.replay import add_bundle, as_it_was_built, check_of
from trtcheck.core import Case, ConfigError, TrtcheckError, absolute
from trtcheck.core.files import temporary_folder
from trtcheck.core.precision import DEFAULT
from trtcheck.failures.replaying import cases_of
from trtcheck.graph.values import name_of
from trtcheck.layers import OF_VALUES, Survey
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import bundles
from trtcheck.store.storage import is_occupied


def arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle(parser)
    parser.add_argument("--out", type=absolute, metavar="DIR", help="default: located/ in the bundle")
    add_source(parser)


def run(args: argparse.Namespace) -> int:
    folder = args.bundle
    bundle = bundles.read(folder)
    target, owner = as_it_was_built(bundle, args)
    if not (target.reference and target.onnx):
        raise ConfigError(f"{folder}: there is no graph to cut. Pass --reference FILE.")
    if not check_of(bundle, folder).plain_calls:
        raise ConfigError(
            f"{folder}: a {bundle.check} failure is not one of plain calls, which is all that locate replays."
        )
    kinds = {finding.kind for call in bundle.calls for finding in call.findings}
    # A piece's inputs come from the bundle's, and must stay out of a report if those do.
    out = args.out or (absolute(PRIVATE) / folder.name if bundle.names_samples else folder / bundles.LOCATED)
    if is_occupied(out):
        raise ConfigError(f"{out} is not an empty folder. Delete it, or pass another as --out.")
    with Worker(args.timeout) as worker, temporary_folder() as scratch:
        whole = Session(target, worker)
        cure = Cure(whole, owner, functools.partial(cases_of, folder=folder, bundle=bundle), scratch)
        # Where nothing has told the precision, a result that is not finite is a sign of FP16.
        is_untold = bundle.precision == DEFAULT
        may_overflow = "fp16" in whole.pairing.precision.shown.precisions or (is_untold and "value" not in kinds)
        if may_overflow and len(bundle.calls) == 1 and kinds <= {*OF_VALUES, "unchecked"}:
            half = Session(whole.target.with_settings(precision="fp16"), worker) if is_untold else whole
            if _overflow(cure, recipe_of(half, args.source, args.modelopt_python)):
                return 0
        if kinds <= {"unchecked", "unjudged"}:
            raise ConfigError(
                f"{folder}: the reference cannot judge its calls, so there is no wrong node to find. "
                "The bundle's README.txt says why, and what to set."
            )
        return _fault(cure, recipe_of(whole, args.source, args.modelopt_python), bundle, kinds, out)


def _survey(whole: Session, typed: Recipe, cases: list[Case]) -> Survey:
    try:
        return look(whole, typed, cases)
    except TrtcheckError as error:
        say(f"Its layers cannot be seen, so the graph is cut in halves. {error.summary}")
        return Survey()


def _overflow(cure: Cure, recipe: Recipe) -> bool:
    """Tells whether the model leaves float16's range on the failing call. If so, that is the whole story."""
    if place := first_overflow(cure.whole, recipe, *cure.cases_of(cure.whole)):
        changes = place.in_float32(widening=True)
        if not cure.search(recipe, changes):
            say("If such an input cannot occur, give the inputs' real `range`.")
            if cure.untried == len(changes):
                say("", "The likeliest is the first.")
                cure.say_how_to_apply(recipe, changes[0])
    return bool(place)


def _fault(cure: Cure, recipe: Recipe, bundle: bundles.Bundle, kinds: set[str], out: Path) -> int:
    """Finds the place, and then a way out. The exit code tells whether a rebuild shows the failure at all."""
    whole = cure.whole
    cases = cure.cases_of(whole)
    typed = making.converted(recipe, cure.scratch)
    # A crash would end the twin too, and earlier calls leave their traces in no one layer.
    survey = _survey(whole, typed, cases) if len(cases) == 1 and kinds <= OF_VALUES else Survey()
    wrong = survey.first_wrong
    is_half = recipe.precision.half
    if (is_half and survey.is_right) or (kinds == {"coarse"} and not wrong):
        rise = survey.steepest_rise
        where = f" The error grows most at {rise!r}." if rise else ""
        say("", f"No node is wrong: {bundle.precision.upper()} is too coarse for some of them.{where}")
        if is_half:
            cure.search(recipe, Place(recipe, rise).in_float32(widening=True))
        return 0

    is_in_the_file = survey.pairs and wrong is survey.comparisons[0]
    pairs = survey.pairs if is_in_the_file or whole.target.is_candidate else {}
    locator = Locator(whole, typed, cases, cure.scratch, pairs)
    say("")
    if wrong:
        piece = locator.cut_out(wrong.wrong[0])
        tensor = wrong.wrong[0].tensor
        nodes = [
            node for layer in wrong.wrong for node in layer.nodes
        ]  # A fault of one fusion comes in each like block.
    elif piece := locator.bisect():
        tensor = piece.outputs[-1]
        nodes = list(map(name_of, piece.nodes))
    else:
        say(
            f"A rebuild of {recipe.source} does not show the failure, so it lies in that one plan: "
            "it was built from another file, with other flags or by another TensorRT, or got other kernels. "
            "If it came from another ONNX file, pass that as --source."
        )
        return 1
    if piece:
        locator.explain(piece)
        piece.keep(out, bundle.seed)
    else:
        say("Cut out of the graph, that layer does not fail.")

    place = Place(recipe, pairs.get(tensor, tensor), nodes)
    changes = place.in_float32(widening=not wrong and len(cases) == 1) if is_half else []
    if is_in_the_file:
        say("", f"The fault is in {recipe.source}, and not in TensorRT. Export or convert it again.")
    elif not whole.target.is_candidate:
        changes += place.of_the_builder(specializes=whole.description.has_cache)
        changes += of_the_profile(recipe, whole, cases[-1])
    if changes:
        cure.search(recipe, changes)
    return 0
