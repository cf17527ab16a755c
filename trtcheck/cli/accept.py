"""trtcheck accept"""

import argparse
import os
from pathlib import Path

from trtcheck.checks import registry
from trtcheck.checks.reach import everywhere, measured
from trtcheck.checks.run import CheckRun, Options
from trtcheck.cli import common
from trtcheck.cli.common import say, show
from trtcheck.cli.replay import Piece, check_of
from trtcheck.config import emit
from trtcheck.config.discover import discover
from trtcheck.config.settings import CONFIG_NAME, Target
from trtcheck.core import ConfigError, absolute, nearby, relative
from trtcheck.failures.replaying import cases_of
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import bundles
from trtcheck.store.folder import Folder


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=absolute, metavar="BUNDLE", help="a folder from failures/")
    parser.add_argument("--reason", required=True, metavar="TEXT", help="why it is accepted, such as a bug's number")
    parser.add_argument("--engine-dir", type=absolute, metavar="DIR", help="default: the folder of the failed run")
    common.add_config(parser)
    common.add_timeout(parser)


def run(args: argparse.Namespace) -> int:
    if not args.reason.strip():
        raise ConfigError("--reason is empty. Say why the failure is accepted.")
    emit.encoded([args.reason])
    bundle = bundles.read(args.bundle)
    check = check_of(bundle, args.bundle)
    findings = next((call.findings for call in bundle.calls if call.findings), ())
    if bundle.golden:
        raise ConfigError(
            f"{nearby(args.bundle)} failed against a golden, which has too few cases to measure a reach by. "
            'Accept the bundle of `accuracy`, or write a `known` entry with check = "golden" yourself.'
        )
    if isinstance(check, Piece) or not findings or findings[0].kind == "unchecked":
        raise ConfigError(f"{nearby(args.bundle)} shows no failure of a test that could be known. See its README.txt.")
    target = _engine_of(bundle, args)
    common.name_code([target])
    before = target.settings.known
    # One call can be wrong in several outputs, and each gets an entry.
    wide = [everywhere(check.name, finding, args.reason) for finding in findings]
    with Worker(args.timeout) as worker:
        session = Session(target.with_settings(known=(*before, *wide)), worker)
        session.settle()
        cases = cases_of(session, args.bundle, bundle)
        again = CheckRun(session, check, cases[-1].profile, Options(seed=bundle.seed, checks=registry()))
        entries = measured(again, cases, len(before))

    config = target.config or target.folder / CONFIG_NAME
    if not entries:
        say(f"{nearby(config)} has an entry that covers it already.")
        return 0
    real = Path(os.path.realpath(config))
    text = emit.with_known(real, target.table, entries)
    Folder(real.parent, lambda path: True).write({real.name: text})
    say(f"Added to {nearby(config)}:", "")
    show(emit.known(target.table, entries))
    say(*again.result.notes)
    return 0


def _engine_of(bundle: bundles.Bundle, args: argparse.Namespace) -> Target:
    """Gives the engine as its configuration has it now. A bundle never decides what code runs."""
    folder = args.engine_dir or Path(bundle.engine_folder)
    path = folder / relative(bundle.engine_path, Path(bundle.engine_folder))
    found = [target for target in discover([folder], args.config) if target.engine == absolute(path)]
    if not found:
        raise ConfigError(f"The bundle's engine {nearby(path)} is not here. Pass its folder as --engine-dir.")
    target = min(found, key=lambda target: target.name != bundle.engine)
    if target.code and not (args.config or args.engine_dir):
        raise ConfigError(
            f"{target.where()} runs {', '.join(target.code)}. To let it, name the folder as --engine-dir."
        )
    return target
