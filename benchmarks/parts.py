"""The parts of one case, each timed alone in the worker."""

import statistics
import time


def median_seconds(call, count):
    times = []
    for _ in range(count + 2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def nothing(station):
    pass


def time_parts(station, count):
    space = station.survey(0).space
    case = space.case(space.corner("opt"))
    inputs, expected, _ = station.prepare(case)
    outputs, _ = station.call(case, inputs)
    parts = {
        "inputs": lambda: station.inputs(case),
        "reference": lambda: station.reference.run(inputs),
        "guarded engine call": lambda: station.call(case, inputs),
        "comparison": lambda: station.against_reference(case, inputs, outputs, expected),
    }
    return {name: median_seconds(call, count) for name, call in parts.items()}
