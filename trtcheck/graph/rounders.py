"""The nodes that round, shake or quantize one tensor."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from trtcheck.core import ROUNDOFF, Array
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.graph.weights import Weight, Weights, stub

# Inputs of the graph. OVERFLOW multiplies what float16 cannot hold: by infinity, or by 1 to let it pass.
GAIN, SALT, OVERFLOW = "~gain", "~salt", "~overflow"
# Another order of operations may overflow a little sooner.
CEILING = FLOAT16_MAX / 2
_USUAL = 0.35  # The mean size of a rounding error, as a share of the largest.
_BLOCK = 1 << 16
_LEVELS = {"int8": 127.0, "int4": 7.0}


class Rounder:
    """Each method takes a tensor's name, and gives the name of its changed copy."""

    def __init__(self, *, probe: bool) -> None:
        self._probe, self._may_overflow = probe, False
        self._numbers = itertools.count()
        self._errors: set[str] = set()
        self._scalars: dict[float, str] = {}
        self._constants: list[TensorProto] = []
        self._nodes: list[NodeProto] = []

    @contextmanager
    def collecting(self) -> Iterator[list[NodeProto]]:
        """The nodes of one graph."""
        enclosing, self._nodes = self._nodes, []
        yield self._nodes
        self._nodes = enclosing

    def finish(self, graph: GraphProto) -> None:
        graph.initializer.extend(self._constants)
        names = [GAIN, SALT] if self._probe else []
        names += [OVERFLOW] if self._may_overflow else []
        graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in names)

    def add(self, node: NodeProto) -> None:
        self._nodes.append(node)

    def emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"~{next(self._numbers)}"
        self.add(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def round(self, value: str, precision: str, *, may_overflow: bool) -> str:
        """A constant never overflows: a mask's -3.4e38 would become -inf, and then NaN."""
        if precision != "fp16":
            return self._dither(value, self._keep_bits(value, ROUNDOFF[precision]), ROUNDOFF[precision])
        half = self.store(value, "float16")
        fits = self.emit("Less", self.emit("Abs", value), self._scalar(CEILING))
        self._may_overflow |= may_overflow
        beyond = self.emit("Mul", value, OVERFLOW) if may_overflow else value
        return self._dither(value, self.emit("Where", fits, half, beyond), ROUNDOFF[precision])

    def store(self, value: str, dtype: str) -> str:
        """As a tensor of that type would hold it, so float16 overflows."""
        if dtype == "bfloat16":
            return self._keep_bits(value, ROUNDOFF["bf16"])
        return self.emit("Cast", self.emit("Cast", value, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)

    def round_constant(self, values: Array, precision: str) -> str:
        """Once, and not in every run."""
        return self._constant(values + _rounding_error(values, precision))

    def round_weight(self, name: str, precision: str, weights: Weights) -> str:
        """Its error joins the `weights`, where other copies of the graph find it. A probe gives that one factor."""
        weight, error = weights[name], f"{name}~{precision}"
        if weight.precision and precision in (weight.precision, "tf32", "fp32"):
            return name
        if error not in weights:
            weights[error] = Weight(_rounding_error(weight.array, precision))
        if error not in self._errors:
            self._errors.add(error)
            self._constants.append(stub(error, weight.array))
        return self.emit("Add", name, self.emit("Mul", error, self._noise(SALT)) if self._probe else error)

    def shake(self, value: str, precision: str) -> str:
        """In a probe, add the error of one more rounding, by position: also to values that are equal or exact."""
        if not self._probe:
            return value
        # Reshape reads a size of 0 as "keep it", so an empty axis gets one position, which broadcasts away.
        sizes = self.emit("Max", self.emit("Cast", self.emit("Shape", value), to=TensorProto.FLOAT), self._scalar(1.0))
        shape = self.emit("Cast", sizes, to=TensorProto.INT64)
        count = self.emit("Cast", self.emit("Size", self.emit("ConstantOfShape", shape)), to=TensorProto.FLOAT)
        positions = self.emit("Range", self._scalar(0.0), count, self._scalar(1.0))
        noise = self._noise(self.emit("Mul", self.emit("Reshape", positions, shape), SALT))
        unit = self.emit("Mul", self.emit("Abs", value), self._scalar(ROUNDOFF[precision] / 2))
        shaken = self.emit("Add", value, self.emit("Mul", self.emit("Add", unit, self._scalar(1e-30)), noise))
        return self.emit("Where", self.emit("IsNaN", shaken), value, shaken)

    def quantize(self, value: str, kind: str) -> str:
        """With one scale that reaches the tensor's peak, which is the coarsest that an honest engine has."""
        if kind == "fp8":
            return self._dither(value, self._keep_bits(value, 2.0**-4), ROUNDOFF["fp16"])
        peak = self.emit("Add", self.emit("ReduceMax", self.emit("Abs", value), keepdims=0), self._scalar(1e-30))
        step = self.emit("Div", peak, self._scalar(_LEVELS[kind]))
        coarse = self.emit("Mul", self.emit("Round", self.emit("Div", value, step)), step)
        return self._dither(value, coarse, ROUNDOFF["fp16"])

    def _keep_bits(self, value: str, roundoff: float) -> str:
        # Veltkamp's splitting. It overflows near the top of the range, where the value is kept as it is.
        scaled = self.emit("Mul", value, self._scalar(_splitter(roundoff)))
        high = self.emit("Sub", scaled, self.emit("Sub", scaled, value))
        return self.emit("Where", self.emit("IsNaN", high), value, high)

    def _dither(self, value: str, coarse: str, roundoff: float) -> str:
        if not self._probe:
            return coarse
        error, size = self.emit("Sub", coarse, value), self.emit("Add", self.emit("Abs", value), self._scalar(1e-30))
        share = self.emit("Div", error, size)
        # That a rounding happens to fall well is luck, which the engine's slightly different value will not have.
        usual = self.emit("Max", self.emit("Abs", error), self.emit("Mul", size, self._scalar(_USUAL * roundoff)))
        error = self.emit("Mul", self.emit("Sign", error), usual)
        # Equal values get equal factors, so errors add up here wherever they do in an engine.
        phase = self.emit("Mul", share, self.emit("Mul", SALT, self._scalar(1 / roundoff)))
        shaken = self.emit("Add", value, self.emit("Mul", error, self._noise(phase)))
        return self.emit("Where", self.emit("IsNaN", shaken), coarse, shaken)

    def _noise(self, phase: str) -> str:
        """Factors with the root mean square GAIN."""
        offset = self.emit("Mul", SALT, self._scalar(next(self._numbers) % 97 + 1.0))
        wave = self.emit("Sin", self.emit("Add", phase, offset))
        return self.emit("Mul", wave, self.emit("Mul", GAIN, self._scalar(2**0.5)))

    def _scalar(self, value: float) -> str:
        if value not in self._scalars:
            self._scalars[value] = self._constant(np.array(value, np.float32))
        return self._scalars[value]

    def _constant(self, array: Array) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(array), f"~{next(self._numbers)}"))
        return self._constants[-1].name


def _splitter(roundoff: float) -> float:
    return roundoff * 2**24 + 1


def _rounding_error(values: Array, precision: str) -> Array:
    """Block by block, since a weight may take gigabytes. What would overflow stays as it is."""
    flat, errors = values.reshape(-1), np.empty(values.size, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            if precision == "fp16":
                coarse = block.astype(np.float16).astype(np.float32)
            else:
                scaled = block * np.float32(_splitter(ROUNDOFF[precision]))
                coarse = scaled - (scaled - block)
            error = np.subtract(coarse, block, out=errors[start : start + _BLOCK])
            error[~np.isfinite(error)] = 0
    return errors.reshape(values.shape)
