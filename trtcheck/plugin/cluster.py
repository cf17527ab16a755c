"""pytest-xdist: one seed for all workers, a GPU for each, and an engine's tests kept together."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest
from filelock import FileLock, Timeout

from trtcheck.checks.run import Options
from trtcheck.core import files, nearby, relative
from trtcheck.plugin.options import CHECK_ID, NAME
from trtcheck.runtimes.device import monitor
from trtcheck.store.storage import sha256
from trtcheck.store.writes import Folders


@dataclass
class Node:
    """A node is this process's place in the run."""

    options: Options
    lock: Path | None = None
    """Only a worker of xdist has one. It lies in a folder for its GPU, within a folder for its host."""
    workers: int = 1
    spent: float = 0.0
    """These seconds had passed when it joined."""
    _found: dict[str, Any] = field(default_factory=dict)

    @property
    def is_worker(self) -> bool:
        return bool(self.lock)

    @contextlib.contextmanager
    def gpu_turn(self, alone: bool) -> Iterator[None]:
        """Each worker holds its own lock while it uses the GPU. To be alone, one takes them all."""
        with contextlib.ExitStack() as held:
            if self.lock:
                # The gate keeps the others from starting their next test while one waits for its turn.
                gate = held.enter_context(FileLock(self.lock.with_name("gate")))
                if alone:
                    for lock in self.lock.parent.glob("*.lock"):
                        held.enter_context(FileLock(lock))
                else:
                    held.enter_context(FileLock(self.lock))
                    gate.release()
            yield

    def share_out(self, names: list[str], work: Callable[[str], object]) -> dict[str, Any]:
        """Gives the JSON that `work` gives for each name. On each host one worker does it, and only once."""
        for timeout in (0, -1):  # What is free comes first, and then what others have begun.
            for name in names:
                if name not in self._found:
                    self._fetch(name, work, timeout)
        return self._found

    def _fetch(self, name: str, work: Callable[[str], object], timeout: int) -> None:
        if not self.lock:
            self._found[name] = work(name)
            return
        path = self.lock.parents[1] / sha256(os.fsencode(name))
        with files.using_temporary_space(), contextlib.suppress(Timeout), FileLock(f"{path}.lock", timeout):
            if not path.exists():
                path.write_text(json.dumps(work(name)))
            self._found[name] = json.loads(path.read_text())


def has_other_hosts(config: pytest.Config) -> bool:
    return any(not re.match(r"(\d+\*)?popen", spec) for spec in config.getoption("tx", None) or ())


def join(config: pytest.Config, options: Options) -> Node:
    workerinput = getattr(config, "workerinput", {})
    given = workerinput.get(NAME)
    if not given:
        if config.pluginmanager.has_plugin("xdist"):
            config.pluginmanager.register(_Controller(options), "trtcheck-cluster")
        return Node(options)
    golden, examples, failures = map(Path, given["folders"])
    if "copies" in given:
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        copies = stack.enter_context(files.temporary_folder(given["copies"]))
        golden, examples = copies / "golden", copies / "examples"
        options = replace(options, golden_home=Path(given["golden_home"]))
    options = replace(options, seed=given["seed"], folders=Folders(golden, examples, failures), flags=given["flags"])
    gpu = re.sub(r"\W", "", _choose_gpu(given["place_on_host"]))
    with files.using_temporary_space():
        locks = _lock_folder(workerinput) / f"gpu{gpu}"
        locks.mkdir(parents=True, exist_ok=True)
    return Node(options, locks / f"{workerinput['workerid']}.lock", workerinput["workercount"], given["spent"])


def _lock_folder(workerinput: dict[str, Any]) -> Path:
    return Path(tempfile.gettempdir(), f"trtcheck-{workerinput['testrunuid']}")


def _choose_gpu(place: int) -> str:
    """Leaves this process, and the worker that it starts, one of the visible GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = range(monitor.gpu_count()) if visible is None else visible.replace(",", " ").split()
    chosen = str(gpus[place % len(gpus)]) if gpus else ""
    if len(gpus) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = chosen
    return chosen


class _Controller:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._start = time.monotonic()
        self._on_host: Counter[str] = Counter()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        folders = self._options.folders
        host = "" if spec.popen else (spec.ssh or str(spec.socket).rpartition(":")[0])
        given = node.workerinput[NAME] = {
            "seed": self._options.seed,
            "flags": self._options.flags,
            "folders": [str(folders.golden), str(folders.examples), nearby(folders.failures)],
            "place_on_host": self._on_host[host],
            "spent": time.monotonic() - self._start,
        }
        self._on_host[host] += 1
        if host:
            given["copies"] = {
                f"{name}/{path.relative_to(folder).as_posix()}": path.read_bytes()
                for name, folder in (("golden", folders.golden), ("examples", folders.examples))
                for path in folder.rglob("*")
                if path.is_file()
            }
            # Another host has the engines at the same path from its own folder.
            given["golden_home"] = relative(folders.golden, node.config.invocation_params.dir)
        node.config.add_cleanup(lambda: shutil.rmtree(_lock_folder(node.workerinput), ignore_errors=True))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from xdist.scheduler import LoadFileScheduling, LoadGroupScheduling, LoadScopeScheduling

        mode = config.getoption("dist")
        if mode == "each":
            return None
        # Other tests stay together as the mode says. Where there are no groups, each goes by itself.
        base: Any = {"loadscope": LoadScopeScheduling, "loadfile": LoadFileScheduling}.get(mode, LoadGroupScheduling)

        class ByEngine(base):  # type: ignore[misc]
            def remove_node(self, node: Any) -> str | None:
                """xdist would run the test that a worker has died in again, until it has no workers left."""
                work = self.assigned_work[node]
                crashed = None
                for unit in work.values():
                    for test in unit:
                        if not (crashed or unit[test]):
                            crashed = test
                            unit[test] = True
                # Older versions would also hand a new worker what is finished, and then wait for that.
                self.assigned_work[node] = {scope: unit for scope, unit in work.items() if not all(unit.values())}
                super().remove_node(node)
                return crashed

            def schedule(self) -> None:
                """A worker holds back its only test until it knows what comes next, and a new one may get just one."""
                super().schedule()
                for node in self.nodes:
                    if self._pending_of(self.assigned_work[node]) == 1:
                        self._reschedule(node)

            def _split_scope(self, nodeid: str) -> Any:
                match = CHECK_ID.fullmatch(nodeid)
                return f"trtcheck {match['engine']}" if match else super()._split_scope(nodeid)

        return ByEngine(config, log)
