"""trtcheck init"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from trtcheck.cases.space import Feed
from trtcheck.checks.rollout.state import suggested
from trtcheck.cli import common
from trtcheck.cli.common import say, show
from trtcheck.config import emit
from trtcheck.config.discover import discover
from trtcheck.config.settings import CONFIG_NAME, DimRule, Settings, Target
from trtcheck.core import ConfigError, TrtcheckError, absolute, nearby, one_line, relative
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store.folder import Folder

_HEAD = """\
## Settings for `pytest --engine-dir`. Paths are relative to this file.
## A line after one # shows what was inferred. To overrule it, remove the # and change the value.

[defaults]
# examples = 50"""


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), metavar="DIR", help="the engine folder")
    common.add_untrusted(parser)


def run(args: argparse.Namespace) -> int:
    folder = absolute(args.folder)
    path = folder / CONFIG_NAME
    if path.exists() or path.is_symlink():
        raise ConfigError(
            f"{path} exists, and is left as it is. Move it away to write a new one, "
            "or run `trtcheck inspect` to see what is inferred."
        )
    # A subfolder's own file goes on describing its engines, so no code that it names is run.
    targets = discover([folder], untrusted=args.untrusted)
    with Worker() as worker:
        lines = [line for target in targets if not target.config for line in _table(target, folder, worker)]
    for config in dict.fromkeys(target.config for target in targets if target.config):
        say(f"The engines of {nearby(config)} are left to that file.")
    Folder(folder).write({CONFIG_NAME: emit.encoded([_HEAD, *lines])})
    say(f"Wrote {nearby(path)}.")
    return 0


def _table(target: Target, folder: Path, worker: Worker) -> Iterator[str]:
    try:
        session = Session(target, worker)
        target = session.settle()
        inferred = list(_inferred(session))
    except TrtcheckError as error:
        show(f"{target.name}: nothing could be inferred. {error}")
        inferred = ["## Nothing could be inferred: run `trtcheck inspect` for the reason."]
    onnx = relative(target.onnx, folder) if target.onnx else None
    yield ""
    yield from emit.table(target.name, Settings(engine=relative(target.engine, folder), onnx=onnx))
    if target.is_guess:
        say(f"{target.name}: its `onnx` is a guess from the names. Check it.")
        yield "## That ONNX file is a guess from the names. Check it."
    if not onnx:
        yield '## No ONNX file was paired with this engine. Name one as onnx = "FILE".'
    yield from inferred


def _inferred(session: Session) -> Iterator[str]:
    space = session.space(0)
    precision = session.pairing.precision
    yield f"# {emit.line(precision.name, 'precision')}  ## {precision.source}"
    yield "## The plan's profiles, for `trtcheck build` once the plan no longer loads."
    yield emit.line([profile.bounds for profile in session.description.profiles], "profiles")
    if pairs := suggested(session.description.signature):
        yield "## By their names, these outputs feed the next call. With `state`, `rollout` checks that."
        yield from (f"# {emit.line(output, 'state', name)}" for name, output in pairs.items())
    for dim in space.dims.values():
        yield f"## {one_line(str(dim))}"
        if dim.formula:
            yield f"# {emit.line(dim.formula, 'dims', dim.name)}"
        elif dim.reason and not dim.only and dim.min % dim.step == 0:
            rule = DimRule(multiple_of=dim.step) if dim.step > 1 else DimRule(min=dim.min, max=dim.max)
            yield f"# {emit.line(rule, 'dims', dim.name)}"
    for feed in space.feeds.values():
        yield f"## {one_line(str(feed))}"
        if keys := _rule_for(feed):
            yield f"# {emit.line(keys, 'inputs', feed.name)}"


def _rule_for(feed: Feed) -> dict[str, object]:
    if feed.kind == "mask":
        if feed.mask.pad < 0:  # It is added to the scores.
            return {"kind": "mask"}
        return {"true_is": "padding" if feed.mask.pad else "keep"}
    if feed.kind == "length":
        return {"length_of": feed.limit} if isinstance(feed.limit, str) else {}
    if feed.area:
        return {}
    if feed.values:
        return {"values": feed.values}
    return {"range": feed.range} if feed.range else {}
