"""Agreement on a task: the built-in `metrics`. Each gives a figure for each row of a batch, and more is better."""

import functools
import math
import re
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtcheck.checks.quality import boxes
from trtcheck.config.settings import OutputRule
from trtcheck.core import Array, ConfigError, Figure, Tensors, dtypes, is_named, show_shape, suggest

_HIGHEST_PSNR = 100.0
_Z = 1.96  # This gives a 95% interval.


def _flat(rows: Array) -> Array:
    return rows.reshape(len(rows), -1).astype(np.float64)


def _decided(actual: Array, expected: Array) -> tuple[Array, Array]:
    """A single score is a probability, or else a logit."""
    threshold = 0.5 if ((expected >= 0) & (expected <= 1)).all() else 0.0
    return actual > threshold, expected > threshold


def _top(count: int, actual: Array, expected: Array, axis: int | None) -> Array:
    """Gives the share of places at which the reference's best class is among the engine's best."""
    if axis is None:
        axis = -1 if expected.ndim <= 3 else 1
    if not dtypes.is_float(expected):
        hits = actual == expected if count == 1 else (actual[..., :count] == expected[..., :1]).any(-1)
    elif count == 1 and expected.shape[axis] == 1:
        hits = np.equal(*_decided(actual, expected))
    elif count >= expected.shape[axis]:
        raise ConfigError(f"every class of {show_shape(expected.shape)} is in the top {count}. Lower that number.")
    else:
        # Equal scores rank by their place, as argmax has it. Otherwise a constant output would pass.
        ranking = np.argsort(-actual, axis, kind="stable").take(range(count), axis)
        hits = (ranking == expected.argmax(axis, keepdims=True)).any(axis)
    return np.asarray(_flat(hits).mean(1))


