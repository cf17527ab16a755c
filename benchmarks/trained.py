"""The default verdict on trained models: honest conversions must pass, and ruined ones must fail.

    python -m benchmarks.trained export DIR
    python -m benchmarks.trained halves DIR [--seeds 5] [NAME ...]
    python -m benchmarks.trained quantized DIR [--seeds 5]
    python -m benchmarks.trained layers DIR [--jobs 2] [NAME ...]

It needs no GPU. The models come from Hugging Face, and each runs as a candidate with float32 inputs and outputs, a
plain name, and no setting but its profile.
"""

import argparse
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx

from benchmarks import published
from benchmarks.mutants import PRODUCTS
from benchmarks.running import in_parallel, run_one
from tests.narrowing import narrowed
from tests.plans import bounds
from trtcheck.config.profiles import ranges
from trtcheck.config.settings import Settings, Target
from trtcheck.failures import shrink
from trtcheck.session.worker import Worker
from trtcheck.store.writes import Folders

TOKENS = dict.fromkeys(("input_ids", "attention_mask"), bounds([1, 1], [2, 16], [2, 48]))
PIXELS = {"pixel_values": bounds([1, 3, 112, 112], [1, 3, 112, 112], [2, 3, 112, 112])}
# By name: the repository, the class in transformers, and the profile.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", TOKENS),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", TOKENS),
    "t5": ("google-t5/t5-small", "T5EncoderModel", TOKENS),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", dict.fromkeys(TOKENS, bounds([1, 1], [1, 8], [2, 16]))),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", PIXELS),
    "dinov2": ("facebook/dinov2-small", "AutoModel", PIXELS),
    "whisper": ("openai/whisper-tiny", "AutoModel", {"input_features": bounds([1, 80, 400], [1, 80, 400], [2, 80, 400])}),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "AutoModelForCTC", {"input_values": bounds([1, 8000], [1, 8000], [2, 8000])}),
}  # fmt: skip
PROFILES = {name: row[2] for name, row in MODELS.items()}
PROFILES["resnet18"] = {"image": bounds([1, 3, 224, 224], [1, 3, 224, 224], [2, 3, 224, 224])}
PROFILES["published"] = dict.fromkeys((*TOKENS, "token_type_ids"), bounds([1, 1], [2, 32], [4, 64]))
HALVES = {"fp16": "float16", "bf16": "bfloat16"}


def export(folder, name):
    import torch
    import transformers

    class Wrapped(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            given = (tensor.to(self.model.dtype) if tensor.is_floating_point() else tensor for tensor in tensors)
            return self.model(**dict(zip(profile, given, strict=True)))[0].float()

    repository, kind, profile = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager").eval()
    model.config.use_cache = False
    if name == "whisper":  # Its encoder, on clips of 4 seconds.
        model, model.config.max_source_positions = model.encoder, 200
        model.embed_positions = torch.nn.Embedding.from_pretrained(model.embed_positions.weight[:200])
    example = [torch.ones(limits.max, dtype=torch.int64) if key in TOKENS else torch.randn(limits.max) for key, limits in profile.items()]  # fmt: skip
    if "attention_mask" in profile:
        example[1][-1, -1] = 0
    axes = {key: {0: "batch", 1: "tokens"} if key in TOKENS else {0: "batch"} for key in profile}
    for precision, dtype in {"fp32": "float32", **HALVES}.items():
        state = {key: value.clone() for key, value in model.state_dict().items()}
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            path = folder / name / precision / "net.onnx"
            path.parent.mkdir(parents=True, exist_ok=True)
            options = {"input_names": list(profile), "output_names": ["output"], "dynamic_axes": axes}
            torch.onnx.export(Wrapped(model.to(getattr(torch, dtype))), tuple(example), path, dynamo=False, opset_version=17, **options)  # fmt: skip
        model.float().load_state_dict(state)


def save(folder, name, kind, model):
    (folder / name / kind).mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / name / kind / "net.onnx")


