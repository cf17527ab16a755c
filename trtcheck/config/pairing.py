"""Which ONNX file an engine was built from, going by names."""

import re
from collections.abc import Sequence
from pathlib import Path

from trtcheck.core.precision import is_triton, name_parts

# Words that describe a build and not a model. `model_large` is another model than `model`.
_BUILD_TAG = re.compile(
    r"(fp|f|bf|float|bfloat|tf|int)\d+|half|best|onnx|trt\d*|tensorrt|rtx|engine|plan|dynamic|static"
    r"|(b|bs|batch|gpu|dla|sm|cu|cuda)\d+|[ahlt]\d{1,3}|orin|xavier"
)


def _stems(stem: str) -> list[tuple[str, ...]]:
    """The name, then the name with one build tag after the other taken off its end."""
    stems = [name_parts(stem)]
    while len(stems[-1]) > 1 and _BUILD_TAG.fullmatch(stems[-1][-1]):
        stems.append(stems[-1][:-1])
    return stems


def matches(engine: Path, models: Sequence[Path]) -> list[Path]:
    """The best-fitting files. More than one means that the names do not decide."""
    stems = _stems(engine.stem)
    places = [[model for model in models if model.parent == engine.parent]]
    if is_triton(engine):
        served = [model for model in models if is_triton(model)]
        home = engine.parent.parent
        places.append([model for model in served if model.parent.parent == home])
        places.append([model for model in served if _stems(model.parent.parent.name)[-1] == _stems(home.name)[-1]])
    elif stems[-1] == ("model",):
        # Every project has a model.onnx, so only the nearest folders count.
        homes = (engine.parent.parent, engine.parent / "onnx", engine.parent.parent / "onnx")
        places.append([model for model in models if model.parent in homes])
    else:
        places.append(list(models))
    for place in places:
        for stem in stems:
            if found := [model for model in place if name_parts(model.stem) == stem]:
                return found
    return []
