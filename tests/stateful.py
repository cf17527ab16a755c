"""Models whose outputs feed their next call. `leak` scales the state that they give."""

import numpy as np

from tests.plans import bounds
from trtcheck.cli.demo.models import make_model, weights

LSTM_STATE = "state = { h = 'hn', c = 'cn' }"
LSTM_PROFILE = {
    name: bounds([1, 1, size], [1, 3, size], [1, 8, size]) for name, size in (("x", 16), ("h", 64), ("c", 64))
}
DECODER_STATE = "state = { 'past.*' = 'present.*' }"


def lstm(leak=1.0, memory=0.0):
    """`memory` is the bias of its forget gate."""
    graph = """(float[1,b,16] x, float[1,b,64] h, float[1,b,64] c) => (float[1,b,8] y, float[1,b,64] hn, float[1,b,64] cn) {
        all, hn, cell = LSTM <hidden_size = 64> (x, w, r, bias, , h, c)  cn = Mul(cell, leak)  y = MatMul(hn, v) }"""
    bias = np.zeros((1, 512))
    bias[0, 128:192] = memory
    return make_model(
        graph,
        w=weights(0, 1, 256, 16, fan_in=32),
        r=weights(1, 1, 256, 64, fan_in=256),
        bias=bias,
        v=weights(2, 64, 8),
        leak=leak,
    )


def accumulator(leak=1.0):
    graph = "(float[1,32] x, float[1,32] state) => (float[1,32] new_state) { a = Abs(x)  kept = Mul(state, leak)  new_state = Add(kept, a) }"
    return make_model(graph, leak=leak)


def decoder(leak=1.0):
    graph = """(int64[b,s] input_ids, int64[b,t] attention_mask, float[b,p,32] "past.key", float[b,p,32] "past.value")
        => (float[b,s,50] logits, float[b,t,32] "present.key", float[b,t,32] "present.value") {
        x = Gather(table, input_ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        keys = Concat <axis = 1> ("past.key", k)  "present.key" = Mul(keys, leak)
        "present.value" = Concat <axis = 1> ("past.value", v)
        kt = Transpose <perm = [0,2,1]> (keys)  scores = MatMul(q, kt)
        wide = Unsqueeze(attention_mask, one)  is_kept = Cast <to = 9> (wide)  masked = Where(is_kept, scores, low)
        shares = Softmax(masked)  mixed = MatMul(shares, "present.value")  sum = Add(mixed, x)  logits = MatMul(sum, out) }"""
    square = {name: weights(seed, 32, 32) / 2 for seed, name in enumerate(("wq", "wk", "wv"))}
    return make_model(
        graph, table=weights(5, 50, 32, fan_in=2), out=weights(6, 32, 50), one=[1], low=-1e4, leak=leak, **square
    )


def decoding(tokens, past):
    """Each is a least, a usual and a most."""
    total = [new + old for new, old in zip(tokens, past, strict=True)]

    def sized(sizes, *rest):
        return bounds(*([batch, size, *rest] for batch, size in zip((1, 2, 2), sizes, strict=True)))

    return {
        "input_ids": sized(tokens),
        "attention_mask": sized(total),
        "past.key": sized(past, 32),
        "past.value": sized(past, 32),
    }


PREFILL, DECODE = decoding((1, 8, 16), (0, 0, 0)), decoding((1, 1, 1), (1, 20, 40))
