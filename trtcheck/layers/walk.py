"""Following one call through the graph, with each layer judged on the very inputs that it had.

A tensor may have been matched wrongly, so none is blamed by its own error alone. It waits as a doubt, and a later one
decides: if that follows from the doubt and not from the reference's own value, the match was right.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtcheck.core import Array, LayerError, Mask, RunError, Tensors, all_finite
from trtcheck.core.arrays import converted
from trtcheck.judge.padding import Padding
from trtcheck.layers.pieces import Piece, Standard, distance

NEAR = 0.3
"""Unrelated values are about 0.7 apart. Beyond this, the values no longer tell a tensor or its layout for sure."""
_MOST_DOUBTS = 8
_UNSCALED = 100  # A tensor that is this far off is a sum of integers that still lacks its scale.
_TRIED_TOGETHER = 4  # Attention reads three tensors and a bias.


class _Taken(NamedTuple):
    piece: Piece
    layer: LayerError
    pure: Array


class _Suspect(NamedTuple):
    """Holds a blamed tensor, with the walk as it was before it."""

    name: str
    is_finite: bool
    held: dict[str, Array]
    pure: dict[str, Array]


class Walk:
    def __init__(self, standard: Standard, inputs: Tensors, masks: Mapping[str, Mask]) -> None:
        self.standard = standard
        self.graph = standard.plain
        self._padding = Padding(masks, inputs)
        self.held = dict(inputs)
        """The subject has made these tensors, and later layers start from them."""
        self._layers: dict[str, LayerError] = {}
        self._guesses: set[str] = set()
        self._astray: set[str] = set()
        """These may be held in a wrong layout, so a layer that reads one may only look wrong."""
        self._unsure: set[str] = set()
        self._pure = dict(inputs)
        """It has the same tensors as the reference makes them by itself."""
        self._doubts: dict[str, _Taken] = {}
        self._suspects: deque[_Suspect] = deque(maxlen=2)

    @property
    def doubts(self) -> dict[str, Array]:
        return {name: doubt.piece.actual for name, doubt in self._doubts.items()}

    @property
    def layers(self) -> tuple[LayerError, ...]:
        """One that may only look wrong is left out, unless the fault that it lay behind has been undone."""
        sure = [layer for name, layer in self._layers.items() if name not in self._unsure]
        return tuple(sure if any(layer.fault for layer in sure) else self._layers.values())

    def take(self, name: str, actual: Array, *, own: Array | None = None, is_guess: bool = False) -> None:
        """Takes what the subject has made of this tensor. Those before it in the graph come first.

        `own` is what the reference makes of the held tensors, if that is known.
        """
        if actual.dtype.name in ("float16", "bfloat16"):  # Each run and each norm would widen it again.
            actual = converted(actual, np.float32)
        taken = self._judged(name, actual, self.held, self._pure, own)
        is_unscaled = is_guess and taken.layer.error > _UNSCALED and all_finite(actual)
        if is_unscaled or (taken.piece.actual.shape != taken.pure.shape and name not in self.graph.outputs):
            return
        if is_guess:
            self._guesses.add(name)
        upstream = self.graph.needed([name], self.held)[1] - {name}
        pending = [other for other in self._doubts if other in upstream]
        # A doubt that leaves no trace here says nothing: a Softmax takes no notice of a shift.
        traced = [other for other in pending if taken.piece.is_doubtful or self._shows_in(taken, other)]
        if confirmed := self._explanation(taken.piece, traced[-_TRIED_TOGETHER:]):
            for other in confirmed:
                self._accept(self._doubts.pop(other))
            taken = self._judged(name, actual, self.held, self._pure)

        if taken.piece.is_doubtful:
            taken = self._outside_padding(taken)
        if not taken.piece.is_doubtful or name in self.graph.outputs:
            self._accept(taken)
            if self._doubts:  # One that another layer still reads may yet be borne out.
                live = self.graph.live(self.held) - self.held.keys()
                self._doubts = {other: doubt for other, doubt in self._doubts.items() if other in live}
            self.graph.release(self.held, self._pure)
        elif name not in self._doubts or taken.layer.error < self._doubts[name].layer.error:
            self._doubts = dict([*self._doubts.items(), (name, taken)][-_MOST_DOUBTS:])

    def _judged(self, name: str, actual: Array, held: Tensors, pure: Tensors, own: Array | None = None) -> _Taken:
        own = self._computed(name, held) if own is None else own
        alone = self._computed(name, pure)
        if actual.size == own.size and name not in self.graph.outputs:  # A Gemm stands for a MatMul.
            actual = actual.reshape(own.shape)
        piece = Piece(self.standard, name, actual, held, own)
        label, nodes = self.standard.describe(name, held)
        # The subject's quantizers are part of its own error, and so of what is allowed.
        allowed = piece.score.allowed + distance(piece.expected, own)
        return _Taken(
            piece, LayerError(name, label, nodes, distance(actual, own), allowed, distance(actual, alone)), alone
        )

    def _computed(self, name: str, given: Tensors) -> Array:
        return self.graph.run([name], given)[name]

    def _outside_padding(self, taken: _Taken) -> _Taken:
        """What differs only where outputs are not compared gets the reference's values there."""
        piece = taken.piece
        places = self._padding.places(piece.name, piece.actual.shape)
        if piece.expected is None or piece.expected.shape != piece.actual.shape or not places.any():
            return taken
        outside = self._judged(piece.name, np.where(places, piece.expected, piece.actual), self.held, self._pure)
        return taken if outside.piece.is_doubtful else outside

    def _shows_in(self, taken: _Taken, doubt: str) -> bool:
        return taken.piece.score.error > self._doubts[doubt].piece.score.error / 4 > 0

    def _explanation(self, piece: Piece, pending: Sequence[str]) -> Sequence[str]:
        """Gives the fewest doubts that this tensor follows from."""
        if not pending:
            return ()
        best: Sequence[str] = ()
        least = distance(piece.expected, piece.actual)
        for count in range(1, len(pending) + 1):
            for names in itertools.combinations(pending, count):
                given = self.held | {name: self.doubts[name] for name in names}
                with contextlib.suppress(RunError):
                    error = distance(self.standard.quantized.run([piece.name], given)[piece.name], piece.actual)
                    if error < least / 2:
                        best, least = names, error
        return best

    def _accept(self, taken: _Taken) -> None:
        piece, layer, pure = self._unless_it_undoes(taken)
        name = piece.name
        reads_astray = not self._astray.isdisjoint(piece.inputs)
        if reads_astray and piece.finding:
            layer = replace(layer, fault=piece.finding.summary)
            self._astray.add(name)
            self._unsure.add(name)
        elif fault := piece.fault():
            self._suspects.append(_Suspect(name, all_finite(piece.actual), dict(self.held), dict(self._pure)))
            error = piece.score.error or layer.error
            layer = replace(layer, fault=fault, error=error, allowed=piece.score.allowed)
            self._astray |= self._guesses & {name}
        else:  # Probes may have widened it.
            layer = replace(layer, allowed=max(layer.allowed, piece.score.allowed))
            if reads_astray and layer.so_far >= NEAR:
                self._astray.add(name)
        self._layers[name] = layer
        self.held[name] = piece.actual
        self._pure[name] = pure

    def _unless_it_undoes(self, taken: _Taken) -> _Taken:
        """An error that a later layer cancels is no fault, and all up to there becomes one layer.

        A factor or a bias may have been moved, and a Tanh makes nothing of an overflow.
        """
        name, actual = taken.piece.name, taken.piece.actual
        is_wrong = bool(taken.piece.finding)
        starts = []
        for suspect in self._suspects:
            is_absorbed = not suspect.is_finite and self._is_finite_from(taken.piece)
            if (is_wrong or is_absorbed) and suspect.name in self._layers:
                between = self.graph.needed([name], suspect.held)[1] - suspect.held.keys()
                if suspect.name in between:
                    own = self._computed(name, suspect.held)
                    starts.append((distance(actual, own), suspect, between, own))
        if not starts:
            return taken
        # From before a real fault in a small branch it may look nearly right too, but less so.
        error, suspect, between, own = min(starts, key=lambda start: start[0])
        if is_wrong and error >= taken.layer.error / 2:
            return taken
        whole = self._judged(name, actual, suspect.held, suspect.pure, own)
        if not is_wrong and whole.piece.fault():
            return taken
        self.held = suspect.held | {key: value for key, value in self.held.items() if key not in between}
        self._pure |= suspect.pure
        self._layers = {key: layer for key, layer in self._layers.items() if key not in between}
        self._astray -= between
        return whole

    def _is_finite_from(self, piece: Piece) -> bool:
        """Tells whether all that later layers start from is finite, once this tensor is held."""
        held = self.held | {piece.name: piece.actual}
        return all(all_finite(held[name]) for name in held.keys() & self.graph.live(held))
