"""A small Llama with a cache, as Optimum exports it, for the folder of `benchmarks.architectures`.

    python benchmarks/optimum_decoder.py DIR

It needs optimum-onnx, which asks for an older transformers than the other models. So it imports nothing of trtcheck.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

BATCH, TOKENS, PAST = (1, 2, 4), (1, 4, 16), (0, 12, 32)


def main(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1000}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.09)
    home = Path(folder, "llama-optimum-fp32")
    onnx_export_from_model(transformers.LlamaForCausalLM(config), home, task="text-generation-with-past")
    (home / "model.onnx").rename(home / "net.onnx")
    profile, rng = {}, np.random.default_rng(0)
    for corner, batch, tokens, past in zip(("min", "opt", "max"), BATCH, TOKENS, PAST, strict=True):
        shapes = {
            "input_ids": [batch, tokens],
            "attention_mask": [batch, past + tokens],
            "position_ids": [batch, tokens],
        }
        shapes |= {f"past_key_values.{n}.{part}": [batch, 2, past, 32] for n in range(2) for part in ("key", "value")}
        for name, shape in shapes.items():
            profile.setdefault(name, {})[corner] = shape
    example = {name: rng.standard_normal(row["opt"], np.float32) for name, row in profile.items()}
    mask = example["attention_mask"] = np.ones(profile["attention_mask"]["opt"], np.int64)
    mask[-1, : PAST[1] // 2] = 0
    example["position_ids"] = mask.cumsum(1)[:, -TOKENS[1] :] - 1
    example["input_ids"] = rng.integers(5, 900, profile["input_ids"]["opt"])
    np.savez(home / "example.npz", **example)
    (home / "profile.json").write_text(json.dumps(profile))


if __name__ == "__main__":
    main(*sys.argv[1:])
