"""Pieces of a failing engine's graph. Each becomes an engine of its own, with the calls to try on it."""

import bisect
import contextlib
import functools
import itertools
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtcheck.building import making
from trtcheck.building.recipe import Recipe
from trtcheck.checks.run import CheckRun, Options
from trtcheck.cli.common import say, show
from trtcheck.cli.replay import TRIES, Piece
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target
from trtcheck.core import (
    DTYPES,
    Array,
    Bounds,
    Call,
    Case,
    LayerError,
    RunError,
    Tensors,
    TrtcheckError,
    counted,
    nearby,
    tensors,
)
from trtcheck.failures.failure import Failure
from trtcheck.failures.tries import TRIES_WITH_HISTORY, has_failed, try_again
from trtcheck.graph import cut, protobuf
from trtcheck.graph import model as models
from trtcheck.graph.flow import CASTS, PLUMBING, Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import array_of, constant_of, dtype_of, is_float, name_of, names_of, outputs_of
from trtcheck.judge.tolerance import VACUOUS
from trtcheck.runtimes import ort
from trtcheck.session.session import Session
from trtcheck.store.folder import Folder, ListedFolder
from trtcheck.store.writes import Folders

PRIVATE = Path(".trtcheck/located")
_REFERENCE = "piece.onnx"
_SOURCE = "piece.source.onnx"
_LISTED = 12
_NO_STEP = {*CASTS, "Identity", "QuantizeLinear", "DequantizeLinear", "Constant"}


class FailingPiece(NamedTuple):
    nodes: list[ir.Node]
    outputs: Sequence[str]
    session: Session
    calls: list[Call]

    def keep(self, out: Path, seed: int) -> None:
        """Copies it out of the scratch folder, and gives it a bundle that points at its new place."""
        old = self.session.target
        folder = ListedFolder(out)
        folder.write({path.name: path for path in old.folder.iterdir()})
        target = replace(old, engine=out / old.engine.name, reference=out / _REFERENCE, folder=out)
        if old.settings.build_from:
            target = target.with_settings(build_from=str(out / _SOURCE))
        session = Session(target, self.session.worker)
        cases = [call.case for call in self.calls]
        run = CheckRun(session, Piece(), cases[-1].profile, Options(seed, folders=Folders(failures=out)))
        # The bundle wants outputs that are wrong, and a failure may take a few tries to show.
        calls = try_again(session, session.replay, cases, TRIES)
        report = run.report(Failure(calls if has_failed(calls) else self.calls))
        say(f"The piece is in {nearby(out)}: {_REFERENCE} is the reference's, and {_SOURCE} the engine's.", "")
        show(str(report))
        for entry in run.writes:
            folder.write({f"{entry['name']}/{name}": data for name, data in entry["files"].items()})
        if out.parent == PRIVATE.absolute():
            Folder(out.parents[1]).hide_from_git()


