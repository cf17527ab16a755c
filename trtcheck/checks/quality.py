"""quality: over all the user's samples, the engine agrees with the reference on the task."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trtcheck.cases.samples import find_samples
from trtcheck.config.settings import Target
from trtcheck.core import Call, Case, Figure, Finding, Signature, Verdict, dtypes, extensions, tensors
from trtcheck.core.errors import ConfigError, RecordError, TrtcheckError
from trtcheck.core.extensions import is_function
from trtcheck.core.figure import RunningFigure
from trtcheck.core.text import counted, nearby
from trtcheck.execution.describing import cases_in
from trtcheck.execution.padded import as_padded_batch
from trtcheck.execution.runner import Runner
from trtcheck.execution.trials import Assessment, trial
from trtcheck.harness.failure import report
from trtcheck.harness.kinds import PlainCheck
from trtcheck.harness.run import VALUES, CheckRun
from trtcheck.judge.norms import is_finite
from trtcheck.judge.padding import valid_rows
from trtcheck.judge.tasks import TaskMetric
from trtcheck.records import golden as goldens
from trtcheck.worker.messages import Stage, announce


class Quality(PlainCheck):
    name = "quality"
    needs_reference = gates_recording = True

    def applies_to(self, target: Target) -> bool:
        return bool(target.settings.metrics)

    def lacks_reference(self, target: Target) -> bool:
        """A user's function may go by labels alone."""
        return super().lacks_reference(target) and (
            target.is_broken or not all(map(is_function, target.settings.metrics))
        )

    def assessment(self) -> Assessment:
        return _measured

    def run(self, run: CheckRun) -> None:
        running = {key: _running(run, key, least) for key, least in run.target.settings.metrics.items()}
        for number, case in enumerate(_cases(run)):
            call = run.attempt(trial, case, _measured, fresh=not number)
            run.tally.add(call)
            if call.failed:
                report(run, [call])
            if call.status == "rejected":
                raise ConfigError(
                    f"{case.sample}: this sample is rejected: {call.verdict.reason} Correct or remove it."
                )
            for key, values in call.verdict.figures.items():
                running[key].add(case.label, values)
        if not run.result.counts:
            run.skip("No sample fits this profile.")
        run.result.is_compared = True
        run.result.quality = [figure.figure() for figure in running.values() if figure.values.count]
        for key in (key for key, figure in running.items() if not figure.values.count):
            run.fail(
                f"{_shown(key)} had nothing to measure",
                "No sample gave a figure. Add some that hold what the model looks for.",
            )
        _judge(run)


def _shown(key: str) -> str:
    """The same on every machine."""
    return Path(key).name if is_function(key) else key


def _running(run: CheckRun, key: str, least: float) -> RunningFigure:
    if is_function(key):
        return RunningFigure(_shown(key), least, may_be_a_share=True)
    metric = _metric(run.target, run.signature, key)
    is_chosen = metric.output and len(run.signature.outputs) > 1
    return RunningFigure(
        f"{metric.kind}({metric.output})" if is_chosen else key, least, may_be_a_share=bool(metric.count)
    )


def _metric(target: Target, signature: Signature, key: str) -> TaskMetric:
    ignored = target.settings.ignored
    with _about(target, key):
        return TaskMetric.named(key, [name for name in signature.outputs if name not in ignored])


