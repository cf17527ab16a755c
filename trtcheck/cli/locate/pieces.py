"""Making a piece of a failing engine's graph into an engine of its own, with the calls to try on it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcheck.cases import corners
from trtcheck.cli.build.making import Maker
from trtcheck.cli.build.wanted import CONVERTED
from trtcheck.cli.locate.correspondence import align
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Target
from trtcheck.core import CORNERS, DTYPES, Bounds, Case, RunError, Shape, Tensors, tensors
from trtcheck.graph import cut, protobuf
from trtcheck.graph import model as models
from trtcheck.graph.flow import Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import dtype_of, names_of
from trtcheck.judge.tolerance import VACUOUS
from trtcheck.runtimes import ort
from trtcheck.session.session import Session

REFERENCE, SOURCE = "piece.onnx", "piece.source.onnx"


class Cutter:
    """Cuts the reference and the engine's source at the same tensors. `nodes` are those that data flows through."""

    def __init__(self, whole: Session, maker: Maker, cases: Sequence[Case], scratch: Path) -> None:
        assert whole.target.reference
        self._whole, self._cases, self._path = whole, cases, whole.target.reference
        self._maker = maker if whole.target.is_candidate else maker.converted(scratch / f"source{CONVERTED}")
        self._calls = [whole.inputs(case) for case in cases]
        source = self._maker.recipe.source.path
        self._reference, self._source = (protobuf.with_types(models.load(path)) for path in (self._path, source))
        self.has_another_source = source != self._path
        if self.has_another_source:
            # A failing call has been shrunk, and in so small a one unlike tensors can hold the same values.
            space = whole.space(cases[-1].profile)
            usual = whole.prepare(space.case(corners.odd_sizes(space)))
            align(
                self._source,
                self._reference,
                self._path,
                [self._calls[-1], *([usual.inputs] if usual.expected else [])],
            )
        self._data, self._wide = Flow(self._reference).data, self._reference.clone()
        widen(self._wide)
        self.outputs = names_of(self._reference.graph.outputs)
        self.nodes = self._computing(self.outputs, ())
        self._theirs = ir.convenience.create_value_mapping(self._source.graph)
        results = names_of(value for node in self.nodes for value in node.outputs if dtype_of(value) in DTYPES)
        self._cuttable = [name for name in results if dtype_of(self._theirs.get(name)) in DTYPES]
        self._shapes: list[list[dict[str, Shape]]] = []

    def has_counterpart(self, node: ir.Node) -> bool:
        return any(value.name in self._theirs for value in node.outputs)

    def frontier(self, end: int) -> list[str]:
        """Gives all that the first `end` nodes hand on to the rest, so that no fault among them is lost."""
        later = set(self.outputs).union(*map(cut.reads, self.nodes[end:]))
        for node in reversed(self.nodes[:end]):  # What cannot be cut at is handed on as its own operands.
            if later.intersection(names_of(node.outputs)).difference(self._cuttable):
                later |= cut.reads(node)
        return [
            name
            for node in self.nodes[:end]
            for name in names_of(node.outputs)
            if name in later and name in self._cuttable
        ]

    def members(self, start: int, outputs: Sequence[str]) -> list[ir.Node]:
        return self._computing(outputs, self._given(start))

    def _computing(self, outputs: Sequence[str], given: Collection[str]) -> list[ir.Node]:
        return [
            node for node in cut.needed(self._reference, outputs, given)[0] if self._data.intersection(node.outputs)
        ]

    def make(self, start: int, outputs: Sequence[str], folder: Path) -> tuple[Target, list[Case]]:
        """Writes and builds the piece from node `start` to `outputs`."""
        whole, original = self._whole, self._whole.description.signature.inputs
        read = set().union(
            *(cut.needed(model, outputs, self._given(start))[1] for model in (self._reference, self._source))
        )
        inner = [name for name in self._cuttable if name in read and name in self._given(start)]
        # A piece that does not read a mask still takes it, since outputs at its padding are not compared.
        masks = {name: rule for name, rule in whole.target.settings.inputs.items() if rule.true_is}
        kept = [name for name in original if name in read or name in masks]
        profiles = [{name: profile.bounds[name] for name in kept} for profile in whole.description.profiles]
        shapes = {}
        for name in inner:
            for bounds, seen in zip(profiles, self._seen_shapes(), strict=True):
                rows = np.array([entry[name] for entry in seen], np.int64).reshape(len(seen), -1)
                bounds[name] = Bounds(*(tuple(row.tolist()) for row in (rows.min(0), rows[0], rows.max(0))))
            sizes = zip(
                *(corner for bounds in profiles for corner in (bounds[name].min, bounds[name].max)), strict=True
            )
            shapes[name] = tuple(axis[0] if len(set(axis)) == 1 else -1 for axis in sizes)
        folder.mkdir(parents=True, exist_ok=True)
        reference, source = folder / REFERENCE, folder / SOURCE
        for model, path in ((self._reference, reference), (self._source, source)):
            models.save(cut.piece(model, [*kept, *inner], outputs, shapes), path)
        session = self._session(inner, "values") if inner else None
        calls: list[Tensors] = []
        for call in self._calls:
            values = {**{name: call[name] for name in kept}, **(session.run(call) if session else {})}
            with np.errstate(over="ignore"):
                calls.append(
                    {name: value.astype(DTYPES[dtype_of(self._theirs[name])].numpy) for name, value in values.items()}
                )
        (stored := folder / "piece-inputs.safetensors").write_bytes(tensors.encode(tensors.join(calls)))
        rules = {name: rule for name, rule in whole.target.settings.outputs.items() if name in outputs}
        settings = replace(
            whole.target.settings,
            profiles=ranges(profiles),
            inputs=masks,
            dims={},
            # An inner tensor need not be of use by itself.
            max_tolerance=max(whole.target.settings.max_tolerance or 0, VACUOUS),
            outputs=rules,
            build_from=None,
            samples=(),
            reference_device="cpu",
        )
        engine = source
        if not whole.target.is_candidate:
            engine = folder / "piece.engine"
            engine.write_bytes(self._maker.plan_of_piece(source, profiles))
            settings = replace(settings, build_from=str(source))
        target = Target(whole.target.name, engine, reference, settings, folder=folder, is_piece=True)
        return target, [
            replace(case, sample=str(stored), sample_index=index, category=case.category or "sample", label="")
            for index, case in enumerate(self._cases)
        ]

    def _given(self, start: int) -> set[str]:
        return {name for node in self.nodes[:start] for name in names_of(node.outputs)}.intersection(self._cuttable)

    def _session(self, names: Sequence[str], view: str) -> ort.Inference:
        return ort.Inference(cut.exposing(self._wide, names, view), self._path, optimize=False, names=names)

    def _seen_shapes(self) -> list[list[dict[str, Shape]]]:
        """Gives for each profile every tensor's shape at opt, min and max and in the failing calls."""
        if not self._shapes:
            session = self._session(self._cuttable, "shapes")
            for profile in self._whole.description.profiles:
                space, seen = self._whole.space(profile.index), []
                corners = [space.case(space.corner(which)) for which in sorted(CORNERS, key="opt".__ne__)]
                for case in [*corners, *(case for case in self._cases if case.profile == profile.index)]:
                    try:
                        found = session.run(self._whole.inputs(case))
                    except RunError:
                        continue
                    seen.append({name: tuple(shape.tolist()) for name, shape in found.items()})
                self._shapes.append(seen)
        return self._shapes
