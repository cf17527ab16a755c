"""The ONNX file that an engine is to be built from."""

from pathlib import Path

from trtcheck.core.precision import HALVES, QUANTIZED, coarsest
from trtcheck.graph import weights
from trtcheck.graph.arithmetic import arithmetic_of
from trtcheck.graph.flow import PRODUCTS, Flow
from trtcheck.graph.retype import name_of
from trtcheck.runtimes.candidate import engine_signature

CONVERTED = ".converted.onnx"
"""How the name ends of a file whose types `trtcheck build` has changed."""


class Source:
    def __init__(self, path: Path) -> None:
        model, held = weights.load(path)
        flow = Flow(model)
        own = arithmetic_of(flow)
        self.path, self.signature = path, engine_signature(flow, path)
        self.nodes = list(map(name_of, flow.nodes))
        computed = {step.result for step in own.steps if step.key[0] != "output"} or own.precisions
        self.half = coarsest(set(HALVES) & computed)
        """That it computes in. Inputs that are cast to float32 at once do not count."""
        products = [step.result for step in own.steps if step.key[0] in PRODUCTS]
        self.has_only_float32_products = bool(products) and not any(products)
        self.is_converted = path.name.endswith(CONVERTED)
        self.quantized = coarsest(own.precisions & set(QUANTIZED))
        self.weight_bytes = weights.distinct_bytes(weight for name, weight in held.items() if flow.readers[name])
