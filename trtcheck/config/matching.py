"""Which ONNX file an engine was built from, going by names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from trtcheck.core.precision import name_parts

# Words that describe a build and not a model. `model_large` is another model than `model`.
_BUILD_TAG = re.compile(
    r"(fp|f|bf|float|bfloat|tf|int)\d+|half|onnx|trt\d*|tensorrt|rtx\d*|engine|plan|dynamic|static"
    r"|(bs|batch|gpu|dla|sm|cu|cuda)\d+|orin|xavier"
)
# These may describe either: `b4` is a batch or an EfficientNet, and `l14` a GPU or a ViT.
_DOUBTFUL_TAG = re.compile(r"b\d+|[ahlt]\d{1,3}|\d+(x\d+)+|best")
_SPLIT_TAG = re.compile(r"(?<![a-z\d])((sm|bs|batch)[-_]\d+|(trt|cuda)[-_]?\d+(\.\d+)*)(?![a-z\d])", re.IGNORECASE)
Name = tuple[str, ...]


def _stems(stem: str) -> list[Name]:
    """Gives the name, and then the name with one tag after the other taken off its end."""
    stems = [name_parts(_SPLIT_TAG.sub(lambda match: re.sub(r"[\W_]", "", match[0]), stem))]
    while len(stems[-1]) > 1 and any(tag.fullmatch(stems[-1][-1]) for tag in (_BUILD_TAG, _DOUBTFUL_TAG)):
        stems.append(stems[-1][:-1])
    return stems


def _is_doubtful(stem: str, other: str) -> bool:
    """DeepStream's `net.onnx_b4_gpu0_fp16` shows where the model's own name ends."""
    tags = set(_stems(stem)[0]) ^ set(_stems(other)[0])
    return not re.search(r"\.onnx_", stem, re.IGNORECASE) and any(map(_DOUBTFUL_TAG.fullmatch, tags))


def _is_generic(path: Path) -> bool:
    """Tells whether the file is called `model`, apart from tags."""
    return _stems(path.stem)[-1] == ("model",)


def _served_as(path: Path) -> Path | None:
    """Gives the model's folder, in Triton's `<model>/<version>/model.plan`."""
    return path.parent.parent if path.parent.name.isdigit() and _is_generic(path) else None


class Models:
    """Holds the ONNX files of a run, by where and under which names engines look for them."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self._index: dict[tuple[Path | str, Name], dict[Path, str]] = defaultdict(dict)
        for path in self.paths:
            # Triton keeps a model that has external data as `model.onnx/model.onnx`.
            is_nested = path.parent.suffix.lower() == ".onnx" and path.name.lower() == "model.onnx"
            place = path.parent if is_nested else path
            scopes: list[Path | str] = [place.parent]
            if place.stem.lower() != "model":  # Every project has a model.onnx, so only the nearest folders count.
                scopes.append("anywhere")
            # A file `net_fp16.onnx` is not `net`'s. The folder `net_onnx` serves the same model as `net_trt`.
            if home := _served_as(place):
                scopes.append(home / "*")
                stems = _stems(home.name)
                for stem in stems[:1] if home.name == place.stem else stems:
                    self._index["served", stem][path] = home.name
            for scope in scopes:
                self._index[scope, _stems(place.stem)[0]][path] = place.stem

    def matches(self, engine: Path) -> tuple[list[Path], bool]:
        """Gives the files that fit best, and whether that is a guess. With several, the names do not decide."""
        for own, scopes in _searches(engine):
            for stem in _stems(own):
                entries = (entry for scope in scopes for entry in self._index[scope, stem].items())
                if found := {path: name for path, name in entries if path != engine}:
                    return list(found), _is_doubtful(own, next(iter(found.values())))
        return [], False


def _searches(engine: Path) -> Iterator[tuple[str, list[Path | str]]]:
    """Gives a name, and where to look for it. The nearest places come first."""
    folder = engine.parent
    yield engine.stem, [folder]
    if home := _served_as(engine):
        yield engine.stem, [home / "*"]
        yield home.name, ["served"]
        yield home.name, [home, home.parent]
        yield home.name, ["anywhere"]
    elif _is_generic(engine):
        yield engine.stem, [folder.parent, folder / "onnx", folder.parent / "onnx"]
    else:
        yield engine.stem, ["anywhere"]
