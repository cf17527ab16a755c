"""What is left to tell of an old engine: its golden, and its plan if that still loads."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from trtcheck.config.profiles import ranges
from trtcheck.config.settings import ShapeRange, Target
from trtcheck.core import Array, PlanFacts, TrtcheckError, tensors
from trtcheck.core.precision import DEFAULT
from trtcheck.session.runner import Description
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import goldens
from trtcheck.store.goldens import StoredCase

GOLDEN, PLAN = "the golden", "the old plan"


class OldEngine:
    def __init__(self, target: Target, golden_dir: Path, worker: Worker) -> None:
        self._target, self._worker = target, worker
        self._folder = goldens.folder_of(golden_dir, target.name)
        self.golden = goldens.read_manifest(golden_dir, target.name)
        self.origin = GOLDEN if self.golden else PLAN

    @functools.cached_property
    def _session(self) -> Session | None:
        with contextlib.suppress(TrtcheckError):
            return Session(self._target, self._worker)
        return None

    @property
    def _description(self) -> Description | None:
        return self._session.description if self._session else None

    @property
    def profiles(self) -> tuple[dict[str, ShapeRange], ...]:
        known = self.golden or self._description
        return ranges([profile.bounds for profile in known.profiles]) if known else ()

    @property
    def dtypes(self) -> dict[str, str]:
        """Of its inputs and outputs."""
        if self.golden:
            return {
                name: goldens.parse_tensor(text)[0] for name, text in (self.golden.inputs | self.golden.outputs).items()
            }
        signature = self._description.signature if self._description else None
        return (
            {name: spec.dtype for name, spec in {**signature.inputs, **signature.outputs}.items()} if signature else {}
        )

    @property
    def facts(self) -> tuple[PlanFacts | None, str]:
        """With where they come from."""
        if self.golden and self.golden.plan:
            return self.golden.plan, GOLDEN
        return self._description.plan if self._description else None, PLAN

    @property
    def precision(self) -> str | None:
        """None where it was only assumed. That a candidate has no TF32 says nothing of a plan."""
        name = self.golden.precision if self.golden else None
        if not self.golden and self._session:
            with contextlib.suppress(TrtcheckError):
                name = self._session.pairing.precision.name
        is_candidate = self._target.is_candidate or bool(self.golden and "candidate" in self.golden.environment)
        return None if name == DEFAULT or (is_candidate and name == "fp32") else name

    @property
    def size(self) -> int | None:
        """The bytes of its weights, or else of its whole plan."""
        if facts := self.facts[0]:
            return facts.weight_bytes or facts.file_bytes
        return self._target.engine.stat().st_size if self._target.engine.is_file() else None

    def cases(self, side: str) -> Iterator[tuple[StoredCase, dict[str, Array]]]:
        """The golden's "inputs" or "outputs", without its cases of extreme values."""
        # A case with other values than the ordinary ones is labelled by its first such input, as in "x large".
        unusual = ("generated", *(f"{name} " for name in self.golden.inputs)) if self.golden else ()
        for profile in self.golden.profiles if self.golden else ():
            blob = profile.inputs if side == "inputs" else profile.outputs
            stored = tensors.split(tensors.decode(blob.read(self._folder), self._folder / blob.file))
            pairs = zip(profile.cases, stored, strict=False)
            yield from ((case, values) for case, values in pairs if not (case.label or "generated").startswith(unusual))
