"""The demo's engine folder."""

from pathlib import Path

from trtcheck.commands.demo import models
from trtcheck.commands.demo.text import narrowed
from trtcheck.config import emit
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import CONFIG_NAME, Settings
from trtcheck.core import Bounds
from trtcheck.records.folder import Folder
from trtcheck.runtimes.tensorrt.build import build_plan

_SMALL = {"image": Bounds((1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 32, 32))}
_LARGE = {"image": Bounds((1, 3, 32, 32), (1, 3, 48, 48), (2, 3, 64, 64))}
_TOKENS = dict.fromkeys(("input_ids", "attention_mask"), Bounds((1, 1), (2, 16), (4, 64)))
_ANCHORS = {"features": Bounds((1, 8), (50, 8), (300, 8))}


def write(folder: Path, as_plans: bool, broken: bool) -> None:
    # By name: the reference, what the engine is made from, and the profiles.
    entries = {
        "classifier": (models.classifier(), models.classifier(), [_SMALL, _LARGE]),
        "detector": (models.detector(), models.detector(), [_ANCHORS]),
        "encoder": (models.encoder(), narrowed(models.encoder(), "float16"), [_TOKENS]),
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
