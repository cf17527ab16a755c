"""Small graphs that many tests share."""

import onnx_ir as ir
from onnx import helper

from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights
from trtcheck.graph import protobuf
from trtcheck.graph.flow import Flow

ROWS = {"x": bounds([1, 8], [4, 8], [16, 8])}
MORE_ROWS = {"x": bounds([8, 8], [32, 8], [64, 8])}
ANCHORS = {"features": bounds([1, 8], [40, 8], [300, 8])}
IMAGES = {"image": bounds([1, 3, 8, 8], [2, 3, 16, 16], [4, 3, 40, 40])}
TOKENS = dict.fromkeys(("input_ids", "attention_mask"), bounds([1, 1], [2, 16], [4, 70]))
LEADING = {"x": bounds([1, 3], [4, 3], [9, 3]), "scores": bounds([1], [4], [9])}
FAULT_PROFILE = {"x": bounds([1, 3, 32, 32], [4, 3, 224, 224], [8, 3, 256, 256])}
# Faults for the double, by the check that finds each.
HISTORY = "if history and len(history[0].inputs['x']) == 1 and len(x) > 2: y *= 1.06"
EXPERIMENT_FAULTS = {
    "cuda_graph": "if captured: y = compute(captured)['y']",
    "batch": "y[1:2] *= 1.1",
    "concurrency": "state['row'] = y[0].copy()\ntime.sleep(0.01)\ny[0] = state['row']",
}


def doubler():
    return make_model("(float[n,8] x) => (float[n,8] y) { y = Add(x, x) }")


def dense(seed=0):
    return make_model(
        "(float[n,8] x) => (float[n,6] y) { a = MatMul(x, w)  b = Tanh(a)  y = Gemm(b, v, c) }",
        w=weights(seed, 8, 32),
        v=weights(1, 32, 6),
        c=weights(2, 6),
    )


def expander():
    return make_model("(float[1,1] x, int64[2] size) => (float[r,c] y) { a = Expand(x, size)  y = Add(a, a) }")


def leading(dtype="float"):
    """The first rows of `x`, as many as there are positive scores."""
    return make_model(
        f"""({dtype}[n,3] x, float[n] scores) => ({dtype}[found,3] y) {{
            over = Greater(scores, threshold)
            votes = Cast <to = 7> (over)
            count = ReduceSum <keepdims = 1> (votes)
            y = Slice(x, zero, count, zero)
        }}""",
        threshold=0.0,
        zero=[0],
    )


def strided_convolutions():
    """TensorRT-RTX gets this network wrong on a context whose first call had the smallest shape."""
    return make_model(
        """(float[n,3,h,w] x) => (float[n,512,1,1] features) {
            a = Conv <strides = [2,2], pads = [3,3,3,3]> (x, w0, b0)
            b = Relu(a)
            c = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]> (b)
            d = Conv <strides = [2,2], pads = [1,1,1,1]> (c, w1, b1)
            e = Relu(d)
            f = Conv <strides = [2,2], pads = [1,1,1,1]> (e, w2, b2)
            g = Relu(f)
            i = Conv <strides = [2,2], pads = [1,1,1,1]> (g, w3, b3)
            j = Relu(i)
            features = GlobalAveragePool(j)
        }""",
        w0=weights(0, 64, 3, 7, 7),
        w1=weights(1, 128, 64, 3, 3),
        w2=weights(2, 256, 128, 3, 3),
        w3=weights(3, 512, 256, 3, 3),
        **{f"b{n}": weights(9 + n, 64 << n) / 5 for n in range(4)},
    )


def sum_of_leading():
    """Its output's shape is fixed, and still TensorRT has to wait for a count."""
    model = leading()
    model.graph.node[-1].output[0] = "kept"
    model.graph.node.append(helper.make_node("ReduceSum", ["kept", "zero"], ["y"], keepdims=0))
    del model.graph.output[0].type.tensor_type.shape.dim[0]
    return model


def hiding():
    """Only the graph tells that `hide` is a mask, and which way round."""
    graph = """(float[b,s,4] x, bool[b,s] hide) => (float[b,s,4] y) {
        k = Transpose <perm = [0,2,1]> (x)  a = MatMul(x, k)  u = Unsqueeze(hide, axis)
        m = Where(u, low, a)  p = Softmax(m)  y = MatMul(p, x) }"""
    return make_model(graph, axis=[1], low=-1e4)


# Faults for it. The first is harmless.
AT_PADDING = "left = (np.cumsum(~hide, 1) == 0) & ~hide.all(1, keepdims=True)\ny[left] = np.nan\n"
AFTER_PADDING = AT_PADDING + "y[left.any(1), -1] *= 1.1"


def indexed_mask():
    """As the dynamo exporter reads a transformer's mask: by position, so that no operator asks for equal sizes."""
    nodes = (
        "shape = Shape(x)  n = Squeeze(shape)  at = Range(zero, n, one)  picked = Gather(gate, at)  y = Mul(x, picked)"
    )
    return make_model(f"(float[a] x, float[b] gate) => (float[a] y) {{ {nodes} }}", zero=0, one=1)


MASKED_ROWS = {"x": bounds([1], [4], [12]), "gate": bounds([1], [4], [12])}


def flow_of(model):
    return Flow(protobuf.with_types(ir.from_proto(model)))
