"""The nodes that round, shake or quantize one tensor."""

import functools
import itertools

import numpy as np
import onnx
import onnx_ir as ir

from trtcheck.core import Array
from trtcheck.core.precision import FLOAT16_MAX, ROUNDOFF
from trtcheck.graph.builder import Builder
from trtcheck.graph.values import FLOAT, FORMER_TYPE, array_of, opset_of

# These become inputs of the graph. OVERFLOW multiplies the part that float16 cannot hold, so 1 lets that pass.
GAIN, SALT, OVERFLOW = "trtcheck.gain", "trtcheck.salt", "trtcheck.overflow"
OVERFLOWING = float(np.finfo(np.float32).max)  # Infinity would turn the zeros of all other elements into NaN.
# Another order of operations may overflow a little sooner.
_CEILING = FLOAT16_MAX / 2
_DOMAIN = "trtcheck.rounding"
_USUAL = 0.35  # This is the mean size of a rounding error, as a share of the largest.
_TINY = 1e-30
_BLOCK = 1 << 16
_SPLITTERS = {name: roundoff * 2**24 + 1 for name, roundoff in ROUNDOFF.items()}
_LEVELS = {"int8": 127.0, "int4": 7.0}
# A graph gets thousands of these, so each is one call of an ONNX function. Numbers are passed in, and so shared.
_FUNCTIONS = {
    # Where and Sign would be plainer, here and in Dither, but ONNX Runtime gives them only one core.
    "Half": """(x, low, high, overflow) => (y) {
        held = Clip(x, low, high)  half = Cast <to = 10> (held)  rounded = Cast <to = 1> (half)
        lack = Sub(held, x)  beyond = Mul(lack, overflow)  y = Sub(rounded, beyond) }""",
    # This is Veltkamp's splitting. It overflows near the top of the range, where the value is kept as it is.
    "KeepBits": """(x, splitter) => (y) {
        scaled = Mul(x, splitter)  rest = Sub(scaled, x)  high = Sub(scaled, rest)
        lost = IsNaN(high)  y = Where(lost, x, high) }""",
    # One scale reaches the tensor's peak, which is the coarsest that an honest engine has.
    "Quantize": """(x, levels, tiny) => (y) {
        size = Abs(x)  top = ReduceMax <keepdims = 0> (size)  peak = Add(top, tiny)  step = Div(peak, levels)
        steps = Div(x, step)  whole = Round(steps)  y = Mul(whole, step) }""",
    # That a rounding happens to fall well is luck, which the engine's slightly different value will not have. So an
    # error has at least the usual size. Equal values get equal factors, so errors add up wherever they do in an engine.
    "Dither": """(x, coarse, usual, rate, tiny, minus, plus, offset, amplitude) => (y) {
        error = Sub(coarse, x)  bare = Abs(x)  size = Add(bare, tiny)  share = Div(error, size)
        found = Abs(error)  least = Mul(size, usual)  larger = Max(found, least)
        steep = Div(share, tiny)  sign = Clip(steep, minus, plus)
        phase = Mul(share, rate)  moved = Add(phase, offset)  wave = Sin(moved)  factor = Mul(wave, amplitude)
        signed = Mul(sign, larger)  change = Mul(signed, factor)  shaken = Add(x, change)
        lost = IsNaN(shaken)  y = Where(lost, coarse, shaken) }""",
    # Reshape reads a size of 0 as "keep it", so an empty axis gets one position, which broadcasts away.
    "Shake": """(x, roundoff, salt, zero, one, tiny, offset, amplitude) => (y) {
        given = Shape(x)  floats = Cast <to = 1> (given)  sizes = Max(floats, one)  shape = Cast <to = 7> (sizes)
        filled = ConstantOfShape(shape)  number = Size(filled)  count = Cast <to = 1> (number)
        flat = Range(zero, count, one)  positions = Reshape(flat, shape)
        phase = Mul(positions, salt)  moved = Add(phase, offset)  wave = Sin(moved)  factor = Mul(wave, amplitude)
        size = Abs(x)  bare = Mul(size, roundoff)  unit = Add(bare, tiny)  change = Mul(unit, factor)
        shaken = Add(x, change)  lost = IsNaN(shaken)  y = Where(lost, x, shaken) }""",
}


