"""Failure bundles: a folder with all that is needed to see a failure again."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trtcheck.config.settings import DimRule, InputRule, OutputRule, Precision, Settings, ShapeRange
from trtcheck.core import Bounds, Finding, RecordError, Score, relative, with_relative_paths
from trtcheck.core.files import digest
from trtcheck.store import storage
from trtcheck.store.folder import Content, Folder, ListedFolder
from trtcheck.store.goldens import SAMPLE_FIELDS, StoredCase
from trtcheck.store.storage import Blob, Format, SampleFile

MANIFEST = "bundle.json"
INPUTS, OUTPUTS, EXPECTED = "inputs.safetensors", "engine-outputs.safetensors", "expected-outputs.safetensors"
NOT_COMPARED = "not-compared.safetensors"
# In the environment of a failure that had one. Without it, the calls were made on a cold context.
WARM_CACHE = {"runtime_cache": "warm"}
POLYGRAPHY_INPUTS, POLYGRAPHY_OUTPUTS = "polygraphy-inputs.json", "polygraphy-outputs.json"
README, REPRO, LOCATED, PINNED = "README.txt", "repro.py", "located", "pinned"
_FILES = (MANIFEST, INPUTS, OUTPUTS, EXPECTED, NOT_COMPARED, POLYGRAPHY_INPUTS, POLYGRAPHY_OUTPUTS, README, REPRO)


@dataclass(frozen=True)
class StoredCall:
    profile: int
    inputs: str
    status: str
    scores: dict[str, Score]
    findings: tuple[Finding, ...]
    sample: SampleFile | None = None
    """It says where the inputs are, if the bundle does not hold them."""
    median_of: str = ""


@dataclass(frozen=True, kw_only=True)
class Bundle:
    engine: str
    check: str
    home: str = "."
    """This is the way from the bundle to the folder in which the run began. The other paths start there.

    Before version 4 they were absolute, and any `home` leaves those as they are.
    """
    engine_path: str
    onnx_path: str | None
    engine_folder: str
    engine_sha256: str
    environment: dict[str, str]
    seed: int
    precision: Precision
    settings: Settings
    profiles: tuple[dict[str, Bounds], ...]
    calls: tuple[StoredCall, ...]
    verdict: str
    inputs: Blob
    outputs: Blob
    expected: Blob
    golden: StoredCase | None = None
    texts: tuple[Blob, ...] = ()
    """These are the files that people may edit, which makes them theirs."""

    @property
    def names_samples(self) -> bool:
        return any(call.sample for call in self.calls)

    def with_paths(self, moved: Callable[[str], str]) -> "Bundle":
        return replace(
            self,
            engine_path=moved(self.engine_path),
            onnx_path=self.onnx_path and moved(self.onnx_path),
            engine_folder=moved(self.engine_folder),
            settings=self.settings.with_paths(moved),
        )


_FIELDS = {
    Bundle: "engine check home engine_path onnx_path engine_folder engine_sha256 environment seed precision "
    "settings profiles calls verdict inputs outputs expected golden texts",
    Settings: "examples precision plugins allow_host_code kernel_specialization reference_device memory_budget_mb "
    "golden_budget_mb timing_threshold independent_rows max_tolerance engine onnx build_from samples adjust "
    "profiles inputs dims outputs",
    InputRule: "kind range length_of distributions non_finite values padding true_is modified",
    DimRule: "multiple_of min max",
    OutputRule: "compare axis atol rtol spread ignore non_finite partly_written",
    ShapeRange: "min max opt",
    Bounds: "min opt max",
    StoredCall: "profile inputs status scores findings sample median_of",
    SampleFile: SAMPLE_FIELDS,
    Finding: "kind tensor summary worst hint log",
    StoredCase: "label scores unstable true_is sample shapes",
    Score: "error allowed allowed_peak",
    Blob: "file sha256",
}
# No older version needs a migration, since all that it lacks has a default.
# Version 1 had the fields of version 2, but could not name a check or a metric from another package.
# Version 2 lacked `values`, `padding` and `true_is` in an input's settings.
# Version 3 lacked `home`, `texts`, the setting `max_tolerance`, and a call's `sample` and `median_of`.
# Version 4 lacked `shapes` in the case of a golden.
FORMAT = Format("bundle", Bundle, _FIELDS, version=5)
_HARMLESS_SETTINGS = (
    "examples precision kernel_specialization reference_device memory_budget_mb golden_budget_mb timing_threshold "
    "independent_rows max_tolerance build_from profiles inputs dims outputs"
)


def folder_name(subject: str, check: str) -> str:
    return storage.safe_name(f"{subject}-{check}")


def without_code(settings: Settings) -> Settings:
    """A bundle may come from anyone, so it never decides what code is loaded. A new setting is left out."""
    return Settings(**{name: getattr(settings, name) for name in _HARMLESS_SETTINGS.split()})


def encode(bundle: Bundle, folder: Path) -> bytes:
    """Gives the manifest of a bundle that is to lie in `folder`. It has no absolute path."""
    here = Path.cwd()
    stored = bundle.with_paths(lambda path: relative(path, here))
    home = relative(here, Path(os.path.realpath(folder)))
    return FORMAT.encode(with_relative_paths(replace(stored, home=home)))


def read(folder: Path) -> Bundle:
    """Gives it with absolute paths. If it has moved, they start here or in a folder above it, where its engine is."""
    manifest = folder / MANIFEST
    if not manifest.is_file():
        raise RecordError(f"{folder}: is no failure bundle, as it has no {MANIFEST}. Pass a folder from failures/.")
    bundle = FORMAT.read(manifest)
    for blob in (bundle.inputs, bundle.outputs, bundle.expected):
        blob.read(folder)
    if not bundle.calls or any(not 0 <= call.profile < len(bundle.profiles) for call in bundle.calls):
        raise storage.damaged(manifest, "its calls do not fit its profiles")
    real = folder.resolve()
    homes = [os.path.normpath(home) for home in (real / bundle.home, Path.cwd(), *real.parents)]
    home = next((home for home in homes if os.path.lexists(Path(home, bundle.engine_path))), homes[0])
    harmless = replace(bundle, settings=without_code(bundle.settings))
    found = harmless.with_paths(lambda path: os.path.normpath(Path(home, path)))
    if real.parent.name != PINNED:
        return found

    # It belongs to the engines that it lies with, which may have been rebuilt or moved since.
    def beside(path: str) -> str:
        moved = os.path.normpath(real.parents[1] / relative(path, Path(found.engine_folder)))
        return moved if os.path.lexists(moved) else path

    return found.with_paths(beside)


def _is_ours(path: Path) -> bool:
    manifest = path.with_name(MANIFEST)
    if path.name not in _FILES or not manifest.is_file() or not FORMAT.wrote(manifest):
        return False
    old = storage.unless_damaged(lambda: FORMAT.read(manifest))
    return not old or all(text.sha256 == digest([path]) for text in old.texts if text.file == path.name)


def write(parent: Path, name: str, files: Mapping[str, Content]) -> None:
    """Replaces all of an earlier bundle's files, and leaves whatever else has been put beside them."""
    folder = Folder(parent.parent, _is_ours)
    own = Path(parent.name, name)
    # All are placed before any is removed, so that a file of someone else's stops it with nothing lost.
    for path in [folder.place(own / file) for file in _FILES]:
        if path.name not in files:
            folder.remove(path)
    # The manifest comes first, since it is what makes the others ours.
    folder.write({str(own / file): files[file] for file in _FILES if file in files})
    located = folder.root / own / LOCATED
    with contextlib.suppress(storage.Foreign):  # A piece that someone has worked on is theirs.
        if not located.is_symlink():
            ListedFolder(located).clear()
