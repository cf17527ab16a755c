"""Bisecting a failing engine's graph. Each piece becomes an engine of its own, with the calls to try on it."""

import contextlib
import functools
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtcheck.building import making
from trtcheck.building.recipe import Recipe
from trtcheck.building.wanted import CONVERTED
from trtcheck.cases import corners
from trtcheck.cli.common import say
from trtcheck.cli.locate.correspondence import align
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target
from trtcheck.core import (
    DTYPES,
    Array,
    Bounds,
    Call,
    Case,
    RunError,
    Tensors,
    TrtcheckError,
    counted,
    tensors,
)
from trtcheck.failures.tries import has_failed, try_again
from trtcheck.graph import cut, protobuf
from trtcheck.graph import model as models
from trtcheck.graph.flow import Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import dtype_of, names_of
from trtcheck.judge.tolerance import VACUOUS
from trtcheck.runtimes import ort
from trtcheck.session.session import Session

REFERENCE = "piece.onnx"
SOURCE = "piece.source.onnx"
_TRIES_WITH_HISTORY = 8


class FailingPiece(NamedTuple):
    nodes: list[ir.Node]
    outputs: Sequence[str]
    session: Session
    calls: list[Call]


class Locator:
    """Cuts the reference and the engine's source at the same tensors. `nodes` are those that data flows through."""

    def __init__(self, whole: Session, recipe: Recipe, cases: Sequence[Case], scratch: Path) -> None:
        assert whole.target.reference
        self._path = whole.target.reference
        self._whole = whole
        self._cases = cases
        self._scratch = scratch
        if not whole.target.is_candidate:
            recipe = making.converted(recipe, scratch / f"source{CONVERTED}")
        self._recipe = recipe
        self._calls = [whole.inputs(case) for case in cases]
        self._reference = protobuf.with_types(models.load(self._path))
        self._source = protobuf.with_types(models.load(recipe.source.path))
        self.has_another_source = recipe.source.path != self._path
        if self.has_another_source:
            # A failing call has been shrunk, and in so small a one unlike tensors can hold the same values.
            space = whole.space(cases[-1].profile)
            usual = whole.prepare(space.case(corners.odd_sizes(space)))
            calls = self._calls[-1:]
            if usual.expected:
                calls.append(usual.inputs)
            align(self._source, self._reference, self._path, calls)
        self._data = Flow(self._reference).data
        self._wide = self._reference.clone()
        widen(self._wide)
        self._outputs = names_of(self._reference.graph.outputs)
        self.nodes = self._computing(self._outputs, ())
        self._theirs = ir.convenience.create_value_mapping(self._source.graph)
        results = names_of(value for node in self.nodes for value in node.outputs if dtype_of(value) in DTYPES)
        self._cuttable = [name for name in results if dtype_of(self._theirs.get(name)) in DTYPES]
        self.builds = self.unbuilt = 0
        self._best: FailingPiece | None = None

    def locate(self) -> FailingPiece | None:
        """Finds the piece's end, and then its start. Gives None if even the whole graph passes once rebuilt."""
        if not self._fails(0, self._outputs):
            return None
        end = _first(len(self.nodes), lambda end: self._fails(0, self._frontier(end)))
        assert self._best
        outputs = self._best.outputs
        blamed = [found.tensor for found in self._best.calls[-1].verdict.findings if found.tensor in outputs]
        if blamed and len(outputs) > 1 and self._fails(0, blamed[-1:]):
            outputs = blamed[-1:]
        # Most faults lie in one node, so that is tried before the bisection.
        if end > 1 and not self._fails(end - 1, outputs):
            _first(end - 1, lambda start: not self._fails(start, outputs))
        return self._best

    def _fails(self, start: int, outputs: Sequence[str]) -> bool:
        """Tries the piece from node `start` to `outputs`. The last that fails is the best, and only its files stay."""
        given = set(self._cuttable_in(self.nodes[:start]))
        if not (nodes := self._computing(outputs, given)):
            return False
        self.builds += 1
        folder = self._scratch / str(self.builds)
        try:
            target, cases = self._make(given, outputs, folder)
            session = Session(target, self._whole.worker)
            calls = try_again(session, session.replay, cases, _TRIES_WITH_HISTORY if len(cases) > 1 else 1)
            outcome = "cannot be judged" if calls[-1].verdict.unchecked else "passes"
            if has_failed(calls):
                outcome = "fails"
        except TrtcheckError as error:
            if not self._best:
                raise
            outcome = f"cannot be built or run: {error.summary}"
        say(f"build {self.builds}: {counted(len(nodes), 'node')}, up to {cut.label(nodes[-1])}: {outcome}")
        if outcome != "fails":
            self.unbuilt += outcome != "passes"
            shutil.rmtree(folder, ignore_errors=True)
            return False
        if self._best:
            shutil.rmtree(self._best.session.target.folder, ignore_errors=True)
        self._best = FailingPiece(nodes, outputs, session, calls)
        return True

    def has_counterpart(self, node: ir.Node) -> bool:
        return any(value.name in self._theirs for value in node.outputs)

    def _cuttable_in(self, nodes: Sequence[ir.Node]) -> list[str]:
        results = set(names_of(value for node in nodes for value in node.outputs))
        return [name for name in self._cuttable if name in results]

    def _frontier(self, end: int) -> list[str]:
        """Gives all that the first `end` nodes hand on to the rest, so that no fault among them is lost."""
        later = set(self._outputs).union(*map(cut.reads, self.nodes[end:]))
        for node in reversed(self.nodes[:end]):  # What cannot be cut at is handed on as its own operands.
            if later.intersection(names_of(node.outputs)).difference(self._cuttable):
                later |= cut.reads(node)
        return [name for name in self._cuttable_in(self.nodes[:end]) if name in later]

    def _computing(self, outputs: Sequence[str], given: Collection[str]) -> list[ir.Node]:
        needed = cut.needed(self._reference, outputs, given)[0]
        return [node for node in needed if self._data.intersection(node.outputs)]

    def _make(self, given: set[str], outputs: Sequence[str], folder: Path) -> tuple[Target, list[Case]]:
        """Writes and builds the piece that computes `outputs` from the tensors in `given`."""
        whole = self._whole.target
        read = cut.needed(self._reference, outputs, given)[1] | cut.needed(self._source, outputs, given)[1]
        inner = [name for name in self._cuttable if name in read and name in given]
        # A piece that does not read a mask still takes it, since outputs at its padding are not compared.
        masks = {name: rule for name, rule in whole.settings.inputs.items() if rule.true_is}
        kept = [name for name in self._whole.description.signature.inputs if name in read or name in masks]
        profiles = [
            {name: profile.bounds[name] for name in kept}
            | {name: _enclosing([shapes[name] for shapes in self._seen_shapes[profile.index]]) for name in inner}
            for profile in self._whole.description.profiles
        ]
        shapes = {}
        for name in inner:
            limits = [limit for bounds in profiles for limit in (bounds[name].min, bounds[name].max)]
            shapes[name] = tuple(axis[0] if len(set(axis)) == 1 else -1 for axis in zip(*limits, strict=True))
        folder.mkdir()
        engine = source = folder / SOURCE
        models.save(cut.piece(self._reference, kept + inner, outputs, shapes), folder / REFERENCE)
        models.save(cut.piece(self._source, kept + inner, outputs, shapes), source)
        if not whole.is_candidate:
            engine = folder / "piece.engine"
            engine.write_bytes(making.by_builder(self._recipe, source, profiles))
        settings = replace(
            whole.settings,
            profiles=ranges(profiles),
            inputs=masks,
            dims={},
            # An inner tensor need not be of use by itself.
            max_tolerance=max(whole.settings.max_tolerance or 0, VACUOUS),
            outputs={name: rule for name, rule in whole.settings.outputs.items() if name in outputs},
            build_from=None if whole.is_candidate else str(source),
            samples=(),
            reference_device="cpu",
        )
        target = Target(whole.name, engine, folder / REFERENCE, settings, folder=folder, is_piece=True)
        return target, self._store_calls(kept, inner, folder / "piece-inputs.safetensors")

    def _store_calls(self, kept: list[str], inner: list[str], path: Path) -> list[Case]:
        """Writes the failing calls as a piece takes them: the inputs in `kept`, and the reference's `inner` tensors."""
        calls = [{name: call[name] for name in kept} for call in self._calls]
        if inner:
            session = self._session(inner, "values")
            for call, inputs in zip(calls, self._calls, strict=True):
                call.update(session.run(inputs))
        with np.errstate(over="ignore"):
            for call in calls:
                for name, value in call.items():
                    call[name] = value.astype(DTYPES[dtype_of(self._theirs[name])].numpy)
        path.write_bytes(tensors.encode(tensors.join(calls)))
        return [
            replace(case, sample=str(path), sample_index=index, category=case.category or "sample", label="")
            for index, case in enumerate(self._cases)
        ]

    def _session(self, names: Sequence[str], view: str) -> ort.Inference:
        return ort.Inference(cut.exposing(self._wide, names, view), self._path, optimize=False, names=names)

    @functools.cached_property
    def _seen_shapes(self) -> dict[int, list[Tensors]]:
        """Gives for each profile every tensor's shape at opt, min and max and in the failing calls."""
        session = self._session(self._cuttable, "shapes")
        seen: dict[int, list[Tensors]] = defaultdict(list)
        spaces = (self._whole.space(profile.index) for profile in self._whole.description.profiles)
        limits = (space.case(space.corner(which)) for space in spaces for which in ("opt", "min", "max"))
        for case in (*limits, *self._cases):
            with contextlib.suppress(RunError):
                seen[case.profile].append(session.run(self._whole.inputs(case)))
        return seen


def _first(high: int, holds: Callable[[int], bool]) -> int:
    """Gives the least value at which `holds` does, given that it does at `high` and not at 0."""
    low = 0
    while high - low > 1:
        middle = (low + high) // 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return high


def _enclosing(shapes: list[Array]) -> Bounds:
    """Gives the tightest bounds around the shapes, with the first as opt."""
    return Bounds(*(tuple(row.tolist()) for row in (np.min(shapes, 0), shapes[0], np.max(shapes, 0))))
