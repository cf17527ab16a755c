"""Agreement on a task: the built-in `metrics`. Each gives a figure for each row of a batch, and more is better."""

import itertools
import math
import re
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from trtcheck.config.settings import OutputRule
from trtcheck.core import Array, ConfigError, Figure, Tensors, dtypes, is_named, show_shape, suggest

_HIGHEST_PSNR = 100.0
_Z = 1.96  # This gives a 95% interval.
_WORST = 5
# A box counts from this score on. Its match may have less, since a score near a threshold falls on either side of it.
_CONFIDENT = 0.25
_PLAUSIBLE = _CONFIDENT / 2
_OVERLAP = 0.5
_DECISIONS = "logits?|probs?|probabilities|scores?|class(es)?|labels?"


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
    """Gives the ratio in dB. The peak is the span of the reference's values."""
    got, wanted = _numbers(actual, expected)
    spans = np.ptp(wanted, axis=1)
    peaks = np.where(spans, spans, np.maximum(np.abs(wanted[:, 0]), 1))
    errors = np.sqrt(np.square(got - wanted).mean(1)) / peaks
    return np.asarray(-20 * np.log10(np.maximum(errors, 10 ** (-_HIGHEST_PSNR / 20))))


def _mask_iou(actual: Array, expected: Array, axis: int | None) -> Array:
    """Gives the mean over the classes that either side has. Of two classes, only the foreground counts."""
    axis = 1 if axis is None and expected.ndim >= 4 else axis
    if dtypes.is_float(expected):
        if axis is not None and expected.shape[axis] > 1:
            actual, expected = actual.argmax(axis), expected.argmax(axis)
        else:
            actual, expected = _decided(actual, expected)
    figures = []
    for got, wanted in zip(actual, expected, strict=True):
        labels = np.union1d(got, wanted)
        if set(labels) <= {0, 1}:
            labels = labels[labels != 0]
        overlaps = [np.mean(got == wanted, where=(got == label) | (wanted == label)) for label in labels]
        if overlaps:
            figures.append(np.mean(overlaps))
    return np.array(figures)


def _matched_boxes(actual: Tensors, expected: Tensors, names: Sequence[str]) -> list[float]:
    """Gives the share of either side's confident detections that the other has too, for each image that has any."""
    tables = [
        name
        for name in names
        if expected[name].ndim in (2, 3) and expected[name].shape[-1] in (4, 6) and dtypes.is_float(expected[name])
    ]
    if not tables:
        raise ConfigError(
            "no output holds boxes: rows of four coordinates, or of those, a score and a class. "
            'Decode them in a function of your own, as "mine.py:score".'
        )
    name = min(tables, key=lambda name: ("box" not in name.lower(), expected[name].shape[-1]))
    corners = expected[name][..., :4].astype(np.float32)
    is_centred = bool(corners.size) and (corners[..., 2:] < corners[..., :2]).any(-1).mean() > 0.25
    sides = (_detections(side, name, is_centred) for side in _decoded(actual, expected, name))
    images = itertools.starmap(_have_partners, zip(*sides, strict=True))
    return [float(matched.mean()) for matched in images if matched.size]


def _decoded(actual: Tensors, expected: Tensors, name: str) -> Sequence[Tensors]:
    """A score for each class, as DETR gives, becomes the best one and its class."""
    rows = expected[name].shape[:-1]
    beside = {key: value for key, value in expected.items() if key != name and dtypes.is_float(value)}
    key = next((key for key, value in beside.items() if value.shape[:-1] == rows and value.shape[-1] > 1), None)
    if not key or expected[name].shape[-1] != 4 or any(value.shape in (rows, (*rows, 1)) for value in beside.values()):
        return actual, expected
    are_logits = not ((expected[key] >= 0) & (expected[key] <= 1)).all()
    has_background = all(rows) and np.mean(expected[key].argmax(-1) == expected[key].shape[-1] - 1) > 0.5

    def best(side: Tensors) -> Tensors:
        scores = side[key].astype(np.float64)
        if are_logits:
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        if has_background:
            scores = scores[..., :-1]
        return {name: side[name], f"{name} score": scores.max(-1), f"{name} class": scores.argmax(-1)}

    return best(actual), best(expected)


