"""trtcheck bench ENGINE"""

import argparse
import statistics
from collections.abc import Sequence

from trtcheck.cli.common import say
from trtcheck.core import Call, Case, Layer, RunError
from trtcheck.core.text import size
from trtcheck.report.terminal import table
from trtcheck.session import measuring
from trtcheck.session.session import Session
from trtcheck.store import benches
from trtcheck.store.benches import Bench, BenchTensor, BenchTiming

_LONGEST_NAME = 70


def run(session: Session, cases: Sequence[Case], args: argparse.Namespace) -> int:
    target, signature = session.target, session.description.signature
    methods = {None: ("queued", "graph"), True: ("graph",), False: ("queued",)}[args.cuda_graph]
    effort = measuring.Effort(args.warm_up, args.iterations, methods, by_layer=args.layers)
    specs, remarks = {**signature.inputs, **signature.outputs}, [session.other_work()]
    rows, entries, by_layer = [], [], []
    for case in cases:
        found = session.measure(case, effort)
        if isinstance(found, Call):
            findings = found.verdict.findings
            reason = f"{findings[0].headline}: {findings[0].summary}" if findings else found.verdict.reason
            raise RunError(f"{target.engine}: {case.label} cannot be timed: {reason}")
        if not found.timings:
            raise RunError(f"{target.engine}: cannot be captured: {found.not_captured} Leave out --cuda-graph.")
        remarks += [found.throttling, found.not_captured and f"no CUDA graph: {found.not_captured}"]
        memory = session.description.device_memory[case.profile]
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
            remarks.append(found.float32_remark)
            remarks += [] if found.layers else ["it reports no layers"]
    engine_bytes = target.engine.stat().st_size
    say(f"{target.name}, {size(engine_bytes)}, on {session.description.runtime}. Times in ms.")
    say(table(["case", "inputs", "method", "median", "mean", "min", "max", "p99", "enqueue"], rows).rstrip(), *by_layer)
    for remark in dict.fromkeys(filter(None, remarks)):
        say(f"Note: {remark}")
    if args.json:
        environment = dict(session.description.environment)
        args.json(benches.FORMAT.encode(Bench(target.name, environment, engine_bytes, entries)))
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
