"""The one way in which trtcheck writes or deletes a file outside its own temporary folders."""

import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trtcheck.core import RecordError, files, nearby
from trtcheck.store.storage import PARTIAL, Foreign, sha256

Content = bytes | Path
"""It is a file's bytes, or the file to copy."""
_LOCK_PATIENCE = 600


class Folder:
    """Nothing is written or deleted outside `root`, and only files for which `is_ours` holds are touched."""

    def __init__(self, root: Path, is_ours: Callable[[Path], bool] = lambda path: False) -> None:
        self.root = Path(os.path.realpath(root))
        self._is_ours = is_ours

    def place(self, name: str | Path) -> Path:
        """Gives where that file really lies, and raises Foreign unless it may be written."""
        given = self.root / name
        path = Path(os.path.realpath(given))
        if not path.is_relative_to(self.root):
            raise Foreign(
                f"{nearby(given)} leads out of {nearby(self.root)}, to {path}, which is left as it is. "
                "Remove the link, or use another folder."
            )
        # A link is never ours. An empty file has nothing to lose.
        is_plain = os.path.isfile(given) and not given.is_symlink()  # noqa: PTH113
        if os.path.lexists(given) and not (is_plain and (not path.stat().st_size or self._is_ours(path))):
            raise Foreign(
                f"{nearby(given)} is not trtcheck's, or has been changed, and is left as it is. "
                "Move it, or use another path."
            )
        return path

    def write(self, contents: Mapping[str, Content]) -> None:
        """All are on the disk before the first takes its place, so that a full disk changes none of them."""
        places = {self.place(name): content for name, content in contents.items()}
        staged = {path: path.with_name(f".{uuid.uuid4().hex}{PARTIAL}") for path in places}
        try:
            for path, content in places.items():
                _store(staged[path], content)
                if path.exists() and isinstance(content, bytes):
                    shutil.copymode(path, staged[path])
            for path in places:
                staged[path].replace(path)
        except OSError as error:
            raise RecordError(
                f"{path}: cannot be written ({error.strerror}). What was there is kept. "
                "Check the disk and the permissions."
            ) from None
        finally:
            for temporary in filter(os.path.exists, staged.values()):
                temporary.unlink()

    def remove(self, name: str | Path) -> None:
        path = self.place(name)
        try:
            if os.path.lexists(path):  # On a read-only disk, even removing nothing fails.
                path.unlink(missing_ok=True)
        except OSError as error:
            raise RecordError(f"{path}: cannot be removed ({error.strerror}). Check the permissions.") from None

    def hide_from_git(self, name: str = ".") -> None:
        if not (self.root / name / ".gitignore").exists():
            Folder(self.root, lambda path: path.read_bytes() == b"*\n").write({f"{name}/.gitignore": b"*\n"})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out. The lock lies in the folder, which is all that two hosts are sure to share."""
        self.hide_from_git(".lock")
        lock = FileLock(Folder(self.root, lambda path: True).place(".lock/writer"), timeout=_LOCK_PATIENCE, mode=0o666)
        try:
            lock.acquire()
        except Timeout:
            raise RecordError(
                f"{self.root}: another run has been writing here for too long. Wait for it to end."
            ) from None
        except OSError as error:
            raise RecordError(
                f"{lock.lock_file}: cannot be locked ({error.strerror}). Check the permissions."
            ) from None
        try:
            yield
        finally:
            lock.release()


def _store(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        if isinstance(content, Path):
            with content.open("rb") as source:
                shutil.copyfileobj(source, file)
            path.chmod(content.stat().st_mode & 0o777 | stat.S_IWUSR)
        else:
            file.write(content)
        file.flush()
        os.fsync(file.fileno())


class ListedFolder(Folder):
    """It is for files that cannot say who wrote them, such as plans. A list in the folder has their hashes."""

    LIST = ".trtcheck-files"
    _HEAD = "# The files that trtcheck wrote here, and may replace.\n"

    def __init__(self, root: Path, is_ours: Callable[[Path], bool] = lambda path: False) -> None:
        super().__init__(root, lambda path: is_ours(path) or self._line(path, path) in self._lines)
        self._list = Folder(root, lambda path: path.read_bytes().startswith(self._HEAD.encode()))
        path = self._list.place(self.LIST)
        lines = path.read_text(encoding="ascii", errors="replace").splitlines()[1:] if path.exists() else []
        self._lines = set(lines)

    def write(self, contents: Mapping[str, Content]) -> None:
        """A file is listed before it is there, so that a kill leaves none that the list lacks."""
        if not self._lines:
            self._list.write({self.LIST: self._HEAD.encode()})
        lines = [self._line(self.place(name), content) for name, content in contents.items()]
        with self._list.place(self.LIST).open("a", encoding="ascii", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
        self._lines.update(lines)
        super().write(contents)

    def clear(self) -> None:
        """Removes all that is listed, or nothing if one of the files is no longer as it was written."""
        try:
            names = {json.loads(line.partition(" ")[2]) for line in self._lines}
        except ValueError:
            raise RecordError(f"{self.root / self.LIST}: is damaged. Use another folder.") from None
        for path in [self.place(name) for name in sorted(names)]:
            path.unlink(missing_ok=True)
            with suppress(OSError):  # It ends at the first folder that is not empty, as the root with its list is.
                os.removedirs(path.parent)
        self._list.remove(self.LIST)
        self._lines.clear()

    def _line(self, path: Path, content: Content) -> str:
        digest = files.digest([content]) if isinstance(content, Path) else sha256(content)
        return f"{digest} {json.dumps(path.relative_to(self.root).as_posix())}"
