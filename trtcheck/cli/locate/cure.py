"""Finding a few nodes which, kept in float32, make a half-precision engine pass."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcheck.building import making
from trtcheck.building.recipe import Recipe
from trtcheck.building.wanted import CONVERTED
from trtcheck.cases import corners
from trtcheck.cli.common import say
from trtcheck.config import emit
from trtcheck.config.settings import CONFIG_NAME, Build, Target, table_name
from trtcheck.core import Case, RunError, counted, nearby
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.core.text import command
from trtcheck.graph import cut, protobuf
from trtcheck.graph import model as models
from trtcheck.graph.flow import CASTS, Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import name_of, names_of
from trtcheck.runtimes import ort
from trtcheck.session.comparing import assess_values
from trtcheck.session.session import Session

_HEADROOM = 8  # Inputs that were not tried may go further than those that were.
_MOST_TRIES, _ROUNDS = 40, 4


@dataclasses.dataclass(frozen=True)
class Overflow:
    node: ir.Node
    tensor: str
    peak: float
    nodes: list[str]
    """These make or read a tensor which is beyond float16's range, or near its end."""


class Cure:
    def __init__(self, whole: Session, recipe: Recipe, cases: Sequence[Case], scratch: Path) -> None:
        self._whole = whole
        self.recipe = recipe
        self._cases = list(cases)
        self._scratch = scratch
        self._path = recipe.source.path
        self._model = protobuf.with_types(models.load(self._path))
        flow = Flow(self._model)
        self._floats = flow.data.intersection(flow.floats)
        live = (node for node in cut.needed(self._model, flow.signature.outputs)[0] if node.op_type not in CASTS)
        self.nodes = [node for node in live if self._floats.intersection((*node.inputs, *node.outputs))]
        profile = cases[-1].profile
        self.others = [*whole.samples(profile), *corners.corners(whole.space(profile), 0)]
        """These cases have to pass too."""
        self._base: Recipe | None = None
        self._tries = 0

    def overflow(self) -> Overflow | None:
        """Gives the first tensor that the failing calls take beyond float16's range, if any."""
        makers = {
            str(value.name): node for node in self._model.graph for value in node.outputs if value in self._floats
        }
        wide = self._model.clone()
        widen(wide)
        session = ort.Inference(
            cut.exposing(wide, list(makers), "peaks"), self._path, optimize=False, names=list(makers)
        )

        def peaks(cases: Sequence[Case]) -> dict[str, float]:
            found = dict.fromkeys(makers, 0.0)
            for call in (self._whole.prepare(case, expected=False) for case in cases):
                try:
                    results = session.run(call.inputs) if call.reached_engine else {}
                except RunError:
                    continue
                for name, peak in results.items():
                    found[name] = max(found[name], float(np.nan_to_num(peak, posinf=0).max(initial=0)))
            return found

        failing = peaks(self._cases)
        # What lies right at the end of the range is a mask's fill.
        if not (first := next((name for name, peak in failing.items() if peak > 1.01 * FLOAT16_MAX), None)):
            return None
        ordinary = peaks([case for case in self.others if not case.values])
        shares = {name: max(failing[name], ordinary[name]) / FLOAT16_MAX for name in makers}
        large = {name for name, share in shares.items() if share > 1 / _HEADROOM and abs(share - 1) > 0.01}
        nodes = [name_of(node) for node in self.nodes if large.intersection(names_of((*node.inputs, *node.outputs)))]
        return Overflow(makers[first], first, failing[first], nodes)

    def search(self, needed: Sequence[str], likely: Sequence[str]) -> list[str] | None:
        """Gives `needed`, and as few more as it takes. Gives None if not even all nodes cure it."""
        every = list(map(name_of, self.nodes))
        kept = list(needed)
        for _ in range(_ROUNDS):
            if not (failed := self._failure(kept, self.others)):
                return [name for name in every if name in kept]
            if failed not in self._cases:
                self._cases.append(failed)
            for pool in dict.fromkeys((tuple(name for name in every if name in likely), tuple(every))):
                rest = [name for name in pool if name not in kept]
                if rest and not self._failure([*kept, *rest]):
                    kept += self._fewest(kept, rest)
                    break
            else:
                return None
        return None

    def _fewest(self, kept: list[str], rest: list[str]) -> list[str]:
        """Picks from `rest`, given that all of them cure it and `kept` alone does not. This is Junker's QuickXplain."""
        if len(rest) == 1 or self._tries >= _MOST_TRIES:
            return rest
        first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        if not self._failure([*kept, *first]):
            return self._fewest(kept, first)
        later = self._fewest([*kept, *first], second)
        return later if not self._failure([*kept, *later]) else [*self._fewest([*kept, *later], first), *later]

    def _failure(self, kept: Sequence[str], others: Sequence[Case] = ()) -> Case | None:
        """Builds it with these nodes in float32, and gives the first case that fails."""
        self._tries += 1
        self._base = self._base or making.converted(self.recipe, self._scratch / f"cure{CONVERTED}", by_types=True)
        recipe = copy.copy(self._base)
        recipe.keep_float32 = [*recipe.keep_float32, *kept]
        target = self._whole.target
        # A new name each time, since the worker goes by it to tell whether it has this engine loaded.
        typed = making.typed(recipe, self._scratch / f"cure-{self._tries}.onnx")
        engine = typed if target.is_candidate else self._scratch / f"cure-{self._tries}.engine"
        if not target.is_candidate:
            engine.write_bytes(making.plan(recipe, typed))
        settings = replace(recipe.target.settings, build_from=str(typed))
        session = Session(replace(target, engine=engine, settings=settings), self._whole.worker)
        failed = next((case for case in self._cases if session.call(case, assess_values).status != "ok"), None)
        failed = failed or next((case for case in others if session.call(case, assess_values).failed), None)
        say(f"try {self._tries}: {counted(len(kept), 'node')} in float32: {'fails' if failed else 'passes'}")
        for path in self._scratch.glob(f"cure-{self._tries - 1}.*"):
            path.unlink()
        return failed


def how_to_apply(names: Sequence[str], owner: Target, recipe: Recipe) -> Iterator[str]:
    """`owner` is the engine as its folder's configuration has it."""
    build, header = owner.settings.build, f"[{table_name('engines', owner.table or owner.name, 'build')}]"
    lines = [emit.line([*dict.fromkeys((*build.keep_float32, *names))], "keep_float32")] if names else []
    if not (recipe.source.half or build.convert):
        lines.append(emit.line("autocast", "convert"))
    config = nearby(owner.config or owner.folder / CONFIG_NAME)
    if build == Build():
        yield from (f"Add this to {config}:", "", header, *lines, "")
    else:
        yield from (f"In {config}, set this under {header}:", "", *lines, "")
    folders = (owner.folder.with_name(f"{owner.folder.name}-{number}") for number in itertools.count(2))
    words: list[str | Path] = ["--out", next(folder for folder in folders if not folder.exists())]
    if recipe.modelopt_python:
        words += ["--modelopt-python", recipe.modelopt_python]
    yield f"Then: {command('trtcheck', 'build', owner.folder, *words)}"
