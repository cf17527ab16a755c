"""Setting a run up: its options, and which parts of the plugin this process needs."""

import functools
from pathlib import Path

import pytest

from trtcheck.checks import registry
from trtcheck.checks.run import Options
from trtcheck.checks.sweep import new_seed
from trtcheck.core import absolute, nearby
from trtcheck.plugin import cluster, options, own_tests
from trtcheck.plugin.checker import CHECKER, Checker
from trtcheck.plugin.reporter import Reporter
from trtcheck.session.worker import Worker
from trtcheck.store.writes import Folders


def register(config: pytest.Config, worker: Worker, wanted: list[str]) -> None:
    """`wanted` are the checks that the command line names by their ids."""
    get = functools.partial(options.get, config)
    report = _folder(config, "trt_report")
    golden = _folder(config, "trt_golden_dir") or absolute(config.rootpath / "golden")
    state = config.rootpath / ".trtcheck"
    engine_folders = list(map(absolute, get("engine_dir")))
    seed = get("trt_seed")
    budget = get("trt_time_budget")
    flags = [
        f"{options.flag(name)}={nearby(absolute(get(name)))}" for name in ("trt_config", "trt_golden_dir") if get(name)
    ]
    if get("trt_untrusted"):
        flags.append("--trt-untrusted")
    settings = Options(
        checks=registry(),
        seed=new_seed(state / "examples", engine_folders) if seed is None else seed,
        examples=get("trt_examples"),
        strict=get("trt_strict"),
        update_golden=get("trt_update_golden"),
        update_timings=get("trt_update_timings"),
        folders=Folders(golden, state / "examples", absolute(report or state) / "failures"),
        flags=tuple(flags),
        is_reported=bool(report),
    )
    plugins = config.pluginmanager
    node = cluster.join(config, settings)
    if not node.is_worker:
        plugins.register(Reporter(config, settings, report), "trtcheck-reporter")
        if cluster.has_other_hosts(config):
            return  # The engines need not be on this host.
    checker = config.stash[CHECKER] = Checker(config, node, worker, engine_folders, wanted, budget)
    plugins.register(checker, "trtcheck-checker")
    plugins.register(own_tests)


def _folder(config: pytest.Config, option: str) -> Path | None:
    folder = options.get(config, option)
    try:
        if folder and folder.exists() and not folder.is_dir():
            raise pytest.UsageError(f"{options.flag(option)} names the file {folder}. Pass a folder.")
    except OSError as error:
        raise pytest.UsageError(f"{options.flag(option)}: {error.strerror}. Pass another folder.") from None
    return absolute(folder) if folder else None
