"""quality: over all the user's samples, the engine agrees with the reference on the task."""

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtcheck.checks.quality.metrics import TaskMetric, concordance, figure_of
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
    all_finite,
    dtypes,
    extensions,
    nearby,
    tensors,
)
from trtcheck.core.extensions import is_function
from trtcheck.failures.failure import VALUES, Failed, Failure
from trtcheck.judge.padding import valid_rows
from trtcheck.session.runner import Runner
from trtcheck.session.stages import Stage, announce
from trtcheck.store import goldens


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
        """A sample also runs in a padded batch, and gets the worse of its two figures."""
        call = _figures(runner, call)
        padded = None if call.failed else _as_padded_batch(runner, call)
        if not padded:
            return call
        if not padded.failed:
            padded = _figures(runner, padded)
        if padded.failed:
            return replace(padded, description=f"{call.description}, in a padded batch")
        figures = call.verdict.figures
        for key, values in padded.verdict.figures.items():
            if len(values) == len(figures[key]):
                figures[key] = list(map(min, figures[key], values))
        ranked = call.verdict.ranked
        for key, pairs in padded.verdict.ranked.items():
            ranked[key] = [(*alone, pair[1]) for alone, pair in zip(ranked[key], pairs, strict=True)]
        return call

    def run(self, run: CheckRun) -> None:
        names = {key: _name(run, key) for key in run.settings.metrics}
        values, by_sample = self._measure(run)
        if not run.result.counts:
            run.skip("No sample fits this profile.")
        run.result.is_compared = True
        for key, least in run.settings.metrics.items():
            if values[key]:
                is_share = is_function(key) or key.startswith("top")
                run.result.quality.append(figure_of(names[key], values[key], least, by_sample[key], is_share))
        if empty := [key for key in names if not values[key]]:
            advice = "No sample gave a figure. Add some that hold what the model looks for."
            run.fail(f"{_shown(empty[0])} had nothing to measure", advice)
        _conclude(run, run.result.quality)

    def _measure(self, run: CheckRun) -> tuple[dict[str, list[float]], dict[str, list[tuple[float, str]]]]:
        """Gives each metric's values by row, and its mean on each sample."""
        values: dict[str, list[float]] = defaultdict(list)
        by_sample = defaultdict(list)
        ranked: dict[str, list[tuple[str, float, float, float]]] = defaultdict(list)

        def add(key: str, rows: list[float], label: str) -> None:
            if rows:
                values[key] += rows
                by_sample[key].append((statistics.fmean(rows), label))

        for case in run.session.samples(run.profile.index, by_path=True):
            call = require_taken(run.session.call(case, self.assess))
            run.count(call)
            if call.failed:
                raise Failure([call])
            for key, rows in call.verdict.figures.items():
                add(key, rows, case.label)
            for key, scores in call.verdict.ranked.items():
                ranked[key] += [(case.label, row[0], row[1], row[-1]) for row in scores]
        for key, entries in ranked.items():
            labels, wanted, *tries = map(np.array, zip(*entries, strict=True))
            each = min((concordance(got, wanted) for got in tries), key=np.nansum)  # The tries are alone and padded.
            for label in dict.fromkeys(labels.tolist()):
                add(key, each[(labels == label) & ~np.isnan(each)].tolist(), label)
        return values, by_sample


def _shown(key: str) -> str:
    """Gives a name that is the same on every machine."""
    return Path(key).name if is_function(key) else key


def _name(run: CheckRun, key: str) -> str:
    """Gives the name of a metric's figure, which tells the output where there are several."""
    if not is_function(key):
        with _built_in(run.target, run.signature, key) as metric:
            if metric.output and len(run.signature.outputs) > 1:
                return f"{metric.kind}({metric.output})"
    return _shown(key)


@contextlib.contextmanager
def _built_in(target: Target, signature: Signature, key: str) -> Iterator[TaskMetric]:
    """Gives the metric, and puts its place in the configuration before any error in its name or its use."""
    try:
        yield TaskMetric(key, [name for name in signature.outputs if name not in target.settings.ignored])
    except ConfigError as error:
        raise ConfigError(f"{target.where('metrics', key)}: {error}") from None


def _conclude(run: CheckRun, figures: Sequence[Figure]) -> None:
    recorded = {}
    with contextlib.suppress(RecordError):  # `golden` reports that.
        if golden := goldens.read_manifest(run.options.folders.golden, run.target.name):
            same = (stored for stored in golden.profiles if stored.bounds == run.profile.bounds)
            recorded = {old.metric: f"; the golden has {old.value:.5g}" for stored in same for old in stored.quality}

    def lines(figure: Figure) -> Iterator[str]:
        yield f"{figure}{recorded.get(figure.metric, '')}"
        if figure.worst:
            yield f"worst    {', '.join(f'{sample} {value:.4g}' for sample, value in figure.worst[:3])}"

    if low := [figure for figure in figures if figure.value < figure.least]:
        names = " and ".join(figure.metric for figure in low)
        details = (line for figure in low for line in lines(figure))
        raise Failed(f"{names} {'are' if low[1:] else 'is'} too low", *details, causes=[VALUES])
    run.result.notes += [next(lines(figure)) for figure in figures]
    for figure in figures:
        if figure.is_doubtful:
            run.note(f"{figure.metric} may be under {figure.least:g} by chance. Add samples.")