def quantize(folder, name, kind, gain=1.0, **options):
    """Static Q/DQ by ONNX Runtime. With a `gain`, it is calibrated on inputs of another scale than it then gets."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(calls, None)

    rng, profile = np.random.default_rng(0), PROFILES[name]
    calls = ({key: gain * rng.standard_normal(limits.opt, "f4") for key, limits in profile.items()} for _ in range(16))
    (folder / name / kind).mkdir(exist_ok=True)
    paths = (folder / name / side / "net.onnx" for side in ("fp32", kind))
    quantization.quantize_static(*paths, Reader(), **{"op_types_to_quantize": PRODUCTS, **options})


def without_masks(model, layers):
    """The Softmax of those layers reads its scores from before the mask was added."""
    for softmax in [node for node in model.graph.node if node.op_type == "Softmax"][layers]:
        softmax.input[0] = next(node for node in model.graph.node if node.output[0] == softmax.input[0]).input[0]
    return model


def export_others(folder):
    from huggingface_hub import hf_hub_download

    paths = published.fetch(folder / "downloads")
    save(folder, "resnet18", "fp32", resnet := onnx.load(paths["resnet18"]))
    for precision, dtype in HALVES.items():
        save(folder, "resnet18", precision, narrowed(resnet, dtype))
    save(folder, "published", "fp32", onnx.load(paths["minilm"]))
    int8 = shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), folder / "downloads/int8.onnx")  # fmt: skip
    save(folder, "published", "int8", onnx.load(int8))
    save(folder, "published", "int8-no-mask", without_masks(onnx.load(int8), slice(None)))
    save(folder, "published", "int8-one-mask-lost", without_masks(onnx.load(int8), slice(2, 3)))
    for name in ("resnet18", "resnet50", "whisper"):
        quantize(folder, name, "int8", per_channel=name != "whisper")
    quantize(folder, "whisper", "int8-every-node", op_types_to_quantize=None)
    quantize(folder, "resnet18", "int8-per-tensor")
    quantize(folder, "resnet18", "int8-badly-calibrated", gain=0.1, per_channel=True)


def attempt(folder, name, kind, seeds):
    shrink.SECONDS, rows = 0, []
    settings = Settings(profiles=ranges([PROFILES[name]]))
    target = Target("net", folder / name / kind / "net.onnx", folder / name / "fp32/net.onnx", settings)
    with Worker(600) as worker:
        for seed in range(1, seeds + 1):
            with tempfile.TemporaryDirectory() as scratch:
                result = run_one(worker, target, "accuracy", examples=10, seed=seed, folders=Folders(*[Path(scratch)] * 3))  # fmt: skip
            error = max((score.error for score in result.worst.values()), default=0)
            detects = result.coverage.least_sensitive if result.coverage.detects else None
            rows.append({"passed": result.outcome == "passed", "error": error, "detects": detects, "message": result.message})  # fmt: skip
    return name, kind, rows


def by_layer(folder, name, kind):
    settings = Settings(profiles=ranges([PROFILES[name]]), layers=True)
    target = Target("net", folder / name / kind / "net.onnx", folder / name / "fp32/net.onnx", settings)
    with Worker(600) as worker:
        result = run_one(worker, target, "layers")
    counts = [(len(entry.wrong), len(entry.layers), entry.offered) for entry in result.inside] or ["???"]
    return f"| {name} | {kind} | {' | '.join(map(str, counts[0]))} | {result.seconds:.0f} |\n{result.message}".strip()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("step", choices=("export", "halves", "quantized", "layers"))
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_intermixed_args()
    if args.step == "export":
        for name in args.names or [*MODELS, "others"]:
            export_others(args.folder) if name == "others" else export(args.folder, name)
        return
    if args.step == "layers":
        homes = [home for home in sorted(args.folder.glob("*/*")) if home.parent.name in (args.names or PROFILES)]
        jobs = [(args.folder, home.parent.name, home.name) for home in homes if home.name != "fp32"]
        print("| Model | As | Layers blamed | Layers | Tensors paired | Seconds |\n|---|---|---|---|---|---|")
        for row in in_parallel(by_layer, jobs, args.jobs, limit=3000):
            print(row, flush=True)
        return
    homes = sorted(args.folder.glob("*/int8*" if args.step == "quantized" else "*/??16"))
    jobs = [(args.folder, home.parent.name, home.name, args.seeds) for home in homes if home.parent.name in (args.names or PROFILES)]  # fmt: skip
    print("| Model | As | Passes | Largest error | Detects |\n|---|---|---|---|---|")
    for name, kind, rows in in_parallel(attempt, jobs, args.jobs, limit=3000):
        error, detects = (max(row[key] or 0 for row in rows) for key in ("error", "detects"))
        print(f"| {name} | {kind} | {sum(row['passed'] for row in rows)} of {len(rows)} | {error:.2%} | {detects:.1%} |")  # fmt: skip
        print(*(f"{row['message'][:500]}\n" for row in rows[:1] if row["message"]), end="", flush=True)


if __name__ == "__main__":
    main()
