"""Which ONNX node, and which block of the model, each layer of an engine stands for."""

import contextlib
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from trtcheck.core import Layer, LoadError, ProfiledLayer
from trtcheck.core.times import are_mostly_placed
from trtcheck.graph import model as models
from trtcheck.graph.flow import PRODUCTS
from trtcheck.graph.values import Operand, result_of, tensors_of

# How TensorRT joins and wraps the names of nodes in that of a layer.
_JOINTS = re.compile(r"_myl\d+_\d+| \[profile \d+\]| \+ |\+| \|\| |PWN\(|[(),]|\{ForeignNode\[|\]\}|\.\.\.| to | ")


class Blocks:
    def __init__(self, paths: Iterable[Path]) -> None:
        """`paths` are the ONNX files that the engine may have been built from."""
        self._operators: dict[str, str] = {}
        self._blocks: dict[str, str] = {}
        self._products: list[str] = []
        """It has the block of each product or convolution, in order."""
        self.weights = 0
        """Its constants hold this many numbers."""
        for path in paths:
            with contextlib.suppress(LoadError):  # Without them, layers keep TensorRT's names.
                model = models.read(path)
                self._add(model.graph)
                self.weights = max(self.weights, sum(tensor.size for tensor in tensors_of(model)))

    def _add(self, nodes: ir.Graph) -> None:
        by_tensor: dict[Operand, str] = {}
        for node in nodes:
            name = node.name or f"node_of_{result_of(node).name}"  # As TensorRT's parser calls it.
            before = next((by_tensor[source] for source in node.inputs if source in by_tensor), "")
            self._operators[name] = node.op_type
            if block := _block_of(_module_of(node)) or before:
                self._blocks[name] = block
                by_tensor |= dict.fromkeys(node.outputs, block)
                if node.op_type in PRODUCTS:
                    self._products.append(block)

    def layers(self, profiled: Iterable[ProfiledLayer], corner: str) -> list[Layer]:
        layers = [self._layer(layer, corner) for layer in profiled]
        return layers if are_mostly_placed(layers) else self._by_counting(layers)

    def _by_counting(self, layers: list[Layer]) -> list[Layer]:
        """In a model of six like blocks, the fourth of a kernel that runs six times belongs to the fourth block."""
        numbered = [block for block in dict.fromkeys(self._products) if block[-1:].isdigit()]
        if len(numbered) < 2 or len({block.rstrip("0123456789") for block in numbered}) > 1:
            return layers
        places: dict[str, list[int]] = {}
        for place, layer in enumerate(layers):
            places.setdefault(layer.kernel, []).append(place)
        found = {
            place: numbered[turn * len(numbered) // len(own)]
            for own in places.values()
            if len(own) % len(numbered) == 0 and own[-1] - own[0] >= len(layers) / 3
            for turn, place in enumerate(own)
        }
        if not found:
            return layers
        placed = []
        block = ""
        for place, layer in enumerate(layers):
            block = layer.block or found.get(place) or block
            placed.append(dataclasses.replace(layer, block=block))
        return placed

    def _layer(self, layer: ProfiledLayer, corner: str) -> Layer:
        named = (word for word in _JOINTS.split(layer.name) if word in self._operators or word.startswith("/"))
        nodes = sorted(layer.nodes or named)
        blocks = {node: self._blocks.get(node) or _block_of(_module_in(node)) for node in nodes}
        votes = Counter(blocks.values())
        main = max(nodes, key=lambda node: (self._operators.get(node) in PRODUCTS, votes[blocks[node]]), default="")
        return Layer(
            name=layer.name,
            node=main,
            block=blocks.get(main) or main,
            precision=layer.precision,
            milliseconds={corner: round(layer.milliseconds, 5)},
        )


def _module_of(node: ir.Node) -> str:
    """The dynamo exporter lists a node's modules, from the outermost, and then the call."""
    if scopes := re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", "")):
        return str(scopes[-2]) if scopes[1:] else ""
    return _module_in(node.name or "")


def _module_in(name: str) -> str:
    """The TorchScript exporter's `/blocks/blocks.3/mlp/Add` lies in `blocks.3.mlp`."""
    if "/" not in name:
        return name.rpartition(".")[0]
    parts = [part for part in name.split("/") if part]
    return ".".join(part for part, following in itertools.pairwise(parts) if not following.startswith(f"{part}."))


def _block_of(module: str) -> str:
    """Cuts the name after its first number, which is that of the repeated block."""
    found = re.match(r".*?\.\d+(?=\.|$)", module) or re.match(r".*?\d(?=\.|$)", module)
    return found[0] if found else module
