"""trtcheck bench"""

import argparse
import re
from pathlib import Path

from trtcheck.cases import corners
from trtcheck.cases.space import spell
from trtcheck.cli import common
from trtcheck.cli.bench import one, two
from trtcheck.config.discover import targets_at
from trtcheck.config.settings import Target
from trtcheck.core import Case, ConfigError, RunError, Shape, show_shape, tightest
from trtcheck.core.specs import pick_profile
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import benches


def _shape(text: str) -> tuple[str, Shape]:
    if not (match := re.fullmatch(r"(.+)[=:](\d+(?:[x,]\d+)*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} does not look like input=1x3x224x224")
    return match[1], tuple(map(int, re.split("[x,]", match[2])))


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engine", type=Path, metavar="ENGINE", help="of two, the old one")
    parser.add_argument("new", type=Path, nargs="?", metavar="NEW", help="time the two in turns, and compare")
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="repeatable; default: each profile's min, opt and max",
    )
    parser.add_argument("--profile", type=int, metavar="N", help="default: every profile, or the tightest for --shape")
    parser.add_argument(
        "--warm-up", type=common.positive(float), default=200, metavar="MS", help="the shortest warm-up (default: 200)"
    )
    parser.add_argument(
        "--iterations", type=common.positive(int), metavar="N", help="of one engine; default: 100, fewer if it is slow"
    )
    parser.add_argument(
        "--cuda-graph", action=argparse.BooleanOptionalAction, help="only by graph replay, or never; default: both ways"
    )
    parser.add_argument("--layers", action="store_true", help="show the time of each layer, or of two, what got slower")
    parser.add_argument(
        "--old-python", type=common.program, metavar="PATH", help="the Python whose TensorRT runs the old engine"
    )
    parser.add_argument(
        "--threshold", type=common.positive(float), help="of two, the least slowdown that counts (default: 0.01)"
    )
    parser.add_argument(
        "--json", type=common.output(benches.is_ours), metavar="FILE", help="write the results here too"
    )
    common.add_config(parser)
    common.add_loading(parser)


def run(args: argparse.Namespace) -> int:
    if args.new and args.iterations:
        raise ConfigError("--iterations is for one engine. Two are timed until the verdict is sure, so leave it out.")
    if not args.new and (args.old_python or args.threshold):
        raise ConfigError("--old-python and --threshold are for two engines. Pass both, the old one first.")
    targets = [_target(path, args) for path in (args.engine, args.new) if path]
    with Worker(args.timeout) as worker:
        session = Session(targets[-1], worker)
        session.settle(observe=False)
        cases = cases_for(session, dict(args.shape), args.profile)
        return two.run(targets[0], session, cases, args) if args.new else one.run(session, cases, args)


def _target(path: Path, args: argparse.Namespace) -> Target:
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Pass one engine, or run `pytest --engine-dir=DIR -k timing`.")
    (target,) = targets_at(path, args.config, untrusted=args.untrusted)
    common.name_code([target])
    return common.with_loading(target, args)


def cases_for(session: Session, shapes: dict[str, Shape], index: int | None) -> list[Case]:
    profiles = session.description.profiles if index is None else (pick_profile(session.description.profiles, index),)
    if why := session.setup(profiles[0].index).why_unusable:
        raise RunError("no valid input can be generated", *why)
    if not shapes:
        return [case for profile in profiles for case in corners.bounds(session.space(profile.index), 0)]
    space = session.space(tightest(profiles, shapes).index)
    pairs = (zip(space.feeds[name].sizes, shape, strict=True) for name, shape in shapes.items())
    wanted = {dim: length for pair in pairs for dim, length in pair if isinstance(dim, str)}
    sizes = space.corner("opt", **{dim.name: wanted[dim.name] for dim in space.free if dim.name in wanted})
    for name, shape in shapes.items():
        if spell(space.feeds[name].sizes, space.resolve(sizes)) != shape:
            rules = "; ".join(map(str, space.dims.values()))
            raise ConfigError(f"{name} cannot be {show_shape(shape)} here. Valid sizes: {rules}.")
    return [space.case(sizes, 0, "given")]
