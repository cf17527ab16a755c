"""The parts of one case, each timed alone in the worker."""

import statistics
import time

from trtcheck.execution.trials import against_reference


def median_seconds(call, count):
    times = []
    for _ in range(count + 2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def nothing(runner):
    pass


def time_parts(runner, count):
    space = runner.engine.valid_inputs(0).space
    case = space.case(space.corner("opt"))
    call = runner.call(runner.prepare(case))
    parts = {
        "inputs": lambda: runner.inputs(case),
        "reference": lambda: runner.engine.reference.run(call.inputs),
        "guarded engine call": lambda: runner.call(call),
        "comparison": lambda: against_reference(runner, call),
    }
    return {name: median_seconds(part, count) for name, part in parts.items()}