@contextlib.contextmanager
def _about(target: Target, key: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{target.where('metrics', key)}: {error}") from None


def _cases(run: CheckRun) -> Iterator[Case]:
    paths = find_samples(run.target)[0]
    for done, path in enumerate(paths):
        run.progress(f"{done} of {counted(len(paths), 'file')}")
        yield from run.ask(cases_in, path, nearby(path), run.profile.index)


def _judge(run: CheckRun) -> None:
    recorded, figures = _recorded(run), run.result.quality

    def lines(figure: Figure) -> Iterator[str]:
        yield f"{figure}{f'; the golden has {old.value:.5g}' if (old := recorded.get(figure.metric)) else ''}"
        if figure.worst:
            yield f"worst    {', '.join(f'{sample} {value:.4g}' for sample, value in figure.worst[:3])}"

    if low := [figure for figure in figures if figure.value < figure.least]:
        run.yield_to_the_first(VALUES)
        names = " and ".join(figure.metric for figure in low)
        run.fail(f"{names} {'are' if low[1:] else 'is'} too low", *(line for figure in low for line in lines(figure)))
    run.result.notes += [next(lines(figure)) for figure in figures]
    doubtful = (figure for figure in figures if figure.is_doubtful)
    run.result.notes += [
        f"{figure.metric} may be under {figure.least:g} by chance. Add samples." for figure in doubtful
    ]


def _recorded(run: CheckRun) -> dict[str, Figure]:
    try:
        golden = goldens.read_manifest(run.options.folders.golden, run.target.name)
    except RecordError:  # `golden` reports that.
        return {}
    same = (stored for stored in (golden.profiles if golden else ()) if stored.bounds == dict(run.profile.bounds))
    return {figure.metric: figure for stored in same for figure in stored.quality}


def _measured(runner: Runner, call: Call) -> Call:
    """In the worker. A sample also runs in a padded batch, and gets the worse of its two figures."""
    call = _figures(runner, call)
    padded = None if call.failed else as_padded_batch(runner, call)
    if not padded:
        return call
    padded = padded if padded.failed else _figures(runner, padded)
    if padded.failed:
        return dataclasses.replace(padded, description=f"{call.description}, in a padded batch")
    pairs = {key: (values, padded.verdict.figures[key]) for key, values in call.verdict.figures.items()}
    worse = {key: list(map(min, *pair)) if len(pair[0]) == len(pair[1]) else pair[0] for key, pair in pairs.items()}
    return call.with_verdict(Verdict(figures=worse))


def _figures(runner: Runner, call: Call) -> Call:
    """A NaN fails by name, since no mean could say what it does to the task."""
    engine, rules = runner.engine, runner.engine.rules
    judge = engine.uncalibrated_judge
    padding = judge.reruns(call.inputs, "sample").padding
    expected = padding.blanked(valid_rows(call.expected, judge.facts))
    actual = padding.blanked(valid_rows(call.outputs, judge.facts), like=expected)
    for name in (name for name in actual if not (rules[name].ignore or rules[name].non_finite)):
        if is_finite({name: actual[name]}):
            continue
        kind = "nan" if np.isnan(actual[name]).any() else "infinity"
        if kind == "nan" or name not in expected or is_finite({name: expected[name]}):
            return call.judged(Verdict([Finding(kind, name, f"{name!r} is not finite")]), call.expected)
    if call.failed:
        return call
    firsts = [value for value in call.inputs.values() if value.ndim]
    batch = len(firsts[0]) if firsts else 1
    # A sample that was repeated to fill a fixed batch counts once.
    is_repeated = all(len(value) != batch or (value == value[:1]).all() for value in firsts)
    figures = {}
    for key in engine.target.settings.metrics:
        if is_function(key):
            values = _ask_user(runner, key, call)
        else:
            metric = _metric(engine.target, runner.runtime.signature, key)
            with _about(engine.target, key), np.errstate(invalid="ignore", divide="ignore"):
                values = metric.figures(actual, expected, rules, batch)
            if not np.isfinite(values).all():
                why = f"{key} is no number here, since the engine and the reference are not finite in the same places"
                return call.judged(
                    Verdict([Finding("unjudged", metric.output or next(iter(actual)), why)]), call.expected
                )
        figures[key] = values[:1] if is_repeated and len(values) == batch else values
    return dataclasses.replace(call, verdict=Verdict(figures=figures))


def _ask_user(runner: Runner, key: str, call: Call) -> list[float]:
    who, sample = f"The metric {_shown(key)}", runner.engine.own_samples(str(call.case.sample))[call.case.sample_index]
    function = functools.partial(extensions.named(key), tensors.copied(call.outputs), tensors.copied(call.expected))
    announce(Stage(f"running the metric {_shown(key)}"))
    with extensions.blaming(f"{who}, on {nearby(sample.path)},"):
        answer = function(sample)
        values = np.zeros(0) if answer is None else dtypes.as_array(answer).astype(np.float64).reshape(-1)
    if not np.isfinite(values).all():
        raise TrtcheckError(
            f"{who} gave {values[~np.isfinite(values)][0]} for {sample.path}. Return a number, or None to leave it out."
        )
    return list(map(float, values))
