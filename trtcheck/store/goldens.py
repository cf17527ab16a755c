"""Goldens: `<golden folder>/<engine>/manifest.json` and the tensor files that it names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trtcheck.core import Bounds, Figure, PlanFacts, RecordError, Score, Shape, Signature, TrueIs, tensors
from trtcheck.store import storage
from trtcheck.store.folder import Folder
from trtcheck.store.storage import Blob, Format, SampleFile

MANIFEST = "manifest.json"
_OURS = re.compile(rf"(inputs|outputs)-[0-9a-f]{{16}}\.safetensors|\.[0-9a-f]{{32}}\{storage.PARTIAL}")


@dataclass(frozen=True)
class StoredCase:
    label: str
    scores: dict[str, Score] = field(default_factory=dict)
    """It has each float output's error against the reference, and its tolerance. With no reference it is empty."""
    unstable: dict[str, int] = field(default_factory=dict)
    """It counts an output's elements that lie near a tie. It has -1 if even the shape does, or for a random one."""
    true_is: dict[str, TrueIs] = field(default_factory=dict)
    """It has each mask that is padded on the left."""
    sample: SampleFile | None = None
    """It says where the inputs are, if the golden does not hold them."""
    shapes: dict[str, Shape] = field(default_factory=dict)
    """It has each tensor that is stored short: an input as the stretch that it repeats, an output as an excerpt."""


@dataclass(frozen=True)
class StoredProfile:
    bounds: dict[str, Bounds]
    inputs: Blob
    outputs: Blob
    cases: tuple[StoredCase, ...]
    left_out: tuple[str, ...] = ()
    quality: tuple[Figure, ...] = ()


@dataclass(frozen=True)
class Golden:
    engine: str
    folder: str
    """The engine folder's name tells whose engine has vanished where folders share goldens."""
    engine_sha256: str
    onnx_sha256: str | None
    precision: str
    environment: dict[str, str]
    inputs: dict[str, str]
    outputs: dict[str, str]
    profiles: tuple[StoredProfile, ...]
    plan: PlanFacts | None = None

    @property
    def blobs(self) -> list[Blob]:
        return [blob for profile in self.profiles for blob in (profile.inputs, profile.outputs)]


SAMPLE_FIELDS = "file sha256 index inputs_sha256"
FIGURE_FIELDS = "metric value low high least count worst"
_FIELDS = {
    Figure: FIGURE_FIELDS,
    Golden: "engine folder engine_sha256 onnx_sha256 precision environment inputs outputs profiles plan",
    PlanFacts: "file_bytes weight_bytes flags layouts aux_streams tactic_sources",
    StoredProfile: "bounds inputs outputs cases left_out quality",
    StoredCase: "label scores unstable true_is sample shapes",
    SampleFile: SAMPLE_FIELDS,
    Score: "error allowed allowed_peak",
    Bounds: "min opt max",
    Blob: "file sha256",
}
# No older version needs a migration, since all that it lacks has a default.
# Version 1 lacked a case's `true_is`, version 2 a profile's `quality`, and version 3 `plan`.
# Version 4 lacked a case's `sample`, and held the samples' tensors instead. Version 5 lacked a case's `shapes`.
FORMAT = Format("golden", Golden, _FIELDS, version=6)


def blob_for(kind: str, data: bytes) -> Blob:
    checksum = storage.sha256(data)
    return Blob(f"{kind}-{checksum[:16]}.safetensors", checksum)


def folder_of(root: Path, engine: str) -> Path:
    return root / storage.safe_name(engine)


def _is_ours(path: Path) -> bool:
    """A manifest that is damaged beyond recognition is known by the tensor files beside it."""
    if path.name != MANIFEST:
        return bool(_OURS.fullmatch(path.name))
    return FORMAT.wrote(path) or any(_OURS.fullmatch(other.name) for other in path.parent.iterdir())


def _manifest_at(path: Path) -> Golden:
    try:
        golden = FORMAT.read(path)
    except storage.Damaged:
        if not _is_ours(path):
            raise storage.not_ours(path, FORMAT.name) from None
        raise
    if not golden.profiles:
        raise storage.damaged(path, "it has no profile")
    for profile in golden.profiles:
        ranks = ({len(bounds.min), len(bounds.opt), len(bounds.max)} for bounds in profile.bounds.values())
        if profile.bounds.keys() != golden.inputs.keys() or any(len(rank) > 1 for rank in ranks):
            raise storage.damaged(path, "a profile's bounds do not fit the inputs")
    return golden