class Rounder(Builder):
    """Each method takes a tensor, and gives its changed copy."""

    def __init__(self, model: ir.Model, *, probe: bool) -> None:
        super().__init__(model)
        self._probe = probe
        self._turns = itertools.cycle(range(1, 98))
        self._control = functools.cache(self.scalar_input)
        self._times = functools.cache(self._product)

    def round(self, value: ir.Value, precision: str, *, may_overflow: bool) -> ir.Value:
        """Rounds it. A constant never overflows: a mask's -3.4e38 would become -inf, and then NaN."""
        if precision == "fp16":
            coarse = self._call("Half", value, -_CEILING, _CEILING, self._control(OVERFLOW) if may_overflow else 1.0)
        else:
            coarse = self._call("KeepBits", value, _SPLITTERS[precision])
        return self._dither(value, coarse, ROUNDOFF[precision])

    def store(self, dtype: str, value: ir.Value) -> ir.Value:
        """Rounds as a tensor of that type does, so float16 overflows."""
        if dtype == "bfloat16":
            return self._call("KeepBits", value, _SPLITTERS["bf16"])
        return self.Cast(self.Cast(value, to=ir.DataType.FLOAT16), to=FLOAT)

    def round_constant(self, constant: ir.Value, precision: str) -> ir.Value:
        values = array_of(constant)
        return self.constant(np.asarray(values + _rounding_error(values, precision)))

    def round_weight(self, weight: ir.Value, precision: str, errors: dict[str, ir.TensorProtocol]) -> ir.Value:
        """Adds its error, which `errors` keeps for other copies of the graph. A probe gives that one factor."""
        tensor = weight.const_value
        key = f"{weight.name} {precision}"
        assert tensor is not None
        half = {"FLOAT16": "fp16", "BFLOAT16": "bf16"}.get(tensor.metadata_props.get(FORMER_TYPE, ""))
        if half and precision in (half, "tf32", "fp32"):
            return weight
        if key not in errors:
            errors[key] = ir.Tensor(_rounding_error(tensor.numpy(), precision))
        error = self.constant(errors[key])
        if self._probe:
            offset, amplitude = self._noise()
            error = self.Mul(error, self.Mul(self.Sin(offset), amplitude))
        return self.Add(weight, error)

    def shake(self, value: ir.Value, precision: str) -> ir.Value:
        """A probe adds the error of one more rounding, by position: also to values that are equal or exact."""
        if not self._probe:
            return value
        return self._call("Shake", value, ROUNDOFF[precision] / 2, self._control(SALT), 0, 1, _TINY, *self._noise())

    def quantize(self, value: ir.Value, kind: str) -> ir.Value:
        if kind == "fp8":
            coarse = self._call("KeepBits", value, 2**20 + 1)  # It keeps four bits.
        else:
            coarse = self._call("Quantize", value, _LEVELS[kind], _TINY)
        return self._dither(value, coarse, ROUNDOFF["fp16"])

    def _dither(self, value: ir.Value, coarse: ir.Value, roundoff: float) -> ir.Value:
        if not self._probe:
            return coarse
        rate = self._times(SALT, 1 / roundoff)
        return self._call("Dither", value, coarse, _USUAL * roundoff, rate, _TINY, -1, 1, *self._noise())

    def _noise(self) -> tuple[ir.Value, ir.Value]:
        """Gives the phase and the amplitude of a sine whose root mean square is GAIN."""
        return self._times(SALT, next(self._turns)), self._times(GAIN, 2**0.5)

    def _product(self, control: str, factor: float) -> ir.Value:
        """Multiplies a control at the start of the main graph, where every node can read it."""
        place = self.place
        self.place = next(iter(self.model.graph), self.model.graph)
        product = self.Mul(self._control(control), np.float32(factor))
        self.place = place
        return product

    def _call(self, function: str, *arguments: ir.Value | float) -> ir.Value:
        model = self.model
        if (_DOMAIN, function, "") not in model.functions:
            header = f'<domain: "{_DOMAIN}", opset_import: ["": {opset_of(model)}]>'
            model.opset_imports[_DOMAIN] = 1
            parsed = onnx.parser.parse_function(f"{header} {function} {_FUNCTIONS[function]}")
            model.functions[_DOMAIN, function, ""] = ir.serde.deserialize_function(parsed)
        node = self.add(function, [a if isinstance(a, ir.Value) else np.float32(a) for a in arguments])
        node.domain = _DOMAIN
        return node.outputs[0]


def _rounding_error(values: Array, precision: str) -> Array:
    """Works block by block, since a weight may take gigabytes. What would overflow stays as it is."""
    flat = values.reshape(-1)
    errors = np.empty(values.size, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            if precision == "fp16":
                coarse = block.astype(np.float16).astype(np.float32)
            else:
                scaled = block * np.float32(_SPLITTERS[precision])
                coarse = scaled - (scaled - block)
            error = np.subtract(coarse, block, out=errors[start : start + _BLOCK])
            error[~np.isfinite(error)] = 0
    return errors.reshape(values.shape)
