"""Failure bundles: a folder with all that is needed to see a failure again."""

import contextlib
import dataclasses
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trtcheck.config.settings import DimRule, InputRule, OutputRule, Precision, Settings, ShapeRange
from trtcheck.core import Bounds, Finding, Score
from trtcheck.core.errors import RecordError
from trtcheck.records import storage
from trtcheck.records.formats import Document, Format
from trtcheck.records.golden import StoredCase
from trtcheck.records.storage import Blob

MANIFEST = "bundle.json"
INPUTS, OUTPUTS, EXPECTED = "inputs.safetensors", "engine-outputs.safetensors", "expected-outputs.safetensors"
NOT_COMPARED = "not-compared.safetensors"
# In the environment of a failure that had one. Without it, the calls were made on a cold context.
WARM_CACHE = {"runtime_cache": "warm"}
POLYGRAPHY_INPUTS, POLYGRAPHY_OUTPUTS = "polygraphy-inputs.json", "polygraphy-outputs.json"


@dataclass(frozen=True)
class StoredCall:
    profile: int
    inputs: str
    status: str
    scores: dict[str, Score]
    findings: tuple[Finding, ...]


@dataclass(frozen=True, kw_only=True)
class Bundle:
    engine: str
    check: str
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


def _to_version_2(bundle: Document) -> None:
    """Version 2 has the same fields, and may name a check or a metric from another package."""


def _to_version_3(bundle: Document) -> None:
    """An input of version 3 may have `values`, `padding` and `true_is`."""


_SINCE = dict.fromkeys(("values", "padding", "true_is"), 3)
_FIELDS = {
    Bundle: "engine check engine_path onnx_path engine_folder engine_sha256 environment seed precision settings "
    "profiles calls verdict inputs outputs expected golden",
    Settings: "examples precision plugins allow_host_code kernel_specialization reference_device memory_budget_mb "
    "golden_budget_mb timing_threshold independent_rows engine onnx build_from samples adjust profiles inputs dims "
    "outputs",
    InputRule: "kind range length_of distributions non_finite values padding true_is",
    DimRule: "multiple_of min max",
    OutputRule: "compare axis atol rtol ignore non_finite",
    ShapeRange: "min max opt",
    Bounds: "min opt max",
    StoredCall: "profile inputs status scores findings",
    Finding: "kind tensor summary worst hint log",
    StoredCase: "label scores unstable true_is",
    Score: "error allowed allowed_peak",
    Blob: "file sha256",
}
FORMAT = Format("bundle", Bundle, _FIELDS, migrations=[_to_version_2, _to_version_3], since=_SINCE)
_HARMLESS_SETTINGS = (
    "examples precision kernel_specialization reference_device memory_budget_mb golden_budget_mb timing_threshold "
    "independent_rows build_from profiles inputs dims outputs"
)


def encode(bundle: Bundle, *, is_extended: bool) -> bytes:
    """In the oldest version that holds it."""
    has_new_rules = any(getattr(rule, name) for rule in bundle.settings.inputs.values() for name in _SINCE)
    return FORMAT.encode(bundle, 3 if has_new_rules else 2 if is_extended else 1)


def folder_name(subject: str, check: str) -> str:
    return storage.safe_name(f"{subject}-{check}")


def without_code(settings: Settings) -> Settings:
    """A bundle may come from anyone, so it never decides what code is loaded. A new setting is left out."""
    return Settings(**{name: getattr(settings, name) for name in _HARMLESS_SETTINGS.split()})


def read(folder: Path) -> Bundle:
    if not (folder / MANIFEST).is_file():
        raise RecordError(f"{folder}: is no failure bundle, as it has no {MANIFEST}. Pass a folder from failures/.")
    bundle = FORMAT.read(folder / MANIFEST)
    for blob in (bundle.inputs, bundle.outputs, bundle.expected):
        blob.read(folder)
    if not bundle.calls or any(not 0 <= call.profile < len(bundle.profiles) for call in bundle.calls):
        raise storage.damaged(folder / MANIFEST, "its calls do not fit its profiles")
    return dataclasses.replace(bundle, settings=without_code(bundle.settings))


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace an earlier bundle's files, and leave whatever else has been put beside them."""
    staging = folder.with_name(f".{uuid.uuid4().hex}{storage.PARTIAL}")
    try:
        for name, data in files.items():
            storage.write_file(staging / storage.safe_name(name), data)
        with contextlib.suppress(OSError):  # It fails where there is an earlier bundle.
            staging.rename(folder)
            return
        with storage.locked(folder):
            for name in sorted(files, key=MANIFEST.__eq__):
                (staging / storage.safe_name(name)).replace(folder / storage.safe_name(name))
    except OSError as error:
        raise RecordError(f"{folder}: cannot be written ({error.strerror}). Check the permissions.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
