"""The guard refuses what ONNX Runtime's CPU provider refuses, before the operator runs, and changes no result."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from trtcheck.cli.demo.models import make_model
from trtcheck.core import RunError
from trtcheck.graph.indices import guard_indices
from trtcheck.runtimes import ort

SIDES = "then_branch = t () => (float[?,3] p) { p = Gather(x, i) }, else_branch = e () => (float[?,3] q) { q = Neg(x) }"
# The type of the indices, the nodes, indices that fit x[2,3], and some that do not.
GRAPHS = {
    "gather": ("int64[?]", "y = Gather <axis = -1> (x, i)", [[2, -3], []], [[3], [0, -4]]),
    "scalar": ("int32", "y = Gather(x, i)", [1, -2], [2]),
    "elements": ("int32[?,?]", "y = GatherElements <axis = 1> (x, i)", [[[2], [0]]], [[[0], [3]]]),
    "nd": ("int64[?,2]", "y = GatherND(x, i)", [[[1, 2]]], [[[2, 1]], [[0, 3]]]),
    "batched": ("int64[2,1]", "y = GatherND <batch_dims = 1> (x, i)", [[[2], [2]]], [[[0], [3]]]),
    "scatter": ("int64[2,1]", "u = Neg(x)  y = ScatterND(x, i, u)", [[[1], [0]]], [[[2], [0]]]),
    "branch": ("int64[?]", f"c = Constant <value = bool {{1}}> ()  y = If (c) <{SIDES}>", [[1]], [[2]]),
}


@pytest.mark.parametrize("provider", [ort.CPU, pytest.param(ort.CUDA, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GRAPHS)
def test_an_index_out_of_range_is_refused(name, provider):
    from trtcheck.runtimes import cuda_provider

    assert provider == ort.CPU or not cuda_provider.problem()
    kind, nodes, valid, invalid = GRAPHS[name]
    model = make_model(f"(float[a,b] x, {kind} i) => (float[] y) {{ {nodes} }}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    plain, x = ort.Inference(model := ir.from_proto(model), Path()), np.arange(6.0).reshape(2, 3)
    guard_indices(model)
    guarded = ort.Inference(model, Path(), provider=provider)
    for indices in valid:
        np.testing.assert_array_equal(guarded.run({"x": x, "i": indices})["y"], plain.run({"x": x, "i": indices})["y"])
    for indices in invalid:
        with pytest.raises(RunError, match="in the Reshape node"):
            guarded.run({"x": x, "i": indices})
