"""Which ONNX file an engine was built from, going by names."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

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


class _Model(NamedTuple):
    path: Path
    name: str
    folder: Path
    served_as: Path | None


_Index = dict[Name, list[_Model]]


class Models:
    """Holds the ONNX files of a run, by the names that engines look for."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self._by_file: _Index = {}
        self._by_folder: _Index = {}
        for path in self.paths:
            # Triton keeps a model that has external data as `model.onnx/model.onnx`.
            is_nested = path.parent.suffix.lower() == ".onnx" and path.name.lower() == "model.onnx"
            place = path.parent if is_nested else path
            model = _Model(path, place.stem, place.parent, _served_as(place))
            # A file `net_fp16.onnx` is not `net`'s. The folder `net_onnx` serves the same model as `net_trt`.
            self._by_file.setdefault(_stems(model.name)[0], []).append(model)
            if folder := model.served_as:
                stems = _stems(folder.name)
                if folder.name == model.name:
                    del stems[1:]
                for stem in stems:
                    self._by_folder.setdefault(stem, []).append(model._replace(name=folder.name))

    def matches(self, engine: Path) -> tuple[list[Path], bool]:
        """Gives the files that fit best, and whether that is a guess. With several, the names do not decide."""
        for own, index, counts in self._searches(engine):
            for stem in _stems(own):
                if found := [model for model in index.get(stem, ()) if model.path != engine and counts(model)]:
                    return [model.path for model in found], _is_doubtful(own, found[0].name)
        return [], False

    def _searches(self, engine: Path) -> Iterator[tuple[str, _Index, Callable[[_Model], bool]]]:
        """Gives a name, where to look it up, and which of the files there count. The nearest come first."""
        yield engine.stem, self._by_file, lambda model: model.folder == engine.parent
        if home := _served_as(engine):
            yield engine.stem, self._by_file, lambda model: model.served_as == home
            yield home.name, self._by_folder, lambda model: True
            yield home.name, self._by_file, lambda model: model.folder in (home, home.parent)
            yield home.name, self._by_file, lambda model: model.name.lower() != "model"
        elif _is_generic(engine):
            # Every project has a model.onnx, so only the nearest folders count.
            near = (engine.parent.parent, engine.parent / "onnx", engine.parent.parent / "onnx")
            yield engine.stem, self._by_file, lambda model: model.folder in near
        else:
            yield engine.stem, self._by_file, lambda model: True