def _detections(outputs: Tensors, name: str, is_centred: bool) -> Iterator[Array]:
    """Gives each image's rows of two corners, a score and a class. Outputs with as many rows have the last two."""
    table = outputs[name].astype(np.float64)
    others = [value for key, value in outputs.items() if key != name]
    if table.shape[-1] == 4:
        rows = table.shape[:-1]
        columns = [value for value in others if value.shape in (rows, (*rows, 1))]
        floats = [value for value in columns if dtypes.is_float(value)]
        # Some exports give their classes as floats, after the scores.
        classes = [value for value in columns if not dtypes.is_float(value)] or floats[1:]
        for found in (floats, classes):
            column = found[0].astype(np.float64) if found else 1.0
            table = np.append(table, np.resize(column, (*rows, 1)), -1)
    if is_centred:
        reach = table[..., 2:4] / 2
        table[..., :4] = np.concatenate([table[..., :2] - reach, table[..., :2] + reach], -1)
    images = table if table.ndim == 3 else table[None]
    counts = [value for value in others if value.dtype.kind == "i" and value.size == len(images)]
    for index, image in enumerate(images):
        valid = image[: counts[0].flat[index]] if counts and len(image) > 1 else image
        yield valid[valid[:, 4] >= _PLAUSIBLE]