class Locator:
    """Cuts the reference and the engine's source at the same tensors."""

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
        self._calls = list(map(whole.inputs, cases))
        reference, source = (protobuf.with_types(models.load(path)) for path in (self._path, recipe.source.path))
        self._has_two_files = bool(pairs)
        if pairs:
            _rename(source, pairs)
        self._reference, self._source = cut.Cutter(reference), cut.Cutter(source)
        self._data = Flow(reference).data
        self._wide = reference.clone()
        widen(self._wide)
        self._outputs = self._reference.outputs
        self._nodes = self._computing(self._outputs, ())
        results = names_of(value for value in outputs_of(self._nodes) if dtype_of(value) in DTYPES)
        self._cuttable = [name for name in results if dtype_of(self._source.values.get(name)) in DTYPES]
        self._builds = self._unbuilt = 0
        self._best: FailingPiece | None = None

    def cut_out(self, layer: LayerError) -> FailingPiece | None:
        """Gives the layer by itself, or else with all before it, if either fails."""
        before = [node for node in self._nodes if name_of(node) not in layer.nodes and node.op_type not in PLUMBING]
        return self._fails(before, [layer.tensor]) or self._fails([], [layer.tensor])

    def bisect(self) -> FailingPiece | None:
        """Finds the piece's end, and then its start. Gives None if even the whole graph passes once rebuilt."""
        if not self._fails([], self._outputs):
            return None
        nodes = self._nodes
        last = bisect.bisect_left(
            range(1, len(nodes)), True, key=lambda end: bool(self._fails([], self._frontier(end)))
        )
        assert self._best
        outputs = self._best.outputs
        blamed = [found.tensor for found in self._best.calls[-1].verdict.findings if found.tensor in outputs]
        if blamed and len(outputs) > 1 and self._fails([], blamed[-1:]):
            outputs = blamed[-1:]
        # Most faults lie in one node, so that is tried before the bisection.
        if last and not self._fails(nodes[:last], outputs):
            bisect.bisect_left(range(1, last), True, key=lambda start: not self._fails(nodes[:start], outputs))
        return self._best

    def explain(self, piece: FailingPiece) -> None:
        labels = [f"  {cut.label(node)}" for node in piece.nodes]
        if len(labels) > _LISTED:  # It loses its middle, since a fault may lie at either end.
            labels[_LISTED // 2 : -_LISTED // 2] = [f"  ... {len(labels) - _LISTED} more"]
        say(
            "",
            f"The smallest piece found to fail, in {counted(self._builds, 'build')}, "
            f"has {len(piece.nodes)} of {counted(len(self._nodes), 'node')}:",
            *labels,
        )
        if self._has_two_files:
            for line in itertools.islice(_differences(piece.session.target.folder), _LISTED):
                say(line)
        elif len(piece.nodes) > 1 and self._builds > 2:
            say(
                "Cutting further hides the fault: it needs these nodes together, "
                "as one in a fusion or in a choice of kernel does."
            )
        if self._unbuilt:
            say(f"{counted(self._unbuilt, 'piece')} could not be built or judged, so a smaller one may fail too.")

    def _fails(self, before: Sequence[ir.Node], outputs: Sequence[str]) -> FailingPiece | None:
        """Tries the piece between these nodes and `outputs`. Only the files of the last that fails stay."""
        given = set(self._cuttable_in(before)).difference(outputs)
        if not (nodes := self._computing(outputs, given)):
            return None
        self._builds += 1
        (folder := self._scratch / str(self._builds)).mkdir()
        try:
            target, cases = self._make(given, outputs, folder)
            session = Session(target, self._whole.worker)
            calls = try_again(session, session.replay, cases, TRIES_WITH_HISTORY if cases[1:] else 1)
            outcome = "cannot be judged" if calls[-1].verdict.unchecked else "passes"
            if has_failed(calls):
                outcome = "fails"
        except TrtcheckError as error:
            if not self._best and outputs == self._outputs:
                raise
            outcome = f"cannot be built or run: {error.summary}"
        say(f"build {self._builds}: {counted(len(nodes), 'node')}, up to {cut.label(nodes[-1])}: {outcome}")
        if outcome != "fails":
            self._unbuilt += outcome != "passes"
            shutil.rmtree(folder, ignore_errors=True)
            return None
        if self._best:
            shutil.rmtree(self._best.session.target.folder, ignore_errors=True)
        self._best = FailingPiece(nodes, outputs, session, calls)
        return self._best

    def _cuttable_in(self, nodes: Sequence[ir.Node]) -> list[str]:
        results = set(names_of(outputs_of(nodes)))
        return [name for name in self._cuttable if name in results]

    def _frontier(self, end: int) -> list[str]:
        """Gives all that the first `end` nodes hand on to the rest, so that no fault among them is lost."""
        made = self._cuttable_in(self._nodes[:end])
        later = set(self._outputs).union(*map(cut.reads, self._computing(self._outputs, set(made))))
        return [name for name in made if name in later]

    def _computing(self, outputs: Sequence[str], given: Collection[str]) -> list[ir.Node]:
        """Leaves out the nodes that no data flows through."""
        return [node for node in self._reference.needed(outputs, given)[0] if self._data.intersection(node.outputs)]

    def _make(self, given: set[str], outputs: Sequence[str], folder: Path) -> tuple[Target, list[Case]]:
        """Writes and builds the piece that computes `outputs` from the tensors in `given`."""
        whole = self._whole.target
        description = self._whole.description
        read = self._reference.needed(outputs, given)[1] | self._source.needed(outputs, given)[1]
        inner = [name for name in self._cuttable if name in read and name in given]
        # A piece that does not read a mask still takes it, since outputs at its padding are not compared.
        masks = {name: rule for name, rule in whole.settings.inputs.items() if rule.true_is}
        kept = [name for name in description.signature.inputs if name in read or name in masks]
        profiles = [
            {name: profile.bounds[name] for name in kept}
            | {name: _enclosing([shapes[name] for shapes in self._seen_shapes[profile.index]]) for name in inner}
            for profile in description.profiles
        ]
        engine = source = folder / _SOURCE
        for cutter, path in ((self._reference, folder / _REFERENCE), (self._source, source)):
            model = cutter.piece(outputs, kept + inner, with_unread=True)
            for value in outputs_of(model.graph):
                value.shape = None
            for name, value in zip(inner, model.graph.inputs[len(kept) :], strict=True):
                limits = (limit for bounds in profiles for limit in (bounds[name].min, bounds[name].max))
                value.shape = ir.Shape(axis[0] if len(set(axis)) == 1 else None for axis in zip(*limits, strict=True))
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
        target = Target(whole.name, engine, folder / _REFERENCE, settings, folder=folder, is_piece=True)
        return target, self._store_calls(kept, inner, folder / "piece-inputs.safetensors")

    def _store_calls(self, kept: list[str], inner: list[str], path: Path) -> list[Case]:
        """Writes the failing calls as a piece takes them: the inputs in `kept`, and the reference's `inner` tensors."""
        calls = self._calls
        if inner:
            session = self._session(inner, "values")
            calls = [{**inputs, **session.run(inputs)} for inputs in calls]
        dtypes = {name: DTYPES[dtype_of(self._source.values[name])].numpy for name in kept + inner}
        with np.errstate(over="ignore"):
            calls = [{name: call[name].astype(dtypes[name]) for name in dtypes} for call in calls]
        path.write_bytes(tensors.encode(tensors.join(calls)))
        # These are no one's samples, so a piece whose reference is not finite cannot be judged, and does not fail.
        cases = (
            replace(case, sample=str(path), sample_index=index, label="") for index, case in enumerate(self._cases)
        )
        return [case if case.category == "extreme" else replace(case, category="ordinary") for case in cases]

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


def _enclosing(shapes: list[Array]) -> Bounds:
    """Gives the tightest bounds around the shapes, with the first as opt."""
    return Bounds(*(tuple(row.tolist()) for row in (np.min(shapes, 0), shapes[0], np.max(shapes, 0))))


def _differences(folder: Path) -> Iterator[str]:
    """Names the weights that only the reference's piece has, and the operators that either has more of."""
    graphs = [models.read(folder / name).graph for name in (_REFERENCE, _SOURCE)]
    ours, theirs = map(_weights, graphs)
    for name, own in ours.items():
        if not any(
            own.shape == other.shape and np.allclose(own, other, rtol=2**-7, atol=1e-6) for other in theirs.values()
        ):
            yield f"The engine's ONNX file has no weight there that equals the reference's {name!r}."
    before, after = (Counter(node.op_type for node in graph if node.op_type not in _NO_STEP) for graph in graphs)
    for word, counts in (("fewer", before - after), ("more", after - before)):
        if listed := ", ".join(f"{count} {operator}" for operator, count in counts.items()):
            yield f"Compared with the reference, the engine's ONNX file has {listed} {word} there."


def _weights(graph: ir.Graph) -> dict[str | None, Array]:
    """Each is sorted, since one export may store a matrix transposed."""
    operands = (value for node in graph.all_nodes() for value in node.inputs if value and is_float(value))
    arrays = {value.name: array_of(value) for value in operands if constant_of(value) is not None}
    return {name: np.sort(array.astype(np.float32), None) for name, array in arrays.items() if array.size > 1}
