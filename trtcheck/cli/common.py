"""What several commands share: their arguments, the engines that those name, and printing."""

import argparse
import math
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from trtcheck.config.discover import targets_at
from trtcheck.config.settings import Target, code_lines
from trtcheck.core import ConfigError, absolute, from_home, one_line, printable
from trtcheck.session.worker import DEFAULT_TIMEOUT
from trtcheck.store.folder import Folder


def say(*lines: str) -> None:
    """Prints each on a line of its own, so that no name can pass for a further line."""
    print("\n".join(map(one_line, lines)))


def show(text: str) -> None:
    """Prints a table or a message of several lines."""
    print(printable(text))


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not over 0")
        return value

    return number


def output(is_ours: Callable[[Path], bool]) -> Callable[[str], Callable[[bytes], None]]:
    """An option's value becomes the function that writes that file. Someone else's is refused before any work."""

    def writer(text: str) -> Callable[[bytes], None]:
        path = Path(os.path.realpath(from_home(text)))
        folder = Folder(path.parent, is_ours)
        folder.place(path.name)
        return lambda data: folder.write({path.name: data})

    return writer


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: trtcheck.toml in the engine folder")


def add_untrusted(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--untrusted", action="store_true", help="run no code that the folder's configuration names")


def program(text: str) -> Path:
    """Takes a path, or a name on the PATH. A link stays one, since a virtual environment's Python is such a link."""
    found = shutil.which(text if text.startswith(".") else from_home(text))
    if not found:
        raise argparse.ArgumentTypeError(f"{text} is no program. Pass the `python` file of that environment")
    return absolute(found)


def add_modelopt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--modelopt-python", type=program, metavar="PATH", help="the Python that has NVIDIA's Model Optimizer"
    )


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        type=absolute,
        metavar="FILE",
        help="the ONNX that the engine was built from, if it is not the reference",
    )
    add_modelopt(parser)


def name_code(targets: Iterable[Target]) -> None:
    for line in code_lines(targets):
        say(line)


def targets(path: Path, args: argparse.Namespace) -> list[Target]:
    """Gives the engines at a path, and names the code that they will run."""
    found = targets_at(path, args.config, untrusted=args.untrusted)
    name_code(found)
    return found


def add_loading(parser: argparse.ArgumentParser) -> None:
    add_untrusted(parser)
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="LIB", help="a plugin library or module; repeatable"
    )
    parser.add_argument("--allow-host-code", action="store_true", help="let the plan run the code that it carries")
    add_timeout(parser)


def add_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", type=positive(float), default=DEFAULT_TIMEOUT, metavar="SECONDS", help="the limit on one call"
    )


def with_loading(target: Target, args: argparse.Namespace) -> Target:
    """What the command line names is the user's own choice."""
    if args.untrusted and args.allow_host_code:
        raise ConfigError("--untrusted refuses the code that --allow-host-code would run. Leave one of them out.")
    target.require_trust()
    plugins = (str(absolute(plugin)) if Path(plugin).is_file() else plugin for plugin in args.plugin)
    trusted = target.with_settings(
        plugins=(*target.settings.plugins, *plugins),
        allow_host_code=target.settings.allow_host_code or args.allow_host_code,
    )
    return replace(trusted, is_untrusted=False)
