"""trtcheck layers"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from trtcheck import layers
from trtcheck.building.making import converted
from trtcheck.building.recipe import Recipe, recipe_of
from trtcheck.cli import common
from trtcheck.cli.common import say
from trtcheck.cli.replay import add_bundle_options, as_it_was_built
from trtcheck.core import Case, ConfigError, absolute, nearby
from trtcheck.core.files import temporary_folder
from trtcheck.failures.replaying import cases_of
from trtcheck.report import layers as shown
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import bundles


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=absolute, metavar="ENGINE", help="an engine, a candidate, a folder or a bundle")
    parser.add_argument("--all", action="store_true", help="list every layer with its nodes")
    common.add_config(parser)
    add_bundle_options(parser)
    common.add_source(parser)


def run(args: argparse.Namespace) -> int:
    bundle = bundles.read(args.bundle) if (args.bundle / bundles.MANIFEST).is_file() else None
    if bundle:
        targets = [as_it_was_built(bundle, args)[0]]
    else:
        targets = [common.with_loading(target, args) for target in common.targets(args.bundle, args)]
    is_right = True
    with Worker(args.timeout) as worker:
        for target in targets:
            if args.reference:
                target = replace(target, reference=args.reference)
            if target.engine == target.reference and not args.source:
                raise ConfigError(
                    f"{nearby(target.engine)} would be its own reference. Pass the original as --reference."
                )
            session = Session(target, worker)
            if not session.settle().onnx and not (args.source or target.settings.build_from):
                raise ConfigError(f"{nearby(target.engine)} has no ONNX file. Set `onnx` under {target.where()}.")
            with temporary_folder() as scratch:
                recipe = converted(recipe_of(session, args.source, args.modelopt_python), scratch)
                if bundle:
                    histories = [cases_of(session, args.bundle, bundle)]
                else:
                    histories = [
                        [layers.telling_call(session, profile.index).case] for profile in session.description.profiles
                    ]
                for cases in histories:
                    is_right &= look(session, recipe, cases, every=args.all).is_right
    return int(not is_right)


def look(session: Session, recipe: Recipe, cases: Sequence[Case], *, every: bool = False) -> layers.Survey:
    say(f"{nearby(session.target.engine)}, profile {cases[-1].profile}", *recipe.notes)
    survey = layers.survey(session, recipe, cases, lambda text: say(f"  {text}"))
    if survey.twin:
        say("", survey.twin)
    for comparison in survey.comparisons:
        say("", *shown.lines(comparison, every=every))
    return survey
