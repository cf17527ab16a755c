"""pytest-xdist: one seed for all workers, a GPU for each, and an engine's tests kept together."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest
from filelock import FileLock, Timeout

from trtcheck.checks.run import Options
from trtcheck.config.emit import relative
from trtcheck.core import nearby
from trtcheck.core.files import temporary_folder, using_temporary_space
from trtcheck.plugin import ids
from trtcheck.runtimes.device import monitor
from trtcheck.store.writes import Folders

_KEY = "trtcheck"


@dataclass
class Node:
    """This process's place in the run."""

    options: Options
    is_worker: bool = False
    workers: int = 1
    spent: float = 0.0
    """The seconds that had passed when it joined."""
    problem: str = ""
    """Why this worker has no engines."""
    _locks: Path | None = None
    _name: str = ""

    @property
    def is_on_another_host(self) -> bool:
        return self.options.golden_home is not None

    @contextlib.contextmanager
    def gpu_turn(self, alone: bool) -> Iterator[None]:
        """Each worker holds its own lock while it uses the GPU. To be alone, one takes them all."""
        if not self._locks:
            yield
            return
        with contextlib.ExitStack() as held:
            # The gate keeps the others from starting their next test while one waits for its turn.
            gate = held.enter_context(contextlib.ExitStack())
            gate.enter_context(FileLock(self._locks / "gate"))
            (self._locks / f"{self._name}.worker").touch()
            for worker in sorted(self._locks.glob("*.worker" if alone else f"{self._name}.worker")):
                held.enter_context(FileLock(worker.with_suffix(".lock")))
            if not alone:
                gate.close()
            yield

    def share_out(self, names: Sequence[str], work: Callable[[str], Any]) -> dict[str, Any]:
        """`work` gives JSON. On each host one worker does it for a name, and the others read its result."""
        if not self._locks:
            return {name: work(name) for name in names}
        found = {}
        for timeout in (0, -1):  # What is free first, then what others have begun.
            for name in (name for name in names if name not in found):
                path = self._locks.parent / hashlib.sha256(ascii(name).encode()).hexdigest()
                with (
                    using_temporary_space(),
                    contextlib.suppress(Timeout),
                    FileLock(path.with_suffix(".lock"), timeout),
                ):
                    if not path.exists():
                        path.write_text(json.dumps(work(name)))
                    found[name] = json.loads(path.read_text())
        return {name: found[name] for name in names}


def has_other_hosts(config: pytest.Config) -> bool:
    return any(not re.match(r"(\d+\*)?popen", spec) for spec in config.getoption("tx", None) or ())


def join(config: pytest.Config, options: Options) -> Node:
    workerinput = getattr(config, "workerinput", {})
    given = workerinput.get(_KEY)
    if not given:
        if config.pluginmanager.has_plugin("xdist"):
            config.pluginmanager.register(_Controller(options), "trtcheck-cluster")
        return Node(options)
    folders = Folders(*map(Path, given["folders"]))
    if given["files"] is not None:
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        copies = stack.enter_context(temporary_folder(given["files"]))
        options = replace(options, golden_home=Path(given["golden_home"]))
        folders = replace(folders, golden=copies / "golden", examples=copies / "examples")
    gpu = _choose_gpu(given["place_on_host"])
    with using_temporary_space():
        locks = _lock_folder(workerinput) / f"gpu{re.sub(r'[^0-9A-Za-z]', '', gpu)}"
        locks.mkdir(parents=True, exist_ok=True)
    options = replace(options, seed=given["seed"], folders=folders, flags=tuple(given["flags"]))
    return Node(options, True, workerinput["workercount"], given["spent"], _locks=locks, _name=workerinput["workerid"])


def _lock_folder(workerinput: Mapping[str, Any]) -> Path:
    return Path(tempfile.gettempdir(), f"trtcheck-{workerinput['testrunuid']}")


def _choose_gpu(place: int) -> str:
    """Leave this process, and the worker that it starts, one of the visible GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (
        [str(index) for index in range(monitor.gpu_count())] if visible is None else visible.replace(",", " ").split()
    )
    if len(gpus) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[place % len(gpus)]
    return gpus[place % len(gpus)] if gpus else ""


class _Controller:
    def __init__(self, options: Options) -> None:
        self._options, self._start = options, time.monotonic()
        self._on_host: Counter[str] = Counter()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec, folders = node.gateway.spec, self._options.folders
        host = "" if spec.popen else (spec.ssh or str(spec.socket).rpartition(":")[0])
        files = {
            f"{name}/{path.relative_to(folder).as_posix()}": path.read_bytes()
            for name, folder in (("golden", folders.golden), ("examples", folders.examples))
            for path in (folder.rglob("*") if host else ())
            if path.is_file()
        }
        node.workerinput[_KEY] = {
            "seed": self._options.seed,
            "flags": list(self._options.flags),
            "folders": [str(folders.golden), str(folders.examples), nearby(folders.failures)],
            "files": files if host else None,
            # Another host has the engines at the same path from its own folder.
            "golden_home": relative(folders.golden, node.config.invocation_params.dir),
            "place_on_host": self._on_host[host],
            "spent": time.monotonic() - self._start,
        }
        self._on_host[host] += 1
        node.config.add_cleanup(functools.partial(shutil.rmtree, _lock_folder(node.workerinput), ignore_errors=True))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from xdist.scheduler import LoadScopeScheduling

        mode = config.getoption("dist")
        if mode == "each":
            return None

        class ByEngine(LoadScopeScheduling):  # type: ignore[misc,unused-ignore]
            def remove_node(self, node: Any) -> str | None:
                """xdist would run the test that a worker has died in again, until it has no workers left."""
                units = self.assigned_work[node].values()
                pending = [(unit, test) for unit in units for test in unit if not unit[test]]
                for unit, test in pending[:1]:
                    unit[test] = True
                # Older versions would also hand a new worker what is finished, and then wait for that.
                left = {scope: unit for scope, unit in self.assigned_work[node].items() if not all(unit.values())}
                self.assigned_work[node] = left
                super().remove_node(node)
                return str(pending[0][1]) if pending else None

            def schedule(self) -> None:
                """A worker holds back its only test until it knows what comes next, and a new one may get just one."""
                super().schedule()
                for node in self.nodes:
                    if self._pending_of(self.assigned_work[node]) == 1:
                        self._reschedule(node)

            def _split_scope(self, nodeid: str) -> str:
                if parts := ids.parts_of(nodeid):
                    return f"trtcheck {parts[0]}"
                grouped = (
                    nodeid.rpartition("@")[2]
                    if mode == "loadgroup" and nodeid.rfind("@") > nodeid.rfind("]")
                    else nodeid
                )
                return {"loadscope": nodeid.rsplit("::", 1)[0], "loadfile": nodeid.split("::", 1)[0]}.get(mode, grouped)

        return ByEngine(config, log)
