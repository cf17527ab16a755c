"""The two comparisons, layer by layer. They run in the worker."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from trtcheck.cases.feeds import masks_of
from trtcheck.config.settings import Settings
from trtcheck.core import HALVES, Array, Call, EnginePrecision, LayerComparison, Tensors, coarsest
from trtcheck.core.precision import combined
from trtcheck.graph import definitions
from trtcheck.graph.arithmetic import arithmetic_of
from trtcheck.graph.inputs import input_facts
from trtcheck.graph.outputs import output_facts
from trtcheck.graph.values import names_of, outputs_of
from trtcheck.layers.pieces import Runnable, Standard
from trtcheck.layers.quantizing import Quantization
from trtcheck.layers.source import as_candidate, paired, tensors_of
from trtcheck.layers.twin import Matcher
from trtcheck.layers.walk import Walk
from trtcheck.session import stages
from trtcheck.session.runner import Runner
from trtcheck.session.stages import Stage, announce


def _outputs(standard: Standard, settings: Settings) -> list[str]:
    """Leaves out those whose elements are not all compared in their order."""
    own = (name for name, rule in settings.outputs.items() if rule.compare != "ordered" or rule.partly_written)
    left_out = {*settings.ignored, *own}
    return [name for name, fact in output_facts(standard.flow).items() if name not in left_out and not fact.counted_by]


def _judging(standard: Standard, tensor: str) -> Stage:
    graph = standard.plain
    return Stage(f"judging the layers, at node {graph.place_of(tensor)} of {len(graph.model.graph)}")


def source_against_reference(runner: Runner, path: Path, call: Call) -> tuple[LayerComparison, dict[str, str]]:
    """Also gives the source's tensor for each of the reference that was matched."""
    announce(stages.REFERENCE)
    target = runner.target
    assert target.onnx
    reference, source = (definitions.load(file, target.settings.operators) for file in (target.onnx, path))
    own, other = arithmetic_of(reference), arithmetic_of(source)
    shown = combined([other, own])
    pairs = paired(reference, source)
    masks = masks_of(reference.signature, input_facts(reference), target.settings.inputs)
    floats = coarsest(shown.precisions.intersection(HALVES)) or "fp32"
    standard = Standard(reference, target.onnx, EnginePrecision(floats, shown=shown, float32="fp32"))
    places = {*standard.places.difference(standard.plain.outputs), *_outputs(standard, target.settings)}
    made = set(names_of(outputs_of(source.model.graph)))
    pairs = {name: theirs for name, theirs in pairs.items() if name in standard.plain.values and theirs in made}
    quantizes = bool(other.quantizes and other.quantizes != own.quantizes and own.quantizes != "activations")
    if quantizes:
        Quantization(source, other, standard).carry_over(pairs)
    pairs = {name: theirs for name, theirs in pairs.items() if name in places}

    walk = Walk(standard, call.inputs, masks)
    values = tensors_of(Runnable(as_candidate(source), path), list(pairs.values()), call.inputs)
    for name, value in zip(pairs, values, strict=True):
        announce(_judging(standard, name))
        walk.take(name, value)
    layers = walk.layers
    comparison = LayerComparison(path.name, target.onnx.name, call.description, layers, len(pairs), quantizes)
    return comparison, {layer.tensor: pairs[layer.tensor] for layer in layers}


def twin_against_source(
    runner: Runner, path: Path, precision: EnginePrecision, history: Sequence[Call]
) -> tuple[LayerComparison, Tensors]:
    """Makes the calls on a fresh context. Gives the layers of the last, and its outputs."""
    announce(stages.REFERENCE)
    *earlier, call = history
    settings = runner.target.settings
    flow = definitions.load(path, settings.operators)
    masks = masks_of(flow.signature, input_facts(flow), settings.inputs)
    standard = Standard(flow, path, replace(precision, shown=combined([arithmetic_of(flow), precision.shown])))
    standard.may_sum_in_half = precision.floats == "fp16"
    walk = Walk(standard, call.inputs, masks)
    matcher = Matcher(walk)
    running = Stage("running the twin", 10, call.description)

    def listener(name: str, nodes: Collection[str], array: Array) -> None:
        announce(_judging(standard, next(reversed(walk.held))))
        matcher.take(name, nodes, array)
        announce(running)

    with runner.new_context(history[0].case) as context:
        announce(running)
        for other in earlier:
            context.set_profile(other.case.profile)
            context.run(other.inputs)
        context.set_profile(call.case.profile)
        outputs = context.listen(call.inputs, listener)
    announce(stages.REFERENCE)
    names = [name for name in _outputs(standard, settings) if name in outputs]
    for name in names:
        walk.take(name, outputs[name])
    layers = walk.layers
    return LayerComparison("TensorRT", path.name, call.description, layers, matcher.offered + len(names)), outputs