def _figures(runner: Runner, call: Call) -> Call:
    """Adds each metric's values. A NaN fails by name, since no mean could say what it does to the task."""
    rules = runner.rules
    judge = runner.uncalibrated_judge
    padding = judge.reruns(call.inputs, "sample").padding
    expected = padding.blanked(valid_rows(call.expected, judge.facts))
    actual = padding.blanked(valid_rows(call.outputs, judge.facts), like=expected)
    for name, value in actual.items():
        if rules[name].ignore or rules[name].non_finite or all_finite(value):
            continue
        kind = "nan" if np.isnan(value).any() else "infinity"
        if kind == "nan" or name not in expected or all_finite(expected[name]):
            return call.judged(Verdict([Finding(kind, name, f"{name!r} is not finite")]), call.expected)
    if call.failed:
        return call
    firsts = [value for value in call.inputs.values() if value.ndim]
    batch = len(firsts[0]) if firsts else 1
    # A sample that was repeated to fill a fixed batch counts once.
    is_repeated = all(len(value) != batch or (value == value[:1]).all() for value in firsts)
    kept = next((call.inputs[name] == mask.keep for name, mask in judge.masks.items() if name in call.inputs), None)
    verdict = Verdict()
    for key in runner.target.settings.metrics:
        if is_function(key):
            values = _ask_user(runner, key, call)
        else:
            with _built_in(runner.target, runner.runtime.signature, key) as metric, np.errstate(all="ignore"):
                if metric.kind == "rank":
                    scores = (metric.scores(side, batch)[: 1 if is_repeated else None] for side in (expected, actual))
                    verdict.ranked[key] = list(zip(*(side.tolist() for side in scores), strict=True))
                    continue
                values = metric.figures(actual, expected, rules, batch, kept)
            if not np.isfinite(values).all():
                why = f"{key} is no number here, since the engine and the reference are not finite in the same places"
                finding = Finding("unjudged", metric.output or next(iter(actual)), why)
                return call.judged(Verdict([finding]), call.expected)
        verdict.figures[key] = values[:1] if is_repeated and len(values) == batch else values
    return call.with_verdict(verdict)


def _ask_user(runner: Runner, key: str, call: Call) -> list[float]:
    who = f"The metric {_shown(key)}"
    sample = runner.own_samples(str(call.case.sample))[call.case.sample_index]
    function = extensions.named(key)
    announce(Stage(f"running the metric {_shown(key)}"))
    with extensions.blaming(f"{who}, on {nearby(sample.path)},"):
        answer = function(tensors.copied(call.outputs), tensors.copied(call.expected), sample)
        values = [] if answer is None else dtypes.as_array(answer).astype(np.float64).ravel().tolist()
    for value in values:
        if not math.isfinite(value):
            raise TrtcheckError(f"{who} gave {value} for {sample.path}. Return a number, or None to leave it out.")
    return values


def _as_padded_batch(runner: Runner, call: Call) -> Call | None:
    """Runs a sample as production would send it: padded, in a batch with a longer row.

    Gives the call with its outputs cut back to the sample's, or None if there is no such batch.
    """
    space = runner.space(call.case.profile)
    masks = runner.uncalibrated_judge.masks
    mask = next((space.feeds[name] for name in masks if len(space.feeds[name].sizes) == 2), None)
    if not mask or mask.padding == "left":
        return None
    batch, tokens = map(space.leader, mask.sizes)
    if not isinstance(tokens, str):
        return None
    rows, length = call.inputs[mask.name].shape
    more_rows = space.dims[batch].snap(rows + 1) if isinstance(batch, str) else rows
    longer = space.dims[tokens].snap(max(2 * length, space.dims[tokens].opt))
    if longer <= length:
        return None

    inputs = dict(call.inputs)
    for name in inputs:
        axes = [space.leader(size) for size in space.feeds[name].sizes]
        if axes[:1] == [batch]:
            inputs[name] = inputs[name][np.arange(more_rows) % rows]
        if axes[:2] == [batch, tokens]:
            # The further row is the sample over and over, so it has no padding.
            inputs[name] = inputs[name][:, np.arange(longer) % length]
            inputs[name][:rows, length:] = masks[name].pad if name in masks else 0
    if runner.runtime.profiles[call.case.profile].refusal({name: value.shape for name, value in inputs.items()}):
        return None
    batched = runner.call(runner.with_expected(Call(call.case, inputs, description=f"{call.description}, padded")))
    if not batched.outputs:
        return batched if batched.failed else None
    places = {name: tuple(map(slice, value.shape)) for name, value in call.outputs.items()}
    outputs, expected = (
        {name: value[places[name]] for name, value in side.items() if name in places}
        for side in (batched.outputs, batched.expected)
    )
    return replace(call, outputs=outputs, expected=expected, verdict=batched.verdict)
