"""Finding where a model leaves float16's range. It needs no build."""

import contextlib

import numpy as np

from trtcheck.building.recipe import Recipe
from trtcheck.cli.common import say
from trtcheck.cli.locate.cure import Place, other_cases
from trtcheck.core import Case, RunError
from trtcheck.core.precision import FLOAT16_MAX
from trtcheck.graph import cut, definitions
from trtcheck.graph.retype import widen
from trtcheck.graph.values import name_of, names_of, outputs_of
from trtcheck.runtimes import ort
from trtcheck.session.session import Session

_HEADROOM = 8  # Inputs that were not tried may go further than those that were.
_FILL = 0.002  # What lies this near to the end of the range is a mask's fill, with a score added.


def first_overflow(session: Session, recipe: Recipe, case: Case) -> Place | None:
    """Prints the first such tensor. The place's nodes make or read any that is beyond the range, or near its end."""
    path = recipe.source.path
    flow = definitions.load(path)
    graph = cut.Cutter(flow.model)
    nodes = graph.needed(graph.outputs)[0]
    names = names_of(value for value in outputs_of(nodes) if value in flow.data and value in flow.floats)
    widen(flow.model)
    inference = ort.Inference(cut.exposing(flow.model, names, "peaks"), path, optimize=False, names=names)
    peaks = dict.fromkeys(names, 0.0)

    def run(case: Case) -> None:
        if (call := session.prepare(case, expected=False)).reached_engine:
            with contextlib.suppress(RunError):
                for name, peak in inference.run(call.inputs).items():
                    peaks[name] = np.nan_to_num(peak, posinf=0).max(initial=peaks[name])

    run(case)
    if not (first := next((name for name in names if peaks[name] > (1 + _FILL) * FLOAT16_MAX), None)):
        return None
    say(
        f"The first tensor to leave float16's range is {first!r}: it reaches "
        f"{peaks[first]:.3g}, and float16 ends at 65504.",
        f"It comes from {cut.label(flow.model.graph[graph.place_of(first)])}.",
    )
    for other in other_cases(session, case.profile):
        if not other.values:
            run(other)
    shares = {name: peaks[name] / FLOAT16_MAX for name in names}
    large = {name for name, share in shares.items() if share > 1 / _HEADROOM and abs(share - 1) > _FILL}
    near = (node for node in nodes if large.intersection(names_of((*node.inputs, *node.outputs))))
    return Place(recipe, first, [name_of(node) for node in near])
