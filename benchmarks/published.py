"""The published models that the benchmarks use, fetched from Hugging Face into a folder.

    python -m benchmarks.published DIR

ResNet-18 is timm/resnet18.a1_in1k (Apache-2.0). MiniLM is Xenova/all-MiniLM-L6-v2 (Apache-2.0).
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import load_file

from tests.plans import bounds
from trtcheck.cli.demo.models import make_model

PROFILES = {
    "resnet18": {"image": bounds([1, 3, 224, 224], [4, 3, 224, 224], [8, 3, 224, 224])},
    "minilm": dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), bounds([1, 1], [8, 128], [8, 256])),
}


def resnet18(state):
    """timm's weights as ONNX, with each batch normalization folded into its convolution, as exporters do."""
    lines, constants = [], {}

    def conv(source, name, norm, stride):
        scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        out = name.replace(".", "_")
        kernel = constants[f"{out}_w"] = state[f"{name}.weight"] * scale[:, None, None, None]
        constants[f"{out}_b"] = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale
        pads = [kernel.shape[-1] // 2] * 4
        lines.append(f"{out} = Conv <strides = [{stride},{stride}], pads = {pads}> ({source}, {out}_w, {out}_b)")
        return out

    def relu(source):
        lines.append(f"{source}_relu = Relu({source})")
        return f"{source}_relu"

    stem = relu(conv("image", "conv1", "bn1", 2))
    lines.append(f"pooled = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]> ({stem})")
    x = "pooled"
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        narrows = f"{block}.downsample.0.weight" in state
        inner = relu(conv(x, f"{block}.conv1", f"{block}.bn1", 1 + narrows))
        inner = conv(inner, f"{block}.conv2", f"{block}.bn2", 1)
        shortcut = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if narrows else x
        lines.append(f"{inner}_sum = Add({inner}, {shortcut})")
        x = relu(f"{inner}_sum")
    lines += [
        f"mean = GlobalAveragePool({x})",
        "flat = Flatten(mean)",
        "logits = Gemm <transB = 1> (flat, fc, fc_b)",
    ]
    body = "\n".join(lines)
    graph = f"(float[batch,3,224,224] image) => (float[batch,1000] logits) {{ {body} }}"
    return make_model(graph, fc=state["fc.weight"], fc_b=state["fc.bias"], **constants)


def fetch(folder):
    """Writes resnet18.onnx and minilm.onnx, unless they are there."""
    folder.mkdir(parents=True, exist_ok=True)
    if not all((folder / f"{name}.onnx").exists() for name in PROFILES):
        from huggingface_hub import hf_hub_download

        onnx.save(
            resnet18(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))),
            folder / "resnet18.onnx",
        )
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "minilm.onnx")
    return {name: folder / f"{name}.onnx" for name in PROFILES}


if __name__ == "__main__":
    fetch(Path(sys.argv[1]))
