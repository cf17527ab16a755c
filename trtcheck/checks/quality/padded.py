"""A sample as production would send it: padded, in a batch with a longer row."""

from dataclasses import replace

import numpy as np

from trtcheck.core import Array, Call, Shape
from trtcheck.session.runner import Runner


def as_padded_batch(runner: Runner, call: Call) -> Call | None:
    """Gives the call on that batch with its outputs cut back to the sample's, or None if there is no such batch."""
    space = runner.space(call.case.profile)
    masks = runner.uncalibrated_judge.masks
    mask = next((space.feeds[name] for name in masks if len(space.feeds[name].sizes) == 2), None)
    if not mask or not isinstance(mask.sizes[1], str):
        return None
    (rows, length), (batch, tokens) = call.inputs[mask.name].shape, map(space.leader, mask.sizes)
    more_rows = space.dims[batch].snap(rows + 1) if isinstance(batch, str) else rows
    longer = space.dims[str(tokens)].snap(max(2 * length, space.dims[str(tokens)].opt))

    def padded(name: str, value: Array) -> Array:
        axes = [space.leader(size) for size in space.feeds[name].sizes]
        if axes[:2] != [batch, tokens]:
            return value[np.arange(more_rows) % rows] if axes[:1] == [batch] else value
        # The further row is the sample over and over, so it has no padding.
        grown: Array = value[np.arange(more_rows) % rows][:, np.arange(longer) % length]
        grown[:rows, length:] = masks[name].pad if name in masks else 0
        return grown

    if longer <= length or mask.padding == "left":
        return None
    inputs = {name: padded(name, value) for name, value in call.inputs.items()}
    if runner.runtime.profiles[call.case.profile].refusal({name: value.shape for name, value in inputs.items()}):
        return None
    batched = runner.call(runner.with_expected(Call(call.case, inputs, description=f"{call.description}, padded")))
    if not batched.outputs:
        return batched if batched.failed else None

    def cut(value: Array, shape: Shape) -> Array:
        return value[tuple(map(slice, shape))]

    outputs, expected = (
        {name: cut(value, call.outputs[name].shape) for name, value in side.items() if name in call.outputs}
        for side in (batched.outputs, batched.expected)
    )
    return replace(call, outputs=outputs, expected=expected, verdict=batched.verdict)
