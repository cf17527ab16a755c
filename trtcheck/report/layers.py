"""The few layers that matter, for a terminal."""

from collections.abc import Iterator, Sequence

from trtcheck.core import LayerComparison, LayerError, counted, one_line, percent, some_of
from trtcheck.report.overview import shortened
from trtcheck.report.terminal import table

_SHOWN = 5


def share(error: float) -> str:
    return percent(error) if error < 100 else "huge"


def matched(comparison: LayerComparison) -> str:
    return (
        f"Tensors matched: {len(comparison.layers)} of {comparison.offered}, and each ends a layer. "
        f"The largest layer has {comparison.largest} of the {counted(comparison.nodes, 'node')}."
    )


def notable(comparison: LayerComparison) -> tuple[str, Sequence[LayerError]]:
    """Gives a title, and the layers to show under it."""
    if wrong := comparison.wrong:
        first = f" These are the first {_SHOWN}." if wrong[_SHOWN:] else ""
        return f"Out of tolerance: {counted(len(wrong), 'layer')}.{first}", wrong[:_SHOWN]
    if not comparison.sees_inside:
        return "Too few tensors were matched to check its layers.", ()
    if comparison.quantizes:
        costliest = sorted(comparison.layers, key=lambda layer: -layer.error)
        return "No layer is out of tolerance. Quantization costs most in these.", costliest[:_SHOWN]
    nearest = sorted(comparison.layers, key=lambda layer: -layer.used)
    return "No layer is out of tolerance. These come nearest.", nearest[:_SHOWN]


def lines(comparison: LayerComparison, *, every: bool = False) -> Iterator[str]:
    title, shown = notable(comparison)
    yield one_line(f"{comparison.subject} against {comparison.against}, on {comparison.call}")
    yield f"  {matched(comparison)}"
    yield f"  {title.partition('.')[0]}." if every else f"  {title}"
    rows = (
        (
            str(comparison.layers.index(layer) + 1),
            "FAIL" if layer.fault else "ok",
            share(layer.error),
            share(layer.allowed) if layer.allowed else "-",
            share(layer.so_far),
            f"{layer.label}, of {', '.join(layer.nodes)}" if every and layer.nodes[1:] else shortened(layer.label, 70),
        )
        for layer in (comparison.layers if every else shown)
    )
    grid = table(("layer", "", "own error", "allowed", "so far", "main node"), rows)
    yield from (f"  {line}" for line in grid.splitlines() if shown or every)
    for layer in comparison.wrong[:1]:
        yield one_line(f"  Layer {comparison.layers.index(layer) + 1} makes {layer.tensor!r}: {layer.fault}.")
        if layer.nodes[1:]:
            yield one_line(f"  Its nodes, from the last, are {some_of(layer.nodes[::-1], 12)}.")