def _numbers(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Gives both as flat rows. An infinity or a NaN that both have, such as a masked class, is left out."""
    got, wanted = _flat(actual), _flat(expected)
    is_shared = ~np.isfinite(wanted) & np.isclose(got, wanted, equal_nan=True)
    return np.where(is_shared, 0, got), np.where(is_shared, 0, wanted)


def _cosine(actual: Array, expected: Array, axis: int | None) -> Array:
    got, wanted = _numbers(actual, expected)
    sizes = np.linalg.norm(got, axis=1) * np.linalg.norm(wanted, axis=1)
    cosines = np.minimum((got * wanted).sum(1) / np.where(sizes, sizes, 1), 1)
    return np.asarray(np.where(sizes, cosines, (got == wanted).all(1)))


def _psnr(actual: Array, expected: Array, axis: int | None) -> Array:
    """It is in dB. The peak is the span of the reference's values."""
    got, wanted = _numbers(actual, expected)
    spans = np.ptp(wanted, axis=1)
    peaks = np.where(spans, spans, np.maximum(np.abs(wanted[:, 0]), 1))
    errors = np.sqrt(np.square(got - wanted).mean(1)) / peaks
    return np.asarray(-20 * np.log10(np.maximum(errors, 10 ** (-_HIGHEST_PSNR / 20))))


def _mask_iou(actual: Array, expected: Array, axis: int | None) -> Array:
    """Gives the mean over the classes that either side has. Of two classes, only the foreground counts."""
    axis = 1 if axis is None and expected.ndim >= 4 else axis
    if dtypes.is_float(expected):
        has_classes = axis is not None and expected.shape[axis] > 1
        labelled = (np.asarray(side.argmax(axis)) for side in (actual, expected))
        actual, expected = labelled if has_classes else _decided(actual, expected)
    figures = []
    for got, wanted in zip(actual, expected, strict=True):
        labels = np.union1d(got, wanted)
        labels = labels[labels != 0] if np.isin(labels, (0, 1)).all() else labels
        overlaps = [
            ((got == label) & (wanted == label)).sum() / ((got == label) | (wanted == label)).sum() for label in labels
        ]
        if overlaps:
            figures.append(np.mean(overlaps))
    return np.array(figures)


_BY_OUTPUT: dict[str, Callable[[Array, Array, int | None], Array]] = {
    "cosine": _cosine,
    "psnr": _psnr,
    "iou": _mask_iou,
}
_NAME = re.compile(r"(top(?P<count>[1-9]\d{0,5})|cosine|psnr|iou|boxes)(\((?P<output>.+)\))?", re.DOTALL)


@dataclass(frozen=True)
class TaskMetric:
    kind: str
    output: str | None
    count: int = 0
    """This is the k of top-k."""

    @classmethod
    def named(cls, name: str, outputs: Collection[str]) -> "TaskMetric":
        """Reads `top5` or `top5(logits)`. By default a decision is asked of the first output that is named like one."""
        if not (match := _NAME.fullmatch(name)):
            hint = suggest(name, ["top1", "top5", *_BY_OUTPUT, "boxes"])
            raise ConfigError(f'there is no such metric. {hint} Or name a function, as "mine.py:score".')
        if match["output"] and match["output"] not in outputs:
            raise ConfigError(f"there is no output {match['output']!r}. {suggest(match['output'], outputs)}")
        output = match["output"]
        if not output and (match["count"] or match[1] == "iou"):
            words = "logits?|probs?|probabilities|scores?|class(es)?|labels?" if match["count"] else "masks?|seg[a-z]*"
            output = min(outputs, key=lambda name: not is_named(name, words), default=None)
        return cls(match[1], output, int(match["count"] or 0))

    def figures(self, actual: Tensors, expected: Tensors, rules: Mapping[str, OutputRule], batch: int) -> list[float]:
        """A row with nothing to agree on, such as no box on either side, gives none."""
        names = [self.output] if self.output else [name for name in expected if not rules[name].ignore]
        if self.kind == "boxes":
            return boxes.agreement(actual, expected, names)
        if not self.output:
            names = [name for name in names if dtypes.is_float(expected[name])] or names
        if self.kind == "cosine":
            single, names = names[0], [name for name in names if expected[name].size not in (1, batch)]
            if not names:
                raise ConfigError(f"{single!r} is one number, and a cosine sees only its sign. Use `psnr` instead.")
        each = list(self._by_output(actual, expected, rules, names, batch))
        if len({len(figures) for figures in each}) > 1:
            return [float(np.min([figures.mean() for figures in each if figures.size]))]
        return np.min(each, axis=0).tolist() if each else []

    def _by_output(
        self, actual: Tensors, expected: Tensors, rules: Mapping[str, OutputRule], names: list[str], batch: int
    ) -> Iterator[Array]:
        function = functools.partial(_top, self.count) if self.count else _BY_OUTPUT[self.kind]
        for name in names:
            got, wanted, axis = actual[name], expected[name], rules[name].axis
            if axis is not None and not -wanted.ndim <= axis < wanted.ndim:
                raise ConfigError(f"{name!r} has {wanted.ndim} axes. Correct its `axis`.")
            if got.shape != wanted.shape:
                yield np.zeros(1)
            elif wanted.size:
                if dtypes.is_float(wanted):
                    got, wanted = got.astype(np.float32), wanted.astype(np.float32)
                axis = None if axis is None else axis % wanted.ndim - wanted.ndim
                if wanted.shape[:1] != (batch,):
                    got, wanted = got[None], wanted[None]
                got, wanted = (side[:, None] if side.ndim == 1 else side for side in (got, wanted))
                yield function(got, wanted, axis)


def figure_of(
    metric: str, values: Sequence[float], least: float, worst: Sequence[tuple[float, str]], *, may_be_a_share: bool
) -> Figure:
    """Hits and misses get Wilson's interval, and other values the normal one."""
    count, mean = len(values), round(statistics.fmean(values), 12)
    if may_be_a_share and set(values) <= {0, 1}:
        centre = (mean * count + _Z**2 / 2) / (count + _Z**2)
        reach = _Z * math.sqrt(mean * (1 - mean) * count + _Z**2 / 4) / (count + _Z**2)
    else:
        centre, reach = mean, _Z * float(np.std(values)) / math.sqrt(max(count - 1, 1))
    low = tuple((sample, value) for value, sample in worst if value < max(mean, least))
    return Figure(metric, mean, round(centre - reach, 12), round(centre + reach, 12), least, count, low)
