"""Setting a run up: its options, its engines, and which parts of the plugin this process needs."""

import functools
from collections.abc import Sequence

import pytest

from trtcheck.checks import registry
from trtcheck.checks.run import Options
from trtcheck.checks.sweep import new_seed
from trtcheck.config.discover import absolute, discover
from trtcheck.config.settings import code_lines
from trtcheck.core import TrtcheckError, nearby, printable
from trtcheck.plugin import cluster, options
from trtcheck.plugin.checker import CHECKER, Checker
from trtcheck.plugin.reporter import Reporter
from trtcheck.plugin.trust import Announcer
from trtcheck.session.worker import DEFAULT_TIMEOUT
from trtcheck.store import origins
from trtcheck.store.writes import Folders

STATE = ".trtcheck"


def register(config: pytest.Config, wanted: Sequence[str]) -> None:
    """`wanted` are the checks that the command line names by their ids."""
    try:
        _register(config, wanted)
    except TrtcheckError as error:
        raise pytest.UsageError(printable(str(error))) from None


def _register(config: pytest.Config, wanted: Sequence[str]) -> None:
    get = functools.partial(options.get, config)
    report, golden, seed = (get(name) for name in ("trt_report", "trt_golden_dir", "trt_seed"))
    for name, folder in (("trt_report", report), ("trt_golden_dir", golden)):
        try:
            if folder and folder.exists() and not folder.is_dir():
                raise pytest.UsageError(f"{options.flag(name)} names the file {folder}. Pass a folder.")
        except OSError as error:
            raise pytest.UsageError(f"{options.flag(name)}: {error.strerror}. Pass another folder.") from None
    state, folders = config.rootpath / STATE, [absolute(folder) for folder in get("engine_dir")]
    paths = (name for name in ("trt_config", "trt_golden_dir") if get(name))
    flags = [f"{options.flag(name)}={nearby(absolute(get(name)))}" for name in paths]
    if get("trt_untrusted"):
        flags.append("--trt-untrusted")
    settings = Options(
        checks=registry(),
        seed=new_seed(state / "examples", folders) if seed is None else seed,
        examples=get("trt_examples"),
        strict=get("trt_strict"),
        update_golden=get("trt_update_golden"),
        update_timings=get("trt_update_timings"),
        folders=Folders(
            absolute(golden or config.rootpath / "golden"), state / "examples", absolute(report or state) / "failures"
        ),
        flags=tuple(flags),
    )
    timeout, budget = get("trt_timeout") or DEFAULT_TIMEOUT, get("trt_time_budget")
    node = cluster.join(config, settings)
    if not node.is_worker:
        config.pluginmanager.register(Reporter(config, settings, report and absolute(report)), "trtcheck-reporter")
        if cluster.has_other_hosts(config):
            return  # The engines need not be on this host.
    try:
        targets = discover(folders, get("trt_config"), untrusted=get("trt_untrusted"))
        targets = origins.under_recorded_names(targets, node.options.folders.golden, node.options.golden_home)
    except TrtcheckError as error:
        if not node.is_worker:
            raise
        node.problem, targets = str(error), []
    checker = config.stash[CHECKER] = Checker(
        config, targets, folders, node, wanted=wanted, timeout=timeout, budget=budget
    )
    config.pluginmanager.register(checker, "trtcheck-checker")
    config.pluginmanager.register(Announcer(code_lines(targets)), "trtcheck-announcer")
