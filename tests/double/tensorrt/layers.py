"""The double's layers, and the tensors between them as a twin hands them out.

It keeps the real one's traps: names of its own, axes that are swapped and flattened, and a product's unscaled sums,
which stand for no tensor of the graph.
"""

import json
import traceback
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx

from .network import Network

PRODUCTS = ("MatMul", "Gemm", "Conv")


class Layers:
    """A tensor is in memory if a product makes or reads it, or several nodes read it."""

    def __init__(self, model):
        model = onnx.shape_inference.infer_shapes(model)
        graph = model.graph
        typed = {value.name: value for value in graph.value_info if value.type.tensor_type.elem_type in (1, 3, 10, 16)}
        readers = Counter(name for node in graph.node for name in node.input)
        multiplied = {name for node in graph.node if node.op_type in PRODUCTS for name in node.input}
        fused = {value.name: [] for value in graph.input}
        self.ends = {}
        for node in graph.node:
            if not any(name in fused for name in node.input):
                continue
            nodes = [*(other for name in node.input for other in fused.get(name, ())), node]
            for name in node.output:
                is_kept = node.op_type in PRODUCTS or readers[name] > 1 or name in multiplied
                is_kept &= not name.endswith("~right")  # A planted fault lies within its layer.
                is_kept |= any(other.endswith("~right") for other in node.input)
                is_kept = (is_kept and node.op_type != "DequantizeLinear") or node.op_type == "QuantizeLinear"
                fused[name] = [] if is_kept and name in typed else nodes
                if is_kept and name in typed:
                    self.ends[name] = nodes
        graph.output.extend(typed[name] for name in self.ends)
        self._network = Network(model)

    def _tensors(self):
        for number, (name, nodes) in enumerate(self.ends.items()):
            if nodes[-1].op_type == "Gemm":
                yield f"__sums{number}", name, nodes, 37
            yield f"__mye{number}", name, nodes, 1

    def inspected(self):
        def metadata(nodes):
            return "\x1f".join(f"[ONNX Layer: {node.name or f'node_of_{node.output[0]}'}]" for node in reversed(nodes))

        layers = [{"Outputs": [{"Name": own}], "Metadata": metadata(nodes)} for own, _, nodes, _ in self._tensors()]
        return json.dumps({"Layers": layers})

    def hand_out(self, inputs, listener, location, stream):
        values = self._network.run(inputs)
        for own, name, _, factor in self._tensors():
            array = values[name] * values[name].dtype.type(factor)
            if array.ndim > 2:
                array = array.swapaxes(0, 1).reshape(-1, *array.shape[2:])
            array = np.array(array, order="C")
            kind = SimpleNamespace(name=self._network.outputs[name].kind)
            try:
                listener.process_debug_tensor(array.ctypes.data, location, kind, array.shape, own, stream)
            except Exception:
                traceback.print_exc()
