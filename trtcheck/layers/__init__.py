"""Each layer's own error, apart from what it inherits.

Two things are compared: TensorRT with the ONNX file that it was given, and that file with the reference.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

from trtcheck.building import making
from trtcheck.building.recipe import Recipe
from trtcheck.cases import corners
from trtcheck.core import ROUNDOFF, Call, Case, ConfigError, LayerComparison, files, is_equal, nearby, percent
from trtcheck.judge.tolerance import L2_FACTOR, TABLE_ROUNDINGS
from trtcheck.layers.compare import source_against_reference, twin_against_source
from trtcheck.layers.pieces import distance
from trtcheck.session.session import Session

OF_VALUES = {"value", "coarse", "nan", "infinity"}
"""Only these kinds of finding can lie in a layer's result."""
_SAMPLES = 4
_TWIN = "twin.engine"


@dataclass
class Survey:
    comparisons: list[LayerComparison] = field(default_factory=list)
    pairs: dict[str, str] = field(default_factory=dict)
    """It has the source's tensor for each of the reference that was matched, if those are two files."""
    twin: str = ""
    """It says whether the twin gives the engine's outputs."""
    is_of_the_engine: bool = True

    @property
    def first_wrong(self) -> LayerComparison | None:
        return next((comparison for comparison in self.comparisons if comparison.wrong), None)

    @property
    def is_right(self) -> bool:
        """Tells whether all of the engine's layers were seen, and none is wrong."""
        is_seen = self.comparisons and all(comparison.sees_inside for comparison in self.comparisons)
        return bool(is_seen and self.is_of_the_engine and not self.first_wrong)

    @property
    def steepest_rise(self) -> str:
        """Gives the source's tensor at which the error so far grows most."""
        layers = self.comparisons[0].layers if self.comparisons else ()
        peaks = accumulate((layer.so_far for layer in layers), max, initial=0.0)
        rises = {layer.tensor: layer.so_far - peak for layer, peak in zip(layers, peaks, strict=False)}
        tensor = max(rises, key=rises.__getitem__, default="")
        return self.pairs.get(tensor, tensor)


def telling_call(session: Session, profile: int) -> Call:
    """Gives the first of a few samples and corners that fails. If none does, it gives the first, or else opt."""
    cases = list(islice(session.samples(profile), _SAMPLES))
    if not session.setup(profile).why_unusable:
        space = session.space(profile)
        sizes = (space.corner("opt"), corners.odd_sizes(space), space.corner("max"), space.corner("min"))
        cases += dict.fromkeys(map(space.case, sizes))
    calls = [call for call in session.replay(cases) if call.reached_engine]
    if not calls:
        raise ConfigError(f"There is no valid input for it. Set `samples` under {session.target.where()}.")
    return calls[-1 if calls[-1].failed else 0]


def survey(session: Session, recipe: Recipe, cases: Sequence[Case], progress: Callable[[str], None]) -> Survey:
    """Looks at the last of these calls. The recipe's source has the engine's types, as `making.converted` gives it."""
    target = session.target
    path = recipe.source.path
    shown = nearby(path) if path in (recipe.target.engine, *recipe.target.sources) else path.name
    found = Survey()
    history = [session.prepare(case, expected=False) for case in cases]
    if target.onnx and (target.is_candidate or path != target.onnx):
        progress(f"comparing {shown} with {nearby(target.onnx)}")
        comparison, found.pairs = session.perform(source_against_reference, path, history[-1])
        found.comparisons.append(replace(comparison, subject=shown, against=nearby(target.onnx)))
    if target.is_candidate:
        return found

    precision = session.pairing.precision
    own = session.replay(cases, None)[-1].outputs
    progress("building a twin")
    with files.temporary_folder({_TWIN: making.plan(recipe, path, as_twin=True)}) as scratch:
        twin = Session(replace(target.without_reference("", keep_graph=False), engine=scratch / _TWIN), session.worker)
        progress("following the twin, layer by layer")
        comparison, outputs = twin.perform(twin_against_source, path, precision, history)
        twin.release()
    found.comparisons.append(replace(comparison, against=shown))

    gaps = {
        name: distance(own.get(name), outputs[name])
        for name in outputs.keys() - target.settings.ignored
        if name not in own or not is_equal(own[name], outputs[name])
    }
    large = [name for name in gaps if gaps[name] > L2_FACTOR * TABLE_ROUNDINGS * ROUNDOFF[precision.floats]]
    # A quantized engine's tolerance is so wide that another model would pass for the same.
    if large and target.reference and not session.setup(cases[-1].profile).is_noisy:
        scores = session.replay(cases)[-1].verdict.scores
        large = [name for name in large if name not in scores or gaps[name] > scores[name].allowed]
    found.is_of_the_engine = not large
    if not gaps:
        found.twin = f"A twin built from {shown} gives the engine's outputs bit for bit."
    elif not large:
        found.twin = f"A twin built from {shown} gives the engine's outputs to within {percent(max(gaps.values()))}."
    else:
        found.twin = (
            f"A twin built from {shown} does not give the engine's outputs: they are "
            f"{percent(max(gaps.values()))} apart. So the layers are the twin's, and not the engine's."
        )
    return found
