"""Finding where a model leaves float16's range. It needs no build."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcheck.core import Case, RunError
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.graph import cut, protobuf
from trtcheck.graph import model as models
from trtcheck.graph.flow import CASTS, Flow
from trtcheck.graph.retype import widen
from trtcheck.graph.values import name_of, names_of, outputs_of
from trtcheck.runtimes import ort
from trtcheck.session.session import Session

_HEADROOM = 8  # Inputs that were not tried may go further than those that were.
_FILL = 0.002  # What lies this near to the end of the range is a mask's fill, with a score added.


@dataclasses.dataclass(frozen=True)
class Overflow:
    node: ir.Node
    tensor: str
    peak: float
    nodes: list[str]
    """These make or read a tensor which is beyond float16's range, or near its end."""


def first_overflow(session: Session, path: Path, failing: Sequence[Case], others: Sequence[Case]) -> Overflow | None:
    model = protobuf.with_types(models.load(path))
    flow = Flow(model)
    cutter = cut.Cutter(model)
    nodes = cutter.needed(cutter.outputs)[0]
    names = names_of(value for value in outputs_of(nodes) if value in flow.data and value in flow.floats)
    widen(model)
    inference = ort.Inference(cut.exposing(model, names, "peaks"), path, optimize=False, names=names)

    def peaks(cases: Sequence[Case]) -> dict[str, float]:
        found = dict.fromkeys(names, 0.0)
        for call in (session.prepare(case, expected=False) for case in cases):
            with contextlib.suppress(RunError):
                for name, peak in inference.run(call.inputs).items() if call.reached_engine else ():
                    found[name] = max(found[name], float(np.nan_to_num(peak, posinf=0).max(initial=0)))
        return found

    reached = peaks(failing)
    if not (first := next((name for name, peak in reached.items() if peak > (1 + _FILL) * FLOAT16_MAX), None)):
        return None
    ordinary = peaks([case for case in others if not case.values])
    shares = {name: max(reached[name], ordinary[name]) / FLOAT16_MAX for name in names}
    large = {name for name, share in shares.items() if share > 1 / _HEADROOM and abs(share - 1) > _FILL}
    near = (node for node in nodes if large.intersection(names_of((*node.inputs, *node.outputs))))
    maker = cutter.values[first].producer()
    assert maker
    return Overflow(maker, first, reached[first], [name_of(node) for node in near if node.op_type not in CASTS])
