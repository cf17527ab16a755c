"""trtcheck demo"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from trtcheck.commands.common import say
from trtcheck.commands.demo import folder as demo
from trtcheck.core.errors import ConfigError, LoadError
from trtcheck.core.text import command
from trtcheck.devices import open_gpu
from trtcheck.records.folder import Folder
from trtcheck.records.storage import is_occupied
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.worker.programs import run_program


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--broken", action="store_true", help="add a model with altered weights; the demo then exits with 1"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="keep the models, the report and any failures in this new folder"
    )


def run(args: argparse.Namespace) -> int:
    if args.out and is_occupied(args.out):
        raise ConfigError(f"{args.out} is not an empty folder. Pass a new one.")
    with contextlib.ExitStack() as stack:
        home = args.out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trtcheck-demo-")))
        try:
            say(f"Building engines with {library().version} for {open_gpu(None).name}.")
            as_plans = True
        except LoadError as error:
            say(str(error), "So the models run as candidates: ONNX Runtime takes the engine's place, on the CPU.")
            as_plans = False
        demo.write(home / "engines", as_plans, args.broken)
        # It makes this folder pytest's rootdir, whatever project the demo is run in.
        Folder(home).write({"pytest.ini": b"[pytest]\n"})
        words = ["--engine-dir=engines", "--trt-report=report"]
        say(f"$ {command('cd', home)} && {command('pytest', *words)}")
        code = run_program([sys.executable, "-m", "pytest", *words], cwd=home).returncode
        if not args.out:
            say("The demo's files are gone now. To keep them, and try the commands above on them, pass --out DIR.")
    return code
