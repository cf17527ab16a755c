"""trtcheck bench"""

import argparse
import dataclasses
import re
from pathlib import Path

from trtcheck.commands import common
from trtcheck.commands.bench import one, two
from trtcheck.config.discover import targets_at
from trtcheck.config.settings import Target
from trtcheck.core import Shape
from trtcheck.core.errors import ConfigError
from trtcheck.harness.engine_worker import EngineWorker
from trtcheck.records import bench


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
    parser.add_argument("--json", type=common.output(bench.is_ours), metavar="FILE", help="write the results here too")
    common.add_config(parser)
    common.add_loading(parser)


def run(args: argparse.Namespace) -> int:
    if args.new and args.iterations:
        raise ConfigError("--iterations is for one engine. Two are timed until the verdict is sure, so leave it out.")
    if not args.new and (args.old_python or args.threshold):
        raise ConfigError("--old-python and --threshold are for two engines. Pass both, the old one first.")
    targets = [_target(path, args) for path in (args.engine, args.new) if path]
    with EngineWorker(args.timeout) as worker:
        engine = common.look_at(dataclasses.replace(targets[-1], behaviour=""), worker)  # Its precision is no matter.
        return two.run(targets[0], engine, args) if args.new else one.run(engine, args)


def _target(path: Path, args: argparse.Namespace) -> Target:
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Pass one engine, or run `pytest --engine-dir=DIR -k timing`.")
    (target,) = targets_at(path, args.config, untrusted=args.untrusted)
    common.name_code([target])
    return common.with_loading(target, args)
