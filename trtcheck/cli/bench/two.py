"""trtcheck bench OLD NEW"""

import argparse
import statistics
from collections.abc import Sequence

from trtcheck.cli.bench.pair import CONFIDENCE, Pair, Task
from trtcheck.cli.common import say, show
from trtcheck.config.settings import Target
from trtcheck.core import Case, InputError, RunError, counted, nearby, tensors
from trtcheck.report import slowdown
from trtcheck.report.terminal import table
from trtcheck.session.measuring import call_text
from trtcheck.session.session import Session
from trtcheck.store.benches import PAIR_FORMAT, BenchPair, PairTiming

THRESHOLD = 0.01


def run(old: Target, session: Session, cases: Sequence[Case], args: argparse.Namespace) -> int:
    new = session.target
    tasks = [task_for(session, case) for case in cases]
    session.worker.close()  # Its reference would take memory on the GPU.
    timings = []
    remarks = []
    with Pair(old, new, old_python=args.old_python, timeout=args.timeout) as pair:
        say(f"old: {nearby(old.engine)} on {pair.runtimes[0]}")
        say(f"new: {nearby(new.engine)} on {pair.runtimes[1]}")
        graphs = [False, True] if args.cuda_graph is None else [args.cuda_graph]
        if not pair.has_gpu:
            graphs = [False]
        for task in tasks:
            try:
                pair.take(task)
            except InputError as error:
                remarks.append(f"Not timed: {task.call}. {error.summary}")
                continue
            found = pair.measure(task, graphs, warm_up_ms=args.warm_up, threshold=args.threshold or THRESHOLD)
            timings += found
            if found and (args.layers or any(timing.verdict == "slower" for timing in found)):
                remarks += slowdown.lines(pair.parts(task.corner), task.corner)
    if not timings:
        raise RunError(
            f"No shape could be timed on both {nearby(old.engine)} and {nearby(new.engine)}.",
            *remarks or ["Leave out --cuda-graph."],
        )
    verdicts = [timing.verdict for timing in timings]
    show(_table(timings))
    say(*remarks, _conclusion(verdicts))
    if args.json:
        before, after = pair.environments
        args.json(PAIR_FORMAT.encode(BenchPair(old.name, new.name, before, after, timings)))
    return int("slower" in verdicts)


def task_for(session: Session, case: Case) -> Task:
    if not (call := session.prepare(case, expected=False)).reached_engine:
        raise RunError(f"{session.target.engine}: {case.label} cannot be timed: {call.verdict.reason}")
    description = session.description
    text = call_text(description.signature, call.inputs)
    return Task(case.label, text, description.profiles[case.profile].key, tensors.encode(call.inputs))


def _table(timings: Sequence[PairTiming]) -> str:
    head = ["case", "inputs", "method", "old ms", "new ms", "new/old", f"{CONFIDENCE:.0%} interval", "verdict"]
    rows = []
    for timing in timings:
        medians = (f"{statistics.median(times):.4f}" for times in (timing.old, timing.new))
        ratios = f"{timing.ratio:.3f}", f"{timing.low:.3f} to {timing.high:.3f}"
        rows.append([timing.corner, timing.call, timing.method, *medians, *ratios, timing.verdict])
    return table(head, rows).rstrip()


def _conclusion(verdicts: Sequence[str]) -> str:
    every = counted(len(verdicts), "measurement")
    if slower := verdicts.count("slower"):
        return f"Slower in {slower} of {every}."
    if unsure := verdicts.count("unsure"):
        return f"No slowdown is sure, but in {unsure} of {every} the interval is too wide to rule one out."
    return "No slower."
