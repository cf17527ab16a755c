"""Bisecting a graph for the smallest piece that still fails: first its end, then its start."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtcheck.cli.locate.pieces import Cutter
from trtcheck.core import Call, TrtcheckError, counted
from trtcheck.failures.tries import has_failed, try_again
from trtcheck.graph import cut
from trtcheck.session.session import Session

_TRIES_WITH_HISTORY = 8


@dataclass(frozen=True)
class FailingPiece:
    start: int
    outputs: tuple[str, ...]
    session: Session
    calls: list[Call]


class Locator:
    def __init__(self, whole: Session, cutter: Cutter, scratch: Path, say: Callable[[str], None]) -> None:
        self._worker, self._cutter, self._scratch, self._say = whole.worker, cutter, scratch, say
        self.builds = self.unbuilt = 0
        self.best: FailingPiece | None = None

    def locate(self) -> FailingPiece | None:
        """None if not even the whole graph fails when it is rebuilt."""
        cutter = self._cutter
        if not self._fails(0, cutter.outputs):
            return None
        end = self._first(0, len(cutter.nodes), lambda end: self._fails(0, cutter.frontier(end)))
        assert self.best
        blamed = [found.tensor for found in self.best.calls[-1].verdict.findings if found.tensor in self.best.outputs]
        if blamed and len(self.best.outputs) > 1:
            self._fails(0, blamed[-1:])
        outputs = self.best.outputs
        # Most faults lie in one node, so that is tried before the bisection.
        if end > 1 and not self._fails(end - 1, outputs):
            self._first(0, end - 1, lambda start: not self._fails(start, outputs))
        return self.best

    @staticmethod
    def _first(low: int, high: int, holds: Callable[[int], bool]) -> int:
        """The least value at which `holds` does, given that it does at `high` and not at `low`."""
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if holds(middle) else (middle, high)
        return high

    def _fails(self, start: int, outputs: Sequence[str]) -> bool:
        members = self._cutter.members(start, outputs)
        if not members:
            return False
        self.builds += 1
        folder, outcome, problem = self._scratch / str(self.builds), "passes", ""
        try:
            target, cases = self._cutter.make(start, outputs, folder)
            session = Session(target, self._worker)
            calls = try_again(session, session.replay, cases, _TRIES_WITH_HISTORY if len(cases) > 1 else 1)
            if has_failed(calls):
                folder = self.best.session.target.folder if self.best else self._scratch / "none"
                self.best, outcome = FailingPiece(start, tuple(outputs), session, calls), "fails"
            elif calls[-1].verdict.unchecked:
                problem = "cannot be judged"
        except TrtcheckError as error:
            if not self.best:
                raise
            problem = f"cannot be built or run: {error.summary}"
        self.unbuilt += bool(problem)
        shutil.rmtree(folder, ignore_errors=True)
        piece = f"{counted(len(members), 'node')}, up to {cut.label(members[-1])}"
        self._say(f"build {self.builds}: {piece}: {problem or outcome}")
        return outcome == "fails"
