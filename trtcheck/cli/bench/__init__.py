"""trtcheck bench, and its timing of one engine. `two` has the comparison of two."""

import argparse
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from trtcheck.cases import corners
from trtcheck.cases.space import spell
from trtcheck.cli import common
from trtcheck.cli.bench import two
from trtcheck.cli.common import say
from trtcheck.config.settings import Target
from trtcheck.core import Call, Case, ConfigError, Layer, RunError, Shape, show_shape, size, tightest
from trtcheck.core.specs import pick_profile
from trtcheck.report.terminal import table
from trtcheck.session.measuring import Effort
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import benches

_FIGURES = ("median", "mean", "min", "max", "p99", "enqueue")
_LONGEST_NAME = 70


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
        return two.run(targets[0], session, cases, args) if args.new else _time_one(session, cases, args)


def _target(path: Path, args: argparse.Namespace) -> Target:
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Pass one engine, or run `pytest --engine-dir=DIR -k timing`.")
    (target,) = common.targets(path, args)
    return common.with_loading(target, args)


def cases_for(session: Session, shapes: dict[str, Shape], index: int | None) -> list[Case]:
    profiles = session.description.profiles
    if index is not None:
        profiles = (pick_profile(profiles, index),)
    if why := session.setup(profiles[0].index).why_unusable:
        raise RunError("no valid input can be generated", *why)
    if not shapes:
        return [case for profile in profiles for case in corners.bounds(session.space(profile.index), 0)]
    space = session.space(tightest(profiles, shapes).index)
    wanted = {dim: length for name in shapes for dim, length in zip(space.feeds[name].sizes, shapes[name], strict=True)}
    sizes = space.corner("opt", **{dim.name: wanted[dim.name] for dim in space.free if dim.name in wanted})
    for name, shape in shapes.items():
        if spell(space.feeds[name].sizes, space.resolve(sizes)) != shape:
            rules = "; ".join(map(str, space.dims.values()))
            raise ConfigError(f"{name} cannot be {show_shape(shape)} here. Valid sizes: {rules}.")
    return [space.case(sizes, 0, "given")]


def _time_one(session: Session, cases: Sequence[Case], args: argparse.Namespace) -> int:
    target = session.target
    description = session.description
    methods = {None: ("queued", "graph"), True: ("graph",), False: ("queued",)}[args.cuda_graph]
    effort = Effort(args.warm_up, args.iterations, methods, by_layer=args.layers)
    specs = {**description.signature.inputs, **description.signature.outputs}
    remarks = [session.other_work()]
    rows = []
    entries = []
    by_layer = []
    for case in cases:
        found = session.measure(case, effort)
        if isinstance(found, Call):
            findings = found.verdict.findings
            reason = f"{findings[0].headline}: {findings[0].summary}" if findings else found.verdict.reason
            raise RunError(f"{target.engine}: {case.label} cannot be timed: {reason}")
        if not found.timings:
            raise RunError(f"{target.engine}: cannot be captured: {found.not_captured} Leave out --cuda-graph.")
        title = f"p{case.profile} {case.label}"
        for timing in found.timings:
            entry = benches.BenchTiming(
                **vars(timing),
                mean=statistics.fmean(timing.samples),
                min=min(timing.samples),
                max=max(timing.samples),
                device_memory_bytes=description.device_memory[case.profile],
                tensors={name: benches.BenchTensor(shape, specs[name].dtype) for name, shape in found.shapes.items()},
                layers=found.layers if timing is found.timings[0] else (),
            )
            entries.append(entry)
            rows.append([title, entry.call, entry.method, *(f"{getattr(entry, name):.4f}" for name in _FIGURES)])
        remarks += [found.throttling, found.not_captured and f"no CUDA graph: {found.not_captured}"]
        remarks.append(found.float32_remark)
        if found.layers:
            by_layer += ["", f"{title}, by the profiler:", *_layer_table(found.layers, case.label)]
        elif args.layers:
            remarks.append("it reports no layers")
    engine_bytes = target.engine.stat().st_size
    say(
        f"{target.name}, {size(engine_bytes)}, on {description.runtime}. Times in ms.",
        *table(["case", "inputs", "method", *_FIGURES], rows).splitlines(),
        *by_layer,
        *(f"Note: {remark}" for remark in dict.fromkeys(remarks) if remark),
    )
    if args.json:
        args.json(
            benches.FORMAT.encode(benches.Bench(target.name, dict(description.environment), engine_bytes, entries))
        )
    return 0


def _layer_table(layers: Sequence[Layer], corner: str) -> list[str]:
    total = sum(layer.milliseconds[corner] for layer in layers) or 1.0
    rows = []
    for layer in layers:
        ms = layer.milliseconds[corner]
        name = layer.name[:_LONGEST_NAME]
        rows.append([f"{ms:.4f}", f"{ms / total:.1%}", layer.precision or "-", layer.block or "-", name])
    return table(["ms", "share", "precision", "block", "layer"], rows).splitlines()
