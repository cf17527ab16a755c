"""Pieces of a failing engine's graph. Each becomes an engine of its own, with the calls to try on it."""

import contextlib
import functools
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtcheck.building import making
from trtcheck.building.recipe import Recipe
from trtcheck.cli.common import say
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target
from trtcheck.core import (
    DTYPES,
    Array,
    Bounds,
    Call,
    Case,
    Category,
    LayerError,
    RunError,
    Tensors,
    TrtcheckError,
    counted,
    tensors,
)
from trtcheck.failures.tries import TRIES_WITH_HISTORY, has_failed, try_again
from trtcheck.graph import cut, protobuf
from trtcheck.graph import model as models
from trtcheck.graph.flow import PLUMBING, Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import dtype_of, name_of, names_of, outputs_of
from trtcheck.judge.tolerance import VACUOUS
from trtcheck.runtimes import ort
from trtcheck.session.session import Session

REFERENCE = "piece.onnx"
SOURCE = "piece.source.onnx"


class FailingPiece(NamedTuple):
    nodes: list[ir.Node]
    outputs: Sequence[str]
    session: Session
    calls: list[Call]


class Locator:
    """Cuts the reference and the engine's source at the same tensors. `nodes` are those that data flows through."""

    def __init__(
        self, whole: Session, recipe: Recipe, cases: Sequence[Case], scratch: Path, pairs: Mapping[str, str]
    ) -> None:
        """`pairs` has the source's tensor for each of the reference. With none, the source is its own reference."""
        assert whole.target.onnx
        self._path = whole.target.onnx if pairs else recipe.source.path
        self._whole = whole
        self._recipe = recipe
        self._cases = cases
        self._scratch = scratch
        self._calls = [whole.inputs(case) for case in cases]
        reference, source = (protobuf.with_types(models.load(path)) for path in (self._path, recipe.source.path))
        if pairs:
            _rename(source, pairs)
        self._reference, self._source = cut.Cutter(reference), cut.Cutter(source)
        self._data = Flow(reference).data
        self._wide = reference.clone()
        widen(self._wide)
        self._outputs = self._reference.outputs
        self.nodes = self._computing(self._outputs, ())
        self._theirs = self._source.values
        results = names_of(value for value in outputs_of(self.nodes) if dtype_of(value) in DTYPES)
        self._cuttable = [name for name in results if dtype_of(self._theirs.get(name)) in DTYPES]
        self.builds = self.unbuilt = 0
        self._best: FailingPiece | None = None

    def cut_out(self, layer: LayerError) -> FailingPiece | None:
        """Gives the layer by itself, or else with all before it, if either fails."""
        own = set(layer.nodes)
        before = [node for node in self.nodes if name_of(node) not in own and node.op_type not in PLUMBING]
        if not self._fails(before, [layer.tensor]):
            self._fails([], [layer.tensor])
        return self._best

    def bisect(self) -> FailingPiece | None:
        """Finds the piece's end, and then its start. Gives None if even the whole graph passes once rebuilt."""
        if not self._fails([], self._outputs):
            return None
        end = _first(len(self.nodes), lambda end: self._fails([], self._frontier(end)))
        assert self._best
        outputs = self._best.outputs
        blamed = [found.tensor for found in self._best.calls[-1].verdict.findings if found.tensor in outputs]
        if blamed and len(outputs) > 1 and self._fails([], blamed[-1:]):
            outputs = blamed[-1:]
        # Most faults lie in one node, so that is tried before the bisection.
        if end > 1 and not self._fails(self.nodes[: end - 1], outputs):
            _first(end - 1, lambda start: not self._fails(self.nodes[:start], outputs))
        return self._best

    def _fails(self, before: Sequence[ir.Node], outputs: Sequence[str]) -> bool:
        """Tries the piece between these nodes and `outputs`. Only the files of the last that fails stay."""
        given = set(self._cuttable_in(before)).difference(outputs)
        if not (nodes := self._computing(outputs, given)):
            return False
        self.builds += 1
        folder = self._scratch / str(self.builds)
        try:
            target, cases = self._make(given, outputs, folder)
            session = Session(target, self._whole.worker)
            calls = try_again(session, session.replay, cases, TRIES_WITH_HISTORY if len(cases) > 1 else 1)
            outcome = "cannot be judged" if calls[-1].verdict.unchecked else "passes"
            if has_failed(calls):
                outcome = "fails"
        except TrtcheckError as error:
            if not self._best and outputs == self._outputs:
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

    def _cuttable_in(self, nodes: Sequence[ir.Node]) -> list[str]:
        results = set(names_of(outputs_of(nodes)))
        return [name for name in self._cuttable if name in results]

    def _frontier(self, end: int) -> list[str]:
        """Gives all that the first `end` nodes hand on to the rest, so that no fault among them is lost."""
        later = set(self._outputs).union(*map(cut.reads, self.nodes[end:]))
        for node in reversed(self.nodes[:end]):  # What cannot be cut at is handed on as its own operands.
            if later.intersection(names_of(node.outputs)).difference(self._cuttable):
                later |= cut.reads(node)
        return [name for name in self._cuttable_in(self.nodes[:end]) if name in later]

    def _computing(self, outputs: Sequence[str], given: Collection[str]) -> list[ir.Node]:
        needed = self._reference.needed(outputs, given)[0]
        return [node for node in needed if self._data.intersection(node.outputs)]

    def _make(self, given: set[str], outputs: Sequence[str], folder: Path) -> tuple[Target, list[Case]]:
        """Writes and builds the piece that computes `outputs` from the tensors in `given`."""
        whole = self._whole.target
        read = self._reference.needed(outputs, given)[1] | self._source.needed(outputs, given)[1]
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
            shapes[name] = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*limits, strict=True))
        folder.mkdir()
        engine = source = folder / SOURCE
        for cutter, path in ((self._reference, folder / REFERENCE), (self._source, source)):
            model = cutter.piece(outputs, kept + inner, with_unread=True)
            for value in outputs_of(model.graph):
                value.shape = None
            for value in model.graph.inputs[len(kept) :]:
                value.shape = ir.Shape(shapes[str(value.name)])
            models.save(model, path)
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
        cases = []
        for index, case in enumerate(self._cases):
            # These are no one's samples, so a piece whose reference is not finite cannot be judged, and does not fail.
            category: Category = "extreme" if case.category == "extreme" else "ordinary"
            cases.append(replace(case, sample=str(path), sample_index=index, category=category, label=""))
        return cases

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


def _rename(source: ir.Model, pairs: Mapping[str, str]) -> None:
    """Makes the source share a name with the reference only where they correspond. Two exports may give one to both."""
    names = {theirs: name for name, theirs in pairs.items()}
    for value in [*source.graph.initializers.values(), *outputs_of(source.graph)]:
        if value.name and not value.is_graph_output():
            value.name = names.get(value.name) or f"{value.name}~source"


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
