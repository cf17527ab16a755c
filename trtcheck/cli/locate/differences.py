"""What tells a piece of an engine's ONNX file from the same piece of the reference."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtcheck.core import Array
from trtcheck.graph.flow import CASTS
from trtcheck.graph.values import array_of, constant_of, is_float

_NO_STEP = {*CASTS, "Identity", "QuantizeLinear", "DequantizeLinear", "Constant"}


def differences(reference: ir.Model, source: ir.Model) -> Iterator[str]:
    """Names the weights that only the first piece has, and the operators that either has more of."""

    def weights(model: ir.Model) -> dict[str | None, Array]:
        operands = (value for node in model.graph.all_nodes() for value in node.inputs if value and is_float(value))
        arrays = {value.name: array_of(value) for value in operands if constant_of(value) is not None}
        # They are sorted, since one export may store a matrix transposed.
        return {name: np.sort(array.astype(np.float32), None) for name, array in arrays.items() if array.size > 1}

    def operators(model: ir.Model) -> Counter[str]:
        return Counter(node.op_type for node in model.graph if node.op_type not in _NO_STEP)

    theirs = weights(source).values()
    for name, own in weights(reference).items():
        if not any(own.shape == other.shape and np.allclose(own, other, rtol=2**-7, atol=1e-6) for other in theirs):
            yield f"The engine's ONNX file has no weight there that equals the reference's {name!r}."
    before, after = operators(reference), operators(source)
    for word, counts in (("fewer", before - after), ("more", after - before)):
        if counts:
            listed = ", ".join(f"{count} {operator}" for operator, count in counts.items())
            yield f"Compared with the reference, the engine's ONNX file has {listed} {word} there."
