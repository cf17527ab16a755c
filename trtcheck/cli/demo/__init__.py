"""trtcheck demo"""

import argparse
import sys
from pathlib import Path

from trtcheck.building.programs import run_program
from trtcheck.cli.common import say, show
from trtcheck.cli.demo import models
from trtcheck.config import emit
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import CONFIG_NAME, Settings
from trtcheck.core import Bounds, ConfigError, LoadError, command, files
from trtcheck.runtimes.device import open_gpu
from trtcheck.runtimes.tensorrt.builder import build_plan
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.store.folder import Folder
from trtcheck.store.storage import is_occupied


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
    with files.temporary_folder() as scratch:
        home = args.out or scratch
        try:
            say(f"Building engines with {library().version} for {open_gpu().name}.")
            as_plans = True
        except LoadError as error:
            show(str(error))
            say("So the models run as candidates: ONNX Runtime takes the engine's place, on the CPU.")
            as_plans = False
        write(home / "engines", as_plans, args.broken)
        # It makes this folder pytest's rootdir, whatever project the demo is run in.
        Folder(home).write({"pytest.ini": b"[pytest]\n"})
        words = ["--engine-dir=engines", "--trt-report=report"]
        say(f"$ {command('cd', home)} && {command('pytest', *words)}")
        code = run_program([sys.executable, "-m", "pytest", *words], cwd=home).returncode
        if not args.out:
            say("The demo's files are gone now. To keep them, and try the commands above on them, pass --out DIR.")
    return code


_SMALL = {"image": Bounds((1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 32, 32))}
_LARGE = {"image": Bounds((1, 3, 32, 32), (1, 3, 48, 48), (2, 3, 64, 64))}
_TOKENS = dict.fromkeys(("input_ids", "attention_mask"), Bounds((1, 1), (2, 16), (4, 64)))
_ANCHORS = {"features": Bounds((1, 8), (50, 8), (300, 8))}


def write(folder: Path, as_plans: bool, broken: bool) -> None:
    # By name: the reference, what the engine is made from, and the profiles.
    entries = {
        "classifier": (models.classifier(), models.classifier(), [_SMALL, _LARGE]),
        "detector": (models.detector(), models.detector(), [_ANCHORS]),
        "encoder": (models.encoder(), models.in_float16(models.encoder()), [_TOKENS]),
    }
    if broken:
        entries["broken"] = (models.classifier(), models.classifier(damage=0.01), [_SMALL])
    out = Folder(folder)
    lines = ["[defaults]", "examples = 10", "golden_budget_mb = 0.2"]
    for name, (reference, source, profiles) in entries.items():
        made_from = folder / f"{name}.source.onnx"
        out.write({f"{name}.onnx": reference.SerializeToString(), made_from.name: source.SerializeToString()})
        if as_plans:
            out.write({f"{name}.engine": build_plan(made_from, profiles)})
        settings = Settings(
            engine=f"{name}.engine" if as_plans else made_from.name,
            onnx=f"{name}.onnx",
            build_from=made_from.name if as_plans else None,
            precision="fp16" if name == "encoder" else None,
            profiles=ranges(profiles),
        )
        lines += ["", *emit.table(name, settings)]
    out.write({CONFIG_NAME: emit.encoded(lines)})