def _files_of(golden: Golden, folder: Path) -> dict[str, bytes]:
    files = {blob.file: blob.read(folder) for blob in golden.blobs}
    # Git can merge two recordings line by line into a manifest that is neither.
    for profile in golden.profiles:
        count = len(tensors.split(tensors.decode(files[profile.outputs.file], folder / profile.outputs.file)))
        if count != len(profile.cases):
            how = f"it lists {len(profile.cases)} cases where {profile.outputs.file} has {count}"
            raise storage.damaged(folder / MANIFEST, how)
    return files


def exists(root: Path, engine: str) -> bool:
    return (folder_of(root, engine) / MANIFEST).exists()


def read_manifest(root: Path, engine: str) -> Golden | None:
    path = folder_of(root, engine) / MANIFEST
    return _manifest_at(path) if path.exists() else None


def read(root: Path, engine: str) -> tuple[Golden, dict[str, bytes]] | None:
    """Gives the manifest and its files, all of one recording. It takes no lock, so the folder may be read-only."""
    folder = folder_of(root, engine)
    while stamp := _stamp(folder / MANIFEST):
        golden = _manifest_at(folder / MANIFEST)
        try:
            return golden, _files_of(golden, folder)
        except RecordError:
            # A recorder removes the old files once its manifest is in place, so a new manifest explains the loss.
            if _stamp(folder / MANIFEST) == stamp:
                raise
    return None


def _stamp(path: Path) -> tuple[int, int] | None:
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_mtime_ns)


def recorded(root: Path) -> dict[str, Golden | RecordError]:
    """Gives every golden in the folder by its engine's name, or what is wrong with it."""
    found: dict[str, Golden | RecordError] = {}
    for path in sorted(root.glob(f"*/{MANIFEST}")):
        try:
            golden = _manifest_at(path)
            # A golden follows an engine to its new name by having its folder renamed.
            found[golden.engine if storage.safe_name(golden.engine) == path.parent.name else path.parent.name] = golden
        except storage.Foreign:
            continue
        except RecordError as error:
            found[path.parent.name] = error
    return found


def write(root: Path, engine: str, manifest: bytes, files: Mapping[str, bytes]) -> None:
    folder = Folder(root, _is_ours)
    own = storage.safe_name(engine)
    with folder.locked():
        # The manifest is replaced last, as the one step that turns the old golden into the new one. Tensor files are
        # named by their content, so until then the old ones are untouched. A kill, a full disk or a reader at any
        # moment thus finds a whole golden, and never a manifest whose tensors are not there yet.
        folder.write({f"{own}/{name}": data for name, data in {**files, MANIFEST: manifest}.items()})
        for path in (folder.root / own).iterdir():
            if path.name not in files and _OURS.fullmatch(path.name) and not path.is_symlink():
                folder.remove(path)


def parse_tensor(text: str) -> tuple[str, list[str]]:
    """Gives the dtype and the sizes. The format spells a tensor as `float32[?,8]`."""
    dtype, _, sizes = text.partition("[")
    return dtype, [size if size.isdecimal() else "?" for size in sizes.rstrip("]").split(",")]


def signature_changes(golden: Golden, signature: Signature, *, dtypes: bool = True) -> Iterator[str]:
    for side, old, new in (("input", golden.inputs, signature.inputs), ("output", golden.outputs, signature.outputs)):
        for name in {**old, **new}:
            if name not in old or name not in new:
                yield f"{side} {name!r} is {'new' if name in new else 'gone'}"
                continue
            old_type, old_sizes = parse_tensor(old[name])
            new_type, new_sizes = parse_tensor(str(new[name]))
            # Whether a size is left open differs between builds. The profiles and the cases cover that.
            clash = any("?" not in pair and pair[0] != pair[1] for pair in zip(old_sizes, new_sizes, strict=False))
            if (dtypes and old_type != new_type) or len(old_sizes) != len(new_sizes) or clash:
                yield f"{side} {name!r} was {old[name]} and is {new[name]}"
