"""The `trtcheck` command. Each subcommand is a module with `arguments(parser)` and `run(args)`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from trtcheck.core import TrtcheckError, __version__, printable

USAGE_ERROR = 4
COMMANDS = {
    "demo": "make a few small models and check them",
    "doctor": "show what is installed and usable",
    "inspect": "show engines' tensors, profiles and inferred inputs",
    "init": "write a commented trtcheck.toml from what is inferred",
    "build": "rebuild engines as they were shipped, with the installed TensorRT",
    "bench": "time one engine, or two in turns",
    "diff": "compare two runs' reports",
    "history": "show many reports over time, and where each figure changed",
    "replay": "run a failure bundle again",
    "accept": "measure how far a bundle's failure reaches, and list it as known",
    "layers": "show each layer's own error, apart from what it inherits",
    "locate": "find where in the graph a bundle's failure lies, and a build that passes",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(USAGE_ERROR, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    parser = _Parser(prog="trtcheck", description="To check engines, run: pytest --engine-dir=DIR")
    parser.add_argument("--version", action="version", version=f"trtcheck {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # CI ends a job with SIGTERM. As an interrupt, it leaves time to tidy up.
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for name, text in COMMANDS.items():
            command = commands.add_parser(
                name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False
            )
            if words[:1] == [name]:  # Only the chosen one pays for its imports.
                module = import_module(f"trtcheck.cli.{name}")
                module.arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(words)
        return int(args.run(args))
    except TrtcheckError as error:
        print(f"trtcheck: {printable(str(error))}", file=sys.stderr)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"trtcheck: {printable(str(error))}. Check the path and its permissions.", file=sys.stderr)
    except KeyboardInterrupt:
        return 2
    finally:
        signal.signal(signal.SIGTERM, usual)
    return USAGE_ERROR
