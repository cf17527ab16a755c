"""TensorRT's own plugins: EfficientNMS, and multi-scale deformable attention."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtcheck.core import LoadError
from trtcheck.graph.builder import Builder
from trtcheck.graph.values import COUNTED_BY, FLOAT, INT64, attributes_of, spec_of

# The plugin looks at no more pairs of a box and a class. On a Jetson TX1 or TX2 it takes 2000.
_MOST_CANDIDATES = 5000
_NEVER = -6e4
# Under this threshold the plugin drops no candidate. It gives those that it should drop this score instead.
_DENSE_THRESHOLD, _DROPPED = 0.007, -32768.0
_DEFAULTS = {"score_threshold": 0.5, "iou_threshold": 0.5, "max_output_boxes": 100, "background_class": -1}


def efficient_nms(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """Gives, by image, the count, boxes, scores and classes of the best boxes that no better one overlaps."""
    options = _DEFAULTS | {name: np.ravel(value)[0].item() for name, value in attributes_of(node).items()}
    scores = node.inputs[1]
    most = int(options["max_output_boxes"])
    batch, anchors, classes = (builder.size(scores, axis) for axis in range(3))
    labels = builder.Range(0, builder.Squeeze(classes), 1)
    is_background = builder.Equal(labels, int(options["background_class"]))
    least = float(options["score_threshold"])
    is_dense = np.float32(least) < np.float32(_DENSE_THRESHOLD)
    if options.get("score_activation"):
        least = math.log(least / (1 - least)) if 0 < least < 1 else math.copysign(_DROPPED, least - 0.5)
    if is_dense:
        scores = builder.Where(builder.Or(is_background, builder.Less(scores, least)), _DROPPED, scores)
        least = (_DROPPED + _NEVER) / 2
    else:
        scores = builder.Where(is_background, _NEVER, scores)
    # Padded, so that there are enough to fill the outputs.
    pairs = builder.Mul(anchors, classes)
    flat = builder.Pad(builder.reshaped(scores, batch, pairs), [0, 0, 0, most], _NEVER)
    ranked, places = builder.add("TopK", [flat, builder.Max(builder.Min(pairs, [_MOST_CANDIDATES]), [most])], 2).outputs
    places = builder.Min(places, builder.Sub(pairs, [1]))
    anchor, label = builder.Div(places, classes), builder.Mod(places, classes)
    boxes = _boxes(builder, node, anchor, label, is_centred=bool(options.get("box_coding")))
    is_of_class = builder.Equal(builder.Unsqueeze(label, [1]), builder.Unsqueeze(labels, [1]))
    rivals = builder.Unsqueeze(ranked, [1])
    if not options.get("class_agnostic"):
        rivals = builder.Where(is_of_class, rivals, _NEVER)
    # The plugin's thresholds include their own value, and ONNX's do not.
    overlap, score = np.nextafter(np.array([options["iou_threshold"], least], np.float32), np.float32(-np.inf))
    operands = (builder.Cast(tensor, to=FLOAT) for tensor in (boxes, rivals))
    chosen = builder.NonMaxSuppression(*operands, [most], np.maximum(overlap, np.float32(0)), score)
    zeros = builder.Expand(0, builder.Shape(ranked))
    kept = builder.ScatterND(zeros, builder.Gather(chosen, [0, 2], axis=1), builder.Expand(1, builder.size(chosen, 0)))
    # TopK keeps the order of equal values, which is here that of the scores.
    is_valid, order = builder.add("TopK", [kept, [most]], 2).outputs
    count = builder.Cast(builder.ReduceSum(is_valid, [1]), to=ir.DataType.INT32)
    is_valid = builder.Cast(is_valid, to=ir.DataType.BOOL)
    ranked = builder.Sigmoid(ranked) if options.get("score_activation") else ranked
    rows = [
        (builder.Unsqueeze(is_valid, [2]), _rows(builder, boxes, order), 0.0),
        (is_valid, builder.GatherElements(ranked, order, axis=1), 0.0),
        (is_valid, builder.Cast(builder.GatherElements(label, order, axis=1), to=ir.DataType.INT32), np.int32(0)),
    ]
    results = [builder.add("Where", operands) for operands in rows]
    for result in results:
        result.metadata_props[COUNTED_BY] = str(count.name)
    return [count, *(result.outputs[0] for result in results)]


def _rows(builder: Builder, table: ir.Value, indices: ir.Value) -> ir.Value:
    return builder.GatherND(table, builder.Unsqueeze(indices, [2]), batch_dims=1)


def _halves(builder: Builder, boxes: ir.Value, indices: ir.Value) -> Sequence[ir.Value]:
    """Gives the first two and the last two numbers of these boxes."""
    return builder.add("Split", [_rows(builder, boxes, indices)], 2, axis=2, num_outputs=2).outputs


def _boxes(builder: Builder, node: ir.Node, anchor: ir.Value, label: ir.Value, *, is_centred: bool) -> ir.Value:
    """Gives the corners of each candidate. A box is shared by all classes, or there is one for each."""
    given = node.inputs[0]
    batch = builder.size(given, 0)
    count = builder.size(given, 1)
    each = builder.Div(builder.Size(given), builder.Mul(builder.Mul(batch, count), [4]))
    place = builder.Add(builder.Mul(anchor, each), builder.Mod(label, each))
    first, second = _halves(builder, builder.reshaped(given, batch, builder.Mul(count, each), 4), place)
    if node.inputs[2:]:
        start, end = _halves(builder, builder.Expand(node.inputs[2], builder.Concat(batch, [1, 1], axis=0)), anchor)
        if is_centred:
            first, second = builder.Add(builder.Mul(first, end), start), builder.Mul(builder.Exp(second), end)
        else:
            first, second = (builder.Add(pick(first, second), pick(start, end)) for pick in (builder.Min, builder.Max))
    if is_centred:
        half = builder.Mul(second, 0.5)
        first, second = builder.Sub(first, half), builder.Add(first, half)
    return builder.Concat(first, second, axis=2)


def deformable_attention(builder: Builder, node: ir.Node) -> list[ir.Value]:
    """Each query sums weighted bilinear samples from several feature maps."""
    value, shapes, starts, locations, weights = node.inputs
    batch, heads, depth = (builder.size(value, axis) for axis in (0, 2, 3))
    queries = builder.size(weights, 1)
    points = builder.size(weights, 4)
    groups = builder.Mul(batch, heads)
    shapes, starts = (builder.Cast(tensor, to=INT64) for tensor in (shapes, starts))
    maps = builder.Transpose(value, perm=[0, 2, 3, 1])
    grids = builder.Transpose(builder.Sub(builder.Mul(locations, 2.0), 1.0), perm=[3, 0, 2, 1, 4, 5])
    shares = builder.Transpose(weights, perm=[3, 0, 2, 1, 4])
    parts = []
    for level in range(_levels(node)):
        size = builder.Gather(shapes, level)
        start = builder.Gather(starts, [level])
        pixels = builder.Slice(maps, start, builder.Add(start, builder.ReduceProd(size)), [3])
        grid = builder.reshaped(builder.Gather(grids, level), groups, queries, points, 2)
        sampled = builder.GridSample(builder.reshaped(pixels, groups, depth, size), grid)
        share = builder.reshaped(builder.Gather(shares, level), groups, 1, queries, points)
        parts.append(builder.ReduceSum(builder.Mul(sampled, share), [3], keepdims=0))
    return [builder.Transpose(builder.reshaped(builder.Sum(*parts), batch, heads, depth, queries), perm=[0, 3, 1, 2])]


def _levels(node: ir.Node) -> int:
    for value, axis in zip(node.inputs[1:], (0, 0, 3, 3), strict=True):
        shape = spec_of(value).shape or ()
        if len(shape) > axis and shape[axis] > 0:
            return shape[axis]
    raise LoadError(
        f"the number of feature maps of {node.name or node.op_type!r} is not fixed. Export it as a constant."
    )
