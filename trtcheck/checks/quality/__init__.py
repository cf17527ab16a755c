"""quality: over all the user's samples, the engine agrees with the reference on the task."""

import array
import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtcheck.checks.quality.padded import as_padded_batch
from trtcheck.checks.quality.tasks import TaskMetric, figure_of
from trtcheck.checks.run import BaseCheck, CheckRun
from trtcheck.checks.search import require_taken
from trtcheck.config.settings import Target
from trtcheck.core import (
    Call,
    ConfigError,
    Figure,
    Finding,
    RecordError,
    Signature,
    TrtcheckError,
    Verdict,
    dtypes,
    extensions,
    nearby,
    tensors,
)
from trtcheck.core.arrays import is_finite
from trtcheck.core.extensions import is_function
from trtcheck.failures.failure import VALUES, Failed, Failure
from trtcheck.judge.padding import valid_rows
from trtcheck.session.runner import Runner
from trtcheck.session.stages import Stage, announce
from trtcheck.store import goldens

_WORST = 5


class Quality(BaseCheck):
    name = "quality"
    needs_reference = gates_recording = True

    def applies_to(self, target: Target) -> bool:
        return bool(target.settings.metrics)

    def lacks_reference(self, target: Target) -> bool:
        """A user's function may go by labels alone."""
        return super().lacks_reference(target) and (
            target.is_broken or not all(map(is_function, target.settings.metrics))
        )

    @staticmethod
    def assess(runner: Runner, call: Call) -> Call:
        return _measured(runner, call)

    def run(self, run: CheckRun) -> None:
        measured = {key: _Measured(run, key) for key in run.target.settings.metrics}
        for case in run.session.samples(run.profile.index, by_path=True):
            call = require_taken(run.session.call(case, self.assess))
            run.count(call)
            if call.failed:
                raise Failure([call])
            for key, values in call.verdict.figures.items():
                measured[key].add(case.label, values)
        if not run.result.counts:
            run.skip("No sample fits this profile.")
        run.result.is_compared = True
        run.result.quality = [each.figure() for each in measured.values() if each.values]
        for key in (key for key, each in measured.items() if not each.values):
            run.fail(
                f"{_shown(key)} had nothing to measure",
                "No sample gave a figure. Add some that hold what the model looks for.",
            )
        _judge(run)


def _shown(key: str) -> str:
    """Gives a name that is the same on every machine."""
    return Path(key).name if is_function(key) else key


class _Measured:
    """One metric's values over the samples."""

    def __init__(self, run: CheckRun, key: str) -> None:
        self._name, self._least, self._is_share = _shown(key), run.target.settings.metrics[key], True
        if not is_function(key):
            metric = _metric(run.target, run.signature, key)
            self._is_share = bool(metric.count)
            if metric.output and len(run.signature.outputs) > 1:
                self._name = f"{metric.kind}({metric.output})"
        self.values = array.array("d")
        self._worst: list[tuple[float, str]] = []

    def add(self, sample: str, values: Sequence[float]) -> None:
        self.values.extend(values)
        if values:
            self._worst = sorted([*self._worst, (statistics.fmean(values), sample)])[:_WORST]

    def figure(self) -> Figure:
        return figure_of(self._name, self.values, self._least, self._worst, may_be_a_share=self._is_share)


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


def _judge(run: CheckRun) -> None:
    recorded, figures = _recorded(run), run.result.quality

    def lines(figure: Figure) -> Iterator[str]:
        old = recorded.get(figure.metric)
        yield f"{figure}; the golden has {old.value:.5g}" if old else str(figure)
        if figure.worst:
            yield f"worst    {', '.join(f'{sample} {value:.4g}' for sample, value in figure.worst[:3])}"

    if low := [figure for figure in figures if figure.value < figure.least]:
        names = " and ".join(figure.metric for figure in low)
        details = (line for figure in low for line in lines(figure))
        raise Failed(f"{names} {'are' if low[1:] else 'is'} too low", *details, causes=[VALUES])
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
    if not golden:
        return {}
    same = (stored for stored in golden.profiles if stored.bounds == dict(run.profile.bounds))
    return {figure.metric: figure for stored in same for figure in stored.quality}


def _measured(runner: Runner, call: Call) -> Call:
    """A sample also runs in a padded batch, and gets the worse of its two figures."""
    call = _figures(runner, call)
    padded = None if call.failed else as_padded_batch(runner, call)
    if not padded:
        return call
    padded = padded if padded.failed else _figures(runner, padded)
    if padded.failed:
        return replace(padded, description=f"{call.description}, in a padded batch")
    pairs = {key: (values, padded.verdict.figures[key]) for key, values in call.verdict.figures.items()}
    worse = {key: list(map(min, *pair)) if len(pair[0]) == len(pair[1]) else pair[0] for key, pair in pairs.items()}
    return call.with_verdict(Verdict(figures=worse))


def _figures(runner: Runner, call: Call) -> Call:
    """A NaN fails by name, since no mean could say what it does to the task."""
    rules = runner.rules
    judge = runner.uncalibrated_judge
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
    for key in runner.target.settings.metrics:
        if is_function(key):
            values = _ask_user(runner, key, call)
        else:
            metric = _metric(runner.target, runner.runtime.signature, key)
            with _about(runner.target, key), np.errstate(invalid="ignore", divide="ignore"):
                values = metric.figures(actual, expected, rules, batch)
            if not np.isfinite(values).all():
                why = f"{key} is no number here, since the engine and the reference are not finite in the same places"
                return call.judged(
                    Verdict([Finding("unjudged", metric.output or next(iter(actual)), why)]), call.expected
                )
        figures[key] = values[:1] if is_repeated and len(values) == batch else values
    return replace(call, verdict=Verdict(figures=figures))


def _ask_user(runner: Runner, key: str, call: Call) -> list[float]:
    who, sample = f"The metric {_shown(key)}", runner.own_samples(str(call.case.sample))[call.case.sample_index]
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
