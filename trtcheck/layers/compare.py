"""The two comparisons, layer by layer. They run in the worker."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtcheck.cases.feeds import masks_of
from trtcheck.config.settings import Settings
from trtcheck.core import HALVES, Array, Call, EnginePrecision, LayerComparison, Tensors, coarsest
from trtcheck.core.precision import combined
from trtcheck.graph import definitions, rounding
from trtcheck.graph.arithmetic import arithmetic_of, steps_of
from trtcheck.graph.flow import Flow
from trtcheck.graph.inputs import input_facts
from trtcheck.graph.outputs import output_facts
from trtcheck.graph.retype import widen
from trtcheck.graph.values import names_of, outputs_of
from trtcheck.layers.pieces import Runnable, Standard
from trtcheck.layers.quantizing import Quantization
from trtcheck.layers.twin import Matcher
from trtcheck.layers.walk import Walk
from trtcheck.session.runner import Runner
from trtcheck.session.stages import REFERENCE, Stage, announce


def _outputs(flow: Flow, settings: Settings) -> list[str]:
    """Leaves out those whose elements are not all compared in their order."""
    own = {
        name
        for name, rule in settings.outputs.items()
        if rule.ignore or rule.partly_written or rule.compare != "ordered"
    }
    return [name for name, fact in output_facts(flow).items() if name not in own and not fact.counted_by]


def _walk(flow: Flow, path: Path, precision: EnginePrecision, settings: Settings, call: Call) -> Walk:
    masks = masks_of(flow.signature, input_facts(flow), settings.inputs)
    return Walk(Standard(flow, path, precision), call.inputs, masks)


def _judging(graph: Runnable, tensor: str) -> None:
    announce(Stage(f"judging the layers, at node {graph.place_of(tensor)} of {len(graph.model.graph)}"))


def source_against_reference(runner: Runner, path: Path, call: Call) -> tuple[LayerComparison, dict[str, str]]:
    """Also gives the source's tensor for each of the reference that was matched."""
    announce(REFERENCE)
    settings = runner.target.settings
    original = runner.target.onnx
    assert original
    reference, source = (definitions.load(file, settings.operators) for file in (original, path))
    own, other = arithmetic_of(reference), arithmetic_of(source)
    shown = combined([other, own])
    pairs = _paired(reference, source)
    floats = coarsest(shown.precisions.intersection(HALVES)) or "fp32"
    walk = _walk(reference, original, EnginePrecision(floats, shown=shown, float32="fp32"), settings, call)
    graph = walk.graph
    places = walk.standard.places.difference(graph.outputs).union(_outputs(reference, settings))
    made = set(names_of(outputs_of(source.model.graph)))
    pairs = {name: theirs for name, theirs in pairs.items() if name in graph.values and theirs in made}
    quantizes = bool(other.quantizes) and own.quantizes not in (other.quantizes, "activations")
    if quantizes:
        Quantization(source, other, walk.standard).carry_over(pairs)
    pairs = {name: theirs for name, theirs in pairs.items() if name in places}

    widen(source.model)
    rounding.emulate_halves(source)
    subject = Runnable(source.model, path)
    known = dict(call.inputs)
    for name, theirs in pairs.items():
        _judging(graph, name)
        if theirs not in known:
            known |= subject.run([theirs], known)
        walk.take(name, known[theirs])
        subject.release(known)
    comparison = LayerComparison(path.name, original.name, call.description, walk.layers, len(pairs), quantizes)
    return comparison, {layer.tensor: pairs[layer.tensor] for layer in walk.layers}


def _paired(reference: Flow, source: Flow) -> dict[str, str]:
    """Gives the source's tensor for each of the reference that has one, in an order in which both can be computed.

    That is the best common subsequence by operators, and then by names. difflib would start from the longest run,
    which in a model of like blocks can lie a whole block away.
    """
    ours, theirs = (
        [(name, hash(name), hash(step.key)) for name, step in steps_of(flow) if step.key[0] != "output"]
        for flow in (reference, source)
    )
    marks = np.reshape([step[1:] for step in theirs], (-1, 2))
    best = np.zeros((len(ours) + 1, len(theirs) + 1), np.int32)
    for row, step in enumerate(ours):
        gains = (marks == step[1:]) @ [1, 2]
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + gains))
    pairs = []
    while ours and theirs:
        row, column = len(ours), len(theirs)
        if best[row, column] == best[row - 1, column]:
            ours.pop()
        elif best[row, column] == best[row, column - 1]:
            theirs.pop()
        else:
            pairs.append((ours.pop()[0], theirs.pop()[0]))
    return dict(reversed(pairs)) | {
        name: name for name in reference.signature.outputs if name in source.signature.outputs
    }


def twin_against_source(
    runner: Runner, path: Path, precision: EnginePrecision, history: Sequence[Call]
) -> tuple[LayerComparison, Tensors]:
    """Makes the calls on a fresh context. Gives the layers of the last, and its outputs."""
    announce(REFERENCE)
    *earlier, call = history
    settings = runner.target.settings
    flow = definitions.load(path, settings.operators)
    precision = replace(precision, shown=combined([arithmetic_of(flow), precision.shown]))
    walk = _walk(flow, path, precision, settings, call)
    walk.standard.may_sum_in_half = precision.floats == "fp16"
    matcher = Matcher(walk)
    running = Stage("running the twin", 10, call.description)

    def listener(name: str, nodes: Collection[str], array: Array) -> None:
        _judging(walk.graph, next(reversed(walk.held)))
        matcher.take(name, nodes, array)
        announce(running)

    with runner.new_context(history[0].case) as context:
        announce(running)
        for other in earlier:
            context.set_profile(other.case.profile)
            context.run(other.inputs)
        context.set_profile(call.case.profile)
        outputs = context.listen(call.inputs, listener)
    announce(REFERENCE)
    names = [name for name in _outputs(flow, settings) if name in outputs]
    for name in names:
        walk.take(name, outputs[name])
    return LayerComparison("TensorRT", path.name, call.description, walk.layers, matcher.offered + len(names)), outputs
