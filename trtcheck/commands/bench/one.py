"""trtcheck bench ENGINE"""

import argparse
import statistics
from collections.abc import Sequence

from trtcheck.commands.bench.cases import cases_for
from trtcheck.commands.common import say
from trtcheck.core import Call, Layer
from trtcheck.core.errors import RunError
from trtcheck.core.text import size
from trtcheck.execution import measure
from trtcheck.harness.run import CheckRun
from trtcheck.records import bench
from trtcheck.records.bench import Bench, BenchTensor, BenchTiming
from trtcheck.report.terminal import table

_LONGEST_NAME = 70


def run(engine: CheckRun, args: argparse.Namespace) -> int:
    target, signature = engine.target, engine.description.signature
    methods = {None: ("queued", "graph"), True: ("graph",), False: ("queued",)}[args.cuda_graph]
    effort = measure.Effort(args.warm_up, args.iterations, methods, by_layer=args.layers)
    specs, remarks = {**signature.inputs, **signature.outputs}, [engine.ask(measure.other_work)]
    rows, entries, by_layer = [], [], []
    for case in cases_for(engine, dict(args.shape), args.profile):
        found = engine.ask(measure.measure, case, effort)
        if isinstance(found, Call):
            findings = found.verdict.findings
            reason = f"{findings[0].headline}: {findings[0].summary}" if findings else found.verdict.reason
            raise RunError(f"{target.engine}: {case.label} cannot be timed: {reason}")
        if not found.timings:
            raise RunError(f"{target.engine}: cannot be captured: {found.not_captured} Leave out --cuda-graph.")
        remarks += [found.throttling, found.not_captured and f"no CUDA graph: {found.not_captured}"]
        memory = engine.ask(measure.device_memory, case.profile)
        tensors = {name: BenchTensor(shape, specs[name].dtype) for name, shape in found.shapes.items()}
        for timing in found.timings:
            entry = BenchTiming(
                **vars(timing),
                mean=statistics.fmean(timing.samples),
                min=min(timing.samples),
                max=max(timing.samples),
                device_memory_bytes=memory,
                tensors=tensors,
                layers=found.layers if timing is found.timings[0] else (),
            )
            entries.append(entry)
            figures = (entry.median, entry.mean, entry.min, entry.max, entry.p99, entry.enqueue)
            rows.append([f"p{case.profile} {case.label}", entry.call, entry.method, *(f"{ms:.4f}" for ms in figures)])
        if found.layers:
            by_layer += ["", f"p{case.profile} {case.label}, by the profiler:", _layer_table(found.layers, case.label)]
        if args.layers:
            remarks.append(engine.ask(measure.unexpected_float32, found.layers))
            remarks += [] if found.layers else ["it reports no layers"]
    engine_bytes = target.engine.stat().st_size
    say(f"{target.name}, {size(engine_bytes)}, on {engine.description.runtime}. Times in ms.")
    say(table(["case", "inputs", "method", "median", "mean", "min", "max", "p99", "enqueue"], rows).rstrip(), *by_layer)
    for remark in dict.fromkeys(filter(None, remarks)):
        say(f"Note: {remark}")
    if args.json:
        environment = dict(engine.description.environment)
        args.json(bench.encode(Bench(target.name, environment, engine_bytes, entries)))
    return 0


def _layer_table(layers: Sequence[Layer], corner: str) -> str:
    total = sum(layer.milliseconds[corner] for layer in layers) or 1.0
    rows = (
        (
            f"{layer.milliseconds[corner]:.4f}",
            f"{layer.milliseconds[corner] / total:.1%}",
            layer.precision or "-",
            layer.block or "-",
            layer.name[:_LONGEST_NAME],
        )
        for layer in layers
    )
    return table(["ms", "share", "precision", "block", "layer"], rows).rstrip()
