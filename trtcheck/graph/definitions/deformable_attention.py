"""Multi-scale deformable attention: each query sums weighted bilinear samples from several feature maps."""

import onnx_ir as ir

from trtcheck.core import LoadError
from trtcheck.graph.builder import Builder
from trtcheck.graph.values import spec_of


def attend(builder: Builder, node: ir.Node) -> list[ir.Value]:
    value, shapes, starts, locations, weights = node.inputs
    batch, heads, depth = (builder.size(value, axis) for axis in (0, 2, 3))
    queries, points, groups = builder.size(weights, 1), builder.size(weights, 4), builder.Mul(batch, heads)
    shapes, starts = (builder.Cast(tensor, to=ir.DataType.INT64) for tensor in (shapes, starts))
    maps = builder.Transpose(value, perm=[0, 2, 3, 1])
    grids = builder.Transpose(builder.Sub(builder.Mul(locations, 2.0), 1.0), perm=[3, 0, 2, 1, 4, 5])
    shares, parts = builder.Transpose(weights, perm=[3, 0, 2, 1, 4]), []
    for level in range(_levels(node)):
        size, start = builder.Gather(shapes, level), builder.Gather(starts, [level])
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
