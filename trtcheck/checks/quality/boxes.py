"""Matched boxes: the share of either side's confident detections that the other side has too."""

from collections.abc import Iterator, Sequence

import numpy as np

from trtcheck.core import Array, ConfigError, Tensors, dtypes

_CONFIDENT, _OVERLAP = 0.25, 0.5
# A partner may have less of a score, since one near the threshold falls on either side of it.
_PLAUSIBLE = _CONFIDENT / 2


def agreement(actual: Tensors, expected: Tensors, names: Sequence[str]) -> list[float]:
    """Gives a figure for each image that has any such detection."""
    tables = (name for name in names if expected[name].ndim in (2, 3) and expected[name].shape[-1] in (4, 6))
    ranked = sorted(tables, key=lambda name: ("box" not in name.lower(), expected[name].shape[-1]))
    if not (name := next((name for name in ranked if dtypes.is_float(expected[name])), None)):
        raise ConfigError(
            "no output holds boxes: rows of four coordinates, or of those, a score and a class. "
            'Decode them in a function of your own, as "mine.py:score".'
        )
    corners = expected[name][..., :4].astype(np.float32)
    is_centred = bool(corners.size) and (corners[..., 2:] < corners[..., :2]).any(-1).mean() > 0.25
    sides = (_detections(side, name, is_centred=is_centred) for side in _decoded(actual, expected, name))
    shares = (_matched(got, wanted) for got, wanted in zip(*sides, strict=True))
    return [share for share in shares if share is not None]


def _decoded(actual: Tensors, expected: Tensors, name: str) -> Sequence[Tensors]:
    """A score for each class, as DETR gives, becomes the best one and its class."""
    rows = expected[name].shape[:-1]
    beside = {key: value for key, value in expected.items() if key != name and dtypes.is_float(value)}
    key = next((key for key, value in beside.items() if value.shape[:-1] == rows and value.shape[-1] > 1), None)
    if not key or expected[name].shape[-1] != 4 or any(value.shape in (rows, (*rows, 1)) for value in beside.values()):
        return actual, expected
    are_logits = not ((expected[key] >= 0) & (expected[key] <= 1)).all()
    has_background = np.mean(expected[key].argmax(-1) == expected[key].shape[-1] - 1) > 0.5 if all(rows) else False

    def best(side: Tensors) -> Tensors:
        scores = side[key].astype(np.float64)
        if are_logits:
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        scores = scores[..., :-1] if has_background else scores
        return {name: side[name], f"{name} score": scores.max(-1), f"{name} class": scores.argmax(-1)}

    return best(actual), best(expected)


def _detections(outputs: Tensors, name: str, *, is_centred: bool) -> Iterator[Array]:
    """Gives each image's rows of two corners, a score and a class. Outputs with as many rows have the last two."""
    table = outputs[name].astype(np.float64)
    others = [value for key, value in outputs.items() if key != name]
    if table.shape[-1] == 4:
        columns = [value for value in others if value.shape in (table.shape[:-1], (*table.shape[:-1], 1))]
        floats = [value for value in columns if dtypes.is_float(value)]
        # Some exports give their classes as floats, after the scores.
        rest = [value for value in columns if not dtypes.is_float(value)] or floats[1:]
        scores, classes = (found[0] if found else np.ones(1) for found in (floats, rest))
        added = (np.resize(column.astype(np.float64), (*table.shape[:-1], 1)) for column in (scores, classes))
        table = np.concatenate([table, *added], -1)
    images = table if table.ndim == 3 else table[None]
    counts = (
        value for value in others if value.dtype.kind == "i" and value.size == len(images) and images.shape[1] > 1
    )
    for rows, count in zip(images, next(counts, np.full(len(images), images.shape[1])).reshape(-1), strict=True):
        if is_centred:
            rows = np.concatenate([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2, rows[:, 4:]], 1)
        yield rows[:count][rows[:count, 4] >= _PLAUSIBLE]


def _matched(got: Array, wanted: Array) -> float | None:
    """Pairs are made in the order of their overlap."""
    first, second = got[:, None], wanted[None]
    shared = np.clip(
        np.minimum(first[..., 2:4], second[..., 2:4]) - np.maximum(first[..., :2], second[..., :2]), 0, None
    ).prod(-1)
    areas = ((side[..., 2:4] - side[..., :2]).prod(-1) for side in (first, second))
    overlaps = np.where((first[..., :4] == second[..., :4]).all(-1), 1, shared / np.maximum(sum(areas) - shared, 1e-30))
    overlaps *= first[..., 5] == second[..., 5]
    has_partner = np.zeros(len(got), bool), np.zeros(len(wanted), bool)
    while overlaps.max(initial=0) >= _OVERLAP:
        ours, theirs = np.unravel_index(overlaps.argmax(), overlaps.shape)
        has_partner[0][ours] = has_partner[1][theirs] = True
        overlaps[ours], overlaps[:, theirs] = 0, 0
    confident = np.concatenate(
        [found[rows[:, 4] >= _CONFIDENT] for found, rows in zip(has_partner, (got, wanted), strict=True)]
    )
    return float(confident.mean()) if confident.size else None
