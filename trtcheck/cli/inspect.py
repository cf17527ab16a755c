"""trtcheck inspect"""

import argparse
from pathlib import Path

from trtcheck.cli import common
from trtcheck.cli.common import say, show
from trtcheck.config.settings import Target
from trtcheck.core import TrtcheckError, nearby
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="an engine, an ONNX file or a folder of engines")
    common.add_config(parser)
    common.add_loading(parser)


def run(args: argparse.Namespace) -> int:
    failed = False
    with Worker(args.timeout) as worker:
        for target in common.targets(args.path, args):
            say(f"{target.name}: {nearby(target.engine)}")
            try:
                _describe(common.with_loading(target, args), worker)
            except TrtcheckError as error:
                failed = True
                show(f"  {error}")
    return int(failed)


def _describe(target: Target, worker: Worker) -> None:
    session = Session(target, worker)
    description = session.description
    target = session.settle()
    say(
        f"  runtime    {description.runtime}",
        f"  reference  {nearby(target.reference) if target.reference else target.no_reference}",
    )
    if target.is_guess:
        say(f"             {target.guess_note}")
    for side, specs in (("input", description.signature.inputs), ("output", description.signature.outputs)):
        for name, spec in specs.items():
            say(f"  {side:<10} {name} {spec}{', a shape tensor' if spec.is_shape else ''}")
    for profile in description.profiles:
        say(f"  profile {profile.index}", *(f"    {name} {bounds}" for name, bounds in profile.bounds.items()))
        setup = session.setup(profile.index)
        say(*(f"    inferred: {line}" for line in setup.space.describe()))
        refusals = (f"its {which} cannot run: {why}" for which, why in setup.refusals.items())
        for line in (*(setup.why_unusable or refusals), *setup.notes, *setup.not_checked):
            say(f"    {line}")
    say(f"  precision  {session.pairing.precision}")
