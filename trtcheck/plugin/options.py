"""The command line: the options, each also an ini key with underscores, and the ids of the checks' tests."""

import math
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import pytest

NAME = "trtcheck"
# From another folder than the rootdir, pytest prints an id with a path before it.
_ARGUMENT = re.compile(rf"(?:[^:]*[/\\])?({NAME}::test_.*)", re.DOTALL)
CHECK_ID = re.compile(rf"{NAME}::test_(?P<check>[^\[]+)\[(?P<engine>.*)-p(?P<profile>\d+)\]", re.DOTALL)

# The kind of value, what the help calls it, and the help.
_OPTIONS: dict[str, tuple[type, str, str]] = {
    "engine_dir": (list, "DIR", "check the TensorRT engines in this folder and below; repeatable"),
    "trt_config": (Path, "FILE", "the configuration (default: trtcheck.toml in the engine folder)"),
    "trt_examples": (int, "N", "generated cases for each profile (default: 50)"),
    "trt_seed": (int, "N", "repeat the run that printed this seed"),
    "trt_golden_dir": (Path, "DIR", "where goldens and timing baselines lie (default: golden/ in the rootdir)"),
    "trt_update_golden": (bool, "", "record goldens"),
    "trt_update_timings": (bool, "", "record timing baselines for this GPU model"),
    "trt_strict": (bool, "", "fail what would be skipped for want of a reference, a golden or a baseline"),
    "trt_changed": (bool, "", "leave out the engines that have passed a full run and have not changed since"),
    "trt_untrusted": (bool, "", "run no code that the engine folders hold or their configuration names"),
    "trt_report": (Path, "DIR", "write report.json, report.html, summary.md and failures/ here"),
    "trt_timeout": (float, "SECONDS", "the limit on one call of an engine (default: 60)"),
    "trt_time_budget": (float, "SECONDS", "share this much time among all engines, corners first"),
}
_ONLY_SHOWING = "help version markers collectonly showfixtures show_fixtures_per_test setuponly setupplan cacheshow"


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup(NAME, "TensorRT engine checks")
    for name, (kind, metavar, text) in _OPTIONS.items():
        if kind is bool:
            group.addoption(flag(name), action="store_true", help=text)
            parser.addini(name, text, type="bool")
        else:
            group.addoption(flag(name), action="append" if kind is list else "store", metavar=metavar, help=text)
            ini_type: Any = "linelist" if kind is list else "string"
            parser.addini(name, text, type=ini_type)


def get(config: pytest.Config, name: str, given: Namespace | None = None) -> Any:
    """A path on the command line is relative to where pytest was started; in an ini file, to that file."""
    kind = _OPTIONS[name][0]
    value = getattr(given or config.option, name)
    base = config.invocation_params.dir
    if value is None or value is False:
        value = config.getini(name)
        if config.inipath:
            base = config.inipath.parent
    elif "" in (value if kind is list else [value]):
        raise pytest.UsageError(f"{flag(name)} is empty. Is a variable in the command unset?")
    if kind is bool:
        return value
    if kind is list:
        return [base / os.path.expanduser(entry) for entry in value]  # noqa: PTH111
    if value == "":
        return None
    if kind is Path:
        return base / os.path.expanduser(value)  # noqa: PTH111
    try:
        number = kind(value)
    except ValueError:
        number = -1
    if 0 < number < math.inf or (number == 0 and kind is int):
        return number
    wanted = "a whole number from 0 up" if kind is int else "a number over 0"
    raise pytest.UsageError(f"{flag(name)} is {value!r}. Give {wanted}.")


def runs_tests(given: Namespace) -> bool:
    return not any(map(vars(given).get, _ONLY_SHOWING.split()))


def report_folder(config: pytest.Config) -> Path | None:
    """Gives the folder that this run will write to, by pytest's first pass over the command line."""
    given = config.known_args_namespace
    is_meant = config.getini("engine_dir") or any(map(vars(given).get, _OPTIONS))
    return get(config, "trt_report", given) if is_meant and runs_tests(given) else None


def take_check_ids(config: pytest.Config) -> list[str]:
    """Takes the ids of checks out of the arguments. They name no file, so pytest would refuse them."""
    wanted = [match[1] for match in map(_ARGUMENT.fullmatch, config.args) if match]
    config.args[:] = [argument for argument in config.args if not _ARGUMENT.fullmatch(argument)]
    return wanted


def refuse_without_engines(config: pytest.Config, check_ids: list[str]) -> None:
    for name in _OPTIONS:
        if config.getoption(name):
            raise pytest.UsageError(f"{flag(name)} checks nothing without --engine-dir. Add --engine-dir=DIR.")
    if check_ids:
        raise pytest.UsageError(f"{check_ids[0]} is a check of an engine. Add --engine-dir=DIR.")
