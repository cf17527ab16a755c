"""What is left to tell of an old engine: its golden, and its plan if that still loads."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trtcheck.config.settings import Target
from trtcheck.core import Array, PlanFacts, Profile, TrtcheckError, tensors
from trtcheck.core.precision import DEFAULT
from trtcheck.session.session import Session
from trtcheck.session.worker import Worker
from trtcheck.store import goldens
from trtcheck.store.goldens import StoredCase, StoredProfile


class Setting(NamedTuple):
    value: str
    origin: str


class OldEngine:
    """The golden comes first. The plan is loaded only for what that lacks."""

    def __init__(self, target: Target, golden_dir: Path | None, worker: Worker, session: Session | None = None) -> None:
        self.worker = worker
        self._target = target
        self._folder = goldens.folder_of(golden_dir or Path(), target.name)
        self.golden = golden = goldens.read_manifest(golden_dir, target.name) if golden_dir else None
        self.origin = "the golden"
        self.profiles: Sequence[Profile | StoredProfile] = ()
        self.dtypes: dict[str, str] = {}
        """Its inputs and outputs have these."""
        self._session = None
        facts = golden.plan if golden else None
        if not facts:
            with contextlib.suppress(TrtcheckError):
                self._session = session or Session(target, worker)
                description = self._session.description
                facts = description.plan
                self.origin = "the old plan"
                self.profiles = description.profiles
                specs = {**description.signature.inputs, **description.signature.outputs}
                self.dtypes = {name: spec.dtype for name, spec in specs.items()}
        facts = facts or PlanFacts(file_bytes=target.engine.stat().st_size if target.engine.is_file() else 0)
        self.size = facts.weight_bytes or facts.file_bytes
        self.flags = {flag: Setting(value, self.origin) for flag, value in facts.flags.items()}
        self.layouts = {name: Setting(layout, self.origin) for name, layout in facts.layouts.items()}
        if golden:
            self.origin = "the golden"
            self.profiles = golden.profiles
            self.dtypes = {
                name: goldens.parse_tensor(text)[0] for name, text in (golden.inputs | golden.outputs).items()
            }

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