def _have_partners(got: Array, wanted: Array) -> Array:
    """Tells of each side's confident boxes whether they are matched. Pairs are made in the order of their overlap."""
    first, second = got[:, None], wanted[None]
    sides = np.minimum(first[..., 2:4], second[..., 2:4]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    areas = sum((side[..., 2:4] - side[..., :2]).prod(-1) for side in (first, second))
    overlaps = np.where((first[..., :4] == second[..., :4]).all(-1), 1, shared / np.maximum(areas - shared, 1e-30))
    overlaps *= first[..., 5] == second[..., 5]
    scores = np.append(got[:, 4], wanted[:, 4])
    has_partner = np.zeros(len(scores), bool)
    while overlaps.max(initial=0) >= _OVERLAP:
        ours, theirs = np.unravel_index(overlaps.argmax(), overlaps.shape)
        has_partner[[ours, len(got) + theirs]] = True
        overlaps[ours] = overlaps[:, theirs] = 0
    return has_partner[scores >= _CONFIDENT]


def _pooled(tokens: Array, kept: Array | None) -> Array:
    """Gives each row's mean over the tokens that its mask keeps. An output with no tokens is pooled already."""
    if tokens.ndim != 3:
        return tokens
    if kept is not None and kept.shape == tokens.shape[:2]:
        tokens = np.where(kept[..., None], tokens, 0)  # A cosine does not see that the count is then too high.
    return np.asarray(tokens.astype(np.float32).mean(1))


def concordance(got: Array, wanted: Array) -> Array:
    """Gives for each score the share of the others that it keeps its order with, less the share that it swaps with.

    Their mean is Kendall's tau. Pairs that the reference has as equal are left out, and a score with no other is NaN.
    """
    figures = []
    for own, true in zip(got, wanted, strict=True):
        orders = np.sign(true - wanted)
        figures.append(np.dot(orders, np.sign(own - got)) / (np.count_nonzero(orders) or math.nan))
    return np.array(figures)


_BY_OUTPUT = {"cosine": _cosine, "pooled_cosine": _cosine, "psnr": _psnr, "iou": _mask_iou}
_NAME = re.compile(
    r"(top(?P<count>[1-9]\d{0,5})|cosine|pooled_cosine|rank|psnr|iou|boxes)(\((?P<output>.+)\))?", re.DOTALL
)


class TaskMetric:
    def __init__(self, text: str, outputs: Collection[str]) -> None:
        """Reads `top5` or `top5(logits)`. By default a decision is asked of the first output that is named like one."""
        match = _NAME.fullmatch(text)
        if not match:
            hint = suggest(text, ["top1", "top5", *_BY_OUTPUT, "rank", "boxes"])
            raise ConfigError(f'there is no such metric. {hint} Or name a function, as "mine.py:score".')
        self.kind = match[1]
        self.output: str | None = match["output"]
        self._count = int(match["count"] or 0)
        if self.output and self.output not in outputs:
            raise ConfigError(f"there is no output {self.output!r}. {suggest(self.output, outputs)}")
        if not self.output and (self._count or self.kind in ("iou", "rank")):
            words = "masks?|seg[a-z]*" if self.kind == "iou" else _DECISIONS
            self.output = min(outputs, key=lambda name: not is_named(name, words), default=None)

    def scores(self, outputs: Tensors, batch: int) -> Array:
        """Gives what `rank` orders: a row's score, or of two classes how far the second is ahead."""
        rows = outputs[str(self.output)].astype(np.float64)
        if rows.size not in (batch, 2 * batch):
            raise ConfigError(f"{self.output!r} is {show_shape(rows.shape)}, and not one score a row. Name another.")
        return np.diff(rows.reshape(batch, -1), prepend=0)[:, -1]

    def figures(
        self, actual: Tensors, expected: Tensors, rules: Mapping[str, OutputRule], batch: int, kept: Array | None = None
    ) -> list[float]:
        """A row with nothing to agree on, such as no box on either side, gives none."""
        names = [self.output] if self.output else [name for name in expected if not rules[name].ignore]
        if self.kind == "boxes":
            return _matched_boxes(actual, expected, names)
        names = [name for name in names if dtypes.is_float(expected[name])] or names
        if self.kind == "pooled_cosine":
            actual, expected = ({name: _pooled(side[name], kept) for name in names} for side in (actual, expected))
        if self.kind.endswith("cosine"):
            vectors = [name for name in names if expected[name].size not in (1, batch)]
            if not vectors:
                raise ConfigError(f"{names[0]!r} is one number, and a cosine sees only its sign. Use `psnr` instead.")
            names = vectors
        each = []
        for name in names:
            got, wanted = actual[name], expected[name]
            axis = rules[name].axis
            if axis is not None and not -wanted.ndim <= axis < wanted.ndim:
                raise ConfigError(f"{name!r} has {wanted.ndim} axes. Correct its `axis`.")
            if got.shape != wanted.shape:
                each.append(np.zeros(1))
            elif wanted.size:
                each.append(self._by_row(got, wanted, axis, batch))
        if len(set(map(len, each))) > 1:
            return [float(np.min([figures.mean() for figures in each if figures.size]))]
        return np.min(each, axis=0).tolist() if each else []

    def _by_row(self, got: Array, wanted: Array, axis: int | None, batch: int) -> Array:
        if dtypes.is_float(wanted):
            got, wanted = got.astype(np.float32), wanted.astype(np.float32)
        if axis is not None and axis >= 0:  # It then stays the same axis if a batch is put in front.
            axis -= wanted.ndim
        if wanted.shape[:1] != (batch,):
            got, wanted = got[None], wanted[None]
        if wanted.ndim == 1:
            got, wanted = got[:, None], wanted[:, None]
        if self._count:
            return _top(self._count, got, wanted, axis)
        return _BY_OUTPUT[self.kind](got, wanted, axis)


def figure_of(
    metric: str, values: Sequence[float], least: float, by_sample: Sequence[tuple[float, str]], may_be_a_share: bool
) -> Figure:
    """Hits and misses get Wilson's interval, and other values the normal one."""
    count = len(values)
    mean = round(statistics.fmean(values), 12)
    if may_be_a_share and set(values) <= {0, 1}:
        centre = (mean * count + _Z**2 / 2) / (count + _Z**2)
        reach = _Z * math.sqrt(mean * (1 - mean) * count + _Z**2 / 4) / (count + _Z**2)
    else:
        centre = mean
        reach = _Z * float(np.std(values)) / math.sqrt(max(count - 1, 1))
    low = tuple((sample, value) for value, sample in sorted(by_sample)[:_WORST] if value < max(mean, least))
    return Figure(metric, mean, round(centre - reach, 12), round(centre + reach, 12), least, count, low)
