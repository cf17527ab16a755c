"""What is left to tell of an old engine: its golden, and its plan if that still loads."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtcheck.config.settings import Target
from trtcheck.core import Array, Profile, TrtcheckError, tensors
from trtcheck.core.precision import DEFAULT
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import goldens
from trtcheck.store.goldens import StoredCase, StoredProfile


class OldEngine:
    """The golden comes first. The plan is loaded only for what that lacks."""

    def __init__(self, target: Target, golden_dir: Path | None, worker: Worker, session: Session | None = None) -> None:
        self.worker = worker
        self._target = target
        self._folder = goldens.folder_of(golden_dir or Path(), target.name)
        self.golden = golden = goldens.read_manifest(golden_dir, target.name) if golden_dir else None
        self.origin = self.facts_origin = "the golden"
        self.facts = golden.plan if golden else None
        self.profiles: Sequence[Profile | StoredProfile] = ()
        self.dtypes: dict[str, str] = {}
        """Its inputs and outputs have these."""
        self._session = None
        if not self.facts:
            with contextlib.suppress(TrtcheckError):
                self._session = session or Session(target, worker)
                self.facts = self._session.description.plan
                self.facts_origin = "the old plan"
        if golden:
            self.profiles = golden.profiles
            self.dtypes = {
                name: goldens.parse_tensor(text)[0] for name, text in (golden.inputs | golden.outputs).items()
            }
        elif self._session:
            description = self._session.description
            self.origin = self.facts_origin
            self.profiles = description.profiles
            specs = {**description.signature.inputs, **description.signature.outputs}
            self.dtypes = {name: spec.dtype for name, spec in specs.items()}

    def precision(self) -> str | None:
        """Gives None where it was only assumed. That a candidate has no TF32 says nothing of a plan."""
        name = None
        is_candidate = self._target.is_candidate
        if self.golden:
            name = self.golden.precision
            is_candidate |= "candidate" in self.golden.environment
        elif self._session:
            with contextlib.suppress(TrtcheckError):
                name = self._session.pairing.precision.name
        return None if name == DEFAULT or (is_candidate and name == "fp32") else name

    @property
    def size(self) -> int:
        """Gives the bytes of its weights, or else of its whole plan."""
        if self.facts:
            return self.facts.weight_bytes or self.facts.file_bytes
        return self._target.engine.stat().st_size if self._target.engine.is_file() else 0

    def cases(self, side: str) -> Iterator[tuple[StoredCase, dict[str, Array]]]:
        """Gives the golden's "inputs" or "outputs", without its cases of extreme values."""
        if not self.golden:
            return
        # A case with other values than the ordinary ones is labelled by its first such input, as in "x large".
        unusual = ("generated", *(f"{name} " for name in self.golden.inputs))
        for profile in self.golden.profiles:
            blob = getattr(profile, side)
            stored = tensors.split(tensors.decode(blob.read(self._folder), self._folder / blob.file))
            for case, values in zip(profile.cases, stored, strict=False):
                if case.label and not case.label.startswith(unusual):
                    yield case, values
